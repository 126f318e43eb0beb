"""PPO on Atari, trained together by peers that come and go, with no central server.

    python ppo_atari_hivemind.py                             # starts a swarm, prints its address
    python ppo_atari_hivemind.py --initial-peers ADDRESS     # joins it
    python ppo_atari_hivemind.py --preset large-batch        # shares gradients, not weights

This is ppo_atari.py (Schulman et al. 2017, arXiv:1707.06347) plus `Swarm`. Peers find each other
and average tensors through hivemind, as in Diskin et al. 2021 (arXiv:2106.10207). --peer-power
adds the outer momentum of Douillard et al. 2023 (arXiv:2311.08105).

hivemind's own optimiser is not used: it can step on zero gradients after a failed round. Here
rounds fall between rollouts, so the weights never change under one that is being learned from.

There is no authentication: whoever can reach a peer's port can join and change the model.
"""

import ctypes
import hashlib
import importlib
import inspect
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
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, field, fields, replace  # noqa: F401  (replace is for your edits)
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, TypeAlias

if __name__ == "__main__":
    # Read as torch loads. Idle threads that spin for longer starve another run on the same cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import gymnasium as gym
import joblib
import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from gymnasium.vector import VectorWrapper
from numpy.typing import NDArray
from pydantic import Field, JsonValue, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from common.atari import AtariEnvs, atari_options, find_rom, needs_python
from common.layers import layer_init
from swarm import Link, Plan, Refusal, State, Status, allocate_state, gradient_of

if TYPE_CHECKING:
    from environments.adapters.images import ImageEnvs

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Addresses = Annotated[tuple[str, ...], Field(min_length=1)]
Envs: TypeAlias = "AtariEnvs | ImageEnvs"


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    env_id: str = "ALE/Breakout-v5"  # an Atari game, or any Gymnasium id with images and buttons
    total_timesteps: Count = 10_000_000  # the most that this peer plays; see --swarm-timesteps
    preset: str | None = None  # a group of settings: quick, fast, eight-epochs or large-batch
    seed: Whole = 1  # of the weights, the sampling and the environments

    initial_peers: tuple[str, ...] = ()  # addresses of peers to join; with none, start a swarm
    swarm_timesteps: Count | None = None  # steps of all peers; by default --total-timesteps
    target_batch_size: Count = 32768  # the swarm's steps between rounds of averaging
    mode: Literal["local", "gradients"] = "local"  # average weights, or gradients for one Adam step
    peer_power: Fraction = 0.0  # momentum carries the mean change of n peers n ** this times as far
    averaging_compression: bool = False  # send large gradients in 8 bits, and weights in float16
    matchmaking_time: Positive = 4.0  # seconds that a round waits for a peer that has gone quiet
    averaging_timeout: Positive = 15.0  # seconds after which a round has failed
    run_id: Annotated[str, Field(pattern=r"^[\w-]*$")] = "ppo"  # the swarm's name
    host_maddrs: Addresses = ("/ip4/127.0.0.1/tcp/0",)  # where to listen; all who reach it can join
    announce_maddrs: tuple[str, ...] = ()  # where others reach this peer, if that is elsewhere
    client_mode: bool = False  # behind a firewall: connect to others, and never be connected to

    num_envs: Copies = 8  # games played side by side
    num_steps: Count = 128  # steps of each game in a rollout
    update_epochs: Count = 4  # passes over each rollout; always one in gradients mode
    num_minibatches: Count = 4  # gradient steps in each pass
    learning_rate: Positive = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower it linearly, to zero at the swarm's last step
    adam_eps: Positive = 1e-5  # Adam's epsilon
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999  # its memory of the gradients' size
    weight_decay: NonNegative = 0.0  # shrink the weights by this times the rate at each step
    gamma: Fraction = 0.99  # discount factor
    gae_lambda: Fraction = 0.95  # 0 gives one-step errors, 1 gives whole returns
    value_lambda: Fraction | None = None  # the same for the critic's targets, if it differs
    lambda_reach: Fraction = 0.0  # share of a reward gap for lambda to span, up to --value-lambda
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: Positive = 0.1  # clip range of the probability ratio, and of the value's change
    clip_vloss: bool = True  # clip the value loss round the old value
    ent_coef: NonNegative = 0.01  # weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the value loss
    max_grad_norm: Positive | None = 0.5  # limit on the norm of the whole gradient
    target_kl: Positive | None = None  # end an update after an epoch whose KL is above this

    network: Literal["nature", "small"] = "nature"  # the trunk of Mnih et al. 2015, or of 2013
    normalize_obs: bool = False  # standardise each pixel, and not divide by 255; on outside Atari
    obs_floor: Positive = 0.2  # a pixel's least standard deviation, as a share of its plane's range
    shared_trunk: bool = True  # actor and critic share one trunk
    trunk_gain: Positive = 2**0.5  # scale of the trunk's initial weights
    policy_gain: NonNegative = 0.01  # the policy head's; small, so that play starts uniform
    value_gain: NonNegative = 1.0  # the value head's
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the trunk
    cuda_graphs: bool = False  # run the network through torch.compile, with CUDA graphs on a GPU

    clip_rewards: bool = True  # learn from their signs, and not scale them; off outside Atari
    life_reward: float = 0.0  # added to what is learned from, when an Atari game takes a life
    sticky_actions: Annotated[float, Field(ge=0, lt=1)] = 0.0  # chance that an action repeats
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
    eval_actions: Literal["sampled", "likeliest"] = "sampled"  # in evaluation and exports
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
        typed = given.kwargs or {}
        if typed.get("swarm_timesteps"):  # either length, given alone, sets both
            typed = {"total_timesteps": typed["swarm_timesteps"]} | typed
        settings = with_saved_settings(typed)
        if not find_rom(str(settings.get("env_id", cls.env_id))):
            settings = OUTSIDE_ATARI | settings
        with user_error("bad setting", ValidationError):
            args = check(type(given)(given.args, settings))
        batch = args.num_envs * args.num_steps
        if batch > 2**20:
            raise UserError("no room for a rollout of over 2**20 steps; lower --num-steps")
        if batch % args.num_minibatches or batch < 2 * args.num_minibatches:
            raise UserError(f"--num-minibatches must divide {batch} steps into parts of 2 or more")
        if args.averaging_timeout <= args.matchmaking_time:
            raise UserError("--averaging-timeout must be above --matchmaking-time")
        return args


OUTSIDE_ATARI = dict(normalize_obs=True, clip_rewards=False)  # defaults, so that any units will do
PRESETS: dict[str, dict[str, Any]] = {
    "eight-epochs": dict(
        update_epochs=8, clip_coef=0.2, vf_coef=1.0, clip_vloss=False, adam_eps=1e-8
    ),
    "fast": dict(
        num_envs=64, num_steps=32, num_minibatches=8, learning_rate=6e-4, total_timesteps=5_000_000
    ),
    "quick": dict(
        network="small",
        normalize_obs=True,
        obs_floor=0.025,
        life_reward=-1.0,
        num_envs=16,  # two peers split the games and minibatches of one process
        num_steps=64,
        update_epochs=3,
        num_minibatches=4,
        learning_rate=1.3e-3,
        adam_beta2=0.99,
        weight_decay=0.05,
        gae_lambda=0.7,
        value_lambda=0.9,
        lambda_reach=0.125,
        clip_coef=0.2,
        clip_vloss=False,
        ent_coef=0.02,
        vf_coef=3.0,
        total_timesteps=499_712,  # whole rollouts
        target_batch_size=4096,
        peer_power=1.0,
    ),
    "large-batch": dict(
        mode="gradients",
        target_batch_size=32768,
        num_envs=8,
        num_steps=128,
        num_minibatches=4,
        update_epochs=1,
        learning_rate=2.5e-4,
        anneal_lr=False,
        clip_coef=0.1,
        vf_coef=1.0,
        clip_vloss=False,
        ent_coef=0.01,
    ),
}


# ---- Environments ----


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    """Games that step together, and show their last four frames. Their rewards are raw."""
    video = evaluation and args.capture_video
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        options = atari_options(args.env_id, args.env_kwargs, args.sticky_actions)
        if options and not needs_python(options) and not args.env_wrappers:
            return AtariEnvs(options, num_envs, evaluation, video, torch.get_num_threads())

        from environments.adapters.images import ImageEnvs, make_image_game

        def make_env() -> gym.Env[Array, Any]:
            task = args.env_id, args.env_kwargs, args.env_wrappers
            with seeded(0):  # if its constructor draws a task, every copy gets the same one
                return make_image_game(*task, args.sticky_actions, evaluation, video)

        return ImageEnvs(make_env, num_envs, evaluation, args.async_envs, seed_globals)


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


def make_trunk(shape: tuple[int, ...], args: Args) -> nn.Sequential:
    if args.network == "nature":
        filters, width = [32, 64, 64], 512
    else:
        filters, width = [16, 32], 256
    windows: list[Any] = [(8, 4, 0), (4, 2, 0), (3, 1, 0)]  # each layer's size, stride and padding
    if shape[1:] != (84, 84):  # a small grid: look at each cell with its neighbours
        # A stride across a single column would spoil torch's bfloat16 gradients.
        across = min(2, shape[2]), min(2, math.ceil(shape[2] / 2))
        windows = [(3, 1, 1), (3, (2, across[0]), 1), (3, (2, across[1]), 1)]

    trunk, planes = nn.Sequential(), shape[0]
    for count, window in zip(filters, windows, strict=False):
        convolution = nn.Conv2d(planes, count, *window)
        trunk.append(layer_init(convolution, args.trunk_gain, bias=1e-6))
        trunk.append(nn.ReLU(inplace=True))
        planes = count
    trunk.append(nn.Flatten())
    trunk.append(layer_init(nn.Linear(output_size(trunk, shape), width), args.trunk_gain))
    trunk.append(nn.ReLU(inplace=True))
    return trunk


def output_size(network: nn.Module, shape: tuple[int, ...]) -> int:
    return int(network.eval()(torch.zeros(1, *shape)).shape[1])


def network_dtype(args: Args, device: torch.device) -> torch.dtype:
    """A CPU without bfloat16 instructions emulates them slowly, and a GPU has time to spare."""
    is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    if args.precision == "bfloat16" or (args.precision == "auto" and is_native):
        return torch.bfloat16
    return torch.float32


class PixelNormalizer(nn.Module):
    """Standardises each pixel by all that it has shown so far. A still background becomes zero."""

    def __init__(self, shape: tuple[int, ...], floor: float) -> None:
        super().__init__()
        self.floor = floor
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(1, *shape))
        self.var = nn.Buffer(torch.zeros(1, *shape))
        self.low = nn.Buffer(torch.zeros(shape[0], 1, 1))  # each plane's extremes
        self.high = nn.Buffer(torch.zeros(shape[0], 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        """It works in place, as the images are large."""
        # Without the floor, all that a pixel seldom shows would look alike after the clamp.
        std = (self.var + (self.floor * (self.high - self.low)).square()).sqrt()
        std = std.where(self.high > self.low, math.inf)  # a plane that never varied says nothing
        return x.sub_(self.mean.to(x)).div_(std.to(x)).clamp_(-5, 5)

    def update(self, images: Tensor) -> None:
        """Merge in (batch, planes, height, width) (Chan, Golub and LeVeque 1979)."""
        x = images.to(torch.float32, copy=True)
        low = x.amin(0).amin((1, 2), keepdim=True)
        high = x.amax(0).amax((1, 2), keepdim=True)
        self.low.copy_(low.minimum(self.low) if self.count else low)
        self.high.copy_(high.maximum(self.high) if self.count else high)
        mean = x.mean(0)
        var = x.sub_(mean).square_().mean(0)
        self.count.add_(len(x))
        weight, shift = len(x) / self.count, mean - self.mean
        self.mean.add_(weight * shift)
        self.var.add_(weight * (var - self.var) + weight * (1 - weight) * shift**2)


class RewardNormalizer(nn.Module):
    """Divides rewards by the usual size of a return, or the critic's errors would drown the policy.

    That size is the root mean square of the discounted sum of an episode's rewards so far. Where
    rewards are rare it is tiny, so the largest reward is its floor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))
        self.mean_square = nn.Buffer(torch.zeros(()))
        self.largest = nn.Buffer(torch.zeros(()))
        self.running: Tensor | float = 0.0  # each game's sum, carried on to the next rollout

    def forward(self, rewards: Tensor) -> Tensor:
        size = self.mean_square.sqrt().maximum(self.largest)
        return rewards / size.where(size > 0, 1)

    def update(self, rewards: Tensor, ended: Tensor, gamma: float) -> None:
        """Both tensors are (steps, envs)."""
        sums = torch.zeros_like(rewards)
        for t in range(len(rewards)):
            sums[t] = gamma * self.running + rewards[t]
            self.running = sums[t] * ~ended[t]
        self.count.add_(sums.numel())
        self.mean_square.lerp_(sums.square().mean(), sums.numel() / self.count)
        self.largest.copy_(self.largest.maximum(rewards.abs().max()))


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        shape = envs.obs_shape
        self.obs_normalizer = PixelNormalizer(shape, args.obs_floor) if args.normalize_obs else None
        self.reward_normalizer = None if args.clip_rewards else RewardNormalizer()
        self.trunk = make_trunk(shape, args)
        self.critic_trunk = None if args.shared_trunk else make_trunk(shape, args)
        width = output_size(self.trunk, shape)
        self.actor = layer_init(nn.Linear(width, envs.num_actions), args.policy_gain)
        self.critic = layer_init(nn.Linear(width, 1), args.value_gain)

        self.device, self.dtype = device, network_dtype(args, device)
        # Convolutions are fastest with the channels last in memory. The shapes stay as they are.
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.eval()  # dropout and the like act only in `update_agent`
        if args.cuda_graphs:
            self.compile(mode="reduce-overhead")

    def inputs(self, obs: Tensor) -> Tensor:
        """What the trunk reads. bfloat16 holds a byte exactly, but would round a float."""
        dtype = self.dtype if obs.dtype == torch.uint8 else torch.float32
        x = obs.contiguous(memory_format=torch.channels_last).to(dtype, copy=True)
        return x.div_(255) if self.obs_normalizer is None else self.obs_normalizer.forward(x)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, 4, 84, 84): log π (batch, actions) and values (batch,)."""
        inputs = self.inputs(obs)
        with torch.autocast(obs.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            hidden = self.trunk(inputs)
            critic_hidden = hidden if self.critic_trunk is None else self.critic_trunk(inputs)
        # The heads stay in float32: bfloat16's three digits would blur a ratio clipped at 1 ± 0.1.
        log_pi = self.actor(hidden.float()).log_softmax(-1)
        values = self.critic(critic_hidden.float()).squeeze(-1)
        return log_pi, values

    @torch.no_grad()
    def act(self, obs: Array | Tensor, sample: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Sampled or likeliest actions, log π and values."""
        log_pi, values = self(torch.as_tensor(obs, device=self.device))
        scores = log_pi
        if sample:  # with Gumbel noise, the largest score is a sample of π
            scores = log_pi - torch.log(-torch.log(torch.rand_like(log_pi)))
        return scores.argmax(-1), log_pi, values

    @torch.no_grad()
    def values(self, obs: Array) -> Tensor:
        values: Tensor = self(torch.as_tensor(obs, device=self.device))[1]
        return values


# ---- Buffer ----


class Rollout:
    """One rollout, on the agent's device. Every field is (steps, envs, ...)."""

    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        size = args.num_steps, args.num_envs
        planes, height, width = envs.obs_shape
        dtype = torch.uint8 if envs.single_observation_space.dtype == np.uint8 else torch.float32
        with device, user_error("no room for the rollout; lower --num-steps", RuntimeError):
            # The planes come last in memory, as the trunk wants them.
            self.obs = torch.zeros(*size, height, width, planes, dtype=dtype).movedim(-1, 2)
            self.actions = torch.zeros(size, dtype=torch.long)
            self.log_pi = torch.zeros(*size, envs.num_actions)
            self.values = torch.zeros(size)
            self.next_values = torch.zeros(size)
            self.rewards = torch.zeros(size)
            self.ended = torch.zeros(size, dtype=torch.bool)
            self.advantages = torch.zeros(size)
            self.returns = torch.zeros(size)

    def minibatch(self, indices: Tensor) -> SimpleNamespace:
        """The chosen steps of every field, counted through steps and environments."""
        batch = {}
        for name, tensor in vars(self).items():
            rows = tensor.flatten(0, 1)
            if rows.ndim == 4:  # images copy fastest in the order in which they lie in memory
                batch[name] = rows.movedim(1, -1).index_select(0, indices).movedim(-1, 1)
            else:
                batch[name] = rows.index_select(0, indices)
        return SimpleNamespace(**batch)


# ---- The mathematics ----


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016, eq. 16). All shapes are (steps, envs).

    `next_values` is zero after a terminal state, and the value of the last observation after a
    time limit: running out of time says nothing about how good the state was.
    """
    advantages = rewards + gamma * next_values - values
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * lam * ~ended[t] * advantages[t + 1]
    return advantages


def advantage_lambda(rewards: Tensor, args: Args) -> float:
    """λ looks 1 / (1 - λ) steps ahead. Stretch that to a share of the mean gap between rewards."""
    if not args.lambda_reach or args.value_lambda is None:
        return args.gae_lambda
    density = (rewards != 0).float().mean().item()
    return max(args.gae_lambda, min(1 - density / args.lambda_reach, args.value_lambda))


def ppo_loss(agent: Agent, batch: SimpleNamespace, args: Args) -> dict[str, Tensor]:
    """The "loss" of a minibatch (Schulman et al. 2017, eq. 7 and 9), among metrics to log."""
    log_pi, values = agent(batch.obs)
    log_ratio = (log_pi - batch.log_pi).gather(1, batch.actions[:, None]).squeeze(1)
    ratio = log_ratio.exp()
    advantages = batch.advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()

    error = (values - batch.returns).square()
    if args.clip_vloss:  # moving further from the old value earns nothing
        clipped = batch.values + (values - batch.values).clamp(-args.clip_coef, args.clip_coef)
        error = torch.max(error, (clipped - batch.returns).square())
    value_loss = 0.5 * error.mean()

    entropy = -(log_pi.exp() * log_pi).sum(1).mean()
    kl = (batch.log_pi.exp() * (batch.log_pi - log_pi)).sum(1)
    return {
        "loss": policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl_mean": kl.mean(),
        "kl_min": kl.min(),
        "kl_max": kl.max(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": (ratio != clipped_ratio).float().mean(),
        "ratio_deviation": (ratio - 1).abs().mean(),
    }


# ---- Collect, update, evaluate ----


def collect_rollout(
    envs: Envs, obs: Array, agent: Agent, rollout: Rollout, args: Args
) -> tuple[Array, list[Episode]]:
    """Play on from `obs` to fill the rollout. Returns the next `obs` and the finished games."""
    episodes = []
    rollout.next_values.zero_()
    for t in range(len(rollout.obs)):
        rollout.obs[t] = torch.as_tensor(obs, device=agent.device)
        rollout.actions[t], rollout.log_pi[t], rollout.values[t] = agent.act(rollout.obs[t])
        obs, rewards, terminated, truncated, info = envs.step(rollout.actions[t].cpu().numpy())
        episodes += finished_episodes(info)

        if args.clip_rewards:
            rewards = np.sign(rewards)
        rollout.rewards[t] = torch.as_tensor(rewards + args.life_reward * info["life_lost"])
        terminated = terminated | info["life_lost"]  # that ends a return, though the game goes on
        rollout.ended[t] = torch.as_tensor(terminated | truncated)
        timed_out = np.flatnonzero(truncated & ~terminated).tolist()
        if timed_out:  # `obs` is already a new game's
            rollout.next_values[t, timed_out] = agent.values(info["final_obs"][timed_out])

    following = torch.vstack([rollout.values[1:], agent.values(obs)])
    rollout.next_values = torch.where(rollout.ended, rollout.next_values, following)
    return obs, episodes


def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages for the policy, and the returns for the critic."""
    rewards = rollout.rewards
    if agent.reward_normalizer is not None:
        agent.reward_normalizer.update(rewards, rollout.ended, args.gamma)
        rewards = agent.reward_normalizer(rewards)
    steps = rewards, rollout.values, rollout.next_values, rollout.ended
    advantages = compute_gae(*steps, args.gamma, advantage_lambda(rewards, args))
    value_lambda = args.gae_lambda if args.value_lambda is None else args.value_lambda
    returns = rollout.values + compute_gae(*steps, args.gamma, value_lambda)
    return advantages, returns


def gradient_step(
    agent: Agent, optimizer: Optimizer, batch: SimpleNamespace, args: Args
) -> dict[str, Tensor]:
    metrics = ppo_loss(agent, batch, args)
    if args.mode == "gradients":  # they add up over samples, until a round takes the step
        (metrics["loss"] * len(batch.obs)).backward()
    else:
        optimizer.zero_grad()
        metrics["loss"].backward()
        metrics["grad_norm"] = clip_grad_norm_(agent.parameters(), args.max_grad_norm or math.inf)
        optimizer.step()
    return {name: value.detach() for name, value in metrics.items()}


def update_agent(
    agent: Agent, optimizer: Optimizer, rollout: Rollout, args: Args
) -> dict[str, float]:
    """Learn from the rollout for some epochs. Returns the metrics of the last one."""
    agent.train()
    epochs = args.update_epochs if args.mode == "local" else 1
    for _ in range(epochs):
        order = torch.randperm(rollout.values.numel(), device=agent.device)
        epoch = []
        for indices in order.chunk(args.num_minibatches):
            epoch.append(gradient_step(agent, optimizer, rollout.minibatch(indices), args))
        metrics = {name: torch.stack([step[name] for step in epoch]) for name in epoch[0]}
        if args.target_kl is not None and metrics["approx_kl"].mean() > args.target_kl:
            break
    agent.eval()
    if not metrics["loss"].isfinite().all():
        raise FloatingPointError("non-finite loss")
    if agent.obs_normalizer is not None:  # only now, so that the update saw what the policy saw
        agent.obs_normalizer.update(rollout.obs[::4].flatten(0, 1))  # these hold each frame

    metrics["kl_min"], metrics["kl_max"] = metrics["kl_min"].min(), metrics["kl_max"].max()
    unexplained = (rollout.returns - rollout.values).var() / rollout.returns.var()
    metrics["explained_variance"] = 1 - unexplained
    return {f"losses/{name}": value.mean().item() for name, value in metrics.items()}


def set_learning_rate(optimizer: Optimizer, fraction: float) -> None:
    """To this fraction of the rate with which each group of weights began."""
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", group["lr"])
        group["lr"] = fraction * group["initial_lr"]


def evaluate(agent: Agent, envs: Envs, args: Args) -> list[Episode]:
    """Play whole games in `envs`, one environment made for evaluation. Training is undisturbed."""
    max_steps = args.eval_max_steps or envs.time_limit or 27_000
    seeds = derive_seeds(args.seed, "evaluation", args.eval_episodes)
    episodes = []
    for seed in progress(seeds, desc="evaluating", delay=3, leave=False):
        with seeded(seed):
            obs, _ = envs.reset(seed=[seed])
            while True:
                actions, _, _ = agent.act(obs, sample=args.eval_actions == "sampled")
                obs, _, _, _, info = envs.step(actions.cpu().numpy())
                episode = episode_of(info, 0)
                if episode.ended or episode.length >= max_steps:
                    break
        episodes.append(episode)
    return episodes


# ---- The swarm ----


def swarm_timesteps(args: Args) -> int:
    return args.swarm_timesteps or args.total_timesteps


def shared_settings(args: Args) -> dict[str, Any]:
    """Those on which all peers must agree."""
    names = ["env_kwargs", "env_wrappers", "sticky_actions", "clip_rewards", "life_reward", "gamma"]
    names += ["normalize_obs", "obs_floor", "shared_trunk"]
    names += ["mode", "target_batch_size", "averaging_compression"]
    settings = {name: getattr(args, name) for name in names}
    settings["env_id"] = find_rom(args.env_id) or args.env_id
    settings["swarm_timesteps"] = swarm_timesteps(args)
    return settings


class Swarm:
    """This peer's part in the collaboration.

    Once the peers have played `target_batch_size` steps between them, they meet for a round of
    averaging, and the next epoch starts.
    """

    def __init__(self, agent: Agent, optimizer: Optimizer, args: Args, run: "Run") -> None:
        self.optimizer, self.args = optimizer, args
        trained = [p for group in optimizer.param_groups for p in group["params"]]
        self.weights = list(dict.fromkeys([*agent.parameters(), *trained]))
        self.statistics = [buffer for buffer in agent.buffers() if buffer.is_floating_point()]
        self.velocity = [torch.zeros_like(p) for p in self.weights]  # of their change, by round
        self.epoch = self.step = 0  # the rounds so far, and all peers' steps up to the last one
        self.samples = 0  # this peer's steps since then
        self.pace = self.waited = 0.0  # seconds: of the last rollout and update; in `contribute`
        self.last_round = {"swarm/samples_per_second": 0.0}
        allocate_state(optimizer)
        saved = None  # where this peer and the others last were
        if run.resumed:
            saved = load_checkpoint(run.dir / "checkpoint.pt", {}, args).get("swarm")
        with user_error("this peer cannot take part", Refusal):
            self.link = Link(args, self.named_tensors(), shared_settings(args), saved, notify)
        run.callback(self.link.close)

    def named_tensors(self) -> list[tuple[str, Tensor]]:
        """What a joining peer receives, by kind: weights, the optimiser's state, and statistics."""
        named = [("weights", p.data) for p in self.weights]
        states = [self.optimizer.state.get(p, {}) for p in self.weights]
        for name in sorted({name for state in states for name in state}):
            named += [(name, state[name]) for state in states if torch.is_tensor(state.get(name))]
        return named + [("statistics", buffer) for buffer in self.statistics]

    def join(self) -> None:
        """Start from the swarm's state, unless this peer is ahead and can share its own."""
        state = self.link.take_first_state()
        if state and (state.epoch >= self.epoch or self.args.client_mode):
            self.adopt(state)
        self.begin_epoch()
        self.announce(playing=True)
        self.link.invite()

    def contribute(self, args: Args, stopped: Callable[[], object]) -> None:
        """Count a rollout, and return when the next can start: after a round, if one is due."""
        self.args = args
        arrived = time.monotonic()
        is_in_step = True
        self.samples += args.num_steps * args.num_envs
        self.pace = arrived - self.announced
        while not stopped():
            others = self.link.others()
            if any(peer.epoch > self.epoch for peer in others):
                is_in_step = self.catch_up(max(others).epoch)
                break
            samples = self.samples + sum(p.samples for p in others if p.epoch == self.epoch)
            if samples < min(args.target_batch_size, swarm_timesteps(args) - self.step):
                break
            if any(peer.due > time.time() + self.pace for peer in others):
                break  # another rollout is better than waiting as long for a slow peer
            self.announce(playing=False)
            if all(peer.epoch == self.epoch and not peer.due for peer in others):
                self.round()
                break
            time.sleep(0.05)
        if not stopped():
            self.announce(playing=True, counts=is_in_step)
        self.waited += time.monotonic() - arrived

    def round(self) -> None:
        """End the epoch. If averaging fails, this peer ends it with what it has learned itself."""
        own = Plan("weights", self.epoch, self.link.peers, self.step, self.samples)
        group = [own]
        if self.args.mode == "gradients":
            gradients = [gradient_of(p).div_(self.samples) for p in self.weights]
            group = self.link.average(gradients + self.statistics, own._replace(kind="gradients"))
            norm = clip_grad_norm_(self.weights, self.args.max_grad_norm or math.inf).item()
            if norm > 0:
                self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)
            self.last_round["losses/grad_norm"] = norm
        if group:  # in gradients mode too, or rounding and failed rounds would part the peers
            further = self.look_ahead()
            group = self.link.average(further + self.statistics, own)
            if group:
                for p, mean in zip(self.weights, further, strict=True):
                    p.data.copy_(mean)
        samples = sum(plan.samples for plan in group or [own])
        self.step = max(plan.step for plan in group or [own]) + samples
        self.epoch, self.samples = self.epoch + 1, 0
        self.last_round["swarm/samples_per_second"] = samples / (time.monotonic() - self.began)
        self.begin_epoch()

    def look_ahead(self) -> list[Tensor]:
        """This peer's weights, carried on by Nesterov's momentum.

        A mean moves only as far as one peer does, though it has n times the evidence. Momentum
        takes a lasting change 1 / (1 - β) times as far, without overshooting what has settled.
        """
        beta = 0.0
        if self.args.mode == "local":
            beta = 1 - self.link.peers**-self.args.peer_power
        for velocity, start, p in zip(self.velocity, self.start, self.weights, strict=True):
            velocity.mul_(beta).add_(p.data - start.to(p))
        return [p.data + beta * v for p, v in zip(self.weights, self.velocity, strict=True)]

    def catch_up(self, epoch: int) -> bool:
        """Fetch the state after a missed round. The others wait, or it might never catch up."""
        with user_error("this peer cannot take part", Refusal):
            state = self.link.download()
        if state and state.epoch >= epoch:
            self.adopt(state)
            self.begin_epoch()
            return True
        self.link.fail("no peer sent a usable state, so this one stays out of the rounds")
        self.optimizer.zero_grad(set_to_none=False)
        self.samples = 0
        return False

    def adopt(self, state: State) -> None:
        for (_, tensor), theirs in zip(self.named_tensors(), state.tensors, strict=True):
            tensor.copy_(theirs)
        self.optimizer.zero_grad(set_to_none=False)
        self.epoch, self.step, self.samples = state.epoch, state.step, 0

    def begin_epoch(self) -> None:
        copies = [tensor.to("cpu", copy=True).contiguous() for _, tensor in self.named_tensors()]
        self.link.share(State(self.epoch, self.step, copies))
        self.start, self.began = copies[: len(self.weights)], time.monotonic()

    def announce(self, playing: bool, counts: bool = True) -> None:
        """A rollout counts from its start, so that two peers do not both play the last one."""
        samples, due, lifetime = self.samples, 0.0, 10.0
        if playing:
            samples += self.args.num_steps * self.args.num_envs
            due = time.time() + self.pace
            lifetime += 2 * self.pace
        status = Status(self.epoch, self.step, samples, due, self.link.addresses)
        self.link.announce(status if counts else None, lifetime)
        self.announced = time.monotonic()

    def metrics(self) -> dict[str, float]:
        link = {"swarm/peers": self.link.peers, "swarm/failed_rounds": self.link.failed_rounds}
        return link | {"swarm/epoch": self.epoch, "swarm/steps": self.step} | self.last_round

    def result(self) -> dict[str, float]:
        own = dict(swarm_epoch=self.epoch, swarm_steps=self.step, averaging_seconds=self.waited)
        return own | {"max_peers": self.link.max_peers, "failed_rounds": self.link.failed_rounds}

    def state_dict(self) -> dict[str, Any]:
        gradients = {}
        if self.args.mode == "gradients":  # they have not been stepped on yet
            gradients = {i: p.grad for i, p in enumerate(self.weights)}
        own = dict(epoch=self.epoch, step=self.step, samples=self.samples, gradients=gradients)
        return own | self.link.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.step, self.samples = state["epoch"], state["step"], state["samples"]
        for i, gradient in state["gradients"].items():
            if gradient is not None:
                gradient_of(self.weights[i]).copy_(gradient)


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    with Run(args) as run, closing(make_envs(args, args.num_envs)) as envs:
        agent = Agent(envs, args, run.device)
        rollout = Rollout(envs, args, run.device)
        optimizer = AdamW(
            agent.parameters(),
            args.learning_rate,
            betas=(0.9, args.adam_beta2),
            eps=args.adam_eps,
            weight_decay=args.weight_decay,
            fused=True,
        )
        swarm = Swarm(agent, optimizer, args, run)
        # All that is saved.
        run.start(lambda: dict(envs=envs, agent=agent, optimizer=optimizer, swarm=swarm))

        # Peers may share a --seed, but not their names.
        seed_globals(run.seeds(1, f"generators{swarm.link.name}")[0])
        obs, _ = envs.reset(seed=run.seeds(args.num_envs, f"environments{swarm.link.name}"))
        if agent.obs_normalizer is not None and agent.obs_normalizer.count == 0:
            agent.obs_normalizer.update(torch.as_tensor(obs, device=run.device))
        swarm.join()
        while swarm.step < swarm_timesteps(args) and run.continues():
            if args.anneal_lr:
                set_learning_rate(optimizer, 1 - swarm.step / swarm_timesteps(args))
            with run.between_updates():
                obs, episodes = collect_rollout(envs, obs, agent, rollout, args)
            rollout.advantages, rollout.returns = estimate_advantages(agent, rollout, args)
            metrics = update_agent(agent, optimizer, rollout, args)
            swarm.contribute(args, stopped=lambda: run.signal)

            so_far = f"swarm at {swarm.step}/{swarm_timesteps(args)}, peers {swarm.link.peers}"
            run.bar.set_description_str(f"{so_far}; this one", refresh=False)
            run.advance(args.num_steps * args.num_envs, episodes)
            metrics |= swarm.metrics()
            run.log(metrics | {"charts/learning_rate": optimizer.param_groups[0]["lr"]})
        swarm.link.leave()
        return run.finish(**swarm.result())


# ---- The algorithm ends here. The rest keeps the run directory and reads the command line. ----
#
# It needs only `Args` with its run settings, `PRESETS`, `make_envs`, `Agent`, `evaluate`,
# `network_dtype`, the batch sizes for a name, and the parts named "agent" and "envs".

FORMAT = 4  # of the run directory
SOURCE = Path(__file__).read_bytes()  # as imported: people go on editing while it runs
STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]
# A run may be someone else's. So no file gives the first of these, and only a resume the second.
ONLY_GIVEN = {"resume", "auto_resume", "evaluate", "config", "run_dir", "device", "initial_peers"}
PRIVATE = {"log_dir", "exp_name", "max_minutes", "capture_video"}
PRIVATE |= {"track", "wandb_project_name", "wandb_entity"}
PRIVATE |= {"host_maddrs", "announce_maddrs", "client_mode"}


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
    name = args.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with user_error(
        f"--device {name} does not work; use --device cpu or see the README", Exception
    ):
        torch.ones(1, device=name).add(1).item()  # a GPU can be there, and still lack kernels
    return torch.device(name)


def describe_machine(args: Args, device: torch.device) -> dict[str, Any]:
    precision = str(network_dtype(args, device)).removeprefix("torch.")
    return {"device": str(device), "precision": precision, "ranks": 1}


@contextmanager
def set_up(args: Args) -> Iterator[torch.device]:
    """Choose the device and the threads, and seed the generators. None of it outlasts the block."""
    device = choose_device(args)
    threads_before = torch.get_num_threads()
    threads = args.num_threads or min(threads_before, joblib.cpu_count())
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
        label = f"{args.exp_name}-{args.mode}-{args.num_envs}x{args.num_steps}"
        label += f"-{args.target_batch_size}"
        name = f"{task}__{label}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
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
    for package in "torch", "numpy", "gymnasium", "ale_py", "hivemind":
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
