"""Plays an exported policy from its file alone, as docs/plainrl.md shows, and prints the returns.

python -m tests.play_onnx POLICY SEED...
"""

import json
import sys

import gymnasium as gym
import numpy as np
import onnxruntime

import plainrl


def returns(path, seeds, **keywords):
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    env, found = plainrl.make_env(metadata, **keywords), []
    for seed in seeds:
        obs, total, ended, feed = env.reset(seed=seed)[0], 0.0, False, {}
        if "initial_state" in metadata:
            feed["state"] = np.float32([json.loads(metadata["initial_state"])])
        while not ended:
            if "flatten" in metadata["expects"]:
                obs = gym.spaces.flatten(env.observation_space, obs)
                obs = obs.astype(metadata["expects"].split()[0])
            if "action_mask" in metadata["expects"]:
                feed["action_mask"] = np.hstack(env.get_wrapper_attr("action_masks")())[None] > 0
            actions, *others = session.run(None, feed | {"observation": obs[None]})
            if "state" in feed:
                feed["state"] = others[-1]
            obs, reward, terminated, truncated, _ = env.step(actions[0])
            total, ended = total + reward, terminated or truncated
        found.append(float(total))
    env.close()
    return found


if __name__ == "__main__":
    print(json.dumps(returns(sys.argv[1], map(int, sys.argv[2:]))))
    assert "torch" not in sys.modules
