"""Real peers of ppo_atari_hivemind.py, as processes on loopback, and what they have saved."""

import re
from contextlib import closing

import psutil
import torch

import ppo_atari_hivemind as script
from tests.scripts import FOREVER, HIVE, ROOT, Process, checkpoint, wait_for

# A round that should succeed must do so on a busy machine too. It costs no time when it does.
PATIENT = "--matchmaking-time", 20, "--averaging-timeout", 60
IMPATIENT = "--matchmaking-time", 2, "--averaging-timeout", 6


def peer(directory, *flags, rig="", **env):
    """A peer that waits for another before it plays. tests/rigged_peer.py has the rigs."""
    flags = *HIVE.flags("Match", FOREVER), "--run-dir", directory, *flags
    process = Process(ROOT / "tests/rigged_peer.py", *flags, env={"PEER_RIG": rig} | env)
    process.dir = directory
    return process


def invitation(process):
    """The flag with which others join this peer, once it has begun."""
    process.wait_until(lambda: "--initial-peers" in process.stderr)
    return re.search("--initial-peers.*", process.stderr)[0].split()


def pair(tmp_path, *flags, rigs=("", ""), second=(), **env):
    first = peer(tmp_path / "first", *flags, rig=rigs[0], **env)
    return first, peer(tmp_path / "second", *flags, *invitation(first), *second, rig=rigs[1], **env)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def saved_swarm(process):
    """A peer saves for the first time just after it has joined."""
    wait_for((process.dir / "checkpoint.pt").exists)
    return checkpoint(process.dir)["swarm"]


def networks(args):
    with closing(script.make_envs(args, 1)) as envs:
        agent = script.Agent(envs, args, torch.device("cpu"))
    return agent, torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])
