"""Plays episodes with an exported policy and no torch, and prints their returns as JSON.

python -m tests.play_onnx POLICY KWARGS SEED...
"""

import json
import sys

import gymnasium as gym
import numpy as np
import onnxruntime

import environments  # noqa: F401  (registers the dirt factory)
from common.atari import make_atari_envs


def play(session, kwargs, seed):
    env_id = session.get_modelmeta().custom_metadata_map["env_id"]
    frames = len(session.get_inputs()[0].shape) == 4
    if frames:
        env = make_atari_envs(env_id, 1, serve=True, keep_grids=True)
    else:
        env = gym.make(env_id, **kwargs)
    obs, _ = env.reset(seed=[seed] if frames else seed)
    total, ended = 0.0, False
    while not ended:
        if not frames:
            obs = gym.spaces.flatten(env.observation_space, obs)[None].astype(np.float32)
        (actions,) = session.run(["action"], {"observation": obs})
        obs, reward, terminated, truncated, _ = env.step(actions if frames else actions[0])
        total, ended = total + np.asarray(reward).item(), terminated or truncated
    env.close()
    return total


if __name__ == "__main__":
    path, kwargs, *seeds = sys.argv[1:]
    session = onnxruntime.InferenceSession(path)
    print(json.dumps([play(session, json.loads(kwargs), int(seed)) for seed in seeds]))
    assert "torch" not in sys.modules
