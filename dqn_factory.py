"""Deep Q-learning (DQN) with independent extensions, in the dirt factory.

    python dqn_factory.py --seed 1
    python dqn_factory.py --preset thorough --num-agents 2 --level shelves --doors
    python dqn_factory.py --env-id CartPole-v1

DQN is from Mnih et al. 2015, here with a squared error, AdamW and a nearly hard target update.
Each of these has a switch, and they combine freely:

    --dueling           Wang et al. 2016 (arXiv:1511.06581)
    --double-q          van Hasselt et al. 2016 (arXiv:1509.06461)
    --n-step            Sutton and Barto 2018, section 7.1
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

import copy
import ctypes
import inspect
import io
import json
import math
import os
import platform
import re
import shlex
import signal
import sys
import threading
import time
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, field, fields
from datetime import datetime
from functools import cached_property, partial
from hashlib import sha256
from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import IO, Annotated, Any, Literal, NamedTuple, Self, TypedDict, get_type_hints

import gymnasium as gym
import joblib
import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import Field, Json, JsonValue, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from environments import adapters
from environments.adapters import Envs, Episode, Outcome, derive_seeds
from environments.dirt_factory import Settings
from environments.levels import LevelError

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Keywords = dict[str, JsonValue] | Json[dict[str, JsonValue]]
Width = Annotated[int, Field(ge=1, le=100_000)]
AUTO: Any = None  # a default that depends on the task: see BY_TASK


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args(Settings):  # the factory's settings are flags too
    # Everyday:
    env_id: str = "DirtFactory-v0"  # or any Gymnasium id with Discrete or MultiDiscrete actions
    total_timesteps: Count = AUTO  # 100,000 in the factory, and 300,000 elsewhere
    preset: str | None = None  # a group of settings: plain, or thorough for the factory
    seed: Whole = 1  # of the weights, the sampling and the environments
    run_dir: Path | None = None  # this run's directory, in place of a new one under --log-dir
    resume: Path | None = None  # go on with the run in this directory
    evaluate: Path | None = None  # train nothing: play the policy of this run
    init_from: Path | None = None  # start from the weights of this run
    capture_video: bool = False  # save an evaluation episode under videos/ in the run directory

    # DQN:
    trunk_sizes: Annotated[tuple[Width, ...], Field(min_length=1)] = (128, 128)  # layers' widths
    buffer_size: Count = 50_000  # transitions kept for replay
    batch_size: Count = AUTO  # transitions in a gradient step: 64 in the factory, or 128
    learning_starts: Whole = 1_000  # environment steps before the first update
    train_frequency: Count = 4  # steps per update
    train_frequency_unit: Literal["steps", "episodes"] = "steps"  # what that counts
    gradient_steps: Count = 1  # in an update
    learning_rate: Positive = 7e-4  # AdamW's step size
    anneal_lr: bool = AUTO  # lower it linearly, to zero at the last step; off in the factory
    weight_decay: NonNegative = 1e-3  # AdamW's
    max_grad_norm: Positive | None = 10.0  # limit on the norm of the whole gradient
    gamma: Fraction = AUTO  # discount factor: 0.99 in the factory, or 0.995
    n_step: Width = AUTO  # rewards summed before the target bootstraps: 1 in the factory, or 10
    target_network_frequency: Count = AUTO  # in steps: 5,000 in the factory, 250 elsewhere
    tau: Fraction = 0.95  # the target network then moves this much of the way to the online one
    start_e: Fraction = 1.0  # each agent's chance epsilon of a random action, at the first step
    end_e: Fraction = 0.025  # epsilon at the end of its linear fall
    exploration_fraction: Fraction = 0.25  # of the run, over which epsilon falls
    log_frequency: Count = 1_000  # steps between points on the loss curves

    # Extension:
    dueling: bool = True  # separate value and advantage heads
    head_sizes: tuple[Width, ...] = ()  # widths of hidden layers in each head
    double_q: bool = AUTO  # the online network picks the next action or policy; off in the factory
    munchausen: bool = AUTO  # add the scaled log-policy to the reward; on in the factory
    munchausen_tau: Positive = 0.03  # temperature of its policy
    munchausen_alpha: Fraction = 0.9  # weight of its bonus
    munchausen_clip: Annotated[float, Field(le=0)] = -1.0  # floor of the scaled log-policy
    curiosity: bool = AUTO  # reward what a forward model predicts badly; on in the factory
    feature_sizes: Annotated[tuple[Width, ...], Field(min_length=1)] = (64, 32)  # of its encoder
    curiosity_sizes: tuple[Width, ...] = (64,)  # hidden layers of its inverse and forward models
    curiosity_beta: Fraction = 0.2  # weight of the forward model's loss; the inverse has the rest
    curiosity_eta: NonNegative = 0.01  # weight of its bonus
    reg_weight: NonNegative = AUTO  # of the chosen Q in the loss: 0.1 in the factory, or 0
    combined_replay: bool = True  # each batch holds the newest transitions, up to a quarter of it
    vdn: bool = True  # a team's Q is the sum of its agents'; off, each agent learns alone

    # Environment:
    team: bool = True  # with MultiDiscrete actions, each row of the observation is one agent's
    env_kwargs: Keywords = field(default_factory=dict, hash=False)  # for gym.make, as JSON
    env_wrappers: tuple[str, ...] = ()  # as module:Name, innermost first
    env_format: Literal[2, 3] = 3  # prepare it as runs of this format did; set for stored runs
    legacy_env: bool = False  # the same for format 1

    # Run:
    config: Path | None = None  # a JSON file of settings, such as a run's config.json
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    num_threads: Copies | None = None  # CPU threads; by default as many as help
    exp_name: str = Path(__file__).stem  # used in the run directory's name
    log_dir: Path = Path("runs")  # where run directories go
    auto_resume: bool = False  # go on with --run-dir if it holds a run
    max_minutes: Positive | None = None  # stop cleanly after training for this long
    checkpoint_minutes: NonNegative = 10.0  # time between checkpoints
    keep_checkpoints: bool = False  # keep each one's weights under checkpoints/
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # after training, or by --evaluate
    eval_max_steps: Count | None = None  # cut one off here; by default at its time limit, or 27000
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team

    @model_validator(mode="wrap")
    @classmethod
    def checked(cls, settings: Any, check: Any) -> Any:
        with user_error("bad setting", ValidationError):
            return check(settings)

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except ValueError as error:  # its message starts with the setting's name
            raise UserError(f"--{str(error).replace('_', '-')}") from error
        if self.n_step is None and (self.munchausen or self.curiosity):
            vars(self)["n_step"] = 1  # their bonuses are worked out for one step
        for name, (in_factory, elsewhere) in BY_TASK.items():
            if getattr(self, name) is None:
                vars(self)[name] = in_factory if "DirtFactory" in self.env_id else elsewhere
                for own in () if vars(self)[name] else vars(self):  # such as munchausen_tau
                    if own.startswith(f"{name}_") and vars(self)[own] != getattr(Args, own):
                        raise UserError(f"--{own.replace('_', '-')} does nothing without --{name}")
        if self.batch_size > self.buffer_size:
            raise UserError(f"--batch-size must be at most --buffer-size ({self.buffer_size})")


# What a setting that is left at AUTO becomes: in the factory, and on other tasks.
BY_TASK: dict[str, tuple[Any, Any]] = dict(
    total_timesteps=(100_000, 300_000),
    batch_size=(64, 128),
    gamma=(0.99, 0.995),
    n_step=(1, 10),
    target_network_frequency=(5_000, 250),
    anneal_lr=(False, True),
    double_q=(False, True),
    munchausen=(True, False),
    curiosity=(True, False),
    reg_weight=(0.1, 0.0),
)
PRESETS: dict[str, dict[str, Any]] = {
    "plain": dict(
        n_step=1,
        dueling=False,
        double_q=False,
        munchausen=False,
        curiosity=False,
        reg_weight=0.0,
        combined_replay=False,
    ),
    "thorough": dict(
        total_timesteps=400_000,
        trunk_sizes=(256, 128),
        buffer_size=300_000,
        batch_size=128,
        anneal_lr=True,
        gamma=0.95,
        n_step=3,
        target_network_frequency=1_000,
        end_e=0.01,
        exploration_fraction=0.1,
        curiosity=False,
        reg_weight=0.0,
        env_wrappers=("gymnasium.wrappers:NormalizeObservation",),  # dirt is 0.1, beside walls of 1
    ),
}


# ---- Environments ----


def make_env(args: Args, evaluation: bool) -> gym.Env[Array, Array]:
    """An environment with observations (agents, obs_size) and actions (agents,)."""
    world = {f.name: x for f in fields(Settings) if (x := getattr(args, f.name)) != f.default}
    for name in () if "DirtFactory" in args.env_id else world:
        raise UserError(f"--{name.replace('_', '-')} is only for DirtFactory-v0")
    env = adapters.make(
        args.env_id,
        args.env_kwargs,
        args.env_wrappers,
        render_mode="rgb_array" if evaluation and args.capture_video else None,
        settings=world,
        legacy=args.legacy_env,
        env_format=args.env_format,
    )
    return adapters.Team(adapters.Compressed(adapters.Flat(env)), args.team)


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    with (
        user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError),
        user_error("bad --level", LevelError),
    ):
        return adapters.make_envs(partial(make_env, args, evaluation), num_envs)


# ---- Network ----


def mlp(inputs: int, hidden: Sequence[int], outputs: int | None = None) -> nn.Sequential:
    """Leaky ReLU layers, then a linear one if `outputs` is given."""
    sizes, layers = (inputs, *hidden), nn.Sequential()
    for size, next_size in pairwise(sizes):
        layers.extend([nn.Linear(size, next_size), nn.LeakyReLU()])
    return layers.append(nn.Linear(sizes[-1], outputs)) if outputs else layers


class Agent(nn.Module):
    """The Q-network, which all agents of a team share."""

    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        self.device, self.num_actions, self.masked = device, envs.num_actions, envs.facts.masked
        self.trunk = mlp(envs.obs_shape[-1], args.trunk_sizes)
        self.head = mlp(args.trunk_sizes[-1], args.head_sizes, self.num_actions)
        self.value = mlp(args.trunk_sizes[-1], args.head_sizes, 1) if args.dueling else None
        self.to(device)

    def forward(self, obs: Tensor) -> Tensor:
        """From (batch, agents, obs_size): Q-values (batch, agents, actions)."""
        hidden = self.trunk(obs.flatten(0, 1))  # one row for each agent of each transition
        q: Tensor = self.head(hidden)
        if self.value is not None:
            q = dueling_q(self.value(hidden), q)
        q = q.view(obs.shape[0], obs.shape[1], -1)
        # A masked observation ends with the legal actions. -inf would make 0 · Q a NaN.
        return q.where(obs[..., -self.num_actions :] > 0, -1e9) if self.masked else q

    @torch.inference_mode()
    def act(self, obs: Array | Tensor) -> Tensor:
        """Each agent's greedy action."""
        q: Tensor = self(torch.as_tensor(obs, device=self.device))
        return q.argmax(-1)


class Curiosity(nn.Module):
    """The intrinsic curiosity module (Pathak et al. 2017, section 2.2)."""

    def __init__(self, envs: Envs, args: Args) -> None:
        super().__init__()
        if not args.curiosity:
            return  # no weights to train or to save
        *hidden, features = args.feature_sizes
        self.encoder = mlp(envs.obs_shape[-1], hidden, features)
        self.inverse_model = mlp(2 * features, args.curiosity_sizes, envs.num_actions)
        self.forward_model = mlp(features + envs.num_actions, args.curiosity_sizes, features)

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
    rewards: Tensor  # (batch, 1), the team's: the discounted sum over k ≤ n steps
    next_obs: Tensor  # after those k; the true last observation where the episode ended
    alive: Tensor  # (batch, 1): 0 after a terminal state, and otherwise gamma^(k - 1)


class Replay:
    """A ring of transitions. Each is one row, so that a batch is a single gather."""

    # A run cannot resume with others of these, since its transitions would be of another task.
    depends_on = "env_id", "env_kwargs", "env_wrappers", *(f.name for f in fields(Settings))

    def __init__(self, envs: Envs, args: Args) -> None:
        self.agents, obs_width = envs.obs_shape[0], math.prod(envs.obs_shape)
        self.widths = [obs_width, self.agents, 1, obs_width, 1]
        with user_error("no room for the replay; lower --buffer-size", MemoryError, ValueError):
            self.rows = np.zeros((args.buffer_size, sum(self.widths)), dtype=np.float32)
        self.added, self.episodes = 0, 0
        self.fresh = 0  # transitions added since the last update
        # The episode's last rows, which have fewer than n steps so far.
        self.growing: deque[Array] = deque(maxlen=min(args.n_step, args.buffer_size) - 1)

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, transition: tuple[Array, ...], ended: bool, gamma: float) -> None:
        """Store the fields of a `Batch`, for one step, and lengthen the steps before it."""
        new, reward = self.rows[self.added % len(self.rows)], sum(self.widths[:2])
        new[:] = np.concatenate(transition, axis=None)
        for row in self.growing:
            discount = gamma * row[-1]
            row[reward] += discount * new[reward]
            row[reward + 1 : -1], row[-1] = new[reward + 1 : -1], discount * new[-1]
        self.growing.append(new)
        if ended:
            self.growing.clear()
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
            raise ValueError("its replay does not fit --buffer-size")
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
) -> dict[str, Tensor]:
    """The "loss" of a batch with every switch in it, among metrics to log."""

    def team(values: Tensor) -> Tensor:  # from (batch, agents), to (batch, 1) under VDN
        return values.sum(1, keepdim=True) if args.vdn and values.shape[1] > 1 else values

    rewards, metrics = batch.rewards, {}
    if args.curiosity:
        inverse_loss, forward_errors = curiosity(batch.obs, batch.actions, batch.next_obs)
        metrics = {"inverse_loss": inverse_loss, "forward_loss": forward_errors.mean()}
        rewards = rewards + args.curiosity_eta * team(forward_errors.detach())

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
    return metrics | {"loss": loss}


def epsilon_at(step: int, args: Args) -> float:
    progress = min(1, step / max(1, args.exploration_fraction * args.total_timesteps))
    return args.start_e + (args.end_e - args.start_e) * progress


# ---- Collect, update, evaluate ----


def collect(
    envs: Envs,
    obs: Array,
    agent: Agent,
    replay: Replay,
    epsilon: float,
    rng: np.random.Generator,
    args: Args,
) -> tuple[Array, list[Episode]]:
    """Play and store one step. Returns the next `obs`, and the episode if it ended."""
    explorers = [i for i in range(obs.shape[1]) if rng.random() < epsilon]
    all_explore = len(explorers) == obs.shape[1]
    actions = np.zeros(obs.shape[:2], int) if all_explore else agent.act(obs).cpu().numpy()
    for i in explorers:
        legal = obs[0, i, -agent.num_actions :] if agent.masked else 1
        actions[0, i] = (legal * rng.random(agent.num_actions)).argmax()
    new_obs, rewards, terminated, _, info = envs.step(actions)
    transition = obs, actions, rewards, info["next_obs"], ~terminated
    replay.add(transition, bool(info["episodes"]), args.gamma)
    return new_obs, info["episodes"]


def update(
    agent: Agent,
    target: Agent,
    curiosity: Curiosity,
    optimizer: Optimizer,
    replay: Replay,
    rng: np.random.Generator,
    args: Args,
) -> dict[str, Tensor]:
    """Steps of the optimiser on batches from the replay. Returns the metrics of the last one."""
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    for _ in range(args.gradient_steps):
        metrics = dqn_loss(agent, target, curiosity, replay.sample(args, rng, agent.device), args)
        for p in weights:  # all that `optimizer.zero_grad()` does, in far less time
            p.grad = None
        metrics["loss"].backward()
        norm = parameters_to_vector(p.grad for p in weights if p.grad is not None).norm()
        if args.max_grad_norm and norm > args.max_grad_norm:  # seldom, and so the check pays
            clip_grad_norm_(weights, args.max_grad_norm)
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


def set_learning_rate(optimizer: Optimizer, args: Args, step: int) -> None:
    fraction_remaining = 1 - step / args.total_timesteps if args.anneal_lr else 1
    for group in optimizer.param_groups:
        if "lr_ratio" in group:  # to --learning-rate; `Run` sets it, unless it has a scheduler
            group["lr"] = group["lr_ratio"] * args.learning_rate * fraction_remaining


def evaluate(agent: Agent, envs: Envs, args: Args, directory: Path | None = None) -> list[Outcome]:
    """Whole episodes, played greedily in an environment of their own. Training is not disturbed."""
    with examination(envs, args, directory) as exam:
        for obs in exam.episodes():
            while exam.playing:
                obs = exam.step(agent.act(obs).cpu())
    return exam.outcomes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    args, device = set_up(args)
    with closing(make_envs(args, 1)) as envs:
        agent, curiosity = Agent(envs, args, device), Curiosity(envs, args).to(device)
        if args.init_from and not args.resume:
            load_agent(args.init_from, agent, envs, args)
        target, replay = copy.deepcopy(agent), Replay(envs, args)
        weights = [*agent.parameters(), *curiosity.parameters()]
        optimizer = AdamW(weights, args.learning_rate, weight_decay=args.weight_decay, fused=True)
        optimizer.register_load_state_dict_pre_hook(split_moments)
        parts = dict(target=target, curiosity=curiosity, optimizer=optimizer, replay=replay)
        metrics: dict[str, Tensor] = {}

        with Run(args, envs=envs, agent=agent, **parts) as run:
            if (agents := envs.obs_shape[0]) > 1:
                notify(f"a team of {agents} agents, each with a row of the observation (--team)")
            rng_seed, env_seed = derive_seeds(args.seed, f"training from {run.step}", 2)
            rng, obs = np.random.default_rng(rng_seed), envs.reset(seed=[env_seed])[0]
            while run.continues():
                step, epsilon = run.step + 1, epsilon_at(run.step, args)
                set_learning_rate(optimizer, args, run.step)
                obs, episodes = collect(envs, obs, agent, replay, epsilon, rng, args)
                if update_is_due(step, bool(episodes), replay, args):
                    metrics = update(agent, target, curiosity, optimizer, replay, rng, args)
                if step % args.target_network_frequency == 0:
                    move_target(target, agent, args.tau)
                run.advance(1, episodes)
                if step % args.log_frequency == 0 or step == args.total_timesteps:
                    losses = {f"losses/{name}": x.mean().item() for name, x in metrics.items()}
                    run.log(losses | {"charts/epsilon": epsilon})
            return run.finish(lambda: evaluate(agent, envs, args, run.dir))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----

SMALL_NETWORK, USEFUL_THREADS = True, 1  # what --device auto and --num-threads go by
# --init-from takes these settings from the run.
WITH_WEIGHTS = "trunk_sizes", "head_sizes", "dueling", "team", "num_agents", "frame_stack"


def load_agent(directory: Path, agent: Agent, envs: Envs, args: Args) -> int:
    """Load the policy that a saved run plays, and return the run's steps."""
    return int(load_checkpoint(directory / "checkpoint.pt", agent=agent, envs=envs)["global_step"])


def split_moments(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Format 1 kept AdamW's moments as one vector, over all the weights in order."""
    group, weights = saved["param_groups"][0], optimizer.param_groups[0]["params"]
    if len(group["params"]) == 1 < len(weights):
        flat, sizes = saved["state"].pop(0, {}), [p.numel() for p in weights]
        group["params"] = [*range(len(weights))]
        for i, p in enumerate(weights if flat else ()):
            state = {n: flat[n].split(sizes)[i].view_as(p).clone() for n in flat if n != "step"}
            saved["state"][i] = state | {"step": flat["step"].clone()}


# ---- Run directory and command line: the same in every script ----

SOURCE = Path(__file__).read_bytes()  # as imported: people go on editing while it runs
# These are never taken from a file. The private ones are taken from a run only to resume it.
TYPED = {"resume", "auto_resume", "evaluate", "config", "run_dir", "device", "initial_peers"}
PRIVATE = {"exp_name", "log_dir", "max_minutes", "track", "wandb_project_name", "wandb_entity"}
PRIVATE |= {"host_maddrs", "announce_maddrs", "client_mode"}


class UserError(Exception):
    """A mistake that the user can mend. It gets a message, where a bug gets a traceback."""


@contextmanager
def user_error(advice: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        cause = str(error)
        if isinstance(error, ValidationError) and (fault := error.errors()[0])["loc"]:
            cause = f"--{fault['loc'][0]}: {fault['msg']}".replace("_", "-")
        raise UserError(f"{advice}: {' '.join(cause.split())[:400]}") from error


def notify(text: str, end: str = "\n") -> None:
    try:
        print(text, end=end, file=sys.stderr or io.StringIO(), flush=True)
    except (OSError, ValueError):  # it is closed, or Ctrl-C has ended `tee`: go on in silence
        sys.stderr = io.StringIO()


CONSOLE = SimpleNamespace(write=partial(notify, end=""))
PAUSE = 0.5 if os.isatty(2) else 30  # seconds between lines of progress
progress: Any = partial(tqdm, file=CONSOLE, mininterval=PAUSE, miniters=0, unit="step")


def set_up(args: Args) -> tuple[Args, torch.device]:
    """Settle the settings, then tune and seed this process."""
    if not isinstance(args, Settled):  # from Python: what differs from its default counts as typed
        defaults = vars(Args(env_id=args.env_id)) | {"env_id": Args.env_id}
        args = settle({name: x for name, x in vars(args).items() if x != defaults[name]})
    name = args.device.replace("auto", "cpu" if SMALL_NETWORK else "cuda")
    why = " (no GPU: the network is small)" if args.device == "auto" and SMALL_NETWORK else ""
    try:
        torch.ones(1, device=name).add(1).item()  # a GPU can be there, and still lack kernels
    except Exception as error:
        name, why = "cpu", f" (no GPU: {str(error).splitlines()[0]}; see the README)"
        if args.device != "auto":
            raise UserError(f"--device {args.device} does not work; use cpu{why}") from error
    device, cores = torch.device(name), min(torch.get_num_threads(), joblib.cpu_count())
    torch.set_num_threads(threads := args.num_threads or min(cores, USEFUL_THREADS))
    notify(f"device {name}, precision {precision(args, device)}, threads {threads}{why}")
    if platform.libc_ver()[0] == "glibc":  # keep freed activations, or the kernel zeroes them anew
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    if args.capture_video and args.eval_episodes:  # fail now, not at the end
        adapters.check_drawing(make_envs(args, 1, evaluation=True))
    seed_everything(args.seed, "set-up")
    return args, device


def precision(args: Args, device: torch.device) -> str:
    """A CPU without bfloat16 instructions emulates them slowly, and a GPU has time to spare."""
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    best = "bfloat16" if native else "float32"
    return str(getattr(args, "precision", "float32")).replace("auto", best)


def seed_everything(seed: int, purpose: str) -> None:
    adapters.seed_globals(seed, purpose)
    torch.manual_seed(derive_seeds(seed, f"torch for {purpose}", 1)[0])


@contextmanager
def examination(
    envs: Envs, args: Args, directory: Path | None, purpose: str = "evaluation"
) -> Iterator[adapters.Exam]:
    """Episodes on seeds for this purpose alone. The global generators then go on as they were."""
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with torch.random.fork_rng(gpus), adapters.fork_globals():
        seed_everything(args.seed, purpose)
        with closing(make_envs(args, 1, evaluation=True)) as own:
            yield adapters.Exam(own, envs, args, purpose, directory, progress)


class Run(ExitStack):
    """A run's directory, step count and logs. `parts` have `state_dict` and `load_state_dict`."""

    def __init__(self, args: Args, **parts: Any) -> None:
        super().__init__()
        game, now = re.sub(r"[^\w.-]", "-", args.env_id), f"{datetime.now():%Y%m%d-%H%M%S-%f}"
        new = args.log_dir / f"{game}__{args.exp_name}__{args.seed}__{now}"
        self.args, self.parts, self.dir = args, parts, args.resume or args.run_dir or new
        self.step = self.first_step = self.signal = 0
        self.mid_update = self.cut_short = self.recorded = self.is_done = False
        self.returns, self.saved_at = deque[float](maxlen=100), -math.inf
        self.result: dict[str, Any] = {}  # of a resumed run that had finished
        self.history = [describe(args, parts["envs"], parts["agent"].device)]
        states_of(parts)  # find out now, and not in hours, if one cannot be saved
        scheduled = [part.optimizer for part in parts.values() if isinstance(part, LRScheduler)]
        for optimizer in (part for part in parts.values() if isinstance(part, Optimizer)):
            optimizer.register_step_pre_hook(lambda *_: setattr(self, "mid_update", True))
            for group in optimizer.param_groups if optimizer not in scheduled else ():
                group["lr_ratio"] = group["lr"] / args.learning_rate
        with user_error('--track needs: pip install ".[track]"', ImportError):
            self.wandb: Any = args.track and import_module("wandb")

    def __enter__(self) -> Self:
        with user_error(f"cannot write to {self.dir}; change --run-dir or --log-dir", OSError):
            self.dir.mkdir(parents=True, exist_ok=True)
            (self.dir / "run.lock").touch()
        with ExitStack() as undo:
            undo.push(self)
            # Some clusters' file systems have no locks, and a marker would outlive a killed job.
            with suppress(OSError), user_error(f"{self.dir} is in use", Timeout):
                self.enter_context(FileLock(self.dir / "run.lock", 0, fallback_to_soft=False))
            self.stops = self.enter_context(catch_stops(self))
            self.load() if self.args.resume else self.begin()
            undo.pop_all()
        notify(f"run directory: {self.dir}")
        self.bar = self.enter_context(progress(initial=self.step, total=self.args.total_timesteps))
        seed_everything(self.args.seed, f"training from {self.step}")
        self.started = time.perf_counter()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        """Save the last whole update on the way out, unless its numbers are to blame."""
        crashed = isinstance(error, Exception) and not isinstance(error, FloatingPointError)
        if crashed and self.step > self.first_step and not self.mid_update:
            with suppress(Exception):  # the first error is the one to show
                self.save()
        super().__exit__(kind, error, traceback)

    def begin(self) -> None:
        held = set(os.listdir(self.dir))
        foreign = "config.json" in held and "run.json" not in held
        if foreign or held & {"checkpoint.pt", "result.json"}:
            raise UserError(f"--run-dir {self.dir} already holds a run; go on with --resume")
        self.record(self.dir)
        self.save()

    def load(self) -> None:
        history, changes = compare_with_saved(self.dir, self.args, self.parts["envs"])
        for name in changes.intersection(getattr(self.parts.get("replay"), "depends_on", ())):
            raise UserError(f"its replay is from another {name}; start a new run with --init-from")
        saved = load_checkpoint(self.dir / "checkpoint.pt", **self.parts)
        self.step = self.first_step = saved["global_step"]
        self.history = [*history, self.history[0] | {"first_step": self.step}]
        self.returns.extend(saved["recent_returns"])
        result = read_json(self.dir / "result.json", missing_ok=True)
        result.setdefault("finished", self.step >= self.args.total_timesteps)  # format 1 lacks it
        if result["finished"] and result.get("steps") == self.step:
            self.result, self.is_done = result, changes <= {"code", "script"}

    def continues(self) -> bool:
        """Whether to go on training. Writes a checkpoint when one is due."""
        now = time.perf_counter()
        if self.step > self.first_step and now - self.saved_at >= 60 * self.args.checkpoint_minutes:
            self.save()
        has_work = self.step < self.args.total_timesteps and not self.is_done
        out_of_time = now - self.started >= 60 * (self.args.max_minutes or math.inf)
        self.cut_short = has_work and (out_of_time or bool(self.signal))
        return has_work and not self.cut_short

    def advance(self, steps: int, episodes: list[Episode]) -> None:
        """Count the steps of a whole update, and log the episodes that they ended."""
        self.step, self.mid_update = self.step + steps, False
        for episode in episodes:
            self.write(episode.scalars(), self.first_step + episode.step)
            self.returns.append(episode.score)
            self.bar.set_postfix_str(f"return {fmean(self.returns):.1f}", refresh=False)
        self.bar.update(steps)

    def log(self, scalars: dict[str, float]) -> None:
        if not math.isfinite(scalars.get("losses/loss", 0)):
            raise FloatingPointError(f"non-finite loss at step {self.step}")
        rate = (self.step - self.first_step) / (time.perf_counter() - self.started)
        learning_rate = self.parts["optimizer"].param_groups[0]["lr"]
        self.write({"charts/SPS": rate, "charts/learning_rate": learning_rate} | scalars, self.step)

    def write(self, scalars: dict[str, float], step: int) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    @cached_property
    def writer(self) -> SummaryWriter:
        shown = adapters.without_secrets(self.history[-1]["settings"])
        if self.wandb:  # it would upload the command and its output, which may hold a secret
            options = dict(x_disable_meta=True, console="off", run_name=self.dir.name)
            first = next(call for call in self.history if "time" in call)
            birth = json.dumps({key: x for key, x in first.items() if key != "settings"})
            options["run_id"] = sha256(birth.encode()).hexdigest()[:16]
            place = self.args.wandb_entity, self.args.wandb_project_name
            with user_error("--track cannot start; see `wandb login`", self.wandb.Error):
                self.enter_context(self.wandb.init(*place, resume="allow", settings=options))
            self.wandb.config.update(shown, allow_val_change=True)
            self.wandb.define_metric("*", step_metric="global_step")
        while any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)  # files are read in the order of the seconds in their names
        # purge_step hides what a killed run logged after its last checkpoint.
        writer = SummaryWriter(self.dir, purge_step=self.first_step + 1, max_queue=1000)
        writer.add_text("hyperparameters", f"```\n{json.dumps(shown, indent=2)}\n```", self.step)
        self.callback(writer.close)
        return writer

    def save(self) -> None:
        self.writer.flush()
        save_checkpoint(self.dir / "checkpoint.pt", self.step, [*self.returns], **self.parts)
        if not self.recorded:  # a resume changes nothing until it has something to save
            self.record(self.dir)
        if self.args.keep_checkpoints:
            self.record(kept := self.dir / "checkpoints" / str(self.step))
            agent, envs = self.parts["agent"], self.parts["envs"]
            save_checkpoint(kept / "checkpoint.pt", self.step, [], agent=agent, envs=envs)
        self.saved_at = time.perf_counter()

    def record(self, directory: Path) -> None:
        """Write down what trains the run now. An earlier, other script keeps its text."""
        write_json(directory / "run.json", {"invocations": self.history})
        if (script := directory / "script.py").exists() and (old := script.read_bytes()) != SOURCE:
            script.replace(script.with_stem(f"script-{sha256(old).hexdigest()[:8]}"))
        write_whole(script, lambda file: file.write(SOURCE))
        write_json(directory / "config.json", self.history[-1]["settings"])
        (directory / "result.json").unlink(missing_ok=True)
        self.recorded = True

    def finish(self, evaluate: Callable[[], list[Outcome]], **known: Any) -> dict[str, Any]:
        """Save; then exit if a signal asked for it, or evaluate and return the result."""
        if self.result and self.step == self.first_step and not self.cut_short:
            notify("this run has finished; --evaluate plays it, and more steps extend it")
            return self.result
        known["seconds"], known["run_dir"] = time.perf_counter() - self.started, str(self.dir)
        known["steps_per_second"] = (self.step - self.first_step) / known["seconds"] or None
        known["train_return_mean"] = fmean(self.returns) if self.returns else None
        self.save()
        write_json(self.dir / "result.json", make_result(self.step, [], **known, finished=False))
        for part in self.bar, self.stops, self.parts["envs"]:  # a simulator may allow one instance
            part.close()
        if self.signal:
            script = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else sys.argv[:1]
            command = shlex.join([*script, "--resume", str(self.dir)])
            notify(f"stopped at step {self.step}; go on with: {command}")
            sys.exit(128 + self.signal)
        result = make_result(self.step, evaluate(), **known, finished=not self.cut_short)
        write_json(self.dir / "result.json", result)
        names = ("return_mean", "return_std", "length_mean") if result["eval_episodes"] else ()
        self.write({f"eval/{name}": result[f"eval_{name}"] for name in names}, self.step)
        return result


def catch_stops(run: Any) -> ExitStack:
    """Until the stack is closed, a stop signal only sets `run.signal`."""

    def note(number: int, _frame: object) -> None:
        run.signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    stack = ExitStack()
    for stop in adapters.STOPS if threading.current_thread() is threading.main_thread() else ():
        if stop.name != "SIGHUP" or signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            stack.callback(signal.signal, stop, signal.signal(stop, note) or signal.SIG_DFL)
    return stack


def describe(args: Args, envs: Envs, device: torch.device) -> dict[str, Any]:
    """What makes a run what it is, for run.json."""
    settings = json.loads(json.dumps(asdict(args), default=os.fspath))
    task = {name: x for name, x in settings.items() if name not in TYPED | PRIVATE}
    when = dict(command=shlex.join(sys.argv), time=datetime.now().astimezone().isoformat())
    where = dict(first_step=0, device=str(device), precision=precision(args, device), ranks=1)
    what = dict(script=Path(__file__).name, script_sha256=sha256(SOURCE).hexdigest())
    return when | where | what | {"settings": settings} | adapters.identify(envs, task, __file__)


def compare_with_saved(directory: Path, args: Args, envs: Envs) -> tuple[list[Any], set[str]]:
    """Say how today differs from a saved run. Returns its history, and what has changed."""
    config, now = directory / "config.json", describe(args, envs, torch.device("cpu"))
    history = read_json(directory / "run.json", missing_ok=True).get("invocations") or [{}]
    history[-1].setdefault("settings", read_json(config))  # before format 3 it had none
    saved = {"settings": read_config(config, "resume" if args.resume else "evaluate")}
    changes = adapters.differences(history[-1] | saved, now, directory)
    for change in changes.values():
        notify(f"notice: {change}")
    return history, set(changes)


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    args, device = set_up(args)
    with closing(make_envs(args, 1)) as envs:
        compare_with_saved(directory, args, envs)
        agent = Agent(envs, args, device)
    step = load_agent(directory, agent, envs, args)
    return make_result(step, evaluate(agent, envs, args, directory))


def make_result(step: int, outcomes: list[Outcome], **known: Any) -> dict[str, Any]:
    packages = "torch", "numpy", "gymnasium", "ale_py", "mujoco", "mpi4py", "hivemind"
    versions = {name.replace("_", "-"): version(name) for name in packages if name in sys.modules}
    known["versions"] = {"python": platform.python_version()} | versions
    usual = dict(steps=step, seconds=None, steps_per_second=None, finished=True)
    return usual | adapters.summarise(outcomes) | known


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whenever the process dies or the disk fills, `path` is the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(path.with_suffix(".tmp").unlink, missing_ok=True)
        with open(path.with_suffix(".tmp"), "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix(".tmp").replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, lambda file: file.write(f"{json.dumps(content, indent=2)}\n".encode()))


def read_json(path: Path, missing_ok: bool = False) -> dict[str, Any]:
    with user_error(f"cannot read {path} as a JSON object", Exception):
        return {} if missing_ok and not path.exists() else {**json.loads(path.read_bytes())}


def states_of(parts: dict[str, Any]) -> dict[str, Any]:
    """The parts' states, on the CPU. One that `weights_only=True` could not load is refused."""

    def plain(x: Any, name: str) -> Any:
        if isinstance(x, dict):
            return {plain(key, name): plain(value, name) for key, value in x.items()}
        if type(x) in (list, tuple, set):
            return type(x)(plain(value, name) for value in x)
        if not isinstance(x, Tensor | None) and type(x) not in (bool, int, float, str, bytes):
            raise UserError(f"cannot save {name}: {type(x)} is no tensor or plain Python value")
        return x.cpu() if isinstance(x, Tensor) else x

    return {name: plain(part.state_dict(), name) for name, part in parts.items()}


def save_checkpoint(path: Path, step: int, returns: list[float], **parts: Any) -> None:
    if not all(weights.isfinite().all() for weights in parts["agent"].parameters()):
        raise FloatingPointError(f"non-finite weights at step {step}")
    header = {"format_version": 3, "global_step": step, "recent_returns": returns}
    write_whole(path, partial(torch.save, header | states_of(parts)))


def load_checkpoint(path: Path, **parts: Any) -> dict[str, Any]:
    """Load `parts`, and return the whole checkpoint."""
    with user_error(f"cannot load {path}; use the script.py and settings that wrote it", Exception):
        saved = {"envs": {}} | torch.load(path, "cpu", weights_only=True, mmap=True)
        if saved["format_version"] > 3:
            raise ValueError(f"its format is {saved['format_version']}")
        if missing := ", ".join(name for name in parts if name not in saved):
            raise ValueError(f"it holds no {missing}; --evaluate and --init-from need none")
        for name, part in parts.items():
            if isinstance(part, Optimizer):  # today's settings, except where a scheduler rules
                groups = zip(part.param_groups, saved[name]["param_groups"], strict=True)
                for new, old in groups:
                    old |= new | {"params": old["params"]} if "lr_ratio" in new else {}
                saved[name] = copy.deepcopy(saved[name])  # out of the mapped file
            part.load_state_dict(saved[name])
    return dict(saved)


class Settled(Args):
    """Settings to which their files and preset have been applied."""


def settle(typed: dict[str, Any]) -> Args:
    """Later wins: defaults, the saved run's settings, --config, --preset, and what was typed."""
    places = [name for name in ("resume", "evaluate", "run_dir") if typed.get(name)]
    if len(places) > 1 or (typed.get("auto_resume") and places != ["run_dir"]):
        raise UserError("give only one of --resume, --evaluate and --run-dir (for --auto-resume)")
    if typed.get("auto_resume") and (typed["run_dir"] / "checkpoint.pt").exists():
        typed = typed | dict(resume=typed["run_dir"], run_dir=None, auto_resume=False)
    settings: dict[str, Any] = {}
    for use in filter(typed.get, ("resume", "evaluate", "config")):
        settings |= read_config(typed[use] if use == "config" else typed[use] / "config.json", use)
    settings |= read_preset(settings | typed)
    if source := (settings | typed).get("init_from"):  # its task too, unless another is named
        task = () if "env_id" in settings | typed else ("env_id", "env_kwargs", "env_wrappers")
        taken = *WITH_WEIGHTS, *task, "legacy_env", "env_format"
        run = Path(typed.get("resume") or typed.get("evaluate") or str(source), "config.json")
        settings |= {name: x for name, x in read_config(run, "init_from").items() if name in taken}
    return Settled(**settings | typed)


def read_preset(settings: dict[str, Any]) -> dict[str, Any]:
    """With `--agent A`, a preset NAME-A takes the place of NAME."""
    name = str(settings.get("preset"))
    if name not in ("None", *PRESETS):
        raise UserError(f"--preset must be one of {', '.join(PRESETS)}, not {name:.40}")
    return PRESETS.get(f"{name}-{settings.get('agent')}", PRESETS.get(name, {}))


def read_config(path: Path, use: str) -> dict[str, Any]:
    config, skipped = read_json(path), {"preset", *TYPED}
    for name in config.keys() - vars(Args()).keys() if use != "init_from" else ():
        raise UserError(f"{path}: unknown setting {name!r}; see --help, or the run's own script.py")
    if "resume" in config and "run_dir" in config:  # a run wrote it
        skipped |= set() if use == "resume" else PRIVATE
        if "env_format" not in config:  # before format 3, DQN had no schedule and graphs were on
            config, skipped = {"anneal_lr": False} | config, skipped | {"cuda_graphs"}
        config = adapters.stored_settings(config, path.parent, use == "evaluate", __file__)
    else:
        config = read_preset(config) | config
    return {name: x for name, x in config.items() if name not in skipped}


def parse_args(argv: list[str] | None = None) -> Args:
    """`Args` gives the flags, and its headings and comments their help."""
    source, title = "".join(map(inspect.getsource, Args.__mro__[:-1])), ""
    hints, groups = get_type_hints(Args), defaultdict[str, Any](dict)
    typed_as: dict[Any, Any] = {int: int | float, int | None: int | float | None}  # as in 1e6
    typed_as |= {tuple[int, ...]: tuple[int | float, ...], bool | None: bool}
    typed_as[hints["env_kwargs"]] = str  # as JSON
    hints = {name: typed_as.get(x, x) for name, x in hints.items()}
    for heading, name, about in re.findall(r"(?m)^\s+(?:# (.+):|(\w+): .*?(?:  # (.*))?)$", source):
        title, default = heading or title, f"(default: {getattr(Args, name, '{}')})"
        if name in hints:
            notes = tyro.conf.arg(help=about, help_behavior_hint=default, prefix_name=False)
            groups[title][name] = Annotated[hints.pop(name), notes]
    table: Any = TypedDict  # with total=False, tyro returns only what was typed
    flags = table("Flags", {title: table(title, x, total=False) for title, x in groups.items()})
    about, no_search = (__doc__ or "").split("\n")[0], [tyro.conf.HelptextFromCommentsOff]
    typed = tyro.cli(flags, args=argv, description=about, config=no_search)
    return settle(dict(ChainMap(*typed.values())))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Whatever is not a bug ends with a message and an exit status."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        causes = f"{error} {error.__context__}"  # torch wraps the system's errors in its own
        if type(error) in (UserError, gym.error.Error) or " allocate " in causes:
            message, status = str(error), 2
        elif re.search("No space left|Disk quota|File too large", causes):
            message, status = "no space left on the disk; the last checkpoint stays", 1
        elif isinstance(error, FloatingPointError | ChildProcessError):
            message, status = str(error), 1
        else:
            raise
        notify(f"error: {message}")
        sys.exit(status)


def execute(args: Args) -> dict[str, Any]:
    if args.device == "cpu" or (args.device == "auto" and SMALL_NETWORK):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Adam's step would start CUDA
    return evaluate_saved(args.evaluate, args) if args.evaluate else train(args)


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        print(json.dumps(execute(parse_args(argv))))


if __name__ == "__main__":
    main()
