"""The checks of what a script learns, and of what it says that it scores."""

import math
from collections import Counter
from statistics import fmean

from plainrl.check.exam import ENOUGH, Exam
from plainrl.check.task import QUIZZES
from plainrl.check.verdicts import Failed, Skipped
from plainrl.records.events import read_scalars


def require_choice(exam: Exam, rooms: tuple[str, ...], choice: str, cause: str) -> None:
    share = exam.lesson.learned(rooms)
    if share < ENOUGH:
        seen = f"after {exam.lesson.steps} steps, {share:.0%} of its choices were {choice}"
        raise Failed(seen, f"nearly all are; {ENOUGH:.0%} would pass", cause)


def skip_unless_it_learns(exam: Exam) -> None:
    if exam.lesson.learned(QUIZZES) < ENOUGH:
        raise Skipped("it must learn first")


def learns(exam: Exam) -> None:
    require_choice(
        exam,
        QUIZZES,
        "the action that pays at once, in the state that it learned least",
        "a wrong sign in the loss, an optimiser that never steps, observations and actions that "
        "are stored a step apart, or actions that training or evaluation does not map to the "
        "task's bounds",
    )


def carries_credit(exam: Exam) -> None:
    skip_unless_it_learns(exam)
    require_choice(
        exam,
        ("credit",),
        "for two rewards a few steps on, over one now and two losses later",
        "later steps do not reach the advantage or the target: a mask that is inverted, a loop "
        "that runs forwards, or a target network that is never updated",
    )


def bootstraps_time_limit(exam: Exam) -> None:
    skip_unless_it_learns(exam)
    require_choice(
        exam,
        ("limit",),
        "for one loss now, over three that a time limit mostly cuts off",
        "`truncated` is taken for `terminated`, or the value is that of the next episode's first "
        'observation and not of info["final_obs"], or the critic or target network does not learn',
    )


def ends_at_terminal(exam: Exam) -> None:
    skip_unless_it_learns(exam)
    require_choice(
        exam,
        ("terminal",),
        "for a reward that ends the episode in a state that looks bad",
        "the value of the last observation is added though `terminated` is true",
    )


def reports_own_score(exam: Exam) -> None:
    trial = exam.lesson.trial
    cause = "it is counted from the learner's rewards, or episodes are dropped on their way to "
    cause += '`run.advance`; take them all from info["episode"]'
    played: dict[str, list[float]] = {
        "charts/episodic_return": [episode.score for episode in trial.journal.training()],
        "charts/episodic_length": [episode.length for episode in trial.journal.training()],
    }
    curves = read_scalars(trial.directory, played)
    for tag, true in played.items():
        logged = curves[tag][:, 2].tolist() if tag in curves else []
        if Counter(logged) != Counter(true):
            raise Failed(f"{tag} has {summary(logged)}", f"the task had {summary(true)}", cause)

    true = [episode.score for episode in exam.lesson.evaluation()]
    reported = trial.result.get("eval_returns") or []
    mean = trial.result.get("eval_return_mean") or 0
    if sorted(reported) != sorted(true) or not math.isclose(mean, fmean(true), abs_tol=1e-6):
        seen = f"its evaluation reports {len(reported)} episodes with a mean of {mean:.4g}"
        raise Failed(seen, f"the task had {summary(true)}", cause)


def summary(values: list[float]) -> str:
    return f"{len(values)} episodes with a mean of {fmean(values or [0]):.4g}"
