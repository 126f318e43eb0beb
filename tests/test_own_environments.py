"""Any ordinary environment trains correctly, or is told why not."""

import json
import sys
from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from environments import adapters
from environments.adapters.packing import unpack
from tests.games import Counter, with_spaces
from tests.odd_games import Licensed, quiz
from tests.scripts import BDQ, DQN, HIVE, PPO, SAC, TRPO, VEC, checkpoint, curve, events, saved_step

LEARNS = {
    PPO: "--num-envs 8 --update-epochs 4 --learning-rate 1e-3 --gamma 0.5 --total-timesteps 1280",
    BDQ: "--batch-size 32 --train-frequency 2 --learning-rate 3e-3 --gamma 0 --bins 5 --n-step 1 "
    "--value-size 16 --advantage-size 16 --total-timesteps 600",
    TRPO: "--num-steps 64 --gamma 0 --max-kl 0.1 --total-timesteps 2560",
    VEC: "--num-steps 32 --update-epochs 4 --gamma 0 --learning-rate 1e-2 --total-timesteps 1280",
    SAC: "--batch-size 64 --train-frequency 2 --learning-rate 1e-2 --gamma 0 --total-timesteps 800",
    DQN: "--batch-size 32 --learning-rate 1e-2 --gamma 0 --total-timesteps 800",
}
ONES = spaces.Box(-1, 1, (2,)), [np.ones(2, np.float32)]


def odd(script, name):
    return "--env-id", f"tests.odd_games:{name}{script.kind}-v0"


def score(script, run, env_id, *flags):
    flags = *LEARNS[script].split(), "--env-id", env_id, "--eval-episodes", 10, *flags
    return script.train_here(run, *flags)["eval_return_mean"]


# ---- Keywords and wrappers ----


def test_keywords_and_wrappers_act_in_training_evaluation_and_resume(script, run):
    wrappers = "--env-wrappers", "tests.odd_games:PlusOne", "tests.odd_games:Double"
    result = script.train_here(run, *odd(script, "Wages"), "--env-kwargs", '{"wage": 4}', *wrappers)
    assert result["eval_returns"] == [40, 40]
    assert script.run("--resume", run, "--total-timesteps", 96).status == 0
    assert curve(run, "charts/episodic_return")[1] == [40] * 24
    args = script.args("--config", run / "config.json")
    assert script.module.evaluate_saved(run, args)["eval_returns"] == [40, 40]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--env-kwargs", '{"wagee": 1}'], "keywords.*wagee"),
        (["--env-kwargs", '{"wage": "much"}'], "keywords.*much"),
        (["--env-kwargs", "{'wage': 1}"], "--env-kwargs"),
        (["--env-kwargs", "[1]"], "--env-kwargs"),
        (["--env-wrappers", "nowhere:Wrapper"], "--env-wrappers nowhere"),
        (["--env-wrappers", "tests.odd_games:Nope"], "--env-wrappers.*Nope"),
        (["--env-wrappers", "gymnasium.wrappers:TimeLimit"], "max_episode_steps"),
        (["--env-wrappers", "builtins:str"], "not return an environment"),
        (["--env-wrappers", "tests.odd_games:Unsaveable"], "cannot save the state of Unsaveable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("script", [PPO, DQN], ids=str)
def test_what_cannot_be_honoured_is_refused(script, run, flags, words):
    with pytest.raises(script.module.UserError, match=words):
        script.train_here(run, *odd(script, "Wages"), *flags)
    assert not run.exists()


def test_squash_by_hand():
    space = spaces.Box(np.float32([10, 0, 3, -1e10]), np.float32([30, np.inf, 3, 1e10]))
    env_id = quiz(space, spaces.Discrete(2), [np.float32([25, np.e**2 - 1, 3, 3])], None)
    env = adapters.make(env_id, wrappers=["environments.adapters:Squash"])
    assert env.reset()[0] == pytest.approx([0.5, 2, np.log(4), np.log(4)])


def test_a_frame_skip_over_a_normaliser_of_rewards_keeps_the_true_score(script, run):
    flags = "--env-wrappers", "tests.odd_games:Double", "tests.odd_games:normalised_and_skipped"
    assert script.train_here(run, *flags, steps=16)["eval_returns"] == [20, 20]
    assert curve(run, "charts/episodic_return")[1] == [20] * 8
    assert curve(run, "charts/episodic_length")[1] == [4] * 8


def test_state_keeps_its_types_and_its_size(run):
    TRPO.train_here(run, "--env-wrappers", "tests.odd_games:Ledger", steps=16)
    TRPO.train_here(run, steps=32)
    state = unpack(checkpoint(run)["envs"]["copies"][1]["layers"]["Ledger 1"])
    assert len(state["seen"]) == 16 and (run / "checkpoint.pt").stat().st_size < 2.5e6


@pytest.mark.parametrize("action", ["--evaluate", "--resume", "--init-from"])
def test_state_that_finds_no_wrapper_is_refused(script, run, tmp_path, action):
    script.train_here(run, "--env-wrappers", "tests.odd_games:Curriculum", steps=16)
    flags = action, run, "--total-timesteps", 32, "--env-wrappers", "tests.odd_games:Double"
    script.run(*flags, cwd=tmp_path).assert_refused("Curriculum", "--env-wrappers")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("script", [PPO, TRPO, DQN], ids=str)
def test_keywords_win_over_saved_state_and_leave_the_rest_of_it(script, run, tmp_path):
    script.train_here(run, *odd(script, "Staged"), "--env-kwargs", '{"bonus": 100}', steps=16)
    for keywords, best in ('{"split": "test"}', 1101), ('{"start": 20}', 1120):
        played = script.run("--evaluate", run, "--env-kwargs", keywords).result
        assert played["eval_return_mean"] == best
    flags = "--init-from", run, "--env-kwargs", '{"start": 20}', "--run-dir", tmp_path / "new"
    assert script.run(*flags).result["train_return_mean"] == 1120


def test_a_wrapper_s_state_goes_on_in_a_resume_and_in_evaluation(script, run):
    flags = "--env-wrappers", "tests.odd_games:Curriculum", *["--num-envs", 1] * (script is not DQN)
    flags += ("--eval-frequency", 16, "--eval-policy", "last") * (script is BDQ)
    assert script.train_here(run, *flags, steps=32)["eval_returns"] == [8, 9]
    assert script.train_here(run, *flags, steps=64)["eval_returns"] == [16, 17]
    assert curve(run, "charts/episodic_return")[1] == list(range(16))
    assert script.run("--evaluate", run).result["eval_returns"] == [16, 17]


@pytest.mark.parametrize(
    ("script", "flags"),
    [(DQN, []), pytest.param(BDQ, ["--async-envs"], marks=pytest.mark.slow)],
    ids=str,
)
def test_gymnasium_s_normalisers_are_kept_and_frozen_and_the_logs_are_raw(
    script, run, monkeypatch, flags
):
    def statistics():
        state = checkpoint(run)["envs"]["copies"][0]["layers"]
        return unpack(state["NormalizeObservation 1"]), unpack(state["NormalizeReward 1"])

    names = [f"gymnasium.wrappers:Normalize{kind}" for kind in ("Observation", "Reward")]
    flags = *flags, "--env-wrappers", *names, *["--eval-policy", "last"] * (script is BDQ)
    assert script.train(run, *flags, env={}).result["eval_returns"] == [10, 10]
    counts = [part["count"] for part in statistics()]
    assert script.start("--resume", run, "--total-timesteps", 128).wait().status == 0
    assert [part["count"] for part in statistics()] == pytest.approx(2 * np.array(counts), abs=0.01)
    assert curve(run, "charts/episodic_return")[1] == [10] * 32

    seen, act, moments = [], script.module.Agent.act, statistics()[0]
    monkeypatch.setattr(script.module.Agent, "act", lambda a, x: seen.append(x) or act(a, x))
    assert (
        script.run("--evaluate", run, "--no-async-envs" if script is BDQ else "--team").status == 0
    )
    raw = np.reshape(seen, (8, 3)) * np.sqrt(moments["var"] + 1e-8) + moments["mean"]
    assert np.sort(raw) == pytest.approx(np.tile([0, 0, 1], (8, 1)), abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_vector_of_rewards_reaches_the_wrapper_that_reduces_it(script, run, tmp_path):
    flags = *odd(script, "TwoRewards"), "--env-wrappers", "tests.odd_games:summed"
    assert script.train_here(run, *flags)["eval_returns"] == [10, 10]
    process = script.train(tmp_path / "bare", *odd(script, "TwoRewards"))
    assert process.status == 2 and "--env-wrappers" in process.stderr.splitlines()[-1]


# ---- Info ----


def test_the_numbers_of_an_episode_s_last_info_are_logged(script, run):
    script.train_here(run, *odd(script, "Chatty"))
    tags = {tag for tag in events(run).Tags()["scalars"] if tag.startswith("info/")}
    assert tags == {"info/is_success", "info/fuel"}
    assert curve(run, "info/fuel") == (curve(run, "charts/episodic_return")[0], [5] * 16)


@pytest.mark.parametrize(
    ("script", "flags"), [(PPO, []), (TRPO, []), (BDQ, ["--async-envs"])], ids=str
)
def test_collect_can_read_each_environment_s_own_info(script, flags):
    with closing(script.module.make_envs(script.args(*odd(script, "Chatty"), *flags), 2)) as envs:
        envs.reset(seed=[0, 1])
        infos = [envs.step(0 * envs.action_space.sample())[4] for _ in range(5)]
    assert [len(info["raw"][1]["contacts"]) for info in infos] == [1, 2, 3, 4, 1]


# ---- Actions ----


def test_far_bounds_are_mapped_to(run):
    seen, screens = ONES
    env_id = quiz(seen, spaces.Box(100, 140, (1,)), screens, lambda _, a: -abs(a[0] - 130))
    assert score(TRPO, run, env_id) > -5 * 1.5
    assert score(TRPO, run / "clipped", env_id, "--no-rescale-actions") == -5 * 30


@pytest.mark.parametrize("script", [VEC, SAC, TRPO, BDQ], ids=str)
def test_an_integer_box_gets_whole_numbers(script, run):
    seen, screens = ONES
    env_id = quiz(seen, spaces.Box(-2, 2, (1,), np.int32), screens, lambda _, a: a[0] == 1)
    assert score(script, run, env_id) == 5


def test_the_action_map_by_hand():
    def action_map(space):
        levers = adapters.Levers(gym.make(quiz(ONES[0], space, ONES[1], None)))
        centre, radius = adapters.centre_and_radius(space)
        return lambda x: levers.decode(centre + radius * x)

    largest = np.finfo(np.float32).max
    low, high = np.float32([[0, 10], [5, np.inf], [-np.inf, 5], [-largest, largest]]).T
    to_bounds = action_map(spaces.Box(low, high))
    assert to_bounds(np.full(4, 0.5)).tolist() == [7.5, 6.5, 4.5, 0.5]
    assert to_bounds(np.full(4, -3.0)).tolist() == [0, 5, 1, -3]
    gears = action_map(spaces.Box(1, 4, (1,), np.int64))
    chosen = [gears(np.array([x])).item() for x in (-9, -0.51, -0.49, -0.01, 0.01, 0.49, 0.51, 9)]
    assert chosen == [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(("crumb", "best"), [(0.004, 0.02), (-0.002, 0)])
def test_small_rewards_keep_their_best_policy(run, crumb, best):
    flags = "--env-kwargs", json.dumps({"crumb": crumb}), "--learning-rate", 1e-3, "--gamma", 0.9
    flags += "--target-network-frequency", 100, "--total-timesteps", 3000
    assert score(DQN, run, "tests.odd_games:Crumbs-v0", *flags) == pytest.approx(best)


def test_the_reward_terms_are_on_in_the_factory_and_a_number_never_flips_a_switch():
    def terms(*flags):
        args = DQN.args(*flags)
        return args.munchausen, args.curiosity, args.reg_weight

    other = "--env-id", "CartPole-v1"
    assert terms() == (True, True, 0.1) and terms(*other) == (False, False, 0)
    assert terms(*other, "--curiosity", "--reg-weight", 0.1) == (False, True, 0.1)
    assert terms("--munchausen-tau", 0.1) == terms()
    assert terms(*other, "--no-munchausen", "--munchausen-tau", 0.1) == terms(*other)
    DQN.run(*other, "--munchausen-tau", 0.1).assert_refused("without --munchausen")


@pytest.mark.parametrize(
    ("script", "flags"), [(VEC, []), (DQN, []), (TRPO, []), (TRPO, ["--agent", "ppo"])], ids=str
)
@pytest.mark.parametrize(("sizes", "method"), [(3, False), ([3, 4], True)], ids=str)
def test_an_action_mask_is_obeyed(script, run, flags, sizes, method):
    kwargs = json.dumps({"sizes": sizes, "method": method})
    flags = *flags, "--env-kwargs", kwargs, "--learning-rate", 1e-2, "--gamma", 0.5
    flags += ("--train-frequency", 1, "--target-network-frequency", 50) * (script is DQN)
    assert score(script, run, "tests.odd_games:Forbidden-v0", *flags) == 2


@pytest.mark.parametrize("script", [VEC, DQN, TRPO], ids=str)
@pytest.mark.parametrize("method", [False, True])
@pytest.mark.parametrize(
    "wrapper",
    [
        "gymnasium.wrappers:FlattenObservation",
        "environments.adapters:Squash",
        "tests.odd_games:stacked",
    ],
)
def test_a_mask_is_obeyed_whatever_wraps_it(script, run, method, wrapper):
    flags = "--env-kwargs", json.dumps({"sizes": 3, "method": method}), "--env-wrappers", wrapper
    assert script.train_here(run, "--env-id", "tests.odd_games:Forbidden-v0", *flags)["finished"]


@pytest.mark.parametrize("method", [False, True])
def test_a_held_action_ends_when_the_mask_forbids_it(run, method):
    flags = "--env-kwargs", json.dumps({"sizes": 3, "method": method}), "--skip-frames", 2
    TRPO.train_here(run, "--env-id", "tests.odd_games:Forbidden-v0", *flags)
    assert 32 < len(curve(run, "charts/episodic_return")[0]) < 64  # some were held, and some not


@pytest.mark.parametrize("method", [False, True])
@pytest.mark.parametrize("wrapper", ["SkipTwo", "Reversed"])
def test_a_wrapper_that_would_break_a_mask_is_refused(run, method, wrapper):
    flags = (
        "--env-id",
        "tests.odd_games:Forbidden-v0",
        "--env-wrappers",
        f"tests.odd_games:{wrapper}",
    )
    process = TRPO.train(run, *flags, "--env-kwargs", json.dumps({"sizes": 3, "method": method}))
    process.assert_refused("action mask")
    assert not run.exists()


@pytest.mark.parametrize("script", [PPO, VEC, BDQ, TRPO, DQN], ids=str)
def test_multi_binary_actions_are_learned(script, run):
    space = spaces.Box(0, 1, (2, 2) if script is PPO else (2,))
    screens = [space.low, space.high]
    env_id = quiz(space, spaces.MultiBinary(2), screens, lambda i, a: a.tolist() == [i, 1 - i])
    assert score(script, run, env_id, *["--eval-actions", "likeliest"] * (script is PPO)) == 5


def test_a_target_values_only_legal_actions():
    flags = "--env-id", "tests.odd_games:Forbidden-v0", "--env-kwargs", '{"sizes": 3, "method": 1}'
    args = DQN.args(*flags, "--no-dueling", "--no-normalize-rewards")
    agent = DQN.module.Agent(DQN.module.make_envs(args, 1), args, torch.device("cpu"))
    agent.head[-1].weight.data[:], agent.head[-1].bias.data[:] = 0, torch.tensor([0.0, 2, 9])
    obs, one = torch.tensor([[[0.0, 1, 1, 0]]]), torch.ones(1, 1)
    batch = DQN.module.Batch(obs, 0 * one.long(), obs, 0 * one, obs, one)
    assert DQN.module.dqn_loss(agent, agent, None, batch, args)["loss"] == 2**2
    soft = replace(args, munchausen=True, munchausen_alpha=0)
    assert DQN.module.dqn_loss(agent, agent, None, batch, soft)["loss"].item() == pytest.approx(4)


@pytest.mark.parametrize(
    ("script", "flags", "takers"),
    [
        (PPO, "CartPole-v1", "ppo_vector.py or dqn_factory.py"),
        (PPO, "Pendulum-v1", "ppo_vector.py or sac_mujoco.py or bdq_bipedal.py"),
        (DQN, "Pendulum-v1", "ppo_vector.py or sac_mujoco.py or bdq_bipedal.py"),
        (BDQ, "CartPole-v1", "ppo_vector.py or dqn_factory.py"),
        (SAC, "CartPole-v1", "ppo_vector.py or dqn_factory.py"),
        (
            BDQ,
            'tests.odd_games:Forbidden-v0 --env-kwargs {"sizes":[3],"method":1}',
            "dqn_factory.py",
        ),
    ],
    ids=str,
)
def test_a_script_that_refuses_an_environment_names_those_that_take_it(script, flags, takers):
    process = script.run("--env-id", *flags.split())
    process.assert_refused("use ")
    assert process.stderr.endswith(f"{takers}\n")


@pytest.mark.parametrize("script", [PPO, VEC, SAC, BDQ, TRPO, DQN], ids=str)
def test_a_picture_with_continuous_actions_is_never_sent_to_a_network_for_vectors(script):
    screen = spaces.Box(0, 255, (96, 96, 3), np.uint8)
    process = script.run("--env-id", quiz(screen, ONES[0], [screen.low], None))
    process.assert_refused("ppo_continuous", "Discrete actions", "ppo_atari.py")


@pytest.mark.parametrize("script", [PPO, TRPO, DQN], ids=str)
def test_minigrid_without_its_wrapper_is_told_the_cure(script):
    seen = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=gym.Space())
    process = script.run("--env-id", quiz(seen, spaces.Discrete(7), [None], None))
    process.assert_refused("minigrid.wrappers:ImgObsWrapper")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("game", ["OldReset", "OldStep"])
def test_the_old_gym_interface_is_refused_with_the_cure(script, run, game):
    script.train(run, *odd(script, game)).assert_refused("old Gym", "terminated, truncated")
    assert not run.exists()


def test_an_image_game_with_a_mask_is_refused(monkeypatch):
    monkeypatch.setattr(Counter, "action_masks", lambda _: [1, 0], raising=False)
    PPO.run(*PPO.flags()).assert_refused("no mask", "dqn_factory.py")


@pytest.mark.parametrize("bound", [np.inf, 3.4e38, 1e10])
def test_bounds_that_stand_for_none_give_no_bins_and_no_scale(bound):
    flags = "--env-id", quiz(ONES[0], spaces.Box(-bound, bound, (1,)), ONES[1], lambda _, a: a[0])
    for script in BDQ, SAC:
        script.run(*flags).assert_refused("real bounds", "ppo_vector.py")
    args = TRPO.args(*flags)
    agent = TRPO.module.Agent(TRPO.module.make_envs(args, 1), args, torch.device("cpu"))
    assert agent.for_env(torch.tensor([[0.5]])) == 0.5


def test_one_vector_with_several_choices_is_one_agent(run):
    lamps = [np.float32([a, b]) for a in (0, 1) for b in (0, 1)]
    buttons = spaces.MultiDiscrete([2, 2], start=[3, 3])
    env_id = quiz(ONES[0], buttons, lamps, lambda i, a: (a - 3 == lamps[i][::-1]).sum())
    assert score(DQN, run, env_id) == 10
    with pytest.raises(DQN.module.UserError, match="bdq_bipedal"):
        score(DQN, run / "no", quiz(ONES[0], spaces.MultiDiscrete([9] * 5), lamps, None))


def test_a_team_is_announced_and_can_be_declined(run, capsys):
    rows = spaces.Box(0, 1, (2, 3))
    env_id = quiz(rows, spaces.MultiDiscrete([4, 4]), [rows.low], lambda *_: 0)
    DQN.train_here(run, "--env-id", env_id)
    assert "a team of 2 agents" in capsys.readouterr().err
    assert DQN.module.make_envs(DQN.args("--env-id", env_id, "--no-team"), 1).num_actions == 16


# ---- Observations ----


@pytest.mark.parametrize("script", [VEC, SAC, BDQ, TRPO, DQN], ids=str)
@pytest.mark.parametrize(
    ("space", "screens"),
    [
        (spaces.Discrete(2, start=5), [5, 6]),
        (spaces.MultiBinary(2), [np.int8([1, 0]), np.int8([1, 1])]),
        (spaces.Tuple([spaces.Discrete(2), ONES[0]]), [(0, [0.5, 0]), (1, [0.5, 0])]),
        (spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2))), [{"a": {"b": i}} for i in (0, 1)]),
        (spaces.Box(0, 1, (2, 1), bool), [np.eye(2, 1, -i, dtype=bool) for i in (0, 1)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_observation_that_flattens_is_learned_from(script, run, space, screens):
    buttons = spaces.Discrete(2) if script is DQN else spaces.Box(-1, 1, (1,))
    env_id = quiz(space, buttons, screens, lambda i, a: (np.sum(a) > 0) == i)
    assert score(script, run, env_id) == 5


@pytest.mark.slow
def test_the_atari_console_s_memory_trains(run):
    flags = "--env-id", "ALE/Pong-v5", "--env-kwargs", '{"obs_type": "ram"}', "--eval-episodes", 0
    assert DQN.train(run, *flags, launcher=[sys.executable]).result["steps"] == 64


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            (spaces.Dict([("a", ONES[0]), ("b", ONES[0])]), ONES[0]),
            (spaces.Dict([("b", ONES[0]), ("a", ONES[0])]), ONES[0]),
        ),
        ((ONES[0], ONES[0]), (ONES[0], spaces.Box(-10, 10, (2,)))),
        (
            (spaces.Box(0, 1, (3000,)), ONES[0]),
            (spaces.Box(0, np.float32(1 + np.eye(3000)[1500])), ONES[0]),
        ),
    ],
    ids=["keys", "action bounds", "one bound of many"],
)
def test_spaces_that_changed_after_training_are_refused(run, tmp_path, before, after):
    TRPO.train_here(run, "--env-id", with_spaces("Changing", *before))
    with_spaces("Changing", *after)
    for action in ("--evaluate", run), ("--resume", run, "--total-timesteps", 96):
        TRPO.run(*action).assert_refused("was trained with", "--init-from")
    flags = "--init-from", run, "--env-id", "Changing-v0"
    assert TRPO.train_here(tmp_path / "new", *flags)["finished"]


@pytest.mark.slow
def test_a_grid_s_codes_are_learned_from(run):
    screens = [np.full((5, 5, 3), 2, np.uint8) for _ in range(2)]
    screens[1][2, 2, 2] = 3
    grid = spaces.Box(0, 255, (5, 5, 3), np.uint8)
    env_id = quiz(grid, spaces.Discrete(2), screens, lambda i, a: a == i)
    assert score(PPO, run, env_id, "--total-timesteps", 6400, "--gamma", 0) > 4.5


@pytest.mark.parametrize(("flags", "low", "high"), [("", 4.5, 5), ("--clip-rewards", 1, 4.5)])
def test_large_rewards_are_learned_from_unless_they_are_clipped(run, flags, low, high):
    screen = spaces.Box(0, 255, (4, 4), np.uint8)
    env_id = quiz(screen, spaces.Discrete(2), [screen.high], lambda _, a: 1e4 if a else 100)
    assert low <= score(PPO, run, env_id, *flags.split()) / 1e4 <= high
    assert max(curve(run, "losses/value_loss")[1]) < 10


@pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium's checker dislikes these games too
def test_lists_arrays_and_odd_infos_are_taken(script, run):
    assert script.train_here(run, *odd(script, "Loose"))["eval_returns"] == [10, 10]
    assert curve(run, "charts/episodic_return")[1] == [10] * 16


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_array_that_is_changed_in_place_is_copied(script, run, monkeypatch):
    pairs = []
    if script in (TRPO, VEC):
        name = "make_batch" if script is VEC else "estimate_advantages"
        estimate = getattr(script.module, name)

        def watch(agent, rollout, args):
            pairs.extend(zip(rollout.obs[..., 0].flat, rollout.next_obs[..., 0].flat, strict=True))
            return estimate(agent, rollout, args)

        monkeypatch.setattr(script.module, name, watch)
    elif script in (PPO, HIVE):
        values = script.module.Agent.values

        def watch(agent, obs):
            pairs.extend(obs[:, -2:, 0, 0] if obs[:, -2].any() else ())
            return values(agent, obs)

        monkeypatch.setattr(script.module.Agent, "values", watch)
    script.train_here(run, *odd(script, "Odometer"), *["--n-step", 1] * (script in (BDQ, DQN)))
    if script in (BDQ, DQN, SAC):
        replay = checkpoint(run)["replay"]
        pairs = torch.stack([replay["obs"], replay["next_obs"]], 1).flatten(2)[..., 0].tolist()
    assert len(pairs) >= 16 and all(after == before + 1 for before, after in pairs)


# ---- Simulators ----


def test_one_environment_is_never_open_twice(script, run, monkeypatch):
    monkeypatch.setattr(Licensed, "in_use", False)
    flags = [] if script is DQN else ["--num-envs", 1]
    flags += ["--eval-frequency", 16] * (script is BDQ)
    result = script.train_here(run, *odd(script, "Licensed"), *flags, "--capture-video")
    assert result["eval_returns"] == [10, 10] and not Licensed.in_use
    assert curve(run, "charts/episodic_return")[1] == [10] * 16


@pytest.mark.parametrize("copies", [1, 2])
def test_no_environment_is_closed_while_another_is_in_use(script, run, copies):
    flags = "--num-envs", copies, *["--eval-frequency", 24] * (script is BDQ)
    assert script.train_here(run, *odd(script, "Engine"), *flags)["eval_returns"] == [10, 10]


def test_a_worker_that_dies_ends_the_run_with_a_message_and_a_checkpoint(run, tmp_path):
    options = dict(launcher=[sys.executable], env={"GAME_GRAVE": str(tmp_path / "grave")})
    process = BDQ.train(run, *odd(BDQ, "Mortal"), "--async-envs", steps=400, **options)
    assert process.status == 1 and "Traceback" not in process.stderr
    assert "worker process has died" in process.stderr and saved_step(run) == 80
