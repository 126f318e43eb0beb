"""Soft actor-critic (SAC), for continuous control on a laptop.

    python sac_mujoco.py --env-id Pendulum-v1 --total-timesteps 3e4
    python sac_mujoco.py --env-id Humanoid-v5 --seed 2
    python sac_mujoco.py --preset paper

SAC is from Haarnoja et al. 2018 (arXiv:1812.05905), and `--preset paper` is that algorithm.

A CPU steps MuJoCo far faster than it updates a network, so the defaults make one update for every
four steps, and depart from the paper to get more out of each. The critics also predict how the
observation changes, which teaches their features far more than a reward does (after Ota et al.
2020, arXiv:2003.01629). Targets span three steps, the discount grows, the layers are normalised,
and so are observations and rewards, whose units then make no difference.
"""

from __future__ import annotations

import copy
import math
from contextlib import closing
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus
from torch.optim import AdamW, Optimizer

from environments import adapters
from environments.adapters import Envs

Array = NDArray[Any]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Copies = Annotated[int, Field(ge=1, le=4096)]
Width = Annotated[int, Field(ge=1, le=20_000)]
Layers = Annotated[tuple[Width, ...], Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True, config={"extra": "forbid", "allow_inf_nan": False})
class Settings:
    """SAC's own. `Args`, in the footer, adds what every run has: --seed, --resume and so on."""

    env_id: str = "Hopper-v5"  # any Gymnasium id with vector observations and bounded Box actions
    total_timesteps: Count = 600_000  # over all environments
    preset: str | None = None  # a group of settings: paper

    num_envs: Copies = 8  # environments stepped side by side
    buffer_size: Count = 80_000  # transitions kept; so few updates are best spent on new ones
    batch_size: Count = 256  # transitions in an update
    learning_starts: Annotated[int, Field(ge=0, lt=2**63)] = 5_000  # steps of random actions first
    train_frequency: Count = 4  # environment steps per update of the critics
    policy_frequency: Count = 2  # such updates per update of the actor, temperature and targets
    tau: Fraction = 0.02  # share of the way that the targets then move to the critics
    learning_rate: Positive = 1e-3  # AdamW's step size, for all three
    anneal_lr: bool = True  # lower it linearly, to zero at the last step
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99  # its memory of the gradients' size
    weight_decay: NonNegative = 0.05  # shrink the weights by this times the rate at each step
    gamma: Fraction = 0.98  # discount factor
    final_gamma: Fraction | None = 0.995  # it grows to this in time, and sooner if episodes fall
    n_step: Width = 3  # rewards summed before the target bootstraps
    alpha: Positive = 0.1  # the first temperature: the weight of the entropy beside the rewards
    autotune: bool = True  # move the temperature so that the entropy meets its target
    target_entropy: float = -0.5  # for each dimension of an action in [-1, 1]
    final_target_entropy: float | None = -1.5  # move it linearly to this, by the last step
    centre_entropy: bool = True  # value only the entropy above that target, so living costs nothing
    dynamics_coef: NonNegative = 1.0  # weight of the critics' prediction of the next observation
    pessimistic_actor: bool = False  # it climbs the lower of the two critics, and not their mean
    log_frequency: Count = 1_000  # environment steps between points on the loss curves

    actor_sizes: Layers = (256, 256)  # widths of the actor's hidden layers
    critic_sizes: Layers = (256, 256)  # and of each critic's
    layer_norm: bool = True  # normalise each hidden layer
    normalize_obs: bool = True  # standardise each input by its running mean and variance
    normalize_rewards: bool = True  # divide them by their usual size so far
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the hidden layers, in updates

    def __post_init__(self) -> None:
        if max(self.batch_size, self.num_envs) > self.buffer_size:
            raise UserError("--batch-size and --num-envs must be at most --buffer-size")


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        total_timesteps=1_000_000,
        num_envs=1,
        buffer_size=1_000_000,
        train_frequency=1,
        policy_frequency=1,
        tau=0.005,
        learning_rate=3e-4,
        anneal_lr=False,
        adam_beta2=0.999,
        weight_decay=0.0,
        gamma=0.99,
        final_gamma=None,
        n_step=1,
        alpha=1.0,
        target_entropy=-1.0,
        final_target_entropy=None,
        centre_entropy=False,
        dynamics_coef=0.0,
        pessimistic_actor=True,
        layer_norm=False,
        normalize_obs=False,
        normalize_rewards=False,
    ),
}


# ---- Environments ----


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    """Environments with flat observations and actions. Each restarts as soon as it ends."""
    render_mode = "rgb_array" if evaluation and args.capture_video else None

    def make_env() -> gym.Env[Array, Array]:
        with seeded(0):  # if its constructor draws a task, every copy gets the same one
            env = adapters.make(args.env_id, args.env_kwargs, args.env_wrappers, render_mode)
        if not adapters.is_bounded(env.action_space):
            raise adapters.unsuitable(env, "Box actions with real bounds")
        return adapters.Levers(adapters.Flat(env))

    with user_error(f"--env-id {args.env_id}", gym.error.Error, ModuleNotFoundError):
        return Envs(make_env, num_envs, evaluation, args.async_envs, seed_globals)


# ---- Network ----


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that it has been shown, within ±5."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.scale = nn.Buffer(torch.zeros(size))  # 0 for an input that has never varied

    def forward(self, samples: Tensor) -> Tensor:
        centred = (samples - self.mean.to(samples.dtype)).float()
        return centred.mul_(self.scale).clamp_(-5, 5)

    def update(self, samples: Tensor) -> None:
        """Merge in (batch, size) (Chan, Golub and LeVeque 1979)."""
        var, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        self.count.add_(len(samples))
        weight, shift = len(samples) / self.count, mean - self.mean
        self.mean.add_(weight * shift)
        self.var.add_(weight * (var - self.var) + weight * (1 - weight) * shift**2)
        self.scale.copy_(self.var.rsqrt().where(self.var > 1e-60, 0))


class RewardNormalizer(nn.Module):
    """Scales rewards to a mean size of 0.1, so that values are near 10. Zeros do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.long))
        self.sizes = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.scale = nn.Buffer(torch.zeros(()))

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards * self.scale

    def update(self, rewards: Tensor) -> None:
        self.count.add_(rewards.count_nonzero())
        self.sizes.add_(rewards.double().abs().sum())
        if self.count > 0:
            self.scale.copy_(0.1 / (self.sizes / self.count))


def network_dtype(args: Args, device: torch.device) -> torch.dtype:
    """A CPU without bfloat16 instructions emulates them slowly, and a GPU has time to spare."""
    is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    if args.precision == "bfloat16" or (args.precision == "auto" and is_native):
        return torch.bfloat16
    return torch.float32


class Head(nn.Linear):
    """An output layer. It stays in float32, as actions differ by less than bfloat16 resolves."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight.data.mul_(0.1)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


def hidden_layers(inputs: int, widths: tuple[int, ...], args: Args) -> nn.Sequential:
    layers = nn.Sequential()
    for width in widths:
        layers.append(nn.Linear(inputs, width))
        if args.layer_norm:
            layers.append(nn.LayerNorm(width))
        layers.append(nn.ReLU(inplace=True))
        inputs = width
    return layers


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.trunk = hidden_layers(obs_size + action_size, args.critic_sizes, args)
        self.q = Head(args.critic_sizes[-1], 1)
        self.dynamics = nn.Linear(args.critic_sizes[-1], obs_size) if args.dynamics_coef else None

    def features(self, inputs: Tensor, actions: Tensor) -> Tensor:
        features: Tensor = self.trunk(torch.cat([inputs, actions], 1))
        return features

    def forward(self, inputs: Tensor, actions: Tensor) -> Tensor:
        """From (batch, obs_size) and (batch, action_size): Q-values (batch,)."""
        return self.q.forward(self.features(inputs, actions)).squeeze(1)


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        (obs_size,), (action_size,) = envs.obs_shape, envs.action_shape
        self.obs_normalizer = Normalizer(obs_size) if args.normalize_obs else None
        self.reward_normalizer = RewardNormalizer() if args.normalize_rewards else None
        self.change_normalizer = Normalizer(obs_size)
        self.actor = hidden_layers(obs_size, args.actor_sizes, args)
        self.actor.append(Head(args.actor_sizes[-1], 2 * action_size))
        self.critics = nn.ModuleList(Critic(obs_size, action_size, args) for _ in range(2))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)), args.autotune)
        centre, radius = adapters.centre_and_radius(envs.single_action_space)
        self.action_centre = nn.Buffer(torch.tensor(centre))
        self.action_radius = nn.Buffer(torch.tensor(radius))
        self.device, self.is_mixed = device, network_dtype(args, device) == torch.bfloat16
        self.to(device)
        self.actor.eval()  # dropout and the like act only in the losses

    def inputs(self, obs: Array | Tensor) -> Tensor:
        """What the networks read."""
        obs = torch.as_tensor(obs, device=self.device)
        return obs.float() if self.obs_normalizer is None else self.obs_normalizer.forward(obs)

    def policy(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """A Gaussian's mean and log standard deviation, (batch, action_size). tanh squashes it."""
        mean, spread = self.actor(inputs).chunk(2, 1)
        return mean, 3.5 * spread.tanh() - 1.5  # from -5 to 2

    def choose(self, obs: Array | Tensor, sample: bool) -> Tensor:
        """Actions in [-1, 1]."""
        mean, log_std = self.policy(self.inputs(obs))
        return (mean + log_std.exp() * torch.randn_like(mean) if sample else mean).tanh()

    def for_env(self, actions: Tensor) -> Tensor:
        return self.action_centre + self.action_radius * actions

    @torch.no_grad()
    def act(self, obs: Array | Tensor, sample: bool = False) -> Tensor:
        """Sampled actions, or the mean's, ready for `envs.step`."""
        return self.for_env(self.choose(obs, sample))


# ---- Buffer ----

# The settings that make the task, of which a replay can hold only one.
TASK = "env_id", "env_kwargs", "env_wrappers"


class Replay:
    """A ring of single steps. Each knows the slot of the next one in its episode.

    Observations are held less `origin`, the first of them. So float32, which halves the memory of
    MuJoCo's, keeps the digits of one that is far from zero.
    """

    def __init__(self, envs: Envs, args: Args, task: dict[str, str]) -> None:
        size = args.buffer_size
        with user_error("no room for the replay; lower --buffer-size", MemoryError, ValueError):
            self.obs = np.zeros((size, *envs.obs_shape), np.float32)
            self.actions = np.zeros((size, *envs.action_shape), np.float32)
            self.rewards = np.zeros(size, np.float32)
            self.next_obs = np.zeros(self.obs.shape, np.float32)  # the true last one at an end
            self.alive = np.zeros(size, np.float32)  # 0 after a terminal state, and otherwise 1
            self.following = np.zeros(size, int)  # -1 at an episode's end, or until it is played
        self.origin = np.zeros(envs.obs_shape, envs.obs_dtype)
        self.latest = [-1] * envs.num_envs  # the slot of each environment's last step, likewise
        self.added = 0  # steps so far
        self.counted = 0  # those of them that the normalisers have seen
        self.falls = 0.0  # share of the last 50 or so episodes that ended in a terminal state
        self.task = task  # a resume on another would learn from the wrong steps

    def __len__(self) -> int:
        return min(self.added, len(self.obs))

    def add(self, obs: Array, action: Array, reward: float, next_obs: Array, alive: bool) -> int:
        """Store one step, and return its slot."""
        if self.added == 0:
            self.origin[:] = obs
        slot = self.added % len(self.obs)
        self.obs[slot] = obs - self.origin
        self.actions[slot] = action
        self.rewards[slot] = reward
        self.next_obs[slot] = next_obs - self.origin
        self.alive[slot] = alive
        self.following[slot] = -1
        self.added += 1
        return slot

    def link(self, env: int, slot: int, ended: bool) -> None:
        """Note that `slot` has this environment's next step."""
        if self.latest[env] >= 0:
            self.following[self.latest[env]] = slot
        self.latest[env] = -1 if ended else slot
        if ended:
            fell = not self.alive[slot]
            self.falls += (fell - self.falls) / 50

    def arrays(self) -> dict[str, Array]:
        """The filled part of each."""
        found = {name: x[: len(self)] for name, x in vars(self).items() if type(x) is np.ndarray}
        return found | {"origin": self.origin}

    def state_dict(self) -> dict[str, Any]:
        state = {name: torch.from_numpy(array) for name, array in self.arrays().items()}
        counts = {"added": self.added, "counted": self.counted, "falls": self.falls}
        return state | counts | {"task": self.task}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.task:
            if state["task"][name] != self.task[name]:
                raise ValueError(f"its replay is from another {as_flag(name)}; use --init-from")
        self.added, self.counted, self.falls = state["added"], state["counted"], state["falls"]
        if len(state["obs"]) != len(self):
            raise ValueError(f"--buffer-size does not match its {len(state['obs'])} transitions")
        for name, array in self.arrays().items():
            array[:] = state[name].numpy()


class Batch(NamedTuple):
    """Steps as the networks read them, one a row."""

    inputs: Tensor
    actions: Tensor
    rewards: Tensor  # discounted and summed, up to `next_inputs`
    next_inputs: Tensor
    discounts: Tensor  # on the value there
    changes: Tensor  # of the observation, in one step


# ---- The mathematics ----


def n_step_return(replay: Replay, slots: Array, n: int, gamma: float) -> tuple[Array, Array, Array]:
    """Follow each slot's episode for `n` steps, or as far as it goes.

    Returns the discounted sum of the rewards, the last slot, and the discount on the value of its
    next observation. That is zero after a terminal state, but not after a time limit.
    """
    last = slots
    rewards = replay.rewards[slots]
    discounts = np.full(len(slots), gamma, np.float32)
    for _ in range(n - 1):
        following = replay.following[last]
        goes_on = following >= 0
        last = np.where(goes_on, following, last)
        rewards = rewards + goes_on * discounts * replay.rewards[last]
        discounts = np.where(goes_on, gamma * discounts, discounts)
    return rewards, last, discounts * replay.alive[last]


def squashed_sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """Actions tanh(u) of a Gaussian u, and their log-densities (batch,) (eq. 26).

    The slope of tanh is written as log 4 - 2u - 2 softplus(-2u), which stays finite for any u.
    """
    noise = torch.randn_like(mean)
    u = mean + log_std.exp() * noise
    log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = math.log(4) - 2 * (u + softplus(-2 * u))
    return u.tanh(), (log_density - log_slope).sum(1)


@torch.no_grad()
def soft_target(agent: Agent, targets: nn.ModuleList, batch: Batch, args: Args) -> Tensor:
    """The rewards, plus the discounted soft value by the lower of the targets (eq. 3 and 5)."""
    actions, log_probs = squashed_sample(*agent.policy(batch.next_inputs))
    q = torch.stack([target(batch.next_inputs, actions) for target in targets]).amin(0)
    if args.centre_entropy:
        log_probs = log_probs + args.target_entropy * actions.shape[1]
    return batch.rewards + batch.discounts * (q - agent.log_alpha.exp() * log_probs)


def critic_loss(critic: Any, batch: Batch, returns: Tensor, args: Args) -> Tensor:
    """The squared error of Q (eq. 5), and that of the predicted change of the observation."""
    features = critic.features(batch.inputs, batch.actions)
    loss = mse_loss(critic.q(features).squeeze(1), returns)
    if args.dynamics_coef:
        loss = loss + args.dynamics_coef * mse_loss(critic.dynamics(features), batch.changes)
    return loss


def actor_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """The policy's loss (eq. 9), and its entropy."""
    actions, log_probs = squashed_sample(*agent.policy(batch.inputs))
    both = torch.stack([critic(batch.inputs, actions) for critic in agent.critics])
    q = both.amin(0) if args.pessimistic_actor else both.mean(0)
    alpha = agent.log_alpha.detach().exp()
    return (alpha * log_probs - q).mean(), -log_probs.detach().mean()


def scheduled(args: Args, step: int, falls: float) -> Args:
    """The settings at this step. Each of these moves linearly, if it has a final value.

    Much noise and a short horizon find a gait sooner, and then less noise sharpens it. But with a
    short horizon a last dive pays. So the discount also grows with the share of episodes that fall.
    """
    done = step / args.total_timesteps
    gamma, entropy = args.gamma, args.target_entropy
    if args.final_gamma is not None:
        gamma += max(done, falls) * (args.final_gamma - gamma)
    if args.final_target_entropy is not None:
        entropy += done * (args.final_target_entropy - entropy)
    return replace(args, gamma=gamma, target_entropy=entropy)


# ---- Collect, update, evaluate ----


def collect(
    envs: Envs, obs: Array, agent: Agent, replay: Replay, is_random: bool
) -> tuple[Array, list[Episode]]:
    """Play and store one step of each environment. Returns the next `obs`, and ended episodes."""
    with torch.inference_mode():
        chosen = agent.choose(obs, sample=True)
        if is_random:
            chosen.uniform_(-1, 1)
        actions, env_actions = chosen.cpu().numpy(), agent.for_env(chosen).cpu().numpy()
    new_obs, rewards, terminated, truncated, info = envs.step(env_actions)
    for i in range(envs.num_envs):
        slot = replay.add(obs[i], actions[i], rewards[i], info["final_obs"][i], not terminated[i])
        replay.link(i, slot, ended=terminated[i] or truncated[i])
    return new_obs, finished_episodes(info)


def update_normalizers(agent: Agent, replay: Replay) -> None:
    """Show them the steps that they have not seen: all at first, and then 200 or more at a time."""
    unseen = min(replay.added - replay.counted, len(replay))
    if replay.counted and unseen < min(200, len(replay)):
        return
    slots = np.arange(replay.added - unseen, replay.added) % len(replay)
    obs = replay.obs[slots]
    for normalizer, samples in [
        (agent.obs_normalizer, obs + replay.origin),
        (agent.reward_normalizer, replay.rewards[slots]),
        (agent.change_normalizer, replay.next_obs[slots] - obs),
    ]:
        if normalizer is not None:
            normalizer.update(torch.as_tensor(samples, device=agent.device))
    replay.counted = replay.added


def sample_batch(agent: Agent, replay: Replay, args: Args) -> Batch:
    slots = torch.randint(len(replay), (args.batch_size,)).numpy()
    obs = replay.obs[slots]
    summed, last, discounted = n_step_return(replay, slots, args.n_step, args.gamma)
    arrays = replay.actions[slots], summed, discounted, replay.next_obs[slots] - obs
    actions, rewards, discounts, changes = (torch.as_tensor(x, device=agent.device) for x in arrays)
    if agent.reward_normalizer is not None:
        rewards = agent.reward_normalizer(rewards)
    inputs = agent.inputs(obs + replay.origin)
    next_inputs = agent.inputs(replay.next_obs[last] + replay.origin)
    return Batch(inputs, actions, rewards, next_inputs, discounts, agent.change_normalizer(changes))


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    """One step. No gradient is computed for any weights but the optimiser's."""
    if not math.isfinite(loss.item()):
        raise FloatingPointError("non-finite loss")
    weights = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    optimizer.step()


def update_critics(
    agent: Agent, targets: nn.ModuleList, optimizer: Optimizer, batch: Batch, args: Args
) -> dict[str, float]:
    with torch.autocast(agent.device.type, torch.bfloat16, agent.is_mixed):
        returns = soft_target(agent, targets, batch, args)
        losses = [critic_loss(critic, batch, returns, args) for critic in agent.critics]
    loss = torch.stack(losses).sum()
    descend(optimizer, loss)
    return {"losses/qf_loss": loss.item() / len(losses), "losses/q_targets": returns.mean().item()}


def update_actor(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """And the temperature, which falls while the entropy is above its target (eq. 18)."""
    agent.actor.train()
    with torch.autocast(agent.device.type, torch.bfloat16, agent.is_mixed):
        loss, entropy = actor_loss(agent, batch, args)
    agent.actor.eval()
    alpha_loss = agent.log_alpha * (entropy - args.target_entropy * batch.actions.shape[1])
    descend(optimizer, loss + alpha_loss)
    return {
        "losses/actor_loss": loss.item(),
        "losses/alpha_loss": alpha_loss.item(),
        "losses/alpha": math.exp(agent.log_alpha.item()),
        "losses/entropy": entropy.item(),
    }


def update_targets(pairs: list[tuple[Tensor, Tensor]], tau: float) -> None:
    for target, weights in pairs:
        if target.is_floating_point():  # BatchNorm's counter is not
            target.lerp_(weights, tau)


def make_optimizer(network: nn.Module, args: Args) -> Optimizer:
    betas, rate = (0.9, args.adam_beta2), args.learning_rate
    return AdamW(network.parameters(), rate, betas, weight_decay=args.weight_decay, fused=True)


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
        targets = copy.deepcopy(agent.critics).requires_grad_(False).eval()
        replay = Replay(envs, args, run.fingerprints(TASK))
        optimizer = make_optimizer(agent.critics, args)
        actor_optimizer = make_optimizer(agent.actor, args)
        actor_optimizer.add_param_group({"params": [agent.log_alpha], "weight_decay": 0})
        parts = dict(envs=envs, agent=agent, targets=targets, replay=replay)  # all that is saved
        run.start(lambda: dict(parts, optimizer=optimizer, actor_optimizer=actor_optimizer))
        if run.step == 0:
            targets.load_state_dict(agent.critics.state_dict())  # --init-from has changed them
        states = targets.state_dict().values(), agent.critics.state_dict().values()
        pairs = list(zip(*states, strict=True))  # these share the networks' memory

        obs, _ = envs.reset(seed=run.seeds(args.num_envs))
        metrics: dict[str, float] = {}
        while run.continues():
            before, after = run.step, run.step + args.num_envs
            now = scheduled(args, before, replay.falls)
            if args.anneal_lr:
                set_learning_rate(optimizer, 1 - before / args.total_timesteps)
                set_learning_rate(actor_optimizer, 1 - before / args.total_timesteps)
            is_random = before < args.learning_starts and args.init_from is None
            with run.between_updates():
                obs, episodes = collect(envs, obs, agent, replay, is_random)

            for step in range(max(before, args.learning_starts) + 1, after + 1):
                if step % args.train_frequency == 0:
                    update_normalizers(agent, replay)
                    batch = sample_batch(agent, replay, now)
                    metrics |= update_critics(agent, targets, optimizer, batch, now)
                if step % (args.train_frequency * args.policy_frequency) == 0:
                    metrics |= update_actor(agent, actor_optimizer, batch, now)
                    update_targets(pairs, args.tau)

            run.advance(args.num_envs, episodes)
            if after % args.log_frequency < args.num_envs or after >= args.total_timesteps:
                rate = optimizer.param_groups[0]["lr"]
                run.log(metrics | {"charts/learning_rate": rate, "charts/gamma": now.gamma})
        return run.finish()


# ---- The algorithm ends here. The rest keeps the run directory and reads the command line. ----
#
# It needs only `Settings`, `PRESETS`, `make_envs`, `Agent`, `evaluate`,
# `network_dtype`, and the parts named "agent" and "envs".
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, field, fields
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import IO, Self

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
    precision = str(network_dtype(args, device)).removeprefix("torch.")
    return {"device": str(device), "precision": precision, "ranks": 1}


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

    def fingerprints(self, names: Sequence[str]) -> dict[str, str]:
        """A hash of each of these settings, and of the files that it names."""
        hashes = {}
        for name in names:
            content = json.dumps([getattr(self.args, name), self.files.get(name)], sort_keys=True)
            hashes[name] = sha256(content.encode()).hexdigest()[:16]
        return hashes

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
