"""How a check can end, other than by passing."""

import traceback
from pathlib import Path

from plainrl.errors import one_line


class Failed(Exception):
    """The script has a fault."""

    def __init__(self, seen: str, right: str, cause: str) -> None:
        super().__init__(seen)
        self.seen, self.right, self.cause = seen, right, cause


class Crashed(Failed):
    """The script raised `error`. The innermost of its own lines is given as the cause."""

    def __init__(self, error: BaseException, script: Path) -> None:
        self.error = first = error
        while first.__cause__:  # the script may have reworded it
            first = first.__cause__
        self.first_error = first
        place = "outside the script's own lines"
        for frame in traceback.extract_tb(first.__traceback__):
            if frame.filename == str(script):
                place = f"{script.name}, line {frame.lineno}, in {frame.name}: {frame.line}"
        super().__init__(one_line(f"{type(error).__name__}: {error}"), "it runs to its end", place)


class Skipped(Exception):
    """The check says nothing about this script, for the reason given."""
