"""ppo_atari.py: its mathematics, probes with known answers, and its fast paths."""

import copy
import math
from dataclasses import replace
from types import SimpleNamespace

import imageio.v2 as imageio
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

import ppo_atari as ppo
from ppo_atari import Args
from tests.games import with_spaces
from tests.scripts import HIVE, PPO, checkpoint, curve, events, same

CPU = torch.device("cpu")
SMALL = Args(num_envs=2, num_steps=16, precision="float32", device="cpu", eval_episodes=0)


def collected(args=SMALL):
    """An agent, and a rollout that it has played."""
    torch.manual_seed(0)
    envs = ppo.make_envs(args, args.num_envs)
    agent, rollout = ppo.Agent(envs, args, CPU), ppo.Rollout(envs, args, CPU)
    obs, _ = envs.reset(seed=list(range(args.num_envs)))
    if args.normalize_obs:
        agent.obs_normalizer.update(torch.as_tensor(obs))
    agent.last_obs, _ = ppo.collect_rollout(envs, obs, agent, rollout, args)
    rollout.advantages, rollout.returns = ppo.estimate_advantages(agent, rollout, args)
    return agent, rollout


def loss_of(log_pi, values, args, /, **batch):
    return ppo.ppo_loss(lambda _: (log_pi, values), SimpleNamespace(obs=None, **batch), args)


def gradient(agent):
    return torch.cat([p.grad.flatten() for p in agent.parameters()])


# ---- Mathematics ----


def test_gae_by_hand():
    # The second step runs out of time with a last value of 4. The third is terminal.
    columns = [1.0, 2, 3], [1.0, 2, 5], [2.0, 4, 0], [False, True, True]
    advantages = ppo.compute_gae(*(torch.tensor(c)[:, None] for c in columns), gamma=0.5, lam=0.5)
    assert advantages.ravel().tolist() == [1 + 0.25 * 2, 2, -2]


def test_collected_advantages_equal_stable_baselines3():
    args = replace(SMALL, env_id=PPO.game("Counter"), num_steps=18, gamma=0.9, gae_lambda=0.8)
    args = replace(args, clip_rewards=True)
    agent, rollout = collected(args)
    envs = ppo.make_envs(args, 2)
    spaces = envs.single_observation_space, envs.single_action_space
    peer = RolloutBuffer(18, *spaces, "cpu", gamma=0.9, gae_lambda=0.8, n_envs=2)
    peer.rewards[:], peer.values[:] = rollout.rewards, rollout.values
    peer.episode_starts[1:] = rollout.ended[:-1]
    last_values = agent.values(agent.last_obs)
    peer.compute_returns_and_advantage(last_values, rollout.ended[-1].numpy())
    assert rollout.ended.sum() == 8 and (rollout.rewards == 1).all()
    np.testing.assert_allclose(rollout.advantages, peer.advantages, atol=1e-5)
    np.testing.assert_allclose(rollout.returns, peer.returns, atol=1e-5)


def test_the_critic_s_targets_can_have_a_lambda_of_their_own():
    args = replace(SMALL, env_id=PPO.game("Counter"), clip_rewards=True)
    short, long, both = (
        collected(replace(args, gae_lambda=lam, value_lambda=own))[1]
        for lam, own in ((0.5, None), (0.9, None), (0.5, 0.9))
    )
    assert same(both.advantages, short.advantages) and same(both.returns, long.returns)
    assert not same(short.returns, long.returns)


@pytest.mark.parametrize(
    ("gap", "reach", "lam"),
    [(40, 0.0, 0.5), (8, 0.125, 0.5), (40, 0.125, 0.8), (40, 0.1, 0.75), (160, 0.125, 0.9)],
)
def test_lambda_spans_a_share_of_the_gap_between_rewards_within_its_bounds(gap, reach, lam):
    args = replace(SMALL, gamma=1, gae_lambda=0.5, value_lambda=0.9, lambda_reach=reach)
    zeros, rewards = torch.zeros(160, 2), torch.zeros(160, 2)
    rewards[gap - 1 :: gap] = torch.tensor([1.0, -3.0])  # neither sign nor size counts
    played = SimpleNamespace(rewards=rewards, values=zeros, next_values=zeros, ended=zeros.bool())
    advantages, returns = ppo.estimate_advantages(
        SimpleNamespace(reward_normalizer=None), played, args
    )
    assert advantages[-3:, 0].tolist() == pytest.approx([lam**2, lam, 1])
    assert returns[-3:, 0].tolist() == pytest.approx([0.81, 0.9, 1])


def test_unclipped_rewards_are_divided_by_the_size_of_a_return():
    args = replace(SMALL, env_id=PPO.game("Counter"), gamma=0.5, gae_lambda=1, clip_rewards=False)
    rollout, returns = collected(args)[1], 2.5 * np.array([1.875, 1.75, 1.5, 1])
    assert rollout.returns[:4, 0].numpy() == pytest.approx(returns / np.mean(returns**2) ** 0.5)


@pytest.mark.parametrize("num_steps", [1, 16, 32, 384])
def test_the_rewards_scale_is_that_of_whole_episodes_for_any_length_of_rollout(num_steps):
    rewards, ended = 1e3 * (1 + torch.rand(384, 3)), torch.rand(384, 3) < 0.01
    sums = []
    for env in range(3):
        total = 0
        for reward, is_last in zip(rewards[:, env].tolist(), ended[:, env].tolist(), strict=True):
            total = 0.99 * total + reward
            sums.append(total)
            if is_last:
                total = 0
    normalizer = ppo.RewardNormalizer()
    for rollout in zip(rewards.split(num_steps), ended.split(num_steps), strict=True):
        normalizer.update(*rollout, 0.99)
    assert ended.any()
    size = np.mean(np.square(sums)) ** 0.5
    torch.testing.assert_close(normalizer(rewards), rewards / size, rtol=1e-4, atol=0)


def test_a_rare_reward_is_scaled_to_1_and_none_at_all_stays_0():
    normalizer, rewards = ppo.RewardNormalizer(), torch.zeros(100, 1)
    ended = torch.ones(100, 1, dtype=torch.bool)
    normalizer.update(rewards, ended, 0.9)
    assert not normalizer(rewards).any()
    rewards[7] = -1e-4
    normalizer.update(rewards, ended, 0.9)
    normalizer.update(0 * rewards, ended, 0.9)
    assert normalizer(rewards).min() == -1


def standardised(images, seen, floor):
    """The slow and obvious way, in float64."""
    seen = seen.double()
    ranges = torch.stack([plane.max() - plane.min() for plane in seen.unbind(1)])[:, None, None]
    std = (seen.var(0, correction=0) + (floor * ranges) ** 2).sqrt()
    return ((images - seen.mean(0)) / std).clamp(-5, 5).float()


def test_the_pixels_statistics_merge_exactly_and_each_plane_has_its_own_units():
    plain = torch.randn(60, 3, 2, 5).cumsum(0)
    units = torch.tensor([1e-4, 1, 1e6]).view(3, 1, 1)
    images = units * (plain + torch.tensor([300, -300, 0]).view(3, 1, 1))
    normalizer = ppo.PixelNormalizer((3, 2, 5), floor=0.2)
    for batch in images.split([1, 40, 19]):
        normalizer.update(batch)
    expected = standardised(plain, plain, 0.2)
    torch.testing.assert_close(normalizer(images.clone()), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("value", [0, 7, 0.1, 293.15])
def test_a_plane_that_never_varied_says_nothing(value):
    normalizer = ppo.PixelNormalizer((1, 3, 3), floor=0.2)
    for count in (8, 256, 100):
        normalizer.update(torch.full((count, 1, 3, 3), value))
    for shown in value, value + 1:
        assert not normalizer(torch.full((1, 1, 3, 3), float(shown))).any()


def test_pixels_are_standardised_by_statistics_that_only_an_update_changes():
    args = replace(SMALL, network="small", normalize_obs=True, obs_floor=0.025, update_epochs=1)
    agent, rollout = collected(args)
    still = torch.optim.SGD(agent.parameters(), lr=0)
    assert ppo.update_agent(agent, still, rollout, args)["losses/ratio_deviation"] < 1e-6
    seen = torch.cat([rollout.obs[0], rollout.obs[::4].flatten(0, 1)])
    obs = torch.full((1, 4, 84, 84), 100).byte()
    expected = standardised(obs, seen, 0.025)
    torch.testing.assert_close(agent.inputs(obs), expected)
    assert expected.max() == 5 and sum(p.numel() for p in agent.trunk.parameters()) == 676_144

    before = copy.deepcopy(agent.state_dict())
    envs = ppo.make_envs(args, 1, evaluation=True)
    ppo.evaluate(agent, envs, replace(args, eval_episodes=1, eval_max_steps=5))
    assert same(agent.state_dict(), before)


def test_standardising_leaves_the_stored_images_as_they_were():
    env_id = with_spaces("Own", spaces.Box(5, 9, (3, 3)), spaces.Discrete(2))
    agent, rollout = collected(replace(SMALL, env_id=env_id, normalize_obs=True))
    agent.obs_normalizer.update(rollout.obs[0])
    assert rollout.obs.dtype == torch.float32 and rollout.obs.min() >= 5


def test_pixels_standardised_in_bfloat16_stay_near_those_in_float32():
    agent, rollout = collected(replace(SMALL, normalize_obs=True, precision="bfloat16"))
    obs = torch.randint_like(rollout.obs.flatten(0, 1), 200, 230)
    obs[..., :40] = 213  # the background
    agent.obs_normalizer = ppo.PixelNormalizer((4, 84, 84), floor=5 / 29)
    agent.obs_normalizer.update(obs)
    rounded, agent.dtype = agent.inputs(obs), torch.float32
    assert rounded.dtype == torch.bfloat16 and not rounded[..., :40].any()
    # The mean is off by half a grey level at most, and the divisor is at least 5.
    torch.testing.assert_close(rounded.float(), agent.inputs(obs), atol=0.1, rtol=0.01)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_grid_s_rare_codes_stay_apart(precision):
    args = ppo.Args(env_id=PPO.game("Match"), precision=precision)
    agent = ppo.Agent(ppo.make_envs(args, 1), args, CPU)
    codes = torch.tensor([1] * 1000 + [5, 6]).byte().view(-1, 1, 1, 1).expand(-1, 4, 6, 6)
    agent.obs_normalizer.update(codes)
    assert agent.inputs(codes[-3:])[:, 0, 0, 0].tolist() == pytest.approx([0, 4, 5], abs=0.15)


@pytest.mark.parametrize(
    ("network", "filters", "width"), [("nature", [32, 64, 64], 512), ("small", [16, 32], 256)]
)
def test_the_network_flag_acts_on_a_grid(network, filters, width):
    args = ppo.Args(env_id=PPO.game("Match"), network=network)
    agent = ppo.Agent(ppo.make_envs(args, 1), args, CPU)
    layers = [layer for layer in agent.trunk if isinstance(layer, torch.nn.Conv2d)]
    assert [layer.out_channels for layer in layers] == filters
    assert agent.actor.in_features == width and layers[0].stride == (1, 1)


@pytest.mark.parametrize("norm_adv", [True, False])
def test_losses_and_gradients_equal_stable_baselines3(norm_adv):
    peer = sb3.PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 1),
        n_steps=64,
        n_epochs=1,
        clip_range=0.1,
        ent_coef=0.03,
        vf_coef=0.35,
        max_grad_norm=1e9,
        normalize_advantage=norm_adv,
        device="cpu",
        seed=0,
    ).learn(64)
    peer.set_logger(Logger(None, []))
    policy, buffer = peer.policy, peer.rollout_buffer
    old_policy = copy.deepcopy(policy.state_dict())
    obs, actions = torch.tensor(buffer.observations), torch.tensor(buffer.actions).long().ravel()
    with torch.no_grad():
        old_log_pi = policy.get_distribution(obs).distribution.logits
        buffer.log_probs[:] = old_log_pi.gather(1, actions[:, None])
        policy.action_net.weight += 0.1 * torch.randn_like(old_policy["action_net.weight"])
    old_values, advantages = (torch.tensor(x).ravel() for x in (buffer.values, buffer.advantages))

    args = Args(clip_vloss=False, ent_coef=0.03, vf_coef=0.7, norm_adv=norm_adv)
    log_pi, values = policy.get_distribution(obs).distribution.logits, policy.predict_values(obs)
    batch = dict(actions=actions, values=old_values, advantages=advantages)
    batch |= dict(log_pi=old_log_pi, returns=old_values + advantages)
    ours = loss_of(log_pi, values[:, 0], args, **batch)
    loss = ours["loss"]
    policy.zero_grad()
    loss.backward()
    our_gradient = gradient(policy)
    peer.train()

    theirs = {name.removeprefix("train/"): x for name, x in peer.logger.name_to_value.items()}
    assert 0.1 < theirs["clip_fraction"] < 0.9
    for mine, name in [
        (loss, "loss"),
        (ours["policy_loss"], "policy_gradient_loss"),
        (2 * ours["value_loss"], "value_loss"),
        (-ours["entropy"], "entropy_loss"),
        (ours["approx_kl"], "approx_kl"),
        (ours["clipfrac"], "clip_fraction"),
    ]:
        assert mine.item() == pytest.approx(theirs[name], rel=1e-4), name
    torch.testing.assert_close(our_gradient, gradient(policy))


def test_value_clipping_by_hand():
    # From 0: too far towards the return, too far away from it, and within the range.
    values, returns = torch.tensor([2.0, -2, 0.25], requires_grad=True), torch.tensor([3.0, 1, 1])
    log_pi, zeros = torch.zeros(3, 1), torch.zeros(3)
    batch = dict(log_pi=log_pi, actions=zeros.long(), values=zeros, advantages=zeros)
    loss = loss_of(log_pi, values, Args(clip_coef=0.5), **batch, returns=returns)["value_loss"]
    assert loss.item() == pytest.approx(0.5 * (2.5**2 + 3**2 + 0.75**2) / 3)
    assert torch.autograd.grad(loss, values)[0].tolist() == pytest.approx([0, -1, -0.25])


def test_the_loss_clips_values_and_logs_exact_figures_by_hand():
    old, new = torch.tensor([[0.5, 0.5]] * 2).log(), torch.tensor([[0.5, 0.5], [0.8, 0.2]]).log()
    ones = torch.ones(2)
    batch = dict(actions=torch.tensor([0, 1]), log_pi=old, values=0 * ones, advantages=ones)
    metrics = loss_of(new, ones, Args(), **batch, returns=ones)
    stats = {name: x.item() for name, x in metrics.items()}
    kl = 0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2)
    expected = dict(kl_min=0, kl_max=kl, kl_mean=kl / 2, ratio_deviation=0.3, value_loss=0.405)
    assert {name: stats[name] for name in expected} == pytest.approx(expected)


def test_the_network_starts_with_its_gains():
    agent = ppo.Agent(ppo.make_envs(SMALL, 1), SMALL, CPU)
    layers = agent.trunk[0], agent.trunk[7], agent.actor, agent.critic
    norms = [layer.weight[0].norm().item() for layer in layers]
    assert norms == pytest.approx([2**0.5, 2**0.5, 0.01, 1], rel=1e-4)
    assert sum(p.numel() for p in agent.parameters()) == 1_684_128 + 513 * 5


def test_a_separate_critic_sends_no_gradient_to_the_actor():
    agent, rollout = collected(replace(SMALL, shared_trunk=False))
    agent(rollout.obs[0])[1].sum().backward()
    assert agent.trunk[0].weight.grad is None and agent.critic_trunk[0].weight.grad.any()


def test_actions_follow_the_policy():
    probabilities = torch.tensor([0.1, 0.2, 0.7])
    agent = ppo.Agent(ppo.make_envs(SMALL, 1), SMALL, CPU)
    agent.forward = lambda _: (probabilities.log().expand(50_000, 3), None)
    actions = agent.act(np.zeros(1))[0]
    torch.testing.assert_close(actions.bincount() / 50_000, probabilities, atol=0.01, rtol=0)


# ---- The update ----


def test_a_minibatch_is_what_the_policy_saw_and_did():
    agent, rollout = collected()
    indices = torch.randperm(32)[:8]
    batch = rollout.minibatch(indices)
    torch.testing.assert_close(agent(batch.obs), (batch.log_pi, batch.values))
    assert same(batch.actions, rollout.actions[indices // 2, indices % 2])
    assert same(batch.obs, rollout.obs[indices // 2, indices % 2])
    assert batch.obs.is_contiguous(memory_format=torch.channels_last)  # or each pass reorders it


@pytest.mark.parametrize(("target_kl", "epochs"), [(None, 4), (0.6, 4), (0.4, 1)])
def test_each_epoch_uses_each_step_once_until_the_target_kl(monkeypatch, target_kl, epochs):
    seen = []

    def learn(agent, optimizer, batch, args):
        seen.append(batch.returns)
        order = torch.tensor(float(len(seen) % 4))
        return {"approx_kl": torch.tensor(0.5), "kl_min": order, "kl_max": order, "loss": order}

    monkeypatch.setattr(ppo, "gradient_step", learn)
    agent, rollout = collected()
    rollout.returns = torch.arange(32.0).view(16, 2)
    rollout.values = rollout.returns / 2
    stats = ppo.update_agent(agent, None, rollout, replace(SMALL, target_kl=target_kl))
    assert [len(indices) for indices in seen] == [8] * 4 * epochs
    orders = torch.cat(seen).view(epochs, 32)
    assert (orders.sort().values == torch.arange(32)).all() and len(orders.unique(dim=0)) == epochs
    assert (stats["losses/kl_min"], stats["losses/kl_max"]) == (0, 3)
    assert (stats["losses/loss"], stats["losses/explained_variance"]) == pytest.approx((1.5, 0.75))


def test_a_step_clips_the_whole_gradient_and_fused_adam_equals_plain():
    args = replace(SMALL, max_grad_norm=0.01)
    agent, rollout = collected(args)
    plain = copy.deepcopy(agent).to(memory_format=torch.contiguous_format)
    for network, fused in ((agent, True), (plain, False)):
        optimizer = torch.optim.Adam(network.parameters(), 1e-3, eps=1e-5, fused=fused)
        for _ in range(2):
            stats = ppo.gradient_step(network, optimizer, rollout.minibatch(torch.arange(8)), args)
        assert stats["grad_norm"] > 0.02
        assert gradient(network).norm().item() == pytest.approx(0.01, rel=1e-3)
    torch.testing.assert_close(agent.state_dict(), plain.state_dict(), atol=2e-5, rtol=0)


def test_the_rate_anneals_linearly_and_every_figure_is_logged(tmp_path):
    assert PPO.train(tmp_path / "a", "--learning-rate", 0.001, "--adam-eps", 0.5).status == 0
    assert curve(tmp_path / "a", "charts/learning_rate")[1] == pytest.approx(
        [1e-3, 7.5e-4, 5e-4, 2.5e-4]
    )
    (settings,) = checkpoint(tmp_path / "a")["optimizer"]["param_groups"]
    assert (settings["lr"], settings["eps"]) == pytest.approx((2.5e-4, 0.5))
    names = "policy_loss value_loss entropy kl_mean kl_min kl_max approx_kl clipfrac"
    for name in f"{names} ratio_deviation explained_variance".split():
        assert f"losses/{name}" in events(tmp_path / "a").Tags()["scalars"]
    assert PPO.train(tmp_path / "b", "--no-anneal-lr").status == 0
    assert curve(tmp_path / "b", "charts/learning_rate")[1] == pytest.approx([2.5e-4] * 4)


@pytest.mark.parametrize("script", [PPO, HIVE], ids=str)
def test_weights_decay_apart_from_adam_s_step_and_only_if_asked(script, tmp_path):
    def trained(name, *flags):
        still = "--adam-eps", 1e30, "--learning-rate", 0.1, "--no-anneal-lr"
        assert script.train(tmp_path / name, *still, *flags).status == 0
        saved = checkpoint(tmp_path / name)
        return saved["agent"]["actor.weight"], saved["optimizer"]

    plain, optimizer = trained("plain")
    assert optimizer["param_groups"][0]["betas"] == (0.9, 0.999)
    decayed, optimizer = trained("decayed", "--weight-decay", 0.5, "--adam-beta2", 0.8)
    assert optimizer["param_groups"][0]["betas"] == (0.9, 0.8)
    steps = optimizer["state"][0]["step"]
    torch.testing.assert_close(decayed, plain * 0.95**steps, rtol=1e-4, atol=0)


@pytest.mark.parametrize("path", [{}, {"mode": 0}], ids=["C++", "Python"])
def test_a_lost_life_costs_the_learner_and_ends_its_return_but_not_the_score(path):
    args = replace(SMALL, env_id="SpaceInvaders", env_kwargs=path, life_reward=-0.25)
    args = replace(args, network="small", num_envs=1, num_steps=800)
    envs = ppo.make_envs(args, 1)
    agent, rollout = ppo.Agent(envs, args, CPU), ppo.Rollout(envs, args, CPU)
    agent.actor.bias.data[1] = 100  # it stands and fires
    game = ppo.collect_rollout(envs, envs.reset(seed=[1])[0], agent, rollout, args)[1][0]
    rewards, ended = rollout.rewards[: game.length], rollout.ended[: game.length]
    assert (rewards[ended] % 1).tolist() == [0.75] * 3 and set(rewards[~ended].tolist()) == {0, 1}
    assert not rollout.next_values[rollout.ended].any()
    assert game.score % 5 == 0 and game.score >= 5 * rewards.sum()


def test_a_time_limit_takes_the_value_of_the_true_last_observation():
    args = replace(SMALL, env_id=PPO.game("Fork"))
    agent, rollout = collected(args)
    first = rollout.obs[rollout.rewards == 0][0]
    last = torch.cat([first[:3], rollout.obs[rollout.rewards == 1][0][:1]])
    expected = agent.values(last[None]) * (rollout.rewards == 0)
    torch.testing.assert_close(rollout.next_values, expected)
    assert expected.any()


def test_minibatches_must_divide_the_rollout(tmp_path):
    PPO.train(tmp_path / "run", "--num-minibatches", 3).assert_refused("--num-minibatches", "16")


# ---- The fast paths ----


def test_bfloat16_gradients_agree_with_float32():
    agent, rollout = collected()
    rollout.advantages.normal_()
    gradients = []
    for dtype in torch.float32, torch.bfloat16:
        agent.dtype = dtype
        assert {x.dtype for x in agent(rollout.obs[0])} == {torch.float32}
        still = torch.optim.SGD(agent.parameters(), lr=0)
        ppo.gradient_step(agent, still, rollout.minibatch(torch.arange(32)), SMALL)
        gradients.append(gradient(agent))
    exact, rounded = gradients
    # Rounding tips about 2**-8 of the ReLUs over zero, for an error near the root of that.
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("native", [True, False])
def test_auto_precision_follows_the_processor(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert (ppo.network_dtype(Args(), CPU) == torch.bfloat16) == native
    for name in "float32", "bfloat16":
        assert ppo.network_dtype(Args(precision=name), CPU) == getattr(torch, name)
    assert ppo.network_dtype(Args(), torch.device("cuda")) == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_compiled_network_trains_as_the_plain_one_and_follows_edits(tmp_path, device):
    for name, flag in ("plain", "--no-cuda-graphs"), ("compiled", "--cuda-graphs"):
        flags = flag, "--device", device, "--precision", "float32", "--eval-episodes", 0
        PPO.train_here(tmp_path / name, *flags, game="Match")
    plain, compiled = (checkpoint(tmp_path / name)["agent"] for name in ("plain", "compiled"))
    torch.testing.assert_close(compiled, plain, atol=1e-4, rtol=0)

    args = replace(SMALL, env_id=PPO.game("Match"), cuda_graphs=True)
    envs, frames = ppo.make_envs(args, 2), torch._dynamo.utils.counters["frames"]
    agent, obs = ppo.Agent(envs, args, torch.device(device)), envs.reset(seed=[0, 1])[0]
    before, compilations = agent.values(obs).clone(), frames["ok"]
    agent.critic.bias.data += 1
    agent.critic = torch.nn.Sequential(
        agent.critic, torch.nn.Hardtanh(-100, before.min().item() + 0.5)
    )
    assert agent.values(obs).tolist() == pytest.approx([before.min().item() + 0.5] * 2)
    assert frames["ok"] > compilations > 0


# ---- Probes and the real emulator ----


def test_a_time_limit_is_bootstrapped_and_a_terminal_state_is_not(tmp_path):
    args = replace(SMALL, env_id=PPO.game("LongFork"), gamma=0.8, num_envs=8, total_timesteps=2560)
    ppo.train(replace(args, run_dir=str(tmp_path)))
    envs = ppo.make_envs(args, 30)
    obs, _ = envs.reset(seed=list(range(30)))
    agent = ppo.Agent(envs, args, CPU)
    agent.load_state_dict(checkpoint(tmp_path)["agent"])
    values, states = agent.values(obs), (obs[:, 0, 0].argmax(1) // 2).tolist()
    learned = [values[states.index(state)].item() for state in range(3)]
    assert learned == pytest.approx([0.8**4, 1, -1], abs=0.1)


def test_breakout_trains_repeatably_and_is_filmed(tmp_path):
    flags = "--env-id", "breakout", "--eval-episodes", 1
    first = PPO.train(tmp_path / "a", *flags, "--capture-video").result
    second = PPO.train(tmp_path / "b", *flags).result
    assert same(checkpoint(tmp_path / "a"), checkpoint(tmp_path / "b"))
    assert first["eval_length_mean"] == second["eval_length_mean"] > 100
    with imageio.get_reader(next(tmp_path.glob("a/videos/*.mp4"))) as video:
        assert video.count_frames() == first["eval_length_mean"] + 1  # the first and the last
        assert video.get_data(0).shape == (210, 160, 3)


def test_evaluation_ends_for_a_policy_that_never_serves():
    agent = ppo.Agent(ppo.make_envs(SMALL, 1), SMALL, CPU)
    agent.actor.bias.data[0] = 100
    (game,) = ppo.evaluate(
        agent, ppo.make_envs(SMALL, 1, evaluation=True), replace(SMALL, eval_episodes=1)
    )
    assert 100 < game.length < 900 and game.ended
