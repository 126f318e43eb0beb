"""One copy of an environment, in this process or in a worker of its own."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper, clear_mpi_env_vars

from environments.adapters.base import Env, find, layers
from environments.adapters.own import Own, Score
from environments.adapters.state import State, freeze

STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


class Copy:
    """An environment, with its score and its state. `home` is the working directory to start in."""

    def __init__(self, make_env: Callable[[], Env], home: str, evaluation: bool) -> None:
        os.chdir(home)  # the copy before this one may have moved
        env = make_env()
        self.env = env if find(env, Own) else Own(env)
        score = find(self.env, Score)
        assert score
        self.score, self.state = score, State(self.env)
        self.restarts = not evaluation  # there, a second reset would skip a level
        if evaluation:
            freeze(self.env)

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed_spaces(self.env, seed)
        obs, info = self.env.reset(seed=seed)
        self.score.total, self.score.length = 0.0, 0
        return obs, info

    def step(self, action: Any) -> tuple[Any, ...]:
        final_obs, reward, terminated, truncated, info = self.env.step(action)
        obs, score, length = final_obs, self.score.total, self.score.length
        if (terminated or truncated) and self.restarts:
            final_obs, info = np.array(final_obs), dict(info)  # a reset may reuse them
            obs, _ = self.reset()
        return obs, final_obs, reward, terminated, truncated, score, length, info

    def get_state(self) -> dict[str, Any]:
        return self.state.get()

    def set_state(self, state: dict[str, Any]) -> None:
        self.state.set(state)

    def close(self) -> None:
        self.env.close()


def seed_spaces(env: Env, seed: int) -> None:
    """Each space has a generator of its own, from which `space.sample()` draws."""
    found = {}
    for layer in layers(env):
        for value in layer.action_space, layer.observation_space, *vars(layer).values():
            if isinstance(value, gym.Space):
                found[id(value)] = value
    seeds = np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(len(found))
    for space, own_seed in zip(found.values(), seeds.tolist(), strict=True):
        with suppress(NotImplementedError):
            space.seed(own_seed)


class Worker:
    """A `Copy` in a process of its own: `send` calls a method, and `receive` waits for its result.

    Unlike Gymnasium's workers it lives on after an error, so that its state can still be saved.
    `seed_globals` seeds that process's global generators, at each seeded reset.
    """

    def __init__(self, make_copy: Callable[[], Copy], seed_globals: Callable[[int], None]) -> None:
        self.pipe, other_end = multiprocessing.Pipe()
        functions: Any = make_copy, seed_globals
        arguments = other_end, self.pipe, CloudpickleWrapper(functions)
        self.process = multiprocessing.Process(target=serve, args=arguments, daemon=True)
        with clear_mpi_env_vars():
            self.process.start()
        other_end.close()
        self.is_busy = False

    def send(self, method: str, *arguments: Any) -> None:
        self.is_busy = True
        with suppress(ConnectionError):  # `receive` reports it
            self.pipe.send((method, arguments))

    def receive(self) -> Any:
        """The result, or else the error, which is not raised yet."""
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            return ChildProcessError("an environment's worker process has died")
        self.is_busy = False
        return answer

    def close(self) -> None:
        if not self.is_busy:
            self.send("close")
            self.receive()
        self.process.kill()
        self.process.join()
        self.pipe.close()


def serve(pipe: Connection, learners_end: Connection, functions: CloudpickleWrapper) -> None:
    learners_end.close()  # or this process would not notice that the learner has gone
    for stop in STOPS:
        signal.signal(stop, signal.SIG_IGN)  # it must live on while the learner saves
    make_copy, seed_globals = list[Any](functions.fn)  # type: ignore[call-overload]
    copy = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                copy = copy or make_copy()
                if method == "reset" and arguments[0] is not None:
                    seed_globals(arguments[0])
                pipe.send(getattr(copy, method)(*arguments))
            except (gym.error.Error, FloatingPointError) as error:
                pipe.send(error)
            except Exception:
                pipe.send(RuntimeError(f"in an environment's worker:\n{traceback.format_exc()}"))
