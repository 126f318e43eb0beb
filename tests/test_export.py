"""`plainrl export` and `load_policy`, against each script's own evaluation."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

from plainrl import UserError, load_policy
from tests.scripts import BDQ, DQN, HIVE, PPO, ROOT, TRPO, Process, checkpoint

EPISODES = 12
TEAM = {"num_agents": 2, "episode_steps": 60}


def evaluation(script):
    """The seeds and returns of --evaluate, by the run's own script."""
    flags = "--evaluate", Path("run").absolute(), "--eval-episodes", EPISODES, "--device", "cpu"
    returns = Process(Path("run/script.py").absolute(), *flags).wait().result["eval_returns"]
    assert len(set(returns)) > 1  # or any policy would match
    extra = script.kind == "Image"  # their first seed is for sampling
    return script.module.derive_seeds(1, "evaluation", extra + EPISODES)[extra:], returns


def onnx_returns(seeds, kwargs):
    words = "-m", "tests.play_onnx", "run/policy.onnx", json.dumps(kwargs), *map(str, seeds)
    return json.loads(subprocess.check_output([sys.executable, *words]))


def play(policy, env, seed):
    obs, total, ended = env.reset(seed=seed)[0], 0, False
    while not ended:
        action = policy(obs)
        assert env.action_space.contains(action)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize(
    ("script", "env_id", "kwargs", "edit"),
    [
        (TRPO, "Pendulum-v1", {}, ("nn.Tanh()", "nn.Softsign()")),
        (BDQ, "Pendulum-v1", {"max_episode_steps": 30}, ("", "")),
        (DQN, "DirtFactory-v0", TEAM, ("", "")),
    ],
    ids=["an edited trpo_mpi", "bdq_bipedal", "a dqn_factory team"],
)
def test_whole_episodes_match_the_script_s_evaluation(plainrl, script, env_id, kwargs, edit):
    source = (ROOT / f"{script}.py").read_text()
    assert edit[0] in source
    (copy := Path("mine.py").absolute()).write_text(source.replace(*edit))
    flags = *script.flags(), "--env-id", env_id, "--env-kwargs", json.dumps(kwargs)
    flags += ("--precision", "bfloat16") if script is BDQ else ()  # the export is in float32
    assert Process(copy, *flags, "--run-dir", Path("run").absolute()).wait().result["finished"]
    copy.unlink()
    seeds, expected = evaluation(script)

    plainrl("export", "run")
    assert onnx_returns(seeds, kwargs) == pytest.approx(expected, rel=1e-4)
    state = torch.get_rng_state()
    policy, env = load_policy("run"), gym.make(env_id, **kwargs)
    assert torch.equal(state, torch.get_rng_state())
    assert [play(policy, env, seed) for seed in seeds] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="the observation is not of"):
        policy(np.zeros(1000))


@pytest.mark.parametrize("script", [PPO, HIVE], ids=str)
def test_a_policy_on_frames_samples_as_the_script_does(plainrl, script):
    assert script.train(Path("run").absolute(), "--env-id", "tests.games:Catch-v0").result
    # Weights so large that sampling is left no choice make whole episodes comparable.
    saved = checkpoint("run")
    saved["agent"]["actor.weight"] *= 1e7
    torch.save(saved, "run/checkpoint.pt")
    seeds, expected = evaluation(script)
    assert "frames" in plainrl("export", "run")
    assert onnx_returns(seeds, {}) == expected
    if script is HIVE:
        return

    chances = np.array([0.1, 0.3, 0.6])
    saved["agent"]["actor.weight"].zero_()
    saved["agent"]["actor.bias"].copy_(torch.tensor(chances).log())
    torch.save(saved, "run/checkpoint.pt")
    plainrl("export", "run", "--output", "new/odds.onnx")
    session = onnxruntime.InferenceSession("new/odds.onnx")
    assert "frames" in session.get_modelmeta().custom_metadata_map["expects"]
    frames = np.zeros((2000, *session.get_inputs()[0].shape[1:]), np.uint8)
    actions, log_probabilities = session.run(None, {"observation": frames})
    np.testing.assert_allclose(np.exp(log_probabilities[0]), chances, rtol=1e-5)
    np.testing.assert_allclose(np.bincount(actions) / 2000, chances, atol=0.06)  # over 5 sd
    policy = load_policy("run")
    assert {policy(frames[0]) for _ in range(100)} == {0, 1, 2}
    assert str(Path.cwd()).encode() not in Path("new/odds.onnx").read_bytes()


def test_a_run_of_the_first_release_loads_and_mistakes_get_one_line(plainrl):
    with zipfile.ZipFile(ROOT / "tests/fixtures/format_1/dqn_factory.zip") as archive:
        archive.extractall("old")
    assert [load_policy("old")(state) for state in np.eye(3)] == [0, 1, 0]  # it has learned Match

    config = json.loads(Path("old/config.json").read_text())
    Path("old/config.json").write_text(json.dumps(config | {"exp_name": "renamed"}))
    plainrl.refuses("export", "old", saying="--script")
    assert load_policy("old", ROOT / "dqn_factory.py")(np.eye(3)[1]) == 1
    plainrl.refuses("export", "old", "--script", "idea.py", saying="no saved_policy")
    plainrl.refuses("export", "old", "--script", ROOT / "ppo_atari.py", saying="unknown setting")
    plainrl.refuses("export", "old", "--output", "old/checkpoint.pt", saying=".onnx")
    with pytest.raises(UserError, match="not a run directory"):
        load_policy("nowhere")
