"""Trust region policy optimisation (TRPO), and PPO, for vector observations, over MPI.

    python trpo_mpi.py --agent ppo --env-id CartPole-v1 --total-timesteps 1e5
    python trpo_mpi.py --seed 1                          # TRPO on Hopper, one rank
    mpiexec -n 2 python trpo_mpi.py --preset run-far     # Learning to Run

TRPO is from Schulman et al. 2015 (arXiv:1502.05477), PPO from Schulman et al. 2017
(arXiv:1707.06347), and the advantages from Schulman et al. 2016 (arXiv:1506.02438).

Every rank plays its own environments and runs this whole file. Whatever depends on the data is
averaged over the ranks before it is used, so they all take the same step and hold the same weights.

Beyond the papers, observations and value targets are standardised, and the step sizes shrink
linearly: the first makes one set of defaults suit many tasks, the second settles the last policy.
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
import traceback
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from dataclasses import asdict, field, replace
from datetime import datetime
from functools import cache, cached_property, partial
from hashlib import sha256
from importlib import import_module
from importlib.metadata import version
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
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import Field, Json, JsonValue, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, kl_divergence
from torch.nn.utils import parameters_to_vector
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.layers import layer_init
from environments import adapters
from environments.adapters import Envs, Episode, Outcome, derive_seeds
from environments.symmetry import Alternate

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Keywords = dict[str, JsonValue] | Json[dict[str, JsonValue]]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    # Everyday:
    agent: Literal["trpo", "ppo"] = "trpo"  # how the policy is updated
    env_id: str = "Hopper-v5"  # any Gymnasium id with Box, Discrete or MultiDiscrete actions
    total_timesteps: Count = 1_000_000  # over all environments and ranks, in whole rollouts
    preset: str | None = None  # a group of settings: mujoco, run-far, run-fast or run
    seed: Whole = 1  # of the weights, the sampling and the environments
    run_dir: Path | None = None  # this run's directory, in place of a new one under --log-dir
    resume: Path | None = None  # go on with the run in this directory
    evaluate: Path | None = None  # train nothing: play the policy of this run
    init_from: Path | None = None  # start from the weights of this run
    capture_video: bool = False  # save an evaluation episode under videos/ in the run directory

    # Both agents':
    num_envs: Copies = 8  # environments on each rank
    num_steps: Count = 256  # steps of each environment in a rollout
    hidden_size: Annotated[int, Field(ge=1, le=100_000)] = 64  # width of both networks' layers
    num_hidden_layers: Annotated[int, Field(ge=0, le=1000)] = 2  # tanh layers in each network
    critic_norm: bool = False  # the critic's layers have layer norm and ReLU, in place of tanh
    init_log_std: float = -0.5  # a Gaussian policy's first log standard deviation
    final_log_std: float | None = None  # hold it under a limit that moves linearly to this
    gamma: Fraction = 0.995  # discount factor; at 0.99, Hopper can settle for diving forward
    final_gamma: Fraction | None = None  # move it linearly to this, by the last step
    gae_lambda: Fraction | None = None  # 0.95, or 0.99 for TRPO with discrete actions
    value_lambda: Fraction | None = None  # the same for the critic's targets, if it differs
    learning_rate: Positive = 6e-4  # Adam's: for the value network in TRPO, for both in PPO
    anneal_lr: bool = True  # lower it linearly, to zero at the last step
    minibatch_size: Count = 256  # each rank's samples in a step of Adam
    max_grad_norm: Positive | None = 0.5  # limit on the norm of Adam's gradient
    ent_coef: NonNegative = 0.0  # weight of the entropy bonus

    # TRPO:
    max_kl: Positive = 0.02  # limit on the mean KL divergence of a step
    anneal_kl: bool = True  # lower it linearly, to zero at the last step
    cg_iterations: Count = 10  # of the conjugate-gradient method
    cg_damping: NonNegative = 0.1  # added to the diagonal of the Fisher matrix
    line_search_steps: Count = 10  # step lengths to try
    line_search_shrink: Fraction = 0.8  # each try is this much of the one before
    value_epochs: Count = 5  # passes of value regression over each rollout

    # PPO:
    update_epochs: Count = 10  # passes over each rollout
    clip_coef: Positive = 0.2  # clip range of the probability ratio
    vf_coef: NonNegative = 0.5  # weight of the value loss

    # Shaping:
    skip_frames: Count = 1  # environment steps for which each action is held; they count as one
    reward_scale: Positive = 1.0  # the learner's rewards are multiplied by this
    fail_reward: float = 0.0  # and this is added on termination, but not on a time limit
    bonus_weight: NonNegative = 0.0  # and so is the environment's info["bonus"], times this
    bonus_timesteps: Count = 2_000_000  # steps over which that weight falls to zero
    mirror_frames: Count | None = None  # swap a body's left and right after each so many steps
    rescale_actions: bool = True  # map the policy's [-1, 1] to the bounds; off, only clip

    # Learning to Run:
    difficulty: Literal[0, 1, 2] = 2  # 0 is flat, 1 adds obstacles, 2 also weakens the psoas
    max_obstacles: Annotated[int, Field(ge=0, le=20)] = 3  # obstacles on the track
    relative_observations: bool = False  # positions relative to the pelvis, and actions in [-1, 1]
    coached: bool = False  # see obstacles only when near, and get a bonus for a runner's stride

    # Environment:
    env_kwargs: Keywords = field(default_factory=dict, hash=False)  # for gym.make, as JSON
    practice_kwargs: Keywords = field(default_factory=dict, hash=False)  # more, for training alone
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


RUN: dict[str, Any] = dict(
    env_id="LearningToRun-v0",
    gamma=0.96,
    total_timesteps=10**12,
    max_minutes=10 * 24 * 60.0,
    num_envs=1,
    minibatch_size=64,
    anneal_lr=False,
    anneal_kl=False,
    rescale_actions=False,
)
PRESETS: dict[str, dict[str, Any]] = {
    "mujoco": dict(
        num_envs=64,  # short pieces of many episodes, or the critic fits only the last few
        num_steps=32,
        hidden_size=128,
        critic_norm=True,
        init_log_std=0.0,
        final_log_std=-1.6,
        gamma=0.992,  # at 0.99 Walker2d can dive for long, and at 0.995 Hopper can stand still
        final_gamma=0.998,
        gae_lambda=0.9,
        value_lambda=0.95,
        learning_rate=1e-3,
        max_kl=0.06,
        cg_iterations=15,
        cg_damping=0.02,
        value_epochs=8,
    ),
    "run": RUN | dict(num_steps=1024, gae_lambda=0.98, max_kl=0.01, learning_rate=1e-3),
    "run-ppo": RUN | dict(agent="ppo", gae_lambda=0.95, update_epochs=4, learning_rate=3e-4),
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
PRESETS["run-far"] = PRESETS["run-fast"] | dict(
    total_timesteps=10_000_000,
    num_envs=128,
    num_steps=64,
    init_log_std=-0.1,
    gamma=0.95,  # with a longer view from the start, it learns to stand still
    final_gamma=0.985,
    learning_rate=4e-4,
    minibatch_size=1024,
    ent_coef=0.001,
    bonus_weight=0.04,
    bonus_timesteps=4_000_000,
    env_wrappers=("environments.running_senses:Senses",),
    practice_kwargs={"max_episode_steps": 450, "mean_radius": 0.13},  # obstacles come early
)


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


def assign(tensors: Sequence[Tensor], vector: Tensor) -> None:
    """Copy the pieces of a flat vector into `tensors`."""
    for tensor, piece in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.data.copy_(piece.view_as(tensor))


# ---- Environments ----


def make_env(args: Args, evaluation: bool) -> gym.Env[Array, Array]:
    """One environment with flat observations and actions, and the learner's shaped reward."""
    names = "difficulty", "max_obstacles", "relative_observations", "coached"
    world = {name: x for name in names if (x := getattr(args, name)) != getattr(Args, name)}
    for name in () if "LearningToRun" in args.env_id else world:
        raise UserError(f"--{name.replace('_', '-')} is only for LearningToRun-v0")
    env = adapters.make(
        args.env_id,
        args.env_kwargs if evaluation else args.env_kwargs | args.practice_kwargs,
        args.env_wrappers,
        render_mode="rgb_array" if evaluation and args.capture_video else None,
        settings=world,
        legacy=args.legacy_env,
        env_format=args.env_format,
    )
    if args.mirror_frames:
        env = Alternate(adapters.flatten(env), args.mirror_frames)
    env = adapters.Task(adapters.Flat(env, np.float64), args)
    if isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete):
        return adapters.Choices(env)
    return adapters.Levers(env, args.rescale_actions)


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        return adapters.make_envs(partial(make_env, args, evaluation), num_envs)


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


def mlp(inputs: int, outputs: int, gain: float, args: Args, norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for _ in range(args.num_hidden_layers):
        linear, inputs = nn.Linear(inputs, args.hidden_size), args.hidden_size
        layers.extend(
            [linear, nn.LayerNorm(inputs), nn.ReLU()] if norm else [layer_init(linear), nn.Tanh()]
        )
    return layers.append(layer_init(nn.Linear(inputs, outputs), gain))


UNCHECKED: Any = {"validate_args": False}  # on so few rows, the checks cost as much as the network


class Agent(nn.Module):
    """A policy and a value network. The policy is Gaussian, or categorical for discrete actions."""

    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        if device.type != "cpu":
            raise UserError(f"--device {args.device} is not available to this script; use cpu")
        (obs_size,), (size,) = envs.obs_shape, envs.action_shape
        self.device, self.options, self.masked = device, envs.num_actions, envs.facts.masked
        self.obs_normalizer, self.return_normalizer = Normalizer(obs_size), Normalizer()
        self.actor = mlp(obs_size, size * (self.options or 1), 0.01, args)
        if not self.options:
            self.log_std = nn.Parameter(torch.full((size,), args.init_log_std))
        self.critic = mlp(obs_size, 1, 1.0, args, args.critic_norm)  # predicts standardised returns

    def policy_parameters(self) -> list[nn.Parameter]:
        weights = [*self.actor.parameters(), *self.parameters(recurse=False)]  # with log_std
        return [p for p in weights if p.requires_grad]

    def inputs(self, obs: Tensor) -> Tensor:
        return self.obs_normalizer.forward(obs).clamp_(-10, 10)

    def policy(self, obs: Tensor) -> Distribution:
        """From (batch, obs_size): a distribution of whole actions, (batch, action_size)."""
        outputs = self.actor(self.inputs(obs))
        if not self.options:
            return Independent(Normal(outputs, self.log_std.exp(), **UNCHECKED), 1, **UNCHECKED)
        if self.masked:  # the observation then ends with the legal options
            outputs = outputs.where(obs[..., -outputs.shape[-1] :] > 0, -1e9)
        logits = outputs.unflatten(-1, (-1, self.options))
        return Independent(Categorical(logits=logits, **UNCHECKED), 1, **UNCHECKED)

    @torch.no_grad()
    def values(self, obs: Array) -> Array:
        standardised: Tensor = self.critic(self.inputs(torch.as_tensor(obs))).squeeze(-1)
        return (standardised * self.return_normalizer.std + self.return_normalizer.mean).numpy()

    @torch.no_grad()
    def act(self, obs: Array | Tensor) -> Tensor:
        """The most likely actions."""
        return self.policy(torch.as_tensor(obs)).mode


# ---- Buffer ----


class Rollout:
    """One rank's rollout. Shapes start with (steps, envs). Observations are raw."""

    def __init__(self, envs: Envs, args: Args) -> None:
        size = args.num_steps, args.num_envs
        with user_error("no room for the rollout; lower --num-steps", MemoryError, ValueError):
            self.obs = np.zeros((*size, *envs.obs_shape))
            self.next_obs = np.zeros_like(self.obs)  # the true last one at an end
        kind = np.int64 if envs.num_actions else np.float32
        self.actions = np.zeros((*size, *envs.action_shape), kind)  # as drawn, before any clipping
        self.rewards = np.zeros(size)
        self.terminated, self.ended = np.zeros(size, bool), np.zeros(size, bool)


class Batch(NamedTuple):
    """A rollout made ready for learning, one row a step."""

    obs: Tensor
    inputs: Tensor  # of the critic: `agent.inputs(obs)`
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


def collect(envs: Envs, obs: Array, agent: Agent, rollout: Rollout) -> tuple[Array, list[Episode]]:
    """Play on from `obs` to fill the rollout. Returns the next `obs` and the finished episodes."""
    episodes = []
    for t in range(len(rollout.obs)):
        with torch.inference_mode():
            policy = agent.policy(torch.from_numpy(obs))
            actions = policy.rsample() if policy.has_rsample else policy.sample()  # the faster
        rollout.obs[t], rollout.actions[t] = obs, actions.numpy()
        obs, rollout.rewards[t], terminated, truncated, info = envs.step(rollout.actions[t])
        rollout.terminated[t], rollout.ended[t] = terminated, terminated | truncated
        rollout.next_obs[t] = info["next_obs"]
        episodes += info["episodes"]
    return obs, episodes


def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages for the policy, and the returns for the critic, one row a step."""
    values = agent.values(rollout.obs)
    next_values = agent.values(rollout.next_obs) * ~rollout.terminated
    lam = args.gae_lambda
    if lam is None:  # at 0.95, TRPO's full steps follow the critic's errors off CartPole's edge
        lam = 0.99 if agent.options and args.agent == "trpo" else 0.95
    gae = partial(compute_gae, rollout.rewards, values, next_values, rollout.ended, args.gamma)
    advantages = gae(lam)
    returns = values + (advantages if args.value_lambda is None else gae(args.value_lambda))
    return torch.from_numpy(advantages.ravel()), torch.from_numpy(returns.ravel())


@torch.no_grad()
def standardised_batch(
    agent: Agent, rollout: Rollout, advantages: Tensor, returns: Tensor
) -> Batch:
    mean, var = all_moments(advantages)
    advantages = ((advantages - mean) / (var.sqrt() + 1e-8)).float()
    agent.return_normalizer.update(returns)
    obs, actions = (torch.from_numpy(x).flatten(0, 1) for x in (rollout.obs, rollout.actions))
    log_probs = agent.policy(obs).log_prob(actions)
    targets = agent.return_normalizer(returns)
    return Batch(obs, agent.inputs(obs), actions, log_probs, advantages, targets)


def value_loss(agent: Agent, batch: Batch) -> Tensor:
    return nn.functional.mse_loss(agent.critic(batch.inputs).squeeze(1), batch.targets)


def trpo_step(agent: Agent, batch: Batch, max_kl: float, args: Args) -> float:
    """A natural-gradient step within the KL limit. Returns the fraction of the full step taken."""
    parameters = agent.policy_parameters()
    with torch.no_grad():
        old_parameters, old_policy = parameters_to_vector(parameters), agent.policy(batch.obs)

    def surrogate_and_kl() -> tuple[Tensor, Tensor]:
        policy = agent.policy(batch.obs)
        ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
        bonus = args.ent_coef and args.ent_coef * policy.entropy()
        return (ratio * batch.advantages + bonus).mean(), kl_divergence(old_policy, policy).mean()

    surrogate, kl = surrogate_and_kl()
    before = all_mean(surrogate)
    gradient = all_mean(flat_grad(surrogate, parameters))
    fisher = fisher_product(kl, parameters, args.cg_damping)
    direction = conjugate_gradient(fisher, gradient, args.cg_iterations)
    # The length at which the KL's quadratic model, half of sᵀFs, meets the limit. Here sᵀFs = sᵀg.
    full_step = direction * (2 * max_kl / (direction @ gradient)).sqrt()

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
    """Schulman et al. 2017, eq. 7 and 9."""
    policy = agent.policy(batch.obs)
    ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()
    if args.ent_coef:
        loss = loss - args.ent_coef * policy.entropy().mean()
    return loss + args.vf_coef * value_loss(agent, batch)


def descend(
    loss_of: Callable[[Batch], Tensor], optimizer: Optimizer, batch: Batch, epochs: int, args: Args
) -> None:
    """Minibatch steps of the optimiser. Each gradient is averaged over the ranks, then clipped."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for _ in range(epochs):
        order = torch.randperm(len(batch.obs))
        shuffled = (column.index_select(0, order).split(args.minibatch_size) for column in batch)
        for minibatch in map(Batch, *shuffled):
            for p in parameters:  # all that `optimizer.zero_grad()` does, in far less time
                p.grad = None
            loss_of(minibatch).backward()
            gradients = [p.grad for p in parameters if p.grad is not None]
            gradient = all_mean(parameters_to_vector(gradients))
            excess = gradient.norm().item() / (args.max_grad_norm or math.inf)
            if excess > 1 or world().size > 1:
                assign(gradients, gradient / max(1, excess))
            optimizer.step()


def update_agent(
    agent: Agent, optimizer: Optimizer, batch: Batch, max_kl: float, args: Args
) -> dict[str, float]:
    """Learn from all ranks' batches. Returns metrics, of the whole batch after the update."""
    with torch.no_grad():
        old_policy, metrics = agent.policy(batch.obs), {}
    if args.agent == "trpo":
        metrics["losses/step_share"] = trpo_step(agent, batch, max_kl, args)
        descend(partial(value_loss, agent), optimizer, batch, args.value_epochs, args)
    else:
        descend(partial(ppo_loss, agent, args=args), optimizer, batch, args.update_epochs, args)

    with torch.no_grad():
        policy = agent.policy(batch.obs)
        ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
        own = dict(policy_loss=-ratio * batch.advantages, value_loss=value_loss(agent, batch))
        own |= dict(entropy=policy.entropy(), kl_mean=kl_divergence(old_policy, policy))
        own["loss"] = own["policy_loss"] + args.vf_coef * own["value_loss"]
    return metrics | {f"losses/{name}": all_mean(x.mean()).item() for name, x in own.items()}


def set_learning_rate(optimizer: Optimizer, args: Args, step: int) -> None:
    fraction_remaining = 1 - step / args.total_timesteps if args.anneal_lr else 1
    for group in optimizer.param_groups:
        if "lr_ratio" in group:  # to --learning-rate; `Run` sets it, unless it has a scheduler
            group["lr"] = group["lr_ratio"] * args.learning_rate * fraction_remaining


def limit_noise(agent: Agent, args: Args, step: int) -> None:
    """With less noise, the policy that trains comes closer to the one that is evaluated."""
    if args.final_log_std is not None and not agent.options:
        change = (args.final_log_std - args.init_log_std) * step / args.total_timesteps
        agent.log_std.data.clamp_(max=args.init_log_std + change)


def scheduled(args: Args, step: int) -> Args:
    """The settings at this step of the run. Each of these moves linearly."""
    done, gamma = step / args.total_timesteps, args.gamma
    return replace(
        args,
        gamma=gamma if args.final_gamma is None else gamma + done * (args.final_gamma - gamma),
        max_kl=args.max_kl * (1 - args.anneal_kl * done),
        bonus_weight=args.bonus_weight * max(0, 1 - step / args.bonus_timesteps),
    )


def evaluate(agent: Agent, envs: Envs, args: Args, directory: Path | None = None) -> list[Outcome]:
    """Whole episodes of the most likely actions, on this rank alone. Training is not disturbed."""
    with examination(envs, args, directory) as exam:
        for obs in exam.episodes():
            while exam.playing:
                obs = exam.step(agent.act(obs))
    return exam.outcomes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json. All ranks call this."""
    with redirect_stderr(sys.stderr if world().rank == 0 else None):  # one of them says it
        args, device = set_up(args)
    with closing(make_envs(args, args.num_envs)) as envs:
        agent, rollout = Agent(envs, args, device), Rollout(envs, args)
        if args.init_from and not args.resume and world().rank == 0:
            load_agent(args.init_from, agent, envs, args)
        learned = agent.critic if args.agent == "trpo" else agent
        optimizer = Adam(learned.parameters(), args.learning_rate, eps=1e-5, fused=True)

        with shared_run(args, envs=envs, agent=agent, optimizer=optimizer) as run:
            purpose = f"training from {run.step} on rank {world().rank}"
            obs, _ = envs.reset(seed=derive_seeds(args.seed, purpose, args.num_envs))
            while all_continue(run):
                set_learning_rate(optimizer, args, run.step)
                limit_noise(agent, args, run.step)
                now = scheduled(args, run.step)
                envs.set_attr("shaping", now)

                with failing_together():
                    obs, episodes = collect(envs, obs, agent, rollout)
                advantages, returns = estimate_advantages(agent, rollout, now)
                batch = standardised_batch(agent, rollout, advantages, returns)
                metrics = update_agent(agent, optimizer, batch, now.max_kl, args)
                # Only now, so that the update saw each observation just as the acting policy did.
                agent.obs_normalizer.update(batch.obs)

                check_agreement(agent)
                run.advance(len(batch.obs) * world().size, all_episodes(episodes))
                run.log(metrics)
            return dict(world().bcast(run.finish(lambda: evaluate(agent, envs, args, run.dir))))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----

SMALL_NETWORK, USEFUL_THREADS = True, 1  # what --device auto and --num-threads go by
WITH_WEIGHTS: tuple[str, ...] = "hidden_size", "num_hidden_layers", "critic_norm"  # for --init-from
WITH_WEIGHTS += "rescale_actions", "skip_frames", "mirror_frames"
WITH_WEIGHTS += "relative_observations", "coached"


def load_agent(directory: Path, agent: Agent, envs: Envs, args: Args) -> int:
    """Load the policy that a saved run plays, and return the run's steps."""
    step = int(load_checkpoint(directory / "checkpoint.pt", agent=agent, envs=envs)["global_step"])
    # An input that never varied there, like the obstacle on a flat track, still has its random
    # first weights. Zero ones give the same policy, and no shock when the input comes alive.
    for network in (agent.actor, agent.critic) if directory == args.init_from else ():
        next(network.parameters()).data[:, agent.obs_normalizer.var < 1e-12] = 0
    return step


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


@contextmanager
def shared_run(args: Args, **parts: Any) -> Iterator[Any]:
    """Rank 0's `Run`, or another rank's stand-in, with rank 0's step and `parts` on all."""
    run: Any = Run(args, **parts) if world().rank == 0 else Follower()
    run.history[-1]["ranks"] = world().size
    with run if world().rank == 0 else catch_stops(run):
        run.step, states = world().bcast((run.step, states_of(parts)))
        for name, part in parts.items():
            part.load_state_dict(states[name])
        seed_everything(args.seed, f"training from {run.step} on rank {world().rank}")
        yield run


class Follower:
    """Stands in for `Run` on the ranks that write nothing."""

    step, signal, history = 0, 0, [dict[str, Any]()]
    continues = log = finish = lambda *_: True

    def advance(self, steps: int, _episodes: list[Episode]) -> None:
        self.step += steps


def all_continue(run: Any) -> bool:
    """Rank 0 decides, but a signal to any rank stops them all, after the same update."""
    votes, signals = zip(*world().allgather((run.continues(), run.signal)), strict=True)
    if any(signals):
        run.signal = max(signals)
    return all(votes) and not any(signals)


def all_episodes(own: list[Episode]) -> list[Episode]:
    """Every rank's, each on a step of its own."""
    size, rank = world().size, world().rank
    spread = [episode._replace(step=(episode.step - 1) * size + rank + 1) for episode in own]
    return sorted(world().allreduce(spread))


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
    weights = b"".join(tensor.numpy().tobytes() for tensor in agent.state_dict().values())
    if len(set(world().allgather(sha256(weights).digest()))) > 1:
        raise RuntimeError("the ranks' weights differ: an update used data that was not averaged")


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
    """Rank 0 alone reads files, evaluates and prints. One rank's failure ends them all."""
    is_first = world().rank == 0
    try:
        with plain_errors():
            args = world().bcast(parse_args(argv) if is_first else None)
            if is_first:
                print(json.dumps(execute(args)))
            elif not args.evaluate:
                try:
                    execute(args)
                except UserError:
                    time.sleep(10)  # if rank 0 has met it too, it says so and ends all ranks
                    raise
    except BaseException as error:
        if world().size == 1:
            raise
        if not isinstance(error, SystemExit):
            traceback.print_exc()
        time.sleep(0 if is_first else 10)  # for rank 0 to save, and to end all ranks itself
        world().Abort(getattr(error, "code", 1))


if __name__ == "__main__":
    main()
