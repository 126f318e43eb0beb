"""Mirroring a symmetric body."""

import gymnasium as gym
import numpy as np
import pytest

from environments.symmetry import Alternate
from tests.scripts import TRPO


class Pedals(gym.Env):
    """Shows how far each foot has pushed, and a number that has no side."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), float)
    action_space = gym.spaces.Box(-1, 1, (2,))
    mirror_observation, mirror_action = (1, 0, 2), (1, 0)

    def reset(self, *, seed=None, options=None):
        self.state = np.array([0.0, 0.0, 7.0])
        return self.state, {}

    def step(self, action):
        self.state[:2] += action
        return self.state, 0.5, False, False, {"kept": True}


def test_one_movement_of_the_learner_drives_the_two_sides_in_turn():
    env, push = Alternate(Pedals(), 2), np.array([1.0, 0.0])
    for _ in range(2):  # the first episode ends while the sides are swapped
        assert env.reset()[0].tolist() == [0, 0, 7, 0]
        steps = [env.step(push) for _ in range(6)]
        assert [step[0].tolist() for step in steps] == [
            [1, 0, 7, 0.5],
            [0, 2, 7, 0],
            [1, 2, 7, 0.5],
            [2, 2, 7, 0],
            [3, 2, 7, 0.5],
            [2, 4, 7, 0],
        ]
        assert env.unwrapped.state.tolist() == [4, 2, 7]
    assert steps[-1][0] in env.observation_space
    assert steps[-1][1:] == (0.5, False, False, {"kept": True})


@pytest.mark.parametrize("indices", [(1, 0), (0, 0, 2), (1, 2, 0), (1, 0, 3)])
def test_indices_that_are_no_mirror_are_refused(indices):
    env = Pedals()
    env.mirror_observation = indices
    with pytest.raises(gym.error.Error, match="mirror_observation must swap pairs among 3"):
        Alternate(env, 2)


def test_an_environment_without_sides_is_refused(tmp_path):
    TRPO.train(tmp_path / "run", "--mirror-frames", 4).assert_refused("mirror_observation")
