"""Each recipe applies cleanly, is an ordinary script, has the right mathematics, and learns."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

from recipes import refresh
from tests.odd_games import quiz
from tests.scripts import (
    DQN,
    FOREVER,
    PPO,
    ROOT,
    SAC,
    Call,
    Process,
    checkpoint,
    curve,
    same,
    saved_step,
)

SMALL = "--network small --update-epochs 3 --learning-rate 7e-4 --gae-lambda 0.97"
SMALL += " --clip-coef 0.2 --no-clip-vloss --vf-coef 2"
PATCHES = {patch.stem: patch for patch in sorted((ROOT / "recipes").glob("*.patch"))}
EACH = pytest.mark.parametrize("name", PATCHES)
CPU = torch.device("cpu")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TWO_RANKS = dict(launcher=TORCHRUN, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each recipe's script, imported."""
    folder, modules = tmp_path_factory.mktemp("recipes"), {}
    for name, patch in PATCHES.items():
        refresh.apply(patch, folder / f"{name}.py")
        spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
        modules[name] = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(modules[name])
    return modules


def tiny(name, game="Counter", steps=64):
    flags = {"dqn_quantile": DQN, "sac_her": SAC}.get(name, PPO).flags(game, steps)
    tasks = {"ppo_dict": "Errand-v0", "sac_her": "tests.games:Reach-v0"}
    tasks["ppo_continuous"] = f"tests.games:{game}Steered-v0"
    return *flags, *("--env-id", tasks.get(name)) * (name in tasks)


def collected(module, *flags):
    args = module.parse_args([*map(str, tiny(module.__name__)), *map(str, flags)])
    envs = module.make_envs(args, args.num_envs)
    agent, rollout = module.Agent(envs, args, CPU), module.Rollout(envs, args, CPU)
    state = [agent.initial_state(args.num_envs)] if hasattr(agent, "lstm") else []
    obs, _ = envs.reset(seed=list(range(args.num_envs)))
    if hasattr(agent, "vector_normalizer"):
        agent.update_normalizers(torch.as_tensor(obs))
    elif args.normalize_obs:
        agent.obs_normalizer.update(torch.as_tensor(obs))
    epsilon = [1.0] * hasattr(args, "end_e")
    obs, *_ = module.collect_rollout(envs, obs, *state, agent, rollout, *epsilon, args)
    return args, agent, rollout, obs


def learned(module, directory, flags):
    flags = *flags.split(), "--run-dir", directory, "--num-threads", 1, "--eval-episodes", 100
    return Call(module, *flags, "--device", "cpu").result["eval_return_mean"]


# ---- As patches ----


def footer(path):
    return Path(path).read_text().split("# ---- The algorithm ends here")[1]


@EACH
def test_it_is_up_to_date_and_leaves_the_footer_alone(made, name, tmp_path):
    script, copy = Path(made[name].__file__), Path(shutil.copy(PATCHES[name], tmp_path))
    refresh.rewrite(copy, script)
    assert copy.read_text() == PATCHES[name].read_text(), "run `make recipes`"
    if name != "ppo_multigpu":  # its ranks share a run
        assert footer(script) == footer(refresh.script_of(PATCHES[name]))


class Checkout:
    """A repository with the recipes and their scripts."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "recipes", folder / "recipes")
        for script in "ppo_atari.py", "dqn_factory.py", "sac_mujoco.py":
            shutil.copy(ROOT / script, folder)
        for name in "pqn_atari", "ppo_continuous":  # they too touch the lines that are edited here
            (folder / f"recipes/{name}.patch").unlink()
        subprocess.run(["git", "init", "-q"], cwd=folder, check=True)

    def commit(self):
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
        subprocess.run([*git, "add", "."], cwd=self.folder, check=True)
        subprocess.run([*git, "commit", "-qm", "Edit"], cwd=self.folder, check=True)

    def edit(self, old, new):
        script = self.folder / "ppo_atari.py"
        assert old in script.read_text()
        script.write_text(script.read_text().replace(old, new))

    def refresh(self, *files):
        command = [sys.executable, "-m", "recipes.refresh", *files]
        env = os.environ | {"TMPDIR": str(self.folder)}
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def made(self, name):
        output, patch = self.folder / f"{name}.py", self.folder / f"recipes/{name}.patch"
        refresh.apply(patch, output, self.folder / "ppo_atari.py")
        return output.read_text()


def test_refreshing_carries_the_patches_over_several_commits_and_an_open_edit(made, tmp_path):
    checkout = Checkout(tmp_path)
    edits = [("# a small network,", "# a tiny one,"), ("a tiny one", "a wee one")]
    edits.append(("\nimport ctypes\n", "\nimport abc\nimport ctypes\n"))
    for old, new in edits:
        checkout.commit()
        checkout.edit(old, new)
    assert checkout.refresh().returncode == 0
    for name in "ppo_lstm", "ppo_dict", "ppo_rnd", "ppo_multigpu":
        expected = Path(made[name].__file__).read_text()
        for old, new in edits:
            expected = expected.replace(old, new)
        assert checkout.made(name) == expected


@pytest.mark.parametrize("has_history", [True, False])
def test_a_conflict_is_left_to_the_user_and_loses_no_patch(made, tmp_path, has_history):
    checkout = Checkout(tmp_path)
    if has_history:
        checkout.commit()
    checkout.edit("0.5 * error.mean()", "error.mean() / 2")  # ppo_rnd changes this line
    stuck = checkout.refresh()
    assert stuck.returncode == 1 and len(stuck.stderr.splitlines()) == 1
    assert (tmp_path / "recipes/ppo_rnd.patch").read_text() == PATCHES["ppo_rnd"].read_text()
    assert "error.mean() / 2" in checkout.made("ppo_lstm")

    result = Path(stuck.stderr.split()[-1])
    if has_history:
        assert "still has a conflict" in checkout.refresh(result).stderr
    shutil.copy(made["ppo_rnd"].__file__, result)
    assert checkout.refresh(result).returncode == 0
    assert checkout.made("ppo_rnd") == result.read_text()


@pytest.mark.parametrize(
    "check",
    ["ruff check", "ruff format --check", pytest.param("mypy", marks=pytest.mark.slow)],
)
def test_the_results_pass_the_project_s_checks(made, check):
    config = "--config-file" if check == "mypy" else "--config"
    files = [module.__file__ for module in made.values()]
    command = [sys.executable, "-m", *check.split(), config, "pyproject.toml", *files]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@EACH
def test_it_trains_resumes_and_evaluates_under_its_own_name(made, name, tmp_path):
    module = made[name]
    run = Call(module, *tiny(name, steps=32), "--log-dir", tmp_path).result["run_dir"]
    result = Call(module, "--resume", run, "--total-timesteps", 64).result
    assert f"__{name}__" in run and result["steps"] == 64
    assert Call(module, "--evaluate", run).result["eval_returns"] == result["eval_returns"]
    assert Call(module, "--init-from", run, *tiny(name), "--log-dir", tmp_path).status == 0
    if "ppo" in name:
        assert Call(module, "--evaluate", run, "--eval-actions", "likeliest").status == 0


@pytest.mark.slow
@EACH
def test_plainrl_sweeps_reports_and_exports_it(made, name, tmp_path):
    def plainrl(*words):
        process = Process("-m", "plainrl", *words, cwd=tmp_path, launcher=[sys.executable]).wait()
        assert process.status == 0, process.stderr
        return process.stdout

    plainrl("sweep", made[name].__file__, "--seeds", 1, "--", *tiny(name, "Match"))
    assert f"| {name} " in plainrl("report", "runs")
    (run,) = tmp_path.glob("runs/*__1")
    plainrl("export", run)
    assert (b"next_state" in (run / "policy.onnx").read_bytes()) == (name == "ppo_lstm")


# ---- A recurrent policy ----


def test_a_minibatch_replays_whole_sequences_as_they_were_played(made):
    _, agent, rollout, _ = collected(
        made["ppo_lstm"], "--env-id", PPO.game("Dice"), "--num-envs", 4, "--num-steps", 16
    )
    assert 0 < rollout.goes_on.mean() < 1
    batch = rollout.minibatch(torch.tensor([3, 1]))
    log_pi, values, _ = agent(batch.obs, batch.states, batch.goes_on)
    torch.testing.assert_close((log_pi, values), (batch.log_pi, batch.values))
    assert same(batch.values.view(16, 2), rollout.values[:, [3, 1]])
    assert same(rollout.states[1:].any(2), ~rollout.ended[:-1])


def test_a_time_limit_is_bootstrapped_with_the_state_of_its_own_game(made):
    flags = "--env-id", PPO.game("Endless"), "--env-kwargs", '{"max_episode_steps": 3}'
    _, agent, rollout, _ = collected(made["ppo_lstm"], *flags)
    state, obs = agent.initial_state(2), rollout.obs[0]  # this game always shows the same
    for _ in range(4):
        _, _, value, state = agent.act(obs, state)
    torch.testing.assert_close(rollout.next_values[2], value)
    assert not torch.allclose(value, rollout.values[0]) and not rollout.states[3].any()


def test_a_lost_life_ends_the_return_but_keeps_the_memory(made):
    flags = "--env-id", "Breakout", "--network", "small", "--num-steps", 60
    rollout = collected(made["ppo_lstm"], *flags)[2]
    assert rollout.ended.any() and rollout.goes_on.all()


def test_no_output_is_used_after_the_next_call_as_cuda_graphs_overwrite_it(
    made, monkeypatch, tmp_path
):
    module, forward, last = made["ppo_lstm"], made["ppo_lstm"].Agent.forward, []
    flags = *tiny("ppo_lstm", "Endless"), "--env-kwargs", '{"max_episode_steps": 3}', "--run-dir"
    plain = Call(module, *flags, tmp_path / "plain").result

    def overwriting(agent, *inputs):
        for output in last:
            output.data.fill_(torch.nan)
        last[:] = forward(agent, *inputs)
        return tuple(last)

    monkeypatch.setattr(module.Agent, "forward", overwriting)
    assert Call(module, *flags, tmp_path / "graphs").result["eval_returns"] == plain["eval_returns"]
    assert same(*(checkpoint(tmp_path / name)["agent"] for name in ("plain", "graphs")))


@pytest.mark.slow
def test_memory_solves_what_the_stack_of_frames_cannot(made, tmp_path):
    flags = "--env-id tests.games:RecallImage-v0 --total-timesteps 12000 --num-envs 16"
    flags += " --num-steps 14 --learning-rate 2e-3 --clip-coef 0.2"
    assert learned(made["ppo_lstm"], tmp_path / "lstm", flags) > 0.95
    assert learned(PPO.module, tmp_path / "plain", flags) < 0.8


# ---- An image and a vector ----


def test_the_network_gets_the_frames_and_the_numbers_as_they_were(made):
    module, image = made["ppo_dict"], np.arange(12, dtype=np.uint8).reshape(3, 4)
    parts = dict(a=spaces.Discrete(2), b=spaces.Box(0, 255, (3, 4), np.uint8), c=spaces.Box(-9, 9))
    screen = dict(a=1, b=image, c=np.float32([-2.5]), mission="go")
    env_id = quiz(
        spaces.Dict(parts | {"mission": spaces.Text(9)}), spaces.Discrete(2), [screen], max
    )
    _, agent, rollout, _ = collected(module, "--env-id", env_id)
    images, vectors = agent.split(rollout.obs[0])
    assert (images.numpy() == image).all() and images.shape == (2, 4, 3, 4)
    assert vectors.tolist() == [[0, 1, -2.5]] * 2
    Call(module, "--env-id", "CartPole-v1").assert_refused("a Dict observation with one image")


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [(1e-4, 0, np.float32), (1e6, 0, np.float32), (1, 300, np.float32), (1e-2, 1e6, np.float64)],
)
def test_the_units_of_each_number_and_plane_make_no_difference(
    made, tmp_path, scale, offset, dtype
):
    def policy(folder, scale, offset):
        rng, screens = np.random.default_rng(0), []
        for _ in range(4):
            image, vector = rng.random((4, 4, 3), np.float32), rng.random(3).astype(dtype)
            image[..., 0] = image[..., 0] * scale + (offset if dtype == np.float32 else 0)
            vector[0] = vector[0] * scale + offset
            screens.append(dict(image=image, vector=vector))
        image, vector = spaces.Box(-np.inf, np.inf, (4, 4, 3)), spaces.Box(-1e9, 1e9, (3,), dtype)
        pay = lambda number, action: float(action == number % 2)  # noqa: E731
        env_id = quiz(spaces.Dict(image=image, vector=vector), spaces.Discrete(2), screens, pay)
        flags = "--env-id", env_id, "--precision", "float32", "--num-envs", 8, "--network", "small"
        assert Call(module, *tiny("ppo_dict", steps=256), *flags, "--run-dir", folder).status == 0
        _, agent, rollout, _ = collected(module, *flags)
        agent.load_state_dict(checkpoint(folder)["agent"])
        return agent.act(rollout.obs[0])[1:]

    module = made["ppo_dict"]
    expected = policy(tmp_path / "plain", 1, 0)
    found = policy(tmp_path / "other", scale, offset)
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


def test_its_environments_step_in_workers_too(made, tmp_path):
    for name, flags in ("here", ()), ("workers", ("--async-envs",)):
        call = Call(made["ppo_dict"], *tiny("ppo_dict"), *flags, "--run-dir", tmp_path / name)
        assert call.result["steps"] == 64
    assert same(*(checkpoint(tmp_path / name)["agent"] for name in ("here", "workers")))


@pytest.mark.slow
def test_a_task_that_needs_both_is_learned(made, tmp_path):
    flags = f"{SMALL} --num-steps 32 --total-timesteps 30000 --learning-rate 2e-3"
    assert learned(made["ppo_dict"], tmp_path, flags) > 0.8  # the image alone can give 0.5


# ---- Random network distillation ----


def test_the_bonus_has_its_own_discount_and_runs_through_the_ends_of_episodes(made):
    flags = "--gamma", 0.5, "--bonus-gamma", 0.25, "--gae-lambda", 1, "--clip-rewards"
    args, agent, rollout, obs = collected(made["ppo_rnd"], *flags)
    with torch.no_grad():
        torch.testing.assert_close(rollout.bonuses[3], agent.novelty(rollout.obs[4]))
        torch.testing.assert_close(rollout.bonuses[7], agent.novelty(obs))
    advantages, returns = made["ppo_rnd"].estimate_advantages(agent, rollout, args)
    assert returns[:4, 0, 0].tolist() == pytest.approx([1.875, 1.75, 1.5, 1], abs=1e-5)

    discounts = torch.triu(0.25 ** (torch.arange(8) - torch.arange(8)[:, None]))
    size = 0.25 ** torch.arange(7, -1, -1) @ rollout.bonuses.mean(1)
    expected = discounts @ rollout.bonuses / size
    expected += 0.25 ** torch.arange(8, 0, -1)[:, None] * agent.values(obs)[:, 1]
    torch.testing.assert_close(returns[..., 1], expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(advantages, (returns - rollout.values) @ torch.tensor([1, 0.5]))


@pytest.mark.parametrize("unit", [1e-8, 1, 1e6])
@pytest.mark.parametrize("num_steps", [16, 32, 128])
def test_the_bonus_s_scale_depends_on_neither_its_unit_nor_num_steps(made, num_steps, unit):
    flags = "--num-steps", num_steps, "--gae-lambda", 0, "--network", "small"
    args, agent, rollout, _ = collected(made["ppo_rnd"], *flags)
    rollout.bonuses.fill_(unit)
    rollout.values.zero_()
    rollout.next_values.zero_()
    for _ in range(256 // num_steps):
        _, returns = made["ppo_rnd"].estimate_advantages(agent, rollout, args)
    discounted_sum = (1 - 0.99**256) / (1 - 0.99)
    assert returns[..., 1].numpy() == pytest.approx(1 / discounted_sum, rel=1e-4)


def test_what_has_been_seen_stops_being_novel_and_the_random_network_stays(made, tmp_path):
    module = made["ppo_rnd"]
    flags = *tiny("ppo_rnd", steps=640), "--learning-rate", 1e-3, "--keep-checkpoints"
    assert Call(module, *flags, "--run-dir", tmp_path).status == 0
    first, last = (checkpoint(tmp_path / f"checkpoints/{step}")["agent"] for step in (0, 640))
    assert all(same(first[n], last[n]) == ("random" in n) for n in first if n.endswith("weight"))
    _, agent, rollout, _ = collected(module)
    agent.load_state_dict(last)
    seen = rollout.obs.flatten(0, 1)
    assert agent.novelty(seen).max() < agent.novelty(seen.mT).min() / 10


@pytest.mark.slow
def test_the_bonus_finds_a_reward_that_chance_does_not(made, tmp_path):
    flags = f"{SMALL} --env-id tests.games:Lock-v0 --total-timesteps 30000 --num-steps 32"
    assert learned(made["ppo_rnd"], tmp_path / "rnd", flags) > 0.8
    assert learned(PPO.module, tmp_path / "plain", flags) < 0.1


# ---- Quantile regression ----


def test_the_quantile_loss_by_hand(made):
    quantiles, targets = torch.tensor([[0.0, 1], [0.5, 3]]).view(2, 2, 1, 1)
    # The levels are 1/4 and 3/4. The errors are 0.5 and 3, then -0.5 and 2.
    expected = 0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 0.125 + 0.75 * 1.5
    assert made["dqn_quantile"].quantile_loss(quantiles, targets).item() == pytest.approx(expected)


@pytest.mark.parametrize("flags", ["", "--double-q", "--no-munchausen", "--no-vdn"])
def test_one_quantile_with_small_errors_is_the_plain_script(made, flags):
    module, flags = (
        made["dqn_quantile"],
        ["--num-agents", "2", "--no-normalize-obs", *flags.split()],
    )
    args, losses = module.parse_args([*flags, "--quantiles", "1"]), []
    envs = module.make_envs(args, 1)
    obs, next_obs = 0.1 * torch.randn(2, 5, *envs.obs_shape)
    actions, rewards, discounts = torch.randint(9, (5, 2)), torch.zeros(5, 1), torch.ones(5, 1)
    batch = module.Batch(obs, actions, next_obs, rewards, next_obs, discounts)
    for script in module, DQN.module:
        torch.manual_seed(0)
        networks = [script.Agent(envs, args, CPU) for _ in range(2)]
        losses.append(script.dqn_loss(*networks, script.Curiosity(envs, args), batch, args)["loss"])
    torch.testing.assert_close(*losses)


def test_the_quantiles_of_a_lottery_are_learned_and_the_better_mean_is_played(made, tmp_path):
    module, tickets = made["dqn_quantile"], [np.float32([1])] * 4
    pay = lambda ticket, action: 80 * (ticket == 0) if action else 10  # noqa: E731
    env_id = quiz(spaces.Box(0, 1, (1,)), spaces.Discrete(2), tickets, pay)
    flags = f"--env-id {env_id} --gamma 0 --quantiles 4 --total-timesteps 4000 --trunk-sizes 16"
    flags += " --no-normalize-rewards"
    assert learned(module, tmp_path, f"{flags} --learning-rate 0.03 --learning-starts 200") > 70
    args = module.parse_args(flags.split())
    agent = module.Agent(module.make_envs(args, 1), args, CPU)
    agent.load_state_dict(checkpoint(tmp_path)["agent"])
    safe, risky = agent.quantiles(torch.ones(1, 1, 1))[:, 0, 0].T.tolist()
    assert safe == pytest.approx([10] * 4, abs=2) and risky == pytest.approx([0, 0, 0, 80], abs=2)


# ---- Several ranks ----


SAME_PLAY = """
import sys
import gymnasium as gym, joblib, numpy as np, torch

class Noise(gym.Env):
    # Each copy has extremes and a density of rewards of its own.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4, 4))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=(4, 4)).astype("f"), {}

    def step(self, action):
        reward = self.np_random.normal() * (self.np_random.random() < 0.3)
        return self.reset()[0], reward, self.np_random.random() < 0.2, False, {}

gym.register("Noise-v0", Noise)
joblib.cpu_count = lambda: 4
sys.path.append(sys.argv.pop(1))
script = __import__(sys.argv.pop(1))
act = script.Agent.act
by_frame = lambda obs: (torch.as_tensor(obs)[:, -1, 0, 0] > 0).long()
script.Agent.act = lambda agent, obs: (by_frame(obs), *act(agent, obs)[1:])
script.main()
"""


@pytest.mark.slow
def test_two_ranks_share_the_cores_and_make_the_update_of_one_with_twice_the_games(made, tmp_path):
    """The games are the same, and so are the actions, since each is a function of its frame."""
    folder, program = Path(made["ppo_multigpu"].__file__).parent, tmp_path / "same_play.py"
    program.write_text(SAME_PLAY)
    flags = "--env-id Noise-v0 --preset quick --lambda-reach 1 --gae-lambda 0.1 --num-steps 8"
    flags += " --total-timesteps 64 --num-minibatches 1 --update-epochs 2 --adam-eps 1e-3"
    flags = f"{flags} --precision float32 --device cpu --eval-episodes 0 --run-dir".split()
    one = Process(program, folder, "ppo_atari", *flags, tmp_path / "one", "--num-envs", 4)
    flags += tmp_path / "two", "--num-envs", 2
    two = Process(program, folder, "ppo_multigpu", *flags, **TWO_RANKS)
    assert one.wait().result["steps"] == two.wait().result["steps"] == 64
    assert two.stderr.count("threads 2") == 2  # though OMP_NUM_THREADS is 1
    agents = [checkpoint(tmp_path / name)["agent"] for name in ("one", "two")]
    torch.testing.assert_close(*agents, atol=2e-5, rtol=1e-4)  # with the normalisers' statistics
    returns = [curve(tmp_path / name, "charts/episodic_return")[1] for name in ("one", "two")]
    assert sorted(returns[0]) == sorted(returns[1]) and len(two.stdout.splitlines()) == 1


@pytest.mark.slow
def test_a_game_s_error_on_another_rank_saves_the_last_update(made, tmp_path):
    program = tmp_path / "buggy.py"
    program.write_text(
        "import os, runpy\n"
        "os.environ.update(GAME_BUGGY_RANK='1', PMI_RANK=os.environ['RANK'])\n"
        f"runpy.run_path({made['ppo_multigpu'].__file__!r}, run_name='__main__')\n"
    )
    flags = *PPO.flags("Buggy", FOREVER), "--run-dir", tmp_path / "run"
    process = Process(program, *flags, **TWO_RANKS).wait()
    assert process.status != 0 and "a bug in the game" in process.stderr
    assert saved_step(tmp_path / "run") == 4 * 40


@pytest.mark.slow
@pytest.mark.parametrize("event", ["ctrl-c", "a dead rank"])
def test_all_ranks_end_together_and_the_run_resumes_on_another_number(made, tmp_path, event):
    module, flags = made["ppo_multigpu"], (*PPO.flags(steps=FOREVER), "--log-dir", tmp_path)
    process = Process(module.__file__, *flags, "--checkpoint-minutes", 0.01, **TWO_RANKS)
    process.wait_until(lambda: any(saved_step(run) > 0 for run in tmp_path.iterdir()))
    (run,), ranks = tmp_path.iterdir(), psutil.Process(process.pid).children()
    if event == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        next(rank for rank in ranks if rank.environ().get("RANK") == "1").kill()
    assert process.wait(60).status != 0 and not psutil.wait_procs(ranks, 10)[1]
    step = saved_step(run)
    if event == "ctrl-c":
        hint = f"torchrun --standalone --nproc-per-node 2 {module.__file__} --resume {run}"
        assert f"stopped at step {step}; go on with: {hint}" in process.stderr

    assert Call(module, "--resume", run, "--total-timesteps", step + 16).status == 0
    more = "--resume", run, "--total-timesteps", step + 48
    assert Process(module.__file__, *more, **TWO_RANKS).wait().result["steps"] == step + 48
    invocations = json.loads((run / "run.json").read_text())["invocations"]
    assert [call["ranks"] for call in invocations] == [2, 1, 2]
    assert curve(run, "charts/episodic_return")[1] == [10] * (step // 4 + 12)
