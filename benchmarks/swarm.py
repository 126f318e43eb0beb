"""Run two peers of ppo_atari_hivemind.py on this machine, with the flags given, and print figures.

    python -m benchmarks.swarm --swarm-timesteps 32768 --num-threads 1 --averaging-compression

The rate is the swarm's steps over the first peer's time, the seconds before the second has joined
included. The bytes are all that crossed the loopback interface, so keep other traffic off it.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

import ppo_atari_hivemind as script


def peer(flags: list[str], folder: Path) -> None:
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY), descriptor)
    script.main(flags)


def start(flags: list[str], folder: Path) -> tuple[multiprocessing.process.BaseProcess, list[str]]:
    """A peer that has begun to train, and the flag with which others join it."""
    folder.mkdir()
    for name in ("out", "err"):
        (folder / name).touch()
    process = multiprocessing.get_context("fork").Process(target=peer, args=(flags, folder))
    process.start()
    while not (found := re.search("--initial-peers /.*", (folder / "err").read_text())):
        if not process.is_alive():
            sys.exit((folder / "err").read_text())
        time.sleep(0.05)
    return process, found[0].split()


def loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return sum(counter.bytes_sent for name, counter in counters.items() if name in ("lo", "lo0"))


def main(flags: list[str]) -> None:
    for module in "torch._dynamo", "hivemind":  # or each peer would spend seconds on them
        with suppress(ImportError):  # the peer then says what to install
            import_module(module)

    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "first"), Path(scratch, "second")
        first, invitation = start(flags, folders[0])
        try:
            second, _ = start(flags + invitation, folders[1])
        except SystemExit:
            first.terminate()
            raise
        before = loopback_bytes()  # after the second peer has fetched the state
        for process, folder in zip((first, second), folders, strict=True):
            process.join()
            if process.exitcode:
                print((folder / "err").read_text(), file=sys.stderr)
        if first.exitcode or second.exitcode:
            sys.exit(1)
        results = [json.loads((folder / "out").read_text()) for folder in folders]
    total = {
        key: sum(result[key] for result in results) for key in ("seconds", "averaging_seconds")
    }
    figures = {
        "steps_per_second": results[0]["swarm_steps"] / results[0]["seconds"],
        "averaging_share": total["averaging_seconds"] / total["seconds"],
        "bytes_a_round": (loopback_bytes() - before) // max(1, results[0]["swarm_epoch"]),
    }
    print(json.dumps(figures | {"peers": results}))


if __name__ == "__main__":
    main(sys.argv[1:])
