"""The Optuna study behind `tune`. A trial trains its seeds one after another."""

import argparse
import math
import shlex
from collections import Counter
from statistics import fmean
from typing import Any
from urllib.parse import quote

import optuna
from optuna.trial import FrozenTrial, TrialState

from plainrl import flags
from plainrl.errors import UserError, user_error
from plainrl.jobs import FINISHED, Job
from plainrl.pool import Lane, Pool, share_out
from plainrl.progress import Progress
from plainrl.ranges import read_ranges
from plainrl.runs import read_result
from plainrl.scripts import Script, digest
from plainrl.tables import markdown, rounded

RANDOM_TRIALS = 10  # before the sampler learns from the scores
UNPRUNED_TRIALS = 3  # that are completed before any is stopped early
LISTED_TRIALS = 5


class Search:
    def __init__(self, args: argparse.Namespace) -> None:
        """Has the script check the ends of each range, and every choice. It writes nothing."""
        self.args, self.script = args, Script(args.script)
        self.ranges = read_ranges(args.ranges, args.range)
        ends = [args.flags + flags.as_flags(r.name, x) for r in self.ranges for x in r.values]
        checked = self.script.check([args.flags, *ends], [args.flags])
        (self.untuned, *at_ends), self.gpus = checked.settings, checked.gpus
        if self.untuned["max_minutes"]:
            raise UserError("--max-minutes leaves a trial unfinished; lower --total-timesteps")
        if args.score.startswith("eval_") and not self.untuned["eval_episodes"]:
            raise UserError(f"--score {args.score} needs --eval-episodes of 1 or more")
        settings = iter(at_ends)
        self.distributions = {
            r.name: r.distribution([next(settings).get(r.name.replace("-", "_")) for _ in r.values])
            for r in self.ranges
        }

    def open_study(self) -> optuna.Study:
        """Its name holds all that a score depends on, so that a change starts another study."""
        args, path = self.args, self.args.log_dir / "study.db"
        ranges = [vars(r) for r in self.ranges]
        key = digest([self.script.identity(self.untuned), ranges, args.seeds, args.score])
        name = f"{self.untuned['exp_name']}-{key}"
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with user_error(f"cannot open the study in {path}", Exception):
            study = optuna.create_study(
                storage=f"sqlite:///{quote(str(path))}",
                study_name=name,
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS),
                load_if_exists=True,
            )
        # Seeded by the count, or a continued search would draw its first trials again.
        study.sampler = optuna.samplers.TPESampler(
            seed=len(study.trials), n_startup_trials=RANDOM_TRIALS, constant_liar=True
        )
        # Optuna cannot take up an interrupted trial. A new one with its settings finds its runs.
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            study.enqueue_trial(trial.params)
            study.tell(trial.number, state=TrialState.FAIL)
        return study

    def trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])

    def trials_left(self) -> int:
        return max(0, int(self.args.trials) - len(self.trials()))

    def flags_of(self, params: dict[str, Any]) -> list[str]:
        return [word for r in self.ranges for word in r.as_flags(params[r.name])]

    def job(self, drawn: list[str], seed: int) -> Job:
        settings = self.untuned | {"drawn": drawn}  # enough to name its directory
        job = self.script.job(self.args.log_dir / "trials", self.args.flags + drawn, settings, seed)
        job.note = shlex.join(drawn)
        return job

    def score(self, job: Job) -> float:
        """Not a number if the run has none, as when no episode ended."""
        result, key = read_result(job.directory), self.args.score
        numbers = {k: x for k, x in result.items() if isinstance(x, int | float | None)}
        if key not in numbers:
            raise UserError(f"--score {key} is not one of {', '.join(numbers)}")
        return math.nan if (score := numbers[key]) is None else float(score)

    def trial(self, progress: Progress) -> Lane:
        """It stops after a seed if it lags the median of the completed trials at that point."""
        trial = self.study.ask(self.distributions)
        drawn, scores = self.flags_of(trial.params), []
        for seeds_done, seed in enumerate(self.args.seeds, 1):
            yield (job := self.job(drawn, seed))
            if job.state != FINISHED and not job.state.startswith("failed"):
                return  # it was stopped from outside, and the next command takes it up
            scores.append(self.score(job) if job.state == FINISHED else math.nan)
            if math.isnan(scores[-1]):
                trial.set_user_attr("failure", f"{job}{' with no score' * (job.state == FINISHED)}")
            else:
                trial.report(fmean(scores), seeds_done)
            seeds_left = len(self.args.seeds) - seeds_done
            if math.isnan(scores[-1]) or (seeds_left and trial.should_prune()):
                progress.runs -= seeds_left
                # A failure too: the sampler steers clear of pruned trials, and ignores failed ones.
                self.study.tell(trial, state=TrialState.PRUNED)
                return
        self.study.tell(trial, fmean(scores))
        progress.say(f"trial {trial.number} scored {rounded(fmean(scores))}: {shlex.join(drawn)}")

    def run(self) -> int:
        """Returns the signal that stopped it, or 0."""
        self.study = self.open_study()
        left = self.trials_left()
        progress = Progress(left * len(self.args.seeds))
        slots = share_out(self.args.jobs, left, self.gpus, self.untuned)
        return Pool(slots, progress).run(self.trial(progress) for _ in range(left))

    def ranked(self) -> list[FrozenTrial]:
        completed = self.study.get_trials(states=[TrialState.COMPLETE])
        if not completed:
            raise UserError(f"every trial failed, as in {self.trials()[0].user_attrs['failure']}")
        return sorted(completed, key=lambda trial: -trial.values[0])

    def winner(self) -> list[str]:
        return self.flags_of(self.ranked()[0].params)

    def table(self) -> str:
        rows = [
            {
                "trial": str(trial.number),
                "score in the search": rounded(trial.values[0]),
                "settings": shlex.join(self.flags_of(trial.params)),
            }
            for trial in self.ranked()[:LISTED_TRIALS]
        ]
        failures = [t.user_attrs["failure"] for t in self.trials() if "failure" in t.user_attrs]
        states = Counter(trial.state for trial in self.trials())
        early = states[TrialState.PRUNED] - len(failures)
        counts = f"{states[TrialState.COMPLETE]} completed, {early} stopped early"
        title = f"## The best trials: {counts}, {len(failures)} failed"
        return "\n".join([title, "", markdown(rows), *(f"\n- {line}" for line in failures)])
