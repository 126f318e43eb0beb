"""The `plainrl` command, for all that can be done from outside a run. The scripts never import it.

Its modules are imported when they are needed: an exported policy must play with no torch.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from plainrl.environment import make_env
from plainrl.errors import UserError

if TYPE_CHECKING:
    from plainrl.policy import Policy

__all__ = ["UserError", "load_policy", "make_env"]


def load_policy(
    run: str | os.PathLike[str], script: str | os.PathLike[str] | None = None
) -> Policy:
    """The policy in a run directory, as a function from an observation to an action for `env.step`.

    This runs the code in the run's script.py, or in `script`: load only runs that you trust.
    """
    from plainrl.check import checked_policy

    return checked_policy(run, script)[0]
