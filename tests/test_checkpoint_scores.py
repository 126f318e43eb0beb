"""`plainrl evaluate`, and the curve that `report` draws from it."""

from pathlib import Path

from plainrl.records.runs import KEPT, read_directory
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
