"""Runs jobs on this machine, several at a time, and stops them so that they save."""

import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import joblib

from plainrl.records.identity import Settings
from plainrl.sweep.jobs import FINISHED, STOPS, Job
from plainrl.sweep.progress import Progress

Lane = Iterator[Job]  # jobs that run in turn; it is asked for each when the last has ended

POLL_SECONDS = 0.1
GRACE_SECONDS = 2  # from a second Ctrl-C to the kill


@dataclass
class Slot:
    threads: int | None  # None leaves it to the script
    gpu: str | None = None


def share_out(jobs: int | None, most: int, gpus: list[str], settings: Settings) -> list[Slot]:
    """A slot for each run at a time. There is no use for more than `most`."""
    cores = joblib.cpu_count()  # heeds the affinity, and a container's quota
    fitting = max(1, cores // (settings["num_threads"] or 1))
    if gpus and ":" in settings["device"]:  # every run is to have that one
        fitting, gpus = 1, []
    size = max(1, min(most, jobs or min(fitting, len(gpus) or fitting)))
    threads = max(1, cores // size) if size > 1 else None
    return [Slot(threads, gpus[i % len(gpus)] if gpus else None) for i in range(size)]


@contextmanager
def catching(numbers: Iterable[int]) -> Iterator[list[int]]:
    """These signals are only noted, in the list. Under nohup, SIGHUP stays ignored."""
    caught: list[int] = []
    heeded = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in heeded}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def lock(path: Path) -> ExitStack:
    """Held until it is closed. Where a file system has no locks, a marker would outlive a kill."""
    held = ExitStack()
    try:
        held.enter_context(filelock.FileLock(path, timeout=0, fallback_to_soft=False))
    except OSError as error:
        if isinstance(error, filelock.Timeout):
            raise
    return held


@dataclass
class Running:
    job: Job
    lane: Lane
    slot: Slot
    process: subprocess.Popen[bytes]
    lock: ExitStack


class Pool:
    def __init__(
        self,
        slots: list[Slot],
        progress: Progress,
        stops: Iterable[int] = STOPS,
        prepare: Callable[[], object] | None = None,
    ) -> None:
        """`prepare` is called in each new process, before the script starts."""
        self.free, self.progress, self.stops, self.prepare = slots[::-1], progress, stops, prepare
        self.running: list[Running] = []

    def run(self, lanes: Iterable[Lane]) -> int:
        """Run the lanes to their ends. Returns the signal that stopped them sooner, or 0."""
        waiting = iter(lanes)
        with catching(self.stops) as self.caught:
            try:
                while not self.caught:
                    while self.free and not self.caught and (lane := next(waiting, None)):
                        self.advance(lane)
                    if not self.running:
                        break
                    time.sleep(POLL_SECONDS)
                    for lane in self.reap():
                        self.advance(lane)
            finally:
                self.stop()
                self.progress.close()
        return self.caught[0] if self.caught else 0

    def advance(self, lane: Lane) -> None:
        """Start the lane's next job that has something to do."""
        while not self.caught and (job := next(lane, None)):
            if job.state != FINISHED and (edited := job.plan.edited()):
                job.state = f"not started: {edited[0]} has changed since the command began"
            elif job.state != FINISHED:
                try:
                    return self.start(job, lane)
                except filelock.Timeout:
                    job.state = "running in another process"
                except OSError as error:
                    job.state = f"failed: {error}"
            self.progress.end(job)

    def start(self, job: Job, lane: Lane) -> None:
        job.directory.mkdir(parents=True, exist_ok=True)
        with lock(job.directory / "log.lock") as held:  # two sweeps must not share a log
            lock(job.directory / "run.lock").close()  # a run can outlive its sweep
            process = job.start(self.free[-1].threads, self.free[-1].gpu, self.prepare)
            self.running.append(Running(job, lane, self.free.pop(), process, held.pop_all()))

    def reap(self) -> list[Lane]:
        """The lanes whose jobs have ended since the last look."""
        ended = [run for run in self.running if run.process.poll() is not None]
        for run in ended:
            self.running.remove(run)
            self.free.append(run.slot)
            run.job.end(run.process.returncode, asked_to_stop=bool(self.caught))
            run.lock.close()
            self.progress.end(run.job)
        self.progress.show([run.job for run in self.running])
        return [run.lane for run in ended]

    def stop(self) -> None:
        """Not with SIGINT: after the terminal's own, a run would take it for a second Ctrl-C."""
        if self.running:
            self.progress.say("saving the runs; a second Ctrl-C does not wait")
        if os.name == "posix":  # on Windows it would kill them
            for run in self.running:
                run.process.terminate()
        deadline = math.inf
        while self.running:
            if signal.SIGINT in self.caught[1:]:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > deadline:
                for run in self.running:
                    run.process.kill()
            time.sleep(POLL_SECONDS)
            self.reap()
