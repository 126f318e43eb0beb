"""bdq_bipedal.py: its mathematics, replay, schedules, probes, and real Box2D."""

import math
import os
import signal
import sys
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

import bdq_bipedal as bdq
from bdq_bipedal import Args
from tests.games import with_spaces
from tests.scripts import BDQ, all_ended, checkpoint, curve, same, saved_step, wait_for

CPU = torch.device("cpu")
SMALL = Args(
    normalize_obs=False,
    normalize_rewards=False,
    trunk_sizes=(32,),
    value_size=16,
    advantage_size=16,
    num_envs=4,
    batch_size=32,
    buffer_size=1000,
    learning_starts=32,
    train_frequency=4,
    target_network_frequency=40,
    learning_rate=3e-3,
    total_timesteps=1600,
    eval_episodes=1,
    device="cpu",
    precision="float32",
)
VECTOR = spaces.Box(0, 1, (3,))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_agent(args):
    return bdq.Agent(bdq.make_envs(args, 1), args, CPU)


def add(replay, number):
    replay.add([[number]], [[0, 1]], [number], [[number + 1]], [False], [False])


def filled_replay(count, **settings):
    """Transition i has reward i."""
    envs = SimpleNamespace(obs_shape=(1,), obs_dtype="f", action_shape=(2,), num_envs=1)
    replay = bdq.Replay(envs, replace(SMALL, **settings), {})
    for i in range(count):
        add(replay, i)
    return replay


# ---- Mathematics ----


def test_each_branch_subtracts_its_own_mean_over_its_own_bins():
    advantages = torch.tensor([[[1.0, 2, 6], [10, 20, 99]]])
    used = torch.tensor([[True, True, True], [True, True, False]])
    expected = torch.tensor([[[98.0, 99, 103], [95, 105, -math.inf]]])
    torch.testing.assert_close(bdq.dueling_q(torch.tensor([[100.0]]), advantages, used), expected)


def test_the_target_is_double_q_averaged_over_branches():
    online = torch.tensor([[[0.0, 1], [1, 0]]] * 2)
    target = torch.tensor([[[9.0, 2], [4, 9]]] * 2)
    targets = bdq.td_target(torch.tensor([1.0, 7]), torch.tensor([0.5, 0]), online, target)
    assert targets.tolist() == [1 + 0.5 * (2 + 4) / 2, 7]


def test_the_loss_is_the_weighted_mean_over_branches():
    q = torch.tensor([[[1.0, 2], [3, 4]], [[5, 6], [7, 8]]])
    actions, targets = torch.tensor([[0, 1], [1, 0]]), torch.tensor([2.0, 4])
    loss, errors = bdq.td_loss(q, actions, targets, torch.tensor([1, 0.5]), joint=False)
    assert errors.tolist() == [[-1, 2], [2, 3]]
    assert loss.item() == (2.5 + 0.5 * 6.5) / 2
    loss, errors = bdq.td_loss(q, actions, targets, torch.tensor([1, 0.5]), joint=True)
    assert errors.tolist() == [[0.5], [2.5]]
    assert loss.item() == (0.25 + 0.5 * 6.25) / 2


@pytest.mark.parametrize(
    ("space", "bins", "expected"),
    [
        (
            spaces.Box(np.float32([-1, 2]), np.float32([1, 10])),
            [[0, 4], [1, 3], [4, 0]],
            [[-1, 10], [-0.5, 8], [1, 2]],
        ),
        (spaces.Box(-2, 2, (2,), np.int64), [[0, 4], [1, 2]], [[-2, 2], [-1, 0]]),
        (spaces.MultiDiscrete([2, 7], start=[5, -3]), [[0, 6], [1, 0]], [[5, 3], [6, -3]]),
        (spaces.MultiBinary(3), [[0, 1, 1]], [[0, 1, 1]]),
    ],
    ids=["box", "whole numbers", "choices", "switches"],
)
def test_each_bin_stands_for_its_action_by_hand(space, bins, expected):
    agent = make_agent(replace(SMALL, env_id=with_spaces("Levers", VECTOR, space), bins=5))
    assert agent.actions_of(np.array(bins)).tolist() == expected


def test_the_greedy_action_is_never_an_unused_bin():
    dials = spaces.MultiDiscrete([2, 4], start=[5, 0])
    agent = make_agent(replace(SMALL, env_id=with_spaces("Levers", VECTOR, dials)))
    agent.advantage_bias.data[:] = 100 * torch.arange(4)
    assert agent.bins.tolist() == [2, 4] and agent.act(np.zeros((1, 3))).tolist() == [[6, 3]]


def test_the_batched_heads_equal_a_loop():
    agent, obs = make_agent(SMALL), torch.randn(5, 24)
    agent.advantage_bias.data.normal_()
    shared = agent.trunk(obs)
    value = agent.value(agent.value_hidden(shared).relu())
    for branch, hidden in enumerate(agent.advantage_hidden(shared).relu().chunk(4, dim=1)):
        a = hidden @ agent.advantage_weight[branch] + agent.advantage_bias[branch]
        torch.testing.assert_close(agent(obs)[:, branch], value + a - a.mean(1, keepdim=True))


def test_rescaling_divides_only_the_trunk_s_gradient():
    plain, scaled = make_agent(SMALL), make_agent(replace(SMALL, rescale_trunk_grad=True))
    scaled.load_state_dict(plain.state_dict())
    obs = torch.randn(5, 24)
    for agent in (plain, scaled):
        agent(obs).square().sum().backward()
    for (name, p), q in zip(plain.named_parameters(), scaled.parameters(), strict=True):
        torch.testing.assert_close(q.grad, p.grad / (5 if name.startswith("trunk") else 1))


def test_bfloat16_gives_float32_q_values_and_near_gradients():
    agent, obs, gradients = make_agent(Args(precision="bfloat16")), torch.randn(64, 24), []
    agent.obs_normalizer.update(obs)
    for exact in (True, False):
        q = agent(obs, exact)
        assert q.dtype == torch.float32
        parts = torch.autograd.grad(q.square().mean(), list(agent.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    # Rounding tips about 2**-8 of the ReLUs over zero, for an error near the root of that.
    assert 0 < torch.dist(*gradients) / gradients[0].norm() < 2 * 2**-4


@pytest.mark.parametrize("joint", [False, True])
def test_an_update_values_with_the_target_clips_and_sets_priorities(rng, joint):
    args = replace(SMALL, prioritized_replay=True, priority_alpha=1, max_grad_norm=0.01)
    args = replace(args, joint_loss=joint, gamma=0.5, normalize_rewards=True)
    agent, target = make_agent(args), make_agent(args)
    replay = bdq.Replay(bdq.make_envs(args, 1), args, {})
    obs, next_obs = torch.randn(2, 1, 24)
    replay.add(obs, [[0, 1, 2, 3]], [300.0], next_obs, [False], [False])
    bdq.update_normalizers(agent, replay)  # which makes that reward 0.3
    next_value = target(next_obs)[0, range(4), agent(next_obs)[0].argmax(1)].mean()
    errors = agent(obs)[0].diagonal() - (0.3 + 0.5 * next_value)
    errors = errors.mean() if joint else errors
    stats = bdq.update(agent, target, torch.optim.SGD(agent.parameters()), replay, 1, rng, args)
    assert stats["losses/td_loss"] == pytest.approx(errors.square().mean().item(), rel=1e-4)
    assert replay.tree.leaves[0] == pytest.approx(errors.abs().sum().item(), rel=1e-4)
    norm = torch.nn.utils.get_total_norm([p.grad for p in agent.parameters()])
    assert norm.item() == pytest.approx(0.01, rel=1e-3)


def test_schedules_by_hand():
    assert bdq.epsilon_at(200_000, Args()) == pytest.approx(0.73 / math.e, rel=1e-5)
    assert bdq.epsilon_at(200_000, Args(end_e=0.5)) == 0.5
    assert [bdq.beta_at(n * 10**6, Args()) for n in (0, 1, 3)] == pytest.approx([0.4, 0.7, 1])


def test_exploration_has_the_stated_spread(rng):
    greedy, bins = np.full((20_000, 2), [16, 0]), np.array([33, 3])
    actions = bdq.epsilon_greedy(greedy, bins, 0.3, rng)
    assert (actions != greedy).mean(0) == pytest.approx(0.3 * (1 - 1 / bins), abs=0.01)
    assert actions.max(0).tolist() == [32, 2]
    actions = bdq.gaussian_noise(greedy, bins, 0.2, rng)
    levers = np.linspace(-1, 1, 33)[actions[:, 0]]
    assert (levers.mean(), levers.std()) == pytest.approx((0, 0.2), abs=0.005)
    assert actions[:, 1].min() == 0


# ---- Replay ----


def test_only_filled_slots_are_sampled(rng):
    replay = filled_replay(5, buffer_size=40)
    assert set(np.concatenate([replay.sample(32, 1, rng)[0] for _ in range(9)])) == set(range(5))


def test_sampling_frequencies_and_weights_follow_the_priorities(rng):
    replay = filled_replay(3, prioritized_replay=True)
    replay.prioritize(np.arange(3), torch.tensor([[0.5, -0.5], [-1, 3], [9, 0]]), 0.5)
    chances = np.array([1, 2, 3]) / 6
    samples = [replay.sample(32, 0.4, rng) for _ in range(200)]
    slots, weights = map(np.concatenate, zip(*samples, strict=True))
    assert np.bincount(slots) / len(slots) == pytest.approx(chances, abs=0.01)
    formula = (3 * chances) ** -0.4
    assert weights == pytest.approx((formula / formula.max())[slots], rel=1e-4)
    add(replay, 0)
    assert replay.tree.leaves[3] == pytest.approx(3)  # a new transition gets the highest


@pytest.mark.parametrize("capacity", [1, 5, 1000])
def test_the_tree_equals_a_running_sum_and_never_finds_an_empty_slot(capacity, rng):
    tree, filled = bdq.SumTree(capacity), (capacity + 1) // 2
    for _ in range(3):
        priorities = rng.random(filled) * 10.0 ** rng.integers(-6, 6, filled)
        tree.set(np.arange(filled), priorities)
    shares = rng.random(500)
    assert (
        tree.find(shares) == np.searchsorted(priorities.cumsum(), shares * priorities.sum())
    ).all()
    assert tree.find(np.array([0, 1, 1 + 1e-9])).tolist() == [0, filled - 1, filled - 1]


def test_a_restored_replay_samples_the_same():
    replay, restored = (filled_replay(n, buffer_size=40, prioritized_replay=True) for n in (50, 0))
    replay.prioritize(np.arange(40), 5 * torch.randn(40, 2), 0.6)
    restored.load_state_dict(replay.state_dict())
    for each in (replay, restored):
        add(each, 7)
    assert np.array_equal(
        *(each.sample(32, 0.5, np.random.default_rng(1)) for each in (replay, restored))
    )
    assert np.array_equal(replay.obs, restored.obs) and replay.obs.min() == 7
    with pytest.raises(ValueError, match="--buffer-size"):
        filled_replay(0, buffer_size=45).load_state_dict(replay.state_dict())


# ---- The loop ----


@pytest.mark.parametrize("num_envs", [1, 7, 20])
def test_updates_and_target_copies_are_exact_for_any_number_of_environments(tmp_path, num_envs):
    def trained(name, period):
        settings = dict(num_envs=num_envs, total_timesteps=280, train_frequency=16, n_step=1)
        args = replace(SMALL, env_id=BDQ.game("Match"), target_network_frequency=period, **settings)
        bdq.train(replace(args, run_dir=str(tmp_path / name)))
        return checkpoint(tmp_path / name)

    stale, fresh = trained("stale", 281), trained("fresh", 275)
    assert fresh["optimizer"]["state"][0]["step"] == 280 // 16 - 32 // 16
    assert same(fresh["target"], fresh["agent"]) and not same(stale["target"], stale["agent"])


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_time_limit_is_bootstrapped_from_the_true_last_observation(tmp_path, n_step):
    args = replace(SMALL, env_id=BDQ.game("Fork"), gamma=0.6, bins=2, n_step=n_step)
    bdq.train(replace(args, run_dir=str(tmp_path)))
    agent = make_agent(args)
    agent.load_state_dict(checkpoint(tmp_path)["agent"])
    assert agent(torch.eye(3)).amax((1, 2)).tolist() == pytest.approx([0.6, 1, -1], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "best", "settings"),
    [
        (spaces.Box(np.float32([-1, 0, 2]), np.float32([1, 4, 3])), [0.5, 0, 3], {}),
        (spaces.Box(-1, 1, (2, 1)), [[-0.5], [1]], bdq.PRESETS["paper"] | {"sigma": 0.6}),
        (spaces.MultiDiscrete([2, 5, 3], start=[0, -2, 10]), [1, -2, 11], {}),
    ],
    ids=["box", "paper", "multi-discrete"],
)
def test_the_best_action_is_found_in_every_dimension(tmp_path, actions, best, settings):
    env_id = with_spaces("Levers", spaces.Dict(a=VECTOR), actions, best)
    args = replace(SMALL, env_id=env_id, run_dir=str(tmp_path), **settings | {"bins": 5})
    assert (
        bdq.train(replace(args, learning_rate=1e-3, total_timesteps=4000))["eval_return_mean"] == 0
    )


def test_the_best_policy_is_kept_across_a_resume_and_played_at_the_end(tmp_path, monkeypatch):
    scores, played = iter([1, 5, 2, 0, 3, 0, 0]), []

    def evaluate(agent, envs, args, purpose="evaluation"):
        played.append((purpose, {name: x.clone() for name, x in agent.state_dict().items()}))
        return [bdq.Episode(next(scores), 1, True, {})]

    monkeypatch.setattr(bdq, "evaluate", evaluate)
    args = replace(SMALL, env_id=BDQ.game("Match"), eval_frequency=100, total_timesteps=300)
    bdq.train(replace(args, run_dir=str(tmp_path)))
    bdq.train(replace(args, resume=str(tmp_path), total_timesteps=400))
    bdq.evaluate_saved(tmp_path, replace(args, eval_policy="last"))
    purposes, weights = zip(*played, strict=True)
    best = checkpoint(tmp_path, "best.pt")
    assert curve(tmp_path, "eval/periodic_return") == ([100, 200, 300, 400], [1, 5, 2, 3])
    assert best["global_step"] == 200 and all(same(best["agent"], weights[i]) for i in (1, 3, 5))
    assert same(weights[6], checkpoint(tmp_path)["agent"]) and not same(weights[6], weights[1])
    assert len(set(purposes)) == 5  # so no choice was made on the closing evaluation's seeds


def lever_game(best):
    return with_spaces(f"Lever{best + 1}", VECTOR, spaces.Box(-1, 1, (1,)), best)


def test_a_best_policy_that_was_scored_in_another_way_must_compete_again(tmp_path):
    args = replace(SMALL, env_id=BDQ.game("Endless"), total_timesteps=40, eval_max_steps=9)
    bdq.train(replace(args, run_dir=tmp_path))
    bdq.train(replace(args, resume=tmp_path, total_timesteps=80, eval_max_steps=5))
    assert checkpoint(tmp_path, "best.pt")["recent_returns"] == [5]


class Allowance(gym.Wrapper):
    """Pays what is left of an allowance, which falls by 1 in each episode and is its state."""

    left = 1000

    def reset(self, **options):
        self.left -= 1
        return self.env.reset(**options)

    def step(self, action):
        obs, _, _, _, info = self.env.step(action)
        return obs, float(self.left), True, False, info

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


ALLOWANCE = "--env-wrappers", f"{__name__}:Allowance"


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_better_best_policy_plays_under_its_own_wrapper_state_and_stays(tmp_path, num_envs):
    flags = *ALLOWANCE, "--num-envs", num_envs, "--eval-episodes", 1, "--eval-frequency", 16
    first = BDQ.train_here(tmp_path, *flags, steps=32)
    best = (tmp_path / "best.pt").read_bytes()
    # On other terms it must play again. Under today's allowance that would be a draw, at best.
    second = BDQ.train_here(tmp_path, *flags, "--eval-max-steps", 9, steps=64)
    assert (tmp_path / "best.pt").read_bytes() == best
    scores = curve(tmp_path, "eval/periodic_return")[1]
    assert len(scores) == 4 and (np.diff(scores) <= -16 / num_envs).all()
    assert first["eval_return_mean"] == second["eval_return_mean"] == scores[0]
    last = BDQ.run("--evaluate", tmp_path, "--eval-policy", "last").result["eval_return_mean"]
    assert last == pytest.approx(scores[-1], abs=1)


def test_no_checkpoint_holds_the_text_of_a_keyword(tmp_path):
    keywords = '{"api_key": "swordfish", "server": {"name": "swordfish"}}'
    flags = "--env-id", "tests.odd_games:OnlineBox-v0", "--env-kwargs", keywords
    BDQ.train_here(tmp_path, *flags, *ALLOWANCE, steps=32)
    for name in "best.pt", "checkpoint.pt":
        assert b"swordfish" not in (tmp_path / name).read_bytes()
    assert b"swordfish" in (tmp_path / "config.json").read_bytes()


def test_after_a_worker_dies_no_weights_are_saved_without_their_wrapper_state(tmp_path):
    run, grave = tmp_path / "run", {"GAME_GRAVE": str(tmp_path / "grave")}
    flags = "--env-id", "tests.odd_games:MortalBox-v0", "--async-envs", "--eval-frequency", 32
    flags += "--env-wrappers", "gymnasium.wrappers:NormalizeObservation"
    process = BDQ.train(run, *flags, steps=1000, env=grave, launcher=[sys.executable])
    assert process.status == 1 and "has died" in process.stderr
    args = BDQ.args("--evaluate", run)
    for name in "checkpoint.pt", "best.pt":
        saved, envs = checkpoint(run, name), bdq.make_envs(args, 1, evaluation=True)
        envs.load_state_dict(saved["envs"])
        seen = envs.copies[0].env.get_wrapper_attr("obs_rms").count
        assert seen > saved["global_step"] / 2  # by the first of two copies
    assert saved["global_step"] > 0


def test_the_last_policy_competes_when_time_runs_out(tmp_path, monkeypatch):
    def advance_and_stop(run, *arguments):
        advance(run, *arguments)
        if run.step == 4:  # a poor best, which no later period replaces
            agent, envs = run.parts()["agent"], run.parts()["envs"]
            agent.advantage_bias.data[..., 0] = 1
            trial = bdq.make_envs(args, 1, evaluation=True)
            assert bdq.keep_if_best(agent, envs, trial, run, args) == -2
        if run.step == 600:
            run.started -= 3600

    advance = bdq.Run.advance
    monkeypatch.setattr(bdq.Run, "advance", advance_and_stop)
    args = replace(SMALL, env_id=lever_game(1), bins=2, gamma=0, max_minutes=60)
    assert not bdq.train(replace(args, run_dir=tmp_path))["finished"]
    assert BDQ.run("--evaluate", tmp_path).result["eval_return_mean"] == 0


def test_the_reward_floor_is_seen_by_the_learner_only(tmp_path):
    BDQ.train_here(tmp_path, "--min-reward", -0.25, game="Fork")
    assert set(checkpoint(tmp_path)["replay"]["rewards"].tolist()) == {-0.25, 0, 1}
    assert set(curve(tmp_path, "charts/episodic_return")[1]) == {-1, 0, 1}


def test_the_reward_floor_grows_by_the_same_factor_at_each_step(tmp_path):
    flags = "--min-reward", -0.125, "--min-reward-growth", 16, "--n-step", 1
    BDQ.train_here(tmp_path, *flags, game="Fork")
    rewards = checkpoint(tmp_path)["replay"]["rewards"].tolist()
    # 64 steps, two at a time. The floor doubles every 16, and passes the game's -1 at 48.
    losses = {i // 2 * 2: reward for i, reward in enumerate(rewards) if reward < 0}
    assert min(losses) < 32 and max(losses) > 48
    assert losses == pytest.approx({step: max(-1, -0.125 * 2 ** (step / 16)) for step in losses})


@pytest.mark.parametrize("flags", [[], ["--anneal-lr"]])
def test_the_rate_is_constant_unless_it_is_annealed(tmp_path, flags):
    BDQ.train_here(tmp_path, "--learning-rate", 0.064, *flags)
    steps, rates = curve(tmp_path, "charts/learning_rate")
    assert steps == [16, 32, 48, 64]  # each after a step of two environments
    assert rates == pytest.approx([0.05, 0.034, 0.018, 0.002] if flags else [0.064] * 4)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({"stop_return": -5}, 100), ({"stop_return": 1}, 300), ({"stop_when_solved": True}, 100)],
)
def test_training_stops_at_the_goal(tmp_path, settings, steps):
    env_id = with_spaces("Levers", VECTOR, spaces.Box(-1, 1), reward_threshold=-5)
    args = replace(SMALL, env_id=env_id, eval_frequency=100, total_timesteps=300, **settings)
    assert bdq.train(replace(args, run_dir=str(tmp_path)))["steps"] == steps


def test_a_goal_that_cannot_be_checked_is_refused(tmp_path):
    BDQ.train(tmp_path / "run", "--stop-when-solved").assert_refused("--stop-return")
    BDQ.train(tmp_path / "run", "--stop-return", 1, "--eval-episodes", 0).assert_refused(
        "--eval-episodes"
    )
    assert not (tmp_path / "run").exists()


# ---- Real Box2D ----


@pytest.mark.slow
def test_the_walker_trains_alike_in_subprocesses_and_is_shown(tmp_path):
    flags = "--env-id", "BipedalWalker-v3", "--eval-max-steps", 5, "--preset", "paper"
    assert BDQ.train(tmp_path / "a", *flags, "--capture-video").result["eval_length_mean"] == 5
    process = BDQ.train(
        tmp_path / "b", *flags, "--async-envs", "--render", launcher=[sys.executable]
    )
    assert process.result["eval_length_mean"] == 5
    assert same(checkpoint(tmp_path / "a"), checkpoint(tmp_path / "b"))
    assert len(list(tmp_path.glob("a/videos/*.mp4"))) == 1


def test_ctrl_c_saves_and_leaves_no_worker_behind(tmp_path):
    flags = *BDQ.flags(steps=10**9), "--async-envs", "--run-dir", tmp_path
    process = BDQ.start(*flags, launcher=[sys.executable])
    process.wait_until(lambda: "step/s" in process.stderr)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait().status == 130 and "Traceback" not in process.stderr
    assert f"stopped at step {saved_step(tmp_path)}" in process.stderr and len(workers) == 2
    wait_for(lambda: all_ended(workers), 10)


def test_a_mujoco_video_follows_the_agent():
    world = bdq.make_env(Args(env_id="Hopper-v5", capture_video=True), evaluation=True).unwrapped
    assert world.mujoco_renderer.camera_id == world.model.camera("track").id
