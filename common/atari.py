"""Vector environments with the standard Atari preprocessing (Mnih et al. 2015)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from numpy.typing import NDArray

Array = NDArray[Any]
Step = tuple[Array, Array, Array, Array, dict[str, Any]]

OBS_SHAPE = (4, 84, 84)
MAX_FRAMES = 108_000  # half an hour of play


def make_atari_envs(
    env_id: str,
    num_envs: int,
    *,
    sticky_actions: float = 0.0,
    serve: bool = False,
    video: bool = False,
    num_threads: int | None = None,
) -> VectorEnv[Array, Array, Array]:
    """`num_envs` copies of an Atari game, or of any Gymnasium game with images and buttons.

    - `reset(seed=[...])` takes a seed for each copy. Observations are (envs, 4, 84, 84) `uint8`.
    - A finished game restarts within the same step. Where `truncated` is set, its true last
      observation is in `info["final_obs"]`.
    - An Atari game opens with up to 30 no-ops. Then its first step is FIRE, whatever is chosen.
    - Rewards are clipped to their sign, and `terminated` also marks a lost life.
    - Where `info["_episode"]` is set a whole game ended: `info["episode"]` has its raw score
      under "r" and its number of steps under "l".

    `serve` presses FIRE after a lost life, so that a policy under evaluation cannot stall.
    `video` makes `render()[0]` a picture of the first copy.
    Raises `gymnasium.error.Error` for an unknown or unsuitable game.
    """
    if rom := find_rom(env_id):
        return ScoredGames(Emulators(rom, num_envs, sticky_actions, serve, video, num_threads))
    makers = [partial(make_image_game, env_id, sticky_actions, video)] * num_envs
    return ScoredGames(SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP))


def find_rom(env_id: str) -> str | None:
    """The ROM that `env_id` names, or None if it is not one of ale-py's games."""
    env_id = env_id.removeprefix("ale_py:")
    for spec in gym.registry.values():
        if spec.entry_point == "ale_py.env:AtariEnv":
            rom: str = spec.kwargs["game"]
            if env_id in (spec.id, spec.name, f"{spec.name}NoFrameskip-v4", rom):
                return rom
    return None


class Emulators(VectorWrapper[Array, Array, Array]):
    """ale-py's C++ emulators, with `info["game_over"]` to tell a new game from a lost life."""

    def __init__(
        self, rom: str, num_envs: int, sticky: float, serve: bool, video: bool, threads: int | None
    ) -> None:
        make = partial(
            AtariVectorEnv,
            rom,
            num_threads=threads or 0,
            max_num_frames_per_episode=MAX_FRAMES,
            repeat_action_probability=sticky,
            autoreset_mode=AutoresetMode.SAME_STEP,
            noop_max=31,  # exclusive
            use_fire_reset=False,  # it fires before the no-ops, which then cannot vary the serve
            frameskip=4,
            maxpool=True,
            life_loss_info=True,  # not episodic_life, which restarts the game at each lost life
            reward_clipping=False,  # it would hide the score from the logs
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


class ScoredGames(VectorWrapper[Array, Array, Array]):
    """Clips rewards for the learner, and keeps the raw score of whole games for the logs."""

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        self.scores = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, dtype=int)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Array) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        if not np.isfinite(rewards).all():  # checked here because clipping would hide an infinity
            raise FloatingPointError("the environment gave a non-finite reward")
        scores, lengths = self.scores + rewards, self.lengths + 1
        over = info["game_over"] if isinstance(self.env, Emulators) else terminated | truncated
        info["episode"], info["_episode"] = {"r": scores, "l": lengths}, over
        self.scores, self.lengths = np.where(over, 0, scores), np.where(over, 0, lengths)
        return obs, np.sign(rewards), terminated, truncated, info


def make_image_game(env_id: str, sticky_actions: float, video: bool) -> gym.Env[Any, Any]:
    """One copy of a game that is not Atari's, with the same observations and no frame skip."""
    env = gym.make(env_id)
    screen, buttons = env.observation_space, env.action_space
    shape = screen.shape or ()
    is_image = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))
    if not (is_image and screen.dtype == np.uint8 and isinstance(buttons, spaces.Discrete)):
        raise gym.error.Error(
            "needs uint8 images of shape (H, W), (H, W, 1) or (H, W, 3) and Discrete actions, "
            f"but has {screen.dtype} observations of shape {shape} "
            f"and {type(buttons).__name__} actions"
        )
    if video and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        env = gym.make(env_id, render_mode="rgb_array")
    # Gymnasium's image wrappers insist on these bounds, and the policy counts actions from 0.
    env = wrappers.TransformObservation(env, np.array, spaces.Box(0, 255, shape, np.uint8))
    env = wrappers.TransformAction(env, lambda a: a + buttons.start, spaces.Discrete(buttons.n))
    if video and env.render_mode != "rgb_array":
        env = ShowObservation(env)
    if sticky_actions:
        env = wrappers.StickyAction(env, sticky_actions)
    env = wrappers.ResizeObservation(env, OBS_SHAPE[1:])
    if shape[2:] == (3,):
        env = wrappers.GrayscaleObservation(env)
    env = wrappers.ReshapeObservation(env, OBS_SHAPE[1:])
    return wrappers.FrameStackObservation(env, OBS_SHAPE[0])


class ShowObservation(gym.ObservationWrapper[Array, Any, Array]):
    """Renders a game that cannot draw itself as its latest observation."""

    def observation(self, observation: Array) -> Array:
        self.screen = observation
        return observation

    def render(self) -> Any:
        return self.screen
