"""Trust region policy optimisation (TRPO), and PPO, for vector observations, over MPI.

    python trpo_mpi.py --seed 1                          # TRPO on Hopper, one rank
    mpiexec -n 2 python trpo_mpi.py --agent ppo          # for one process, see ppo_vector.py
    mpiexec -n 2 python trpo_mpi.py --preset run-far     # Learning to Run

TRPO is from Schulman et al. 2015 (arXiv:1502.05477), PPO from Schulman et al. 2017
(arXiv:1707.06347), and the advantages from Schulman et al. 2016 (arXiv:1506.02438).

Every rank plays its own environments and runs this whole file. Whatever depends on the data is
averaged over the ranks before it is used, so they all take the same step and hold the same weights.

Beyond the papers, observations and value targets are standardised, and the step sizes shrink
linearly: the first makes one set of defaults suit many tasks, the second settles the last policy.
"""

import ctypes
import hashlib
import importlib
import inspect
import io
import json
import math
import os
import platform
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from dataclasses import asdict, field, fields, replace
from datetime import datetime
from functools import cache, cached_property, partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import IO, Annotated, Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from numpy.typing import NDArray
from pydantic import Field, JsonValue, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, kl_divergence
from torch.nn.utils import parameters_to_vector
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from common.layers import layer_init
from environments import adapters
from environments.adapters import Envs
from environments.symmetry import Alternate

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    agent: Literal["trpo", "ppo"] = "trpo"  # how the policy is updated
    env_id: str = "Hopper-v5"  # any Gymnasium id with vector observations
    total_timesteps: Count = 1_000_000  # over all environments and ranks, in whole rollouts
    preset: str | None = None  # a group of settings: mujoco, run-far, run-fast, run or run-ppo
    seed: Whole = 1  # of the weights, the sampling and the environments

    num_envs: Copies = 8  # environments on each rank
    num_steps: Count = 256  # steps of each environment in a rollout
    hidden_size: Annotated[int, Field(ge=1, le=20_000)] = 64  # width of both networks' layers
    num_hidden_layers: Annotated[int, Field(ge=0, le=1000)] = 2  # tanh layers in each network
    critic_norm: bool = False  # the critic's layers have layer norm and ReLU, in place of tanh
    normalize_obs: bool = True  # standardise each input by its running mean and variance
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

    max_kl: Positive = 0.02  # TRPO's limit on the mean KL divergence of a step
    anneal_kl: bool = True  # lower it linearly, to zero at the last step
    cg_iterations: Count = 10  # of the conjugate-gradient method
    cg_damping: NonNegative = 0.1  # added to the diagonal of the Fisher matrix
    line_search_steps: Count = 10  # step lengths to try
    line_search_shrink: Fraction = 0.8  # each try is this much of the one before
    value_epochs: Count = 5  # TRPO's passes of value regression over each rollout

    update_epochs: Count = 10  # PPO's passes over each rollout
    clip_coef: Positive = 0.2  # its clip range of the probability ratio
    vf_coef: NonNegative = 0.5  # its weight of the value loss

    skip_frames: Count = 1  # environment steps for which each action is held; they count as one
    reward_scale: Positive = 1.0  # the learner's rewards are multiplied by this
    fail_reward: float = 0.0  # and this is added on termination, but not on a time limit
    bonus_weight: NonNegative = 0.0  # and so is the environment's info["bonus"], times this
    bonus_timesteps: Count = 2_000_000  # steps over which that weight falls to zero
    mirror_frames: Count | None = None  # swap a body's left and right after each so many steps
    rescale_actions: bool = True  # map the policy's [-1, 1] to the bounds; off, only clip

    difficulty: Literal[0, 1, 2] = 2  # of Learning to Run: 1 adds obstacles, 2 weakens the psoas
    max_obstacles: Annotated[int, Field(ge=0, le=20)] = 3  # on the runner's track
    relative_observations: bool = False  # its positions from the pelvis, and actions in [-1, 1]
    coached: bool = False  # it sees obstacles only when near, and gets a bonus for its stride
    senses: bool = False  # it remembers obstacles, and feels its feet and muscles

    # More keywords, for training alone.
    practice_kwargs: dict[str, JsonValue] = field(default_factory=dict, hash=False)
    env_kwargs: dict[str, JsonValue] = field(default_factory=dict, hash=False)  # for gym.make
    env_wrappers: tuple[str, ...] = ()  # as module:Name, innermost first
    async_envs: bool = False  # step each environment in a process of its own; for slow ones

    run_dir: Path | None = None  # this run's directory, in place of a new one under --log-dir
    log_dir: Path = Path("runs")  # where run directories go
    exp_name: str = Path(__file__).stem  # used in their names
    config: Path | None = None  # a JSON file of settings, such as a run's config.json
    resume: Path | None = None  # go on with the run in this directory
    auto_resume: bool = False  # go on with --run-dir if it holds a run
    init_from: Path | None = None  # start from the settings and weights of this run
    evaluate: Path | None = None  # train nothing: play the policy of this run
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # after training, or by --evaluate
    eval_max_steps: Count | None = None  # cut one off here; by default at its time limit, or 27000
    eval_actions: Literal["sampled", "likeliest"] = "likeliest"  # in evaluation and exports
    capture_video: bool = False  # save an evaluation episode under videos/ in the run directory
    max_minutes: Positive | None = None  # stop cleanly after training for this long
    checkpoint_minutes: NonNegative = 10.0  # time between checkpoints
    keep_checkpoints: bool = False  # keep each one's weights under checkpoints/
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    num_threads: Copies | None = None  # CPU threads; by default as many as help
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team

    @model_validator(mode="wrap")
    @classmethod
    def complete(cls, given: Any, check: Any) -> Any:
        """Lay what was given over a saved run, --config and --preset. Then check it."""
        settings = with_saved_settings(given.kwargs or {})
        with user_error("bad setting", ValidationError):
            args = check(type(given)(given.args, settings))
        if args.num_envs * args.num_steps > 2**24:
            raise UserError("no room for a rollout of over 2**24 steps; lower --num-steps")
        return args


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
    senses=True,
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


def check_agreement(agent: nn.Module) -> None:
    weights = b"".join(tensor.numpy().tobytes() for tensor in agent.state_dict().values())
    if len(set(world().allgather(sha256(weights).digest()))) > 1:
        raise RuntimeError("the ranks' weights differ: an update used data that was not averaged")


# ---- Environments ----


def make_env(args: Args, evaluation: bool) -> gym.Env[Array, Array]:
    """One environment with flat observations and actions."""
    keywords = {}
    for name in "difficulty", "max_obstacles", "relative_observations", "coached":
        if getattr(args, name) != getattr(Args, name):
            keywords[name] = getattr(args, name)
    if keywords and "LearningToRun" not in args.env_id:
        raise UserError(f"{as_flag(min(keywords))} is only for LearningToRun-v0")
    keywords |= args.env_kwargs
    if not evaluation:
        keywords |= args.practice_kwargs
    wrappers, senses = list(args.env_wrappers), "environments.running_senses:Senses"
    if args.senses and senses not in wrappers:
        wrappers.insert(0, senses)

    render_mode = "rgb_array" if evaluation and args.capture_video else None
    with seeded(0):  # if its constructor draws a task, every copy gets the same one
        env = adapters.make(args.env_id, keywords, wrappers, render_mode)
    if args.mirror_frames:
        env = Alternate(adapters.flatten(env), args.mirror_frames)
    env = adapters.Flat(env)
    if args.skip_frames > 1:
        env = adapters.Hold(env, args.skip_frames)
    if isinstance(env.action_space, spaces.Box):
        return adapters.Levers(env)
    return adapters.Choices(env)


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    make_one = partial(make_env, args, evaluation)
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        return Envs(make_one, num_envs, evaluation, args.async_envs, seed_globals)


class Episode(NamedTuple):
    score: float  # the environment's own return: unclipped and unscaled
    length: int
    ended: bool  # False while it goes on, or if an evaluation cut it off
    info: dict[str, Any]  # of its last step

    def numbers(self) -> dict[str, float]:
        """The finite numbers in its info, such as "is_success"."""
        found = {}
        for key, value in self.info.items():
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if isinstance(value, int | float) and math.isfinite(value) and str(key)[:1] != "_":
                found[str(key)] = float(value)
        return found


def episode_of(info: dict[str, Any], i: int) -> Episode:
    """That of environment `i`, up to the step that gave `info`."""
    score, length = info["episode"]["r"][i], info["episode"]["l"][i]
    return Episode(float(score), int(length), bool(info["_episode"][i]), info["raw"][i])


def finished_episodes(info: dict[str, Any]) -> list[Episode]:
    return [episode_of(info, i) for i, ended in enumerate(info["_episode"].tolist()) if ended]


# ---- Network ----


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that any rank has seen."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.var = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.scale = nn.Buffer(torch.zeros(shape, dtype=torch.float64))  # 1 / std

    def forward(self, samples: Tensor) -> Tensor:
        return ((samples - self.mean) * self.scale).float()

    def update(self, samples: Tensor) -> None:
        """Merge in every rank's samples, exactly (Chan, Golub and LeVeque 1979)."""
        mean, var = all_moments(samples)
        added = len(samples) * world().size
        self.count.add_(added)
        weight, shift = added / self.count, mean - self.mean
        self.mean.add_(weight * shift)
        self.var.add_(weight * (var - self.var) + weight * (1 - weight) * shift**2)
        has_varied = self.var > (1e-14 * self.mean) ** 2  # by more than rounding
        self.scale.copy_(self.var.rsqrt().where(has_varied, 0))


def mlp(inputs: int, outputs: int, gain: float, args: Args, norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for _ in range(args.num_hidden_layers):
        linear = nn.Linear(inputs, args.hidden_size)
        if norm:
            layers.extend([linear, nn.LayerNorm(args.hidden_size), nn.ReLU()])
        else:
            layers.extend([layer_init(linear), nn.Tanh()])
        inputs = args.hidden_size
    layers.append(layer_init(nn.Linear(inputs, outputs), gain))
    return layers


class Agent(nn.Module):
    """A policy and a value network. The policy is Gaussian, or categorical for discrete actions."""

    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        (obs_size,), (size,) = envs.obs_shape, envs.action_shape
        self.device, self.masked = device, envs.masked
        self.options = envs.num_actions  # of each choice; 0 for continuous actions
        self.obs_normalizer = Normalizer(obs_size) if args.normalize_obs else None
        self.return_normalizer = Normalizer()
        self.actor = mlp(obs_size, size * (self.options or 1), 0.01, args)
        if not self.options:
            self.log_std = nn.Parameter(torch.full((size,), args.init_log_std))
            centre, radius = np.zeros(size), np.ones(size)
            if args.rescale_actions:
                centre, radius = adapters.centre_and_radius(envs.single_action_space)
            self.action_centre = nn.Buffer(torch.tensor(centre))
            self.action_radius = nn.Buffer(torch.tensor(radius))
        self.critic = mlp(obs_size, 1, 1.0, args, args.critic_norm)  # predicts standardised returns
        self.eval()  # dropout and the like act only in `descend`

    def inputs(self, obs: Tensor) -> Tensor:
        if self.obs_normalizer is None:
            return obs.float()
        return self.obs_normalizer.forward(obs).clamp_(-10, 10)

    def policy(self, obs: Tensor) -> Distribution:
        """From (batch, obs_size): a distribution of whole actions, (batch, action_size).

        On so few rows, validating its arguments would cost as much as the network.
        """
        outputs = self.actor(self.inputs(obs))
        if not self.options:
            normal = Normal(outputs, self.log_std.exp(), validate_args=False)
            return Independent(normal, 1, validate_args=False)
        if self.masked:  # the observation ends with the legal options
            outputs = outputs.where(obs[..., -outputs.shape[-1] :] > 0, -1e9)
        choices = Categorical(logits=outputs.unflatten(-1, (-1, self.options)), validate_args=False)
        return Independent(choices, 1, validate_args=False)

    def standardised_values(self, obs: Tensor) -> Tensor:
        values: Tensor = self.critic(self.inputs(obs))
        return values.squeeze(-1)

    @torch.no_grad()
    def values(self, obs: Array) -> Array:
        """From (steps, envs, obs_size), in the rewards' units."""
        values = self.standardised_values(torch.from_numpy(obs).flatten(0, 1)).double()
        values = values * self.return_normalizer.var.sqrt() + self.return_normalizer.mean
        return values.reshape(obs.shape[:2]).numpy()

    def for_env(self, actions: Tensor) -> Tensor:
        """A Gaussian's [-1, 1] is mapped to the bounds."""
        if self.options:
            return actions
        return self.action_centre + self.action_radius * actions

    @torch.no_grad()
    def act(self, obs: Array | Tensor, sample: bool = False) -> Tensor:
        """Sampled or likeliest actions, ready for `envs.step`."""
        policy = self.policy(torch.as_tensor(obs))
        return self.for_env(draw(policy) if sample else policy.mode)


def draw(policy: Distribution) -> Tensor:
    return policy.rsample() if policy.has_rsample else policy.sample()  # the first is faster


# ---- Buffer ----


class Rollout:
    """One rank's rollout. Shapes start with (steps, envs). Observations are raw."""

    def __init__(self, envs: Envs, args: Args) -> None:
        size = args.num_steps, args.num_envs
        with user_error("no room for the rollout; lower --num-steps", MemoryError):
            self.obs = np.zeros((*size, *envs.obs_shape), envs.obs_dtype)
            self.next_obs = np.zeros_like(self.obs)  # the true last one at an end
        kind = np.int64 if envs.num_actions else np.float32
        self.actions = np.zeros((*size, *envs.action_shape), kind)  # as drawn, before any clipping
        self.rewards = np.zeros(size)
        self.terminated = np.zeros(size, bool)
        self.ended = np.zeros(size, bool)  # terminated, or out of time


class Batch(NamedTuple):
    """A rollout made ready for learning, one row a step."""

    obs: Tensor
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


def parameters_behind(output: Tensor, agent: Agent) -> list[nn.Parameter]:
    """The agent's trainable weights on which `output` depends."""
    trainable = [p for p in agent.parameters() if p.requires_grad]
    grads = torch.autograd.grad(output, trainable, retain_graph=True, allow_unused=True)
    return [p for p, grad in zip(trainable, grads, strict=True) if grad is not None]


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


def value_loss(agent: Agent, batch: Batch) -> Tensor:
    return nn.functional.mse_loss(agent.standardised_values(batch.obs), batch.targets)


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> Tensor:
    """Schulman et al. 2017, eq. 7 and 9."""
    policy = agent.policy(batch.obs)
    ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()
    if args.ent_coef:
        loss = loss - args.ent_coef * policy.entropy().mean()
    return loss + args.vf_coef * value_loss(agent, batch)


# ---- Collect, update, evaluate ----


def collect(
    envs: Envs, obs: Array, agent: Agent, rollout: Rollout, args: Args
) -> tuple[Array, list[Episode]]:
    """Play on from `obs` to fill the rollout. Returns the next `obs` and the finished episodes."""
    episodes = []
    for t in range(len(rollout.obs)):
        with torch.inference_mode():
            actions = draw(agent.policy(torch.from_numpy(obs)))
            env_actions = agent.for_env(actions).numpy()
        rollout.obs[t], rollout.actions[t] = obs, actions.numpy()
        obs, rewards, terminated, _, info = envs.step(env_actions)
        rollout.rewards[t] = shaped(rewards, terminated, info, args)
        rollout.next_obs[t] = info["final_obs"]
        rollout.terminated[t], rollout.ended[t] = terminated, info["_episode"]
        episodes += finished_episodes(info)
    return obs, episodes


def shaped(rewards: Array, terminated: Array, info: dict[str, Any], args: Args) -> Array:
    """The rewards that are learned from. The logged scores stay the environment's own."""
    rewards = args.reward_scale * rewards + args.fail_reward * terminated
    if args.bonus_weight:
        with user_error('--bonus-weight needs an environment with info["bonus"]', KeyError):
            rewards = rewards + args.bonus_weight * np.array([raw["bonus"] for raw in info["raw"]])
    return rewards


def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages for the policy, and the returns for the critic, one row a step."""
    values = agent.values(rollout.obs)
    next_values = agent.values(rollout.next_obs) * ~rollout.terminated
    lam = args.gae_lambda
    if lam is None:  # at 0.95, TRPO's full steps follow the critic's errors off CartPole's edge
        lam = 0.99 if agent.options and args.agent == "trpo" else 0.95
    steps = rollout.rewards, values, next_values, rollout.ended
    advantages = compute_gae(*steps, args.gamma, lam)
    returns = values + advantages
    if args.value_lambda is not None:
        returns = values + compute_gae(*steps, args.gamma, args.value_lambda)
    return torch.from_numpy(advantages.ravel()), torch.from_numpy(returns.ravel())


@torch.no_grad()
def standardised_batch(
    agent: Agent, rollout: Rollout, advantages: Tensor, returns: Tensor
) -> Batch:
    obs = torch.from_numpy(rollout.obs).flatten(0, 1)
    actions = torch.from_numpy(rollout.actions).flatten(0, 1)
    if agent.obs_normalizer is not None and agent.obs_normalizer.count == 0:
        agent.obs_normalizer.update(obs)  # the first rollout was played blind
    standardiser = Normalizer()
    standardiser.update(advantages)
    agent.return_normalizer.update(returns)
    log_probs = agent.policy(obs).log_prob(actions)
    return Batch(
        obs, actions, log_probs, standardiser(advantages), agent.return_normalizer(returns)
    )


def trpo_step(agent: Agent, batch: Batch, max_kl: float, args: Args) -> float:
    """A natural-gradient step within the KL limit. Returns the fraction of the full step taken."""
    with torch.no_grad():
        old_policy = agent.policy(batch.obs)

    def surrogate_and_kl() -> tuple[Tensor, Tensor]:
        policy = agent.policy(batch.obs)
        ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
        surrogate = (ratio * batch.advantages).mean()
        if args.ent_coef:
            surrogate = surrogate + args.ent_coef * policy.entropy().mean()
        return surrogate, kl_divergence(old_policy, policy).mean()

    surrogate, kl = surrogate_and_kl()
    before = all_mean(surrogate)
    parameters = parameters_behind(surrogate, agent)
    gradient = all_mean(flat_grad(surrogate, parameters))
    fisher = fisher_product(kl, parameters, args.cg_damping)
    direction = conjugate_gradient(fisher, gradient, args.cg_iterations)
    # The length at which the KL's quadratic model, half of sᵀFs, meets the limit. Here sᵀFs = sᵀg.
    full_step = direction * (2 * max_kl / (direction @ gradient)).sqrt()

    with torch.no_grad():
        old_parameters = parameters_to_vector(parameters)
        for tries in range(args.line_search_steps):
            fraction = args.line_search_shrink**tries
            assign(parameters, old_parameters + fraction * full_step)
            after, kl = all_mean(torch.stack(surrogate_and_kl()))
            if after > before and kl <= max_kl:
                return fraction
    assign(parameters, old_parameters)
    return 0.0


def descend(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> None:
    """Minibatch steps of the optimiser: on PPO's whole loss, or on TRPO's value loss."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    epochs = args.update_epochs if args.agent == "ppo" else args.value_epochs
    agent.train()
    for _ in range(epochs):
        for indices in torch.randperm(len(batch.obs)).split(args.minibatch_size):
            minibatch = Batch(*[column.index_select(0, indices) for column in batch])
            if args.agent == "ppo":
                loss = ppo_loss(agent, minibatch, args)
            else:
                loss = value_loss(agent, minibatch)
            for p in parameters:  # all that `optimizer.zero_grad()` does, in far less time
                p.grad = None
            loss.backward()
            # The gradient is averaged over the ranks, and then clipped.
            gradients = [p.grad for p in parameters if p.grad is not None]
            gradient = all_mean(parameters_to_vector(gradients))
            excess = gradient.norm().item() / (args.max_grad_norm or math.inf)
            if excess > 1 or world().size > 1:
                assign(gradients, gradient / max(1, excess))
            optimizer.step()
    agent.eval()
    for name, buffer in agent.named_buffers():
        if "running" in name:  # BatchNorm's statistics
            buffer.copy_(all_mean(buffer))


def update_agent(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Learn from all ranks' batches. Returns metrics, of the whole batch after the update."""
    metrics = {}
    with torch.no_grad():
        old_policy = agent.policy(batch.obs)
        errors = batch.targets - agent.standardised_values(batch.obs)
        metrics["explained_variance"] = 1 - all_moments(errors)[1] / all_moments(batch.targets)[1]
    if args.agent == "trpo":
        metrics["step_share"] = torch.tensor(trpo_step(agent, batch, args.max_kl, args))
    descend(agent, optimizer, batch, args)

    with torch.no_grad():
        policy = agent.policy(batch.obs)
        log_ratio = policy.log_prob(batch.actions) - batch.log_probs
        ratio = log_ratio.exp()
        metrics["policy_loss"] = -ratio * batch.advantages
        metrics["value_loss"] = value_loss(agent, batch)
        metrics["loss"] = metrics["policy_loss"] + args.vf_coef * metrics["value_loss"]
        metrics["entropy"] = policy.entropy()
        metrics["kl_mean"] = kl_divergence(old_policy, policy)
        metrics["old_approx_kl"] = -log_ratio
        metrics["approx_kl"] = ratio - 1 - log_ratio
        metrics["clipfrac"] = ((ratio - 1).abs() > args.clip_coef).float()
    means = {f"losses/{name}": all_mean(value.mean()).item() for name, value in metrics.items()}
    if not math.isfinite(means["losses/loss"]):
        raise FloatingPointError("non-finite loss")
    if agent.obs_normalizer is not None:  # only now, so that the update saw what the policy saw
        agent.obs_normalizer.update(batch.obs)
    return means


def set_learning_rate(optimizer: Optimizer, fraction: float) -> None:
    """To this fraction of the rate with which each group of weights began."""
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", group["lr"])
        group["lr"] = fraction * group["initial_lr"]


def limit_noise(agent: Agent, args: Args, step: int) -> None:
    """With less noise, the policy that trains comes closer to the one that is evaluated."""
    if args.final_log_std is not None and not agent.options:
        change = (args.final_log_std - args.init_log_std) * step / args.total_timesteps
        agent.log_std.data.clamp_(max=args.init_log_std + change)


def scheduled(args: Args, step: int) -> Args:
    """The settings at this step of the run. Each of these moves linearly."""
    done = step / args.total_timesteps
    gamma, max_kl = args.gamma, args.max_kl
    if args.final_gamma is not None:
        gamma += done * (args.final_gamma - args.gamma)
    if args.anneal_kl:
        max_kl *= 1 - done
    bonus_weight = args.bonus_weight * max(0, 1 - step / args.bonus_timesteps)
    return replace(args, gamma=gamma, max_kl=max_kl, bonus_weight=bonus_weight)


def evaluate(agent: Agent, envs: Envs, args: Args) -> list[Episode]:
    """Play in `envs`, one environment made for evaluation. Training is undisturbed."""
    max_steps = args.eval_max_steps or envs.time_limit or 27_000
    seeds = derive_seeds(args.seed, "evaluation", args.eval_episodes)
    episodes = []
    for seed in progress(seeds, desc="evaluating", delay=3, leave=False):
        with seeded(seed):
            obs, _ = envs.reset(seed=[seed])
            while True:
                actions = agent.act(obs, sample=args.eval_actions == "sampled")
                obs, _, _, _, info = envs.step(actions.numpy())
                episode = episode_of(info, 0)
                if episode.ended or episode.length >= max_steps:
                    break
        episodes.append(episode)
    return episodes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json. All ranks call this."""
    with SharedRun(args) as run, closing(make_envs(args, args.num_envs)) as envs:
        agent = Agent(envs, args, run.device)
        rollout = Rollout(envs, args)
        # Under TRPO, only the weights that the value loss depends on get a gradient for Adam.
        optimizer = Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        run.start(lambda: dict(envs=envs, agent=agent, optimizer=optimizer))  # all that is saved

        obs, _ = envs.reset(seed=run.seeds(args.num_envs))
        while run.continues():
            now = scheduled(args, run.step)
            limit_noise(agent, args, run.step)
            if args.anneal_lr:
                set_learning_rate(optimizer, 1 - run.step / args.total_timesteps)

            with run.between_updates():
                obs, episodes = collect(envs, obs, agent, rollout, now)
            advantages, returns = estimate_advantages(agent, rollout, now)
            batch = standardised_batch(agent, rollout, advantages, returns)
            metrics = update_agent(agent, optimizer, batch, now)
            check_agreement(agent)

            run.advance(len(batch.obs) * world().size, episodes)
            run.log(metrics | {"charts/learning_rate": optimizer.param_groups[0]["lr"]})
        return run.finish()


# ---- The algorithm ends here. The rest keeps the run directory and reads the command line. ----
#
# It needs only `Args` with its run settings, `PRESETS`, `make_envs`, `Agent`, `evaluate`,
# and the parts named "agent" and "envs".

FORMAT = 4  # of the run directory
SOURCE = Path(__file__).read_bytes()  # as imported: people go on editing while it runs
STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]
# A run may be someone else's. So no file gives the first of these, and only a resume the second.
ONLY_GIVEN = {"resume", "auto_resume", "evaluate", "config", "run_dir", "device"}
PRIVATE = {"log_dir", "exp_name", "max_minutes", "capture_video"}
PRIVATE |= {"track", "wandb_project_name", "wandb_entity"}


class UserError(Exception):
    """A mistake that the user can mend. It gets a message, where a bug gets a traceback."""


class SaveError(Exception):
    """A file of the run could not be written."""


@contextmanager
def user_error(advice: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of these kinds into a `UserError` of one line."""
    try:
        yield
    except kinds as error:
        cause = " ".join(str(error).split())
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            cause = fault["msg"]
            if fault["loc"]:
                cause = f"{as_flag(str(fault['loc'][0]))}: {cause}"
        raise UserError(f"{advice}: {cause[:400]}") from error


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def notify(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


# -- The machine, and seeds --


def choose_device(args: Args) -> torch.device:
    if args.device not in ("auto", "cpu"):
        raise UserError(f"--device {args.device} is not available to this script; use cpu")
    return torch.device("cpu")


def describe_machine(args: Args, device: torch.device) -> dict[str, Any]:
    return {"device": str(device), "precision": "float32", "ranks": world().size}


@contextmanager
def set_up(args: Args) -> Iterator[torch.device]:
    """Choose the device and the threads, and seed the generators. None of it outlasts the block."""
    device = choose_device(args)
    threads_before = torch.get_num_threads()
    threads = args.num_threads or 1
    precision = describe_machine(args, device)["precision"]
    notify(f"device {device}, precision {precision}, threads {threads}")
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, threads_before)
        torch.set_num_threads(threads)
        undo.enter_context(torch.accelerator.device_index(device.index))
        undo.enter_context(seeded(derive_seeds(args.seed, "set-up", 1)[0]))
        if args.capture_video and args.eval_episodes:  # fail now, and not at the end
            with closing(make_envs(args, 1, evaluation=True)) as envs:
                envs.reset(seed=[0])
                advice = "--capture-video cannot draw (MuJoCo may need MUJOCO_GL=egl or osmesa)"
                with user_error(advice, Exception):
                    envs.render()
        yield device


def keep_freed_memory() -> None:
    """Or the kernel zeroes each update's activations anew. It lasts as long as the process."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators. Afterwards they go on as if nothing had been drawn."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        seed_globals(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


# -- The run --


class Run(ExitStack):
    """A run's step count, logs and checkpoints. Leaving it closes all that it has opened."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.resumed = run_to_resume(vars(args))
        task = re.sub(r"[^\w.-]", "-", args.env_id)
        name = f"{task}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        # These are looked up now, because a simulator may change the working directory.
        self.place = (self.resumed or args.run_dir or args.log_dir / name).absolute()
        self.init_from = args.init_from.absolute() if args.init_from else None
        self.files = hash_named_files(args)

        self.step = self.first_step = 0
        self.signal = 0  # the number of the one that asked the run to stop
        self.returns: deque[float] = deque(maxlen=100)
        self.history: list[dict[str, Any]] = []  # each invocation that has trained the run
        self.old_result: dict[str, Any] = {}  # of a resumed run that had finished
        self.is_done = self.is_cut_short = self.is_recorded = False
        self.saved_at = -math.inf
        self.wandb: Any = None
        if args.track:
            with user_error('--track needs: pip install ".[track]"', ImportError):
                self.wandb = importlib.import_module("wandb")

    def __enter__(self) -> Self:
        self.device = self.enter_context(set_up(self.args))
        return self

    @property
    def dir(self) -> Path:
        return self.place.resolve()

    def start(self, parts: Callable[[], dict[str, Any]]) -> None:
        """Begin the run, or load it. `parts` names all that a checkpoint holds.

        A part is a tensor, or has `state_dict` and `load_state_dict`. They are asked for at each
        save, so the loop may replace one.
        """
        self.parts = parts
        self.signals = self.enter_context(ExitStack())
        for stop in STOPS:
            # Only the main thread can catch one, and under nohup a hang-up stays ignored.
            is_ignored = stop.name == "SIGHUP" and signal.getsignal(stop) == signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not is_ignored:
                handler = signal.signal(stop, self.note_signal)
                self.signals.callback(signal.signal, stop, handler or signal.SIG_DFL)
        self.open()
        self.first_step = self.step
        if not self.resumed:  # a resume changes no file until it has learned something
            self.save()
        seed_globals(self.seeds(1, "generators")[0])
        self.started = time.perf_counter()

    def note_signal(self, number: int, _frame: object) -> None:
        self.signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def seeds(self, count: int, purpose: str = "environments") -> list[int]:
        """They differ after each resume, so that no episode is played twice."""
        return derive_seeds(self.args.seed, f"{purpose} from {self.step}", count)

    def open(self) -> None:
        parts = self.parts()
        invocation = describe_invocation(self.args, self.device, parts["envs"], self.files)
        if self.init_from and not self.resumed:
            load_agent(self.init_from, parts["agent"], parts["envs"], self.args, strict=False)
        self.hold_directory()
        if self.resumed:
            self.load(invocation)
        else:
            held = set(os.listdir(self.dir))
            is_foreign = "config.json" in held and "run.json" not in held
            if is_foreign or "checkpoint.pt" in held or "result.json" in held:
                raise UserError(f"--run-dir {self.dir} already holds a run; go on with --resume")
        self.history.append(invocation | {"first_step": self.step})
        notify(f"run directory: {self.dir}")
        self.bar = progress(initial=self.step, total=self.args.total_timesteps, unit="step")
        self.enter_context(self.bar)

    def hold_directory(self) -> None:
        """Make it, and lock it against a second process."""
        is_new = not self.dir.exists()
        with user_error(f"cannot write to {self.dir}; change --run-dir or --log-dir", OSError):
            self.dir.mkdir(parents=True, exist_ok=True)
            (self.dir / "run.lock").touch()
        try:
            self.enter_context(FileLock(self.dir / "run.lock", timeout=0, fallback_to_soft=False))
        except Timeout as error:
            raise UserError(f"{self.dir} is in use") from error
        except OSError:
            pass  # some clusters' file systems have no locks
        if is_new and os.listdir(self.dir) == ["run.lock"]:
            self.enter_context(self.removed_after_mistake(self.dir))
        if Path("/proc/self/fd").is_dir():  # Linux has a name for it that survives a renaming
            handle = os.open(self.dir, os.O_RDONLY)
            self.callback(os.close, handle)
            self.place = Path(f"/proc/self/fd/{handle}")

    @contextmanager
    def removed_after_mistake(self, directory: Path) -> Iterator[None]:
        """Some mistakes show only at the first step. They leave no new directory behind."""
        try:
            yield
        except (UserError, gym.error.Error):
            if self.step == 0:
                shutil.rmtree(directory, ignore_errors=True)
            raise

    def load(self, invocation: dict[str, Any]) -> None:
        checkpoint = load_checkpoint(self.dir / "checkpoint.pt", self.parts(), self.args)
        self.step = checkpoint["global_step"]
        self.returns.extend(checkpoint["recent_returns"])
        self.history, result = read_records(self.dir)
        has_new_settings = notice_changes(self.dir, invocation)
        if result.get("finished") and result["steps"] == self.step:
            self.old_result = result
            self.is_done = not has_new_settings  # it may have ended before its last step

    def continues(self) -> bool:
        """Whether to go on training. Writes a checkpoint when one is due."""
        now = time.perf_counter()
        is_due = now - self.saved_at >= 60 * self.args.checkpoint_minutes
        if is_due and self.step > self.first_step:
            self.save()
        has_work = self.step < self.args.total_timesteps and not self.is_done
        is_out_of_time = now - self.started >= 60 * (self.args.max_minutes or math.inf)
        self.is_cut_short = has_work and (is_out_of_time or self.signal != 0)
        return has_work and not self.is_cut_short

    @contextmanager
    def between_updates(self) -> Iterator[None]:
        """The parts are whole in this block, so an error in it saves them on the way out."""
        try:
            yield
        except FloatingPointError:
            raise  # the last checkpoint is from before the bad numbers
        except Exception:
            if self.step > self.first_step:
                with suppress(Exception):  # the first error is the one to show
                    self.save()
            raise

    def advance(self, steps: int, episodes: list[Episode]) -> None:
        """Count the steps of a whole update, and log the episodes that they ended."""
        before = self.step
        self.step += steps
        for number, episode in enumerate(episodes, start=1):
            scalars = {f"info/{key}": value for key, value in episode.numbers().items()}
            scalars["charts/episodic_return"] = episode.score
            scalars["charts/episodic_length"] = episode.length
            # They are spread over the steps, because TensorBoard shows only one point a step.
            self.write(scalars, before + number * steps // len(episodes))
            self.returns.append(episode.score)
        if episodes:
            self.bar.set_postfix_str(f"return {fmean(self.returns):.1f}", refresh=False)
        try:
            self.bar.update(steps)
        except OSError:  # standard error has closed
            self.signal = self.signal or signal.SIGTERM

    def log(self, scalars: dict[str, float]) -> None:
        rate = (self.step - self.first_step) / (time.perf_counter() - self.started)
        self.write(scalars | {"charts/SPS": rate}, self.step)

    def write(self, scalars: dict[str, float], step: int) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    @cached_property
    def writer(self) -> Any:
        """TensorBoard's `SummaryWriter`. It is opened at its first use, and W&B with it."""
        # With this module, TensorBoard does without TensorFlow, which crashes beside triton.
        sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
        from torch.utils.tensorboard import SummaryWriter

        settings = without_free_text(self.history[-1]["settings"])
        if self.wandb:
            self.start_tracking(settings)
        while any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)  # files are read in the order of the seconds in their names
        # purge_step hides what a killed run logged after its last checkpoint.
        writer = SummaryWriter(self.place, purge_step=self.first_step + 1, max_queue=1000)
        writer.add_text("hyperparameters", f"```\n{json.dumps(settings, indent=2)}\n```", self.step)
        return self.enter_context(writer)

    def start_tracking(self, settings: dict[str, Any]) -> None:
        """W&B gets neither the command nor its output, since they hold --env-kwargs in full."""
        first = next(invocation for invocation in self.history if "time" in invocation)
        origin = json.dumps({key: value for key, value in first.items() if key != "settings"})
        with user_error("--track cannot start; see `wandb login`", self.wandb.Error):
            tracked = self.wandb.init(
                entity=self.args.wandb_entity,
                project=self.args.wandb_project_name,
                name=self.dir.name,
                id=sha256(origin.encode()).hexdigest()[:16],  # the same after a resume
                resume="allow",
                settings={"x_disable_meta": True, "console": "off"},
            )
        self.enter_context(tracked)
        self.wandb.config.update(settings, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")

    def save(self) -> None:
        parts = self.parts()
        if not self.resumed and not self.is_recorded:
            self.record(self.dir)  # first, so that no checkpoint is without its settings
        save_checkpoint(self.dir / "checkpoint.pt", parts, self.step, list(self.returns))
        if not self.is_recorded or not (self.dir / "config.json").exists():
            self.record(self.dir)
        if self.args.keep_checkpoints:
            kept = self.dir / "checkpoints" / str(self.step)
            self.record(kept)
            policy = {"agent": parts["agent"], "envs": parts["envs"]}
            save_checkpoint(kept / "checkpoint.pt", policy, self.step, [])
        self.writer.flush()
        self.saved_at = time.perf_counter()

    def record(self, directory: Path) -> None:
        """Write down what trains the run now. An earlier, other script keeps its text."""
        write_json(directory / "run.json", {"invocations": self.history})
        script = directory / "script.py"
        if script.exists() and script.read_bytes() != SOURCE:
            script.replace(directory / f"script-{hash_file(script)[:8]}.py")
        with writing(script) as file:
            file.write(SOURCE)
        settings = self.history[-1]["settings"]
        write_json(directory / "config.json", {"format_version": FORMAT} | settings)
        (directory / "result.json").unlink(missing_ok=True)
        self.is_recorded = True

    def finish(self, **more: Any) -> dict[str, Any]:
        """Save. Then exit if a signal asked for it, or evaluate and return the result."""
        if self.old_result and self.step == self.first_step and not self.is_cut_short:
            notify("this run has finished; --evaluate plays it, and more steps extend it")
            return self.old_result
        seconds = time.perf_counter() - self.started
        training = more | {
            "seconds": seconds,
            "steps_per_second": (self.step - self.first_step) / seconds or None,
            "train_return_mean": fmean(self.returns) if self.returns else None,
            "run_dir": str(self.dir),
        }
        self.save()
        unfinished = make_result(self.step, []) | training | {"finished": False}
        write_json(self.dir / "result.json", unfinished)
        self.signals.close()
        with suppress(OSError):  # Ctrl-C also ends `tee`, and with it standard error
            self.bar.close()
            if self.signal:
                notify(f"stopped at step {self.step}; go on with: {resume_command(self.dir)}")
        if self.signal:
            sys.exit(128 + self.signal)

        self.parts()["envs"].close()  # a simulator may allow only one instance
        result = make_result(self.step, [])
        if self.args.eval_episodes:
            with closing(make_envs(self.args, 1, evaluation=True)) as envs:
                result = examine(self.dir, self.parts()["agent"], envs, self.args)
            for name in "return_mean", "return_std", "length_mean":
                self.write({f"eval/{name}": result[f"eval_{name}"]}, self.step)
        result |= training | {"finished": not self.is_cut_short, "run_dir": str(self.dir)}
        write_json(self.dir / "result.json", result)
        return result


def progress(items: Any = None, **settings: Any) -> Any:
    """A progress bar, which writes seldom when it goes to a file."""
    return tqdm(items, mininterval=0.5 if sys.stderr.isatty() else 30, miniters=0, **settings)


def resume_command(directory: Path) -> str:
    if __name__ != "__main__":
        return f"train(Args(resume={str(directory)!r}))"
    launcher = ["mpiexec", "-n", str(world().size)] if world().size > 1 else []
    return shlex.join([*launcher, "python", sys.argv[0], "--resume", str(directory)])


# -- Ranks --


class Alone:
    """Stands in for MPI's communicator where there is no MPI library."""

    rank, size = 0, 1

    def allgather(self, own: Any) -> list[Any]:
        return [own]

    def bcast(self, own: Any) -> Any:
        return own


@cache
def world() -> Any:
    """The communicator of all ranks. Importing mpi4py's MPI starts it, so that waits until now."""
    try:
        from mpi4py import MPI

        communicator: Any = MPI.COMM_WORLD
    except (ImportError, RuntimeError, OSError):
        notify("notice: found no MPI library, so this is the only rank")
        communicator = Alone()
    counts = "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
    tasks = next((os.environ[name] for name in counts if name in os.environ), "1")
    if communicator.size == 1 and tasks != "1":
        cure = "use srun --mpi=pmi2 (or pmix), or the mpiexec of the library that mpi4py loads"
        notify(f"warning: this is one of {tasks} tasks, but MPI has it training alone; {cure}")
    return communicator


class SharedRun(Run):
    """One run on all ranks. Rank 0 alone reads and writes files, logs, and evaluates."""

    def __enter__(self) -> Self:
        self.is_first = world().rank == 0  # before the handlers of signals: MPI sets its own
        with redirect_stderr(sys.stderr if self.is_first else io.StringIO()):
            return super().__enter__()

    def seeds(self, count: int, purpose: str = "environments") -> list[int]:
        return super().seeds(count, f"{purpose} of rank {world().rank}")

    def open(self) -> None:
        if self.is_first:
            super().open()
        if world().size > 1:
            self.step, states = world().bcast((self.step, get_states(self.parts())))
            set_states(self.parts(), states)

    def continues(self) -> bool:
        """Rank 0 decides, but a signal to any rank stops them all, after the same update."""
        self.signal = max(*world().allgather(self.signal), self.signal)
        return bool(world().bcast(self.is_first and super().continues()))

    @contextmanager
    def between_updates(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that rank 0 saves the last whole update."""
        with super().between_updates():
            try:
                yield
            except Exception:
                world().allgather(True)
                raise
            if any(world().allgather(False)):
                raise ChildProcessError("another rank has failed")

    def advance(self, steps: int, episodes: list[Episode]) -> None:
        own = [episode._replace(info=episode.numbers()) for episode in episodes]
        of_ranks = world().allgather(own)
        if self.is_first:
            super().advance(steps, [episode for of_rank in of_ranks for episode in of_rank])
        else:
            self.step += steps

    def write(self, scalars: dict[str, float], step: int) -> None:
        if self.is_first:
            super().write(scalars, step)

    def save(self) -> None:
        if self.is_first:
            super().save()

    def finish(self, **more: Any) -> dict[str, Any]:
        return dict(world().bcast(super().finish(**more) if self.is_first else None))


# -- Checkpoints --


def save_checkpoint(path: Path, parts: dict[str, Any], step: int, returns: list[float]) -> None:
    if not all(weights.isfinite().all() for weights in parts["agent"].parameters()):
        raise FloatingPointError(f"non-finite weights at step {step}")
    header = {"format_version": FORMAT, "global_step": step, "recent_returns": returns}
    checkpoint = header | get_states(parts)
    with writing(path) as file:
        torch.save(checkpoint, file)


def get_states(parts: dict[str, Any]) -> dict[str, Any]:
    states = {}
    for name, part in parts.items():
        state: Any = part if isinstance(part, Tensor) else part.state_dict()
        if isinstance(part, Optimizer):  # it may train a weight that no other part holds
            state["weights"] = trained_weights(part)
        states[name] = as_plain(state, name)
    return states


def as_plain(value: Any, part: str) -> Any:
    """`value` on the CPU. What `torch.load(weights_only=True)` could not read is refused."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, dict):
        return {as_plain(key, part): as_plain(inner, part) for key, inner in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(as_plain(inner, part) for inner in value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise UserError(f"cannot save {part}: {type(value)} is no tensor or plain Python value")


def trained_weights(optimizer: Optimizer) -> list[Tensor]:
    return [weights for group in optimizer.param_groups for weights in group["params"]]


def load_checkpoint(
    path: Path, parts: dict[str, Any], args: Args, strict: bool = True
) -> dict[str, Any]:
    """Load `parts`, each of which refuses a state that does not fit it. Returns the checkpoint."""
    with user_error(f"cannot load {path}", Exception):
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        if checkpoint["format_version"] > FORMAT:
            raise ValueError("it is from a later release")
        if checkpoint["format_version"] < FORMAT:
            checkpoint = older_formats().upgrade_checkpoint(checkpoint, path, parts, args)
        for name in parts:
            if name not in checkpoint:
                raise ValueError(f"it holds no {name}; --evaluate and --init-from need none")
        set_states(parts, checkpoint, strict)
    return checkpoint


def set_states(parts: dict[str, Any], states: dict[str, Any], strict: bool = True) -> None:
    for name, part in parts.items():
        if name == "envs":
            part.load_state_dict(states[name], strict)
        elif isinstance(part, Tensor):
            part.detach().copy_(states[name])
        elif isinstance(part, Optimizer):  # the saved weights and moments, under today's settings
            for weights, saved in zip(trained_weights(part), states[name]["weights"], strict=True):
                weights.detach().copy_(saved)
            part.load_state_dict(part.state_dict() | {"state": states[name]["state"]})
        else:
            part.load_state_dict(states[name])
    for part in parts.values():
        if isinstance(part, LRScheduler):  # it goes on from the rate that it had reached
            for group, rate in zip(part.optimizer.param_groups, part.get_last_lr(), strict=True):
                group["lr"] = rate


def load_agent(
    directory: Path, agent: Agent, envs: Envs, args: Args, strict: bool = True
) -> dict[str, Any]:
    """Load the policy that a saved run plays. Unless `strict`, the spaces may have changed."""
    parts = {"envs": envs, "agent": agent}
    return load_checkpoint(directory / "checkpoint.pt", parts, args, strict)


def older_formats() -> Any:
    with user_error("a run of an earlier release needs the plainrl package", ImportError):
        return importlib.import_module("plainrl.formats")


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Whenever the process dies or the disk fills, `path` is the old file or the new one."""
    temporary = path.with_suffix(".tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps the first in the second
        temporary.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise SaveError(f"cannot write {path}, and the last one stays: {cause}") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    with writing(path) as file:
        file.write(f"{json.dumps(content, indent=2)}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    with user_error(f"cannot read {path} as a JSON object", Exception):
        return {**json.loads(path.read_bytes())}


# -- Evaluating a saved run --


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    directory, files = Path(directory).absolute(), hash_named_files(args)
    with set_up(args) as device, closing(make_envs(args, 1, evaluation=True)) as envs:
        notice_changes(directory, describe_invocation(args, device, envs, files))
        return examine(directory, Agent(envs, args, device), envs, args)


def examine(directory: Path, agent: Agent, envs: Any, args: Args) -> dict[str, Any]:
    checkpoint = load_agent(directory, agent, envs, args)
    with ExitStack() as stack:
        if args.capture_video and args.eval_episodes:
            envs = stack.enter_context(closing(Filmed(envs, directory / "videos")))
        episodes = evaluate(agent, envs, args)
    result = make_result(checkpoint["global_step"], episodes)
    if result["eval_episodes_cut"]:
        notify(f"notice: --eval-max-steps cut off {result['eval_episodes_cut']} episodes")
    if is_far_below(result["eval_returns"], checkpoint["recent_returns"]):
        notify(
            f"notice: it scores {result['eval_return_mean']:.4g}, far below the "
            f"{fmean(checkpoint['recent_returns']):.4g} of its last training episodes. It may need "
            "the randomness that it trained with (--eval-actions sampled), its last updates may "
            "have harmed it, or this task may differ: in its keywords, or in an unseeded draw."
        )
    return result


def is_far_below(scores: list[float], training: list[float]) -> bool:
    """By a fifth, and by more than four standard errors."""
    if not scores or len(training) < 5:
        return False
    error = np.std(training) * math.sqrt(1 / len(scores) + 1 / len(training))
    return bool(fmean(training) - fmean(scores) > max(4 * error, 0.2 * abs(fmean(training))))


def make_result(step: int, episodes: list[Episode]) -> dict[str, Any]:
    returns = [episode.score for episode in episodes]
    result = {
        "steps": step,
        "seconds": None,
        "steps_per_second": None,
        "finished": True,
        "eval_return_mean": fmean(returns) if episodes else None,
        "eval_return_std": float(np.std(returns)) if episodes else None,
        "eval_length_mean": fmean(episode.length for episode in episodes) if episodes else None,
        "eval_episodes": len(episodes),
        "eval_episodes_cut": sum(not episode.ended for episode in episodes),
        "eval_returns": returns,
    }
    infos = [episode.numbers() for episode in episodes]
    for key in sorted({key for info in infos for key in info}):
        result[f"info/{key}"] = fmean(info[key] for info in infos if key in info)
    versions = {"python": platform.python_version()}
    for package in "torch", "numpy", "gymnasium", "ale_py", "mujoco", "mpi4py":
        if package in sys.modules:
            versions[package.replace("_", "-")] = version(package)
    return result | {"versions": versions}


class Filmed(VectorWrapper[Array, Array, Array]):
    """Saves the first episode as a video in `folder`."""

    def __init__(self, envs: Envs, folder: Path) -> None:
        import imageio.v2 as imageio  # slow to import, and seldom needed

        super().__init__(envs)
        self.time_limit, self.resets = envs.time_limit, 0
        path = folder / f"{datetime.now():%Y%m%d-%H%M%S-%f}.mp4"
        with user_error(f"--capture-video cannot write {path}", OSError):
            folder.mkdir(exist_ok=True)
            path.touch()
        self.video = imageio.get_writer(path, fps=envs.metadata["render_fps"], macro_block_size=2)

    def reset(self, **options: Any) -> Any:
        self.resets += 1
        return self.film(self.env.reset(**options))

    def step(self, actions: Array) -> Any:
        return self.film(self.env.step(actions))

    def film(self, outcome: Any) -> Any:
        if self.resets == 1:
            frames: Any = self.env.render()
            self.video.append_data(frames[0])
        return outcome

    def close(self, **_: Any) -> None:
        self.video.close()


# -- What made a run --


def describe_invocation(
    args: Args, device: torch.device, envs: Envs, files: dict[str, str]
) -> dict[str, Any]:
    """An entry of run.json, by which `plainrl` tells runs apart."""
    return {
        "command": shlex.join(sys.argv),
        "time": datetime.now().astimezone().isoformat(),
        **describe_machine(args, device),
        "settings": json.loads(json.dumps(asdict(args), default=os.fspath)),
        "spaces": envs.spaces,
        "files": files,
        "script": Path(__file__).name,
        "script_sha256": sha256(SOURCE).hexdigest(),
        "replaced": hash_replaced_functions(),
        "code": {name: hash_file(path) for name, path in own_modules().items()},
        **git_state(),
    }


def read_records(directory: Path) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A saved run's invocations, and its result if it has one."""
    if "format_version" not in read_json(directory / "config.json"):
        history, result = older_formats().upgrade_records(directory)
        return history, result
    history, result = [{}], {}  # people share a run without these files
    if (directory / "run.json").exists():
        history = read_json(directory / "run.json")["invocations"]
    if (directory / "result.json").exists():
        result = read_json(directory / "result.json")
    return history, result


def notice_changes(directory: Path, now: dict[str, Any]) -> bool:
    """Say how an invocation differs from a saved run's last. Returns whether its settings do."""
    then = read_records(directory)[0][-1]
    saved = read_config(directory / "config.json", keep_private=True)
    changed = [name for name in saved if saved[name] != now["settings"][name]]
    for name in changed:
        if name not in PRIVATE:
            old, new = without_free_text(saved)[name], without_free_text(now["settings"])[name]
            notify(f"notice: {as_flag(name)} was {old!r}, now {new!r}")
    for key in "precision", "ranks":
        if then.get(key, now[key]) != now[key]:
            notify(f"notice: {key} was {then[key]}, now {now[key]}")
    for name, old in then.get("files", {}).items():
        if name not in changed and old != now["files"].get(name, old):
            notify(f"notice: the content of {as_flag(name)} has changed")
    if then.get("script_sha256", now["script_sha256"]) != now["script_sha256"]:
        notify(f"notice: this script differs from the one that trained {directory}")
    edited = [name for name, x in then.get("code", {}).items() if x != now["code"].get(name, x)]
    if edited:
        notify(f"notice: the code of {', '.join(edited)} has changed")
    return bool(set(changed) - PRIVATE)


def without_free_text(value: Any, depth: int = 0) -> Any:
    """Settings that are fit to share. Text in --env-kwargs and the like may be a password."""
    if isinstance(value, dict):
        return {key: without_free_text(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_free_text(inner, depth) for inner in value]
    return "<hidden>" if isinstance(value, str) and depth > 1 else value


def hash_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(value: Any) -> list[Path]:
    """The files that a setting names, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [path for inner in value for path in files_in(inner)]
    path = os.path.expanduser(value) if isinstance(value, str | Path) else ""
    return [Path(path)] if os.path.isfile(path) and os.access(path, os.R_OK) else []


def named_files(args: Args) -> dict[str, list[Path]]:
    settings = {name: x for name, x in vars(args).items() if name not in ONLY_GIVEN | PRIVATE}
    if args.init_from:
        settings["init_from"] = args.init_from / "checkpoint.pt"
    return {name: files_in(value) for name, value in settings.items() if files_in(value)}


def hash_named_files(args: Args) -> dict[str, str]:
    return {name: " ".join(map(hash_file, paths)) for name, paths in named_files(args).items()}


def own_modules() -> dict[str, Path]:
    """The imported modules that are neither Python's, nor installed, nor this script."""
    python = sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")
    found = {}
    for name, module in sorted(sys.modules.copy().items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))  # getattr would wake a lazy one
        is_library = file.startswith(python) or re.search(r"(site|dist)-packages", file)
        is_launcher = file == __file__ or name.split(".")[0] in ("plainrl", "__mp_main__")
        if not is_library and not is_launcher and os.path.isfile(file):
            found[name] = Path(file)
    return found


def definitions() -> dict[str, Any]:
    """This script's functions, classes and methods, as they are now."""
    found = {name: value for name, value in globals().items() if callable(value)}
    for name, kind in list(found.items()):
        if isinstance(kind, type) and kind.__module__ == __name__:
            found |= {f"{name}.{key}": x for key, x in vars(kind).items() if callable(x)}
    return found


def hash_replaced_functions() -> dict[str, str]:
    """Those that have been replaced since the import, as from a notebook's cell."""
    hashes = {}
    for name, value in definitions().items():
        if value is not AS_IMPORTED.get(name, value):
            try:
                source = inspect.getsource(value)
            except (OSError, TypeError):
                source = f"object {id(value)} of process {os.getpid()}"
            hashes[name] = sha256(source.encode()).hexdigest()
    return hashes


def git_state() -> dict[str, Any]:
    git = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    try:
        output = subprocess.run(git, cwd=Path(__file__).parent, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):  # there is no git
        return {"git_commit": None, "git_dirty": None}
    status = output.stdout.decode(errors="replace")
    commit = re.match(r"# branch\.oid (\w+)", status)
    is_dirty = any(not line.startswith("#") for line in status.splitlines())
    return {"git_commit": commit and commit[1], "git_dirty": commit and is_dirty}


# -- Settings --


def with_saved_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Later wins: the saved run, --config, --preset, and the settings that were given."""
    if len(given) == len(fields(Args)):  # nothing is left open, as in `dataclasses.replace`
        return given
    places = [name for name in ("resume", "evaluate", "run_dir") if given.get(name)]
    if len(places) > 1 or (given.get("auto_resume") and places != ["run_dir"]):
        raise UserError("give only one of --resume, --evaluate and --run-dir (for --auto-resume)")

    config = read_config(Path(given["config"])) if given.get("config") else {}
    resumed = run_to_resume(given)
    run = resumed or given.get("evaluate") or (config | given).get("init_from")
    settings = read_config(Path(run, "config.json"), keep_private=bool(resumed)) if run else {}
    if given.get("evaluate") and settings.get("eval_episodes") == 0:
        del settings["eval_episodes"]  # that was meant for the end of training
    agent = (settings | config | given).get("agent")
    for layer in config, read_preset(given | {"agent": agent}), given:
        settings = overlay(settings, layer)
    if run and "format_version" not in read_json(Path(run, "config.json")):
        settings = older_formats().fit_to_weights(settings, Path(run), Args)
    return settings


def overlay(settings: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Key by key. That holds for the keywords too, while the environment stays the same."""
    merged = settings | later
    is_same_task = settings.get("env_id", merged.get("env_id")) == merged.get("env_id")
    keywords = settings.get("env_kwargs"), later.get("env_kwargs")
    if is_same_task and isinstance(keywords[0], dict) and isinstance(keywords[1], dict):
        merged["env_kwargs"] = keywords[0] | keywords[1]
    return merged


def run_to_resume(settings: dict[str, Any]) -> Path | None:
    if settings.get("auto_resume") and Path(settings["run_dir"], "checkpoint.pt").exists():
        return Path(settings["run_dir"])
    return Path(settings["resume"]) if settings.get("resume") else None


def read_preset(settings: dict[str, Any]) -> dict[str, Any]:
    name = str(settings.get("preset"))
    if name != "None" and name not in PRESETS:
        raise UserError(f"--preset must be one of {', '.join(PRESETS)}, not {name:.40}")
    if name == "run" and settings.get("agent") == "ppo":
        name = "run-ppo"
    return PRESETS.get(name, {})


def read_config(path: Path, keep_private: bool = False) -> dict[str, Any]:
    """The settings in a run's config.json, or in a file that someone wrote."""
    config = read_json(path)
    is_of_a_run = "resume" in config and "run_dir" in config
    if (path.parent / "checkpoint.pt").exists():
        refuse_code_from(path.parent, config)
    names = {setting.name for setting in fields(Args)}
    if config.pop("format_version", None) is None and (is_of_a_run or config.keys() - names):
        with suppress(UserError):  # with no plainrl package, an unknown setting is refused below
            config = older_formats().upgrade_config(config, Args)
    for name in config:
        if name not in names:
            cure = "see --help, or use the run's own script.py"
            raise UserError(f"{path}: unknown setting {name!r}; {cure}")
    if not is_of_a_run:
        config = read_preset(config) | config
    left_out = ONLY_GIVEN | PRIVATE if is_of_a_run and not keep_private else ONLY_GIVEN
    return {name: value for name, value in config.items() if name not in left_out}


def refuse_code_from(run: Path, config: dict[str, Any]) -> None:
    """A run may be a stranger's, so its settings must not import a module that came with it."""
    if Path(__file__).resolve().is_relative_to(run.resolve()):
        return  # whoever runs the run's own script trusts it
    for name in map(str, [config.get("env_id"), *(config.get("env_wrappers") or ())]):
        for folder in sys.path:
            place = Path(folder)
            for word in name.split(":")[0].split("."):
                place = place / word
                exists = word.isidentifier() and any(place.parent.glob(f"{word}.*"))
                if (exists or place.is_dir()) and place.resolve().is_relative_to(run.resolve()):
                    cure = "if you trust that code, move it out"
                    raise UserError(f"{name} would import from inside {run}; {cure}")


def parse_args(argv: list[str] | None = None) -> Args:
    """tyro gives every setting a value, but only those that were typed count as given."""
    parsed: dict[str, Any] = {}

    class Flags(Args):
        def __init__(self, **values: Any) -> None:
            parsed.update(values)

    words = sys.argv[1:] if argv is None else argv
    rules = tyro.constructors.ConstructorRegistry()
    rules.primitive_rule(read_flag)
    tyro.cli(Flags, args=words, description=__doc__, registry=rules)
    typed = {word.split("=")[0].replace("_", "-") for word in words}
    given = {}
    for name, value in parsed.items():
        if as_flag(name) in typed or as_flag(f"no_{name}") in typed:
            given[name] = value
    return Args(**given)


def read_flag(flag: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """Tells tyro how to read a count, which may be written 1e6, and keywords, which are JSON."""
    if flag.type is int:
        metavar, read = "INT", read_count
    elif flag.type_origin is dict:
        metavar, read = "JSON", read_keywords
    else:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, flag.type_origin or flag.type),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def read_count(words: list[str]) -> Any:
    """`Args` checks that it is whole."""
    return int(words[0]) if words[0].isdecimal() else float(words[0])


def read_keywords(words: list[str]) -> Any:
    with user_error("--env-kwargs and the like must be JSON", ValueError, RecursionError):
        return json.loads(words[0])


def run_command(argv: list[str] | None) -> None:
    """Rank 0 alone reads the settings, evaluates and prints."""
    is_first = world().rank == 0
    try:
        args = world().bcast(parse_args(argv) if is_first else None)
        keep_freed_memory()
        if is_first:
            result = evaluate_saved(args.evaluate, args) if args.evaluate else train(args)
            print(json.dumps(result))
        elif not args.evaluate:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Adam would start CUDA on every rank
            train(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, gym.error.Error) as error:
        time.sleep(0 if is_first else 10)  # if rank 0 has met it too, it says so and ends all ranks
        notify(f"error: {error}")
        sys.exit(2)
    except (FloatingPointError, ChildProcessError, SaveError) as error:
        notify(f"error: {error}")
        sys.exit(1)


def main(argv: list[str] | None = None) -> None:
    """One rank's failure ends them all. Otherwise the others would wait for it for ever."""
    try:
        run_command(argv)
    except BaseException as error:
        if world().size == 1:
            raise
        if not isinstance(error, SystemExit):
            traceback.print_exc()
        # The others wait for rank 0 to save, and it waits for mpiexec to pass on its last words.
        time.sleep(1 if world().rank == 0 else 10)
        world().Abort(getattr(error, "code", 1))


AS_IMPORTED = definitions()

if __name__ == "__main__":
    main()
