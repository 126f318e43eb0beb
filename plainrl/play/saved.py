"""A saved run, loaded and played by the functions of the script that trained it."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorWrapper

from plainrl import formats
from plainrl.errors import UserError, read_json
from plainrl.importing import bundled, import_script, parse, refusals

Place = str | os.PathLike[str]
# Gets the action, or None at a reset; then the observation, and the episode's return so far.
Listener = Callable[[Any, Any, float], None]

NEEDED = "set_up", "make_envs", "Agent", "load_agent", "evaluate"
PLAIN = dict(device="--device=cpu", precision="--precision=float32", cuda_graphs="--no-cuda-graphs")


class Enough(Exception):
    """A listener's way to end an evaluation early."""


class Heard(VectorWrapper[Any, Any, Any]):
    """The environment of an evaluation, which tells a listener of each reset and step."""

    def __init__(self, envs: Any, listener: Listener) -> None:
        super().__init__(envs)
        self.listener = listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)  # such as `time_limit`

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.listener(None, obs[0], 0.0)
        return obs, info

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.listener(actions[0], obs[0], info["episode"]["r"][0])
        return obs, rewards, terminated, truncated, info


def script_of(run: Path) -> Path:
    config = read_json(run / "config.json")
    if "format_version" not in config:
        return formats.script_for(run)
    own, name = run / "script.py", str(config.get("exp_name"))
    path = own if own.exists() else bundled(name)
    if path is None:
        raise UserError(f"{run} has no script.py; say which script trained it, with --script")
    return path


def find_modules(args: argparse.Namespace) -> None:
    """An id such as module:Env-v0 names a module that lay beside the script."""
    sys.path.append(str(args.script.parent if args.script else Path.cwd()))


class Saved:
    """A run with its script, and the settings that `--evaluate RUN` and these flags come to."""

    def __init__(self, run: Place, script: Place | None, *flags: str, plain: bool = True) -> None:
        """If `plain`, it plays on the CPU and in float32, unless the flags say otherwise."""
        self.run = Path(run).absolute()  # a simulator may change the working directory
        if not (self.run / "checkpoint.pt").is_file():
            raise UserError(f"{run} is not a run directory: it has no checkpoint.pt")
        self.script = import_script(Path(script or script_of(self.run)).absolute(), *NEEDED)
        usual = [flag for name, flag in PLAIN.items() if plain and hasattr(self.script.Args, name)]
        self.args = parse(self.script, [f"--evaluate={run}", *usual, *flags])

    def change(self, **settings: Any) -> None:
        """Those of them that its script has."""
        known = {name: x for name, x in settings.items() if hasattr(self.args, name)}
        with refusals(self.script):
            self.args = replace(self.args, **known)

    def make_envs(self, draws: bool = False) -> Any:
        return self.script.make_envs(replace(self.args, capture_video=draws), 1, evaluation=True)

    @contextmanager
    def loaded(self, make_envs: Callable[[], Any] | None = None) -> Iterator[tuple[Any, Any]]:
        """Its agent and its environment. Of what the script prints, only news of edits shows."""
        script, args = self.script, replace(self.args, capture_video=False)
        files, printed, stderr = script.hash_named_files(args), io.StringIO(), sys.stderr
        with (
            refusals(script),
            redirect_stderr(printed),
            script.set_up(args) as device,
            closing((make_envs or self.make_envs)()) as envs,
        ):
            script.notice_changes(self.run, script.describe_invocation(args, device, envs, files))
            agent = script.Agent(envs, args, device)
            script.load_agent(self.run, agent, envs, args)
            for line in printed.getvalue().splitlines():
                if line.startswith("notice:") and line.endswith("has changed"):
                    print(line, file=stderr)
            yield agent, envs

    def play(self, agent: Any, envs: Any, listener: Listener) -> Any:
        """The episodes of the script's `evaluate`, or none if the listener has had enough."""
        with suppress(Enough):
            return self.script.evaluate(agent, Heard(envs, listener), self.args)
        return []
