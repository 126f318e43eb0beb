"""How the peers of ppo_atari_hivemind.py find each other and exchange tensors.

What they exchange, and when, is decided by `Swarm` in that script. hivemind is an extra, so it is
imported only once a `Link` is made. Some of its private methods are overridden here, which ties
this package to one version of it.
"""

from swarm.link import Link
from swarm.messages import Plan, State, Status
from swarm.settings import Refusal
from swarm.tensors import allocate_state, gradient_of

__all__ = ["Link", "Plan", "Refusal", "State", "Status", "allocate_state", "gradient_of"]
