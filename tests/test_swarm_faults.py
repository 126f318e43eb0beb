"""A swarm whose peers are killed, cut off, poisoned, stopped and resumed."""

import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.peers import IMPATIENT, PATIENT, family, invitation, pair, saved_swarm
from tests.scripts import (
    FOREVER,
    HIVE,
    Process,
    all_ended,
    checkpoint,
    curve,
    same,
    saved_step,
    wait_for,
)

pytestmark = pytest.mark.slow
PEER_ID = "12D3KooWQxa6pSfeX1rU2SfWJXXWpzRYJkV6HHa5hYU91FHQCJKw"


@pytest.mark.parametrize("kind", ["closed", "silent"])
def test_a_dead_address_is_refused_in_bounded_time(tmp_path, kind):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if kind == "silent":
            port.listen()
        address = f"/ip4/127.0.0.1/tcp/{port.getsockname()[1]}/p2p/{PEER_ID}"
        flags = "--initial-peers", address
        HIVE.start(*HIVE.flags(), *flags, cwd=tmp_path).wait(45).assert_refused("--initial-peers")
    assert not list(tmp_path.iterdir())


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


@pytest.mark.parametrize("mode", ["local", "gradients"])
def test_nothing_non_finite_is_taken_from_a_peer(tmp_path, mode):
    flags = "--mode", mode, "--swarm-timesteps", 32
    rigs = "lockstep lasting", "lockstep lasting poison"
    healthy, _ = pair(tmp_path, *flags, *PATIENT, rigs=rigs)
    assert healthy.wait().result["failed_rounds"] == 2 and "non-finite" in healthy.stderr
    assert HIVE.train(tmp_path / "alone", *flags, game="Match").status == 0
    assert same(checkpoint(healthy.dir)["agent"], checkpoint(tmp_path / "alone")["agent"])


def test_a_peer_that_was_cut_off_catches_up(tmp_path):
    first, second = pair(tmp_path, *IMPATIENT, "--checkpoint-minutes", 0)

    def epoch(process):
        return saved_swarm(process)["epoch"]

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

    def steps_from_second():
        saved = checkpoint(first.dir)
        return saved["swarm"]["step"] + saved["swarm"]["samples"] - saved["global_step"]

    invitation(second)
    second.wait_until(lambda: saved_swarm(second)["epoch"] > 0)
    os.kill(second.pid, signal.SIGSTOP)
    first.wait_until(lambda: saved_swarm(first)["epoch"] > saved_swarm(second)["epoch"] + 5)
    before = steps_from_second()
    os.kill(second.pid, signal.SIGCONT)
    first.wait_until(lambda: steps_from_second() >= before + 3 * 16)


def test_a_peer_that_cannot_catch_up_contributes_nothing_until_it_can(tmp_path):
    deaf, flags = tmp_path / "deaf", (*IMPATIENT, "--checkpoint-minutes", 0)
    first, second = pair(tmp_path, *flags, rigs=("", "deaf"), DEAF=str(deaf))

    invitation(second)
    second.wait_until(lambda: saved_swarm(second)["epoch"] > 0)
    os.kill(second.pid, signal.SIGSTOP)
    deaf.touch()
    first.wait_until(lambda: saved_swarm(first)["epoch"] > saved_swarm(second)["epoch"] + 5)
    os.kill(second.pid, signal.SIGCONT)
    second.wait_until(lambda: "stays out of the rounds" in second.stderr)
    before, stale = checkpoint(first.dir), saved_swarm(second)["epoch"]
    first.wait_until(lambda: saved_swarm(first)["epoch"] > before["swarm"]["epoch"] + 10)
    after = checkpoint(first.dir)
    own_steps = after["global_step"] - before["global_step"]
    assert after["swarm"]["step"] - before["swarm"]["step"] == own_steps
    assert saved_swarm(second)["epoch"] <= stale + 1
    deaf.unlink()
    second.wait_until(lambda: saved_swarm(second)["epoch"] > after["swarm"]["epoch"])


def test_peers_that_were_all_stopped_find_each_other_again_and_leave_no_socket(tmp_path):
    peers = pair(tmp_path, "--checkpoint-minutes", 0)
    addresses = [invitation(process) for process in peers]
    sockets = [c.laddr for helper in family(peers[0]) for c in helper.net_connections("unix")]
    folders = {Path(place).parent for place in sockets if "hivemind" in place}
    for process in peers:
        process.wait_until(lambda p=process: saved_swarm(p)["max_peers"] == 2)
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


def test_a_lock_that_a_killed_helper_held_does_not_block_the_next_start(tmp_path):
    code = """
        from hivemind.utils import MPFuture
        MPFuture.reset_backend()
        MPFuture._update_lock.acquire()
    """
    flags = *HIVE.flags(), "--run-dir", tmp_path / "run"
    assert Process(HIVE.edited(tmp_path, code), *flags).wait().result["steps"] == 64


def test_ctrl_c_leaves_no_process_and_a_resume_finds_the_swarm_or_restarts_it(tmp_path):
    first, second = pair(tmp_path, "--checkpoint-minutes", 0, "--swarm-timesteps", FOREVER)
    invitation(second)
    first.wait_until(lambda: saved_swarm(first)["epoch"] > 0)
    helpers = family(first)
    ports = [port for helper in helpers for port in helper.net_connections()]
    assert {end.ip for port in ports for end in (port.laddr, port.raddr) if end} == {"127.0.0.1"}
    os.killpg(first.pid, signal.SIGINT)
    assert first.wait(60).status == 130 and "Traceback" not in first.stderr
    wait_for(lambda: all_ended(helpers), 2)

    left_at = saved_swarm(first)["epoch"]
    second.wait_until(lambda: saved_swarm(second)["epoch"] > left_at + 2)
    back = HIVE.run("--resume", first.dir, "--max-minutes", 1e-12)
    assert back.result["swarm_epoch"] > left_at + 2

    for process in (psutil.Process(second.pid), *family(second)):  # as a cluster does
        process.terminate()
    assert second.wait(60).status == 143 and "Traceback" not in second.stderr
    saved = checkpoint(second.dir)
    restart = HIVE.run("--resume", second.dir, "--total-timesteps", saved["global_step"] + 16)
    assert restart.result["swarm_epoch"] == saved["swarm"]["epoch"] + 1
    assert "restarting the swarm" in restart.stderr
