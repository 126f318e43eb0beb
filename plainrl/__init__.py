"""The `plainrl` command, for all that can be done from outside a run.

Its modules are imported when they are needed: an exported policy must play with no torch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from plainrl.errors import UserError

if TYPE_CHECKING:
    from gymnasium import Env

    from plainrl.play.films import Film
    from plainrl.play.policy import Policy
    from plainrl.play.saved import Place

__all__ = ["UserError", "film", "load_policy", "make_env"]


def load_policy(run: Place, script: Place | None = None, eval_actions: str | None = None) -> Policy:
    """The policy in a run directory, as a function from an observation to an action for `env.step`.

    `eval_actions` is "sampled" or "likeliest"; by default it acts as the run evaluates.
    This runs the code in the run's script.py, or in `script`: load only runs that you trust.
    """
    from plainrl.play.loading import checked_policy
    from plainrl.play.saved import Saved

    return checked_policy(Saved(run, script), eval_actions)[0]


def film(
    run: Place, seed: int | None = None, max_steps: int = 1000, script: Place | None = None
) -> Film:
    """An episode of a run's evaluation. It needs no screen, and a notebook shows it inline.

    This runs the code in the run's script.py, or in `script`: film only runs that you trust.
    """
    from plainrl.play.films import shoot

    return shoot(run, seed, max_steps, script)


def make_env(metadata: Mapping[str, str], **keywords: Any) -> Env[Any, Any]:
    """The environment for an exported policy, from its file's metadata.

    This imports the modules that the metadata names: use only files that you trust.
    """
    from plainrl.play.recipe import Recipe

    return Recipe.read(metadata).make(**keywords)
