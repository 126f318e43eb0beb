"""PPO on Atari, trained together by peers that come and go, with no central server.

    python ppo_atari_hivemind.py                             # starts a swarm, prints its address
    python ppo_atari_hivemind.py --initial-peers ADDRESS     # joins it
    python ppo_atari_hivemind.py --preset large-batch        # shares gradients, not weights

This is ppo_atari.py (Schulman et al. 2017, arXiv:1707.06347) plus a `Swarm`. Peers find each other
and average tensors through hivemind, as in Diskin et al. 2021 (arXiv:2106.10207).

It uses hivemind's hash table and averager, but not its optimiser, which can step on zero gradients
after a failed round and takes a half-finished round for a success. Rounds fall between rollouts, so
that the weights never change under a rollout that is being learned from.

There is no authentication: whoever can reach a peer's port can join and change the model.
"""

import argparse
import asyncio
import ctypes
import json
import logging
import math
import multiprocessing.context
import os
import platform
import re
import shlex
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import IO, Any, Literal, NamedTuple, Self, get_type_hints

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import typeguard
import tyro
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.atari import OBS_SHAPE, find_rom, make_atari_envs
from common.layers import layer_init

Array = NDArray[Any]
Envs = gym.vector.VectorEnv[Array, Array, Array]
Episode = tuple[int, float, int]  # the step on which it ended, its return, its length
Stage = Callable[[Tensor], Any]  # a tensor in, tensors out: a CUDA graph can capture it


@dataclass(frozen=True)
class Args:
    env_id: str = "ALE/Breakout-v5"
    """an Atari game, or any Gymnasium id with image observations and discrete actions"""
    sticky_actions: float = 0.0
    """chance that the game repeats the previous action; off even for v5 ids, which have 0.25"""
    total_timesteps: int = 10_000_000
    """the most environment steps that this peer contributes, rounded up to whole rollouts"""
    num_envs: int = 8
    """games played side by side"""
    num_steps: int = 128
    """steps of each game in a rollout"""
    update_epochs: int = 4
    """passes over each rollout; gradients mode makes one, as a second would find the same"""
    num_minibatches: int = 4
    """gradient steps in each pass"""
    learning_rate: float = 2.5e-4
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly, to zero at the swarm's last step"""
    adam_eps: float = 1e-5
    """Adam's epsilon"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """GAE's lambda: 0 gives one-step errors, 1 gives whole returns"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    clip_coef: float = 0.1
    """clip range of the probability ratio, and of the value's change"""
    clip_vloss: bool = True
    """clip the value loss round the old value"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the value loss"""
    max_grad_norm: float | None = 0.5
    """limit on the norm of the whole gradient"""
    target_kl: float | None = None
    """end an update after an epoch whose approximate KL is above this"""
    shared_trunk: bool = True
    """actor and critic share one convolutional trunk"""
    trunk_gain: float = math.sqrt(2)
    """scale of the trunk's initial weights"""
    policy_gain: float = 0.01
    """scale of the policy head's initial weights; small, so that play starts uniform"""
    value_gain: float = 1.0
    """scale of the value head's initial weights"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """arithmetic of the trunk; auto is bfloat16 on a CPU that has it, otherwise float32"""
    cuda_graphs: bool = True
    """on a GPU, replay acting and updating as CUDA graphs; turn off to debug"""

    mode: Literal["local", "gradients"] = "local"
    """each peer makes PPO updates and rounds average the weights; or each round is one Adam step"""
    swarm_timesteps: int = 10_000_000
    """environment steps of the whole run, over all peers"""
    target_batch_size: int = 32768
    """the swarm's environment steps between rounds"""
    averaging_compression: bool = False
    """send large gradients in 8 bits, and what else can bear it in float16"""
    matchmaking_time: float = 4.0
    """seconds that a round waits for a peer that has gone quiet"""
    averaging_timeout: float = 15.0
    """seconds after which finding a group, or averaging with it, has failed"""
    run_id: str = "ppo"
    """name of the collaboration"""
    initial_peers: tuple[str, ...] = ()
    """addresses of peers to join; with none, this peer starts a swarm"""
    host_maddrs: tuple[str, ...] = ("/ip4/127.0.0.1/tcp/0",)
    """where to listen. Whoever can reach it can join and change the model: use a private network"""
    announce_maddrs: tuple[str, ...] = ()
    """addresses at which others reach this peer, if not those that it listens on"""
    client_mode: bool = False
    """behind a firewall: only connect to others, and never be connected to"""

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
        counts = "total_timesteps num_envs num_steps update_epochs num_minibatches"
        require(self, f"{counts} num_threads eval_max_steps", "at least 1", lambda x: x >= 1)
        sizes = "learning_rate adam_eps clip_coef max_grad_norm target_kl max_minutes"
        require(self, f"{sizes} trunk_gain", "above 0", lambda x: x > 0)
        weights = "ent_coef vf_coef policy_gain value_gain eval_episodes checkpoint_minutes"
        require(self, weights, "at least 0", lambda x: x >= 0)
        require(self, "gamma gae_lambda", "from 0 to 1", lambda x: 0 <= x <= 1)
        require(self, "sticky_actions", "from 0 to under 1", lambda x: 0 <= x < 1)
        require(self, "seed", "from 0 to 2**63 - 1", lambda x: 0 <= x < 2**63)
        batch = self.num_envs * self.num_steps
        rule = f"a divisor of --num-envs x --num-steps ({batch}) that leaves 2 or more steps each"
        require(self, "num_minibatches", rule, lambda x: batch % x == 0 and batch // x >= 2)
        require(self, "swarm_timesteps target_batch_size", "at least 1", lambda x: x >= 1)
        require(self, "matchmaking_time", "above 0", lambda x: x > 0)
        rule = "above --matchmaking-time"
        require(self, "averaging_timeout", rule, lambda x: x > self.matchmaking_time)
        require(self, "run_id", "letters, digits, - and _", lambda x: not re.search(r"[^\w-]", x))
        require(self, "host_maddrs", "one or more addresses", bool)


PRESETS: dict[str, dict[str, Any]] = {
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
    "eight-epochs": dict(
        update_epochs=8, clip_coef=0.2, vf_coef=1.0, clip_vloss=False, adam_eps=1e-8
    ),
    "fast": dict(
        num_envs=64, num_steps=32, num_minibatches=8, learning_rate=6e-4, swarm_timesteps=5_000_000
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
            num_threads=args.num_threads,
        )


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


def nature_cnn(gain: float) -> nn.Sequential:
    return nn.Sequential(
        layer_init(nn.Conv2d(4, 32, kernel_size=8, stride=4), gain),
        nn.ReLU(inplace=True),
        layer_init(nn.Conv2d(32, 64, kernel_size=4, stride=2), gain),
        nn.ReLU(inplace=True),
        layer_init(nn.Conv2d(64, 64, kernel_size=3, stride=1), gain),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        layer_init(nn.Linear(64 * 7 * 7, 512), gain),
        nn.ReLU(inplace=True),
    )


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        self.num_actions = gym.spaces.flatdim(envs.single_action_space)
        self.trunk = nature_cnn(args.trunk_gain)
        self.critic_trunk = None if args.shared_trunk else nature_cnn(args.trunk_gain)
        self.actor = layer_init(nn.Linear(512, self.num_actions), args.policy_gain)
        self.critic = layer_init(nn.Linear(512, 1), args.value_gain)
        self.mixed = use_bfloat16(args.precision, device)  # mixed precision
        # Convolutions are fastest with the channels last in memory. The shapes stay as they are.
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, 4, 84, 84) `uint8`: log π (batch, actions) and values (batch,)."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.mixed, cache_enabled=False):
            pixels = obs.to(torch.bfloat16 if self.mixed else torch.float32).div_(255)
            hidden = self.trunk(pixels)
            critic_hidden = self.critic_trunk(pixels) if self.critic_trunk else hidden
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


# ---- Buffer ----


class Rollout:
    """One rollout. Shapes start with (steps, envs); what the network reads is on its device."""

    def __init__(self, steps: int, envs: int, num_actions: int, device: torch.device) -> None:
        zeros = partial(torch.zeros, device=device)
        with user_error("no room for the rollout; lower --num-steps or --num-envs", RuntimeError):
            # Bytes, with the channels last: reordered once here, not again in every epoch.
            self.pixels = zeros(steps, envs, *OBS_SHAPE[1:], OBS_SHAPE[0], dtype=torch.uint8)
        self.obs = self.pixels.movedim(-1, -3)
        self.actions = zeros(steps, envs, dtype=torch.long)
        self.log_pi = zeros(steps, envs, num_actions)
        self.values = zeros(steps, envs)
        self.advantages = zeros(steps, envs)
        self.rewards = np.zeros((steps, envs), dtype=np.float32)
        self.next_values = np.zeros((steps, envs), dtype=np.float32)
        self.ended = np.zeros((steps, envs), dtype=bool)

    def minibatch(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Observations, actions, log π, values and advantages of the chosen steps."""
        fields = self.pixels, self.actions, self.log_pi, self.values, self.advantages
        pixels, *others = (field.flatten(0, 1).index_select(0, indices) for field in fields)
        return pixels.movedim(-1, -3), *others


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
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of a minibatch (Schulman et al. 2017, eq. 9), and figures to log.

    The two log π are (batch, actions), and the rest (batch,).
    """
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


def collect(
    envs: Envs, obs: Array, agent: Agent, act: Stage, rollout: Rollout, args: Args
) -> tuple[Array, list[Episode]]:
    """Play on from `obs` to fill the rollout. Returns the next `obs` and the finished games."""

    def value_of(obs: Array) -> Array:
        with torch.no_grad():
            values: Tensor = agent(torch.as_tensor(obs, device=rollout.obs.device))[1]
        return values.cpu().numpy()

    episodes = []
    rollout.next_values.fill(0)
    for t in range(args.num_steps):
        rollout.obs[t] = torch.as_tensor(obs, device=rollout.obs.device)
        rollout.actions[t], rollout.log_pi[t], rollout.values[t] = act(rollout.obs[t])
        obs, rewards, terminated, truncated, info = envs.step(rollout.actions[t].cpu().numpy())
        rollout.rewards[t], rollout.ended[t] = rewards, terminated | truncated
        if (timed_out := truncated & ~terminated).any():  # `obs` already shows the next game
            rollout.next_values[t, timed_out] = value_of(np.stack(info["final_obs"][timed_out]))
        episodes += finished_episodes(info, t * args.num_envs)

    values = rollout.values.cpu().numpy()
    np.copyto(rollout.next_values, np.vstack([values[1:], value_of(obs)]), where=~rollout.ended)
    advantages = compute_gae(
        rollout.rewards, values, rollout.next_values, rollout.ended, args.gamma, args.gae_lambda
    )
    rollout.advantages.copy_(torch.from_numpy(advantages))
    return obs, episodes


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, args: Args, indices: Tensor
) -> dict[str, Tensor]:
    """One step of Adam on the chosen steps of the rollout, or their part in the swarm's step."""
    obs, actions, old_log_pi, old_values, advantages = rollout.minibatch(indices)
    log_pi, values = agent(obs)
    loss, stats = ppo_loss(log_pi, values, actions, old_log_pi, old_values, advantages, args)
    if args.mode == "gradients":
        (loss * len(indices)).backward()  # `.grad` sums over samples until the next round
    else:
        optimizer.zero_grad()
        loss.backward()
        limit = args.max_grad_norm or math.inf
        stats["grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), limit)
        optimizer.step()
    return {name: value.detach() for name, value in stats.items()}


def update(learn: Stage, rollout: Rollout, args: Args) -> dict[str, float]:
    """Learn from the rollout for some epochs. Returns the figures of the last one."""
    for _ in range(args.update_epochs if args.mode == "local" else 1):
        order = torch.randperm(rollout.values.numel()).to(rollout.values.device)
        steps = [learn(indices) for indices in order.chunk(args.num_minibatches)]
        epoch = {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
        if args.target_kl is not None and epoch["approx_kl"].mean() > args.target_kl:
            break
    stats = {name: float(column.mean()) for name, column in epoch.items()}
    stats["kl_min"], stats["kl_max"] = float(epoch["kl_min"].min()), float(epoch["kl_max"].max())
    returns = rollout.values + rollout.advantages
    stats["explained_variance"] = explained_variance(rollout.values, returns)
    return {f"losses/{name}": value for name, value in stats.items()}


def evaluate(agent: Agent, args: Args, directory: Path) -> list[tuple[float, int]]:
    """The score and length of whole games, with sampled actions.

    Each game has an emulator to itself. Taking the first games to finish would favour short ones.
    """
    device = next(agent.parameters()).device
    torch_seed, *seeds = derive_seeds(args.seed, "evaluation", 1 + args.eval_episodes)
    torch.manual_seed(torch_seed)
    games: list[tuple[float, int]] = []
    for first in range(0, len(seeds), 16):
        group = seeds[first : first + 16]
        with (
            closing(make_envs(args, len(group), evaluation=True)) as envs,
            recording(directory if args.capture_video and first == 0 else None, fps=15) as film,
        ):
            obs, _ = envs.reset(seed=group)  # type: ignore[arg-type]
            playing = np.ones(len(group), dtype=bool)
            scores, lengths = np.zeros(len(group)), np.zeros(len(group), dtype=int)
            while playing.any() and lengths.max() < args.eval_max_steps:
                if film and playing[0]:
                    film.append_data(envs.render()[0])  # type: ignore[index]
                actions = agent.act(torch.as_tensor(obs, device=device))[0]
                obs, _, _, _, info = envs.step(actions.cpu().numpy())
                scores[playing] = info["episode"]["r"][playing]
                lengths += playing
                playing &= ~info["_episode"]
        games += zip(scores.tolist(), lengths.tolist(), strict=True)
    return games


# ---- The swarm ----


class Status(NamedTuple):
    """What a peer tells the others."""

    epoch: int
    step: int
    samples: int  # of this epoch, with the rollout that it is playing
    due: float  # when that rollout should end; 0 while it waits for the round
    addresses: list[str]


class Plan(NamedTuple):
    """What a peer brings to an averaging."""

    kind: str  # "weights" or "gradients"
    epoch: int
    peers: int
    step: int
    samples: int


class State(NamedTuple):
    """The swarm as its last round left it: what a peer needs in order to join."""

    epoch: int
    step: int
    tensors: list[Tensor]


class Swarm:
    """This peer's part in the collaboration.

    Once the peers have played `target_batch_size` steps between them, they meet for a round of
    averaging and the next epoch starts. `step` counts all peers' steps up to the last round, and
    `samples` this peer's since then.
    """

    def __init__(self, agent: Agent, optimizer: torch.optim.Optimizer, args: Args) -> None:
        self.weights, self.optimizer, self.args = list(agent.parameters()), optimizer, args
        self.epoch, self.step, self.samples, self.failed_rounds = 0, 0, 0, 0
        self.peers, self.max_peers, self.rate, self.seconds = 1, 1, 0.0, 0.0
        self.pace = 0.0  # seconds that this peer's last rollout and update took
        for p in self.weights:  # made once, then written in place, as a CUDA graph needs
            p.grad = torch.zeros_like(p)
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[p] = {"step": p.new_zeros(())} | moments
        self.link = Link(self.weights, args)
        self.close = self.link.close

    def join(self) -> None:
        """Start from the swarm's state, unless this peer is ahead and can share its own."""
        state = self.link.take_first_state()
        if state and (state.epoch >= self.epoch or self.args.client_mode):
            self.adopt(state)
        self.begin_epoch()
        self.announce(playing=True)
        if addresses := " ".join(self.link.addresses):
            tqdm.write(f"others can join with: --initial-peers {addresses}", file=sys.stderr)

    def contribute(self, stopped: Callable[[], object]) -> None:
        """Count a rollout, and return when the next can start: after a round, if one is due."""
        self.samples += self.args.num_steps * self.args.num_envs
        arrived = time.monotonic()
        self.pace = arrived - self.announced
        while not stopped():
            others = self.link.others()
            self.peers = 1 + len(others)
            self.max_peers = max(self.max_peers, self.peers)
            if any(peer.epoch > self.epoch for peer in others):
                self.catch_up(max(others))
                break
            samples = self.samples + sum(p.samples for p in others if p.epoch == self.epoch)
            if samples < min(self.args.target_batch_size, self.args.swarm_timesteps - self.step):
                break
            if any(peer.due > time.time() + self.pace for peer in others):
                break  # another rollout is better than waiting as long for a slow peer
            self.announce(playing=False)
            if all(peer.epoch == self.epoch and not peer.due for peer in others):
                self.round()
                break
            time.sleep(0.05)
        if not stopped():
            self.announce(playing=True)
        self.seconds += time.monotonic() - arrived

    def round(self) -> None:
        """End the epoch. If averaging fails, this peer ends it with what it has learned itself."""
        own = Plan("weights", self.epoch, self.peers, self.step, self.samples)
        group: list[Plan] | None = [own]
        if self.args.mode == "gradients":
            gradients = [p.grad.div_(self.samples) for p in self.weights if p.grad is not None]
            group = self.average(gradients, own._replace(kind="gradients"))
            if nn.utils.clip_grad_norm_(self.weights, self.args.max_grad_norm or math.inf) > 0:
                self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)
        if group:  # in gradients mode too, or rounding and failed rounds would part the peers
            group = self.average([p.data for p in self.weights], own)
        steps, samples = zip(*((plan.step, plan.samples) for plan in group or [own]), strict=True)
        self.rate = sum(samples) / (time.monotonic() - self.epoch_began)
        self.epoch, self.step, self.samples = self.epoch + 1, max(steps) + sum(samples), 0
        self.begin_epoch()

    def average(self, tensors: list[Tensor], plan: Plan) -> list[Plan] | None:
        """Replace the tensors with the peers' mean, weighted by samples, and return who took part.

        A failure changes no tensor, and returns None.
        """
        if not all_finite(tensors):
            raise FloatingPointError(f"non-finite {plan.kind} in epoch {self.epoch}")
        if plan.peers == 1:
            return [plan]
        try:
            means, group = self.link.average(tensors, plan)
            if not all_finite(means):
                raise ConnectionError(f"a peer sent non-finite {plan.kind}")
        except ConnectionError as error:
            self.fail(str(error))
            return None
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean)
        return group

    def catch_up(self, leader: Status) -> None:
        """After a missed round. With no state to be had, the next round brings the weights back."""
        state = self.link.download()
        if state and state.epoch >= leader.epoch:
            self.adopt(state)
        else:
            self.fail("no peer sent a usable state")
            self.epoch, self.step = leader.epoch, leader.step
        self.begin_epoch()

    def fail(self, reason: str) -> None:
        self.failed_rounds += 1
        message = f"round {self.epoch + 1} failed ({self.failed_rounds} so far): {reason}"
        tqdm.write(message, file=sys.stderr)

    def tensors(self) -> list[Tensor]:
        """The weights and Adam's state."""
        names, state = ("exp_avg", "exp_avg_sq", "step"), self.optimizer.state
        return [p.data for p in self.weights] + [state[p][n] for n in names for p in self.weights]

    def adopt(self, state: State) -> None:
        for tensor, theirs in zip(self.tensors(), state.tensors, strict=True):
            tensor.copy_(theirs)
        self.optimizer.zero_grad(set_to_none=False)
        self.epoch, self.step, self.samples = state.epoch, state.step, 0

    def begin_epoch(self) -> None:
        copies = [tensor.to("cpu", copy=True).contiguous() for tensor in self.tensors()]
        self.link.share(State(self.epoch, self.step, copies))
        self.epoch_began = time.monotonic()

    def announce(self, playing: bool) -> None:
        """A rollout counts from its start, so that two peers do not both play the last one."""
        samples = self.samples + playing * self.args.num_steps * self.args.num_envs
        due = time.time() + self.pace if playing else 0.0
        status = Status(self.epoch, self.step, samples, due, self.link.addresses)
        self.link.announce(status, lifetime=10 + playing * 2 * self.pace)
        self.announced = time.monotonic()

    def __str__(self) -> str:
        return f"swarm at {self.step}/{self.args.swarm_timesteps}, peers {self.peers}; this one"

    def stats(self) -> dict[str, float]:
        return {
            "swarm/epoch": self.epoch,
            "swarm/steps": self.step,
            "swarm/peers": self.peers,
            "swarm/samples_per_second": self.rate,
            "swarm/failed_rounds": self.failed_rounds,
        }

    def result(self) -> dict[str, float]:
        return {
            "swarm_epoch": self.epoch,
            "swarm_steps": self.step,
            "max_peers": self.max_peers,
            "failed_rounds": self.failed_rounds,
            "averaging_seconds": self.seconds,
        }

    COUNTS = "epoch", "step", "samples", "max_peers", "failed_rounds"

    def state_dict(self) -> dict[str, Any]:
        gradients = [p.grad for p in self.weights if self.args.mode == "gradients"]
        counts = {name: getattr(self, name) for name in self.COUNTS}
        return counts | {"gradients": dict(enumerate(gradients)), "known": self.link.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.COUNTS})
        for i, gradient in state["gradients"].items():
            self.weights[i].grad = torch.empty_like(self.weights[i]).copy_(gradient)


def all_finite(tensors: list[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json."""
    device = set_up_torch(args)
    with closing(make_envs(args, 1)) as envs:
        agent = Agent(envs, args, device)
    rollout = Rollout(args.num_steps, args.num_envs, agent.num_actions, device)
    graphs = args.cuda_graphs and device.type == "cuda"
    rate = torch.tensor(float(args.learning_rate), device=device)  # a graph would freeze a float
    optimizer = torch.optim.Adam(
        agent.parameters(), rate, eps=args.adam_eps, fused=True, capturable=graphs
    )
    act: Stage = agent.act
    learn: Stage = partial(gradient_step, agent, optimizer, rollout, args)
    if graphs:
        act, learn = CudaGraph(act), CudaGraph(learn)

    with (
        closing(Swarm(agent, optimizer, args)) as swarm,  # it forks: before the emulators' threads
        closing(make_envs(args, args.num_envs)) as envs,
        Run(args, agent=agent, optimizer=optimizer, swarm=swarm) as run,
    ):
        swarm.join()
        # Peers with one --seed must not play the same games, so those who join add their name.
        seeds = derive_seeds(args.seed, f"training from {run.step}{swarm.link.name}", args.num_envs)
        if swarm.link.name:
            torch.manual_seed(derive_seeds(args.seed, swarm.link.name, 1)[0])
        obs, _ = envs.reset(seed=seeds)  # type: ignore[arg-type]
        while run.continues() and swarm.step < args.swarm_timesteps:
            left = 1 - swarm.step / args.swarm_timesteps if args.anneal_lr else 1
            optimizer.param_groups[0]["lr"].fill_(args.learning_rate * left)

            obs, episodes = collect(envs, obs, agent, act, rollout, args)
            stats = update(learn, rollout, args)
            swarm.contribute(stopped=lambda: run.signal)

            run.advance(args.num_steps * args.num_envs, episodes)
            run.bar.set_description_str(str(swarm), refresh=False)
            run.log(stats | swarm.stats() | {"charts/learning_rate": args.learning_rate * left})
        return run.finish(lambda: evaluate(agent, args, run.dir), swarm)


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    hivemind_parts()  # its version is in the result
    with closing(make_envs(args, 1)) as envs:
        agent = Agent(envs, args, set_up_torch(args))
    step = load_checkpoint(directory / "checkpoint.pt", agent=agent)["global_step"]
    return make_result(step, evaluate(agent, args, directory))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


class Link:
    """The connection to the other peers: a hash table of their `Status`, and an averager."""

    def __init__(self, weights: list[nn.Parameter], args: Args) -> None:
        self.args, self.helpers, self.expires, self.epoch = args, list[Any](), 0.0, 0
        self.key = f"{args.run_id}-peers"
        self.shapes = [list(p.shape) for p in weights]
        shared = "sticky_actions shared_trunk gamma mode swarm_timesteps averaging_compression"
        self.terms = {  # on which all peers must agree
            "env_id": find_rom(args.env_id) or args.env_id,
            "target_batch_size": args.target_batch_size,
        } | {name: getattr(args, name) for name in shared.split()}
        self.known = list(args.initial_peers)  # where the other peers were last seen
        if args.resume and not args.initial_peers:
            path = Path(args.resume, "checkpoint.pt")
            with user_error(f"cannot load {path}; use the script that wrote it", KeyError):
                self.known = load_checkpoint(path)["swarm"]["known"]
        try:
            self.connect()
        except BaseException:
            self.close()
            raise

    def connect(self) -> None:
        """Reach the known peers and fetch their state. Only those typed by the user must answer."""
        args, (Table, Averager) = self.args, hivemind_parts()
        if args.client_mode and not self.known:
            raise UserError("--client-mode cannot start a swarm; give --initial-peers")
        optional = bool(self.known) and not args.initial_peers and not args.client_mode
        advice = "cannot reach --initial-peers, or" if self.known else "cannot"
        self.table: Any = None
        self.first_state: State | None = None
        with (
            user_error(f"{advice} listen at --host-maddrs and --announce-maddrs", Exception),
            suppress(Exception) if optional else nullcontext(),
        ):
            self.table = self.start(Table(self.known, args))
        if self.table:
            self.averager = self.start(Averager(self.shapes, self.table, args))
            self.first_state = self.download() if self.known else None
        if self.known and not self.first_state:
            if not optional:
                raise UserError(f"--initial-peers sent no usable state for --run-id {args.run_id}")
            print("no earlier peer answers: restarting the swarm from here", file=sys.stderr)
            self.close()
            self.known = []
            return self.connect()
        self.peer_id = str(self.table.peer_id)
        self.name = self.peer_id if self.known else ""
        self.addresses = [str(a) for a in self.table.get_visible_maddrs() if not args.client_mode]

    def start(self, helper: Any) -> Any:
        helper.start()
        self.helpers.append(helper)
        helper.wait_until_ready(timeout=60)
        return helper

    def take_first_state(self) -> State | None:
        state, self.first_state = self.first_state, None
        return state

    def announce(self, status: Status | None, lifetime: float) -> None:
        """Others count this peer for `lifetime` seconds. Of two entries, the later expiry wins."""
        self.expires = max(self.expires + 1e-3, time.time() + lifetime)
        entry, name = status and list(status), self.peer_id
        with suppress(Exception):  # the next announcement makes up for it
            stored = self.table.store(self.key, entry, self.expires, name, return_future=True)
            stored.result(self.args.averaging_timeout)

    def others(self) -> list[Status]:
        if not all(helper.is_alive() for helper in self.helpers):
            raise RuntimeError("a hivemind process has died")
        found = None
        with suppress(TimeoutError):  # cut off: this peer goes on alone
            asked = self.table.get(self.key, latest=True, return_future=True)
            found = asked.result(self.args.averaging_timeout)
        entries = (found.value if found else {}).items()
        others = [Status(*e.value) for name, e in entries if e.value and name != self.peer_id]
        self.known = [address for peer in others for address in peer.addresses] or self.known
        return others

    def average(self, tensors: list[Tensor], plan: Plan) -> tuple[list[Tensor], list[Plan]]:
        """The group's means, and its members' plans."""
        with self.averager.get_tensors() as means:
            for mean, tensor in zip(means, tensors, strict=True):
                mean.copy_(tensor)
        timeout = self.args.averaging_timeout
        options = dict(weight=plan.samples, timeout=timeout, allow_retries=False, wait=False)
        try:
            plans = self.averager.step(list(plan), **options).result(3 * timeout)
        except Exception as error:
            raise ConnectionError(str(error) or "timed out") from error
        return list(means), [Plan(*plan) for plan in plans.values()]

    def share(self, state: State) -> None:
        """Offer this state to peers that join or fall behind."""
        self.epoch = state.epoch
        self.averager.shared = [state.epoch, state.step, self.terms, self.shapes], state.tensors
        if not self.args.client_mode:
            self.averager.state_sharing_priority = state.epoch
            self.averager.allow_state_sharing = True

    def download(self) -> State | None:
        """A whole and finite state from the peer that is furthest on, if one can be had."""
        deadline = time.monotonic() + self.args.averaging_timeout
        while time.monotonic() < deadline:
            found = None
            with suppress(Exception):
                found = self.averager.load_state_from_peers(timeout=4 * self.args.averaging_timeout)
            if found:
                (epoch, step, terms, shapes), tensors = found
                if flags := " ".join(as_flag(*t) for t in terms.items() - self.terms.items()):
                    raise UserError(f"this peer does not match the swarm, which has {flags}")
                if shapes != self.shapes:
                    raise UserError("this peer's network does not match the swarm's")
                if len(tensors) == 4 * len(shapes) and all_finite(tensors):
                    return State(epoch, step, tensors)
            time.sleep(0.5)
        return None

    def leave(self) -> None:
        """Stay while others are still ending the last round, then tell them not to wait."""
        deadline = time.monotonic() + self.args.matchmaking_time
        with suppress(RuntimeError):  # a cluster's SIGTERM has ended the helpers too
            while any(p.epoch < self.epoch for p in self.others()) and time.monotonic() < deadline:
                time.sleep(0.05)
            self.announce(None, lifetime=10)
        self.close()

    def close(self) -> None:
        while self.helpers:
            helper = self.helpers.pop()
            with suppress(Exception):
                if helper.is_alive():
                    helper.shutdown()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(helper.pid, signal.SIGKILL)  # with the daemon that it started
            helper.join()


def as_flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    return f"--{'' if value else 'no-'}{flag}" if type(value) is bool else f"--{flag} {value}"


@cache
def hivemind_parts() -> tuple[Any, Any]:
    """The table and the averager. hivemind is an extra, so importing this file skips it."""
    advice = 'hivemind is missing: run pip install ".[hivemind]" in the plainrl checkout'
    with user_error(advice, ModuleNotFoundError):
        import hivemind
        from hivemind import compression
    if "HIVEMIND_LOGLEVEL" not in os.environ:  # it logs a traceback whenever a peer leaves
        logging.getLogger("hivemind").setLevel(logging.CRITICAL)
    if sys.platform == "linux":  # hivemind's choice needs a manager process, which Ctrl-C kills
        torch.multiprocessing.set_sharing_strategy("file_descriptor")

    class EightBit(compression.Uniform8BitQuantization):
        """hivemind's cannot decode under NumPy 2.4, and cuts off the largest gradients.

        These levels reach the largest value, and lie closer together near zero, where most are.
        """

        def quantize(self, tensor: Tensor, allow_inplace: bool = False) -> tuple[Array, Array]:
            largest, roots = tensor.abs().max().clamp(min=1e-30), torch.arange(-127, 128) / 127
            indices = 127 + (127 * tensor.sign() * (tensor.abs() / largest).sqrt()).round()
            return indices.byte().numpy(), (largest * roots * roots.abs()).numpy()

        def extract(self, message: Any) -> Tensor:  # a count, the 255 levels, the indices
            levels = np.frombuffer(message.buffer, np.float32, count=255, offset=8)
            indices = np.frombuffer(message.buffer, np.uint8, offset=8 + levels.nbytes)
            return torch.from_numpy(levels[indices]).reshape(tuple(message.size))

    # Peers decode, and encode their replies, with what is in this table.
    compression.serialization._BASE_COMPRESSION_TYPES["UNIFORM_8BIT"] = eight_bit = EightBit()
    exact, half = compression.NoCompression(), compression.Float16Compression()
    codecs = {
        "weights": half,
        "gradients": compression.SizeAdaptiveCompression(1025, half, eight_bit),
    }

    class Helper(multiprocessing.context.ForkProcess):
        """A process that signals to the peer's group do not reach, and that never outlives it."""

        def run(self) -> None:
            def watch() -> None:
                while os.getppid() == vars(self)["_parent_pid"]:
                    time.sleep(0.2)
                os.killpg(0, signal.SIGKILL)

            os.setpgrp()
            torch.set_num_threads(1)
            threading.Thread(target=watch, daemon=True).start()
            super().run()

    class Table(Helper, hivemind.DHT):
        def __init__(self, peers: list[str], args: Args) -> None:
            hivemind.DHT.__init__(
                self,
                peers,
                start=False,
                client_mode=args.client_mode,
                host_maddrs=args.host_maddrs,
                announce_maddrs=args.announce_maddrs,
                # Contact no public node, and open no port on the router.
                use_ipfs=False,
                use_relay=False,
                use_auto_relay=False,
                auto_nat=False,
                nat_port_map=False,
            )

    class Averager(Helper, hivemind.DecentralizedAverager):
        shared: tuple[list[Any], list[Tensor]]

        def __init__(self, shapes: list[list[int]], table: Table, args: Args) -> None:
            self.compress = args.averaging_compression
            # In the order of `Swarm.tensors`. Adam's squares would underflow in float16.
            by_tensor = [half if self.compress else exact] * 2 * len(shapes)
            hivemind.DecentralizedAverager.__init__(
                self,
                [torch.zeros(shape) for shape in shapes],
                table,
                start=False,
                prefix=f"{args.run_id}-averager",
                min_matchmaking_time=args.matchmaking_time,
                request_timeout=0.75 * args.matchmaking_time,
                next_chunk_timeout=args.matchmaking_time,
                allreduce_timeout=args.averaging_timeout,
                state_compression=compression.PerTensorCompression(
                    by_tensor + [exact] * 2 * len(shapes)
                ),
                allow_state_sharing=False,
            )

        def get_current_state(self) -> Any:
            return self.shared

        async def add_p2p_handlers(self, p2p: Any, namespace: str) -> None:
            async def linger(name: str, *request: Any) -> AsyncIterator[Any]:
                async for reply in getattr(self, name)(*request):
                    yield reply
                await asyncio.sleep(0.1)  # a stream that closes at once can lose its last reply

            handlers = {name: partial(linger, name) for name in dir(self) if name[:4] == "rpc_"}
            await super().add_p2p_handlers(p2p, SimpleNamespace(**handlers), namespace=namespace)

        async def _step(self, *, step: Any, future_for_init: Any) -> None:
            plan = Plan(*self.serializer.loads(self.serializer.loads(step.data_for_gather)[2]))
            # Knowing its size, a group starts when it is whole and does not sit out the wait.
            self._matchmaking.target_group_size = plan.peers
            group = 2 * plan.epoch + (plan.kind == "weights")
            self._matchmaking.group_key_manager.group_bits = f"{group:b}"
            self.allreduce_kwargs["compression"] = codecs[plan.kind] if self.compress else exact
            await super()._step(step=step, future_for_init=future_for_init)

        async def _run_allreduce_inplace_(self, tensors: Any, group: Any, **options: Any) -> None:
            await super()._run_allreduce_inplace_(tensors, group, **options)
            runner = self._running_groups[group.group_id].result()
            if runner.banned_senders or runner.tensor_part_container.failed_size:
                raise ConnectionError("a peer dropped out")  # hivemind would keep half an average

    return Table, Averager


class CudaGraph:
    """Replays a stage's GPU kernels in one launch, since launching them costs more than they do.

    The first calls run the stage itself. They are the warm-up that capture needs and also real
    steps of training, so nothing has to be undone. A replay runs no Python: a number that changes
    during the run must live in a tensor, and the stage cannot branch on a tensor or print one.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage, self.calls = stage, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, batch: Tensor) -> Any:
        self.calls += 1
        if self.calls <= 3:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")  # it will be captured
                output = self.stage(batch)
            torch.cuda.synchronize()
            return output
        if self.calls == 4:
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
        with closing(make_envs(args, 1, evaluation=True)) as envs, user_error(advice, Exception):
            envs.reset(seed=0)
            envs.render()
    return torch.device(name)


PACKAGES = ("torch", "numpy", "gymnasium", "ale-py", "hivemind")  # whose versions the result gives


# ---- Run directory: the same in every script ----

FORMAT_VERSION = 1
NEVER_RESTORED = ("resume", "evaluate", "config", "preset", "run_dir", "device", "initial_peers")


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
        batch = f"{args.mode}-{args.num_envs}x{args.num_steps}-{args.target_batch_size}"
        name = f"{game}__{args.exp_name}-{batch}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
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

    def finish(
        self, evaluate: Callable[[], list[tuple[float, int]]], swarm: Swarm
    ) -> dict[str, Any]:
        """Save; then exit if a signal asked for it, or evaluate and return the result."""
        seconds = time.monotonic() - self.started
        training = {
            "seconds": seconds,
            "steps_per_second": (self.step - self.first_step) / seconds or None,
            "train_return_mean": fmean(self.returns) if self.returns else None,
            "run_dir": str(self.dir),
        } | swarm.result()
        self.save()
        write_json(self.dir / "result.json", make_result(self.step, []) | training)
        self.release()
        swarm.link.leave()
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
