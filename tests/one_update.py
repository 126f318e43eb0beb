"""trpo_mpi.py's `train` for one update on a fixed rollout, shared out over however many ranks.

`python tests/one_update.py PREFIX` saves what each rank ends with, and then makes them disagree.
"""

import sys

import numpy as np
import torch

import trpo_mpi as trpo

rank, ranks = trpo.world().rank, trpo.world().size


def collect(envs, obs, agent, rollout, args):
    rng = np.random.default_rng(0)
    for name, own in vars(rollout).items():
        noise = rng.normal(size=(32, 4, *own.shape[2:])).T + np.arange(4)[:, None] / 4
        whole = noise.T if name != "ended" and own.dtype.kind == "f" else noise.T > 1
        own[:] = np.split(whole, ranks, axis=1)[rank]  # the ranks' data differ
    return obs, []


def update_agent(agent, *others):
    seen.extend([agent, update(agent, *others)])
    return seen[-1]


update, trpo.update_agent, trpo.collect = trpo.update_agent, update_agent, collect
for name, env_id in ("trpo", "CartPole-v1"), ("trpo", "Pendulum-v1"), ("ppo", "Pendulum-v1"):
    seen, prefix = [], f"{sys.argv[1]}-{name}-{env_id}"
    sizes = dict(num_envs=4 // ranks, num_steps=32, total_timesteps=128, hidden_size=8)
    args = trpo.Args(
        agent=name, env_id=env_id, **sizes, ent_coef=0.01, eval_episodes=0, run_dir=prefix
    )
    trpo.train(args)
    agent, metrics = seen
    torch.save((agent.state_dict(), metrics), f"{prefix}-{rank}.pt")

agent.log_std.data += 1e-6 * rank
try:
    trpo.check_agreement(agent)
except RuntimeError as error:
    print(error)
