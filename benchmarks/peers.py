"""Train a Stable-Baselines3 or sb3-contrib peer with a script's settings, and print its rate."""

import json
import time
from typing import Any, Literal

import gymnasium as gym
import tyro
from sb3_contrib import TRPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
)
from torch import nn


def atari_games(subprocesses: bool) -> VecEnv:
    kind = SubprocVecEnv if subprocesses else DummyVecEnv
    return make_atari_env("ale_py:BreakoutNoFrameskip-v4", 8, seed=1, vec_env_cls=kind)


def make_car() -> gym.Env[Any, Any]:
    """In colour, and of the size that ppo_atari.py gives a picture."""
    return gym.wrappers.ResizeObservation(gym.make("CarRacing-v3", continuous=False), (84, 84))


def on_images(envs: VecEnv, device: str) -> PPO:
    return PPO(
        "CnnPolicy",
        VecFrameStack(envs, 4),
        learning_rate=lambda left: 2.5e-4 * left,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        clip_range=0.1,
        clip_range_vf=0.1,
        ent_coef=0.01,
        vf_coef=0.5,
        device=device,
    )


def on_hopper(agent: str, num_envs: int) -> PPO | TRPO:
    envs = VecNormalize(make_vec_env("Hopper-v5", num_envs, seed=1))
    shared: dict[str, Any] = dict(
        n_steps=2048 // num_envs,
        batch_size=256,
        learning_rate=6e-4,
        policy_kwargs=dict(net_arch=[64, 64], log_std_init=-0.5),
        device="cpu",
    )
    if agent == "ppo":
        return PPO("MlpPolicy", envs, n_epochs=10, **shared)
    return TRPO("MlpPolicy", envs, cg_max_steps=10, n_critic_updates=5, target_kl=0.02, **shared)


def dqn_factory(device: str) -> DQN:
    return DQN(
        "MlpPolicy",
        make_vec_env("environments:DirtFactory-v0", 1, seed=1),
        learning_rate=7e-4,
        buffer_size=50_000,
        learning_starts=1_000,
        batch_size=64,
        train_freq=4,
        tau=0.95,
        target_update_interval=5_000,
        exploration_fraction=0.25,
        exploration_final_eps=0.025,
        policy_kwargs=dict(net_arch=[128, 128], activation_fn=nn.LeakyReLU),
        device=device,
    )


def main(
    peer: Literal["ppo-atari", "car-racing", "trpo-hopper", "ppo-hopper", "dqn-factory"],
    steps: int,
    device: str = "cpu",
    num_envs: int = 1,
    subprocesses: bool = False,
) -> None:
    model: PPO | TRPO | DQN
    if peer == "ppo-atari":
        model = on_images(atari_games(subprocesses), device)
    elif peer == "car-racing":
        model = on_images(make_vec_env(make_car, 8, seed=1, vec_env_cls=SubprocVecEnv), device)
    elif peer == "dqn-factory":
        model = dqn_factory(device)
    else:
        model = on_hopper(peer.removesuffix("-hopper"), num_envs)
    started = time.perf_counter()
    model.learn(steps)
    print(json.dumps({"steps_per_second": model.num_timesteps / (time.perf_counter() - started)}))


if __name__ == "__main__":
    tyro.cli(main)
