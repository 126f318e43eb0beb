"""Makes one environment, as its user describes it: an id, keywords and wrappers."""

import copy
import importlib
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym

from environments.adapters.base import Env, Step, Wrapper, find, splice
from environments.adapters.own import Own, Tidy
from environments.adapters.parallel import team_spec

BOX2D_ADVICE = (
    "Box2D is missing: pip install box2d. With no wheel, as on Python 3.14 or Linux on ARM: "
    "pip install swig setuptools, then pip install --no-build-isolation box2d-py"
)
OLD_GYM_ADVICE = (
    "it has the old Gym's interface; make it a gymnasium.Env whose reset(seed, options) returns "
    "(obs, info), and whose step returns (obs, reward, terminated, truncated, info)"
)


def make(
    env_id: str,
    keywords: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] = (),
    render_mode: str | None = None,
) -> Env:
    """`gym.make`, then the wrappers that are named as "module:Name", innermost first.

    `env_id` may also be the name of a module with a PettingZoo `parallel_env`.
    """
    keywords = dict(keywords or {})
    env = make_bare(env_id, keywords)
    if render_mode:
        env.close()  # first, since a simulator may allow only one instance
        if render_mode not in env.metadata.get("render_modes", ()):
            raise gym.error.UnsupportedMode("it cannot be shown; drop --capture-video, --render")
        is_mujoco = type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco")
        camera = {"camera_name": "track"} if is_mujoco else {}  # follow the agent
        env = make_bare(env_id, camera | keywords | {"render_mode": render_mode})
    checker = find(env, gym.wrappers.PassiveEnvChecker) or find(env, gym.wrappers.OrderEnforcing)
    env = splice(env, checker.env if checker else env, Modern)
    return Own(wrap(env, wrappers), env_id, keywords, wrappers)


def make_bare(env_id: str, keywords: dict[str, Any]) -> Env:
    spec = None
    if env_id not in gym.registry and ":" not in env_id:
        spec = team_spec(env_id)
        with suppress(ImportError):
            importlib.import_module("ale_py")  # which registers its games
    try:
        return gym.make(spec or env_id, **copy.deepcopy(keywords))  # it may change them
    except gym.error.DependencyNotInstalled as error:
        if "Box2D" in str(error):  # Gymnasium's advice fails on Linux on ARM
            raise gym.error.DependencyNotInstalled(BOX2D_ADVICE) from error
        raise
    except (TypeError, ValueError, KeyError, AssertionError, OSError) as error:
        if "gymnasium.Env" in str(error):
            raise gym.error.Error(OLD_GYM_ADVICE) from error
        if not keywords:
            raise  # a bug, which keeps its traceback
        cause = str(error).split(" was raised from the environment creator")[0]
        names = ", ".join(keywords)
        raise gym.error.Error(f"cannot take its keywords ({names}): {cause}") from error


def wrap(env: Env, wrappers: Sequence[str]) -> Env:
    for name in wrappers:
        try:
            env = pkgutil.resolve_name(name)(Tidy(env))
        except (ImportError, AttributeError, TypeError, ValueError, AssertionError) as error:
            raise gym.error.Error(f"cannot apply --env-wrappers {name}: {error}") from error
        if not isinstance(env, gym.Env):
            raise gym.error.Error(f"--env-wrappers {name} does not return an environment")
    return env


class Modern(Wrapper):
    """Refuses the old Gym's `reset` and `step`, before Gymnasium's wrappers stumble on them."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        try:
            inspect.signature(env.reset).bind(seed=None, options=None)
        except TypeError as error:
            raise gym.error.Error(OLD_GYM_ADVICE) from error

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        outcome = self.env.reset(seed=seed, options=options)
        if not (isinstance(outcome, tuple | list) and isinstance(outcome[-1], Mapping)):
            raise gym.error.Error(OLD_GYM_ADVICE)
        return outcome

    def step(self, action: Any) -> Step:
        outcome = self.env.step(action)
        if len(outcome) != 5:
            raise gym.error.Error(OLD_GYM_ADVICE)
        return outcome
