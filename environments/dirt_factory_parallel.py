"""The dirt factory as a PettingZoo `ParallelEnv`. Make one with `parallel_env(**settings)`."""

from typing import Any

from gymnasium import spaces
from pettingzoo import ParallelEnv

from environments.dirt_factory import Array, DirtFactory


class ParallelFactory(ParallelEnv):  # type: ignore[misc]
    """Takes what `DirtFactory` takes. Each agent has its own view, and gets the team's reward."""

    metadata = DirtFactory.metadata | {"name": "dirt_factory_v0"}

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.world, self.render_mode = DirtFactory(render_mode, **settings), render_mode
        self.possible_agents = [f"cleaner_{i}" for i in range(self.world.settings.num_agents)]
        self.agents: list[str] = []

        views = self.world.observation_space
        assert isinstance(views, spaces.Box)
        self.view_shape = views.shape[-3:]
        self.observation_spaces, self.action_spaces = {}, {}
        for agent in self.possible_agents:
            view = spaces.Box(views.low.min(), views.high.max(), self.view_shape)
            self.observation_spaces[agent] = view
            self.action_spaces[agent] = spaces.Discrete(len(self.world.actions))

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        obs, _ = self.world.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self.by_agent(obs), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        team = self.agents
        obs, reward, terminated, truncated, _ = self.world.step([actions[agent] for agent in team])
        if terminated or truncated:
            self.agents = []
        return (
            self.by_agent(obs),
            dict.fromkeys(team, reward),
            dict.fromkeys(team, terminated),
            dict.fromkeys(team, truncated),
            {agent: {} for agent in team},
        )

    def by_agent(self, obs: Array) -> dict[str, Array]:
        views = obs.reshape(-1, *self.view_shape)  # one agent alone has no axis for the team
        return dict(zip(self.possible_agents, views, strict=True))

    def render(self) -> Any:
        return self.world.render()


parallel_env = ParallelFactory
