"""`plainrl export` and `load_policy`, against each script's own evaluation."""

import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

from plainrl import UserError, load_policy, make_env
from plainrl.importing import import_script
from recipes import refresh
from tests import deployed_games, play_onnx
from tests.command import edit
from tests.scripts import BDQ, DQN, HIVE, PPO, ROOT, SAC, TRPO, VEC, checkpoint

slow = pytest.mark.slow
SEEDS = DQN.module.derive_seeds(1, "evaluation", 6)
LIKELIEST = "--eval-actions", "likeliest", "--precision", "float32"
FLATTEN = "gymnasium.wrappers:FlattenObservation"
NORMALISER = "gymnasium.wrappers:NormalizeObservation"


def game(name):
    return "--env-id", f"tests.deployed_games:Deployed{name}-v0"


def train(script, *flags, edits=(), source=None):
    """Trains a copy with these edits into run/, and returns the returns of its evaluation."""
    Path("mine.py").write_text(Path(source or ROOT / f"{script}.py").read_text())
    for old, new in edits:
        edit(old, new, "mine.py")
    module = import_script(Path("mine.py").absolute())
    words = *script.flags(steps=32), "--eval-episodes", len(SEEDS), "--run-dir", "run", *flags
    returns = module.train(module.parse_args([str(word) for word in words]))["eval_returns"]
    Path("mine.py").unlink()
    assert len(set(returns)) > 1  # or any policy would match
    return returns


def played(policy, env):
    found = []
    for seed in SEEDS:
        obs, total, ended = env.reset(seed=seed)[0], 0, False
        policy.reset()
        while not ended:
            mask = [env.get_wrapper_attr("action_masks")()] if policy.takes_mask else []
            obs, reward, terminated, truncated, _ = env.step(policy(obs, *mask))
            total, ended = total + reward, terminated or truncated
        found.append(total)
    return found


def metadata(path="run/policy.onnx"):
    return onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map


def assert_both_play(plainrl, expected, *flags):
    plainrl("export", "run", *flags)
    assert play_onnx.returns("run/policy.onnx", SEEDS) == pytest.approx(expected, rel=1e-4)
    policy = load_policy("run")
    assert played(policy, policy.make_env()) == pytest.approx(expected, rel=1e-4)
    return policy


FACTORY = "--env-id DirtFactory-v0 --level shelves --num-agents 2 --episode-steps 30"
PENDULUM = "--env-id", "Pendulum-v1", "--env-kwargs", '{"max_episode_steps": 20}'
CASES = {
    "a team on a level": (DQN, *FACTORY.split()),
    "bins": (BDQ, *PENDULUM, "--precision", "bfloat16"),
    "a squashed Gaussian": (SAC, *PENDULUM),
    "a Gaussian": (VEC, *PENDULUM),
    "plain PPO with a mask": (VEC, *game("Parts")),
    "a mask from a method": (TRPO, *game("Asked")),
    "normalisers": (TRPO, *PENDULUM, "--env-wrappers", NORMALISER),
    "a mask among parts": (DQN, *game("Parts")),
    "a mask on combinations": (DQN, *game("Asked")),
    "a mask behind Squash": (DQN, *game("Parts"), "--env-wrappers", "environments.adapters:Squash"),
    "choices with a mask among parts": (TRPO, *game("Parts")),
    "a mask under a flattening wrapper": (TRPO, *game("Parts"), "--env-wrappers", FLATTEN),
    "held until the mask forbids it": (TRPO, *game("Parts"), "--skip-frames", 3),
    "a PettingZoo team": (DQN, "--env-id", "mpe2.simple_spread_v4"),
    "pictures, switches and a normaliser": (
        PPO,
        *game("Panel"),
        *LIKELIEST,
        "--env-wrappers",
        NORMALISER,
    ),
    "switches": (BDQ, *game("Switches")),
    "a task that its constructor draws": (TRPO, *game("Drawn")),
    "trained in workers": (TRPO, *game("Drawn"), "--async-envs"),
    "mirrored, held, whole": (TRPO, *game("Legs"), "--mirror-frames", 2, "--skip-frames", 2),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[slow] * (i >= 3)) for i, name in enumerate(CASES)]
)
def test_whole_episodes_match_the_script_s_evaluation(plainrl, case):
    policy = assert_both_play(plainrl, train(*CASES[case]))
    assert ("make_env" in metadata()["expects"]) == ("normaliser" in case)
    if case == "a team on a level":
        kwargs = json.loads(metadata()["env_kwargs"])
        assert kwargs == dict(level="shelves", num_agents=2, episode_steps=30)
        env = gym.make(metadata()["env_id"], **kwargs)
        assert env.action_space.contains(policy(env.reset()[0]))
        with pytest.raises(ValueError, match="the observation is not of"):
            policy(np.zeros(1000))
    if case == "a mask from a method":
        with pytest.raises(ValueError, match="action_masks"):
            policy(np.zeros(4))


@slow
def test_the_file_plays_with_no_torch(plainrl):
    expected = train(TRPO, *PENDULUM, edits=[("nn.Tanh()", "nn.Softsign()")])
    plainrl("export", "run")
    words = "-m", "tests.play_onnx", "run/policy.onnx", *map(str, SEEDS)
    found = json.loads(subprocess.check_output([sys.executable, *words]))
    assert found == pytest.approx(expected, rel=1e-4)


PRIVATE = dict(api_keys=["hunter1"], login={"as": "hunter2"}, jwt="hunter3", odbc="Pwd=hunter4")


def test_an_edited_act_is_what_is_exported_and_free_text_is_not(plainrl):
    worst = "return q.argmax(-1)", "return q.argmin(-1)"
    keywords = json.dumps(PRIVATE | {"retries": 3})
    expected = train(DQN, *game("Walk"), "--env-kwargs", keywords, edits=[worst])
    plainrl("export", "run")
    content = Path("run/policy.onnx").read_bytes()
    assert b"hunter" not in content and str(Path.cwd()).encode() not in content
    assert json.loads(metadata()["env_kwargs"])["retries"] == 3
    with pytest.raises(UserError, match="api_keys, jwt, login, odbc"):
        make_env(metadata())
    assert play_onnx.returns("run/policy.onnx", SEEDS, **PRIVATE) == expected


def test_an_environment_s_state_keeps_its_types_and_its_text_is_exported_only_if_asked(plainrl):
    expected = train(DQN, *game("Course"), "--env-kwargs", '{"login": "hunter2"}')
    plainrl.capsys.readouterr()
    plainrl.refuses("export", "run", saying="holds text from --env-kwargs")
    assert_both_play(plainrl, expected, "--show-text")
    course = make_env(metadata()).unwrapped
    assert course.login == "hunter2" and course.stage > 1 and course.seen.dtype == np.int16
    assert make_env(metadata(), stage=0).unwrapped.stage == 0  # a keyword wins


def test_an_edited_level_is_noticed(plainrl):
    Path("my.txt").write_text(level := (ROOT / "environments/levels/shelves.txt").read_text())
    train(DQN, *FACTORY.split(), "--level", "my.txt")
    Path("my.txt").write_text(f"{level}\n")
    plainrl.capsys.readouterr()
    load_policy("run")
    assert plainrl.capsys.readouterr().err == "notice: the content of --level has changed\n"


def test_a_normaliser_in_make_env_does_not_hinder_the_export(plainrl):
    added = "adapters.Flat(env)", "adapters.Flat(gym.wrappers.NormalizeReward(env))"
    expected = train(TRPO, *PENDULUM, edits=[added])
    policy = load_policy("run")
    assert played(policy, policy.make_env()) == pytest.approx(expected, rel=1e-4)


def draws(path, obs, **more):
    feed = {name: np.repeat([x], 1000, 0) for name, x in ({"observation": obs} | more).items()}
    return onnxruntime.InferenceSession(path).run(["action"], feed)[0]


@pytest.mark.parametrize("name", ["Valve", pytest.param("Walk", marks=slow)])
def test_the_export_samples_if_the_run_does_unless_told_otherwise(plainrl, name):
    train(TRPO, *game(name), "--eval-actions", "sampled")
    obs = np.full(4, 0.5, np.float32)
    plainrl("export", "run")
    plainrl("export", "run", "--eval-actions", "likeliest", "--output", "mode.onnx")
    sampled, likeliest = load_policy("run"), load_policy("run", eval_actions="likeliest")
    theirs = np.array([sampled(obs) for _ in range(1000)])
    ours = draws("run/policy.onnx", obs)
    assert ours.std() == pytest.approx(theirs.std(), rel=0.15) and theirs.std() > 0.3
    np.testing.assert_allclose(draws("mode.onnx", obs), [likeliest(obs)] * 1000, atol=1e-6)


@slow
def test_a_file_that_samples_otherwise_is_refused(plainrl):
    wider = "(1 + torch.onnx.is_in_onnx_export()) * self.log_std.exp(), validate"
    edits = [("self.log_std.exp(), validate", wider)]
    train(TRPO, *game("Valve"), "--eval-actions", "sampled", edits=edits)
    plainrl.capsys.readouterr()
    plainrl.refuses("export", "run", saying="it samples otherwise")


@slow
@pytest.mark.parametrize("name", sorted(x.stem for x in ROOT.glob("recipes/*.patch")))
def test_a_recipe_is_exported(plainrl, name):
    refresh.apply(ROOT / f"recipes/{name}.patch", Path("mine.py"))
    script, *flags = {
        "dqn_quantile": (DQN, *game("Walk")),
        "ppo_continuous": (PPO, *game("Wheel"), *LIKELIEST),
        "ppo_dict": (PPO, *game("Sight"), *LIKELIEST),
        "pqn_atari": (PPO, *game("Picture"), "--precision", "float32"),
        "sac_her": (SAC, *game("Goal")),
    }.get(name, (PPO, *game("Picture"), *LIKELIEST))
    expected = train(script, *flags, source="mine.py")
    plainrl("export", "run")
    policy = load_policy("run")
    assert played(policy, policy.make_env()) == pytest.approx(expected)
    assert policy.recipe.needs_script == (name in ("ppo_dict", "ppo_continuous"))
    if not policy.recipe.needs_script:
        assert play_onnx.returns("run/policy.onnx", SEEDS) == pytest.approx(expected)


WRAPPED = "adapters.Flat(env)", "adapters.Flat(Doubled(env))"
DOUBLED = """class Doubled(gym.ObservationWrapper):
    def observation(self, obs):
        return 2 * obs

def make_env("""


@pytest.mark.parametrize(
    ("script", "flags", "edits", "saying"),
    [
        (TRPO, PENDULUM, [WRAPPED, ("def make_env(", DOUBLED)], "make_env adds Doubled"),
        (
            DQN,
            game("Walk"),
            [("act(obs).cpu()", "act(obs).add(1).fmod(3)")],
            "must be in Agent.act",
        ),
        (PPO, game("Picture"), [('args.eval_actions == "sampled"', "False")], "in Agent.act"),
    ],
    ids=["a wrapper in make_env", "an edit of evaluate", "evaluate does not sample"],
)
def test_a_policy_that_would_play_otherwise_is_refused(plainrl, script, flags, edits, saying):
    train(script, *flags, edits=edits)
    plainrl.capsys.readouterr()
    plainrl.refuses("export", "run", saying=saying)
    assert not Path("run/policy.onnx").exists()
    with pytest.raises(UserError, match=r"first at step \d+ of episode \d+"):
        load_policy("run")


@slow
def test_an_adapter_that_a_copy_adds_is_exported_too(plainrl):
    adapter = """class Doubled(adapters.base.Adapter):
    def encode(self, obs, xp=np):
        return 2 * obs

def make_env("""
    over_flat = "adapters.Flat(env)", "Doubled(adapters.Flat(env))"
    assert_both_play(plainrl, train(TRPO, *PENDULUM, edits=[over_flat, ("def make_env(", adapter)]))


@slow
def test_observations_that_float32_cannot_hold_need_float64(plainrl):
    expected = train(TRPO, *game("Clock"))
    plainrl.capsys.readouterr()
    plainrl.refuses("export", "run", saying="try --float64")
    assert_both_play(plainrl, expected, "--float64")


def test_loading_leaves_no_trace_and_changed_spaces_are_refused(plainrl, monkeypatch):
    train(TRPO, *game("Valve"))
    plainrl.capsys.readouterr()

    def after(action):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        action()
        return torch.rand(1), np.random.rand(), random.random(), torch.get_num_threads()

    monkeypatch.delitem(sys.modules, "pytest")  # under which tyro draws random numbers
    torch.set_num_threads(3)
    try:
        assert after(lambda: None) == after(lambda: load_policy("run"))
    finally:
        torch.set_num_threads(1)
    assert plainrl.capsys.readouterr() == ("", "")
    monkeypatch.setattr(deployed_games.Valve, "limit", 10)
    plainrl.refuses("export", "run", saying="was trained with")
    with pytest.raises(UserError, match=r"Box\(-1, 1, .*Box\(-10, 10, "):
        load_policy("run")


@slow
def test_a_policy_on_frames_samples_the_game_s_own_actions(plainrl):
    train(PPO, *game("Picture"))
    chances, saved = np.array([0.1, 0.3, 0.6]), checkpoint("run")
    saved["agent"]["actor.weight"].zero_()
    saved["agent"]["actor.bias"].copy_(torch.tensor(chances).log())
    torch.save(saved, "run/checkpoint.pt")
    assert "frames" in plainrl("export", "run", "--output", "new/odds.onnx")
    frames = np.zeros((2000, 4, 4, 4), np.uint8)
    session = onnxruntime.InferenceSession("new/odds.onnx")
    actions, log_probabilities = session.run(None, {"observation": frames})
    np.testing.assert_allclose(np.exp(log_probabilities[0]), chances, rtol=1e-5)
    np.testing.assert_allclose(np.bincount(actions - 5) / 2000, chances, atol=0.06)  # over 5 sd
    policy = load_policy("run")
    assert {policy(frames[0]) for _ in range(200)} == {5, 6, 7}


MEMORY = """
    def initial_state(self, batch):
        return torch.ones(batch, 1)

    @torch.no_grad()
    def act(self, obs, state=None, sample=True):
        actions, log_pi, values = self.react(obs, sample)
        if state is None:  # in training
            return actions, log_pi, values
        return (actions + state[:, 0].long()) % 3, log_pi, values, state + 1

    @torch.no_grad()
    def values("""
RECURRENT = [
    ("def act(", "def react("),
    ("\n    def values(", MEMORY),
    ("reset(seed=[seed])\n", "reset(seed=[seed])\n            state = agent.initial_state(1)\n"),
    ("actions, _, _ = agent.act(obs,", "actions, _, _, state = agent.act(obs, state,"),
]


def test_a_policy_with_state_carries_it_and_can_be_reset(plainrl):
    policy = assert_both_play(plainrl, train(PPO, *game("Picture"), *LIKELIEST, edits=RECURRENT))
    session = onnxruntime.InferenceSession("run/policy.onnx")
    assert [x.name for x in session.get_inputs()] == ["observation", "state"]
    assert [x.name for x in session.get_outputs()] == ["action", "log_probabilities", "next_state"]
    frames = np.zeros((4, 4, 4), np.uint8)
    policy.reset()
    first, second = policy(frames), policy(frames)
    policy.reset()
    assert policy(frames) == first != second


@slow
def test_a_copy_that_packs_its_own_observations_is_exported_for_them(plainrl):
    made = "return make_image_game(*task, args.sticky_actions, evaluation, video)"
    dimmed = f"return gym.wrappers.TransformObservation({made[7:]}, lambda x: x // 2, None)"
    expected = train(PPO, *game("Picture"), *LIKELIEST, edits=[(made, dimmed)])
    assert "the script's make_envs" in plainrl("export", "run")
    policy = load_policy("run")
    assert played(policy, policy.make_env()) == expected
    with pytest.raises(ValueError, match="the observation is not of"):
        policy(np.zeros((4, 4)))
    with pytest.raises(UserError, match="only its script"):
        make_env(metadata())


@slow
def test_atari_plays_whole_games_in_the_environment_from_the_metadata(plainrl):
    flags = "--env-id", "Breakout", "--network", "small", "--precision", "float32"
    flags += "--env-kwargs", '{"max_episode_steps": 150}'
    sticky = (
        "torch.log(-torch.log(torch.rand_like(log_pi)))",
        "(1e6 * log_pi).sin()",
    )  # varied, but not random
    expected = train(PPO, *flags, "--sticky-actions", 0.25, edits=[sticky])
    policy = load_policy("run")
    assert played(policy, make_env(policy.recipe.metadata({}))) == expected


def unpack(version, script):
    with zipfile.ZipFile(ROOT / f"tests/fixtures/format_{version}/{script}.zip") as archive:
        archive.extractall("run")


@slow
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("script", [DQN, PPO, HIVE, BDQ, TRPO], ids=str)
def test_a_run_of_an_earlier_release_is_exported(plainrl, script, version):
    unpack(version, script)
    assert "checked on" in plainrl("export", "run")
    assert set(play_onnx.returns("run/policy.onnx", SEEDS)) <= {0, 1}


@slow
@pytest.mark.parametrize("name", sorted(x.parent.name for x in ROOT.glob("agents/*/config.json")))
def test_a_shipped_agent_is_exported(plainrl, name):
    plainrl("export", ROOT / "agents" / name, "--output", "agent.onnx")
    env = make_env(metadata("agent.onnx"))
    assert str(env.action_space) == metadata("agent.onnx")["action_space"]


def test_a_run_of_the_first_release_loads(plainrl):
    unpack(1, DQN)
    policy = load_policy("run")
    assert [policy(state) for state in np.eye(3)] == [0, 1, 0]  # it has learned Match


def test_a_run_with_no_script_needs_one_and_mistakes_get_one_line(plainrl):
    DQN.train_here("run", "--exp-name", "renamed", steps=16)
    plainrl.capsys.readouterr()
    Path("run/script.py").unlink()
    plainrl.refuses("export", "run", saying="--script")
    policy = load_policy("run", ROOT / "dqn_factory.py")
    assert policy.action_space.contains(policy(policy.make_env().reset()[0]))
    plainrl.refuses("export", "run", "--script", "idea.py", saying="no set_up")
    plainrl.refuses("export", "run", "--script", ROOT / "ppo_atari.py", saying="unknown setting")
    script = "--script", ROOT / "dqn_factory.py"
    plainrl.refuses("export", "run", *script, "--eval-actions", "sampled", saying="one way to act")
    plainrl.refuses("export", "run", "--output", "run/checkpoint.pt", saying=".onnx")
    with pytest.raises(UserError, match="not a run directory"):
        load_policy("nowhere")
