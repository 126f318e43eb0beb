"""Rewards that only the learner sees."""

from typing import Any, Protocol

import gymnasium as gym

from environments.adapters.base import OWN_REWARD, OWN_STEPS, Env, Step, Wrapper


class Shaping(Protocol):
    """The settings that `Task` reads, as in trpo_mpi.py's `Args`."""

    @property
    def skip_frames(self) -> int: ...
    @property
    def reward_scale(self) -> float: ...
    @property
    def fail_reward(self) -> float: ...
    @property
    def bonus_weight(self) -> float: ...


class Task(Wrapper):
    """Holds each action for some steps, and shapes their reward. The logs keep the true score."""

    def __init__(self, env: Env, shaping: Shaping) -> None:
        super().__init__(env)
        self.shaping = shaping
        fps = env.metadata.get("render_fps") or 30
        self.metadata = env.metadata | {"render_fps": fps / shaping.skip_frames}

    def step(self, action: Any) -> Step:
        shaping, shaped, score, steps, ended = self.shaping, 0.0, 0.0, 0, False
        is_plain = shaping.skip_frames == shaping.reward_scale == 1
        if is_plain and not (shaping.fail_reward or shaping.bonus_weight):
            return self.env.step(action)
        while steps < shaping.skip_frames and not ended:
            obs, reward, terminated, truncated, info = self.env.step(action)
            shaped += shaping.reward_scale * float(reward) + shaping.fail_reward * terminated
            if shaping.bonus_weight:
                if "bonus" not in info:
                    raise gym.error.Error('--bonus-weight needs an environment with info["bonus"]')
                shaped += shaping.bonus_weight * info["bonus"]
            score += info.get(OWN_REWARD, reward)
            steps, ended = steps + 1, terminated or truncated
        return obs, shaped, terminated, truncated, info | {OWN_REWARD: score, OWN_STEPS: steps}
