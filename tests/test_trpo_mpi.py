"""trpo_mpi.py on one rank: its mathematics and probes. test_trpo_ranks.py has several."""

import copy
import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import parameters_to_vector

import trpo_mpi as trpo
from environments.adapters import Flat, Hold
from tests.games import with_spaces
from tests.scripts import TRPO, checkpoint, curve, same
from trpo_mpi import Args

CPU = torch.device("cpu")
SMALL = Args(
    env_id=TRPO.game("Match"),
    num_envs=2,
    num_steps=64,
    hidden_size=8,
    minibatch_size=32,
    learning_rate=1e-2,
    total_timesteps=3200,
    eval_episodes=20,
)
AGENTS = pytest.mark.parametrize("agent_name", ["trpo", "ppo"])


def collected(args=SMALL):
    envs = trpo.make_envs(args, args.num_envs)
    agent, rollout = trpo.Agent(envs, args, CPU), trpo.Rollout(envs, args)
    obs, _ = envs.reset(seed=list(range(args.num_envs)))
    rollout.episodes = trpo.collect(envs, obs, agent, rollout, args)[1]
    return agent, rollout


def make_batch(agent, rollout, args):
    return trpo.standardised_batch(agent, rollout, *trpo.estimate_advantages(agent, rollout, args))


def trained(args, directory):
    result = trpo.train(replace(args, run_dir=str(directory)))
    agent = trpo.Agent(trpo.make_envs(args, 1), args, CPU)
    agent.load_state_dict(checkpoint(directory)["agent"])
    return agent, result


def policy_of(agent, batch):
    return Normal(agent.actor(agent.inputs(batch.obs)), agent.log_std.exp())


# ---- Mathematics ----


def test_gae_by_hand():
    # The second step runs out of time with a last value of 4. The third is terminal.
    columns = [1.0, 2, 3], [1.0, 2, 5], [2.0, 4, 0], [False, True, True]
    advantages = trpo.compute_gae(*(np.array(c)[:, None] for c in columns), gamma=0.5, lam=0.5)
    assert advantages.ravel().tolist() == [1 + 0.25 * 2, 2, -2]


def test_several_choices_of_different_sizes_by_hand():
    env_id = with_spaces("Dials", spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([2, 3]))
    agent, rollout = collected(replace(SMALL, env_id=env_id))
    agent.actor[-1].weight.data[:] = 0
    agent.actor[-1].bias.data[:] = torch.tensor([1, 3, 99, 1, 1, 2]).log()
    policy = agent.policy(torch.from_numpy(rollout.obs[0, :1]))
    assert policy.log_prob(torch.tensor([[1, 2]])).exp().item() == pytest.approx(3 / 4 * 2 / 4)
    entropy = -0.75 * math.log(0.75) - 0.25 * math.log(0.25) + 1.5 * math.log(2)
    assert policy.entropy().item() == pytest.approx(entropy)
    assert agent.act(rollout.obs[0]).tolist() == [[1, 2]] * 2
    assert rollout.actions.max((0, 1)).tolist() == [1, 2]


def test_a_categorical_policy_s_step_improves_within_the_limit():
    agent, rollout = collected(replace(SMALL, env_id="tests.games:MatchDiscrete-v0"))
    batch, before = make_batch(agent, rollout, SMALL), copy.deepcopy(agent)
    assert trpo.trpo_step(agent, batch, 0.01, replace(SMALL, cg_damping=1e-3)) > 0
    old, new = (a.actor(a.inputs(batch.obs)).log_softmax(1) for a in (before, agent))
    assert 0.005 < (old.exp() * (old - new)).sum(1).mean() <= 0.01
    assert ((new - old).gather(1, batch.actions).exp()[:, 0] * batch.advantages).mean() > 0


def test_the_fisher_product_equals_the_explicit_hessian():
    inputs, start = torch.randn(20, 3).double(), torch.randn(8).double()

    def kl(vector):
        old, new = ((inputs @ v[:6].view(3, 2)).tanh() for v in (start, vector))
        return (
            kl_divergence(Normal(old, start[6:].exp()), Normal(new, vector[6:].exp())).sum(1).mean()
        )

    hessian = torch.autograd.functional.hessian(kl, start)
    parameters = [nn.Parameter(part.clone()) for part in start.split([6, 2])]
    product = trpo.fisher_product(kl(torch.cat(parameters)), parameters, 0.1)
    for v in torch.randn(3, 8).double():
        torch.testing.assert_close(product(v), hessian @ v + 0.1 * v)
    assert hessian.diagonal()[6:].tolist() == pytest.approx([2, 2])  # known for a log std


def test_conjugate_gradient_equals_a_direct_solve():
    root, b = torch.randn(6, 6).double(), torch.randn(6).double()
    matrix = root @ root.T + torch.eye(6)
    for iterations in (6, 50):
        x = trpo.conjugate_gradient(matrix.mv, b, iterations)
        torch.testing.assert_close(x, torch.linalg.solve(matrix, b), atol=1e-5, rtol=0)
    assert not trpo.conjugate_gradient(matrix.mv, 0 * b, 5).any()


def test_the_normaliser_merges_exactly_in_any_units():
    plain = torch.randn(50, 3).double().cumsum(0)
    samples = plain * torch.tensor([1e-4, 1e-9, 1e6]) + torch.tensor([1e6, 0, 0])
    normalizer = trpo.Normalizer(3)
    for part in samples.split([1, 30, 19]):
        normalizer.update(part)
    expected = (plain - plain.mean(0)) / plain.std(0, correction=0)
    torch.testing.assert_close(normalizer(samples), expected.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_input_that_never_varied_reads_0(dtype):
    normalizer, still = trpo.Normalizer(3), torch.tensor([0, 0.1, 293.15], dtype=dtype)
    for count in 7, 8192, 203:
        normalizer.update(still.repeat(count, 1))
    assert not normalizer(torch.stack([still, still + 1])).any()


def test_values_are_in_the_rewards_units_by_hand():
    agent, rollout = collected()
    agent.return_normalizer.update(torch.tensor([700.0, 1300]))
    agent.critic[-1].weight.data.zero_()
    agent.critic[-1].bias.data.fill_(-2)
    assert (agent.values(rollout.obs) == 1000 - 2 * 300).all()


def test_the_weights_behind_an_output_are_found_wherever_they_are():
    agent = collected(replace(SMALL, normalize_obs=False))[0]
    agent.encoder = nn.Linear(3, 3)
    agent.encoder.bias.requires_grad = False
    output = agent.policy(agent.encoder(torch.zeros(4, 3))).log_prob(torch.zeros(4, 1)).sum()
    found = {id(weights) for weights in trpo.parameters_behind(output, agent)}
    names = {name for name, weights in agent.named_parameters() if id(weights) in found}
    actor = {f"actor.{name}" for name, _ in agent.actor.named_parameters()}
    assert names == {"log_std", "encoder.weight", *actor}  # even where the gradient is zero
    output.backward()  # its graph is still there
    assert agent.log_std.grad.item() == pytest.approx(-4, abs=0.01)


def test_a_batch_has_standardised_gae_advantages():
    agent, rollout = collected(replace(SMALL, env_id=TRPO.game("Counter"), gamma=0.5))
    agent.critic[-1].weight.data.zero_()
    batch = make_batch(agent, rollout, replace(SMALL, gamma=0.5, gae_lambda=0.5))
    gae = torch.tensor([1 + 1 / 4 + 1 / 16 + 1 / 64, 1 + 1 / 4 + 1 / 16, 1 + 1 / 4, 1]) * 2.5
    expected = ((gae - gae.mean()) / gae.std(correction=0)).repeat_interleave(2).repeat(16)
    torch.testing.assert_close((batch.advantages, batch.targets), (expected, expected))
    assert agent.return_normalizer.mean.item() == pytest.approx(gae.mean().item())


@pytest.mark.parametrize(("value_lambda", "sums"), [(0, [1, 1, 1, 1]), (1, [1.875, 1.75, 1.5, 1])])
def test_the_critic_s_lambda_changes_its_targets_alone(value_lambda, sums):
    args = replace(SMALL, env_id=TRPO.game("Counter"), gamma=0.5, gae_lambda=0.5)
    agent, rollout = collected(args)
    agent.critic[-1].weight.data.zero_()
    own = trpo.estimate_advantages(agent, rollout, replace(args, value_lambda=value_lambda))
    assert same(own[0], trpo.estimate_advantages(agent, rollout, args)[0])
    assert own[1][:8:2].tolist() == pytest.approx([2.5 * x for x in sums])


def test_a_normalised_critic_ignores_the_scale_of_its_hidden_layers():
    agent, rollout = collected(replace(SMALL, critic_norm=True, env_id=TRPO.game("Counter")))
    make_batch(agent, rollout, SMALL)  # so that the normalisers have statistics
    values, actions = agent.values(rollout.obs), agent.act(rollout.obs)
    assert values.std() > 0.1
    for network in agent.actor, agent.critic:
        for layer in network[:-1]:
            for weights in layer.parameters() if isinstance(layer, nn.Linear) else ():
                weights.data *= 5
    assert agent.values(rollout.obs) == pytest.approx(
        values, abs=2e-3 * agent.return_normalizer.var.sqrt().item()
    )
    assert not torch.allclose(agent.act(rollout.obs), actions, atol=1e-4)


@pytest.mark.parametrize(
    ("agent_name", "kind", "lam"),
    [("trpo", "Discrete", 0.99), ("ppo", "Discrete", 0.95), ("trpo", "Box", 0.95)],
)
def test_the_default_lambda(agent_name, kind, lam):
    args = replace(SMALL, agent=agent_name, env_id=f"tests.games:Counter{kind}-v0")
    agent, rollout = collected(args)
    default, typed = (
        trpo.estimate_advantages(agent, rollout, replace(args, gae_lambda=x)) for x in (None, lam)
    )
    assert same(default[0], typed[0])


@pytest.mark.parametrize("max_kl", [1e-4, 0.01, 3.0])
def test_an_accepted_step_improves_within_the_limit_and_trains_the_log_std(max_kl):
    agent, rollout = collected()
    batch, before = make_batch(agent, rollout, SMALL), copy.deepcopy(agent)
    share = trpo.trpo_step(agent, batch, max_kl, replace(SMALL, cg_damping=1e-3))
    old, new = policy_of(before, batch), policy_of(agent, batch)
    kl = kl_divergence(old, new).sum(1).mean().item()
    ratio = (new.log_prob(batch.actions) - old.log_prob(batch.actions)).sum(1).exp()
    assert share > 0 and max_kl / 2 < kl <= max_kl and (ratio * batch.advantages).mean() > 0
    assert agent.log_std != before.log_std
    assert same(agent.critic.state_dict(), before.critic.state_dict())


@pytest.mark.parametrize("failure", ["too long", "no better", "no gradient"])
def test_a_failed_line_search_restores_the_old_parameters(monkeypatch, failure):
    agent, rollout = collected()
    batch = make_batch(agent, rollout, SMALL)
    before, solve = parameters_to_vector(agent.parameters()).detach(), trpo.conjugate_gradient
    if failure == "too long":  # a Fisher matrix far too small
        monkeypatch.setattr(trpo, "fisher_product", lambda *_: lambda v: 1e-3 * v)
    elif failure == "no better":
        monkeypatch.setattr(trpo, "conjugate_gradient", lambda *given: -solve(*given))
    else:
        batch.advantages.zero_()
    assert trpo.trpo_step(agent, batch, 0.01, SMALL) == 0
    assert same(parameters_to_vector(agent.parameters()).detach(), before)


def test_the_ppo_loss_by_hand():
    agent = collected(replace(SMALL, init_log_std=0))[0]
    inputs, actions = torch.zeros(3, 3), torch.zeros(3, 1)  # so the means and values are 0
    log_probs = -0.5 * math.log(2 * math.pi) - torch.tensor([2, 2, 0.5]).log()
    batch = trpo.Batch(
        inputs, actions, log_probs, torch.tensor([1.0, -1, -1]), torch.full((3,), 3.0)
    )
    entropy = 0.5 * math.log(2 * math.pi * math.e)
    loss = trpo.ppo_loss(agent, batch, replace(SMALL, ent_coef=0.1))
    assert loss.item() == pytest.approx(-(1.2 - 2 - 0.8) / 3 - 0.1 * entropy + 0.5 * 9)


@pytest.mark.parametrize("limit", [None, 0.01])
def test_a_step_clips_the_whole_gradient(limit):
    agent, rollout = collected()
    args = replace(SMALL, agent="ppo", update_epochs=1, minibatch_size=128, max_grad_norm=limit)
    batch, before = make_batch(agent, rollout, args), parameters_to_vector(agent.parameters())
    gradient = trpo.flat_grad(trpo.ppo_loss(agent, batch, args), list(agent.parameters()))
    plain = torch.optim.SGD(agent.parameters(), lr=1)
    trpo.descend(agent, plain, batch, args)
    assert gradient.norm() > 0.1
    expected = gradient * limit / gradient.norm() if limit else gradient
    torch.testing.assert_close(before - parameters_to_vector(agent.parameters()), expected)


# ---- The task as the learner sees it ----


def test_actions_are_stored_unclipped():  # the game itself asserts that it gets them clipped
    actions = collected(replace(SMALL, init_log_std=1))[1].actions
    assert actions.std() == pytest.approx(math.e, rel=0.2)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "rescale", "expected"),
    [
        (10, 50, np.float32, True, [10, 30, 40]),
        (10, 50, np.float32, False, [-1, 0, 0.5]),
        (0, 3, np.int64, True, [-0.5, 1.5, 2.5]),  # so that rounding gives each a quarter
        (5, np.inf, np.float32, True, [5, 6, 6.5]),
        (-1e10, 1e10, np.float32, True, [-1, 0, 0.5]),
    ],
)
def test_the_policy_s_range_is_mapped_to_the_bounds_by_hand(low, high, dtype, rescale, expected):
    env_id = with_spaces("Levers", spaces.Discrete(2), spaces.Box(low, high, (1,), dtype))
    agent = collected(replace(SMALL, env_id=env_id, rescale_actions=rescale, num_steps=4))[0]
    assert agent.for_env(torch.tensor([[-1], [0], [0.5]])).ravel().tolist() == expected


def test_shaped_rewards_by_hand():
    args = replace(SMALL, reward_scale=2, fail_reward=-100, bonus_weight=0.5)
    rewards, info = np.array([1.0, 3]), {"raw": [{"bonus": 10}, {"bonus": -4}]}
    assert trpo.shaped(rewards, np.array([False, True]), info, args).tolist() == [7, -96]
    assert rewards.tolist() == [1, 3]


def test_a_held_action_sums_its_rewards_and_bonuses_up_to_the_episode_s_end():
    env = Hold(Tipped(gym.make(TRPO.game("Counter"))), 3)
    env.reset(seed=0)
    steps = [env.step(np.float32([0]))[1:] for _ in range(2)]
    assert steps == [(7.5, False, False, {"bonus": 30}), (2.5, True, False, {"bonus": 10})]
    assert env.metadata["render_fps"] == pytest.approx(10 / 3)


class Stairs(gym.Env):
    """Action 1 climbs a stair and pays 1. At the third it is no longer legal."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.stair = 0
        return self.stair, {}

    def action_masks(self):
        return [True, self.stair < 3]

    def step(self, action):
        self.stair += action
        return self.stair, float(action), False, False, {}


def test_an_action_is_held_only_while_its_mask_allows_it():
    env = Hold(Flat(Stairs()), 2)
    env.reset()
    assert [env.step(1)[1] for _ in range(2)] == [2, 1]


def test_an_environment_can_train_a_network_of_its_own(monkeypatch):
    model = nn.Linear(1, 1)

    def play(game, right):
        model(torch.ones(1)).backward()
        return 0.0, True, False

    monkeypatch.setattr("tests.games.Match.play", play)
    collected()
    assert model.bias.grad == SMALL.num_envs * SMALL.num_steps


def test_shaping_is_seen_by_the_learner_only():
    shaped = replace(SMALL, skip_frames=3, reward_scale=2, fail_reward=-100)
    rollout = collected(replace(shaped, env_id=TRPO.game("Counter")))[1]
    assert rollout.rewards[:2, 0].tolist() == [15, 5 - 100]
    assert {(episode.score, episode.length) for episode in rollout.episodes} == {(10, 4)}
    rollout = collected(replace(shaped, env_id=TRPO.game("Fork")))[1]
    assert set(rollout.rewards.flat) == {0, 2 - 100, -2 - 100}  # nothing on a time limit


def test_practice_keywords_win_in_training_and_are_in_no_evaluation(tmp_path):
    flags = "--env-id", TRPO.game("Counter"), "--env-kwargs", '{"max_episode_steps": 3}'
    process = TRPO.train(tmp_path, *flags, "--practice-kwargs", '{"max_episode_steps": 2}')
    assert set(curve(tmp_path, "charts/episodic_length")[1]) == {2}
    assert process.result["eval_length_mean"] == 3
    assert TRPO.run("--evaluate", tmp_path).result["eval_length_mean"] == 3


# ---- Probes and real MuJoCo ----


@AGENTS
def test_the_inputs_statistics_follow_the_whole_run(tmp_path, agent_name):
    agent, _ = trained(replace(SMALL, agent=agent_name, total_timesteps=1280), tmp_path)
    assert agent.obs_normalizer.count == 1280 + 128  # the first rollout also starts them off
    assert agent.obs_normalizer.mean.tolist() == pytest.approx([1 / 3] * 3, abs=0.04)


@AGENTS
def test_a_time_limit_is_bootstrapped_from_the_true_last_observation(tmp_path, agent_name):
    agent, _ = trained(
        replace(SMALL, agent=agent_name, env_id=TRPO.game("Fork"), gamma=0.6), tmp_path
    )
    assert agent.values(np.eye(3)[None])[0] == pytest.approx([0.6, 1, -1], abs=0.03)


def test_trpo_learns_several_choices_of_different_sizes(tmp_path):
    dials = spaces.MultiDiscrete([2, 5, 3], start=[0, -2, 10])
    env_id = with_spaces("Dials", spaces.Box(0, 1, (1,)), dials, best=[1, -2, 11])
    assert trained(replace(SMALL, env_id=env_id), tmp_path)[1]["eval_return_mean"] == 0


def test_any_box_of_actions_and_any_flat_observation_suit(tmp_path):
    env_id = with_spaces("Levers", spaces.Discrete(3), spaces.Box(0, 2, (2, 2)), best=0.5)
    result = trained(replace(SMALL, env_id=env_id, agent="ppo"), tmp_path)[1]
    assert result["eval_return_mean"] > -1  # it starts at -2


def test_hopper_s_steps_stay_within_the_annealed_limit(tmp_path):
    trained(replace(SMALL, env_id="Hopper-v5", total_timesteps=640, eval_episodes=1), tmp_path)
    kls, limits = curve(tmp_path, "losses/kl_mean")[1], 0.02 * np.array([1, 0.8, 0.6, 0.4, 0.2])
    assert (limits / 4 < kls).all() and (kls <= limits).all()


def test_init_from_starts_a_new_run_with_the_saved_policy(tmp_path):
    old, _ = trained(SMALL, tmp_path / "old")
    flags = "--config", tmp_path / "old/config.json", "--init-from", tmp_path / "old"
    process = TRPO.run(*flags, "--total-timesteps", 128, "--run-dir", tmp_path / "new")
    assert (process.result["steps"], process.result["eval_return_mean"]) == (128, 1)
    count = checkpoint(tmp_path / "new")["agent"]["obs_normalizer.count"]
    assert count == old.obs_normalizer.count + 128
    TRPO.run(*flags, "--hidden-size", 9, "--run-dir", tmp_path / "no").assert_refused("cannot load")
    assert not (tmp_path / "no").exists()


def test_an_input_that_never_varied_does_not_upset_a_policy():
    agent = collected()[0]
    agent.obs_normalizer.update(torch.tensor([[0.0, 1, 100], [1, 0, 100]]).double())
    there, elsewhere, other = (
        agent.act(np.array([x])) for x in ([0, 1, 100], [0, 1, 2], [1, 0, 2])
    )
    assert there == elsewhere != other


def test_the_run_preset_follows_the_agent(tmp_path):
    (tmp_path / "ppo.json").write_text('{"agent": "ppo"}')
    trpo_args = TRPO.args("--preset", "run")
    assert (trpo_args.num_steps, trpo_args.gae_lambda, trpo_args.gamma) == (1024, 0.98, 0.96)
    for flags in (["--agent", "ppo"], ["--config", tmp_path / "ppo.json"]):
        args = TRPO.args("--preset", "run", *flags)
        assert (args.num_steps, args.gae_lambda, args.learning_rate) == (256, 0.95, 3e-4)


class Tipped(gym.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"bonus": 10.0}


def test_the_bonus_fades_from_the_learner_s_reward_and_is_never_logged(tmp_path, monkeypatch):
    means, estimate = [], trpo.estimate_advantages

    def spy(agent, rollout, args):
        means.append(rollout.rewards.mean())
        return estimate(agent, rollout, args)

    monkeypatch.setattr(trpo, "estimate_advantages", spy)
    wrappers = (f"{__name__}:Tipped",)
    plain = replace(SMALL, env_id=TRPO.game("Counter"), env_wrappers=wrappers, total_timesteps=512)
    tipped = replace(plain, bonus_weight=0.3, bonus_timesteps=256)
    for name, args in (("plain", plain), ("tipped", tipped)):
        trained(args, tmp_path / name)
    assert np.subtract(means[4:], means[:4]) == pytest.approx([3, 1.5, 0, 0], abs=1e-5)
    logged = [curve(tmp_path / name, "charts/episodic_return")[1] for name in ("plain", "tipped")]
    assert np.array_equal(*logged)


@pytest.mark.parametrize(("final", "gammas"), [(None, [0.5] * 4), (0.9, [0.5, 0.6, 0.7, 0.8])])
def test_the_discount_moves_linearly_to_the_final_one(tmp_path, monkeypatch, final, gammas):
    used, gae = [], trpo.compute_gae
    monkeypatch.setattr(trpo, "compute_gae", lambda *given: used.append(given[4]) or gae(*given))
    trained(replace(SMALL, gamma=0.5, final_gamma=final, total_timesteps=512), tmp_path)
    assert used == pytest.approx(gammas)


def test_the_noise_that_is_played_is_held_under_a_falling_line(monkeypatch, tmp_path):
    played, collect = [], trpo.collect

    def watched(envs, obs, agent, rollout, args):
        played.append(agent.log_std.max().item())
        return collect(envs, obs, agent, rollout, args)

    monkeypatch.setattr(trpo, "collect", watched)
    trained(replace(SMALL, init_log_std=0, final_log_std=-4, total_timesteps=512), tmp_path)
    assert played == pytest.approx([0, -1, -2, -3])


@pytest.mark.parametrize(("final", "expected"), [(-2, -1.5), (None, -1.5), (-4, -2)])
def test_noise_that_is_under_the_limit_stays_as_it_was_learned(final, expected):
    agent = collected()[0]
    agent.log_std.data.fill_(-1.5)
    args = replace(SMALL, init_log_std=0, final_log_std=final, total_timesteps=100)
    trpo.limit_noise(agent, args, 50)
    assert (agent.log_std == expected).all()


def test_a_bonus_that_the_environment_does_not_give_is_refused(tmp_path):
    process = TRPO.train(tmp_path / "run", "--bonus-weight", 1)
    assert process.status == 2 and 'info["bonus"]' in process.stderr
    assert "Traceback" not in process.stderr


def test_the_running_task_s_flags_are_refused_elsewhere(tmp_path):
    TRPO.train(tmp_path / "run", "--difficulty", 0).assert_refused("--difficulty", "only for")


def test_a_mujoco_video_follows_the_agent():
    world = trpo.make_env(Args(capture_video=True), evaluation=True).unwrapped
    assert world.mujoco_renderer.camera_id == world.model.camera("track").id


def test_cleanrl_s_metrics_by_hand(monkeypatch):
    args = replace(SMALL, agent="ppo")
    agent, rollout = collected(args)
    batch = make_batch(agent, rollout, args)
    ratios = torch.tensor([0.5, 1, 1.1, 2]).repeat(32)
    batch.log_probs.sub_(ratios.log())
    batch.targets.copy_(2 * agent.standardised_values(batch.obs).detach() + 7)
    monkeypatch.setattr(trpo, "descend", lambda *_: None)
    metrics = trpo.update_agent(agent, None, batch, args)
    names = "old_approx_kl", "approx_kl", "clipfrac", "explained_variance"
    expected = -math.log(1.1) / 4, (0.6 - math.log(1.1)) / 4, 0.5, 0.75
    assert [metrics[f"losses/{name}"] for name in names] == pytest.approx(expected, abs=1e-4)
