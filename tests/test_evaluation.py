"""An evaluation tells the truth, and leaves training alone."""

import itertools
import json
import re

import pytest

from environments.adapters import exam
from tests.scripts import DQN, checkpoint, same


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


@pytest.mark.parametrize(("limit", "length", "cut"), [(35, 35, 0), (None, 20, 2)])
def test_an_environment_s_own_time_limit_wins(run, monkeypatch, capsys, limit, length, cut):
    monkeypatch.setattr(exam, "ENDLESS", 20)
    kwargs = json.dumps({"max_episode_steps": limit})
    result = DQN.train_here(run, "--env-kwargs", kwargs, game="Endless")
    assert (result["eval_return_mean"], result["eval_episodes_cut"]) == (length, cut)
    assert ("cut off 2 episodes" in capsys.readouterr().err) == bool(cut)


def test_a_long_evaluation_shows_its_progress(run, monkeypatch, capsys):
    clock = itertools.count()
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    DQN.train_here(run, "--eval-max-steps", 100, game="Endless", steps=1)
    assert re.search(r"evaluating.*1/2.*step \d+, return", capsys.readouterr().err)


def test_evaluating_in_the_loop_changes_nothing(script, run, tmp_path, monkeypatch):
    def log_and_evaluate(run, scalars):
        log(run, scalars)
        scores.append(script.module.evaluate(run.parts["agent"], run.parts["envs"], run.args))

    scores, log = [], script.module.Run.log
    script.train_here(tmp_path / "plain", "--eval-episodes", 0, game="GlobalDice")
    monkeypatch.setattr(script.module.Run, "log", log_and_evaluate)
    script.train_here(run, game="GlobalDice")
    assert same(checkpoint(run)["agent"], checkpoint(tmp_path / "plain")["agent"])
    assert len(scores) >= 4 and all(len(outcomes) == 2 for outcomes in scores)
