"""The Optuna study behind `tune`. A trial trains its seeds one after another."""

import argparse
import math
from dataclasses import replace
from statistics import fmean, median
from typing import Any
from urllib.parse import quote

import optuna
from optuna.trial import FrozenTrial, TrialState

from plainrl.errors import UserError, user_error
from plainrl.records.identity import digest
from plainrl.records.runs import full_key, read_result
from plainrl.report.tables import markdown, rounded
from plainrl.sweep import flags
from plainrl.sweep.jobs import FINISHED, Job, Plan
from plainrl.sweep.pool import Lane, Pool, share_out
from plainrl.sweep.progress import Progress
from plainrl.sweep.scripts import Script
from plainrl.tune.ranges import read_ranges

RANDOM_TRIALS = 10  # before the sampler learns from the scores
UNPRUNED_TRIALS = 3  # that are completed before any is stopped early
LISTED_TRIALS = 5
REDRAWS = 10_000  # that find nothing new, before the ranges count as used up


class Search:
    """A trial that failed or was stopped stays RUNNING. The sampler then steers clear of it, and
    the next command tries it again."""

    def __init__(self, args: argparse.Namespace) -> None:
        """Has the script check the ends of each range, and every choice. It writes nothing."""
        self.args, self.script = args, Script(args.script)
        self.ranges = read_ranges(args.ranges, args.range)
        ends = [(r, x) for r in self.ranges for x in r.values]
        words = [args.flags, *(args.flags + flags.as_flags({r.name: x}) for r, x in ends)]
        self.untuned, *plans = self.script.check(words, words)
        self.at_ends = {(r.name, str(x)): plan for (r, x), plan in zip(ends, plans, strict=True)}
        if self.untuned.settings["max_minutes"]:
            raise UserError("--max-minutes leaves a trial unfinished; lower --total-timesteps")
        if args.score.startswith(("eval_", "info/")) and not self.untuned.settings["eval_episodes"]:
            raise UserError(f"--score {args.score} needs --eval-episodes of 1 or more")
        self.distributions = {
            r.name: r.distribution([self.at_ends[r.name, str(x)].settings for x in r.values])
            for r in self.ranges
        }
        self.failed: list[str] = []
        self.waiting: list[Job] = []  # held up by something other than their settings
        self.is_used_up = False

    def open_study(self) -> optuna.Study:
        """Its name holds all that a score depends on, so that a change starts another study."""
        args, path = self.args, self.args.log_dir / "study.db"
        plans = self.untuned, *self.at_ends.values()
        made_of = [self.script.identity(plan.settings, plan.files) for plan in plans]
        ranges = [vars(r) for r in self.ranges]
        key = digest([made_of, self.untuned.code, ranges, args.seeds, args.score])
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with user_error(f"cannot open the study in {path}", Exception):
            study = optuna.create_study(
                storage=f"sqlite:///{quote(str(path))}",
                study_name=f"{self.untuned.settings['exp_name']}-{key}",
                direction="maximize",
                load_if_exists=True,
            )
        # Seeded by the count, or a continued search would draw its first trials again.
        study.sampler = optuna.samplers.TPESampler(
            seed=len(study.trials), n_startup_trials=RANDOM_TRIALS, constant_liar=True
        )
        # Optuna cannot take up a trial again. A new one with its settings finds its runs.
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            study.enqueue_trial(trial.params)
            study.tell(trial.number, state=TrialState.FAIL)
        return study

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states)

    def trials_left(self) -> int:
        ended = self.trials(TrialState.COMPLETE, TrialState.PRUNED)
        return max(0, int(self.args.trials) - len(ended))

    def values(self, params: dict[str, Any]) -> dict[str, object]:
        return {r.name: r.value(params[r.name]) for r in self.ranges}

    def plan(self, values: dict[str, object]) -> Plan:
        """Its settings are enough to name a directory, and hold those of a chosen --config."""
        plan = replace(self.untuned, settings=self.untuned.settings | {"drawn": values})
        for name, value in values.items():
            if end := self.at_ends.get((name, str(value))):
                plan.settings[f"with {name}"] = self.script.identity(end.settings, end.files)
                plan.watched = plan.watched | end.watched
                plan.files = {k: x for k, x in plan.files.items() if end.files.get(k) == x}
        return plan

    def ask(self) -> optuna.Trial | None:
        """A trial whose settings are new. The sampler repeats itself, and chance then steps in."""
        others = self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
        tried = {str(self.values(other.params)) for other in others}
        trial = self.study.ask(self.distributions)
        if str(self.values(trial.params)) not in tried:
            return trial
        repeat = self.study.tell(trial, state=TrialState.FAIL)
        draw = optuna.samplers.RandomSampler(seed=trial.number).sample_independent
        for _ in range(REDRAWS):
            params = {
                name: draw(self.study, repeat, name, x) for name, x in self.distributions.items()
            }
            if str(self.values(params)) not in tried:
                self.study.enqueue_trial(params)
                return self.ask()
        self.is_used_up = True
        return None

    def score(self, job: Job) -> float:
        """Not a number if the run has none, as when no episode ended."""
        result, key = read_result(job.directory), self.args.score
        numbers = {k: x for k, x in result.items() if isinstance(x, int | float | None)}
        if full_key(numbers, key) not in numbers:
            raise UserError(f"--score {key} is not one of {', '.join(numbers)}")
        score = numbers[full_key(numbers, key)]
        return math.nan if score is None else float(score)

    def lags(self, scores: list[float]) -> bool:
        """Optuna's median pruner would judge the best mean so far, and not the latest."""
        others = [x.intermediate_values[len(scores)] for x in self.trials(TrialState.COMPLETE)]
        return len(others) >= UNPRUNED_TRIALS and fmean(scores) < median(others)

    def train(self, trial: optuna.Trial, progress: Progress) -> Lane:
        values, scores = self.values(trial.params), []
        words, plan = self.args.flags + flags.as_flags(values), self.plan(values)
        for seed in self.args.seeds:
            job = self.script.job(self.args.log_dir / "trials", words, plan, seed)
            job.note = flags.shown(values)
            yield job
            if job.state != FINISHED and not job.state.startswith("failed"):
                return self.waiting.append(job)
            if job.state != FINISHED or math.isnan(score := self.score(job)):
                return self.failed.append(f"{job}{' with no score' * (job.state == FINISHED)}")
            scores.append(score)
            trial.report(fmean(scores), len(scores))
            if len(scores) < len(self.args.seeds) and self.lags(scores):
                self.study.tell(trial, state=TrialState.PRUNED)
                return
        self.study.tell(trial, fmean(scores))
        progress.say(f"trial {trial.number} scored {rounded(fmean(scores))}: {job.note}")

    def lane(self, progress: Progress) -> Lane:
        runs = 0
        if not self.is_used_up and not self.waiting and (trial := self.ask()):
            for job in self.train(trial, progress):
                runs += 1
                yield job
        progress.runs -= len(self.args.seeds) - runs

    def run(self) -> int:
        """Returns the signal that stopped it, or 0."""
        self.study = self.open_study()
        left = self.trials_left()
        progress = Progress(left * len(self.args.seeds))
        slots = share_out(self.args.jobs, left, self.script.gpus, self.untuned.settings)
        return Pool(slots, progress).run(self.lane(progress) for _ in range(left))

    def ranked(self) -> list[FrozenTrial]:
        if not (completed := self.trials(TrialState.COMPLETE)):
            raise UserError(f"every trial failed, as in {self.failed[0]}")
        return sorted(completed, key=lambda trial: -trial.values[0])

    def table(self) -> str:
        ranked, early = self.ranked(), self.trials(TrialState.PRUNED)
        rows = [
            {
                "trial": str(trial.number),
                "score in the search": rounded(trial.values[0]),
                "settings": flags.shown(self.values(trial.params)),
            }
            for trial in ranked[:LISTED_TRIALS]
        ]
        counts = f"{len(ranked)} completed, {len(early)} stopped early, {len(self.failed)} failed"
        notes = [f"- {line}; the same command tries it again" for line in self.failed]
        notes += ["The ranges hold no other settings."] * self.is_used_up
        return "\n\n".join([f"## The best trials: {counts}", markdown(rows), *notes])
