"""The records of runs, and the agents that are made from runs."""

import json
import math
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import race, record, revive, slim, sooner, speed, yardsticks
from plainrl.records.runs import read_directory
from tests.command import table_rows
from tests.scripts import BDQ, DQN, HIVE, PPO, ROOT, TRPO, checkpoint


def test_a_record_is_plotted_as_its_run_is_and_counts_once(plainrl):
    with zipfile.ZipFile(ROOT / "tests/fixtures/format_1/dqn_factory.zip") as archive:
        archive.extractall("runs/old")
    record.main(Path("kept.json"), [Path("runs/old")], hardware="a toaster")
    (kept,) = json.loads(Path("kept.json").read_text())
    assert "--total-timesteps 96" in kept["command"] and "runs" not in json.dumps(kept)
    tables = [plainrl("report", place, "--reach", 1) for place in ("runs", "kept.json")]
    assert table_rows(tables[0])[0][:6] == table_rows(tables[1])[0][:6]

    output = plainrl("report", "runs", "kept.json", "--x", "minutes", "--plot", "curves.png")
    assert "kept.json#1: a duplicate of runs/old" in output
    assert Path("curves.png").exists()

    record.main(Path("kept.json"), [Path("runs/old")], hardware="a kettle", append=True)
    assert json.loads(Path("kept.json").read_text()) == [kept, kept | {"hardware": "a kettle"}]


def test_a_recorded_command_says_that_its_peer_joined_a_swarm():
    config = json.loads(json.dumps(vars(HIVE.args("--mode", "gradients")), default=str))
    first = "python ppo_atari_hivemind.py --seed 1 --mode gradients"
    assert record.command(config) == first
    joined = config | {"initial_peers": ["/ip4/127.0.0.1/tcp/1"]}
    assert record.command(joined) == f"{first} --initial-peers ADDRESS"


def test_a_race_pools_the_peers_games_in_order_of_time():
    first = [(1.0, 10, 9.0), (3.0, 30, 1.0), (6.0, 60, 9.0)]
    second = [(2.0, 25, 0.0), (4.0, 45, 5.0), (5.0, 55, 6.0)]
    assert race.first_reached([first, second], 5, window=2) == (5.0, 30 + 55)
    assert race.first_reached([first], 5, window=2) == (3.0, 30)  # one lucky game is not a window
    assert race.first_reached([first, second], 8, window=2) is None


def test_a_slim_agent_plays_as_its_run_did_and_cannot_be_resumed(tmp_path):
    trained = TRPO.train_here(tmp_path / "run", game="Counter")
    slim.main(tmp_path / "run", tmp_path / "slim", half=True, episodes=2)
    whole, kept = (checkpoint(tmp_path / name)["agent"] for name in ("run", "slim"))
    assert torch.equal(kept["actor.0.weight"], whole["actor.0.weight"].half())
    assert torch.equal(kept["obs_normalizer.var"], whole["obs_normalizer.var"])
    result = json.loads((tmp_path / "slim/result.json").read_text())
    assert result["eval_return_mean"] == trained["eval_return_mean"]
    assert str(tmp_path) not in "".join(f.read_text() for f in tmp_path.glob("slim/*.json"))
    TRPO.run("--resume", tmp_path / "slim").assert_refused("holds no optimizer", "--evaluate")


def test_a_slim_agent_can_be_scored_on_another_task(tmp_path):
    trained = TRPO.train_here(tmp_path / "run", game="Counter")
    config = json.loads((tmp_path / "run/config.json").read_text())
    dice = config["env_id"].replace("Counter", "Dice")
    slim.main(tmp_path / "run", tmp_path / "slim", episodes=4, env_id=dice)
    result = json.loads((tmp_path / "slim/result.json").read_text())
    assert trained["eval_return_mean"] == 10 and set(result["eval_returns"]) <= {1, 11, 21}
    assert json.loads((tmp_path / "slim/config.json").read_text())["env_id"] == config["env_id"]


def test_a_revived_run_goes_on_with_its_weights_curve_and_schedule(tmp_path):
    run, agent, again, results = (tmp_path / name for name in ("run", "slim", "again", "r.json"))
    PPO.train_here(run, "--normalize-obs")
    slim.main(run, agent, half=True, episodes=1)
    record.main(results, [run], hardware="any")
    revive.main(agent, again, results)
    old_curve = read_directory(run).curve
    assert len(old_curve) > 1
    assert read_directory(again).curve[:, ::2] == pytest.approx(old_curve[:, ::2], abs=0.5)

    result = PPO.train_here(again, "--learning-rate", 1e-6, steps=80)
    before, after = checkpoint(agent), checkpoint(again)
    assert result["steps"] == 80 and after["agent"]["obs_normalizer.count"] == 2 + 5 * 4
    assert after["optimizer"]["param_groups"][0]["lr"] == pytest.approx(1e-6 * (1 - 64 / 80))
    assert {int(state["step"]) for state in after["optimizer"]["state"].values()} == {2}
    moved = after["agent"]["trunk.0.weight"] - before["agent"]["trunk.0.weight"].float()
    assert 0 < moved.abs().max() < 1e-6
    assert [call.get("revived_at") for call in record.describe(again)["invocations"]] == [64, None]

    with pytest.raises(SystemExit, match="has 0 runs"):
        revive.main(agent, tmp_path / "other", ROOT / "benchmarks/results/ppo_atari.json")


def test_a_slim_agent_keeps_its_wrappers_state_and_no_secret(tmp_path):
    flags = (
        "--env-id",
        "tests.odd_games:OnlineBox-v0",
        "--env-wrappers",
        "tests.odd_games:Curriculum",
    )
    flags += "--env-kwargs", '{"api_key": "swordfish", "server": 1}'
    trained = TRPO.train_here(tmp_path / "run", *flags)
    slim.main(tmp_path / "run", tmp_path / "slim", episodes=2)
    result = json.loads((tmp_path / "slim/result.json").read_text())
    assert result["eval_returns"] == trained["eval_returns"] == [8, 9]
    assert "swordfish" not in "".join(f.read_text() for f in tmp_path.glob("slim/*.json"))


def test_the_yardsticks_play_the_episodes_that_a_run_is_evaluated_on(tmp_path, capsys):
    flags = ["--env-id", DQN.game("Dice"), "--eval-episodes", "7"]  # its seed alone sets the score
    score = DQN.train(tmp_path, *flags).result["eval_return_mean"]
    yardsticks.main(flags)
    assert f"({score:.1f}, " in capsys.readouterr().out
    yardsticks.main(["--eval-episodes", "1", "--episode-steps", "100"])
    scripted, random = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines())
    assert scripted > 2 * random


def test_the_timed_commands_leave_out_the_normalisers_that_their_peers_lack():
    def settings(script, case):
        fields = dict(python="python", steps=1024, device="cpu", scratch="runs", precision="auto")
        return script.args(*speed.CASES[case].ours.format(**fields).split()[2:])

    for args in settings(BDQ, "bdq"), settings(DQN, "dqn"):
        assert not args.normalize_obs and not args.normalize_rewards and args.n_step == 1
    car = settings(PPO, "car-racing")
    assert car.async_envs and car.env_kwargs == {"continuous": False} and not car.normalize_obs


def test_the_clock_of_a_race_stops_while_the_policy_is_judged(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(sooner, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    judge, scores = sooner.Judge(sooner.TASKS["cartpole"], math.inf), iter([499, 500])

    def play():
        clock.now += 100
        return next(scores)

    with pytest.raises(sooner.Stop):
        for step in range(1024, 9999, 1024):
            clock.now += 3
            judge.look(step, play)
    assert judge.curve == [(2048, 6, 499), (4096, 12, 500)]
    assert sooner.seconds_to(500, judge.curve) == 12
    assert sooner.seconds_to(500, judge.curve[:1]) == math.inf
