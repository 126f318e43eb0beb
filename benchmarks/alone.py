"""Print the rate of an environment under random actions, with no learner: the limit for both."""

import json
import sys
import time
from typing import Any

import gymnasium as gym

from common.atari import AtariEnvs, atari_options


def main(env_id: str, seconds: float = 3.0, least_steps: int = 0) -> None:
    options = atari_options(env_id, {}, sticky_actions=0.0)
    copies = 8 if options else 1
    env: Any = AtariEnvs(options, copies) if options else gym.make(env_id)
    actions = [env.action_space.sample() for _ in range(1000)]
    env.reset(seed=list(range(copies)) if options else 0)
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or steps < least_steps:
        _, _, terminated, truncated, _ = env.step(actions[steps % len(actions)])
        if copies == 1 and (terminated or truncated):
            env.reset()
        steps += 1
    print(json.dumps({"steps_per_second": steps * copies / elapsed}))


if __name__ == "__main__":
    main(sys.argv[1], least_steps=int(sys.argv[2]) if sys.argv[2:] else 0)
