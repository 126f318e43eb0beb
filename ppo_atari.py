"""Proximal policy optimisation (PPO) on Atari.

    python ppo_atari.py --seed 1                       # Breakout, 10M steps
    python ppo_atari.py --env-id Pong --preset fast    # wide batches, for a GPU
    python ppo_atari.py --evaluate runs/NAME --capture-video

PPO is from Schulman et al. 2017 (arXiv:1707.06347), its advantages from Schulman et al. 2016
(arXiv:1506.02438), and the network from Mnih et al. 2015.

The defaults are those behind the usual published scores, and depart from the paper: 4 epochs and
not 3, a clip range that is not annealed, normalised advantages, clipped gradients, and a value loss
that is clipped and weighs less. A time limit is bootstrapped and not taken for the end of the game.
"""

import argparse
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
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import IO, Any, Literal, Self, get_type_hints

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

from common.atari import OBS_SHAPE, make_atari_envs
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
    """environment steps over all environments, rounded up to whole rollouts"""
    num_envs: int = 8
    """games played side by side"""
    num_steps: int = 128
    """steps of each game in a rollout"""
    update_epochs: int = 4
    """passes over each rollout"""
    num_minibatches: int = 4
    """gradient steps in each pass"""
    learning_rate: float = 2.5e-4
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly, to zero at the last step"""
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


PRESETS: dict[str, dict[str, Any]] = {
    "eight-epochs": dict(
        update_epochs=8, clip_coef=0.2, vf_coef=1.0, clip_vloss=False, adam_eps=1e-8
    ),
    "fast": dict(
        num_envs=64, num_steps=32, num_minibatches=8, learning_rate=6e-4, total_timesteps=5_000_000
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
    """One step of Adam on the chosen steps of the rollout."""
    obs, actions, old_log_pi, old_values, advantages = rollout.minibatch(indices)
    log_pi, values = agent(obs)
    loss, stats = ppo_loss(log_pi, values, actions, old_log_pi, old_values, advantages, args)
    optimizer.zero_grad()
    loss.backward()
    limit = args.max_grad_norm or math.inf
    stats["grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), limit)
    optimizer.step()
    return {name: value.detach() for name, value in stats.items()}


def update(learn: Stage, rollout: Rollout, args: Args) -> dict[str, float]:
    """Learn from the rollout for some epochs. Returns the figures of the last one."""
    for _ in range(args.update_epochs):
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
        closing(make_envs(args, args.num_envs)) as envs,
        Run(args, agent=agent, optimizer=optimizer) as run,
    ):
        seeds = derive_seeds(args.seed, f"training from {run.step}", args.num_envs)
        obs, _ = envs.reset(seed=seeds)  # type: ignore[arg-type]
        while run.continues():
            left = 1 - run.step / args.total_timesteps if args.anneal_lr else 1
            optimizer.param_groups[0]["lr"].fill_(args.learning_rate * left)

            obs, episodes = collect(envs, obs, agent, act, rollout, args)
            stats = update(learn, rollout, args)

            run.advance(args.num_steps * args.num_envs, episodes)
            run.log(stats | {"charts/learning_rate": args.learning_rate * left})
        return run.finish(lambda: evaluate(agent, args, run.dir))


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result."""
    with closing(make_envs(args, 1)) as envs:
        agent = Agent(envs, args, set_up_torch(args))
    step = load_checkpoint(directory / "checkpoint.pt", agent=agent)["global_step"]
    return make_result(step, evaluate(agent, args, directory))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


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


PACKAGES = ("torch", "numpy", "gymnasium", "ale-py")  # whose versions the result gives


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
