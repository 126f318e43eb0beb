"""Hill-type muscles with elastic tendons, after Thelen 2003 (J. Biomech. Eng. 125:70).

A muscle runs in straight spans between points on the bones (Delp et al. 1990). Its fibres keep a
constant width as they shorten, and so meet the tendon at a growing angle (Millard et al. 2013).
Forces are in units of the muscle's maximal isometric force.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from environments.twin.compiling import compiled
from environments.twin.model import ANGLE, TABLES, Runner, column, shared
from environments.twin.skeleton import SHANK, THIGH, cross, dot, locate

MUSCLES = 2 * TABLES["muscles"]
OPTIMAL_LENGTH, SHORTEST = column(MUSCLES, "optimal_length"), column(MUSCLES, "shortest")
WIDTH = OPTIMAL_LENGTH * np.sin(column(MUSCLES, "pennation"))
MAX_SPEED = OPTIMAL_LENGTH * column(MUSCLES, "max_speed")
SLACK_LENGTH = column(MUSCLES, "slack_length")
LEAST_ACTIVATION = shared(MUSCLES, "least_activation")
ACTIVATION_TIME = shared(MUSCLES, "activation_time")
DEACTIVATION_TIME = shared(MUSCLES, "deactivation_time")
ACTIVE_SHAPE, HILL_SHAPE = shared(MUSCLES, "active_shape"), shared(MUSCLES, "hill_shape")
LENGTHENING_FORCE = shared(MUSCLES, "lengthening_force")
STRAIGHT_FROM = shared(MUSCLES, "straight_from") * LENGTHENING_FORCE
PASSIVE_RATE = column(MUSCLES, "passive_shape") / column(MUSCLES, "passive_strain") / OPTIMAL_LENGTH
PASSIVE_SCALE = 1 / np.expm1(column(MUSCLES, "passive_shape"))

# A tendon's curve is an exponential toe, and then the tangent to that, which reaches a force of 1
# at the model's strain. Thelen rounds the toe's share of that strain to 0.609; OpenSim does not.
TOE_FORCE, TOE_SHAPE = 0.33, 3.0
TOE_SCALE = TOE_FORCE / math.expm1(TOE_SHAPE)
TOE_SHARE = 1 / (1 + (1 - TOE_FORCE) / (TOE_SHAPE * (TOE_FORCE + TOE_SCALE)))
TOE_STRETCH = TOE_SHARE * column(MUSCLES, "tendon_strain") * SLACK_LENGTH
TOE_RATE = TOE_SHAPE / TOE_STRETCH

# ---- Paths ----

HIP, KNEE, ANKLE = range(3)
SPAN = np.dtype(
    [
        ("muscle", np.uint8),
        ("joint", np.uint8),  # whose angle switches the path's via point on, from `low` to `high`
        ("low", float),
        ("high", float),
        ("inside", bool),  # whether the span is for angles inside that range, or outside
        ("start_part", np.uint8),
        ("start", complex),
        ("end_part", np.uint8),
        ("end", complex),
        ("curve", np.uint8),  # that the end moves along, or 0
        ("aside", float),  # the distance out of the plane
        ("rigid", float),  # the span's share of the path's lengths along single segments
    ],
    align=True,
)


def spans(muscle: int, path: list[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
    """A muscle's spans across joints: with its via point, if it has one, and then without."""
    always: dict[str, Any] = {"joint": 0, "range": (-1e9, 1e9)}
    via = next((point for point in path if "range" in point), always)
    routes = {True: path, False: [point for point in path if point is not via]}
    for inside in (True, False) if via in path else (True,):
        pairs = list(pairwise(routes[inside]))
        crossing = [(a, b) for a, b in pairs if a["segment"] != b["segment"]]
        rigid = sum(math.dist(a["place"], b["place"]) for a, b in pairs if (a, b) not in crossing)
        for a, b in crossing:
            when = via["joint"], *via["range"], inside
            ends = a["segment"], complex(*a["place"][:2]), b["segment"], complex(*b["place"][:2])
            aside = b["place"][2] - a["place"][2]
            yield muscle, *when, *ends, b.get("curve", 0), aside, rigid / len(crossing)


SPANS = np.array([s for m in range(9) for s in spans(m, MUSCLES[m]["path"])], SPAN)


@compiled
def trace_paths(r: Runner) -> None:
    """Each muscle's length, and its moment arms: the joint torques of a unit tension."""
    for m in range(18):
        r.length[m] = r.moment_arm[m, HIP] = r.moment_arm[m, KNEE] = r.moment_arm[m, ANKLE] = 0
    for i in range(len(SPANS)):
        span = SPANS[i]
        for leg in range(2):
            angle = r.q[ANGLE + THIGH + 3 * leg + span.joint]
            if (span.low <= angle <= span.high) == span.inside:
                add_span(r, leg, span)


@compiled
def add_span(r: Runner, leg: int, span: Any) -> None:
    m = span.muscle + 9 * leg
    start = locate(r, span.start_part + 3 * leg if span.start_part else 0, span.start)
    point = r.knee_curves[leg, span.curve, 0] if span.curve else span.end
    end = locate(r, span.end_part + 3 * leg, point)
    length = math.sqrt(dot(end - start, end - start) + span.aside**2)
    r.length[m] += length + span.rigid
    pull = (start - end) * (1 / length)
    for joint in range(3):
        if span.start_part <= joint < span.end_part:
            r.moment_arm[m, joint] += cross(end - r.pivot[THIGH + 3 * leg + joint], pull)
    if span.curve:  # the pull also does work as the insertion moves along the shank
        slide = r.turn[SHANK + 3 * leg] * r.knee_curves[leg, span.curve, 1]
        r.moment_arm[m, KNEE] += dot(slide, pull)


# ---- Forces. The equations' numbers are Thelen's. ----


@compiled
def exp(x: float) -> float:
    """exp(x / 64) ** 64 by Taylor's series, good to 1e-7 for |x| < 8.

    Unlike a call to the C library, it lets `contract` use SIMD, which halves its time.
    """
    y = x / 64
    y = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y / 720)))))
    for _ in range(6):
        y *= y
    return y


@compiled
def activation_rate(activation: float, excitation: float) -> float:
    """Equations 1 and 2: a muscle is switched on faster than off."""
    scale = 0.5 + 1.5 * activation
    rising = excitation > activation
    speed = 1 / (ACTIVATION_TIME * scale) if rising else scale / DEACTIVATION_TIME
    return (excitation - activation) * speed


@compiled
def passive_force(m: int, fibre: float) -> tuple[float, float]:
    """Equation 3, and its derivative by the fibre's length."""
    stretch = fibre - OPTIMAL_LENGTH[m]
    grown = PASSIVE_SCALE[m] * exp(PASSIVE_RATE[m] * max(stretch, 0.0))
    return (grown - PASSIVE_SCALE[m], PASSIVE_RATE[m] * grown) if stretch > 0 else (0.0, 0.0)


@compiled
def force_length(m: int, fibre: float) -> float:
    """Equation 4: the share of its force that a fibre can make at this length."""
    return exp(-((fibre / OPTIMAL_LENGTH[m] - 1) ** 2) / ACTIVE_SHAPE)


@compiled
def tendon_force(m: int, tendon: float) -> tuple[float, float]:
    """Equation 5, and its derivative by the tendon's length."""
    stretch = tendon - SLACK_LENGTH[m]
    in_toe = min(max(stretch, 0.0), TOE_STRETCH[m])
    grown = TOE_SCALE * exp(TOE_RATE[m] * in_toe)
    stiffness = TOE_RATE[m] * grown
    force = grown - TOE_SCALE + stiffness * (stretch - in_toe)
    return (force, stiffness) if stretch > 0 else (0.0, 0.0)


@compiled
def force_velocity(activation: float, isometric: float, force: float) -> tuple[float, float]:
    """Equations 6 and 7: the speed at which a fibre makes this force, and its derivative by that.

    Speeds are in units of the greatest, and positive when the fibre lengthens.
    The curve has an asymptote on each side. OpenSim goes on along the tangent before it meets them.
    """
    on_curve = min(max(force, 0.0), STRAIGHT_FROM * isometric)
    if on_curve <= isometric:
        b_slope = 1 / HILL_SHAPE
        b = isometric + b_slope * on_curve
    else:
        b_slope = -(2 + 2 / HILL_SHAPE) / (LENGTHENING_FORCE - 1)
        b = b_slope * (on_curve - LENGTHENING_FORCE * isometric)
    scale, over_b = 0.25 + 0.75 * activation, 1 / b
    speed = scale * (on_curve - isometric) * over_b
    slope = (scale - speed * b_slope) * over_b
    return speed + slope * (force - on_curve), slope


@compiled
def contract(r: Runner, h: float) -> None:
    """Move activations and fibres on by h seconds, and find the tensions halfway."""
    for m in range(18):
        # Activation, by the explicit midpoint rule. OpenSim puts a floor under the activation that
        # acts, not under the stored one: a resting muscle's sinks on, and it is slower to wake.
        excitation = min(max(r.excitation[m], 0.0), 1.0)
        rate = activation_rate(max(r.activation[m], LEAST_ACTIVATION), excitation)
        activation = max(r.activation[m] + h / 2 * rate, LEAST_ACTIVATION)
        r.activation[m] += h * activation_rate(activation, excitation)

        # Guess the fibre's length halfway. It moves at the speed at which it balances the tendon.
        fibre = max(r.fibre[m] + h / 2 * r.fibre_speed[m], SHORTEST[m])
        along = math.sqrt(fibre**2 - WIDTH[m] ** 2)
        secant = fibre / along  # of the pennation angle
        tendon, tendon_stiffness = tendon_force(m, r.length[m] - along)
        passive, passive_stiffness = passive_force(m, fibre)
        isometric = activation * force_length(m, fibre)
        speed, slope = force_velocity(activation, isometric, tendon * secant - passive)

        # Correct the guess with one step of Newton's method on the implicit midpoint rule.
        decay = MAX_SPEED[m] * slope * (tendon_stiffness * secant**2 + passive_stiffness)
        guessed = fibre - r.fibre[m]
        speed = (MAX_SPEED[m] * speed + decay * guessed) / (1 + h / 2 * decay)
        r.fibre_speed[m] = speed = max(speed, (SHORTEST[m] - r.fibre[m]) / h)
        r.fibre[m] += h * speed
        tendon -= tendon_stiffness * secant * (h / 2 * speed - guessed)
        r.tension[m] = r.max_force[m] * max(tendon, 0.0)


@compiled
def add_muscle_torques(r: Runner) -> None:
    for leg in range(2):
        for m in range(9 * leg, 9 * leg + 9):
            for joint in range(3):
                r.force[ANGLE + THIGH + 3 * leg + joint] += r.moment_arm[m, joint] * r.tension[m]
