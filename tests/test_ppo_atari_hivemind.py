"""ppo_atari_hivemind.py, with real peers as separate processes on loopback.

Its PPO is that of ppo_atari.py, as tests/test_layout.py and the first test here show.
"""

import os
import re
import shutil
import signal
import socket
from contextlib import closing
from multiprocessing import resource_sharer
from pathlib import Path

import psutil
import pytest
import torch

import ppo_atari_hivemind as script
from tests.scripts import (
    FOREVER,
    HIVE,
    NO_STEP,
    PPO,
    ROOT,
    Process,
    all_ended,
    checkpoint,
    curve,
    same,
    saved_step,
    wait_for,
)

IMPATIENT = "--matchmaking-time", 2, "--averaging-timeout", 6
PEER_ID = "12D3KooWQxa6pSfeX1rU2SfWJXXWpzRYJkV6HHa5hYU91FHQCJKw"
modes = pytest.mark.parametrize("mode", ["local", "gradients"])
compressions = pytest.mark.parametrize("compressed", [False, True], ids=["exact", "compressed"])


def peer(directory, *flags, rig="", **env):
    """A peer that waits for another before it plays."""
    flags = *HIVE.flags("Match", FOREVER), "--run-dir", directory, *flags
    process = Process(ROOT / "tests/rigged_peer.py", *flags, env={"PEER_RIG": rig} | env)
    process.dir = directory
    return process


def invitation(process):
    process.wait_until(lambda: "--initial-peers" in process.stderr)
    return re.search("--initial-peers.*", process.stderr)[0].split()


def pair(tmp_path, *flags, rigs=("", ""), second=(), **env):
    first = peer(tmp_path / "first", *flags, rig=rigs[0], **env)
    return first, peer(tmp_path / "second", *flags, *invitation(first), *second, rig=rigs[1], **env)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def networks(args):
    with closing(script.make_envs(args, 1)) as envs:
        agent = script.Agent(envs, args, torch.device("cpu"))
    return agent, torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def learned(agent_state):
    return flat(tensor for name, tensor in agent_state.items() if "moments" not in name)


def moments(state):
    return flat(part["exp_avg"] for part in state["state"].values())


def assert_agreement(peers, compressed):
    """The same weights, but for the rounding of float32, or of float16."""
    first, second = (flat(checkpoint(p.dir)["agent"].values()) for p in peers)
    tolerance = dict(rtol=2**-10, atol=1e-5) if compressed else dict(rtol=0, atol=1e-7)
    torch.testing.assert_close(first, second, **tolerance)


# ---- One peer ----


def test_one_peer_alone_is_ppo_atari(tmp_path):
    result = HIVE.train(tmp_path / "peer", "--swarm-timesteps", 64, steps=FOREVER).result
    keys = "steps", "swarm_steps", "swarm_epoch", "max_peers", "failed_rounds"
    assert [result[key] for key in keys] == [64, 64, 4, 1, 0]
    assert PPO.train(tmp_path / "plain").status == 0
    assert same(checkpoint(tmp_path / "peer")["agent"], checkpoint(tmp_path / "plain")["agent"])


def test_gradients_are_summed_across_a_resume_and_stepped_once_a_round(tmp_path):
    flags = "--mode", "gradients", "--target-batch-size", 48, "--update-epochs", 4
    assert HIVE.train(tmp_path, *flags, steps=32).result["swarm_epoch"] == 0
    before = checkpoint(tmp_path)
    assert before["swarm"]["samples"] == 32 and flat(before["swarm"]["gradients"].values()).any()
    assert HIVE.run("--resume", tmp_path, *NO_STEP).status == 0
    assert same(checkpoint(tmp_path)["swarm"], before["swarm"])
    flags = "--total-timesteps", 96, "--max-minutes", "None"
    assert HIVE.run("--resume", tmp_path, *flags).result["swarm_epoch"] == 2
    after = checkpoint(tmp_path)
    assert after["optimizer"]["state"][0]["step"] == 2
    assert not flat(after["swarm"]["gradients"].values()).any()
    assert min(curve(tmp_path, "losses/grad_norm")[1]) > 0


def test_a_zero_gradient_makes_no_step_and_a_non_finite_one_stops_the_run():
    args = HIVE.args(*HIVE.flags(), "--mode", "gradients")
    agent, optimizer = networks(args)
    with closing(script.Swarm(agent, optimizer, args)) as swarm:
        swarm.join()
        optimizer.state[agent.actor.bias]["exp_avg"] += 1  # momentum would move the weights
        before = flat(swarm.tensors())
        swarm.contribute(lambda: False)
        agent.actor.bias.grad += torch.inf
        with pytest.raises(FloatingPointError):
            swarm.contribute(lambda: False)
        assert swarm.epoch == 1 and torch.equal(flat(swarm.tensors()), before)


@pytest.mark.parametrize(("peers", "power", "gain"), [(1, 1, 1), (2, 0, 1), (2, 1, 2), (4, 0.5, 2)])
def test_momentum_carries_a_lasting_change_further_and_leaves_a_settled_one(peers, power, gain):
    args = HIVE.args(*HIVE.flags(), "--peer-power", power)
    agent, optimizer = networks(args)
    with closing(script.Swarm(agent, optimizer, args)) as swarm:
        swarm.join()
        swarm.peers, swarm.average = peers, lambda _, plan: [plan]  # peers that all agree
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
    script.hivemind_parts()
    from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
    from hivemind.proto.runtime_pb2 import CompressionType

    gradient = scale * torch.randn(100, 100) ** 3
    message = serialize_torch_tensor(gradient, CompressionType.UNIFORM_8BIT)
    error, largest = (deserialize_torch_tensor(message) - gradient).abs(), gradient.abs().max()
    assert len(message.buffer) < gradient.numel() + 1100
    assert (error <= (largest * gradient.abs()).sqrt() / 127 + largest / 127**2).all()


def test_the_preset_and_the_run_s_name(tmp_path):
    args = HIVE.args("--preset", "large-batch", "--log-dir", tmp_path)
    assert "__ppo_atari_hivemind-gradients-8x128-32768__1__" in script.Run(args).dir.name
    assert (args.mode, args.target_batch_size, args.anneal_lr) == ("gradients", 32768, False)
    assert args.num_envs * args.num_steps / args.num_minibatches == 256
    assert HIVE.args("--mode", "gradients").target_batch_size == 32768


# ---- Rounds ----


@pytest.mark.parametrize(("mode", "compressed"), [("local", True), ("gradients", False)])
def test_two_peers_learn_a_game_and_end_with_the_same_weights(tmp_path, mode, compressed):
    size, total = {"local": (128, 768), "gradients": (32, 1024)}[mode]
    flags = "--mode", mode, "--target-batch-size", size, "--swarm-timesteps", total
    flags += "--learning-rate", 1e-3, "--num-minibatches", 1, "--update-epochs", 2
    flags += "--eval-episodes", 32, *["--averaging-compression"] * compressed
    peers = pair(tmp_path, *flags, GAME_SEED_LOG=str(tmp_path / "seeds.txt"))
    results = [p.wait().result for p in peers]
    for result in results:
        assert (result["max_peers"], result["failed_rounds"]) == (2, 0)
        assert result["swarm_steps"] == sum(r["steps"] for r in results) >= total
        assert result["eval_return_mean"] > 0.9  # random play makes 0.5
    assert_agreement(peers, compressed)
    # They have one --seed, and so one evaluation, but train on games of their own.
    assert len(set((tmp_path / "seeds.txt").read_text().split())) == 32 + 2 * 2
    steps, rates = (curve(peers[0].dir, tag)[1] for tag in ("swarm/steps", "charts/learning_rate"))
    assert rates[1:] == pytest.approx([1e-3 * (1 - step / total) for step in steps[:-1]])
    assert curve(peers[1].dir, "swarm/peers")[1][-1] == 2
    assert curve(peers[1].dir, "swarm/samples_per_second")[1][-1] > 0


@compressions
def test_a_round_of_gradients_equals_one_large_batch_step(tmp_path, compressed):
    flags = "--mode", "gradients", "--no-norm-adv", "--swarm-timesteps", 1, "--max-grad-norm", 0.05
    flags += ("--clip-rewards",)  # or each peer would scale its rewards before the round
    flags += "--precision", "float32"  # bfloat16 rounds each minibatch's gradient by about 1e-3
    flags += ("--averaging-compression",) * compressed
    peers = pair(tmp_path, *flags, rigs=("lockstep record",) * 2, second=("--num-steps", 24))
    assert [p.wait().result["steps"] for p in peers] == [16, 48]

    (weights, ours), (_, theirs) = (torch.load(p.dir / "played.pt") for p in peers)
    args = HIVE.args(*HIVE.flags("Match"), *flags)
    agent, optimizer = networks(args)
    agent.load_state_dict(weights)
    obs, *batch = (torch.cat(fields) for fields in zip(ours, theirs, strict=True))
    script.ppo_loss(*agent(obs), *batch, args)[0].backward()
    assert torch.nn.utils.clip_grad_norm_(agent.parameters(), 0.05) > 0.05
    optimizer.step()

    start = learned(weights)
    expected = moments(optimizer.state_dict()), learned(agent.state_dict()) - start
    for saved in (checkpoint(p.dir) for p in peers):
        found = moments(saved["optimizer"]), learned(saved["agent"]) - start
        gradient, step = ((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True))
        if compressed:  # the step also bears the rounding of the weights to float16
            assert 1e-3 < gradient < 0.05 and step < 0.25
        else:
            assert gradient < 1e-4 and step < 1e-3
    assert_agreement(peers, compressed)


@pytest.mark.parametrize(("power", "share"), [(0, 0.25), (1, 0.25 * 1.5)])
def test_a_round_of_weights_is_their_mean_by_samples(tmp_path, power, share):
    flags = "--swarm-timesteps", 1, "--clip-rewards", "--peer-power", power
    second = "--num-steps", 24, "--learning-rate", 1e-12
    peers = pair(tmp_path, *flags, rigs=("lockstep", "lockstep record"), second=second)
    assert [p.wait().result["steps"] for p in peers] == [16, 48]
    assert PPO.train(tmp_path / "alone", "--clip-rewards", game="Match", steps=16).status == 0
    moved = learned(checkpoint(tmp_path / "alone")["agent"])
    still = learned(torch.load(peers[1].dir / "played.pt")[0])
    mean = learned(checkpoint(peers[0].dir)["agent"])
    torch.testing.assert_close(mean, share * moved + (1 - share) * still, rtol=0, atol=1e-6)
    assert_agreement(peers, compressed=False)


def test_a_slow_client_contributes_and_the_fast_peer_does_not_idle(tmp_path):
    fast, slow = pair(
        tmp_path, rigs=("", "slow"), second=("--client-mode", "--total-timesteps", 48)
    )
    result = slow.wait().result
    assert (result["swarm_epoch"], result["failed_rounds"]) == (3, 0)
    assert result["swarm_steps"] > 3 * 48 and "--initial-peers" not in slow.stderr
    fast.wait_until(lambda: curve(fast.dir, "swarm/epoch")[1][-1] > 5)  # it goes on alone


# ---- Joining, leaving and failing ----


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    assert HIVE.train(directory, game="Match", steps=80).result["swarm_epoch"] == 5
    return directory


@compressions
def test_a_late_joiner_starts_from_the_swarm_s_state(trained, tmp_path, compressed):
    shared = "--target-batch-size", FOREVER, *["--averaging-compression"] * compressed
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    host = HIVE.start("--resume", tmp_path, "--total-timesteps", FOREVER, *shared)
    flags = *shared, *invitation(host), "--seed", 9, "--max-minutes", 1e-12
    result = HIVE.train(tmp_path / "late", *flags, game="Match").result
    assert (result["steps"], result["swarm_epoch"], result["swarm_steps"]) == (0, 5, 80)
    theirs, ours = checkpoint(trained), checkpoint(tmp_path / "late")
    statistics = {name: t for name, t in theirs["agent"].items() if "moments" in name}
    weights = {name: t for name, t in theirs["agent"].items() if name not in statistics}
    rounded = (lambda t: t.half().float()) if compressed else (lambda t: t)
    assert same({name: rounded(t) for name, t in weights.items()} | statistics, ours["agent"])
    for i, state in theirs["optimizer"]["state"].items():
        assert same(state | {"exp_avg": rounded(state["exp_avg"])}, ours["optimizer"]["state"][i])


def test_a_mismatched_peer_is_refused(tmp_path):
    host = peer(tmp_path / "host")
    flags = *invitation(host), *IMPATIENT
    for wrong, words in (
        (["--env-id", "Pong"], [f"--env-id {HIVE.game('Match')}"]),
        (["--no-shared-trunk", "--mode", "gradients"], ["--shared-trunk", "--mode local"]),
        (["--swarm-timesteps", 5, "--gamma", 0.5], ["--swarm-timesteps 10000000", "--gamma 0.99"]),
        (["--run-id", "other"], ["--run-id other"]),
    ):
        HIVE.train(tmp_path / "run", *flags, *wrong, game="Match").assert_refused(*words)
    code = """
        make_trunk = script.make_trunk
        script.make_trunk = lambda *given: make_trunk(*given).append(script.nn.Linear(256, 8))
    """
    wider = HIVE.edited(tmp_path, code)
    process = Process(wider, *HIVE.flags("Match"), *flags, "--run-dir", tmp_path / "run")
    process.wait().assert_refused("network does not match")
    assert not (tmp_path / "run").exists() and host.status is None


@pytest.mark.parametrize("kind", ["closed", "silent", "malformed"])
def test_a_dead_address_is_refused_in_bounded_time(tmp_path, kind):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if kind == "silent":
            port.listen()
        address = f"/ip4/127.0.0.1/tcp/{port.getsockname()[1]}/p2p/{PEER_ID}"
        flags = "--initial-peers", "nonsense" if kind == "malformed" else address
        HIVE.start(*HIVE.flags(), *flags, cwd=tmp_path).wait(45).assert_refused("--initial-peers")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", ["--client-mode", "--run-id a.b", "--averaging-timeout 4"])
def test_mistakes_are_refused(tmp_path, flags):
    HIVE.run(*HIVE.flags(), *flags.split(), cwd=tmp_path).assert_refused(flags.split()[0])


@pytest.mark.parametrize(("mode", "victim"), [("local", 0), ("gradients", 1)])
def test_the_swarm_outlives_kill_9_in_the_middle_of_a_round(tmp_path, mode, victim):
    flags = "--mode", mode, "--swarm-timesteps", 96, *IMPATIENT
    peers = pair(tmp_path, *flags, rigs=[f"lockstep {'die' * (i == victim)}" for i in (0, 1)])
    invitation(peers[1])
    helpers, survivor = family(peers[victim]), peers[1 - victim]
    result = survivor.wait().result
    assert peers[victim].status == -signal.SIGKILL
    assert result["swarm_steps"] == result["steps"] == 96 and result["failed_rounds"] >= 1
    assert "round 1 failed" in survivor.stderr
    assert len(helpers) == 3 and all_ended(helpers)


@modes
def test_nothing_non_finite_is_taken_from_a_peer(tmp_path, mode):
    flags = "--mode", mode, "--swarm-timesteps", 32
    healthy, _ = pair(tmp_path, *flags, rigs=("lockstep", "lockstep poison"))
    assert healthy.wait().result["failed_rounds"] == 2 and "non-finite" in healthy.stderr
    assert HIVE.train(tmp_path / "alone", *flags, game="Match").status == 0
    assert same(checkpoint(healthy.dir)["agent"], checkpoint(tmp_path / "alone")["agent"])


def test_a_peer_that_was_cut_off_catches_up(tmp_path):
    first, second = pair(tmp_path, *IMPATIENT, "--checkpoint-minutes", 0)

    def epoch(process):
        return checkpoint(process.dir)["swarm"]["epoch"]

    invitation(second)
    second.wait_until(lambda: epoch(second) > 0)
    os.kill(second.pid, signal.SIGSTOP)
    first.wait_until(lambda: epoch(first) > epoch(second) + 20)
    reached, steps = epoch(first), checkpoint(second.dir)["global_step"]
    os.kill(second.pid, signal.SIGCONT)
    second.wait_until(lambda: epoch(second) >= reached)
    saved = checkpoint(second.dir)
    assert saved["global_step"] < steps + 16 * 10
    assert saved["optimizer"]["state"][0]["step"] > 2 * 20  # it has the other's, not just its epoch


def test_a_peer_whose_download_outlasts_an_epoch_gets_back_into_the_rounds(tmp_path):
    first, second = pair(tmp_path, *IMPATIENT, "--checkpoint-minutes", 0, rigs=("", "far"))

    def swarm(process):
        return checkpoint(process.dir)["swarm"]

    def steps_from_second():
        saved = checkpoint(first.dir)
        return saved["swarm"]["step"] + saved["swarm"]["samples"] - saved["global_step"]

    invitation(second)
    second.wait_until(lambda: swarm(second)["epoch"] > 0)
    os.kill(second.pid, signal.SIGSTOP)
    first.wait_until(lambda: swarm(first)["epoch"] > swarm(second)["epoch"] + 5)
    before = steps_from_second()
    os.kill(second.pid, signal.SIGCONT)
    first.wait_until(lambda: steps_from_second() >= before + 3 * 16)


def test_a_peer_that_cannot_catch_up_contributes_nothing_until_it_can(tmp_path):
    deaf, flags = tmp_path / "deaf", (*IMPATIENT, "--checkpoint-minutes", 0)
    first, second = pair(tmp_path, *flags, rigs=("", "deaf"), DEAF=str(deaf))

    def swarm(process):
        return checkpoint(process.dir)["swarm"]

    invitation(second)
    second.wait_until(lambda: swarm(second)["epoch"] > 0)
    os.kill(second.pid, signal.SIGSTOP)
    deaf.touch()
    first.wait_until(lambda: swarm(first)["epoch"] > swarm(second)["epoch"] + 5)
    os.kill(second.pid, signal.SIGCONT)
    second.wait_until(lambda: "stays out of the rounds" in second.stderr)
    before, stale = checkpoint(first.dir), swarm(second)["epoch"]
    first.wait_until(lambda: swarm(first)["epoch"] > before["swarm"]["epoch"] + 10)
    after = checkpoint(first.dir)
    own_steps = after["global_step"] - before["global_step"]
    assert after["swarm"]["step"] - before["swarm"]["step"] == own_steps
    assert swarm(second)["epoch"] <= stale + 1
    deaf.unlink()
    second.wait_until(lambda: swarm(second)["epoch"] > after["swarm"]["epoch"])


def test_peers_that_were_all_stopped_find_each_other_again_and_leave_no_socket(tmp_path):
    peers = pair(tmp_path, "--checkpoint-minutes", 0)
    addresses = [invitation(process) for process in peers]
    sockets = [c.laddr for helper in family(peers[0]) for c in helper.net_connections("unix")]
    folders = {Path(place).parent for place in sockets if "hivemind" in place}
    for process in peers:
        process.wait_until(lambda p=process: checkpoint(p.dir)["swarm"]["max_peers"] == 2)
    for process in peers:
        os.kill(process.pid, signal.SIGTERM)
    assert [process.wait().status for process in peers] == [143, 143]
    assert folders and not any(folder.exists() for folder in folders)

    steps = [saved_step(process.dir) for process in peers]
    resumed = [HIVE.start("--resume", process.dir) for process in peers]
    assert [invitation(process) for process in resumed] == addresses
    for old, process, step in zip(peers, resumed, steps, strict=True):
        process.wait_until(lambda p=old, s=step: saved_step(p.dir) > s)
        process.wait_until(lambda p=old: curve(p.dir, "swarm/peers")[1][-1] == 2)


def test_a_helper_that_ends_while_it_is_handed_a_tensor_prints_no_traceback(capfd):
    script.hivemind_parts()
    handle = resource_sharer.DupFd(1)
    with socket.socket(socket.AF_UNIX) as helper:
        helper.connect(handle._id[0])
    os.close(handle.detach())  # it is served after that one
    assert "Traceback" not in capfd.readouterr().err


def test_a_lock_that_a_killed_helper_held_does_not_block_the_next_start(tmp_path):
    code = """
        from hivemind.utils import MPFuture
        MPFuture.reset_backend()
        MPFuture._update_lock.acquire()
    """
    flags = *HIVE.flags(), "--run-dir", tmp_path / "run"
    assert Process(HIVE.edited(tmp_path, code), *flags).wait().result["steps"] == 64


def test_evaluating_needs_no_hivemind(trained, tmp_path):
    program = HIVE.edited(tmp_path, "import sys; sys.modules['hivemind'] = None")
    assert Process(program, "--evaluate", trained).wait().result["eval_episodes"] == 2


def test_ctrl_c_leaves_no_process_and_a_resume_finds_the_swarm_or_restarts_it(tmp_path):
    first, second = pair(tmp_path, "--checkpoint-minutes", 0)
    invitation(second)
    first.wait_until(lambda: checkpoint(first.dir)["swarm"]["epoch"] > 0)
    helpers = family(first)
    ports = [port for helper in helpers for port in helper.net_connections()]
    assert {end.ip for port in ports for end in (port.laddr, port.raddr) if end} == {"127.0.0.1"}
    os.killpg(first.pid, signal.SIGINT)
    assert first.wait(60).status == 130 and "Traceback" not in first.stderr
    wait_for(lambda: all_ended(helpers), 2)

    left_at = checkpoint(first.dir)["swarm"]["epoch"]
    second.wait_until(lambda: checkpoint(second.dir)["swarm"]["epoch"] > left_at + 2)
    back = HIVE.run("--resume", first.dir, "--max-minutes", 1e-12)
    assert back.result["swarm_epoch"] > left_at + 2

    for process in (psutil.Process(second.pid), *family(second)):  # as a cluster does
        process.terminate()
    assert second.wait(60).status == 143 and "Traceback" not in second.stderr
    saved = checkpoint(second.dir)
    restart = HIVE.run("--resume", second.dir, "--total-timesteps", saved["global_step"] + 16)
    assert restart.result["swarm_epoch"] == saved["swarm"]["epoch"] + 1
    assert "restarting the swarm" in restart.stderr
