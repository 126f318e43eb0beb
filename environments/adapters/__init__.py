"""Makes a Gymnasium environment fit to learn from, or says why it cannot be.

All refusals are `gymnasium.error.Error`. docs/own_environment.md is the user's side of this.
"""

# ruff: noqa: F401  (these are the names that scripts use)

from environments.adapters.actions import ActionMap, Bins, Choices, Levers, Team, joint_actions
from environments.adapters.envs import Envs, Episode, make_envs
from environments.adapters.exam import Exam, Outcome, check_drawing, summarise
from environments.adapters.identity import differences, identify
from environments.adapters.keywords import stored_settings, without_secrets
from environments.adapters.making import is_bounded, make, own_spaces, unsuitable
from environments.adapters.observations import Compressed, Flat, Squash, flatten
from environments.adapters.seeds import derive_seeds, fork_globals, seed_globals
from environments.adapters.shaping import Task
from environments.adapters.vector import STOPS, Suspendable, make_vector
