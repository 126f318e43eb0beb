"""Trust region policy optimisation (TRPO), and PPO, for continuous control over MPI.

    python trpo_mpi.py --seed 1                                    # Hopper, one rank
    mpiexec -n 4 python trpo_mpi.py --agent ppo --env-id Walker2d-v5
    mpiexec -n 4 python trpo_mpi.py --preset run                   # Learning to Run

TRPO is from Schulman et al. 2015 (arXiv:1502.05477), PPO from Schulman et al. 2017
(arXiv:1707.06347), and the advantages from Schulman et al. 2016 (arXiv:1506.02438).

Every rank plays its own environments and runs this whole file. Whatever depends on the data is
averaged over the ranks before it is used, so they all take the same step and hold the same weights.

Beyond the papers, observations and value targets are standardised, and the step sizes shrink
linearly: the first makes one set of defaults suit many tasks, the second settles the last policy.
"""

import argparse
import json
import math
import os
import platform
import shlex
import signal
import sys
import threading
import time
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import IO, Any, Literal, NamedTuple, NoReturn, Self, get_type_hints

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import typeguard
import tyro
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import environments  # noqa: F401  (registers LearningToRun-v0)
from common.layers import layer_init

Array = NDArray[Any]
Episode = tuple[int, float, int]  # the step on which it ended, its return, its length


@dataclass(frozen=True)
class Args:
    agent: Literal["trpo", "ppo"] = "trpo"
    """how the policy is updated"""
    env_id: str = "Hopper-v5"
    """any Gymnasium id with Box actions"""
    total_timesteps: int = 1_000_000
    """steps over all environments and ranks, rounded up to whole rollouts"""
    num_envs: int = 8
    """environments on each rank"""
    num_steps: int = 256
    """steps of each environment in a rollout"""
    hidden_size: int = 64
    """width of the policy's and the value network's layers"""
    num_hidden_layers: int = 2
    """tanh layers in each network"""
    init_log_std: float = -0.5
    """the policy's first log standard deviation"""
    gamma: float = 0.995
    """discount factor; at 0.99, Hopper can settle for diving forward"""
    gae_lambda: float = 0.95
    """GAE's lambda: 0 gives one-step errors, 1 gives whole returns"""
    learning_rate: float = 6e-4
    """Adam's step size: for the value network in TRPO, for both networks in PPO"""
    anneal_lr: bool = True
    """lower the learning rate linearly, to zero at the last step"""
    minibatch_size: int = 256
    """each rank's samples in a step of Adam"""
    max_grad_norm: float | None = 0.5
    """limit on the norm of Adam's gradient"""
    max_kl: float = 0.02
    """TRPO: limit on the mean KL divergence of a step"""
    anneal_kl: bool = True
    """TRPO: lower that limit linearly, to zero at the last step"""
    cg_iterations: int = 10
    """TRPO: conjugate-gradient iterations"""
    cg_damping: float = 0.1
    """TRPO: added to the diagonal of the Fisher matrix"""
    line_search_steps: int = 10
    """TRPO: step lengths to try"""
    line_search_shrink: float = 0.8
    """TRPO: each try is this much of the one before"""
    value_epochs: int = 5
    """TRPO: passes of value regression over each rollout"""
    update_epochs: int = 10
    """PPO: passes over each rollout"""
    clip_coef: float = 0.2
    """PPO: clip range of the probability ratio"""
    vf_coef: float = 0.5
    """PPO: weight of the value loss"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    skip_frames: int = 1
    """environment steps for which each action is held; they count as one step"""
    reward_scale: float = 1.0
    """the learner's rewards are multiplied by this"""
    fail_reward: float = 0.0
    """added to the learner's scaled reward on termination, but not on a time limit"""
    difficulty: int = 2
    """Learning to Run: 0 is flat, 1 adds obstacles, 2 also weakens the psoas muscles"""
    max_obstacles: int = 3
    """Learning to Run: obstacles on the track"""
    relative_observations: bool = False
    """Learning to Run: positions relative to the pelvis, and actions in [-1, 1]"""
    init_from: str | None = None
    """start from the networks and normalisers of the run in this directory"""

    seed: int = 1
    """seed of the weights, the sampling and the environments"""
    device: str = "auto"
    """auto or cpu, which are the same"""
    num_threads: int | None = None
    """CPU threads of each rank; None is 1"""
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
        sizes = "total_timesteps num_envs num_steps hidden_size minibatch_size skip_frames"
        loops = "cg_iterations line_search_steps value_epochs update_epochs eval_max_steps"
        require(self, f"{sizes} {loops} num_threads", "at least 1", lambda x: x >= 1)
        steps = "learning_rate max_grad_norm max_kl clip_coef reward_scale max_minutes"
        require(self, steps, "above 0", lambda x: x > 0)
        others = "num_hidden_layers cg_damping vf_coef ent_coef eval_episodes checkpoint_minutes"
        require(self, others, "at least 0", lambda x: x >= 0)
        require(self, "gamma gae_lambda line_search_shrink", "from 0 to 1", lambda x: 0 <= x <= 1)
        require(self, "init_log_std fail_reward", "finite", math.isfinite)
        require(self, "difficulty", "0, 1 or 2", lambda x: x in (0, 1, 2))
        require(self, "max_obstacles", "from 0 to 20", lambda x: 0 <= x <= 20)
        require(self, "seed", "from 0 to 2**63 - 1", lambda x: 0 <= x < 2**63)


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


@cache
def world() -> Any:
    """The communicator of all ranks. Importing mpi4py's MPI starts it, so that waits until now."""
    from mpi4py import MPI

    return MPI.COMM_WORLD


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


def check_agreement(agent: nn.Module) -> None:
    checksum = zlib.crc32(b"".join(t.numpy().tobytes() for t in agent.state_dict().values()))
    if len(set(world().allgather(checksum))) > 1:
        raise RuntimeError("the ranks' weights differ: an update used data that was not averaged")


# ---- Environments ----


class Task:
    """An environment as the learner sees it, which keeps the true score for the logs."""

    def __init__(self, args: Args, render: bool = False) -> None:
        names = ("difficulty", "max_obstacles", "relative_observations")
        settings = {name: getattr(args, name) for name in names}
        if "LearningToRun" not in args.env_id:
            if changed := [name for name in names if settings[name] != getattr(Args, name)]:
                raise UserError(f"--{changed[0].replace('_', '-')} is only for LearningToRun-v0")
            settings = {}
        with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
            env = gym.make(args.env_id, **settings)
        if args.capture_video and "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UserError(f"{args.env_id} cannot be shown; leave out --capture-video")
        if render:
            if type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco"):
                settings["camera_name"] = "track"  # or the agent runs out of the picture
            env.close()
            env = gym.make(args.env_id, render_mode="rgb_array", **settings)
        if not isinstance(env.action_space, spaces.Box):
            raise UserError(f"--env-id {args.env_id} needs Box actions, not {env.action_space}")
        with user_error(f"--env-id {args.env_id} needs observations of one size", ValueError):
            self.obs_size = spaces.flatdim(env.observation_space)
        if not isinstance(env.observation_space, spaces.Box):
            env = gym.wrappers.FlattenObservation(env)
        self.env, self.args, self.close = env, args, env.close
        self.low, self.high = env.action_space.low, env.action_space.high  # type: ignore[attr-defined]

    def reset(self, seed: int | None = None) -> Array:
        self.score, self.length = 0.0, 0
        obs: Array = self.env.reset(seed=seed)[0]
        return obs.ravel()

    def step(self, action: Array) -> tuple[Array, float, bool, bool]:
        """The observation, the shaped reward, and whether it terminated or ran out of time."""
        action = np.minimum(np.maximum(action.reshape(self.low.shape), self.low), self.high)
        total = 0.0
        for _ in range(self.args.skip_frames):
            obs, reward, terminated, truncated, _ = self.env.step(action)
            total, self.length = total + float(reward), self.length + 1
            if terminated or truncated:
                break
        self.score += total
        shaped = total * self.args.reward_scale + (self.args.fail_reward if terminated else 0)
        return obs.ravel(), shaped, terminated, truncated


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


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
        self.count.add_(len(samples) * world().size)
        weight, shift = len(samples) * world().size / self.count, mean - self.mean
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
        self.obs_normalizer, self.return_normalizer = Normalizer(task.obs_size), Normalizer()
        self.actor = mlp(task.obs_size, task.low.size, 0.01, args)
        self.log_std = nn.Parameter(torch.full((task.low.size,), float(args.init_log_std)))
        self.critic = mlp(task.obs_size, 1, 1.0, args)  # predicts standardised returns

    def policy_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), self.log_std]

    def inputs(self, obs: Array) -> Tensor:
        return self.obs_normalizer.forward(torch.as_tensor(obs)).clamp(-OBS_CLIP, OBS_CLIP)

    @torch.no_grad()
    def values(self, obs: Array) -> Array:
        standardised: Tensor = self.critic(self.inputs(obs)).squeeze(-1)
        return (standardised * self.return_normalizer.std + self.return_normalizer.mean).numpy()

    def numpy_policy(self) -> Callable[[Array], Array]:
        """From raw observations to mean actions, until the next update.

        On one observation, torch's overhead for each call would take as long as the physics.
        """

        def convert(layer: nn.Module) -> Callable[[Array], Array]:
            if type(layer) is nn.Linear and layer.bias is not None:
                weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
                return lambda x: x.dot(weight) + bias
            if type(layer) is nn.Tanh:
                return np.tanh
            return lambda x: layer(torch.from_numpy(x)).detach().numpy()

        mean, std = self.obs_normalizer.mean.numpy(), self.obs_normalizer.std.numpy()
        layers = [convert(layer) for layer in self.actor]

        def policy(obs: Array) -> Array:
            x: Array = np.minimum(np.maximum((obs - mean) / std, -OBS_CLIP), OBS_CLIP, dtype="f")
            for layer in layers:
                x = layer(x)
            return x

        return policy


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
    x, residual, direction, error = torch.zeros_like(b), b, b, b @ b
    for _ in range(iterations):
        if error <= 1e-12 * (b @ b):
            break
        image = product(direction)
        length = error / (direction @ image)
        x, residual = x + length * direction, residual - length * image
        error, previous = residual @ residual, error
        direction = residual + error / previous * direction
    return x


# ---- Collect, update, evaluate ----


def collect(
    tasks: list[Task], obs: Array, agent: Agent, rollout: Rollout, rng: np.random.Generator
) -> list[Episode]:
    """Fill the rollout, playing on from `obs` and updating it. Returns all ranks' episodes."""
    policy, episodes = agent.numpy_policy(), []
    rollout.actions[:] = rng.normal(0, agent.log_std.detach().exp().numpy(), rollout.actions.shape)
    for t, actions in enumerate(rollout.actions):
        check_finite(observation=obs)
        rollout.obs[t] = obs
        actions += policy(obs)
        for i, task in enumerate(tasks):
            obs[i], rollout.rewards[t, i], terminated, truncated = task.step(actions[i])
            rollout.next_obs[t, i] = obs[i]
            rollout.terminated[t, i], rollout.ended[t, i] = terminated, terminated or truncated
            if terminated or truncated:
                # A step of its own for each episode, because TensorBoard shows one point a step.
                step = (t * len(tasks) + i) * world().size + world().rank + 1
                episodes.append((step, task.score, task.length))
                obs[i] = task.reset()
    check_finite(observation=rollout.next_obs, reward=rollout.rewards)
    return sorted(world().allreduce(episodes))


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    values = agent.values(rollout.obs)
    next_values = agent.values(rollout.next_obs) * ~rollout.terminated
    gae = compute_gae(
        rollout.rewards, values, next_values, rollout.ended, args.gamma, args.gae_lambda
    )
    advantages, returns = torch.from_numpy(gae.ravel()), torch.from_numpy((values + gae).ravel())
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
    """A natural-gradient step within the KL limit. Returns the share of the full step taken."""
    parameters = agent.policy_parameters()
    old_parameters = parameters_to_vector(parameters).detach()
    old_mean, old_log_std = agent.actor(batch.inputs).detach(), agent.log_std.detach().clone()

    def surrogate_and_kl() -> tuple[Tensor, Tensor]:
        mean = agent.actor(batch.inputs)
        surrogate = (probability_ratio(mean, agent.log_std, batch) * batch.advantages).mean()
        bonus = args.ent_coef * gaussian_entropy(agent.log_std)
        return surrogate + bonus, gaussian_kl(old_mean, old_log_std, mean, agent.log_std)

    def move_to(vector: Tensor) -> None:
        pieces = vector.split([p.numel() for p in parameters])
        for p, values in zip(parameters, pieces, strict=True):
            p.data.copy_(values.view_as(p))

    surrogate, kl = surrogate_and_kl()
    before, gradient = all_mean(surrogate), all_mean(flat_grad(surrogate, parameters))
    check_finite(gradient=gradient.numpy())
    fisher = fisher_product(kl, parameters, args.cg_damping)
    direction = conjugate_gradient(fisher, gradient, args.cg_iterations)
    # The length at which the KL's quadratic model, half of sᵀFs, meets the limit.
    full_step = direction * (2 * max_kl / (direction @ fisher(direction))).sqrt()

    with torch.no_grad():
        for share in (args.line_search_shrink**tries for tries in range(args.line_search_steps)):
            move_to(old_parameters + share * full_step)
            after, kl = all_mean(torch.stack(surrogate_and_kl()))
            if after > before and kl <= max_kl:
                return share
    move_to(old_parameters)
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
    """Minibatch Adam, with each gradient averaged over the ranks."""
    parameters = optimizer.param_groups[0]["params"]
    # All gradients are views of one vector, which one call can zero, average or clip.
    gradient = torch.zeros(sum(p.numel() for p in parameters))
    for p, view in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
        p.grad = view.view_as(p)
    for _ in range(epochs):
        order = torch.from_numpy(rng.permutation(len(batch.inputs)))
        for fields in zip(*(f[order].split(args.minibatch_size) for f in batch), strict=True):
            gradient.zero_()
            loss_of(Batch(*fields)).backward()
            gradient.copy_(all_mean(gradient))
            if args.max_grad_norm and (norm := gradient.norm().item()) > args.max_grad_norm:
                gradient *= args.max_grad_norm / norm
            optimizer.step()


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    left: float,
    rng: np.random.Generator,
    args: Args,
) -> dict[str, float]:
    """Learn from all ranks' rollouts, with the share `left` of the run to go. Returns figures."""
    batch = make_batch(agent, rollout, args)
    old_mean, old_log_std = agent.actor(batch.inputs).detach(), agent.log_std.detach().clone()
    rate = args.learning_rate * (left if args.anneal_lr else 1)
    optimizer.param_groups[0]["lr"] = rate
    stats = {"charts/learning_rate": rate}

    if args.agent == "trpo":
        max_kl = args.max_kl * (left if args.anneal_kl else 1)
        stats["losses/step_share"] = trpo_step(agent, batch, max_kl, args)
        descend(lambda b: value_loss(agent, b), optimizer, batch, args.value_epochs, rng, args)
    else:
        descend(lambda b: ppo_loss(agent, b, args), optimizer, batch, args.update_epochs, rng, args)

    with torch.no_grad():
        mean = agent.actor(batch.inputs)
        ratio = probability_ratio(mean, agent.log_std, batch)
        figures = {
            "losses/policy_loss": -(ratio * batch.advantages).mean(),
            "losses/value_loss": value_loss(agent, batch),
            "losses/entropy": gaussian_entropy(agent.log_std),
            "losses/kl_mean": gaussian_kl(old_mean, old_log_std, mean, agent.log_std),
        }
    # Only now, so that the update saw each observation just as the acting policy did.
    agent.obs_normalizer.update(torch.from_numpy(rollout.obs).flatten(0, 1))
    return stats | {name: all_mean(figure).item() for name, figure in figures.items()}


def evaluate(agent: Agent, args: Args, directory: Path) -> list[tuple[float, int]]:
    """The return and length of whole episodes, playing the mean. The ranks share them out."""
    policy, episodes = agent.numpy_policy(), []
    seeds = derive_seeds(args.seed, "evaluation", args.eval_episodes)
    for index in range(world().rank, len(seeds), world().size):
        filmed = args.capture_video and index == 0
        with closing(Task(args, render=filmed)) as task:
            fps = task.env.metadata.get("render_fps", 30) / args.skip_frames
            obs, ended = task.reset(seeds[index]), False
            with recording(directory if filmed else None, fps) as film:
                while not ended and task.length < args.eval_max_steps:
                    if film:
                        film.append_data(task.env.render())
                    obs, reward, terminated, truncated = task.step(policy(obs[None])[0])
                    check_finite(observation=obs, reward=reward)
                    ended = terminated or truncated
        episodes.append((task.score, task.length))
    return sorted(world().allreduce(episodes))


def start_from(directory: Path, agent: Agent) -> None:
    """Take over a saved run's networks and normalisers."""
    load_checkpoint(directory / "checkpoint.pt", agent=agent)
    # An input that never varied there, like the obstacle on a flat track, still has its random
    # first weights. Zero ones give the same policy, and no shock when the input comes alive.
    for network in (agent.actor, agent.critic):
        next(network.parameters()).data[:, agent.obs_normalizer.var < 1e-12] = 0


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what is written to result.json. All ranks call this."""
    set_up_torch(args)
    rank, ranks = world().rank, world().size
    with closing(Task(args)) as task:
        agent = Agent(task, args)
    if args.init_from and not args.resume and rank == 0:
        start_from(Path(args.init_from), agent)
    learned = agent.critic if args.agent == "trpo" else agent
    optimizer = torch.optim.Adam(learned.parameters(), eps=1e-5, fused=True)
    rollout = Rollout(args.num_steps, args.num_envs, task.obs_size, task.low.size)

    with ExitStack() as stack:
        tasks = [stack.enter_context(closing(Task(args))) for _ in range(args.num_envs)]
        run = Run(args, agent=agent, optimizer=optimizer) if rank == 0 else Follower()
        stack.enter_context(run)
        run.step = broadcast(run.step, agent, optimizer)
        purpose = f"training from {run.step} on rank {rank}"
        rng_seed, *seeds = derive_seeds(args.seed, purpose, 1 + args.num_envs)
        rng = np.random.default_rng(rng_seed)
        obs = np.array([task.reset(s) for task, s in zip(tasks, seeds, strict=True)], dtype=float)
        while all_continue(run):
            left = 1 - run.step / args.total_timesteps
            episodes = collect(tasks, obs, agent, rollout, rng)
            stats = update(agent, optimizer, rollout, left, rng, args)
            check_agreement(agent)
            run.advance(args.num_steps * args.num_envs * ranks, episodes)
            run.log(stats)
        return dict(world().bcast(run.finish(lambda: evaluate(agent, args, run.dir))))


def evaluate_saved(directory: Path, args: Args) -> dict[str, Any]:
    """Play the policy of a saved run, and return the result. All ranks call this."""
    set_up_torch(args)
    with closing(Task(args)) as task:
        agent = Agent(task, args)
    first, path = world().rank == 0, directory / "checkpoint.pt"
    step = broadcast(load_checkpoint(path, agent=agent)["global_step"] if first else 0, agent)
    return make_result(step, evaluate(agent, args, directory))


# ---- The algorithm ends here. The rest sets up the machine and keeps the run directory. ----


def check_finite(**values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise FloatingPointError(f"non-finite {name}")


def set_up_torch(args: Args) -> None:
    """Seed and tune this process."""
    if args.device not in ("auto", "cpu"):
        raise UserError(f"--device {args.device} is not available to this script; use cpu")
    torch.set_num_threads(args.num_threads or 1)  # more would fight the other ranks for cores
    torch.manual_seed(args.seed)
    if args.capture_video and args.eval_episodes and world().rank == 0:  # fail now, not at the end
        advice = "--capture-video cannot draw; with no screen, set MUJOCO_GL to egl or osmesa"
        with closing(Task(args, render=True)) as task, user_error(advice, Exception):
            task.reset()
            task.env.render()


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


def end_all_ranks(status: Any) -> NoReturn:
    """After a failure, the other ranks would wait for this one for ever."""
    if world().size > 1:
        sys.stderr.flush()
        world().Abort(status)
    sys.exit(status)


class Follower:
    """Stands in for `Run` on the ranks that write nothing."""

    step, signal, dir = 0, 0, Path()

    def __enter__(self) -> Self:
        stops = (signal.SIGINT, signal.SIGTERM)
        self.handlers = {stop: signal.signal(stop, self.on_signal) for stop in stops}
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


PACKAGES = ("torch", "numpy", "gymnasium", "mujoco", "mpi4py")  # whose versions the result gives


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
    for flag in ("--resume", "--evaluate", "--config", "--preset", "--agent"):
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
    agent = first.agent or settings.get("agent", Args.agent)
    settings |= AGENT_PRESETS.get((first.preset, agent), {})
    defaults = Command()
    vars(defaults).update(settings | PRESETS.get(first.preset, {}))  # checked with the flags, below
    title = (__doc__ or "").partition("\n")[0]
    about = f"{title} Presets: {', '.join(PRESETS)}."
    args = tyro.cli(Command, args=argv, default=defaults, description=about)
    if sum(place is not None for place in (args.resume, args.evaluate, args.run_dir)) > 1:
        raise UserError("give only one of --resume, --evaluate and --run-dir")
    return args


def main(argv: list[str] | None = None) -> None:
    first = world().rank == 0
    try:
        if first:  # rank 0 alone reads files, and prints the help or a refused flag
            try:
                settings = asdict(parse_args(argv))
            except SystemExit:
                world().bcast(None)
                raise
        if not (settings := world().bcast(settings if first else None)):
            return
        args = Command(**settings)
        try:
            result = evaluate_saved(Path(args.evaluate), args) if args.evaluate else train(args)
        except SystemExit as stop:  # rank 0 has saved after a signal
            end_all_ranks(stop.code)
        if first:
            print(json.dumps(result))
    except (UserError, FloatingPointError) as error:
        time.sleep(0 if first else 2)  # if rank 0 has the same complaint, once is enough
        print(f"error: {error}", file=sys.stderr)
        end_all_ranks(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        end_all_ranks(130)
    except Exception:
        traceback.print_exc()
        end_all_ranks(1)


if __name__ == "__main__":
    main()
