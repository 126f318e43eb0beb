"""What a runner can work out from the observations and actions of its episode so far."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from environments.adapters.base import Array, Env, Step, Wrapper
from environments.learning_to_run import MUSCLES, OBSERVATIONS, RunningTask, X, mirror

REACH = 1.5  # metres from the toes, beyond which an obstacle does not concern a foot
HEEL = 0.15  # metres behind the talus, beyond which a foot has passed an obstacle
NEAR = 0.15  # metres, in which the closeness of an obstacle falls by a factor of e
LOW = 0.12  # metres; heights are capped here, so that what is left tells of touching the ground
EFFORT_RATE = 0.25  # a step's share in the mean excitation: a muscle relaxes in about four steps

FOOT_SENSES = "gap", "top", "closeness", "toes_low", "talus_low"
SENSES = [f"{sense}_{side}" for side in "rl" for sense in FOOT_SENSES]
FEET = [[OBSERVATIONS.index(f"x_{body}_{side}") for body in ("toes", "talus")] for side in "rl"]


class Senses(Wrapper):
    """Adds `SENSES` to each observation, and then each muscle's recent excitation.

    The task shows an obstacle only until the pelvis has passed it, when a foot has yet to. So this
    remembers those that were shown. It reads nothing that the task's own observations hide.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if not isinstance(env.unwrapped, RunningTask):
            raise TypeError("it is only for LearningToRun-v0 and LearningToRunFast-v0")
        self.task, names = env.unwrapped, [*OBSERVATIONS, *SENSES, *MUSCLES]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(names),), np.float64)
        self.mirror_observation = mirror(names)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.seen: list[tuple[float, float, float]] = []
        self.effort = self.task.low.copy()
        return self.extend(obs), info

    def step(self, action: Array) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.effort += EFFORT_RATE * (action - self.effort)
        return self.extend(obs), reward, terminated, truncated, info

    def extend(self, obs: Array) -> Array:
        shown = self.task.absolute.tolist()
        distance, y, radius = shown[-3:]
        if radius and not (self.seen and self.seen[-1][1:] == (y, radius)):
            self.seen.append((shown[X] + distance, y, radius))
        senses: list[float] = []
        for toes, talus in FEET:
            senses += self.feel(shown[toes], shown[toes + 1], shown[talus], shown[talus + 1])
        return np.concatenate((obs, senses, self.effort))

    def feel(self, toes_x: float, toes_y: float, talus_x: float, talus_y: float) -> list[float]:
        """One foot's `FOOT_SENSES`, of the first obstacle that it has not passed."""
        low = [min(toes_y, LOW), min(talus_y, LOW)]
        for x, y, radius in self.seen:
            if x + radius > talus_x - HEEL and (gap := x - radius - toes_x) < REACH:
                distance = math.hypot((toes_x + talus_x) / 2 - x, (toes_y + talus_y) / 2 - y)
                return [gap, y + radius, math.exp((radius - distance) / NEAR), *low]
        return [REACH, 0.0, 0.0, *low]
