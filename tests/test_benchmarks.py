"""The tools that run seeds and plot them."""

import json
import os
import signal
import sys

import imageio.v2 as imageio
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import scalar

from benchmarks import plot, record
from tests.scripts import DQN, HIVE, ROOT, Process, saved_step

SCORES = ROOT / "benchmarks/scores.py"

# It behaves as a script does towards scores.py, and starts at once.
STAND_IN = """
import pathlib, signal, sys, time
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
run = pathlib.Path(flags.get("--resume") or flags["--run-dir"])
print(*sys.argv[1:], flush=True)
assert "--resume" in flags or not (run / "config.json").exists()
(run / "config.json").touch()
if flags.get("--env-id") == "Broken":
    sys.exit("error: no such game")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
(run / "checkpoint.pt").touch()
time.sleep(0 if "--resume" in flags else float(flags.get("--sleep", 0)))
"""


@pytest.fixture
def scores(tmp_path):
    (tmp_path / "idea.py").write_text(STAND_IN)
    return lambda *flags: Process(
        SCORES, "idea.py", *flags, cwd=tmp_path, launcher=[sys.executable]
    )


def test_scores_outlives_a_failure_and_repeats_only_what_did_not_finish(scores, tmp_path):
    flags = "--env-ids", "Broken", "A/B-v0", "--jobs", 2, "--gamma", 0.5
    for calls in (1, 2):
        process = scores(*flags).wait()
        assert process.status == 1 and "3 of 6 runs finished" in process.stdout
        assert process.stdout.count("failed: error: no such game") == 3
        for seed in (1, 2, 3):
            (good,), (bad,) = (tmp_path.glob(f"runs/{x}*__{seed}/log.txt") for x in ("A-B", "Br"))
            assert good.read_text().count(f"--seed {seed} --env-id A/B-v0 --num-threads") == 1
            assert bad.read_text().count("--gamma 0.5\nerror: no such game") == calls
    other = scores("--env-ids", "A/B-v0", "--seeds", 1, "--gamma", -0.5).wait()
    assert other.status == 0 and "starting" in other.stdout


def test_scores_stops_its_runs_and_never_starts_one_twice(scores, tmp_path):
    first = scores("--jobs", 2, "--sleep", 60)
    first.wait_until(lambda: len(list(tmp_path.glob("runs/*/checkpoint.pt"))) == 2)
    assert scores("--seeds", 1, 2, "--sleep", 60).wait().stdout.count("still running") == 2
    os.kill(first.pid, signal.SIGINT)
    assert first.wait(10).status == 130
    assert (first.stdout.count("stopped"), first.stdout.count("not started")) == (2, 1)
    again = scores("--seeds", 1, 2, "--sleep", 60).wait()
    assert again.status == 0 and again.stdout.count("resuming") == 2


def test_scores_refuses_flags_that_it_sets_itself(scores):
    process = scores("--seed", 4).wait()
    assert process.status == 2 and "--seeds" in process.stderr


def test_a_real_run_is_resumed_recorded_and_plotted(tmp_path, capsys):
    flags = [ROOT / "dqn_factory.py", "--env-ids", DQN.game("Counter"), "--seeds", 2]
    flags += [*DQN.tiny.split(), "--total-timesteps", 64]
    assert Process(SCORES, *flags, cwd=tmp_path).wait().status == 0
    (run,) = (tmp_path / "runs").iterdir()
    (run / "finished").unlink()
    assert "resuming" in Process(SCORES, *flags, cwd=tmp_path).wait().stdout
    assert (run / "finished").exists() and saved_step(run) == 64

    record.main(tmp_path / "kept.json", [run], hardware="a toaster")
    (kept,) = json.loads((tmp_path / "kept.json").read_text())
    assert "--total-timesteps 64" in kept["command"] and "runs" not in json.dumps(kept)
    picture = tmp_path / "curves.png"
    plot.main([str(tmp_path / "runs"), str(tmp_path / "kept.json"), "--output", str(picture)])
    assert "| dqn_factory | 2, 2 | 64 | 10.0 ± 0.0 (10.0, 10.0) |" in capsys.readouterr().out
    red, _, blue, _ = imageio.imread(picture).astype(int).T
    assert (blue > red + 80).sum() > 200  # the line


def test_a_recorded_command_says_that_its_peer_joined_a_swarm():
    config = json.loads(json.dumps(vars(HIVE.args("--mode", "gradients"))))
    first = "python ppo_atari_hivemind.py --mode gradients --seed 1"
    assert record.command(config) == first
    joined = config | {"initial_peers": ["/ip4/127.0.0.1/tcp/1"]}
    assert record.command(joined) == f"{first} --initial-peers ADDRESS"


def write_events(path, start, points, tag="charts/episodic_return"):
    with open(path, "ab") as file:
        events = [Event(wall_time=start, file_version="brain.Event:2")]
        events += [Event(wall_time=t, step=s, summary=scalar(tag, v)) for t, s, v in points]
        for event in events:
            RecordWriter(file).write(event.SerializeToString())


def test_a_curve_averages_nearby_episodes_and_leaves_out_the_pause_before_a_resume(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    write_events(tmp_path / "events.out.tfevents.1", 1000, [(1060, 491, 1), (1120, 499, 3)])
    write_events(tmp_path / "events.out.tfevents.2", 9000, [(9060, 1000, 7)])
    assert plot.read_run(tmp_path)["curve"] == [(495, 1.5, 2), (1000, 3, 7)]
    rounds = [(9100, 400, 1000), (9100, 700, 1000), (9100, 1000, 2200)]
    write_events(tmp_path / "events.out.tfevents.2", 9000, rounds, "swarm/steps")
    assert [row[0] for row in plot.read_run(tmp_path)["curve"]] == [1182, 1198, 2200]


def test_runs_are_grouped_by_all_but_their_seed():
    def run(seed, score, **changes):
        config = dict(env_id="A", exp_name="ppo", seed=seed, gamma=0.99, run_dir=seed) | changes
        curve = [(0, 0, 0), (100 * seed, 1, score)]
        return {"config": config, "result": {"eval_return_mean": score}, "curve": curve}

    others = run(1, 0, gamma=0.9), run(1, 0, exp_name="my_idea"), run(1, 0, env_id="B")
    groups = plot.group([run(1, 2.0), run(2, 6.0), *others])
    assert {env: list(labels) for env, labels in groups.items()} == {
        "A": ["ppo", "ppo gamma=0.9", "my_idea"],
        "B": ["ppo"],
    }
    assert "| A | ppo | 1, 2 | unfinished | 4.0 ± 2.8 (2.0, 6.0) | none, none |" in plot.table(
        groups
    )
    xs, ys = plot.band(groups["A"]["ppo"], "steps")
    assert xs[-1] == 200 and ys[:, -1].tolist() == [2, 6]


@pytest.mark.parametrize("name", ["missing", "notes.json"])
def test_plot_says_what_it_cannot_read(tmp_path, name):
    (tmp_path / "notes.json").write_text('{"a": 1}')
    with pytest.raises(SystemExit, match=name):
        plot.main([str(tmp_path / name)])
