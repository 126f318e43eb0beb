"""Whatever happens to a run, what it has learned stays."""

import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.scripts import (
    BDQ,
    DQN,
    EACH,
    FOREVER,
    NO_STEP,
    ROOT,
    SAC,
    TRPO,
    Process,
    checkpoint,
    contents,
    curve,
    same,
    saved_step,
    start_forever,
    wait_for,
)

LIMIT_FILES = """
    import resource
    def cramped(method, size):
        def call(*arguments, **options):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            return method(*arguments, **options)
        return call
    script.Run.{method} = cramped(script.Run.{method}, {size})
"""


@pytest.fixture
def script():
    return DQN


def is_training(process):
    return lambda: "step/s" in process.stderr


def test_a_directory_in_use_is_refused_and_its_lock_dies_with_its_process(script, saved):
    first = script.start("--resume", saved, "--total-timesteps", FOREVER)
    first.wait_until(lambda: saved_step(saved) > 64)
    script.run("--resume", saved, "--total-timesteps", FOREVER).assert_refused("in use")
    assert script.run("--evaluate", saved).status == 0
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    step = saved_step(saved)
    assert script.run("--resume", saved, "--total-timesteps", step + 16).status == 0


@pytest.mark.slow
def test_under_nohup_a_hangup_stays_ignored(script, run):
    process = start_forever(script, run, launcher=["nohup", sys.executable])
    process.wait_until(is_training(process))
    os.killpg(process.pid, signal.SIGHUP)
    time.sleep(1)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait().status == 128 + signal.SIGTERM and "Caught" not in process.stderr


def test_ctrl_c_saves_when_it_has_ended_the_reader_of_the_output(script, run):
    flags = map(str, [*script.flags(steps=FOREVER), "--run-dir", run])
    pipe = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT)
    with subprocess.Popen([sys.executable, f"{script}.py", *flags], **pipe) as process:
        try:
            wait_for((run / "checkpoint.pt").exists)
            time.sleep(1)
            process.stdout.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert saved_step(run) > 0


def test_when_standard_error_closes_the_run_saves_and_exits(script, run, tmp_path):
    code = """
        import os
        advance = script.Run.advance
        def closing_advance(run, *arguments):
            if run.step == 20:
                reader, writer = os.pipe()
                os.dup2(writer, 2), os.close(reader)
                run.bar.mininterval = 0
            advance(run, *arguments)
        script.Run.advance = closing_advance
    """
    process = Process(script.edited(tmp_path, code), *script.flags(), "--run-dir", run).wait()
    assert process.status != 0 and saved_step(run) == 21


@EACH
def test_when_the_environment_raises_the_last_whole_update_is_saved(script, run, tmp_path):
    constant = [] if script in (BDQ, DQN) else ["--no-anneal-lr"]
    constant += {TRPO: ["--no-anneal-kl"], DQN: ["--end-e", 1]}.get(script, [])
    process = script.train(run, *constant, game="Buggy", steps=400)
    assert process.status == 1 and "ZeroDivisionError" in process.stderr.splitlines()[-1]
    step = saved_step(run)
    assert step == (40 if script is DQN else 80)
    assert script.train(tmp_path / "whole", *constant, game="Buggy", steps=step).status == 0
    assert same(checkpoint(run)["agent"], checkpoint(tmp_path / "whole")["agent"])


@EACH
def test_half_an_update_is_not_saved(script, run, monkeypatch):
    def advance(self, *arguments):
        if self.step >= 32:
            raise KeyError("a bug in the update")
        original(self, *arguments)

    original = script.module.Run.advance
    monkeypatch.setattr(script.module.Run, "advance", advance)
    with pytest.raises(KeyError):
        script.train_here(run)
    assert saved_step(run) == 0


@pytest.mark.parametrize("size", [500, 150_000], ids=["nothing fits", "only records fit"])
def test_a_full_disk_at_the_start_does_not_block_the_directory(script, run, tmp_path, size):
    program = script.edited(tmp_path, LIMIT_FILES.format(method="start", size=size))
    flags = *script.flags(), "--trunk-sizes", 9000, "--run-dir", run
    process = Process(program, *flags).wait()
    assert process.status == 1 and "Traceback" not in process.stderr
    assert "cannot write" in process.stderr.splitlines()[-1] and not list(run.glob("*.tmp"))
    assert script.run(*flags).result["steps"] == 64


def test_a_full_disk_keeps_the_last_checkpoint(script, saved, tmp_path):
    before = contents(saved)
    program = script.edited(tmp_path, LIMIT_FILES.format(method="advance", size=3000))
    flags = "--resume", saved, "--total-timesteps", 96
    process = Process(program, *flags).wait()
    assert process.status == 1 and "Traceback" not in process.stderr
    assert "cannot write" in process.stderr.splitlines()[-1]
    assert {n: text for n, text in contents(saved).items() if n in before} == before
    assert not list(saved.glob("*.tmp")) and script.run(*flags).result["steps"] == 96


def test_state_that_could_never_be_loaded_is_refused_by_name(script, run, tmp_path):
    code = """
        import numpy as np
        class Counts:
            def state_dict(self):
                return {"visits": np.zeros(3)}
        start = script.Run.start
        script.Run.start = lambda run, parts: start(run, lambda: parts() | {"counts": Counts()})
    """
    process = Process(script.edited(tmp_path, code), *script.flags(), "--run-dir", run)
    process.wait().assert_refused("cannot save counts")
    assert not run.exists()


def test_a_nan_diagnostic_does_not_end_the_run(script, run, monkeypatch):
    log = script.module.Run.log
    monkeypatch.setattr(script.module.Run, "log", lambda r, s: log(r, s | {"mine": float("nan")}))
    assert script.train_here(run)["finished"] and len(curve(run, "mine")[1]) >= 4


@EACH
def test_a_resume_that_fails_or_has_nothing_to_do_changes_no_file(script, saved, finished):
    before = contents(saved)
    assert script.run("--resume", saved, "--gamma", 0.5).result == finished.result
    flags = "--resume", saved, "--total-timesteps", 128
    script.run(*flags, "--env-id", "Nope-v0").assert_refused("--env-id")
    broken = script.run(*flags, "--env-id", script.game("Broken")).stderr
    assert ("--init-from" if script in (BDQ, DQN, SAC) else "ZeroDivisionError") in broken
    assert contents(saved) == before


@pytest.mark.parametrize(("first", "second"), [("trpo", "ppo"), ("ppo", "trpo")])
def test_the_other_agent_resumes_a_run_with_a_notice(run, first, second):
    TRPO.train_here(run, "--agent", first)
    before = checkpoint(run)
    assert "--agent was" in TRPO.run("--resume", run, *NO_STEP, "--agent", second).stderr
    assert same(checkpoint(run)["optimizer"]["state"], before["optimizer"]["state"])
    assert TRPO.train_here(run, "--max-minutes", "None", steps=96)["finished"]


@EACH
def test_auto_resume_starts_goes_on_and_then_only_prints_the_result(script, run):
    flags = *script.flags(), "--run-dir", run, "--auto-resume"
    assert script.run(*flags, "--max-minutes", 1e-12).result["finished"] is False
    result = script.run(*flags, "--max-minutes", "None").result
    assert (result["steps"], result["finished"]) == (64, True)
    before = contents(run)
    assert script.run(*flags).result == result and contents(run) == before
    assert len(json.loads(before["run.json"])["invocations"]) == 2


def test_a_run_killed_in_its_closing_evaluation_is_not_finished(script, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(script.module, "evaluate", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            script.train_here(run)
    assert json.loads((run / "result.json").read_text())["finished"] is False
    assert script.train_here(run)["eval_returns"] == [10, 10]


@pytest.mark.parametrize("failure", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_run_trains_and_a_killed_one_blocks_nothing(script, run, tmp_path, failure):
    code = f"""
        import fcntl
        def flock(*_):
            raise OSError({failure}, "no locks here")
        fcntl.flock = flock
    """
    program, flags = script.edited(tmp_path, code), ("--run-dir", run, "--auto-resume")
    first = Process(program, *script.flags(steps=FOREVER), *flags, "--checkpoint-minutes", 0.002)
    first.wait_until(lambda: saved_step(run) > 0).kill()
    steps = saved_step(run) + 16
    assert Process(program, *script.flags(steps=steps), *flags).wait().result["steps"] == steps
