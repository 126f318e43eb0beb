"""The recipes that change what is learned: hindsight, continuous actions from pixels, and PQN."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.games import Reach
from tests.odd_games import quiz
from tests.scripts import PPO, SAC, Call, curve
from tests.test_recipes import CPU, collected, learned, made, tiny  # noqa: F401  (a fixture)


@pytest.fixture
def her(made):  # noqa: F811
    return made["sac_her"]


@pytest.fixture
def continuous(made):  # noqa: F811
    return made["ppo_continuous"]


@pytest.fixture
def pqn(made):  # noqa: F811
    return made["pqn_atari"]


# ---- Hindsight ----


@pytest.mark.parametrize("workers", [False, True])
def test_each_step_is_stored_again_with_goals_from_its_future(her, workers):
    settings = dict(num_envs=1, buffer_size=999, hindsight_goals=20, async_envs=workers)
    args = her.Args(env_id="tests.games:Reach-v0", **settings)
    envs = her.make_envs(args, 1)
    agent, replay = her.Agent(envs, args, CPU), her.Replay(envs, args, {})
    obs, _ = envs.reset(seed=[0])
    for _ in range(15):
        obs, episodes = her.collect(envs, obs, agent, replay, True)
    envs.close()
    assert len(replay) == 15 * 21 and [episode.score for episode in episodes] == [0]

    rows = SimpleNamespace(**replay.arrays())
    obs, next_obs = rows.obs + rows.origin, rows.next_obs + rows.origin
    real = np.arange(15).repeat(20)
    assert obs[15:, :2] == pytest.approx(obs[real, :2], abs=1e-6)
    assert next_obs[15:, :2] == pytest.approx(next_obs[real, :2], abs=1e-6)
    assert rows.actions[15:] == pytest.approx(rows.actions[real], abs=1e-6)
    assert (obs[:, 2:] == next_obs[:, 2:]).all() and (rows.following[14:] == -1).all()
    distances = np.linalg.norm(obs[15:, None, 2:] - next_obs[:15, :2], axis=2)
    assert distances.min(1).max() < 1e-6
    assert set(distances.argmin(1) - real) == set(range(np.max(distances.argmin(1) - real) + 1))
    arrives = np.linalg.norm(next_obs[:, :2] - next_obs[:, 2:], axis=1) < 0.05
    assert (rows.rewards == arrives).all() and (rows.alive == ~arrives).all() and arrives.sum() > 40


def test_a_task_with_no_goals_or_no_judge_is_refused(her, monkeypatch):
    Call(her, "--env-id", "Pendulum-v1").assert_refused("achieved_goal", "sac_mujoco.py")
    monkeypatch.delattr(Reach, "compute_terminated")
    Call(her, "--env-id", "tests.games:Reach-v0").assert_refused("compute_terminated")


@pytest.mark.slow
def test_hindsight_finds_a_goal_that_chance_seldom_does(her, tmp_path):
    flags = "--env-id tests.games:Reach-v0 --total-timesteps 5000 --learning-starts 500 --gamma 0.8"
    flags += " --final-gamma None --critic-sizes 64 64 --actor-sizes 64 --batch-size 128"
    flags += " --train-frequency 2 --learning-rate 3e-3 --alpha 0.01"
    assert learned(her, tmp_path / "her", flags) > 0.8
    assert learned(SAC.module, tmp_path / "plain", flags) < 0.5


# ---- Continuous actions from pixels ----


def test_the_gaussian_loss_by_hand(continuous):
    args, agent, rollout, _ = collected(continuous, "--no-norm-adv", "--init-log-std", 0)
    agent.actor.weight.data.zero_()
    batch = rollout.minibatch(torch.arange(2))
    batch.actions[:], batch.means[:], batch.stds[:] = 1, 1, 2  # the new policy is N(0, 1)
    batch.advantages = torch.tensor([1.0, -1])
    metrics = continuous.ppo_loss(agent, batch, args)
    assert metrics["policy_loss"].item() == pytest.approx(-(1.1 - 2 * math.exp(-0.5)) / 2)
    assert metrics["kl_mean"].item() == pytest.approx(-math.log(2) + (4 + 1) / 2 - 0.5)
    assert metrics["entropy"].item() == pytest.approx(0.5 * math.log(2 * math.pi * math.e))


def test_actions_are_stored_as_drawn_and_held_within_their_bounds(continuous):
    screen, played = spaces.Box(0, 1, (4, 4)), []
    levers = spaces.Box(np.float32([-1, 10]), np.float32([1, 50]))
    env_id = quiz(screen, levers, [screen.low], lambda _, a: played.append(a) or 0)
    flags = "--env-id", env_id, "--num-envs", 1, "--num-steps", 100, "--skip-frames", 5
    rollout = collected(continuous, *flags, "--init-log-std", 0.5)[2]
    assert rollout.actions.std() == pytest.approx(math.exp(0.5), rel=0.15)
    expected = rollout.actions[:, 0].clamp(-1, 1).numpy() * [1, 20] + [0, 30]
    assert np.array(played) == pytest.approx(expected.repeat(5, 0), abs=1e-5)


def test_play_starts_round_zero_where_that_is_in_bounds(continuous):
    screen = spaces.Box(0, 1, (4, 4))
    levers = spaces.Box(np.float32([-1, 0, -1, 10]), np.float32([1, 1, 3, 50]))
    env_id = quiz(screen, levers, [screen.low], lambda *_: 0)
    _, agent, _, obs = collected(continuous, "--env-id", env_id)
    assert agent.act(obs, sample=False)[0].tolist() == pytest.approx([0, 0, 0, 30], abs=0.01)


def test_buttons_are_sent_back_to_the_plain_script(continuous):
    Call(continuous, *PPO.flags()).assert_refused("Box actions", "ppo_atari.py")


def test_car_racing_trains_as_it_comes(continuous, run):
    flags = "--preset quick --num-envs 1 --num-steps 16 --total-timesteps 16 --eval-max-steps 8"
    assert Call(continuous, *flags.split(), "--eval-episodes", 1, "--run-dir", run).result["steps"]


# ---- PQN ----


def test_the_returns_are_peng_s_q_lambda(pqn):
    args, agent, rollout, obs = collected(pqn, "--env-id", PPO.game("Dice"), "--num-steps", 30)
    args = replace(args, gamma=0.9, q_lambda=0.6)
    agent.reward_normalizer = None
    returns = pqn.estimate_returns(agent, rollout, args)
    assert rollout.ended.any() and (rollout.actions != agent.act(rollout.obs[0])).any()
    following = greedy = agent(torch.as_tensor(obs)).amax(1)
    for t in reversed(range(30)):
        following = rollout.rewards[t] + 0.9 * ~rollout.ended[t] * (0.6 * following + 0.4 * greedy)
        torch.testing.assert_close(returns[t], following, atol=1e-2, rtol=0)
        greedy = agent(rollout.obs[t]).amax(1)


def test_the_q_loss_by_hand(pqn):
    batch = SimpleNamespace(obs=torch.tensor([[1.0, 5], [2, 7]]), actions=torch.tensor([0, 1]))
    batch.returns = torch.tensor([4.0, 6])
    assert pqn.q_loss(lambda obs: obs, batch)["loss"] == (9 + 1) / 4


def test_exploration_by_hand(pqn, run):
    shares = pqn.epsilon_greedy(torch.eye(4)[[2] * 4000], 0.4).bincount() / 4000
    assert shares.tolist() == pytest.approx([0.1, 0.1, 0.7, 0.1], abs=0.03)
    flags = "--exploration-fraction", 0.5, "--end-e", 0.2, "--run-dir", run
    assert Call(pqn, *tiny("pqn_atari"), *flags).status == 0
    assert curve(run, "charts/epsilon")[1] == pytest.approx([1, 0.6, 0.2, 0.2])
