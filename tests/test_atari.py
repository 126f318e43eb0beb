"""common/atari.py, on the real emulator."""

import cv2
import gymnasium as gym
import numpy as np
import pytest
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces

from common.atari import find_rom, make_atari_envs
from environments.adapters import atari_ids
from tests.games import with_spaces
from tests.odd_games import quiz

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
    assert len(starts) > 5 and max(starts) <= 30


def openings(games, **options):
    """The screen ten idle steps into each of some games of Breakout, and whether it moves."""
    envs = make_atari_envs("Breakout", games, **options)
    obs = play(envs, [NOOP] * 10, seeds=range(games))[-1][0]
    return [(stack[-1].tobytes(), (stack[-1] != stack[-2]).any()) for stack in obs]


def test_the_no_ops_come_before_fire_so_that_all_four_serves_occur():
    assert len({screen for screen, _ in openings(12)}) == 4


def test_sticky_actions_do_not_swallow_the_first_serve():
    assert all(moves for _, moves in openings(12, sticky_actions=0.25))


def test_later_games_open_as_the_first_does():
    envs, screens = make_atari_envs("Breakout", 1, serve=True), []
    steps = play(envs, [NOOP] * 2500)
    for t, (*_, info) in enumerate(steps[:-10]):
        if info["_episode"][0]:
            screens.append(steps[t + 10][0][0, -1].tobytes())
    assert len(screens) > 12 and len(set(screens)) == 4


@pytest.mark.parametrize("game", ["Breakout", "Pong", "SpaceInvaders"])
def test_frames_and_rewards_are_those_of_gymnasiums_preprocessing(game):
    envs = make_atari_envs(game, 1)
    no_ops = envs.reset(seed=[3])[1]["episode_frame_number"][0]
    emulator = gym.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
    peer = gym.wrappers.AtariPreprocessing(emulator, noop_max=0)
    peer.reset(seed=3)
    for _ in range(no_ops):
        emulator.step(NOOP)
    for t, action in enumerate(np.random.default_rng(0).integers(4, size=400)):
        obs, rewards, _, _, info = envs.step(np.array([action]))
        frame, reward, game_over, _, _ = peer.step(action if t else FIRE)
        assert (rewards[0], info["_episode"][0]) == (np.sign(reward), game_over)
        if game_over:
            break
        assert (obs[0, -1] == frame).all()
    assert t > 200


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
    plain = AtariVectorEnv(
        "space_invaders", 1, reward_clipping=False, noop_max=31, use_fire_reset=False
    )
    plain.reset(seed=1)
    actions[0] = FIRE
    raw = np.array([plain.step(np.array([action]))[1][0] for action in actions[: end + 1]])
    assert raw.max() > 1
    assert [step[1][0] for step in steps[: end + 1]] == np.sign(raw).tolist()
    assert steps[end][4]["episode"]["r"][0] == raw.sum()


@pytest.mark.parametrize("options", [{}, {"mode": 0}], ids=["C++", "Python"])
@pytest.mark.parametrize(("game", "lives"), [("Breakout", 5), ("SpaceInvaders", 3), ("Pong", 0)])
def test_each_lost_life_costs_the_learner_and_not_the_score(game, lives, options):
    plain, fined = (
        play(make_atari_envs(game, 1, env_kwargs=options, life_reward=x), [FIRE] * 1000)
        for x in (0, -0.25)
    )
    end = next(t for t, (*_, info) in enumerate(plain) if info["_episode"][0])
    fines = [(b[1] - a[1])[0] for a, b in zip(plain[: end + 1], fined, strict=False)]
    assert fines == [-0.25 * bool(lives and step[2][0]) for step in plain[: end + 1]]
    assert sum(fines) == -0.25 * lives
    assert fined[end][4]["episodes"] == plain[end][4]["episodes"]


def test_the_frame_limit_truncates_and_gives_the_true_last_observation(monkeypatch):
    assert atari_ids.MAX_FRAMES == 108_000
    unlimited = play(make_atari_envs("Breakout", 1), [FIRE] * 10)
    monkeypatch.setattr(atari_ids, "MAX_FRAMES", 40)
    obs, _, terminated, truncated, info = play(make_atari_envs("Breakout", 1), [FIRE] * 10)[-1]
    assert truncated[0] and not terminated[0] and info["episode"]["l"][info["_episode"]] == [10]
    # The limit cuts the last frame skip short, so the newest frame differs by where the ball is.
    last, expected = info["next_obs"][0], unlimited[-1][0][0]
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
    assert envs.render()[0].shape[:2] == shape[:2]


@pytest.mark.parametrize(
    ("screen", "buttons"),
    [
        (spaces.Box(0, np.inf, (8, 8)), spaces.Discrete(2)),
        (spaces.Box(-1e10, 1e10, (8, 8)), spaces.Discrete(2)),
        (spaces.Box(0, 255, (8,), np.uint8), spaces.Discrete(2)),
        (spaces.Dict(a=spaces.Discrete(2)), spaces.Discrete(2)),
        (spaces.Box(0, 255, (8, 8), np.uint8), spaces.Box(0, 1)),
    ],
)
def test_other_spaces_are_refused(screen, buttons):
    with pytest.raises(gym.error.Error, match=r"needs (images|finite bounds)"):
        make_atari_envs(with_spaces("Own", screen, buttons), 1, env_format=3)


def first_frames(space, screen, **options):
    envs = make_atari_envs(quiz(space, spaces.Discrete(2), [screen], None), 1, **options)
    return envs.reset(seed=[0])[0][0]


def test_a_picture_is_the_same_in_any_layout_and_type_and_equals_gymnasium_s():
    picture = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    space = spaces.Box(0, 255, picture.shape, np.uint8)
    expected = first_frames(space, picture, keep_grids=True)
    peer = gym.wrappers.ResizeObservation(gym.make("Quiz-v0"), (84, 84))
    assert (expected == gym.wrappers.GrayscaleObservation(peer).reset()[0]).all()
    for low, high, screen in (
        (0, 255, picture.transpose(2, 0, 1)),
        (0, 1, np.float32(picture / 255)),
        (-1, 1, picture.transpose(2, 0, 1) / 127.5 - 1),
    ):
        space = spaces.Box(low, high, screen.shape, screen.dtype.type)
        assert np.array_equal(first_frames(space, screen), expected)


@pytest.mark.parametrize("shape", [(7, 7, 3), (10, 10, 6), (5, 9, 9), (6, 8)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_a_grid_keeps_its_planes_and_values(shape, dtype):
    grid = np.random.default_rng(0).integers(11, size=shape).astype(dtype)
    frames = first_frames(spaces.Box(0, 10, shape, dtype), grid, keep_grids=True)
    planes = grid if shape == (5, 9, 9) else np.atleast_3d(grid).transpose(2, 0, 1)
    assert np.array_equal(frames, np.concatenate([planes] * 4))


def test_an_image_that_bytes_cannot_hold_is_not_wrapped_round():
    with pytest.raises(gym.error.Error, match="over 256 codes"):
        first_frames(spaces.Box(0, 999, (4, 4), int), np.full((4, 4), 300), keep_grids=True)
    with pytest.raises(FloatingPointError):
        first_frames(spaces.Box(0, 1, (4, 4)), np.full((4, 4), np.nan))


def test_bounds_so_loose_that_every_image_is_blank_are_refused():
    env_id = quiz(spaces.Box(-1e3, 1e3, (4, 2)), spaces.Discrete(2), [np.eye(4, 2, dtype="f")], max)
    with pytest.raises(gym.error.Error, match="one shade of grey"):
        play(make_atari_envs(env_id, 1, env_format=3), [0] * 64)


@pytest.mark.parametrize(("env_format", "brightest"), [(2, 1), (3, 255)])
def test_the_declared_bounds_of_a_map_of_bytes_count(env_format, brightest):
    space = spaces.Box(0, 1, (42, 42), np.uint8)
    frames = first_frames(space, np.tri(42, dtype=np.uint8), keep_grids=True, env_format=env_format)
    assert (frames.min(), frames.max()) == (0, brightest)


def test_a_stack_of_three_grey_frames_is_kept_apart():
    stack = np.uint8([10, 20, 30])[:, None, None] * np.ones((84, 84), np.uint8)
    frames = first_frames(spaces.Box(0, 255, stack.shape, np.uint8), stack, env_format=3)
    assert frames[:, 0, 0].tolist() == [10, 20, 30] * 4


# ---- Keywords and wrappers on Atari ----


@pytest.mark.parametrize("slow", [{}, {"mode": 0}], ids=["C++", "Python"])
def test_keywords_reach_the_emulator_from_the_call_and_from_a_user_s_id(slow):
    options = {"full_action_space": True, "frameskip": 2} | slow
    gym.registry.pop("Mine-v0", None)
    entry, settings = "ale_py.env:AtariEnv", {"game": "breakout"} | options
    gym.register("Mine-v0", entry, kwargs=settings, max_episode_steps=40)
    for envs in (
        make_atari_envs("tests.games:Mine-v0", 1),
        make_atari_envs("Breakout", 1, env_kwargs=options | {"max_num_frames_per_episode": 80}),
    ):
        assert envs.single_action_space == spaces.Discrete(18)
        assert 25 <= 1 + [step[3][0] for step in play(envs, [NOOP] * 40)].index(True) <= 40
    assert make_atari_envs("Mine-v0", 1, legacy=True).single_action_space == spaces.Discrete(4)


def test_a_difficulty_changes_the_game_and_a_wrapper_changes_its_frames():
    def paddle(**options):
        return play(make_atari_envs("Breakout", 1, **options), [NOOP] * 2)[-1][0][0, -1, 76, 8:76]

    plain = paddle()
    assert 0 < (paddle(env_kwargs={"difficulty": 1}) > 0).sum() < (plain > 0).sum()
    assert np.array_equal(paddle(env_wrappers=["tests.odd_games:Negative"]), 255 - plain)


@pytest.mark.parametrize("serve", [False, True])
def test_the_python_emulators_play_as_the_fast_ones(serve):
    slow = make_atari_envs("Breakout", 1, serve=serve, env_kwargs={"mode": 0})
    fast, actions = make_atari_envs("Breakout", 1, serve=serve), ([NOOP] * 39 + [FIRE]) * 7
    ours = play(slow, actions)
    for seed in range(30):  # until it has the same serve
        theirs = play(fast, actions[:10], [seed])
        if np.array_equal(theirs[-1][0], ours[9][0]):
            break
    theirs = play(fast, actions, [seed])
    end = next(t for t, step in enumerate(theirs) if step[4]["_episode"][0])
    assert ours[end][4]["_episode"][0] and sum(step[2][0] for step in ours[: end + 1]) == 5
    for a, b in zip(ours[8:end], theirs[8:end], strict=True):
        assert (a[1], a[2], a[3]) == (b[1], b[2], b[3])


@pytest.mark.parametrize(
    "options",
    [{"obs_type": "ram"}, {"continuous": True}, {"mode": 999}, {"frameskip": [2, 5]}, {"mod": 1}],
    ids=str,
)
def test_a_keyword_that_the_emulator_cannot_honour_is_refused(options):
    with pytest.raises(gym.error.Error, match=next(iter(options))):
        make_atari_envs("Breakout", 1, env_kwargs=options)


def test_a_game_with_no_idle_button_takes_a_difficulty():
    envs = make_atari_envs("Backgammon", 1, env_kwargs={"difficulty": 3}, env_format=3)
    assert play(envs, [1] * 3)[-1][0].any()
