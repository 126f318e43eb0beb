"""What a swarm's peers make of a round, and what a peer gets when it joins."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import ppo_atari_hivemind as script
from tests.peers import PATIENT, flat, invitation, networks, pair, peer
from tests.scripts import FOREVER, HIVE, NO_STEP, PPO, Process, checkpoint, curve, same

slow = pytest.mark.slow
ENDLESS = "--swarm-timesteps", FOREVER  # for a joiner with a --total-timesteps of its own
STAGED = "lockstep lasting record"


def learned(agent_state):
    return flat(tensor for name, tensor in agent_state.items() if "normalizer" not in name)


def moments(state):
    return flat(part["exp_avg"] for part in state["state"].values())


def assert_agreement(peers, compressed):
    """The same weights, but for the rounding of float32, or of float16."""
    first, second = (flat(checkpoint(p.dir)["agent"].values()) for p in peers)
    tolerance = dict(rtol=2**-10, atol=1e-5) if compressed else dict(rtol=0, atol=1e-7)
    torch.testing.assert_close(first, second, **tolerance)


# ---- Rounds ----


@slow
@pytest.mark.parametrize(("mode", "compressed"), [("local", True), ("gradients", False)])
def test_two_peers_learn_a_game_and_end_with_the_same_weights(tmp_path, mode, compressed):
    size, total = {"local": (128, 768), "gradients": (32, 1536)}[mode]
    flags = "--mode", mode, "--target-batch-size", size, "--swarm-timesteps", total
    flags += "--learning-rate", 1e-3, "--num-minibatches", 1, "--update-epochs", 2
    flags += "--eval-episodes", 200, *["--averaging-compression"] * compressed
    seeds = tmp_path / "seeds.txt"
    # On a busy machine epochs grow longer, which would leave gradients mode fewer Adam steps.
    rig = "lasting lockstep" if mode == "gradients" else "lasting"
    peers = pair(tmp_path, *flags, *PATIENT, rigs=[rig] * 2, GAME_SEED_LOG=str(seeds))
    results = [p.wait().result for p in peers]
    for result in results:
        assert (result["max_peers"], result["failed_rounds"]) == (2, 0)
        assert result["swarm_steps"] == sum(r["steps"] for r in results) >= total
        assert result["eval_return_mean"] > 0.9  # random play makes 0.5
    assert_agreement(peers, compressed)
    # They have one --seed, and so one evaluation, but train on games of their own.
    assert len(set(seeds.read_text().split())) == 200 + 2 * 2
    steps, rates = (curve(peers[0].dir, tag)[1] for tag in ("swarm/steps", "charts/learning_rate"))
    assert rates[1:] == pytest.approx([1e-3 * (1 - step / total) for step in steps[:-1]])
    assert curve(peers[1].dir, "swarm/peers")[1][-1] == 2
    assert curve(peers[1].dir, "swarm/samples_per_second")[1][-1] > 0


@pytest.mark.parametrize("compressed", [pytest.param(False, marks=slow), True])
def test_a_round_of_gradients_equals_one_large_batch_step(tmp_path, compressed):
    flags = "--mode", "gradients", "--no-norm-adv", "--swarm-timesteps", 1, "--max-grad-norm", 0.05
    flags += ("--clip-rewards",)  # or each peer would scale its rewards before the round
    flags += "--precision", "float32"  # bfloat16 rounds each minibatch's gradient by about 1e-3
    flags += ("--averaging-compression",) * compressed
    peers = pair(tmp_path, *flags, *PATIENT, rigs=[STAGED] * 2, second=("--num-steps", 24))
    assert [p.wait().result["steps"] for p in peers] == [16, 48]

    (weights, ours), (_, theirs) = (torch.load(p.dir / "played.pt") for p in peers)
    args = HIVE.args(*HIVE.flags("Match"), *flags)
    agent, optimizer = networks(args)
    agent.load_state_dict(weights)
    batch = SimpleNamespace(**{name: torch.cat([ours[name], theirs[name]]) for name in ours})
    script.ppo_loss(agent, batch, args)["loss"].backward()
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


@slow
@pytest.mark.parametrize(("power", "share"), [(0, 0.25), (1, 0.25 * 1.5)])
def test_a_round_of_weights_is_their_mean_by_samples(tmp_path, power, share):
    flags = "--swarm-timesteps", 1, "--clip-rewards", "--peer-power", power
    second = "--num-steps", 24, "--learning-rate", 1e-12
    peers = pair(tmp_path, *flags, *PATIENT, rigs=[STAGED] * 2, second=second)
    assert [p.wait().result["steps"] for p in peers] == [16, 48]
    PPO.train_here(tmp_path / "alone", "--clip-rewards", game="Match", steps=16)
    moved = learned(checkpoint(tmp_path / "alone")["agent"])
    still = learned(torch.load(peers[1].dir / "played.pt")[0])
    mean = learned(checkpoint(peers[0].dir)["agent"])
    torch.testing.assert_close(mean, share * moved + (1 - share) * still, rtol=0, atol=1e-6)
    assert_agreement(peers, compressed=False)


@slow
def test_a_slow_client_contributes_and_the_fast_peer_does_not_idle(tmp_path):
    second = "--client-mode", "--total-timesteps", 48, *ENDLESS
    fast, client = pair(tmp_path, *PATIENT, rigs=("", "slow lasting"), second=second)
    result = client.wait().result
    assert (result["swarm_epoch"], result["failed_rounds"]) == (3, 0)
    assert result["swarm_steps"] > 3 * 48 and "--initial-peers" not in client.stderr
    fast.wait_until(lambda: curve(fast.dir, "swarm/epoch")[1][-1] > 5)  # it goes on alone


# ---- Joining ----


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    assert HIVE.train_here(directory, game="Match", steps=80)["swarm_epoch"] == 5
    return directory


@slow
@pytest.mark.parametrize("compressed", [False, True])
def test_a_late_joiner_starts_from_the_swarm_s_state(trained, tmp_path, compressed):
    shared = "--target-batch-size", FOREVER, *["--averaging-compression"] * compressed
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    host = HIVE.start("--resume", tmp_path, "--total-timesteps", FOREVER, *shared)
    flags = *shared, *invitation(host), *ENDLESS, "--seed", 9, "--max-minutes", 1e-12
    result = HIVE.train(tmp_path / "late", *flags, game="Match").result
    assert (result["steps"], result["swarm_epoch"], result["swarm_steps"]) == (0, 5, 80)
    theirs, ours = checkpoint(trained), checkpoint(tmp_path / "late")
    statistics = {name: t for name, t in theirs["agent"].items() if "normalizer" in name}
    weights = {name: t for name, t in theirs["agent"].items() if name not in statistics}
    rounded = (lambda t: t.half().float()) if compressed else (lambda t: t)
    assert same({name: rounded(t) for name, t in weights.items()} | statistics, ours["agent"])
    for i, state in theirs["optimizer"]["state"].items():
        assert same(state | {"exp_avg": rounded(state["exp_avg"])}, ours["optimizer"]["state"][i])


def test_a_joiner_takes_the_swarm_s_weights_over_init_from_unless_it_disagrees(trained, tmp_path):
    host = peer(tmp_path / "host", "--target-batch-size", FOREVER, "--seed", 9)
    flags = *invitation(host), *PATIENT, "--target-batch-size", FOREVER, *ENDLESS
    refused = HIVE.train(tmp_path / "late", *flags, "--gamma", 0.5, game="Match")
    refused.assert_refused("which has --gamma 0.99")
    assert not (tmp_path / "late").exists()
    PPO.train_here(tmp_path / "untrained", "--seed", 9, *NO_STEP, game="Match")
    first = checkpoint(tmp_path / "untrained")["agent"]  # the host's, as it waits for a peer
    HIVE.train_here(tmp_path / "late", *flags, "--init-from", trained, *NO_STEP, game="Match")
    assert same(checkpoint(tmp_path / "late")["agent"], first)
    assert not same(checkpoint(trained)["agent"], first)


def test_a_stranger_is_not_told_the_text_in_the_swarm_s_keywords(tmp_path):
    host = peer(tmp_path / "host", "--env-kwargs", '{"render_mode": "rgb_array"}')
    refused = HIVE.train(tmp_path / "run", *invitation(host), *ENDLESS, game="Match")
    refused.assert_refused("--env-kwargs", "render_mode", "hash")
    assert "rgb_array" not in refused.stderr


@slow
def test_a_mismatched_peer_is_refused(tmp_path):
    host = peer(tmp_path / "host")
    flags = *invitation(host), *ENDLESS
    for wrong, words in (
        (["--env-id", "Pong"], [f"--env-id {HIVE.game('Match')}"]),
        (["--no-shared-trunk", "--mode", "gradients"], ["--shared-trunk", "--mode local"]),
        (["--run-id", "other"], ["--run-id other"]),
    ):
        HIVE.train(tmp_path / "run", *flags, *wrong, game="Match").assert_refused(*words)
    code = """
        make_trunk = script.make_trunk
        script.make_trunk = lambda *given: make_trunk(*given).append(script.nn.Linear(512, 8))
    """
    wider = HIVE.edited(tmp_path, code)
    process = Process(wider, *HIVE.flags("Match"), *flags, "--run-dir", tmp_path / "run")
    process.wait().assert_refused("network does not match")
    assert not (tmp_path / "run").exists() and host.status is None
