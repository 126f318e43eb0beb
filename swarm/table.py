"""hivemind's distributed hash table, in which each peer keeps its `Status`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import hivemind
from hivemind.p2p import P2P, PeerID
from hivemind.utils.multiaddr import Multiaddr

from swarm.helper import Helper
from swarm.messages import Status
from swarm.settings import Settings


class Table(Helper, hivemind.DHT):
    def __init__(
        self, settings: Settings, peers: Sequence[str], listen_at: Sequence[str], key_file: Path
    ) -> None:
        """`key_file` is written if it is not there. The sockets go beside it."""
        self.folder = key_file.parent
        self.topic = f"{settings.run_id}-peers"
        self.patience = settings.averaging_timeout
        self.last_expiry = 0.0
        P2P._UNIX_SOCKET_PREFIX = f"/unix{self.folder}/hivemind-"
        hivemind.utils.MPFuture.reset_backend()  # a killed helper may have held its locks
        hivemind.DHT.__init__(
            self,
            peers,
            start=False,
            client_mode=settings.client_mode,
            host_maddrs=listen_at,
            announce_maddrs=settings.announce_maddrs,
            identity_path=str(key_file),
            check_if_identity_free=False,
            # Contact no public node, and open no port on the router.
            use_ipfs=False,
            use_relay=False,
            use_auto_relay=False,
            auto_nat=False,
            nat_port_map=False,
        )

    def publish(self, status: Status | None, expiry: float) -> None:
        self.last_expiry = max(self.last_expiry + 1e-3, expiry)  # of two entries, the later wins
        entry = None if status is None else list(status)
        name = str(self.peer_id)
        with suppress(Exception):  # the next announcement makes up for it
            stored = self.store(self.topic, entry, self.last_expiry, name, return_future=True)
            stored.result(self.patience)

    def others(self) -> list[Status]:
        try:
            found = self.get(self.topic, latest=True, return_future=True).result(self.patience)
        except TimeoutError:  # cut off: this peer goes on alone
            return []
        if not found:
            return []
        statuses = []
        for name, entry in found.value.items():
            if entry.value and name != str(self.peer_id):  # a peer that has left has None
                statuses.append(Status(*entry.value))
        return statuses

    def call_on(self, addresses: Sequence[str]) -> None:
        """Dial lost peers in the background. One that is back then joins the table."""
        self.run_coroutine(partial(dial, addresses), return_future=True)


async def dial(addresses: Sequence[str], _table: Table, node: Any) -> None:
    for address in addresses:
        with suppress(Exception):
            place, name = address.split("/p2p/")
            await node.p2p._client.connect(PeerID.from_base58(name), [Multiaddr(place)])
            await node.protocol.call_ping(PeerID.from_base58(name))
