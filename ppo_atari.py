"""Proximal policy optimisation (PPO) on Atari.

    python ppo_atari.py --env-id Pong --preset quick    # a small network, 500k steps
    python ppo_atari.py --seed 1                        # Breakout, 10M steps
    python ppo_atari.py --evaluate runs/NAME --capture-video

PPO is from Schulman et al. 2017 (arXiv:1707.06347), its advantages from Schulman et al. 2016
(arXiv:1506.02438), and the network from Mnih et al. 2015.

The defaults are those behind the usual published scores, and depart from the paper: 4 epochs and
not 3, a clip range that is not annealed, normalised advantages, clipped gradients, and a value loss
that is clipped and weighs less. A time limit is bootstrapped and not taken for the end of the game.
"""

import argparse
import copy
import ctypes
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
import warnings
from collections import deque
from collections.abc import Callable, Iterator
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
from typing import IO, Annotated, Any, Literal, Self, get_args, get_type_hints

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
from annotated_types import Ge, Gt, Le, Lt
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.atari import MAX_GRID, OBS_SHAPE, find_rom, make_atari_envs
from common.layers import layer_init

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


@dataclass(frozen=True)
class Args:
    env_id: str = "ALE/Breakout-v5"
    """an Atari game, or any Gymnasium id with image observations and discrete actions"""
    sticky_actions: Annotated[float, Ge(0), Lt(1), "from 0 to under 1"] = 0.0
    """chance that the game repeats the previous action; off even for v5 ids, which have 0.25"""
    total_timesteps: Count = 10_000_000
    """environment steps over all environments, rounded up to whole rollouts"""
    num_envs: Size = 8
    """games played side by side"""
    num_steps: Count = 128
    """steps of each game in a rollout"""
    update_epochs: Count = 4
    """passes over each rollout"""
    num_minibatches: Count = 4
    """gradient steps in each pass"""
    learning_rate: Positive = 2.5e-4
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly, to zero at the last step"""
    adam_eps: Positive = 1e-5
    """Adam's epsilon"""
    gamma: Fraction = 0.99
    """discount factor"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda: 0 gives one-step errors, 1 gives whole returns"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    clip_coef: Positive = 0.1
    """clip range of the probability ratio, and of the value's change"""
    clip_vloss: bool = True
    """clip the value loss round the old value"""
    ent_coef: NonNegative = 0.01
    """weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    max_grad_norm: Positive | None = 0.5
    """limit on the norm of the whole gradient"""
    target_kl: Positive | None = None
    """end an update after an epoch whose approximate KL is above this"""
    shared_trunk: bool = True
    """actor and critic share one convolutional trunk"""
    trunk_gain: Positive = 2**0.5
    """scale of the trunk's initial weights"""
    policy_gain: NonNegative = 0.01
    """scale of the policy head's initial weights; small, so that play starts uniform"""
    value_gain: NonNegative = 1.0
    """scale of the value head's initial weights"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """arithmetic of the trunk; auto is bfloat16 on a CPU that has it, otherwise float32"""
    cuda_graphs: bool = True
    """on a GPU, replay acting and updating as CUDA graphs; turn off to debug"""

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

    network: Literal["nature", "small"] = "nature"
    """the trunk of Mnih et al. 2015, or that of 2013, which takes a third of the arithmetic"""
    normalize_obs: bool = False
    """standardise each pixel by its running mean and variance, as a grid's codes always are"""
    clip_rewards: tyro.conf.DisallowNone[bool | None] = None
    """the learner sees the signs of rewards; by default only on Atari, and others are scaled"""

    def __post_init__(self) -> None:
        check_settings(self)
        batch = self.num_envs * self.num_steps
        rule = f"a divisor of --num-envs x --num-steps ({batch}) that leaves 2 or more steps each"
        require(self, "num_minibatches", rule, lambda x: batch % x == 0 and batch // x >= 2)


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
        update_epochs=3,
        learning_rate=7e-4,
        gae_lambda=0.97,
        clip_coef=0.2,
        clip_vloss=False,
        vf_coef=2.0,
        total_timesteps=499_712,  # whole rollouts
    ),
}


# ---- Environments ----


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        return make_atari_envs(
            args.env_id,
            num_envs,
            sticky_actions=args.sticky_actions,
            serve=evaluation,
            video=evaluation and args.capture_video,
            num_threads=args.num_threads or joblib.cpu_count(),
            env_kwargs=args.env_kwargs,
            env_wrappers=args.env_wrappers,
            clip_rewards=clips_rewards(args),
            keep_grids=not args.legacy_env,
            legacy=args.legacy_env,
        )


def clips_rewards(args: Args) -> bool:
    by_default = args.legacy_env or find_rom(args.env_id) is not None
    return by_default if args.clip_rewards is None else args.clip_rewards


# ---- Network ----


def nature_cnn(gain: float, planes: int = 4) -> nn.Sequential:
    return nn.Sequential(
        layer_init(nn.Conv2d(planes, 32, kernel_size=8, stride=4), gain),
        nn.ReLU(inplace=True),
        layer_init(nn.Conv2d(32, 64, kernel_size=4, stride=2), gain),
        nn.ReLU(inplace=True),
        layer_init(nn.Conv2d(64, 64, kernel_size=3, stride=1), gain),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        layer_init(nn.Linear(64 * 7 * 7, 512), gain),
        nn.ReLU(inplace=True),
    )


def make_trunk(shape: tuple[int, ...], args: Args) -> nn.Sequential:
    planes, height, width = shape
    if max(height, width) <= MAX_GRID:  # a grid of codes: look at each cell with its neighbours
        first = nn.Conv2d(planes, 16, kernel_size=3, padding=1)
        second = nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1)
        cells = math.ceil(height / 2) * math.ceil(width / 2)
    elif args.network == "small":
        first = nn.Conv2d(planes, 16, kernel_size=8, stride=4)
        second = nn.Conv2d(16, 32, kernel_size=4, stride=2)
        cells = 9 * 9
    else:
        return nature_cnn(args.trunk_gain, planes)
    return nn.Sequential(
        layer_init(first, args.trunk_gain),
        nn.ReLU(inplace=True),
        layer_init(second, args.trunk_gain),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        layer_init(nn.Linear(32 * cells, 256), args.trunk_gain),
        nn.ReLU(inplace=True),
    )


class RunningMoments(nn.Module):
    """The mean and variance of all batches so far, each with the same weight."""

    def __init__(self, shape: tuple[int, ...], first_std: float) -> None:
        super().__init__()
        self.batches = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.full(shape, first_std**2))

    def update(self, batch: Tensor) -> None:
        var, mean = torch.var_mean(batch.float(), dim=0, correction=0)
        self.batches.add_(1)
        weight, shift = 1 / self.batches, mean - self.mean
        self.mean.add_(weight * shift)
        self.var.lerp_(var + (1 - weight) * shift**2, weight)


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        shape = envs.single_observation_space.shape or OBS_SHAPE
        self.num_actions = spaces.flatdim(envs.single_action_space)
        self.trunk = make_trunk(shape, args)
        self.critic_trunk = None if args.shared_trunk else make_trunk(shape, args)
        width = self.trunk(torch.zeros(2, *shape)).shape[1]
        self.actor = layer_init(nn.Linear(width, self.num_actions), args.policy_gain)
        self.critic = layer_init(nn.Linear(width, 1), args.value_gain)

        self.sees_codes = max(shape[1:]) <= MAX_GRID
        normalizes = args.normalize_obs or self.sees_codes
        self.obs_moments = RunningMoments((1, *shape), 255.0) if normalizes else None
        self.return_moments = None if clips_rewards(args) else RunningMoments((), 1.0)
        self.mixed = use_bfloat16(args.precision, device)  # mixed precision
        # Convolutions are fastest with the channels last in memory. The shapes stay as they are.
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def inputs(self, obs: Tensor) -> Tensor:
        """From values of 0 to 255 to what the trunk reads. The work is in place, on a copy."""
        if self.obs_moments is None:
            return obs.to(torch.bfloat16 if self.mixed else torch.float32, copy=True).div_(255)
        # The still background becomes zero, and what moves becomes large.
        centred = obs.to(torch.float32, copy=True).sub_(self.obs_moments.mean)
        if self.sees_codes:  # no clamp, which would make rare codes look alike
            return centred.div_((self.obs_moments.var + 0.01).sqrt()).asinh_()
        return centred.div_((self.obs_moments.var + 25).sqrt()).clamp_(-5, 5)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, 4, 84, 84): log π (batch, actions) and values (batch,)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.mixed, cache_enabled=False):
            inputs = self.inputs(obs)
            hidden = self.trunk(inputs)
            critic_hidden = hidden if self.critic_trunk is None else self.critic_trunk(inputs)
        # The heads stay in float32: bfloat16's three digits would blur a ratio clipped at 1 ± 0.1.
        logits, values = self.actor(hidden.float()), self.critic(critic_hidden.float())
        return logits.log_softmax(-1), values.squeeze(-1)

    @torch.no_grad()
    def act(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sampled actions, log π and values."""
        log_pi, values = self(obs)
        # The Gumbel-max trick. torch.distributions checks its input, which no CUDA graph can do.
        actions = (log_pi - torch.empty_like(log_pi).exponential_().log()).argmax(-1)
        return actions, log_pi, values

    @torch.no_grad()
    def values(self, obs: Array) -> Array:
        values: Tensor = self(torch.as_tensor(obs, device=next(self.parameters()).device))[1]
        return values.cpu().numpy()


# ---- Buffer ----


class Rollout:
    """One rollout. Shapes start with (steps, envs); what the network reads is on its device."""

    def __init__(
        self, steps: int, envs: int, num_actions: int, device: torch.device, space: Any = None
    ) -> None:
        example = torch.as_tensor(space.low if space else np.zeros(OBS_SHAPE, np.uint8))
        zeros = partial(torch.zeros, device=device)
        with user_error("no room for the rollout; lower --num-steps or --num-envs", RuntimeError):
            # With the channels last: reordered once here, not again in every epoch.
            self.pixels = zeros(steps, envs, *example.movedim(0, -1).shape, dtype=example.dtype)
        self.obs = self.pixels.movedim(-1, -3)
        self.actions = zeros(steps, envs, dtype=torch.long)
        self.log_pi = zeros(steps, envs, num_actions)
        self.values = zeros(steps, envs)
        self.advantages = zeros(steps, envs)
        self.returns: Tensor | None = None  # the critic's targets, once they are estimated
        self.rewards = np.zeros((steps, envs), dtype=np.float32)
        self.next_values = np.zeros((steps, envs), dtype=np.float32)
        self.ended = np.zeros((steps, envs), dtype=bool)

    def minibatch(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Observations, actions, log π, values and advantages of the chosen steps."""
        obs = pick(self.obs.movedim(-3, -1), indices).movedim(-1, -3)
        others = self.actions, self.log_pi, self.values, self.advantages
        return obs, *(pick(tensor, indices) for tensor in others)


def pick(tensor: Tensor, indices: Tensor) -> Tensor:
    """Rows of a (steps, envs, ...) tensor, counted through steps and environments."""
    return tensor.flatten(0, 1).index_select(0, indices)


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


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Minus the clipped surrogate objective (Schulman et al. 2017, eq. 7)."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def clipped_value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None
) -> Tensor:
    """Half the mean squared error. With `clip`, moving further from the old value earns nothing."""
    error = (values - returns).square()
    if clip is not None:
        clipped = old_values + (values - old_values).clamp(-clip, clip)
        error = torch.max(error, (clipped - returns).square())
    return 0.5 * error.mean()


def ppo_loss(
    log_pi: Tensor,
    values: Tensor,
    actions: Tensor,
    old_log_pi: Tensor,
    old_values: Tensor,
    advantages: Tensor,
    args: Args,
    returns: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of a minibatch (Schulman et al. 2017, eq. 9), and metrics to log.

    The two log π are (batch, actions), and the rest (batch,).
    """
    if returns is None:
        returns = old_values + advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_ratio = (log_pi - old_log_pi).gather(1, actions[:, None]).squeeze(1)
    ratio = log_ratio.exp()

    policy_loss = clipped_policy_loss(ratio, advantages, args.clip_coef)
    value_clip = args.clip_coef if args.clip_vloss else None
    value_loss = clipped_value_loss(values, old_values, returns, value_clip)
    entropy = -(log_pi.exp() * log_pi).sum(1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy

    kl = (old_log_pi.exp() * (old_log_pi - log_pi)).sum(1)
    return loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl_mean": kl.mean(),
        "kl_min": kl.min(),
        "kl_max": kl.max(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
        "ratio_deviation": (ratio - 1).abs().mean(),
    }


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return float(1 - (returns - values).var() / returns.var()) if returns.var() > 0 else 0.0


# ---- Collect, update, evaluate ----


def collect_rollout(
    envs: Envs, obs: Array, agent: Agent, rollout: Rollout, args: Args
) -> tuple[Array, list[Episode]]:
    """Play on from `obs` to fill the rollout. Returns the next `obs` and the finished games."""
    act, episodes = graphed(agent.act, args, rollout.obs.device), []
    rollout.next_values.fill(0)
    for t in range(args.num_steps):
        rollout.obs[t] = torch.as_tensor(obs, device=rollout.obs.device)
        rollout.actions[t], rollout.log_pi[t], rollout.values[t] = act(rollout.obs[t])
        obs, rewards, terminated, truncated, info = envs.step(rollout.actions[t].cpu().numpy())
        rollout.rewards[t], rollout.ended[t] = rewards, terminated | truncated
        timed_out = truncated & ~terminated
        if timed_out.any():  # `obs` already shows the next game
            rollout.next_values[t, timed_out] = agent.values(np.stack(info["final_obs"][timed_out]))
        episodes += finished_episodes(info, t * args.num_envs)

    following = np.vstack([rollout.values[1:].cpu().numpy(), agent.values(obs)])
    rollout.next_values[~rollout.ended] = following[~rollout.ended]
    return obs, episodes


def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages for the policy, and the returns for the critic. Both are (steps, envs)."""
    rewards, values = rollout.rewards, rollout.values.cpu().numpy()
    if agent.return_moments is not None:
        rewards = rewards / reward_scale(agent.return_moments, rollout, args.gamma)
    gae = compute_gae(
        rewards, values, rollout.next_values, rollout.ended, args.gamma, args.gae_lambda
    )
    advantages = torch.as_tensor(gae, device=rollout.values.device)
    return advantages, rollout.values + advantages


def reward_scale(moments: RunningMoments, rollout: Rollout, gamma: float) -> float:
    """The usual size of a return, if over 1. Large errors of the critic would drown the policy."""
    nothing = np.zeros_like(rollout.rewards)
    returns = compute_gae(rollout.rewards, nothing, nothing, rollout.ended, gamma, lam=1)
    moments.update(torch.as_tensor(returns.ravel(), device=moments.mean.device))
    return max(1.0, math.sqrt(moments.var + moments.mean**2))


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, args: Args, indices: Tensor
) -> dict[str, Tensor]:
    """One step of the optimiser on the chosen steps of the rollout."""
    obs, actions, old_log_pi, old_values, advantages = rollout.minibatch(indices)
    returns = None if rollout.returns is None else pick(rollout.returns, indices)
    log_pi, values = agent(obs)
    loss, metrics = ppo_loss(
        log_pi, values, actions, old_log_pi, old_values, advantages, args, returns
    )
    optimizer.zero_grad()
    loss.backward()
    limit = args.max_grad_norm or math.inf
    metrics["grad_norm"] = nn.utils.clip_grad_norm_(weights_of(optimizer), limit)
    optimizer.step()
    return {name: value.detach() for name, value in (metrics | {"loss": loss}).items()}


def update_agent(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, args: Args
) -> dict[str, float]:
    """Learn from the rollout for some epochs. Returns the metrics of the last one."""
    step = graphed(gradient_step, args, rollout.obs.device, optimizer)
    for _ in range(args.update_epochs):
        order = torch.randperm(rollout.values.numel()).to(rollout.obs.device)
        minibatches = order.chunk(args.num_minibatches)
        epoch = [step(agent, optimizer, rollout, args, indices) for indices in minibatches]
        metrics = summarize(epoch, rollout)
        check_finite(loss=metrics["losses/loss"])
        if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
            break
    if agent.obs_moments is not None:  # only now, so that the update saw what the policy saw
        agent.obs_moments.update(rollout.obs[::4].flatten(0, 1))  # these stacks hold each frame
    return metrics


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
    """The score and length of whole games, with sampled actions.

    Each game has an emulator to itself. Taking the first games to finish would favour short ones.
    """
    device = next(agent.parameters()).device
    torch_seed, *seeds = derive_seeds(args.seed, "evaluation", 1 + args.eval_episodes)
    torch.manual_seed(torch_seed)
    seed_globals(args.seed, "evaluation")
    side_by_side = 16 if args.num_envs > 1 else 1  # a simulator may allow only one instance
    games: list[tuple[float, int]] = []
    for first in range(0, len(seeds), side_by_side):
        group = seeds[first : first + side_by_side]
        with (
            closing(make_envs(args, len(group), evaluation=True)) as envs,
            recording(directory if args.capture_video and first == 0 else None, fps=15) as video,
        ):
            obs, _ = envs.reset(seed=group)  # type: ignore[arg-type]
            playing = np.ones(len(group), dtype=bool)
            scores, lengths = np.zeros(len(group)), np.zeros(len(group), dtype=int)
            while playing.any() and lengths.max() < args.eval_max_steps:
                if video and playing[0]:
                    video.append_data(envs.render()[0])  # type: ignore[index]
                actions = agent.act(torch.as_tensor(obs, device=device))[0]
                obs, _, _, _, info = envs.step(actions.cpu().numpy())
                scores[playing] = info["episode"]["r"][playing]
                lengths += playing
                playing &= ~info["_episode"]
        games += zip(scores.tolist(), lengths.tolist(), strict=True)
    return games


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    args = with_saved_settings(args)
    device = set_up_torch(args)
    with closing(make_envs(args, 1)) as envs:
        agent, space = Agent(envs, args, device), envs.single_observation_space
    rollout = Rollout(args.num_steps, args.num_envs, agent.num_actions, device, space)
    optimizer = torch.optim.Adam(
        agent.parameters(),
        args.learning_rate,
        eps=args.adam_eps,
        fused=True,
        capturable=uses_graphs(args, device),
    )

    with (
        closing(make_envs(args, args.num_envs)) as envs,
        Run(args, agent=agent, optimizer=optimizer) as run,
    ):
        seeds = derive_seeds(args.seed, f"training from {run.step}", args.num_envs)
        obs, _ = envs.reset(seed=seeds)  # type: ignore[arg-type]
        while run.continues():
            learning_rate = set_learning_rate(optimizer, args, run.step)
            obs, episodes = collect_rollout(envs, obs, agent, rollout, args)
            rollout.advantages, rollout.returns = estimate_advantages(agent, rollout, args)
            metrics = update_agent(agent, optimizer, rollout, args)
            run.advance(args.num_steps * args.num_envs, episodes)
            run.log(metrics | {"charts/learning_rate": learning_rate})
        envs.close()  # before the evaluation opens its own
        return run.finish(lambda: evaluate(agent, args, run.dir))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----

Stage = Callable[[Tensor], Any]  # a tensor in, tensors out: a CUDA graph can capture it


def uses_graphs(args: Args, device: torch.device) -> bool:
    return args.cuda_graphs and device.type == "cuda"


def graphed(
    function: Callable[..., Any],
    args: Args,
    device: torch.device,
    optimizer: torch.optim.Optimizer | None = None,
) -> Callable[..., Any]:
    """On a GPU, `function` as a CUDA graph whose input is the last argument. Elsewhere, as it is.

    A graph serves one rollout or one update. The next is captured anew, so it has whatever has
    changed in between: a setting, a rate, a frozen layer, a tensor that was replaced.
    """
    if not uses_graphs(args, device):
        return function
    if optimizer and not all(group.get("capturable") for group in optimizer.param_groups):
        warnings.warn("the optimiser is not capturable: updating without CUDA graphs", stacklevel=2)
        return function
    graph = CudaGraph(function, warm_up=1)

    def call(*arguments: Any) -> Any:
        graph.stage = partial(function, *arguments[:-1])
        return graph(arguments[-1])

    return call


class CudaGraph:
    """Replays a stage's GPU kernels in one launch, since launching them costs more than they do.

    The first calls run the stage itself. They are the warm-up that capture needs and also real
    steps of training, so nothing has to be undone. A replay runs no Python: numbers stay as they
    were at the capture, and the stage cannot branch on a tensor or print one.
    """

    def __init__(self, stage: Stage, warm_up: int = 3) -> None:
        self.stage, self.warm_up, self.calls = stage, warm_up, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, batch: Tensor) -> Any:
        self.calls += 1
        if self.calls <= self.warm_up:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")  # it will be captured
                output = self.stage(batch)
            torch.cuda.synchronize()
            return output
        if self.calls == self.warm_up + 1:
            self.input = batch.clone()
            with torch.cuda.graph(self.graph, stream=self.stream):  # records, and runs nothing
                self.output = self.stage(self.input)
        self.input.copy_(batch)
        self.graph.replay()
        if isinstance(self.output, dict):  # copies, because the next replay overwrites them
            return {name: tensor.clone() for name, tensor in self.output.items()}
        return tuple(tensor.clone() for tensor in self.output)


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
        with closing(make_envs(args, 1, evaluation=True)) as envs, user_error(advice, Exception):
            envs.reset(seed=0)
            envs.render()
    torch.manual_seed(args.seed)
    seed_globals(args.seed, "set-up")
    return torch.device(name)


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


def finished_episodes(info: dict[str, Any], step: int) -> list[Episode]:
    """The episodes that a vector step ended. Each gets a step of its own, counted from `step`,
    because TensorBoard shows only one point a step."""
    ended = np.flatnonzero(info.get("_episode", ())).tolist()
    return [(step + i + 1, float(info["episode"]["r"][i]), info["episode"]["l"][i]) for i in ended]


def summarize(epoch: list[dict[str, Tensor]], rollout: Rollout) -> dict[str, float]:
    """One value for each metric of an epoch's minibatches."""
    metrics = {}
    for name in epoch[0]:
        combine: Any = {"kl_min": torch.min, "kl_max": torch.max}.get(name, torch.mean)
        metrics[f"losses/{name}"] = float(combine(torch.stack([step[name] for step in epoch])))
    returns = rollout.values + rollout.advantages if rollout.returns is None else rollout.returns
    return metrics | {"losses/explained_variance": explained_variance(rollout.values, returns)}


def weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weights for group in optimizer.param_groups for weights in group["params"]]


def check_finite(**values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise FloatingPointError(f"non-finite {name}")


# ---- Saved policies ----


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    device = set_up_torch(args)
    with closing(make_envs(args, 1)) as envs:
        agent = Agent(envs, args, device)
    step = load_checkpoint(directory / "checkpoint.pt", agent=agent)["global_step"]
    note_changes(directory, args)
    return make_result(step, evaluate(agent, args, directory))


class SavedPolicy(nn.Module):
    """A run's policy, for `plainrl export`: from observations to sampled actions and log π."""

    expects = "uint8 (batch, planes, height, width): the last four frames, oldest first"

    def __init__(self, directory: Path, args: Args) -> None:
        super().__init__()
        with closing(make_envs(args, 1)) as envs:
            self.agent = Agent(envs, replace(args, precision="float32"), torch.device("cpu"))
        load_checkpoint(directory / "checkpoint.pt", agent=self.agent)
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self.example = torch.as_tensor(np.stack([self.observation_space.sample()] * 2))

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.agent.act(obs)[:2]


def saved_policy(directory: Path, args: Args) -> nn.Module:
    return SavedPolicy(directory, args).eval()


# ---- Earlier names, which `train` does not call ----


def collect(
    envs: Envs, obs: Array, agent: Agent, act: Stage, rollout: Rollout, args: Args
) -> tuple[Array, list[Episode]]:
    """`collect_rollout` with `act` in place of the agent's, and then the advantages."""
    if rollout.obs.shape[2:] != obs.shape[1:]:
        sizes = args.num_steps, args.num_envs, agent.num_actions
        fitting = Rollout(*sizes, rollout.obs.device, envs.single_observation_space)
        rollout.pixels, rollout.obs = fitting.pixels, fitting.obs
    elif agent.obs_moments is not None and rollout.log_pi.any():  # the last rollout's turn
        agent.obs_moments.update(rollout.obs[::4].flatten(0, 1))
    player: Any = SimpleNamespace(act=act, values=agent.values)
    played = collect_rollout(envs, obs, player, rollout, replace(args, cuda_graphs=False))
    rollout.advantages.copy_(estimate_advantages(agent, rollout, args)[0])
    return played


def update(learn: Stage, rollout: Rollout, args: Args) -> dict[str, float]:
    """The epochs of `update_agent`, with `learn(indices)` as the gradient step."""
    for _ in range(args.update_epochs):
        order = torch.randperm(rollout.values.numel()).to(rollout.obs.device)
        metrics = summarize([learn(part) for part in order.chunk(args.num_minibatches)], rollout)
        if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
            break
    return metrics


# ---- What the bookkeeping needs to know of this script ----

PACKAGES = ("torch", "numpy", "gymnasium", "ale-py")  # whose versions the result gives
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
