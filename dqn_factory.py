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

Munchausen, curiosity and DQNReg add to the reward, so they can change which policy is best where
rewards are small. They are on by default only in the factory.

The curiosity bonus is worked out when a transition is replayed, not when it is played, so that it
never goes stale. One agent is a team of one: shapes have an agents axis throughout.
"""

import argparse
import copy
import ctypes
import errno
import importlib
import io
import json
import math
import mmap
import os
import platform
import random
import re
import reprlib
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from datetime import datetime
from functools import cache, cached_property, partial
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import IO, Annotated, Any, Literal, NamedTuple, Self, get_args, get_type_hints

import filelock
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pydantic
import torch
import tyro
from annotated_types import Ge, Gt, Le, Lt, MinLen
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from environments import adapters
from environments.dirt_factory import Settings
from environments.levels import SHIPPED, LevelError

Array = NDArray[Any]
Policy = Callable[[Array], Array]  # from observations (agents, obs_size) to actions (agents,)
Episode = tuple[int, float, int]  # the step on which it ended, its return, its length

# The ranges of settings, with the words that a refusal uses.
Count = Annotated[int, Ge(1), Lt(2**63), "a whole number, at least 1"]
Whole = Annotated[int, Ge(0), Lt(2**63), "a whole number from 0 to 2**63 - 1"]
Size = Annotated[int, Ge(1), Le(100_000), "a whole number, at least 1 and at most 100,000"]
Positive = Annotated[float, Gt(0), "above 0"]
NonNegative = Annotated[float, Ge(0), "at least 0"]
Fraction = Annotated[float, Ge(0), Le(1), "from 0 to 1"]
Widths = Annotated[tuple[Size, ...], MinLen(1), "one or more such widths"]


@dataclass(frozen=True)
class Args(Settings):  # the world's settings are flags too
    env_id: str = "DirtFactory-v0"
    """the dirt factory, or any Gymnasium id with Discrete or MultiDiscrete actions"""
    total_timesteps: Count = 100_000
    """environment steps"""
    trunk_sizes: Widths = (128, 128)
    """widths of the Q-network's layers"""
    buffer_size: Count = 50_000
    """transitions kept for replay"""
    batch_size: Count = 64
    """transitions in a gradient step"""
    learning_starts: Whole = 1_000
    """environment steps before the first update"""
    train_frequency: Count = 4
    """steps, or episodes, per update"""
    train_frequency_unit: Literal["steps", "episodes"] = "steps"
    """what --train-frequency counts"""
    gradient_steps: Count = 1
    """gradient steps in an update"""
    learning_rate: Positive = 7e-4
    """AdamW's step size"""
    weight_decay: NonNegative = 1e-3
    """AdamW's weight decay"""
    max_grad_norm: Positive | None = 10.0
    """limit on the norm of the whole gradient"""
    gamma: Fraction = 0.99
    """discount factor"""
    target_network_frequency: Count = 5_000
    """environment steps between updates of the target network"""
    tau: Fraction = 0.95
    """fraction of the way to the online network that the target network then moves"""
    start_e: Fraction = 1.0
    """each agent's chance epsilon of a random action, at the first step"""
    end_e: Fraction = 0.025
    """epsilon at the end of its linear fall"""
    exploration_fraction: Fraction = 0.25
    """fraction of the run over which epsilon falls"""
    dueling: bool = True
    """separate value and advantage heads"""
    head_sizes: tuple[Size, ...] = ()
    """widths of hidden layers in each head"""
    double_q: bool = False
    """the online network picks the next action, or the next policy under Munchausen"""
    munchausen: tyro.conf.DisallowNone[bool | None] = None
    """add the scaled log-policy to the reward, and use the soft next value; on in the factory"""
    munchausen_tau: Positive = 0.03
    """temperature of the Munchausen policy"""
    munchausen_alpha: Fraction = 0.9
    """weight of the Munchausen bonus"""
    munchausen_clip: Annotated[float, Le(0), "at most 0"] = -1.0
    """floor of the scaled log-policy"""
    curiosity: tyro.conf.DisallowNone[bool | None] = None
    """reward the learner for transitions that a forward model predicts badly; on in the factory"""
    feature_sizes: Widths = (64, 32)
    """widths of curiosity's encoder; the last is the number of features"""
    curiosity_sizes: tuple[Size, ...] = (64,)
    """widths of hidden layers in the inverse and forward models"""
    curiosity_beta: Fraction = 0.2
    """weight of the forward model's loss; the inverse model's has the rest"""
    curiosity_eta: NonNegative = 0.01
    """weight of the curiosity bonus"""
    reg_weight: NonNegative | None = None
    """weight of the chosen Q in the loss (DQNReg); 0.1 in the factory, and 0 elsewhere"""
    combined_replay: bool = True
    """each batch holds the transitions since the last update, up to a quarter of it"""
    vdn: bool = True
    """a team's Q is the sum of its agents'; off, each agent learns alone from the team reward"""
    log_frequency: Count = 1_000
    """environment steps between points on the loss curves"""

    seed: Whole = 1
    """seed of the weights, the sampling and the environments"""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N"""
    num_threads: Annotated[int, Ge(1), Le(1024), "at least 1 and at most 1,024"] | None = None
    """CPU threads to compute with; None is 1, as more do not help a network this small"""
    exp_name: str = Path(__file__).stem
    """name of the experiment, used in the run directory's name"""
    log_dir: str = "runs"
    """where run directories go"""
    run_dir: str | None = None
    """this run's directory, in place of a new name under --log-dir"""
    resume: str | None = None
    """go on with the run in this directory"""
    eval_episodes: Annotated[int, Ge(0), Le(10**6), "a whole number from 0 to a million"] = 10
    """episodes played after training, or by --evaluate; 0 skips them"""
    eval_max_steps: Count = 27_000
    """an evaluation episode is cut off after this many steps"""
    capture_video: bool = False
    """save an evaluation episode under videos/ in the run directory"""
    max_minutes: Positive | None = None
    """stop cleanly after training for this long"""
    checkpoint_minutes: NonNegative = 10.0
    """time between checkpoints"""

    _: KW_ONLY
    auto_resume: bool = False
    """with --run-dir: start the run, go on with it, or print its result, whichever is due"""
    track: bool = False
    """log to Weights & Biases too"""
    wandb_project_name: str = "plainrl"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team"""
    env_kwargs: dict[str, pydantic.JsonValue] = field(default_factory=dict, hash=False)
    """keywords for gym.make, as a JSON object"""
    env_wrappers: tuple[str, ...] = ()
    """wrappers for each environment, as module:Name, innermost first"""
    legacy_env: bool = False
    """prepare the environment as runs of format 1 did; it is set for those"""

    team: bool = True
    """with MultiDiscrete actions, take each row of the observation for one agent of a team"""

    def __post_init__(self) -> None:
        check_settings(self)
        choose_for_task(self)
        try:
            super().__post_init__()
        except ValueError as error:  # its message starts with the setting's name
            raise UserError(f"--{str(error).replace('_', '-')}") from error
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
        self.env = make_env(args, render)
        self.close = self.env.close
        seen, space = self.env.observation_space, self.env.action_space
        self.action_shape, self.combinations = space.shape, None
        if isinstance(space, spaces.Discrete):
            self.size, self.num_actions = 1, int(space.n)
        elif not isinstance(space, spaces.MultiDiscrete):
            raise UserError(f"--env-id {args.env_id} needs Discrete or MultiDiscrete actions")
        elif is_team(seen, space, args):
            self.size, self.num_actions = len(space.nvec), int(space.nvec[0])
        else:  # one agent with several choices: each combination is an action
            with user_error(f"--env-id {args.env_id}", gym.error.Error):
                self.combinations = adapters.joint_actions(space)
            self.size, self.num_actions = 1, len(self.combinations)
        self.first_action = space.start
        # Each agent is told which one it is, as in the VDN paper. Otherwise two that share a cell
        # see the same, and one greedy network keeps them together for the rest of the episode.
        self.roles = np.eye(self.size, self.size if self.size > 1 else 0, dtype=np.float32)
        self.obs_size = spaces.flatdim(seen) // self.size + self.roles.shape[1]

    def reset(self, seed: int | None = None) -> Array:
        self.score, self.length = 0.0, 0
        return self.observe(self.env.reset(seed=seed)[0])

    def step(self, actions: Array) -> tuple[Array, float, bool, bool]:
        if self.combinations is not None:
            action = self.combinations[actions[0]].copy()
        else:
            action = (actions if self.action_shape else actions[0]) + self.first_action
        obs, reward, terminated, truncated, _ = self.env.step(action)
        self.score += float(reward)
        self.length += 1
        if not math.isfinite(self.score):
            raise FloatingPointError("non-finite reward")
        return self.observe(obs), float(reward), terminated, truncated

    def observe(self, obs: Array) -> Array:
        if not np.isfinite(obs).all():
            raise FloatingPointError("non-finite observation")
        return np.concatenate([obs.reshape(self.size, -1), self.roles], 1, dtype=np.float32)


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
        hidden = self.trunk(obs.flatten(0, -2))  # one row for each agent of each transition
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
        predicted = self.forward_model(torch.cat([features.detach(), chosen], -1))
        return inverse_loss, 0.5 * (predicted - next_features.detach()).square().sum(-1)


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
        copy_rows(self.rows, state["rows"])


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
    """The loss of a batch with every switch in it, and metrics to log."""

    def team(values: Tensor) -> Tensor:  # from (batch, agents), to (batch, 1) under VDN
        return values.sum(1, keepdim=True) if args.vdn and values.shape[1] > 1 else values

    rewards, metrics = batch.rewards, {}
    if args.curiosity:
        inverse_loss, forward_errors = curiosity(batch.obs, batch.actions, batch.next_obs)
        metrics = {"inverse_loss": inverse_loss, "forward_loss": forward_errors.mean()}
        intrinsic_rewards = args.curiosity_eta * team(forward_errors.detach())
        rewards = rewards + intrinsic_rewards

    with torch.no_grad():
        next_q = target(batch.next_obs)
        policy_q = agent(batch.next_obs) if args.double_q else next_q
        if args.munchausen:
            tau, alpha, clip = args.munchausen_tau, args.munchausen_alpha, args.munchausen_clip
            bonus = munchausen_bonus(target(batch.obs), batch.actions, tau, alpha, clip)
            rewards = rewards + team(bonus)
            next_values = soft_value(next_q, policy_q, tau)
        else:
            next_values = pick(next_q, policy_q.argmax(-1))
        targets = rewards + args.gamma * batch.alive * team(next_values)

    chosen = team(pick(agent(batch.obs), batch.actions))
    loss = nn.functional.mse_loss(chosen, targets)
    metrics |= {"td_loss": loss, "q_values": chosen}
    if args.reg_weight:
        loss = loss + args.reg_weight * chosen.mean()
    if args.curiosity:
        beta = args.curiosity_beta
        loss = loss + (1 - beta) * metrics["inverse_loss"] + beta * metrics["forward_loss"]
    return loss, metrics


def epsilon_at(step: int, args: Args) -> float:
    progress = min(1, step / max(1, args.exploration_fraction * args.total_timesteps))
    return args.start_e + (args.end_e - args.start_e) * progress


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
    """Steps of the optimiser on batches from the replay. Returns the metrics of the last one."""
    parameters = weights_of(optimizer)
    for _ in range(args.gradient_steps):
        batch = replay.sample(args, rng, agent.device)
        loss, metrics = dqn_loss(agent, target, curiosity, batch, args)
        for p in parameters:  # all that `optimizer.zero_grad()` does, in far less time
            p.grad = None
        loss.backward()
        clip_gradients(parameters, args.max_grad_norm)
        optimizer.step()
    replay.fresh = 0
    return metrics


def update_is_due(step: int, episode_ended: bool, replay: Replay, args: Args) -> bool:
    if step <= args.learning_starts:
        return False
    if args.train_frequency_unit == "steps":
        return step % args.train_frequency == 0
    return episode_ended and replay.episodes % args.train_frequency == 0


@torch.no_grad()
def move_target(target: Agent, agent: Agent, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)
    for old_buffer, new_buffer in zip(target.buffers(), agent.buffers(), strict=True):
        old_buffer.copy_(new_buffer)  # such as the statistics of a normaliser


def set_learning_rate(optimizer: torch.optim.Optimizer, args: Args) -> float:
    """Give the optimiser today's rate, and return its first group's.

    Each parameter group keeps its ratio to --learning-rate. One that a scheduler of
    `torch.optim.lr_scheduler` drives is left to it.
    """
    for group in optimizer.param_groups:
        ratio = group.setdefault("lr_ratio", group["lr"] / args.learning_rate)
        if "initial_lr" not in group:
            group["lr"] = ratio * args.learning_rate
    return float(optimizer.param_groups[0]["lr"])


def evaluate(agent: Agent, args: Args, directory: Path) -> list[tuple[float, int]]:
    """The return and length of whole episodes, played greedily."""
    seed_globals(args.seed, "evaluation")
    episodes: list[tuple[float, int]] = []
    for seed in derive_seeds(args.seed, "evaluation", args.eval_episodes):
        recorded = args.capture_video and not episodes
        with closing(Team(args, render=recorded)) as team:
            fps = team.env.metadata.get("render_fps", 30)
            obs, ended = team.reset(seed), False
            with recording(directory if recorded else None, fps) as video:
                while not ended and team.length < args.eval_max_steps:
                    if video:
                        video.append_data(team.env.render())
                    obs, _, terminated, truncated = team.step(agent.act(obs))
                    ended = terminated or truncated
        episodes.append((team.score, team.length))
    return episodes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    args = with_saved_settings(args)
    device = set_up_torch(args)
    with ExitStack() as open_env:
        team = open_env.enter_context(closing(Team(args)))
        agent = Agent(team, args, device)
        curiosity = Curiosity(team, args).to(device)
        target = copy.deepcopy(agent)
        parameters = [*agent.parameters(), *curiosity.parameters()]
        optimizer = torch.optim.AdamW(
            parameters, args.learning_rate, weight_decay=args.weight_decay, fused=True
        )
        replay = Replay(team, args.buffer_size)
        parts = dict(target=target, curiosity=curiosity, optimizer=optimizer, replay=replay)
        metrics: dict[str, Tensor] = {}

        with Run(args, agent=agent, **parts) as run:
            announce_task(team, args)
            act = in_numpy(agent, team)  # `agent.act`, or a faster copy that is checked against it
            rng_seed, env_seed = derive_seeds(args.seed, f"training from {run.step}", 2)
            rng = np.random.default_rng(rng_seed)
            obs = team.reset(env_seed)
            while run.continues():
                step = run.step + 1
                epsilon = epsilon_at(run.step, args)
                learning_rate = set_learning_rate(optimizer, args)

                obs, episodes = collect(team, obs, act, replay, epsilon, rng)
                if update_is_due(step, bool(episodes), replay, args):
                    metrics = update(agent, target, curiosity, optimizer, replay, rng, args)
                if step % args.target_network_frequency == 0:
                    move_target(target, agent, args.tau)

                run.advance(1, episodes)
                if step % args.log_frequency == 0 or step == args.total_timesteps:
                    run.log({f"losses/{name}": x.mean().item() for name, x in metrics.items()})
                    run.log({"charts/learning_rate": learning_rate, "charts/epsilon": epsilon})
            open_env.close()  # before the evaluation opens its own
            return run.finish(lambda: evaluate(agent, args, run.dir))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


def in_factory(args: Args) -> bool:
    return "DirtFactory" in args.env_id


def choose_for_task(args: Args) -> None:
    """Settle the switches that were left at None: on in the factory, or if the user tuned them."""

    def is_on(*prefixes: str) -> bool:
        own = [f for f in fields(Args) if f.name.startswith(prefixes)]
        return in_factory(args) or any(getattr(args, f.name) != f.default for f in own)

    if args.munchausen is None:
        object.__setattr__(args, "munchausen", is_on("munchausen_"))
    if args.curiosity is None:
        object.__setattr__(args, "curiosity", is_on("curiosity_", "feature_sizes"))
    if args.reg_weight is None:
        object.__setattr__(args, "reg_weight", 0.1 if in_factory(args) else 0.0)


def make_env(args: Args, render: bool = False) -> gym.Env[Array, Any]:
    """An environment whose observations are a `Box`."""
    names = [f.name for f in fields(Settings) if getattr(args, f.name) != f.default]
    if names and not in_factory(args):
        raise UserError(f"{flag(names[0])} is only for DirtFactory-v0")
    with (
        user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError),
        user_error("bad --level", LevelError),
    ):
        env = adapters.make(
            args.env_id,
            args.env_kwargs,
            args.env_wrappers,
            render_mode="rgb_array" if render else None,
            settings={name: getattr(args, name) for name in names},
            legacy=args.legacy_env,
        )
        return env if isinstance(env.observation_space, spaces.Box) else adapters.flatten(env)


def is_team(seen: spaces.Space[Any], space: spaces.MultiDiscrete, args: Args) -> bool:
    """Whether the observation has a row for each choice. One vector is one agent's."""
    shape = seen.shape or ()
    has_rows = shape[:1] == space.shape and (len(shape) > 1 or args.legacy_env)
    return args.team and has_rows and len(set(space.nvec)) == 1


def announce_task(team: Team, args: Args) -> None:
    if team.size > 1:
        other = "" if in_factory(args) else "; if they are one agent, pass --no-team"
        notify(f"a team of {team.size} agents: each sees its own row of the observation{other}")
    if (args.munchausen or args.curiosity or args.reg_weight) and not in_factory(args):
        terms = "--munchausen, --curiosity and --reg-weight"
        notify(f"notice: where rewards are small, {terms} can change which policy is best")


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


def in_numpy(agent: Agent, team: Team) -> Policy:
    """`agent.act` on NumPy views of the live weights: torch's overhead on one observation would be
    a fifth of the run. It is compared with `agent.act` now, on random weights, and then all through
    the run, on every 50 observations. Once an edit makes the two differ, `agent.act` takes over.
    """
    notice = "notice: acting in torch, since the faster NumPy copy does not match this network"
    recent: list[Array] = []
    matches = False

    def mirror(network: Agent) -> Callable[[Array], Array]:
        # The value head is left out: it cannot change which action is best.
        layers = [m for m in (*network.trunk, *network.head) if isinstance(m, nn.Linear)]
        *hidden, last = [[p.detach().numpy().T for p in layer.parameters()] for layer in layers]

        def advantages(x: Array) -> Array:
            for weight, bias in hidden:
                x = x @ weight + bias
                x = np.maximum(x, 0.01 * x)
            return np.asarray(x @ last[0] + last[1])

        return advantages

    def agree(network: Agent, obs: Array) -> bool:
        copied = advantages if network is agent else mirror(network)
        q = copied(obs[:, None])[:, 0]  # row by row: one large product would wake NumPy's threads
        chosen = np.take_along_axis(q, network.act(obs)[:, None], axis=1)[:, 0]
        return bool(np.allclose(chosen, q.max(1), rtol=1e-4, atol=1e-5))  # rounding may break a tie

    def act(obs: Array) -> Array:
        nonlocal matches
        if matches:
            recent.append(obs)
        if len(recent) == 50:
            matches = agree(agent, np.concatenate(recent))
            recent.clear()
            if not matches:
                notify(notice)
        return advantages(obs).argmax(-1) if matches else agent.act(obs)

    if agent.device.type != "cpu":
        return agent.act
    with suppress(Exception):  # layers that no longer fit
        advantages, trial, rng = mirror(agent), copy.deepcopy(agent), np.random.default_rng(0)
        for p in trial.parameters():  # first weights, such as a head of zeros, can hide an edit
            p.data.copy_(torch.as_tensor(rng.normal(0, 0.1, p.shape)))
        obs = rng.normal(0, 3, (1000, team.obs_size)).astype(np.float32)
        matches = not list(agent.buffers()) and agree(trial, obs)
    if not matches:
        notify(notice)
    return act if matches else agent.act


def clip_gradients(parameters: list[Tensor], max_norm: float | None) -> None:
    """`clip_grad_norm_`, whose general checks cost as much as a small network's backward pass."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())
    if not math.isfinite(norm):
        raise FloatingPointError("non-finite loss or gradient")
    if max_norm and norm > max_norm:
        torch._foreach_mul_(gradients, max_norm / norm)


def weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weights for group in optimizer.param_groups for weights in group["params"]]


def set_up_torch(args: Args) -> torch.device:
    """Seed and tune this process, and return the device."""
    has_cuda = args.device != "cpu" and torch.cuda.is_available()
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count() if has_cuda else 0)]
    name = {"auto": gpus[0] if gpus else "cpu", "cuda": "cuda:0"}.get(args.device, args.device)
    if name not in ("cpu", *gpus):
        raise UserError(f"--device {args.device} is not available; use {gpus or 'cpu'}")
    if name != "cpu":
        torch.cuda.set_device(name)
    torch.set_num_threads(args.num_threads or 1)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations for the next minibatch, or the kernel must map and zero them anew.
        for option in (-1, -3):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    if args.capture_video and args.eval_episodes:  # fail now, not at the end
        advice = "--capture-video cannot draw; with no screen, set MUJOCO_GL to egl or osmesa"
        with closing(Team(args, render=True)) as team, user_error(advice, Exception):
            team.reset()
            team.env.render()
    torch.manual_seed(args.seed)
    seed_globals(args.seed, "set-up")
    return torch.device(name)


def copy_rows(destination: Array, source: Tensor) -> None:
    """Copy a saved replay in pieces, and give back the memory that each took in the mapped file."""
    rows = max(1, 2**24 // destination[0].nbytes)
    for first in range(0, len(source), rows):
        piece = source[first : first + rows]
        destination[first : first + len(piece)] = piece.numpy()
        if sys.platform == "linux":
            page = ctypes.c_void_p(piece.data_ptr() - piece.data_ptr() % mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(page, ctypes.c_size_t(piece.nbytes), 21)  # MADV_PAGEOUT


# ---- Saved policies ----


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    device = set_up_torch(args)
    with closing(Team(args)) as team:
        agent = Agent(team, args, device)
    step = load_checkpoint(directory / "checkpoint.pt", agent=agent)["global_step"]
    note_changes(directory, args)
    return make_result(step, evaluate(agent, args, directory))


class SavedPolicy(nn.Module):
    """A run's policy, for `plainrl export`: from flat observations to the environment's actions."""

    expects = "float32 (batch, n): observations, flattened by gymnasium.spaces.flatten"

    def __init__(self, directory: Path, args: Args) -> None:
        super().__init__()
        with closing(Team(args)) as self.team:
            self.agent = Agent(self.team, args, torch.device("cpu"))
        load_checkpoint(directory / "checkpoint.pt", agent=self.agent)
        self.observation_space, self.action_space = adapters.own_spaces(self.team.env)
        self.example = torch.zeros(2, spaces.flatdim(self.observation_space))

    def forward(self, obs: Tensor) -> Tensor:
        team, batch = self.team, obs.shape[0]
        roles = torch.tensor(team.roles).expand(batch, -1, -1)
        rows = obs.reshape(batch, team.size, -1)
        actions: Tensor = self.agent(torch.cat([rows, roles], -1) if team.size > 1 else rows)
        actions = actions.argmax(-1)
        if team.combinations is not None:
            return torch.tensor(team.combinations)[actions[:, 0]]
        return (actions if team.action_shape else actions[:, 0]) + torch.tensor(team.first_action)


def saved_policy(directory: Path, args: Args) -> nn.Module:
    return SavedPolicy(directory, args).eval()


def split_moments(checkpoint: dict[str, Any], parts: dict[str, Any]) -> None:
    """Format 1 kept AdamW's moments as one vector, over all the weights in order."""
    parameters = weights_of(parts["optimizer"]) if "optimizer" in parts else []
    if len(parameters) > 1:
        saved, sizes = checkpoint["optimizer"], [p.numel() for p in parameters]
        flat, saved["state"] = saved["state"].get(0), {}
        saved["param_groups"] = [{"params": list(range(len(parameters)))}]
        for i, p in enumerate(parameters if flat else ()):
            pieces = {name: flat[name].split(sizes)[i] for name in ("exp_avg", "exp_avg_sq")}
            state = {name: piece.view_as(p).clone() for name, piece in pieces.items()}
            saved["state"][i] = state | {"step": flat["step"].clone()}


# ---- Earlier names, which `train` does not call ----


def one_vector(networks: Sequence[nn.Module]) -> nn.Parameter:
    """Make the networks' weights views of one vector, and their gradients views of its gradient."""
    parameters = [p for network in networks for p in network.parameters()]
    weights = nn.Parameter(nn.utils.parameters_to_vector(parameters).detach())
    weights.grad = gradient = torch.zeros_like(weights)

    def reattach(_incoming: Tensor) -> None:  # after an optimiser's `zero_grad`
        if weights.grad is None:
            weights.grad = gradient.zero_()

    sizes = [p.numel() for p in parameters]
    for p, data, grad in zip(
        parameters, weights.data.split(sizes), gradient.split(sizes), strict=True
    ):
        p.data, p.grad = data.view_as(p), grad.view_as(p)
        if p.requires_grad:
            p.register_hook(reattach)
    return weights


# ---- What the bookkeeping needs to know of this script ----

PACKAGES = ("torch", "numpy", "gymnasium")  # whose versions the result gives
NEVER_RESTORED = ("resume", "evaluate", "config", "preset", "run_dir", "device", "auto_resume")
MIGRATIONS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {1: split_moments}


def run_details(args: Args) -> dict[str, Any]:
    """For run.json."""
    if not in_factory(args):
        return {"ranks": 1}
    level = args.env_kwargs.get("level", args.level)
    text = SHIPPED.get(str(level), Path(str(level))).read_bytes()
    return {"ranks": 1, "files": {"level": sha256(text).hexdigest()}}


def preset_settings(name: str, settings: dict[str, Any], argv: list[str] | None) -> dict[str, Any]:
    return PRESETS[name]


# ---- Run directory: the same in every script ----

FORMAT_VERSION = 2
SOURCE = Path(__file__).read_bytes()  # as imported: people go on editing while it runs
STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


class UserError(Exception):
    """A mistake that the user can mend. It gets a message, where a bug gets a traceback."""


@contextmanager
def user_error(advice: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"{advice} ({cause})") from error


class Console:
    """Standard error. If that is closed, or Ctrl-C has ended `tee`, the run must still be saved."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str = "") -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except (AttributeError, OSError, ValueError):
            sys.stderr = io.StringIO()

    flush = write


CONSOLE: Any = Console()
notify = partial(tqdm.write, file=CONSOLE)  # prints a line above the progress bar


class Run:
    """The run directory, progress bar and stop conditions.

    `parts` are what a checkpoint holds: anything with `state_dict` and `load_state_dict`.
    A resumed run changes no file until it has made an update.
    """

    def __init__(self, args: Args, **parts: Any) -> None:
        self.args, self.parts, self.details = args, parts, run_details(args)
        self.step, self.signal, self.returns = 0, 0, deque[float](maxlen=100)
        self.cut_short = self.mid_update = self.recorded = False
        loadable_states(parts)
        for part in parts.values():
            for group in part.optimizer.param_groups if isinstance(part, LRScheduler) else ():
                group.setdefault("initial_lr", group["lr"])  # the mark of a scheduler's group
            for group in part.param_groups if isinstance(part, torch.optim.Optimizer) else ():
                group["lr_ratio"] = group["lr"] / args.learning_rate  # before the loop changes it
        if args.track:
            with user_error('--track needs: pip install ".[track]" in the checkout', ImportError):
                self.wandb = importlib.import_module("wandb")
        game, label = re.sub(r"[^\w.-]", "-", args.env_id), self.details.get("label", args.exp_name)
        name = f"{game}__{label}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.resume or args.run_dir or Path(args.log_dir, name))
        with ExitStack() as stack:
            with (
                user_error(f"cannot write to {self.dir}; change --run-dir or --log-dir", OSError),
                user_error(f"{self.dir} is in use by another process", filelock.Timeout),
            ):
                stack.enter_context(filelock.FileLock(self.dir / "run.lock", timeout=0))
            held = {path.name for path in self.dir.iterdir()}
            foreign_config = "config.json" in held and "run.json" not in held
            if not args.resume and (held & {"checkpoint.pt", "result.json"} or foreign_config):
                raise UserError(f"--run-dir {self.dir} already holds a run; go on with --resume")
            self.history, self.result, self.changes = self.load() if args.resume else ([], {}, [])
            self.first_step, self.saved_at = self.step, -math.inf
            self.history.append(describe_invocation(self.step) | self.details)
            self.cleanup = stack.pop_all()
        seed_globals(args.seed, f"training from {self.step}")

    def load(self) -> tuple[list[dict[str, Any]], dict[str, Any], list[str]]:
        """Returns the earlier invocations, the result if the run has finished, and what changed."""
        checkpoint = load_checkpoint(self.dir / "checkpoint.pt", **self.parts)
        self.step = checkpoint["global_step"]
        self.returns.extend(checkpoint["recent_returns"])
        torch.manual_seed(derive_seeds(self.args.seed, f"sampling from {self.step}", 1)[0])
        result = {"finished": self.step >= self.args.total_timesteps, "eval_returns": None}
        result |= read_json(self.dir / "result.json", missing_ok=True)  # format 1 lacks those two
        finished = result["finished"] and result.get("steps") == self.step
        changes = note_changes(self.dir, self.args)
        return read_history(self.dir), result if finished else {}, changes

    def __enter__(self) -> Self:
        with self.cleanup as stack:  # undone at once if any of this fails
            self.handlers = catch_stops(self.on_signal)
            notify(f"run directory: {self.dir}")
            pause = 0.5 if sys.stderr.isatty() else 60
            bar = partial(tqdm, file=CONSOLE, dynamic_ncols=True, mininterval=pause, miniters=1)
            self.bar = bar(initial=self.step, total=self.args.total_timesteps, unit="step")
            stack.callback(self.release)
            for part in self.parts.values():
                if isinstance(part, torch.optim.Optimizer):
                    stack.callback(part.register_step_pre_hook(self.on_update).remove)
            if not self.args.resume:
                self.record()
                self.save()
            self.cleanup = stack.pop_all()
        self.started = time.perf_counter()
        return self

    def __exit__(self, _kind: object = None, error: object = None, *_traceback: object) -> None:
        with self.cleanup:
            crashed = isinstance(error, Exception) and not isinstance(error, FloatingPointError)
            if crashed and self.step > self.first_step and not self.mid_update:
                with suppress(Exception):  # the first error is the one to show
                    self.save()

    def release(self) -> None:
        self.bar.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def on_signal(self, number: int, _frame: object) -> None:
        self.signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def on_update(self, *_details: object) -> None:
        self.mid_update = True  # until `advance`

    def continues(self) -> bool:
        """Whether to go on training. Writes a checkpoint when one is due."""
        now = time.perf_counter()
        if self.step > self.first_step and now - self.saved_at >= 60 * self.args.checkpoint_minutes:
            self.save()
        if self.step >= self.args.total_timesteps or (self.result and not self.changes):
            return False
        out_of_time = now - self.started >= 60 * (self.args.max_minutes or math.inf)
        self.cut_short = out_of_time or bool(self.signal)
        return not self.cut_short

    def advance(self, steps: int, episodes: list[Episode]) -> None:
        for offset, episode_return, length in episodes:
            scalars = {"charts/episodic_return": episode_return, "charts/episodic_length": length}
            self.write(scalars, self.step + offset)
            self.returns.append(float(episode_return))
            self.bar.set_postfix_str(f"return {fmean(self.returns):.1f}", refresh=False)
        self.step += steps
        self.mid_update = False
        self.bar.update(steps)

    def log(self, scalars: dict[str, float]) -> None:
        rate = (self.step - self.first_step) / (time.perf_counter() - self.started)
        self.write(scalars | {"charts/SPS": rate}, self.step)

    def write(self, scalars: dict[str, float], step: int) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        if scalars and self.args.track:
            self.tracker.log(scalars | {"global_step": step})

    @cached_property
    def writer(self) -> SummaryWriter:
        if self.args.track:
            identity = sha256(json.dumps(self.history[0]).encode()).hexdigest()[:16]
            place = dict(project=self.args.wandb_project_name, entity=self.args.wandb_entity)
            with user_error("--track cannot start; see `wandb login`", self.wandb.Error):
                tracker = self.wandb.init(**place, name=self.dir.name, id=identity, resume="allow")
            self.tracker = self.cleanup.enter_context(tracker)
            self.tracker.config.update(asdict(self.args), allow_val_change=True)
            self.tracker.define_metric("*", step_metric="global_step")
        while any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)  # files are read in the order of the seconds in their names
        # purge_step hides what a killed run logged after its last checkpoint.
        writer = SummaryWriter(self.dir, purge_step=self.first_step + 1, max_queue=1000)
        self.cleanup.callback(writer.close)
        return writer

    def save(self) -> None:
        self.writer.flush()
        save_checkpoint(self.dir / "checkpoint.pt", self.step, list(self.returns), **self.parts)
        if not self.recorded:
            self.record()
        self.saved_at = time.perf_counter()

    def record(self) -> None:
        """Write down what is training the run now. An earlier, other script keeps its text."""
        agent, script = self.parts["agent"], self.dir / "script.py"
        self.history[-1]["device"] = str(next(agent.parameters()).device)
        self.history[-1]["precision"] = "bfloat16" if getattr(agent, "mixed", False) else "float32"
        write_json(self.dir / "run.json", {"invocations": self.history})
        if script.exists() and script.read_bytes() != SOURCE:
            digest = sha256(script.read_bytes()).hexdigest()
            script.replace(script.with_stem(f"script-{digest[:8]}"))
        write_whole(script, lambda file: file.write(SOURCE))
        settings = write_json(self.dir / "config.json", asdict(self.args))
        self.writer.add_text("hyperparameters", f"```\n{settings}\n```", self.step)
        (self.dir / "result.json").unlink(missing_ok=True)
        self.recorded = True

    def finish(
        self, evaluate: Callable[[], list[tuple[float, int]]], *extras: Any, **named: Any
    ) -> dict[str, Any]:
        """Save; then exit if a signal asked for it, or evaluate and return the result.

        The `result()` of each further argument is added to it.
        """
        if self.result and self.step == self.first_step and not self.cut_short:
            self.release()
            notify("this run has finished; --evaluate plays it, and more steps extend it")
            return self.result
        seconds = time.perf_counter() - self.started
        training = {
            "seconds": seconds,
            "steps_per_second": (self.step - self.first_step) / seconds or None,
            "train_return_mean": fmean(self.returns) if self.returns else None,
            "run_dir": str(self.dir),
            "finished": False,  # not before the evaluation has ended
        }
        for extra in (*extras, *named.values()):
            training |= extra.result()
        self.save()
        write_json(self.dir / "result.json", make_result(self.step, []) | training)
        self.release()
        if self.signal:
            script = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else sys.argv[:1]
            command = shlex.join([*script, "--resume", str(self.dir)])
            notify(f"stopped at step {self.step}; go on with: {command}")
            raise SystemExit(128 + self.signal)
        result: dict[str, Any] = make_result(self.step, evaluate()) | training
        result["finished"] = not self.cut_short
        write_json(self.dir / "result.json", result)
        names = ("return_mean", "return_std", "length_mean") if result["eval_episodes"] else ()
        self.write({f"eval/{name}": result[f"eval_{name}"] for name in names}, self.step)
        return result


def catch_stops(handler: Callable[[int, Any], None]) -> dict[signal.Signals, Any]:
    """Send the stop signals to `handler`, and return their old handlers."""
    old = {}
    for stop in STOPS if threading.current_thread() is threading.main_thread() else ():
        under_nohup = stop.name == "SIGHUP" and signal.getsignal(stop) == signal.SIG_IGN
        old[stop] = signal.signal(stop, signal.SIG_IGN if under_nohup else handler)
    return {stop: previous or signal.SIG_DFL for stop, previous in old.items()}


def seed_globals(seed: int, purpose: str) -> None:
    """Seed the generators of `random` and NumPy, which people's environments and edits use."""
    python_seed, numpy_seed = derive_seeds(seed, f"globals for {purpose}", 2)
    random.seed(python_seed)
    np.random.seed(numpy_seed)


def describe_invocation(step: int) -> dict[str, Any]:
    status = ""
    with suppress(OSError, subprocess.SubprocessError):  # there is no git, or no repository
        git = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
        output = subprocess.run(git, cwd=Path(__file__).parent, capture_output=True, timeout=30)
        status = output.stdout.decode(errors="replace")
    commit = re.match(r"# branch\.oid (\w+)", status)
    return {
        "command": shlex.join(sys.argv),
        "time": datetime.now().astimezone().isoformat(),
        "first_step": step,
        "script": Path(__file__).name,
        "script_sha256": sha256(SOURCE).hexdigest(),
        "git_commit": commit and commit[1],
        "git_dirty": commit and any(not line.startswith("#") for line in status.splitlines()),
    }


def read_history(directory: Path) -> list[dict[str, Any]]:
    return list(read_json(directory / "run.json", missing_ok=True).get("invocations", []))


def note_changes(directory: Path, args: Args) -> list[str]:
    """Tell the user how the script and the settings differ from a saved run's, and return that."""
    script, config = directory / "script.py", directory / "config.json"
    if script.exists() and script.read_bytes() != SOURCE:
        command = shlex.join([f"PYTHONPATH={Path(__file__).parent}", "python", str(script)])
        notify(f"notice: this script differs from the run's own; to use that one: env {command}")
    now, then = asdict(args), read_config(config) if config.exists() else {}
    changes = [f"{flag(n)} was {old!r}, now {now[n]!r}" for n, old in then.items() if now[n] != old]
    for invocation in read_history(directory)[-1:]:
        files, earlier = run_details(args).get("files", {}), invocation.get("files", {})
        edited = [name for name in files if earlier.get(name, files[name]) != files[name]]
        changes += [f"the content of {flag(name)} has changed" for name in edited]
    for change in changes:
        notify(f"notice: {change}")
    return changes


def make_result(step: int, episodes: list[tuple[float, int]]) -> dict[str, Any]:
    returns, lengths = np.reshape(episodes, (-1, 2)).T
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "steps": step,
        "seconds": None,
        "steps_per_second": None,
        "eval_return_mean": float(returns.mean()) if episodes else None,
        "eval_return_std": float(returns.std()) if episodes else None,
        "eval_length_mean": float(lengths.mean()) if episodes else None,
        "eval_episodes": len(episodes),
        "eval_returns": returns.tolist(),
        "finished": True,
        "versions": versions,
    }


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whenever the process dies or the disk fills, `path` is the old file or the new one."""
    temporary = path.with_suffix(".tmp")
    try:
        with open(temporary, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> str:
    text = json.dumps(content, indent=2, allow_nan=False, default=os.fspath)
    write_whole(path, lambda file: file.write(f"{text}\n".encode()))
    return text


def read_json(path: Path, missing_ok: bool = False) -> dict[str, Any]:
    with user_error(f"cannot read {path}", OSError, ValueError, RecursionError):
        content = {} if missing_ok and not path.exists() else json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise UserError(f'{path} must hold a JSON object, such as {{"seed": 2}}')
    return content


def loadable_states(parts: dict[str, Any]) -> dict[str, Any]:
    """The parts' states, on the CPU. One that could be saved but never loaded is refused."""
    states = {}
    for name, part in parts.items():
        advice = f"cannot save {name}: its state_dict() must be tensors and plain Python values"
        with user_error(advice, Exception), io.BytesIO() as trial:
            states[name] = tree_map_only(Tensor, Tensor.cpu, part.state_dict())
            torch.save(tree_map_only(Tensor, lambda _: None, states[name]), trial)
            torch.load(io.BytesIO(trial.getvalue()), weights_only=True)
    return states


def save_checkpoint(path: Path, step: int, returns: list[float], **parts: Any) -> None:
    networks = nn.ModuleList(part for part in parts.values() if isinstance(part, nn.Module))
    if not all(weights.isfinite().all() for weights in networks.parameters()):
        raise FloatingPointError(f"non-finite weights at step {step}")
    header = {"format_version": FORMAT_VERSION, "global_step": step, "recent_returns": returns}
    checkpoint = header | loadable_states(parts)
    write_whole(path, lambda file: torch.save(checkpoint, file))


def load_checkpoint(path: Path, **parts: Any) -> dict[str, Any]:
    """Load `parts`, and return the rest. The file is mapped, so a replay is not held twice."""
    advice = f"cannot load {path}; use the script (script.py there) and settings that wrote it"
    with user_error(advice, Exception):
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)
        if checkpoint["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"its format is {checkpoint['format_version']}, not {FORMAT_VERSION}")
    missing = ", ".join(name for name in parts if name not in checkpoint)
    if missing:
        raise UserError(f"cannot resume from {path}: it holds no {missing}; --evaluate plays it")
    with user_error(advice, Exception):
        if checkpoint["format_version"] in MIGRATIONS:
            MIGRATIONS[checkpoint["format_version"]](checkpoint, parts)
        for name, part in parts.items():
            if isinstance(part, torch.optim.Optimizer):
                load_optimizer(part, checkpoint.pop(name))
            else:
                part.load_state_dict(checkpoint.pop(name))
    return checkpoint


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Take the saved moments, but keep today's settings, except a rate that a scheduler set."""
    groups = optimizer.state_dict()["param_groups"]
    if sum(len(group["params"]) for group in saved["param_groups"]) != len(weights_of(optimizer)):
        raise ValueError("its optimizer trained other weights")
    for group, old in zip(groups, saved["param_groups"], strict=False):
        if "initial_lr" in old and "initial_lr" in group:
            group["lr"] = float(old["lr"])
    optimizer.load_state_dict({"state": copy.deepcopy(saved["state"]), "param_groups": groups})
    for weights, state in optimizer.state.items():
        if state.get("exp_avg", weights).shape != weights.shape:  # fused Adam would crash
            raise ValueError("its optimizer trained other weights")


def recording(directory: Path | None, fps: float) -> AbstractContextManager[Any]:
    """A new video in a run's directory, to `append_data` frames to; or None, given None."""
    if directory is None:
        return nullcontext()
    (directory / "videos").mkdir(exist_ok=True)
    path = directory / "videos" / f"{datetime.now():%Y%m%d-%H%M%S-%f}.mp4"
    return imageio.get_writer(path, fps=fps, macro_block_size=2)


# ---- Settings and the command line: the same in every script ----


@dataclass(frozen=True)
class Command(Args):
    preset: str | None = None
    """a named group of settings"""
    config: str | None = None
    """a JSON file of settings, such as an earlier run's config.json"""
    evaluate: str | None = None
    """train nothing: play the policy of the run in this directory"""


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require(args: Args, names: str, rule: str, holds: Callable[[Any], bool]) -> None:
    for name in names.split():
        value = getattr(args, name)
        if value is not None and (value == math.inf or not holds(value)):
            raise UserError(f"{flag(name)} must be {rule}, not {value}")


def check_settings(args: Args) -> None:
    """Hold each field to its annotation. What is plainly meant is taken, as is 1e6 for a count."""
    for setting in fields(args):
        value = checked(setting.type, getattr(args, setting.name), flag(setting.name))
        object.__setattr__(args, setting.name, value)
    require(args, "auto_resume", "given with --run-dir", lambda on: not on or bool(args.run_dir))


def checked(hint: Any, value: Any, name: str) -> Any:
    def rule(hint: Any) -> str:  # the words in an annotation: its range, or its choices
        return hint if type(hint) is str else " or ".join(filter(None, map(rule, get_args(hint))))

    given = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        result = validator(hint).validate_python(given)
        if not isinstance(value, str) or not isinstance(result, int | float):
            return result
        problem = "cannot be text"
    except pydantic.ValidationError as error:
        problem = f"must be {rule(hint)}" if rule(hint) else error.errors()[0]["msg"].lower()
    raise UserError(f"{name}: {problem}; it is {reprlib.repr(value)}")


@cache
def validator(hint: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(hint, config={"allow_inf_nan": False})


def read_config(path: Path, argv: list[str] | None = None) -> dict[str, Any]:
    config, hints = read_json(path), get_type_hints(Command, include_extras=True)
    script = path.with_name("script.py")
    cure = f"use the run's own {script}" if script.exists() else "see --help, and write _ for -"
    for name in config.keys() - hints.keys():
        raise UserError(f"{path}: unknown setting {name!r}; {cure}")
    names = [name for name in config if name not in NEVER_RESTORED]
    settings = {name: checked(hints[name], config[name], f"{path}: {name}") for name in names}
    if "resume" in config and "run_dir" in config:  # a run wrote it, with its preset applied
        return {"legacy_env": True} | settings  # runs of format 1 lack that key
    return read_preset(config.get("preset"), settings, argv) | settings


def read_preset(name: Any, settings: dict[str, Any], argv: list[str] | None) -> dict[str, Any]:
    if name and str(name) not in PRESETS:
        raise UserError(f"--preset must be one of {', '.join(PRESETS)}, not {name!s:.40}")
    return preset_settings(name, settings, argv) if name else {}


def with_saved_settings(args: Args) -> Args:
    """Settle --auto-resume. When Python code resumes, what it left at the default is restored."""
    if args.auto_resume and Path(args.run_dir or "", "checkpoint.pt").exists():
        args = replace(args, resume=args.run_dir, run_dir=None, auto_resume=False)
    if not args.resume or isinstance(args, Command):
        return args
    saved, defaults = read_config(Path(args.resume, "config.json")), Args()
    restored = {n: old for n, old in saved.items() if vars(args)[n] == vars(defaults)[n] != old}
    if restored:
        notify(f"notice: going on with the run's own settings, not the defaults: {restored}")
    return replace(args, **restored)


def parse_args(argv: list[str] | None = None) -> Command:
    """Later wins: defaults, the saved config, --config, --preset, the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("resume", "evaluate", "config", "preset", "run_dir"):
        parser.add_argument(flag(name), f"--{name}", nargs="?")
    parser.add_argument("--auto-resume", "--auto_resume", action=argparse.BooleanOptionalAction)
    first = parser.parse_known_args(argv)[0]
    saved = first.resume or first.evaluate
    if first.auto_resume and first.run_dir and Path(first.run_dir, "checkpoint.pt").exists():
        saved = first.run_dir
    settings = read_config(Path(saved, "config.json")) if saved else {}
    if first.evaluate and settings.get("eval_episodes") == 0:  # that 0 was meant for training
        del settings["eval_episodes"]
    if first.config:
        settings |= read_config(Path(first.config), argv)
    settings |= read_preset(first.preset, settings, argv)

    defaults = Command()
    undecided = {setting.name: None for setting in fields(Command) if setting.default is None}
    vars(defaults).update(undecided | settings)  # checked together with the flags, below
    about = f"{(__doc__ or ' ').splitlines()[0]} Presets: {', '.join(PRESETS)}."
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(read_flag)
    args = tyro.cli(Command, args=argv, default=defaults, description=about, registry=registry)
    if sum(place is not None for place in (args.resume, args.evaluate, args.run_dir)) > 1:
        raise UserError("give only one of --resume, --evaluate and --run-dir")
    return args


def read_flag(kind: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """How tyro reads a whole number, which may be written 1e6, and a dictionary, which is JSON."""

    def read(words: list[str]) -> Any:
        if kind.type is int:
            return int(words[0]) if words[0].isdigit() else float(words[0])
        with user_error("""a dictionary is JSON, as in '{"a": 1}'""", ValueError, RecursionError):
            return json.loads(words[0])

    base = kind.type_origin or kind.type
    if base not in (int, dict):
        return None
    spec = partial(tyro.constructors.PrimitiveConstructorSpec, 1, "INT" if base is int else "JSON")
    return spec(read, lambda value: isinstance(value, base), lambda value: [json.dumps(value)])


def report(error: BaseException) -> int | None:
    """Tell the user what went wrong, and return the exit status; or None, for a bug."""
    message, status = None, 1
    if isinstance(error, UserError | FloatingPointError | ChildProcessError):
        message, status = str(error), 2 if isinstance(error, UserError) else 1
    elif disk_is_full(error):
        message = "no space left on the disk; the last checkpoint stays, so make room and go on"
    elif isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        message, status = "no room in memory; lower the sizes that you set", 2
    if message:
        notify(f"error: {message}")
        return status
    return 130 if isinstance(error, KeyboardInterrupt) else None


def disk_is_full(error: BaseException | None) -> bool:
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return error is not None and (full or disk_is_full(error.__context__))  # torch.save wraps it


def execute(args: Command) -> dict[str, Any]:
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Adam's step would start CUDA
    show = threading.excepthook  # TensorBoard's thread would add a traceback to `report`'s line
    threading.excepthook = lambda failure: disk_is_full(failure.exc_value) or show(failure)
    return evaluate_saved(Path(args.evaluate), args) if args.evaluate else train(args)


def main(argv: list[str] | None = None) -> None:
    try:
        print(json.dumps(execute(parse_args(argv))))
    except (Exception, KeyboardInterrupt) as error:
        status = report(error)
        if status is None:
            raise
        sys.exit(status)


if __name__ == "__main__":
    main()
