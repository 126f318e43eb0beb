"""One run of a script, as a process with a log."""

import hashlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from plainrl.errors import UserError, one_line
from plainrl.records.identity import Settings, Traits, conflicts
from plainrl.records.runs import DAMAGE, read_invocations, read_result

FINISHED, STOPPED, NOT_STARTED = "finished", "stopped", "not started"
STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


def environment(home: Path) -> dict[str, str]:
    """A snapshot must find the modules that lie beside its original."""
    paths = filter(None, [str(home), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@cache
def repository(home: Path) -> dict[str, str]:
    """Makes a snapshot record its original's git commit, wherever --log-dir is."""
    with suppress(OSError, subprocess.SubprocessError):
        question = ["git", "rev-parse", "--absolute-git-dir", "--show-toplevel"]
        answer = subprocess.check_output(question, cwd=home, stderr=subprocess.DEVNULL)
        paths = os.fsdecode(answer).splitlines()
        return dict(zip(["GIT_DIR", "GIT_WORK_TREE"], paths, strict=False))
    return {}


@dataclass
class Plan:
    """What a run is to be made of, beside its script and seed."""

    settings: Settings
    files: Traits  # hashes, as in run.json
    code: Traits
    watched: Traits  # the same, by path

    def edited(self) -> list[str]:
        """The files that are no longer as they were when the command started."""

        def sha256(path: str) -> str:
            with suppress(OSError), open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
            return "gone"

        return [path for path, sha in self.watched.items() if sha256(path) != sha]

    def differences(self, directory: Path) -> list[str]:
        """The files and modules in which the run there departs from this plan."""
        found = []
        with suppress(UserError, *DAMAGE):
            for call in read_invocations(directory):
                found += conflicts(self.files, call.get("files", {}))
                found += conflicts(self.code, call.get("code", {}))
        return found

    def has_made(self, directory: Path) -> bool:
        with suppress(UserError, *DAMAGE):
            return "code" in read_invocations(directory)[0] and not self.differences(directory)
        return False


@dataclass
class Job:
    directory: Path
    script: Path
    home: Path  # the folder of the script's original
    flags: list[str]
    plan: Plan
    note: str = ""  # what sets it apart in its grid
    state: str = NOT_STARTED  # or FINISHED, STOPPED, or what went wrong

    def __post_init__(self) -> None:
        self.log = self.directory / "log.txt"
        if self.has_finished():
            self.state = FINISHED

    def __str__(self) -> str:
        return f"{self.directory}{f' ({self.note})' if self.note else ''}: {self.state}"

    def has_finished(self) -> bool:
        with suppress(UserError, *DAMAGE):
            has_ended = bool(read_result(self.directory).get("finished"))
            return has_ended and not self.plan.differences(self.directory)
        return False

    def start(
        self, threads: int | None, gpu: str | None, prepare: Callable[[], object] | None
    ) -> subprocess.Popen[bytes]:
        threads = self.plan.settings["num_threads"] or threads
        variables = environment(self.home) | repository(self.home)
        if threads:  # NumPy's pool does not listen to the script's flag
            variables["OMP_NUM_THREADS"] = str(threads)
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        # Always given, or a resumed run would keep those of its last invocation.
        limits = f"--num-threads {threads} --max-minutes {self.plan.settings['max_minutes']}"
        place = ["--run-dir", str(self.directory), "--auto-resume"]
        command = [sys.executable, str(self.script), *self.flags, *limits.split(), *place]
        with open(self.log, "ab", buffering=0) as log:
            log.write(os.fsencode(f"$ {shlex.join(command)}\n"))
            return subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=prepare,
            )

    def end(self, status: int, asked_to_stop: bool) -> None:
        if self.has_finished():
            self.state = FINISHED
        elif edited := self.plan.differences(self.directory):
            self.state = f"not counted: {edited[0]} changed as it started"
        elif asked_to_stop or status == 0 or status - 128 in STOPS:  # by --max-minutes or a signal
            self.state = STOPPED
        elif status > 255:  # as Windows reports a crash
            self.state = f"failed: crashed with status 0x{status:X}"
        elif status < 0:
            self.state = f"failed: {signal.strsignal(-status)} (signal {-status})"
        else:
            self.state = f"failed: {last_line(self.log)}"


def last_line(log: Path) -> str:
    with suppress(OSError):
        return one_line("".join(log.read_text(errors="replace").strip().splitlines()[-1:]))
    return ""
