"""Makes a Gymnasium environment fit to learn from, or says why it cannot be.

All refusals are `gymnasium.error.Error`. docs/own_environment.md is the user's side of this, and
CONTRIBUTING.md describes the names below, which are all that scripts import.
"""

from environments.adapters.actions import Choices, Levers, Team, centre_and_radius
from environments.adapters.envs import Envs
from environments.adapters.holding import Hold
from environments.adapters.making import make
from environments.adapters.observations import Flat, Squash, flatten
from environments.adapters.refusals import is_bounded, unsuitable

__all__ = [
    "Choices",
    "Envs",
    "Flat",
    "Hold",
    "Levers",
    "Squash",
    "Team",
    "centre_and_radius",
    "flatten",
    "is_bounded",
    "make",
    "unsuitable",
]
