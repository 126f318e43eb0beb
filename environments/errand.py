"""A small task that needs both an image and a vector."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIDE = 5


class Errand(gym.Env[dict[str, Any], np.int64]):
    """A red and a green ball fall in two columns. Catching the one that is asked for pays 1.

    The image shows the balls and the blue paddle, and only the vector says which ball is wanted.
    So without the vector the best score is 0.5, and without the image 0.2.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        image, order = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), spaces.Box(0, 1, (2,))
        self.observation_space = spaces.Dict(image=image, order=order)
        self.action_space, self.render_mode = spaces.Discrete(3), render_mode

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.columns = self.np_random.choice(SIDE, 2, replace=False)
        self.row, self.paddle, self.wanted = 0, SIDE // 2, self.np_random.integers(2)
        return self.observe(), {}

    def step(self, action: np.int64) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action) - 1, 0), SIDE - 1)
        landed = self.row == SIDE - 1
        caught = landed and self.paddle == self.columns[self.wanted]
        return self.observe(), float(caught), landed, False, {}

    def observe(self) -> dict[str, Any]:
        image = np.zeros((SIDE, SIDE, 3), np.uint8)
        image[self.row, self.columns, [0, 1]] = image[-1, self.paddle, 2] = 255
        return {"image": image, "order": np.eye(2, dtype=np.float32)[self.wanted]}

    def render(self) -> Any:
        return self.observe()["image"].repeat(48, 0).repeat(48, 1)
