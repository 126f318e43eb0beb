"""How soon ppo_vector.py, SBX and Stable-Baselines3 reach the Zoo's published scores, in turns.

    python -m benchmarks.sooner cartpole lander --seeds 1 2 3 --output sooner.json

The peers have the Zoo's settings and its budget of steps. Each learner gets one core. Every so many
steps the clock stops, and the likeliest actions play ten episodes. Imports are not counted.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import tyro

from benchmarks import zoo

ROOT = Path(__file__).resolve().parents[1]
LEARNERS = "ppo_vector", "sbx", "stable_baselines3"
EPISODES = 10


class Task(NamedTuple):
    env_id: str
    score: float
    period: int  # steps between evaluations
    work: zoo.Work
    peers_steps: int
    preset: str | None = None


TASKS = {
    "cartpole": Task("CartPole-v1", 500, 2048, "zoo-cartpole", 100_000),
    "lander": Task("LunarLander-v3", 242, 16_384, "zoo-lander", 1_000_000),
    "cheetah": Task("HalfCheetah-v5", 5819, 32_768, "zoo-cheetah", 1_000_000, "mujoco"),
}


class Stop(Exception):
    """The score is reached, or time is up."""


class Judge:
    def __init__(self, task: Task, max_minutes: float) -> None:
        self.task, self.limit = task, 60 * max_minutes
        self.curve: list[tuple[int, float, float]] = []  # steps, seconds and score
        self.started = time.perf_counter()

    def look(self, step: int, play: Callable[[], float]) -> None:
        if step < (len(self.curve) + 1) * self.task.period:
            return
        seconds, score = time.perf_counter() - self.started, play()
        self.curve.append((step, round(seconds, 2), round(score, 1)))
        if score >= self.task.score or seconds > self.limit:
            raise Stop
        self.started = time.perf_counter() - seconds


def train_ours(task: Task, seed: int, judge: Judge) -> None:
    import ppo_vector as script

    class Judged(script.Run):
        def log(self, scalars: dict[str, float]) -> None:
            super().log(scalars)
            judge.look(self.step, self.play)

        def play(self) -> float:
            fresh = replace(self.args, seed=self.step, eval_episodes=EPISODES)
            return fmean(x.score for x in script.evaluate(self.parts()["agent"], trial, fresh))

    with tempfile.TemporaryDirectory() as folder:
        args = script.Args(env_id=task.env_id, preset=task.preset, seed=seed, log_dir=Path(folder))
        trial = script.make_envs(args, 1, evaluation=True)
        vars(script)["Run"] = Judged
        judge.started = time.perf_counter()
        script.train(args)


def train_peer(library: Any, task: Task, seed: int, judge: Judge) -> None:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    def play() -> float:
        envs: VecEnv = make_vec_env(task.env_id, 1, model.num_timesteps)
        if normalizer := model.get_vec_normalize_env():
            envs = VecNormalize(envs, training=False)
            envs.obs_rms = normalizer.obs_rms
        return float(evaluate_policy(model, envs, EPISODES)[0])  # type: ignore[arg-type]

    def train_and_look() -> None:
        train()
        judge.look(model.num_timesteps, play)

    __import__(library)
    judge.started = time.perf_counter()
    model = zoo.make_model(library, task.work, seed)
    train, model.train = model.train, train_and_look
    model.learn(task.peers_steps)


def race(learner: str, name: str, seed: int, max_minutes: float) -> None:
    """Train one learner in this process, and print its curve."""
    import torch._dynamo  # noqa: F401  (the first optimiser would import it, on the clock)

    zoo.keep_to_one_core()
    judge = Judge(TASKS[name], max_minutes)
    try:
        if learner == "ppo_vector":
            train_ours(judge.task, seed, judge)
        else:
            train_peer(learner, judge.task, seed, judge)
    except Stop:
        pass
    print(json.dumps(judge.curve))


def seconds_to(score: float, curve: list[list[float]]) -> float:
    return curve[-1][1] if curve[-1][2] >= score else math.inf


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    /,
    seeds: tuple[int, ...] = (1, 2, 3),
    learners: tuple[str, ...] = LEARNERS,
    max_minutes: float = math.inf,
    sbx_python: Path = ROOT / ".venv-sbx/bin/python",
    output: Path | None = None,
) -> None:
    """Print each learner's seconds to the score. One that does not get there has "inf".

    Args:
        tasks: cartpole, lander or cheetah
        seeds: of the runs
        learners: those that take part
        max_minutes: give a run up after this long
        sbx_python: a Python that has SBX, as made by `make .venv-sbx/.ready`
        output: a JSON file in which to add or replace these runs' curves
    """
    if set(tasks) - set(TASKS) or set(learners) - set(LEARNERS):
        sys.exit(f"error: the tasks are {', '.join(TASKS)}; the learners {', '.join(LEARNERS)}")
    if "sbx" in learners and not sbx_python.exists():
        sys.exit(f"error: no {sbx_python}; run `make .venv-sbx/.ready`, or give --sbx-python")
    saved = json.loads(output.read_bytes()) if output and output.exists() else {}
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    for name in tasks:
        times: dict[str, list[float]] = {learner: [] for learner in learners}
        for seed in seeds:
            for learner in learners:
                call = f"race({learner!r}, {name!r}, {seed}, float('{max_minutes}'))"
                python = str(sbx_python) if learner == "sbx" else sys.executable
                command = [python, "-c", f"from benchmarks.sooner import race; {call}"]
                printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
                curve = saved[f"{name} {learner} {seed}"] = json.loads(printed.splitlines()[-1])
                times[learner].append(seconds_to(TASKS[name].score, curve))
                if output:
                    lines = [f"{json.dumps(key)}: {json.dumps(x)}" for key, x in saved.items()]
                    output.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        for learner, seconds in times.items():
            print(f"{name:10}{learner:20}median {median(seconds):7.1f} s, of {seconds}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
