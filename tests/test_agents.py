"""The trained agents in agents/ play from a clone, as their table says."""

import json
import shutil

import pytest

from tests.scripts import NO_STEP, ROOT, SCRIPTS, checkpoint

AGENTS = ROOT / "agents"
# Steps to play, and a return that needs skill in that time.
TRIALS = {
    "beamrider": (1500, 600),  # random play makes under 400 in a whole game
    "bipedal": (400, 40),
    "breakout": (500, 12),  # random play makes under two
    "cleaner": (10_000, 50),
    "hopper": (300, 500),
    "hopper_sac": (300, 500),
    "lander": (1000, 200),
    "pong": (500, 0),  # random play is about ten points behind by then
    "qbert": (700, 400),  # random play makes about 150 in a whole game
    "runner": (300, 2),
    "spaceinvaders": (700, 250),  # and here under 200
}


def read(name, file):
    return json.loads((AGENTS / name / file).read_text())


def script_of(name):
    return next(s for s in SCRIPTS if s.name == read(name, "config.json")["exp_name"])


@pytest.mark.parametrize("name", TRIALS)
def test_it_is_of_today_s_format_and_needs_no_wrapper(name):
    config = read(name, "config.json")
    assert config["format_version"] == checkpoint(AGENTS / name)["format_version"] == 4
    assert config["env_wrappers"] == []


def test_every_agent_is_tried_and_together_they_are_small():
    assert {path.parent.name for path in AGENTS.glob("*/checkpoint.pt")} == set(TRIALS)
    assert sum(path.stat().st_size for path in AGENTS.glob("*/*.*")) < 25e6


@pytest.mark.parametrize("name", TRIALS)
def test_it_plays_well(name):
    steps, least = TRIALS[name]
    flags = "--evaluate", AGENTS / name, "--eval-episodes", 3, "--eval-max-steps", steps
    process = script_of(name).run(*flags)
    assert process.status == 0, process.stderr
    assert json.loads(process.stdout)["eval_return_mean"] >= least


@pytest.mark.parametrize("name", ["bipedal", "cleaner", "hopper", "pong"])
def test_resuming_it_says_what_it_lacks(name, run):
    shutil.copytree(AGENTS / name, run)
    script_of(name).run("--resume", run).assert_refused("holds no", "--init-from")


@pytest.mark.parametrize("name", ["bipedal", "cleaner"])
def test_a_greedy_one_repeats_its_stored_returns(name):
    result = script_of(name).run("--evaluate", AGENTS / name, "--eval-episodes", 2).result
    stored = read(name, "result.json")["eval_returns"][:2]
    assert result["eval_returns"] == pytest.approx(stored, rel=0.02)  # CPUs round differently


def test_the_cleaner_keeps_its_normaliser_when_its_task_is_named_again(run):
    flags = "--init-from", AGENTS / "cleaner", "--env-id", "DirtFactory-v0", "--run-dir", run
    result = script_of("cleaner").run(*flags, "--eval-episodes", 1, *NO_STEP).result
    assert result["eval_return_mean"] >= 50


@pytest.mark.parametrize("name", TRIALS)
def test_a_new_run_starts_from_it_with_no_other_flag(name, run):
    steps, least = TRIALS[name]
    flags = "--init-from", AGENTS / name, "--run-dir", run, "--eval-max-steps", steps, *NO_STEP
    assert script_of(name).run(*flags, "--eval-episodes", 1).result["eval_return_mean"] >= least


@pytest.mark.parametrize("name", TRIALS)
def test_the_table_has_its_stored_score(name):
    lines = (AGENTS / "README.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| `{name}`"))
    result = read(name, "result.json")
    assert len(result["eval_returns"]) == 30
    assert f"| {result['eval_return_mean']:,.1f} |" in row
