"""The processes in which hivemind works, and their tie to the life of the peer."""

import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.context import ForkProcess
from pathlib import Path

import torch


class Helper(ForkProcess):
    """A process that signals to the peer's group do not reach, and that never outlives the peer."""

    folder: Path  # of the sockets

    def start(self) -> None:
        self.peer_pid = os.getpid()
        super().start()

    def run(self) -> None:
        os.setpgrp()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # a cluster may warn every process
        torch.set_num_threads(1)
        threading.Thread(target=self.end_with_peer, daemon=True).start()
        super().run()

    def end_with_peer(self) -> None:
        while os.getppid() == self.peer_pid:
            time.sleep(0.2)
        shutil.rmtree(self.folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def end(self) -> None:
        """Ask it to stop, and then make sure, along with the daemon that it started."""
        assert self.pid
        with suppress(Exception):
            if self.is_alive():
                self.shutdown()  # type: ignore[attr-defined]  # hivemind's classes have it
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.join()
