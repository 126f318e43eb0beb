"""The dirt factory: a grid world in which one agent, or a team, cleans dirt that keeps coming.

docs/dirt_factory.md gives the rules.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from environments.levels import DOOR, WALL, read_level

Array = NDArray[Any]
Cell = tuple[int, int]  # row, column

STRAIGHT = {"north": (-1, 0), "east": (0, 1), "south": (1, 0), "west": (0, -1)}
DIAGONAL = {"northeast": (-1, 1), "southeast": (1, 1), "southwest": (1, -1), "northwest": (-1, -1)}
MOVES = STRAIGHT | DIAGONAL
UNSEEN = -1.0


@dataclass(frozen=True)
class Settings:
    """The arguments of `gym.make("DirtFactory-v0", ...)`."""

    # The dirt factory:
    level: str = "rooms"  # rooms, simple, shelves, or the path of a level file
    num_agents: int = 1  # size of the team
    episode_steps: int = 400  # an episode is truncated after this many steps
    diagonals: bool = True  # agents can move diagonally
    no_op: bool = False  # agents have an action that does nothing
    doors: bool = False  # D is a door that must be opened, and not floor
    door_steps: int = 10  # an opened door closes after this many steps, once it is empty
    collisions: bool = False  # agents cannot share a cell
    dirt_interval: int = 4  # steps between falls of dirt
    dirt_share: float = 0.05  # a fall covers a share of the floor drawn uniformly from 0 to this
    dirt_gain: float = 0.1  # dirt that a fall adds to a cell
    max_cell_dirt: float = 1.0  # the most dirt in one cell
    max_total_dirt: float = 20.0  # the most dirt on the whole floor
    clean_amount: float = 1.0  # the most dirt that one clean removes
    smear: float = 0.0  # share of a cell's dirt that an agent drags along as it leaves
    end_when_clean: bool = False  # terminate when no dirt is left
    clean_reward: float = 0.5  # reward for a clean that removes dirt
    failed_clean_reward: float = -0.01  # reward for a clean that removes none
    blocked_reward: float = -0.01  # reward for a blocked move
    view_radius: int = 3  # an agent sees this many cells in each direction
    whole_map: bool = False  # agents see the whole map, through walls, in place of a window
    frame_stack: int = 1  # observations stacked along the channels, oldest first

    def __post_init__(self) -> None:
        limits = {
            "episode_steps door_steps dirt_interval": (1, math.inf),
            "num_agents frame_stack": (1, 256),
            "view_radius": (1, 16),
            "dirt_share smear": (0, 1),
            "dirt_gain max_cell_dirt max_total_dirt clean_amount": (1e-6, math.inf),
            "clean_reward failed_clean_reward blocked_reward": (-math.inf, math.inf),
        }
        for names, (low, high) in limits.items():
            for name in names.split():
                if not (math.isfinite(value := getattr(self, name)) and low <= value <= high):
                    raise ValueError(f"{name} must be finite and from {low} to {high}, not {value}")


@cache
def sight_lines(radius: int) -> Array:
    """[target, cell] is true where the line from a window's centre to the target's centre passes
    through that cell on its way. To touch a corner is not to pass through. Windows are flat."""
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    to_y, to_x = y[:, None], x[:, None]
    on_line = 2 * abs(y * to_x - x * to_y) < abs(to_x) + abs(to_y)
    along = y * to_y + x * to_x
    between: Array = on_line & (along > 0) & (along < to_y**2 + to_x**2)
    return between


class DirtFactory(gym.Env[Array, Any]):
    """Takes the fields of `Settings`. `actions` and `channels` name what the numbers mean.

    The grids have a margin of `view_radius` cells all round, so that a window is a plain slice.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.settings = s = Settings(**settings)
        self.render_mode, self.max_episode_steps = render_mode, s.episode_steps
        level = read_level(s.level, least_floor=max(2, s.num_agents if s.collisions else 1))
        self.margin = s.view_radius
        self.inside = np.s_[self.margin : -self.margin, self.margin : -self.margin]
        self.on_map = np.pad(np.ones(level.shape, dtype=bool), self.margin)
        self.walls = np.pad(level == WALL, self.margin, constant_values=True)
        self.doors = np.pad((level == DOOR) & s.doors, self.margin)
        self.floor: list[Cell] = [
            (y, x) for y, x in np.argwhere(~self.walls & ~self.doors).tolist()
        ]

        self.actions = [*(MOVES if s.diagonals else STRAIGHT), "clean"]
        self.actions += ["no_op"] * s.no_op + ["use_door"] * s.doors
        self.channels = ["obstacles", "dirt", *["agents"] * (s.num_agents > 1)]
        self.channels += ["doors"] * bool(self.doors.any()) + ["self"] * s.whole_map
        view = level.shape if s.whole_map else (2 * s.view_radius + 1,) * 2
        team = (s.num_agents,) if s.num_agents > 1 else ()
        shape = (*team, s.frame_stack * len(self.channels), *view)
        self.observation_space = gym.spaces.Box(UNSEEN, max(1, s.max_cell_dirt), shape, np.float32)
        choices = len(self.actions)
        single = gym.spaces.Discrete(choices)
        self.action_space = gym.spaces.MultiDiscrete([choices] * s.num_agents) if team else single
        self.views: dict[tuple[Cell, bytes], tuple[Array, Array]] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        s = self.settings
        starts = self.np_random.choice(len(self.floor), s.num_agents, replace=not s.collisions)
        self.agents = [self.floor[i] for i in starts]
        self.blocked = self.walls | self.doors
        self.closing_times: dict[Cell, int] = {}  # of the open doors
        self.dirt = np.zeros(self.walls.shape)
        self.steps = 0
        self.frames: deque[Array] = deque(maxlen=s.frame_stack)
        self.drop_dirt()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        s = self.settings
        choices = np.asarray(action).ravel().tolist()
        if len(choices) != s.num_agents or not all(c in range(len(self.actions)) for c in choices):
            raise ValueError(f"{action!r} is not in {self.action_space}")
        self.steps += 1
        # Where the order matters, it is random, so that no agent always has the right of way.
        order = self.np_random.permutation(s.num_agents) if s.collisions else range(s.num_agents)
        reward = sum(self.act(agent, self.actions[choices[agent]]) for agent in order)

        for door, time in list(self.closing_times.items()):
            if self.steps >= time and door not in self.agents:
                self.blocked[door] = True
                del self.closing_times[door]
        terminated = s.end_when_clean and not self.dirt.any()
        if self.steps % s.dirt_interval == 0 and not terminated:
            self.drop_dirt()
        return self.observe(), reward, terminated, self.steps >= s.episode_steps, {}

    def act(self, agent: int, action: str) -> float:
        """Carry out one agent's action, and return its reward."""
        s, (y, x) = self.settings, self.agents[agent]
        if action == "clean":
            if not self.dirt[y, x]:
                return s.failed_clean_reward
            left = self.dirt[y, x] - s.clean_amount
            self.dirt[y, x] = left if left > 1e-9 else 0  # rounding must not leave a speck
            return s.clean_reward
        if action == "use_door":
            for door in ((y + dy, x + dx) for dy, dx in MOVES.values()):
                if self.doors[door]:
                    self.blocked[door] = False
                    self.closing_times[door] = self.steps + s.door_steps
        elif action in MOVES:
            to = y + MOVES[action][0], x + MOVES[action][1]
            if self.blocked[to] or (s.collisions and to in self.agents):
                return s.blocked_reward
            self.agents[agent] = to
            if s.smear:
                dragged = min(s.smear * self.dirt[y, x], s.max_cell_dirt - self.dirt[to])
                self.dirt[y, x] -= dragged
                self.dirt[to] += dragged
        return 0.0

    def drop_dirt(self) -> None:
        s = self.settings
        count = int(self.np_random.random() * s.dirt_share * len(self.floor))
        room = s.max_total_dirt - self.dirt.sum()
        for i in self.np_random.permutation(len(self.floor))[:count].tolist():
            gain = min(s.dirt_gain, s.max_cell_dirt - self.dirt[self.floor[i]], room)
            if gain > 1e-9:
                self.dirt[self.floor[i]] += gain
                room -= gain

    def observe(self) -> Array:
        views = [self.view(agent) for agent in range(len(self.agents))]
        frame = np.array(views) if len(views) > 1 else views[0]
        if self.settings.frame_stack == 1:
            return frame
        self.frames.extend([frame] * (1 if self.frames else self.settings.frame_stack))
        return np.concatenate(self.frames, axis=-3)

    def view(self, agent: int) -> Array:
        """What one agent sees, as (channels, rows, columns)."""
        (y, x), r, whole = self.agents[agent], self.margin, self.settings.whole_map
        window = self.inside if whole else np.s_[y - r : y + r + 1, x - r : x + r + 1]
        # The scenery depends only on the place and on which doors are shut, so it is kept.
        key = (0, 0) if whole else (y, x), self.blocked[window].tobytes()
        if key not in self.views:
            if len(self.views) > 4096:
                self.views.clear()
            self.views[key] = self.scenery(window)
        scenery, seen = self.views[key]
        view = scenery.copy()
        np.copyto(view[1], self.dirt[window], where=seen)
        top, left = window[0].start, window[1].start
        for other, (row, column) in enumerate(self.agents):
            at = row - top, column - left
            if other != agent:
                if 0 <= at[0] < seen.shape[0] and 0 <= at[1] < seen.shape[1] and seen[at]:
                    view[2][at] = 1
            elif whole:
                view[-1][at] = 1
        return view

    def scenery(self, window: tuple[slice, slice]) -> tuple[Array, Array]:
        """A view without dirt or agents, and which of its cells can be seen."""
        blocked, seen = self.blocked[window], self.on_map[window]
        if not self.settings.whole_map:
            seen = seen & ~(sight_lines(self.margin) @ blocked.ravel()).reshape(seen.shape)
        layers = {"obstacles": blocked, "doors": self.doors[window]}
        view = [np.where(seen, layers.get(name, 0), UNSEEN) for name in self.channels]
        return np.array(view, dtype=np.float32), seen

    def render(self) -> Any:
        if self.render_mode == "ansi":
            kinds = [self.walls, self.blocked, self.doors, self.dirt > 0]
            text = np.select(kinds, ["#", "D", "/", "*"], ".")
            for cell in self.agents:
                text[cell] = "@"
            return "".join("".join(row) + "\n" for row in text[self.inside])
        return self.picture() if self.render_mode == "rgb_array" else None

    def picture(self, size: int = 24) -> Array:
        depth = np.sqrt(self.dirt / self.settings.max_cell_dirt)[..., None]  # a little dirt shows
        colours = (1 - depth) * (245, 245, 240) + depth * (110, 60, 10)
        colours[self.doors] = 170, 220, 170
        colours[self.blocked] = 40, 140, 70
        colours[self.walls] = 60, 60, 70
        image: Array = colours[self.inside].astype(np.uint8).repeat(size, 0).repeat(size, 1)
        disc = np.hypot(*(np.indices((size, size)) - (size - 1) / 2)) < 0.35 * size
        for y, x in (np.array(self.agents) - self.margin) * size:
            image[y : y + size, x : x + size][disc] = 30, 110, 220
        return image
