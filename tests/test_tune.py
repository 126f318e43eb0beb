"""`plainrl tune`, on a stand-in whose best settings are known."""

import json
import os
import re
import signal
from pathlib import Path

import optuna
import pytest

from tests.command import invocations, start, stored, table_rows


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
    Path("idea.py").write_text(Path("idea.py").read_text().replace("BONUS = 0", "BONUS = 5"))
    assert "1 completed" in plainrl(*command, 1)
    assert len(optuna.get_all_study_names("sqlite:///runs/tune/study.db")) == 2


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("", "give a --range"),
        ("--range width=9:3", "must rise"),
        ("--range learning-rate=0:1:log", "above 0"),
        ("--range learning-rate=0:1", "--learning-rate must be above 0"),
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
