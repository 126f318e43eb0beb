"""PettingZoo's parallel environments as teams. This module is one too: see `parallel_env`."""

import json
import sys
from types import ModuleType

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test, parallel_seed_test

from environments import adapters, dirt_factory_parallel
from tests.scripts import DQN, checkpoint, curve, same

FACTORY = "environments.dirt_factory_parallel"


class Crew(ParallelEnv):
    """Ann has two buttons and Bob three, from 10. Each is paid the number of the one it presses.

    They stay for `stays` steps, and see the step count: Ann once, and Bob twice. Under `masks`,
    Bob's best button is legal only at even counts.
    """

    metadata = {}  # noqa: RUF012
    possible_agents = "ann", "bob"

    def __init__(self, stays=(4, 4), end="terminated", masks=None, alike=False):
        self.stays = dict(zip(self.possible_agents, stays, strict=True))
        self.end, self.masks, self.count = end, masks, 1
        self.buttons = {
            "ann": spaces.Discrete(3 if alike else 2),
            "bob": spaces.Discrete(3, start=10),
        }

    def observation_space(self, agent):
        count = spaces.Box(0, 99, (1 if agent == "ann" else 2,))
        if self.masks == "observations":
            return spaces.Dict(count=count, action_mask=spaces.MultiBinary(len(self.mask(agent))))
        return count

    def action_space(self, agent):
        return self.buttons[agent]

    def mask(self, agent):
        mask = np.ones(self.buttons[agent].n, np.int8)
        if self.masks in ("observations", "infos") and agent == "bob":
            mask[2] = self.count % 2 == 0
        return mask

    def show(self):
        observations, infos = {}, {}
        for agent in self.agents:
            observations[agent] = np.full(1 if agent == "ann" else 2, self.count, np.float32)
            infos[agent] = {"count": self.count}
            if self.masks == "observations":
                observations[agent] = dict(count=observations[agent], action_mask=self.mask(agent))
            if self.masks == "infos" or (self.masks == "late" and self.count > 1):
                infos[agent]["action_mask"] = self.mask(agent)
        return observations, infos

    def reset(self, seed=None, options=None):
        self.agents, self.count = list(self.possible_agents), 1
        return self.show()

    def step(self, actions):
        assert list(actions) == self.agents
        rewards = {}
        for agent, action in actions.items():
            rewards[agent] = action - self.buttons[agent].start
            assert action in self.buttons[agent] and self.mask(agent)[rewards[agent]]
        self.count += 1
        observations, infos = self.show()
        leaves = {agent: self.count > self.stays[agent] for agent in self.agents}
        terminations = {agent: leaves[agent] and "terminated" in self.end for agent in self.agents}
        truncations = {agent: leaves[agent] and "truncated" in self.end for agent in self.agents}
        self.agents = [agent for agent in self.agents if not leaves[agent]]
        return observations, rewards, terminations, truncations, infos


parallel_env = Crew


def play(steps, **keywords):
    env = adapters.make(__name__, keywords)
    env.reset(seed=0)
    return [env.step(np.array([1, 2])) for _ in range(steps)]


def train(directory, env_id, keywords, *flags, steps=64):
    task = "--env-id", env_id, "--env-kwargs", json.dumps(keywords)
    return DQN.train(directory, *task, *flags, steps=steps)


# ---- Any ParallelEnv ----


def test_each_agent_has_a_row_and_the_reward_is_their_mean():
    ((obs, reward, terminated, truncated, info),) = play(1)
    assert obs.tolist() == [[2, 0], [2, 2]] and (reward, terminated, truncated) == (
        1.5,
        False,
        False,
    )
    assert info == {"ann/count": 2, "bob/count": 2}


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_an_agent_that_leaves_is_blank_and_the_episode_goes_on(end):
    first, second, last = play(3, stays=[1, 3], end=end)
    assert [first[0].tolist(), second[0].tolist()] == [[[0, 0], [2, 2]], [[0, 0], [3, 3]]]
    assert [step[1] for step in (first, second, last)] == [1.5, 1, 1]
    assert [any(step[2:4]) for step in (first, second, last)] == [False, False, True]


@pytest.mark.parametrize("end", ["terminated", "truncated", "terminated and truncated"])
def test_only_a_time_limit_is_bootstrapped_and_it_shows_the_last_observation(end):
    obs, _, terminated, truncated, _ = play(4, end=end)[-1]
    assert (terminated, truncated) == ("terminated" in end, end == "truncated")
    assert terminated or obs.tolist() == [[5, 0], [5, 5]]


@pytest.mark.parametrize(
    ("keywords", "best"),
    [
        ({}, (4 + 8) / 2),
        ({"masks": "observations"}, (4 + 6) / 2),
        ({"masks": "infos", "alike": True}, (8 + 6) / 2),
        ({"masks": "infos", "stays": [1, 4]}, (1 + 6) / 2),
    ],
    ids=["sizes differ", "masks in observations", "masks in infos", "one leaves"],
)
def test_a_team_learns_its_best_legal_buttons(tmp_path, keywords, best):
    """The game itself asserts that no other is ever pressed."""
    flags = "--learning-rate", 0.01, "--gamma", 0, "--batch-size", 32, "--train-frequency", 2
    process = train(tmp_path, __name__, keywords, *flags, steps=600)
    assert process.result["eval_returns"] == [best, best] and "a team of 2" in process.stderr
    assert process.result["info/bob/count"] == 5


def test_a_mask_that_only_later_infos_have_is_refused():
    with pytest.raises(gym.error.Error, match="action_mask must be in the infos of a reset"):
        play(1, masks="late", alike=True, stays=[9, 9])


def test_a_seed_fixes_the_agents_spaces_too():
    def draws(seed):
        env = adapters.make(__name__)
        env.reset(seed=seed)
        return [env.unwrapped.game.action_space("bob").sample() for _ in range(30)]

    assert draws(1) == draws(1) != draws(2)


def test_mpe_takes_keywords_and_workers_and_is_filmed(tmp_path):
    keywords, flags = (
        {"N": 2, "max_cycles": 5},
        ("--num-envs", 2, "--async-envs", "--capture-video"),
    )
    process = train(tmp_path, "mpe2.simple_spread_v4", keywords, *flags)
    assert process.result["eval_length_mean"] == 5 and "a team of 2" in process.stderr
    assert DQN.run("--evaluate", tmp_path).result["eval_returns"] == process.result["eval_returns"]
    with imageio.get_reader(next(tmp_path.glob("videos/*.mp4"))) as video:
        assert video.count_frames() == 6 and (video.get_data(0) != video.get_data(5)).any()


@pytest.mark.parametrize(
    ("env_id", "keywords", "words"),
    [
        ("mpe2.simple_spread_v4", {"continuous_actions": True}, "need Discrete actions"),
        ("mpe2.simple_spread_v4", {"agents": 2}, "keywords (agents)"),
        ("mpe2.simple_spread_v99", {}, "No module named"),
        ("takes_turns", {}, "no parallel_env"),
        ("cameras", {}, "no pictures"),
    ],
)
def test_what_cannot_be_a_team_is_refused(tmp_path, monkeypatch, env_id, keywords, words):
    class Cameras(Crew):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (84, 84, 3), np.uint8)

    for name, maker in ("takes_turns", "env"), ("cameras", "parallel_env"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        setattr(sys.modules[name], maker, Cameras)
    train(tmp_path / "run", env_id, keywords).assert_refused(env_id, words)
    assert not (tmp_path / "run").exists()


# ---- The dirt factory as one ----


@pytest.mark.filterwarnings("error")  # PettingZoo's tests only warn of some faults
@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(num_agents=3, doors=True, collisions=True, frame_stack=2),
        dict(num_agents=2, whole_map=True, end_when_clean=True, dirt_share=0.01),
    ],
)
def test_the_factory_passes_pettingzoo_s_own_tests(settings):
    def make():
        return dirt_factory_parallel.parallel_env(episode_steps=30, **settings)

    parallel_api_test(make(), num_cycles=100)
    parallel_seed_test(make)
    env = make()
    observations, _ = env.reset(seed=0)
    assert all(observations[agent] in env.observation_space(agent) for agent in env.agents)


@pytest.mark.parametrize("agents", [1, 2])
def test_the_factory_trains_and_scores_alike_by_its_module_s_name(tmp_path, agents):
    keywords = dict(num_agents=agents, episode_steps=20, dirt_share=0.5)
    flags = "--preset", "plain", "--gamma", 0.9, "--target-network-frequency", 50, "--capture-video"
    results, curves, weights = [], [], []
    for env_id in "DirtFactory-v0", FACTORY:
        results.append(train(tmp_path / env_id, env_id, keywords, *flags, steps=200).result)
        curves.append(curve(tmp_path / env_id, "charts/episodic_return")[1])
        weights.append(checkpoint(tmp_path / env_id)["agent"])
    assert results[0]["eval_returns"] == results[1]["eval_returns"] and same(*weights)
    assert curves[0] == curves[1] and max(curves[0]) > 0
