"""Train Tianshou's BDQ with the settings of speed.py's case, and print its rate.

It runs in Tianshou's own Python environment: `python peer_tianshou.py STEPS DEVICE`.
"""

import json
import sys
import time
from typing import Any

import gymnasium as gym
from tianshou.algorithm.modelfree.bdqn import BDQN, BDQNPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import ContinuousToDiscrete, DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import BranchingNet


def make_env() -> Any:
    return ContinuousToDiscrete(gym.make("BipedalWalker-v3"), 25)


def main(steps: int, device: str) -> None:
    network = BranchingNet(
        state_shape=24,
        num_branches=4,
        action_per_branch=25,
        common_hidden_sizes=[512, 256],
        value_hidden_sizes=[128],
        action_hidden_sizes=[128],
    ).to(device)
    policy = BDQNPolicy(model=network, action_space=make_env().action_space, eps_training=0.73)
    algorithm = BDQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-4), target_update_freq=80)
    envs, replay = DummyVectorEnv([make_env] * 20), VectorReplayBuffer(100_000, 20)
    collector = Collector(algorithm, envs, replay, exploration_noise=True)

    def train(count: int) -> None:
        settings = OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=count,
            collection_step_num_env_steps=20,
            update_step_num_gradient_steps_per_sample=1 / 20,
            batch_size=512,
            verbose=False,
            show_progress=False,
        )
        algorithm.run_training(settings)

    train(200)  # not timed: it compiles Tianshou's Numba functions
    started = time.perf_counter()
    train(steps)
    print(json.dumps({"steps_per_second": steps / (time.perf_counter() - started)}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
