"""The settings of an old run, under today's names."""

import json
from pathlib import Path
from typing import Any

import gymnasium as gym

Settings = dict[str, Any]

PIXEL_FLOOR = 5 / 255  # the least standard deviation of a pixel was 5 grey levels
SENSES = "environments.running_senses:Senses"
# A setting that only this script has. The swarm has all of PPO's, so it comes first.
MARKS = {
    "ppo_atari_hivemind": "target_batch_size",
    "ppo_atari": "num_minibatches",
    "bdq_bipedal": "advantage_size",
    "dqn_factory": "munchausen",
    "trpo_mpi": "max_kl",
}
# What a script did before it had the setting.
IMPLIED: dict[str, Settings] = {
    "dqn_factory": {"anneal_lr": False, "n_step": 1},
    "trpo_mpi": {"critic_norm": False},
}


def read_json(path: Path) -> dict[str, Any]:
    """An object, which is empty if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise gym.error.Error(f"cannot read {path} as a JSON object: {error}") from error


def script_of(config: Settings) -> str:
    """The name of the script that has these settings, or of which a copy has them."""
    return next((script for script, mark in MARKS.items() if mark in config), "")


def view_of(config: Settings) -> int:
    """The format by whose rules a run saw its environment. A resume did not change that."""
    if config.get("legacy_env", "env_format" not in config):
        return 1
    return int(config.get("env_format", 2))


def upgrade_config(config: Settings, _args_class: type | None = None) -> Settings:
    """What a file of settings asks of today's script. Unknown settings stay, to be refused.

    Nothing of the old view of the environment is in it: only old weights need that.
    """
    settings = {name: x for name, x in config.items() if name not in ("env_format", "legacy_env")}
    is_of_a_run = "resume" in config and "run_dir" in config
    is_of_a_search = "legacy_env" in config and "eval_max_steps" in config
    if not is_of_a_run and not is_of_a_search:
        return settings  # someone wrote it

    script = script_of(config)
    settings = IMPLIED.get(script, {}) | settings
    if "env_format" not in config:  # before format 3
        settings.pop("cuda_graphs", None)  # it was on, and did not mean torch.compile
        if settings.get("eval_max_steps") == 27_000:  # the default, which now yields to a limit
            settings["eval_max_steps"] = None
    if script.startswith("ppo_atari"):  # where these were not chosen, the task now chooses
        if settings.get("clip_rewards") is None:
            settings.pop("clip_rewards", None)
        if settings.get("normalize_obs"):
            settings["obs_floor"] = PIXEL_FLOOR
        else:
            settings.pop("normalize_obs", None)
    if script == "trpo_mpi" and settings.get("env_wrappers", [])[:1] == [SENSES]:
        settings["senses"] = True
        settings["env_wrappers"] = settings["env_wrappers"][1:]
    return settings
