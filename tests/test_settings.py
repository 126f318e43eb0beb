"""Settings mean the same from flags, from a file and from Python."""

import dataclasses
import inspect
import json
import os
import re
import shutil
import sys
import time

import numpy as np
import pytest
import torch

from tests.scripts import BDQ, DQN, EACH, HIVE, PPO, TRPO, Call, checkpoint, same, saved_step


@pytest.fixture
def script():
    return BDQ


def test_later_settings_win(script, saved, tmp_path):
    preset, settings = next(iter(script.module.PRESETS.items()))
    name = next(name for name, value in settings.items() if type(value) in (int, float))
    value = settings[name]
    other, typed = (value + 1, value + 2) if type(value) is int else (0.25, 0.75)
    config = tmp_path / "mine.json"
    config.write_text(json.dumps({name: other, "seed": 7}))

    assert script.args("--resume", saved).total_timesteps == 64
    assert script.args("--resume", saved, "--config", config).seed == 7
    assert getattr(script.args("--config", config), name) == other
    assert getattr(script.args("--preset", preset, "--config", config), name) == value
    args = script.args(f"--{name}", typed, f"--preset={preset}", "--config", config)
    assert (getattr(args, name), args.seed) == (typed, 7)


def test_actions_and_places_are_never_restored(script, tmp_path):
    places = dict.fromkeys(["resume", "evaluate", "config", "preset", "run_dir"], "elsewhere")
    (tmp_path / "config.json").write_text(json.dumps(places | {"device": "cuda:7"}))
    args = script.args("--config", tmp_path / "config.json")
    assert "elsewhere" not in map(str, vars(args).values()) and args.device == "auto"


@EACH
def test_a_saved_config_repeats_the_run(script, finished, run):
    flags = ["--config", finished.dir / "config.json", "--run-dir", run, "--device", "cpu"]
    assert script.run(*flags).status == 0
    assert same(checkpoint(run), checkpoint(finished.dir))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_is_read_as_editors_save_it(script, tmp_path, encoding):
    text = '{\r\n\t"exp_name": "café",\r\n\t"gamma": 1\r\n}\r\n\r\n'
    (tmp_path / "mine.json").write_bytes(text.encode(encoding))
    args = script.args("--config", tmp_path / "mine.json")
    assert (args.exp_name, args.gamma) == ("café", 1)


@EACH
def test_help_is_grouped_and_explains_every_flag_with_the_everyday_ones_first(script):
    text = Call(script.module, "--help").stdout
    groups = re.findall(r"(?m)^\W*(\w.*) options\W*$", text)
    assert groups[0] == "Everyday" and len(groups) >= 4
    assert text.index("--env-id") < text.index("--resume") < text.index("--gamma")
    words = " ".join(re.sub("[│|]", " ", text).split())
    source = "".join(map(inspect.getsource, script.module.Args.__mro__[:-1]))
    for field in dataclasses.fields(script.module.Args):
        comment = re.search(rf"\n    {field.name}: .*  # (.*)", source)[1]
        assert f"--{field.name.replace('_', '-')}" in words and f"{comment} (default:" in words


@pytest.mark.parametrize(
    ("text", "word"),
    [('{"gama": 0.9}', "gama"), ("{seed: 1}", "line 1"), ("[]", "JSON")],
)
def test_a_bad_config_is_refused(script, tmp_path, text, word):
    (tmp_path / "mine.json").write_text(text)
    script.run("--config", "mine.json", cwd=tmp_path).assert_refused("mine.json", word)
    (tmp_path / "mine.json").write_text('{"seed": "one"}')
    script.run("--config", "mine.json", cwd=tmp_path).assert_refused("--seed")
    assert not (tmp_path / "runs").exists()


def test_help_prints_on_a_windows_console(script):
    process = script.run("--help", launcher=[sys.executable], env={"PYTHONIOENCODING": "cp1252"})
    assert process.status == 0, process.stderr


def test_a_preset_in_a_hand_written_config_applies_under_its_other_keys(script, tmp_path):
    preset, settings = next(iter(script.module.PRESETS.items()))
    number, *others = sorted(settings, key=lambda name: type(settings[name]) not in (int, float))
    own = 2 if type(settings[number]) is int else 0.25
    (tmp_path / "mine.json").write_text(json.dumps({"preset": preset, number: own}))
    args = script.args("--config", tmp_path / "mine.json")
    assert getattr(args, number) == own
    assert others and all(getattr(args, name) == settings[name] for name in others)
    (tmp_path / "mine.json").write_text('{"preset": ["nope"]}')
    with pytest.raises(script.module.UserError, match="one of"):
        script.args("--config", tmp_path / "mine.json")


def test_a_saved_config_s_preset_is_not_applied_again(script, saved):
    before = script.args("--config", saved / "config.json")
    config = json.loads((saved / "config.json").read_text())
    preset, settings = next(iter(script.module.PRESETS.items()))
    config = {name: value for name, value in config.items() if name not in settings}
    (saved / "config.json").write_text(json.dumps(config | {"preset": preset}))
    after = script.args("--config", saved / "config.json")
    assert after.seed == before.seed
    assert any(getattr(after, name) != value for name, value in settings.items())


def test_what_is_plainly_meant_is_taken(script, tmp_path):
    (tmp_path / "mine.json").write_text('{"total_timesteps": 1e6}')
    for args in (
        script.args("--total-timesteps", "1e6"),
        script.args("--total-timesteps", "1_000_000"),
        script.args("--config", tmp_path / "mine.json"),
        script.module.Args(total_timesteps=1e6),
    ):
        assert repr(args.total_timesteps) == "1000000"
    args = script.module.Args(seed=np.int64(3), gamma=np.float32(0.5), run_dir=tmp_path)
    assert json.dumps([args.seed, args.gamma]) == "[3, 0.5]" and args.run_dir == tmp_path
    assert script.args("--seed", 2**63 - 1).seed == 2**63 - 1
    assert hash(args) == hash(dataclasses.replace(args))


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 1.5},
        {"seed": "one"},
        {"gamma": None},
        {"capture_video": "maybe"},
        {"learning_rate": float("inf")},
        {"env_wrappers": "a:B"},
        {"env_kwargs": {"size": len}},
        {"env_kwargs": {"size": float("nan")}},
        {"num_threads": 10**9},
        {"eval_episodes": 10**12},
        {"gama": 0.9},
    ],
    ids=str,
)
def test_python_s_settings_are_checked_as_flags_are(script, settings):
    with pytest.raises(script.module.UserError, match=next(iter(settings)).replace("_", "-")):
        script.module.Args(**settings)


def test_a_choice_is_checked():
    with pytest.raises(TRPO.module.UserError, match="'trpo' or 'ppo'"):
        TRPO.module.Args(agent="TRPO")
    with pytest.raises(PPO.module.UserError, match="float32"):
        PPO.module.Args(precision="half")


@EACH
def test_resuming_from_python_keeps_the_saved_settings(script, saved):
    before = json.loads((saved / "config.json").read_text())
    script.module.train(script.module.Args(resume=saved, total_timesteps=96, device="cpu"))
    after = json.loads((saved / "config.json").read_text())
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {"resume", "total_timesteps"} and saved_step(saved) == 96


@pytest.mark.parametrize("depth", [400, 100_000])
def test_deeply_nested_json_gets_one_line(script, tmp_path, depth):
    nested = "[" * depth + "]" * depth
    for text in (f'{{"seed": {nested}}}', f'{{"env_kwargs": {{"a": {nested}}}}}'):
        (tmp_path / "deep.json").write_text(text)
        with pytest.raises(script.module.UserError, match=r"^.{1,500}$"):
            script.args("--config", tmp_path / "deep.json")
    with pytest.raises(script.module.UserError, match=r"^.{1,500}$"):
        script.args("--env-kwargs", f'{{"a": {nested}}}')


@EACH
def test_absurd_sizes_get_one_line_quickly(script, tmp_path):
    huge = {
        "Image": ["--num-envs 100000 --num-steps 1e12", "--num-envs 1e12"],
        "Box": ["--num-envs 1e12", "--total-timesteps 1e400"],
        "Discrete": ["--env-id DirtFactory-v0 --frame-stack 1e12", "--trunk-sizes 1e5 1e5 1e5"],
    }[script.kind]
    for flags in huge:
        started = time.monotonic()
        Call(script.module, *script.flags(), *flags.split(), cwd=tmp_path).assert_refused()
        assert time.monotonic() - started < 60 and not list(tmp_path.iterdir())


def test_a_preset_and_a_config_apply_from_python_too(tmp_path):
    (tmp_path / "mine.json").write_text('{"gamma": 0.5}')
    settings = dict(preset="plain", config=tmp_path / "mine.json", dueling=True, batch_size=8)
    args, _ = DQN.module.set_up(DQN.module.Args(**settings))
    assert (args.gamma, args.munchausen, args.batch_size) == (0.5, False, 8)


def test_auto_resume_needs_a_directory(script):
    script.run("--auto-resume").assert_refused("--auto-resume", "--run-dir")


# ---- What a stranger's run must not bring along ----

PRIVATE = dict(track=True, wandb_entity="theirs", wandb_project_name="theirs", log_dir="theirs")
PRIVATE |= dict(max_minutes=1.0, exp_name="theirs", host_maddrs=["/ip4/127.0.0.2/tcp/4001"])
PRIVATE |= dict(announce_maddrs=["/ip4/127.0.0.2/tcp/4001"], client_mode=True)


def test_where_results_go_and_who_may_connect_come_only_from_the_user(tmp_path):
    def taken(*flags):
        args = json.loads(json.dumps(vars(HIVE.args(*flags)), default=str))
        assert args["gamma"] == 0.5
        return {name for name, value in PRIVATE.items() if args[name] == value}

    config = json.loads(json.dumps(vars(HIVE.args("--gamma", 0.5)), default=str)) | PRIVATE
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.json").write_text(json.dumps(PRIVATE | {"gamma": 0.5}))
    assert taken("--config", tmp_path / "config.json") == taken("--evaluate", tmp_path) == set()
    assert taken("--resume", tmp_path) == taken("--config", tmp_path / "mine.json") == set(PRIVATE)


@pytest.mark.parametrize("action", ["--evaluate", "--resume", "--init-from"])
@pytest.mark.parametrize(
    "setting",
    [{"env_id": "downloaded.run.trap:Game-v0"}, {"env_wrappers": ["downloaded.run.trap.wrap"]}],
    ids=str,
)
def test_a_run_imports_nothing_from_inside_itself(
    script, finished, tmp_path, monkeypatch, action, setting
):
    run = shutil.copytree(finished.dir, tmp_path / "downloaded/run")
    for module in "__init__.py", "trap.py":
        (run / module).write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | setting))
    monkeypatch.syspath_prepend(tmp_path)
    script.run(action, run, cwd=tmp_path).assert_refused("would import from inside")
    assert not (tmp_path / "sprung").exists()


def test_evaluate_films_only_when_it_is_asked_to(script, run):
    script.train_here(run, "--capture-video")
    shutil.rmtree(run / "videos")
    assert script.run("--evaluate", run).status == 0 and not (run / "videos").exists()
    (run / "videos").touch()  # so that it cannot be written, even by root
    script.run("--evaluate", run, "--capture-video").assert_refused("--capture-video")


# ---- The machine ----


def test_auto_takes_a_gpu_only_if_it_works_and_helps_and_says_why_not(monkeypatch, capsys):
    def ones(*size, device=None):
        if device != "cpu":
            raise RuntimeError("no kernel image is available\nand much more")
        return torch.zeros(*size)

    monkeypatch.setattr(torch, "ones", ones)
    for script, why in (PPO, "no kernel image is available; see"), (DQN, "the network is small"):
        assert script.module.set_up(script.args("--num-threads", 1))[1].type == "cpu"
        assert re.fullmatch(
            rf"device cpu, .*threads 1 \(no GPU: {why}.*\)\n", capsys.readouterr().err
        )
    PPO.run("--device", "cuda").assert_refused("--device cuda", "no kernel image")


@pytest.mark.parametrize(("script", "hidden"), [(TRPO, True), (DQN, True), (PPO, False)], ids=str)
def test_a_run_that_chooses_the_cpu_hides_the_gpus(script, hidden, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(script.module, "train", lambda _: os.environ["CUDA_VISIBLE_DEVICES"])
    assert script.run().result == ("" if hidden else "0")
