"""Branching dueling Q-network (BDQ) on BipedalWalker.

    python bdq_bipedal.py --seed 1 --stop-when-solved
    python bdq_bipedal.py --env-id Hopper-v5 --preset paper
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
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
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

from common.layers import layer_init

Array = NDArray[Any]
Envs = gym.vector.VectorEnv[Array, Array, Array]
Episode = tuple[int, float, int]  # the step on which it ended, its return, its length


@dataclass(frozen=True)
class Args:
    env_id: str = "BipedalWalker-v3"
    """any Gymnasium id with bounded Box actions or MultiDiscrete ones"""
    bins: int = 25
    """evenly spaced values that each dimension of a Box action can take"""
    total_timesteps: int = 2_000_000
    """environment steps over all environments"""
    num_envs: int = 20
    """environments stepped side by side"""
    async_envs: bool = False
    """step each environment in a process of its own; pays only for costly ones"""
    trunk_sizes: tuple[int, ...] = (512, 256)
    """widths of the shared layers"""
    value_size: int = 128
    """width of the value head's hidden layer"""
    advantage_size: int = 128
    """width of each advantage head's hidden layer"""
    buffer_size: int = 100_000
    """transitions kept for replay"""
    batch_size: int = 512
    """transitions in an update"""
    learning_starts: int = 10_240
    """environment steps before the first update"""
    train_frequency: int = 16
    """environment steps per update"""
    target_network_frequency: int = 1_600
    """environment steps between copies to the target network"""
    learning_rate: float = 1e-4
    """Adam's step size"""
    gamma: float = 0.99
    """discount factor"""
    n_step: int = 3
    """rewards summed before the target bootstraps; 1 is the paper's target"""
    max_grad_norm: float | None = None
    """limit on the norm of the whole gradient"""
    rescale_trunk_grad: bool = False
    """scale the gradient that enters the trunk by 1 / (branches + 1)"""
    exploration: Literal["epsilon", "gaussian"] = "epsilon"
    """random actions with chance ε, or noise round the greedy action"""
    start_e: float = 0.73
    """ε at the first step"""
    e_decay: float = 5e-6
    """ε is multiplied by 1 minus this at each environment step"""
    end_e: float = 0.0
    """the lowest ε"""
    sigma: float = 0.2
    """standard deviation of Gaussian exploration, with each dimension scaled to [-1, 1]"""
    prioritized_replay: bool = False
    """replay transitions with large errors more often"""
    priority_alpha: float = 0.6
    """exponent of the priorities; 0 is uniform"""
    priority_beta: float = 0.4
    """exponent of the importance weights at the first step"""
    priority_beta_steps: int = 2_000_000
    """environment steps over which that exponent rises to 1"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """arithmetic of the hidden layers; auto is bfloat16 on a CPU that has it, otherwise float32"""
    eval_frequency: int = 80_000
    """environment steps between the evaluations that choose best.pt"""
    eval_e: float = 0.0
    """ε in evaluation"""
    eval_policy: Literal["best", "last"] = "best"
    """the policy that the closing evaluation and --evaluate play"""
    stop_return: float | None = None
    """end training once an evaluation reaches this mean return"""
    stop_when_solved: bool = False
    """take --stop-return from the environment's registered reward threshold"""
    render: bool = False
    """show the closing evaluation, or --evaluate, in a window"""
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
        sizes = "num_envs value_size advantage_size buffer_size batch_size n_step num_threads"
        periods = "train_frequency target_network_frequency eval_frequency log_frequency"
        steps = "total_timesteps priority_beta_steps eval_max_steps"
        require(self, f"{sizes} {periods} {steps}", "at least 1", lambda x: x >= 1)
        require(self, "bins", "at least 2", lambda x: x >= 2)
        require(self, "trunk_sizes", "one or more widths", lambda x: min(x, default=0) >= 1)
        require(self, "learning_rate max_grad_norm max_minutes", "above 0", lambda x: x > 0)
        others = "learning_starts sigma priority_alpha eval_episodes checkpoint_minutes"
        require(self, others, "at least 0", lambda x: x >= 0)
        shares = "gamma start_e e_decay end_e eval_e priority_beta"
        require(self, shares, "from 0 to 1", lambda x: 0 <= x <= 1)
        require(self, "stop_return", "finite", math.isfinite)
        require(self, "seed", "from 0 to 2**63 - 1", lambda x: 0 <= x < 2**63)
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
}


# ---- Environments ----


def make_env(args: Args, show: bool = False) -> gym.Env[Array, Array]:
    """One environment with flat observations, whose action is a bin for each dimension."""
    mode = "human" if args.render else "rgb_array" if args.capture_video else None
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        env = gym.make(args.env_id)
        if mode and mode not in env.metadata.get("render_modes", ()):
            raise UserError(f"{args.env_id} cannot be shown; leave out --render, --capture-video")
        if mode and show:
            settings: dict[str, Any] = {}
            if type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco"):
                settings["camera_name"] = "track"  # or the agent runs out of the picture
            env.close()
            env = gym.make(args.env_id, render_mode=mode, **settings)
    with user_error(f"--env-id {args.env_id} needs observations of one size", ValueError):
        spaces.flatdim(env.observation_space)
    if not (isinstance(env.observation_space, spaces.Box) and env.observation_space.low.ndim == 1):
        env = gym.wrappers.FlattenObservation(env)

    space = env.action_space
    if isinstance(space, spaces.MultiDiscrete):
        bins = space.nvec.ravel()
        values = space.start.ravel() + np.arange(bins.max())[:, None]
    elif isinstance(space, spaces.Box) and space.is_bounded():
        bins = np.full(space.low.size, args.bins)
        values = np.linspace(space.low.ravel(), space.high.ravel(), args.bins, dtype=space.dtype)
    else:
        raise UserError(f"--env-id {args.env_id} needs bounded Box or MultiDiscrete actions")
    branches = np.arange(len(bins))
    return gym.wrappers.TransformAction(
        env, lambda a: values[a, branches].reshape(space.shape), spaces.MultiDiscrete(bins)
    )


def make_envs(args: Args) -> Envs:
    learner = os.getpid()

    def make() -> gym.Env[Array, Array]:
        if os.getpid() != learner:  # a worker must outlive a stop signal, while the learner saves
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, signal.SIG_IGN)
        return make_env(args)

    kind = gym.vector.AsyncVectorEnv if args.async_envs else gym.vector.SyncVectorEnv
    envs = kind([make] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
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


# ---- Network ----


class Agent(nn.Module):
    def __init__(self, env: gym.Env[Array, Array], args: Args, device: torch.device) -> None:
        super().__init__()
        assert isinstance(env.action_space, spaces.MultiDiscrete)
        self.obs_size, self.bins = spaces.flatdim(env.observation_space), env.action_space.nvec
        branches, most = len(self.bins), int(self.bins.max())
        sizes, hidden = (self.obs_size, *args.trunk_sizes), args.advantage_size

        self.trunk = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.trunk.extend([layer_init(nn.Linear(inputs, outputs)), nn.ReLU(inplace=True)])
        self.value_hidden = layer_init(nn.Linear(sizes[-1], args.value_size))
        self.value = layer_init(nn.Linear(args.value_size, 1), 1.0)
        # All advantage heads at once: their hidden layers side by side, their outputs stacked.
        self.advantage_hidden = layer_init(nn.Linear(sizes[-1], branches * hidden))
        heads = [nn.init.orthogonal_(torch.empty(hidden, most), 0.1) for _ in range(branches)]
        self.advantage_weight = nn.Parameter(torch.stack(heads))
        self.advantage_bias = nn.Parameter(torch.zeros(branches, 1, most))
        # A branch with fewer bins than the largest leaves its last outputs unused.
        self.used = nn.Buffer(torch.arange(most) < torch.tensor(self.bins)[:, None])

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
        """The slots at which the running sum of the priorities passes these shares of the total."""
        nodes, mass = np.ones(len(shares), dtype=int), shares * self.nodes[1]
        for _ in range(self.depth):
            left, right = self.nodes[2 * nodes], self.nodes[2 * nodes + 1]
            go_right = (mass >= left) & (right > 0)  # rounding must not lead into empty slots
            nodes, mass = 2 * nodes + go_right, mass - left * go_right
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

    def sample(self, beta: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """The slots of a batch, and their importance weights (Schaul et al. 2016, section 3.4)."""
        size = self.args.batch_size
        if not self.tree:
            return rng.integers(len(self), size=size), np.ones(size, dtype=np.float32)
        slots = self.tree.find((np.arange(size) + rng.random(size)) / size)
        weights = self.tree.leaves[slots] ** -beta  # (N · P)^-beta, up to a factor that cancels
        return slots, (weights / weights.max()).astype(np.float32)

    def batch(self, slots: Array, device: torch.device) -> tuple[Tensor, ...]:
        rows = torch.as_tensor(self.rows[slots], device=device)
        obs, actions, rewards, next_obs, discounts = rows.split_with_sizes(self.widths, dim=1)
        return obs, actions.long(), rewards[:, 0], next_obs, discounts[:, 0]

    def prioritize(self, slots: Array, errors: Tensor) -> None:
        """A priority is the sum of the branches' absolute errors (Tavakoli et al. 2018, eq. 8)."""
        if self.tree:
            priorities = (errors.abs().sum(1).cpu().numpy() + 1e-6) ** self.args.priority_alpha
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
        if len(state["rows"]) != len(self):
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
    return advantages + (values - means)[..., None] + torch.where(used, 0, -math.inf)


def n_step_return(steps: Sequence[Step], gamma: float) -> tuple[Array, Array, Array]:
    """From the first of `steps` to the last, or to the episode's end if that comes sooner: the
    discounted rewards, the observation reached, and the discount on its value.

    That discount is zero after a terminal state, but not after a time limit.
    """
    rewards, next_obs, discounts = np.zeros(1), steps[-1].next_obs, np.ones(1)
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


def td_loss(q: Tensor, actions: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean over branches of the squared error (eq. 7), and the errors (batch, branches)."""
    errors = q.gather(2, actions[..., None]).squeeze(2) - targets[:, None]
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
    """One step of Adam on a batch from the replay. Returns figures to log."""
    device = agent.used.device
    slots, weights = replay.sample(beta, rng)
    obs, actions, rewards, next_obs, discounts = replay.batch(slots, device)
    with torch.no_grad():
        targets = td_target(rewards, discounts, agent(next_obs), target(next_obs))
    loss, errors = td_loss(agent(obs), actions, targets, torch.as_tensor(weights, device=device))
    check_finite(loss=loss.item())

    optimizer.zero_grad()
    loss.backward()
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    replay.prioritize(slots, errors)
    q_mean = targets.mean() + errors.mean()
    return {"losses/td_loss": loss.item(), "losses/q_values": q_mean.item()}


def evaluate(
    agent: Agent, args: Args, purpose: str, directory: Path | None = None
) -> list[tuple[float, int]]:
    """The return and length of whole episodes, on seeds that serve this `purpose` alone.

    Only an evaluation that is given the run's `directory` obeys --render and --capture-video.
    """
    episodes: list[tuple[float, int]] = []
    for seed in derive_seeds(args.seed, purpose, args.eval_episodes):
        rng, filmed = np.random.default_rng([seed, 1]), args.capture_video and not episodes
        with (
            closing(make_env(args, show=directory is not None)) as env,
            recording(directory if filmed else None, env.metadata.get("render_fps", 30)) as film,
        ):
            obs, _ = env.reset(seed=seed)
            total, length, ended = 0.0, 0, False
            while not ended and length < args.eval_max_steps:
                if film:
                    film.append_data(env.render())
                action = epsilon_greedy(agent.act(obs[None]), agent.bins, args.eval_e, rng)[0]
                obs, reward, terminated, truncated, _ = env.step(action)
                check_finite(observation=obs, reward=reward)
                total, length, ended = total + float(reward), length + 1, terminated or truncated
        episodes.append((total, length))
    return episodes


def keep_if_best(agent: Agent, run: "Run", args: Args) -> float:
    """Evaluate the agent, write best.pt if none did better, and return its mean return."""
    returns = [total for total, _ in evaluate(agent, args, f"selection at {run.step}")]
    mean, path = float(np.mean(returns)), run.dir / "best.pt"
    run.log({"eval/periodic_return": mean})
    if not path.exists() or mean >= np.mean(load_checkpoint(path)["recent_returns"]):
        save_checkpoint(path, run.step, returns, agent=agent)
    return mean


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


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    device = set_up_torch(args)
    with closing(make_env(args)) as env:
        agent, goal = Agent(env, args, device), stop_return(env, args)
    target = copy.deepcopy(agent)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)
    replay = Replay(agent.obs_size, len(agent.bins), args)
    recent: deque[Step] = deque(maxlen=args.n_step)
    stats: dict[str, float] = {}

    with (
        closing(make_envs(args)) as envs,
        Run(args, agent=agent, target=target, optimizer=optimizer, replay=replay) as run,
    ):
        rng_seed, *seeds = derive_seeds(args.seed, f"training from {run.step}", 1 + args.num_envs)
        rng = np.random.default_rng(rng_seed)
        obs, _ = envs.reset(seed=seeds)  # type: ignore[arg-type]
        while run.continues():
            before, epsilon = run.step, epsilon_at(run.step, args)
            obs, step, episodes = collect(envs, obs, agent, epsilon, rng, args)
            run.advance(args.num_envs, episodes)
            recent.append(step)
            if len(recent) == args.n_step:
                replay.add(recent[0].obs, recent[0].actions, *n_step_return(recent, args.gamma))

            updates = times_due(max(before, args.learning_starts), run.step, args.train_frequency)
            for _ in range(updates if len(replay) else 0):
                stats = update(agent, target, optimizer, replay, beta_at(before, args), rng, args)
            if times_due(before, run.step, args.target_network_frequency):
                target.load_state_dict(agent.state_dict())

            last = run.step >= args.total_timesteps
            if last or times_due(before, run.step, args.log_frequency):
                schedules = {"charts/learning_rate": args.learning_rate, "charts/epsilon": epsilon}
                run.log(stats | schedules)
            contest = last or times_due(before, run.step, args.eval_frequency)
            if contest and args.eval_episodes and keep_if_best(agent, run, args) >= goal:
                break
        return run.finish(lambda: evaluate_best(run.dir, agent, args))


def evaluate_best(directory: Path, agent: Agent, args: Args) -> list[tuple[float, int]]:
    """Evaluate the run's best policy, or the last, on fresh seeds: the best had luck on its own."""
    if args.eval_policy == "best" and (directory / "best.pt").exists():
        load_checkpoint(directory / "best.pt", agent=agent)
    return evaluate(agent, args, "evaluation", directory)


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    with closing(make_env(args)) as env:
        agent = Agent(env, args, set_up_torch(args))
    step = load_checkpoint(directory / "checkpoint.pt", agent=agent)["global_step"]
    return make_result(step, evaluate_best(directory, agent, args))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


def check_finite(**values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise FloatingPointError(f"non-finite {name}")


def use_bfloat16(precision: str, device: torch.device) -> bool:
    """A CPU without bfloat16 instructions emulates them slowly, and a GPU has time to spare."""
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return precision == "bfloat16" or (precision == "auto" and native)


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
        with closing(make_env(args, show=True)) as env, user_error(advice, Exception):
            env.reset()
            env.render()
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
