"""Deep Q-learning (DQN) with independent extensions, in the dirt factory.

    python dqn_factory.py --seed 1
    python dqn_factory.py --num-agents 2 --level shelves --doors
    python dqn_factory.py --env-id CartPole-v1 --preset plain --target-network-frequency 500

DQN is from Mnih et al. 2015, here with a squared error, AdamW and a nearly hard target update.
Each of these has a switch, and they combine freely:

    --dueling           Wang et al. 2016 (arXiv:1511.06581)
    --double-q          van Hasselt et al. 2016 (arXiv:1509.06461)
    --munchausen        Vieillard et al. 2020 (arXiv:2007.14430)
    --curiosity         Pathak et al. 2017 (arXiv:1705.05363)
    --reg-weight        DQNReg, Co-Reyes et al. 2021 (arXiv:2101.03958)
    --combined-replay   Zhang and Sutton 2017 (arXiv:1712.01275)
    --vdn               Sunehag et al. 2018 (arXiv:1706.05296)

The curiosity bonus is worked out when a transition is replayed, not when it is played, so that it
never goes stale. One agent is a team of one: shapes have an agents axis throughout.
"""

import argparse
import copy
import ctypes
import json
import math
import os
import platform
import shlex
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import IO, Any, Literal, NamedTuple, Self, get_type_hints

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import typeguard
import tyro
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from environments.dirt_factory import Settings
from environments.levels import LevelError

Array = NDArray[Any]
Policy = Callable[[Array], Array]  # from observations (agents, obs_size) to actions (agents,)
Episode = tuple[int, float, int]  # the step on which it ended, its return, its length


@dataclass(frozen=True)
class Args(Settings):  # the world's settings are flags too
    env_id: str = "DirtFactory-v0"
    """the dirt factory, or any Gymnasium id with Box observations and Discrete actions"""
    total_timesteps: int = 100_000
    """environment steps"""
    trunk_sizes: tuple[int, ...] = (128, 128)
    """widths of the Q-network's layers"""
    buffer_size: int = 50_000
    """transitions kept for replay"""
    batch_size: int = 64
    """transitions in a gradient step"""
    learning_starts: int = 1_000
    """environment steps before the first update"""
    train_frequency: int = 4
    """steps, or episodes, per update"""
    train_frequency_unit: Literal["steps", "episodes"] = "steps"
    """what --train-frequency counts"""
    gradient_steps: int = 1
    """gradient steps in an update"""
    learning_rate: float = 7e-4
    """AdamW's step size"""
    weight_decay: float = 1e-3
    """AdamW's weight decay"""
    max_grad_norm: float | None = 10.0
    """limit on the norm of the whole gradient"""
    gamma: float = 0.99
    """discount factor"""
    target_network_frequency: int = 5_000
    """environment steps between updates of the target network"""
    tau: float = 0.95
    """share of the way to the online network that the target network then moves"""
    start_e: float = 1.0
    """each agent's chance ε of a random action, at the first step"""
    end_e: float = 0.025
    """ε at the end of its linear fall"""
    exploration_fraction: float = 0.25
    """share of the run over which ε falls"""
    dueling: bool = True
    """separate value and advantage heads"""
    head_sizes: tuple[int, ...] = ()
    """widths of hidden layers in each head"""
    double_q: bool = False
    """the online network picks the next action, or the next policy under Munchausen"""
    munchausen: bool = True
    """add the scaled log-policy to the reward, and use the soft next value"""
    munchausen_tau: float = 0.03
    """temperature of the Munchausen policy"""
    munchausen_alpha: float = 0.9
    """weight of the Munchausen bonus"""
    munchausen_clip: float = -1.0
    """floor of the scaled log-policy"""
    curiosity: bool = True
    """reward the learner for transitions that a forward model predicts badly"""
    feature_sizes: tuple[int, ...] = (64, 32)
    """widths of curiosity's encoder; the last is the number of features"""
    curiosity_sizes: tuple[int, ...] = (64,)
    """widths of hidden layers in the inverse and forward models"""
    curiosity_beta: float = 0.2
    """weight of the forward model's loss; the inverse model's has the rest"""
    curiosity_eta: float = 0.01
    """weight of the curiosity bonus"""
    reg_weight: float = 0.1
    """weight of the chosen Q in the loss (DQNReg); 0 turns it off"""
    combined_replay: bool = True
    """each batch holds the transitions since the last update, up to a quarter of it"""
    vdn: bool = True
    """a team's Q is the sum of its agents'; off, each agent learns alone from the team reward"""
    log_frequency: int = 1_000
    """environment steps between points on the loss curves"""

    seed: int = 1
    """seed of the weights, the sampling and the environments"""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N"""
    num_threads: int | None = None
    """CPU threads to compute with; None is one a core"""
    exp_name: str = Path(__file__).stem
    """name of the experiment, used in the run directory's name"""
    log_dir: str = "runs"
    """where run directories go"""
    run_dir: str | None = None
    """this run's directory, in place of a new name under --log-dir"""
    resume: str | None = None
    """go on with the run in this directory"""
    eval_episodes: int = 10
    """episodes played after training, or by --evaluate; 0 skips them"""
    eval_max_steps: int = 27_000
    """an evaluation episode is cut off after this many steps"""
    capture_video: bool = False
    """save an evaluation episode under videos/ in the run directory"""
    max_minutes: float | None = None
    """stop cleanly after training for this long"""
    checkpoint_minutes: float = 10.0
    """time between checkpoints"""

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except ValueError as error:  # its message starts with the setting's name
            raise UserError(f"--{str(error).replace('_', '-')}") from error
        sizes = "total_timesteps buffer_size batch_size gradient_steps num_threads eval_max_steps"
        periods = "train_frequency target_network_frequency log_frequency"
        require(self, f"{sizes} {periods}", "at least 1", lambda x: x >= 1)
        require(self, "trunk_sizes feature_sizes", "widths", lambda x: min(x, default=0) >= 1)
        require(self, "head_sizes curiosity_sizes", "widths", lambda x: min(x, default=1) >= 1)
        steps = "learning_rate max_grad_norm munchausen_tau max_minutes"
        require(self, steps, "above 0", lambda x: x > 0)
        weights = "weight_decay curiosity_eta reg_weight"
        others = "learning_starts eval_episodes checkpoint_minutes"
        require(self, f"{weights} {others}", "at least 0", lambda x: x >= 0)
        shares = "gamma tau start_e end_e exploration_fraction munchausen_alpha curiosity_beta"
        require(self, shares, "from 0 to 1", lambda x: 0 <= x <= 1)
        require(self, "munchausen_clip", "at most 0", lambda x: -math.inf < x <= 0)
        require(self, "seed", "from 0 to 2**63 - 1", lambda x: 0 <= x < 2**63)
        rule = f"at most --buffer-size ({self.buffer_size})"
        require(self, "batch_size", rule, lambda x: x <= self.buffer_size)


PRESETS: dict[str, dict[str, Any]] = {
    "plain": dict(
        dueling=False, munchausen=False, curiosity=False, reg_weight=0.0, combined_replay=False
    ),
}


# ---- Environments ----


class Team:
    """An environment with observations (agents, obs_size) and actions (agents,), and its score."""

    def __init__(self, args: Args, render: bool = False) -> None:
        changed = [f.name for f in fields(Settings) if getattr(args, f.name) != f.default]
        if changed and "DirtFactory" not in args.env_id:
            raise UserError(f"--{changed[0].replace('_', '-')} is only for DirtFactory-v0")
        settings = {name: getattr(args, name) for name in changed}
        with (
            user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError),
            user_error("bad --level", LevelError),
        ):
            env = gym.make(args.env_id, **settings)
            if args.capture_video and "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{args.env_id} cannot be shown; leave out --capture-video")
            if render:
                env.close()
                env = gym.make(args.env_id, render_mode="rgb_array", **settings)
        self.env, self.close = env, env.close

        seen, space = env.observation_space, env.action_space
        if isinstance(seen, spaces.Box) and isinstance(space, spaces.Discrete):
            self.size, self.num_actions, self.first_action = 1, int(space.n), space.start
        elif (
            isinstance(seen, spaces.Box)
            and isinstance(space, spaces.MultiDiscrete)
            and seen.shape[:1] == space.shape
            and len(set(space.nvec)) == 1
        ):
            self.size, self.num_actions = len(space.nvec), int(space.nvec[0])
            self.first_action = space.start
        else:
            need = "Box observations and Discrete actions, or one of each for every agent of a team"
            raise UserError(f"--env-id {args.env_id} needs {need}")
        # Each agent is told which one it is, as in the VDN paper. Otherwise two that share a cell
        # see the same, and one greedy network keeps them together for the rest of the episode.
        self.roles = np.eye(self.size, self.size if self.size > 1 else 0, dtype=np.float32)
        self.obs_size = seen.low.size // self.size + self.roles.shape[1]
        self.action_shape = space.shape

    def reset(self, seed: int | None = None) -> Array:
        self.score, self.length = 0.0, 0
        return self.observe(self.env.reset(seed=seed)[0])

    def step(self, actions: Array) -> tuple[Array, float, bool, bool]:
        action = (actions if self.action_shape else actions[0]) + self.first_action
        obs, reward, terminated, truncated, _ = self.env.step(action)
        self.score, self.length = self.score + float(reward), self.length + 1
        if not math.isfinite(self.score):
            raise FloatingPointError("non-finite reward")
        return self.observe(obs), float(reward), terminated, truncated

    def observe(self, obs: Array) -> Array:
        if not np.isfinite(obs).all():
            raise FloatingPointError("non-finite observation")
        return np.concatenate([obs.reshape(self.size, -1), self.roles], 1, dtype=np.float32)


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


# ---- Network ----


def mlp(inputs: int, hidden: Sequence[int], outputs: int | None = None) -> nn.Sequential:
    """Leaky ReLU layers, then a linear one if `outputs` is given."""
    sizes, layers = (inputs, *hidden), nn.Sequential()
    for size, next_size in pairwise(sizes):
        layers.extend([nn.Linear(size, next_size), nn.LeakyReLU()])
    return layers.append(nn.Linear(sizes[-1], outputs)) if outputs else layers


class Agent(nn.Module):
    """The Q-network, which all agents of a team share."""

    def __init__(self, team: Team, args: Args, device: torch.device) -> None:
        super().__init__()
        self.trunk = mlp(team.obs_size, args.trunk_sizes)
        self.head = mlp(args.trunk_sizes[-1], args.head_sizes, team.num_actions)
        self.value = mlp(args.trunk_sizes[-1], args.head_sizes, 1) if args.dueling else None
        self.device, self.num_actions = device, team.num_actions
        self.to(device)

    def forward(self, obs: Tensor) -> Tensor:
        """From (..., obs_size): Q-values (..., actions)."""
        hidden = self.trunk(obs.flatten(0, -2))  # once, or each layer would do it again
        q: Tensor = self.head(hidden)
        if self.value is not None:
            q = dueling_q(self.value(hidden), q)
        return q.view(*obs.shape[:-1], -1)

    @torch.inference_mode()
    def act(self, obs: Array) -> Array:
        """Each agent's greedy action."""
        q: Tensor = self(torch.as_tensor(obs, device=self.device))
        return q.cpu().numpy().argmax(-1)  # type: ignore[no-any-return]


class Curiosity(nn.Module):
    """The intrinsic curiosity module (Pathak et al. 2017, section 2.2)."""

    def __init__(self, team: Team, args: Args) -> None:
        super().__init__()
        if not args.curiosity:
            return  # no weights to train or to save
        *hidden, features = args.feature_sizes
        self.encoder = mlp(team.obs_size, hidden, features)
        self.inverse_model = mlp(2 * features, args.curiosity_sizes, team.num_actions)
        self.forward_model = mlp(features + team.num_actions, args.curiosity_sizes, features)

    def forward(self, obs: Tensor, actions: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse model's loss, and half the forward model's squared error (batch, agents)."""
        # Features of length 1. Left free they grow, until the bonus drowns the task's reward.
        encoded = self.encoder(torch.stack([obs, next_obs]))
        features, next_features = nn.functional.normalize(encoded, dim=-1)
        logits = self.inverse_model(torch.cat([features, next_features], -1))
        inverse_loss = nn.functional.cross_entropy(logits.flatten(0, 1), actions.flatten())
        # Only the inverse model shapes the features: the forward one would make them constant.
        chosen = nn.functional.one_hot(actions, logits.shape[-1])
        guess = self.forward_model(torch.cat([features.detach(), chosen], -1))
        return inverse_loss, 0.5 * (guess - next_features.detach()).square().sum(-1)


# ---- Buffer ----


class Batch(NamedTuple):
    obs: Tensor  # (batch, agents, obs_size)
    actions: Tensor  # (batch, agents)
    rewards: Tensor  # (batch, 1), the team's
    next_obs: Tensor  # the true last observation where the episode ended
    alive: Tensor  # (batch, 1): 0 after a terminal state, but 1 after a time limit


class Replay:
    """A ring of transitions. Each is one row, so that a batch is a single gather."""

    def __init__(self, team: Team, capacity: int) -> None:
        self.agents, obs_width = team.size, team.size * team.obs_size
        self.widths = [obs_width, team.size, 1, obs_width, 1]
        with user_error("no room for the replay; lower --buffer-size", MemoryError, ValueError):
            self.rows = np.zeros((capacity, sum(self.widths)), dtype=np.float32)
        self.added, self.episodes = 0, 0
        self.fresh = 0  # transitions added since the last update

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, transition: tuple[Array, Array, float, Array, bool], ended: bool) -> None:
        """Store the fields of a `Batch`, for one step."""
        self.rows[self.added % len(self.rows)] = np.concatenate(transition, axis=None)
        self.added += 1
        self.fresh += 1
        self.episodes += ended

    def sample(self, args: Args, rng: np.random.Generator, device: torch.device) -> Batch:
        slots = rng.integers(len(self), size=args.batch_size)
        if args.combined_replay:
            newest = min(self.fresh, args.batch_size // 4)
            slots[:newest] = np.arange(self.added - newest, self.added) % len(self.rows)
        rows = torch.as_tensor(self.rows[slots], device=device)
        obs, actions, rewards, next_obs, alive = rows.split_with_sizes(self.widths, dim=1)
        shape = len(slots), self.agents, -1
        return Batch(obs.reshape(shape), actions.long(), rewards, next_obs.reshape(shape), alive)

    def state_dict(self) -> dict[str, Any]:
        rows = torch.from_numpy(self.rows[: len(self)])
        return {"rows": rows, "added": self.added, "fresh": self.fresh, "episodes": self.episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.fresh, self.episodes = state["added"], state["fresh"], state["episodes"]
        if state["rows"].shape != self.rows[: len(self)].shape:
            raise ValueError("its replay does not fit --buffer-size and --num-agents")
        self.rows[: len(self)] = state["rows"].numpy()


# ---- The mathematics. Q-values are (batch, agents, actions). ----


def dueling_q(values: Tensor, advantages: Tensor) -> Tensor:
    """Wang et al. 2016, eq. 9."""
    return values + advantages - advantages.mean(-1, keepdim=True)


def pick(q: Tensor, actions: Tensor) -> Tensor:
    return q.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def soft_value(q: Tensor, policy_q: Tensor, tau: float) -> Tensor:
    """Σ π (q - τ log π), with π the softmax of `policy_q` at temperature τ."""
    log_pi = (policy_q / tau).log_softmax(-1)  # subtracts the largest first, so large Q is safe
    return (log_pi.exp() * (q - tau * log_pi)).sum(-1)


def munchausen_bonus(q: Tensor, actions: Tensor, tau: float, alpha: float, clip: float) -> Tensor:
    """alpha · clip(τ log π(a | s)) (Vieillard et al. 2020, eq. 2 and section 4)."""
    return alpha * (tau * pick((q / tau).log_softmax(-1), actions)).clamp(clip, 0)


def dqn_loss(
    agent: Agent, target: Agent, curiosity: Curiosity, batch: Batch, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of a batch with every switch in it, and figures to log."""

    def team(values: Tensor) -> Tensor:  # from (batch, agents), to (batch, 1) under VDN
        return values.sum(1, keepdim=True) if args.vdn and values.shape[1] > 1 else values

    rewards, stats = batch.rewards, {}
    if args.curiosity:
        inverse_loss, surprise = curiosity(batch.obs, batch.actions, batch.next_obs)
        stats = {"inverse_loss": inverse_loss, "forward_loss": surprise.mean()}
        rewards = rewards + args.curiosity_eta * team(surprise.detach())

    with torch.no_grad():
        next_q = target(batch.next_obs)
        policy_q = agent(batch.next_obs) if args.double_q else next_q
        if args.munchausen:
            tau, alpha, clip = args.munchausen_tau, args.munchausen_alpha, args.munchausen_clip
            bonus = munchausen_bonus(target(batch.obs), batch.actions, tau, alpha, clip)
            rewards, next_values = rewards + team(bonus), soft_value(next_q, policy_q, tau)
        else:
            next_values = pick(next_q, policy_q.argmax(-1))
        targets = rewards + args.gamma * batch.alive * team(next_values)

    chosen = team(pick(agent(batch.obs), batch.actions))
    loss = nn.functional.mse_loss(chosen, targets)
    stats |= {"td_loss": loss, "q_values": chosen}
    if args.reg_weight:
        loss = loss + args.reg_weight * chosen.mean()
    if args.curiosity:
        beta = args.curiosity_beta
        loss = loss + (1 - beta) * stats["inverse_loss"] + beta * stats["forward_loss"]
    return loss, stats


def epsilon_at(step: int, args: Args) -> float:
    done = min(1, step / max(1, args.exploration_fraction * args.total_timesteps))
    return args.start_e + (args.end_e - args.start_e) * done


# ---- Collect, update, evaluate ----


def collect(
    team: Team, obs: Array, act: Policy, replay: Replay, epsilon: float, rng: np.random.Generator
) -> tuple[Array, list[Episode]]:
    """Play and store one step. Returns the next `obs`, and the episode if it ended."""
    explorers = [i for i in range(team.size) if rng.random() < epsilon]
    actions = act(obs) if len(explorers) < team.size else np.zeros(team.size, dtype=int)
    for i in explorers:
        actions[i] = rng.integers(team.num_actions)
    next_obs, reward, terminated, truncated = team.step(actions)
    replay.add((obs, actions, reward, next_obs, not terminated), bool(terminated or truncated))
    if terminated or truncated:
        episode = 1, team.score, team.length
        return team.reset(), [episode]
    return next_obs, []


def update(
    agent: Agent,
    target: Agent,
    curiosity: Curiosity,
    optimizer: torch.optim.Optimizer,
    replay: Replay,
    rng: np.random.Generator,
    args: Args,
) -> dict[str, Tensor]:
    """Steps of AdamW on batches from the replay. Returns the figures of the last one."""
    (weights,) = optimizer.param_groups[0]["params"]
    for _ in range(args.gradient_steps):
        batch = replay.sample(args, rng, agent.device)
        loss, stats = dqn_loss(agent, target, curiosity, batch, args)
        weights.grad.zero_()
        loss.backward()
        if not math.isfinite(norm := weights.grad.norm().item()):
            raise FloatingPointError("non-finite loss or gradient")
        if args.max_grad_norm and norm > args.max_grad_norm:
            weights.grad *= args.max_grad_norm / norm
        optimizer.step()
    replay.fresh = 0
    return stats


@torch.no_grad()
def move_target(target: Agent, agent: Agent, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)


def evaluate(agent: Agent, args: Args, directory: Path) -> list[tuple[float, int]]:
    """The return and length of whole episodes, played greedily."""
    episodes: list[tuple[float, int]] = []
    for seed in derive_seeds(args.seed, "evaluation", args.eval_episodes):
        filmed = args.capture_video and not episodes
        with closing(Team(args, render=filmed)) as team:
            fps = team.env.metadata.get("render_fps", 30)
            obs, ended = team.reset(seed), False
            with recording(directory if filmed else None, fps) as film:
                while not ended and team.length < args.eval_max_steps:
                    if film:
                        film.append_data(team.env.render())
                    obs, _, terminated, truncated = team.step(agent.act(obs))
                    ended = terminated or truncated
        episodes.append((team.score, team.length))
    return episodes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    device = set_up_torch(args)
    with closing(Team(args)) as team:
        agent, curiosity = Agent(team, args, device), Curiosity(team, args).to(device)
        target = copy.deepcopy(agent)
        weights = one_vector([agent, curiosity])
        optimizer = torch.optim.AdamW(
            [weights], args.learning_rate, weight_decay=args.weight_decay, fused=True
        )
        act, replay = in_numpy(agent, team), Replay(team, args.buffer_size)
        parts = dict(target=target, curiosity=curiosity, optimizer=optimizer, replay=replay)
        stats: dict[str, Tensor] = {}

        with Run(args, agent=agent, **parts) as run:
            rng_seed, env_seed = derive_seeds(args.seed, f"training from {run.step}", 2)
            rng, obs = np.random.default_rng(rng_seed), team.reset(env_seed)
            while run.continues():
                epsilon = epsilon_at(run.step, args)
                obs, episodes = collect(team, obs, act, replay, epsilon, rng)
                run.advance(1, episodes)

                if args.train_frequency_unit == "steps":
                    due = run.step % args.train_frequency == 0
                else:
                    due = bool(episodes) and replay.episodes % args.train_frequency == 0
                if due and run.step > args.learning_starts:
                    stats = update(agent, target, curiosity, optimizer, replay, rng, args)
                if run.step % args.target_network_frequency == 0:
                    move_target(target, agent, args.tau)

                if run.step % args.log_frequency == 0 or run.step == args.total_timesteps:
                    run.log({f"losses/{name}": x.mean().item() for name, x in stats.items()})
                    run.log({"charts/learning_rate": args.learning_rate, "charts/epsilon": epsilon})
            return run.finish(lambda: evaluate(agent, args, run.dir))


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    with closing(Team(args)) as team:
        agent = Agent(team, args, set_up_torch(args))
    step = load_checkpoint(directory / "checkpoint.pt", agent=agent)["global_step"]
    return make_result(step, evaluate(agent, args, directory))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


def one_vector(networks: Sequence[nn.Module]) -> nn.Parameter:
    """Make the networks' weights views of one vector, and their gradients views of its gradient.

    With layers this small, zeroing, clipping and stepping them one by one costs more than the loss.
    """
    parameters = [p for network in networks for p in network.parameters()]
    weights = nn.Parameter(nn.utils.parameters_to_vector(parameters).detach())
    weights.grad, sizes = torch.zeros_like(weights), [p.numel() for p in parameters]
    views = zip(parameters, weights.data.split(sizes), weights.grad.split(sizes), strict=True)
    for p, values, gradient in views:
        p.data, p.grad = values.view_as(p), gradient.view_as(p)
    return weights


def in_numpy(agent: Agent, team: Team) -> Policy:
    """`agent.act` on NumPy views of the live weights: torch's overhead on one observation would be
    a fifth of the run. A network that this cannot mirror, say after an edit, acts through torch."""

    def mirror(network: Agent) -> Policy:
        # The value head is left out: it cannot change which action is best.
        layers = [m for m in (*network.trunk, *network.head) if isinstance(m, nn.Linear)]
        views = [[p.detach().numpy().T for p in layer.parameters()] for layer in layers]

        def act(x: Array) -> Array:
            for weight, bias in views[:-1]:
                x = x.dot(weight) + bias
                x = np.maximum(x, 0.01 * x)
            return (x.dot(views[-1][0]) + views[-1][1]).argmax(-1)  # type: ignore[no-any-return]

        return act

    with suppress(Exception):  # layers that no longer fit, or that are on a GPU
        trial, rng = copy.deepcopy(agent), np.random.default_rng(0)
        for p in trial.parameters():  # first weights, such as a head of zeros, can hide an edit
            p.data.copy_(torch.as_tensor(rng.normal(0, 0.1, p.shape)))
        obs = rng.normal(0, 3, (1000, team.obs_size)).astype(np.float32)
        if np.array_equal(mirror(trial)(obs), trial.act(obs)):
            return mirror(agent)
    return agent.act


def set_up_torch(args: Args) -> torch.device:
    """Seed and tune this process, and return the device."""
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    name = {"auto": gpus[0] if gpus else "cpu", "cuda": "cuda:0"}.get(args.device, args.device)
    if name not in (devices := ["cpu", *gpus]):
        raise UserError(f"--device {args.device} is not available; use {' or '.join(devices)}")
    if name != "cpu":
        torch.cuda.set_device(name)
    if args.num_threads:
        torch.set_num_threads(args.num_threads)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations for the next minibatch, or the kernel must map and zero them anew.
        for option in (-1, -3):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    torch.manual_seed(args.seed)
    if args.capture_video and args.eval_episodes:  # fail now, not at the end
        advice = "--capture-video cannot draw; with no screen, set MUJOCO_GL to egl or osmesa"
        with closing(Team(args, render=True)) as team, user_error(advice, Exception):
            team.reset()
            team.env.render()
    return torch.device(name)


PACKAGES = ("torch", "numpy", "gymnasium")  # whose versions the result gives


# ---- Run directory: the same in every script ----

FORMAT_VERSION = 1
NEVER_RESTORED = ("resume", "evaluate", "config", "preset", "run_dir", "device")


class UserError(Exception):
    """A mistake that the user can mend. It gets a message, where a bug gets a traceback."""


@contextmanager
def user_error(advice: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UserError(f"{advice} ({' '.join(str(error).split())[:250]})") from error


def require(args: Args, names: str, rule: str, holds: Callable[[Any], bool]) -> None:
    for name in names.split():
        value = getattr(args, name)
        if value is not None and (value == math.inf or not holds(value)):
            raise UserError(f"--{name.replace('_', '-')} must be {rule}, not {value}")


class Run:
    """The run directory, progress bar and stop conditions. `parts` are what a checkpoint holds."""

    def __init__(self, args: Args, **parts: Any) -> None:
        self.args, self.parts, self.step, self.signal = args, parts, 0, 0
        self.returns: deque[float] = deque(maxlen=100)
        game = "".join(c if c.isalnum() or c in "-_." else "-" for c in args.env_id)
        name = f"{game}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.resume or args.run_dir or Path(args.log_dir, name))
        if args.resume:
            checkpoint = load_checkpoint(self.dir / "checkpoint.pt", **parts)
            self.step = checkpoint["global_step"]
            self.returns.extend(checkpoint["recent_returns"])
            torch.manual_seed(derive_seeds(args.seed, f"sampling from {self.step}", 1)[0])
        elif any((self.dir / file).exists() for file in ("config.json", "checkpoint.pt")):
            raise UserError(f"--run-dir {self.dir} already holds a run; --resume goes on with it")
        with user_error(f"cannot write to {self.dir}; change --run-dir or --log-dir", OSError):
            self.dir.mkdir(parents=True, exist_ok=True)
            (self.dir / "config.json").touch(exist_ok=bool(args.resume))  # one of two racers wins

    def __enter__(self) -> Self:
        settings = write_json(self.dir / "config.json", asdict(self.args))
        # purge_step hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(self.dir, purge_step=self.step + 1, max_queue=1000)
        self.writer.add_text("hyperparameters", f"```\n{settings}\n```", self.step)
        in_main = threading.current_thread() is threading.main_thread()
        stops = (signal.SIGINT, signal.SIGTERM) if in_main else ()
        self.handlers = {stop: signal.signal(stop, self.on_signal) for stop in stops}
        self.save()
        print(f"run directory: {self.dir}", file=sys.stderr)
        total, pause = self.args.total_timesteps, 0.5 if sys.stderr.isatty() else 60
        self.bar = tqdm(initial=self.step, total=total, unit="step", mininterval=pause, miniters=1)
        self.first_step, self.started = self.step, time.monotonic()
        return self

    def __exit__(self, *_error: object) -> None:
        self.release()
        self.writer.close()

    def release(self) -> None:
        self.bar.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def on_signal(self, number: int, _frame: object) -> None:
        self.signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def continues(self) -> bool:
        """Whether to go on training. Writes a checkpoint when one is due."""
        if time.monotonic() - self.saved_at >= 60 * self.args.checkpoint_minutes:
            self.save()
        in_time = time.monotonic() - self.started < 60 * (self.args.max_minutes or math.inf)
        return self.step < self.args.total_timesteps and in_time and not self.signal

    def advance(self, steps: int, episodes: list[Episode]) -> None:
        for offset, episode_return, length in episodes:
            self.writer.add_scalar("charts/episodic_return", episode_return, self.step + offset)
            self.writer.add_scalar("charts/episodic_length", length, self.step + offset)
            self.returns.append(episode_return)
            self.bar.set_postfix_str(f"return {fmean(self.returns):.1f}", refresh=False)
        self.step += steps
        self.bar.update(steps)

    def log(self, scalars: dict[str, float]) -> None:
        rate = (self.step - self.first_step) / (time.monotonic() - self.started)
        for tag, value in (scalars | {"charts/SPS": rate}).items():
            if not math.isfinite(value):
                raise FloatingPointError(f"{tag} is non-finite at step {self.step}")
            self.writer.add_scalar(tag, value, self.step)

    def save(self) -> None:
        self.writer.flush()
        save_checkpoint(self.dir / "checkpoint.pt", self.step, list(self.returns), **self.parts)
        self.saved_at = time.monotonic()

    def finish(self, evaluate: Callable[[], list[tuple[float, int]]]) -> dict[str, Any]:
        """Save; then exit if a signal asked for it, or evaluate and return the result."""
        seconds = time.monotonic() - self.started
        training = {
            "seconds": seconds,
            "steps_per_second": (self.step - self.first_step) / seconds or None,
            "train_return_mean": fmean(self.returns) if self.returns else None,
            "run_dir": str(self.dir),
        }
        self.save()
        write_json(self.dir / "result.json", make_result(self.step, []) | training)
        self.release()
        if self.signal:
            script = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else sys.argv[:1]
            command = shlex.join([*script, "--resume", str(self.dir)])
            print(f"stopped at step {self.step}; go on with: {command}", file=sys.stderr)
            raise SystemExit(128 + self.signal)
        result = make_result(self.step, evaluate()) | training
        write_json(self.dir / "result.json", result)
        for name in ("return_mean", "return_std", "length_mean") if result["eval_episodes"] else ():
            self.writer.add_scalar(f"eval/{name}", result[f"eval_{name}"], self.step)
        return result


def make_result(step: int, episodes: list[tuple[float, int]]) -> dict[str, Any]:
    returns, lengths = np.reshape(episodes, (-1, 2)).T
    return {
        "steps": step,
        "seconds": None,
        "steps_per_second": None,
        "eval_return_mean": float(returns.mean()) if episodes else None,
        "eval_return_std": float(returns.std()) if episodes else None,
        "eval_length_mean": float(lengths.mean()) if episodes else None,
        "eval_episodes": len(episodes),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in PACKAGES},
    }


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whenever the process dies, `path` is the old file or the new one."""
    with open(temporary := path.with_suffix(".tmp"), "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> str:
    text = json.dumps(content, indent=2, allow_nan=False, default=os.fspath)
    write_whole(path, lambda file: file.write(f"{text}\n".encode()))
    return text


def save_checkpoint(path: Path, step: int, returns: list[float], **parts: Any) -> None:
    if not all(weights.isfinite().all() for weights in parts["agent"].parameters()):
        raise FloatingPointError(f"the weights are non-finite at step {step}")
    header = {"format_version": FORMAT_VERSION, "global_step": step, "recent_returns": returns}
    states = {name: part.state_dict() for name, part in parts.items()}
    on_cpu = tree_map_only(Tensor, Tensor.cpu, states)  # so that it loads on any machine
    write_whole(path, lambda file: torch.save(header | on_cpu, file))


def load_checkpoint(path: Path, **parts: Any) -> dict[str, Any]:
    with user_error(f"cannot load {path}; use the script and settings that wrote it", Exception):
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format is {checkpoint['format_version']}, not {FORMAT_VERSION}")
        for name, part in parts.items():
            if isinstance(part, torch.optim.Optimizer):  # keep its moments, but today's settings
                checkpoint[name]["param_groups"] = part.state_dict()["param_groups"]
            part.load_state_dict(checkpoint.pop(name))
    return checkpoint


def recording(directory: Path | None, fps: float) -> AbstractContextManager[Any]:
    """A new video in a run's directory, to `append_data` frames to; or None, given None."""
    if directory is None:
        return nullcontext()
    (directory / "videos").mkdir(exist_ok=True)
    path = directory / "videos" / f"{datetime.now():%Y%m%d-%H%M%S-%f}.mp4"
    return imageio.get_writer(path, fps=fps, macro_block_size=2)


# ---- Command line ----


@dataclass(frozen=True)
class Command(Args):
    preset: str | None = None
    """a named group of settings"""
    config: str | None = None
    """a JSON file of settings, such as an earlier run's config.json"""
    evaluate: str | None = None
    """train nothing: play the policy of the run in this directory"""


def read_config(path: Path) -> dict[str, Any]:
    with user_error(f"cannot read settings from {path}", OSError, ValueError):
        config = json.loads(path.read_bytes())
    if not isinstance(config, dict):
        raise UserError(f'{path} must hold a JSON object, such as {{"seed": 2}}')
    settings, types = {}, get_type_hints(Command)
    for name, value in config.items():
        if name not in types:
            raise UserError(f"{path}: unknown setting {name!r}; see --help, and write _ for -")
        settings[name] = tuple(value) if isinstance(value, list) else value
        with user_error(f"{path}: {name} cannot be {value!r}", typeguard.TypeCheckError):
            typeguard.check_type(settings[name], types[name])
    return {name: value for name, value in settings.items() if name not in NEVER_RESTORED}


def parse_args(argv: list[str] | None = None) -> Command:
    """Later wins: defaults, the saved config, --config, --preset, the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--resume", "--evaluate", "--config", "--preset"):
        parser.add_argument(flag, nargs="?")
    first = parser.parse_known_args(argv)[0]
    settings: dict[str, Any] = {}
    if saved := first.resume or first.evaluate:
        settings |= read_config(Path(saved, "config.json"))
    if first.evaluate and settings.get("eval_episodes") == 0:  # that 0 was meant for training
        del settings["eval_episodes"]
    if first.config:
        settings |= read_config(Path(first.config))
    if first.preset and first.preset not in PRESETS:
        raise UserError(f"--preset must be one of {', '.join(PRESETS)}, not {first.preset}")
    defaults = Command()
    vars(defaults).update(settings | PRESETS.get(first.preset, {}))  # checked with the flags, below
    title = (__doc__ or "").partition("\n")[0]
    about = f"{title} Presets: {', '.join(PRESETS)}."
    args = tyro.cli(Command, args=argv, default=defaults, description=about)
    if sum(place is not None for place in (args.resume, args.evaluate, args.run_dir)) > 1:
        raise UserError("give only one of --resume, --evaluate and --run-dir")
    return args


def main(argv: list[str] | None = None) -> None:
    try:
        args = parse_args(argv)
        result = evaluate_saved(Path(args.evaluate), args) if args.evaluate else train(args)
        print(json.dumps(result))
    except (UserError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
