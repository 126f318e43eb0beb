"""The script under test: it is imported once, and each call of it is a `Trial`."""

import dataclasses
import io
import itertools
import random
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from plainrl.check import task
from plainrl.check.settings import PLACE, SIZES, TASK, as_flag, known_to
from plainrl.check.task import Journal
from plainrl.check.verdicts import Crashed
from plainrl.errors import UserError
from plainrl.importing import import_script, parse


class Trial(NamedTuple):
    directory: Path
    journal: Journal
    result: dict[str, Any]  # empty if it was interrupted


class Subject:
    """`scratch` is a folder for its runs."""

    def __init__(self, path: Path, flags: list[str], scratch: Path) -> None:
        self.path, self.scratch = path, scratch
        try:
            self.script = import_script(path, "Args", "train", "evaluate_saved")
        except UserError as error:
            if error.__cause__ is None:  # it is no script of this kind
                raise
            raise Crashed(error.__cause__, path) from error
        try:
            self.args = parse(self.script, flags)
        except UserError:
            raise
        except Exception as error:
            raise Crashed(error, path) from error
        self.observations, self.actions = "vector", "discrete"  # the task's spaces
        self.numbers = itertools.count()
        self.fixed = known_to(self.args, TASK | SIZES | PLACE)

    def drop_flag(self, refusal: str) -> bool:
        """If the script's refusal opens with a flag, as with one for another task, go without it.

        Returns whether that changes anything.
        """
        for setting in dataclasses.fields(self.args):
            is_named = refusal.startswith(f"{as_flag(setting.name)} ")
            has_default = setting.default is not dataclasses.MISSING
            if is_named and has_default and setting.name not in self.fixed:
                self.fixed[setting.name] = setting.default
                return True
        return False

    def train(self, steps: int, journal: Journal | None = None, **settings: Any) -> Trial:
        """A new run on the task, with no closing evaluation unless `settings` ask for one."""
        journal = journal or Journal()
        directory = self.scratch / str(next(self.numbers))
        run: dict[str, Any] = dict(total_timesteps=steps, eval_episodes=0, run_dir=directory)
        run["env_id"] = task.register(self.observations, self.actions, journal)
        changes = self.fixed | known_to(self.args, run | settings)

        def call() -> Any:
            return self.script.train(dataclasses.replace(self.args, **changes))

        return Trial(directory, journal, self.call(call, journal))

    def resume(self, directory: Path, device: str = "cpu", **settings: Any) -> Trial:
        def call() -> Any:
            return self.script.train(self.script.Args(resume=directory, device=device, **settings))

        journal = Journal()
        task.register(self.observations, self.actions, journal)
        return Trial(directory, journal, self.call(call, journal))

    def evaluate(self, directory: Path, device: str = "cpu") -> Trial:
        def call() -> Any:
            args = self.script.Args(evaluate=directory, device=device)
            return self.script.evaluate_saved(directory, args)

        journal = Journal()
        task.register(self.observations, self.actions, journal)
        return Trial(directory, journal, self.call(call, journal))

    def call(self, function: Callable[[], Any], journal: Journal) -> dict[str, Any]:
        """In silence, and with the global generators as unseeded as in a new process."""
        random.seed()
        np.random.seed()
        torch.manual_seed(random.getrandbits(32))
        try:
            with (
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
                warnings.catch_warnings(),
            ):
                return dict(function())
        except (SystemExit, KeyboardInterrupt) as stop:
            if journal.interrupt_at and journal.steps >= journal.interrupt_at:
                return {}
            status = stop.code if isinstance(stop, SystemExit) else 130
            if isinstance(status, int) and status > 128:  # a signal that was meant for us
                raise
            raise Crashed(stop, self.path) from stop
        except Exception as error:
            raise Crashed(error, self.path) from error
