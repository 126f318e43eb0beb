"""The twin against real OpenSim, part by part and then in motion.

The comparisons run on clips of 0.3 s. Those of random play are made here. fixtures/gaits.npz has
evenly spaced ones of a PPO agent that runs on flat ground, and ones in which another agent meets
the first obstacle that it touches on a track. Both play their mean actions.
"""

import json
import shutil
import sys
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from environments.learning_to_run import JOINTS, MUSCLES, LearningToRun
from environments.twin import make_tables
from environments.twin.env import LearningToRunFast, advance
from environments.twin.model import COORDINATES, TABLES
from tests.scripts import ROOT, TRPO, Process

STATE = {"q": 9, "u": 9, "activation": 18, "fibre": 18}
KINDS = "gait", "obstacles", "random"
ANGLES = [0, *range(6, 12)]  # in an observation


class Clip(NamedTuple):
    state: np.ndarray  # the fields of STATE, end to end
    actions: np.ndarray
    seed: int  # of the obstacles and the psoas strengths; -1 is flat ground


def state_of(twin):
    return np.concatenate([twin.runners[0][field] for field in STATE])


def set_state(env, state):
    q, u, activations, fibres = parts = np.split(state, np.cumsum(list(STATE.values()))[:-1])
    if isinstance(env, LearningToRunFast):
        for field, part in zip(STATE, parts, strict=True):
            env.runners[field] = part
        return
    for name, value, speed in zip(COORDINATES, q, u, strict=True):
        coordinate = env.model.getCoordinateSet().get(name)
        coordinate.setValue(env.state, value, False)
        coordinate.setSpeedValue(env.state, speed)
    for muscle, activation, fibre in zip(muscles_of(env), activations, fibres, strict=True):
        muscle.setStateVariableValue(env.state, "activation", activation)
        muscle.setStateVariableValue(env.state, "fiber_length", fibre)


def muscles_of(real):
    muscles = real.model.getMuscles()
    return [muscles.get(name) for name in MUSCLES]


def start(simulator, clip, **settings):
    env = simulator(difficulty=0 if clip.seed < 0 else 2, **settings)
    env.reset(seed=max(clip.seed, 0))
    set_state(env, clip.state)
    return env


def random_clip(seed):
    """From 0.3 s into an episode. Odd seeds play all or nothing."""
    actions = np.random.default_rng(seed).random((12, 18)).repeat(5, axis=0)
    actions = actions.round() if seed % 2 else actions
    twin = LearningToRunFast(difficulty=0)
    twin.reset()
    for action in actions[:30]:
        twin.step(action)
    return Clip(state_of(twin), actions[30:], -1)


def clips(kind):
    if kind == "random":
        return [random_clip(seed) for seed in range(4)]
    with np.load(Path(__file__).parent / "fixtures/gaits.npz") as saved:
        states, actions, seeds = (saved[f"{kind}_{field}"] for field in Clip._fields)
    return list(map(Clip, states, actions, seeds.tolist()))


def ask_twin(twin):
    """A substep too short to move anything leaves the forces of this state in the record."""
    runners, h = twin.runners.copy(), 1e-12
    advance(runners, h, 1)
    answers = {field: runners[0][field] for field in runners.dtype.names}
    return answers | {
        "activation_rate": (runners["activation"] - twin.runners["activation"])[0] / h
    }


def ask_opensim(real, with_moment_arms):
    state, muscles, coordinates = real.state, muscles_of(real), real.model.getCoordinateSet()
    real.model.realizeAcceleration(state)

    def on_spheres(force):
        """A contact force reports six numbers for the ground or obstacle, then for each sphere."""
        values = force.getRecordValues(state)
        return [complex(values.get(i), values.get(i + 1)) for i in range(6, values.size(), 6)]

    feet = [real.model.getForceSet().get(f"foot_{side}") for side in "rl"]
    answers = {
        "measured": real.measure(),
        "length": [muscle.getLength(state) for muscle in muscles],
        "tension": [muscle.getTendonForce(state) for muscle in muscles],
        "fibre_speed": [muscle.getFiberVelocity(state) for muscle in muscles],
        "activation_rate": [
            m.getStateVariableDerivativeValue(state, "activation") for m in muscles
        ],
        "ground_force": [force for foot in feet for force in on_spheres(foot)],
        "obstacle_force": sum((np.array(on_spheres(f)) for _, f in real.spheres), np.zeros(4)),
        "limit_torque": [ligament.calcLimitForce(state) for ligament in real.ligaments],
        "acceleration": [coordinates.get(n).getAccelerationValue(state) for n in COORDINATES],
    }
    if with_moment_arms:
        legs = [JOINTS[:3]] * 9 + [JOINTS[3:]] * 9
        answers["moment_arm"] = [
            [muscle.computeMomentArm(state, coordinates.get(joint)) for joint in leg]
            for muscle, leg in zip(muscles, legs, strict=True)
        ]
    return answers


@pytest.fixture(scope="module")
def snapshots():
    """For each kind of clip, pairs of the twin's and OpenSim's answers in one state."""
    pairs = defaultdict(list)
    for kind in KINDS:
        for clip in clips(kind):
            twin, real = start(LearningToRunFast, clip), start(LearningToRun, clip)
            for step, action in enumerate(clip.actions):
                twin.step(action)
                if step % 2 == 0:
                    set_state(real, state_of(twin))
                    for excitation, level in zip(real.excitations, action.tolist(), strict=True):
                        excitation.setValue(level)
                    pairs[kind].append((ask_twin(twin), ask_opensim(real, step % 10 == 0)))
    return pairs


# In SI units. The twin leaves out the obstacles' dissipation, which is under 2e-4 of their force.
TOLERANCES = {
    "measured": dict(abs=1e-6),
    "length": dict(abs=1e-9),
    "moment_arm": dict(abs=1e-6),
    "tension": dict(abs=1e-4),
    "fibre_speed": dict(abs=1e-5),
    "activation_rate": dict(abs=1e-3),
    "ground_force": dict(abs=1e-4),
    "obstacle_force": dict(rel=2e-4),
    "limit_torque": dict(abs=1e-5),
    "acceleration": dict(abs=1e-2),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("quantity", TOLERANCES)
def test_each_part_is_opensim_s(snapshots, quantity, kind):
    compared = [(ours, theirs) for ours, theirs in snapshots[kind] if quantity in theirs]
    assert len(compared) >= 12
    for ours, theirs in compared:
        tolerance = TOLERANCES[quantity]
        if quantity == "acceleration" and ours["obstacle_force"].any():
            tolerance = dict(
                abs=2e-4 * abs(ours["obstacle_force"]).sum() * 20
            )  # 20 rad/s² a newton
        assert ours[quantity] == pytest.approx(np.array(theirs[quantity]), **tolerance)


@pytest.mark.slow
def test_paths_are_opensim_s_in_any_pose():
    """Play seldom bends a knee far enough for the quadriceps' via points."""
    twin, real = LearningToRunFast(difficulty=0), LearningToRun(difficulty=0)
    twin.reset(), real.reset()
    for angles in np.random.default_rng(0).uniform([-1.8, -2.8, -1] * 2, [2.3, 1, 1] * 2, (12, 6)):
        twin.runners["q"][0, 3:] = angles
        set_state(real, state_of(twin))
        ours, theirs = ask_twin(twin), ask_opensim(real, with_moment_arms=True)
        for quantity in ("length", "moment_arm"):
            assert ours[quantity] == pytest.approx(
                np.array(theirs[quantity]), **TOLERANCES[quantity]
            )


@pytest.mark.slow
def test_the_clips_hold_the_hard_cases(snapshots):
    states = [ours for kind in KINDS for ours, _ in snapshots[kind]]
    assert max(state["q"][4] for state in states) > TABLES["knee_range"][1] + 0.2
    assert min(state["activation"].min() for state in states) < 0.005
    assert (np.abs([state["limit_torque"] for state in states]).reshape(-1, 3).max(0) > 50).all()
    assert sum(abs(state["obstacle_force"]).max() > 100 for state in states) >= 5


@pytest.mark.slow
@pytest.mark.parametrize(("ankle_speed", "pushing"), [(-4, [0, 1]), (-7, []), (7, [0])])
def test_a_heel_that_rises_fast_takes_the_toe_s_force_with_it(ankle_speed, pushing):
    """Both spheres are in the ground, the body rises, and the foot rocks about the ankle."""
    twin, real = LearningToRunFast(difficulty=0), LearningToRun(difficulty=0)
    twin.reset(), real.reset()
    twin.runners["q"][0, 1], twin.runners["u"][0, [1, 5]] = 0.9, (0.34, ankle_speed)
    set_state(real, state_of(twin))
    ours, theirs = ask_twin(twin), ask_opensim(real, with_moment_arms=False)
    assert (
        ours["hertz_force"].all() and np.flatnonzero(theirs["ground_force"][:2]).tolist() == pushing
    )
    assert ours["ground_force"] == pytest.approx(np.array(theirs["ground_force"]), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_moves_as_a_tightly_integrated_opensim_does(kind):
    for clip in clips(kind)[:3]:  # each takes OpenSim about two seconds
        twin = start(LearningToRunFast, clip)
        real = start(LearningToRun, clip, merson_accuracy=5e-5)
        for action in clip.actions:
            ours, theirs = twin.step(action)[0], real.step(action)[0]
        assert ours[ANGLES] == pytest.approx(theirs[ANGLES], abs=0.02)
        assert ours[1:3] == pytest.approx(theirs[1:3], abs=0.005)


def test_the_integrator_is_of_second_order():
    settled, action = LearningToRunFast(difficulty=0), np.full(18, 0.2)
    settled.reset()
    settled.runners["q"] = 0, 2, 0, *[0.2, -1, -0.2] * 2  # in the air, where no force jumps
    for _ in range(4):
        settled.step(action)

    def angles(substeps):
        twin = deepcopy(settled)
        twin.substeps = substeps
        return [twin.step(action)[0] for _ in range(2)][-1][ANGLES]

    coarse, fine = (abs(angles(substeps) - angles(640)).max() for substeps in (10, 40))
    assert 12 < coarse / fine < 22


@pytest.mark.slow
def test_one_seed_gives_both_the_same_start_rewards_and_picture():
    twin = LearningToRunFast(render_mode="rgb_array")
    real = LearningToRun(render_mode="rgb_array", merson_accuracy=1e-5)
    assert twin.reset(seed=3)[0] == pytest.approx(real.reset(seed=3)[0], abs=1e-9)
    assert np.array_equal(twin.render(), real.render())
    clip = clips("gait")[0]
    costs = []
    for env in (twin, real):
        set_state(env, clip.state)
        before = env.step(clip.actions[0])[0]
        after, reward, *_ = env.step(clip.actions[1])
        costs.append(after[1] - before[1] - reward)
    assert (twin.render() != real.render()).mean() < 1e-3
    assert costs[1] > 1e-6 and costs[0] == pytest.approx(costs[1], rel=0.02)


@pytest.mark.parametrize("hold", [1, 4, 25])
@pytest.mark.parametrize("all_or_nothing", [False, True])
def test_any_play_stays_finite_even_after_the_fall(all_or_nothing, hold):
    twin, rng = LearningToRunFast(), np.random.default_rng(hold)
    for seed in range(8):
        twin.reset(seed=seed, options={"obstacles": [(x, 0, 0.15) for x in (-0.5, 0.4, 0.8)]})
        actions = rng.random((1000 // hold, 18)).repeat(hold, axis=0)
        for action in 1e300 * (actions - 0.5) if all_or_nothing else actions:
            obs = twin.step(action)[0]
        assert abs(obs).max() < 1e3


def test_a_copy_goes_its_own_way():
    twin, action = LearningToRunFast(), np.ones(18)
    twin.reset(seed=0)
    copy = deepcopy(twin)
    assert np.array_equal(copy.step(action)[0], twin.step(action)[0])


@pytest.mark.slow
def test_the_tables_are_those_of_the_model_file():
    made = make_tables.as_text(make_tables.Reader().tables())
    saved = (ROOT / "environments/twin/model.json").read_text()

    def parse(text):
        numbers = []
        return json.loads(text, parse_float=lambda number: numbers.append(float(number))), numbers

    assert parse(made)[0] == parse(saved)[0] and "CC BY 3.0" in TABLES["credit"]
    assert parse(made)[1] == pytest.approx(parse(saved)[1], rel=1e-7, abs=1e-11)


@pytest.mark.slow
def test_it_trains_without_opensim(tmp_path):
    flags = [*TRPO.tiny.split(), "--env-id", "LearningToRunFast-v0", "--total-timesteps", "32"]
    program = f"""if True:
        import sys
        sys.modules["opensim"] = None
        import trpo_mpi
        assert "numba" not in sys.modules
        trpo_mpi.main({[*flags, "--eval-episodes", "1"]})
        from environments.twin.env import advance
        assert advance.stats.cache_hits and not advance.stats.cache_misses
    """
    LearningToRunFast().reset()  # fills the cache
    (tmp_path / "without.py").write_text(program)
    assert Process(tmp_path / "without.py", cwd=tmp_path).wait().result["eval_length_mean"] > 20


@pytest.mark.slow
def test_the_cache_serves_processes_that_start_at_once_and_follows_an_edit(tmp_path):
    """On a small function in a copy of the package, as the real one takes ten seconds to build."""
    unwanted = shutil.ignore_patterns("__pycache__")
    twin = (
        shutil.copytree(ROOT / "environments", tmp_path / "environments", ignore=unwanted) / "twin"
    )
    (twin / "probe.py").write_text(
        "from environments.twin.compiling import cached\n"
        "from environments.twin.model import TABLES\n"
        "FRICTION = TABLES['ground']['friction']\n"
        "@cached\n"
        "def friction(): return FRICTION\n"
    )
    (tmp_path / "ask.py").write_text(
        "from environments.twin.probe import friction\n"
        "print([friction(), len(friction.stats.cache_hits)])\n"
    )

    def ask(count):
        processes = [Process(tmp_path / "ask.py", launcher=[sys.executable]) for _ in range(count)]
        return [process.wait().result for process in processes]

    assert [friction for friction, _ in ask(2)] == [0.8, 0.8]
    assert ask(1) == [[0.8, 1]]
    tables = twin / "model.json"
    tables.write_text(tables.read_text().replace('"friction": 0.8', '"friction": 0.5'))
    assert ask(1) == [[0.5, 0]]
