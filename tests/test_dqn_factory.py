"""dqn_factory.py: each term of the loss, the batches, the schedules, and probes."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dqn_factory as dqn
from dqn_factory import Args, Batch
from tests.scripts import DQN, checkpoint, curve, same

CPU = torch.device("cpu")
PLAIN = Args(**dqn.PRESETS["plain"], gamma=0.5)
SMALL = Args(
    normalize_obs=False,
    normalize_rewards=False,
    trunk_sizes=(32,),
    batch_size=32,
    buffer_size=500,
    learning_starts=32,
    train_frequency=2,
    target_network_frequency=50,
    learning_rate=3e-3,
    total_timesteps=1000,
    eval_episodes=20,
    device="cpu",
)
LOG3 = math.log(3)


def loss_by_hand(args, agents=1, alive=1.0):
    """Networks are tables over the states 0 (now) and 1 (next). Action 1 is taken, for reward 1."""

    def table(now, following):
        def network(obs):
            return torch.tensor([now, following])[obs.long()[..., 0]]

        network.inputs, network.reward_normalizer = nn.Identity(), None
        return network

    def curiosity(obs, actions, next_obs):
        return torch.tensor(10.0), torch.full((1, agents), 20.0)

    obs, actions = torch.zeros(1, agents, 1), torch.ones(1, agents, dtype=torch.long)
    batch = Batch(
        obs, actions, None, torch.ones(1, 1), obs + 1, torch.full((1, 1), args.gamma * alive)
    )
    agent, target = table([0.0, 5], [0, LOG3]), table([LOG3, 0], [4 + LOG3, 4])
    return dqn.dqn_loss(agent, target, curiosity, batch, args)["loss"].item()


def networks(args):
    envs = dqn.make_envs(args, 1)
    return envs, dqn.Agent(envs, args, CPU), dqn.Agent(envs, args, CPU), dqn.Curiosity(envs, args)


def played(args, steps, epsilon=1.0):
    envs = dqn.make_envs(args, args.num_envs)
    agent, replay = dqn.Agent(envs, args, CPU), dqn.Replay(envs, args, {})
    obs, rng = envs.reset(seed=list(range(args.num_envs)))[0], np.random.default_rng(0)
    for _ in range(steps):
        obs, _ = dqn.collect(envs, obs, agent, replay, epsilon, rng)
    return replay, agent, rng


# ---- The loss ----


def test_plain_dqn_by_hand():
    assert loss_by_hand(PLAIN) == pytest.approx((5 - 1 - 0.5 * (4 + LOG3)) ** 2)
    assert loss_by_hand(PLAIN, alive=0.0) == (5 - 1) ** 2


def test_double_q_by_hand():
    assert loss_by_hand(replace(PLAIN, double_q=True)) == (5 - 1 - 0.5 * 4) ** 2


def test_munchausen_by_hand():
    # At temperature 1 the target's policy is (3/4, 1/4), now and next; the online one's (1/4, 3/4).
    args = replace(PLAIN, munchausen=True, munchausen_tau=1, munchausen_clip=-9)
    soft, bonus = 4 + math.log(4), 0.9 * math.log(1 / 4)
    assert loss_by_hand(args) == pytest.approx((4 - bonus - 0.5 * soft) ** 2)
    clipped = replace(args, munchausen_clip=-1)
    assert loss_by_hand(clipped) == pytest.approx((4 + 0.9 - 0.5 * soft) ** 2)
    assert loss_by_hand(clipped, alive=0.0) == pytest.approx((4 + 0.9) ** 2)
    soft = (4 + LOG3 - math.log(1 / 4)) / 4 + (4 - math.log(3 / 4)) * 3 / 4
    assert loss_by_hand(replace(args, double_q=True)) == pytest.approx(
        (4 - bonus - 0.5 * soft) ** 2
    )


def test_munchausen_scales_with_the_temperature_and_is_stable_for_large_q():
    q = torch.tensor([[[0.03 * LOG3, 0]], [[1e6, -1e6]]])
    assert dqn.soft_value(q, q, 0.03).ravel().tolist() == pytest.approx([0.03 * math.log(4), 1e6])
    bonus = dqn.munchausen_bonus(q, torch.ones(2, 1, dtype=torch.long), 0.03, 0.9, -1)
    assert bonus.ravel().tolist() == pytest.approx([0.9 * 0.03 * math.log(1 / 4), -0.9])


@pytest.mark.parametrize("double_q", [False, True])
def test_munchausen_without_alpha_and_temperature_is_dqn(double_q):
    plain = replace(PLAIN, double_q=double_q, num_agents=2)
    limit = replace(plain, munchausen=True, munchausen_alpha=0, munchausen_tau=1e-7)
    replay, _, rng = played(plain, 100)
    parts, batch = networks(plain)[1:], replay.sample(plain, rng, CPU)
    torch.testing.assert_close(
        *(dqn.dqn_loss(*parts, batch, args)["loss"] for args in (plain, limit))
    )


def test_the_regulariser_by_hand():
    assert loss_by_hand(replace(PLAIN, reg_weight=0.1), alive=0.0) == pytest.approx(16 + 0.1 * 5)


def test_curiosity_changes_the_target_and_adds_its_losses():
    expected = (5 - 1 - 0.01 * 20) ** 2 + 0.8 * 10 + 0.2 * 20
    assert loss_by_hand(replace(PLAIN, curiosity=True), alive=0.0) == pytest.approx(expected)


def test_the_curiosity_module_by_hand():
    args = replace(SMALL, env_id=DQN.game("Match"), feature_sizes=(3,), curiosity_sizes=())
    curiosity = networks(args)[3]
    curiosity.encoder = nn.Identity()
    for model in (curiosity.inverse_model, curiosity.forward_model):
        nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    curiosity.inverse_model[0].weight.data[1, 4] = LOG3  # action 1, from the next features
    curiosity.forward_model[0].weight.data[0, [0, 4]] = 1  # from the features, and from action 1
    obs, next_obs = 7 * torch.eye(3)[:2, None, None]
    inverse_loss, forward_error = curiosity(obs, torch.tensor([[1]]), next_obs)
    assert inverse_loss.item() == pytest.approx(-math.log(3 / 4))
    assert forward_error.item() == 0.5 * (2**2 + 1**2)


@pytest.mark.filterwarnings("ignore:.*share an object")
def test_curiosity_gets_states_one_step_apart_while_the_target_looks_three_ahead():
    args = replace(SMALL, env_id="tests.odd_games:OdometerDiscrete-v0", n_step=3, num_envs=2)
    replay, agent, rng = played(args, 20)
    shown = {}

    def curiosity(obs, actions, next_obs):
        shown["steps"] = set(zip(obs[:, 0, 0].tolist(), next_obs[:, 0, 0].tolist(), strict=True))
        return torch.zeros(()), torch.zeros(actions.shape)

    def target(obs):
        shown["target"] = set(obs[:, 0, 0].tolist())
        return agent(obs)

    args = replace(args, munchausen=False, batch_size=200)
    dqn.dqn_loss(agent, target, curiosity, replay.sample(args, rng, CPU), args)
    assert shown == {"steps": {(0, 1), (1, 2), (2, 3), (3, 4)}, "target": {3, 4}}


def test_the_whole_loss_is_the_same_in_any_units():
    args = replace(SMALL, normalize_obs=True, normalize_rewards=True, n_step=3, num_agents=2)
    losses = []
    for unit, offset in (1, 0), (1024, 4096):
        torch.manual_seed(0)
        replay, agent, rng = played(args, 300)
        replay.rewards *= unit
        for obs in replay.obs, replay.next_obs:
            obs[:] = unit * obs + offset
        dqn.update_normalizers(agent, replay)
        batch = replay.sample(args, rng, CPU)
        losses.append(dqn.dqn_loss(agent, agent, networks(args)[3], batch, args))
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-4)


def test_vdn_sums_the_team_and_independent_agents_each_get_the_team_reward():
    args = replace(PLAIN, munchausen=True, munchausen_tau=1, reg_weight=0.1)
    each = 5 + 0.9 - 0.5 * (4 + math.log(4))
    assert loss_by_hand(args, agents=2) == pytest.approx((2 * each - 1) ** 2 + 0.1 * 10)
    assert loss_by_hand(replace(args, vdn=False), agents=2) == pytest.approx((each - 1) ** 2 + 0.5)


def test_dueling_takes_the_mean_over_actions():
    advantages = torch.tensor([[[1.0, 2, 6], [0, 0, 3]]])
    assert dqn.dueling_q(torch.tensor([[[10.0], [20]]]), advantages).tolist() == [
        [[8, 9, 13], [19, 19, 22]]
    ]
    agent, obs = networks(SMALL)[1], torch.randn(5, 1, 98)
    torch.testing.assert_close(agent(obs).mean(-1, keepdim=True), agent.value(agent.trunk(obs)))


@pytest.mark.filterwarnings("error::UserWarning")  # torch warns when a target is broadcast
@pytest.mark.parametrize("agents", [1, 2])
def test_every_combination_of_switches_trains_all_and_only_its_weights(agents):
    base = replace(SMALL, num_agents=agents)
    replay, _, rng = played(base, 40)
    names = "dueling", "munchausen", "double_q", "curiosity", "reg_weight", "combined_replay", "vdn"
    for values in itertools.product([0, 1], repeat=len(names)):
        args = replace(base, **dict(zip(names, values, strict=True)))
        _, agent, target, curiosity = networks(args)
        dqn.dqn_loss(agent, target, curiosity, replay.sample(args, rng, CPU), args)[
            "loss"
        ].backward()
        for network, trained in ((agent, True), (target, False), (curiosity, args.curiosity)):
            for p in network.parameters():
                assert (p.grad.any() and p.grad.isfinite().all()) if trained else p.grad is None


def test_an_update_equals_plain_clipping_and_adamw():
    args = replace(SMALL, max_grad_norm=0.01, gradient_steps=3, combined_replay=False)
    replay, results = played(args, 40)[0], []
    for ours in (True, False):
        torch.manual_seed(0)
        (_, agent, target, curiosity), rng = networks(args), np.random.default_rng(0)
        parameters = [*agent.parameters(), *curiosity.parameters()]
        optimizer = torch.optim.AdamW(parameters, eps=1e-3, fused=ours)
        if ours:
            dqn.update(agent, target, curiosity, optimizer, replay, rng, args)
        for _ in range(0 if ours else 3):
            optimizer.zero_grad()
            batch = replay.sample(args, rng, CPU)
            dqn.dqn_loss(agent, target, curiosity, batch, args)["loss"].backward()
            nn.utils.clip_grad_norm_(parameters, 0.01)
            optimizer.step()
        results.append(parameters)
    torch.testing.assert_close(*results, atol=1e-6, rtol=0)
    assert replay.fresh == 0


# ---- Replay and schedules ----


@pytest.mark.parametrize(("fresh", "forced"), [(3, 3), (100, 8)])
def test_combined_replay_holds_the_newest_up_to_a_quarter(fresh, forced):
    replay, _, rng = played(SMALL, 0)
    for i in range(502):  # round the ring's end
        replay.add([0], [0], [i], [0], [False], [False])
    replay.fresh, newest = fresh, set(range(502 - forced, 502))
    batches = [set(replay.sample(SMALL, rng, CPU).rewards.ravel().tolist()) for _ in range(20)]
    assert set.intersection(*batches) == newest and min(set.union(*batches)) >= 2
    uniform = replay.sample(replace(SMALL, combined_replay=False), rng, CPU)
    assert not newest <= set(uniform.rewards.ravel().tolist())


def test_only_filled_slots_are_sampled_and_rewards_are_the_world_s_own():
    replay, _, rng = played(replace(SMALL, env_id=DQN.game("Counter")), 3)
    assert (replay.sample(SMALL, rng, CPU).rewards == 2.5).all()


def test_each_agent_explores_by_itself():
    replay, agent, _ = played(replace(SMALL, num_agents=2, buffer_size=2000), 2000, epsilon=0.5)
    strayed = replay.actions != agent.act(replay.obs).numpy()
    assert strayed.mean(0) == pytest.approx([4 / 9] * 2, abs=0.04)
    assert strayed.all(1).mean() == pytest.approx((4 / 9) ** 2, abs=0.04)


def test_agents_that_share_a_cell_can_tell_themselves_apart():
    first, second = dqn.make_env(replace(SMALL, num_agents=2), False).encode(np.ones(2 * 147))
    assert (first - second).tolist() == [0] * 147 + [1, -1]
    assert dqn.make_envs(SMALL, 1).obs_shape == (1, 98)


def test_the_factory_keeps_its_schedules_and_other_tasks_get_their_own():
    def schedules(args):
        return args.total_timesteps, args.target_network_frequency, args.anneal_lr, args.n_step

    assert schedules(Args()) == (100_000, 5000, False, 1)
    assert (Args().gamma, Args().batch_size, Args().double_q) == (0.99, 64, False)
    assert schedules(Args(env_id="CartPole-v1")) == (300_000, 250, True, 10)
    assert schedules(Args(env_id="CartPole-v1", total_timesteps=4)) == (4, 250, True, 10)


@pytest.mark.parametrize("bonus", ["munchausen", "curiosity"])
def test_a_bonus_brings_targets_of_one_step_unless_more_are_asked_for(bonus):
    assert Args(env_id="CartPole-v1", **{bonus: True}).n_step == 1
    assert Args(env_id="CartPole-v1", n_step=3, **{bonus: True}).n_step == 3


def test_exploration_falls_linearly():
    epsilons = [dqn.epsilon_at(step, Args()) for step in (0, 12_500, 25_000, 90_000)]
    assert epsilons == pytest.approx([1, 0.5125, 0.025, 0.025])


@pytest.mark.parametrize(("unit", "updates"), [("steps", 21 - 2), ("episodes", 5)])
def test_updates_are_counted_in_steps_or_episodes(tmp_path, unit, updates):
    flags = "--train-frequency", 3, "--train-frequency-unit", unit, "--gradient-steps", 2
    assert DQN.train(tmp_path, *flags).status == 0
    assert checkpoint(tmp_path)["optimizer"]["state"][0]["step"] == 2 * updates


@pytest.mark.parametrize("stride", [1, 3, 7, 20])
@pytest.mark.parametrize("frequency", [1, 4, 16])
def test_the_updates_that_are_due_equal_those_of_one_step_at_a_time(stride, frequency):
    args = replace(SMALL, learning_starts=10, train_frequency=frequency)
    for before in range(0, 100, stride):
        steps = range(before + 1, before + stride + 1)
        expected = sum(step > 10 and step % frequency == 0 for step in steps)
        assert dqn.updates_due(before, before + stride, 0, None, args) == expected


def test_episodes_that_end_together_each_count_towards_an_update():
    args = replace(SMALL, learning_starts=10, train_frequency=2, train_frequency_unit="episodes")
    replay = SimpleNamespace(episodes=8)
    assert [dqn.updates_due(20, 30, ended, replay, args) for ended in range(6)] == [
        0,
        1,
        1,
        2,
        2,
        3,
    ]
    assert dqn.updates_due(0, 10, 5, replay, args) == 0


@pytest.mark.parametrize("num_envs", [1, 7, 20])
def test_updates_and_target_moves_are_exact_for_any_number_of_environments(tmp_path, num_envs):
    def trained(name, period):
        flags = "--num-envs", num_envs, "--train-frequency", 8, "--tau", 1, "--buffer-size", 140
        DQN.train_here(tmp_path / name, *flags, "--target-network-frequency", period, steps=140)
        return checkpoint(tmp_path / name)

    stale, fresh = trained("stale", 141), trained("fresh", 137)
    assert fresh["optimizer"]["state"][0]["step"] == 140 // 8 - 1
    assert same(fresh["target"], fresh["agent"]) and not same(stale["target"], stale["agent"])
    assert len(fresh["replay"]["obs"]) == fresh["global_step"] == 140
    episodes = curve(tmp_path / "fresh", "charts/episodic_return")[1]
    assert episodes == [10] * num_envs * (140 // num_envs // 4)


def test_the_target_starts_as_a_copy_and_moves_by_tau(tmp_path):
    for name, steps, period in (("start", 1, 64), ("early", 63, 64), ("moved", 64, 64)):
        DQN.train(tmp_path / name, "--target-network-frequency", period, steps=steps)
    start, early, moved = (checkpoint(tmp_path / name) for name in ("start", "early", "moved"))
    assert same(early["target"], start["agent"]) and not same(early["agent"], start["agent"])
    expected = dict(moved["agent"])  # the normalisers' statistics are copied whole
    for name in expected:
        if "normalizer" not in name:
            expected[name] = 0.05 * start["agent"][name] + 0.95 * expected[name]
    torch.testing.assert_close(dict(moved["target"]), expected)


# ---- Probes and the real world ----


def test_a_time_limit_is_bootstrapped_from_the_true_last_observation(tmp_path):
    args = replace(SMALL, **dqn.PRESETS["plain"], env_id=DQN.game("Fork"), gamma=0.6)
    dqn.train(replace(args, run_dir=str(tmp_path)))
    agent = networks(args)[1]
    agent.load_state_dict(checkpoint(tmp_path)["agent"])
    assert agent(torch.eye(3)[:, None]).amax((1, 2)).tolist() == pytest.approx(
        [0.6, 1, -1], abs=0.03
    )


def test_all_switches_together_learn_the_right_action_and_log_no_bonus(tmp_path):
    args = replace(SMALL, env_id=DQN.game("Match"), double_q=True, run_dir=tmp_path)
    args = replace(args, normalize_obs=True, normalize_rewards=True)
    assert dqn.train(args)["eval_return_mean"] == 1
    assert set(curve(tmp_path, "charts/episodic_return")[1]) == {0, 1}


def test_the_world_s_settings_come_from_flags_and_configs(tmp_path):
    (tmp_path / "hall.txt").write_text("..D..\n")
    (tmp_path / "mine.json").write_text('{"episode_steps": 16, "doors": true}')
    flags = "--env-id", "DirtFactory-v0", "--level", tmp_path / "hall.txt", "--num-agents", 2
    process = DQN.train(
        tmp_path / "run", *flags, "--config", tmp_path / "mine.json", "--capture-video"
    )
    assert process.result["eval_length_mean"] == 16
    assert checkpoint(tmp_path / "run")["agent"]["trunk.0.weight"].shape == (16, 4 * 49 + 2)
    assert len(list(tmp_path.glob("run/videos/*.mp4"))) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id DirtFactory-v0 --level bad.txt", ["bad.txt, line 2, column 2"]),
        ("--env-id DirtFactory-v0 --view-radius 0", ["view_radius"]),
        ("--env-id DirtFactory-v0 --num-agents 1e6", ["num_agents", "256"]),
        ("--env-id CartPole-v1 --num-agents 2", ["--num-agents", "only for"]),
        ("--batch-size 101", ["--batch-size", "--buffer-size"]),
    ],
)
def test_mistakes_are_refused(tmp_path, flags, words):
    (tmp_path / "bad.txt").write_text("...\n.?.\n")
    DQN.run(*DQN.flags(), *flags.split(), cwd=tmp_path).assert_refused(*words)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("flags", ["--no-curiosity", "--no-dueling", "--buffer-size 10"])
def test_a_resume_that_no_longer_fits_is_refused(tmp_path, flags):
    assert DQN.train(tmp_path, "--curiosity").status == 0
    DQN.run("--resume", tmp_path, "--total-timesteps", 99, *flags.split()).assert_refused(
        "cannot load"
    )
