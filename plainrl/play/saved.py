"""A saved run, loaded by the script that trained it, and played by that script's `evaluate`."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import torch

from environments import adapters
from environments.adapters.base import Env, layers
from environments.adapters.making import Tidy
from plainrl.errors import UserError, read_json
from plainrl.importing import bundled, import_script, parse, refusals
from plainrl.play.recipe import Recipe

Place = str | os.PathLike[str]
# Gets the action, or None at a reset; then the observation, and the episode's return so far.
Listener = Callable[[Any, Any, float], None]

FLATTENERS = gym.wrappers.FlattenObservation, gym.wrappers.ReshapeObservation
FRAME_OPTIONS = "sticky_actions", "serve", "keep_grids", "legacy"


class Enough(Exception):
    """A listener's way to end an evaluation early."""


def script_of(run: Path, script: Place | None) -> Any:
    if not (run / "checkpoint.pt").is_file():
        raise UserError(f"{run} is not a run directory: it has no checkpoint.pt")
    own, name = run / "script.py", str(read_json(run / "config.json").get("exp_name"))
    if not (path := script or (own if own.exists() else bundled(name))):
        raise UserError(f"{run} has no script.py; say which script trained it, with --script")
    return import_script(Path(path), "evaluate_saved", "evaluate")


def find_modules(args: argparse.Namespace) -> None:
    """An id such as module:Env-v0 names a module that lay beside the script."""
    sys.path.append(str(args.script.parent if args.script else Path.cwd()))


@contextmanager
def contained() -> Iterator[None]:
    """A script seeds and tunes the process that it runs in, which here is somebody else's."""
    threads, printed = torch.get_num_threads(), io.StringIO()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            adapters.fork_globals(),
            patch("torch.manual_seed", torch.default_generator.manual_seed),  # not the GPUs'
            patch("platform.libc_ver", return_value=("", "")),  # mallopt cannot be undone
            redirect_stderr(printed),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
    for line in printed.getvalue().splitlines():
        if line.startswith("notice:") and line.endswith("has changed"):
            print(line, file=sys.stderr)


class Saved:
    """After `play`, `env` is the environment as its user makes it, `recipe` says how, and `stack`
    has the layers of what the script made of it, from the outside in."""

    def __init__(self, run: Place, script: Place | None, flags: list[str]) -> None:
        self.run, self.script = Path(run), script_of(Path(run), script)
        self.env: Any = None
        self.recipe: Recipe | None = None
        self.stack: list[Env] = []
        for name, value in {"precision": "float32", "device": "cpu"}.items():
            flags = [f"--{name}={value}", *flags] if hasattr(self.script.Args, name) else flags
        self.args = parse(self.script, [f"--evaluate={self.run}", *flags])
        quiet = {"cuda_graphs", "capture_video", "render"} & vars(self.args).keys()
        self.args = replace(self.args, **dict.fromkeys(quiet, False))
        evaluate = self.script.evaluate

        def hold_back(*given: Any, **named: Any) -> Any:
            if self.run not in [x for x in (*given, *named.values()) if isinstance(x, Path)]:
                return evaluate(*given, **named)  # BDQ choosing between its best and last policy
            self.given, self.named, self.agent = given, named, given[0]
            return []

        with patch.object(self.script, "evaluate", hold_back), refusals(self.script):
            self.script.evaluate_saved(self.run, self.args)

    def play(self, listener: Listener, draws: bool = False, **changes: Any) -> Any:
        """Run `evaluate` with these settings changed, and tell the listener of each step."""
        self.listener, self.draws = listener, draws
        self.real = vars(self.script) | {"make": adapters.make}
        hooks: Any = {"make_atari_envs": self.make_frames, "Alternate": self.alternate}
        args = replace(self.args, **{k: x for k, x in changes.items() if hasattr(self.args, k)})
        given = [args if isinstance(x, self.script.Args) else x for x in self.given]
        with (
            patch.object(adapters, "make", self.make),
            patch.multiple(self.script, create=True, make_envs=self.make_envs, **hooks),
            refusals(self.script),
            suppress(Enough),
        ):
            outcomes = self.script.evaluate(*given, **self.named)
            if self.env is None:
                raise UserError("the script must make its environments with adapters.make")
            return outcomes

    @property
    def is_vector(self) -> bool:
        return isinstance(self.env, gym.vector.VectorEnv)

    def layers(self, kind: type) -> list[Any]:
        """Of those that the script put over its user's environment."""
        added = takewhile(lambda layer: not isinstance(layer, Tidy), self.stack)
        return [layer for layer in added if isinstance(layer, kind)]

    def make(self, env_id: str, kwargs: Any = None, wrappers: Any = (), **options: Any) -> Any:
        options |= {"render_mode": "rgb_array"} if self.draws else {}
        keywords = {**(options.get("settings") or {}), **(kwargs or {})}
        self.recipe = Recipe(env_id, keywords, list(wrappers), format_in(options))
        self.recipe.skip_frames = getattr(self.args, "skip_frames", 1)
        return self.tap(self.real["make"](env_id, kwargs, wrappers, **options))

    def alternate(self, env: Any, frames: int) -> Any:
        mirrored = self.real["Alternate"](env, frames)
        if not self.recipe or (env.env if type(env) in FLATTENERS else env) is not self.env:
            return mirrored  # over a wrapper that no recipe can name, which the check will find
        self.recipe.mirror_frames = frames
        return self.tap(mirrored)

    def make_frames(self, env_id: str, count: int, **options: Any) -> Any:
        kwargs, wrappers = dict(options.get("env_kwargs") or {}), options.get("env_wrappers", ())
        frames = {name: options[name] for name in FRAME_OPTIONS if name in options}
        self.recipe = Recipe(env_id, kwargs, list(wrappers), format_in(options), frames)
        options["video"] = self.draws
        return self.tap(self.real["make_atari_envs"](env_id, count, **options))

    def make_envs(self, *given: Any, **named: Any) -> Any:
        self.envs = envs = self.real["make_envs"](*given, **named)
        self.stack = [x for env in getattr(envs.unwrapped, "envs", [])[:1] for x in layers(env)]
        # A copy may pack the observations itself. The policy then takes those, provided that the
        # environment's own cannot be mistaken for them.
        if self.recipe and not self.is_vector and not self.layers(adapters.Flat):
            shape = envs.single_observation_space.shape
            self.recipe.needs_script = shape != self.env.observation_space.shape
            return self.tap(envs) if self.recipe.needs_script else envs
        return envs

    def tap(self, env: Any) -> Any:
        """Of several that play side by side, the listener hears the first."""
        reset, step, is_vector = env.reset, env.step, isinstance(env, gym.vector.VectorEnv)

        def tapped_reset(**options: Any) -> Any:
            obs, info = reset(**options)
            if env is self.env:
                self.score = 0.0
                self.listener(None, obs[0] if is_vector else obs, self.score)
            return obs, info

        def tapped_step(action: Any) -> Any:
            obs, reward, *_, info = outcome = step(action)
            if env is self.env and is_vector:
                self.listener(action[0], obs[0], info["episode"]["r"][0])
            elif env is self.env:
                self.score += reward
                self.listener(action, obs, self.score)
            return outcome

        self.env, env.reset, env.step = env, tapped_reset, tapped_step
        return env


def format_in(options: dict[str, Any]) -> int:
    return 1 if options.get("legacy") else int(options.get("env_format", 2))
