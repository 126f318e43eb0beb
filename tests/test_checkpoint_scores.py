"""`plainrl evaluate`, and the curve that `report` draws from it."""

import json
from pathlib import Path

from plainrl.records.runs import KEPT, SCORES, read_directory
from tests.command import table_rows
from tests.scripts import DQN, TRPO

KEEP = "--keep-checkpoints", "--checkpoint-minutes", 0, "--env-id", "CartPole-v1"


def test_each_kept_checkpoint_is_scored_as_evaluate_scores_it(plainrl):
    run = Path("runs/a")
    TRPO.train_here(run, *KEEP, "--max-kl", 1, steps=32)
    DQN.train_here("runs/b", steps=16)
    output = plainrl("evaluate", "runs", "--episodes", 3)
    assert [row[0] for row in table_rows(output)] == ["0", "16", "32"]
    assert "runs/b has kept no checkpoints" in output

    expected = []
    for step in (0, 16, 32):
        kept = run / f"checkpoints/{step}"
        result = TRPO.module.evaluate_saved(
            kept, TRPO.args("--evaluate", kept, "--eval-episodes", 3)
        )
        expected.append([step, result["eval_return_mean"]])
    assert len({score for _, score in expected}) > 1
    assert read_directory(run, KEPT).curve[:, ::2].tolist() == expected

    output = plainrl(
        "report", run, *run.glob("checkpoints/[0-9]*"), "--tag", KEPT, "--plot", "a.svg"
    )
    assert len(table_rows(output)) == 1 and "Left out" not in output
    assert "evaluation return" in Path("a.svg").read_text()

    TRPO.train_here(run, *KEEP, steps=48)  # the scores are now of a part of the run
    plainrl.capsys.readouterr()
    plainrl.refuses("report", run, "--tag", KEPT, "--reach", 1, saying="plainrl evaluate")
    plainrl.refuses("evaluate", "runs/b", saying="--keep-checkpoints")
    plainrl.refuses("evaluate", run, "missing", saying="missing does not exist")


def scores(run):
    return [x["eval_return_mean"] for x in json.loads(Path(run, SCORES).read_text())]


def test_all_checkpoints_play_the_run_s_present_task(plainrl):
    flags = *KEEP, "--env-id", "tests.deployed_games:DeployedCourse-v0"
    TRPO.train_here("run", *flags, steps=32)
    result = TRPO.train_here("run", *flags, "--env-kwargs", '{"bonus": 1e5}', steps=64)
    plainrl("evaluate", "run")
    assert len(scores("run")) == 5 and scores("run")[-1] == result["eval_return_mean"] > 5e5
    assert max(scores("run")) - min(scores("run")) < 50  # a stage pays 100


def test_each_checkpoint_sees_through_its_own_normaliser(plainrl):
    wrappers = "--env-wrappers", "gymnasium.wrappers:NormalizeObservation"
    TRPO.train_here("run", *KEEP, "--env-id", "Pendulum-v1", *wrappers, "--max-kl", 1, steps=48)
    plainrl("evaluate", "run")
    kept = Path("run/checkpoints/16")
    result = TRPO.module.evaluate_saved(kept, TRPO.args("--evaluate", kept))
    assert scores("run")[1] == result["eval_return_mean"]
