"""Makes a user's own Gymnasium environment fit to learn from, or says why it cannot be.

All refusals are `gymnasium.error.Error`. docs/own_environment.md is the user's side of this file.
"""

import copy
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

Array = NDArray[Any]
Env = gym.Env[Any, Any]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

MAX_JOINT_ACTIONS = 1024
HUGE = 1e15  # people write the largest float32 for "no bound"
BOX2D_ADVICE = (
    "Box2D is missing: pip install box2d. With no wheel, as on Python 3.14 or Linux on ARM: "
    "pip install swig setuptools, then pip install --no-build-isolation box2d-py"
)

# Their running statistics would start anew at each resume and in each evaluation episode.
FORGETFUL_WRAPPERS = {
    gym.wrappers.NormalizeObservation: "trpo_mpi.py normalises observations itself, the Atari "
    "scripts have --normalize-obs, and the others take --env-wrappers environments.adapters:Squash",
    gym.wrappers.NormalizeReward: "trpo_mpi.py and the Atari scripts scale returns themselves; "
    "for the others, multiply the reward by a fixed number",
}


# ---- Making one ----


def make(
    env_id: str,
    kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] = (),
    *,
    render_mode: str | None = None,
    settings: Mapping[str, Any] | None = None,
    legacy: bool = False,
) -> Env:
    """`gym.make`, then the wrappers that are named as "module:Name". See `wrap`.

    `kwargs` are the user's --env-kwargs, and `settings` those that a script has flags for.
    """
    # Without the user's keywords these errors are bugs, which keep their traceback.
    complaints = (TypeError, ValueError, KeyError, AssertionError, OSError) if kwargs else ()
    given = {**(settings or {}), **(kwargs or {})}

    def make_with(**defaults: Any) -> Env:
        try:
            return gym.make(env_id, **copy.deepcopy(defaults | given))  # it may change them
        except gym.error.DependencyNotInstalled as error:
            if "Box2D" in str(error):  # Gymnasium's advice fails on Linux on ARM
                raise gym.error.DependencyNotInstalled(BOX2D_ADVICE) from error
            raise
        except complaints as error:
            raise gym.error.Error(f"cannot take these --env-kwargs: {error}") from error

    env = make_with()
    if render_mode:
        env.close()  # first, since a simulator may allow only one instance
        if render_mode not in env.metadata.get("render_modes", ()):
            raise gym.error.UnsupportedMode("it cannot be shown; drop --capture-video, --render")
        given["render_mode"] = render_mode
        is_mujoco = type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco")
        env = make_with(camera_name="track") if is_mujoco else make_with()  # follow the agent
    return wrap(env, wrappers, legacy)


def wrap(env: Env, wrappers: Sequence[str], legacy: bool = False) -> Env:
    """Apply the named wrappers, innermost first. `legacy` lets forgetful wrappers through."""
    for name in wrappers:
        try:
            env = pkgutil.resolve_name(name)(Tidy(env))
        except (ImportError, AttributeError, TypeError, ValueError, AssertionError) as error:
            raise gym.error.Error(f"cannot apply --env-wrappers {name}: {error}") from error
        if not isinstance(env, gym.Env):
            raise gym.error.Error(f"--env-wrappers {name} does not return an environment")
    layer = env
    while isinstance(layer, gym.Wrapper) and not legacy:
        for kind, cure in FORGETFUL_WRAPPERS.items():
            if isinstance(layer, kind):
                raise gym.error.Error(f"a run cannot keep {kind.__name__}'s statistics: {cure}")
        layer = layer.env
    return Tidy(env)


class Tidy(gym.Wrapper[Any, Any, Any, Any]):
    """Gives plain floats and booleans, and observations that the next step cannot change."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        is_array = isinstance(env.observation_space, spaces.Box | spaces.MultiBinary)
        self.copy: Callable[[Any], Any] = np.array if is_array else copy.deepcopy

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.copy(obs), info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(reward).item())
        return self.copy(obs), reward, bool(terminated), bool(truncated), info


def own_spaces(env: Env) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """The observations and actions as the user's wrappers leave them, before a script's."""
    while not isinstance(env, Tidy):
        assert isinstance(env, gym.Wrapper)
        env = env.env
    return env.observation_space, env.action_space


# ---- Observations ----


def flatten(env: Env) -> Env:
    """Observations as one vector. A `Discrete` part becomes one-hot."""
    space = env.observation_space
    if isinstance(space, spaces.Box):
        is_flat = len(space.shape) == 1
        return env if is_flat else gym.wrappers.ReshapeObservation(env, (space.low.size,))
    try:
        spaces.flatdim(space)
    except (ValueError, NotImplementedError) as error:
        cure = "pick out the numbers with --env-wrappers"
        raise gym.error.Error(f"needs observations of one size; {cure}: {error}") from error
    return gym.wrappers.FlattenObservation(env)


class Squash(gym.ObservationWrapper[Array, Any, Any]):
    """Flat observations of a size that suits a network, with no statistics to lose.

    A number with two bounds is mapped to [-1, 1]. Any other becomes sign(x) log(1 + |x|).
    """

    def __init__(self, env: Env) -> None:
        super().__init__(flatten(env))
        space = self.env.observation_space
        assert isinstance(space, spaces.Box)
        self.centre, self.radius = centre_and_radius(space)
        self.bounded = (space.low > -HUGE) & (space.high < HUGE) & (self.radius > 0)
        self.radius[~self.bounded] = 1
        self.observation_space = spaces.Box(-np.inf, np.inf, space.shape)

    def observation(self, observation: Array) -> Array:
        mapped = (observation - self.centre) / self.radius
        squashed = np.sign(observation) * np.log1p(np.abs(observation))
        return np.where(self.bounded, mapped, squashed).astype(np.float32)


# ---- Actions ----


def centre_and_radius(space: spaces.Box) -> tuple[Array, Array]:
    """`centre + radius * x` maps [-1, 1] to the bounds. With one bound, it maps to beside that.

    Whole numbers get half a unit more at each end, so that rounding gives all an equal part.
    """
    margin = 0 if np.issubdtype(space.dtype, np.floating) else 0.5
    low, high = space.low.astype(float) - margin, space.high.astype(float) + margin
    has_low, has_high = space.bounded_below & (low > -HUGE), space.bounded_above & (high < HUGE)
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    return (high + low) / 2, np.asarray((high - low) / 2)


class ActionMap:
    """From a Gaussian policy's flat actions, which lie round [-1, 1], to a `Box`.

    Without `rescale` they are only clipped. Without `round`, integers are not made whole.
    """

    def __init__(self, space: spaces.Box, rescale: bool = True, round: bool = True) -> None:
        self.space, self.low, self.high = space, space.low, space.high
        centre, radius = centre_and_radius(space)
        self.centre: Array = centre if rescale else np.zeros_like(centre)
        self.radius: Array = radius if rescale else np.ones_like(radius)
        self.whole = round and not np.issubdtype(space.dtype, np.floating)
        self.only_clips = not self.whole and not self.centre.any() and (self.radius == 1).all()

    def __call__(self, action: Array) -> Array:
        action = action.reshape(self.low.shape)
        if not self.only_clips:
            action = self.centre + self.radius * action
            action = np.rint(action) if self.whole else action
        clipped: Array = np.minimum(np.maximum(action, self.low), self.high)  # np.clip is slower
        return clipped if self.only_clips else clipped.astype(self.space.dtype)


def joint_actions(space: spaces.MultiDiscrete) -> Array:
    """Every combination of the choices, so that a learner can count them as `Discrete` ones."""
    count = math.prod(space.nvec.ravel().tolist())
    if count > MAX_JOINT_ACTIONS:
        problem = f"its MultiDiscrete actions make {count} combinations, over {MAX_JOINT_ACTIONS}"
        raise gym.error.Error(f"{problem}; bdq_bipedal.py learns each choice in a branch")
    combinations = np.indices(space.nvec.ravel().tolist()).reshape(space.nvec.size, count).T
    return np.asarray(space.start + combinations.reshape(count, *space.shape), dtype=space.dtype)


# ---- Several at once ----


def make_vector(
    makers: Sequence[Callable[[], Env]], workers: bool = False
) -> VectorEnv[Array, Array, Array]:
    """Environments that restart within the step on which they end, in `workers` if asked."""
    quiet = [lambda maker=maker: WithoutInfo(maker()) for maker in makers]
    kind = Workers if workers else SyncVectorEnv
    return kind(quiet, autoreset_mode=AutoresetMode.SAME_STEP)


class Suspendable(gym.Wrapper[Any, Any, Any, Any]):
    """`suspend` closes the environment, and the next `reset` makes it anew.

    `on_seed` is told each seed, in the process in which the environment lives.
    """

    def __init__(self, maker: Callable[[], Env], on_seed: Callable[[int], None]) -> None:
        super().__init__(maker())
        self.maker, self.on_seed, self.suspended = maker, on_seed, False

    def suspend(self) -> None:
        if not self.suspended:
            self.env.close()
        self.suspended = True

    close = suspend

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self.suspended:
            self.env, self.suspended = self.maker(), False
        if seed is not None:
            self.on_seed(seed)
        return self.env.reset(seed=seed, options=options)


class WithoutInfo(gym.Wrapper[Any, Any, Any, Any]):
    """A vector environment stacks infos, which fails if they vary, and adds keys of its own."""

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=options)[0], {}

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {}


class Workers(AsyncVectorEnv[Array, Array]):
    """Gymnasium's worker processes, which raise `ChildProcessError` when one has died."""

    def step(self, actions: Array) -> Any:
        try:
            return super().step(actions)
        except (EOFError, ConnectionError) as error:
            raise ChildProcessError("an environment's worker process has died") from error

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if self._state.value == "default" and all(worker.is_alive() for worker in self.processes):
            super().close_extras(timeout, terminate=False)
        for worker in self.processes:  # Gymnasium would wait for ever for the missing answers
            worker.kill()
            worker.join()
