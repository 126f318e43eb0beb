"""A frame skip."""

from typing import Any

from environments.adapters.base import Env, Step, Wrapper, find
from environments.adapters.masks import Masked


class Hold(Wrapper):
    """Holds each action for `steps`, or until the action mask forbids it.

    The reward and `info["bonus"]` are the sums over those steps.
    """

    def __init__(self, env: Env, steps: int) -> None:
        super().__init__(env)
        self.steps, self.masks = steps, find(env, Masked)
        fps = env.metadata.get("render_fps") or 30
        self.metadata = env.metadata | {"render_fps": fps / steps}

    def step(self, action: Any) -> Step:
        total, bonuses = 0.0, []
        for _ in range(self.steps):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if "bonus" in info:
                bonuses.append(info["bonus"])
            if terminated or truncated or (self.masks and not self.masks.allows(action)):
                break
        if bonuses:
            info = info | {"bonus": sum(bonuses)}
        return obs, total, terminated, truncated, info
