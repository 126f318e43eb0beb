"""The integrator: Störmer-Verlet (Hairer, Lubich and Wanner 2003, Acta Numerica 12:399).

A substep drifts the coordinates halfway, finds the acceleration there, and drifts the rest of the
way at the new speeds. Dampers, friction and fibres are too stiff for that alone, so they follow the
implicit midpoint rule. Both are of second order, which lets a substep be as long as a millisecond.
"""

from environments.learning_to_run import Array
from environments.twin.compiling import compiled
from environments.twin.contact import add_ground_forces, add_limit_torques, find_contacts
from environments.twin.model import Runner
from environments.twin.muscles import add_muscle_torques, contract, trace_paths
from environments.twin.skeleton import add_weight_and_bias, fill_mass_matrix, place_segments

MOST_ITERATIONS = 4
TOLERANCE = 0.05  # Newton's method stops once it moves no speed by more than this, in rad/s or m/s


@compiled
def substep(r: Runner, h: float) -> None:
    for i in range(9):
        r.q[i] += h / 2 * r.u[i]
        r.mid_u[i] = r.u[i] + h / 2 * r.acceleration[i]  # a guess, from the substep before
        r.force[i] = 0
    place_segments(r)
    fill_mass_matrix(r)
    add_weight_and_bias(r, r.mid_u)
    trace_paths(r)
    contract(r, h)
    add_muscle_torques(r)
    find_contacts(r)
    for _ in range(MOST_ITERATIONS):
        if h * improve_acceleration(r, h) < TOLERANCE:
            break
    for i in range(9):
        r.u[i] += h * r.acceleration[i]
        r.q[i] += h / 2 * r.u[i]


@compiled
def improve_acceleration(r: Runner, h: float) -> float:
    """A step of Newton's method on M a = force(u + a h/2). Returns the largest change in a.

    With D = -d force / du, the change solves (M + D h/2) Δa = force - M a.
    """
    for i in range(9):
        r.residual[i] = r.force[i]
        for j in range(9):
            r.matrix[i, j] = r.mass_matrix[i, j]
            r.residual[i] -= r.mass_matrix[max(i, j), min(i, j)] * r.acceleration[j]
    add_ground_forces(r, r.mid_u, h / 2)
    add_limit_torques(r, r.mid_u, h / 2)
    solve(r.matrix, r.residual)
    largest = 0.0
    for i in range(9):
        r.acceleration[i] += r.residual[i]
        r.mid_u[i] += h / 2 * r.residual[i]
        largest = max(largest, abs(r.residual[i]))
    return largest


@compiled
def solve(a: Array, b: Array) -> None:
    """Overwrite b with a⁻¹ b, by Gaussian elimination on the lower triangle of a symmetric a.

    Going from the feet up keeps the zeros between the two legs (Featherstone 2005, Int. J. Robotics
    Research 24:487). The calls are written out so that the compiler knows every loop's length.
    """
    eliminate(a, b, 8), eliminate(a, b, 7), eliminate(a, b, 6)
    eliminate(a, b, 5), eliminate(a, b, 4), eliminate(a, b, 3)
    eliminate(a, b, 2), eliminate(a, b, 1), eliminate(a, b, 0)
    for k in range(9):
        for j in range(9):
            if j < k and coupled(k, j):
                b[k] -= a[k, j] * b[j]
        b[k] *= a[k, k]


@compiled
def eliminate(a: Array, b: Array, k: int) -> None:
    a[k, k] = 1 / a[k, k]
    for i in range(k):
        if coupled(k, i):
            factor = a[k, i] * a[k, k]
            b[i] -= factor * b[k]
            for j in range(k):
                if j <= i and coupled(k, j):
                    a[i, j] -= factor * a[k, j]


@compiled
def coupled(k: int, j: int) -> bool:
    """For j < k: all coordinates are, but those of the left leg with those of the right."""
    return not (k >= 6 and 3 <= j < 6)
