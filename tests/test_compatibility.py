"""What users stored with a release opens whole. The files in tests/fixtures are never made anew.

format_N/ has a run of each script. views.zip has runs, by the release that each name begins with,
on tasks that are shown otherwise today. Their outputs.json is what format 3's code computed from
the stored weights, whose large tensors were given a pattern, so that the archive is small.
"""

import json
import shutil
import subprocess
import sys
import zipfile
from hashlib import sha256

import numpy as np
import pytest
import torch
from gymnasium import spaces

from benchmarks import record
from environments.adapters import packing
from plainrl import UserError, load_policy, make_env
from plainrl.records.runs import read_runs
from tests.command import table_rows
from tests.scripts import (
    BDQ,
    DQN,
    HIVE,
    NO_STEP,
    PPO,
    ROOT,
    SAC,
    SCRIPTS,
    TRPO,
    VEC,
    Process,
    checkpoint,
    contents,
    curve,
    same,
)

FIXTURES = ROOT / "tests/fixtures"
VIEWS = sorted({name.split("/")[0] for name in zipfile.ZipFile(FIXTURES / "views.zip").namelist()})
EXPORTS = json.loads((FIXTURES / "format_3/exports.json").read_text())
SLOW = pytest.mark.slow
FIRST_FORMAT = {VEC: 4, SAC: 4}  # of the scripts that came after the first release


def released(*versions):
    return [(s, v) for s in SCRIPTS for v in versions if v >= FIRST_FORMAT.get(s, 1)]


def stored(*versions):
    return pytest.mark.parametrize(("script", "version"), released(*versions), ids=str)


def read(run, name):
    return json.loads((run / name).read_text())


def unpack(script, version, run):
    shutil.unpack_archive(FIXTURES / f"format_{version}/{script}.zip", run)
    return read(run, "result.json")


def unpack_view(name, run):
    """Returns its script."""
    run.mkdir()
    with zipfile.ZipFile(FIXTURES / "views.zip") as archive:
        for file in zipfile.Path(archive, f"{name}/").iterdir():
            (run / file.name).write_bytes(file.read_bytes())
    return next(s for s in SCRIPTS if s.name == read(run, "config.json")["exp_name"])


# ---- Whole runs ----


def flat_moments(state, name):
    return torch.cat([part[name].flatten() for part in state["optimizer"]["state"].values()])


def assert_nothing_is_lost(old, new):
    for part in "global_step", "recent_returns":
        assert new[part] == old[part]
    for part in {"agent", "target", "targets", "curiosity"} & old.keys():
        for name, tensor in old[part].items():
            if "_moments." not in name:  # the tests of outputs cover these
                torch.testing.assert_close(new[part][name], tensor, rtol=0, atol=2e-8)
    for name in "exp_avg", "exp_avg_sq":
        assert torch.equal(flat_moments(new, name), flat_moments(old, name))
    for key in {"epoch", "step", "samples", "gradients"} & old.get("swarm", {}).keys():
        assert same(new["swarm"][key], old["swarm"][key])
    for key in old.get("replay", {}).keys() - {"rows", "task"}:
        assert same(new["replay"][key], old["replay"][key])
    if "rows" in old.get("replay", {}):
        rows, names = old["replay"]["rows"], ("obs", "actions", "rewards", "next_obs")
        columns = [new["replay"][name].reshape(len(rows), -1) for name in names]
        assert torch.equal(torch.cat(columns, 1).float(), rows[:, :-1])


@stored(1, 2, 3, 4)
def test_a_stored_run_evaluates_and_resumes_whole(script, run, version):
    then, saved = unpack(script, version, run), checkpoint(run)
    files, steps = contents(run), then["steps"]
    assert saved["format_version"] == version

    if script is not HIVE:  # whose evaluation is PPO's, in a slow process
        played = script.run("--evaluate", run, "--device", "cpu").result
        assert played["eval_episodes"] == 20
        if script is not PPO:  # which samples its actions
            assert played["eval_return_mean"] == then["eval_return_mean"]
        result = script.run("--resume", run, "--device", "cpu").result
        assert result.items() >= then.items() and result["finished"]
        assert contents(run) == files | {"run.lock": b""}

    assert script.run("--resume", run, *NO_STEP).result["steps"] == steps
    assert checkpoint(run)["format_version"] == read(run, "config.json")["format_version"] == 4
    assert_nothing_is_lost(saved, checkpoint(run))
    config, old_config = read(run, "config.json"), json.loads(files["config.json"])
    assert config["gamma"] == 0.9 and not config.get("cuda_graphs")
    assert config["anneal_lr"] == old_config.get("anneal_lr", False)
    assert config.get("n_step", 1) == old_config.get("n_step", 1)

    before = checkpoint(run)
    more = script.run("--resume", run, "--max-minutes", "None", "--total-timesteps", steps + 16)
    assert more.result["finished"] and not same(checkpoint(run)["agent"], before["agent"])
    assert len(curve(run, "charts/episodic_return")[0]) == steps + 16


def test_trpo_s_moments_stay_with_the_critic(run):
    unpack(TRPO, 3, run)
    TRPO.run("--resume", run, *NO_STEP)
    saved = checkpoint(run)
    critic = [x for name, x in saved["agent"].items() if name.startswith("critic.")]
    trained = [saved["optimizer"]["weights"][i] for i in saved["optimizer"]["state"]]
    assert all(torch.equal(*pair) for pair in zip(trained, critic, strict=True))


@pytest.mark.parametrize("version", [2, 3])
def test_a_resume_keeps_all_that_the_id_in_w_and_b_is_made_from(run, version):
    def origin():
        first = read(run, "run.json")["invocations"][0]
        return sha256(json.dumps({k: x for k, x in first.items() if k != "settings"}).encode())

    unpack(DQN, version, run)
    before = origin().digest()
    DQN.run("--resume", run, *NO_STEP)
    assert len(read(run, "run.json")["invocations"]) == 2 and origin().digest() == before


def test_an_old_best_policy_keeps_its_place_until_it_is_beaten(run):
    unpack(BDQ, 3, run)
    best = checkpoint(run, "best.pt") | {"recent_returns": [5.0]}  # more than the game pays
    torch.save(best, run / "best.pt")
    result = BDQ.run("--resume", run, "--total-timesteps", 128, "--learning-rate", 0.1).result
    assert same(checkpoint(run, "best.pt"), best)
    assert result["steps"] == 128 and result["eval_return_mean"] == 0.55


# ---- What a run saw ----


def outputs(script, run):
    """For each step of an episode, what the network gives, and the return so far."""
    module, args = script.module, script.args("--evaluate", run, "--device", "cpu")
    envs = module.make_envs(args, 1, evaluation=True)
    agent = module.Agent(envs, args, torch.device("cpu"))
    module.load_agent(run, agent, envs, args)
    obs, rows = envs.reset(seed=[0])[0], []
    for _ in range(5):
        if script is PPO:
            numbers = torch.cat([x.ravel() for x in agent(torch.as_tensor(obs))])
        elif script is TRPO:
            numbers = agent.values(obs[None])
        else:
            numbers = agent(torch.as_tensor(obs))
        obs, *_, info = envs.step(np.zeros(1, int) if script is PPO else agent.act(obs).numpy())
        rows.append([*numbers.ravel().tolist(), info["episode"]["r"][0]])
    return np.array(rows)


@pytest.mark.parametrize("name", VIEWS)
def test_a_run_sees_what_it_was_trained_on_before_and_after_a_resume(name, run):
    script = unpack_view(name, run)
    then = pytest.approx(np.array(read(run, "outputs.json")), rel=1e-4, abs=1e-5)
    assert outputs(script, run) == then
    if script is not PPO and name[0] != "1":  # format 1 kept no returns, only their mean
        returns = script.run("--evaluate", run).result["eval_returns"]
        assert returns == pytest.approx(read(run, "result.json")["eval_returns"], rel=1e-5)

    assert script.run("--resume", run, *NO_STEP).result["steps"] == 48
    assert checkpoint(run)["format_version"] == 4
    if name not in ("3_grid", "3_normalized"):  # whose statistics have counted a reset: see below
        assert outputs(script, run) == then
    more = script.run("--resume", run, "--max-minutes", "None", "--total-timesteps", 64)
    assert more.result["steps"] == 64


def wrapper_state(run, name):
    return packing.unpack(checkpoint(run)["envs"]["copies"][0]["layers"][name])


def test_the_statistics_of_gymnasium_s_normalisers_go_on(run):
    unpack_view("3_normalized", run)
    (old,) = checkpoint(run)["envs"]["states"]
    DQN.run("--resume", run, *NO_STEP)
    assert wrapper_state(run, "NormalizeReward 1") == old["NormalizeReward 1"]
    count = wrapper_state(run, "NormalizeObservation 1")["count"]
    assert count == old["NormalizeObservation 1"]["count"] + 1


def test_a_grid_s_statistics_go_on_in_a_wrapper(run):
    unpack_view("3_grid", run)
    old_mean = checkpoint(run)["agent"]["obs_moments.mean"][0].numpy()  # of 12 stacks
    PPO.run("--resume", run, *NO_STEP)
    state = wrapper_state(run, "Codes 1")
    counted = 13 * state["mean"] - 12 * old_mean  # the first observation: codes from 0 to 11
    assert state["count"] == 13 and counted == pytest.approx(counted.round().clip(0, 11), abs=1e-3)


@pytest.mark.parametrize("name", ["1_clipped", "2_shown_mask", "3_wide", "3_picture"])
def test_fine_tuning_starts_from_the_old_policy(name, run, tmp_path):
    script = unpack_view(name, run)
    assert script.run("--init-from", run, "--run-dir", tmp_path / "new", *NO_STEP).status == 0
    then = np.array(read(run, "outputs.json"))
    assert outputs(script, tmp_path / "new") == pytest.approx(then, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", ["1_clipped", "2_wide", "2_loose", "3_method_mask"])
def test_a_run_that_saw_what_today_s_would_gets_no_wrapper(name, run):
    script = unpack_view(name, run)
    assert script.args("--evaluate", run).env_wrappers == ()


@pytest.mark.parametrize("name", ["2_method_mask", "2_shown_mask", "3_lost_mask"])
def test_a_new_run_from_an_old_config_obeys_masks_and_has_normalisers(name, run, tmp_path):
    unpack_view(name, run)
    assert min(read(run, "result.json")["eval_returns"]) < 0  # it was fined
    new = tmp_path / "new"
    assert (
        min(DQN.run("--config", run / "config.json", "--run-dir", new).result["eval_returns"]) > 0
    )
    assert min(checkpoint(new)["recent_returns"]) >= 0
    assert read(new, "config.json")["normalize_obs"]


def test_old_weights_do_not_play_against_the_mask_of_another_task(run, tmp_path):
    unpack_view("2_method_mask", run)
    (run / "config.json").write_text(json.dumps(read(run, "config.json") | {"env_id": "Plain-v0"}))
    flags = "--env-id", "tests.fixtures.games:OldMethod-v0", "--run-dir", tmp_path / "new"
    DQN.run("--init-from", run, *flags).assert_refused("cannot load")


@pytest.mark.parametrize("name", ["3_wide", "3_method_mask", "3_mirrored"])
def test_other_spaces_are_refused(name, run):
    script = unpack_view(name, run)
    history = (run / "run.json").read_text()
    (run / "run.json").write_text(history.replace("observations Box(", "observations Box(-"))
    script.run("--evaluate", run).assert_refused("was trained with", "--init-from")


# ---- The replay ----


@pytest.mark.parametrize(("name", "factor"), [("3_wide", 0.9), ("3_wide_levers", 1)])
def test_old_sums_give_the_targets_that_they_gave(name, factor, run):
    script = unpack_view(name, run)
    rows = checkpoint(run)["replay"]["rows"].numpy()
    script.run("--resume", run, *NO_STEP)
    replay = type("Replay", (), checkpoint(run)["replay"])
    for array in "rewards", "next_obs", "alive", "following":
        setattr(replay, array, getattr(replay, array).numpy())
    slots = np.arange(len(rows))
    rewards, last_obs, discounts = script.module.n_step_return(replay, slots, 3, 0.9)
    assert discounts == pytest.approx(factor * rows[:, -1])
    assert discounts.max() >= 0.9**3 - 1e-6 and discounts.min() == 0
    assert (last_obs.reshape(-1, 3) == rows[:, -4:-1]).all() and (rewards == rows[:, -5]).all()


@pytest.mark.parametrize("name", ["3_wide", "3_wide_levers"])
@pytest.mark.parametrize(
    ("flag", "value"), [("--gamma", 0.5), ("--n-step", 1), ("--env-kwargs", '{"pay": 2}')]
)
def test_a_resume_that_would_misread_the_replay_is_refused(name, flag, value, run):
    script = unpack_view(name, run)
    files = contents(run)
    script.run("--resume", run, flag, value, *NO_STEP).assert_refused(flag, "--init-from")
    assert contents(run) == files | {"run.lock": b""}


def test_single_steps_take_another_discount(run):
    unpack_view("2_wide", run)
    assert DQN.run("--resume", run, "--gamma", 0.5, "--n-step", 2, *NO_STEP).status == 0
    assert set(checkpoint(run)["replay"]["alive"].tolist()) == {0, 1}


# ---- Flags and files of settings ----


@stored(1, 2, 3, 4)
def test_every_released_flag_is_taken(script, version, run):
    unpack(script, version, run)
    config, words = read(run, "config.json"), []
    for gone in "env_format", "legacy_env", "format_version":
        config.pop(gone, None)
    config = {name: value for name, value in config.items() if value is not None}
    for name, value in config.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *(value if isinstance(value, list) else [value])]
    parsed = json.loads(json.dumps(vars(script.args(*words)), default=str))
    assert parsed.items() >= config.items()


def test_the_released_presets_are_there(script):
    atari = "eight-epochs fast quick"
    presets = {PPO: atari, HIVE: f"{atari} large-batch", BDQ: "tianshou paper quick"}
    presets |= {DQN: "plain thorough", TRPO: "mujoco run run-fast run-far"}
    presets |= {VEC: "mujoco", SAC: "paper"}
    for name in presets[script].split():
        assert script.args("--preset", name).preset == name


@stored(2, 3)
def test_the_winner_of_an_old_search_is_taken(script, version, run):
    unpack(script, version, run)
    left_out = "seed", "exp_name", "resume", "run_dir", "evaluate", "config", "preset", "device"
    best = {name: x for name, x in read(run, "config.json").items() if name not in left_out}
    (run.parent / "best.json").write_text(json.dumps(best))
    args = script.args("--config", run.parent / "best.json")
    assert (args.gamma, args.env_id, args.env_wrappers) == (0.9, best["env_id"], ())
    assert args.eval_max_steps is None


@pytest.mark.parametrize("others", [{}, {"env_format": 3}, {"resume": None, "run_dir": None}])
def test_a_typo_is_still_refused(others, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"gama": 0.5} | others))
    DQN.run("--config", tmp_path / "mine.json").assert_refused("unknown setting", "gama")


# ---- The plainrl command ----


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("script", [PPO, BDQ, TRPO, DQN], ids=str)
def test_an_old_run_s_policy_loads_with_today_s_script(script, version, run):
    unpack(script, version, run)
    policy = load_policy(run)
    env = policy.make_env()
    assert env.action_space.contains(policy(env.reset(seed=0)[0]))


@pytest.mark.parametrize("name", ["3_wide", "3_grid"])
def test_an_old_run_exports(name, run, plainrl):
    onnxruntime = pytest.importorskip("onnxruntime")
    unpack_view(name, run)
    plainrl("export", run)
    session = onnxruntime.InferenceSession(run / "policy.onnx")
    env = make_env(session.get_modelmeta().custom_metadata_map)
    (action,) = session.run(["action"], {"observation": env.reset(seed=0)[0][None]})
    assert env.action_space.contains(action[0])


@pytest.mark.parametrize("name", EXPORTS)
def test_an_old_export_gets_the_environment_that_it_got(name):
    then = EXPORTS[name]
    env = make_env(then["metadata"])
    seen, rewards = [env.reset(seed=0)[0]], []
    for _ in range(2):
        obs, reward, *_ = env.step(np.zeros(env.action_space.shape, env.action_space.dtype)[()])
        seen.append(obs)
        rewards.append(reward)
    rows = [spaces.flatten(env.observation_space, obs) for obs in seen]
    assert [x @ np.linspace(1, 2, len(x)) for x in rows] == pytest.approx(then["sums"])
    assert rewards == pytest.approx(then["rewards"])


def test_report_keeps_the_formats_apart(plainrl, tmp_path):
    for version in 1, 2, 3, 4:
        unpack(DQN, version, tmp_path / f"runs/{version}")
    assert len(table_rows(plainrl("report", "runs"))) == 4


def test_a_record_of_an_old_run_reads_as_the_run_does(run, tmp_path):
    unpack(DQN, 2, run)
    record.main(tmp_path / "record.json", [run], "a laptop")
    (direct, recorded), unreadable = read_runs([run, tmp_path / "record.json"])
    assert not unreadable and recorded.traits == direct.traits


def test_it_imports_without_torch():
    program = "import sys; sys.modules['torch'] = None; import plainrl.formats.frames"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


# ---- Copies of released scripts ----


def test_a_copy_of_a_script_of_this_format_goes_on_running(script, run):
    steps = unpack(script, 4, run)["steps"] + 16
    copy = Process(run / "script.py", "--resume", run, "--total-timesteps", steps).wait()
    assert copy.result["steps"] == steps


def edited_copy(script, version, folder):
    shutil.unpack_archive(FIXTURES / f"format_{version}/scripts.zip", folder / "release")
    source = (folder / f"release/{script}.py").read_text()
    (folder / "my_idea.py").write_text(source.replace("advantages.mean(-1,", "advantages.amax(-1,"))
    return folder / "my_idea.py"


@pytest.mark.parametrize(
    ("script", "version"),
    [pytest.param(*pair, marks=() if pair == (DQN, 3) else SLOW) for pair in released(2, 3)],
    ids=str,
)
def test_an_old_copy_runs_beside_its_release_s_folders(script, version, run, tmp_path, plainrl):
    copy = edited_copy(script, version, tmp_path)
    shutil.unpack_archive(FIXTURES / "format_3/folders.zip", tmp_path)
    steps = unpack(script, version, run)["steps"] + 16
    flags = "--resume", run, "--total-timesteps", steps, "--device", "cpu"
    assert Process(copy, *flags, launcher=[sys.executable]).wait().result["steps"] == steps
    assert checkpoint(run)["format_version"] == version
    assert len(table_rows(plainrl("report", run))) == 1


def test_an_old_copy_is_merged_onto_today_s_script_and_plays_its_runs(run, tmp_path):
    copy = edited_copy(DQN, 3, tmp_path)
    unpack(DQN, 3, run)
    shutil.copy(copy, run / "script.py")
    with pytest.raises(UserError, match=r"docs/formats\.md.*--script"):
        load_policy(run)

    merge = [
        "git",
        "merge-file",
        copy,
        tmp_path / "release/dqn_factory.py",
        ROOT / "dqn_factory.py",
    ]
    subprocess.run(merge, check=True)
    assert "advantages.amax(-1," in copy.read_text()
    assert load_policy(run, copy)(np.float32([1, 0, 0])) in (0, 1)
    assert Process(copy, "--resume", run, "--total-timesteps", 112).wait().result["steps"] == 112
