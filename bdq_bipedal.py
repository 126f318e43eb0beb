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
from dataclasses import asdict, field, replace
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

# Read when torch loads. Idle threads that spin for longer starve a second run on the same cores.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import gymnasium as gym
import joblib
import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import Field, Json, JsonValue, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.layers import layer_init
from environments import adapters
from environments.adapters import Envs, Episode, Outcome, derive_seeds

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Keywords = dict[str, JsonValue] | Json[dict[str, JsonValue]]
Width = Annotated[int, Field(ge=1, le=100_000)]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    # Everyday:
    env_id: str = "BipedalWalker-v3"  # any Gymnasium id with bounded Box or MultiDiscrete actions
    total_timesteps: Count = 2_000_000  # over all environments
    preset: str | None = None  # a group of settings: quick, paper or tianshou
    seed: Whole = 1  # of the weights, the sampling and the environments
    run_dir: Path | None = None  # this run's directory, in place of a new one under --log-dir
    resume: Path | None = None  # go on with the run in this directory
    evaluate: Path | None = None  # train nothing: play the policy of this run
    init_from: Path | None = None  # start from the weights of this run
    capture_video: bool = False  # save an evaluation episode under videos/ in the run directory
    render: bool = False  # show the closing evaluation, or --evaluate, in a window

    # BDQ:
    num_envs: Copies = 20  # environments stepped side by side
    buffer_size: Count = 100_000  # transitions kept for replay
    batch_size: Count = 512  # transitions in an update
    learning_starts: Whole = 10_240  # environment steps before the first update
    train_frequency: Count = 16  # environment steps per update
    target_network_frequency: Count = 1_600  # environment steps between copies to the target
    learning_rate: Positive = 1e-4  # Adam's step size
    anneal_lr: bool = False  # lower it linearly, to zero at the last step
    max_grad_norm: Positive | None = None  # limit on the norm of the whole gradient
    gamma: Fraction = 0.99  # discount factor
    n_step: Width = 3  # rewards summed before the target bootstraps; 1 is the paper's target
    joint_loss: bool = False  # fit the mean of the branches' Q-values, and not each of them
    min_reward: float | None = None  # the learner sees no reward below this
    min_reward_growth: Positive = 1.0  # that floor is multiplied by this in the course of the run
    log_frequency: Count = 1_000  # environment steps between points on the loss curves

    # Network:
    bins: Annotated[int, Field(ge=2, le=100_000)] = 25  # values in each dimension of a Box action
    trunk_sizes: Annotated[tuple[Width, ...], Field(min_length=1)] = (512, 256)  # shared layers
    value_size: Width = 128  # width of the value head's hidden layer
    advantage_size: Width = 128  # width of each advantage head's hidden layer
    rescale_trunk_grad: bool = False  # scale the gradient into the trunk by 1 / (branches + 1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the hidden layers

    # Exploration and replay:
    exploration: Literal["epsilon", "gaussian"] = "epsilon"  # random actions, or noise
    start_e: Fraction = 0.73  # the chance epsilon of a random action, at the first step
    e_decay: Fraction = 5e-6  # epsilon is multiplied by 1 minus this at each environment step
    end_e: Fraction = 0.0  # the lowest epsilon
    sigma: NonNegative = 0.2  # of Gaussian exploration, with each dimension scaled to [-1, 1]
    prioritized_replay: bool = False  # replay transitions with large errors more often
    priority_alpha: NonNegative = 0.6  # exponent of the priorities; 0 is uniform
    priority_beta: Fraction = 0.4  # exponent of the importance weights at the first step
    priority_beta_steps: Count = 2_000_000  # environment steps over which that rises to 1

    # Best policy:
    eval_frequency: Count = 80_000  # environment steps between the evaluations that choose best.pt
    eval_e: Fraction = 0.0  # epsilon in evaluation
    eval_policy: Literal["best", "last"] = "best"  # for the closing evaluation and --evaluate
    stop_return: float | None = None  # end training once an evaluation reaches this mean return
    stop_when_solved: bool = False  # take that from the environment's registered threshold

    # Environment:
    async_envs: bool = False  # step each in a process of its own; pays only for costly ones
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
        if max(self.batch_size, self.num_envs) > self.buffer_size:
            raise UserError("--batch-size and --num-envs must be at most --buffer-size")
        if self.render and self.capture_video:
            raise UserError("give only one of --render and --capture-video")
        if (self.stop_return is not None or self.stop_when_solved) and not self.eval_episodes:
            raise UserError("--stop-return and --stop-when-solved need --eval-episodes above 0")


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
        buffer_size=300_000,
        learning_rate=1e-3,
        anneal_lr=True,
        train_frequency=8,
        target_network_frequency=800,
        e_decay=2e-5,
        end_e=0.06,
        gamma=0.98,
        joint_loss=True,
        min_reward=-6.0,
        min_reward_growth=10.0,
        total_timesteps=300_000,
        eval_frequency=30_000,
        eval_episodes=40,
    ),
}


# ---- Environments ----


def make_env(args: Args, evaluation: bool) -> gym.Env[Array, Array]:
    """One environment with flat observations, whose action is a bin for each dimension."""
    shown = "human" if args.render else "rgb_array" if args.capture_video else None
    env = adapters.make(
        args.env_id,
        args.env_kwargs,
        args.env_wrappers,
        render_mode=shown if evaluation else None,
        legacy=args.legacy_env,
        env_format=args.env_format,
    )
    return adapters.Bins(adapters.Compressed(adapters.Flat(env)), *bin_values(env, args))


def bin_values(env: gym.Env[Any, Any], args: Args) -> tuple[Array, Array]:
    """Each branch's number of bins, and the action that a bin stands for, (bins, branches)."""
    space = env.action_space
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel(), space.start.ravel() + np.arange(space.nvec.max())[:, None]
    if not adapters.is_bounded(space):
        raise adapters.unsuitable(env, "MultiDiscrete actions, or a Box with real bounds")
    values = np.linspace(space.low.ravel(), space.high.ravel(), args.bins, dtype=space.dtype)
    return np.full(space.low.size, args.bins), values


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    in_workers = args.async_envs and not evaluation
    seed_worker = partial(seed_everything, purpose="a worker") if in_workers else None
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        return adapters.make_envs(partial(make_env, args, evaluation), num_envs, seed_worker)


# ---- Network ----


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        self.bins, branches, max_bins = envs.choices, len(envs.choices), envs.num_actions
        sizes, hidden = (*envs.obs_shape, *args.trunk_sizes), args.advantage_size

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
        self.device, self.mixed = device, precision(args, device) == "bfloat16"
        self.to(device)

    def forward(self, obs: Tensor) -> Tensor:
        """From (batch, obs_size): Q-values (batch, branches, bins)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.mixed):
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
    def act(self, obs: Array | Tensor) -> Tensor:
        """The greedy bins, (batch, branches)."""
        q: Tensor = self(torch.as_tensor(obs, dtype=torch.float32, device=self.device))
        return q.argmax(-1)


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

    # A run cannot resume with others of these, since its transitions would be of another task.
    depends_on = "env_id", "env_kwargs", "env_wrappers", "min_reward"

    def __init__(self, envs: Envs, args: Args) -> None:
        self.widths = [*envs.obs_shape, len(envs.choices), 1, *envs.obs_shape, 1]
        self.added, self.max_priority = 0, 1.0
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

    def sample(self, size: int, beta: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """The slots of a batch, and their importance weights (Schaul et al. 2016, section 3.4)."""
        if not self.tree:
            return rng.integers(len(self), size=size), np.ones(size, dtype=np.float32)
        slots = self.tree.find((np.arange(size) + rng.random(size)) / size)
        weights = self.tree.leaves[slots] ** -beta  # (N · P)^-beta, up to a factor that cancels
        return slots, (weights / weights.max()).astype(np.float32)

    def batch(self, slots: Array, device: torch.device) -> tuple[Tensor, ...]:
        rows = torch.as_tensor(self.rows[slots], device=device)
        obs, actions, rewards, next_obs, discounts = rows.split_with_sizes(self.widths, dim=1)
        return obs, actions.long(), rewards[:, 0], next_obs, discounts[:, 0]

    def prioritize(self, slots: Array, errors: Tensor, alpha: float) -> None:
        """A priority is the sum of the branches' absolute errors (Tavakoli et al. 2018, eq. 8)."""
        if self.tree:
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
        self.rows[: len(self)] = state["rows"].numpy()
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
    q: Tensor, actions: Tensor, targets: Tensor, weights: Tensor, joint: bool
) -> tuple[Tensor, Tensor]:
    """The mean over branches of the squared error (eq. 7), and the errors (batch, branches)."""
    errors = q.gather(2, actions[..., None]).squeeze(2) - targets[:, None]
    if joint:  # no branch answers for the others' choices (Seyde et al. 2023, arXiv:2210.12566)
        errors = errors.mean(1, keepdim=True)
    return (weights * errors.square().mean(1)).mean(), errors.detach()


def epsilon_at(step: int, args: Args) -> float:
    return max(args.end_e, args.start_e * (1 - args.e_decay) ** step)


def floor_at(step: int, args: Args) -> float:
    """A large penalty for falling teaches standing still at first, and care later on."""
    growth = math.pow(args.min_reward_growth, step / args.total_timesteps)
    return -math.inf if args.min_reward is None else args.min_reward * growth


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
    greedy = agent.act(obs).cpu().numpy()
    if args.exploration == "gaussian":
        actions = gaussian_noise(greedy, agent.bins, args.sigma, rng)
    else:
        actions = epsilon_greedy(greedy, agent.bins, epsilon, rng)
    new_obs, rewards, terminated, truncated, info = envs.step(actions)
    step = Step(obs, actions, rewards, info["next_obs"], terminated, terminated | truncated)
    return new_obs, step, info["episodes"]


def update(
    agent: Agent,
    target: Agent,
    optimizer: Optimizer,
    replay: Replay,
    beta: float,
    rng: np.random.Generator,
    args: Args,
) -> dict[str, float]:
    """One step of the optimiser on a batch from the replay. Returns metrics to log."""
    slots, weights = replay.sample(args.batch_size, beta, rng)
    obs, actions, rewards, next_obs, discounts = replay.batch(slots, agent.device)
    with torch.no_grad():
        targets = td_target(rewards, discounts, agent(next_obs), target(next_obs))
    importance = torch.as_tensor(weights, device=agent.device)
    loss, errors = td_loss(agent(obs), actions, targets, importance, args.joint_loss)
    if not math.isfinite(loss.item()):  # now, before it spoils the priorities
        raise FloatingPointError("non-finite loss")

    optimizer.zero_grad()
    loss.backward()
    if args.max_grad_norm:
        clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    replay.prioritize(slots, errors, args.priority_alpha)
    q_mean = targets.mean() + errors.mean()
    return {"losses/td_loss": loss.item(), "losses/q_values": q_mean.item()}


def set_learning_rate(optimizer: Optimizer, args: Args, step: int) -> None:
    fraction_remaining = 1 - step / args.total_timesteps if args.anneal_lr else 1
    for group in optimizer.param_groups:
        if "lr_ratio" in group:  # to --learning-rate; `Run` sets it, unless it has a scheduler
            group["lr"] = group["lr_ratio"] * args.learning_rate * fraction_remaining


def evaluate(
    agent: Agent, envs: Envs, args: Args, directory: Path | None = None, purpose: str = "evaluation"
) -> list[Outcome]:
    """Whole episodes, on seeds for this purpose alone. Training is not disturbed."""
    agent, rng = copy.copy(agent), np.random.default_rng(derive_seeds(args.seed, purpose, 2))
    agent.mixed = False  # rounding would change close choices, from one processor to the next
    shown = args if directory else replace(args, render=False, capture_video=False)
    with examination(envs, shown, directory, purpose) as exam:
        for obs in exam.episodes():
            while exam.playing:
                greedy = agent.act(obs).cpu().numpy()
                obs = exam.step(epsilon_greedy(greedy, agent.bins, args.eval_e, rng))
    return exam.outcomes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    args, device = set_up(args)
    if args.render:  # refuse now what cannot be shown
        make_envs(args, 1, evaluation=True).close()
    with closing(make_envs(args, args.num_envs)) as envs:
        agent, replay, goal = Agent(envs, args, device), Replay(envs, args), stop_return(envs, args)
        if args.init_from and not args.resume:
            load_agent(args.init_from, agent, envs, args)
        target = copy.deepcopy(agent)
        optimizer = Adam(agent.parameters(), args.learning_rate, fused=True)
        recent: deque[Step] = deque()  # steps that wait for the rest of their n rewards
        metrics: dict[str, float] = {}

        parts = dict(envs=envs, agent=agent, target=target, optimizer=optimizer, replay=replay)
        with Run(args, **parts) as run:
            first, *seeds = derive_seeds(args.seed, f"training from {run.step}", 1 + args.num_envs)
            rng, obs = np.random.default_rng(first), envs.reset(seed=seeds)[0]
            while run.continues():
                before, after = run.step, run.step + args.num_envs
                epsilon, beta = epsilon_at(before, args), beta_at(before, args)
                set_learning_rate(optimizer, args, before)

                obs, step, episodes = collect(envs, obs, agent, epsilon, rng, args)
                recent.append(step._replace(rewards=step.rewards.clip(floor_at(before, args))))
                while len(recent) >= args.n_step:
                    replay.add(recent[0].obs, recent[0].actions, *n_step_return(recent, args.gamma))
                    recent.popleft()

                updates = times_due(max(before, args.learning_starts), after, args.train_frequency)
                for _ in range(updates if len(replay) else 0):
                    metrics = update(agent, target, optimizer, replay, beta, rng, args)
                if times_due(before, after, args.target_network_frequency):
                    target.load_state_dict(agent.state_dict())

                run.advance(args.num_envs, episodes)
                if times_due(before, after, args.log_frequency) or after >= args.total_timesteps:
                    run.log(metrics | {"charts/epsilon": epsilon})
                if times_due(before, after, args.eval_frequency) and args.eval_episodes:
                    if args.num_envs == 1:  # a simulator may allow only one instance
                        envs.suspend()
                    if keep_if_best(agent, envs, run, args) >= goal:
                        break
                    if args.num_envs == 1:
                        recent.clear()
                        obs, _ = envs.reset(seed=derive_seeds(args.seed, f"after {after}", 1))
            return run.finish(lambda: closing_evaluation(agent, envs, run, args))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----

SMALL_NETWORK, USEFUL_THREADS = True, 1024  # what --device auto and --num-threads go by
WITH_WEIGHTS = "bins", "trunk_sizes", "value_size", "advantage_size"  # --init-from takes these


def stop_return(envs: Envs, args: Args) -> float:
    """The evaluation return that ends training."""
    if args.stop_return is not None or not args.stop_when_solved:
        return math.inf if args.stop_return is None else args.stop_return
    if envs.facts.reward_threshold is None:
        raise UserError(f"--stop-when-solved: {args.env_id} has no threshold; use --stop-return")
    return envs.facts.reward_threshold


def task_of(args: Args) -> dict[str, Any]:
    """The settings that must be the same for two evaluations to be compared."""
    names = "env_id", "env_kwargs", "env_wrappers", "eval_max_steps", "eval_e"
    return {name: getattr(args, name) for name in names}


def compete(
    directory: Path, agent: Agent, envs: Envs, step: int, args: Args
) -> tuple[list[float], bool]:
    """The agent's returns, and whether they are at least those of the policy in best.pt."""

    def play(policy: Agent) -> list[float]:
        return [x.score for x in evaluate(policy, envs, args, purpose=f"selection at {step}")]

    returns, path, best = play(agent), directory / "best.pt", copy.deepcopy(agent)
    if not path.exists():
        return returns, True
    saved = load_checkpoint(path, agent=best)
    to_beat = saved["recent_returns"] if saved.get("task") == task_of(args) else play(best)
    return returns, fmean(returns) >= fmean(to_beat)


def keep_if_best(agent: Agent, envs: Envs, run: "Run", args: Args) -> float:
    """Evaluate the agent, write best.pt if none did better, and return its mean return."""
    returns, wins = compete(run.dir, agent, envs, run.step, args)
    run.write({"eval/periodic_return": fmean(returns)}, run.step)
    if wins:
        task = SimpleNamespace(state_dict=lambda: task_of(args))
        save_checkpoint(run.dir / "best.pt", run.step, returns, agent=agent, envs=envs, task=task)
    return fmean(returns)


def closing_evaluation(agent: Agent, envs: Envs, run: "Run", args: Args) -> list[Outcome]:
    """Let the last policy compete too. The winner plays on fresh seeds: it had luck on its own."""
    last_step = max(run.first_step, run.step - args.num_envs)
    if args.eval_episodes and not times_due(last_step, run.step, args.eval_frequency):
        keep_if_best(agent, envs, run, args)
    agent, envs = copy.deepcopy(agent), copy.copy(envs)  # the run's own stay as they were saved
    load_agent(run.dir, agent, envs, args)
    return evaluate(agent, envs, args, run.dir)


def load_agent(directory: Path, agent: Agent, envs: Envs, args: Args) -> int:
    """Load the policy that --eval-policy names, and return the run's steps."""
    step = int(load_checkpoint(directory / "checkpoint.pt", agent=agent, envs=envs)["global_step"])
    if args.eval_policy == "best" and (directory / "best.pt").exists():
        result = read_json(directory / "result.json", missing_ok=True)
        # If a signal ended the training, the last policy has yet to compete.
        is_open = args.evaluate and not (result.get("steps") == step and result["eval_episodes"])
        if not (is_open and args.eval_episodes and compete(directory, agent, envs, step, args)[1]):
            load_checkpoint(directory / "best.pt", agent=agent, envs=envs)
    return step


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
