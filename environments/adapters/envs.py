"""`Envs`: the environments of a run, as every script sees them."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from environments.adapters.base import Array, Env
from environments.adapters.copies import Copy, Worker
from environments.adapters.facts import facts_of
from environments.adapters.masks import options_of

VectorStep = tuple[Array, Array, Array, Array, dict[str, Any]]


class Envs(VectorEnv[Array, Array, Array]):
    """Copies of what `make_env` makes. Each restarts within the step on which it ends.

    Gymnasium's own vector environments would take a tenth of a MuJoCo run, and cannot stack infos
    that vary. The info of a step has:

    - "final_obs": what the step led to, before any restart
    - "episode" and "_episode": as in Gymnasium, scores and lengths so far, and which are final
    - "raw": each environment's own info

    For `evaluation` they do not restart, and Gymnasium's normalisers are frozen. With `workers`
    each copy has a process, whose global generators `seed_globals` must seed. After `close`,
    a `reset` makes them anew, with their state.
    """

    def __init__(
        self,
        make_env: Callable[[], Env],
        num_envs: int,
        evaluation: bool = False,
        workers: bool = False,
        seed_globals: Callable[[int], None] = np.random.seed,
    ) -> None:
        self.home, self.num_envs = os.getcwd(), num_envs
        self.make_copy = partial(Copy, make_env, self.home, evaluation)
        self.has_workers = workers and not evaluation  # one copy gains nothing from a worker
        self.seed_globals = seed_globals
        self.states: list[dict[str, Any]] | None = []  # while closed; None if they were lost
        self.copies: list[Any] = [self.make_copy()]

        facts = facts_of(self.copies[0].env)
        self.is_stateful = bool(self.copies[0].state.layers)
        self.single_observation_space = facts.observation_space
        self.single_action_space = facts.action_space
        self.observation_space = batch_space(facts.observation_space, num_envs)
        self.action_space = batch_space(facts.action_space, num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_fps": facts.fps}
        self.obs_shape: tuple[int, ...] = facts.observation_space.shape or ()
        self.obs_dtype = np.dtype(facts.observation_space.dtype)
        self.action_shape: tuple[int, ...] = facts.action_space.shape or ()
        options = options_of(facts.action_space)
        self.num_actions = int(options[1].max()) if options else 0  # the options of each choice
        self.spaces, self.masked = facts.spaces, facts.masked
        self.time_limit, self.reward_threshold = facts.time_limit, facts.reward_threshold

        if self.has_workers:
            self.copies.pop().close()
        self.open()

    def open(self) -> None:
        while len(self.copies) < self.num_envs:
            if self.has_workers:
                self.copies.append(Worker(self.make_copy, self.seed_globals))
            else:
                self.copies.append(self.make_copy())
        self.closed = False
        self.set_states(self.states or [])

    def each(self, method: str, *columns: Iterable[Any]) -> list[Any]:
        """Call a method of each `Copy`, with its own entry of each column."""
        calls = zip(self.copies, *columns, strict=True)
        if not self.has_workers:
            return [getattr(copy, method)(*arguments) for copy, *arguments in calls]
        for worker, *arguments in calls:
            worker.send(method, *arguments)
        answers = [worker.receive() for worker in self.copies]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        """`seed` is a list, with one for each copy."""
        if self.closed:
            self.open()
        seeds = [None] * self.num_envs if seed is None else seed
        obs, raw = zip(*self.each("reset", seeds), strict=True)
        return self.stack(obs), {"raw": list(raw)}

    def step(self, actions: Array) -> VectorStep:
        steps = zip(*self.each("step", actions), strict=True)
        seen, final, rewards, terminated, truncated, scores, lengths, raw = steps
        if not math.isfinite(sum(rewards) + sum(scores)):  # now, as clipping would hide it
            raise FloatingPointError("the environment gave a non-finite reward")
        obs = self.stack(seen)
        ends = np.array(terminated), np.array(truncated)
        info = {
            "final_obs": self.stack(final) if any(terminated) or any(truncated) else obs,
            "episode": {"r": np.array(scores), "l": np.array(lengths)},
            "_episode": ends[0] | ends[1],
            "raw": list(raw),
        }
        return obs, np.array(rewards, float), *ends, info

    def stack(self, observations: Any) -> Array:
        obs = np.array(observations, self.obs_dtype)
        if self.obs_dtype.kind == "f" and not np.isfinite(obs).all():
            raise FloatingPointError("the environment gave a non-finite observation")
        return obs

    def render(self) -> Any:
        return (self.copies[0].env.render(),)

    def state_dict(self) -> dict[str, Any]:
        """The spaces, and the state of each environment and wrapper that has this method too."""
        if self.is_stateful and not self.closed:
            self.states = None
            self.states = self.each("get_state")
        if self.states is None:
            raise ChildProcessError("the environments' state was lost")
        return {"spaces": self.spaces, "copies": self.states}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Other spaces are refused if `strict`: a policy would read and play nonsense in them."""
        if strict and state["spaces"] != self.spaces:
            problem = f"it was trained with {state['spaces']}, but these are {self.spaces}"
            raise gym.error.Error(f"{problem}; restore them, or train on with --init-from")
        if self.closed:
            self.states = state.get("copies", [])
        else:
            self.set_states(state.get("copies", []))

    def set_states(self, states: list[dict[str, Any]]) -> None:
        if states:
            self.each("set_state", [states[i % len(states)] for i in range(self.num_envs)])

    def close_extras(self, **_: Any) -> None:
        if not (self.has_workers and any(worker.is_busy for worker in self.copies)):
            with suppress(Exception):  # a later `state_dict` says so
                self.state_dict()
        elif self.is_stateful:
            self.states = None
        while self.copies:
            self.copies.pop().close()
        os.chdir(self.home)
