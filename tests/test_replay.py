"""What the two Q-learners have alike: the linked replay, n-step returns and the normalisers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.scripts import BDQ, DQN, checkpoint

pytestmark = pytest.mark.parametrize("script", [DQN, BDQ], ids=str)


def small_replay(script, num_envs, size):
    envs = SimpleNamespace(obs_shape=(1,), obs_dtype="f", action_shape=(1,), num_envs=num_envs)
    args = script.module.Args(buffer_size=size, batch_size=1, num_envs=num_envs)
    return script.module.Replay(envs, args, {})


def add(replay, names, rewards, terminated, ended):
    """The observations name their step, and those that follow are minus that."""
    obs = np.array(names)[:, None]
    replay.add(obs, 0 * obs, rewards, -obs, terminated, ended)


def test_an_n_step_return_stops_at_the_end_of_its_episode(script):
    # Four environments: no end, terminal at the second step, out of time at the first, at the last.
    terminated = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]], dtype=bool)
    ended = terminated | np.array([[0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 1]], dtype=bool)
    replay = small_replay(script, 4, 12)
    for t in range(3):
        add(replay, [t + 1] * 4, [8] * 4, terminated[t], ended[t])
    rewards, last_obs, discounts = script.module.n_step_return(replay, np.arange(4), 3, 0.5)
    assert rewards.tolist() == [14, 12, 8, 14]
    assert last_obs.ravel().tolist() == [-3, -2, -1, -3]
    assert discounts.tolist() == [0.125, 0, 0.5, 0.125]


@pytest.mark.parametrize(("num_envs", "size"), [(1, 1), (1, 7), (3, 3), (3, 4), (3, 20), (4, 200)])
@pytest.mark.parametrize("n", [1, 3, 9])
def test_n_step_returns_equal_a_walk_along_each_history(script, num_envs, size, n):
    rng, replay = np.random.default_rng(0), small_replay(script, num_envs, size)
    names = np.arange(40 * num_envs).reshape(40, num_envs)
    rewards, ended = rng.normal(size=names.shape), rng.random(names.shape) < 0.2
    terminated = ended & (rng.random(names.shape) < 0.5)
    for now in range(40):
        add(replay, names[now], rewards[now], terminated[now], ended[now])
        held = replay.obs[: len(replay), 0].astype(int).tolist()
        assert sorted(held) == names[: now + 1].ravel()[-size:].tolist()
        expected = []
        for name in held:
            first, env = divmod(name, num_envs)
            total = 0
            for t in range(first, min(first + n, now + 1)):
                total += 0.9 ** (t - first) * rewards[t, env]
                if ended[t, env]:
                    break
            discount = 0 if terminated[t, env] else 0.9 ** (t + 1 - first)
            expected.append((total, -names[t, env], discount))
        found = script.module.n_step_return(replay, np.arange(len(replay)), n, 0.9)
        np.testing.assert_allclose(np.column_stack(found), expected, atol=1e-5)


def test_no_return_runs_on_from_before_a_resume_into_a_new_episode(script):
    replay, restored = small_replay(script, 1, 9), small_replay(script, 1, 9)
    for name in 1, 2:
        add(replay, [name], [8], [False], [False])
    restored.load_state_dict(replay.state_dict())
    add(restored, [3], [100], [False], [False])
    found = script.module.n_step_return(restored, np.arange(3), 3, 0.5)
    assert np.column_stack(found).tolist() == [[12, -2, 0.25], [8, -2, 0.5], [100, -3, 0.5]]


def test_a_resume_learns_from_its_new_gamma_and_n_step(script, tmp_path, monkeypatch):
    script.train_here(tmp_path, "--gamma", 0.99, "--n-step", 1)
    n_step_return, found = script.module.n_step_return, set()

    def watched(replay, slots, *settings):
        rewards, last_obs, discounts = n_step_return(replay, slots, *settings)
        found.update(zip(rewards[slots < 64].tolist(), discounts[slots < 64].tolist(), strict=True))
        return rewards, last_obs, discounts

    monkeypatch.setattr(script.module, "n_step_return", watched)
    script.train_here(tmp_path, "--gamma", 0.5, "--n-step", 3, "--batch-size", 64, steps=96)
    assert found == {(4.375, 0.125), (4.375, 0), (3.75, 0), (2.5, 0)}  # four steps of 2.5


def test_the_normaliser_merges_exactly_in_any_units(script):
    plain = torch.randn(50, 3).double().cumsum(0)
    samples = plain * torch.tensor([1e-4, 1, 1e6]) + torch.tensor([1e6, -3, 0])
    normalizer = script.module.Normalizer(3)
    for part in samples.split([1, 30, 19]):
        normalizer.update(part)
    spread = {DQN: 1, BDQ: 0.3}[script]
    expected = spread * (plain - plain.mean(0)) / plain.std(0, correction=0)
    torch.testing.assert_close(normalizer(samples), expected.float(), atol=1e-5, rtol=0)
    assert normalizer(torch.tensor([[0, 0, 1e9]]))[0, ::2].tolist() == [-10 * spread, 10 * spread]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_input_that_never_varied_reads_0(script, dtype):
    normalizer, still = script.module.Normalizer(3), torch.tensor([0, 0.1, 293.15], dtype=dtype)
    for count in 7, 1000, 203:
        normalizer.update(still.repeat(count, 1))
    assert not normalizer(torch.stack([still, still + 1])).any()


@pytest.mark.parametrize("unit", [1e-4, 1, 1e6])
def test_rewards_are_scaled_by_their_usual_size_to_which_zeros_add_nothing(script, unit):
    normalizer = script.module.RewardNormalizer()
    for rewards in [0, 0], [0, 1, 0], [0], [-7, 5, 5]:
        normalizer.update(unit * torch.tensor(rewards).float())
    usual, becomes = {DQN: (100 / 18, 0.5), BDQ: (18 / 4, 0.3)}[script]
    scaled = normalizer(unit * usual * torch.tensor([2.0, -1, 0]))
    assert scaled.tolist() == pytest.approx([2 * becomes, -becomes, 0])


def test_the_normalisers_see_each_step_once_even_across_a_resume(script, tmp_path):
    flags = "--buffer-size", 1000, "--batch-size", 2, "--train-frequency", 16
    for steps in 300, 500:
        script.train_here(tmp_path, *flags, game="Fork", steps=steps)
    saved = checkpoint(tmp_path)
    agent, count = saved["agent"], saved["agent"]["obs_normalizer.count"]
    seen = saved["replay"]["obs"][:count].view(-1, 3).double()
    assert 300 < count <= 500
    torch.testing.assert_close(agent["obs_normalizer.mean"], seen.mean(0))
    assert agent["reward_normalizer.sizes"] == saved["replay"]["rewards"][:count].abs().sum()
