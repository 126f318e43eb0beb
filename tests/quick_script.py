"""A script that keeps the run contract, but imports no torch and so starts at once.

It "trains" for --total-timesteps hundredths of a second, and scores best at a learning rate of
0.001 with a width of 40. Each invocation leaves what it saw in run.json.
"""

import argparse
import dataclasses
import fcntl
import hashlib
import json
import math
import os
import signal
import sys
import time
from pathlib import Path

BONUS = 0


class UserError(Exception):
    pass


@dataclasses.dataclass
class Args:
    env_id: str = "Game-v0"
    total_timesteps: int = 1
    learning_rate: float = 0.1
    width: int = 10
    dueling: bool = True
    level: str = ""
    seed: int = 1
    device: str = "cpu"
    num_threads: int | None = None
    exp_name: str = Path(__file__).stem
    run_dir: str = ""
    auto_resume: bool = False
    eval_episodes: int = 1
    eval_max_steps: int = 1
    max_minutes: float | None = None
    config: str = ""


def optional(kind):
    return lambda text: None if text == "None" else kind(text)


def parse_args(argv):
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS)
    kinds = {"num_threads": optional(int), "max_minutes": optional(float)}
    for name, default in vars(Args()).items():
        how = {"type": kinds.get(name, type(default))}
        how = {"action": argparse.BooleanOptionalAction} if how["type"] is bool else how
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, **how)
    if config := parser.parse_args(argv).config:
        parser.set_defaults(**json.loads(Path(config).read_bytes()))
    args = Args(**vars(parser.parse_args(argv)))
    if args.learning_rate <= 0:
        raise UserError("--learning-rate must be above 0")
    return args


def write(path, content):
    path.with_suffix(".tmp").write_text(json.dumps(content))
    path.with_suffix(".tmp").replace(path)


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def named_files(args):
    return {"level": [Path(args.level)]} if args.level else {}


def hash_named_files(args):
    return {name: hash_file(path) for name, (path,) in named_files(args).items()}


def own_modules():
    neighbour = sys.modules.get("neighbour")
    return {"neighbour": Path(neighbour.__file__)} if neighbour else {}


def train(args):
    if args.env_id == "Unknown-v0":
        raise UserError("--env-id Unknown-v0 does not exist")
    run, stops = Path(args.run_dir), []
    assert args.auto_resume or not (run / "config.json").exists()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(
            number, signal.SIG_IGN if args.env_id == "Deaf-v0" else lambda n, _: stops.append(n)
        )
    resumed = (run / "checkpoint.pt").exists()
    step = json.loads((run / "checkpoint.pt").read_text()) if resumed else 0
    calls = json.loads((run / "run.json").read_text())["invocations"] if resumed else []
    fcntl.flock(os.open(run / "run.lock", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    call = {"script": Path(__file__).name, "script_sha256": hash_file(__file__)}
    call |= {"settings": vars(args), "files": hash_named_files(args)}
    call |= {"code": {name: hash_file(path) for name, path in own_modules().items()}}
    call |= {"first_step": step, "pid": os.getpid(), "threads": args.num_threads}
    call |= {"device": args.device, "gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}
    write(run / "config.json", {"format_version": 4} | vars(args))
    write(run / "run.json", {"invocations": [*calls, call]})
    write(run / "checkpoint.pt", step)
    if args.env_id == "Buggy-v0" or args.width == 13:
        raise ZeroDivisionError("a bug in the game")

    deadline = time.monotonic() + 60 * (args.max_minutes or math.inf)
    while step < args.total_timesteps and not stops and time.monotonic() < deadline:
        time.sleep(0.01)
        step += not Path("hold").exists()  # a test can keep it running
    write(run / "checkpoint.pt", step)
    score = BONUS - abs(math.log10(args.learning_rate) + 3) - abs(args.width - 40) / 50
    score += float(Path(args.level).read_text()) if args.level else 0
    result = {"steps": step, "finished": step >= args.total_timesteps, "eval_episodes": 1}
    result["info/is_success"] = float(args.width == 20)
    write(run / "result.json", result | {"eval_return_mean": score + args.seed / 100})
    if stops:
        print(f"stopped by {signal.Signals(stops[0]).name}")
        sys.exit(128 + stops[0])


if __name__ == "__main__":
    train(parse_args(sys.argv[1:]))
