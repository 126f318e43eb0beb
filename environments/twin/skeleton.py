"""Seven rigid segments in a plane: M(q) du/dt = forces - bias(q, u).

The algorithms are those of Featherstone 2008, Rigid Body Dynamics Algorithms, chapters 5 and 6.
The knee's centre slides as the knee bends (Yamaguchi and Zajac 1989).
"""

import math

import numpy as np

from environments.learning_to_run import Array
from environments.twin.compiling import compiled
from environments.twin.model import ANGLE, TABLES, Runner, column, planar

SEGMENTS = TABLES["segments"] + TABLES["segments"][1:]
PARENT = np.array([-1, 0, 1, 2, 0, 4, 5])
MASS, INERTIA = column(SEGMENTS, "mass"), column(SEGMENTS, "inertia")
CENTRE = planar(column(SEGMENTS, "centre"))  # of mass, in the segment's own frame
JOINT = planar(column(SEGMENTS, "joint"))  # in the parent's frame
GRAVITY = complex(*TABLES["gravity"])
THIGH, SHANK, FOOT = 1, 2, 3  # of the right leg; the left leg's are three further on


def hermite_cubics(knots: Array, places: Array, slopes: Array) -> Array:
    """The cubics with these places and slopes at the knots, as (piece, curve, power)."""
    width = np.diff(knots)[:, None]
    chord = np.diff(places, axis=0) / width
    square = (3 * chord - 2 * slopes[:-1] - slopes[1:]) / width
    cube = (slopes[:-1] + slopes[1:] - 2 * chord) / width**2
    return np.stack([places[:-1], slopes[:-1], square, cube], axis=-1)


# Three points move with the knee's angle: its centre (curve 0) and the quadriceps' two insertions.
KNOTS = column(TABLES["knots"], "angle")
CUBICS = hermite_cubics(KNOTS, *(planar(column(TABLES["knots"], c)) for c in ("places", "slopes")))
KNEE_RANGE = tuple(TABLES["knee_range"])
AT_RANGE_ENDS = planar(column(TABLES["knots"], "places"))[np.searchsorted(KNOTS, KNEE_RANGE)]


@compiled
def dot(a: complex, b: complex) -> float:
    return a.real * b.real + a.imag * b.imag


@compiled
def cross(a: complex, b: complex) -> float:
    return a.real * b.imag - a.imag * b.real


@compiled
def rotation(angle: float) -> complex:
    return complex(math.cos(angle), math.sin(angle))


@compiled
def follow_knee(angle: float, curves: Array) -> None:
    """Fill `curves` with each moving point's place, and its two derivatives by the angle.

    Outside the knee's stated range OpenSim holds the insertions at their last place, and yet goes
    on using their derivatives. So there the quadriceps' moment arm is not -d length / d angle.
    """
    piece = 0
    for knot in range(1, len(KNOTS) - 1):
        piece += angle >= KNOTS[knot]
    t = angle - KNOTS[piece]
    for curve in range(3):
        cubic = CUBICS[piece, curve]
        a, b, c, d = cubic[0], cubic[1], cubic[2], cubic[3]
        curves[curve, 0] = a + t * (b + t * (c + t * d))
        curves[curve, 1] = b + t * (2 * c + t * 3 * d)
        curves[curve, 2] = 2 * c + t * 6 * d
    if not KNEE_RANGE[0] <= angle <= KNEE_RANGE[1]:
        for curve in range(1, 3):
            curves[curve, 0] = AT_RANGE_ENDS[int(angle > 0), curve]


@compiled
def place_segments(r: Runner) -> None:
    """Forward kinematics, from the pelvis outwards."""
    r.turn[0] = rotation(r.q[ANGLE])
    for leg in range(2):
        follow_knee(r.q[ANGLE + SHANK + 3 * leg], r.knee_curves[leg])
        for part in (THIGH, SHANK, FOOT):
            s = part + 3 * leg
            joint, slide, _ = joint_in_parent(r, leg, part)
            parent = PARENT[s]
            r.turn[s] = r.turn[parent] * rotation(r.q[ANGLE + s])
            r.origin[s] = r.origin[parent] + r.turn[parent] * joint
            # Turning while sliding is turning about another point: the instantaneous centre.
            r.pivot[s] = r.origin[s] + 1j * r.turn[parent] * slide


@compiled
def joint_in_parent(r: Runner, leg: int, part: int) -> tuple[complex, complex, complex]:
    """A joint's place in its parent's frame, and two derivatives of that by the joint's angle."""
    if part == SHANK:
        return r.knee_curves[leg, 0, 0], r.knee_curves[leg, 0, 1], r.knee_curves[leg, 0, 2]
    return JOINT[part], 0j, 0j


@compiled
def locate(r: Runner, segment: int, point: complex) -> complex:
    """Where a point of a segment's frame is, from the pelvis."""
    return complex(r.origin[segment] + r.turn[segment] * point)


@compiled
def fill_jacobian(r: Runner, segment: int, place: complex, jacobian: Array) -> None:
    """The velocity of a segment's point for a unit speed of each coordinate that moves it."""
    jacobian[0], jacobian[1] = 1, 1j
    while segment >= 0:
        jacobian[ANGLE + segment] = 1j * (place - r.pivot[segment])
        segment = PARENT[segment]


@compiled
def push(r: Runner, segment: int, place: complex, force: complex) -> None:
    """Add a force on a segment to the generalised forces, by virtual work: Jᵀ force."""
    r.force[0] += force.real
    r.force[1] += force.imag
    while segment >= 0:
        r.force[ANGLE + segment] += cross(place - r.pivot[segment], force)
        segment = PARENT[segment]


@compiled
def add_weight_and_bias(r: Runner, u: Array) -> None:
    """Gravity, less the centripetal and Coriolis forces: Newton-Euler with du/dt = 0."""
    arm = r.turn[0] * CENTRE[0]
    push(r, 0, arm, MASS[0] * (GRAVITY + u[ANGLE] ** 2 * arm))
    for leg in range(2):
        spin, acceleration = u[ANGLE], 0j  # of the parent, and of its origin
        for part in (THIGH, SHANK, FOOT):
            s = part + 3 * leg
            speed = u[ANGLE + s]
            joint, slide, bend = joint_in_parent(r, leg, part)
            relative = -(spin**2) * joint + 2j * spin * speed * slide + speed**2 * bend
            acceleration += r.turn[PARENT[s]] * relative
            spin += speed
            arm = r.turn[s] * CENTRE[s]
            push(r, s, r.origin[s] + arm, MASS[s] * (GRAVITY - acceleration + spin**2 * arm))


@compiled
def fill_mass_matrix(r: Runner) -> None:
    """The lower triangle of M, by composite rigid bodies (Walker and Orin 1982)."""
    whole_mass, whole_moment, whole_inertia = own_inertia(r, 0)
    for leg in range(2):
        mass, moment, inertia = 0.0, 0j, 0.0  # of all that hangs from a joint
        for part in (FOOT, SHANK, THIGH):
            own = own_inertia(r, part + 3 * leg)
            mass, moment, inertia = mass + own[0], moment + own[1], inertia + own[2]
            fill_row(r, part + 3 * leg, mass, moment, inertia)
        whole_mass += mass
        whole_moment += moment
        whole_inertia += inertia
    fill_row(r, 0, whole_mass, whole_moment, whole_inertia)
    r.mass_matrix[0, 0] = r.mass_matrix[1, 1] = whole_mass


@compiled
def own_inertia(r: Runner, segment: int) -> tuple[float, complex, float]:
    """A segment's mass, and its first and second moments about the pelvis."""
    mass, centre = MASS[segment], locate(r, segment, CENTRE[segment])
    return mass, mass * centre, INERTIA[segment] + mass * dot(centre, centre)


@compiled
def fill_row(r: Runner, segment: int, mass: float, moment: complex, inertia: float) -> None:
    """A row of M is the momentum, as each joint above sees it, of a unit speed of one joint."""
    row, pivot = r.mass_matrix[ANGLE + segment], r.pivot[segment]
    linear = 1j * (moment - mass * pivot)
    angular = inertia - dot(moment, pivot)
    row[0], row[1] = linear.real, linear.imag
    while segment >= 0:
        row[ANGLE + segment] = angular - cross(r.pivot[segment], linear)
        segment = PARENT[segment]


@compiled
def centre_of_mass(r: Runner) -> tuple[complex, complex]:
    """Its place from the pelvis, and its velocity. The first two columns of M hold both."""
    momentum = 0j
    for i in range(9):
        momentum += complex(r.mass_matrix[i, 0], r.mass_matrix[i, 1]) * r.u[i]
    moment = -1j * complex(r.mass_matrix[ANGLE, 0], r.mass_matrix[ANGLE, 1])
    return moment / r.mass_matrix[0, 0], momentum / r.mass_matrix[0, 0]
