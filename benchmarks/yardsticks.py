"""Score random play, and the scripted cleaner, on the episodes that dqn_factory.py is evaluated on.

    python -m benchmarks.yardsticks --num-agents 2 --eval-episodes 30
    python -m benchmarks.yardsticks --env-id mpe2.simple_spread_v4 --eval-episodes 100

It takes that script's flags, and plays the evaluations of three seeds, from `--seed` on. The task
must end by itself, and have no action mask.
"""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from dqn_factory import derive_seeds, make_env, parse_args
from environments.adapters.base import find
from environments.adapters.own import Own
from environments.dirt_factory import DirtFactory
from environments.scripted_cleaner import ScriptedCleaner

Policy = Callable[[Any], Any]


def scripted(env: Any, seed: int) -> Policy:
    return ScriptedCleaner(env.unwrapped, seed)


def random(env: Any, seed: int) -> Policy:
    env.action_space.seed(seed)
    return lambda _: env.action_space.sample()


def play(env: Any, make_policy: Callable[[Any, int], Policy], seed: int) -> float:
    policy, total, ended = make_policy(env, seed + 1), 0.0, False
    obs, _ = env.reset(seed=seed)
    while not ended:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, ended = total + reward, terminated or truncated
    return total


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    env = find(make_env(args, evaluation=False), Own)  # without the learner's wrappers
    assert env
    runs = range(args.seed, args.seed + 3)
    evaluations = [derive_seeds(run, "evaluation", args.eval_episodes) for run in runs]
    players = [scripted, random] if isinstance(env.unwrapped, DirtFactory) else [random]
    for player in players:
        means = [fmean(play(env, player, seed) for seed in seeds) for seeds in evaluations]
        print(f"{player.__name__}: {fmean(means):.1f} ({', '.join(f'{x:.1f}' for x in means)})")


if __name__ == "__main__":
    main()
