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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, field
from datetime import datetime
from functools import cached_property, partial
from hashlib import sha256
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import IO, Annotated, Any, Literal, Self, TypedDict, get_type_hints

# Read when torch loads. Idle threads that spin for longer starve a second run on the same cores.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import gymnasium as gym
import joblib
import torch
import tyro
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import Field, Json, JsonValue, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.atari import MAX_GRID, find_rom, make_atari_envs
from common.layers import layer_init
from environments import adapters
from environments.adapters import Envs, Episode, Outcome, derive_seeds
from swarm import Link, Plan, Refusal, State, Status, allocate_state, gradient_of

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Keywords = dict[str, JsonValue] | Json[dict[str, JsonValue]]
Addresses = Annotated[tuple[str, ...], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    # Everyday:
    env_id: str = "ALE/Breakout-v5"  # an Atari game, or any Gymnasium id with images and buttons
    total_timesteps: Count = 10_000_000  # the most that this peer plays; see --swarm-timesteps
    preset: str | None = None  # a group of settings: quick, fast, eight-epochs or large-batch
    seed: Whole = 1  # of the weights, the sampling and the environments
    run_dir: Path | None = None  # this run's directory, in place of a new one under --log-dir
    resume: Path | None = None  # go on with the run in this directory
    evaluate: Path | None = None  # train nothing: play the policy of this run
    init_from: Path | None = None  # start from the weights of this run
    capture_video: bool = False  # save an evaluation episode under videos/ in the run directory

    # Swarm:
    initial_peers: tuple[str, ...] = ()  # addresses of peers to join; with none, start a swarm
    swarm_timesteps: Count = 10_000_000  # steps of the whole run, over all peers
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

    # PPO:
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
    lambda_reach: Fraction = 0.0  # share of a reward gap for λ to span, up to --value-lambda
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: Positive = 0.1  # clip range of the probability ratio, and of the value's change
    clip_vloss: bool = True  # clip the value loss round the old value
    ent_coef: NonNegative = 0.01  # weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the value loss
    max_grad_norm: Positive | None = 0.5  # limit on the norm of the whole gradient
    target_kl: Positive | None = None  # end an update after an epoch whose KL is above this

    # Network:
    network: Literal["nature", "small"] = "nature"  # the trunk of Mnih et al. 2015, or of 2013
    normalize_obs: bool = False  # standardise each pixel by its running mean and variance
    shared_trunk: bool = True  # actor and critic share one trunk
    trunk_gain: Positive = 2**0.5  # scale of the trunk's initial weights
    policy_gain: NonNegative = 0.01  # the policy head's; small, so that play starts uniform
    value_gain: NonNegative = 1.0  # the value head's
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the trunk
    cuda_graphs: bool = False  # run the network through torch.compile, with CUDA graphs on a GPU

    # Environment:
    sticky_actions: Annotated[float, Field(ge=0, lt=1)] = 0.0  # chance that an action repeats
    clip_rewards: bool | None = None  # learn from the signs of rewards; by default only on Atari
    life_reward: float = 0.0  # added to what is learned from, when an Atari game takes a life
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
        batch = self.num_envs * self.num_steps
        if batch % self.num_minibatches or batch < 2 * self.num_minibatches:
            raise UserError(f"--num-minibatches must divide {batch} steps into parts of 2 or more")
        if self.averaging_timeout <= self.matchmaking_time:
            raise UserError("--averaging-timeout must be above --matchmaking-time")


PRESETS: dict[str, dict[str, Any]] = {
    "eight-epochs": dict(
        update_epochs=8, clip_coef=0.2, vf_coef=1.0, clip_vloss=False, adam_eps=1e-8
    ),
    "fast": dict(
        num_envs=64, num_steps=32, num_minibatches=8, learning_rate=6e-4, swarm_timesteps=5_000_000
    ),
    "quick": dict(
        network="small",
        normalize_obs=True,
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
        swarm_timesteps=499_712,  # whole rollouts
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
    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        return make_atari_envs(
            args.env_id,
            num_envs,
            sticky_actions=args.sticky_actions,
            serve=evaluation,
            video=evaluation and args.capture_video,
            num_threads=torch.get_num_threads(),
            env_kwargs=args.env_kwargs,
            env_wrappers=args.env_wrappers,
            clip_rewards=clips_rewards(args),
            life_reward=args.life_reward,
            keep_grids=not args.legacy_env,
            legacy=args.legacy_env,
            env_format=args.env_format,
        )


def clips_rewards(args: Args) -> bool:
    by_default = args.legacy_env or find_rom(args.env_id) is not None
    return by_default if args.clip_rewards is None else args.clip_rewards


# ---- Network ----


def make_trunk(shape: tuple[int, ...], args: Args) -> nn.Sequential:
    planes, width = shape[0], 256
    if max(shape[1:]) <= MAX_GRID:  # a grid of codes: look at each cell with its neighbours
        convolutions = [nn.Conv2d(planes, 16, 3, padding=1), nn.Conv2d(16, 32, 3, 2, padding=1)]
    elif args.network == "small":
        convolutions = [nn.Conv2d(planes, 16, 8, stride=4), nn.Conv2d(16, 32, 4, stride=2)]
    else:
        convolutions = [nn.Conv2d(planes, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2)]
        convolutions, width = [*convolutions, nn.Conv2d(64, 64, 3)], 512
    trunk = nn.Sequential()
    for convolution in convolutions:
        trunk.extend([layer_init(convolution, args.trunk_gain), nn.ReLU(inplace=True)])
    linear = layer_init(nn.Linear(trunk(torch.zeros(shape)).numel(), width), args.trunk_gain)
    return trunk.extend([nn.Flatten(), linear, nn.ReLU(inplace=True)])


class RunningMoments(nn.Module):
    """The mean and variance of all batches so far, each with the same weight."""

    def __init__(self, shape: tuple[int, ...], first_std: float) -> None:
        super().__init__()
        self.batches = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.full(shape, first_std**2))

    def update(self, batch: Tensor) -> None:
        mean = batch.float().mean(0)
        var = (batch - mean).square_().mean(0)
        self.batches.add_(1)
        weight, shift = 1 / self.batches, mean - self.mean
        self.mean.add_(weight * shift)
        self.var.lerp_(var + (1 - weight) * shift**2, weight)


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        shape = envs.obs_shape
        self.trunk = make_trunk(shape, args)
        self.critic_trunk = None if args.shared_trunk else make_trunk(shape, args)
        width = self.trunk(torch.zeros(2, *shape)).shape[1]
        self.actor = layer_init(nn.Linear(width, envs.num_actions), args.policy_gain)
        self.critic = layer_init(nn.Linear(width, 1), args.value_gain)

        self.sees_codes = max(shape[1:]) <= MAX_GRID
        normalizes = args.normalize_obs or self.sees_codes
        self.obs_moments = RunningMoments((1, *shape), 255.0) if normalizes else None
        self.return_moments = None if clips_rewards(args) else RunningMoments((), 1.0)
        self.device, self.mixed = device, precision(args, device) == "bfloat16"
        # Convolutions are fastest with the channels last in memory. The shapes stay as they are.
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if args.cuda_graphs:
            self.compile(mode="reduce-overhead")

    def inputs(self, obs: Tensor) -> Tensor:
        """From values of 0 to 255 to what the trunk reads. The work is in place, on a copy."""
        halved = self.mixed and not self.sees_codes  # fewer bytes to move; codes need the digits
        x = obs.to(torch.bfloat16 if halved else torch.float32, copy=True)
        if self.obs_moments is None:
            return x.div_(255)
        x.sub_(self.obs_moments.mean.to(x))  # the still background becomes zero
        if self.sees_codes:  # no clamp, which would make rare codes look alike
            return x.div_((self.obs_moments.var + 0.01).sqrt()).asinh_()
        return x.div_((self.obs_moments.var + 25).sqrt().to(x)).clamp_(-5, 5)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, 4, 84, 84): log π (batch, actions) and values (batch,)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.mixed):
            inputs = self.inputs(obs.contiguous(memory_format=torch.channels_last))
            hidden = self.trunk(inputs)
            critic_hidden = hidden if self.critic_trunk is None else self.critic_trunk(inputs)
        # The heads stay in float32: bfloat16's three digits would blur a ratio clipped at 1 ± 0.1.
        logits, values = self.actor(hidden.float()), self.critic(critic_hidden.float())
        return logits.log_softmax(-1), values.squeeze(-1)

    @torch.no_grad()
    def act(self, obs: Array | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sampled actions, log π and values."""
        log_pi, values = self(torch.as_tensor(obs, device=self.device))
        gumbel_noise = -(-torch.rand_like(log_pi).log()).log()  # its argmax is a sample of π
        return (log_pi + gumbel_noise).argmax(-1), log_pi, values

    def values(self, obs: Array) -> Tensor:
        return self.act(obs)[2]


# ---- Buffer ----


class Rollout:
    """One rollout, on the agent's device. Every field is (steps, envs, ...)."""

    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        size = args.num_steps, args.num_envs
        planes, *image = envs.obs_shape  # the planes come last in memory, as the trunk wants them
        with device, user_error("no room for the rollout; lower --num-steps", RuntimeError):
            self.obs = torch.zeros(*size, *image, planes, dtype=torch.uint8).movedim(-1, 2)
            self.actions = torch.zeros(size, dtype=torch.long)
            self.log_pi = torch.zeros(*size, envs.num_actions)
            self.values, self.next_values = torch.zeros(size), torch.zeros(size)
            self.rewards, self.ended = torch.zeros(size), torch.zeros(size, dtype=torch.bool)
            self.advantages, self.returns = torch.zeros(size), torch.zeros(size)

    def minibatch(self, indices: Tensor) -> SimpleNamespace:
        """The chosen steps of every field, counted through steps and environments."""
        fields = vars(self) | {"obs": self.obs.movedim(2, -1)}  # in memory's order, to copy fast
        rows = {name: x.flatten(0, 1).index_select(0, indices) for name, x in fields.items()}
        return SimpleNamespace(**rows | {"obs": rows["obs"].movedim(-1, 1)})


# ---- The mathematics ----


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016, eq. 16). All shapes are (steps, envs).

    `next_values` is zero after a terminal state, and the value of the last observation after a
    time limit: running out of time says nothing about how good the state was.
    """
    advantages, decay = rewards + gamma * next_values - values, gamma * lam * ~ended
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def ppo_loss(agent: Agent, batch: SimpleNamespace, args: Args) -> dict[str, Tensor]:
    """The "loss" of a minibatch (Schulman et al. 2017, eq. 7 and 9), among metrics to log."""
    log_pi, values = agent(batch.obs)
    log_ratio = (log_pi - batch.log_pi).gather(1, batch.actions[:, None]).squeeze(1)
    ratio, advantages = log_ratio.exp(), batch.advantages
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
    envs: Envs, obs: Array, agent: Agent, rollout: Rollout
) -> tuple[Array, list[Episode]]:
    """Play on from `obs` to fill the rollout. Returns the next `obs` and the finished games."""
    episodes = []
    rollout.next_values.zero_()
    for t in range(len(rollout.obs)):
        rollout.obs[t] = torch.as_tensor(obs, device=agent.device)
        rollout.actions[t], rollout.log_pi[t], rollout.values[t] = agent.act(rollout.obs[t])
        obs, rewards, terminated, truncated, info = envs.step(rollout.actions[t].cpu().numpy())
        rollout.rewards[t] = torch.as_tensor(rewards)
        rollout.ended[t] = torch.as_tensor(terminated | truncated)
        if timed_out := (truncated & ~terminated).nonzero()[0].tolist():  # `obs` is a new game's
            rollout.next_values[t, timed_out] = agent.values(info["next_obs"][timed_out])
        episodes += info["episodes"]

    following = torch.vstack([rollout.values[1:], agent.values(obs)])
    rollout.next_values = torch.where(rollout.ended, rollout.next_values, following)
    return obs, episodes


def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages for the policy, and the returns for the critic."""
    rewards, moments = rollout.rewards, agent.return_moments
    if moments is not None:  # unclipped rewards are scaled, or the critic's errors drown the policy
        zeros = torch.zeros_like(rewards)
        moments.update(compute_gae(rewards, zeros, zeros, rollout.ended, args.gamma, 1).flatten())
        rewards = rewards / (moments.var + moments.mean**2).sqrt().clamp(min=1)
    gae = partial(compute_gae, rewards, rollout.values, rollout.next_values, rollout.ended)
    value_lambda = args.gae_lambda if args.value_lambda is None else args.value_lambda
    lam, density = args.gae_lambda, rewards.count_nonzero().item() / rewards.numel()
    if args.lambda_reach:  # λ looks 1 / (1 - λ) steps ahead, and rewards are 1 / density apart
        lam = max(lam, min(1 - density / args.lambda_reach, value_lambda))
    return gae(args.gamma, lam), rollout.values + gae(args.gamma, value_lambda)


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
    for _ in range(args.update_epochs if args.mode == "local" else 1):
        order = torch.randperm(rollout.values.numel(), device=agent.device)
        batches = map(rollout.minibatch, order.chunk(args.num_minibatches))
        epoch = [gradient_step(agent, optimizer, batch, args) for batch in batches]
        metrics = {name: torch.stack([step[name] for step in epoch]) for name in epoch[0]}
        if args.target_kl is not None and metrics["approx_kl"].mean() > args.target_kl:
            break
    if agent.obs_moments is not None:  # only now, so that the update saw what the policy saw
        agent.obs_moments.update(rollout.obs[::4].flatten(0, 1))  # these stacks hold each frame
    metrics |= {"kl_min": metrics["kl_min"].min(), "kl_max": metrics["kl_max"].max()}
    unexplained = (rollout.returns - rollout.values).var() / rollout.returns.var()
    metrics["explained_variance"] = 1 - unexplained
    return {f"losses/{name}": value.mean().item() for name, value in metrics.items()}


def set_learning_rate(optimizer: Optimizer, args: Args, step: int) -> None:
    fraction_remaining = 1 - step / args.swarm_timesteps if args.anneal_lr else 1
    for group in optimizer.param_groups:
        if "lr_ratio" in group:  # to --learning-rate; `Run` sets it, unless it has a scheduler
            group["lr"] = group["lr_ratio"] * args.learning_rate * fraction_remaining


def evaluate(agent: Agent, envs: Envs, args: Args, directory: Path | None = None) -> list[Outcome]:
    """Whole games with sampled actions, in an emulator of their own. Training is not disturbed."""
    with examination(envs, args, directory) as exam:
        for obs in exam.episodes():
            while exam.playing:
                obs = exam.step(agent.act(obs)[0].cpu())
    return exam.outcomes


# ---- The swarm ----


class Swarm:
    """This peer's part in the collaboration.

    Once the peers have played `target_batch_size` steps between them, they meet for a round of
    averaging, and the next epoch starts.
    """

    def __init__(self, agent: Agent, optimizer: Optimizer, args: Args) -> None:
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
        saved = load_checkpoint(args.resume / "checkpoint.pt").get("swarm") if args.resume else None
        self.link = Link(args, self.named_tensors(), shared_settings(args), saved, notify)
        self.close = self.link.close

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
        self.args, arrived, is_in_step = args, time.monotonic(), True
        self.samples += args.num_steps * args.num_envs
        self.pace = arrived - self.announced
        while not stopped():
            others = self.link.others()
            if any(peer.epoch > self.epoch for peer in others):
                is_in_step = self.catch_up(max(others).epoch)
                break
            samples = self.samples + sum(p.samples for p in others if p.epoch == self.epoch)
            if samples < min(args.target_batch_size, args.swarm_timesteps - self.step):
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
            if group := self.link.average(further + self.statistics, own):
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
        beta = 1 - self.link.peers**-self.args.peer_power if self.args.mode == "local" else 0
        for velocity, start, p in zip(self.velocity, self.start, self.weights, strict=True):
            velocity.mul_(beta).add_(p.data - start.to(p))
        return [p.data + beta * v for p, v in zip(self.weights, self.velocity, strict=True)]

    def catch_up(self, epoch: int) -> bool:
        """Fetch the state after a missed round. The others wait, or it might never catch up."""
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
        samples = self.samples + playing * self.args.num_steps * self.args.num_envs
        due = time.time() + self.pace if playing else 0.0
        status = Status(self.epoch, self.step, samples, due, self.link.addresses)
        self.link.announce(status if counts else None, lifetime=10 + playing * 2 * self.pace)
        self.announced = time.monotonic()

    def metrics(self) -> dict[str, float]:
        link = {"swarm/peers": self.link.peers, "swarm/failed_rounds": self.link.failed_rounds}
        return link | {"swarm/epoch": self.epoch, "swarm/steps": self.step} | self.last_round

    def result(self) -> dict[str, float]:
        own = dict(swarm_epoch=self.epoch, swarm_steps=self.step, averaging_seconds=self.waited)
        return own | {"max_peers": self.link.max_peers, "failed_rounds": self.link.failed_rounds}

    def state_dict(self) -> dict[str, Any]:
        gradients = {i: p.grad for i, p in enumerate(self.weights) if self.args.mode == "gradients"}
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
    args, device = set_up(args)
    with closing(make_envs(args, args.num_envs)) as envs:
        agent, rollout = Agent(envs, args, device), Rollout(envs, args, device)
        if args.init_from and not args.resume:
            load_agent(args.init_from, agent, envs, args)
        adam: Any = dict(betas=(0.9, args.adam_beta2), weight_decay=args.weight_decay, fused=True)
        optimizer = AdamW(agent.parameters(), args.learning_rate, eps=args.adam_eps, **adam)

        with (
            user_error("this peer cannot take part", Refusal),
            closing(Swarm(agent, optimizer, args)) as swarm,
            labelled(Run(args, envs=envs, agent=agent, optimizer=optimizer, swarm=swarm)) as run,
        ):
            swarm.join()
            purpose = f"training from {run.step}{swarm.link.name}"  # peers may share a --seed
            seed_everything(args.seed, purpose)
            obs, _ = envs.reset(seed=derive_seeds(args.seed, purpose, args.num_envs))
            while swarm.step < args.swarm_timesteps and run.continues():
                set_learning_rate(optimizer, args, swarm.step)
                obs, episodes = collect_rollout(envs, obs, agent, rollout)
                rollout.advantages, rollout.returns = estimate_advantages(agent, rollout, args)
                metrics = update_agent(agent, optimizer, rollout, args)
                swarm.contribute(args, stopped=lambda: run.signal)
                so_far = f"swarm at {swarm.step}/{args.swarm_timesteps}, peers {swarm.link.peers}"
                run.bar.set_description_str(f"{so_far}; this one", refresh=False)
                run.advance(args.num_steps * args.num_envs, episodes)
                run.log(metrics | swarm.metrics())
            swarm.link.leave()
            return run.finish(lambda: evaluate(agent, envs, args, run.dir), **swarm.result())


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----

SMALL_NETWORK, USEFUL_THREADS = False, 1024  # what --device auto and --num-threads go by
WITH_WEIGHTS = "network", "normalize_obs", "shared_trunk", "clip_rewards"  # --init-from takes these


def load_agent(directory: Path, agent: Agent, envs: Envs, args: Args) -> int:
    """Load the policy that a saved run plays, and return the run's steps."""
    return int(load_checkpoint(directory / "checkpoint.pt", agent=agent, envs=envs)["global_step"])


def shared_settings(args: Args) -> dict[str, Any]:
    """Those on which all peers must agree."""
    names = ["env_kwargs", "env_wrappers", "env_format", "legacy_env", "sticky_actions", "gamma"]
    names += "life_reward", "shared_trunk"
    names += "mode", "swarm_timesteps", "target_batch_size", "averaging_compression"
    game = {"env_id": find_rom(args.env_id) or args.env_id, "clip_rewards": clips_rewards(args)}
    return game | {name: getattr(args, name) for name in names}


def labelled(run: "Run") -> "Run":
    """Add the mode and the batch sizes to the default name of its directory."""
    if not ((args := run.args).resume or args.run_dir):
        name, seed, started = run.dir.name.rsplit("__", 2)
        label = f"{args.mode}-{args.num_envs}x{args.num_steps}-{args.target_batch_size}"
        run.dir = run.dir.with_name(f"{name}-{label}__{seed}__{started}")
    return run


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
