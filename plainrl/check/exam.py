"""The runs that several checks look at. Each is made once, when it is first needed."""

from collections.abc import Iterable
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import gymnasium as gym

from plainrl.check.subject import Subject, Trial
from plainrl.check.task import ACTIONS, ROOMS, Episode, Journal
from plainrl.check.verdicts import Crashed, Skipped
from plainrl.check.weights import Watcher

SHORT = 1536  # steps of a run that need not learn
LESSONS = 6144, 24576  # steps of one that must; only a script that fails gets the longer one
EVALUATION = 200  # episodes
ENOUGH = 0.7  # the share of best choices with which a room is passed


def best_share(episodes: list[Episode], rooms: Iterable[str]) -> float:
    """The share of best choices, in whichever of these rooms has the lowest."""
    shares = []
    for room in rooms:
        choices = [episode.chose_best for episode in episodes if episode.room == room]
        shares.append(fmean(choices or [0]))
    return min(shares)


class Lesson(NamedTuple):
    """A run that is long enough to learn the task."""

    steps: int
    trial: Trial
    watcher: Watcher

    def evaluation(self) -> list[Episode]:
        return self.trial.journal.episodes[-EVALUATION:]

    def late_training(self) -> list[Episode]:
        episodes = self.trial.journal.training()
        return episodes[-len(episodes) // 5 :]

    def learned(self, rooms: Iterable[str]) -> float:
        """Training has its exploration, and evaluation may have faults, so the better counts."""
        return max(best_share(self.evaluation(), rooms), best_share(self.late_training(), rooms))


class Exam:
    """`actions` is the kind that the task is to have; by default the first that is taken."""

    def __init__(self, subject: Subject, actions: str | None = None) -> None:
        self.subject = subject
        self.action_kinds = [actions] if actions else list(ACTIONS)
        self.has_lesson_crashed = False

    @cached_property
    def rehearsal(self) -> Trial:
        """A short run, on the first spaces that the script does not refuse. They are kept."""
        refusals = []
        for observations in "vector", "grid", "dict", "goal":
            for actions in self.action_kinds:
                try:
                    return self.rehearse(observations, actions)
                except Crashed as crash:
                    if not isinstance(crash.first_error, gym.error.Error):
                        raise
                    refusals.append(crash)
        raise refusals[0]

    def rehearse(self, observations: str, actions: str) -> Trial:
        self.subject.observations, self.subject.actions = observations, actions
        journal = Journal()
        try:
            return self.subject.train(SHORT, journal)
        except Crashed as crash:
            is_of_the_spaces = isinstance(crash.first_error, gym.error.Error)
            if not is_of_the_spaces and self.subject.drop_flag(str(crash.error)):
                return self.rehearse(observations, actions)
            is_about_shapes = isinstance(crash.error, RuntimeError) and journal.steps == 0
            if observations == "grid" and is_about_shapes:  # its trunk may be made for 84 x 84
                return self.rehearse("picture", actions)
            raise

    @cached_property
    def lesson(self) -> Lesson:
        if self.has_lesson_crashed:
            raise Skipped("it crashed above")
        for steps in LESSONS:
            try:
                lesson = self.teach(steps)
            except Crashed:
                self.has_lesson_crashed = True
                raise
            if lesson.learned(ROOMS) >= ENOUGH:
                break
        return lesson

    def teach(self, steps: int) -> Lesson:
        with Watcher() as watcher:
            journal = Journal(at_first_step=watcher.on_start)
            trial = self.subject.train(steps, journal, eval_episodes=EVALUATION)
        return Lesson(steps, trial, watcher)
