"""Proximal policy optimisation (PPO) for vector observations.

    python ppo_vector.py                                     # CartPole
    python ppo_vector.py --env-id LunarLander-v3 --seed 2
    python ppo_vector.py --env-id Walker2d-v5 --preset mujoco

PPO is from Schulman et al. 2017 (arXiv:1707.06347), and its advantages from Schulman et al. 2016
(arXiv:1506.02438). Beyond the papers, observations, advantages and value targets are standardised,
so that one setting suits many tasks, in any units.
"""

from __future__ import annotations

import math
from contextlib import closing
from types import SimpleNamespace as Batch
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam, Optimizer

from common.layers import layer_init
from environments import adapters
from environments.adapters import Envs

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Settings:
    """PPO's own. `Args`, in the footer, adds what every run has: --seed, --resume and so on."""

    env_id: str = "CartPole-v1"  # any Gymnasium id with vector observations
    total_timesteps: Count = 500_000  # over all environments, rounded up to whole rollouts
    preset: str | None = None  # a group of settings: mujoco
    num_envs: Copies = 16  # environments played side by side
    num_steps: Count = 128  # steps of each environment in a rollout
    update_epochs: Count = 10  # passes over each rollout
    num_minibatches: Count = 8  # gradient steps in each pass
    learning_rate: Positive = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower it linearly, to zero at the last step
    gamma: Fraction = 0.995  # discount factor
    gae_lambda: Fraction = 0.95  # 0 gives one-step errors, 1 gives whole returns
    norm_adv: bool = True  # standardise the advantages of each rollout
    clip_coef: Positive = 0.2  # clip range of the probability ratio, and of the value's change
    clip_vloss: bool = False  # clip the value loss round the old value
    ent_coef: NonNegative = 0.0  # weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the value loss
    max_grad_norm: Positive | None = 0.5  # limit on the norm of the whole gradient
    target_kl: Positive | None = None  # end an update after an epoch whose KL is above this
    hidden_size: Annotated[int, Field(ge=1, le=20_000)] = 64  # width of both networks' two layers
    init_log_std: float = -0.5  # a Gaussian policy's first log standard deviation

    def __post_init__(self) -> None:
        if self.num_envs * self.num_steps > 2**24:
            raise UserError("no room for a rollout of over 2**24 steps; lower --num-steps")
        if self.num_minibatches > self.num_envs * self.num_steps:
            raise UserError("--num-minibatches must be at most --num-envs times --num-steps")


PRESETS: dict[str, dict[str, Any]] = {
    "mujoco": dict(
        total_timesteps=4_000_000,
        num_envs=64,  # short pieces of many episodes, or the critic fits only the last few
        num_steps=64,
        update_epochs=5,
        gamma=0.993,
        gae_lambda=0.92,
        hidden_size=128,
        init_log_std=-1.0,
    ),
}


# ---- Environments ----


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    """Environments with flat observations and actions. Each restarts as soon as it ends."""
    render_mode = "rgb_array" if evaluation and args.capture_video else None

    def make_env() -> gym.Env[Array, Array]:
        with seeded(0):  # if its constructor draws a task, every copy gets the same one
            env = adapters.make(args.env_id, args.env_kwargs, args.env_wrappers, render_mode)
        if isinstance(env.action_space, gym.spaces.Box):
            return adapters.Levers(adapters.Flat(env))
        return adapters.Choices(adapters.Flat(env))

    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        return Envs(make_env, num_envs, evaluation, args.async_envs, seed_globals)


# ---- Network ----


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that it has been shown."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.var = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.scale = nn.Buffer(torch.zeros(shape, dtype=torch.float64))  # 1 / std

    def forward(self, samples: Tensor) -> Tensor:
        return ((samples - self.mean) * self.scale).float()

    def update(self, samples: Tensor) -> None:
        """Merge in a batch (Chan, Golub and LeVeque 1979)."""
        var, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        self.count.add_(len(samples))
        weight, shift = len(samples) / self.count, mean - self.mean
        self.mean.add_(weight * shift)
        self.var.add_(weight * (var - self.var) + weight * (1 - weight) * shift**2)
        has_varied = self.var > (1e-14 * self.mean) ** 2  # by more than rounding
        self.scale.copy_(self.var.rsqrt().where(has_varied, 0))


def mlp(inputs: int, width: int, outputs: int, gain: float) -> nn.Sequential:
    first, second = layer_init(nn.Linear(inputs, width)), layer_init(nn.Linear(width, width))
    head = layer_init(nn.Linear(width, outputs), gain)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), head)


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        (obs_size,), (size,) = envs.obs_shape, envs.action_shape
        self.options = envs.num_actions  # of each part of an action; 0 if it is continuous
        self.obs_normalizer = Normalizer(obs_size)
        self.return_normalizer = Normalizer()
        self.actor = mlp(obs_size, args.hidden_size, size * (self.options or 1), gain=0.01)
        self.critic = mlp(obs_size, args.hidden_size, 1, gain=1.0)  # predicts standardised returns
        if not self.options:
            self.log_std = nn.Parameter(torch.full((size,), args.init_log_std))
            centre, radius = adapters.centre_and_radius(envs.single_action_space)
            self.action_centre = nn.Buffer(torch.tensor(centre))
            self.action_radius = nn.Buffer(torch.tensor(radius))
        self.device, self.masked = device, envs.masked
        self.to(device).eval()  # dropout and the like act only in `update_agent`

    def inputs(self, obs: Tensor) -> Tensor:
        return self.obs_normalizer.forward(obs).clamp_(-10, 10)

    def policy(self, obs: Tensor) -> Normal | Categorical:
        """From (batch, obs_size): a distribution for each part of the action, (batch, size)."""
        outputs = self.actor(self.inputs(obs))
        if not self.options:  # validating would take as long as the network
            return Normal(outputs, self.log_std.exp(), validate_args=False)
        if self.masked:  # the observation ends with a 1 for each legal option
            outputs = outputs.where(obs[:, -outputs.shape[1] :] > 0, -1e9)
        return Categorical(logits=outputs.unflatten(1, (-1, self.options)), validate_args=False)

    def rows(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device).flatten(0, 1)

    def values(self, obs: Array) -> Array:
        """From (steps, envs, obs_size), in the rewards' units."""
        values: Tensor = self.critic(self.inputs(self.rows(obs))).double()
        values = values * self.return_normalizer.var.sqrt() + self.return_normalizer.mean
        return values.view(obs.shape[:2]).cpu().numpy()

    def for_env(self, actions: Tensor) -> Tensor:
        """A Gaussian's [-1, 1] is mapped to the bounds, to which the environment is clipped."""
        return actions if self.options else self.action_centre + self.action_radius * actions

    @torch.no_grad()
    def act(self, obs: Array | Tensor, sample: bool = False) -> Tensor:
        """Sampled or likeliest actions, ready for `envs.step`."""
        policy = self.policy(torch.as_tensor(obs, device=self.device))
        return self.for_env(policy.sample() if sample else policy.mode)


# ---- Buffer ----


class Rollout:
    """Every field is (steps, envs, ...)."""

    def __init__(self, envs: Envs, args: Args) -> None:
        size = args.num_steps, args.num_envs
        with user_error("no room for the rollout; lower --num-steps", MemoryError):
            self.obs = np.zeros((*size, *envs.obs_shape), envs.obs_dtype)
            self.next_obs = np.zeros_like(self.obs)  # the true last one where an episode ended
        self.actions = np.zeros((*size, *envs.action_shape), np.float32)  # as drawn
        self.rewards = np.zeros(size)
        self.terminated = np.zeros(size, bool)
        self.ended = np.zeros(size, bool)  # terminated, or out of time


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


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of a minibatch (Schulman et al. 2017, eq. 7 and 9), and metrics to log."""
    policy = agent.policy(batch.obs)
    log_ratio = policy.log_prob(batch.actions).sum(1) - batch.log_probs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()

    values = agent.critic(agent.inputs(batch.obs)).squeeze(1)
    error = (values - batch.returns).square()
    if args.clip_vloss:  # moving further from the old value earns nothing
        clipped = batch.values + (values - batch.values).clamp(-args.clip_coef, args.clip_coef)
        error = torch.max(error, (clipped - batch.returns).square())
    value_loss = 0.5 * error.mean()

    entropy = policy.entropy().sum(1).mean()
    loss = policy_loss + args.vf_coef * value_loss
    if args.ent_coef:
        loss = loss - args.ent_coef * entropy
    metrics = dict(loss=loss, policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
    with torch.no_grad():
        metrics["old_approx_kl"] = -log_ratio.mean()
        metrics["approx_kl"] = (ratio - 1 - log_ratio).mean()
        metrics["clipfrac"] = (ratio != clipped_ratio).float().mean()
    return loss, metrics


# ---- Collect, update, evaluate ----


def collect(envs: Envs, obs: Array, agent: Agent, rollout: Rollout) -> tuple[Array, list[Episode]]:
    """Play on from `obs` to fill the rollout. Returns the next `obs` and the finished episodes."""
    episodes = []
    for t in range(len(rollout.obs)):
        with torch.inference_mode():
            policy = agent.policy(torch.as_tensor(obs, device=agent.device))
            # Both make the same draw, and `rsample` in a third of the time.
            actions = policy.rsample() if policy.has_rsample else policy.sample()
        rollout.obs[t], rollout.actions[t] = obs, actions.cpu().numpy()
        obs, rewards, terminated, truncated, info = envs.step(agent.for_env(actions).cpu().numpy())
        rollout.rewards[t], rollout.next_obs[t] = rewards, info["final_obs"]
        rollout.terminated[t], rollout.ended[t] = terminated, terminated | truncated
        episodes += finished_episodes(info)
    return obs, episodes


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """The rollout with one row a step, and with all that the loss needs beside it."""
    batch = Batch(obs=agent.rows(rollout.obs), actions=agent.rows(rollout.actions))
    values = agent.values(rollout.obs)
    next_values = agent.values(rollout.next_obs) * ~rollout.terminated
    steps = rollout.rewards, values, next_values, rollout.ended
    advantages = compute_gae(*steps, args.gamma, args.gae_lambda)

    returns = agent.rows(values + advantages)
    agent.return_normalizer.update(returns)
    batch.returns = agent.return_normalizer(returns)
    batch.values = agent.return_normalizer(agent.rows(values))
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() or 1)
    batch.advantages = agent.rows(advantages).float()
    if agent.obs_normalizer.count == 0:  # the first rollout was played blind
        agent.obs_normalizer.update(batch.obs)
    batch.log_probs = agent.policy(batch.obs).log_prob(batch.actions).sum(1)
    return batch


def update_agent(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Learn from the batch for some epochs. Returns the metrics of the last minibatch."""
    weights = list(agent.parameters())
    agent.train()
    for _ in range(args.update_epochs):
        order = torch.randperm(len(batch.obs), device=agent.device)
        for indices in order.tensor_split(args.num_minibatches):
            minibatch = {name: x.index_select(0, indices) for name, x in vars(batch).items()}
            loss, metrics = ppo_loss(agent, Batch(**minibatch), args)
            optimizer.zero_grad()
            loss.backward()
            clip_grad_norm_(weights, args.max_grad_norm or math.inf, foreach=True)
            optimizer.step()
        if args.target_kl is not None and metrics["approx_kl"] > args.target_kl:
            break
    agent.eval()
    if not loss.isfinite():
        raise FloatingPointError("non-finite loss")
    agent.obs_normalizer.update(batch.obs)  # only now, so that the update saw what the policy saw
    metrics["explained_variance"] = 1 - (batch.returns - batch.values).var() / batch.returns.var()
    return {f"losses/{name}": value.item() for name, value in metrics.items()}


def set_learning_rate(optimizer: Optimizer, fraction: float) -> None:
    """To this fraction of the rate with which each group of weights began."""
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", group["lr"])
        group["lr"] = fraction * group["initial_lr"]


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
                obs, _, _, _, info = envs.step(actions.cpu().numpy())
                episode = episode_of(info, 0)
                if episode.ended or episode.length >= max_steps:
                    break
        episodes.append(episode)
    return episodes


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    with Run(args) as run, closing(make_envs(args, args.num_envs)) as envs:
        agent = Agent(envs, args, run.device)
        rollout = Rollout(envs, args)
        optimizer = Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        run.start(lambda: dict(envs=envs, agent=agent, optimizer=optimizer))  # all that is saved

        obs, _ = envs.reset(seed=run.seeds(args.num_envs))
        while run.continues():
            if args.anneal_lr:
                set_learning_rate(optimizer, 1 - run.step / args.total_timesteps)
            with run.between_updates():
                obs, episodes = collect(envs, obs, agent, rollout)
            batch = make_batch(agent, rollout, args)
            metrics = update_agent(agent, optimizer, batch, args)
            run.advance(args.num_steps * args.num_envs, episodes)
            run.log(metrics | {"charts/learning_rate": optimizer.param_groups[0]["lr"]})
        return run.finish()


# ---- The algorithm ends here. The rest keeps the run directory and reads the command line. ----
#
# It needs only `Settings`, `PRESETS`, `make_envs`, `Agent`, `evaluate`,
# and the parts named "agent" and "envs".
# ruff: noqa: E402  (its imports are here, out of the way of the reader)

import ctypes
import hashlib
import importlib
import inspect
import json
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
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, field, fields, replace  # noqa: F401  (replace is for your edits)
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import IO, Literal, NamedTuple, Self

import tyro
from filelock import FileLock, Timeout
from gymnasium.vector import VectorWrapper
from pydantic import JsonValue, ValidationError, model_validator
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

FORMAT = 4  # of the run directory
SOURCE = Path(__file__).read_bytes()  # as imported: people go on editing while it runs
STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]
# A run may be someone else's. So no file gives the first of these, and only a resume the second.
ONLY_GIVEN = {"resume", "auto_resume", "evaluate", "config", "run_dir", "device"}
PRIVATE = {"log_dir", "exp_name", "max_minutes", "capture_video"}
PRIVATE |= {"track", "wandb_project_name", "wandb_entity"}


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args(Settings):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1  # of the weights, sampling and environments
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
    num_threads: Copies | None = None  # CPU threads; by default one
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team

    @model_validator(mode="wrap")
    @classmethod
    def complete(cls, given: Any, check: Any) -> Any:
        """Lay what was given over a saved run, --config and --preset. Then check it."""
        settings = with_saved_settings(given.kwargs or {})
        with user_error("bad setting", ValidationError):
            return check(type(given)(given.args, settings))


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
    name = "cpu" if args.device == "auto" else args.device  # the network is too small for a GPU
    with user_error(
        f"--device {name} does not work; use --device cpu or see the README", Exception
    ):
        torch.ones(1, device=name).add(1).item()  # a GPU can be there, and still lack kernels
    return torch.device(name)


def describe_machine(args: Args, device: torch.device) -> dict[str, Any]:
    return {"device": str(device), "precision": "float32", "ranks": 1}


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


# -- Episodes --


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
    return shlex.join(["python", sys.argv[0], "--resume", str(directory)])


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
    for package in "torch", "numpy", "gymnasium", "ale_py", "mujoco":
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
    for layer in config, read_preset(given), given:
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


def main(argv: list[str] | None = None) -> None:
    try:
        args = parse_args(argv)
        keep_freed_memory()
        result = evaluate_saved(args.evaluate, args) if args.evaluate else train(args)
        print(json.dumps(result))
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, gym.error.Error) as error:
        notify(f"error: {error}")
        sys.exit(2)
    except (FloatingPointError, ChildProcessError, SaveError) as error:
        notify(f"error: {error}")
        sys.exit(1)


AS_IMPORTED = definitions()

if __name__ == "__main__":
    main()
