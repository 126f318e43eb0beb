"""Score the scripted cleaner and random play on the episodes that dqn_factory.py is evaluated on.

    python -m benchmarks.yardsticks --num-agents 2 --eval-episodes 30

It takes that script's flags, and plays the evaluations of three seeds, from `--seed` on.
"""

from statistics import fmean
from typing import Any

from dqn_factory import make_env, parse_args
from environments.adapters import derive_seeds
from environments.scripted_cleaner import ScriptedCleaner


def play(world: Any, scripted: bool, seed: int) -> float:
    cleaner, total, ended = ScriptedCleaner(world, seed + 1), 0.0, False
    world.action_space.seed(seed + 1)
    obs, _ = world.reset(seed=seed)
    while not ended:
        action = cleaner(obs) if scripted else world.action_space.sample()
        obs, reward, terminated, truncated, _ = world.step(action)
        total, ended = total + reward, terminated or truncated
    return total


def main() -> None:
    args = parse_args()
    world = make_env(args, evaluation=False).unwrapped
    runs = range(args.seed, args.seed + 3)
    evaluations = [derive_seeds(run, "evaluation", args.eval_episodes) for run in runs]
    for name in ("scripted", "random"):
        means = [fmean(play(world, name == "scripted", s) for s in seeds) for seeds in evaluations]
        print(f"{name}: {fmean(means):.1f} ({', '.join(f'{mean:.1f}' for mean in means)})")


if __name__ == "__main__":
    main()
