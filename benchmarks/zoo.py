"""Stable-Baselines3 or SBX, its twin in JAX, on a task for vectors. It needs nothing of plainrl.

    .venv-sbx/bin/python -m benchmarks.zoo sbx sac-cheetah 5000

The "zoo-" settings are those of the RL Baselines3 Zoo's hyperparams/ppo.yml.
"""

import importlib
import json
import os
import time
from typing import Any, Literal

import tyro
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

Library = Literal["stable_baselines3", "sbx"]
Work = Literal["ppo-hopper", "sac-cheetah", "zoo-cartpole", "zoo-lander", "zoo-cheetah"]


def make_model(library: Library, work: Work, seed: int) -> Any:
    peer = importlib.import_module(library)
    relu = importlib.import_module("flax.linen").relu if library == "sbx" else nn.ReLU
    shared = dict(policy="MlpPolicy", seed=seed, device="cpu")
    if work == "sac-cheetah":  # their defaults, which are the paper's
        return peer.SAC(env=make_vec_env("HalfCheetah-v5", 1, seed), **shared)
    if work == "ppo-hopper":
        return peer.PPO(
            env=VecNormalize(make_vec_env("Hopper-v5", 8, seed)),
            n_steps=256,
            batch_size=256,
            n_epochs=10,
            learning_rate=6e-4,
            policy_kwargs=dict(net_arch=[64, 64], log_std_init=-0.5),
            **shared,
        )
    if work == "zoo-cartpole":
        return peer.PPO(
            env=make_vec_env("CartPole-v1", 8, seed),
            n_steps=32,
            batch_size=256,
            n_epochs=20,
            gamma=0.98,
            gae_lambda=0.8,
            learning_rate=lambda left: 1e-3 * left,
            clip_range=lambda left: 0.2 * left,
            **shared,
        )
    if work == "zoo-lander":
        return peer.PPO(
            env=make_vec_env("LunarLander-v3", 16, seed),
            n_steps=1024,
            batch_size=64,
            n_epochs=4,
            gamma=0.999,
            gae_lambda=0.98,
            ent_coef=0.01,
            **shared,
        )
    return peer.PPO(
        env=VecNormalize(make_vec_env("HalfCheetah-v5", 1, seed), gamma=0.98),
        n_steps=512,
        batch_size=64,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.92,
        learning_rate=2.0633e-5,
        clip_range=0.1,
        ent_coef=0.000401762,
        vf_coef=0.58096,
        max_grad_norm=0.8,
        policy_kwargs=dict(
            net_arch=[256, 256], activation_fn=relu, log_std_init=-2, ortho_init=False
        ),
        **shared,
    )


def keep_to_one_core() -> None:
    """JAX has no setting for its threads."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def main(library: Library, work: Work, steps: int, /) -> None:
    """Print the rate of training on one core, once JAX has compiled."""
    keep_to_one_core()
    model = make_model(library, work, seed=1).learn(200)
    first_step, started = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    rate = (model.num_timesteps - first_step) / (time.perf_counter() - started)
    print(json.dumps({"steps_per_second": rate}))


if __name__ == "__main__":
    tyro.cli(main)
