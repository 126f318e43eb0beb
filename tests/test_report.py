"""`plainrl report`, on run directories that are written here and on those of the first release."""

import csv
import json
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import scalar

from plainrl import figure
from plainrl.events import Follower, read_scalars
from plainrl.groups import form_groups
from plainrl.runs import RETURN, is_finished, read_directory, read_runs
from tests.command import table_rows
from tests.scripts import ROOT, SCRIPTS, events


def write_events(path, start, points, tag=RETURN, resumed_at=0):
    """`points` are (time, step, value). A new file opens as the scripts' do."""
    logged = [Event(wall_time=t, step=s, summary=scalar(tag, v)) for t, s, v in points]
    opening = [
        Event(wall_time=start, file_version="brain.Event:2"),
        Event(wall_time=start, step=resumed_at + 1, file_version="brain.Event:2"),
        Event(wall_time=start, step=resumed_at + 1, session_log={"status": SessionLog.START}),
    ]
    logged = logged if path.exists() else opening + logged
    with open(path, "ab") as file:
        for event in logged:
            RecordWriter(file).write(event.SerializeToString())


def make_run(seed, score, code="a", script="ppo.py", ranks=1, files=(), result=None, **settings):
    """Its return rises evenly, to `score` at step 1,000 and minute 10."""
    run = Path("runs", f"{len(list(Path().glob('runs/*'))):02}")
    run.mkdir(parents=True)
    config = dict(env_id="A", exp_name="ppo", seed=seed, gamma=0.99, run_dir=str(run)) | settings
    result = dict(steps=1000, finished=True, eval_return_mean=score) | (result or {})
    calls = [
        dict(script=script, script_sha256=64 * x, ranks=ranks, files=dict(files)) for x in code
    ]
    for name, content in dict(config=config, result=result, run={"invocations": calls}).items():
        (run / f"{name}.json").write_text(json.dumps(content))
    points = [(60 * i, 100 * i, score * i / 10) for i in range(1, 11)]
    write_events(run / "events.out.tfevents.1", 0, points)
    return run


def labels(plainrl, *flags):
    return [row[0] for row in table_rows(plainrl("report", "runs", *flags))]


def test_a_table_has_the_figures_that_can_be_worked_by_hand(plainrl):
    for seed, score in enumerate([10, 20, 30, 40, 400]):
        make_run(seed, score, gamma=0.9, num_threads=seed)
        make_run(seed, 20 + seed)
    output = plainrl("report", "runs", "--baseline", "gamma=.99", "--reach", 25)
    baseline, idea = table_rows(output)
    assert baseline[:4] == ["ppo gamma=0.99", "5", "1,000", "22.0 ± 1.6"]
    assert baseline[5:8] == ["never (0 of 5)", "never", "baseline"]
    assert idea[3] == "100.0 ± 168.1" and idea[4].startswith("30.0 [")
    assert idea[5:7] == ["833 (3 of 5)", "8.33"]  # the median run ends at 30
    assert idea[7].startswith("0.62 [") and idea[7].endswith("] no clear difference")  # 15.5 of 25
    assert "few seeds" not in output

    shutil.rmtree("runs/00")
    assert "(*) Too few seeds to tell" in plainrl("report", "runs")


def test_tasks_are_normalised_and_aggregated(plainrl):
    for seed in (1, 2, 3):
        make_run(seed, 10 + seed)
        make_run(seed, 200, env_id="B")
        make_run(seed, 15 + seed, exp_name="idea", gamma=0.9)
        make_run(seed, 300 + seed, exp_name="idea", env_id="B")
    Path("scales.json").write_text('{"A": [10, 20], "B": [100, 300]}', encoding="utf-16")
    command = "report", "runs", "--normalize", "scales.json", "--baseline", "ppo"
    assert "Not aggregated: idea gamma=0.9 has no score on B" in plainrl(*command)
    *_, baseline, idea = table_rows(plainrl(*command, "--label", "idea", "Ours"))
    assert [cell.split()[0] for cell in baseline] == ["ppo", "6", "0.350", "0.375", "baseline"]
    assert [cell.split()[0] for cell in idea] == ["Ours", "6", "0.855", "0.879", "1.00"]
    assert idea[-1].endswith("better")


def test_labels_say_what_differs_whichever_run_comes_first(plainrl):
    make_run(1, 0, gamma=0.9)
    make_run(1, 0)
    make_run(1, 0, code="b", script="idea.py", exp_name="idea", own_setting=1)
    assert labels(plainrl) == ["ppo gamma=0.9", "ppo gamma=0.99", "idea gamma=0.99"]
    shutil.rmtree("runs")
    make_run(1, 0)
    make_run(2, 0, code="aa", script="script.py", device="cuda")
    make_run(1, 0, code="b")
    make_run(3, 0, code="ab")
    make_run(1, 0, code="c", script="copy.py")
    codes = "code=aaaaaaaa", "code=bbbbbbbb", "code=aaaaaaaa+bbbbbbbb", "script=copy.py"
    assert labels(plainrl) == [f"ppo {code}" for code in codes]
    shutil.rmtree("runs")
    make_run(1, 0)
    make_run(1, 0, ranks=4)
    assert labels(plainrl) == ["ppo ranks=1", "ppo ranks=4"]
    shutil.rmtree("runs")
    for level, content in (("rooms", "1"), ("my.txt", "2"), ("my.txt", "3")):
        make_run(1, 0, level=level, files={"level": content})
    edited = [f"ppo level=my.txt content(my.txt)={content}" for content in "23"]
    assert labels(plainrl) == ["ppo level=rooms", *edited]


def test_an_ablation_is_labelled_by_what_each_group_changes(plainrl):
    for changed in "-wxyz":
        make_run(1, 0, **{name: name != changed for name in "wxyz"})
    assert labels(plainrl) == ["ppo", *(f"ppo {name}=False" for name in "wxyz")]
    assert "does not say otherwise: w=True x=True y=True z=True" in plainrl.stdout


def test_unfinished_duplicate_and_unreadable_runs_are_listed_and_not_counted(plainrl):
    make_run(1, 99, result={"eval_episodes": 2})
    good = make_run(1, 1, result={"eval_episodes": 30})
    make_run(2, 3)
    make_run(3, 99, result={"finished": False})
    (make_run(4, 99) / "result.json").unlink()
    write_events(make_run(5, 99) / "events.out.tfevents.2", 0, [(1, 1500, 1)], "charts/SPS", 1000)
    (make_run(6, 99) / "result.json").write_text('{"steps": ')
    (make_run(7, 99) / "config.json").write_text("{}")
    (make_run(8, 99) / "run.json").write_text("[" * 100_000)
    garbage = struct.pack("<Q", 3) + 11 * b"\xff"
    (make_run(9, 99) / "events.out.tfevents.1").write_bytes(garbage)
    Path("runs/loop").symlink_to(Path("runs").absolute())

    output = plainrl("report", "runs", good)
    ((*_, each_seed),) = table_rows(output)
    assert each_seed == "1, 3"
    reasons = sorted(line.split()[1:3] for line in output.splitlines() if line.startswith("- "))
    expected = {0: "a"} | dict.fromkeys([3, 4, 5], "unfinished")
    expected |= dict.fromkeys([6, 7, 8, 9], "unreadable:")
    assert reasons == [[f"runs/0{i}:", reason] for i, reason in expected.items()]
    assert labels(plainrl, "--unfinished") == ["ppo", "ppo unfinished"]


def test_runs_of_the_first_release_are_read_as_tensorboard_reads_them(plainrl):
    for script in SCRIPTS:
        with zipfile.ZipFile(ROOT / f"tests/fixtures/format_1/{script}.zip") as archive:
            archive.extractall(run := Path("runs", script.name))
        theirs = events(run)
        for tag, ours in read_scalars(run, theirs.Tags()["scalars"]).items():
            assert ours[:, ::2].tolist() == [[e.step, e.value] for e in theirs.Scalars(tag)]
        assert RETURN in read_scalars(run, [RETURN])
    assert sorted(label.split()[0] for label in labels(plainrl)) == sorted(map(str, SCRIPTS))


@pytest.mark.parametrize(
    ("steps", "seconds", "episodes", "finished"),
    [
        (100, 61, 5, True),
        (50, 61, 5, False),
        (50, 9, 0, False),
        (50, 9, 5, True),
        (100, 9, 0, False),
    ],
    ids=["at the end", "out of time", "a signal", "solved early", "killed in evaluation"],
)
def test_whether_a_run_of_the_first_release_finished(steps, seconds, episodes, finished):
    config = dict(total_timesteps=100, max_minutes=1, eval_episodes=5)
    result = dict(steps=steps, seconds=seconds, eval_episodes=episodes)
    assert is_finished(config, result) == finished


def test_a_curve_leaves_out_pauses_and_what_a_resume_took_back(plainrl):
    run = make_run(1, 0)
    first, second = run / "events.out.tfevents.1", run / "events.out.tfevents.2"
    first.unlink()
    write_events(first, 1000, [(1060, 491, 1), (1120, 499, 3), (1500, 900, 99)])
    follower = Follower(run)
    assert follower.step() == 900
    write_events(second, 9000, [(9060, 1000, 7), (9060, 1000, np.nan)], resumed_at=500)
    assert read_directory(run).curve.tolist() == [[495, 1.5, 2], [1000, 3, 7]]
    rounds = [(9100, 400, 1000), (9100, 700, 1000), (9100, 1000, 2200), (9100, 1001, 5)]
    write_events(second, 9000, rounds, "swarm/steps")
    second.write_bytes(second.read_bytes()[:-9])  # as a kill leaves it
    assert read_directory(run).curve[:, 0].tolist() == [1182, 1198, 2200]
    assert follower.step() == 1000


def test_the_csv_has_a_row_for_each_run_and_keeps_names_as_text(plainrl):
    names = "=SUM(A1)", "-2+3", "@me", "1e-4", "3-4", 'café, "au" | lait', "3layers"
    for name in names:
        make_run(7, -1.5, exp_name=name, sizes=[64, 64])
    assert r'café, "au" \| lait' in plainrl("report", "runs", "--csv", "new/runs.csv")
    with open("new/runs.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["exp_name"] for row in rows] == [f"'{x}" for x in names[:5]] + [*names[5:]]
    first = [rows[0][key] for key in ("run_dir", "seed", "eval_return_mean", "sizes")]
    assert first == ["runs/00", "7", "-1.5", "[64, 64]"]


def test_the_figure_has_each_group_s_mean_and_interval(plainrl):
    for seed, score in enumerate([10, 20, 60]):
        run = make_run(seed, score, exp_name=r"_costs $\x$")
        write_events(run / "events.out.tfevents.1", 0, [(600, 1000, seed)], "losses/mine")
    groups, _ = form_groups(read_runs([Path("runs")])[0])
    (axes,) = figure.draw(groups, "minutes", RETURN, {"A": {"human": 70}}).axes
    assert [line.get_xydata()[-1].tolist() for line in axes.lines] == [[10, 30], [1, 70]]
    corners = axes.collections[0].get_paths()[0].vertices
    assert set(corners[corners[:, 0] == 10, 1]) == {10, 60}

    plainrl("report", "runs", "--plot", "a.svg", "--tag", "losses/mine")
    assert "losses/mine" in (svg := Path("a.svg").read_text()) and r"_costs $\x$ (3" in svg
    plainrl("report", "runs", "--plot", "a.pdf")
    assert b"/CIDFontType2" in Path("a.pdf").read_bytes()  # TrueType, as publishers ask
    plainrl("report", "runs", "--plot", "a.png")
    red, _, blue, _ = imageio.imread("a.png").astype(int).T
    assert (blue > red + 80).sum() > 1000  # the line


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("missing", "missing does not exist"),
        ("bad.json", "must hold a JSON list"),
        ("runs --baseline ppo", "one of 'ppo gamma=0.9', 'ppo gamma=0.99'"),
        ("runs --baseline dqn", "one of"),
        ("runs --label gamma=0.9 x --label gamma=0.99 x", "two groups on A"),
        ("runs --score eval", "eval_return_mean, "),
        ("runs --tag loss --plot a.png", RETURN),
        ("runs --reach high", "--reach"),
        ("runs --reach B=1", "the tasks are A"),
        ("runs --plot a.txt", ".pdf"),
        ("runs --csv runs/00/result.json", "--csv"),
        ("runs --normalize bad.json", '"A": [low, high]'),
        ("runs --marks bad.json", "numbers by name"),
        ("runs --marks idea.py", "as JSON"),
    ],
)
def test_a_mistake_gets_one_line(plainrl, words, saying):
    make_run(1, 0, gamma=0.9)
    make_run(1, 0)
    Path("bad.json").write_text('{"A": [1, 1]}')
    plainrl.refuses("report", *words.split(), saying=saying)


@pytest.mark.parametrize(
    ("words", "module", "extra"),
    [
        ("report runs --plot a.png", "matplotlib", "plot"),
        ("tune idea.py", "optuna", "tune"),
        ("sweep idea.py --slurm", "submitit", "slurm"),
        ("export runs", "onnxscript", "export"),
    ],
)
def test_a_missing_extra_gives_its_install_command(plainrl, monkeypatch, words, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    plainrl.refuses(*words.split(), saying=f'pip install ".[{extra}]"')
    assert f'\n{extra} = ["' in (ROOT / "pyproject.toml").read_text()
