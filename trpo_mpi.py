"""Trust region policy optimisation (TRPO), and PPO, for continuous control over MPI.

    python trpo_mpi.py --seed 1                                    # Hopper, one rank
    mpiexec -n 4 python trpo_mpi.py --agent ppo --env-id Walker2d-v5
    mpiexec -n 2 python trpo_mpi.py --preset run-fast              # Learning to Run

TRPO is from Schulman et al. 2015 (arXiv:1502.05477), PPO from Schulman et al. 2017
(arXiv:1707.06347), and the advantages from Schulman et al. 2016 (arXiv:1506.02438).

Every rank plays its own environments and runs this whole file. Whatever depends on the data is
averaged over the ranks before it is used, so they all take the same step and hold the same weights.

Beyond the papers, observations and value targets are standardised, and the step sizes shrink
linearly: the first makes one set of defaults suit many tasks, the second settles the last policy.
"""

import argparse
import copy
import errno
import importlib
import io
import json
import math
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
import traceback
import zlib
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
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import IO, Annotated, Any, Literal, NamedTuple, NoReturn, Self, get_args, get_type_hints

import filelock
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pydantic
import torch
import tyro
from annotated_types import Ge, Gt, Le, Lt
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.layers import layer_init
from environments import adapters
from environments.symmetry import Alternate

Array = NDArray[Any]
Episode = tuple[int, float, int]  # the step on which it ended, its return, its length

# The ranges of settings, with the words that a refusal uses.
Count = Annotated[int, Ge(1), Lt(2**63), "a whole number, at least 1"]
Whole = Annotated[int, Ge(0), Lt(2**63), "a whole number from 0 to 2**63 - 1"]
Size = Annotated[int, Ge(1), Le(100_000), "a whole number, at least 1 and at most 100,000"]
Positive = Annotated[float, Gt(0), "above 0"]
NonNegative = Annotated[float, Ge(0), "at least 0"]
Fraction = Annotated[float, Ge(0), Le(1), "from 0 to 1"]


@dataclass(frozen=True)
class Args:
    agent: Literal["trpo", "ppo"] = "trpo"
    """how the policy is updated"""
    env_id: str = "Hopper-v5"
    """any Gymnasium id with Box actions"""
    total_timesteps: Count = 1_000_000
    """steps over all environments and ranks, rounded up to whole rollouts"""
    num_envs: Size = 8
    """environments on each rank"""
    num_steps: Count = 256
    """steps of each environment in a rollout"""
    hidden_size: Size = 64
    """width of the policy's and the value network's layers"""
    num_hidden_layers: Annotated[int, Ge(0), Le(1000), "at least 0 and at most 1,000"] = 2
    """tanh layers in each network"""
    init_log_std: float = -0.5
    """the policy's first log standard deviation"""
    gamma: Fraction = 0.995
    """discount factor; at 0.99, Hopper can settle for diving forward"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda: 0 gives one-step errors, 1 gives whole returns"""
    learning_rate: Positive = 6e-4
    """Adam's step size: for the value network in TRPO, for both networks in PPO"""
    anneal_lr: bool = True
    """lower the learning rate linearly, to zero at the last step"""
    minibatch_size: Count = 256
    """each rank's samples in a step of Adam"""
    max_grad_norm: Positive | None = 0.5
    """limit on the norm of Adam's gradient"""
    max_kl: Positive = 0.02
    """TRPO: limit on the mean KL divergence of a step"""
    anneal_kl: bool = True
    """TRPO: lower that limit linearly, to zero at the last step"""
    cg_iterations: Count = 10
    """TRPO: conjugate-gradient iterations"""
    cg_damping: NonNegative = 0.1
    """TRPO: added to the diagonal of the Fisher matrix"""
    line_search_steps: Count = 10
    """TRPO: step lengths to try"""
    line_search_shrink: Fraction = 0.8
    """TRPO: each try is this much of the one before"""
    value_epochs: Count = 5
    """TRPO: passes of value regression over each rollout"""
    update_epochs: Count = 10
    """PPO: passes over each rollout"""
    clip_coef: Positive = 0.2
    """PPO: clip range of the probability ratio"""
    vf_coef: NonNegative = 0.5
    """PPO: weight of the value loss"""
    ent_coef: NonNegative = 0.0
    """weight of the entropy bonus"""
    skip_frames: Count = 1
    """environment steps for which each action is held; they count as one step"""
    reward_scale: Positive = 1.0
    """the learner's rewards are multiplied by this"""
    fail_reward: float = 0.0
    """added to the learner's scaled reward on termination, but not on a time limit"""
    difficulty: Annotated[int, Ge(0), Le(2), "0, 1 or 2"] = 2
    """Learning to Run: 0 is flat, 1 adds obstacles, 2 also weakens the psoas muscles"""
    max_obstacles: Annotated[int, Ge(0), Le(20), "from 0 to 20"] = 3
    """Learning to Run: obstacles on the track"""
    relative_observations: bool = False
    """Learning to Run: positions relative to the pelvis, and actions in [-1, 1]"""
    init_from: str | None = None
    """start from the networks and normalisers of the run in this directory"""

    seed: Whole = 1
    """seed of the weights, the sampling and the environments"""
    device: str = "auto"
    """auto or cpu, which are the same"""
    num_threads: Annotated[int, Ge(1), Le(1024), "at least 1 and at most 1,024"] | None = None
    """CPU threads of each rank; None is 1"""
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

    rescale_actions: bool = True
    """the policy's [-1, 1] is mapped to the action bounds; off, its actions are only clipped"""
    mirror_frames: Count | None = None
    """for a symmetric body: swap left and right each time that this many environment steps pass"""
    bonus_weight: NonNegative = 0.0
    """the environment's info["bonus"], times this, is added to the learner's reward"""
    bonus_timesteps: Count = 2_000_000
    """steps over which that weight falls to zero, so that the true reward has the last word"""
    coached: bool = False
    """Learning to Run: see obstacles only when near, and get a bonus for a runner's stride"""

    def __post_init__(self) -> None:
        check_settings(self)


PRESETS: dict[str, dict[str, Any]] = {
    "run": dict(
        env_id="LearningToRun-v0",
        gamma=0.96,
        total_timesteps=10**12,
        max_minutes=10 * 24 * 60.0,
        num_envs=1,
        minibatch_size=64,
        ent_coef=0.0,
        anneal_lr=False,
        anneal_kl=False,
        rescale_actions=False,
    ),
    "run-fast": dict(
        agent="ppo",
        env_id="LearningToRunFast-v0",
        total_timesteps=4_000_000,
        num_envs=32,
        num_steps=128,
        hidden_size=128,
        init_log_std=-0.3,
        gamma=0.99,
        gae_lambda=0.9,
        learning_rate=8e-4,
        minibatch_size=512,
        update_epochs=4,
        skip_frames=4,
        relative_observations=True,
        mirror_frames=32,  # half of the coach's stride
        coached=True,
        bonus_weight=0.06,
    ),
}
# What a preset adds for the chosen agent.
AGENT_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("run", "trpo"): dict(
        num_steps=1024,
        gae_lambda=0.98,
        max_kl=0.01,
        cg_iterations=10,
        cg_damping=0.1,
        value_epochs=5,
        learning_rate=1e-3,
    ),
    ("run", "ppo"): dict(
        num_steps=256, gae_lambda=0.95, clip_coef=0.2, update_epochs=4, learning_rate=3e-4
    ),
}


# ---- Ranks. Every rank must make the same calls to these, in the same order. ----


def all_mean(tensor: Tensor) -> Tensor:
    """The mean over ranks. They all hold as many samples, so a mean of means is exact."""
    if world().size == 1:
        return tensor.detach()
    total = torch.empty(tensor.shape, dtype=tensor.dtype)
    world().Allreduce(tensor.detach().contiguous().numpy(), total.numpy())
    return total / int(world().size)


def all_moments(samples: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of all ranks' samples, along the first axis, in float64."""
    mean = all_mean(samples.double().mean(0))
    return mean, all_mean((samples - mean).square().mean(0))


def average_gradients(parameters: list[Tensor]) -> None:
    gradients = [p.grad for p in parameters if p.grad is not None]
    if world().size > 1:
        assign(gradients, all_mean(parameters_to_vector(gradients)))


def assign(tensors: Sequence[Tensor], vector: Tensor) -> None:
    """Copy the pieces of a flat vector into `tensors`."""
    for tensor, piece in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.data.copy_(piece.view_as(tensor))


# ---- Environments ----


class Task:
    """An environment as the learner sees it, which keeps the true score for the logs."""

    def __init__(self, args: Args, render: bool = False) -> None:
        self.env, self.args = make_env(args, render), args
        self.close, space = self.env.close, self.env.action_space
        if not isinstance(space, spaces.Box):
            raise UserError(f"--env-id {args.env_id} needs Box actions, not {space}")
        self.obs_size = spaces.flatdim(self.env.observation_space)
        self.low, self.high = space.low, space.high
        self.to_bounds = adapters.ActionMap(space, rescales_actions(args), not args.legacy_env)

    def reset(self, seed: int | None = None) -> Array:
        self.score, self.length = 0.0, 0
        obs: Array = self.env.reset(seed=seed)[0]
        return obs

    def step(self, action: Array, args: Args | None = None) -> tuple[Array, float, bool, bool]:
        """The observation, the shaped reward, and whether it terminated or ran out of time."""
        args = args or self.args
        action, total, bonus = self.to_bounds(action), 0.0, 0.0
        for _ in range(args.skip_frames):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if args.bonus_weight:
                if "bonus" not in info:
                    raise UserError('--bonus-weight needs an environment that gives info["bonus"]')
                bonus += args.bonus_weight * info["bonus"]
            self.length += 1
            if terminated or truncated:
                break
        self.score += total
        shaped = total * args.reward_scale + bonus + (args.fail_reward if terminated else 0)
        return obs, shaped, terminated, truncated


# ---- Network ----


class Normalizer(nn.Module):
    """The running mean and variance of all that any rank has seen."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(shape, dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        return (self.var + 1e-8).sqrt()

    def forward(self, samples: Tensor) -> Tensor:
        return ((samples - self.mean) / self.std).float()

    def update(self, samples: Tensor) -> None:
        """Merge in every rank's samples, exactly (Chan, Golub and LeVeque 1979)."""
        mean, var = all_moments(samples)
        added = len(samples) * world().size
        self.count.add_(added)
        weight, shift = added / self.count, mean - self.mean
        self.mean.add_(weight * shift)
        self.var.add_(weight * (var - self.var) + weight * (1 - weight) * shift**2)


def mlp(inputs: int, outputs: int, output_gain: float, args: Args) -> nn.Sequential:
    layers = nn.Sequential()
    for _ in range(args.num_hidden_layers):
        layers.extend([layer_init(nn.Linear(inputs, args.hidden_size)), nn.Tanh()])
        inputs = args.hidden_size
    return layers.append(layer_init(nn.Linear(inputs, outputs), output_gain))


OBS_CLIP = 10.0  # standard deviations


class Agent(nn.Module):
    """A Gaussian policy and a value network. Both read `inputs(obs)`, not raw observations."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.obs_normalizer = Normalizer(task.obs_size)
        self.return_normalizer = Normalizer()
        self.actor = mlp(task.obs_size, task.low.size, 0.01, args)
        self.log_std = nn.Parameter(torch.full((task.low.size,), float(args.init_log_std)))
        self.critic = mlp(task.obs_size, 1, 1.0, args)  # predicts standardised returns

    def policy_parameters(self) -> list[nn.Parameter]:
        return [p for p in (*self.actor.parameters(), self.log_std) if p.requires_grad]

    def inputs(self, obs: Array) -> Tensor:
        standardised = self.obs_normalizer.forward(torch.as_tensor(obs).double())
        return standardised.clamp(-OBS_CLIP, OBS_CLIP)

    @torch.no_grad()
    def values(self, obs: Array) -> Array:
        standardised: Tensor = self.critic(self.inputs(obs)).squeeze(-1)
        return (standardised * self.return_normalizer.std + self.return_normalizer.mean).numpy()

    @torch.no_grad()
    def act(self, obs: Array) -> Array:
        """The mean actions."""
        mean: Tensor = self.actor(self.inputs(obs))
        return mean.numpy()

    def numpy_policy(self, examples: Array | None = None) -> Callable[[Array], Array]:
        """`act` until the next update: in NumPy if that gives the same, as it is faster."""
        return in_numpy(self, examples)


# ---- Buffer ----


class Rollout:
    """One rank's rollout. Shapes start with (steps, envs). Observations are raw."""

    def __init__(self, steps: int, envs: int, obs_size: int, action_size: int) -> None:
        advice = "no room for the rollout; lower --num-steps or --num-envs"
        with user_error(advice, MemoryError, ValueError):
            self.obs = np.zeros((steps, envs, obs_size))
            self.next_obs = np.zeros((steps, envs, obs_size))  # the true last one at an end
            self.actions = np.zeros((steps, envs, action_size), dtype=np.float32)  # unclipped
        self.rewards = np.zeros((steps, envs))
        self.terminated = np.zeros((steps, envs), dtype=bool)
        self.ended = np.zeros((steps, envs), dtype=bool)


class Batch(NamedTuple):
    """A rollout made ready for learning, one row a step."""

    inputs: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor  # standardised
    targets: Tensor  # standardised returns


# ---- The mathematics ----


def compute_gae(
    rewards: Array, values: Array, next_values: Array, ended: Array, gamma: float, lam: float
) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016, eq. 16). All shapes are (steps, envs).

    `next_values` is zero after a terminal state, and the value of the last observation after a
    time limit: running out of time says nothing about how good the state was.
    """
    advantages: Array = rewards + gamma * next_values - values
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * lam * ~ended[t] * advantages[t + 1]
    return advantages


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Log densities (batch,) of a diagonal Gaussian."""
    z = (actions - mean) * (-log_std).exp()
    return -0.5 * z.square().sum(1) - (log_std + 0.5 * math.log(2 * math.pi)).sum()


def gaussian_entropy(log_std: Tensor) -> Tensor:
    return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


def gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """KL(old ‖ new), averaged over the batch."""
    spread = ((2 * old_log_std).exp() + (old_mean - mean).square()) / (2 * log_std).exp()
    return (log_std - old_log_std + 0.5 * (spread - 1)).sum(1).mean()


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Minus the clipped surrogate objective (Schulman et al. 2017, eq. 7)."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def flat_grad(output: Tensor, parameters: list[nn.Parameter], graph: bool = False) -> Tensor:
    grads = torch.autograd.grad(output, parameters, retain_graph=True, create_graph=graph)
    return torch.cat([grad.flatten() for grad in grads])


def fisher_product(
    kl: Tensor, parameters: list[nn.Parameter], damping: float
) -> Callable[[Tensor], Tensor]:
    """v → (F + damping · I) v over all ranks' data, without ever forming F.

    F is the Hessian of the KL at the old policy (Schulman et al. 2015, appendix C.1).
    """
    kl_grad = flat_grad(kl, parameters, graph=True)
    return lambda v: all_mean(flat_grad(kl_grad @ v, parameters)) + damping * v


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, iterations: int) -> Tensor:
    """An approximate x with A x = b, where `product` multiplies by the positive definite A."""
    x = torch.zeros_like(b)
    residual = direction = b
    error = b @ b
    for _ in range(iterations):
        if error <= 1e-12 * (b @ b):
            break
        a_direction = product(direction)
        step_size = error / (direction @ a_direction)
        x = x + step_size * direction
        residual = residual - step_size * a_direction
        new_error = residual @ residual
        direction = residual + new_error / error * direction
        error = new_error
    return x


# ---- Collect, update, evaluate ----


def collect(
    tasks: list[Task],
    obs: Array,
    agent: Agent,
    rollout: Rollout,
    rng: np.random.Generator,
    args: Args | None = None,
) -> list[Episode]:
    """Fill the rollout, playing on from `obs` and updating it. Returns all ranks' episodes."""
    episodes = []
    with failing_together():
        act = agent.numpy_policy(examples=rollout.obs)
        std = agent.log_std.detach().exp().numpy()
        noise = rng.normal(0, std, rollout.actions.shape).astype(np.float32)
        for t in range(len(rollout.obs)):
            check_finite(observation=obs)
            rollout.obs[t] = obs
            rollout.actions[t] = act(obs) + noise[t]
            for i, task in enumerate(tasks):
                obs[i], reward, terminated, truncated = task.step(rollout.actions[t, i], args)
                rollout.next_obs[t, i], rollout.rewards[t, i] = obs[i], reward
                rollout.terminated[t, i], rollout.ended[t, i] = terminated, terminated or truncated
                if terminated or truncated:
                    # A step of its own for each episode: TensorBoard shows one point a step.
                    step = (t * len(tasks) + i) * world().size + world().rank + 1
                    episodes.append((step, task.score, task.length))
                    obs[i] = task.reset()
        check_finite(observation=rollout.next_obs, reward=rollout.rewards)
    return sorted(world().allreduce(episodes))


def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages for the policy, and the returns for the critic, one row a step."""
    values = agent.values(rollout.obs)
    next_values = agent.values(rollout.next_obs) * ~rollout.terminated
    advantages = compute_gae(
        rollout.rewards, values, next_values, rollout.ended, args.gamma, args.gae_lambda
    )
    returns = values + advantages
    return torch.from_numpy(advantages.ravel()), torch.from_numpy(returns.ravel())


@torch.no_grad()
def standardised_batch(
    agent: Agent, rollout: Rollout, advantages: Tensor, returns: Tensor
) -> Batch:
    mean, var = all_moments(advantages)
    advantages = ((advantages - mean) / (var.sqrt() + 1e-8)).float()
    agent.return_normalizer.update(returns)

    inputs = agent.inputs(rollout.obs).flatten(0, 1)
    actions = torch.from_numpy(rollout.actions).flatten(0, 1)
    log_probs = gaussian_log_prob(actions, agent.actor(inputs), agent.log_std)
    return Batch(inputs, actions, log_probs, advantages, agent.return_normalizer(returns))


def probability_ratio(mean: Tensor, log_std: Tensor, batch: Batch) -> Tensor:
    return (gaussian_log_prob(batch.actions, mean, log_std) - batch.log_probs).exp()


def value_loss(agent: Agent, batch: Batch) -> Tensor:
    return nn.functional.mse_loss(agent.critic(batch.inputs).squeeze(1), batch.targets)


def trpo_step(agent: Agent, batch: Batch, max_kl: float, args: Args) -> float:
    """A natural-gradient step within the KL limit. Returns the fraction of the full step taken."""
    parameters = agent.policy_parameters()
    old_parameters = parameters_to_vector(parameters).detach()
    old_mean, old_log_std = agent.actor(batch.inputs).detach(), agent.log_std.detach().clone()

    def surrogate_and_kl() -> tuple[Tensor, Tensor]:
        mean = agent.actor(batch.inputs)
        surrogate = (probability_ratio(mean, agent.log_std, batch) * batch.advantages).mean()
        bonus = args.ent_coef * gaussian_entropy(agent.log_std)
        return surrogate + bonus, gaussian_kl(old_mean, old_log_std, mean, agent.log_std)

    surrogate, kl = surrogate_and_kl()
    before = all_mean(surrogate)
    gradient = all_mean(flat_grad(surrogate, parameters))
    check_finite(gradient=gradient.numpy())
    fisher = fisher_product(kl, parameters, args.cg_damping)
    direction = conjugate_gradient(fisher, gradient, args.cg_iterations)
    # The length at which the KL's quadratic model, half of sᵀFs, meets the limit.
    full_step = direction * (2 * max_kl / (direction @ fisher(direction))).sqrt()

    with torch.no_grad():
        for tries in range(args.line_search_steps):
            fraction = args.line_search_shrink**tries
            assign(parameters, old_parameters + fraction * full_step)
            after, kl = all_mean(torch.stack(surrogate_and_kl()))
            if after > before and kl <= max_kl:
                return fraction
    assign(parameters, old_parameters)
    return 0.0


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> Tensor:
    """Schulman et al. 2017, eq. 9."""
    ratio = probability_ratio(agent.actor(batch.inputs), agent.log_std, batch)
    loss = clipped_policy_loss(ratio, batch.advantages, args.clip_coef)
    if args.ent_coef:
        loss = loss - args.ent_coef * gaussian_entropy(agent.log_std)
    return loss + args.vf_coef * value_loss(agent, batch)


def descend(
    loss_of: Callable[[Batch], Tensor],
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    epochs: int,
    rng: np.random.Generator,
    args: Args,
) -> None:
    """Minibatch steps of the optimiser, with each gradient averaged over the ranks."""
    parameters = weights_of(optimizer)
    for _ in range(epochs):
        order = torch.from_numpy(rng.permutation(len(batch.inputs)))
        for indices in order.split(args.minibatch_size):
            loss = loss_of(Batch._make(column.index_select(0, indices) for column in batch))
            optimizer.zero_grad()
            loss.backward()
            average_gradients(parameters)
            clip_gradients(parameters, args.max_grad_norm)
            optimizer.step()


def update_agent(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    max_kl: float,
    rng: np.random.Generator,
    args: Args,
) -> dict[str, float]:
    """Learn from all ranks' batches. Returns metrics, of the whole batch after the update."""
    old_mean, old_log_std = agent.actor(batch.inputs).detach(), agent.log_std.detach().clone()
    metrics = {}
    if args.agent == "trpo":
        metrics["losses/step_share"] = trpo_step(agent, batch, max_kl, args)
        descend(lambda b: value_loss(agent, b), optimizer, batch, args.value_epochs, rng, args)
    else:
        descend(lambda b: ppo_loss(agent, b, args), optimizer, batch, args.update_epochs, rng, args)

    with torch.no_grad():
        mean = agent.actor(batch.inputs)
        ratio = probability_ratio(mean, agent.log_std, batch)
        own = {
            "losses/policy_loss": -(ratio * batch.advantages).mean(),
            "losses/value_loss": value_loss(agent, batch),
            "losses/entropy": gaussian_entropy(agent.log_std),
            "losses/kl_mean": gaussian_kl(old_mean, old_log_std, mean, agent.log_std),
        }
    return metrics | {name: all_mean(value).item() for name, value in own.items()}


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


def evaluate(agent: Agent, args: Args, directory: Path) -> list[tuple[float, int]]:
    """The return and length of whole episodes, playing the mean. The ranks divide them up."""
    episodes = []
    seeds = derive_seeds(args.seed, "evaluation", args.eval_episodes)
    for index in range(world().rank, len(seeds), world().size):
        seed_globals(args.seed, f"evaluation {index}")
        recorded = args.capture_video and index == 0
        with closing(Task(args, render=recorded)) as task:
            fps = task.env.metadata.get("render_fps", 30) / args.skip_frames
            obs, ended = task.reset(seeds[index]), False
            with recording(directory if recorded else None, fps) as video:
                while not ended and task.length < args.eval_max_steps:
                    if video:
                        video.append_data(task.env.render())
                    obs, reward, terminated, truncated = task.step(agent.act(obs[None])[0])
                    check_finite(observation=obs, reward=reward)
                    ended = terminated or truncated
        episodes.append((index, (task.score, task.length)))
    return [episode for _, episode in sorted(world().allreduce(episodes))]


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json. All ranks call this."""
    args = agree_on_settings(args)
    set_up_torch(args)
    with closing(Task(args)) as task:
        agent = Agent(task, args)
    if args.init_from and not args.resume and world().rank == 0:
        start_from(Path(args.init_from), agent)
    learned = agent.critic if args.agent == "trpo" else agent
    optimizer = torch.optim.Adam(learned.parameters(), args.learning_rate, eps=1e-5, fused=True)
    rollout = Rollout(args.num_steps, args.num_envs, task.obs_size, task.low.size)
    tasks = [Task(args) for _ in range(args.num_envs)]

    with (
        closing_all(tasks) as open_tasks,
        shared_run(args, agent=agent, optimizer=optimizer) as run,
    ):
        purpose = f"training from {run.step} on rank {world().rank}"
        rng_seed, *seeds = derive_seeds(args.seed, purpose, 1 + args.num_envs)
        rng = np.random.default_rng(rng_seed)
        obs = np.array([task.reset(s) for task, s in zip(tasks, seeds, strict=True)], dtype=float)
        while all_continue(run):
            learning_rate = set_learning_rate(optimizer, args, run.step)
            fraction_remaining = 1 - run.step / args.total_timesteps
            max_kl = args.max_kl * (fraction_remaining if args.anneal_kl else 1)
            bonus_weight = args.bonus_weight * max(0, 1 - run.step / args.bonus_timesteps)

            shaping = replace(args, bonus_weight=bonus_weight)
            episodes = collect(tasks, obs, agent, rollout, rng, shaping)
            advantages, returns = estimate_advantages(agent, rollout, args)
            batch = standardised_batch(agent, rollout, advantages, returns)
            metrics = update_agent(agent, optimizer, batch, max_kl, rng, args)
            # Only now, so that the update saw each observation just as the acting policy did.
            agent.obs_normalizer.update(torch.from_numpy(rollout.obs).flatten(0, 1))

            check_agreement(agent)
            run.advance(args.num_steps * args.num_envs * world().size, episodes)
            run.log(metrics | {"charts/learning_rate": learning_rate})
        open_tasks.close()  # before the evaluation opens its own
        return finish_together(run, lambda: evaluate(agent, args, run.dir))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


def make_env(args: Args, render: bool = False) -> gym.Env[Array, Array]:
    names = "difficulty", "max_obstacles", "relative_observations", "coached"
    changed = {n: getattr(args, n) for n in names if getattr(args, n) != getattr(Args, n)}
    if "LearningToRun" in args.env_id:
        changed |= {name: getattr(args, name) for name in names if name != "coached"}
    elif changed:
        raise UserError(f"{flag(next(iter(changed)))} is only for LearningToRun-v0")
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        env = adapters.make(
            args.env_id,
            args.env_kwargs,
            args.env_wrappers,
            render_mode="rgb_array" if render else None,
            settings=changed,
            legacy=args.legacy_env,
        )
        env = adapters.flatten(env)
        return Alternate(env, args.mirror_frames) if args.mirror_frames else env


def closing_all(tasks: list[Task]) -> ExitStack:
    stack = ExitStack()
    for task in tasks:
        stack.callback(task.close)
    return stack


def rescales_actions(args: Args) -> bool:
    return args.rescale_actions and not args.legacy_env


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


def in_numpy(agent: Agent, examples: Array | None = None) -> Callable[[Array], Array]:
    """`agent.act` in NumPy: on one observation, torch's overhead takes as long as the physics.

    It is made for one rollout, and first compared with `agent.act`, on the `examples` and on
    random observations. If an edit has made the two differ, `agent.act` itself is returned.
    """

    def convert(layer: nn.Module) -> Callable[[Array], Array]:
        if type(layer) is nn.Linear and layer.bias is not None:
            weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
            return lambda x: x @ weight + bias
        if type(layer) is nn.Tanh:
            return np.tanh
        return lambda x: layer(torch.from_numpy(x)).detach().numpy()

    def act(obs: Array) -> Array:
        x: Array = np.minimum(np.maximum((obs - mean) / std, -OBS_CLIP), OBS_CLIP, dtype="f")
        for layer in layers:
            x = layer(x)
        return x

    with suppress(Exception):  # the edit has changed the shapes, or the parts
        mean, std = agent.obs_normalizer.mean.numpy(), agent.obs_normalizer.std.numpy()
        layers = [convert(layer) for layer in agent.actor]
        spreads = np.geomspace(0.1, 100, 32)[:, None]
        trial = mean + std * spreads * np.random.default_rng(0).normal(size=(32, len(mean)))
        if examples is not None:
            trial = np.vstack([trial, examples.reshape(-1, len(mean))[::16]])
        expected = agent.act(trial)
        found = act(trial[:, None])[:, 0]  # row by row: a large product would wake NumPy's threads
        if np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max():
            return act
    notify_once("notice: acting in torch, since the faster NumPy copy does not match this agent")
    return agent.act


@cache
def notify_once(message: str) -> None:
    if world().rank == 0:
        notify(message)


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


def check_finite(**values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise FloatingPointError(f"non-finite {name}")


def set_up_torch(args: Args) -> None:
    """Seed and tune this process."""
    if args.device not in ("auto", "cpu"):
        raise UserError(f"--device {args.device} is not available to this script; use cpu")
    torch.set_num_threads(args.num_threads or 1)  # more would fight the other ranks for cores
    if args.capture_video and args.eval_episodes and world().rank == 0:  # fail now, not at the end
        advice = "--capture-video cannot draw; with no screen, set MUJOCO_GL to egl or osmesa"
        with closing(Task(args, render=True)) as task, user_error(advice, Exception):
            task.reset()
            task.env.render()
    torch.manual_seed(args.seed)
    seed_globals(args.seed, f"set-up on rank {world().rank}")


# ---- Keeping the ranks together ----


@cache
def world() -> Any:
    """The communicator of all ranks. Importing mpi4py's MPI starts it, so that waits until now."""
    try:
        from mpi4py import MPI

        communicator: Any = MPI.COMM_WORLD
    except (ImportError, RuntimeError, OSError):
        notify("notice: found no MPI library, so this is the only rank")
        communicator = SimpleNamespace(rank=0, size=1, allgather=lambda own: [own])
        communicator.bcast = communicator.allreduce = lambda own: own
    counts = "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
    tasks = next((os.environ[name] for name in counts if name in os.environ), "1")
    if communicator.size == 1 and tasks != "1":
        cure = "use srun --mpi=pmi2 (or pmix), or the mpiexec of the library that mpi4py loads"
        notify(f"warning: this is one of {tasks} tasks, but MPI has it training alone; {cure}")
    return communicator


def agree_on_settings(args: Args) -> Args:
    """Only rank 0 reads the files of a run that is resumed, or started from."""
    if world().rank == 0:
        args = with_saved_settings(args)
        config = Path(args.init_from or "", "config.json")
        if args.init_from and not args.resume and config.exists():  # its actions keep their scale
            source = read_config(config)
            rescaled = source.get("rescale_actions", True) and not source.get("legacy_env")
            args = replace(args, rescale_actions=rescaled)
    return replace(args, **world().bcast(asdict(args)))


@contextmanager
def shared_run(args: Args, **parts: Any) -> Iterator["Run | Follower"]:
    """Rank 0's `Run`, or another rank's stand-in, with the same step and `parts` on all."""
    with Run(args, **parts) if world().rank == 0 else Follower() as run:
        run.step = broadcast(run.step, *parts.values())
        purpose = f"globals from {run.step} on rank {world().rank}"
        seed_globals(args.seed, purpose)
        torch.manual_seed(derive_seeds(args.seed, purpose, 1)[0])
        yield run


def broadcast(step: int, *parts: Any) -> int:
    """Give all ranks rank 0's `parts`, and return its `step`. Only rank 0 needs the files."""
    step, states = world().bcast(step), world().bcast([part.state_dict() for part in parts])
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    return int(step)


def all_continue(run: "Run | Follower") -> bool:
    """Rank 0 decides, but a signal to any rank stops them all, after the same update."""
    votes, signals = zip(*world().allgather((run.continues(), run.signal)), strict=True)
    if any(signals):
        run.signal = max(signals)
    return all(votes) and not any(signals)


def finish_together(
    run: "Run | Follower", evaluate: Callable[[], list[tuple[float, int]]]
) -> dict[str, Any]:
    """Rank 0 ends the run. The others wait for its word: to evaluate with it, or the result."""

    def summon_and_evaluate() -> list[tuple[float, int]]:
        world().bcast(None)
        return evaluate()

    if isinstance(run, Run):
        return dict(world().bcast(run.finish(summon_and_evaluate)))
    result = world().bcast(None)
    if result is None:
        run.finish(evaluate)
        result = world().bcast(None)
    return dict(result)


@contextmanager
def failing_together() -> Iterator[None]:
    """An error on one rank is raised on all, so that rank 0 saves the last whole update."""
    try:
        yield
    except Exception:
        world().allgather(True)
        raise
    if any(world().allgather(False)):
        raise ChildProcessError("another rank has failed")


def check_agreement(agent: nn.Module) -> None:
    checksum = zlib.crc32(b"".join(t.numpy().tobytes() for t in agent.state_dict().values()))
    if len(set(world().allgather(checksum))) > 1:
        raise RuntimeError("the ranks' weights differ: an update used data that was not averaged")


def end_all_ranks(status: Any) -> NoReturn:
    """After a failure, the other ranks would wait for this one for ever."""
    if world().size > 1:
        CONSOLE.flush()
        world().Abort(status)
    sys.exit(status)


class Follower:
    """Stands in for `Run` on the ranks that write nothing."""

    step, signal, dir = 0, 0, Path()

    def __enter__(self) -> Self:
        self.handlers = catch_stops(self.on_signal)
        return self

    def on_signal(self, number: int, _frame: object) -> None:
        self.signal = number

    def continues(self) -> bool:
        return True

    def advance(self, steps: int, _episodes: list[Episode]) -> None:
        self.step += steps

    def log(self, _scalars: dict[str, float]) -> None:
        pass

    def __exit__(self, *_details: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def finish(self, evaluate: Callable[[], object]) -> None:
        evaluate()


# ---- Saved policies ----


def start_from(directory: Path, agent: Agent) -> None:
    """Take over a saved run's networks and normalisers."""
    load_checkpoint(directory / "checkpoint.pt", agent=agent)
    # An input that never varied there, like the obstacle on a flat track, still has its random
    # first weights. Zero ones give the same policy, and no shock when the input comes alive.
    for network in (agent.actor, agent.critic):
        next(network.parameters()).data[:, agent.obs_normalizer.var < 1e-12] = 0


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result. All ranks call this."""
    set_up_torch(args)
    with closing(Task(args)) as task:
        agent = Agent(task, args)
    first, path = world().rank == 0, directory / "checkpoint.pt"
    step = broadcast(load_checkpoint(path, agent=agent)["global_step"] if first else 0, agent)
    if first:
        note_changes(directory, args)
    return make_result(step, evaluate(agent, args, directory))


class SavedPolicy(nn.Module):
    """A run's policy, for `plainrl export`: from flat observations to the environment's actions."""

    expects = "float32 (batch, n): observations, flattened by gymnasium.spaces.flatten"

    def __init__(self, directory: Path, args: Args) -> None:
        super().__init__()
        with closing(Task(args)) as task:
            self.agent, self.to_bounds = Agent(task, args), task.to_bounds
        load_checkpoint(directory / "checkpoint.pt", agent=self.agent)
        self.observation_space, self.action_space = adapters.own_spaces(task.env)
        self.example = torch.zeros(2, task.obs_size)
        if args.skip_frames > 1:
            self.expects += f"; hold each action for {args.skip_frames} steps"
        if args.mirror_frames:
            self.expects += f"; play in environments.symmetry.Alternate(env, {args.mirror_frames})"

    def forward(self, obs: Tensor) -> Tensor:
        bounds, as_tensor = self.to_bounds, partial(torch.tensor, dtype=torch.float64)
        mean = self.agent.actor(self.agent.inputs(obs))  # type: ignore[arg-type]
        mean = mean.reshape(obs.shape[0], *bounds.low.shape).double()
        actions: Tensor = as_tensor(bounds.centre) + as_tensor(bounds.radius) * mean
        actions = actions.maximum(as_tensor(bounds.low)).minimum(as_tensor(bounds.high))
        return actions.round().long() if bounds.whole else actions.float()


def saved_policy(directory: Path, args: Args) -> nn.Module:
    return SavedPolicy(directory, args).eval()


# ---- Earlier names, which `train` does not call ----


def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    return standardised_batch(agent, rollout, *estimate_advantages(agent, rollout, args))


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    left: float,
    rng: np.random.Generator,
    args: Args,
) -> dict[str, float]:
    """All that `train` does with a rollout, with the fraction `left` of the run to go."""
    rate = args.learning_rate * (left if args.anneal_lr else 1)
    for group in optimizer.param_groups:
        group["lr"] = rate * group.setdefault("lr_ratio", group["lr"] / optimizer.defaults["lr"])
    max_kl = args.max_kl * (left if args.anneal_kl else 1)
    metrics = update_agent(agent, optimizer, make_batch(agent, rollout, args), max_kl, rng, args)
    agent.obs_normalizer.update(torch.from_numpy(rollout.obs).flatten(0, 1))
    return metrics | {"charts/learning_rate": rate}


# ---- What the bookkeeping needs to know of this script ----

PACKAGES = ("torch", "numpy", "gymnasium", "mujoco", "mpi4py")  # whose versions the result gives
NEVER_RESTORED = ("resume", "evaluate", "config", "preset", "run_dir", "device", "auto_resume")
MIGRATIONS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {}


def run_details(args: Args) -> dict[str, Any]:
    """For run.json."""
    return {"ranks": world().size}


def preset_settings(name: str, settings: dict[str, Any], argv: list[str] | None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--agent", nargs="?", default=settings.get("agent", Args.agent))
    agent = parser.parse_known_args(argv)[0].agent
    return AGENT_PRESETS.get((name, agent), {}) | PRESETS[name]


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
    first = world().rank == 0
    try:
        settings = None
        try:
            if first:  # rank 0 alone reads files, and prints the help or a refused flag
                settings = asdict(parse_args(argv))
        finally:
            settings = world().bcast(settings)
        if settings is None:
            return
        try:
            result = execute(Command(**settings))
        except SystemExit as stop:  # rank 0 has saved after a signal
            end_all_ranks(stop.code)
        if first:
            print(json.dumps(result))
    except (Exception, KeyboardInterrupt) as error:
        wait = 0 if first else 10  # seconds in which rank 0 can save, and end all ranks itself
        if isinstance(error, UserError | ChildProcessError):  # rank 0 will say the same
            time.sleep(wait)
        status = report(error)
        if status is None:
            notify(traceback.format_exc().rstrip())
        time.sleep(wait if status != 2 else 0)
        end_all_ranks(status or 1)


if __name__ == "__main__":
    main()
