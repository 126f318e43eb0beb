"""`LearningToRunFast-v0`: the running task, simulated by the twin."""

import math

import numpy as np

from environments.learning_to_run import (
    BODIES,
    MEAN_RADIUS,
    MUSCLES,
    OBSERVATIONS,
    PSOAS,
    STEP_SECONDS,
    Array,
    RunningTask,
)
from environments.twin.compiling import cached, compiled
from environments.twin.contact import limit_torque
from environments.twin.model import ANGLE, COORDINATES, RUNNER, TABLES, Runner, column
from environments.twin.skeleton import (
    FOOT,
    SEGMENTS,
    THIGH,
    centre_of_mass,
    fill_mass_matrix,
    locate,
    place_segments,
)
from environments.twin.stepping import substep

START = np.zeros(1, RUNNER)
START["q"] = [TABLES["start"][name] for name in COORDINATES]
START["activation"] = column(2 * TABLES["muscles"], "start_activation")
START["fibre"] = column(2 * TABLES["muscles"], "start_fibre")
START["max_force"] = column(2 * TABLES["muscles"], "max_force")
WEAKENED = [MUSCLES.index(name) for name in PSOAS]

# Each of OpenSim's bodies: its segment, and its origin in that segment's frame.
ORIGINS = {
    name.replace("_r", "_l") if segment > FOOT else name: (segment, complex(*place))
    for segment, table in enumerate(SEGMENTS)
    for name, place in table["bodies"].items()
}
BODY_SEGMENT, BODY_ORIGIN = map(np.array, zip(*(ORIGINS[name] for name in BODIES), strict=True))

# Where each thing goes in an observation.
Q_AT = np.array([OBSERVATIONS.index(name) for name in COORDINATES])
U_AT = np.array([OBSERVATIONS.index(f"speed_{name}") for name in COORDINATES])
CENTRE_AT, CENTRE_SPEED_AT = OBSERVATIONS.index("x_centre"), OBSERVATIONS.index("x_centre_speed")
BODY_AT = np.array([OBSERVATIONS.index(f"x_{name}") for name in BODIES])


@compiled
def record(r: Runner, at: int, vector: complex) -> None:
    r.measured[at], r.measured[at + 1] = vector.real, vector.imag


@compiled
def measure(r: Runner) -> None:
    place_segments(r)
    fill_mass_matrix(r)
    for i in range(9):
        r.measured[Q_AT[i]], r.measured[U_AT[i]] = r.q[i], r.u[i]
    pelvis = complex(r.q[0], r.q[1])
    centre, velocity = centre_of_mass(r)
    record(r, CENTRE_AT, pelvis + centre)
    record(r, CENTRE_SPEED_AT, velocity)
    for i in range(len(BODY_AT)):
        record(r, BODY_AT[i], pelvis + locate(r, BODY_SEGMENT[i], BODY_ORIGIN[i]))


@cached
def advance(runners: Array, h: float, substeps: int) -> float:
    """Take substeps of h seconds, and measure the body. Returns the norm of the limit torques."""
    r = runners[0]
    for _ in range(substeps):
        substep(r, h)
    measure(r)
    squares = 0.0
    for joint in range(6):
        i = ANGLE + THIGH + joint
        squares += limit_torque(joint, r.q[i], r.u[i])[0] ** 2
    return math.sqrt(squares)


class LearningToRunFast(RunningTask):
    """The task in the twin, which integrates each step of 0.01 s in `substeps` equal parts."""

    def __init__(
        self,
        difficulty: int = 2,
        max_obstacles: int = 3,
        relative_observations: bool = False,
        render_mode: str | None = None,
        substeps: int = 10,
        coached: bool = False,
        mean_radius: float = MEAN_RADIUS,
    ) -> None:
        super().__init__(
            difficulty, max_obstacles, relative_observations, render_mode, coached, mean_radius
        )
        if not isinstance(substeps, int) or substeps < 10:
            raise ValueError(f"substeps must be a whole number, at least 10, not {substeps}")
        self.substeps = substeps

    def restart(self) -> None:
        self.runners = START.copy()  # an array of one, as numba takes that faster than a record
        runner = self.runners[0]
        runner["max_force"][WEAKENED] *= self.strengths
        runner["obstacles"][: self.num_obstacles] = self.obstacles.reshape(-1, 3)
        runner["num_obstacles"] = self.num_obstacles
        advance(self.runners, 0.0, 0)

    def simulate(self, levels: Array) -> float:
        self.runners["excitation"] = levels
        return advance(self.runners, STEP_SECONDS / self.substeps, self.substeps)

    def measure(self) -> Array:
        measured: Array = self.runners["measured"][0]
        return measured

    def locate(self, body: str) -> Array:
        runner, (segment, point) = self.runners[0], ORIGINS[body]
        place = runner["origin"][segment] + runner["turn"][segment] * point
        return np.array([runner["q"][0] + place.real, runner["q"][1] + place.imag])
