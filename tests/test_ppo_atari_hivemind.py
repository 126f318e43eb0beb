"""ppo_atari_hivemind.py as one peer: its mathematics, its settings, and what it refuses alone.

Its PPO is that of ppo_atari.py, as tests/test_layout.py and the first test here show.
"""

import os
import socket
import sys
from multiprocessing import resource_sharer
from unittest.mock import Mock

import pytest
import torch

import ppo_atari_hivemind as script
from swarm import Refusal
from swarm.process import tame_hivemind
from swarm.settings import as_flag, check_terms
from tests.peers import flat, networks
from tests.scripts import FOREVER, HIVE, NO_STEP, PPO, Call, Process, checkpoint, curve, same


def test_one_peer_alone_is_ppo_atari(tmp_path):
    flags = "--value-lambda", 0.5
    result = HIVE.train_here(tmp_path / "peer", *flags, "--swarm-timesteps", 64, steps=FOREVER)
    keys = "steps", "swarm_steps", "swarm_epoch", "max_peers", "failed_rounds", "finished"
    assert [result[key] for key in keys] == [64, 64, 4, 1, 0, True]
    assert 0 < result["averaging_seconds"] < result["seconds"]
    PPO.train_here(tmp_path / "plain", *flags)
    assert same(checkpoint(tmp_path / "peer")["agent"], checkpoint(tmp_path / "plain")["agent"])


@pytest.mark.slow
def test_a_finished_swarm_stays_so_until_it_is_given_more_steps(run):
    result = HIVE.train_here(run, "--swarm-timesteps", 32)
    assert HIVE.train_here(run) == result
    assert HIVE.train_here(run, "--swarm-timesteps", 48)["swarm_steps"] == 48


def test_total_timesteps_lengthens_the_quick_preset(run, monkeypatch):
    """With rollouts that count for 100,000 steps each, as playing them would take minutes."""
    contribute = script.Swarm.contribute

    def contribute_more(swarm, args, stopped):
        swarm.samples += 100_000 - args.num_steps * args.num_envs
        contribute(swarm, args, stopped)

    monkeypatch.setattr(script.Swarm, "contribute", contribute_more)
    assert HIVE.train_here(run, "--preset", "quick", steps="1e6")["swarm_steps"] == 1_000_000
    rates = curve(run, "charts/learning_rate")[1]
    assert rates == pytest.approx([1.3e-3 * (1 - tenths / 10) for tenths in range(10)])


def test_swarm_timesteps_lengthens_the_quick_preset_too():
    flags = "--preset", "quick", "--swarm-timesteps", "1e6"
    assert HIVE.args(*flags).total_timesteps >= 1e6  # or each peer would leave at 500k
    assert HIVE.args(*flags, "--total-timesteps", 64).total_timesteps == 64


def test_a_resume_with_more_total_timesteps_extends_the_swarm(run):
    assert HIVE.train_here(run, steps=32)["swarm_steps"] == 32
    assert HIVE.train_here(run, steps=48)["swarm_steps"] == 48


def test_a_swarm_starts_from_a_run_of_ppo_atari(tmp_path):
    PPO.train_here(tmp_path / "plain", steps=16)
    flags = "--init-from", tmp_path / "plain", "--seed", 9, *NO_STEP
    assert HIVE.train_here(tmp_path / "peer", *flags)["swarm_steps"] == 0
    assert same(checkpoint(tmp_path / "peer")["agent"], checkpoint(tmp_path / "plain")["agent"])


def test_gradients_are_summed_across_a_resume_and_stepped_once_a_round(run):
    flags = "--mode", "gradients", "--target-batch-size", 48, "--update-epochs", 4
    flags += "--swarm-timesteps", FOREVER
    assert HIVE.train_here(run, *flags, steps=32)["swarm_epoch"] == 0
    before = checkpoint(run)
    assert before["swarm"]["samples"] == 32 and flat(before["swarm"]["gradients"].values()).any()
    HIVE.train_here(run, *flags, *NO_STEP)
    assert same(checkpoint(run)["swarm"], before["swarm"])
    assert HIVE.train_here(run, *flags, "--max-minutes", "None", steps=96)["swarm_epoch"] == 2
    after = checkpoint(run)
    assert after["optimizer"]["state"][0]["step"] == 2
    assert not flat(after["swarm"]["gradients"].values()).any()
    assert min(curve(run, "losses/grad_norm")[1]) > 0


def test_a_zero_gradient_makes_no_step_and_a_non_finite_one_stops_the_run():
    args = HIVE.args(*HIVE.flags(), "--mode", "gradients")
    agent, optimizer = networks(args)
    with script.Run(args) as run:
        swarm = script.Swarm(agent, optimizer, args, run)
        swarm.join()
        optimizer.state[agent.actor.bias]["exp_avg"] += 1  # momentum would move the weights
        before = flat(tensor for _, tensor in swarm.named_tensors())
        swarm.contribute(args, lambda: False)
        agent.actor.bias.grad += torch.inf
        with pytest.raises(FloatingPointError):
            swarm.contribute(args, lambda: False)
        assert swarm.epoch == 1
        assert torch.equal(flat(tensor for _, tensor in swarm.named_tensors()), before)


@pytest.mark.parametrize(("peers", "power", "gain"), [(1, 1, 1), (2, 0, 1), (2, 1, 2), (4, 0.5, 2)])
def test_momentum_carries_a_lasting_change_further_and_leaves_a_settled_one(
    monkeypatch, peers, power, gain
):
    agreeing = Mock(peers=peers, average=lambda _, plan: [plan])  # peers with the same weights
    monkeypatch.setattr(script, "Link", lambda *_: agreeing)
    args = script.Args(env_id=HIVE.game("Counter"), peer_power=power)
    agent, optimizer = networks(args)
    swarm = script.Swarm(agent, optimizer, args, script.Run(args))
    swarm.begin_epoch()
    drifting, settled = agent.actor.bias.data, agent.critic.bias.data
    for epoch in range(16):
        before = drifting.clone()
        drifting += 1
        settled.fill_(3)
        swarm.round()
        assert epoch == 0 or settled.item() == pytest.approx(3)
    assert (drifting - before).tolist() == pytest.approx([gain] * len(before), abs=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-12, 1e3])
def test_eight_bits_survive_a_round_trip_with_their_outliers(scale):
    from hivemind.compression import deserialize_torch_tensor

    from swarm.compression import EIGHT_BIT

    gradient = scale * torch.randn(100, 100) ** 3
    message = EIGHT_BIT.compress(gradient, info=None)
    error, largest = (deserialize_torch_tensor(message) - gradient).abs(), gradient.abs().max()
    assert len(message.buffer) < gradient.numel() + 1100
    assert (error <= (largest * gradient.abs()).sqrt() / 127 + largest / 127**2).all()


def test_the_large_batch_preset():
    args = HIVE.args("--preset", "large-batch")
    assert (args.mode, args.target_batch_size, args.anneal_lr) == ("gradients", 32768, False)
    assert args.num_envs * args.num_steps / args.num_minibatches == 256
    assert HIVE.args("--mode", "gradients").target_batch_size == 32768


def test_the_default_name_has_the_mode_and_the_batch_sizes(tmp_path):
    flags = "--log-dir", tmp_path, "--exp-name", "my__idea", "--mode", "gradients"
    result = script.train(HIVE.args(*HIVE.flags(steps=16), *flags))
    (directory,) = tmp_path.iterdir()
    assert "__my__idea-gradients-2x8-16__1__" in directory.name
    assert result["run_dir"] == str(directory)


# ---- Refusals ----


def terms(**settings):
    shared = script.shared_settings(script.Args(**settings))
    return {name: as_flag(name, value) for name, value in shared.items()}


@pytest.mark.parametrize(
    ("name", "value", "flag"),
    [
        ("env_id", "Pong", "--env-id pong"),
        ("env_kwargs", {"mode": 4}, """--env-kwargs '{"mode": 4}'"""),
        ("env_wrappers", ("a:B", "c:D"), "--env-wrappers a:B c:D"),
        ("normalize_obs", True, "--normalize-obs"),
        ("obs_floor", 0.5, "--obs-floor 0.5"),
        ("sticky_actions", 0.25, "--sticky-actions 0.25"),
        ("clip_rewards", False, "--no-clip-rewards"),
        ("life_reward", -1.0, "--life-reward -1.0"),
        ("gamma", 0.5, "--gamma 0.5"),
        ("shared_trunk", False, "--no-shared-trunk"),
        ("mode", "gradients", "--mode gradients"),
        ("swarm_timesteps", 5, "--swarm-timesteps 5"),
        ("total_timesteps", 5, "--swarm-timesteps 5"),
        ("target_batch_size", 5, "--target-batch-size 5"),
        ("averaging_compression", True, "--averaging-compression"),
    ],
)
def test_a_peer_that_disagrees_is_told_what_to_type(name, value, flag):
    with pytest.raises(Refusal) as refusal:
        check_terms(terms(), terms(**{name: value}))
    assert str(refusal.value).endswith(f"which has {flag}")


def test_text_in_keywords_is_compared_but_never_told():
    def with_password(password):
        keywords = {"size": 3, "login": {"keys": [password]}}
        return terms(env_id=HIVE.game("Counter"), env_kwargs=keywords)

    assert "hunter2" not in str(with_password("hunter2"))
    check_terms(with_password("hunter2"), with_password("hunter2"))
    with pytest.raises(Refusal, match=r'--env-kwargs .*<text with hash .*"size": 3'):
        check_terms(with_password("hunter2"), with_password("hunter3"))


def test_peers_may_differ_in_the_rest_but_not_in_their_version():
    check_terms(terms(), terms(env_id="Breakout", clip_rewards=True, num_envs=2))
    older = {name: flag for name, flag in terms().items() if name != "gamma"}
    with pytest.raises(Refusal, match="another version"):
        check_terms(terms(), older)


@pytest.mark.parametrize(
    "flags",
    [
        "--client-mode",
        "--run-id a.b",
        "--averaging-timeout 4",
        "--host-maddrs",
        "--host-maddrs nonsense",
        "--initial-peers nonsense",
    ],
)
def test_a_mistake_is_a_user_error_and_leaves_no_directory(run, flags):
    with pytest.raises(script.UserError, match=flags.split()[0]):
        HIVE.train_here(run, *flags.split())
    assert not run.exists()


def test_without_hivemind_a_run_evaluates_and_training_gives_the_install_command(run, tmp_path):
    HIVE.train_here(run, steps=16)
    program = tmp_path / "without.py"
    program.write_text(
        f"import sys\nsys.modules['hivemind'] = None\nfrom {HIVE} import main\nmain()"
    )
    assert Process(program, "--evaluate", run).wait().result["eval_episodes"] == 2
    Process(program, "--resume", run).wait().assert_refused('pip install ".[hivemind]"')


def test_on_windows_it_points_to_wsl_and_not_to_an_install(run, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setitem(sys.modules, "swarm.averager", None)  # as with no hivemind
    refused = Call(script, *HIVE.flags(), "--run-dir", run)
    refused.assert_refused("does not run on Windows", "WSL")
    assert "install" not in refused.stderr and not run.exists()


# ---- hivemind's faults ----


def test_a_helper_that_ends_while_it_is_handed_a_tensor_prints_no_traceback(capfd):
    tame_hivemind()
    handle = resource_sharer.DupFd(1)
    with socket.socket(socket.AF_UNIX) as helper:
        helper.connect(handle._id[0])
    os.close(handle.detach())  # it is served after that one
    assert "Traceback" not in capfd.readouterr().err
