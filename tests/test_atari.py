"""common/atari.py, on the real emulator."""

import cv2
import gymnasium as gym
import numpy as np
import pytest
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces

from common import atari
from common.atari import find_rom, make_atari_envs
from tests.games import with_spaces

NOOP, FIRE = 0, 1


def play(envs, actions, seeds=(1,)):
    envs.reset(seed=list(seeds))
    return [envs.step(np.full(envs.num_envs, action)) for action in actions]


def test_every_single_player_game_has_four_names():
    games = set(roms.get_all_rom_ids()) - {"combat", "joust", "maze_craze", "warlords"}
    assert len(games) > 100
    for rom in games:
        name = rom.title().replace("_", "")
        for env_id in (f"ALE/{name}-v5", f"{name}NoFrameskip-v4", name, rom):
            assert find_rom(env_id) == rom
    assert find_rom("CartPole-v1") is None and find_rom("mine:Breakout-v0") is None


def test_observations_are_stacks_of_four_frames_four_apart():
    envs = make_atari_envs("Breakout", 2)
    (first, *_, before), (second, *_, after) = play(envs, [FIRE, FIRE], seeds=(1, 2))
    assert (first.shape, first.dtype) == ((2, 4, 84, 84), np.uint8)
    assert envs.single_action_space == spaces.Discrete(4)
    assert (first[:, 1:] == second[:, :3]).all()
    assert (after["frame_number"] - before["frame_number"] == 4).all()


def test_a_game_starts_after_up_to_30_no_ops():
    envs = make_atari_envs("Breakout", 1)
    starts = {envs.reset(seed=[seed])[1]["episode_frame_number"][0] for seed in range(12)}
    assert len(starts) > 5 and max(starts) <= 31


def test_a_lost_life_ends_the_return_but_not_the_game():
    steps = play(make_atari_envs("Breakout", 1), [FIRE] * 400)
    deaths = [t for t, (_, _, terminated, _, _) in enumerate(steps) if terminated[0]]
    games = [t for t, (*_, info) in enumerate(steps) if info["_episode"][0]]
    assert games[:2] == [deaths[4], deaths[9]]
    assert [steps[t][4]["lives"][0] for t in deaths[:5]] == [4, 3, 2, 1, 5]
    lengths = [steps[t][4]["episode"]["l"][0] for t in games[:2]]
    assert lengths == [games[0] + 1, games[1] - games[0]]


def test_the_learner_gets_signs_and_the_log_gets_the_score():
    actions = np.random.default_rng(0).integers(6, size=1500)
    steps = play(make_atari_envs("SpaceInvaders", 1), actions)
    end = next(t for t, (*_, info) in enumerate(steps) if info["_episode"][0])
    plain = AtariVectorEnv("space_invaders", 1, reward_clipping=False)
    plain.reset(seed=1)
    raw = np.array([plain.step(np.array([action]))[1][0] for action in actions[: end + 1]])
    assert raw.max() > 1
    assert [step[1][0] for step in steps[: end + 1]] == np.sign(raw).tolist()
    assert steps[end][4]["episode"]["r"][0] == raw.sum()


def test_the_frame_limit_truncates_and_gives_the_true_last_observation(monkeypatch):
    assert atari.MAX_FRAMES == 108_000
    unlimited = play(make_atari_envs("Breakout", 1), [FIRE] * 10)
    monkeypatch.setattr(atari, "MAX_FRAMES", 40)
    obs, _, terminated, truncated, info = play(make_atari_envs("Breakout", 1), [FIRE] * 10)[-1]
    assert truncated[0] and not terminated[0] and info["episode"]["l"][info["_episode"]] == [10]
    # The limit cuts the last frame skip short, so the newest frame differs by where the ball is.
    last, expected = info["final_obs"][0], unlimited[-1][0][0]
    assert (last[:3] == expected[:3]).all() and (last[3] != expected[3]).sum() < 20
    assert not obs[0, :3].any()  # the next game's stack starts empty


@pytest.mark.parametrize(("serve", "lives_lost"), [(False, 1), (True, 5)])
def test_fire_starts_a_game_and_serve_presses_it_after_each_life(serve, lives_lost):
    steps = play(make_atari_envs("Breakout", 1, serve=serve), [NOOP] * 300)
    end = next((t for t, (*_, info) in enumerate(steps) if info["_episode"][0]), len(steps))
    assert sum(step[2][0] for step in steps[: end + 1]) == lives_lost


def test_sticky_actions_are_off_even_for_v5_until_asked_for():
    def screens(env_id, **options):
        return [step[0] for step in play(make_atari_envs(env_id, 1, **options), [2, 3] * 20)]

    assert np.array_equal(screens("ALE/Breakout-v5"), screens("BreakoutNoFrameskip-v4"))
    assert not np.array_equal(screens("Breakout"), screens("Breakout", sticky_actions=0.25))


def test_the_video_shows_the_first_game_in_colour():
    envs = make_atari_envs("Breakout", 2, video=True, sticky_actions=0.25)
    envs.reset(seed=[5, 6])
    for action in np.random.default_rng(0).integers(4, size=300):
        obs = envs.step(np.array([action, NOOP]))[0]
        (frame,) = envs.render()
        grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        assert (cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA) == obs[0, -1]).all()
    assert frame.shape == (210, 160, 3) and (frame[..., 0] != frame[..., 2]).any()


@pytest.mark.parametrize("shape", [(7, 9), (200, 100, 1), (10, 10, 3)])
def test_any_image_game_gets_the_same_output(shape):
    env_id = with_spaces("Own", spaces.Box(50, 50, shape, np.uint8), spaces.Discrete(3, start=4))
    envs = make_atari_envs(env_id, 2, video=True, sticky_actions=0.25)
    ((obs, rewards, terminated, _, info),) = play(envs, [2], seeds=(1, 2))
    assert (obs.shape, obs.dtype) == ((2, 4, 84, 84), np.uint8) and np.isin(obs, (49, 50)).all()
    assert rewards.tolist() == [-1, -1] and info["episode"]["r"].tolist() == [-6, -6]
    assert terminated.all() and info["_episode"].all()
    assert envs.render()[0].shape == shape


@pytest.mark.parametrize(
    ("screen", "buttons"),
    [
        (spaces.Box(0, 1, (8, 8)), spaces.Discrete(2)),
        (spaces.Box(0, 255, (3, 8, 8), np.uint8), spaces.Discrete(2)),
        (spaces.Dict(a=spaces.Discrete(2)), spaces.Discrete(2)),
        (spaces.Box(0, 255, (8, 8), np.uint8), spaces.Box(0, 1)),
    ],
)
def test_other_spaces_are_refused(screen, buttons):
    with pytest.raises(gym.error.Error, match="needs uint8 images"):
        make_atari_envs(with_spaces("Own", screen, buttons), 1)
