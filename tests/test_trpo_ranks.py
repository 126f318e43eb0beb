"""trpo_mpi.py under real mpiexec."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.scripts import ROOT, TRPO, Process, all_ended, checkpoint, curve, saved_step, wait_for

TWO_RANKS = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable]


def test_an_update_on_two_ranks_equals_one_on_the_joined_batch(tmp_path):
    program = ROOT / "tests/one_update.py"
    one = Process(program, tmp_path / "one").wait()
    two = Process(program, tmp_path / "two", launcher=TWO_RANKS).wait()
    assert (one.status, two.status) == (0, 0), one.stderr + two.stderr
    for agent in ("trpo-CartPole-v1", "trpo-Pendulum-v1", "ppo-Pendulum-v1"):
        joined = torch.load(tmp_path / f"one-{agent}-0.pt")
        assert joined[1]["losses/kl_mean"] > 1e-5
        for rank in (0, 1):
            shared = torch.load(tmp_path / f"two-{agent}-{rank}.pt")
            torch.testing.assert_close(shared, joined, atol=2e-5, rtol=1e-3)
    assert two.stdout.count("weights differ") == 2 and not one.stdout


@pytest.mark.slow
def test_rank_0_logs_for_all_and_a_run_resumes_on_another_number_of_ranks(tmp_path):
    run, log = tmp_path / "run", tmp_path / "seeds.txt"
    process = TRPO.train(run, "--agent", "ppo", launcher=TWO_RANKS, env={"GAME_SEED_LOG": str(log)})
    assert (process.result["steps"], process.result["eval_episodes"]) == (64, 2)
    assert len(process.stdout.splitlines()) == len(list(run.glob("events*"))) == 1
    assert len(set(log.read_text().split())) == 2 * 2 + 2

    alone = TRPO.run("--resume", run, "--total-timesteps", 96)
    assert alone.result["steps"] == 96 and "notice: ranks was 2, now 1" in alone.stderr
    again = TRPO.run("--resume", run, "--total-timesteps", 160, launcher=TWO_RANKS)
    assert again.status == 0 and again.stderr.count("notice: ranks was 1, now 2") == 1
    steps, returns = curve(run, "charts/episodic_return")
    assert returns == [10] * 40 and steps == sorted(set(steps))
    assert checkpoint(run)["agent"]["obs_normalizer.count"] == 160 + 32  # the first rollout twice
    invocations = json.loads((run / "run.json").read_text())["invocations"]
    assert [invocation["ranks"] for invocation in invocations] == [2, 1, 2]
    assert TRPO.run("--resume", run, launcher=TWO_RANKS).result["steps"] == 160


@pytest.mark.slow
def test_ranks_draw_different_global_random_numbers(tmp_path):
    assert TRPO.train(tmp_path, game="GlobalDice", launcher=TWO_RANKS).status == 0
    assert len(set(curve(tmp_path, "charts/episodic_return")[1])) == 64


def test_without_an_mpi_library_it_is_one_rank(tmp_path):
    process = TRPO.train(tmp_path, env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")})
    assert process.result["steps"] == 64 and "no MPI library" in process.stderr


def test_a_task_that_mpi_leaves_alone_says_so(tmp_path):
    process = TRPO.train(tmp_path, env={"SLURM_STEP_NUM_TASKS": "4"})
    assert "one of 4 tasks" in process.stderr and "--mpi=pmi2" in process.stderr


@pytest.mark.parametrize(
    "event",
    [
        "ctrl-c",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("sigterm to rank 1", "sigusr1", "kill -9 of rank 1")
        ),
    ],
)
def test_a_signal_ends_all_ranks_and_the_checkpoint_is_whole(tmp_path, event):
    flags = *TRPO.flags(steps=10**9), "--run-dir", tmp_path, "--checkpoint-minutes", 0.002
    process = TRPO.start(*flags, launcher=TWO_RANKS).wait_until(lambda: saved_step(tmp_path) > 0)
    family = psutil.Process(process.pid).children(recursive=True)
    (second,) = (member for member in family if member.environ().get("PMI_RANK") == "1")
    if event == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    elif event == "sigusr1":
        os.kill(process.pid, signal.SIGUSR1)
    else:
        second.send_signal(signal.SIGKILL if "kill" in event else signal.SIGTERM)
    assert process.wait(15).status != 0
    wait_for(lambda: all_ended(family), 5)
    assert saved_step(tmp_path) > 0
    if "kill" not in event:
        assert f"stopped at step {saved_step(tmp_path)}" in process.stderr


@pytest.mark.slow
def test_the_printed_resume_command_keeps_the_ranks_and_works(tmp_path):
    run = tmp_path / "my run"
    flags = *TRPO.flags(steps=10**9), "--run-dir", run, "--checkpoint-minutes", 0.002
    process = TRPO.start(*flags, launcher=TWO_RANKS).wait_until(lambda: saved_step(run) > 0)
    os.killpg(process.pid, signal.SIGINT)
    (line,) = (line for line in process.wait().stderr.splitlines() if "go on with: " in line)
    words, steps = shlex.split(line.split("go on with: ")[1]), saved_step(run) + 64
    assert words[:4] == ["mpiexec", "-n", "2", "python"]

    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    resumed = Process(*words[4:], "--total-timesteps", steps, launcher=words[:4], env=path).wait()
    assert resumed.result["steps"] == steps and "notice: ranks" not in resumed.stderr
    invocations = json.loads((run / "run.json").read_text())["invocations"]
    assert [invocation["ranks"] for invocation in invocations] == [2, 2]


@pytest.mark.slow
def test_an_exception_on_one_rank_ends_all(tmp_path):
    options = dict(launcher=TWO_RANKS, env={"GAME_BUGGY_RANK": "1"})
    process = TRPO.train(tmp_path, game="Buggy", steps=10**9, **options)
    assert process.status == 1 and process.stderr.count("ZeroDivisionError: a bug") == 1
    assert saved_step(tmp_path) == 160  # the last whole update


@pytest.mark.parametrize(
    "flags", [pytest.param("--gamma 2", marks=pytest.mark.slow), "--env-id Hoper-v5"]
)
def test_a_mistake_is_reported_once(tmp_path, flags):
    process = TRPO.train(tmp_path / "run", *flags.split(), launcher=TWO_RANKS)
    assert process.status == 2 and process.stderr.count(flags.split()[0]) == 1
    assert "Traceback" not in process.stderr and not (tmp_path / "run").exists()
