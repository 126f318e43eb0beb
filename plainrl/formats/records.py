"""The history and the result of an old run."""

import math
from pathlib import Path
from typing import Any

from plainrl.formats.settings import Settings, read_json, script_of, upgrade_config, view_of

Result = dict[str, Any]
Invocation = dict[str, Any]


def upgrade_records(directory: Path) -> tuple[list[Invocation], Result]:
    """A run directory's invocations, and its result, which is empty if it has none."""
    config = read_json(directory / "config.json")
    invocations = read_json(directory / "run.json").get("invocations", [])
    _, result, invocations = upgrade_run(config, read_json(directory / "result.json"), invocations)
    return invocations, result


def upgrade_run(
    config: Settings, result: Result, invocations: list[Invocation]
) -> tuple[Settings, Result, list[Invocation]]:
    """What a run of any format wrote down, in today's terms.

    An invocation changes only in its settings. The rest of the first one is the run's id in W&B.
    """
    if "format_version" in config or "view_of_format" in config:  # a record may be upgraded already
        return config, result, invocations
    history = [dict(invocation) for invocation in invocations or [{}]]  # format 1 has none
    for invocation in history:
        if "settings" in invocation:  # from format 3 on
            invocation["settings"] = as_trained(invocation["settings"])
    history[-1]["settings"] = as_trained(config)
    if result and "finished" not in result:
        result = result | {"finished": had_finished(config, result)}
    return as_trained(config), result, history


def as_trained(config: Settings) -> Settings:
    """Settings that say what a run did, so that it is not taken for one that did otherwise."""
    # A record leaves out the two settings by which a run's config is known.
    settings = upgrade_config({"resume": None, "run_dir": None} | config)
    if script_of(config) in ("dqn_factory", "bdq_bipedal"):
        settings = {"normalize_obs": False, "normalize_rewards": False} | settings
    if script_of(config).startswith("ppo_atari"):
        settings = {"normalize_obs": False} | settings
    return settings | {"view_of_format": view_of(config)}


def had_finished(config: Settings, result: Result) -> bool:
    """Format 1 did not say. It evaluated unless a signal stopped it."""
    has_all_steps = bool(result["steps"] >= config["total_timesteps"])
    if not result.get("eval_episodes"):
        return has_all_steps and not config.get("eval_episodes")
    had_time_left = (result["seconds"] or 0) < 60 * (config.get("max_minutes") or math.inf)
    return has_all_steps or had_time_left
