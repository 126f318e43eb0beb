"""A tiny task with a known best policy, which writes down all that is played in it.

An episode starts in one of a few rooms, where the first action chooses a side. Each room asks one
question: a learner with that fault prefers the other side. So that no sound learner does, both
sides take as many steps, which cancels a bonus for each step, and all rewards have one size, so
that learning from their signs changes nothing.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = 2.5  # the size of a reward; not 1, so that a clipped score shows
SIDE = 5  # of the grid, which has a cell for each state
PICTURE = 84  # the side of a picture
CUT_CHANCE = 0.8  # that a time limit falls
MOST_STEPS = 200_000  # in one call; after these, a script is taken never to stop


class Path(NamedTuple):
    """What follows a choice. Later actions make no difference."""

    rewards: tuple[int, ...]  # of each step, in units
    last_seen: str = "nothing"  # the state that is shown as it terminates
    has_time_limit: bool = False  # one that mostly falls after the first step


class Room(NamedTuple):
    best_side: int  # 0 or 1
    best: Path
    worse: Path
    share: float  # of the episodes that start here


QUIZZES = "quiz 1", "quiz 2", "quiz 3", "quiz 4"
ROOMS = {
    "quiz 1": Room(0, Path((1,)), Path((-1,)), 0.08),
    "quiz 2": Room(1, Path((1,)), Path((-1,)), 0.08),
    "quiz 3": Room(1, Path((1,)), Path((-1,)), 0.08),
    "quiz 4": Room(0, Path((1,)), Path((-1,)), 0.08),
    "credit": Room(0, Path((0, 0, 1, 1)), Path((1, 0, -1, -1)), 0.2),
    # The worse side scores more, as time runs out before its losses. The episodes that do go on
    # teach the value of the last observation, even to a learner with a memory or stacked frames.
    "limit": Room(1, Path((-1, 0, 0, 0)), Path((0, -1, -1, -1), has_time_limit=True), 0.36),
    # The best side ends in sight of losses that never come, and the other in sight of gains.
    "terminal": Room(0, Path((1,), "limit worse 1"), Path((0,), "credit best 2"), 0.12),
}


def list_states() -> list[str]:
    states = ["nothing", *ROOMS]
    for name, room in ROOMS.items():
        states += [f"{name} best {step}" for step in range(1, len(room.best.rewards))]
        states += [f"{name} worse {step}" for step in range(1, len(room.worse.rewards))]
    return states


STATES = list_states()
STARTS = [name for name, room in ROOMS.items() for _ in range(round(100 * room.share))]
OBSERVATIONS: dict[str, spaces.Space[Any]] = {
    "vector": spaces.Box(0, 1, (len(STATES),)),
    "grid": spaces.Box(0, 255, (SIDE, SIDE), np.uint8),
    "picture": spaces.Box(0, 255, (PICTURE, PICTURE), np.uint8),
}
OBSERVATIONS["dict"] = spaces.Dict(image=OBSERVATIONS["grid"], vector=OBSERVATIONS["vector"])
GOALS = dict.fromkeys(["achieved_goal", "desired_goal"], spaces.Box(0, 1, (1,)))
OBSERVATIONS["goal"] = spaces.Dict(GOALS | {"observation": OBSERVATIONS["vector"]})
ACTIONS: dict[str, spaces.Space[Any]] = {
    "box": spaces.Box(2, 6, (1,)),  # away from [-1, 1], which a policy must map to it
    "discrete": spaces.Discrete(2),
    "multidiscrete": spaces.MultiDiscrete([2, 2]),
}


def observe(state: str, kind: str) -> Any:
    """One number, cell or patch is lit for each state."""
    index = STATES.index(state)
    if kind == "vector":
        return np.eye(len(STATES), dtype=np.float32)[index]
    if kind == "dict":
        return {"image": observe(state, "grid"), "vector": observe(state, "vector")}
    if kind == "goal":
        return dict.fromkeys(GOALS, np.zeros(1, np.float32)) | {
            "observation": observe(state, "vector")
        }
    grid = np.zeros((SIDE, SIDE), np.uint8)
    grid.flat[index] = 255
    if kind == "grid":
        return grid
    cells = np.arange(PICTURE) * SIDE // PICTURE
    return grid[cells][:, cells]


@dataclass
class Episode:
    room: str
    action: float = 0.0  # the first
    chose_best: bool = False
    score: float = 0.0
    length: int = 0
    is_training: bool = False  # it was followed by a restart; an evaluation seeds each episode


@dataclass
class Journal:
    """What was played in all copies of the task, during one call of a script."""

    interrupt_at: int | None = None  # the step at which Ctrl-C is pressed
    at_first_step: Callable[[], None] | None = None
    steps: int = 0
    episodes: list[Episode] = field(default_factory=list)  # in the order of their ends

    def count_step(self) -> None:
        self.steps += 1
        if self.steps == 1 and self.at_first_step:
            self.at_first_step()
        if self.steps == self.interrupt_at:
            signal.raise_signal(signal.SIGINT)
        if self.steps > MOST_STEPS:
            raise RuntimeError(f"still playing after {MOST_STEPS} steps, far past its end")

    def training(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.is_training]


class Rooms(gym.Env[Any, Any]):
    def __init__(self, observations: str, actions: str, journal: Journal) -> None:
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]
        self.views = {state: observe(state, observations) for state in STATES}
        self.middle = 4.0 if actions == "box" else 0.5
        self.journal = journal
        self.ended: Episode | None = None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self.ended and seed is None:
            self.ended.is_training = True
        self.ended = None
        self.episode = Episode(STARTS[int(self.np_random.random() * len(STARTS))])
        return self.views[self.episode.room], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.journal.count_step()
        episode, room = self.episode, ROOMS[self.episode.room]
        is_first = episode.length == 0
        if is_first:
            episode.action = float(np.asarray(action).flat[0])
            episode.chose_best = (episode.action > self.middle) == room.best_side
        side, path = ("best", room.best) if episode.chose_best else ("worse", room.worse)
        reward = UNIT * path.rewards[episode.length]
        episode.score += reward
        episode.length += 1

        terminated = episode.length == len(path.rewards)
        truncated = is_first and path.has_time_limit and self.np_random.random() < CUT_CHANCE
        if terminated or truncated:
            self.ended = episode
            self.journal.episodes.append(episode)
        state = path.last_seen if terminated else f"{episode.room} {side} {episode.length}"
        return self.views[state], reward, terminated, truncated, {"outcome": (reward, terminated)}

    def compute_reward(self, _achieved: Any, _desired: Any, info: dict[str, Any]) -> Any:
        """There is only one goal, so hindsight changes nothing."""
        return info["outcome"][0]

    def compute_terminated(self, _achieved: Any, _desired: Any, info: dict[str, Any]) -> Any:
        return info["outcome"][1]


def register(observations: str, actions: str, journal: Journal) -> str:
    """Returns the task's id. All that is made under it from now on writes in `journal`."""

    def make(**_: Any) -> Rooms:
        return Rooms(observations, actions, journal)

    env_id = f"Check-{observations}-{actions}-v0"
    gym.registry.pop(env_id, None)
    gym.register(env_id, make, disable_env_checker=True)
    return env_id
