"""What a runner works out from its observations."""

import numpy as np
import pytest

from environments.learning_to_run import OBSERVATIONS
from environments.running_senses import LOW, NEAR, REACH, SENSES, Senses
from environments.twin.env import LearningToRunFast
from tests.scripts import TRPO

NAMES = [*OBSERVATIONS, *SENSES]
LIMP = np.zeros(18, np.float32)


def standing_among(*obstacles):
    env = Senses(LearningToRunFast(max_obstacles=len(obstacles)))
    return env, dict(zip(NAMES, env.reset(options={"obstacles": obstacles})[0], strict=False))


def test_a_foot_measures_the_obstacle_before_it():
    _, obs = standing_among((0.5, 0.02, 0.1))
    foot = np.array([obs[f"{axis}_toes_r"] + obs[f"{axis}_talus_r"] for axis in "xy"]) / 2
    assert obs["gap_r"] == pytest.approx(0.4 - obs["x_toes_r"])
    assert obs["top_r"] == pytest.approx(0.12)
    clearance = np.linalg.norm(foot - (0.5, 0.02)) - 0.1
    assert -NEAR * np.log(obs["closeness_r"]) == pytest.approx(clearance)
    assert obs["toes_low_r"] == obs["y_toes_r"] < obs["talus_low_r"] == obs["y_talus_r"]


@pytest.mark.parametrize("x", [REACH + 0.3, -0.15])
def test_it_knows_nothing_of_an_obstacle_out_of_reach_or_never_shown(x):
    _, obs = standing_among((x, -0.09, 0.1))
    assert [obs["gap_l"], obs["top_l"], obs["closeness_l"]] == [REACH, 0, 0]


def test_a_foot_remembers_an_obstacle_that_the_pelvis_has_passed_until_the_episode_ends():
    env, _ = standing_among((0.5, 0, 0.1), (1.2, 0, 0.2))
    runner = env.unwrapped.runners[0]
    runner["q"][:2] = 0.7, 1.5
    runner["q"][3], runner["q"][6] = -0.5, 0.5  # the right leg trails
    obs = dict(zip(NAMES, env.step(LIMP)[0], strict=False))
    assert (obs["obstacle_radius"], obs["top_r"], obs["top_l"]) == (0.2, 0.1, 0.2)
    assert obs["toes_low_r"] == obs["talus_low_l"] == LOW
    obs = env.reset(options={"obstacles": [(9, 0, 0.3), (10, 0, 0.3)]})[0]
    assert obs[NAMES.index("top_r")] == 0


def test_the_excitations_are_averaged_from_rest():
    env = Senses(LearningToRunFast(relative_observations=True))
    for _ in range(2):
        assert (env.reset()[0][-18:] == -1).all()
        assert [env.step(LIMP)[0][-1] for _ in range(2)] == [-0.75, -0.5625]


def test_mirrored_actions_give_mirrored_senses():
    action, played = np.random.default_rng(0).uniform(0, 1, 18), []
    env = Senses(LearningToRunFast(difficulty=1, max_obstacles=1))
    for own in action, action[env.unwrapped.mirror_action]:
        env.reset(options={"obstacles": [(0.6, 0, 0.1)]})
        played.append([env.step(own)[0] for _ in range(8)][-1])
    assert played[0][env.mirror_observation] == pytest.approx(played[1], abs=1e-6)
    assert (abs(played[0] - played[1])[-18:] > 1e-3).all()
    assert played[0] in env.observation_space


def test_another_task_is_refused(tmp_path):
    flags = "--env-wrappers", "environments.running_senses:Senses"
    TRPO.train(tmp_path / "run", *flags).assert_refused("only for LearningToRun")
