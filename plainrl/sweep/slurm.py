"""Runs jobs as a Slurm array, through submitit. One that runs out of time saves and is requeued."""

import argparse
import getpass
import io
import math
import shutil
import signal
import subprocess
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from plainrl.errors import UserError, one_line, user_error
from plainrl.sweep.jobs import FINISHED, STOPPED, STOPS, Job, last_line
from plainrl.sweep.pool import Pool, Slot, catching
from plainrl.sweep.progress import Progress

NAME = "plainrl"
TICKET = "slurm_job.txt"  # in a run directory: the id of the last job that was sent for it
QUEUE_SECONDS = 15  # between questions to the scheduler, which a whole cluster shares
WARNING_SECONDS = 120  # that a run has to save in, before its time is up


class Task(submitit.helpers.Checkpointable):
    """What a node runs."""

    def __call__(self, job: Job, threads: int) -> str:
        warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]

        def shield() -> None:
            """Slurm may warn every process of a job, and this signal would kill the script."""
            signal.signal(warning, signal.SIG_IGN)

        pool = Pool([Slot(threads)], Progress(1, shown=False), [warning, *STOPS], shield)
        pool.run([iter([job])])
        if warning in pool.caught and job.state != FINISHED:
            signal.raise_signal(warning)  # now that the run is saved, submitit may requeue it
        return job.state


def make_executor(args: argparse.Namespace, folder: Path) -> submitit.Executor:
    shared = {"signal_delay_s": int(min(WARNING_SECONDS, 20 * args.time)), "stderr_to_stdout": True}
    executor: submitit.Executor
    if args.executor == "local":
        executor = submitit.LocalExecutor(folder, max_num_timeout=args.requeues)
        executor.update_parameters(timeout_min=args.time, gpus_per_node=args.gpus, **shared)
        return executor
    options = (option.lstrip("-").partition("=") for option in args.sbatch)
    executor = submitit.SlurmExecutor(folder, max_num_timeout=args.requeues)
    executor.update_parameters(
        job_name=NAME,
        partition=args.partition,
        time=math.ceil(args.time),
        cpus_per_task=args.cores,
        gpus_per_node=args.gpus or None,
        mem=args.memory,
        array_parallelism=args.jobs or 256,
        # Some versions of srun do not inherit the cores. The script is its own single MPI rank.
        srun_args=[f"--cpus-per-task={args.cores}", "--mpi=none"],
        additional_parameters={"requeue": True} | {key: x or True for key, _, x in options},
        **shared,
    )
    return executor


def queued_ids() -> set[str]:
    command = ["squeue", "--noheader", "--array", "--format=%i", "--user", getpass.getuser()]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise UserError(f"Slurm does not answer ({one_line(answer.stderr)})")
    return set(answer.stdout.split())


def require_slurm(args: argparse.Namespace) -> None:
    if args.executor == "slurm" and not shutil.which("sbatch"):
        raise UserError("--slurm needs sbatch, so run this on the cluster's login node")


class Array:
    """The jobs of a sweep, each with the Slurm job that carries it out."""

    def __init__(self, jobs: list[Job], args: argparse.Namespace) -> None:
        """Submits them, but for those that an earlier command left in the queue."""
        folder, self.on_slurm = args.log_dir / "slurm", args.executor == "slurm"
        queue = queued_ids() if self.on_slurm else set()
        self.open: list[tuple[Job, submitit.Job[Any]]] = []
        new = []
        for job in jobs:
            ticket = job.directory / TICKET
            if ticket.exists() and (sent := ticket.read_text()) in queue:
                self.open.append((job, submitit.SlurmJob(folder, sent)))
            else:
                new.append(job)
        if new:
            self.submit(new, make_executor(args, folder), args.cores)
        for job, sent_job in self.open:
            job.state = f"job {sent_job.job_id}"
        self.asked = time.monotonic()

    def submit(self, jobs: list[Job], executor: submitit.Executor, cores: int) -> None:
        try:
            with redirect_stderr(io.StringIO()):  # submitit prints what it is about to raise
                sent = executor.map_array(Task(), jobs, [cores] * len(jobs))
        except (FailedJobError, FailedSubmissionError) as error:
            raise UserError(f"Slurm refused the jobs ({one_line(error)})") from error
        for job, sent_job in zip(jobs, sent, strict=True):
            with user_error(f"cannot write to {job.directory}", OSError):
                job.directory.mkdir(exist_ok=True)
                (job.directory / TICKET).write_text(sent_job.job_id)
            self.open.append((job, sent_job))

    def gone(self, patience: float) -> set[str]:
        """The ids of jobs that have ended. submitit would ask sacct, which some clusters lack."""
        if not self.on_slurm:
            return {sent.job_id for _, sent in self.open if sent.done()}
        if time.monotonic() - self.asked >= patience:
            self.asked = time.monotonic()
            with suppress(UserError):  # a busy scheduler will answer next time
                return {sent.job_id for _, sent in self.open} - queued_ids()
        return set()

    def cancel(self) -> None:
        """Slurm ends a job with SIGTERM, on which its run saves."""
        if self.on_slurm:
            subprocess.run(["scancel", *(sent.job_id for _, sent in self.open)])
            return
        for _, sent in self.open:
            sent._process.terminate()  # type: ignore[attr-defined]  # cancel() would kill the run

    def wait(self) -> int:
        """Until all have ended. Ctrl-C cancels them, and its number is then returned."""
        progress, cancelled = Progress(len(self.open)), False
        with catching([signal.SIGINT]) as caught:
            while self.open and len(caught) < 2:
                if caught and not cancelled:
                    progress.say("cancelling the jobs, which save; a second Ctrl-C does not wait")
                    self.cancel()
                    cancelled = True
                time.sleep(1 if self.on_slurm else 0.1)
                gone = self.gone(1 if cancelled else QUEUE_SECONDS)
                for job, sent in [pair for pair in self.open if pair[1].job_id in gone]:
                    self.open.remove((job, sent))
                    job.state = FINISHED if job.has_finished() else outcome(sent, cancelled)
                    progress.end(job)
                progress.show([job for job, _ in self.open])
        progress.close()
        return caught[0] if caught else 0


def outcome(sent: submitit.Job[Any], cancelled: bool) -> str:
    """Why a job ended with its run unfinished."""
    if sent.paths.result_pickle.exists():
        with suppress(UncompletedJobError):
            return str(sent.result())
    if cancelled:
        return STOPPED
    return f"failed: see {sent.paths.stdout} ({last_line(sent.paths.stdout) or 'it never started'})"
