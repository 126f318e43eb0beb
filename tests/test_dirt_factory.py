"""Each rule of the dirt factory, its invariants under random play, and the scripted cleaner."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import environments  # noqa: F401
from environments.dirt_factory import MOVES, DirtFactory, sight_lines
from environments.scripted_cleaner import ScriptedCleaner

VARIANTS = [
    {},
    dict(level="simple", diagonals=False, no_op=True, frame_stack=3, view_radius=2),
    dict(num_agents=3, doors=True, collisions=True, smear=0.3, frame_stack=2),
    dict(level="shelves", num_agents=2, doors=True, whole_map=True, clean_amount=0.15),
    dict(dirt_share=1, dirt_gain=0.3, max_total_dirt=100, smear=1, end_when_clean=True),
]


class Scene:
    """A world drawn as text, with no falling dirt: `@` is an agent, a digit is tenths of dirt."""

    def __init__(self, path, drawing, **settings):
        cells = np.array([list(row) for row in drawing.split()])
        path.write_text("\n".join("".join(c if c in "#D" else "." for c in row) for row in cells))
        agents = np.argwhere(cells == "@").tolist()
        settings = (
            dict(level=str(path), num_agents=len(agents), dirt_share=0, no_op=True) | settings
        )
        self.world = world = DirtFactory(render_mode="ansi", **settings)
        world.reset(seed=0)
        world.agents = [(y + world.margin, x + world.margin) for y, x in agents]
        self.dirt = world.dirt[world.inside]
        self.dirt[:] = [[int(c) / 10 if c.isdigit() else 0 for c in row] for row in cells]

    def do(self, *actions):
        choices = [self.world.actions.index(action) for action in actions]
        self.obs, reward, self.terminated, self.truncated, _ = self.world.step(choices)
        return reward

    def __str__(self):
        return " ".join(self.world.render().split())


@pytest.fixture
def scene(tmp_path):
    return lambda drawing, **settings: Scene(tmp_path / "level.txt", drawing, **settings)


@pytest.mark.parametrize("settings", VARIANTS)
def test_gymnasium_s_checker_passes(settings):
    check_env(gym.make("DirtFactory-v0", **settings).unwrapped)


def test_the_spaces():
    one, team = DirtFactory(), DirtFactory(num_agents=2, doors=True, no_op=True, diagonals=False)
    assert (one.action_space, one.observation_space.shape) == (gym.spaces.Discrete(9), (2, 7, 7))
    assert team.action_space == gym.spaces.MultiDiscrete([7, 7])
    assert team.observation_space.shape == (2, 4, 7, 7)
    one.reset(seed=0)
    for action in (-1, 9, [0, 0]):
        with pytest.raises(ValueError, match="not in Discrete"):
            one.step(action)
    with pytest.raises(ValueError, match="smear must be"):
        DirtFactory(smear=2)


@pytest.mark.parametrize("move", MOVES)
def test_each_move_goes_its_way_until_the_edge(scene, move):
    s = scene("... .@. ...")
    y, x = 1 + ("south" in move) - ("north" in move), 1 + ("east" in move) - ("west" in move)
    assert [s.do(move), s.do(move), s.do("no_op")] == [0, -0.01, 0]
    assert str(s).split()[y][x] == "@"


def test_a_wall_blocks_and_a_door_is_floor_by_default(scene):
    s = scene("#@D.")
    assert [s.do("west"), s.do("east"), str(s)] == [-0.01, 0, "#.@."]


def test_cleaning_pays_only_when_it_removes_dirt(scene):
    s = scene("@9", clean_amount=0.3, failed_clean_reward=-0.2)
    rewards = [s.do(action) for action in ("clean", "east", *["clean"] * 4)]
    assert rewards == [-0.2, 0, 0.5, 0.5, 0.5, -0.2]


def test_the_team_s_rewards_are_summed_and_agents_may_share_a_cell(scene):
    s = scene("@1@")
    assert [s.do("east", "west"), str(s), s.do("clean", "clean")] == [0, ".@.", 0.49]


def test_with_collisions_either_agent_may_win_a_cell(scene):
    s, outcomes = scene("@.@", collisions=True), set()
    start = list(s.world.agents)
    for _ in range(20):
        s.world.agents = list(start)
        outcomes.add((s.do("east", "west"), str(s)))
    assert outcomes == {(-0.01, ".@@"), (-0.01, "@@.")}


def test_a_door_opens_from_next_to_it_and_closes_ten_steps_later(scene):
    s = scene("@.D1", doors=True)
    assert [s.do("use_door"), s.do("east"), s.do("east"), str(s)] == [0, 0, -0.01, ".@D*"]
    assert s.obs[:, 3, 4].tolist() == [1, 0, 1] and (s.obs[:, 3, 5] == -1).all()
    s.do("use_door")
    assert s.obs[:, 3, 4].tolist() == [0, 0, 1] and s.obs[1, 3, 5] == pytest.approx(0.1)
    assert [(s.do("no_op"), str(s))[1] for _ in range(10)] == [".@/*"] * 9 + [".@D*"]


def test_a_door_stays_open_until_it_is_empty(scene):
    s = scene("@D.", doors=True, door_steps=2)
    for action in ("use_door", "east", "no_op", "no_op"):
        s.do(action)
    assert not s.world.blocked[s.world.agents[0]]
    assert (s.do("east"), str(s)) == (0, ".D@")


def test_a_moving_agent_smears_what_fits(scene):
    s = scene("@8.9", smear=0.5)
    for _ in range(3):
        s.do("east")
    assert s.dirt[0] == pytest.approx([0, 0.4, 0.3, 1])


def test_episodes_end_by_time_or_by_being_clean(scene):
    s = scene("@1", end_when_clean=True)
    assert [(s.do(action), s.terminated)[1] for action in ("east", "clean")] == [False, True]
    s = scene("@.")
    ends = [(s.do("no_op"), s.terminated, s.truncated)[1:] for _ in range(400)]
    assert ends == [(False, False)] * 399 + [(False, True)]


def test_dirt_falls_at_reset_and_every_fourth_step_on_a_uniform_share_of_the_floor():
    world, counts = DirtFactory(level="simple", no_op=True), []
    for seed in range(500):
        world.reset(seed=seed)
        for step in range(1, 6):
            if step in (1, 5):
                assert set(world.dirt.flat) <= {0, 0.1}
                counts.append(np.count_nonzero(world.dirt))
                world.dirt[:] = 0
            assert not world.dirt.any()
            world.step(world.actions.index("no_op"))
    assert np.bincount(counts) / 1000 == pytest.approx([0.2] * 5, abs=0.04)  # ⌊U(0, 5)⌋


def test_dirt_stops_at_one_a_cell_and_twenty_in_all(scene):
    for drawing, total in (("@...", 4), ("@" + "." * 49, 20)):
        s = scene(drawing, dirt_share=1, dirt_gain=0.3)
        for _ in range(200):
            s.do("no_op")
        assert s.dirt.sum() == pytest.approx(total) and s.dirt.max() <= 1


def test_walls_hide_what_is_behind_them(scene):
    s = scene("..... .#... ..@#1 .2@.. .....", view_radius=2)
    s.do("no_op", "no_op")
    obstacles, dirt, agents = s.obs[0]
    assert obstacles.tolist() == [
        [-1, -1, 0, 0, 0],
        [-1, 1, 0, 0, -1],
        [0, 0, 0, 1, -1],
        [0, 0, 0, 0, -1],
        [0, 0, 0, 0, 0],
    ]
    assert ((s.obs[0] == -1) == (obstacles == -1)).all()
    assert np.argwhere(dirt > 0).tolist() == [[3, 1]] and dirt[3, 1] == pytest.approx(0.2)
    assert np.argwhere(agents > 0).tolist() == [[3, 2]]
    assert (s.obs[1, :, -1] == -1).all()  # off the map


def test_an_agent_behind_a_wall_is_unseen(scene):
    s = scene("@#@")
    s.do("no_op", "no_op")
    assert s.obs[:, 2].max() == 0


def test_sight_lines_equal_a_fine_walk_along_each_line():
    cells = [(y, x) for y in range(-4, 5) for x in range(-4, 5)]
    walk = (np.arange(1000) + 0.317) / 1000  # never lands on a corner
    for (y, x), crossed in zip(cells, sight_lines(4), strict=True):
        passed = set(zip(np.rint(walk * y), np.rint(walk * x), strict=True)) - {(0, 0), (y, x)}
        assert {cell for cell, hit in zip(cells, crossed, strict=True) if hit} == passed


def test_the_whole_map_shows_everything_and_where_each_agent_is(scene):
    s = scene("@#5@", whole_map=True)
    s.do("no_op", "no_op")
    assert s.obs[0, :, 0].tolist() == [[0, 1, 0, 0], [0, 0, 0.5, 0], [0, 0, 0, 1], [1, 0, 0, 0]]


def test_a_stack_holds_the_latest_frames_oldest_first():
    plain, stacked = DirtFactory(), DirtFactory(frame_stack=3)
    frames = [plain.reset(seed=0)[0]] * 3
    obs = stacked.reset(seed=0)[0]
    for action in (1, 2, 2, 3):
        assert np.array_equal(obs, np.concatenate(frames[-3:]))
        frames.append(plain.step(action)[0])
        obs = stacked.step(action)[0]


def test_the_picture_shows_walls_dirt_and_agents(scene):
    picture = scene("#@5.").world.picture()
    assert (picture.shape, picture.dtype) == ((24, 96, 3), np.uint8)
    assert len(np.unique(picture[12, 12::24], axis=0)) == 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("settings", VARIANTS)
def test_invariants_hold_under_random_play(settings, seed):
    world, twin = DirtFactory(**settings), DirtFactory(**settings)
    s, global_state = world.settings, np.random.get_state()[1].copy()
    world.action_space.seed(seed)
    assert np.array_equal(world.reset(seed=seed)[0], twin.reset(seed=seed)[0])
    for _ in range(400):
        action, places, total = world.action_space.sample(), list(world.agents), world.dirt.sum()
        obs, reward, *_ = world.step(action)
        twin.views.clear()  # what is kept must equal what is worked out anew
        assert np.array_equal(obs, twin.step(action)[0]) and obs in world.observation_space
        assert -0.0101 * s.num_agents <= reward <= 0.5 * s.num_agents
        assert np.abs(np.subtract(places, world.agents)).sum(1).max() <= 1 + s.diagonals
        assert not any(world.blocked[cell] for cell in world.agents)
        assert not s.collisions or len(set(world.agents)) == s.num_agents
        assert 0 <= world.dirt.min() <= world.dirt.max() <= s.max_cell_dirt + 1e-9
        assert world.dirt.sum() <= s.max_total_dirt + 1e-9 and not world.dirt[world.walls].any()
        if reward <= 0 and world.steps % s.dirt_interval:
            assert world.dirt.sum() == pytest.approx(total)
    assert np.array_equal(np.random.get_state()[1], global_state)


def test_the_scripted_cleaner_takes_the_nearest_dirt_first(scene):
    s = scene("1..@.1")
    cleaner, actions = ScriptedCleaner(s.world), []
    s.do("no_op")
    for _ in range(3):
        actions.append(s.world.actions[cleaner(s.obs)])
        s.do(actions[-1])
    assert actions == ["east", "east", "clean"]


def test_the_scripted_cleaner_opens_doors(scene):
    s = scene("@D1", doors=True)
    cleaner = ScriptedCleaner(s.world)
    s.do("no_op")
    assert [s.do(s.world.actions[cleaner(s.obs)]) for _ in range(4)] == [0, 0, 0, 0.5]


@pytest.mark.parametrize("settings", VARIANTS)
def test_the_scripted_cleaner_is_far_better_than_chance(settings):
    world = DirtFactory(**settings)
    world.action_space.seed(0)
    totals = []
    for policy in (ScriptedCleaner(world, 0), lambda _: world.action_space.sample()):
        obs, total = world.reset(seed=0)[0], 0
        for _ in range(200):
            obs, reward, *_ = world.step(policy(obs))
            total += reward
        totals.append(total)
    assert totals[0] > 2 * totals[1] > 0
