"""An old checkpoint's networks, optimiser and environments."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from plainrl.formats.fitting import CODES
from plainrl.formats.replay import upgrade_replay
from plainrl.formats.settings import Settings, read_json, view_of
from plainrl.formats.states import upgrade_state
from plainrl.formats.views import HUGE

Weights = dict[str, Tensor]


def upgrade(old: dict[str, Any], path: Path, parts: dict[str, Any], args: Any) -> dict[str, Any]:
    """A part that is not asked for stays as it was."""
    config = read_json(path.parent / "config.json")  # today's already, if `path` is a best.pt
    new = dict(old)
    task = new.pop("task", None)
    new["terms"] = task and [task["eval_max_steps"], task["eval_e"]]  # on which best.pt was scored
    if "envs" in parts:
        new["envs"] = upgrade_envs(old, config, parts["envs"], args)
    for name in "agent", "target":
        if name in parts and name in old:
            new[name] = upgrade_network(old[name], parts[name], config, args)
    if "agent" in parts and "log_std" in old["agent"] and "action_centre" in new["agent"]:
        is_rescaled = args.rescale_actions and "envs" in parts
        if is_rescaled and view_of(config) == 2:
            new["agent"] |= action_map_of_format_2(parts["envs"].single_action_space)
    if "optimizer" in parts and "optimizer" in old:
        new["optimizer"] = upgrade_optimizer(old["optimizer"], new, parts)
    if "replay" in parts and "replay" in old:
        new["replay"] = upgrade_replay(old["replay"], path.parent, parts["replay"], args)
    return new


def upgrade_envs(old: dict[str, Any], config: Settings, envs: Any, args: Any) -> dict[str, Any]:
    states = old.get("envs", {}).get("states", [])
    if CODES in args.env_wrappers:  # these statistics move from the network to a wrapper
        agent = old["agent"]
        moments = {name: agent[f"obs_moments.{name}"][0].numpy() for name in ("mean", "var")}
        moments["count"] = stacks_counted(agent, config).item()
        states = [state | {"Codes 1": moments} for state in states or [{}]]
    copies = [upgrade_state(state, config) for state in states]
    return {"spaces": envs.spaces, "copies": copies}  # `fit_to_weights` has compared the spaces


# ---- Networks ----


def upgrade_network(old: Weights, network: nn.Module, config: Settings, args: Any) -> Weights:
    new = {name: x for name, x in old.items() if "_moments." not in name}
    if "obs_moments.mean" in old and CODES not in args.env_wrappers:
        planes = old["obs_moments.mean"].shape[1]
        new["obs_normalizer.count"] = stacks_counted(old, config)
        new["obs_normalizer.mean"] = old["obs_moments.mean"]
        new["obs_normalizer.var"] = old["obs_moments.var"]
        new["obs_normalizer.low"] = torch.zeros(planes, 1, 1)
        new["obs_normalizer.high"] = torch.full((planes, 1, 1), 255.0)
    if "return_moments.mean" in old:
        steps = config["num_steps"] * config["num_envs"]
        mean, var = old["return_moments.mean"], old["return_moments.var"]
        new["reward_normalizer.count"] = old["return_moments.batches"] * steps
        new["reward_normalizer.mean_square"] = var + mean**2
        new["reward_normalizer.largest"] = torch.ones(())  # the divisor was at least 1

    # TRPO added 1e-8 to each variance. An input that never varied was 0, and still is.
    if "return_normalizer.var" in old:
        var = old["obs_normalizer.var"]
        new["obs_normalizer.var"] = torch.where(var > 0, var + 1e-8, 0)
        new["obs_normalizer.scale"] = torch.where(var > 0, (var + 1e-8).rsqrt(), 0)
        new["return_normalizer.var"] = old["return_normalizer.var"] + 1e-8
        new["return_normalizer.scale"] = new["return_normalizer.var"].rsqrt()

    # These were not stored, but worked out from the action space, as a new network has done.
    for name, buffer in network.named_buffers():
        if name in ("bin_values", "action_centre", "action_radius"):
            new[name] = buffer.clone()
    return new


def stacks_counted(agent: Weights, config: Settings) -> Tensor:
    """The pixels' statistics counted rollouts, and read every fourth step of each."""
    stacks: int = math.ceil(config["num_steps"] / 4) * config["num_envs"]
    return agent["obs_moments.batches"] * stacks


def action_map_of_format_2(space: spaces.Box) -> Weights:
    """As `adapters.centre_and_radius`, but loose bounds such as 1e10 count."""
    margin = 0 if np.issubdtype(space.dtype, np.floating) else 0.5
    low, high = space.low.astype(float) - margin, space.high.astype(float) + margin
    has_low = space.bounded_below & (low > -HUGE)
    has_high = space.bounded_above & (high < HUGE)
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    centre, radius = torch.tensor((high + low) / 2), torch.tensor((high - low) / 2)
    return {"action_centre": centre, "action_radius": radius}


# ---- The optimiser ----


def upgrade_optimizer(
    old: dict[str, Any], checkpoint: dict[str, Any], parts: dict[str, Any]
) -> dict[str, Any]:
    """Its moments under today's numbering, and the weights that it trains."""
    trained = [p for group in parts["optimizer"].param_groups for p in group["params"]]
    saved = {}
    for part_name, part in parts.items():
        if isinstance(part, nn.Module):
            for name, p in part.named_parameters():
                saved[p] = checkpoint.get(part_name, {}).get(name, p)

    moments = old["state"]
    count = sum(len(group["params"]) for group in old["param_groups"])
    if count == 1 < len(trained):
        moments = split_moments(moments[0], trained) if moments else {}
    elif "return_normalizer.var" in checkpoint["agent"]:
        # Under TRPO it listed only the critic's weights, which come last.
        moments = {i + len(trained) - count: state for i, state in moments.items()}
    return {"state": moments, "weights": [saved.get(p, p) for p in trained]}


def split_moments(flat: Weights, trained: list[Tensor]) -> dict[int, Weights]:
    """Format 1's DQN kept each moment as one vector, over all the weights in order."""
    sizes = [p.numel() for p in trained]
    moments = {}
    for i, p in enumerate(trained):
        moments[i] = {"step": flat["step"].clone()}
        for name in "exp_avg", "exp_avg_sq":
            moments[i][name] = flat[name].split(sizes)[i].view_as(p).clone()
    return moments
