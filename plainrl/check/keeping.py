"""The checks of what a script trains, saves and can repeat."""

import math
from pickle import UnpicklingError
from typing import Any

import numpy as np
from torch import Tensor

from plainrl.check.exam import ENOUGH, SHORT, Exam, best_share
from plainrl.check.subject import Trial
from plainrl.check.task import QUIZZES, Episode, Journal
from plainrl.check.verdicts import Failed
from plainrl.check.weights import content, differences, leaves, read_checkpoint
from plainrl.errors import one_line
from plainrl.records.events import read_scalars, scalar_tags


def some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def weights_move(exam: Exam) -> None:
    watcher = exam.lesson.watcher
    still = [weight for weight in watcher.trainable if not watcher.has_moved(weight)]
    if still:
        cause = "the loss does not depend on it, or does so under `no_grad` or `detach`"
        if not any(weight in watcher.optimizers for weight in still):
            cause = "it was given to no optimiser, or to one that never steps"
        raise Failed(
            f"{exam.lesson.steps} steps left {some([watcher.names[x] for x in still])} unchanged",
            "each weight changes, or is marked as fixed with `requires_grad_(False)`",
            cause,
        )


def weights_are_saved(exam: Exam) -> None:
    """They are sought by value, since a script may save them under any name."""
    watcher = exam.lesson.watcher
    saved = set(checkpoint_of(exam.lesson.trial).values())
    missing = []
    for weight, name in watcher.names.items():
        if watcher.has_moved(weight) and content(weight) not in saved:
            missing.append(name)
    for weight, optimizer in watcher.optimizers.items():
        state = [x for _, x in leaves(optimizer.state.get(weight)) if isinstance(x, Tensor)]
        if any(content(tensor) not in saved for tensor in state):
            missing.append(f"{type(optimizer).__name__}'s state for {watcher.names[weight]}")
    if missing:
        raise Failed(
            f"the checkpoint lacks {some(missing)}",
            "it holds each weight that changes, and each optimiser's state",
            "a network or an optimiser is not among the parts in `run.start(...)`",
        )


def checkpoint_of(trial: Trial) -> dict[str, object]:
    try:
        return read_checkpoint(trial.directory / "checkpoint.pt")
    except (OSError, UnpicklingError) as error:
        raise Failed(
            f"its checkpoint.pt cannot be read: {one_line(error)}",
            "it saves tensors and plain Python values there",
            "`run.finish` is not reached, or the saving has been changed",
        ) from error


def repeats(exam: Exam) -> None:
    first, second = exam.rehearsal, exam.subject.train(SHORT)
    changed = differences(checkpoint_of(first), checkpoint_of(second))
    if changed:
        raise Failed(
            f"two runs of one seed differ in {some(changed)}",
            "their checkpoints are equal",
            "a generator or a `reset` has no seed; take one from `run.seeds(...)`",
        )


def resumes(exam: Exam) -> None:
    """Ctrl-C halfway, a resume that only loads and saves, and then one to the end."""
    subject, unbroken = exam.subject, exam.rehearsal
    stopped = subject.train(SHORT, Journal(interrupt_at=SHORT // 2), seed=subject.args.seed + 1)
    before = checkpoint_of(stopped)
    schedules = shared_schedules(unbroken, stopped)

    changed = differences(
        before, checkpoint_of(subject.resume(stopped.directory, max_minutes=1e-12))
    )
    if changed:
        raise Failed(
            f"a resume that took no step changed {some(changed)}",
            "it leaves the checkpoint as it was",
            "a `load_state_dict` leaves something out, or a line after `run.start` resets it",
        )

    resumed = subject.resume(stopped.directory, max_minutes=None)
    played = stopped.journal.steps + resumed.journal.steps
    if not math.isclose(played, unbroken.journal.steps, rel_tol=0.25):
        raise Failed(
            f"a stopped run and its resume played {played} steps",
            f"they play {unbroken.journal.steps}, as an unbroken run does",
            "the loop keeps a count of its own, in place of `run.continues()` and `run.step`",
        )
    for tag in schedules:
        require_same_course(tag, curve(unbroken, tag), curve(resumed, tag))


def require_same_course(tag: str, unbroken: dict[int, float], resumed: dict[int, float]) -> None:
    """A stop may put something off by one update, so the points on either side will do too."""
    steps, values = list(unbroken), list(unbroken.values())
    for i, step in enumerate(steps):
        near = values[max(0, i - 1) : i + 2]
        margin = 1e-4 * abs(values[i])
        if not min(near) - margin <= resumed.get(step, values[i]) <= max(near) + margin:
            raise Failed(
                f"after a resume, {tag} is {resumed[step]:.4g} at step {step}",
                f"it is {values[i]:.4g}, as in an unbroken run",
                "its schedule follows neither `run.step` nor a part in `run.start(...)`",
            )


def curve(trial: Trial, tag: str) -> dict[int, float]:
    rows: Any = read_scalars(trial.directory, [tag]).get(tag, [])
    return {int(step): float(value) for step, _, value in rows}


def shared_schedules(whole: Trial, part: Trial) -> list[str]:
    """The logged curves that rise or fall, and do so alike under two seeds."""
    tags = []
    for tag in sorted(scalar_tags(part.directory)):
        points = curve(part, tag)
        changes = np.diff(list(points.values()))
        is_one_way = np.count_nonzero(changes) >= 2 and (all(changes >= 0) or all(changes <= 0))
        if is_one_way and points.items() <= curve(whole, tag).items():
            tags.append(tag)
    return tags


def plays_as_trained(exam: Exam) -> None:
    lesson = exam.lesson
    loaded = exam.subject.evaluate(lesson.trial.directory).journal.episodes
    trained = lesson.evaluation()
    others = sum(not is_alike(*pair) for pair in zip(trained, loaded, strict=False))
    if others or len(loaded) != len(trained):
        raise Failed(
            f"loaded anew, it acts otherwise in {others} of {len(trained)} episodes",
            "it acts as the agent did at the end of training, given the same seeds",
            "something that it needs, such as a normaliser's statistics, is no parameter or "
            "`nn.Buffer` of `Agent`; or `evaluate` draws from a generator with no seed",
        )
    in_training = best_share(lesson.late_training(), QUIZZES)
    in_evaluation = best_share(loaded, QUIZZES)
    if in_training >= ENOUGH and in_evaluation < 0.5:
        raise Failed(
            f"it chose well {in_training:.0%} of the time as it trained, and {in_evaluation:.0%} "
            "when it was evaluated",
            "it chooses about as well",
            "`evaluate` prepares observations or actions in another way than training does",
        )


def is_alike(first: Episode, second: Episode) -> bool:
    return first.room == second.room and math.isclose(first.action, second.action, abs_tol=1e-4)
