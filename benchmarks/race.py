"""Time how long one thread, and then a swarm of one thread a peer, take to reach a score.

    python -m benchmarks.race runs/race --score 18 --seeds 1 2 3 -- --env-id Pong --preset quick

What follows `--` goes to the scripts. The clock starts when the first process is launched, so it
counts start-up and joining. The score is the mean of the last games that ended on any peer.
Runs are stopped once it is reached, and can be resumed.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plainrl.records.events import Follower
from plainrl.records.runs import RETURN

ROOT = Path(__file__).parent.parent
Game = tuple[float, int, float]  # when it ended, on which of its peer's steps, and its score
Goal = Callable[[list[list[Game]]], object]


class Racer:
    """One process, with its run directory and, beside that, its log."""

    def __init__(self, script: str, directory: Path, flags: Sequence[str]) -> None:
        self.directory, self.log = directory, directory.with_suffix(".log")
        own = "--run-dir", str(directory), "--num-threads", "1"
        with self.log.open("x") as log:
            command = sys.executable, str(ROOT / script), *own, *flags
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        self.events = EventAccumulator(str(directory), size_guidance={"scalars": 0})

    def pause(self) -> None:
        if self.process.poll() is not None:
            sys.exit(f"it ended early: see {self.log}")
        time.sleep(0.1)

    def invitation(self) -> list[str]:
        while not (found := re.search("--initial-peers /.*", self.log.read_text())):
            self.pause()
        return found[0].split()

    def games(self) -> list[Game]:
        if not self.directory.exists() or RETURN not in self.events.Reload().Tags()["scalars"]:
            return []
        return [(e.wall_time, e.step, e.value) for e in self.events.Scalars(RETURN)]


def first_reached(peers: list[list[Game]], score: float, window: int) -> tuple[float, int] | None:
    """The time, and all peers' steps together, at which the last `window` games first average
    `score`."""
    pooled = [(game, i) for i, games in enumerate(peers) for game in games]
    steps = [0] * len(peers)
    scores = []
    for (when, step, value), i in sorted(pooled):
        steps[i] = step
        scores.append(value)
        if len(scores) >= window and fmean(scores[-window:]) >= score:
            return when, sum(steps)
    return None


def run(
    prefix: Path, peers: int, flags: list[str], replace_at: int | None, goal: Goal
) -> list[Racer]:
    """Train until `goal` holds, or to the end. Returns all who took part."""
    script = "ppo_atari.py" if peers == 1 else "ppo_atari_hivemind.py"
    racers = [Racer(script, Path(f"{prefix}-0"), flags)]

    def join() -> None:
        directory = Path(f"{prefix}-{len(racers)}")
        racers.append(Racer(script, directory, flags + racers[0].invitation()))

    try:
        for _ in range(peers - 1):
            join()
        if replace_at and peers > 1:
            victim, follower = racers[-1], Follower(racers[-1].directory)
            while follower.step() < replace_at:
                victim.pause()
            victim.process.kill()
            victim.process.wait()
            join()
        while any(racer.process.poll() is None for racer in racers):
            if goal([racer.games() for racer in racers]):
                break
            time.sleep(5)
    finally:
        for racer in racers:
            racer.process.terminate()
        for racer in racers:
            racer.process.wait()
    return racers


def main(
    output: Path,
    /,
    score: float,
    seeds: tuple[int, ...] = (1, 2, 3),
    peers: tuple[int, ...] = (1, 2),
    window: int = 16,
    replace_at: int | None = None,
    flags: tyro.conf.Suppress[Sequence[str]] = (),
) -> None:
    """Print a line of JSON for each seed and number of peers.

    Args:
        output: where the runs go
        score: the mean to reach
        seeds: each is run in turn
        peers: the sizes to compare; 1 is ppo_atari.py
        window: the number of games in the mean
        replace_at: kill the last peer after this many steps of its own, and start a new one
    """
    output.mkdir(parents=True, exist_ok=True)
    goal = partial(first_reached, score=score, window=window)
    for seed in seeds:
        for count in peers:
            began, prefix = time.time(), output / f"seed{seed}-peers{count}"
            racers = run(prefix, count, [*flags, "--seed", str(seed)], replace_at, goal)
            reached = goal([racer.games() for racer in racers])
            line = {
                "seed": seed,
                "peers": count,
                "minutes": reached and round((reached[0] - began) / 60, 2),
                "steps": reached and reached[1],
                "statuses": [racer.process.returncode for racer in racers],
            }
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    passed_on = sys.argv[cut + 1 :]
    tyro.cli(partial(main, flags=passed_on), args=sys.argv[1:cut])
