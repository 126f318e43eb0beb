"""Branching dueling Q-network (BDQ) on BipedalWalker.

    python bdq_bipedal.py --preset quick
    python bdq_bipedal.py --seed 1 --stop-when-solved
    python bdq_bipedal.py --evaluate runs/NAME --render

BDQ is from Tavakoli, Pardo and Kormushev 2018 (arXiv:1711.08946). Each action dimension is cut into
bins and gets an advantage head of its own, so the outputs grow with the number of dimensions and
not as its power. Prioritised replay is from Schaul et al. 2016 (arXiv:1511.05952).

The defaults depart from the paper to learn sooner on a CPU: fewer and larger updates, multi-step
returns, uniform replay and ε-greedy exploration. `--preset paper` has the paper's parts.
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
from types import SimpleNamespace
from typing import IO, Annotated, Any, Literal, NamedTuple, Self, get_args, get_type_hints

# Read when torch loads. Idle threads that spin for longer starve a second run on the same cores.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import filelock
import gymnasium as gym
import imageio.v2 as imageio
import joblib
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

from common.layers import layer_init
from environments import adapters

Array = NDArray[Any]
Envs = gym.vector.VectorEnv[Array, Array, Array]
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
class Args:
    env_id: str = "BipedalWalker-v3"
    """any Gymnasium id with bounded Box actions or MultiDiscrete ones"""
    bins: Annotated[int, Ge(2), Le(100_000), "at least 2 and at most 100,000"] = 25
    """evenly spaced values that each dimension of a Box action can take"""
    total_timesteps: Count = 2_000_000
    """environment steps over all environments"""
    num_envs: Size = 20
    """environments stepped side by side"""
    async_envs: bool = False
    """step each environment in a process of its own; pays only for costly ones"""
    trunk_sizes: Widths = (512, 256)
    """widths of the shared layers"""
    value_size: Size = 128
    """width of the value head's hidden layer"""
    advantage_size: Size = 128
    """width of each advantage head's hidden layer"""
    buffer_size: Count = 100_000
    """transitions kept for replay"""
    batch_size: Count = 512
    """transitions in an update"""
    learning_starts: Whole = 10_240
    """environment steps before the first update"""
    train_frequency: Count = 16
    """environment steps per update"""
    target_network_frequency: Count = 1_600
    """environment steps between copies to the target network"""
    learning_rate: Positive = 1e-4
    """Adam's step size"""
    gamma: Fraction = 0.99
    """discount factor"""
    n_step: Size = 3
    """rewards summed before the target bootstraps; 1 is the paper's target"""
    max_grad_norm: Positive | None = None
    """limit on the norm of the whole gradient"""
    rescale_trunk_grad: bool = False
    """scale the gradient that enters the trunk by 1 / (branches + 1)"""
    exploration: Literal["epsilon", "gaussian"] = "epsilon"
    """random actions with chance epsilon, or noise round the greedy action"""
    start_e: Fraction = 0.73
    """epsilon at the first step"""
    e_decay: Fraction = 5e-6
    """epsilon is multiplied by 1 minus this at each environment step"""
    end_e: Fraction = 0.0
    """the lowest epsilon"""
    sigma: NonNegative = 0.2
    """standard deviation of Gaussian exploration, with each dimension scaled to [-1, 1]"""
    prioritized_replay: bool = False
    """replay transitions with large errors more often"""
    priority_alpha: NonNegative = 0.6
    """exponent of the priorities; 0 is uniform"""
    priority_beta: Fraction = 0.4
    """exponent of the importance weights at the first step"""
    priority_beta_steps: Count = 2_000_000
    """environment steps over which that exponent rises to 1"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """arithmetic of the hidden layers; auto is bfloat16 on a CPU that has it, otherwise float32"""
    eval_frequency: Count = 80_000
    """environment steps between the evaluations that choose best.pt"""
    eval_e: Fraction = 0.0
    """epsilon in evaluation"""
    eval_policy: Literal["best", "last"] = "best"
    """the policy that the closing evaluation and --evaluate play"""
    stop_return: float | None = None
    """end training once an evaluation reaches this mean return"""
    stop_when_solved: bool = False
    """take --stop-return from the environment's registered reward threshold"""
    render: bool = False
    """show the closing evaluation, or --evaluate, in a window"""
    log_frequency: Count = 1_000
    """environment steps between points on the loss curves"""

    seed: Whole = 1
    """seed of the weights, the sampling and the environments"""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N"""
    num_threads: Annotated[int, Ge(1), Le(1024), "at least 1 and at most 1,024"] | None = None
    """CPU threads to compute with; None is one for each core that this process may use"""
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

    min_reward: float | None = None
    """the learner sees no reward below this; logged returns stay the environment's own"""
    anneal_lr: bool = False
    """lower the learning rate linearly, to zero at the last step"""
    joint_loss: bool = False
    """fit the mean of the branches' Q-values to the target, and not each of them"""

    def __post_init__(self) -> None:
        check_settings(self)
        rule = f"at most --buffer-size ({self.buffer_size})"
        require(self, "batch_size num_envs", rule, lambda x: x <= self.buffer_size)
        if self.render and self.capture_video:
            raise UserError("give only one of --render and --capture-video")


PRESETS: dict[str, dict[str, Any]] = {
    "tianshou": dict(n_step=1, target_network_frequency=16_000),
    "paper": dict(
        n_step=1,
        prioritized_replay=True,
        exploration="gaussian",
        rescale_trunk_grad=True,
        max_grad_norm=10.0,
        bins=33,
    ),
    "quick": dict(
        bins=7,
        trunk_sizes=(256, 128),
        value_size=64,
        advantage_size=64,
        batch_size=256,
        buffer_size=400_000,
        learning_rate=7e-4,
        anneal_lr=True,
        train_frequency=8,
        target_network_frequency=800,
        e_decay=2e-5,
        end_e=0.04,
        gamma=0.98,
        joint_loss=True,
        min_reward=-5.0,
        total_timesteps=400_000,
        eval_episodes=20,
    ),
}


# ---- Environments ----


def make_env(args: Args, show: bool = False) -> gym.Env[Array, Array]:
    """One environment with flat observations, whose action is a bin for each dimension."""
    env = make_unbinned_env(args, show)
    space = env.action_space
    bins, values = bin_values(space, args)
    branches = np.arange(len(bins))
    return gym.wrappers.TransformAction(
        env, lambda a: values[a, branches].reshape(space.shape), spaces.MultiDiscrete(bins)
    )


def bin_values(space: spaces.Space[Any], args: Args) -> tuple[Array, Array]:
    """Each branch's number of bins, and the action that a bin stands for, (bins, branches)."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel(), space.start.ravel() + np.arange(space.nvec.max())[:, None]
    if isinstance(space, spaces.Box) and space.is_bounded():
        values = np.linspace(space.low.ravel(), space.high.ravel(), args.bins, dtype=space.dtype)
        return np.full(space.low.size, args.bins), values
    raise UserError(f"--env-id {args.env_id} needs bounded Box or MultiDiscrete actions")


# ---- Network ----


class Agent(nn.Module):
    def __init__(self, env: gym.Env[Array, Array], args: Args, device: torch.device) -> None:
        super().__init__()
        assert isinstance(env.action_space, spaces.MultiDiscrete)
        self.obs_size, self.bins = spaces.flatdim(env.observation_space), env.action_space.nvec
        branches, max_bins = len(self.bins), int(self.bins.max())
        sizes, hidden = (self.obs_size, *args.trunk_sizes), args.advantage_size

        self.trunk = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.trunk.extend([layer_init(nn.Linear(inputs, outputs)), nn.ReLU(inplace=True)])
        self.value_hidden = layer_init(nn.Linear(sizes[-1], args.value_size))
        self.value = layer_init(nn.Linear(args.value_size, 1), 1.0)
        # All advantage heads at once: their hidden layers side by side, their outputs stacked.
        self.advantage_hidden = layer_init(nn.Linear(sizes[-1], branches * hidden))
        heads = [nn.init.orthogonal_(torch.empty(hidden, max_bins), 0.1) for _ in range(branches)]
        self.advantage_weight = nn.Parameter(torch.stack(heads))
        self.advantage_bias = nn.Parameter(torch.zeros(branches, 1, max_bins))
        # A branch with fewer bins than the largest leaves its last outputs unused.
        self.used = nn.Buffer(torch.arange(max_bins) < torch.tensor(self.bins)[:, None])

        self.trunk_grad_scale = 1 / (branches + 1) if args.rescale_trunk_grad else None
        self.mixed = use_bfloat16(args.precision, device)  # mixed precision
        self.to(device)

    def forward(self, obs: Tensor) -> Tensor:
        """From (batch, obs_size): Q-values (batch, branches, bins)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.mixed, cache_enabled=False):
            shared = self.trunk(obs)
            if self.trunk_grad_scale and shared.requires_grad:
                shared.register_hook(lambda grad: grad * self.trunk_grad_scale)
            for_value = self.value_hidden(shared).relu_()
            for_advantages = self.advantage_hidden(shared).relu_()
        # The outputs stay in float32: neighbouring bins differ by less than bfloat16 resolves.
        by_branch = for_advantages.float().unflatten(1, (len(self.bins), -1)).transpose(0, 1)
        advantages = torch.baddbmm(self.advantage_bias, by_branch, self.advantage_weight)
        return dueling_q(self.value(for_value.float()), advantages.transpose(0, 1), self.used)

    @torch.no_grad()
    def act(self, obs: Array) -> Array:
        """The greedy bins, (batch, branches)."""
        q: Tensor = self(torch.as_tensor(obs, dtype=torch.float32, device=self.used.device))
        return q.argmax(-1).cpu().numpy()


# ---- Buffer ----


class Step(NamedTuple):
    """One step of all environments."""

    obs: Array
    actions: Array
    rewards: Array
    next_obs: Array  # the true last observation where the episode ended
    terminated: Array
    ended: Array  # terminated, or out of time


class SumTree:
    """Priorities in the leaves of a binary tree, in which each node is the sum of its children."""

    def __init__(self, capacity: int) -> None:
        self.depth = (capacity - 1).bit_length()
        self.nodes = np.zeros(2 << self.depth)  # the root is 1; node i has children 2i and 2i + 1
        self.leaves = self.nodes[1 << self.depth :]

    def set(self, slots: Array, priorities: Array | float) -> None:
        self.leaves[slots] = priorities
        nodes = slots + len(self.leaves)
        for _ in range(self.depth):
            nodes = nodes // 2
            self.nodes[nodes] = self.nodes[2 * nodes] + self.nodes[2 * nodes + 1]

    def find(self, shares: Array) -> Array:
        """The slots at which the priorities' running sum passes these fractions of its total."""
        nodes, mass = np.ones(len(shares), dtype=int), shares * self.nodes[1]
        for _ in range(self.depth):
            left, right = self.nodes[2 * nodes], self.nodes[2 * nodes + 1]
            go_right = (mass >= left) & (right > 0)  # rounding must not lead into empty slots
            nodes = 2 * nodes + go_right
            mass = mass - left * go_right
        return nodes - len(self.leaves)


class Replay:
    """A ring of transitions. Each is one row, so that a batch is a single gather."""

    def __init__(self, obs_size: int, branches: int, args: Args) -> None:
        self.widths = [obs_size, branches, 1, obs_size, 1]
        self.args, self.added, self.max_priority = args, 0, 1.0
        with user_error("no room for the replay; lower --buffer-size", MemoryError, ValueError):
            self.rows = np.full((args.buffer_size, sum(self.widths)), 0, dtype=np.float32)
            self.tree = SumTree(args.buffer_size) if args.prioritized_replay else None

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, *fields: Array) -> None:
        """Store observations, actions, rewards, next observations and discounts."""
        slots = (self.added + np.arange(len(fields[0]))) % len(self.rows)
        self.rows[slots] = np.column_stack(fields)
        self.added += len(slots)
        if self.tree:  # the highest priority, so that each is replayed soon
            self.tree.set(slots, self.max_priority)

    def sample(
        self, beta: float, rng: np.random.Generator, size: int | None = None
    ) -> tuple[Array, Array]:
        """The slots of a batch, and their importance weights (Schaul et al. 2016, section 3.4)."""
        size = size or self.args.batch_size
        if not self.tree:
            return rng.integers(len(self), size=size), np.ones(size, dtype=np.float32)
        slots = self.tree.find((np.arange(size) + rng.random(size)) / size)
        weights = self.tree.leaves[slots] ** -beta  # (N · P)^-beta, up to a factor that cancels
        return slots, (weights / weights.max()).astype(np.float32)

    def batch(self, slots: Array, device: torch.device) -> tuple[Tensor, ...]:
        rows = torch.as_tensor(self.rows[slots], device=device)
        obs, actions, rewards, next_obs, discounts = rows.split_with_sizes(self.widths, dim=1)
        return obs, actions.long(), rewards[:, 0], next_obs, discounts[:, 0]

    def prioritize(self, slots: Array, errors: Tensor, alpha: float | None = None) -> None:
        """A priority is the sum of the branches' absolute errors (Tavakoli et al. 2018, eq. 8)."""
        if self.tree:
            alpha = self.args.priority_alpha if alpha is None else alpha
            priorities = (errors.abs().sum(1).cpu().numpy() + 1e-6) ** alpha
            self.tree.set(slots, priorities)
            self.max_priority = max(self.max_priority, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        priorities = self.tree.leaves[: len(self)] if self.tree else np.ones(len(self))
        return {
            "rows": torch.from_numpy(self.rows[: len(self)]),
            "priorities": torch.from_numpy(priorities),
            "added": self.added,
            "max_priority": self.max_priority,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.max_priority = state["added"], state["max_priority"]
        if state["rows"].shape != self.rows[: len(self)].shape:
            raise ValueError(f"--buffer-size does not match its {len(state['rows'])} transitions")
        copy_rows(self.rows, state["rows"])
        if self.tree:
            self.tree.set(np.arange(len(self)), state["priorities"].numpy())


# ---- The mathematics ----


def dueling_q(values: Tensor, advantages: Tensor, used: Tensor) -> Tensor:
    """Q = V + A - the branch's own mean of A (Tavakoli et al. 2018, eq. 1); -inf in unused bins.

    Shapes are (batch, 1), (batch, branches, bins) and (branches, bins).
    """
    means = (advantages * (used / used.sum(-1, keepdim=True))).sum(-1)
    mask = used.float().log()  # 0, or -inf
    return advantages + (values - means)[..., None] + mask


def n_step_return(steps: Sequence[Step], gamma: float) -> tuple[Array, Array, Array]:
    """From the first of `steps` to the last, or to the episode's end if that comes sooner: the
    discounted rewards, the observation reached, and the discount on its value.

    That discount is zero after a terminal state, but not after a time limit.
    """
    rewards, discounts = np.zeros(1), np.ones(1)
    next_obs = steps[-1].next_obs
    for step in reversed(steps):
        rewards = step.rewards + gamma * np.where(step.ended, 0, rewards)
        next_obs = np.where(step.ended[:, None], step.next_obs, next_obs)
        discounts = gamma * np.where(step.ended, ~step.terminated, discounts)
    return rewards, next_obs, discounts


def td_target(rewards: Tensor, discounts: Tensor, next_q: Tensor, next_target_q: Tensor) -> Tensor:
    """One target for all branches (eq. 6): the online network picks each branch's next bin, the
    target network values it, and the branches are averaged. Returns (batch,)."""
    next_values = next_target_q.gather(2, next_q.argmax(2, keepdim=True)).mean((1, 2))
    return rewards + discounts * next_values


def td_loss(
    q: Tensor, actions: Tensor, targets: Tensor, weights: Tensor, joint: bool = False
) -> tuple[Tensor, Tensor]:
    """The mean over branches of the squared error (eq. 7), and the errors (batch, branches)."""
    errors = q.gather(2, actions[..., None]).squeeze(2) - targets[:, None]
    if joint:  # no branch answers for the others' choices (Seyde et al. 2023, arXiv:2210.12566)
        errors = errors.mean(1, keepdim=True)
    return (weights * errors.square().mean(1)).mean(), errors.detach()


def epsilon_at(step: int, args: Args) -> float:
    return max(args.end_e, args.start_e * (1 - args.e_decay) ** step)


def beta_at(step: int, args: Args) -> float:
    return min(1.0, args.priority_beta + (1 - args.priority_beta) * step / args.priority_beta_steps)


def epsilon_greedy(greedy: Array, bins: Array, epsilon: float, rng: np.random.Generator) -> Array:
    explores = rng.random((len(greedy), 1)) < epsilon
    return np.where(explores, rng.integers(bins, size=greedy.shape), greedy)


def gaussian_noise(greedy: Array, bins: Array, sigma: float, rng: np.random.Generator) -> Array:
    """The bins nearest to the greedy action plus noise. `bins - 1` gaps span the range [-1, 1]."""
    noisy: Array = np.rint(rng.normal(greedy, sigma * (bins - 1) / 2)).clip(0, bins - 1)
    return noisy.astype(int)


def times_due(before: int, after: int, period: int) -> int:
    """Multiples of `period` in (before, after]. Steps come in strides, which `%` would miss."""
    return max(0, after // period - before // period)


# ---- Collect, update, evaluate ----


def collect(
    envs: Envs, obs: Array, agent: Agent, epsilon: float, rng: np.random.Generator, args: Args
) -> tuple[Array, Step, list[Episode]]:
    """Step every environment once. Returns the next `obs`, the step and the finished episodes."""
    if args.exploration == "gaussian":
        actions = gaussian_noise(agent.act(obs), agent.bins, args.sigma, rng)
    else:
        actions = epsilon_greedy(agent.act(obs), agent.bins, epsilon, rng)
    new_obs, rewards, terminated, truncated, info = envs.step(actions)
    next_obs, ended = new_obs.copy(), terminated | truncated
    if ended.any():  # `new_obs` already shows the next episode
        next_obs[ended] = np.stack(info["final_obs"][ended])
    check_finite(observation=(obs, next_obs), reward=rewards)
    if args.min_reward is not None:  # a large penalty for falling teaches standing still
        rewards = np.maximum(rewards, args.min_reward)
    step = Step(obs, actions, rewards, next_obs, terminated, ended)
    return new_obs, step, finished_episodes(info, 0)


def update(
    agent: Agent,
    target: Agent,
    optimizer: torch.optim.Optimizer,
    replay: Replay,
    beta: float,
    rng: np.random.Generator,
    args: Args,
) -> dict[str, float]:
    """One step of the optimiser on a batch from the replay. Returns metrics to log."""
    device = agent.used.device
    slots, weights = replay.sample(beta, rng, args.batch_size)
    obs, actions, rewards, next_obs, discounts = replay.batch(slots, device)
    with torch.no_grad():
        targets = td_target(rewards, discounts, agent(next_obs), target(next_obs))
    importance = torch.as_tensor(weights, device=device)
    loss, errors = td_loss(agent(obs), actions, targets, importance, args.joint_loss)
    check_finite(loss=loss.item())

    optimizer.zero_grad()
    loss.backward()
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(weights_of(optimizer), args.max_grad_norm)
    optimizer.step()
    replay.prioritize(slots, errors, args.priority_alpha)
    q_mean = targets.mean() + errors.mean()
    return {"losses/td_loss": loss.item(), "losses/q_values": q_mean.item()}


def set_learning_rate(optimizer: torch.optim.Optimizer, args: Args, step: int) -> float:
    """Give the optimiser this step's rate, and return its first group's.

    Each parameter group keeps its ratio to --learning-rate. One that a scheduler of
    `torch.optim.lr_scheduler` drives is left to it.
    """
    fraction_remaining = 1 - step / args.total_timesteps if args.anneal_lr else 1
    for group in optimizer.param_groups:
        ratio = group.setdefault("lr_ratio", group["lr"] / args.learning_rate)
        if "initial_lr" not in group:
            group["lr"] = ratio * args.learning_rate * fraction_remaining
    return float(optimizer.param_groups[0]["lr"])


def evaluate(
    agent: Agent, args: Args, purpose: str, directory: Path | None = None
) -> list[tuple[float, int]]:
    """The return and length of whole episodes, on seeds that serve this `purpose` alone.

    Only an evaluation that is given the run's `directory` obeys --render and --capture-video.
    """
    agent = copy.copy(agent)  # it shares the weights
    agent.mixed = False  # rounding would change close choices, from one processor to the next
    seed_globals(args.seed, purpose)
    episodes: list[tuple[float, int]] = []
    for seed in derive_seeds(args.seed, purpose, args.eval_episodes):
        rng = np.random.default_rng([seed, 1])
        video_dir = directory if args.capture_video and not episodes else None
        with (
            closing(make_env(args, show=directory is not None)) as env,
            recording(video_dir, env.metadata.get("render_fps", 30)) as video,
        ):
            obs, _ = env.reset(seed=seed)
            total, length, ended = 0.0, 0, False
            while not ended and length < args.eval_max_steps:
                if video:
                    video.append_data(env.render())
                action = epsilon_greedy(agent.act(obs[None]), agent.bins, args.eval_e, rng)[0]
                obs, reward, terminated, truncated, _ = env.step(action)
                check_finite(observation=obs, reward=reward)
                total += float(reward)
                length += 1
                ended = terminated or truncated
        episodes.append((total, length))
    return episodes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    args = with_saved_settings(args)
    device = set_up_torch(args)
    with closing(make_env(args)) as env:
        agent, goal = Agent(env, args, device), stop_return(env, args)
    target = copy.deepcopy(agent)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)
    replay = Replay(agent.obs_size, len(agent.bins), args)
    recent: deque[Step] = deque()  # steps that wait for the rest of their n rewards
    metrics: dict[str, float] = {}

    with (
        closing(make_envs(args)) as envs,
        Run(args, agent=agent, target=target, optimizer=optimizer, replay=replay) as run,
    ):
        rng_seed, *seeds = derive_seeds(args.seed, f"training from {run.step}", 1 + args.num_envs)
        rng = np.random.default_rng(rng_seed)
        obs, _ = envs.reset(seed=seeds)  # type: ignore[arg-type]
        while run.continues():
            before, after = run.step, run.step + args.num_envs
            epsilon = epsilon_at(before, args)
            learning_rate = set_learning_rate(optimizer, args, before)

            obs, step, episodes = collect(envs, obs, agent, epsilon, rng, args)
            recent.append(step)
            while len(recent) >= args.n_step:
                rewards, next_obs, discounts = n_step_return(recent, args.gamma)
                first = recent.popleft()
                replay.add(first.obs, first.actions, rewards, next_obs, discounts)

            updates = times_due(max(before, args.learning_starts), after, args.train_frequency)
            for _ in range(updates if len(replay) else 0):
                metrics = update(agent, target, optimizer, replay, beta_at(before, args), rng, args)
            if times_due(before, after, args.target_network_frequency):
                target.load_state_dict(agent.state_dict())

            run.advance(args.num_envs, episodes)
            if times_due(before, after, args.log_frequency) or after >= args.total_timesteps:
                schedules = {"charts/learning_rate": learning_rate, "charts/epsilon": epsilon}
                run.log(metrics | schedules)
            if times_due(before, after, args.eval_frequency) and args.eval_episodes:
                if args.num_envs == 1:  # a simulator may allow only one instance
                    envs.unwrapped.call("suspend")  # type: ignore[attr-defined]
                if keep_if_best(agent, run, args) >= goal:
                    break
                if args.num_envs == 1:
                    recent.clear()
                    obs, _ = envs.reset(seed=derive_seeds(args.seed, f"after {after}", 1)[0])
        envs.close()  # before the evaluation opens its own
        return run.finish(lambda: closing_evaluation(agent, run, args))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


def make_unbinned_env(args: Args, show: bool = False) -> gym.Env[Array, Array]:
    mode = "human" if args.render else "rgb_array" if args.capture_video else None
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        env = adapters.make(
            args.env_id,
            args.env_kwargs,
            args.env_wrappers,
            render_mode=mode if show else None,
            legacy=args.legacy_env,
        )
        return adapters.flatten(env)


def make_envs(args: Args) -> Envs:
    """The training environments, in this process or each in a worker of its own."""
    learner = os.getpid()

    def seed_worker(purpose: str) -> None:  # or all workers would draw the same numbers
        if os.getpid() != learner:
            seed_globals(args.seed, purpose)
            torch.manual_seed(derive_seeds(args.seed, purpose, 1)[0])

    def make(index: int) -> gym.Env[Array, Array]:
        for stop in STOPS if os.getpid() != learner else ():
            signal.signal(stop, signal.SIG_IGN)  # a worker must live on while the learner saves
        seed_worker(f"worker {index}")
        return adapters.Suspendable(
            partial(make_env, args), on_seed=lambda seed: seed_worker(f"worker with seed {seed}")
        )

    makers = [partial(make, index) for index in range(args.num_envs)]
    envs = adapters.make_vector(makers, workers=args.async_envs)
    return gym.wrappers.vector.RecordEpisodeStatistics(envs)


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


def finished_episodes(info: dict[str, Any], step: int) -> list[Episode]:
    """The episodes that a vector step ended. Each gets a step of its own, counted from `step`,
    because TensorBoard shows only one point a step."""
    ended = np.flatnonzero(info.get("_episode", ())).tolist()
    return [(step + i + 1, float(info["episode"]["r"][i]), info["episode"]["l"][i]) for i in ended]


def use_bfloat16(precision: str, device: torch.device) -> bool:
    """A CPU without bfloat16 instructions emulates them slowly, and a GPU has time to spare."""
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return precision == "bfloat16" or (precision == "auto" and native)


def set_up_torch(args: Args) -> torch.device:
    """Seed and tune this process, and return the device."""
    has_cuda = args.device != "cpu" and torch.cuda.is_available()
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count() if has_cuda else 0)]
    name = {"auto": gpus[0] if gpus else "cpu", "cuda": "cuda:0"}.get(args.device, args.device)
    if name not in ("cpu", *gpus):
        raise UserError(f"--device {args.device} is not available; use {gpus or 'cpu'}")
    if name != "cpu":
        torch.cuda.set_device(name)
    torch.set_num_threads(args.num_threads or min(torch.get_num_threads(), joblib.cpu_count()))
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations for the next minibatch, or the kernel must map and zero them anew.
        for option in (-1, -3):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    if args.capture_video and args.eval_episodes:  # fail now, not at the end
        advice = "--capture-video cannot draw; with no screen, set MUJOCO_GL to egl or osmesa"
        with closing(make_env(args, show=True)) as env, user_error(advice, Exception):
            env.reset()
            env.render()
    if args.render:
        make_env(args, show=True).close()  # refused here if it cannot be shown
    torch.manual_seed(args.seed)
    seed_globals(args.seed, "set-up")
    return torch.device(name)


def weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weights for group in optimizer.param_groups for weights in group["params"]]


def check_finite(**values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise FloatingPointError(f"non-finite {name}")


def copy_rows(destination: Array, source: Tensor) -> None:
    """Copy a saved replay in pieces, and give back the memory that each took in the mapped file."""
    rows = max(1, 2**24 // destination[0].nbytes)
    for first in range(0, len(source), rows):
        piece = source[first : first + rows]
        destination[first : first + len(piece)] = piece.numpy()
        if sys.platform == "linux":
            page = ctypes.c_void_p(piece.data_ptr() - piece.data_ptr() % mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(page, ctypes.c_size_t(piece.nbytes), 21)  # MADV_PAGEOUT


# ---- The best policy, and saved ones ----


def task_of(args: Args) -> dict[str, Any]:
    """The settings that must be the same for two evaluations to be compared."""
    names = "env_id", "env_kwargs", "env_wrappers", "eval_max_steps", "eval_e"
    return {name: getattr(args, name) for name in names}


def selection_returns(agent: Agent, step: int, args: Args) -> list[float]:
    return [total for total, _ in evaluate(agent, args, f"selection at {step}")]


def load_best(directory: Path, agent: Agent, step: int, args: Args) -> tuple[Agent, float]:
    """The policy in best.pt and its mean return. One chosen on another task must play again."""
    if not (directory / "best.pt").exists():
        return agent, -math.inf
    best = copy.deepcopy(agent)
    saved = load_checkpoint(directory / "best.pt", agent=best)
    same_task = saved.get("task") == task_of(args)
    return best, fmean(
        saved["recent_returns"] if same_task else selection_returns(best, step, args)
    )


def keep_if_best(agent: Agent, run: "Run", args: Args) -> float:
    """Evaluate the agent, write best.pt if none did better, and return its mean return."""
    returns = selection_returns(agent, run.step, args)
    run.log({"eval/periodic_return": fmean(returns)})
    if fmean(returns) >= load_best(run.dir, agent, run.step, args)[1]:
        task = SimpleNamespace(state_dict=lambda: task_of(args))
        save_checkpoint(run.dir / "best.pt", run.step, returns, agent=agent, task=task)
    return fmean(returns)


def stop_return(env: gym.Env[Array, Array], args: Args) -> float:
    """The evaluation return that ends training."""
    goal = args.stop_return
    if goal is None and args.stop_when_solved:
        goal = env.spec.reward_threshold if env.spec else None
        if goal is None:
            raise UserError(
                f"--stop-when-solved: {args.env_id} has no threshold; use --stop-return"
            )
    if goal is not None and not args.eval_episodes:
        raise UserError("--stop-return and --stop-when-solved need --eval-episodes above 0")
    return math.inf if goal is None else goal


def closing_evaluation(agent: Agent, run: "Run", args: Args) -> list[tuple[float, int]]:
    """Let the last policy compete too, however training ended, and evaluate the winner."""
    last_step = max(run.first_step, run.step - args.num_envs)
    if args.eval_episodes and not times_due(last_step, run.step, args.eval_frequency):
        keep_if_best(agent, run, args)
    return evaluate_best(run.dir, copy.deepcopy(agent), args)


def evaluate_best(directory: Path, agent: Agent, args: Args) -> list[tuple[float, int]]:
    """Evaluate the run's best policy, or the last, on fresh seeds: the best had luck on its own."""
    if args.eval_policy == "best" and (directory / "best.pt").exists():
        load_checkpoint(directory / "best.pt", agent=agent)
    return evaluate(agent, args, "evaluation", directory)


def load_chosen(directory: Path, agent: Agent, args: Args) -> int:
    """Load the policy that --eval-policy names into `agent`, and return the run's steps."""
    step: int = load_checkpoint(directory / "checkpoint.pt", agent=agent)["global_step"]
    if args.eval_policy == "last" or not (directory / "best.pt").exists():
        return step
    result = read_json(directory / "result.json", missing_ok=True)
    if args.eval_episodes and not (result.get("steps") == step and result["eval_episodes"]):
        # A signal ended the training before the last policy could compete.
        best_return = load_best(directory, agent, step, args)[1]
        if fmean(selection_returns(agent, step, args)) >= best_return:
            return step
    load_checkpoint(directory / "best.pt", agent=agent)
    return step


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    device = set_up_torch(args)
    with closing(make_env(args)) as env:
        agent = Agent(env, args, device)
    step = load_chosen(directory, agent, args)
    note_changes(directory, args)
    return make_result(step, evaluate(agent, args, "evaluation", directory))


class SavedPolicy(nn.Module):
    """A run's policy, for `plainrl export`: from flat observations to the environment's actions."""

    expects = "float32 (batch, n): observations, flattened by gymnasium.spaces.flatten"

    def __init__(self, directory: Path, args: Args) -> None:
        super().__init__()
        with closing(make_env(args)) as env:
            self.agent = Agent(env, replace(args, precision="float32"), torch.device("cpu"))
        load_chosen(directory, self.agent, args)
        self.observation_space, self.action_space = adapters.own_spaces(env)
        self.values = nn.Buffer(torch.as_tensor(bin_values(self.action_space, args)[1]))
        self.example = torch.zeros(2, self.agent.obs_size)

    def forward(self, obs: Tensor) -> Tensor:
        actions = self.values.gather(0, self.agent(obs).argmax(-1))
        return actions.reshape(obs.shape[0], *(self.action_space.shape or ()))


def saved_policy(directory: Path, args: Args) -> nn.Module:
    return SavedPolicy(directory, args).eval()


# ---- What the bookkeeping needs to know of this script ----

PACKAGES = ("torch", "numpy", "gymnasium")  # whose versions the result gives
NEVER_RESTORED = ("resume", "evaluate", "config", "preset", "run_dir", "device", "auto_resume")
MIGRATIONS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {}


def run_details(args: Args) -> dict[str, Any]:
    """For run.json."""
    return {"ranks": 1}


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
