"""`Link`: one peer's connection to the others."""

import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from swarm.identity import Identity, read_identity, restore_identity
from swarm.messages import Plan, State, Status
from swarm.process import tame_hivemind
from swarm.settings import Refusal, Settings, as_flag, check_terms


class NoAnswer(Refusal):
    """The peers that were named cannot be joined."""


class Link:
    """A table of the peers' `Status` and an averager, each in a process of its own.

    `tensors` are those of a `State`, each with its kind. A peer whose `terms` differ from the
    swarm's is refused. `saved` is the `state_dict` of a peer that resumes.
    """

    def __init__(
        self,
        settings: Settings,
        tensors: Sequence[tuple[str, Tensor]],
        terms: Mapping[str, Any],
        saved: Mapping[str, Any] | None,
        notify: Callable[[str], None],
    ) -> None:
        saved = saved or {}
        self.settings, self.notify = settings, notify
        self.kinds = [kind for kind, _ in tensors]
        self.shapes = [list(t.shape) for kind, t in tensors if kind in ("weights", "statistics")]
        self.terms = {name: as_flag(name, value) for name, value in terms.items()}
        self.known = list(settings.initial_peers or saved.get("known", ()))  # where peers last were
        self.identity: Identity = saved.get("identity", {})
        self.max_peers: int = saved.get("max_peers", 1)
        self.failed_rounds: int = saved.get("failed_rounds", 0)
        self.epoch = 0
        self.peers = 1  # with this one, as last counted
        self.dialled = time.monotonic()  # when it last called on lost peers
        self.cleanup = ExitStack()
        try:
            self.first_state = self.connect()
        except BaseException:
            self.close()
            raise
        self.name = str(self.table.peer_id) if self.known else ""  # a swarm's founder has none
        visible = [] if settings.client_mode else self.table.get_visible_maddrs()
        self.addresses = [str(address) for address in visible]
        self.identity = read_identity(self.key_file, self.addresses) or self.identity

    def connect(self) -> State | None:
        """Join the known peers, and return their state. Those that the user typed must answer."""
        if self.known:
            try:
                self.start_helpers(self.known)
                state = self.download()
                if state:
                    return state
                run_id = self.settings.run_id
                raise NoAnswer(f"--initial-peers sent no usable state for --run-id {run_id}")
            except NoAnswer:
                if self.settings.initial_peers or self.settings.client_mode:
                    raise
                self.close()
                self.notify("no earlier peer answers: restarting the swarm, alone until one does")
        if self.settings.client_mode:
            raise Refusal("--client-mode cannot start a swarm; give --initial-peers")
        self.start_helpers([])
        return None

    def start_helpers(self, peers: list[str]) -> None:
        if platform.system() == "Windows":
            raise Refusal("hivemind does not run on Windows; run this script under WSL")
        try:
            from swarm.averager import Averager
            from swarm.table import Table
        except ModuleNotFoundError as error:
            cure = 'run pip install ".[hivemind]" in the plainrl checkout'
            raise Refusal(f"hivemind is missing; {cure} ({error})") from error
        tame_hivemind()
        # hivemind leaves its sockets behind, so they get a folder, with the short path they need.
        self.key_file = Path(tempfile.mkdtemp(prefix="plainrl-", dir="/tmp"), "key")
        self.cleanup.callback(shutil.rmtree, self.key_file.parent, ignore_errors=True)
        listen_at = restore_identity(self.identity, self.key_file, self.settings.host_maddrs)
        try:
            self.table = Table(self.settings, peers, listen_at, self.key_file)
            self.launch(self.table)
        except Exception as error:
            cause = str(error) or "timed out"
            listen = f"listen at --host-maddrs and --announce-maddrs ({cause})"
            if peers:
                raise NoAnswer(f"it cannot reach --initial-peers, or {listen}") from error
            raise Refusal(f"it cannot {listen}") from error
        self.averager = Averager(self.settings, self.table, self.shapes, self.kinds)
        self.launch(self.averager)

    def launch(self, helper: Any) -> None:
        helper.start()
        self.cleanup.callback(helper.end)
        helper.wait_until_ready(timeout=60)

    def take_first_state(self) -> State | None:
        """The state that the swarm had when this peer connected. It is too large to keep."""
        state = self.first_state
        self.first_state = None
        return state

    def invite(self) -> None:
        if self.addresses:  # the new line ends the progress bar's
            self.notify(f"\nothers can join with: --initial-peers {' '.join(self.addresses)}")

    def announce(self, status: Status | None, lifetime: float) -> None:
        """Others count this peer for `lifetime` seconds. None withdraws it."""
        self.table.publish(status, time.time() + lifetime)

    def others(self) -> list[Status]:
        """Those that are announced. A peer that finds itself alone calls on those that it knew."""
        if not (self.table.is_alive() and self.averager.is_alive()):
            raise ChildProcessError("a hivemind process has died")
        others = self.table.others()
        self.peers = 1 + len(others)
        self.max_peers = max(self.max_peers, self.peers)
        addresses = [address for peer in others for address in peer.addresses]
        if addresses:
            self.known = addresses
        if self.known and not others and time.monotonic() - self.dialled > 5:
            self.dialled = time.monotonic()
            self.table.call_on(self.known)
        return others

    def average(self, tensors: list[Tensor], plan: Plan) -> list[Plan]:
        """Replace the tensors with the peers' mean, weighted by samples, and return who took part.

        After a failure that is nobody, and no tensor has changed.
        """
        if not all_finite(tensors):
            raise FloatingPointError(f"non-finite loss or {plan.kind} in epoch {plan.epoch}")
        if plan.peers == 1:
            return [plan]
        try:
            means, group = self.averager.exchange(tensors, plan, weight=plan.samples)
            if not all_finite(means):
                raise ConnectionError(f"a peer sent non-finite {plan.kind}")
        except ConnectionError as error:
            self.fail(str(error))
            return []
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean)
        return group

    def fail(self, reason: str) -> None:
        self.failed_rounds += 1
        self.notify(f"\nround {self.epoch + 1} failed ({self.failed_rounds} so far): {reason}")

    def share(self, state: State) -> None:
        """Offer this state to peers that join or fall behind."""
        self.epoch = state.epoch
        header = [state.epoch, state.step, self.terms, self.shapes]
        self.averager.shared = header, state.tensors
        if not self.settings.client_mode:
            self.averager.state_sharing_priority = state.epoch
            self.averager.allow_state_sharing = True

    def download(self) -> State | None:
        """A whole and finite state from the peer that is furthest on, if one can be had."""
        timeout = self.settings.averaging_timeout
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            found = None
            with suppress(Exception):
                found = self.averager.load_state_from_peers(timeout=4 * timeout)
            if found:
                (epoch, step, terms, shapes), tensors = found
                check_terms(self.terms, terms)
                if shapes != self.shapes:
                    raise Refusal("its network does not match the swarm's")
                if all_finite(tensors) and len(tensors) == len(self.kinds):
                    return State(epoch, step, tensors)
            time.sleep(0.5)
        return None

    def state_dict(self) -> dict[str, Any]:
        identity = self.identity if self.max_peers > 1 else {}  # only if anyone will look for it
        counts = {"max_peers": self.max_peers, "failed_rounds": self.failed_rounds}
        return counts | {"known": self.known, "identity": identity}

    def leave(self) -> None:
        """Stay while others are still ending the last round, then tell them not to wait."""
        deadline = time.monotonic() + self.settings.matchmaking_time
        with suppress(ChildProcessError):  # a cluster's SIGTERM has ended the helpers too
            while any(p.epoch < self.epoch for p in self.others()) and time.monotonic() < deadline:
                time.sleep(0.05)
            self.announce(None, lifetime=10)
        self.close()

    def close(self) -> None:
        self.cleanup.close()


def all_finite(tensors: list[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
