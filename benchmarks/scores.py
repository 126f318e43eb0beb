"""Train a script on several environments and seeds. Flags not listed here go to the script.

    python benchmarks/scores.py trpo_mpi.py --env-ids Hopper-v5 Walker2d-v5 --jobs 2 --agent ppo

Given the same command again, it skips the runs that finished and resumes the others.
"""

import argparse
import fcntl
import os
import re
import shlex
import signal
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OWN_FLAGS = "--seed", "--env-id", "--run-dir", "--resume", "--evaluate"


def slug(words: list[str]) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", " ".join(words)).strip("-")


def run_name(script: Path, env_id: str | None, seed: int, flags: list[str]) -> str:
    """It holds the flags, so that a run with other flags is never taken for this one."""
    name = slug([script.stem, *flags])[:100]
    digest = f"-{zlib.crc32(shlex.join(flags).encode()):08x}" if flags else ""
    return f"{slug([env_id or 'default'])}__{name}{digest}__{seed}"


class Runner:
    def __init__(self, script: Path, flags: list[str]) -> None:
        self.script, self.flags, self.signal = script, flags, 0
        self.processes: list[subprocess.Popen[bytes]] = []

    def stop(self, number: int, _frame: object) -> None:
        """Have the runs save. Not with SIGINT: after the terminal's, a second would not wait."""
        self.signal = number
        for process in self.processes:
            process.terminate()

    def run(self, directory: Path, env_id: str | None, seed: int) -> bool:
        """Bring one run to its end, and return whether it got there."""
        done, log_path = directory / "finished", directory / "log.txt"
        if done.exists() or self.signal:
            return self.report(directory, "finished earlier" if done.exists() else "not started")
        directory.mkdir(parents=True, exist_ok=True)
        with open(log_path, "ab") as log:
            try:  # the run inherits this lock, so it holds even if this program is killed
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return self.report(directory, "still running elsewhere")
            if (directory / "checkpoint.pt").exists():
                place = ["--resume", str(directory)]
            else:
                (directory / "config.json").unlink(missing_ok=True)  # it died before it began
                place = ["--run-dir", str(directory), "--seed", str(seed)]
                place += ["--env-id", env_id] if env_id else []
            self.report(directory, "resuming" if "--resume" in place else "starting")
            command = [sys.executable, str(self.script), *place, *self.flags]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self.processes.append(process)
            if self.signal:
                process.terminate()
            status = process.wait()
        if status == 0:
            done.touch()
            return self.report(directory, "finished")
        last = log_path.read_text(errors="replace").strip().splitlines()[-1:]
        return self.report(directory, "stopped" if self.signal else f"failed: {' '.join(last)}")

    @staticmethod
    def report(directory: Path, state: str) -> bool:
        sys.stdout.write(f"{directory}: {state}\n")
        sys.stdout.flush()
        return state.startswith("finished")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("script", type=Path, help="one of the scripts, or your copy of one")
    parser.add_argument("--env-ids", nargs="+", default=[None], help="default: the script's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="default: 1 2 3")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; they share the cores")
    parser.add_argument("--log-dir", type=Path, default=Path("runs"), help="default: runs")
    args, flags = parser.parse_known_args()
    flags = [flag for flag in flags if flag != "--"]
    if not args.script.is_file() or args.jobs < 1:
        parser.error("give a script that exists, and --jobs of at least 1")
    if own := {flag.split("=")[0].replace("_", "-") for flag in flags} & set(OWN_FLAGS):
        parser.error(f"{own.pop()} is set for each run; use --seeds, --env-ids and --log-dir")

    threads = ["--num-threads", str(max(1, (os.cpu_count() or 1) // args.jobs))]
    runner = Runner(args.script, (threads if args.jobs > 1 else []) + flags)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, runner.stop)
    runs = {
        args.log_dir / run_name(args.script, env_id, seed, flags): (env_id, seed)
        for seed in args.seeds
        for env_id in args.env_ids
    }
    with ThreadPoolExecutor(args.jobs) as pool:
        finished = sum(pool.map(lambda path: runner.run(path, *runs[path]), runs))
    print(f"{finished} of {len(runs)} runs finished; each has its output in log.txt")
    sys.exit(128 + runner.signal if runner.signal else int(finished < len(runs)))


if __name__ == "__main__":
    main()
