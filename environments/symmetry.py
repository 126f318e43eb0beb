"""Uses the left-right symmetry of a body with legs."""

from typing import Any

import gymnasium as gym
import numpy as np

from environments.adapters.base import Array, Env, Step, Wrapper


class Alternate(Wrapper):
    """Swaps left and right every `frames` steps, so that what one leg learns serves the other.

    A movement that repeats each `frames` steps, as the learner sees it, is then a gait in which the
    legs take turns (the phase-based mirroring of Abdolhosseini et al. 2019). Each observation gains
    a last number: how much of the turn has passed, from 0 to under 1.

    The environment, or a wrapper of it, has the index arrays `mirror_observation` and
    `mirror_action`. Both spaces are flat.
    """

    def __init__(self, env: Env, frames: int) -> None:
        super().__init__(env)
        names = "mirror_observation", "mirror_action"
        if not all(map(env.has_wrapper_attr, names)):
            raise gym.error.Error(f"--mirror-frames needs its index arrays {' and '.join(names)}")
        self.swap_obs, self.swap_action = (np.asarray(env.get_wrapper_attr(n)) for n in names)
        for name, space in zip(names, (env.observation_space, env.action_space), strict=True):
            swap = np.asarray(env.get_wrapper_attr(name))
            order = np.arange(gym.spaces.flatdim(space))
            if not (np.array_equal(np.sort(swap), order) and np.array_equal(swap[swap], order)):
                raise gym.error.Error(f"{name} must swap pairs among {len(order)} indices")
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.swap_obs) + 1,), float)
        self.frames, self.steps, self.swapped = frames, 0, False

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.steps = 0
        return self.show(obs), info

    def step(self, action: Array) -> Step:
        action = action[self.swap_action] if self.swapped else action
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        return self.show(obs), reward, terminated, truncated, info

    def show(self, obs: Array) -> Array:
        turn, passed = divmod(self.steps, self.frames)
        self.swapped = turn % 2 == 1
        shown = np.empty(len(obs) + 1)
        shown[:-1], shown[-1] = obs[self.swap_obs] if self.swapped else obs, passed / self.frames
        return shown
