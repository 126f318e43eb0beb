"""Steps several environments together, in this process or in workers.

An environment that ends restarts within the same step. Its last observation is then in
`info["final_obs"]`. Each one's own info, of the step itself, is `info["raw"][i]`: stacking them as
Gymnasium does would fail where they vary.
"""

import os
import signal
from collections import UserDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from environments.adapters.base import Array, Env, Step, Wrapper
from environments.adapters.facts import Facts, facts_of
from environments.adapters.state import get_state, set_state

Maker = Callable[[], Env]
VectorStep = tuple[Array, Array, Array, Array, dict[str, Any]]

STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


def make_vector(makers: Sequence[Maker], workers: bool = False) -> VectorEnv[Array, Array, Array]:
    return Workers(makers) if workers else Serial(makers)


class Serial(SyncVectorEnv[Array, Array]):
    """One after another. Gymnasium's own `step` would take a tenth of a MuJoCo run."""

    def __init__(self, makers: Sequence[Maker]) -> None:
        super().__init__(makers, autoreset_mode=AutoresetMode.SAME_STEP)
        self.restarts, self.dtype = True, self.single_observation_space.dtype

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        if not isinstance(seed, Sequence):
            seed = [None if seed is None else seed + i for i in range(self.num_envs)]
        pairs = zip(self.envs, seed, strict=True)
        obs, raw = zip(*(env.reset(seed=s, options=options) for env, s in pairs), strict=True)
        return np.array(obs, self.dtype), {"raw": list(raw)}

    def step(self, actions: Array) -> VectorStep:
        steps = [env.step(actions[i]) for i, env in enumerate(self.envs)]
        seen, rewards, terminated, truncated, raw = zip(*steps, strict=True)
        obs, info = np.array(seen, self.dtype), dict[str, Any](raw=list(raw))
        if any(terminated) or any(truncated):
            info["final_obs"] = obs.copy()
            for i, env in enumerate(self.envs):
                if (terminated[i] or truncated[i]) and self.restarts:
                    info["raw"][i] = dict(raw[i])  # a reset may clear it
                    obs[i] = env.reset()[0]
        return obs, np.array(rewards, float), np.array(terminated), np.array(truncated), info


class Workers(AsyncVectorEnv[Array, Array]):
    """Gymnasium's worker processes, which raise `ChildProcessError` when one has died."""

    def __init__(self, makers: Sequence[Maker]) -> None:
        sealed = [partial(Sealed, maker, os.getpid()) for maker in makers]
        super().__init__(sealed, autoreset_mode=AutoresetMode.SAME_STEP)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return obs, {"raw": [sealed.data for sealed in info["raw"]]}

    def step(self, actions: Array) -> Any:
        try:
            obs, rewards, terminated, truncated, stacked = super().step(actions)
        except (EOFError, ConnectionError) as error:
            raise ChildProcessError("an environment's worker process has died") from error
        info: dict[str, Any] = {"raw": [sealed.data for sealed in stacked["raw"]]}
        for i in np.flatnonzero(terminated | truncated):
            info.setdefault("final_obs", obs.copy())[i] = stacked["final_obs"][i]
            info["raw"][i] = stacked["final_info"]["raw"][i].data
        return obs, rewards, terminated, truncated, info

    def is_idle(self) -> bool:
        return self._state.value == "default" and all(p.is_alive() for p in self.processes)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if self.is_idle():
            super().close_extras(timeout, terminate=False)
        for worker in self.processes:  # Gymnasium would wait for ever for the missing answers
            worker.kill()
            worker.join()


class Sealed(Wrapper):
    """A worker's environment. Its info travels as one object, which Gymnasium does not open."""

    def __init__(self, maker: Maker, learner: int) -> None:
        for stop in STOPS if os.getpid() != learner else ():
            signal.signal(stop, signal.SIG_IGN)  # it must live on while the learner saves
        super().__init__(maker())

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, {"raw": UserDict(info)}

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {"raw": UserDict(info)}


class Suspendable(Wrapper):
    """`suspend` closes the environment, and the next `reset` makes it anew, with its state.

    `on_seed` is told each seed, in the process in which the environment lives.
    """

    def __init__(self, maker: Maker, on_seed: Callable[[int], None]) -> None:
        super().__init__(maker())
        self.maker, self.on_seed = maker, on_seed
        self.kept: dict[str, Any] | None = None  # its state, while it is suspended

    def suspend(self) -> None:
        if self.kept is None:
            self.kept = get_state(self.env)
            self.env.close()

    close = suspend

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self.kept is not None:
            self.env, state, self.kept = self.maker(), self.kept, None
            set_state(self.env, state, frozen=False)
        if seed is not None:
            self.on_seed(seed)
        return self.env.reset(seed=seed, options=options)

    def read_facts(self) -> Facts:
        return facts_of(self.env)

    @property
    def whole_state(self) -> dict[str, Any]:
        return get_state(self.env) if self.kept is None else self.kept

    @whole_state.setter
    def whole_state(self, state: dict[str, Any]) -> None:
        set_state(self.env, state, frozen=False)
