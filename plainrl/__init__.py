"""The `plainrl` command, for all that can be done from outside a run. The scripts never import it.

Its modules are imported when they are needed: an exported policy must play with no torch.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from plainrl.errors import UserError

if TYPE_CHECKING:
    from gymnasium import Env

    from plainrl.play.policy import Policy

__all__ = ["UserError", "load_policy", "make_env"]


def load_policy(
    run: str | os.PathLike[str], script: str | os.PathLike[str] | None = None
) -> Policy:
    """The policy in a run directory, as a function from an observation to an action for `env.step`.

    This runs the code in the run's script.py, or in `script`: load only runs that you trust.
    """
    from plainrl.play.verify import checked_policy

    return checked_policy(run, script)[0]


def make_env(metadata: Mapping[str, str], **keywords: Any) -> Env[Any, Any]:
    """The environment for an exported policy, from its file's metadata.

    This imports the modules that the metadata names: use only files that you trust.
    """
    from plainrl.play.recipe import Recipe

    return Recipe.read(metadata).make(**keywords)
