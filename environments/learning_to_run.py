"""The NIPS 2017 Learning to Run task (Kidziński et al. 2018, arXiv:1804.00361).

Eighteen muscles drive a planar skeleton as far as they can, over obstacles. The model,
gait9dof18musc, is by Ajay Seth and Carmichael Ong, after Delp, Thelen, Anderson and others
(CC BY 3.0). docs/learning_to_run.md lists the observations and the departures from 2017.

`RunningTask` is the task. `LearningToRun` simulates it with OpenSim 4, and `twin/` with numba.
"""

import importlib.metadata
import math
import os
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Array = NDArray[Any]

STEP_SECONDS = 0.01
SHORTEST_MERSON_STEP = 1e-5  # or it stalls where a force keeps switching on and off
FALLEN_HEIGHT = 0.65
LIGAMENT_COST = 1e-7
MOST_OBSTACLES = 20
LEAST_RADIUS, MEAN_RADIUS = 0.05, 0.1  # of an obstacle
OBSTACLE_STIFFNESS = 1e6  # over the radius
NO_OBSTACLE = (100.0, 0.0, 0.0)
SIGHT = 2.0  # metres, when coached
STRIDE_STEPS = 64  # of the coach's stride, in which each leg lands once

LEG_MUSCLES = "hamstrings bifemsh glut_max iliopsoas rect_fem vasti gastroc soleus tib_ant"
MUSCLES = [f"{muscle}_{side}" for side in "rl" for muscle in LEG_MUSCLES.split()]
PELVIS = ["pelvis_tilt", "pelvis_tx", "pelvis_ty"]
JOINTS = [f"{j}_{side}" for side in "rl" for j in ("hip_flexion", "knee_angle", "ankle_angle")]
LIGAMENTS = [f"{joint}Limit_{side}" for side in "rl" for joint in ("Hip", "Knee", "Ankle")]
BODIES = ["head", "pelvis", "torso", "toes_l", "toes_r", "talus_l", "talus_r"]
PSOAS = ["iliopsoas_l", "iliopsoas_r"]
FEET = ["r_heel", "r_toe", "l_heel", "l_toe"]

# The layout of an observation. The simulator measures all but the last five numbers.
OBSERVATIONS = [
    *PELVIS,
    *(f"speed_{name}" for name in PELVIS),
    *JOINTS,
    *(f"speed_{name}" for name in JOINTS),
    *(f"{axis}_{name}" for name in ("centre", "centre_speed", *BODIES) for axis in "xy"),
    *(f"strength_{name}" for name in PSOAS),
    *(f"obstacle_{name}" for name in ("distance", "height", "radius")),
]
X, HEIGHT = OBSERVATIONS.index("pelvis_tx"), OBSERVATIONS.index("pelvis_ty")
RIGHT_HIP, RIGHT_KNEE, _, LEFT_HIP, LEFT_KNEE, _ = map(OBSERVATIONS.index, JOINTS)
MEASURED = OBSERVATIONS.index("strength_iliopsoas_l")


def load_opensim() -> tuple[Any, str]:
    """The `opensim` module and the model's path."""
    library_path = os.environ.get("LD_LIBRARY_PATH")
    try:
        # osim-rl is only where the model lives. Its code needs the old gym, and is never imported.
        model = importlib.metadata.distribution("osim-rl").locate_file(
            "osim/models/gait9dof18musc.osim"
        )
        import opensim
    except ImportError as error:
        message = 'OpenSim is missing: run pip install ".[run]" in the plainrl checkout'
        raise gym.error.DependencyNotInstalled(message) from error
    # The import overwrites this variable, which would break child processes such as ffmpeg.
    os.environ.pop("LD_LIBRARY_PATH", None)
    if library_path is not None:
        os.environ["LD_LIBRARY_PATH"] = library_path
    opensim.Logger.removeFileSink()
    opensim.Logger.setLevelString("error")
    return opensim, str(model)


def draw_obstacles(count: int, rng: np.random.Generator, mean_radius: float = MEAN_RADIUS) -> Array:
    """Rows of (x, height of the centre, radius), from near to far."""
    near, far = min(count, 3), max(count - 3, 0)
    xs = np.append(np.sort(rng.uniform(1, 5, near)), 5 + rng.uniform(2, 4, far).cumsum())
    heights = np.append(rng.uniform(-0.25, 0.25, near), rng.uniform(-0.05, 0.25, far))
    radii = LEAST_RADIUS + rng.exponential(mean_radius - LEAST_RADIUS, count)
    return np.column_stack([xs, heights * radii, radii])


def mirror(names: list[str]) -> Array:
    """The indices that swap left and right. The body is planar, so no sign changes."""
    other = {"_l": "_r", "_r": "_l"}
    return np.array([names.index(name[:-2] + other.get(name[-2:], name[-2:])) for name in names])


def relative_to_pelvis() -> Array:
    """The matrix that measures an observation's positions from the pelvis."""
    matrix = np.eye(len(OBSERVATIONS))
    matrix[X, X] = 0  # the height stays: it tells how near the fall is
    for name in ("centre", *BODIES):
        matrix[OBSERVATIONS.index(f"x_{name}"), X] = -1
        matrix[OBSERVATIONS.index(f"y_{name}"), HEIGHT] = -1
    return matrix


def stride_bonus(obs: Array, steps: int) -> float:
    """1 where the legs are as in a sketch of a running stride, and less by their mean error.

    In the sketch the thighs swing against each other, and a knee folds while it swings forward.
    Left to itself, a learner settles for a gallop on stiff legs, with the same leg always in front.
    """
    phase = 2 * math.pi * steps / STRIDE_STEPS
    thighs = obs.item(RIGHT_HIP) - obs.item(LEFT_HIP) - 1.1 * math.sin(phase)
    right = obs.item(RIGHT_KNEE) + 0.3 + 0.35 * (1 + math.cos(phase)) ** 2
    left = obs.item(LEFT_KNEE) + 0.3 + 0.35 * (1 - math.cos(phase)) ** 2
    return 1 - (2 * math.fabs(thighs) + math.fabs(right) + math.fabs(left)) / 4


class RunningTask(gym.Env[Array, Array], ABC):
    """`difficulty` 0 is flat, 1 adds `max_obstacles` spheres, and 2 also weakens the psoas muscles.

    `relative_observations` measures positions from the pelvis, and takes actions in [-1, 1].
    `coached` hides obstacles beyond `SIGHT`, and gives `stride_bonus` as `info["bonus"]`.
    `obs[..., mirror_observation]` and `action[..., mirror_action]` swap the left and right legs.
    A simulator supplies the four abstract methods.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 100}  # noqa: RUF012

    def __init__(
        self,
        difficulty: int = 2,
        max_obstacles: int = 3,
        relative_observations: bool = False,
        render_mode: str | None = None,
        coached: bool = False,
        mean_radius: float = MEAN_RADIUS,
    ) -> None:
        if difficulty not in (0, 1, 2):
            raise ValueError(f"difficulty must be 0, 1 or 2, not {difficulty}")
        if not 0 <= max_obstacles <= MOST_OBSTACLES:
            raise ValueError(f"max_obstacles must be 0 to {MOST_OBSTACLES}, not {max_obstacles}")
        if not LEAST_RADIUS <= mean_radius <= 1:
            raise ValueError(f"mean_radius must be {LEAST_RADIUS} to 1, not {mean_radius}")
        self.mean_radius = mean_radius
        self.difficulty, self.relative = difficulty, relative_observations
        self.num_obstacles = max_obstacles if difficulty else 0
        self.render_mode, self.coached = render_mode, coached
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (41,), np.float64)
        actions = gym.spaces.Box(-1 if self.relative else 0, 1, (18,), np.float32)
        self.action_space = actions
        self.low, self.span = actions.low, actions.high - actions.low
        self.mirror_observation, self.mirror_action = mirror(OBSERVATIONS), mirror(MUSCLES)
        self.to_relative = relative_to_pelvis()
        self.absolute = np.zeros(len(OBSERVATIONS))  # the last observation, in the ground's frame

    @abstractmethod
    def restart(self) -> None:
        """Stand the body at the start, among `self.obstacles`, with `self.strengths`."""

    @abstractmethod
    def simulate(self, levels: Array) -> float:
        """Hold these excitations, clipped to [0, 1], for a step; return the limit torques' norm."""

    @abstractmethod
    def measure(self) -> Array:
        """The first `MEASURED` numbers of an observation, in the ground's frame."""

    @abstractmethod
    def locate(self, body: str) -> Array:
        """The x and y of a body's origin."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """`options={"obstacles": rows}` places the obstacles, as `draw_obstacles` would."""
        super().reset(seed=seed)
        self.obstacles = draw_obstacles(self.num_obstacles, self.np_random, self.mean_radius)
        if options and "obstacles" in options:
            self.obstacles = np.array(sorted(map(tuple, options["obstacles"])), dtype=float)
        if len(self.obstacles) != self.num_obstacles:
            raise ValueError(f"give {self.num_obstacles} obstacles, not {len(self.obstacles)}")
        weakness = self.np_random.normal(0, 0.1, 2) if self.difficulty == 2 else np.zeros(2)
        self.strengths = np.maximum(0.5, 1 - weakness)
        self.steps = 0
        self.restart()
        return self.observe(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        # Few calls to NumPy, here and in `observe`: each costs about 5% of the twin's step.
        action = np.asarray(action)
        if action.shape != (len(MUSCLES),) or not all(map(math.isfinite, action.tolist())):
            raise ValueError(f"the excitations must be {len(MUSCLES)} finite numbers, not {action}")
        start = self.absolute.item(X)
        self.steps += 1
        strain = self.simulate((action - self.low) / self.span)
        obs = self.observe()
        reward = self.absolute.item(X) - start - LIGAMENT_COST * strain
        info = {"bonus": stride_bonus(obs, self.steps)} if self.coached else {}
        return obs, reward, self.absolute.item(HEIGHT) < FALLEN_HEIGHT, False, info

    def observe(self) -> Array:
        self.absolute[:MEASURED] = self.measure()
        self.absolute[MEASURED:-3] = self.strengths
        self.absolute[-3:] = self.next_obstacle(self.absolute.item(X))
        return self.to_relative.dot(self.absolute) if self.relative else self.absolute.copy()

    def next_obstacle(self, pelvis: float) -> tuple[float, float, float]:
        for x, y, radius in self.obstacles.tolist():
            if x + radius >= pelvis and not (self.coached and x - pelvis > SIGHT):
                return x - pelvis, y, radius
        # Beside 100, standardised distances of a step or two would all look alike.
        return (SIGHT, 0.0, 0.0) if self.coached else NO_OBSTACLE

    def render(self) -> Any:
        """A side view that follows the pelvis, with a mark on the ground at every metre."""
        if self.render_mode != "rgb_array":
            return None
        width, height, ground, scale = 480, 320, 290, 150  # pixels, and pixels a metre
        centre = self.locate("pelvis")[0]
        image = Image.new("RGB", (width, height), "white")
        pen = ImageDraw.Draw(image)

        def pixel(x: float, y: float) -> tuple[float, float]:
            return width / 2 + scale * (x - centre), ground - scale * y

        def place(body: str) -> tuple[float, float]:
            return pixel(*self.locate(body))

        for x, y, radius in self.obstacles:
            pen.circle(pixel(x, y), scale * radius, "darkorange")
        pen.rectangle((0, ground, width, height), "gainsboro")
        for metre in range(int(centre) - 2, int(centre) + 3):
            pen.text(pixel(metre, -0.03), f"| {metre} m", "black")
        for side, colour in (("l", "lightsteelblue"), ("r", "steelblue")):
            leg = [place(f"{body}_{side}") for body in ("femur", "tibia", "talus", "calcn", "toes")]
            for bone in pairwise([place("pelvis"), *leg]):
                pen.line(bone, colour, width=7)
        pen.line([place("pelvis"), place("torso"), place("head")], "dimgray", width=9)
        pen.circle(place("head"), 0.09 * scale, "dimgray")
        return np.array(image)


class LearningToRun(RunningTask):
    """The task in OpenSim, which integrates with semi-explicit Euler at accuracy 1e-2.

    `merson_accuracy`, such as 1e-5, asks for Runge-Kutta-Merson at that accuracy instead.
    """

    def __init__(
        self,
        difficulty: int = 2,
        max_obstacles: int = 3,
        relative_observations: bool = False,
        render_mode: str | None = None,
        merson_accuracy: float | None = None,
        coached: bool = False,
        mean_radius: float = MEAN_RADIUS,
    ) -> None:
        super().__init__(
            difficulty, max_obstacles, relative_observations, render_mode, coached, mean_radius
        )
        if merson_accuracy is not None and not 0 < merson_accuracy < 1:
            raise ValueError(f"merson_accuracy must be between 0 and 1, not {merson_accuracy}")
        self.osim, path = load_opensim()
        self.method, self.accuracy = self.osim.Manager.IntegratorMethod_SemiExplicitEuler2, 1e-2
        if merson_accuracy is not None:
            self.method = self.osim.Manager.IntegratorMethod_RungeKuttaMerson
            self.accuracy = merson_accuracy

        self.model = self.osim.Model(path)
        self.controller = self.add_controller()
        self.spheres = [self.add_obstacle(f"obstacle_{i}") for i in range(self.num_obstacles)]
        self.psoas = [self.model.updMuscles().get(name) for name in PSOAS]
        self.full_strength = [muscle.getMaxIsometricForce() for muscle in self.psoas]
        coordinates, forces = self.model.getCoordinateSet(), self.model.getForceSet()
        self.pelvis = [coordinates.get(name) for name in PELVIS]
        self.joints = [coordinates.get(name) for name in JOINTS]
        self.bodies = [self.model.getBodySet().get(name) for name in BODIES]
        as_limit = self.osim.CoordinateLimitForce.safeDownCast
        self.ligaments = [as_limit(forces.get(name)) for name in LIGAMENTS]

    def add_controller(self) -> Any:
        """Drive each muscle with a constant, which `simulate` sets."""
        controller = self.osim.PrescribedController()
        for name in MUSCLES:
            controller.addActuator(self.model.getMuscles().get(name))
            controller.prescribeControlForActuator(name, self.osim.Constant(0.0))
        self.model.addController(controller)
        return controller

    def add_obstacle(self, name: str) -> tuple[Any, Any]:
        """Fix a slippery sphere to the ground, and return it with its contact force."""
        sphere = self.osim.ContactSphere(0.1, self.osim.Vec3(0), self.model.getGround(), name)
        self.model.addContactGeometry(sphere)
        force = self.osim.HuntCrossleyForce()
        force.setName(f"{name}_contact")
        for geometry in (name, *FEET):
            force.addGeometry(geometry)
        force.setDissipation(1e-5)
        force.setStaticFriction(0)
        force.setDynamicFriction(0)
        force.setViscousFriction(0)
        self.model.addForce(force)
        return sphere, force

    def restart(self) -> None:
        for (sphere, force), (x, y, radius) in zip(self.spheres, self.obstacles, strict=True):
            sphere.set_location(self.osim.Vec3(x, y, 0))
            sphere.setRadius(radius)
            force.setStiffness(OBSTACLE_STIFFNESS / radius)
        for muscle, full, share in zip(self.psoas, self.full_strength, self.strengths, strict=True):
            muscle.setMaxIsometricForce(full * share)

        self.state = self.model.initSystem()  # a new radius or strength acts only after this
        self.model.equilibrateMuscles(self.state)
        functions = self.controller.upd_ControlFunctions()  # initSystem has made these anew
        as_constant = self.osim.Constant.safeDownCast
        self.excitations = [as_constant(functions.get(i)) for i in range(len(MUSCLES))]

    def simulate(self, levels: Array) -> float:
        for excitation, level in zip(self.excitations, levels.clip(0, 1).tolist(), strict=True):
            excitation.setValue(level)

        # A new integrator for each step, because the jump in the controls voids what it has cached.
        manager = self.osim.Manager(self.model)
        manager.setIntegratorMethod(self.method)
        manager.setIntegratorAccuracy(self.accuracy)
        if self.method == self.osim.Manager.IntegratorMethod_RungeKuttaMerson:
            manager.setIntegratorMinimumStepSize(SHORTEST_MERSON_STEP)
        manager.setWriteToStorage(False)
        manager.setPerformAnalyses(False)
        manager.initialize(self.state)
        self.state = self.osim.State(manager.integrate(self.steps * STEP_SECONDS))

        self.model.realizeVelocity(self.state)
        torques = [ligament.calcLimitForce(self.state) for ligament in self.ligaments]
        return float(np.linalg.norm(torques))

    def measure(self) -> Array:
        state = self.state
        self.model.realizeVelocity(state)
        return np.concatenate(
            [
                [coordinate.getValue(state) for coordinate in self.pelvis],
                [coordinate.getSpeedValue(state) for coordinate in self.pelvis],
                [joint.getValue(state) for joint in self.joints],
                [joint.getSpeedValue(state) for joint in self.joints],
                xy(self.model.calcMassCenterPosition(state)),
                xy(self.model.calcMassCenterVelocity(state)),
                *(xy(body.getPositionInGround(state)) for body in self.bodies),
            ]
        )

    def locate(self, body: str) -> Array:
        return xy(self.model.getBodySet().get(body).getPositionInGround(self.state))


def xy(vector: Any) -> Array:
    return np.array([vector.get(0), vector.get(1)])
