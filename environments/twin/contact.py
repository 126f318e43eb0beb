"""What stops the body: the ground, the obstacles and the joints' limits.

Each foot has a heel and a toe sphere. They meet the ground with the force of Hunt and Crossley
1975, in Simbody's form (Sherman, Seth and Delp 2011).
"""

import math

import numpy as np

from environments.learning_to_run import OBSTACLE_STIFFNESS, Array
from environments.twin.compiling import compiled
from environments.twin.model import ANGLE, TABLES, Runner, column, planar, shared
from environments.twin.skeleton import FOOT, THIGH, dot, fill_jacobian, locate, push

SPHERE = planar(column(TABLES["spheres"], "place"))  # heel and toe, in the foot's frame
ASIDE = np.array([sphere["place"][2] for sphere in TABLES["spheres"]])  # of the obstacles' centres
RADIUS = shared(TABLES["spheres"], "radius")
STIFFNESS, FRICTION = TABLES["ground"]["stiffness"], TABLES["ground"]["friction"]
DISSIPATION = 1.5 * TABLES["ground"]["dissipation"]
SLIP_SPEED = TABLES["ground"]["slip_speed"]

LIMITS = 2 * TABLES["limits"]
LOWER, UPPER = column(LIMITS, "lower"), column(LIMITS, "upper")
LIMIT_STIFFNESS, LIMIT_DAMPING = shared(LIMITS, "stiffness"), shared(LIMITS, "damping")
TRANSITION = shared(LIMITS, "transition")


@compiled
def hertz_force(stiffness: float, radius: float, depth: float) -> float:
    """Hertz 1882, for two bodies of one material, each of which takes half of the depth."""
    return 4 / 3 * stiffness * (depth / 2) * math.sqrt(radius * depth / 2)


@compiled
def find_contacts(r: Runner) -> None:
    """All of contact that depends on position alone."""
    pelvis = complex(r.q[0], r.q[1])
    for sphere in range(4):
        foot = FOOT + 3 * (sphere // 2)
        centre = locate(r, foot, SPHERE[sphere % 2])
        depth = RADIUS - (pelvis + centre).imag
        r.hertz_force[sphere] = 0
        if depth > 0:
            r.hertz_force[sphere] = hertz_force(STIFFNESS, RADIUS, depth)
            fill_jacobian(r, foot, centre - 1j * (RADIUS - depth / 2), r.jacobian[sphere])
        r.obstacle_force[sphere] = obstacle_force(r, pelvis + centre, ASIDE[sphere % 2])
        if r.obstacle_force[sphere] != 0:
            push(r, foot, centre, r.obstacle_force[sphere])


@compiled
def obstacle_force(r: Runner, centre: complex, aside: float) -> complex:
    """Obstacles have no friction, and their dissipation, 1e-5 s/m, is too small to count."""
    force = 0j
    for i in range(r.num_obstacles):
        away = centre - complex(r.obstacles[i, 0], r.obstacles[i, 1])
        radius = r.obstacles[i, 2]
        squared = dot(away, away) + aside**2
        if squared < (RADIUS + radius) ** 2:
            distance = math.sqrt(squared)
            curvature = 1 / RADIUS + 1 / radius
            depth = RADIUS + radius - distance
            size = hertz_force(OBSTACLE_STIFFNESS / radius, 1 / curvature, depth)
            force += size / distance * away
    return force


@compiled
def add_ground_forces(r: Runner, u: Array, weight: float) -> None:
    """Add the ground's forces at speeds u to the residual, and weight × damping to the matrix."""
    for sphere in range(4):
        r.ground_force[sphere] = 0
    for leg in range(2):
        for sphere in range(2 * leg, 2 * leg + 2):
            if r.hertz_force[sphere] == 0:
                continue
            jacobian, velocity = r.jacobian[sphere], 0j
            for i in range(9):
                velocity += jacobian[i] * u[i]
            normal = r.hertz_force[sphere] * (1 - DISSIPATION * velocity.imag)
            if normal <= 0:
                break  # as Simbody does: a heel that rises this fast takes the toe's force with it
            # Coulomb's friction, which is viscous below the slip speed.
            drag = FRICTION * normal / max(abs(velocity.real), SLIP_SPEED)
            r.ground_force[sphere] = force = complex(-drag * velocity.real, normal)
            # Newton's method would cycle on a sliding foot's true slope, zero, so it gets the drag.
            along, up = weight * drag, weight * DISSIPATION * r.hertz_force[sphere]
            for i in range(9):
                r.residual[i] += dot(jacobian[i], force)
                resisted = complex(along * jacobian[i].real, up * jacobian[i].imag)
                for j in range(i + 1):
                    r.matrix[i, j] += dot(resisted, jacobian[j])


@compiled
def limit_torque(joint: int, angle: float, speed: float) -> tuple[float, float]:
    """A damped spring beyond the joint's limits, blended in by a quintic step; and its damping."""
    beyond = angle - min(max(angle, LOWER[joint]), UPPER[joint])
    x = min(abs(beyond) / TRANSITION, 1.0)
    blend = x**3 * (10 - 15 * x + 6 * x**2)
    return -blend * (LIMIT_STIFFNESS * beyond + LIMIT_DAMPING * speed), blend * LIMIT_DAMPING


@compiled
def add_limit_torques(r: Runner, u: Array, weight: float) -> None:
    """The same as `add_ground_forces`, for the joints' limits."""
    for joint in range(6):
        i = ANGLE + THIGH + joint
        r.limit_torque[joint], damping = limit_torque(joint, r.q[i], u[i])
        r.residual[i] += r.limit_torque[joint]
        r.matrix[i, i] += weight * damping
