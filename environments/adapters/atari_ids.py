"""Which ids name one of ale-py's games, and which keywords such a game takes."""

import importlib
from typing import Any

import gymnasium as gym
from ale_py.env import AtariEnv
from gymnasium.envs.registration import EnvSpec

MAX_FRAMES = 108_000  # half an hour of play

# What an Atari game's keywords can set. The C++ emulators lack the first two.
ATARI_OPTIONS = {
    "mode": int,
    "difficulty": int,
    "full_action_space": bool,
    "repeat_action_probability": float | int,
    "frameskip": int,
    "max_num_frames_per_episode": int,
}


def find_spec(env_id: str) -> EnvSpec | None:
    """The registration that `env_id` names, or None if it is not of ale-py's emulator."""
    module, _, name = env_id.rpartition(":")
    try:
        importlib.import_module(module or "ale_py")
    except ModuleNotFoundError:
        return None  # gym.make words the complaint
    for spec in gym.registry.values():
        is_atari = spec.entry_point in ("ale_py.env:AtariEnv", "ale_py:AtariEnv", AtariEnv)
        if is_atari and "game" in spec.kwargs:
            nicknames = spec.name, f"{spec.name}NoFrameskip-v4", spec.kwargs["game"]
            if name == spec.id or name in nicknames:
                return spec
    return None


def find_rom(env_id: str) -> str | None:
    """The ROM that `env_id` names, or None if it is not one of ale-py's games."""
    spec = find_spec(env_id)
    return spec.kwargs["game"] if spec else None


def registered_options(spec: EnvSpec) -> dict[str, Any]:
    """The keywords of an id that a user registered. ale-py's own ids only name their game."""
    title = spec.kwargs["game"].title().replace("_", "")
    own_ids = [f"{title}{kind}-v{version}" for kind in ("", "NoFrameskip") for version in (0, 4)]
    if spec.id in (f"ALE/{title}-v5", *own_ids):
        return {}
    if spec.additional_wrappers:
        raise gym.error.Error("an Atari id cannot bring wrappers; name them with --env-wrappers")
    options = {name: value for name, value in spec.kwargs.items() if name != "game"}
    return options | {"max_episode_steps": spec.max_episode_steps}


def checked_options(given: dict[str, Any], sticky_actions: float) -> dict[str, Any]:
    """The emulator's keywords, with the standard values for those that are not `given`."""
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("obs_type") in ("rgb", "grayscale"):  # the preprocessing makes both grey
        del given["obs_type"]
    steps = given.pop("max_episode_steps", None)
    for name, value in given.items():
        if not isinstance(value, ATARI_OPTIONS.get(name, ())):
            known = ", ".join([*ATARI_OPTIONS, "max_episode_steps"])
            raise gym.error.Error(f"cannot honour {name}={value!r}; Atari's keywords are {known}")
    standard = dict(frameskip=4, max_num_frames_per_episode=MAX_FRAMES)
    options = standard | {"repeat_action_probability": sticky_actions} | given
    if sticky_actions and options["repeat_action_probability"] != sticky_actions:
        raise gym.error.Error("give only one of --sticky-actions and repeat_action_probability")
    if not 0 <= options["repeat_action_probability"] <= 1:
        raise gym.error.Error("repeat_action_probability must be from 0 to 1")
    for limit in (options["frameskip"], options["max_num_frames_per_episode"], steps):
        if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**31):
            raise gym.error.Error(f"frameskip and limits must be from 1 to 2**31, not {limit!r}")
    if steps:
        options["max_num_frames_per_episode"] = min(steps * options["frameskip"], 2**31 - 1)
    return options
