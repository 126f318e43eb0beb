"""Vector environments with the standard Atari preprocessing (Mnih et al. 2015)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from environments.adapters import Envs, make, make_envs
from environments.adapters.atari_ids import checked_options, find_rom, find_spec, registered_options
from environments.adapters.base import Array, Env, Step
from environments.adapters.facts import Facts, describe_spaces
from environments.adapters.images import (
    MAX_GRID,
    OBS_SHAPE,
    as_frames,
    make_image_game,
    stack_frames,
)
from environments.adapters.making import wrap
from environments.adapters.vector import VectorStep

__all__ = ["MAX_GRID", "OBS_SHAPE", "find_rom", "make_atari_envs"]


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
    life_reward: float = 0.0,
    keep_grids: bool = False,
    legacy: bool = False,
    env_format: int = 2,
) -> Envs:
    """`num_envs` copies of an Atari game, or of any Gymnasium game with images and buttons.

    - Observations are (envs, 4, 84, 84) `uint8`, the last four frames. Images that are neither grey
      nor RGB keep their planes, and with `keep_grids` small ones keep their size and values too.
    - An Atari game opens with up to 30 no-ops. Then its first step is FIRE, whatever is chosen.
    - `clip_rewards` clips rewards to their sign. `terminated` also marks a lost life, but an
      episode in the info is a whole game, with its raw score.
    - `life_reward` is added after the clipping, at each lost life of an Atari game that has lives.

    `serve` presses FIRE after a lost life, so that a policy under evaluation cannot stall.
    `video` makes `render()[0]` a picture of the first copy.
    `legacy` and `env_format` are those of `environments.adapters.make`.
    """
    spec, env_format = find_spec(env_id), 1 if legacy else env_format
    if spec is None or (legacy and ":" in env_id.removeprefix("ale_py:")):
        own = partial(make, env_id, env_kwargs, env_wrappers, env_format=env_format)
        maker = partial(make_image_game, own, sticky_actions, video, keep_grids)
        return make_envs(maker, num_envs, clip_rewards=clip_rewards)

    rom = spec.kwargs["game"]
    options = ({} if legacy else registered_options(spec)) | dict(env_kwargs or {})
    options = checked_options(options, sticky_actions)
    limit = -(-options["max_num_frames_per_episode"] // options["frameskip"])
    if env_wrappers or "mode" in options or "difficulty" in options:
        wrap_own = partial(wrap, wrappers=env_wrappers, env_format=env_format)
        plain = make_envs(partial(make_atari_game, rom, options, wrap_own, serve, video), num_envs)
        games: VectorWrapper[Array, Array, Array] = Lives(plain.env)
        facts = plain.facts
    else:
        games = Emulators(rom, num_envs, serve, video, num_threads, **options)
        frame = gym.spaces.Box(0, 255, OBS_SHAPE[1:], np.uint8)
        facts = Facts(describe_spaces(frame, games.single_action_space))
    return Envs(games, replace(facts, time_limit=limit, fps=15), clip_rewards, life_reward)


# ---- Atari, in C++ ----


class Emulators(VectorWrapper[Array, Array, Array]):
    """ale-py's C++ emulators, with `info["game_over"]` to tell a new game from a lost life."""

    def __init__(
        self,
        rom: str,
        num_envs: int,
        serve: bool,
        video: bool,
        threads: int | None,
        **options: Any,
    ) -> None:
        make_pool: Any = partial(
            AtariVectorEnv,
            rom,
            num_threads=threads or 0,
            autoreset_mode=AutoresetMode.SAME_STEP,
            noop_max=31,  # exclusive
            use_fire_reset=False,  # it fires before the no-ops, which then cannot vary the serve
            maxpool=options["frameskip"] > 1,
            life_loss_info=True,  # not episodic_life, which restarts the game at each lost life
            reward_clipping=False,  # it would hide the score from the logs
            **options,
        )
        emulators = make_pool(num_envs, stack_num=4, img_height=84, img_width=84, grayscale=True)
        super().__init__(emulators)
        buttons = emulators.ale.get_action_set()
        self.fire = buttons.index(ale_py.Action.FIRE) if ale_py.Action.FIRE in buttons else None
        self.serve = serve
        # The emulators cannot render, but they are deterministic: a twin in full colour that gets
        # the first one's seed and actions shows the same game.
        colour = partial(make_pool, 1, stack_num=1, img_height=210, img_width=160, grayscale=False)
        self.twin = colour() if video else None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        seeds: Any = np.array(seed) if isinstance(seed, Sequence) else seed
        obs, info = self.env.reset(seed=seeds, options=options)
        self.game_start = info["frame_number"] - info["episode_frame_number"]
        self.must_fire, self.has_lives = np.ones(self.num_envs, dtype=bool), info["lives"] > 0
        if self.twin:
            self.screen: Array = self.twin.reset(seed=int(np.ravel(seeds)[0]))[0]
        return obs, info

    def step(self, actions: Array) -> VectorStep:
        if self.fire is not None:
            actions = np.where(self.must_fire, self.fire, actions)
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        # `lives` already describes the next game, but the frame on which the game began tells.
        game_start = info["frame_number"] - info["episode_frame_number"]
        info["game_over"], info["raw"] = game_start != self.game_start, [{}] * self.num_envs
        self.game_start, info["life_lost"] = game_start, terminated & self.has_lives
        self.must_fire = info["game_over"] | (terminated & self.serve)
        if self.twin:
            self.screen = self.twin.step(actions[:1])[0]
        return obs, rewards, terminated, truncated, info

    def render(self) -> tuple[Any, ...] | None:
        return (self.screen[0, 0],) if self.twin else None


# ---- Atari, in Python: slower, but it takes modes and wrappers ----


def make_atari_game(
    rom: str, options: dict[str, Any], wrap_own: Callable[[Env], Env], serve: bool, video: bool
) -> Env:
    """One copy of an Atari game. A user's wrappers see its grey 84 x 84 frames, not yet stacked."""
    settings: dict[str, Any] = options | {"frameskip": 1}
    settings["render_mode"] = "rgb_array" if video else None
    try:
        game = AtariEnv(rom, obs_type="grayscale", **settings)
    except (RuntimeError, TypeError) as error:
        raise gym.error.Error(f"the game lacks that mode or difficulty: {error}") from error
    no_ops = 30 if game.get_action_meanings()[0] == "NOOP" else 0  # Backgammon has none
    env = wrappers.AtariPreprocessing(game, noop_max=no_ops, frame_skip=options["frameskip"])
    return stack_frames(as_frames(wrap_own(Fire(env, serve))), padding="zero")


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

    def step(self, action: int) -> Step:
        lives = self.lives()
        outcome = self.env.step(self.fire if self.must_fire and self.fire is not None else action)
        self.must_fire = self.serve and self.lives() < lives
        return outcome


class Lives(VectorWrapper[Array, Array, Array]):
    """Sets `terminated` at a lost life, while the game goes on, as `Emulators` does."""

    def step(self, actions: Array) -> VectorStep:
        assert isinstance(self.env, SyncVectorEnv)
        before = np.array(self.env.call("lives"))
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        after = np.array(self.env.call("lives"))
        info["game_over"] = terminated | truncated
        lost_life = (after < before) & (after > 0) & ~info["game_over"]
        info["life_lost"] = lost_life | (terminated & (before > 0))
        return obs, rewards, terminated | lost_life, truncated, info
