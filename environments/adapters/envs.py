"""`Envs`: the environments of a run, as every script sees them."""

import math
import numbers
import os
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from environments.adapters.base import OWN_REWARD, OWN_STEPS, Array, Env
from environments.adapters.facts import Facts
from environments.adapters.vector import Maker, Suspendable, VectorStep, Workers, make_vector


class Episode(NamedTuple):
    step: int  # on which it ended, counted through all the environments' steps
    score: float  # the environment's own return: unclipped and unshaped
    length: int
    info: dict[str, float]  # the numbers in its last info

    def scalars(self) -> dict[str, float]:
        """Under their TensorBoard tags."""
        own = {f"info/{key}": number for key, number in self.info.items()}
        return {"charts/episodic_return": self.score, "charts/episodic_length": self.length} | own


class Envs(VectorWrapper[Array, Array, Array]):
    """Environments that step together, and restart within the step on which they end.

    `reset` takes a seed for each. The info of a `step` has:

    - "next_obs": the observations, but the true last one where an episode ended
    - "episodes": an `Episode` for each that ended
    - "raw": each environment's own info, as it gave it on this step
    - "episode" and "_episode": as in Gymnasium, the scores and lengths so far, and which are final

    `state_dict` has the state of the environments and wrappers that have such a method themselves.
    """

    def __init__(
        self,
        env: VectorEnv[Array, Array, Array],
        facts: Facts,
        clip_rewards: bool = False,
        life_reward: float = 0.0,  # for an `env` that gives `info["life_lost"]`
    ) -> None:
        super().__init__(env)
        self.facts, self.clip_rewards, self.steps = facts, clip_rewards, 0
        self.life_reward = life_reward
        seen, actions = env.single_observation_space, env.single_action_space
        self.obs_shape: tuple[int, ...] = seen.shape or ()
        self.action_shape: tuple[int, ...] = actions.shape or ()
        sizes = getattr(actions, "nvec", getattr(actions, "n", 0))
        self.choices: Array = np.ravel(sizes)  # the options in each; 0 for continuous actions
        self.num_actions = int(self.choices.max())
        self.sees_floats = np.dtype(seen.dtype).kind == "f"
        self.states: list[dict[str, Any]] = []
        self.is_open = True

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        self.scores, self.lengths = [0.0] * self.num_envs, [0] * self.num_envs
        obs, info = self.env.reset(seed=seed, options=options)
        self.check(obs)
        return obs, info

    def step(self, actions: Array) -> VectorStep:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.check(obs)
        earned = rewards.tolist()
        if not math.isfinite(sum(earned)):  # here, because clipping would hide an infinity
            raise FloatingPointError("the environment gave a non-finite reward")
        for i, raw in enumerate(info["raw"]):
            self.scores[i] += raw.get(OWN_REWARD, earned[i])
            self.lengths[i] += raw.get(OWN_STEPS, 1)

        over = info["_episode"] = info.get("game_over", terminated | truncated)
        info["episode"] = {"r": np.array(self.scores), "l": np.array(self.lengths)}
        info["next_obs"], info["episodes"] = obs, []
        if ended := over.nonzero()[0].tolist():
            info["next_obs"] = obs.copy()
            info["next_obs"][ended] = self.check(info["final_obs"][ended])
            info["episodes"] = [self.end_episode(i, info["raw"][i]) for i in ended]
        self.steps += self.num_envs
        rewards = np.sign(rewards) if self.clip_rewards else rewards
        if self.life_reward:
            rewards = rewards + self.life_reward * info["life_lost"]
        return obs, rewards, terminated, truncated, info

    def check(self, obs: Array) -> Array:
        if self.sees_floats and not np.isfinite(obs).all():
            raise FloatingPointError("the environment gave a non-finite observation")
        return obs

    def end_episode(self, i: int, raw: dict[str, Any]) -> Episode:
        # Each gets a step of its own, because TensorBoard shows only one point a step.
        episode = Episode(self.steps + i + 1, self.scores[i], self.lengths[i], numbers_in(raw))
        self.scores[i], self.lengths[i] = 0.0, 0
        return episode

    @property
    def vector(self) -> Any:
        return self.unwrapped

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of each environment, or of the wrapper of it that has one."""
        self.vector.set_attr(name, [value] * self.num_envs)

    def suspend(self) -> None:
        """Close the environments until the next `reset`: a simulator may allow only one."""
        self.vector.call("suspend")

    def state_dict(self) -> dict[str, Any]:
        answers = not isinstance(self.vector, Workers) or self.vector.is_idle()
        if self.facts.stateful and self.is_open and answers:
            self.states = list(self.vector.get_attr("whole_state"))
        return {"states": self.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.states = saved = state.get("states", [])
        if self.facts.stateful and self.is_open and saved:
            states = [saved[i % len(saved)] for i in range(self.num_envs)]
            self.vector.set_attr("whole_state", states)

    def close(self, **options: Any) -> None:
        """Its state can still be read afterwards."""
        if self.is_open:
            self.state_dict()
            self.is_open = False
            self.env.close(**options)


def numbers_in(info: dict[str, Any]) -> dict[str, float]:
    def is_number(value: Any) -> bool:
        is_array = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf"
        return is_array or isinstance(value, numbers.Real | np.bool_)

    shown = {str(key): value for key, value in info.items() if not str(key).startswith("_")}
    return {key: float(np.asarray(x).item()) for key, x in shown.items() if is_number(x)}


def make_envs(
    maker: Maker,
    num_envs: int,
    seed_worker: Callable[[int], None] | None = None,
    clip_rewards: bool = False,
) -> Envs:
    """`num_envs` of what `maker` makes.

    With `seed_worker`, each has a process, whose global generators that function must seed.
    """
    learner = os.getpid()

    def on_seed(seed: int) -> None:
        if seed_worker and os.getpid() != learner:
            seed_worker(seed)

    def make(first_seed: int) -> Env:
        on_seed(first_seed)  # or all workers would draw the same numbers
        return Suspendable(maker, on_seed)

    makers = [partial(make, random.getrandbits(31) if seed_worker else 0) for _ in range(num_envs)]
    vector: Any = make_vector(makers, workers=seed_worker is not None)
    return Envs(vector, vector.call("read_facts")[0], clip_rewards)
