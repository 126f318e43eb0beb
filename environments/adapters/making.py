"""Makes one environment, as its user describes it: an id, keywords and wrappers."""

import copy
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import HUGE, LOOSE, OWN_REWARD, Env, Step, Wrapper, layers
from environments.adapters.keywords import without_secrets
from environments.adapters.observations import Squash, has_mask
from environments.adapters.state import NORMALISERS

BOX2D_ADVICE = (
    "Box2D is missing: pip install box2d. With no wheel, as on Python 3.14 or Linux on ARM: "
    "pip install swig setuptools, then pip install --no-build-isolation box2d-py"
)


def make(
    env_id: str,
    kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] = (),
    *,
    render_mode: str | None = None,
    settings: Mapping[str, Any] | None = None,
    legacy: bool = False,
    env_format: int = 2,
) -> Env:
    """`gym.make`, then the wrappers that are named as "module:Name", innermost first.

    `kwargs` are the user's --env-kwargs, and `settings` those that a script has flags for.
    The adapters prepare it as runs of `env_format` saw it, or with `legacy` those of format 1.
    """
    # Without the user's keywords these errors are bugs, which keep their traceback.
    complaints = (TypeError, ValueError, KeyError, AssertionError, OSError) if kwargs else ()
    given = {**(settings or {}), **(kwargs or {})}
    if env_id not in gym.registry and ":" not in env_id:
        with suppress(ImportError):
            importlib.import_module("ale_py")  # which registers its games

    def make_with(**defaults: Any) -> Env:
        try:
            return gym.make(env_id, **copy.deepcopy(defaults | given))  # it may change them
        except gym.error.DependencyNotInstalled as error:
            if "Box2D" in str(error):  # Gymnasium's advice fails on Linux on ARM
                raise gym.error.DependencyNotInstalled(BOX2D_ADVICE) from error
            raise
        except complaints as error:
            cause = str(error).split(" was raised from the environment creator")[0]
            shown = without_secrets(dict(kwargs or {}))
            raise gym.error.Error(f"cannot take --env-kwargs {shown}: {cause}") from error

    env = make_with()
    if render_mode:
        env.close()  # first, since a simulator may allow only one instance
        if render_mode not in env.metadata.get("render_modes", ()):
            raise gym.error.UnsupportedMode("it cannot be shown; drop --capture-video, --render")
        given["render_mode"] = render_mode
        is_mujoco = type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco")
        env = make_with(camera_name="track") if is_mujoco else make_with()  # follow the agent
    return wrap(env, wrappers, 1 if legacy else env_format)


def wrap(env: Env, wrappers: Sequence[str], env_format: int) -> Env:
    for name in wrappers:
        try:
            env = pkgutil.resolve_name(name)(Tidy(env, last=False))
        except (ImportError, AttributeError, TypeError, ValueError, AssertionError) as error:
            raise gym.error.Error(f"cannot apply --env-wrappers {name}: {error}") from error
        if not isinstance(env, gym.Env):
            raise gym.error.Error(f"--env-wrappers {name} does not return an environment")
    for layer in list(layers(env)):
        if isinstance(layer, NORMALISERS) and env_format == 2:
            problem = f"a run of format 2 cannot keep {type(layer).__name__}'s statistics"
            raise gym.error.Error(f"{problem}; use today's script, with --env-format 3")
        if isinstance(layer, gym.wrappers.NormalizeReward) and env_format >= 3:
            layer.env = KeepsScore(layer.env)
        if isinstance(layer, Squash) and env_format < 3:
            layer.map_bounds_within(HUGE)
    tidy = Tidy(env)
    tidy.env_format = env_format
    return tidy


class Tidy(Wrapper):
    """Gives plain floats and booleans, and observations that the next step cannot change.

    The outermost one marks the end of the user's environment, and the start of a script's adapters.
    Under a user's wrapper it is not the `last`, and lets a vector of rewards through.
    """

    env_format: int

    def __init__(self, env: Env, last: bool = True) -> None:
        super().__init__(env)
        is_array = isinstance(env.observation_space, spaces.Box | spaces.MultiBinary)
        self.copy: Callable[[Any], Any] = np.array if is_array else copy.deepcopy
        self.last = last

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.copy(obs), info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if isinstance(reward, float):
            reward = float(reward)
        elif np.asarray(reward).size == 1:
            reward = float(np.asarray(reward).item())
        elif self.last:
            raise gym.error.Error("the reward is a vector; make it one number with --env-wrappers")
        return self.copy(obs), reward, bool(terminated), bool(truncated), info


class KeepsScore(Wrapper):
    """Goes under a normaliser of rewards, so that the logs have the returns before it."""

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {OWN_REWARD: float(reward)} | info


def own_env(env: Env) -> Env:
    """The environment as the user's wrappers leave it, before a script's."""
    return next((layer for layer in layers(env) if isinstance(layer, Tidy)), env)


def own_spaces(env: Env) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    own = own_env(env)
    return own.observation_space, own.action_space


def is_bounded(space: spaces.Space[Any]) -> TypeGuard[spaces.Box]:
    """Whether it is a `Box` whose bounds are real ones, and do not stand for "none"."""
    return isinstance(space, spaces.Box) and bool(np.abs([space.low, space.high]).max() < LOOSE)


def unsuitable(env: Env, needs: str) -> gym.error.Error:
    """The refusal of an environment, which names the scripts that take it."""
    seen, actions = own_spaces(env)
    flattens, masked = seen.is_np_flattenable, has_mask(own_env(env))
    is_box, buttons = isinstance(actions, spaces.Box), isinstance(actions, spaces.Discrete)
    several = isinstance(actions, spaces.MultiDiscrete)
    takers = {
        "trpo_mpi.py --agent ppo": flattens and (buttons or several or (is_box and not masked)),
        "dqn_factory.py": flattens and (buttons or several),
        "bdq_bipedal.py": flattens and (is_bounded(actions) or several) and not masked,
        "ppo_atari.py": len(seen.shape or ()) in (2, 3) and buttons and not masked,
    }
    scripts = " or ".join(script for script, takes in takers.items() if takes)
    cure = f"use {scripts}" if scripts else "adapt it with --env-wrappers"
    has = f"{type(seen).__name__} observations and {type(actions).__name__} actions"
    return gym.error.Error(f"this script needs {needs}, and it has {has}; {cure}")
