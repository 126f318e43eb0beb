"""`plainrl tune`, on a stand-in whose best settings are known."""

import json
import os
import re
import signal
from pathlib import Path

import optuna
import pytest

from tests.command import edit, invocations, start, stored, table_rows
from tests.scripts import DQN, wait_for


def test_the_search_prunes_outlives_failures_and_scores_its_winner_on_fresh_seeds(plainrl):
    ranges = {"learning_rate": "1e-5:1:log", "width": "1:2", "dueling": [True, False]}
    Path("ranges.json").write_text(json.dumps(ranges), encoding="utf-8-sig")
    command = "tune", "idea.py", "--ranges", "ranges.json", "--range", "width=11:14", "--jobs", 1
    command += "--seeds", 1, 2, "--fresh-seeds", 50, 60, "--log-dir", "odd? 50%41"
    output = plainrl(*command, "--trials", 14)

    counts = re.search(r"(\d+) completed, (\d+) stopped early, (\d+) failed", output).groups()
    completed, early, failed = map(int, counts)
    assert completed + early + failed == 14 and min(early, failed) > 0
    assert output.count("--width=13): failed: ZeroDivisionError") == failed
    assert len(invocations("odd? 50%41/trials")) == 2 * completed + early + failed
    assert Path("odd? 50%41/study.db").exists()

    best = json.loads(Path("odd? 50%41/best.json").read_text())
    assert 1e-4 < best["learning_rate"] < 1e-2 and type(best["width"]) is int
    winner, *_, untuned, tuned = table_rows(output)
    assert untuned[:2] == ["untuned", "2"] and untuned[-1] == "-2.1, -2"
    # The stand-in's score rises by a hundredth with the seed.
    assert float(tuned[3].split()[0]) == pytest.approx(float(winner[1]) + 0.535, abs=0.01)
    plainrl("sweep", "idea.py", "--seeds", 50, "--", "--config", "odd? 50%41/best.json")
    (result,) = stored("result.json").values()
    assert f"{result['eval_return_mean']:.3g}" == tuned[-1].split(",")[0]


@pytest.mark.slow
def test_a_stopped_search_goes_on_with_its_runs_and_an_edit_starts_another(plainrl):
    Path("hold").touch()
    command = "tune", "idea.py", "--range", "learning-rate=0.5:1", "--jobs", 2, "--seeds", 1
    command += "--fresh-seeds", 2, "--trials"
    first = start(*command, 2).wait_until(lambda: len(invocations("runs/tune/trials")) == 2)
    plainrl.refuses(*command, 2, saying="another plainrl tune")
    os.killpg(first.pid, signal.SIGINT)
    assert first.wait().status == 130 and "2 of 2 trials left" in first.stdout

    Path("hold").unlink()
    assert "4 completed" in plainrl(*command, 4)
    assert sorted(map(len, invocations("runs/tune/trials"))) == [1, 1, 2, 2]
    best = Path("runs/tune/best.json").read_text()
    edit("BONUS = 0", "BONUS = 5")
    for _ in range(2):
        assert "1 completed" in plainrl(*command, 1) and "runs/tune/best-2.json" in plainrl.stdout
    assert Path("runs/tune/best.json").read_text() == best
    assert len(optuna.get_all_study_names("sqlite:///runs/tune/study.db")) == 2


QUICK = "tune", "idea.py", "--seeds", 1, "--fresh-seeds", 2


def tried(name):
    return sorted(config[name] for config in stored("config.json", "runs/tune/trials").values())


@pytest.mark.parametrize("jobs", [1, 2])
def test_every_choice_is_tried_and_none_twice(plainrl, jobs):
    output = plainrl(*QUICK, "--range", "width=10,20,30,40", "--trials", 8, "--jobs", jobs)
    assert "4 completed, 0 stopped early, 0 failed" in output and "no other settings" in output
    assert tried("width") == [10, 20, 30, 40] and "The winner is --width=40" in output


def test_a_number_from_the_info_can_be_the_score(plainrl):
    output = plainrl(*QUICK, "--range", "width=20,40", "--trials", 2, "--score", "is_success")
    assert "The winner is --width=20" in output


def test_the_same_command_tries_a_failed_trial_again(plainrl):
    edit("args.width == 13", "(args.width == 40 and not Path('data').exists())")
    command = *QUICK, "--range", "width=10,40", "--trials", 2
    assert "1 completed, 0 stopped early, 1 failed" in plainrl(*command)
    Path("data").touch()
    assert "2 completed, 0 stopped early, 0 failed" in plainrl(*command)
    assert json.loads(Path("runs/tune/best.json").read_text())["width"] == 40


@pytest.mark.slow
def test_a_trial_that_outlives_a_killed_search_is_counted_once_it_ends(plainrl):
    Path("hold").touch()
    command = *QUICK, "--range", "width=10,40", "--trials", 2, "--jobs", 1
    first = start(*command).wait_until(lambda: invocations("runs/tune/trials"))
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    output = plainrl(*command, status=1)
    Path("hold").unlink()
    assert "running in another process" in output and "2 of 2 trials left" in output
    wait_for(lambda: stored("result.json", "runs/tune/trials"))
    assert "2 completed, 0 stopped early, 0 failed" in plainrl(*command)


@pytest.mark.parametrize(("name", "text"), [("config", '{"width": %d}'), ("level", "%d")])
def test_an_edit_of_a_file_that_is_ranged_over_is_another_search(plainrl, name, text):
    Path("a").write_text(text % 20)
    for number, winner, best in ((10, "a", "best"), (30, "b", "best-2"), (40, "b", "best-3")):
        Path("b").write_text(text % number)
        output = plainrl(*QUICK, "--range", f"{name}=a,b", "--trials", 2)
        assert f"The winner is --{name}={winner}" in output and f"{best}.json" in output
    assert len(tried(name)) == 4  # a's run was kept
    first, *_, fresh = table_rows(output)
    assert float(fresh[3]) == pytest.approx(float(first[1]), abs=0.11)


def test_a_trial_is_stopped_by_its_mean_so_far_and_not_by_its_best(plainrl):
    # The fourth trial to start has a fine first seed, and a dreadful second.
    score = "[0, 0, 0, 5][order] - 20 * (order == 3 and args.seed == 2)"
    order = "len(list(run.parent.glob('*__1'))) - 1"
    edit("    result = {", f"    order = {order}\n    score = {score}\n    result = {{")
    command = "tune", "idea.py", "--range", "width=1,2,3,4", "--jobs", 1, "--fresh-seeds", 9
    assert "3 completed, 1 stopped early" in plainrl(*command, "--trials", 4)
    assert tried("seed") == [1] * 4 + [2] * 4 + [3] * 3


@pytest.mark.slow
def test_the_winner_of_a_real_script_is_a_config_for_it(plainrl):
    command = "tune", "dqn_factory.py", "--seeds", 1, "--fresh-seeds", 2, "--trials", 2
    assert "2 completed" in plainrl(*command, "--range", "gamma=0.5,0.6", "--", *DQN.flags())
    args = DQN.args("--config", "runs/tune/best.json")
    assert args.gamma in (0.5, 0.6) and args.total_timesteps == 64


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("", "give a --range"),
        ("--range width=9:3", "must rise"),
        ("--range learning-rate=0:1:log", "above 0"),
        ("--range learning-rate=0:1", "--learning-rate must be above 0"),
        ("--range width=1,000:9,000", "write numbers as"),
        ("--range width=1-9", "LOW:HIGH"),
        ("--range exp-name=1:9", "not a number"),
        ("--range depth=1:9", "--depth"),
        ("--ranges idea.py", "as JSON"),
        ("--range width=1:9 --fresh-seeds 3 4", "as 3 is"),
        ("--range width=1:9 -- --eval-episodes 0", "--eval-episodes"),
        ("--range width=1:9 -- --max-minutes 1", "--max-minutes"),
    ],
)
def test_a_mistake_stops_it_before_anything_trains(plainrl, words, saying):
    plainrl.refuses("tune", "idea.py", *words.split(), saying=saying)
    assert not Path("runs").exists()
