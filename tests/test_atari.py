"""Games as ppo_atari.py gets them: Atari on the real emulator, and other images."""

import cv2
import gymnasium as gym
import numpy as np
import pytest
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces

import ppo_atari as ppo
from common.atari import find_rom
from tests.games import with_spaces
from tests.odd_games import quiz

NOOP, FIRE = 0, 1
PATHS = pytest.mark.parametrize("path", [{}, {"mode": 0}], ids=["C++", "Python"])


def make_games(env_id, count=1, serve=False, video=False, **settings):
    """Games that are made for evaluation serve. Only those can be filmed."""
    args = ppo.Args(env_id=env_id, capture_video=video, **settings)
    return ppo.make_envs(args, count, evaluation=serve or video)


def play_a_game(envs, actions, seed=1):
    envs.reset(seed=[seed])
    steps = []
    for action in actions:
        steps.append(envs.step(np.array([action])))
        if steps[-1][4]["_episode"][0]:
            break
    return steps


def lives_lost(steps):
    return [t for t, (*_, info) in enumerate(steps) if info["life_lost"][0]]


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
    envs = make_games("Breakout", 2)
    (first, *_, before), (second, *_, after) = play(envs, [FIRE, FIRE], seeds=(1, 2))
    assert (first.shape, first.dtype) == ((2, 4, 84, 84), np.uint8)
    assert envs.single_action_space == spaces.Discrete(4)
    assert (first[:, 1:] == second[:, :3]).all()
    assert (after["frame_number"] - before["frame_number"] == 4).all()


def test_a_game_starts_after_up_to_30_no_ops():
    envs = make_games("Breakout", 1)
    starts = {envs.reset(seed=[seed])[1]["episode_frame_number"][0] for seed in range(12)}
    assert len(starts) > 5 and max(starts) <= 30


def openings(games, **options):
    """The screen ten idle steps into each of some games of Breakout, and whether it moves."""
    envs = make_games("Breakout", games, **options)
    obs = play(envs, [NOOP] * 10, seeds=range(games))[-1][0]
    return [(stack[-1].tobytes(), (stack[-1] != stack[-2]).any()) for stack in obs]


def test_the_no_ops_come_before_fire_so_that_all_four_serves_occur():
    assert len({screen for screen, _ in openings(12)}) == 4


def test_sticky_actions_do_not_swallow_the_first_serve():
    assert all(moves for _, moves in openings(12, sticky_actions=0.25))


def test_later_games_open_as_the_first_does():
    envs, screens = make_games("Breakout", 1, serve=True), []
    steps = play(envs, [NOOP] * 2500)
    for t, (*_, info) in enumerate(steps[:-10]):
        if info["_episode"][0]:
            screens.append(steps[t + 10][0][0, -1].tobytes())
    assert len(screens) > 12 and len(set(screens)) == 4


@pytest.mark.parametrize("game", ["Breakout", "Pong", "SpaceInvaders"])
def test_frames_and_rewards_are_those_of_gymnasiums_preprocessing(game):
    envs = make_games(game, 1)
    no_ops = envs.reset(seed=[3])[1]["episode_frame_number"][0]
    emulator = gym.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
    peer = gym.wrappers.AtariPreprocessing(emulator, noop_max=0)
    peer.reset(seed=3)
    for _ in range(no_ops):
        emulator.step(NOOP)
    for t, action in enumerate(np.random.default_rng(0).integers(4, size=400)):
        obs, rewards, _, _, info = envs.step(np.array([action]))
        frame, reward, game_over, _, _ = peer.step(action if t else FIRE)
        assert (rewards[0], info["_episode"][0]) == (reward, game_over)
        if game_over:
            break
        assert (obs[0, -1] == frame).all()
    assert t > 200


@PATHS
def test_a_lost_life_is_told_and_only_the_last_ends_the_game(path):
    steps = play(make_games("Breakout", env_kwargs=path), [FIRE] * 400)
    deaths = lives_lost(steps)
    games = [t for t, (*_, info) in enumerate(steps) if info["_episode"][0]]
    assert games[:2] == [deaths[4], deaths[9]]
    assert games == [t for t, (_, _, terminated, _, _) in enumerate(steps) if terminated[0]]
    lengths = [steps[t][4]["episode"]["l"][0] for t in games[:2]]
    assert lengths == [games[0] + 1, games[1] - games[0]]


def test_rewards_are_raw_and_the_score_is_that_of_the_whole_game():
    actions = np.random.default_rng(0).integers(6, size=1500)
    steps = play(make_games("SpaceInvaders", 1), actions)
    end = next(t for t, (*_, info) in enumerate(steps) if info["_episode"][0])
    plain = AtariVectorEnv(
        "space_invaders", 1, reward_clipping=False, noop_max=31, use_fire_reset=False
    )
    plain.reset(seed=1)
    actions[0] = FIRE
    raw = np.array([plain.step(np.array([action]))[1][0] for action in actions[: end + 1]])
    assert raw.max() > 1
    assert [step[1][0] for step in steps[: end + 1]] == raw.tolist()
    assert steps[end][4]["episode"]["r"][0] == raw.sum()


@PATHS
@pytest.mark.parametrize(("game", "lives"), [("Breakout", 5), ("SpaceInvaders", 3), ("Pong", 0)])
def test_each_life_is_lost_once(game, lives, path):
    steps = play_a_game(make_games(game, env_kwargs=path), [FIRE] * 1000)
    assert steps[-1][2][0] and len(lives_lost(steps)) == lives
    assert steps[-1][4]["episode"]["r"][0] == sum(step[1][0] for step in steps)


def test_the_frame_limit_truncates_and_gives_the_true_last_observation():
    assert make_games("Breakout").time_limit == 108_000 / 4
    unlimited = play(make_games("Breakout"), [FIRE] * 10)
    limited = make_games("Breakout", env_kwargs={"max_num_frames_per_episode": 40})
    obs, _, terminated, truncated, info = play(limited, [FIRE] * 10)[-1]
    assert truncated[0] and not terminated[0] and info["episode"]["l"][info["_episode"]] == [10]
    # The limit cuts the last frame skip short, so the newest frame differs by where the ball is.
    last, expected = info["final_obs"][0], unlimited[-1][0][0]
    assert (last[:3] == expected[:3]).all() and (last[3] != expected[3]).sum() < 20
    assert not obs[0, :3].any() and not info["life_lost"][0]  # the next game's stack starts empty


@PATHS
@pytest.mark.parametrize(("serve", "lives"), [(False, 1), (True, 5)])
def test_fire_starts_a_game_and_serve_presses_it_after_each_life(serve, lives, path):
    steps = play_a_game(make_games("Breakout", serve=serve, env_kwargs=path), [NOOP] * 300)
    assert len(lives_lost(steps)) == lives


def test_sticky_actions_are_off_even_for_v5_until_asked_for():
    def screens(env_id, **options):
        return [step[0] for step in play(make_games(env_id, 1, **options), [2, 3] * 20)]

    assert np.array_equal(screens("ALE/Breakout-v5"), screens("BreakoutNoFrameskip-v4"))
    assert not np.array_equal(screens("Breakout"), screens("Breakout", sticky_actions=0.25))


def as_observed(picture):
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA)


def test_the_video_shows_the_first_game_in_colour_up_to_its_last_frame():
    envs, ends = make_games("Breakout", 2, video=True, sticky_actions=0.25), 0
    envs.reset(seed=[5, 6])
    for action in np.random.default_rng(0).integers(4, size=300):
        obs, *_, info = envs.step(np.array([action, NOOP]))
        (frame,) = envs.render()
        assert (as_observed(frame) == info["final_obs"][0, -1]).all()
        if info["_episode"][0]:
            ends += 1
            assert (as_observed(frame) != obs[0, -1]).any()  # that is the next game's
    assert ends and frame.shape == (210, 160, 3) and (frame[..., 0] != frame[..., 2]).any()


@PATHS
def test_the_last_picture_of_a_game_shows_its_score_and_lives(path):
    envs = make_games("Breakout", video=True, env_kwargs=path)
    envs.reset(seed=[1])
    first = envs.render()[0].copy()
    *_, info = play_a_game(envs, [NOOP] * 300)[-1]
    last, board = as_observed(envs.render()[0])[:6], info["final_obs"][0, -1, :6]
    assert info["_episode"][0] and np.array_equal(last, board)
    assert not np.array_equal(last, as_observed(first)[:6])


@pytest.mark.parametrize(
    ("shape", "stacked"),
    [((7, 9), (4, 7, 9)), ((200, 100, 1), (4, 84, 84)), ((40, 40, 3), (12, 84, 84))],
)
def test_any_image_game_gives_stacks_and_raw_rewards_and_can_be_filmed(shape, stacked):
    env_id = with_spaces("Own", spaces.Box(50, 50, shape, np.uint8), spaces.Discrete(3, start=4))
    envs = make_games(env_id, 2, video=True, sticky_actions=0.25)
    ((obs, rewards, terminated, _, info),) = play(envs, [2], seeds=(1, 2))
    assert obs.shape == (2, *stacked) and np.allclose(obs, 50)
    assert rewards.tolist() == info["episode"]["r"].tolist() == [-6, -6]
    assert terminated.all() and info["_episode"].all() and not info["life_lost"].any()
    assert envs.render()[0].shape[:2] == shape[:2]


@pytest.mark.parametrize(
    ("screen", "buttons"),
    [
        (spaces.Box(0, 255, (8,), np.uint8), spaces.Discrete(2)),
        (spaces.Dict(a=spaces.Discrete(2)), spaces.Discrete(2)),
        (spaces.Box(0, 255, (8, 8), np.uint8), spaces.Box(0, 1)),
    ],
)
def test_other_spaces_are_refused(screen, buttons):
    with pytest.raises(ppo.UserError, match="needs images"):
        make_games(with_spaces("Own", screen, buttons), 1)


def first_frames(space, screen):
    return make_games(quiz(space, spaces.Discrete(2), [screen], None)).reset(seed=[0])[0][0]


def test_a_picture_keeps_its_colours_and_values_in_any_layout_and_type():
    picture = np.random.default_rng(0).integers(256, size=(168, 252, 3), dtype=np.uint8)
    means = picture.reshape(84, 2, 84, 3, 3).mean((1, 3)).transpose(2, 0, 1)
    for low, high, screen, expected in (
        (0, 255, picture, means),
        (0, 255, picture.transpose(2, 0, 1), means),
        (0, 1, np.float32(picture / 255), means / 255),
        (-np.inf, np.inf, picture.transpose(2, 0, 1) - 300.0, means - 300),
    ):
        frames = first_frames(spaces.Box(low, high, screen.shape, screen.dtype.type), screen)
        np.testing.assert_allclose(frames, np.concatenate([expected] * 4), rtol=1e-5)


@pytest.mark.parametrize("shape", [(7, 7, 3), (10, 10, 6), (5, 9, 9), (6, 8)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_a_grid_keeps_its_planes_and_values(shape, dtype):
    grid = np.random.default_rng(0).integers(11, size=shape).astype(dtype)
    frames = first_frames(spaces.Box(0, 10, shape, dtype), grid)
    planes = grid if shape == (5, 9, 9) else np.atleast_3d(grid).transpose(2, 0, 1)
    assert np.array_equal(frames, np.concatenate([planes] * 4))


def test_an_image_that_bytes_cannot_hold_is_not_wrapped_round():
    assert (first_frames(spaces.Box(0, 999, (4, 4), int), np.full((4, 4), 300)) == 300).all()
    with pytest.raises(gym.error.Error, match="not bytes"):
        first_frames(spaces.Box(0, 255, (4, 4), np.uint8), np.full((4, 4), 300))
    with pytest.raises(FloatingPointError):
        first_frames(spaces.Box(0, 1, (4, 4)), np.full((4, 4), np.nan))


@pytest.mark.parametrize("bound", [1e3, 1e10, np.inf])
def test_loose_bounds_blank_no_image(bound):
    screen = np.eye(4, 2, dtype=np.float32)
    assert np.array_equal(first_frames(spaces.Box(-bound, bound, (4, 2)), screen), [screen] * 4)


@pytest.mark.parametrize("side", [42, 50, 84, 200])
def test_one_faint_dot_in_a_map_of_bytes_is_not_rounded_away(side):
    for place in range(20, 26):
        screen = np.zeros((side, side), np.uint8)
        screen[place, place] = 1
        assert first_frames(spaces.Box(0, 1, screen.shape, np.uint8), screen).max() > 0


def test_a_stack_of_three_grey_frames_is_kept_apart():
    stack = np.uint8([10, 20, 30])[:, None, None] * np.ones((84, 84), np.uint8)
    frames = first_frames(spaces.Box(0, 255, stack.shape, np.uint8), stack)
    assert frames[:, 0, 0].tolist() == [10, 20, 30] * 4


# ---- Keywords and wrappers on Atari ----


@pytest.mark.parametrize("slow", [{}, {"mode": 0}], ids=["C++", "Python"])
def test_keywords_reach_the_emulator_from_the_call_and_from_a_user_s_id(slow):
    options = {"full_action_space": True, "frameskip": 2} | slow
    gym.registry.pop("Mine-v0", None)
    entry, settings = "ale_py.env:AtariEnv", {"game": "breakout"} | options
    gym.register("Mine-v0", entry, kwargs=settings, max_episode_steps=40)
    for envs in (
        make_games("tests.games:Mine-v0", 1),
        make_games("Breakout", 1, env_kwargs=options | {"max_num_frames_per_episode": 80}),
    ):
        assert envs.single_action_space == spaces.Discrete(18)
        assert 25 <= 1 + [step[3][0] for step in play(envs, [NOOP] * 40)].index(True) <= 40


def test_a_difficulty_changes_the_game_and_a_wrapper_changes_its_frames():
    def paddle(**options):
        return play(make_games("Breakout", 1, **options), [NOOP] * 2)[-1][0][0, -1, 76, 8:76]

    plain = paddle()
    assert 0 < (paddle(env_kwargs={"difficulty": 1}) > 0).sum() < (plain > 0).sum()
    assert np.array_equal(paddle(env_wrappers=["tests.odd_games:Negative"]), 255 - plain)


@pytest.mark.parametrize(
    ("game", "serve"), [("Breakout", False), ("Breakout", True), ("SpaceInvaders", True)]
)
def test_the_python_emulators_play_as_the_fast_ones(game, serve):
    slow = make_games(game, serve=serve, env_kwargs={"mode": 0})
    fast = make_games(game, serve=serve)
    no_ops = slow.reset(seed=[1])[1]["raw"][0]["episode_frame_number"]
    seed = next(x for x in range(999) if fast.reset(seed=[x])[1]["episode_frame_number"] == no_ops)
    actions = np.random.default_rng(0).choice([NOOP, FIRE, 2, 3], 3000, p=[0.35, 0.05, 0.3, 0.3])
    ours, theirs = play_a_game(slow, actions), play_a_game(fast, actions, seed)
    assert ours[-1][2][0] and len(lives_lost(ours)) >= 3
    for a, b in zip(ours, theirs, strict=True):
        assert a[1:4] == b[1:4]
        assert all(a[4][key] == b[4][key] for key in ("life_lost", "_episode", "episode"))
    for a, b in zip(ours[4:-1], theirs[4:-1], strict=True):
        assert np.array_equal(a[0], b[0])
    assert (slow.spaces, slow.time_limit) == (fast.spaces, fast.time_limit)


@pytest.mark.parametrize(
    "options",
    [{"obs_type": "ram"}, {"continuous": True}, {"mode": 999}, {"frameskip": [2, 5]}, {"mod": 1}],
    ids=str,
)
def test_a_keyword_that_the_emulator_cannot_honour_is_refused(options):
    with pytest.raises(ppo.UserError, match=next(iter(options))):
        make_games("Breakout", 1, env_kwargs=options)


def test_a_game_with_no_idle_button_takes_a_difficulty():
    envs = make_games("Backgammon", 1, env_kwargs={"difficulty": 3})
    assert play(envs, [1] * 3)[-1][0].any()
