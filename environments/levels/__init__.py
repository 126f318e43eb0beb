"""Reads the dirt factory's levels: the text files in this folder, or a user's own."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WALL, DOOR, FLOOR = "#", "D", "-. "
MAX_SIDE = 128
SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.txt"))}


class LevelError(ValueError):
    """A level that cannot be played. The message says where and why."""


def read_level(level: str, least_floor: int = 2) -> NDArray[np.str_]:
    """The characters of a shipped level or of a file, as (rows, columns)."""
    try:
        data = SHIPPED.get(level, Path(level)).read_bytes()
    except OSError as error:
        names = ", ".join(SHIPPED)
        raise LevelError(f"{level}: {error.strerror}; give a file, or one of {names}") from error
    text = data.decode(json.detect_encoding(data), errors="replace")  # UTF-8 or 16, BOM or not
    lines = text.splitlines()
    # Blank lines round the level do not count, unless they are full rows of spaces.
    width = next((len(line) for line in lines if line.strip()), 0)
    drawn = [i for i, line in enumerate(lines) if line.strip() or len(line) == width] or [0]
    first, rows = drawn[0], lines[drawn[0] : drawn[-1] + 1] or [""]

    def refuse(row: int, column: int, problem: str) -> LevelError:
        return LevelError(f"{level}, line {first + row + 1}, column {column + 1}: {problem}")

    for y, row in enumerate(rows):
        for x, char in enumerate(row):
            if char not in WALL + DOOR + FLOOR:
                raise refuse(y, x, f"unknown character {char!r}; use #, D, -, . or a space")
            if max(x, y) >= MAX_SIDE:
                raise refuse(y, x, f"a level has at most {MAX_SIDE} rows and {MAX_SIDE} columns")
        if len(row) != width:
            problem = f"this row has {len(row)} cells, the first has {width} (a space is a cell)"
            raise refuse(y, min(len(row), width), problem)
    for x in (0, width - 1) if width else ():
        if all(row[x] == " " for row in rows):  # more likely stray than a corridor
            raise refuse(
                0, x, "every row has a space at this edge; remove it, or write . for floor"
            )
    floor = sum(char in FLOOR for row in rows for char in row)
    if floor < least_floor:
        problem = f"the level ends with {floor} floor cells, and needs at least {least_floor}"
        raise refuse(len(rows) - 1, max(width - 1, 0), problem)
    return np.array([list(row) for row in rows])
