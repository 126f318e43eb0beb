"""Every run says which code and settings made it, and a seed reaches every generator."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from wandb.proto.wandb_internal_pb2 import Record

from tests.scripts import BDQ, DQN, ONE, PPO, ROOT, TRPO, Process, contents, curve, events


def invocations(run):
    return json.loads((run / "run.json").read_text())["invocations"]


def test_the_run_keeps_its_script_and_each_invocation(script, saved):
    source = (ROOT / f"{script}.py").read_bytes()
    assert (saved / "script.py").read_bytes() == source
    flags = "--resume", saved, "--total-timesteps", 96, "--device", "cpu"
    process = script.start(*flags).wait()
    first, second = invocations(saved)
    assert shlex.split(second["command"])[1:3] == ["--resume", str(saved)]
    assert (first["first_step"], second["first_step"]) == (0, 64) and first["time"] < second["time"]
    assert second["script_sha256"] == hashlib.sha256(source).hexdigest()
    assert [call["settings"]["total_timesteps"] for call in (first, second)] == [64, 96]
    assert {"tests.games", "common.atari" if "atari" in script.name else "environments"} <= first[
        "code"
    ].keys()
    assert not {"torch", "json", "__main__"} & first["code"].keys()
    assert (second["device"], second["ranks"]) == ("cpu", 1)
    notices = [line for line in process.stderr.splitlines() if line.startswith("notice")]
    assert notices == ["notice: --total-timesteps was 64, now 96"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_precision_is_the_one_in_use(run, monkeypatch, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": "bf" in precision})
    PPO.train_here(run, steps=16)
    assert invocations(run)[0]["precision"] == precision


def test_the_commit_and_the_state_of_the_tree_are_recorded(tmp_path):
    def git(*words):
        identity = "-c", "user.name=plainrl", "-c", "user.email=", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *identity, *words], cwd=idea.parent, text=True)

    def recorded(name):
        assert Process(idea, *DQN.flags(steps=1), "--run-dir", tmp_path / name).wait().status == 0
        return [invocations(tmp_path / name)[0][key] for key in ("git_commit", "git_dirty")]

    idea = tmp_path / "code/idea.py"
    idea.parent.mkdir()
    shutil.copy(ROOT / f"{DQN}.py", idea)
    assert recorded("no repository") == [None, None]
    git("init", "-q"), git("add", "."), git("commit", "-qm", "copy")
    commit = git("rev-parse", "HEAD").strip()
    assert recorded("clean") == [commit, False]
    idea.write_text(idea.read_text() + "\n")
    assert recorded("dirty") == [commit, True]


@ONE
def test_an_edited_script_gets_a_notice_and_the_run_keeps_both(script, saved, tmp_path):
    original, idea = (saved / "script.py").read_bytes(), tmp_path / "idea.py"
    idea.write_bytes(original + b"# an edit\n")
    process = Process(idea, "--evaluate", saved, "--gamma", 0.5).wait()
    assert process.status == 0 and "--gamma was 0.99" in process.stderr
    assert "this script differs" in process.stderr
    stored = Process(saved / "script.py", "--evaluate", saved).wait()
    assert stored.result["eval_return_mean"] == 10 and "notice" not in stored.stderr

    assert "differs" in Process(idea, "--resume", saved, "--total-timesteps", 80).wait().stderr
    earlier = saved / f"script-{invocations(saved)[0]['script_sha256'][:8]}.py"
    assert (saved / "script.py").read_bytes() == idea.read_bytes()
    assert earlier.read_bytes() == original


@ONE
def test_a_setting_that_only_the_run_s_script_has_points_to_that_script(script, saved):
    config = json.loads((saved / "config.json").read_text())
    (saved / "config.json").write_text(json.dumps(config | {"rnd_coef": 0.1}))
    script.run("--evaluate", saved).assert_refused("rnd_coef", "script.py")


def test_an_edited_level_gets_a_notice_and_no_resume(run, tmp_path):
    level = tmp_path / "hall.txt"
    level.write_text(".....\n")
    flags = "--env-id", "DirtFactory-v0", "--level", level, "--episode-steps", 8
    DQN.train_here(run, *flags, steps=16)
    assert "notice" not in DQN.run("--evaluate", run).stderr
    level.write_text("..#..\n")
    assert "--level has changed" in DQN.run("--evaluate", run).stderr
    DQN.run("--resume", run, "--total-timesteps", 32).assert_refused("level", "--init-from")


def test_an_edited_module_and_a_file_that_a_keyword_names_get_notices(run, tmp_path):
    def evaluation():
        return TRPO.start("--evaluate", run, env=path).wait().stderr

    path, prices = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}, tmp_path / "prices.csv"
    module = """
import gymnasium, tests.games
gymnasium.register("Shop-v0", lambda data: tests.games.Counter("Box"))
"""
    (tmp_path / "shop.py").write_text(module), prices.write_text("1")
    kwargs = json.dumps({"data": [{"file": str(prices)}]})
    flags = "--env-id", "shop:Shop-v0", "--env-kwargs", kwargs
    assert TRPO.train(run, *flags, env=path).status == 0 and "notice" not in evaluation()
    (tmp_path / "shop.py").write_text(module + "# an edit"), prices.write_text("2")
    notices = evaluation()
    assert "code of shop has changed" in notices and "--env-kwargs has changed" in notices


@pytest.mark.parametrize("script", [BDQ, DQN], ids=str)
def test_a_q_learner_does_not_resume_on_another_task_but_can_start_from_it(script, run, tmp_path):
    script.train_here(run, "--env-id", f"tests.odd_games:Wages{script.kind}-v0")
    before, other = contents(run), ("--env-kwargs", '{"wage": 1}', "--total-timesteps", 96)
    script.run("--resume", run, *other).assert_refused("--env-kwargs", "--init-from")
    assert contents(run) == before
    flags = "--init-from", run, "--run-dir", tmp_path / "new", "--eval-episodes", 1
    assert script.run(*flags, *other).result["eval_return_mean"] == 4


def test_secrets_reach_neither_tensorboard_nor_wandb_and_a_crash_is_no_success(run, tmp_path):
    home = {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    kwargs = {"api_keys": ["swordfish"], "login": "swordfish", "jwt": "swordfish"}
    kwargs |= {"server": {"dial": "Host=db;Pwd=swordfish", "port": 77}}
    flags = "--env-id", "tests.odd_games:OnlineDiscrete-v0", "--env-kwargs", json.dumps(kwargs)
    assert "ZeroDivisionError" in DQN.train(run, *flags, "--track", env=home).stderr
    shared = [
        *run.glob("events*"),
        run / "checkpoint.pt",
        *(p for p in tmp_path.glob("wandb/offline-*/**/*") if p.is_file()),
    ]
    leaks = [
        path for path in shared if b"swordfish" in path.read_bytes() and "debug" not in path.name
    ]
    assert len(shared) > 1 and not leaks
    (text,) = events(run).Tensors("hyperparameters/text_summary")
    assert b'"port": 77' in text.tensor_proto.string_val[0]
    records = [r for path in tmp_path.glob("wandb/offline-*/*.wandb") for r in wandb_records(path)]
    assert [r.exit.exit_code for r in records if r.HasField("exit")] == [1]


def wandb_records(path):
    """The records of an offline run's file: blocks of 32 KiB, with pieces that have a header."""
    data, place, record = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if 2**15 - place % 2**15 < 7:
            place += 2**15 - place % 2**15
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record += data[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


@ONE
def test_a_tracked_run_goes_on_as_the_same_wandb_run(script, run, tmp_path):
    home = {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    flags = "--track", "--wandb-project-name", "mine", "--wandb-entity", "us"
    assert script.train(run, *flags, steps=32, env=home).status == 0
    assert script.run("--resume", run, "--total-timesteps", 64, env=home).status == 0
    records = [r for path in tmp_path.glob("wandb/offline-*/*.wandb") for r in wandb_records(path)]
    starts = [(r.run.run_id, r.run.project, r.run.entity) for r in records if r.HasField("run")]
    assert len(starts) == 2 and starts[0] == starts[1] and starts[0][1:] == ("mine", "us")
    rows = [{i.key or i.nested_key[0]: i.value_json for i in r.history.item} for r in records]
    steps = [int(row["global_step"]) for row in rows if "charts/episodic_return" in row]
    assert sorted(steps) == curve(run, "charts/episodic_return")[0]


def test_a_seed_fixes_the_global_generators_too(script, tmp_path):
    def returns(name, seed):
        result = script.train_here(tmp_path / name, "--seed", seed, game="GlobalDice", steps=16)
        return curve(tmp_path / name, "charts/episodic_return")[1] + result["eval_returns"]

    first = returns("a", 1)
    assert first == returns("b", 1) and not set(first) & set(returns("c", 2))
    assert script.run("--evaluate", tmp_path / "a").result["eval_returns"] == first[-2:]


@pytest.mark.slow
def test_worker_processes_draw_repeatably_and_each_differently(tmp_path):
    def returns(*flags):
        process = BDQ.run(*flags, launcher=[sys.executable])
        return curve(process.result["run_dir"], "charts/episodic_return")[1]

    flags = *BDQ.flags("GlobalDice", 16), "--async-envs", "--run-dir"
    first = returns(*flags, tmp_path / "a")
    assert first == returns(*flags, tmp_path / "b")
    assert len(set(returns("--resume", tmp_path / "a", "--total-timesteps", 32))) == 32


def test_no_checkpoint_or_notice_holds_the_text_of_a_keyword(script, run):
    flags = "--env-id", f"tests.odd_games:Staged{script.kind}-v0", "--keep-checkpoints"
    script.train_here(run, *flags, "--env-kwargs", '{"split": "swordfish"}', steps=16)
    files = [*run.glob("**/*.pt"), *run.glob("events*")]
    assert len(files) >= 4 and not any(b"swordfish" in path.read_bytes() for path in files)
    notices = script.run("--evaluate", run, "--env-kwargs", '{"split": "tuna"}').stderr
    assert "--env-kwargs" in notices and "swordfish" not in notices and "tuna" not in notices


def test_a_change_of_precision_gets_a_notice(run):
    PPO.train_here(run, "--precision", "float32", steps=16)
    stderr = PPO.run("--resume", run, "--total-timesteps", 32, "--precision", "bfloat16").stderr
    assert "precision was float32, now bfloat16" in stderr


def test_a_seed_fixes_the_generators_of_the_spaces(script, tmp_path):
    def returns(name, seed):
        flags = "--env-id", f"tests.odd_games:Opponent{script.kind}-v0", "--seed", seed
        result = script.train_here(tmp_path / name, *flags, steps=16)
        return curve(tmp_path / name, "charts/episodic_return")[1] + result["eval_returns"]

    first = returns("a", 1)
    assert first == returns("b", 1) and len(set(first + returns("c", 2))) == 2 * len(first)
