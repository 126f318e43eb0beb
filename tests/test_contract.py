"""What docs/runs.md promises of every script, through its command line.

What only the footer does is tried on one script.
"""

import dataclasses
import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from importlib.metadata import version

import imageio.v2 as imageio
import numpy as np
import pytest
import torch

from tests.scripts import (
    BDQ,
    DQN,
    FOREVER,
    NO_STEP,
    ONE,
    PPO,
    ROOT,
    SCRIPTS,
    TRPO,
    Call,
    Process,
    checkpoint,
    contents,
    curve,
    events,
    same,
    saved_step,
    start_forever,
    strict_json,
)

# ---- The run directory ----


def test_the_run_directory_is_named_and_holds_every_setting(script, finished):
    game, name, seed, _time = finished.dir.name.split("__")
    name = name.split("-")[0]  # a swarm adds its batch settings
    assert (game, name, seed) == (script.game("Counter").replace(":", "-"), script.name, "0")
    config = strict_json((finished.dir / "config.json").read_text())
    assert config.keys() >= {field.name for field in dataclasses.fields(script.module.Args)}
    assert config["total_timesteps"] == 64
    saved = checkpoint(finished.dir)
    assert (saved["format_version"], saved["global_step"]) == (4, 64)
    assert all(isinstance(weights, torch.Tensor) for weights in saved["agent"].values())


def test_the_result_is_the_only_output_and_progress_goes_to_stderr(finished):
    result = finished.result
    assert result == strict_json((finished.dir / "result.json").read_text())
    assert (result["steps"], result["eval_episodes"]) == (64, 2)
    assert (result["eval_return_mean"], result["eval_return_std"]) == (10, 0)
    assert (result["eval_returns"], result["finished"]) == ([10, 10], True)
    assert result["steps_per_second"] == pytest.approx(64 / result["seconds"])
    assert result["versions"]["torch"] == version("torch")
    assert len(finished.stdout.splitlines()) == 1
    assert re.match(r"device cpu, precision \w+, threads 1\n", finished.stderr)
    assert "64/64" in finished.stderr and "return 10.0" in finished.stderr
    assert finished.stderr.count("/64") <= 3  # there is no terminal


def test_every_episode_is_logged_with_its_own_return_and_length(finished):
    steps, returns = curve(finished.dir, "charts/episodic_return")
    assert returns == [10] * 16
    assert curve(finished.dir, "charts/episodic_length")[1] == [4] * 16
    assert steps == sorted(set(steps)) and steps[-1] == 64


def test_tensorboard_has_the_standard_tags(finished):
    tags = events(finished.dir).Tags()
    assert {"charts/SPS", "charts/learning_rate", "eval/return_mean"} <= set(tags["scalars"])
    assert any(tag.startswith("losses/") for tag in tags["scalars"])
    assert tags["tensors"] == ["hyperparameters/text_summary"]


@ONE
def test_a_run_never_overwrites_another(script, saved, tmp_path):
    before = contents(saved)
    script.train(saved).assert_refused("--run-dir", "--resume")
    assert contents(saved) == before
    flags = [*script.flags(steps=16), "--log-dir", tmp_path / "logs", "--exp-name", "twin"]
    twins = [script.start(*flags) for _ in range(2)]
    assert len({twin.wait().result["run_dir"] for twin in twins}) == 2
    assert len(list((tmp_path / "logs").glob("*__twin*__1__*"))) == 2


def test_a_seed_fixes_the_weights_and_shares_no_environment_seed(script, tmp_path):
    weights, seeds = [], []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        log = {"GAME_SEED_LOG": str(tmp_path / f"{name}.txt")}
        assert script.train(tmp_path / name, "--seed", seed, game="Match", env=log).status == 0
        weights.append(checkpoint(tmp_path / name)["agent"])
        seeds.append((tmp_path / f"{name}.txt").read_text().split())
    assert same(weights[0], weights[1]) and not same(weights[0], weights[2])
    assert len(set(seeds[0])) == len(seeds[0]) > 2  # evaluation has seeds of its own too
    assert not set(seeds[0]) & set(seeds[2])


@pytest.mark.parametrize("flag", ["--gamma", "--learning-rate"])
def test_the_shared_settings_act(script, finished, run, flag):
    assert script.train(run, "--seed", 0, flag, 0.01).status == 0
    assert not same(checkpoint(run)["agent"], checkpoint(finished.dir)["agent"])


def test_importing_does_nothing_and_train_returns_the_result(script, tmp_path):
    settings = vars(script.args(*script.flags(), "--run-dir", "run"))
    settings = json.loads(json.dumps(settings, default=str))
    (tmp_path / "sweep.py").write_text(f"""
import os, signal, sys, torch
state = torch.get_rng_state()
from {script.name} import Args, train
assert os.listdir() == ["sweep.py"] and "mpi4py.MPI" not in sys.modules
assert torch.equal(state, torch.get_rng_state())
handler = signal.getsignal(signal.SIGTERM)
print(train(Args(**{settings!r}))["steps"])
assert signal.getsignal(signal.SIGTERM) == handler
""")
    assert Process(tmp_path / "sweep.py", cwd=tmp_path).wait().result == 64


def test_a_copy_of_the_script_trains_resumes_and_evaluates_under_its_own_name(script, tmp_path):
    idea = shutil.copy(ROOT / f"{script.name}.py", tmp_path / "my_idea.py")
    assert Process(idea, *script.flags(steps=16), cwd=tmp_path).wait().status == 0
    (run,) = tmp_path.glob("runs/*__my_idea*__1__*")
    assert Process(idea, "--resume", run, "--total-timesteps", 32).wait().result["steps"] == 32
    assert Process(idea, "--evaluate", run).wait().result["eval_return_mean"] == 10


# ---- Resume and stop ----


def test_resume_restores_every_part(script, saved):
    before = checkpoint(saved)
    result = script.run("--resume", saved, *NO_STEP).result
    assert (result["steps"], result["steps_per_second"]) == (64, None)
    after = checkpoint(saved)
    for name in before.keys() & {"optimizer", "actor_optimizer"}:
        del before[name]["param_groups"], after[name]["param_groups"]  # these are Args
    assert before["optimizer"]["state"] and same(after, before)


def test_a_larger_total_extends_a_run(script, saved):
    before = checkpoint(saved)
    result = script.run("--resume", saved, "--total-timesteps", 128).result
    assert result["steps"] == saved_step(saved) == 128
    assert result["steps_per_second"] == pytest.approx(64 / result["seconds"])
    assert json.loads((saved / "config.json").read_text())["total_timesteps"] == 128
    assert curve(saved, "charts/episodic_return")[1] == [10] * 32
    moments = [c["optimizer"]["state"] for c in (before, checkpoint(saved))]
    updates = [state[min(state)]["step"] for state in moments]
    assert updates[1] >= 2 * updates[0]


def test_schedules_go_on_as_in_an_unbroken_run(script, saved, run):
    assert script.run("--resume", saved, "--total-timesteps", 128).status == 0
    assert script.train(run, steps=128).status == 0
    tag = "charts/epsilon" if script in (BDQ, DQN) else "charts/learning_rate"
    resumed, unbroken = (curve(directory, tag)[1][4:] for directory in (saved, run))
    assert resumed == unbroken and len(set(unbroken)) == 4  # it is still falling


@ONE
def test_flags_typed_on_resume_reach_the_optimiser(script, saved):
    script.run("--resume", saved, "--total-timesteps", 96, "--learning-rate", 1e-12)
    assert saved_step(saved) == 96
    assert checkpoint(saved)["optimizer"]["param_groups"][0]["lr"] <= 1e-12


@ONE
def test_curves_do_not_double_back_after_a_lost_stretch(script, saved):
    old = (saved / "checkpoint.pt").read_bytes()
    assert script.run("--resume", saved, "--total-timesteps", 160).status == 0
    (saved / "checkpoint.pt").write_bytes(old)  # as if killed before its next checkpoint
    assert script.run("--resume", saved, "--total-timesteps", 96).status == 0
    steps = curve(saved, "charts/episodic_return")[0]
    assert steps == sorted(set(steps)) and len(steps) == 24


def test_a_resume_within_the_same_second_keeps_its_curve(run, monkeypatch):
    """Event files are read by name: the second, then the host and the process id as text."""
    clock = [float(int(time.time()))]
    monkeypatch.setattr(time, "time", lambda: clock[-1])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock[-1] + seconds))
    for host, steps in ("second-by-name", 64), ("first-by-name", 96):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        DQN.train_here(run, steps=steps)
    assert len(curve(run, "charts/episodic_return")[0]) == 24


@pytest.mark.parametrize(
    ("script", "name"),
    [*((s, "SIGTERM") for s in SCRIPTS), *((DQN, n) for n in ("SIGINT", "SIGHUP", "SIGUSR1"))],
    ids=str,
)
def test_a_stop_signal_saves_and_prints_a_command_that_resumes(script, tmp_path, name):
    stop = signal.Signals[name]
    run, log = tmp_path / "my run", tmp_path / "seeds.txt"
    process = start_forever(script, run, env={"GAME_SEED_LOG": str(log)}).wait_until(log.exists)
    time.sleep(0.5)
    os.killpg(process.pid, stop)
    assert process.wait().status == 128 + stop and "Traceback" not in process.stderr
    step = saved_step(run)
    result = strict_json((run / "result.json").read_text())
    assert step > 0 and (result["steps"], result["finished"]) == (step, False)
    python, *command = shlex.split(process.stderr.split("go on with: ")[1])
    assert python == "python"
    assert Process(*command, "--total-timesteps", step + 16).wait().result["steps"] == step + 16


@ONE
def test_a_second_ctrl_c_exits_at_once(script, run, tmp_path):
    stuck = tmp_path / "stuck"
    process = start_forever(script, run, game="Stuck", env={"GAME_STUCK": str(stuck)})
    process.wait_until(stuck.exists)
    os.kill(process.pid, signal.SIGINT)
    time.sleep(0.5)
    assert process.status is None
    os.kill(process.pid, signal.SIGINT)
    assert process.wait(10).status == 130 and "Traceback" not in process.stderr
    assert saved_step(run) == 0


@ONE
def test_kill_9_in_the_middle_of_a_save_leaves_a_checkpoint(script, run):
    process = start_forever(script, run, "--checkpoint-minutes", 0)
    process.wait_until(lambda: saved_step(run) > 16)
    while True:  # freeze it until it is caught writing
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(0.01)
        if (run / "checkpoint.tmp").exists():
            break
        os.kill(process.pid, signal.SIGCONT)
        process.wait_until((run / "checkpoint.tmp").exists)
    process.kill()
    step = saved_step(run)
    assert script.run("--resume", run, "--total-timesteps", step + 16).result["steps"] == step + 16


def test_max_minutes_stops_cleanly(script, run):
    result = script.train(run, "--max-minutes", 0.01, steps=FOREVER).result
    assert 0.6 <= result["seconds"] < 30 and result["eval_episodes"] == 2
    assert result["steps"] == saved_step(run) > 0 and result["finished"] is False


# ---- Other runs' weights ----


def test_init_from_starts_a_new_run_with_the_saved_policy(script, saved, run):
    before, old = contents(saved), checkpoint(saved)["agent"]
    flags = "--init-from", saved, "--run-dir", run, "--seed", 5, "--eval-episodes", 0, *NO_STEP
    assert script.run(*flags).result["steps"] == 0 and contents(saved) == before
    new, config = checkpoint(run), json.loads((run / "config.json").read_text())
    assert same(new["agent"], old) and same(new.get("target", old), old)
    assert config["env_id"] == script.game("Counter") and config["total_timesteps"] == FOREVER
    assert config["seed"] == 5 and config["gamma"] == script.args(*script.flags()).gamma


def test_kept_checkpoints_hold_the_weights_of_their_step_and_can_be_played(script, run, tmp_path):
    constant = ["--no-anneal-lr", *{TRPO: ["--no-anneal-kl"], DQN: ["--end-e", 1]}.get(script, [])]
    script.train(run, "--keep-checkpoints", "--checkpoint-minutes", 0, *constant, steps=32)
    script.train(tmp_path / "short", *constant, steps=16)
    kept = run / "checkpoints/16"
    assert same(checkpoint(kept)["agent"], checkpoint(tmp_path / "short")["agent"])
    assert "optimizer" not in checkpoint(kept) and saved_step(run / "checkpoints/32") == 32
    assert script.run("--evaluate", kept).result["steps"] == 16


# ---- Evaluation ----


def test_evaluate_repeats_the_closing_evaluation_and_changes_nothing(script, run):
    trained = script.train(run, "--eval-episodes", 20, game="Match").result
    before = contents(run)
    played = script.run("--evaluate", run, "--device", "cpu").result
    assert contents(run) == before
    assert (played["steps"], played["seconds"], played["eval_episodes"]) == (64, None, 20)
    assert played["eval_return_mean"] == trained["eval_return_mean"]


def test_evaluation_does_not_favour_short_episodes(script, saved, tmp_path):
    log = tmp_path / "seeds.txt"
    flags = ["--evaluate", saved, "--env-id", script.game("Dice"), "--eval-episodes", 19]
    result = script.run(*flags, env={"GAME_SEED_LOG": str(log)}).result
    lengths = [1 + 10 * np.random.default_rng(int(s)).integers(3) for s in log.read_text().split()]
    assert len(lengths) == result["eval_episodes"] == 19
    assert result["eval_returns"] == lengths
    assert result["eval_return_mean"] == pytest.approx(np.mean(lengths))
    assert result["eval_return_std"] == pytest.approx(np.std(lengths))


def test_evaluation_always_ends(script, run):
    result = script.train(run, "--eval-max-steps", 30, game="Endless", steps=16).result
    assert result["eval_return_mean"] == result["eval_length_mean"] == 30
    assert result["train_return_mean"] is None and result["eval_episodes_cut"] == 2


@ONE
def test_zero_episodes_skip_the_closing_evaluation_alone(script, run):
    result = script.train(run, "--eval-episodes", 0, steps=16).result
    assert (result["eval_episodes"], result["eval_return_mean"]) == (0, None)
    assert script.run("--evaluate", run).result["eval_episodes"] == 10


def test_a_video_that_cannot_be_drawn_is_refused_before_training(script, tmp_path):
    process = script.train(tmp_path / "run", "--capture-video", game="Blind")
    process.assert_refused("--capture-video", "no renderer")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("learner", [BDQ, TRPO], ids=str)
def test_a_mujoco_video_with_no_screen_is_refused_with_the_cure(learner, tmp_path):
    no_screen = {"MUJOCO_GL": "glfw", "DISPLAY": "", "WAYLAND_DISPLAY": "none"}
    flags = "--env-id", "Hopper-v5", "--capture-video"
    process = learner.train(tmp_path / "run", *flags, env=no_screen)
    assert process.status == 2 and "Traceback" not in process.stderr
    assert "MUJOCO_GL" in process.stderr.splitlines()[-1]  # after GLFW's own warnings
    assert not (tmp_path / "run").exists()


def test_capture_video_saves_one_episode(script, saved):
    assert script.run("--evaluate", saved, "--capture-video").status == 0
    (video,) = (saved / "videos").iterdir()
    with imageio.get_reader(video) as video_file:
        assert video_file.count_frames() == 5  # the first, and one after each step


@pytest.mark.cuda
def test_a_run_moves_between_the_cpu_and_a_gpu(script, saved):
    if script.name == "trpo_mpi":
        return script.run("--resume", saved, "--device", "cuda").assert_refused("--device")
    for device, steps in (("cuda", 160), ("cpu", 192)):
        flags = ["--resume", saved, "--device", device, "--total-timesteps", steps]
        assert script.run(*flags, launcher=[sys.executable]).result["steps"] == steps
        assert all(weights.is_cpu for weights in checkpoint(saved)["agent"].values())


# ---- Failures ----


def test_a_non_finite_number_stops_the_run_and_keeps_the_last_checkpoint(script, tmp_path):
    cases = [("InfiniteReward", [], "reward"), ("Counter", ["--learning-rate", 1e30], "")]
    if script.kind != "Image":  # bytes are always finite
        cases.append(("NanObservation", [], "observation"))
    for game, flags, culprit in cases:
        run = tmp_path / game
        process = script.train(run, "--checkpoint-minutes", 0, *flags, game=game, steps=400)
        assert process.status == 1 and "Traceback" not in process.stderr
        assert f"non-finite {culprit}" in process.stderr.splitlines()[-1]
        saved = checkpoint(run)
        assert saved["global_step"] < 400
        assert all(weights.isfinite().all() for weights in saved["agent"].values())


def test_a_bug_keeps_its_traceback(script, run):
    process = script.train(run, game="Buggy", steps=400)
    assert process.status == 1
    assert "Traceback" in process.stderr and "ZeroDivisionError" in process.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id CartPol-v1", ["--env-id", "Did you mean", "CartPole"]),
        ("--env-id no_such_module:Game-v0", ["--env-id", "no_such_module"]),
        ("--env-id tests.games:Unsuitable-v0", ["--env-id", "needs"]),
        ("--gamma 1.5", ["--gamma", "less than or equal to 1"]),
        ("--learning-rate nan", ["--learning-rate", "finite"]),
        ("--total-timesteps 0", ["--total-timesteps", "greater than or equal to 1"]),
        ("--seed -1", ["--seed"]),
        ("--device cuda:99", ["--device", "cpu"]),
        ("--preset nope", ["--preset", "one of"]),
        ("--resume nowhere", ["nowhere"]),
        ("--config nowhere.json", ["nowhere.json"]),
        ("{storage} 10000000000000", ["{storage}", "no room"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_short_message_and_no_run_directory(script, tmp_path, flags, words):
    flags, *words = (text.format(storage=script.storage) for text in (flags, *words))
    Call(script.module, *script.flags(), *flags.split(), cwd=tmp_path).assert_refused(*words)
    assert not list(tmp_path.iterdir())


@ONE
@pytest.mark.parametrize("damage", ["cut short", "newer format", "other network"])
def test_an_unreadable_checkpoint_is_refused_and_left_alone(script, saved, damage):
    path = saved / "checkpoint.pt"
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:1000])
    else:
        change = {"format_version": 99} if damage == "newer format" else {"agent": {}}
        torch.save(checkpoint(saved) | change, path)
    before = contents(saved)
    for action in ("--resume", "--evaluate"):
        script.run(action, saved).assert_refused(path)
    assert contents(saved) == before


@ONE
def test_only_one_place_can_be_given(script, saved, run):
    script.run("--resume", saved, "--run-dir", run).assert_refused("--resume", "--run-dir")


# ---- The process ----


@ONE
def test_a_run_follows_its_directory_when_that_is_renamed(script, run, tmp_path):
    process = start_forever(script, run, "--checkpoint-minutes", 0.002)
    process.wait_until(lambda: saved_step(run) > 0)
    moved = run.rename(tmp_path / "better name")
    step = saved_step(moved)
    process.wait_until(lambda: saved_step(moved) > step + 100)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait().status == 128 + signal.SIGTERM and "Traceback" not in process.stderr
    assert str(moved) in process.stderr.splitlines()[-1] and not run.exists()
    assert len(curve(moved, "charts/episodic_return")[0]) == saved_step(moved) // 4


def test_a_simulator_may_change_the_working_directory(script, tmp_path):
    flags = *script.flags(steps=16), "--env-id", f"tests.odd_games:Wanderer{script.kind}-v0"
    assert script.run(*flags, "--run-dir", "run", cwd=tmp_path).result["eval_returns"] == [10, 10]
    for action in "--resume", "--init-from", "--evaluate":
        assert script.run(action, "run", "--total-timesteps", 32, cwd=tmp_path).status == 0
    assert (
        saved_step(tmp_path / "run") == 32 and len(list(tmp_path.glob("runs/*/result.json"))) == 1
    )


def test_every_script_steps_its_environments_in_workers_with_the_same_result(script, tmp_path):
    for name, flag in ("here", "--no-async-envs"), ("workers", "--async-envs"):
        log = {"GAME_PID_LOG": str(tmp_path / f"{name}.txt")}
        process = script.train(tmp_path / name, flag, "--num-envs", 2, game="Match", env=log)
        assert process.status == 0, process.stderr
    assert len(set((tmp_path / "workers.txt").read_text().split())) == 3  # with the evaluation's
    assert same(checkpoint(tmp_path / "here")["agent"], checkpoint(tmp_path / "workers")["agent"])


@pytest.mark.slow
@pytest.mark.parametrize("script", [PPO, BDQ], ids=str)
def test_workers_can_be_spawned(script, run, tmp_path):
    program = tmp_path / "spawning.py"
    program.write_text(f"""
import multiprocessing, runpy
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    runpy.run_module("{script}", run_name="__main__", alter_sys=True)
""")
    flags = *script.flags(steps=16), "--async-envs", "--run-dir", run
    assert Process(program, *flags, launcher=[sys.executable]).wait().result["steps"] == 16
