"""Settings mean the same from flags, from a file and from Python."""

import dataclasses
import inspect
import json
import os
import random
import re
import shutil
import signal
import time
from collections import ChainMap
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.scripts import (
    BDQ,
    DQN,
    EACH,
    HIVE,
    PPO,
    SAC,
    SCRIPTS,
    TRPO,
    Call,
    checkpoint,
    same,
    saved_step,
)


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
    places = dict.fromkeys(["resume", "evaluate", "config", "run_dir"], "elsewhere")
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
def test_help_explains_every_flag(script):
    words = " ".join(re.sub("[│|]", " ", Call(script.module, "--help").stdout).split())
    source = "".join(map(inspect.getsource, script.module.Args.__mro__[:-1]))
    for field in dataclasses.fields(script.module.Args):
        beside = re.search(rf"\n    {field.name}: .*  # (.*)", source)
        comment = beside or re.search(rf"# (.*)\n    {field.name}: ", source)
        assert f"--{field.name.replace('_', '-')}" in words and f"{comment[1]} (default:" in words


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


@EACH
def test_help_prints_on_a_windows_console(script):
    words = re.sub("[─-╿]", "", Call(script.module, "--help").stdout)  # tyro sees to its own boxes
    assert "--gamma" in words and words.encode("cp1252")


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
        "Image": ["--num-envs 100000 --num-steps 1e12", "--num-envs 4096 --num-steps 1e6"],
        "Box": ["--num-envs 1e12", "--total-timesteps 1e400"],
        "Discrete": ["--env-id DirtFactory-v0 --frame-stack 1e12", "--trunk-sizes 1e5 1e5 1e5"],
    }[script.kind]
    huge += {TRPO: ["--num-envs 4096 --num-steps 1e6"], DQN: ["--num-agents 1e6"]}.get(script, [])
    for flags in huge:
        started = time.monotonic()
        Call(script.module, *script.flags(), *flags.split(), cwd=tmp_path).assert_refused()
        assert time.monotonic() - started < 15 and not list(tmp_path.iterdir())


def test_what_is_given_from_python_wins_even_at_its_default(tmp_path):
    (tmp_path / "mine.json").write_text('{"gamma": 0.5, "seed": 7}')
    args = PPO.module.Args(preset="quick", config=tmp_path / "mine.json", clip_coef=0.1, seed=1)
    assert (args.clip_coef, args.seed, args.gamma, args.network) == (0.1, 1, 0.5, "small")
    assert dataclasses.replace(args, num_envs=8).num_envs == 8


@EACH
@pytest.mark.parametrize("seed", range(8))
def test_later_wins_key_by_key_wherever_the_sources_meet(script, saved, tmp_path, seed):
    """Draws which sources there are and what each says, for the command line and for Python."""
    rng, defaults = random.Random(seed), script.module.Args(env_id=script.game("Counter"))
    choices = {name: [getattr(defaults, name)] for name in ("gamma", "seed", "learning_rate")}
    choices["gamma"] += [0.3, 0.4]
    choices["seed"] += [5, 6]
    choices["learning_rate"] += [0.01, 0.02]
    choices["anneal_lr"] = [True, False]

    def some():
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}

    stored = json.loads((saved / "config.json").read_text()) | some()
    (saved / "config.json").write_text(json.dumps(stored))
    layers, given = [stored], {rng.choice(["resume", "evaluate", "init_from"]): saved}
    if rng.random() < 0.6:
        layers.append(some())
        given["config"] = tmp_path / "mine.json"
        given["config"].write_text(json.dumps(layers[-1]))
    if rng.random() < 0.6:
        given["preset"] = rng.choice(sorted(script.module.PRESETS))
        layers.append(script.module.PRESETS[given["preset"]])
    given |= some() | {"buffer_size": 999} if script in (BDQ, DQN, SAC) else some()
    expected = ChainMap(given, *reversed(layers))

    flags = [f"--{name}={x}" for name, x in given.items() if not isinstance(x, bool)]
    flags += [f"--{'' if x else 'no-'}{name}" for name, x in given.items() if isinstance(x, bool)]
    typed = script.args(*flags)
    assert typed == script.module.Args(**given)
    for name in [*choices, "total_timesteps", "env_id"]:
        assert getattr(typed, name) == expected[name]


def test_keywords_merge_on_one_id_and_replace_on_another(script, run):
    flags = "--env-id", "tests.odd_games:StagedBox-v0", "--env-kwargs", '{"bonus": 5, "start": 2}'
    script.train_here(run, *flags, steps=2)
    more = "--evaluate", run, "--env-kwargs", '{"split": "test", "start": 3}'
    assert script.args(*more).env_kwargs == {"bonus": 5, "start": 3, "split": "test"}
    assert script.args(*more, "--env-id", "Other-v0").env_kwargs == {"split": "test", "start": 3}


def test_the_defaults_follow_the_task_and_give_way_to_all_else():
    for script, other, name, usual in (
        (PPO, "tests.games:Catch-v0", "clip_rewards", True),
        (DQN, "CartPole-v1", "munchausen", True),
    ):
        assert getattr(script.module.Args(), name) is usual
        assert getattr(script.module.Args(env_id=other), name) is not usual
        assert getattr(script.module.Args(env_id=other, **{name: usual}), name) is usual


@pytest.mark.parametrize(
    ("script", "preset", "width"), [(DQN, "thorough", 98), (TRPO, "run-far", 70)], ids=str
)
def test_your_own_wrappers_take_nothing_from_a_preset(script, preset, width):
    args = script.args("--preset", preset, "--env-wrappers", "tests.odd_games:Double")
    with closing(script.module.make_envs(args, 1)) as envs:
        agent = script.module.Agent(envs, args, torch.device("cpu"))
        assert agent.obs_normalizer.mean.shape == (width,)
        assert envs.copies[0].env.get_wrapper_attr("reward")(1) == 2


def test_no_preset_has_wrappers():
    assert not any("env_wrappers" in x for s in SCRIPTS for x in s.module.PRESETS.values())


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
    config["format_version"] = 4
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


def test_a_gpu_that_is_there_but_fails_stops_the_run(monkeypatch, tmp_path):
    def ones(*size, device=None):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    PPO.run(cwd=tmp_path).assert_refused("--device cpu", "no kernel image")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("script", [PPO, BDQ, TRPO, DQN], ids=str)
def test_nothing_that_a_run_sets_outlasts_it(script, run):
    def process():
        generators = random.getstate(), np.random.get_state()[1].tolist()
        handlers = [signal.getsignal(stop) for stop in (signal.SIGINT, signal.SIGTERM)]
        state = torch.get_rng_state().tolist(), torch.get_num_threads(), os.getcwd()
        return generators, handlers, state, os.environ.get("CUDA_VISIBLE_DEVICES")

    args = script.args(*script.flags(steps=16), "--num-threads", 2, "--run-dir", run)
    before = process()
    script.module.train(args)
    assert process() == before
