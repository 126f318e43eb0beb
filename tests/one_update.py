"""One update of trpo_mpi.py on a fixed rollout, shared out over however many ranks there are.

`python tests/one_update.py PREFIX` saves what each rank ends with, and then makes them disagree.
"""

import sys

import numpy as np
import torch

import trpo_mpi as trpo

rank, ranks = trpo.world().rank, trpo.world().size
for name in ("trpo", "ppo"):
    args = trpo.Args(name, "Pendulum-v1", num_envs=4, num_steps=32, hidden_size=8, ent_coef=0.01)
    trpo.set_up_torch(args)
    agent = trpo.Agent(trpo.Task(args), args)
    rollout, rng = trpo.Rollout(32, 4, 3, 1), np.random.default_rng(0)
    for field, array in vars(rollout).items():
        noise = rng.normal(size=array.shape).T + np.arange(4)[:, None] / 4  # the ranks' data differ
        array[:] = noise.T > 1.5 if array.dtype == bool else noise.T
        setattr(rollout, field, np.split(array, ranks, axis=1)[rank].copy())
    optimizer = torch.optim.Adam((agent if name == "ppo" else agent.critic).parameters(), eps=1e-3)
    stats = trpo.update(agent, optimizer, rollout, 1.0, rng, args)
    trpo.check_agreement(agent)
    torch.save((agent.state_dict(), stats), f"{sys.argv[1]}-{name}-{rank}.pt")

agent.log_std.data += 1e-6 * rank
try:
    trpo.check_agreement(agent)
except RuntimeError as error:
    print(error)
