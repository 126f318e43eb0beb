"""Faults to plant in copies of the scripts and recipes, as edits of their text.

They are of the kinds that users of other libraries have reported. benchmarks/check.py counts how
many of them `plainrl check` finds.
"""

from pathlib import Path
from typing import NamedTuple

from recipes.refresh import apply

ROOT = Path(__file__).resolve().parents[1]
PPO, DQN, BDQ, TRPO = "ppo_atari", "dqn_factory", "bdq_bipedal", "trpo_mpi"


class Fault(NamedTuple):
    script: str  # or a recipe
    old: str
    new: str
    check: str  # words from the line of the check that should fail
    flags: str = ""


FAULTS = {
    "the policy climbs its loss": Fault(
        PPO, "policy_loss = -torch.min(", "policy_loss = torch.min(", "it learns"
    ),
    "actions are clipped to the bounds, and not mapped": Fault(
        TRPO,
        "return self.action_centre + self.action_radius * actions",
        "return actions",
        "it learns",
    ),
    "the action is stored with the next observation": Fault(
        BDQ, "replay.add(obs, bins,", "replay.add(new_obs, bins,", "it learns"
    ),
    "the mask of terminal states is inverted": Fault(
        DQN, "self.alive[slot] = not terminated[i]", "self.alive[slot] = terminated[i]", "credit"
    ),
    "the target network is never updated": Fault(
        DQN, "move_target(target, agent, args.tau)", "pass", "credit"
    ),
    "PPO takes a time limit for a terminal state": Fault(
        PPO, "if timed_out:  #", "if False:  #", "time limit"
    ),
    "TRPO takes a time limit for a terminal state": Fault(
        TRPO, "* ~rollout.terminated", "* ~rollout.ended", "time limit"
    ),
    "BDQ takes a time limit for a terminal state": Fault(
        BDQ, "self.alive[slot] = not terminated[i]", "self.alive[slot] = not ended[i]", "time limit"
    ),
    "the replay stores the next episode's first observation": Fault(
        DQN, 'rewards, info["final_obs"], terminated', "rewards, new_obs, terminated", "time limit"
    ),
    "PPO bootstraps from the next episode's first observation": Fault(
        PPO, 'values(info["final_obs"][timed_out])', "values(obs[timed_out])", "time limit"
    ),
    "n-step returns run on into the next episode": Fault(
        BDQ, "self.latest[i] = -1 if ended[i] else slot", "self.latest[i] = slot", "time limit"
    ),
    "advantages run on into the next episode": Fault(
        TRPO, "gamma * lam * ~ended[t] *", "gamma * lam *", "time limit"
    ),
    "PPO bootstraps a terminal state": Fault(
        PPO,
        "flatnonzero(truncated & ~terminated)",
        "flatnonzero(truncated | terminated)",
        "terminal",
    ),
    "TRPO bootstraps a terminal state": Fault(TRPO, " * ~rollout.terminated", "", "terminal"),
    "DQN bootstraps a terminal state": Fault(
        DQN, "discounts * replay.alive[last]", "discounts", "terminal"
    ),
    "a clipped score is logged": Fault(
        PPO, "Episode(float(score),", "Episode(float(np.sign(score)),", "score"
    ),
    "only one of the episodes that end on a step is logged": Fault(
        DQN,
        "return new_obs, finished_episodes(info)",
        "return new_obs, finished_episodes(info)[:1]",
        "score",
    ),
    "episode lengths are off by one": Fault(TRPO, "int(length),", "int(length) - 1,", "score"),
    "the log standard deviation is never trained": Fault(
        TRPO,
        "parameters = parameters_behind(surrogate, agent)",
        "parameters = list(agent.actor.parameters())",
        "moves",
    ),
    "curiosity is left out of the optimiser": Fault(
        DQN, "[*agent.parameters(), *curiosity.parameters()]", "[*agent.parameters()]", "moves"
    ),
    "the optimiser is left out of the checkpoint": Fault(
        TRPO, "agent=agent, optimizer=optimizer)", "agent=agent)", "is saved"
    ),
    "the target network is left out of the checkpoint": Fault(
        DQN, "                target=target,\n", "", "is saved"
    ),
    "the replay is left out of the checkpoint": Fault(
        BDQ, "optimizer=optimizer, replay=replay)", "optimizer=optimizer)", "resume"
    ),
    "the observations' statistics are not saved": Fault(
        TRPO,
        "self.scale = nn.Buffer(torch.zeros(shape, dtype=torch.float64))",
        "self.scale = torch.zeros(shape, dtype=torch.float64)",
        "saved policy",
    ),
    "evaluation plays bins, and not their actions": Fault(
        BDQ, "return self.actions_of(q.argmax(-1))", "return q.argmax(-1) / 25", "saved policy"
    ),
    "exploration is not seeded": Fault(
        BDQ, 'default_rng(run.seeds(1, "exploration and replay"))', "default_rng()", "one seed"
    ),
    "the environments are not seeded": Fault(
        PPO, "envs.reset(seed=run.seeds(args.num_envs))", "envs.reset()", "one seed"
    ),
    "exploration starts over on a resume": Fault(
        DQN,
        "epsilon = epsilon_at(before, args)",
        "epsilon = epsilon_at(before - run.first_step, args)",
        "resume",
    ),
    "a resume overwrites the target network": Fault(DQN, "if run.step == 0:", "if True:", "resume"),
    "a checkpoint holds a NumPy number": Fault(
        BDQ, "self.max_priority = 1.0", "self.max_priority = np.float64(1)", "it runs"
    ),
    "a schedule with % misses its steps": Fault(
        BDQ,
        "if times_due(before, after, args.target_network_frequency):",
        "if after % args.target_network_frequency == 0:",
        "credit",
    ),
    "a failed line search keeps its last step": Fault(
        TRPO, "    assign(parameters, old_parameters)\n", "", "it learns"
    ),
    "indices are made on the CPU": Fault(
        PPO, "rollout.values.numel(), device=agent.device)", "rollout.values.numel())", "device"
    ),
    "curiosity stays on the CPU": Fault(
        DQN, "Curiosity(envs, args).to(run.device)", "Curiosity(envs, args)", "device"
    ),
    "NumPy reads a tensor on the GPU": Fault(
        BDQ, ".argmax(-1).cpu().numpy()", ".argmax(-1).numpy()", "device"
    ),
    "a CUDA graph's output is fed back": Fault(
        "ppo_lstm", "state = state.clone()", "pass", "device", "--cuda-graphs"
    ),
}


def write_copy(name: str, folder: Path) -> Path:
    """A copy of a script, or a recipe's result."""
    copy, patch = folder / f"{name}.py", ROOT / "recipes" / f"{name}.patch"
    if patch.exists():
        apply(patch, copy)
    else:
        copy.write_bytes((ROOT / copy.name).read_bytes())
    return copy


def plant(fault: Fault, folder: Path) -> Path:
    copy = write_copy(fault.script, folder)
    text = copy.read_text("utf-8")
    if text.count(fault.old) != 1:
        raise ValueError(f"{fault.script} has {text.count(fault.old)} of {fault.old!r}, and not 1")
    copy.write_text(text.replace(fault.old, fault.new), "utf-8")
    return copy
