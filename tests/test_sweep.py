"""`plainrl sweep`, on a stand-in that starts at once, and on a real script."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from plainrl.sweep import command as sweeping
from plainrl.sweep.command import minutes
from plainrl.sweep.pool import share_out
from tests.command import edit, invocations, start, stored, table_rows
from tests.scripts import DQN, ROOT, saved_step, wait_for


def started(count):
    return lambda: len(list(Path("runs").glob("*/checkpoint.pt"))) == count


def test_a_run_is_the_same_only_if_its_script_settings_and_seed_are(plainrl):
    grid = "--set", "learning_rate=1e-3,0.001,0.1", "--set", "dueling=true,False"
    assert "8 of 8 runs finished" in plainrl("sweep", "idea.py", *grid, "--seeds", 1, 2, 2)
    made = {(c["learning_rate"], c["dueling"], c["seed"]) for c in stored("config.json").values()}
    assert made == {(x, d, s) for x in (0.001, 0.1) for d in (True, False) for s in (1, 2)}

    Path("same.json").write_text('{"learning_rate": 0.001}')
    same = "--seeds", 2, 3, "--", "--config", "same.json", "--num-threads", 3
    assert "2 of 2 runs finished, 1 of them earlier" in plainrl("sweep", "idea.py", *same)
    edit("BONUS = 0", "BONUS = 5")
    assert "2 of 2 runs finished\n" in plainrl("sweep", "idea.py", *same)
    assert [len(calls) for calls in invocations()] == [1] * 11


def test_failed_and_cut_runs_are_named_and_only_they_are_run_again(plainrl):
    command = "sweep", "idea.py", "--seeds", 1, "--set", "env-id=Buggy-v0,a/b $(c)-v0", "--"
    command += "--total-timesteps", 30
    summary = plainrl(*command, "--max-minutes", 0.002, status=1)
    assert "0 of 2 runs finished" in summary and "-v0'): stopped" in summary
    summary = plainrl(*command, status=1)
    assert "1 of 2 runs finished" in summary
    assert "(--env-id=Buggy-v0): failed: ZeroDivisionError: a bug in the game" in summary
    plainrl(*command, status=1)
    buggy, good = invocations()
    assert len(buggy) == 3 and len(good) == 2 and 0 < good[1]["first_step"] < 30
    assert next(Path("runs").glob("Buggy*/log.txt")).read_text().count("Traceback") == 3
    assert [c["env_id"] for c in stored("config.json").values()] == ["Buggy-v0", "a/b $(c)-v0"]


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("idea.py --set learning-rate=0.1,-1", "idea.py: --learning-rate must be above 0"),
        ("idea.py --set env-id=Game-v0,Unknown-v0 --set width=1,2", "Unknown-v0 does not exist"),
        ("idea.py -- --lerning-rate 1", "--lerning-rate"),
        ("idea.py --width 3", "go after --"),
        ("idea.py --set seed=1,2", "--seeds"),
        ("idea.py -- --run_dir=x", "--log-dir"),
        ("idea.py --set device=cpu,cuda", "does not tell runs apart"),
        ("idea.py --set width", "NAME=VALUES"),
        ("idea.py --set width=1,", "empty value"),
        ("idea.py --set width=[1,", "JSON"),
        ("idea.py --set width=10,000", "write numbers as 10000"),
        ("idea.py" + "".join(f" --set x{i}=1,2,3,4,5,6,7,8,9,10" for i in range(9)), "over 1,000"),
        ("idea.py --seeds -1", "--seeds"),
        ("idea.py --jobs 0", "--jobs"),
        ("idea.py --partition gpu", "needs --slurm"),
        ("idea.py --slurm --time 2h", "--time"),
        ("idea.py --log-dir idea.py", "cannot write"),
        ("idea.py -- --config none.json", "none.json"),
        ("missing.py", "missing.py"),
        ("idea.py typo.py", "cannot import typo.py at line 2 (NameError"),
        ("notes.py", "notes.py is not a plainrl script"),
    ],
)
def test_a_mistake_stops_it_before_anything_trains(plainrl, words, saying):
    Path("typo.py").write_text("import os\nos.x = y\n")
    Path("notes.py").touch()
    plainrl.refuses("sweep", *words.split(), saying=saying)
    assert not Path("runs").exists()


def test_edits_during_a_sweep_do_not_reach_it_and_a_second_sweep_starts_nothing_twice(plainrl):
    Path("hold").touch()
    Path("neighbour.py").touch()
    edit("BONUS = 0", "import neighbour\nBONUS = 0")
    Path("mine.json").write_text('{"width": 40}')
    command = "sweep", "idea.py", "--jobs", 1, "--seeds", 1
    first = start(*command, 2, "--", "--config=mine.json").wait_until(started(1))
    assert "running in another process" in plainrl(*command, "--", "--width", 40, status=1)
    edit("BONUS = 0", "BONUS = 5")
    edit("40", "90", "mine.json")
    Path("hold").unlink()
    assert first.wait().status == 0, first.stdout
    assert [r["eval_return_mean"] for r in stored("result.json").values()] == [-1.99, -1.98]


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGHUP)], ids=["^C", "HUP"]
)
def test_a_signal_leaves_every_run_saved_and_no_process(plainrl, send, number):
    Path("hold").touch()
    launcher = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    sweep = start("sweep", "idea.py", "--jobs", 2).wait_until(started(2))
    signal.signal(signal.SIGHUP, launcher)
    send(sweep.pid, number)
    assert sweep.wait(20).status == 128 + number
    assert (sweep.stdout.count(": stopped"), sweep.stdout.count(": not started")) == (2, 1)
    assert [result["finished"] for result in stored("result.json").values()] == [False, False]
    assert not any(psutil.pid_exists(calls[0]["pid"]) for calls in invocations())
    Path("hold").unlink()
    plainrl("sweep", "idea.py")
    assert [len(calls) for calls in invocations()] == [2, 2, 1]


def test_a_second_ctrl_c_does_not_wait_for_a_run_that_hangs(plainrl):
    Path("hold").touch()
    sweep = start("sweep", "idea.py", "--seeds", 1, "--", "--env-id", "Deaf-v0")
    os.killpg(sweep.wait_until(started(1)).pid, signal.SIGINT)
    os.killpg(sweep.wait_until(lambda: "second Ctrl-C" in sweep.stderr).pid, signal.SIGINT)
    assert sweep.wait(20).status == 130 and not psutil.pid_exists(invocations()[0][0]["pid"])


@pytest.mark.parametrize(
    ("words", "slots"),
    [
        ("", {(2, None)}),
        ("--jobs 2", {(4, None)}),
        ("--jobs 1", {(None, None)}),
        ("-- --num-threads 5", {(5, None)}),
        ("-- --device cuda", {(4, "3"), (4, "5")}),
    ],
)
def test_cores_and_gpus_are_shared_out(plainrl, monkeypatch, words, slots):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if "cuda" in words:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    plainrl("sweep", "idea.py", "--seeds", 1, 2, 3, 4, *words.split())
    assert {(calls[0]["threads"], calls[0]["gpu"]) for calls in invocations()} == slots


def test_a_snapshot_sees_its_original_s_repository(plainrl):
    os.renames("idea.py", "work/idea.py")
    subprocess.run(["git", "init", "-q", "work"], check=True)
    question = 'os.system(f"git -C {Path(__file__).parent} rev-parse --show-toplevel")'
    edit("BONUS = 0", f"BONUS = 0\n{question}", "work/idea.py")
    plainrl("sweep", "work/idea.py", "--seeds", 1)
    (log,) = Path("runs").glob("*/log.txt")
    assert log.read_text().splitlines()[1:] == [str(Path("work").resolve())]


def scores(under="runs"):
    return sorted(round(r["eval_return_mean"]) for r in stored("result.json", under).values())


def test_an_edited_module_is_run_anew_and_reported_apart(plainrl):
    edit("BONUS = 0", "from neighbour import BONUS")
    for bonus, seeds, summary in (
        (13, [1], "1 of 1 runs finished\n"),
        (1003, [1, 2], "2 of 2 runs finished\n"),
        (13, [1], "1 of them earlier"),
    ):
        Path("neighbour.py").write_text(f"BONUS = {bonus}")
        assert summary in plainrl("sweep", "idea.py", "--seeds", *seeds)
    assert scores() == [10, 1000, 1000]
    assert sorted(row[1] for row in table_rows(plainrl("report", "runs"))) == ["1", "2"]


def test_one_script_beside_two_versions_of_a_module_is_two_scripts(plainrl):
    edit("BONUS = 0", "from neighbour import BONUS")
    for folder, bonus in (("old", 13), ("new", 1003)):
        Path(folder).mkdir()
        Path(folder, "idea.py").write_text(Path("idea.py").read_text())
        Path(folder, "neighbour.py").write_text(f"BONUS = {bonus}")
    Path("old/plainrl.py").touch()  # as in another checkout, whose command is not this one
    command = "sweep", "old/idea.py", "new/idea.py", "--seeds", 1
    assert "2 of 2 runs finished\n" in plainrl(*command) and scores() == [10, 1000]
    assert "2 of them earlier" in plainrl(*command)


def test_a_larger_grid_that_imports_more_keeps_the_runs_of_the_smaller(plainrl):
    Path("neighbour.py").touch()
    edit("    run, stops =", "    args.width == 2 and __import__('neighbour')\n    run, stops =")
    plainrl("sweep", "idea.py", "--seeds", 1, "--set", "width=1")
    assert "1 of them earlier" in plainrl("sweep", "idea.py", "--seeds", 1, "--set", "width=1,2")


def test_a_level_that_is_edited_during_a_sweep_is_never_mixed_in(plainrl):
    Path("hold").touch()
    Path("level.txt").write_text("13")
    command = "sweep", "idea.py", "--jobs", 1, "--seeds", 1, 2, "--", "--level", "level.txt"
    first = start(*command).wait_until(started(1))
    Path("level.txt").write_text("1003")
    Path("hold").unlink()
    assert first.wait().status == 1 and "not started: level.txt has changed" in first.stdout
    assert "2 of 2 runs finished\n" in plainrl(*command)
    assert sorted(row[1] for row in table_rows(plainrl("report", "runs"))) == ["1", "2"]


def test_an_edit_that_lands_as_a_run_starts_does_not_pass_for_the_old_content(plainrl):
    Path("level.txt").write_text("13")
    late = "if Path('edit').exists() and not args.max_minutes: Path('edit').replace('level.txt')"
    edit("    run, stops =", f"    {late}\n    run, stops =")
    Path("edit").write_text("1003")
    command = "sweep", "idea.py", "--seeds", 1, "--", "--level", "level.txt"
    assert "not counted: level changed" in plainrl(*command, status=1)
    Path("level.txt").write_text("13")
    assert "1 of 1 runs finished\n" in plainrl(*command) and scores() == [10, 1000]


def test_a_run_that_outlives_its_sweep_is_left_alone(plainrl):
    Path("hold").touch()
    command = "sweep", "idea.py", "--seeds", 1
    os.kill((first := start(*command).wait_until(started(1))).pid, signal.SIGKILL)
    first.wait()
    summary = plainrl(*command, status=1)
    Path("hold").unlink()
    wait_for(lambda: stored("result.json"))
    assert "running in another process" in summary


@pytest.mark.parametrize(
    ("status", "state"),
    [(0xC0000005, "failed: crashed with status 0xC0000005"), (139, "failed: "), (143, "stopped")],
    ids=["on Windows", "under a shell", "SIGTERM"],
)
def test_a_crash_is_not_taken_for_a_stop(plainrl, status, state):
    (job,), _ = sweeping.make_jobs(sweeping.parse_args(["idea.py", "--seeds", "1"]))
    job.end(status, asked_to_stop=False)
    assert job.state == state


def test_time_limits_are_read_as_sbatch_reads_them():
    texts = "90", "1:30", "2:30:00", "1-12", "1-0:30", "0-1:02:30"
    assert list(map(minutes, texts)) == [90, 1.5, 150, 2160, 1470, 62.5]


@pytest.mark.slow
def test_dqn_gets_a_core_a_run_even_where_there_is_a_gpu(plainrl, monkeypatch):
    Path("idea.py").write_text((ROOT / "dqn_factory.py").read_text())
    edit("torch.ones(1, device=name).add(1).item()", "pass")  # as if every device worked
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    words = "idea.py --set munchausen-tau=0.01,0.03,0.1 -- --env-id CartPole-v1 --munchausen"
    jobs, gpus = sweeping.make_jobs(sweeping.parse_args(words.split()))
    assert len(share_out(None, len(jobs), gpus, jobs[0].plan.settings)) == len(jobs) == 9
    assert all(job.plan.settings["munchausen"] for job in jobs)


@pytest.mark.slow
def test_a_real_script_and_its_edited_copy_go_from_a_sweep_to_a_table(plainrl):
    source = (ROOT / "dqn_factory.py").read_text()
    Path("idea.py").write_text(source.replace("mse_loss", "huber_loss"))
    flags = "--", *DQN.flags()
    plainrl.refuses("sweep", "idea.py", "--set", "gama=1", *flags, saying="--gama")
    tau = "--set", "munchausen-tau=0.01,0.03,0.1"
    plainrl.refuses("sweep", "idea.py", *tau, *flags, saying="does nothing without --munchausen")
    plainrl("sweep", "dqn_factory.py", "--seeds", 2, "--set", "head-sizes=[4,4]", *flags)
    (original,) = stored("config.json")
    plainrl("sweep", "idea.py", "--seeds", 2, "--", "--config", original / "config.json")
    for run, config in stored("config.json").items():
        assert saved_step(run) == 64 and config["head_sizes"] == [4, 4]
        assert json.loads((run / "result.json").read_text())["eval_return_mean"] == 10
    rows = table_rows(plainrl("report", "runs", "--baseline", "idea.py", "--reach", 10))
    assert [row[:4] for row in rows] == [[x, "1", "64", "10.0"] for x in ("idea", "dqn_factory")]


GAME = """
import gymnasium as gym
from tests.games import Counter

class Mine(Counter):
    def play(self, right):
        return 10, True, False

gym.register("Mine-v0", Mine, kwargs={"kind": "Discrete"})
"""


@pytest.mark.slow
def test_a_real_script_is_run_anew_on_an_edited_environment_and_after_a_changed_resume(plainrl):
    Path("mine.py").write_text(GAME)
    flags = "--", *DQN.flags(), "--env-id", "mine:Mine-v0", "--gamma", 0.99
    plainrl("sweep", "dqn_factory.py", "--seeds", 1, "--log-dir", "old", *flags)
    edit("10,", "1000,", "mine.py")
    for summary in ("1 of 1 runs finished\n", "1 of them earlier"):
        assert summary in plainrl(
            "sweep", "dqn_factory.py", "--seeds", 1, "--log-dir", "old", *flags
        )
    plainrl("sweep", "dqn_factory.py", "--seeds", 2, "--log-dir", "new", *flags)
    rows = table_rows(plainrl("report", "old", "new"))
    assert sorted(row[-1] for row in rows) == ["10.0", "1000.0, 1000.0"]

    (run,) = stored("config.json", "new")
    flags = "--resume", run, "--gamma", 0.5, "--total-timesteps", 80
    assert DQN.start(*flags, cwd=Path.cwd(), env={"PYTHONPATH": f".:{ROOT}"}).wait().result
    assert "gamma=0.99+0.5@64" in plainrl("report", "old", "new")
