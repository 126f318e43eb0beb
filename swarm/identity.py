"""A peer's key and port. A resumed peer keeps them, so that the others can find it again."""

import platform
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Identity = dict[str, Any]  # its key, host and port; empty for a peer that nobody can call


def read_identity(key_file: Path, addresses: Sequence[str]) -> Identity:
    port = re.search(r"/tcp/(\d+)", " ".join(addresses))
    if not port:
        return {}
    return {"key": key_file.read_bytes().hex(), "host": platform.node(), "port": int(port[1])}


def restore_identity(saved: Identity, key_file: Path, host_maddrs: Sequence[str]) -> list[str]:
    """Write the saved key, if the old address can be had again, and return where to listen."""
    if saved.get("host") != platform.node() or not is_free(host_maddrs[0], saved["port"]):
        return list(host_maddrs)
    key_file.write_bytes(bytes.fromhex(saved["key"]))
    return [re.sub("/tcp/0$", f"/tcp/{saved['port']}", address) for address in host_maddrs]


def is_free(address: str, port: int) -> bool:
    """It may be taken by a copy of this very run, which must then remain another peer."""
    host = re.match("/ip4/([^/]+)", address)
    try:
        socket.create_server((host[1] if host else "localhost", port)).close()
    except OSError:
        return False
    return True
