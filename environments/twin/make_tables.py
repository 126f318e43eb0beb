"""Write model.json, the twin's numbers, from the OpenSim model. It needs the `run` extra.

    python -m environments.twin.make_tables

Units are SI, and angles are in radians. The legs are mirror images, so only the right one is kept.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from environments.learning_to_run import (
    FEET,
    JOINTS,
    LIGAMENTS,
    MUSCLES,
    PELVIS,
    load_opensim,
    xy,
)

Table = dict[str, Any]

CREDIT = (
    "Derived from gait9dof18musc, by Ajay Seth, adjusted by Carmichael Ong, and based on the work "
    "of S. L. Delp, J. P. Loan, M. G. Hoy, F. E. Zajac, E. L. Topp, J. M. Rosen, D. G. Thelen and "
    "F. C. Anderson. Licence: CC BY 3.0, https://creativecommons.org/licenses/by/3.0/. "
    "Changed by make_tables.py: welded bodies are merged, and the splines share their knots."
)
# The bodies that move as one, as the back is locked and the foot welded. The first gives the frame.
SEGMENTS = [["pelvis", "torso", "head"], ["femur_r"], ["tibia_r"], ["talus_r", "calcn_r", "toes_r"]]
SEGMENT_OF = {body: index for index, bodies in enumerate(SEGMENTS) for body in bodies}
BEYOND = 4.0  # a knee angle past the last knot, where the splines are straight lines


class Reader:
    """The model in its starting state."""

    def __init__(self) -> None:
        self.osim, path = load_opensim()
        self.model = self.osim.Model(path)
        self.state = self.model.initSystem()
        self.model.equilibrateMuscles(self.state)
        self.bodies, self.forces = self.model.getBodySet(), self.model.getForceSet()
        self.knee = self.model.getCoordinateSet().get("knee_angle_r")
        joint = self.osim.CustomJoint.safeDownCast(self.model.getJointSet().get("knee_r"))
        axes = joint.getSpatialTransform()
        # The x and y of the knee's centre. `path_point` adds the points that move with the knee.
        self.curves = [[axes.getTransformAxis(axis).getFunction() for axis in (3, 4)]]

    def locate(self, body: str, point: Any, segment: int | None = None) -> list[float]:
        """A body's point: x and y in the frame of its segment, or another's; z in the ground's."""
        frame = self.bodies.get(SEGMENTS[SEGMENT_OF[body] if segment is None else segment][0])
        found = self.bodies.get(body).findStationLocationInAnotherFrame(self.state, point, frame)
        aside = self.bodies.get(body).findStationLocationInGround(self.state, point).get(2)
        return [*xy(found), aside]

    def segment(self, index: int) -> Table:
        names, zero = SEGMENTS[index], self.osim.Vec3(0)
        bodies = [self.bodies.get(name) for name in names]
        masses = np.array([body.getMass() for body in bodies])
        centres = np.array([self.locate(b.getName(), b.getMassCenter())[:2] for b in bodies])
        centre = masses @ centres / masses.sum()
        own_inertia = sum(body.getInertia().getMoments().get(2) for body in bodies)
        return {
            "mass": masses.sum(),
            "centre": centre.tolist(),
            "inertia": own_inertia + masses @ np.square(centres - centre).sum(1),  # parallel axes
            "joint": self.locate(names[0], zero, max(index - 1, 0))[:2],
            "bodies": {name: self.locate(name, zero)[:2] for name in names},
        }

    def path_point(self, point: Any) -> Table:
        body = point.getBodyName()
        place = self.locate(body, point.getLocation(self.state))
        table: Table = {"segment": SEGMENT_OF[body], "place": place}
        if via := self.osim.ConditionalPathPoint.safeDownCast(point):
            table["joint"] = JOINTS.index(via.getCoordinate().getName())
            table["range"] = [via.get_range(0), via.get_range(1)]
        if moving := self.osim.MovingPathPoint.safeDownCast(point):
            table["curve"] = len(self.curves)
            self.curves.append([moving.get_x_location(), moving.get_y_location()])
        return table

    def muscle(self, name: str) -> Table:
        muscle = self.osim.Thelen2003Muscle.safeDownCast(self.forces.get(name))
        points = muscle.getGeometryPath().getPathPointSet()
        return {
            "name": name,
            "max_force": muscle.getMaxIsometricForce(),
            "optimal_length": muscle.getOptimalFiberLength(),
            "shortest": muscle.getMinimumFiberLength(),
            "slack_length": muscle.getTendonSlackLength(),
            "pennation": muscle.getPennationAngleAtOptimalFiberLength(),
            "max_speed": muscle.getMaxContractionVelocity(),
            "activation_time": muscle.getActivationTimeConstant(),
            "deactivation_time": muscle.getDeactivationTimeConstant(),
            "least_activation": muscle.getMinimumActivation(),
            "tendon_strain": muscle.get_FmaxTendonStrain(),
            "passive_strain": muscle.get_FmaxMuscleStrain(),
            "passive_shape": muscle.get_KshapePassive(),
            "active_shape": muscle.get_KshapeActive(),
            "hill_shape": muscle.get_Af(),
            "lengthening_force": muscle.get_Flen(),
            "straight_from": muscle.get_fv_linear_extrap_threshold(),
            "start_activation": muscle.getActivation(self.state),
            "start_fibre": muscle.getFiberLength(self.state),
            "path": [self.path_point(points.get(i)) for i in range(points.getSize())],
        }

    def knots(self) -> list[Table]:
        """Each curve's place and slope at every curve's knots, which fixes the cubics between."""
        splines = [[self.osim.SimmSpline.safeDownCast(f) for f in curve] for curve in self.curves]
        angles = {f.getX(i) for curve in splines for f in curve for i in range(f.getSize())}
        angles |= {self.knee.getRangeMin(), self.knee.getRangeMax()}  # where the insertions stop
        first = self.osim.StdVectorInt([0])

        def knot(angle: float) -> Table:
            at = self.osim.Vector(1, angle)
            places = [[f.calcValue(at) for f in curve] for curve in splines]
            slopes = [[f.calcDerivative(first, at) for f in curve] for curve in splines]
            return {"angle": angle, "places": places, "slopes": slopes}

        return [knot(angle) for angle in (-BEYOND, *sorted(angles), BEYOND)]

    def limit(self, name: str) -> Table:
        limit = self.osim.CoordinateLimitForce.safeDownCast(self.forces.get(name))
        assert limit.getLowerStiffness() == limit.getUpperStiffness()
        degree = np.pi / 180
        return {
            "lower": limit.getLowerLimit() * degree,
            "upper": limit.getUpperLimit() * degree,
            "transition": limit.getTransition() * degree,
            "stiffness": limit.getUpperStiffness() / degree,
            "damping": limit.getDamping() / degree,
        }

    def sphere(self, name: str) -> Table:
        sphere = self.osim.ContactSphere.safeDownCast(self.model.getContactGeometrySet().get(name))
        body = sphere.getFrame().findBaseFrame().getName()
        return {"place": self.locate(body, sphere.get_location()), "radius": sphere.getRadius()}

    def ground(self) -> Table:
        force = self.osim.HuntCrossleyForce.safeDownCast(self.forces.get("foot_r"))
        assert force.getStaticFriction() == force.getDynamicFriction()
        assert force.getViscousFriction() == 0
        return {
            "stiffness": force.getStiffness(),
            "dissipation": force.getDissipation(),
            "friction": force.getDynamicFriction(),
            "slip_speed": force.getTransitionVelocity(),
        }

    def tables(self) -> Table:
        coordinates = self.model.getCoordinateSet()
        muscles = [self.muscle(name) for name in MUSCLES[:9]]  # before the knots: it finds curves
        return {
            "credit": CREDIT,
            "gravity": xy(self.model.getGravity()).tolist(),
            "start": {name: coordinates.get(name).getDefaultValue() for name in PELVIS + JOINTS},
            "segments": [self.segment(index) for index in range(len(SEGMENTS))],
            "knee_range": [self.knee.getRangeMin(), self.knee.getRangeMax()],
            "knots": self.knots(),
            "muscles": muscles,
            "limits": [self.limit(name) for name in LIGAMENTS[:3]],
            "spheres": [self.sphere(name) for name in FEET[:2]],
            "ground": self.ground(),
        }


def as_text(tables: Table) -> str:
    """JSON with a line for each row of a table, rounded to drop the noise of changing frames."""
    rounded = json.loads(json.dumps(tables), parse_float=lambda text: round(float(text), 13) + 0.0)
    entries = []
    for name, table in rounded.items():
        text = json.dumps(table)
        if isinstance(table, list) and isinstance(table[0], dict):
            text = "[\n  " + ",\n  ".join(map(json.dumps, table)) + "\n ]"
        entries.append(f' "{name}": {text}')
    return "{\n" + ",\n".join(entries) + "\n}\n"


if __name__ == "__main__":
    Path(__file__).with_name("model.json").write_text(as_text(Reader().tables()))
