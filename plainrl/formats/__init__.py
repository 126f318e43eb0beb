"""Turns what formats 1 to 3 stored into today's settings, checkpoints and records.

No other code knows of those formats. docs/formats.md is the user's side of this.
"""

from pathlib import Path
from typing import Any

from plainrl.formats.exports import upgrade_metadata
from plainrl.formats.fitting import fit_to_weights
from plainrl.formats.records import upgrade_records, upgrade_run
from plainrl.formats.releases import script_for
from plainrl.formats.settings import upgrade_config

__all__ = [
    "fit_to_weights",
    "script_for",
    "upgrade_checkpoint",
    "upgrade_config",
    "upgrade_metadata",
    "upgrade_records",
    "upgrade_run",
]


def upgrade_checkpoint(
    checkpoint: dict[str, Any], path: Path, parts: dict[str, Any], args: Any
) -> dict[str, Any]:
    """The content of an old checkpoint.pt or best.pt, as today's `parts` load it."""
    from plainrl.formats import checkpoints  # it needs torch, and an exported policy has none

    return checkpoints.upgrade(checkpoint, path, parts, args)
