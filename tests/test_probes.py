"""The scripts and recipes on the task of `plainrl check`, whose answers are known."""

from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.faults import write_copy
from plainrl.check import devices, learning
from plainrl.check.checks import CHECKS
from plainrl.check.exam import Exam
from plainrl.check.subject import Subject
from plainrl.check.task import QUIZZES, ROOMS, UNIT, Journal, Rooms
from tests.scripts import FORKS, ROOT, SCRIPTS

RECIPES = sorted(patch.stem for patch in (ROOT / "recipes").glob("*.patch"))
ON_THE_CPU = [check for check in CHECKS.values() if check is not devices.keeps_to_device]
LEARNING = [check for check in CHECKS.values() if check.__module__ == learning.__name__]


def sit_exam(path, flags, actions, checks):
    try:
        exam = Exam(Subject(path, flags.split(), path.parent), actions)
        assert exam.rehearsal.result["finished"]
        for check in checks:
            check(exam)
    except Exception as error:
        return f"{type(error).__name__}: {error} ({getattr(error, 'cause', '')})"
    return "passed"


def outcome(name, folder, checks, flags="", actions=None):
    """In a process of its own, since a swarm forks."""
    with ProcessPoolExecutor(1, FORKS) as pool:
        return pool.submit(sit_exam, write_copy(name, folder), flags, actions, checks).result()


@pytest.mark.parametrize("name", [script.name for script in SCRIPTS])
def test_a_script_passes(name, tmp_path):
    assert outcome(name, tmp_path, ON_THE_CPU) == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_passes(name, tmp_path):
    assert outcome(name, tmp_path, ON_THE_CPU) == "passed"


@pytest.mark.parametrize(
    ("name", "flags", "actions"),
    [
        ("ppo_vector", "", "discrete"),
        ("ppo_vector", "--clip-vloss", "multidiscrete"),
        pytest.param("sac_mujoco", "--preset paper", "box", marks=pytest.mark.slow),
        ("trpo_mpi", "", "discrete"),
        ("trpo_mpi", "--agent ppo", "box"),
        ("trpo_mpi", "--agent ppo", "multidiscrete"),
        ("dqn_factory", "--env-id CartPole-v1", "discrete"),  # ten steps, double Q and no bonus
        ("dqn_factory", "--preset plain", "multidiscrete"),
        ("ppo_atari", "--preset quick --no-clip-rewards --no-shared-trunk", "discrete"),
        ("bdq_bipedal", "--preset quick", "multidiscrete"),
        pytest.param("bdq_bipedal", "--preset paper", "box", marks=pytest.mark.slow),
        pytest.param("ppo_atari_hivemind", "--mode gradients", "discrete", marks=pytest.mark.slow),
    ],
)
def test_another_variant_learns_the_same(name, flags, actions, tmp_path):
    assert outcome(name, tmp_path, LEARNING, flags, actions) == "passed"


def value(path, gamma):
    return sum(gamma**step * reward for step, reward in enumerate(path.rewards))


@pytest.mark.parametrize("room", ROOMS.values(), ids=ROOMS)
def test_each_room_s_answer_is_right_by_a_wide_margin_whatever_a_step_s_bonus(room):
    assert value(room.best, 0.9) >= value(room.worse, 0.9) + 1
    assert len(room.best.rewards) == len(room.worse.rewards)


def test_the_journal_holds_what_the_task_paid_and_tells_training_from_evaluation():
    journal = Journal()
    env, scores = Rooms("vector", "discrete", journal), []
    for number in range(200):
        env.reset(seed=number if number >= 150 else None)
        score, ended = 0, False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(1)
            score, ended = score + reward, terminated or truncated
        scores.append(score)
    assert [episode.score for episode in journal.episodes] == scores
    assert journal.training() == journal.episodes[:149]
    for episode in journal.episodes:
        if episode.room in QUIZZES:
            assert episode.score == (UNIT if episode.chose_best else -UNIT)
