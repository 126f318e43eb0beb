"""The environment that a policy is meant for, made again with no script and no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any, Self

import gymnasium as gym
import numpy as np
from environments.adapters.keywords import HIDDEN

from environments import adapters
from environments.adapters.base import Env, Step
from environments.adapters.making import own_env
from environments.adapters.state import set_state
from environments.symmetry import Alternate
from plainrl.errors import UserError, user_error


@dataclass
class Recipe:
    env_id: str
    env_kwargs: dict[str, Any]  # with those that the script has flags for, such as the level
    env_wrappers: list[str]
    env_format: int
    env_frames: dict[str, Any] | None = None  # for make_atari_envs, if the policy sees images
    env_state: dict[str, Any] = field(default_factory=dict)  # of wrappers, such as a normaliser
    mirror_frames: int | None = None
    skip_frames: int = 1
    needs_script: bool = False  # a copy prepares the observations in a way of its own

    def metadata(self) -> dict[str, str]:
        public = adapters.without_secrets(vars(self))
        with user_error("a wrapper's state is not JSON; load_policy can play it", TypeError):
            if json.loads(json.dumps(public)) != public:
                raise TypeError("it has a key that is not text, or a NaN")
        return {name: json.dumps(x) for name, x in public.items()} | {"env_id": public["env_id"]}

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Self:
        with user_error("this metadata is incomplete; export the run again", KeyError):
            others = {x.name: json.loads(metadata[x.name]) for x in fields(cls)[1:]}
            return cls(metadata["env_id"], **others)

    def make(self, render_mode: str | None = None, **keywords: Any) -> Env:
        kwargs = self.env_kwargs | keywords
        if HIDDEN in repr([kwargs, self.env_state]):
            raise UserError(f"give make_env each keyword that is {HIDDEN} in {kwargs}")
        if self.needs_script:
            raise UserError("only its script can make it; use load_policy(run).make_env()")
        options: dict[str, Any] = dict(env_format=self.env_format)
        if self.env_frames is not None:
            from common.atari import make_atari_envs  # slow to import

            options |= dict(self.env_frames, env_kwargs=kwargs, env_wrappers=self.env_wrappers)
            envs = make_atari_envs(self.env_id, 1, video=bool(render_mode), **options)
            return OneGame(envs, self.env_state)
        env = adapters.make(
            self.env_id, kwargs, self.env_wrappers, render_mode=render_mode, **options
        )
        set_state(env, self.env_state, frozen=True)
        if self.mirror_frames:
            env = Alternate(adapters.flatten(env), self.mirror_frames)
        unshaped: Any = SimpleNamespace(reward_scale=1, fail_reward=0, bonus_weight=0)
        unshaped.skip_frames = self.skip_frames
        return adapters.Task(env, unshaped) if self.skip_frames > 1 else env


class OneGame(gym.Env[Any, Any]):
    """Stacks of frames, and the game's own actions and score. An episode is a whole game."""

    def __init__(self, envs: adapters.Envs, state: dict[str, Any]) -> None:
        self.envs, envs.clip_rewards, envs.life_reward = envs, False, 0.0
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        for env in getattr(envs.vector, "envs", ()):  # ale-py's emulators have none
            self.action_space, envs.vector.restarts = own_env(env).action_space, False
            set_state(env, state, frozen=True)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.envs.reset(seed=None if seed is None else [seed])[0][0], {}

    def step(self, action: Any) -> Step:
        button = np.reshape(action - vars(self.action_space)["start"], 1)
        _, rewards, terminated, truncated, info = self.envs.step(button)
        is_over = bool(info["episodes"])  # `terminated` also marks a lost life
        ends = is_over and bool(terminated[0]), bool(truncated[0])
        return info["next_obs"][0], rewards[0], *ends, info["raw"][0]

    def render(self) -> Any:
        return (self.envs.render() or [None])[0]

    def close(self) -> None:
        self.envs.close()
