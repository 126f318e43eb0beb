"""The dirt factory's yardstick: a cleaner that walks to the nearest dirt in view."""

from collections import deque
from typing import Any

import numpy as np

from environments.dirt_factory import MOVES, Array, DirtFactory


class ScriptedCleaner:
    """A policy for the whole team. Like a learner, each agent knows only its own observation.

    With no dirt in reach it keeps its heading, and takes a random new one at a wall.
    """

    def __init__(self, world: DirtFactory, seed: int | None = None) -> None:
        self.actions, self.channels = world.actions, world.channels
        self.moves = {name: MOVES[name] for name in world.actions if name in MOVES}
        self.headings = [""] * world.settings.num_agents
        self.rng = np.random.default_rng(seed)

    def __call__(self, obs: Array) -> Any:
        views = obs.reshape(len(self.headings), *obs.shape[-3:])[:, -len(self.channels) :]
        choices = [self.actions.index(self.choose(agent, view)) for agent, view in enumerate(views)]
        return np.array(choices) if len(choices) > 1 else choices[0]

    def choose(self, agent: int, view: Array) -> str:
        layers = dict(zip(self.channels, view, strict=True))
        obstacles, dirt = layers["obstacles"], layers["dirt"]
        centre = np.array(dirt.shape) // 2
        y, x = (np.argwhere(layers["self"] == 1)[0] if "self" in layers else centre).tolist()
        if dirt[y, x] > 0:
            return "clean"

        passable = (obstacles == 0) | (layers.get("doors", 0) == 1)
        unvisited = {(row, column) for row, column in np.argwhere(passable).tolist()} - {(y, x)}
        ways = [name for name, (dy, dx) in self.moves.items() if (y + dy, x + dx) in unvisited]
        if not ways:
            return "clean"
        # Breadth first, remembering the first move of each path.
        queue = deque([(y, x, "")])
        while queue and dirt[queue[0][:2]] <= 0:
            row, column, first = queue.popleft()
            for name, (dy, dx) in self.moves.items():
                if (cell := (row + dy, column + dx)) in unvisited:
                    unvisited.remove(cell)
                    queue.append((*cell, first or name))
        if queue:
            self.headings[agent] = queue[0][2]
        elif self.headings[agent] not in ways:
            self.headings[agent] = ways[self.rng.integers(len(ways))]
        dy, dx = MOVES[self.headings[agent]]
        return "use_door" if obstacles[y + dy, x + dx] else self.headings[agent]
