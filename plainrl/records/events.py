"""Scalars from a run's TensorBoard files.

TensorBoard's own reader decodes and checks every event, which takes 13 times as long. This one
steps from record to record, and decodes only those that hold a wanted tag.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

Array = NDArray[Any]

FILES = "events.out.tfevents.*"
HEADER, FOOTER = 12, 4  # bytes round a record: its length and a checksum; another checksum
PREAMBLE = 3  # records that open a file; the last says from which step a resume goes on
LENGTH = struct.Struct("<Q")


def records(data: bytes) -> Iterator[bytes]:
    """A last record that was cut short, by a kill or because it is being written, is left out."""
    start, size = HEADER, len(data)
    while start <= size:
        end = start + LENGTH.unpack_from(data, start - HEADER)[0]
        if end + FOOTER > size:
            return
        yield data[start:end]
        start = end + FOOTER + HEADER


def read_scalars(directory: Path, tags: Iterable[str]) -> dict[str, Array]:
    """Rows of (step, minutes, value) for each of these tags that was logged.

    Each invocation has a file. Minutes leave out the pauses between them, and, as in TensorBoard,
    a resume drops what a killed run logged after its last checkpoint.
    """
    points: dict[str, list[tuple[int, float, float]]] = {tag: [] for tag in tags}
    wanted = re.compile(b"|".join(re.escape(tag.encode()) for tag in points)).search
    for file in sorted(directory.glob(FILES)):
        began = minutes_before = 0.0
        for index, record in enumerate(records(file.read_bytes())):
            if index >= PREAMBLE and not wanted(record):
                continue
            event = Event.FromString(record)
            if index < PREAMBLE and not event.HasField("summary"):
                if event.session_log.status == SessionLog.START:
                    for rows in points.values():
                        rows[:] = [row for row in rows if row[0] < event.step]
                began = event.wall_time
                minutes_before = max((rows[-1][1] for rows in points.values() if rows), default=0)
            for value in event.summary.value:
                if value.tag in points and value.HasField("simple_value"):
                    minutes = minutes_before + (event.wall_time - began) / 60
                    points[value.tag].append((event.step, minutes, value.simple_value))
    return {tag: np.array(rows) for tag, rows in points.items() if rows}


def scalar_tags(directory: Path) -> set[str]:
    files = directory.glob(FILES)
    events = (Event.FromString(record) for file in files for record in records(file.read_bytes()))
    return {v.tag for event in events for v in event.summary.value if v.HasField("simple_value")}


class Follower:
    """Tells how far a run has got, from what it has logged since the last look."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.offsets: dict[Path, int] = {}
        self.last_step = 0

    def step(self) -> int:
        if file := max(self.directory.glob(FILES), default=None):
            offset = self.offsets.get(file, 0)
            with open(file, "rb") as stream:
                stream.seek(offset)
                new = list(records(stream.read()))
            self.offsets[file] = offset + sum(HEADER + len(record) + FOOTER for record in new)
            if new:
                self.last_step = Event.FromString(new[-1]).step
        return self.last_step
