"""All checks, in order, by the line that each prints."""

from collections.abc import Callable, Iterator

from plainrl.check import devices, keeping, learning
from plainrl.check.exam import Exam
from plainrl.check.verdicts import Failed, Skipped

RUNS = "it runs"
CHECKS: dict[str, Callable[[Exam], None]] = {
    "it learns": learning.learns,
    "it carries credit over several steps": learning.carries_credit,
    "a time limit is bootstrapped": learning.bootstraps_time_limit,
    "a terminal state is not bootstrapped": learning.ends_at_terminal,
    "the score is the task's own": learning.reports_own_score,
    "every trainable weight moves": keeping.weights_move,
    "every optimised weight is saved": keeping.weights_are_saved,
    "the saved policy plays as the trained one": keeping.plays_as_trained,
    "one seed gives one result": keeping.repeats,
    "a resume takes up where the run stopped": keeping.resumes,
    "no tensor is on the wrong device": devices.keeps_to_device,
}
Verdict = Failed | Skipped | None  # None for a pass


def run_checks(exam: Exam) -> Iterator[tuple[str, Verdict]]:
    """A script that does not run gets no further check."""
    try:
        _ = exam.rehearsal
    except Failed as crash:
        yield RUNS, crash
        return
    yield RUNS, None
    for title, check in CHECKS.items():
        try:
            check(exam)
        except (Failed, Skipped) as verdict:
            yield title, verdict
        else:
            yield title, None
