"""`plainrl sweep --slurm`: on submitit's local executor, or under tests/slurm.sh on real Slurm."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.command import invocations, start, stored
from tests.scripts import wait_for

REAL = "PLAINRL_TEST_SLURM" in os.environ
SWEEP = "sweep", "idea.py", "--slurm", "--executor", "slurm" if REAL else "local"


@pytest.mark.slow
def test_a_job_that_runs_out_of_time_is_requeued_and_a_failure_is_named(plainrl):
    Path("hold").touch()
    grid = "--seeds", 1, "--set", "env-id=Buggy-v0,Game-v0"
    sweep = start(*SWEEP, *grid, "--time", "2" if REAL else "0:12", "--cores", 2, "--memory", "1G")
    # Slurm holds a requeued job back for two minutes.
    wait_for(lambda: sweep.status is not None or 2 in map(len, invocations()), 600)
    Path("hold").unlink()
    assert sweep.wait().status == 1 and "1 of 2 runs finished" in sweep.stdout
    assert "(--env-id=Buggy-v0): failed: ZeroDivisionError" in sweep.stdout
    (log,) = Path("runs").glob("Game*/log.txt")
    assert log.read_text().count("stopped by SIGTERM") == 1
    assert [[call["threads"] for call in calls] for calls in invocations()] == [[2], [2, 2]]


@pytest.mark.slow
def test_ctrl_c_cancels_the_jobs_and_they_save(plainrl):
    Path("hold").touch()
    command = *SWEEP, "--seeds", 1, 2
    if REAL:  # the next command must take up these jobs, and send no more
        assert plainrl(*command, "--detach").count(": job ") == 2
    sweep = start(*command)
    sweep.wait_until(lambda: len(invocations()) == 2 and "runs ended" in sweep.stderr)
    os.kill(sweep.pid, signal.SIGINT)
    assert sweep.wait().status == 130 and sweep.stdout.count(": stopped") == 2
    assert [result["finished"] for result in stored("result.json").values()] == [False, False]
    assert not any(psutil.pid_exists(calls[0]["pid"]) for calls in invocations())
    assert len(list(Path("runs/slurm").glob("*_submitted.pkl"))) == 2
    if REAL:
        assert not subprocess.check_output(["squeue", "--noheader"])
    Path("hold").unlink()
    assert "2 of 2 runs finished" in plainrl(*command)


def test_a_cluster_that_is_absent_or_refuses_gets_one_line(plainrl, monkeypatch):
    if REAL:
        plainrl.refuses(*SWEEP, "--partition", "none", saying="invalid partition")
    monkeypatch.setenv("PATH", "")
    plainrl.refuses("sweep", "idea.py", "--slurm", saying="login node")
