"""ppo_vector.py: its mathematics, by hand and beside Stable-Baselines3."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from torch import nn
from torch.nn.utils import parameters_to_vector

import ppo_vector as ppo
from tests.games import with_spaces
from tests.scripts import VEC, curve, events

SMALL = ppo.Args(env_id=VEC.game("Match"), num_envs=2, num_steps=64, hidden_size=8)


def collected(args=SMALL):
    envs = ppo.make_envs(args, args.num_envs)
    agent, rollout = ppo.Agent(envs, args, torch.device("cpu")), ppo.Rollout(envs, args)
    ppo.collect(envs, envs.reset(seed=list(range(args.num_envs)))[0], agent, rollout)
    return agent, rollout


def test_gae_by_hand():
    # The second step runs out of time with a last value of 4. The third is terminal.
    columns = [1.0, 2, 3], [1.0, 2, 5], [2.0, 4, 0], [False, True, True]
    advantages = ppo.compute_gae(*(np.array(c)[:, None] for c in columns), gamma=0.5, lam=0.5)
    assert advantages.ravel().tolist() == [1 + 0.25 * 2, 2, -2]


def test_gae_equals_that_of_stable_baselines():
    rng, space = np.random.default_rng(0), spaces.Discrete(1)
    rewards, values = rng.normal(size=(30, 4)), rng.normal(size=(31, 4))
    ended = rng.random((30, 4)) < 0.2
    theirs = RolloutBuffer(30, space, space, "cpu", gae_lambda=0.8, gamma=0.9, n_envs=4)
    theirs.rewards[:], theirs.values[:] = rewards, values[:-1]
    theirs.episode_starts[1:] = ended[:-1]
    theirs.compute_returns_and_advantage(torch.tensor(values[-1]), ended[-1])
    ours = ppo.compute_gae(rewards, values[:-1], values[1:] * ~ended, ended, 0.9, 0.8)
    assert ours == pytest.approx(theirs.advantages, abs=1e-5)


def test_the_normaliser_merges_exactly_in_any_units_and_a_still_input_reads_0():
    plain = torch.randn(50, 4).double().cumsum(0)
    samples = plain * torch.tensor([1e-4, 1e-9, 1e6, 0]) + torch.tensor([1e6, 0, 0, 293.15])
    normalizer = ppo.Normalizer(4)
    for part in samples.split([1, 30, 19]):
        normalizer.update(part)
    expected = (plain - plain.mean(0)) / plain.std(0, correction=0) * torch.tensor([1, 1, 1, 0])
    torch.testing.assert_close(normalizer(samples), expected.float(), atol=1e-5, rtol=0)


def test_several_choices_of_different_sizes_by_hand():
    env_id = with_spaces("Dials", spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([2, 3]))
    agent, rollout = collected(replace(SMALL, env_id=env_id))
    agent.actor[-1].weight.data[:] = 0
    agent.actor[-1].bias.data[:] = torch.tensor([1, 3, 99, 1, 1, 2]).log()
    rollout.actions[:] = 1, 2
    batch = ppo.make_batch(agent, rollout, SMALL)
    assert batch.log_probs.exp().numpy() == pytest.approx(3 / 4 * 2 / 4)
    entropy = -0.75 * math.log(0.75) - 0.25 * math.log(0.25) + 1.5 * math.log(2)
    assert ppo.ppo_loss(agent, batch, SMALL)[1]["entropy"].item() == pytest.approx(entropy)
    assert agent.act(rollout.obs[0]).tolist() == [[1, 2]] * 2


def test_actions_are_stored_as_drawn_and_played_within_the_bounds():  # the game asserts the second
    env_id = with_spaces("Levers", spaces.Discrete(2), spaces.Box(10, 50, (1,)))
    agent, rollout = collected(replace(SMALL, env_id=env_id, init_log_std=1))
    assert rollout.actions.std() == pytest.approx(math.e, rel=0.2)
    assert agent.for_env(torch.tensor([[-1], [0], [0.5]])).ravel().tolist() == [10, 30, 40]


@pytest.mark.parametrize("norm_adv", [False, True])
def test_a_batch_by_hand(norm_adv):
    args = replace(SMALL, env_id=VEC.game("Counter"), gamma=0.5, gae_lambda=0.5, norm_adv=norm_adv)
    agent, rollout = collected(args)
    agent.return_normalizer.update(torch.tensor([0.0, 4]))
    for weights in agent.critic.parameters():
        weights.data.zero_()
    agent.critic[-1].bias.data.fill_(-0.5)  # so every value is 2 - 0.5 * 2
    batch = ppo.make_batch(agent, rollout, args)

    gae = torch.tensor([2 + 2.59375 / 4, 2 + 2.375 / 4, 2 + 1.5 / 4, 1.5])
    gae = gae.repeat_interleave(2).repeat(16)
    standardised = (gae - gae.mean()) / gae.std(correction=0)
    torch.testing.assert_close(batch.advantages, standardised if norm_adv else gae)
    seen = torch.cat([torch.tensor([0.0, 4]), 1 + gae])
    mean, std = seen.mean(), seen.std(correction=0)
    torch.testing.assert_close(batch.returns, (1 + gae - mean) / std)
    torch.testing.assert_close(batch.values, ((1 - mean) / std).expand(128))


def test_only_a_time_limit_is_bootstrapped_and_from_the_true_last_observation():
    args = replace(SMALL, env_id=VEC.game("Fork"), gamma=0.5, norm_adv=False)
    agent, rollout = collected(args)
    agent.values = lambda obs: obs @ np.array([0.0, 8, 0])
    advantages = ppo.make_batch(agent, rollout, args).advantages
    assert advantages.tolist() == np.array([4, 1 - 8, -1])[rollout.obs.argmax(2)].ravel().tolist()


@pytest.mark.parametrize(("clip_vloss", "errors"), [(False, [9, 9, 9]), (True, [9, 9, 3.8**2])])
def test_the_loss_and_its_metrics_by_hand(clip_vloss, errors):
    agent = collected(replace(SMALL, init_log_std=0))[0]
    ratios = torch.tensor([2, 1.1, 0.5])
    batch = ppo.Batch(obs=torch.zeros(3, 3), actions=torch.zeros(3, 1))  # means and values are 0
    batch.log_probs = -0.5 * math.log(2 * math.pi) - ratios.log()
    batch.advantages, batch.returns = torch.tensor([1.0, -1, -1]), torch.full((3,), 3.0)
    batch.values = torch.tensor([0.1, 1, -1])
    loss, metrics = ppo.ppo_loss(agent, batch, replace(SMALL, ent_coef=0.1, clip_vloss=clip_vloss))

    policy_loss, value_loss = -(1.2 - 1.1 - 0.8) / 3, 0.5 * sum(errors) / 3
    entropy = 0.5 * math.log(2 * math.pi * math.e)
    assert loss.item() == pytest.approx(policy_loss + 0.5 * value_loss - 0.1 * entropy)
    assert metrics["clipfrac"].item() == pytest.approx(2 / 3)
    assert metrics["old_approx_kl"].item() == pytest.approx(-math.log(1.1) / 3, abs=1e-6)
    assert metrics["approx_kl"].item() == pytest.approx((0.6 - math.log(1.1)) / 3, abs=1e-6)


@pytest.mark.parametrize("limit", [None, 0.01])
def test_a_step_clips_the_whole_gradient(limit):
    agent, rollout = collected()
    args = replace(SMALL, update_epochs=1, num_minibatches=1, max_grad_norm=limit)
    batch, before = ppo.make_batch(agent, rollout, args), parameters_to_vector(agent.parameters())
    loss = ppo.ppo_loss(agent, batch, args)[0]
    gradient = parameters_to_vector(torch.autograd.grad(loss, list(agent.parameters())))
    ppo.update_agent(agent, torch.optim.SGD(agent.parameters(), lr=1), batch, args)
    assert gradient.norm() > 0.1
    expected = gradient * limit / gradient.norm() if limit else gradient
    torch.testing.assert_close(before - parameters_to_vector(agent.parameters()), expected)


@pytest.mark.parametrize(("target_kl", "epochs"), [(None, 3), (1e-12, 1)])
def test_each_epoch_sees_each_step_once_until_the_kl_is_too_high(monkeypatch, target_kl, epochs):
    agent, rollout = collected()
    args = replace(SMALL, update_epochs=3, num_minibatches=5, target_kl=target_kl)
    batch, seen, loss = ppo.make_batch(agent, rollout, args), [], ppo.ppo_loss
    batch.row, statistics = torch.arange(128), copy.deepcopy(agent.obs_normalizer)

    def watch(agent, minibatch, args):
        assert agent.obs_normalizer.count == statistics.count  # as when the steps were played
        seen.extend(minibatch.row.tolist())
        return loss(agent, minibatch, args)

    monkeypatch.setattr(ppo, "ppo_loss", watch)
    ppo.update_agent(agent, torch.optim.SGD(agent.parameters(), lr=0.1), batch, args)
    assert sorted(seen) == sorted([*range(128)] * epochs) and seen[:128] != sorted(seen[:128])
    assert agent.obs_normalizer.count == statistics.count + 128


def test_the_explained_variance_by_hand():
    agent, rollout = collected()
    batch = ppo.make_batch(agent, rollout, SMALL)
    batch.values = 0.5 * batch.returns + 7
    metrics = ppo.update_agent(agent, torch.optim.SGD(agent.parameters()), batch, SMALL)
    assert metrics["losses/explained_variance"] == pytest.approx(0.75)


def test_an_environment_can_train_a_network_of_its_own(monkeypatch):
    model = nn.Linear(1, 1)

    def play(game, right):
        model(torch.ones(1)).backward()
        return 0.0, True, False

    monkeypatch.setattr("tests.games.Match.play", play)
    collected()
    assert model.bias.grad == SMALL.num_envs * SMALL.num_steps


def test_it_logs_cleanrl_s_tags(run):
    VEC.train_here(run, "--learning-rate", 0.004, game="Match")
    losses = "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac explained_variance"
    assert {f"losses/{name}" for name in losses.split()} <= set(events(run).Tags()["scalars"])
    assert curve(run, "charts/learning_rate")[1] == pytest.approx([0.004, 0.003, 0.002, 0.001])
