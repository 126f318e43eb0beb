"""Vector environments with the standard Atari preprocessing (Mnih et al. 2015)."""

import importlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from environments import adapters

Array = NDArray[Any]
Env = gym.Env[Any, Any]
Step = tuple[Array, Array, Array, Array, dict[str, Any]]

OBS_SHAPE = (4, 84, 84)
MAX_FRAMES = 108_000  # half an hour of play
MAX_GRID = 32  # an image with no longer side is a grid of codes, not a picture

# What an Atari game's keywords can set. The C++ emulators lack the first two.
ATARI_OPTIONS = {
    "mode": int,
    "difficulty": int,
    "full_action_space": bool,
    "repeat_action_probability": float | int,
    "frameskip": int,
    "max_num_frames_per_episode": int,
}


def make_atari_envs(
    env_id: str,
    num_envs: int,
    *,
    sticky_actions: float = 0.0,
    serve: bool = False,
    video: bool = False,
    num_threads: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_wrappers: Sequence[str] = (),
    clip_rewards: bool = True,
    keep_grids: bool = False,
    legacy: bool = False,
) -> VectorEnv[Array, Array, Array]:
    """`num_envs` copies of an Atari game, or of any Gymnasium game with images and buttons.

    - `reset(seed=[...])` takes a seed for each copy.
    - Observations are (envs, 4, 84, 84) `uint8`, the last four frames. Images that are neither grey
      nor RGB keep their planes, and with `keep_grids` small ones keep their size and values too.
    - A finished game restarts within the same step. Where `truncated` is set, its true last
      observation is in `info["final_obs"]`.
    - An Atari game opens with up to 30 no-ops. Then its first step is FIRE, whatever is chosen.
    - `clip_rewards` clips rewards to their sign. `terminated` also marks a lost life.
    - Where `info["_episode"]` is set a whole game ended: `info["episode"]` has its raw score
      under "r" and its number of steps under "l".

    `serve` presses FIRE after a lost life, so that a policy under evaluation cannot stall.
    `video` makes `render()[0]` a picture of the first copy.
    `legacy` treats a user's own Atari ids as runs of format 1 did: without their keywords.
    Raises `gymnasium.error.Error` for an unknown or unsuitable game.
    """
    spec = find_spec(env_id)
    if spec is None or (legacy and ":" in env_id.removeprefix("ale_py:")):
        settings = env_kwargs, env_wrappers, keep_grids, legacy
        make = partial(make_image_game, env_id, sticky_actions, video, *settings)
        return ScoredGames(adapters.make_vector([make] * num_envs), clip_rewards)

    rom = spec.kwargs["game"]
    options = ({} if legacy else registered_options(spec)) | dict(env_kwargs or {})
    options = checked_options(options, sticky_actions)
    if env_wrappers or "mode" in options or "difficulty" in options:
        make = partial(make_atari_game, rom, options, env_wrappers, serve, video)
        return ScoredGames(Lives(adapters.make_vector([make] * num_envs)), clip_rewards)
    sticky = options.pop("repeat_action_probability")
    emulators = Emulators(rom, num_envs, sticky, serve, video, num_threads, **options)
    return ScoredGames(emulators, clip_rewards)


class ScoredGames(VectorWrapper[Array, Array, Array]):
    """Clips rewards for the learner, and keeps the raw score of whole games for the logs."""

    def __init__(self, env: VectorEnv[Array, Array, Array], clip_rewards: bool = True) -> None:
        super().__init__(env)
        self.clip_rewards = clip_rewards

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        self.scores = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, dtype=int)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Array) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        if not np.isfinite(rewards).all():  # checked here because clipping would hide an infinity
            raise FloatingPointError("the environment gave a non-finite reward")
        scores, lengths = self.scores + rewards, self.lengths + 1
        over = info.get("game_over", terminated | truncated)
        info["episode"], info["_episode"] = {"r": scores, "l": lengths}, over
        self.scores, self.lengths = np.where(over, 0, scores), np.where(over, 0, lengths)
        return obs, np.sign(rewards) if self.clip_rewards else rewards, terminated, truncated, info


# ---- Atari's ids and keywords ----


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


# ---- Atari, in C++ ----


class Emulators(VectorWrapper[Array, Array, Array]):
    """ale-py's C++ emulators, with `info["game_over"]` to tell a new game from a lost life."""

    def __init__(
        self,
        rom: str,
        num_envs: int,
        sticky: float,
        serve: bool,
        video: bool,
        threads: int | None,
        **options: Any,
    ) -> None:
        options = {"frameskip": 4, "max_num_frames_per_episode": MAX_FRAMES} | options
        make: Any = partial(
            AtariVectorEnv,
            rom,
            num_threads=threads or 0,
            repeat_action_probability=sticky,
            autoreset_mode=AutoresetMode.SAME_STEP,
            noop_max=31,  # exclusive
            use_fire_reset=False,  # it fires before the no-ops, which then cannot vary the serve
            maxpool=options["frameskip"] > 1,
            life_loss_info=True,  # not episodic_life, which restarts the game at each lost life
            reward_clipping=False,  # it would hide the score from the logs
            **options,
        )
        emulators = make(num_envs, stack_num=4, img_height=84, img_width=84, grayscale=True)
        super().__init__(emulators)
        buttons = emulators.ale.get_action_set()
        self.fire = buttons.index(ale_py.Action.FIRE) if ale_py.Action.FIRE in buttons else None
        self.serve = serve
        # The emulators cannot render, but they are deterministic: a twin in full colour that gets
        # the first one's seed and actions shows the same game.
        colour = partial(make, 1, stack_num=1, img_height=210, img_width=160, grayscale=False)
        self.twin = colour() if video else None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        seeds: Any = np.array(seed) if isinstance(seed, Sequence) else seed
        obs, info = self.env.reset(seed=seeds, options=options)
        self.game_start = info["frame_number"] - info["episode_frame_number"]
        self.must_fire = np.ones(self.num_envs, dtype=bool)
        if self.twin:
            self.screen: Array = self.twin.reset(seed=int(np.ravel(seeds)[0]))[0]
        return obs, info

    def step(self, actions: Array) -> Step:
        if self.fire is not None:
            actions = np.where(self.must_fire, self.fire, actions)
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        # `lives` already describes the next game, but the frame on which the game began tells.
        game_start = info["frame_number"] - info["episode_frame_number"]
        info["game_over"] = game_start != self.game_start
        self.game_start = game_start
        self.must_fire = info["game_over"] | (terminated & self.serve)
        if self.twin:
            self.screen = self.twin.step(actions[:1])[0]
        return obs, rewards, terminated, truncated, info

    def render(self) -> tuple[Any, ...] | None:
        return (self.screen[0, 0],) if self.twin else None


# ---- Atari, in Python: slower, but it takes modes and wrappers ----


def make_atari_game(
    rom: str, options: dict[str, Any], env_wrappers: Sequence[str], serve: bool, video: bool
) -> Env:
    """One copy of an Atari game. A user's wrappers see its grey 84 x 84 frames, not yet stacked."""
    settings: dict[str, Any] = options | {"frameskip": 1}
    settings["render_mode"] = "rgb_array" if video else None
    try:
        env: Env = AtariEnv(rom, obs_type="grayscale", **settings)
    except (RuntimeError, TypeError) as error:
        raise gym.error.Error(f"the game lacks that mode or difficulty: {error}") from error
    env = wrappers.AtariPreprocessing(env, noop_max=30, frame_skip=options["frameskip"])
    env = adapters.wrap(Fire(env, serve), env_wrappers)
    return stack_frames(as_frames(env), padding="zero")


class Fire(gym.Wrapper[Array, int, Array, int]):
    """Makes the first action of a game FIRE, and with `serve` the first of each life."""

    def __init__(self, env: Env, serve: bool) -> None:
        super().__init__(env)
        assert isinstance(env.unwrapped, AtariEnv)
        buttons = env.unwrapped.get_action_meanings()
        self.fire = buttons.index("FIRE") if "FIRE" in buttons else None
        self.serve, self.lives = serve, env.unwrapped.ale.lives

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        self.must_fire = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: int) -> adapters.Step:
        lives = self.lives()
        outcome = self.env.step(self.fire if self.must_fire and self.fire is not None else action)
        self.must_fire = self.serve and self.lives() < lives
        return outcome


class Lives(VectorWrapper[Array, Array, Array]):
    """Sets `terminated` at a lost life, while the game goes on, as `Emulators` does."""

    def step(self, actions: Array) -> Step:
        assert isinstance(self.env, SyncVectorEnv)
        before = np.array(self.env.call("lives"))
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        after = np.array(self.env.call("lives"))
        info["game_over"] = terminated | truncated
        lost_life = (after < before) & (after > 0) & ~info["game_over"]
        return obs, rewards, terminated | lost_life, truncated, info


# ---- Other games with images ----


def make_image_game(
    env_id: str,
    sticky_actions: float,
    video: bool,
    env_kwargs: Mapping[str, Any] | None = None,
    env_wrappers: Sequence[str] = (),
    keep_grids: bool = False,
    legacy: bool = False,
) -> Env:
    """One copy of a game that is not Atari's, with no frame skip."""
    make = partial(adapters.make, env_id, env_kwargs, env_wrappers, legacy=legacy)
    try:
        env = make(render_mode="rgb_array" if video else None)
    except gym.error.UnsupportedMode:
        env = make()
    env = as_frames(env, keep_grids, show=video and env.render_mode != "rgb_array")
    if sticky_actions:
        env = wrappers.StickyAction(env, sticky_actions)
    return stack_frames(env, padding="reset")


def stack_frames(env: Env, padding: str) -> Env:
    """The planes of the last four frames, oldest first."""
    assert env.observation_space.shape
    planes, height, width = env.observation_space.shape
    env = wrappers.FrameStackObservation(env, OBS_SHAPE[0], padding_type=padding)
    return wrappers.ReshapeObservation(env, (OBS_SHAPE[0] * planes, height, width))


def as_frames(env: Env, keep_grids: bool = False, show: bool = False) -> Env:
    """Observations as `uint8` (planes, height, width), and buttons that count from 0."""
    screen, buttons = env.observation_space, env.action_space
    if isinstance(screen, spaces.MultiBinary):
        screen = spaces.Box(0, 1, screen.shape, np.uint8)
    is_image = isinstance(screen, spaces.Box) and len(screen.shape) in (2, 3)
    if not (is_image and isinstance(screen, spaces.Box) and isinstance(buttons, spaces.Discrete)):
        raise gym.error.Error(
            "needs images (a Box with 2 or 3 axes) and Discrete actions, but has "
            f"{type(screen).__name__} observations of shape {screen.shape} "
            f"and {type(buttons).__name__} actions; --env-wrappers may pick out the image"
        )
    env = wrappers.TransformAction(env, lambda a: a + buttons.start, spaces.Discrete(buttons.n))
    env = Bytes(env, screen, keep_grids)
    is_grid = env.is_grid
    if show:
        env = ShowObservation(env)

    def to_planes(image: Array) -> Array:
        if not is_grid:
            image = cv2.resize(image, OBS_SHAPE[1:], interpolation=cv2.INTER_AREA)
            if image.shape[2:] == (3,):
                image = (image * [0.2125, 0.7154, 0.0721]).sum(-1).astype(np.uint8)  # ITU-R BT.709
        return np.atleast_3d(image).transpose(2, 0, 1)

    assert env.observation_space.shape
    shape = to_planes(np.zeros(env.observation_space.shape, np.uint8)).shape
    return wrappers.TransformObservation(env, to_planes, spaces.Box(0, 255, shape, np.uint8))


class Bytes(gym.ObservationWrapper[Array, Any, Array]):
    """Any image as `uint8` (height, width, planes).

    A grid's whole numbers keep their differences. Other values are mapped from their bounds.
    """

    def __init__(self, env: Env, screen: spaces.Box, keep_grids: bool) -> None:
        super().__init__(env)
        shape = np.atleast_3d(screen.low).shape
        self.planes_first = len(screen.shape) == 3 and has_planes_first(shape)
        if self.planes_first:
            shape = (*shape[1:], shape[0])
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.is_grid = keep_grids and max(shape[:2]) <= MAX_GRID

        low, high = float(screen.low.min()), float(screen.high.max())
        are_codes = self.is_grid and not np.issubdtype(screen.dtype, np.floating)
        if screen.dtype == np.uint8 or (are_codes and not -255 <= low < 0):
            self.low, self.scale = 0.0, 1.0
        elif are_codes:
            self.low, self.scale = low, 1.0
        elif screen.is_bounded() and 0 < high - low < adapters.HUGE:
            self.low, self.scale = low, 255 / (high - low)
        else:
            raise gym.error.Error(f"needs finite bounds on its {screen.dtype} image, as in [0, 1]")

    def observation(self, observation: Array) -> Array:
        if observation.dtype != np.uint8 or (self.low, self.scale) != (0, 1):
            if not np.isfinite(observation).all():
                raise FloatingPointError("the environment gave a non-finite observation")
            observation = np.rint((observation - self.low) * self.scale)
            if observation.min() < 0 or observation.max() > 255:
                raise ValueError("an observation is out of its bounds, or has over 256 codes")
            observation = observation.astype(np.uint8)
        return observation.transpose(1, 2, 0) if self.planes_first else np.atleast_3d(observation)


def has_planes_first(shape: tuple[int, ...]) -> bool:
    """Of the first and last axis, planes are the one of 1 or 3, or else the one beside a square,
    or else the shorter."""
    first, middle, last = shape
    if last in (1, 3) or first in (1, 3):
        return last not in (1, 3)
    if middle in (first, last):
        return first != middle
    return first < last


class ShowObservation(gym.ObservationWrapper[Array, Any, Array]):
    """Renders a game that cannot draw itself as its latest observation."""

    def observation(self, observation: Array) -> Array:
        has_many_planes = observation.shape[2:] not in ((), (3,))
        self.screen = observation[..., 0] if has_many_planes else observation
        return observation

    def render(self) -> Any:
        return self.screen
