"""The `plainrl` command, for many runs: sweep, tune, report and export.

It drives the scripts through their command lines and run directories. They never import it.
"""

import os
from collections.abc import Callable
from typing import Any

from plainrl.errors import UserError

__all__ = ["UserError", "load_policy"]


def load_policy(
    run: str | os.PathLike[str], script: str | os.PathLike[str] | None = None
) -> Callable[[Any], Any]:
    """The policy in a run directory, as a function from an observation to an action for `env.step`.

    This runs the code in the run's script.py, or in `script`: load only runs that you trust.
    """
    from plainrl import policy  # imports torch, which the command seldom needs

    return policy.as_callable(policy.load_module(run, script))
