"""Text in --env-kwargs and the like may be a password, so it is shown only to a user who asks."""

from collections.abc import Collection
from typing import Any

HIDDEN = "<hidden>"


def hide_text(value: Any) -> Any:
    """`value` with every text hidden, at any depth. Keys and numbers stay."""
    if isinstance(value, dict):
        return {key: hide_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [hide_text(inner) for inner in value]
    return HIDDEN if isinstance(value, str) else value


def without_free_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings that are fit to share. Those that are flags of their own, such as --level, stay."""
    return {name: hide_text(x) if isinstance(x, dict) else x for name, x in settings.items()}


def texts_in(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    if not isinstance(value, Collection) or hasattr(value, "shape"):
        return []
    return [text for inner in value for text in texts_in(inner)]
