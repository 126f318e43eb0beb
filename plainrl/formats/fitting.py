"""The settings that an old run's weights need, and the wrappers for what they used to see."""

import os
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments import adapters, dirt_factory
from environments.adapters.base import Env, find
from environments.adapters.facts import describe_spaces
from environments.adapters.making import wrap
from environments.adapters.masks import has_mask
from environments.adapters.refusals import is_picture
from environments.symmetry import Alternate
from plainrl.formats.settings import PIXEL_FLOOR, SENSES, Settings, read_json, script_of, view_of
from plainrl.formats.views import flat_space, format_3_saw_mask, wide_numbers

PACKAGE = "plainrl.formats."
VIEWS, FRAMES = f"{PACKAGE}views", f"{PACKAGE}frames"
CODES = f"{FRAMES}:Codes"
# The flags that are keywords of a task, with their defaults.
FLAGS_OF: dict[str, Settings] = {
    "DirtFactory": vars(dirt_factory.Settings()),
    "LearningToRun": dict(
        difficulty=2, max_obstacles=3, relative_observations=False, coached=False
    ),
}


def fit_to_weights(settings: Settings, run: Path, _args_class: type | None = None) -> Settings:
    """`settings`, with what the weights of the old `run` need to play as they did."""
    config = read_json(run / "config.json")
    script, view = script_of(config), view_of(config)
    settings = settings | {"env_wrappers": own_wrappers(settings.get("env_wrappers") or ())}

    if script.startswith("ppo_atari"):
        settings = fit_atari(settings, config)
    elif script == "trpo_mpi" and view == 1:
        settings["rescale_actions"] = False
    elif script in ("dqn_factory", "bdq_bipedal"):
        settings = {"normalize_obs": False, "normalize_rewards": False} | settings

    views = []
    with trial(settings, script) as env:
        if env is not None:
            if not is_fine_tuned(settings, run):
                refuse_other_spaces(env, settings, run)
            views = views_for(env, settings, config)
    if CODES in views:  # a grid had a network and a normaliser of its own, whatever the flags said
        settings |= {"network": "small", "normalize_obs": False}
    return settings | {"env_wrappers": [*settings["env_wrappers"], *views]}


def own_wrappers(names: Any) -> list[str]:
    return [name for name in names if not str(name).startswith(PACKAGE)]


def refuse_other_spaces(env: Env, settings: Settings, run: Path) -> None:
    """Format 3 recorded them below the wrappers that are added here, but above the mirror."""
    if settings.get("mirror_frames"):
        env = Alternate(adapters.flatten(env), settings["mirror_frames"])
    now = describe_spaces(env.observation_space, env.action_space)
    invocations = read_json(run / "run.json").get("invocations") or [{}]
    then = invocations[-1].get("spaces", now)
    if then != now:
        problem = f"{run} was trained with {then}, but these are {now}"
        raise gym.error.Error(f"{problem}; restore them, or train on with --init-from")


def is_fine_tuned(settings: Settings, run: Path) -> bool:
    places = [settings.get(name) for name in ("resume", "evaluate", "run_dir")]
    return run not in [Path(place) for place in places if place]


def fit_atari(settings: Settings, config: Settings) -> Settings:
    from common.atari import find_rom  # slow to import

    rom = find_rom(str(config["env_id"]))
    needs = {"normalize_obs": False, "obs_floor": PIXEL_FLOOR}
    needs["clip_rewards"] = view_of(config) == 1 or rom is not None
    if rom and view_of(config) == 1 and settings["env_id"] == config["env_id"]:
        name = config["env_id"].removeprefix("ale_py:")
        if ":" in name:
            raise gym.error.Error(
                f"format 1 played {name} without the Atari preprocessing, which is no longer "
                "possible; use the earlier release, as docs/formats.md shows"
            )
        if name in gym.registry and has_own_keywords(name):  # format 1 ignored them
            settings = settings | {"env_id": rom}
    return needs | settings


def has_own_keywords(env_id: str) -> bool:
    from common.atari import registered_options

    return len(registered_options(gym.spec(env_id))) > 1


@contextmanager
def trial(settings: Settings, script: str) -> Iterator[Env | None]:
    """The user's environment, just to be looked at. None for an Atari game with no wrappers."""
    home, python_state, numpy_state = os.getcwd(), random.getstate(), np.random.get_state()
    try:
        random.seed(0)  # as when a script makes it
        np.random.seed(0)
        try:
            env = make(settings, script)
        except (gym.error.Error, ModuleNotFoundError, ValueError, TypeError) as error:
            raise gym.error.Error(f"--env-id {settings['env_id']}: {error}") from error
        if env is None:
            yield None
        else:
            with closing(env):
                yield env
    finally:
        os.chdir(home)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def make(settings: Settings, script: str) -> Env | None:
    env_id, wrappers = str(settings["env_id"]), list(settings["env_wrappers"])
    keywords = {}
    for task, flags in FLAGS_OF.items():
        for name, default in flags.items():
            value = settings.get(name, default)
            if type(default) is int and isinstance(value, float) and value.is_integer():
                value = int(value)  # typed as 1e3; the script has not checked the settings yet
            if task in env_id and value != default:
                keywords[name] = value
    keywords |= settings.get("env_kwargs", {}) | settings.get("practice_kwargs", {})
    if settings.get("senses") and SENSES not in wrappers:
        wrappers.insert(0, SENSES)

    if script.startswith("ppo_atari"):
        from common.atari import atari_options, make_atari_game

        options = atari_options(env_id, keywords, 0)
        if options:
            return wrap(make_atari_game(options, False, False), wrappers) if wrappers else None
    return adapters.make(env_id, keywords, wrappers)


def views_for(env: Env, settings: Settings, config: Settings) -> list[str]:
    """Only those wrappers without which today's script would see or do something else."""
    script, view = script_of(config), view_of(config)
    names = []
    if view < 3 and find(env, adapters.Squash) is not None:
        names.append(f"{VIEWS}:squash_of_format_2")
    # The mask of another task is not declined: nothing says that this one can be played without.
    is_same_task = settings["env_id"] == config["env_id"]
    if is_same_task and has_mask(env) and not (view == 3 and format_3_saw_mask(env)):
        names.append(f"{VIEWS}:Unmasked")

    if script.startswith("ppo_atari"):
        from plainrl.formats.frames import Bytes  # slow to import

        image = Bytes(env, view)
        if not image.changes_nothing:
            names.append(f"{FRAMES}:frames_of_format_{view}")
        if image.is_grid:
            names.append(CODES)
        return names

    seen, actions = flat_space(env), env.action_space
    if script != "trpo_mpi" and view == 3 and wide_numbers(seen).any():
        names.append(f"{VIEWS}:Compressed")
    is_split = script == "dqn_factory" and view == 1 and seen.shape == actions.shape != (1,)
    if is_split or is_picture(env.observation_space):
        names.append(f"{VIEWS}:Rows")
    takes_whole = isinstance(actions, spaces.Box) and np.issubdtype(actions.dtype, np.integer)
    if script == "trpo_mpi" and view == 1 and takes_whole:
        names.append(f"{VIEWS}:Fractions")
    return names
