"""The running task, on real OpenSim and on its twin."""

import os
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import environments  # noqa: F401
from environments.learning_to_run import (
    MUSCLES,
    STRIDE_STEPS,
    LearningToRun,
    draw_obstacles,
    stride_bonus,
)
from environments.twin.env import LearningToRunFast
from tests.scripts import NO_STEP, TRPO, checkpoint, events

LIMP, TENSE = np.zeros(18, dtype=np.float32), np.ones(18, dtype=np.float32)
X, HEIGHT, RIGHT_HIP, LEFT_HIP, RIGHT_TOE, PSOAS, OBSTACLE = 1, 2, 6, 9, 30, 36, 38


@pytest.fixture(params=[pytest.param(LearningToRun, marks=pytest.mark.slow), LearningToRunFast])
def simulator(request):
    return request.param


def play(env, action, steps, **reset):
    env.reset(seed=reset.pop("seed", 0), options=reset)
    return [env.step(action) for _ in range(steps)][-1][0]


@pytest.mark.filterwarnings("ignore::UserWarning")  # about the unbounded observations
def test_gymnasium_s_checker_passes_and_the_process_is_left_as_it_was(
    simulator, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    path = os.environ.get("LD_LIBRARY_PATH")
    env = gym.make(f"{simulator.__name__}-v0")
    check_env(env.unwrapped)
    assert env.spec.max_episode_steps == 1000 and env.observation_space.shape == (41,)
    assert os.environ.get("LD_LIBRARY_PATH") == path and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_limp_body_falls_forward_and_is_paid_for_the_distance():
    env, total, cost = LearningToRun(difficulty=0), 0, 0
    obs, terminated = env.reset(seed=0)[0], False
    assert obs[:3] == pytest.approx([-0.05, 0, 0.91]) and obs[PSOAS:].tolist() == [1, 1, 100, 0, 0]
    while not terminated:
        assert obs[HEIGHT] >= 0.65
        obs, reward, terminated, _, _ = env.step(LIMP)
        total += reward
        cost += sum(limit.calcLimitForce(env.state) ** 2 for limit in env.ligaments) ** 0.5
    assert obs[HEIGHT] < 0.65 and 0.3 < total < 0.6 and cost > 0
    assert obs[X] - total == pytest.approx(1e-7 * cost)
    assert env.state.getTime() == pytest.approx(0.01 * env.steps)
    assert obs[24:26] == pytest.approx(obs[1:3])  # the pelvis, among the bodies


@pytest.mark.parametrize("side", ["r", "l"])
def test_an_excitation_drives_its_own_muscle_and_a_weak_psoas_pulls_less(simulator, side):
    hip, action = RIGHT_HIP if side == "r" else LEFT_HIP, LIMP.copy()
    action[MUSCLES.index(f"iliopsoas_{side}")] = 1
    strong = play(simulator(difficulty=0), action, 8)
    assert strong[hip] > strong[RIGHT_HIP + LEFT_HIP - hip] + 0.01
    env = simulator(max_obstacles=0)
    for seed in range(3):
        varied = play(env, action, 8, seed=seed)
        assert np.sign(varied[hip] - strong[hip]) == np.sign(varied[PSOAS + (side == "r")] - 1)


def test_an_obstacle_pushes_back_by_its_radius(simulator):
    env = simulator(difficulty=1, max_obstacles=1)
    x, y = env.reset(seed=0)[0][RIGHT_TOE : RIGHT_TOE + 2]
    far, small, large = (
        play(env, LIMP, 5, obstacles=[(x + ahead, y + 0.04, radius)])
        for ahead, radius in ((3, 0.2), (0.23, 0.05), (0.23, 0.2))
    )
    assert small[:OBSTACLE] == pytest.approx(far[:OBSTACLE], abs=1e-6)
    assert large[RIGHT_TOE] < far[RIGHT_TOE] - 0.01


def test_the_observation_shows_the_next_obstacle(simulator):
    env = simulator()
    behind, under, ahead = (-1, 0, 0.1), (-0.05, -0.5, 0.1), (2, 0.02, 0.1)
    for obstacles, shown in (
        ([ahead, behind, (3, 0, 0.1)], ahead),
        ([ahead, behind, under], under),
        ([behind] * 3, (100, 0, 0)),
    ):
        assert env.reset(options={"obstacles": obstacles})[0][OBSTACLE:] == pytest.approx(shown)


def test_a_coach_hides_far_obstacles_and_leaves_the_reward_alone(simulator):
    plain, coached = simulator(max_obstacles=1), simulator(max_obstacles=1, coached=True)
    for obstacle, shown in (((1.9, 0.02, 0.1), (1.9, 0.02, 0.1)), ((2.1, 0.02, 0.1), (2, 0, 0))):
        track = {"seed": 0, "options": {"obstacles": [obstacle]}}
        assert coached.reset(**track)[0][OBSTACLE:] == pytest.approx(shown)
    plain.reset(**track)
    obs, reward, _, _, info = coached.step(TENSE)
    assert plain.step(TENSE)[1:] == (reward, False, False, {})
    assert info == {"bonus": stride_bonus(obs, 1)}


def test_the_coach_s_stride_is_its_own_mirror_image_half_a_stride_later():
    obs, swap = np.zeros(41), LearningToRunFast().mirror_observation
    obs[[RIGHT_HIP + 1, LEFT_HIP + 1]] = -1.7, -0.3  # the right knee is folded, about to pass
    assert stride_bonus(obs, 0) == pytest.approx(1)
    assert stride_bonus(obs[swap], 0) == pytest.approx(0.3)
    obs[[RIGHT_HIP, RIGHT_HIP + 1, LEFT_HIP, LEFT_HIP + 1]] = 0.8, -0.65, -0.3, -0.65
    assert stride_bonus(obs, STRIDE_STEPS // 4) == pytest.approx(1)
    turn = TRPO.args("--preset", "run-fast").mirror_frames
    for steps, obs in enumerate(np.random.default_rng(0).normal(size=(STRIDE_STEPS, 41))):
        assert stride_bonus(obs[swap], steps + turn) == pytest.approx(stride_bonus(obs, steps))


def test_obstacles_follow_their_distributions():
    rng = np.random.default_rng(0)
    x, y, radius = np.array([draw_obstacles(5, rng) for _ in range(3000)]).T
    gaps = np.diff(x[3:], axis=0, prepend=5)
    for values, ends in (
        (x[:3], (1, 5)),
        (gaps, (2, 4)),
        ((y / radius)[:3], (-0.25, 0.25)),
        ((y / radius)[3:], (-0.05, 0.25)),
    ):
        assert (values.min(), values.max()) == pytest.approx(ends, abs=0.01)
    assert (np.diff(x, axis=0) > 0).all()
    assert (radius.min(), radius.mean()) == pytest.approx((0.05, 0.1), abs=0.002)


def test_a_larger_mean_radius_stretches_the_same_track(simulator):
    usual, large = simulator(), simulator(mean_radius=0.15)
    usual.reset(seed=0), large.reset(seed=0)
    assert np.array_equal(large.obstacles[:, 0], usual.obstacles[:, 0])
    assert large.obstacles[:, 2] - 0.05 == pytest.approx(2 * (usual.obstacles[:, 2] - 0.05))


def test_each_reset_draws_anew_and_strengths_do_not_compound(simulator):
    env = simulator(max_obstacles=20)
    first = play(env, TENSE, 2, seed=1)
    drawn = np.array([env.reset()[0][PSOAS:] for _ in range(40)])
    assert len(np.unique(drawn)) == drawn.size and drawn[:, :2].std() == pytest.approx(
        0.1, abs=0.03
    )
    assert np.array_equal(play(env, TENSE, 2, seed=1), first)


def test_relative_observations_and_actions(simulator):
    plain = play(simulator(), TENSE / 4, 5)
    relative = play(simulator(relative_observations=True), -TENSE / 2, 5)
    origin = plain[1:3].copy()
    for at in (18, *range(22, 36, 2)):
        plain[at : at + 2] -= origin
    plain[X] = 0
    assert relative == pytest.approx(plain)


def test_mirrored_actions_give_mirrored_observations(simulator):
    env, other = simulator(relative_observations=True), simulator(relative_observations=True)
    env.reset(seed=0), other.reset(seed=0)
    other.strengths = env.strengths[::-1]
    other.restart()
    action = np.random.default_rng(0).uniform(-1, 1, 18)
    obs = np.array([env.step(action)[0] for _ in range(5)])
    mirrored = np.array([other.step(action[env.mirror_action])[0] for _ in range(5)])
    assert obs[..., env.mirror_observation] == pytest.approx(mirrored, abs=1e-6)
    swapped = env.mirror_observation != np.arange(41)
    assert (abs(obs - mirrored)[-1, swapped] > 1e-5).all()  # or any order would have passed


@pytest.mark.slow
def test_merson_s_integrator_is_as_tight_as_asked():
    default, loose, tight, tighter = (
        play(gym.make("LearningToRun-v0", difficulty=0, merson_accuracy=accuracy), TENSE, 2)
        for accuracy in (None, 1e-2, 1e-5, 1e-6)
    )
    assert abs(tight - tighter).max() < abs(default - tighter).max() / 10
    assert not np.array_equal(loose, default)  # the same accuracy, by another method


@pytest.mark.parametrize(
    ("simulator", "settings"),
    [
        (LearningToRun, {"difficulty": 3}),
        (LearningToRun, {"max_obstacles": 21}),
        (LearningToRun, {"merson_accuracy": 0}),
        (LearningToRunFast, {"max_obstacles": 21}),
        (LearningToRunFast, {"substeps": 5}),
        (LearningToRunFast, {"mean_radius": 0.04}),
    ],
)
def test_bad_settings_are_refused(simulator, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        simulator(**settings)


def test_bad_actions_and_tracks_are_refused_and_large_actions_clipped(simulator):
    env = simulator()
    assert np.array_equal(play(env, 9 * TENSE, 2), play(env, TENSE, 2))
    assert np.array_equal(play(env, -9 * TENSE, 2), play(env, LIMP, 2))
    for action in (LIMP[:1], [*LIMP[1:], np.nan], [*LIMP[1:], np.inf]):
        with pytest.raises(ValueError, match="18 finite"):
            env.step(action)
    with pytest.raises(ValueError, match="give 3 obstacles"):
        env.reset(options={"obstacles": [(2, 0, 0.1)]})


@pytest.mark.slow
def test_the_preset_trains_and_films_it(tmp_path):
    flags = "--preset", "run", "--num-steps", 8, "--total-timesteps", 8, "--difficulty", 0
    others = "--eval-episodes", 1, "--eval-max-steps", 3, "--capture-video", "--run-dir", "run"
    process = TRPO.run(*flags, *others, cwd=tmp_path)
    assert process.result["eval_length_mean"] == 3 and len(process.stdout.splitlines()) == 1
    assert checkpoint(tmp_path / "run")["agent"]["obs_normalizer.mean"][OBSTACLE] == 100
    assert len(list(tmp_path.glob("run/videos/*.mp4"))) == 1 and os.listdir(tmp_path) == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["run-fast", "run-fast --agent trpo", "run-far"])
def test_a_fast_preset_trains_in_the_twin_and_scores_alike_in_opensim(tmp_path, flags):
    tiny = "--num-envs", 2, "--num-steps", 32, "--total-timesteps", 64, "--eval-episodes", 1
    twin = TRPO.run("--preset", *flags.split(), *tiny, "--run-dir", tmp_path).result
    assert ("losses/step_share" in events(tmp_path).Tags()["scalars"]) == ("trpo" in flags)
    real = TRPO.run("--evaluate", tmp_path, "--env-id", "LearningToRun-v0").result
    assert 0 < abs(real["eval_return_mean"] - twin["eval_return_mean"]) < 0.05


def test_a_runner_that_is_fine_tuned_with_no_preset_first_runs_as_it_did(tmp_path):
    tiny = "--num-envs", 2, "--num-steps", 32, "--eval-episodes", 1, "--run-dir"
    old = TRPO.run("--preset", "run-far", "--total-timesteps", 64, *tiny, tmp_path / "old")
    new = TRPO.run("--init-from", tmp_path / "old", *NO_STEP, *tiny, tmp_path / "new")
    assert new.result["eval_returns"] == old.result["eval_returns"]


def test_a_missing_extra_gives_its_install_command(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "opensim", None)
    with pytest.raises(SystemExit, match="2"):
        TRPO.module.main(["--preset", "run", "--log-dir", str(tmp_path)])
    assert 'pip install ".[run]"' in capsys.readouterr().err and not list(tmp_path.iterdir())
