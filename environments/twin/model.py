"""The model's numbers, and the record that holds one runner.

A vector in the plane is a complex number, x + iy, so that a product with exp(iθ) turns it by θ.
The nine coordinates are the pelvis's x and y, and then an angle for each of the seven segments:
the pelvis with the trunk, the right thigh, shank and foot, and the left ones.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from environments.learning_to_run import JOINTS, MEASURED, MOST_OBSTACLES, Array

TABLES = json.loads(Path(__file__).with_name("model.json").read_bytes())
COORDINATES = ["pelvis_tx", "pelvis_ty", "pelvis_tilt", *JOINTS]
ANGLE = 2  # a segment's angle is coordinate ANGLE + segment


def column(rows: list[dict[str, Any]], name: str) -> Array:
    return np.array([row[name] for row in rows])


def shared(rows: list[dict[str, Any]], name: str) -> float:
    """A number that is the same in every row."""
    (value,) = {row[name] for row in rows}
    return float(value)


def planar(points: Array) -> Array:
    return points[..., 0] + 1j * points[..., 1]


# Compiled code reads and writes these fields as attributes, and so allocates nothing.
RUNNER = np.dtype(
    [
        # The state.
        ("q", float, 9),  # coordinates
        ("u", float, 9),  # their speeds
        ("activation", float, 18),
        ("fibre", float, 18),  # length
        # The last substep's rates, which are the first guess at the next one's.
        ("acceleration", float, 9),
        ("fibre_speed", float, 18),
        # What the task sets.
        ("excitation", float, 18),
        ("max_force", float, 18),
        ("obstacles", float, (MOST_OBSTACLES, 3)),
        ("num_obstacles", int),
        # The skeleton. Places are measured from the pelvis, along the ground's axes.
        ("turn", complex, 7),  # exp(iθ) of each segment
        ("origin", complex, 7),
        ("pivot", complex, 7),  # the point about which its joint turns it
        ("knee_curves", complex, (2, 3, 3)),  # leg, curve, derivative
        ("mass_matrix", float, (9, 9)),
        ("force", float, 9),  # generalised, but for those of the ground and the limits
        # The muscles.
        ("length", float, 18),  # of the whole path
        ("moment_arm", float, (18, 3)),  # about the hip, knee and ankle
        ("tension", float, 18),
        # The contacts: right heel, right toe, left heel, left toe.
        ("hertz_force", float, 4),
        ("jacobian", complex, (4, 9)),  # of the point that touches the ground
        ("ground_force", complex, 4),
        ("obstacle_force", complex, 4),
        ("limit_torque", float, 6),
        # The integrator's linear system.
        ("mid_u", float, 9),
        ("matrix", float, (9, 9)),
        ("residual", float, 9),
        # What the task observes.
        ("measured", float, MEASURED),
    ],
    align=True,
)
Runner = Any  # one record of that type
