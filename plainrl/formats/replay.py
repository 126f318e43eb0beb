"""An old replay. Each row held a whole n-step sum, where today's holds single steps."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch

from plainrl.formats.fitting import own_wrappers
from plainrl.formats.records import upgrade_records
from plainrl.formats.settings import Settings


def upgrade_replay(old: dict[str, Any], run: Path, replay: Any, args: Any) -> dict[str, Any]:
    """A row becomes a step that nothing follows, with the rest of its discount in `alive`."""
    last = upgrade_records(run)[0][-1]
    settings, rows = last["settings"], old["rows"]
    task = dict(replay.task)
    for name in changed_task(last, list(task), args):
        task[name] = "another"  # the replay refuses it
    for name in "gamma", "n_step":
        if settings["n_step"] > 1 and len(rows) and getattr(args, name) != settings[name]:
            flag = f"--{name.replace('_', '-')} {settings[name]}"
            raise ValueError(f"its replay holds sums made with {flag}; keep it, or use --init-from")

    obs_shape, action_shape = replay.obs.shape[1:], replay.actions.shape[1:]
    widths = [math.prod(obs_shape), math.prod(action_shape), 1, math.prod(obs_shape), 1]
    if rows.shape[1] != sum(widths):
        raise ValueError("its replay is from other spaces; restore them, or use --init-from")
    obs, actions, rewards, next_obs, alive = rows.split(widths, dim=1)
    if settings["n_step"] == 1:
        alive = (alive > 0).float()
    elif "priorities" in old and settings["gamma"] > 0:  # BDQ's was gamma^k, DQN's gamma^(k - 1)
        alive = alive / settings["gamma"]

    counts = {name: value for name, value in old.items() if name != "rows"}
    return counts | {
        "obs": obs.reshape(len(rows), *obs_shape),
        "actions": actions.reshape(len(rows), *action_shape).long(),
        "rewards": rewards[:, 0],
        "next_obs": next_obs.reshape(len(rows), *obs_shape),
        "alive": alive[:, 0],
        "following": torch.full((len(rows),), -1),
        "counted": old["added"],
        "task": task,
    }


def changed_task(invocation: dict[str, Any], names: list[str], args: Any) -> list[str]:
    """Those of these settings that differ from an invocation's, or whose files do."""
    then: Settings = {"env_kwargs": {}, "env_wrappers": [], "min_reward": None}
    then |= invocation["settings"]
    now = json.loads(json.dumps({name: getattr(args, name) for name in names}))
    now["env_wrappers"] = own_wrappers(args.env_wrappers)
    changed = [name for name in names if then.get(name, now[name]) != now[name]]

    files = sys.modules[type(args).__module__].hash_named_files(args)
    for name, hashes in invocation.get("files", {}).items():
        if name in names and files.get(name, hashes) != hashes:
            changed.append(name)
    return changed
