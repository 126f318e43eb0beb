"""Print the rate of an environment under random actions, with no learner: the limit for both."""

import json
import sys
import time
from typing import Any

import gymnasium as gym

from common.atari import find_rom, make_atari_envs


def main(env_id: str, seconds: float = 3.0, least_steps: int = 0) -> None:
    copies = 8 if find_rom(env_id) else 1
    env: Any = make_atari_envs(env_id, copies) if copies > 1 else gym.make(env_id)
    actions = [env.action_space.sample() for _ in range(1000)]
    env.reset(seed=0)
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or steps < least_steps:
        _, _, terminated, truncated, _ = env.step(actions[steps % len(actions)])
        if copies == 1 and (terminated or truncated):
            env.reset()
        steps += 1
    print(json.dumps({"steps_per_second": steps * copies / elapsed}))


if __name__ == "__main__":
    main(sys.argv[1], least_steps=int(sys.argv[2]) if sys.argv[2:] else 0)
