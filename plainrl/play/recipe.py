"""The environment that a policy is meant for, made again with no script and no torch."""

import base64
import json
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, Self

import gymnasium as gym
import numpy as np

from environments import adapters
from environments.adapters.base import Env, Step, find
from environments.adapters.masks import keep_masks
from environments.adapters.packing import unpack
from environments.adapters.state import State, freeze
from environments.symmetry import Alternate
from plainrl import formats
from plainrl.errors import UserError, user_error
from plainrl.hiding import HIDDEN, hide_text, texts_in

FORMAT = 4  # of the metadata


@contextmanager
def same_task() -> Iterator[None]:
    """A constructor may draw its task from the global generators. The scripts seed them with 0."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(0)
        yield


def holds(packed: dict[str, Any], text: str) -> bool:
    """Whether a state has this text in it. A short one may be among its bytes by chance."""
    is_in_bytes = len(text) > 5 and text.encode(errors="replace") in packed["bytes"]
    return is_in_bytes or any(text in held for held in texts_in(unpack(packed)))


@dataclass
class Recipe:
    env_id: str
    env_kwargs: dict[str, Any]  # with those that the script has flags for, such as the level
    env_wrappers: list[str]
    env_frames: dict[str, Any] | None = None  # the sticky actions, if the policy sees frames
    env_state: dict[str, Any] = field(default_factory=dict)  # of wrappers, such as a normaliser
    mirror_frames: int | None = None
    skip_frames: int = 1
    needs_script: bool = False  # a copy prepares the observations in a way of its own

    def metadata(self, private: Mapping[str, Any]) -> dict[str, str]:
        """It holds none of the text in the `private` keywords."""
        layers = {}
        for name, packed in self.env_state.get("layers", {}).items():
            if packed["tensors"]:
                raise UserError(f"the state of {name[:-2]} holds tensors; load_policy can play it")
            if any(holds(packed, text) for text in texts_in(dict(private)) if text):
                problem = f"the state of {name[:-2]} holds text from --env-kwargs"
                raise UserError(f"{problem}; if that is no secret, give --show-text")
            layers[name] = base64.b64encode(packed["bytes"]).decode()
        public = vars(self) | {"env_kwargs": self.env_kwargs | hide_text(dict(private))}
        public["env_state"] = self.env_state | {"layers": layers} if layers else {}
        public["format_version"] = FORMAT
        return {name: json.dumps(x) for name, x in public.items()} | {"env_id": self.env_id}

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Self:
        with user_error("this metadata is incomplete; export the run again", KeyError, ValueError):
            if "format_version" not in metadata:
                metadata = formats.upgrade_metadata(metadata)
            if int(metadata["format_version"]) > FORMAT:
                raise UserError("this file is from a later release of plainrl")
            others = {x.name: json.loads(metadata[x.name]) for x in fields(cls)[1:]}
            layers = others["env_state"].get("layers", {})
            for name, text in layers.items():
                layers[name] = {"bytes": base64.b64decode(text), "tensors": []}
            return cls(metadata["env_id"], **others)

    def make(self, render_mode: str | None = None, **keywords: Any) -> Env:
        if self.needs_script:
            raise UserError("only its script can make it; use load_policy(run).make_env()")
        hidden = {name for name, x in self.env_kwargs.items() if HIDDEN in texts_in(x)}
        if missing := ", ".join(sorted(hidden - keywords.keys())):
            raise UserError(f"give make_env the keywords {missing}, or export with --show-text")
        kwargs, changed = self.env_kwargs | keywords, keywords.keys() - hidden
        if self.env_frames is not None:
            return OneGame(self.make_frames(kwargs, changed, bool(render_mode)))

        with same_task():
            env = adapters.make(self.env_id, kwargs, self.env_wrappers, render_mode)
        self.restore(env, changed)
        if self.mirror_frames:
            env = Alternate(adapters.flatten(env), self.mirror_frames)
        env = keep_masks(env)
        return adapters.Hold(env, self.skip_frames) if self.skip_frames > 1 else env

    def make_frames(self, kwargs: dict[str, Any], changed: set[str], video: bool) -> Any:
        """As the Atari scripts make their games for evaluation."""
        from common.atari import AtariEnvs, atari_options, needs_python  # slow to import
        from environments.adapters.images import ImageEnvs, make_image_game

        assert self.env_frames
        sticky = self.env_frames["sticky_actions"]
        options = atari_options(self.env_id, kwargs, sticky)
        if options and not needs_python(options) and not self.env_wrappers:
            return AtariEnvs(options, 1, serve=True, video=video, num_threads=1)
        with same_task():
            env = make_image_game(self.env_id, kwargs, self.env_wrappers, sticky, True, video)
        self.restore(env, changed)
        return ImageEnvs(lambda: env, 1, evaluation=True)

    def restore(self, env: Env, changed: set[str]) -> None:
        """As in the scripts, the `changed` keywords win over the saved state."""
        freeze(env)
        if self.env_state:
            state = State(env)
            kept = {name: x for name, x in state.keywords.items() if name not in changed}
            state.set(self.env_state | {"keywords": kept})


def first_copy(envs: Any) -> Any:
    """The `Copy` that holds the environment. ale-py's emulators have none."""
    return getattr(envs.unwrapped, "copies", [None])[0]


def buttons_of(envs: Any) -> Any:
    """The layer that numbers the game's own actions, if there is one."""
    from environments.adapters.images import Buttons  # slow to import

    copy = first_copy(envs)
    return find(copy.env, Buttons) if copy else None


class OneGame(gym.Env[Any, Any]):
    """What a script's `make_envs` shows, with the game's own actions. An episode is a game."""

    def __init__(self, envs: Any) -> None:
        self.envs, self.buttons = envs, buttons_of(envs)
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        if self.buttons:
            self.action_space = self.buttons.env.action_space

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.envs.reset(seed=None if seed is None else [seed])[0][0], {}

    def step(self, action: Any) -> Step:
        if self.buttons:
            action = self.buttons.table.tolist().index(np.asarray(action).tolist())
        _, rewards, terminated, truncated, info = self.envs.step(np.asarray(action)[None])
        ends = bool(terminated[0]), bool(truncated[0])
        return info["final_obs"][0], float(rewards[0]), *ends, info["raw"][0]

    def render(self) -> Any:
        return (self.envs.render() or [None])[0]

    def close(self) -> None:
        self.envs.close()
