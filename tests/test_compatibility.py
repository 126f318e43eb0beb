"""Programs written against a release keep working, and its run directories keep opening.

The files in tests/fixtures are never made anew: see CONTRIBUTING.md.
"""

import json
import shutil
from operator import attrgetter

import pytest
import torch

from tests.scripts import (
    BDQ,
    DQN,
    HIVE,
    NO_STEP,
    PPO,
    ROOT,
    TRPO,
    Process,
    checkpoint,
    contents,
    curve,
    same,
)

SHARED = "Args PRESETS Run Run.log Run.writer UserError NonNegative train parse_args evaluate_saved"
SHARED += " make_envs Agent Agent.act set_learning_rate"
ATARI = "make_trunk Agent.inputs Agent.values Rollout.minibatch collect_rollout compute_gae"
ATARI += " estimate_advantages ppo_loss gradient_step update_agent"
DOCUMENTED = {
    PPO: ATARI,
    HIVE: f"{ATARI} Swarm.contribute Swarm.round Swarm.named_tensors",
    DQN: "dqn_loss Curiosity collect epsilon_at Replay.sample move_target",
    BDQ: "dueling_q bin_values n_step_return td_target td_loss collect Replay.prioritize",
    TRPO: "mlp Agent.inputs Batch collect estimate_advantages standardised_batch trpo_step ppo_loss"
    " value_loss all_mean shared_run limit_noise scheduled",
}
PRESETS = {PPO: "eight-epochs fast quick", BDQ: "tianshou paper quick", DQN: "plain thorough"}
PRESETS |= {HIVE: f"{PRESETS[PPO]} large-batch", TRPO: "mujoco run run-fast run-far"}


@pytest.fixture(params=[2, 3])
def release(request):
    """The formats whose scripts are kept."""
    return request.param


def unpack(script, version, directory):
    shutil.unpack_archive(ROOT / f"tests/fixtures/format_{version}/{script}.zip", directory)
    return json.loads((directory / "result.json").read_text())


def unpack_scripts(version, directory):
    shutil.unpack_archive(ROOT / f"tests/fixtures/format_{version}/scripts.zip", directory)


def test_the_names_and_presets_that_the_docs_have_shown_are_there(script):
    for name in f"{SHARED} {DOCUMENTED[script]}".split():
        assert attrgetter(name)(script.module) is not None
    for name in PRESETS[script].split():
        assert script.args("--preset", name) != script.args()


def test_every_released_flag_is_taken(script, release, tmp_path):
    unpack(script, release, tmp_path)
    config, words = json.loads((tmp_path / "config.json").read_text()), []
    for name, value in config.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", *(value if isinstance(value, list) else [value])]
    parsed = json.loads(json.dumps(vars(script.args(*words)), default=str))
    assert parsed.items() >= config.items()


def test_a_user_s_copy_of_a_released_script_trains_resumes_and_films(script, release, tmp_path):
    then = unpack(script, release, tmp_path)
    unpack_scripts(release, tmp_path)
    copy, more = tmp_path / f"{script}.py", then["steps"] + 16
    played = Process(
        tmp_path / "script.py", "--evaluate", tmp_path, "--device", "cpu", "--capture-video"
    ).wait()
    assert played.result["eval_returns"] == then["eval_returns"]
    resumed = Process(copy, "--resume", tmp_path, "--total-timesteps", more, "--device", "cpu")
    assert resumed.wait().result["steps"] == more
    assert len(curve(tmp_path, "charts/episodic_return")[0]) == more


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (PPO, "--env-id Pong"),
        (PPO, '--env-id Breakout --env-kwargs {"mode":0}'),
        (BDQ, "--env-id BipedalWalker-v3 --async-envs --eval-frequency 16"),
        (BDQ, "--env-id Pendulum-v1 --num-envs 1 --eval-frequency 16"),
        (TRPO, "--env-id LearningToRunFast-v0 --mirror-frames 4"),
        (DQN, "--env-id DirtFactory-v0 --num-agents 2"),
    ],
    ids=str,
)
def test_such_a_copy_still_has_its_real_tasks(script, release, tmp_path, flags):
    unpack_scripts(release, tmp_path)
    tiny = (flag for flag in script.flags(steps=32) if flag != "--no-anneal-lr")
    flags = *tiny, *flags.split(), "--eval-max-steps", 9
    process = Process(tmp_path / f"{script}.py", *flags, "--run-dir", tmp_path / "new").wait()
    assert (process.result["steps"], process.result["eval_length_mean"]) == (32, 9)


def as_in_format_1(script, state):
    """DQN kept its optimiser's moments in one vector."""
    moments = state["optimizer"]["state"]
    if script is DQN and len(moments) > 1:
        (step,) = {float(part["step"]) for part in moments.values()}
        names = "exp_avg", "exp_avg_sq"
        flat = {n: torch.cat([part[n].flatten() for part in moments.values()]) for n in names}
        moments = {0: flat | {"step": torch.tensor(step)}}
    state.get("swarm", {}).pop("identity", None), state.pop("envs", None)
    return state | {"optimizer": moments, "format_version": None}  # its groups are Args


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_evaluates_and_resumes_whole(script, tmp_path, version):
    then, saved = unpack(script, version, tmp_path), checkpoint(tmp_path)
    files, steps = contents(tmp_path), then["steps"]
    assert saved["format_version"] == version

    played = script.run("--evaluate", tmp_path, "--device", "cpu").result
    if script.kind != "Image":  # where actions are not sampled
        assert played["eval_return_mean"] == then["eval_return_mean"]
    assert played["eval_episodes"] == 20
    result = script.run("--resume", tmp_path, "--device", "cpu").result
    assert result.items() >= then.items() and result["finished"]
    assert contents(tmp_path) == files | {"run.lock": b""}

    assert script.run("--resume", tmp_path, *NO_STEP).status == 0
    assert checkpoint(tmp_path)["format_version"] == 3
    assert same(as_in_format_1(script, checkpoint(tmp_path)), as_in_format_1(script, saved))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["gamma"], config["legacy_env"]) == (0.9, version == 1)
    assert config["env_format"] == max(version, 2) and not config.get("cuda_graphs")
    assert config["anneal_lr"] == json.loads(files["config.json"]).get("anneal_lr", False)
    assert config.get("n_step", 1) == json.loads(files["config.json"]).get("n_step", 1)

    script.run("--resume", tmp_path, "--max-minutes", "None", "--total-timesteps", steps + 16)
    assert not same(checkpoint(tmp_path)["agent"], saved["agent"])
    assert len(curve(tmp_path, "charts/episodic_return")[0]) == steps + 16
