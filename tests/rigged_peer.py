"""ppo_atari_hivemind.py, with the changes that PEER_RIG names, so that a test can stage a round."""

import asyncio
import os
import signal
import time
from pathlib import Path

import torch
from hivemind.averaging.allreduce import AllReduceRunner

import ppo_atari_hivemind as script
from swarm import Link
from swarm.averager import Averager

rig = os.environ["PEER_RIG"].split()
join, collect, update = script.Swarm.join, script.collect_rollout, script.update_agent
announce, download, exchange = Link.announce, Link.download, Averager.exchange
send = AllReduceRunner._generate_input_for_peer


def join_and_wait(swarm):
    """The first peer would be done before the second had started."""
    join(swarm)
    while not swarm.link.others():
        time.sleep(0.1)
        swarm.announce(playing=True)


def record_and_update(agent, optimizer, rollout, args):
    batch = rollout.minibatch(torch.arange(rollout.values.numel()))
    torch.save((agent.state_dict(), vars(batch)), args.run_dir / "played.pt")
    return update(agent, optimizer, rollout, args)


def collect_slowly(*arguments):
    time.sleep(2)
    return collect(*arguments)


def download_slowly(link):
    state = download(link)
    time.sleep(3)
    return state


def exchange_with_poison(averager, tensors, plan, weight):
    return exchange(averager, [*tensors[:-1], tensors[-1] * torch.nan], plan, weight)


async def send_half_and_die(runner, peer_index):
    async for message in send(runner, peer_index):
        yield message
        os.kill(os.getppid(), signal.SIGKILL)  # this runs in the peer's averager process
        await asyncio.sleep(60)


script.Swarm.join = join_and_wait
if "lockstep" in rig:  # always wait, so that the clock does not decide who plays
    script.Swarm.pace = property(lambda swarm: 0.0, lambda swarm, seconds: None)
if "lasting" in rig:  # a busy machine does not make this peer look dead
    Link.announce = lambda link, status, lifetime: announce(link, status, lifetime + 60)
if "deaf" in rig:  # no state can be had while this file exists
    Link.download = lambda link: None if Path(os.environ["DEAF"]).exists() else download(link)
if "record" in rig:
    script.update_agent = record_and_update
if "slow" in rig:
    script.collect_rollout = collect_slowly
if "far" in rig:
    Link.download = download_slowly
if "poison" in rig:
    Averager.exchange = exchange_with_poison
if "die" in rig:
    AllReduceRunner._generate_input_for_peer = send_half_and_die
script.main()
