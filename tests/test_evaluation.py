"""An evaluation tells the truth, and leaves training alone."""

import itertools
import json
import re

import imageio.v2 as imageio
import pytest
import torch

from tests.odd_games import Unfixable
from tests.scripts import DQN, PPO, SAC, TRPO, VEC, checkpoint, curve, same


def test_one_instance_plays_all_episodes_and_skips_no_level(script, run):
    result = script.train_here(
        run,
        "--env-id",
        f"tests.odd_games:Playlist{script.kind}-v0",
        "--eval-episodes",
        10,
        steps=16,
    )
    assert result["eval_returns"] == list(range(10))


@pytest.mark.parametrize(("limit", "length", "cut"), [(27_100, 27_100, 0), (None, 27_000, 1)])
def test_an_environment_s_own_time_limit_wins(run, capsys, limit, length, cut):
    kwargs = json.dumps({"max_episode_steps": limit})
    result = DQN.train_here(run, "--env-kwargs", kwargs, "--eval-episodes", 1, game="Endless")
    assert (result["eval_return_mean"], result["eval_episodes_cut"]) == (length, cut)
    assert ("cut off 1 episodes" in capsys.readouterr().err) == bool(cut)


def test_a_long_evaluation_shows_its_progress(run, monkeypatch, capsys):
    clock = itertools.count(step=40)
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    DQN.train_here(run, "--eval-max-steps", 100, game="Endless", steps=1)
    assert re.search(r"evaluating.*1/2", capsys.readouterr().err)


def test_evaluating_in_the_loop_changes_nothing(script, run, tmp_path, monkeypatch):
    def log_and_evaluate(run, scalars):
        log(run, scalars)
        scores.append(script.module.evaluate(run.parts()["agent"], own, run.args))

    own = script.module.make_envs(script.args(*script.flags("GlobalDice")), 1, evaluation=True)
    scores, log = [], script.module.Run.log
    script.train_here(tmp_path / "plain", "--eval-episodes", 0, game="GlobalDice")
    monkeypatch.setattr(script.module.Run, "log", log_and_evaluate)
    script.train_here(run, game="GlobalDice")
    assert same(checkpoint(run)["agent"], checkpoint(tmp_path / "plain")["agent"])
    assert len(scores) >= 4 and all(len(outcomes) == 2 for outcomes in scores)


@pytest.mark.parametrize("script", [PPO, VEC, SAC, TRPO], ids=str)
def test_a_flag_chooses_sampled_or_likeliest_actions(script, run):
    script.train_here(run, "--env-id", script.game("Side"), "--learning-rate", 1e-9, steps=16)
    scores = {}
    for kind in "sampled", "likeliest":
        flags = "--evaluate", run, "--eval-actions", kind, "--eval-episodes", 30
        scores[kind] = set(script.run(*flags).result["eval_returns"])
    assert scores["sampled"] == {0, 1} and len(scores["likeliest"]) == 1


def test_a_task_that_its_constructor_draws_is_the_same_everywhere(script, run, tmp_path):
    flags = "--env-id", f"tests.odd_games:Lottery{script.kind}-v0", "--num-envs", 2
    scores = script.train_here(run, *flags, steps=16)["eval_returns"]
    scores += curve(run, "charts/episodic_return")[1]
    torch.rand(1)
    scores += script.run("--evaluate", run, "--seed", 9).result["eval_returns"]
    assert len(scores) == 20 and len(set(scores)) == 1


@pytest.mark.parametrize("script", [PPO, TRPO, DQN], ids=str)
def test_an_evaluation_far_below_training_says_so(script, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Unfixable, "made", 0)
    flags = "--env-id", f"tests.odd_games:Unfixable{script.kind}-v0", "--num-envs", 2
    assert "far below" in script.train(run, *flags).stderr
    assert "far below" in script.run("--evaluate", run).stderr
    assert "far below" not in script.train(tmp_path / "noisy", game="GlobalDice").stderr


def test_the_result_has_the_mean_of_each_number_in_the_last_info(script, run):
    result = script.train_here(run, "--env-id", f"tests.odd_games:Chatty{script.kind}-v0", steps=16)
    found = {key: value for key, value in result.items() if key.startswith("info/")}
    assert found == {"info/fuel": 5, "info/is_success": 1}


def test_a_video_ends_with_the_last_frame(script, run):
    script.train_here(run, "--capture-video", "--eval-episodes", 1, game="Finale", steps=16)
    with imageio.get_reader(next((run / "videos").iterdir())) as video:
        shades = [round(frame.mean() / 100) for frame in video.iter_data()]
    assert shades == [0, 0, 0, 2]
