"""What peers tell each other."""

from typing import NamedTuple

from torch import Tensor


class Status(NamedTuple):
    """Where a peer is. The one that is furthest on compares as the greatest."""

    epoch: int
    step: int
    samples: int  # of this epoch, with the rollout that it is playing
    due: float  # when that rollout should end; 0 while it waits for the round
    addresses: list[str]


class Plan(NamedTuple):
    """What a peer brings to an averaging."""

    kind: str  # "weights" or "gradients"
    epoch: int
    peers: int
    step: int
    samples: int


class State(NamedTuple):
    """The swarm as its last round left it: what a peer needs in order to join."""

    epoch: int
    step: int
    tensors: list[Tensor]
