"""sac_mujoco.py: its mathematics, by hand and beside torch's own distributions, and probes."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import sac_mujoco as sac
from tests.games import with_spaces
from tests.odd_games import quiz
from tests.scripts import NO_STEP, SAC, checkpoint, curve, same

SMALL = SAC.args(*SAC.flags(), "--precision", "float32")


def collected(args=SMALL, steps=8, is_random=False):
    envs = sac.make_envs(args, args.num_envs)
    agent, replay = sac.Agent(envs, args, torch.device("cpu")), sac.Replay(envs, args, {})
    obs, _ = envs.reset(seed=list(range(args.num_envs)))
    for _ in range(steps):
        obs, _ = sac.collect(envs, obs, agent, replay, is_random)
    sac.update_normalizers(agent, replay)
    return agent, replay


def say(layer, *outputs):
    """Make a last layer give these, whatever it reads."""
    layer.weight.data[:], layer.bias.data[:] = 0, torch.tensor(outputs)


def rigged(monkeypatch, **settings):
    """Two actions with a log-density of 3, a temperature of 0.5, and Q-values of 6 and 10."""
    env_id = with_spaces("Two", spaces.Box(0, 1, (3,)), spaces.Box(-1, 1, (2,)))
    args = replace(SMALL, env_id=env_id, alpha=0.5, **settings)
    agent = collected(args)[0]
    say(agent.critics[0].q, 10.0), say(agent.critics[1].q, 6.0)
    monkeypatch.setattr(sac, "squashed_sample", lambda mean, _: (mean, 3 + 0 * mean.sum(1)))
    obs, rewards, discounts = torch.zeros(2, 3), torch.tensor([1.0, 2]), torch.tensor([0.5, 0])
    return agent, sac.Batch(obs, torch.zeros(2, 2), rewards, obs, discounts, obs + 2), args


# ---- Mathematics ----


def test_the_squashed_density_is_that_of_torch():
    mean, log_std = torch.randn(2, 500, 3).double() / 2
    actions, log_probs = sac.squashed_sample(mean, log_std - 0.5)
    exact = TransformedDistribution(Normal(mean, (log_std - 0.5).exp()), TanhTransform())
    torch.testing.assert_close(log_probs, exact.log_prob(actions).sum(1))
    noise = (actions.atanh() - mean) / (log_std - 0.5).exp()
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1


def test_a_saturated_action_has_a_finite_density_that_draws_it_back():
    mean = torch.tensor([[-60.0, 60]], requires_grad=True)
    sac.squashed_sample(mean, torch.zeros(1, 2))[1].backward()
    assert mean.grad.tolist() == [[-2, 2]]


@pytest.mark.parametrize(("centre_entropy", "value"), [(False, 6 - 1.5), (True, 6 - 0.5 * 2)])
def test_the_soft_target_by_hand(monkeypatch, centre_entropy, value):
    agent, batch, args = rigged(monkeypatch, centre_entropy=centre_entropy, target_entropy=-0.5)
    targets = copy.deepcopy(agent.critics)
    say(agent.critics[1].q, -99.0)
    returns = sac.soft_target(agent, targets, batch, args)
    assert returns.tolist() == pytest.approx([1 + 0.5 * value, 2]) and not returns.requires_grad


def test_the_target_is_of_the_next_observation_and_the_policy_s_action_there():
    agent, replay = collected()
    batch, seen = sac.sample_batch(agent, replay, SMALL), []
    batch = batch._replace(next_inputs=torch.randn(8, 3))
    agent.actor[-1].weight.data[0] *= 30
    agent.actor[-1].bias.data[1] = -9  # next to no noise
    sac.soft_target(agent, [lambda *given: seen.extend(given) or torch.zeros(8)], batch, SMALL)
    assert same(seen[0], batch.next_inputs)
    torch.testing.assert_close(seen[1], agent.policy(seen[0])[0].tanh(), atol=0.03, rtol=0)


@pytest.mark.parametrize("coef", [0, 0.5])
def test_the_critic_s_loss_by_hand(monkeypatch, coef):
    agent, batch, args = rigged(monkeypatch, dynamics_coef=coef)
    if coef:
        say(agent.critics[0].dynamics, 2.0, 3, 5)
    loss = sac.critic_loss(agent.critics[0], batch, torch.tensor([9.0, 7]), args)
    assert loss.item() == pytest.approx((1 + 9) / 2 + coef * (0 + 1 + 9) / 3)


@pytest.mark.parametrize(("pessimistic", "q"), [(True, 6), (False, 8)])
def test_the_actor_s_loss_by_hand(monkeypatch, pessimistic, q):
    agent, batch, args = rigged(monkeypatch, pessimistic_actor=pessimistic)
    loss, entropy = sac.actor_loss(agent, batch, args)
    assert (loss.item(), entropy.item()) == pytest.approx((0.5 * 3 - q, -3))


@pytest.mark.parametrize(
    ("target", "autotune", "step"), [(-2, True, -1), (1, True, 5), (1, False, 0)]
)
def test_the_temperature_moves_by_the_gap_to_the_target_entropy(
    monkeypatch, target, autotune, step
):
    agent, batch, args = rigged(monkeypatch, target_entropy=target, autotune=autotune)
    sac.update_actor(
        agent, torch.optim.SGD([*agent.actor.parameters(), agent.log_alpha], 1), batch, args
    )
    assert agent.log_alpha.item() == pytest.approx(math.log(0.5) + step)


def test_the_targets_move_by_hand():
    target, weights = torch.tensor([0.0, 8]), torch.tensor([4.0, 0])
    sac.update_targets([(target, weights), (torch.tensor(1), torch.tensor(2))], 0.25)
    assert (target.tolist(), weights.tolist()) == ([1, 6], [4, 0])


@pytest.mark.parametrize(("falls", "gamma"), [(0.1, 0.6), (0.75, 0.8)])
def test_the_schedules_by_hand(falls, gamma):
    args = replace(SMALL, gamma=0.5, target_entropy=1, total_timesteps=100)
    now = sac.scheduled(replace(args, final_gamma=0.9, final_target_entropy=-1), 25, falls)
    assert (now.gamma, now.target_entropy) == pytest.approx((gamma, 0.5))
    assert sac.scheduled(args, 25, falls) == args  # which has no final values


@pytest.mark.parametrize(("game", "fell"), [("Match", 1), ("Endless", 0)])
def test_only_terminal_states_raise_the_discount_early_and_a_resume_keeps_that(run, game, fell):
    flags = "--gamma", 0, "--final-gamma", 1, "--env-kwargs", '{"max_episode_steps": 4}'
    SAC.train_here(run, *flags, game=game, steps=32)
    SAC.train_here(run, *flags, game=game, steps=160)
    assert checkpoint(run)["replay"]["falls"] == pytest.approx(fell * (1 - 0.98**160))
    steps, gammas = curve(run, "charts/gamma")
    assert gammas[steps.index(48)] == pytest.approx(1 - 0.98**46 if fell else 46 / 160)


def test_rewards_are_scaled_by_the_size_of_those_that_are_not_zero():
    normalizer = sac.RewardNormalizer()
    for rewards in [0.0], [0.0, 300], [-100.0, 0]:
        normalizer.update(torch.tensor(rewards))
    assert normalizer(torch.tensor(400.0)).item() == pytest.approx(0.2)


def test_the_normaliser_merges_exactly_and_a_still_input_reads_0():
    samples = torch.randn(50, 3).double().cumsum(0) * torch.tensor([1e-4, 1e6, 0]) + 293.15
    normalizer = sac.Normalizer(3)
    for part in samples.split([1, 30, 19]):
        normalizer.update(part)
    expected = (samples - samples.mean(0)) / samples.std(0, correction=0)
    torch.testing.assert_close(normalizer(samples)[:, :2], expected[:, :2].float())
    assert not normalizer(samples + 1)[:, 2].any()


# ---- The replay ----


@pytest.mark.parametrize(("game", "last_discounts"), [("Counter", 0), ("Endless", 1)])
def test_returns_follow_their_own_episode_round_the_ring(game, last_discounts):
    """Episodes have four steps. The first game terminates, and the second runs out of time."""
    keywords = {"max_episode_steps": 4}
    args = replace(SMALL, env_id=SAC.game(game), env_kwargs=keywords, buffer_size=13)
    replay = collected(args, steps=10)[1]
    slots = np.arange(8, 20, 2) % 13  # the first environment's last six steps
    rewards, last, discounts = sac.n_step_return(replay, slots, 3, 0.5)
    assert (rewards / replay.rewards[0]).tolist() == [1.75, 1.75, 1.5, 1, 1.5, 1]
    assert last.tolist() == slots[[2, 3, 3, 3, 5, 5]].tolist()
    ending = [last_discounts * x for x in (0.125, 0.25, 0.5)]
    assert discounts.tolist() == [0.125, *ending, 0.25, 0.5]


def test_a_batch_holds_the_change_of_one_step_and_the_observation_after_n():
    args = replace(SMALL, env_id="Pendulum-v1", num_envs=1, batch_size=64, normalize_obs=False)
    agent, replay = collected(args, steps=30)
    batch, obs = (
        sac.sample_batch(agent, replay, replace(args, gamma=0.9)),
        replay.obs[:30] + replay.origin,
    )
    following = replay.next_obs[:30] + replay.origin
    slots = torch.cdist(batch.inputs, torch.tensor(obs)).argmin(1).numpy()
    changes = (following - obs - (following - obs).mean(0)) / (following - obs).std(0)
    assert batch.changes.numpy() == pytest.approx(changes[slots], abs=1e-3)
    assert batch.next_inputs.numpy() == pytest.approx(following[np.minimum(slots + 2, 29)])
    assert batch.actions.numpy() == pytest.approx(replay.actions[slots])
    summed = sac.n_step_return(replay, slots, 3, 0.9)[0]
    assert batch.rewards.numpy() == pytest.approx(0.1 * summed / -replay.rewards[:30].mean())


def test_an_input_far_from_zero_keeps_its_digits():
    screens = [np.array([1e12 + x]) for x in (0, 1e-3)]
    env_id = quiz(spaces.Box(0, 2e12, (1,), float), spaces.Box(-1, 1, (1,)), screens, lambda *_: 0)
    args = replace(SMALL, env_id=env_id, batch_size=64)
    agent, replay = collected(args, steps=40)
    played = agent.inputs(np.array(screens)).ravel()
    assert played[1] - played[0] > 1.5 and replay.obs.dtype == np.float32
    torch.testing.assert_close(sac.sample_batch(agent, replay, args).inputs.unique(), played)


def test_actions_are_stored_in_the_policy_s_range_and_played_in_the_bounds():
    seen, played = spaces.Box(0, 1, (1,)), []
    env_id = quiz(seen, spaces.Box(10, 50, (1,)), [seen.low], lambda _, a: played.append(a) or 0)
    replay = collected(replace(SMALL, env_id=env_id), steps=50, is_random=True)[1]
    assert np.array(played) == pytest.approx(30 + 20 * replay.actions)
    assert replay.actions.std() == pytest.approx(3**-0.5, rel=0.15)  # uniform


# ---- The loop ----


@pytest.mark.parametrize("num_envs", [1, 3, 20])
def test_updates_come_at_their_periods_for_any_number_of_environments(run, num_envs):
    flags = "--num-envs", num_envs, "--train-frequency", 4, "--policy-frequency", 3
    SAC.train_here(run, *flags, "--learning-starts", 12, steps=60)
    for name, updates in ("optimizer", 12), ("actor_optimizer", 4):
        assert {x["step"].item() for x in checkpoint(run)[name]["state"].values()} == {updates}


@pytest.mark.parametrize("tau", [0, 1])
def test_the_targets_follow_the_critics_after_a_resume_too(run, tau):
    SAC.train_here(run, "--tau", tau, steps=32)
    before = checkpoint(run)["targets"]
    SAC.train_here(run, "--tau", tau)
    after = checkpoint(run)
    critics = {name: after["agent"][f"critics.{name}"] for name in before}
    assert same(after["targets"], critics if tau else before) and not same(critics, before)


def test_fine_tuning_starts_with_the_saved_critics_as_targets_and_no_random_play(run, tmp_path):
    SAC.train_here(run, "--learning-rate", 0.03, "--alpha", 1e-3, game="Side", steps=200)
    SAC.run("--init-from", run, "--run-dir", tmp_path / "new", *NO_STEP)
    saved = checkpoint(tmp_path / "new")
    assert all(same(x, saved["agent"][f"critics.{name}"]) for name, x in saved["targets"].items())
    SAC.train_here(tmp_path / "more", "--init-from", run, "--learning-starts", 64, game="Side")
    assert np.mean(curve(tmp_path / "more", "charts/episodic_return")[1]) > 0.8


def test_the_entropy_comes_to_its_target(run):
    seen = spaces.Box(0, 1, (1,))
    env_id = quiz(seen, spaces.Box(-1, 1, (1,)), [seen.low], lambda _, a: -((a[0] - 0.3) ** 2))
    flags = "--env-id", env_id, "--gamma", 0, "--learning-rate", 0.02
    flags += "--batch-size", 64, "--train-frequency", 1, "--policy-frequency", 1
    assert SAC.train_here(run, *flags, steps=600)["eval_return_mean"] > -5 * 0.1**2
    assert np.mean(curve(run, "losses/entropy")[1][-8:]) == pytest.approx(-0.5, abs=0.2)


def test_the_paper_s_preset_has_none_of_the_additions(run):
    SAC.train_here(run, "--preset", "paper", steps=16)
    kinds = {name.split(".")[0] for name in checkpoint(run)["agent"] if "change" not in name}
    assert kinds == {"actor", "critics", "log_alpha", "action_centre", "action_radius"}
    assert [*checkpoint(run)["targets"]][:4] == [
        f"0.{layer}.{kind}" for layer in ("trunk.0", "q") for kind in ("weight", "bias")
    ]
    assert not any("dynamics" in name for name in checkpoint(run)["targets"])
