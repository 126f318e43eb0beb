"""Make a run that can be resumed from a slim PPO agent whose own run directory is gone.

    python -m benchmarks.revive agents/breakout runs/breakout benchmarks/results/ppo_atari.json
    python ppo_atari.py --resume runs/breakout

It goes on from the agent's step, so the learning rate keeps its schedule, but Adam's moments start
anew. run.json says so, with `revived_at`.
"""

import shutil
import sys
import time
from pathlib import Path

import torch
import tyro
from torch.utils.tensorboard import SummaryWriter

import ppo_atari
from plainrl.records.identity import Settings, essential
from plainrl.records.runs import RETURN, read_directory, read_runs


def agree(ours: Settings, theirs: Settings) -> bool:
    """On the settings that both have. A record may be older than some of the agent's."""
    return all(theirs.get(name, value) == value for name, value in essential(ours).items())


def main(agent: Path, output: Path, results: Path, /) -> None:
    """Write the run directory `output`.

    Args:
        agent: a directory that benchmarks.slim made, from a run of ppo_atari.py
        output: the new directory
        results: a file that benchmarks.record made, with that run's curve so far
    """
    slim = read_directory(agent)
    if slim.name != "ppo_atari":
        sys.exit(f"{agent} is from {slim.name}.py; only runs of ppo_atari.py can be revived")
    saved = torch.load(agent / "checkpoint.pt", weights_only=True)
    step = saved["global_step"]
    runs = read_runs([results])[0]
    same = [run for run in runs if run.steps == step and agree(run.config, slim.config)]
    if len(same) != 1:
        sys.exit(f"{results} has {len(same)} runs with the settings and steps of {agent}, not one")

    output.mkdir(parents=True)
    shutil.copy(agent / "config.json", output)
    weights = [x for name, x in saved["agent"].items() if name.endswith(("weight", "bias"))]
    group = {"params": list(range(len(weights)))}
    saved["optimizer"] = {"state": {}, "param_groups": [group], "weights": weights}
    torch.save(saved, output / "checkpoint.pt")
    slim.invocations[-1]["revived_at"] = step
    ppo_atari.write_json(output / "run.json", {"invocations": slim.invocations})
    with SummaryWriter(output) as writer:
        began = time.time()
        for at, minutes, score in same[0].curve:
            writer.add_scalar(RETURN, score, round(at), walltime=began + 60 * minutes)


if __name__ == "__main__":
    tyro.cli(main)
