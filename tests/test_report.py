"""`plainrl report`, on run directories that are written here and on those of the first release."""

import csv
import json
import shutil
import struct
import sys
import time
import zipfile
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import scalar

from benchmarks import record
from plainrl.records.events import Follower, read_scalars
from plainrl.records.runs import RETURN, Run, read_directory, read_runs
from plainrl.report import figure
from plainrl.report.groups import form_groups, label_groups
from tests.command import table_rows
from tests.scripts import ROOT, events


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


def make_run(seed, score, code="a", calls=(), result=None, recorded=None, **settings):
    """Its return rises evenly, to `score` at step 1,000 and minute 10.

    Each letter of `code` is an invocation, and so is each of `calls`, which has what differed then.
    """
    run = Path("runs", f"{len(list(Path().glob('runs/*'))):02}")
    run.mkdir(parents=True)
    config = dict(env_id="A", exp_name="ppo", seed=seed, gamma=0.99, run_dir=str(run)) | settings
    config["format_version"] = 4
    result = dict(steps=1000, finished=True, eval_return_mean=score) | (result or {})
    usual = dict(script="ppo.py", script_sha256=64 * code[0], ranks=1) | (recorded or {})
    earlier = [usual | call | {"settings": config | call.get("settings", {})} for call in calls]
    calls = [*earlier, *(usual | {"script_sha256": 64 * x} for x in code)]
    calls = [call | {"first_step": 500 * i} for i, call in enumerate(calls)]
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
    make_run(1, 0, code="b", recorded={"script": "idea.py"}, exp_name="idea", own_setting=1)
    assert labels(plainrl) == ["ppo gamma=0.9", "ppo gamma=0.99", "idea gamma=0.99"]
    shutil.rmtree("runs")
    make_run(1, 0)
    make_run(2, 0, code="aa", recorded={"script": "script.py"}, device="cuda")
    make_run(1, 0, code="b")
    make_run(3, 0, code="ab")
    make_run(1, 0, code="c", recorded={"script": "copy.py"})
    codes = "code=aaaaaaaa", "code=bbbbbbbb", "code=aaaaaaaa+bbbbbbbb@500", "script=copy.py"
    assert labels(plainrl) == [f"ppo {code}" for code in codes]
    shutil.rmtree("runs")
    make_run(1, 0)
    make_run(1, 0, recorded={"ranks": 4})
    assert labels(plainrl) == ["ppo ranks=1", "ppo ranks=4"]
    shutil.rmtree("runs")
    for level, content in (("rooms", "1"), ("my.txt", "2"), ("my.txt", "3")):
        make_run(1, 0, level=level, recorded={"files": {"level": content}})
    edited = [f"ppo level=my.txt content(my.txt)={content}" for content in "23"]
    assert labels(plainrl) == ["ppo level=rooms", *edited]


def test_a_run_is_what_made_it(plainrl):
    make_run(1, 10, recorded={"code": {"game": "1"}})
    make_run(2, 10, recorded={"code": {"game": "1", "notes": "9"}})
    make_run(1, 1000, recorded={"code": {"game": "2"}})
    rows = table_rows(plainrl("report", "runs"))
    assert [row[:4:3] for row in rows] == [
        ["ppo code(game)=1", "10.0 ± 0.0"],
        ["ppo code(game)=2", "1000.0"],
    ]
    shutil.rmtree("runs")
    for sha in "12":  # as after an upgrade
        make_run(1, 0, recorded={"code": dict.fromkeys("abcd", sha)})
    assert [label[:-8] for label in labels(plainrl)] == ["ppo modules="] * 2
    shutil.rmtree("runs")
    for second in "12":  # keywords that name two files
        make_run(1, 0, env_kwargs={}, recorded={"files": {"env_kwargs": f"{64 * 'a'} {second}"}})
    assert labels(plainrl) == [f"ppo content(env_kwargs)=aaaaaaaa-{x}" for x in "12"]


@pytest.mark.parametrize(
    ("before", "word"),
    [
        ({"settings": {"gamma": 0.9}}, "gamma=0.9+0.99@500"),
        ({"settings": {"env_kwargs": {"flip": 1}}}, 'env_kwargs={"flip":1}+{}@500'),
        ({"settings": {"env_id": "B"}}, "#2"),
        ({"files": {"level": "0"}}, "content(my.txt)=0+1@500"),
        ({"code": {"game": "0"}}, "code(game)=0+1@500"),
        ({"ranks": 2}, "ranks=2+1@500"),
        ({"settings": {"max_minutes": 1, "num_threads": 7, "device": "cuda"}}, None),
        ({"settings": {"async_envs": True}}, None),
        ({"files": {"level": "1", "init_from": "1"}}, None),
    ],
)
def test_a_resume_that_changed_what_matters_is_a_group_of_its_own(plainrl, before, word):
    made_of = {"code": {"game": "1"}, "files": {"level": "1", "init_from": "1"}}
    settings = dict(env_kwargs={}, level="my.txt", init_from="old")
    make_run(1, 0, recorded=made_of, **settings)
    made_of["files"]["init_from"] = "2"  # its source has trained on since
    first = before | {"files": before.get("files", {"level": "1"}) | {"init_from": "1"}}
    resumed = make_run(2, 0, calls=[first], recorded=made_of, **settings)
    found = labels(plainrl)
    assert found[1:] == ([f"ppo {word}"] if word else [])
    Path("kept.json").write_text(json.dumps([record.describe(resumed)]))
    assert f"a duplicate of {resumed}" in plainrl("report", "runs", "kept.json")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"env_wrappers": ["mine:with_bonus"]}, "env_wrappers"),
        ({"env_kwargs": {"easy": True}}, "env_kwargs"),
        ({"clean_reward": 5}, "clean_reward"),
        ({"eval_max_steps": 50}, "eval_max_steps"),
        ({"recorded": {"code": {"game": "2"}}}, "code(game)"),
        ({"recorded": {"files": {"level": "2"}}}, "content(level)"),
        ({"recorded": {"spaces": "wider"}}, "spaces(A)"),
    ],
)
def test_environments_that_differ_get_no_verdict_unless_the_user_asks(plainrl, change, name):
    usual = {"code": {"game": "1"}, "files": {"level": "1"}, "spaces": "narrow"}
    for seed in range(4):
        make_run(seed, seed, recorded=usual)
        make_run(seed, 10 + seed, exp_name="bonus", **{"recorded": usual} | change)
        make_run(seed, 10 + seed, exp_name="idea", gamma=0.9, env_kwargs={}, recorded=usual)
    Path("scales.json").write_text('{"A": [0, 1]}')
    command = "report", "runs", "--baseline", "ppo", "--normalize", "scales.json"
    _, bonus, idea, _, all_tasks, _ = table_rows(plainrl(*command))
    assert bonus[5] == all_tasks[4] == f"no verdict: {name} differs (see --comparable)"
    assert idea[5].endswith("better")
    assert table_rows(plainrl(*command, "--comparable"))[1][5].endswith("better")


def test_a_change_of_ranks_or_precision_is_always_remarked(plainrl):
    for seed in (1, 2):
        before = {"ranks": 2, "precision": "bfloat16"}
        make_run(seed, 0, calls=[before], recorded={"precision": "float32"}, precision="auto")
    assert labels(plainrl) == ["ppo ranks=2+1@500 precision=bfloat16+float32@500"]
    shutil.rmtree("runs")
    for seed, used in enumerate(["float32", "bfloat16", "float32"]):
        make_run(seed, 0, recorded={"precision": used}, precision="auto", async_envs=seed == 2)
    assert labels(plainrl) == ["ppo precision=float32", "ppo precision=bfloat16"]


def test_replaced_functions_and_the_way_to_evaluate_set_a_run_apart(plainrl):
    for seed, replaced in enumerate([{}, {"ppo_loss": "1" * 64}, {"ppo_loss": "2" * 64}, {}]):
        make_run(seed, 0, recorded={"replaced": replaced})
    edits = [f"ppo replaced=ppo_loss:{8 * sha}" for sha in "12"]
    assert labels(plainrl, "--baseline", "ppo") == ["ppo", *edits]
    shutil.rmtree("runs")
    make_run(1, 0, eval_actions="sampled")
    make_run(2, 0, eval_actions="likeliest")
    assert labels(plainrl) == ["ppo eval_actions=sampled", "ppo eval_actions=likeliest"]


@pytest.mark.parametrize("key", ["is_success", "info/is_success"])
def test_a_number_from_the_info_can_be_the_score(plainrl, key):
    make_run(1, 7, result={"info/is_success": 0.25})
    assert table_rows(plainrl("report", "runs", "--score", key))[0][-1] == "0.25"


def private(n):
    login = {"user": f"hunter{n}", "retries": 3}
    return dict(api_keys=[f"hunter{n}"], login=login, jwt=f"hunter{n}", odbc=f"Pwd=hunter{n};")


@pytest.mark.parametrize("setting", ["env_kwargs", "practice_kwargs"])
def test_free_text_tells_groups_apart_and_is_shown_only_if_asked_for(plainrl, setting):
    for n in (1, 2):
        before = {"settings": {setting: private(0)}}
        make_run(1, n, calls=[before], level=f"floor{n}", **{setting: private(n)})
    make_run(1, 3, calls=[before], level="floor2", **{setting: private(3)})
    command = "report", "runs", "--csv", "a.csv", "--plot", "a.svg", "--latex", "a.tex"

    def outputs(*flags):
        files = (Path(f"a.{kind}") for kind in ("csv", "svg", "tex"))
        return plainrl(*command, *flags), *(file.read_text() for file in files)

    for text in outputs():
        assert "jwt" in text and "floor2" in text and "hunter" not in text and "Pwd" not in text
    assert [label.split()[-1] for label in labels(plainrl)] == [
        f"text({setting})={n}" for n in "123"
    ]
    for words in (f"text({setting})=3", "hunter3"):
        first, *_ = table_rows(plainrl("report", "runs", "--baseline", words))
        assert first[-2:] == ["baseline", "3"]
    assert all("hunter3" in text for text in outputs("--show-text"))


def two_tasks():
    """Normalised, ppo scores 0.1 to 0.4 on A and 0.5 on B, and idea 0.6 to 0.9 and 1."""
    for seed in range(1, 5):
        make_run(seed, seed)
        make_run(seed, 5 + seed, exp_name="idea")
    make_run(1, 100, env_id="B")
    make_run(1, 200, env_id="B", exp_name="idea")
    Path("scales.json").write_text('{"A": [0, 10], "B": [0, 200], "unused": null}')
    return "report", "runs", "--normalize", "scales.json"


def test_a_task_with_one_seed_is_aggregated_and_tested(plainrl):
    *_, idea = table_rows(plainrl(*two_tasks(), "--baseline", "ppo", "--plot", "a.svg"))
    assert idea[2:] == ["0.875 *", "0.800 *", "1.00 * better"]  # 2 of 140 deals are so lopsided
    assert "Performance profile" in Path("a.svg").read_text()


def test_the_figure_has_the_aggregate_iqm_and_the_performance_profiles(plainrl):
    two_tasks()
    for seed in (2, 3):
        make_run(seed, 100, env_id="B")
    make_run(1, 99, exp_name="only_on_a")
    groups, scales = form_groups(read_runs([Path("runs")])[0])[0], {"A": [0, 10], "B": [0, 200]}
    panels = {x.get_title(): x for x in figure.draw(groups, ["steps"], RETURN, {}, scales).axes}
    ppo, idea = (line.get_xydata() for line in panels["All tasks"].lines)
    assert ppo[-1] == pytest.approx([1000, np.mean([0.2, 0.3, 0.4, 0.5, 0.5])])
    assert idea[0] == pytest.approx([100, 0.08])
    ppo, idea = (line.get_xydata().T for line in panels["Performance profile"].lines)
    levels = [0, 0.25, 0.45, 0.55, 0.95]
    assert np.interp(levels, *ppo).tolist() == [1, 0.75, 0.5, 0, 0]
    assert np.interp(levels, *idea).tolist() == [1, 1, 1, 1, 0.5]
    panels = figure.draw(groups, ["steps"], "losses/entropy", {}, scales).axes
    assert "All tasks" not in [axes.get_title() for axes in panels]  # the scales are of returns


def test_latex_tables_have_the_same_figures_and_escape_names(plainrl):
    command = *two_tasks(), "--latex", "new/a.tex", "--label", "idea", r"[5%] a_b & \x{$}|#"
    plainrl(*command)
    lines = [" ".join(line.split()) for line in Path("new/a.tex").read_text().splitlines()]
    assert lines.count(r"\begin{tabular}{llllll}") == 2 and "% A: eval_return_mean" in lines
    name = r"{}[5\%] a\_b \& \textbackslash{}x\{\$\}\textbar{}\#"
    assert rf"{name} & 5 & 0.875 * & 0.800 * \\" in lines
    assert any(line.startswith(rf"{name} & 4 & 1,000 & 7.5 $\pm$ 1.3 & ") for line in lines)


def test_a_run_with_no_curve_is_not_said_never_to_reach_a_score(plainrl):
    make_run(1, 10)
    for seed, name in enumerate(["ppo", "ppo", "blank"], 2):
        (make_run(seed, 10, exp_name=name) / "events.out.tfevents.1").unlink()
    some, none = table_rows(plainrl("report", "runs", "--reach", 5))
    assert some[5:7] == ["500 (1 of 1; 2 with no curve)", "5"] and none[5:7] == ["no curve"] * 2
    assert "runs/03: its curve" in plainrl.stdout


def test_marks_for_a_mistyped_task_are_refused(plainrl):
    make_run(1, 0, env_id="Hopper-v5")
    command = "report", "runs", "--plot", "a.svg", "--marks", "marks.json"
    Path("marks.json").write_text('{"hop": {"human": 1}}')
    plainrl.refuses(*command, saying='marks for "hop", but the runs are of "Hopper-v5"')
    make_run(1, 0, env_id="Ant-v5")
    Path("marks.json").write_text('{"Ant-v5": {"human": 1}, "Hoper-v5": {"human": 1}}')
    plainrl.refuses(*command, saying='"Hoper-v5"')
    Path("marks.json").write_text('{"Ant-v5": {"human": 1}, "Pong": {"human": 1}}')
    assert "the marks for Pong, which have no runs" in plainrl(*command)


@pytest.mark.parametrize(
    "curve",
    [
        {"scores": [1]},
        {"steps": [1], "minutes": [1]},
        {"step": [1], "scores": [1]},
        {"steps": [1, 2], "scores": [1]},
        {"steps": [], "scores": []},
        {"steps": ["1M"], "scores": [1]},
        {"steps": 1, "scores": 1},
    ],
)
def test_a_faulty_curve_among_the_marks_is_refused(plainrl, curve):
    make_run(1, 0)
    Path("marks.json").write_text(json.dumps({"A": {"paper": curve}}))
    plainrl.refuses("report", "runs", "--plot", "a.svg", "--marks", "marks.json", saying="curves")


def test_a_published_curve_is_drawn_on_each_clock_that_it_has(plainrl):
    make_run(1, 0), make_run(1, 0, env_id="B")
    curve = {"steps": [0, 900], "scores": [1, 7]}
    marks = {"A": {"paper": curve | {"minutes": [0, 3]}}, "B": {"paper": curve}}
    Path("marks.json").write_text(json.dumps(marks))
    plainrl("report", "runs", "--plot", "a.svg", "--marks", "marks.json", "--x", "both")
    groups = form_groups(read_runs([Path("runs")], RETURN)[0])[0]
    panels = figure.draw(groups, ["steps", "minutes"], RETURN, marks).axes
    drawn = {
        (axes.get_title(), axes.get_xlabel()): [x.get_xydata().tolist() for x in axes.lines[1:]]
        for axes in panels
    }
    assert drawn == {
        ("A", "steps"): [[[0, 1], [900, 7]]],
        ("A", "minutes"): [[[0, 1], [3, 7]]],
        ("B", "steps"): [[[0, 1], [900, 7]]],
        ("B", "minutes"): [],
    }


def test_ten_times_the_groups_take_far_less_than_a_hundred_times_as_long():
    def seconds(count):
        config = dict(env_id="A", exp_name="ppo", seed=1)
        runs = [Run("", config | {"x": x}, {}, [], np.empty((0, 3)), True) for x in range(count)]
        start = time.process_time()
        label_groups(form_groups(runs)[0])
        return time.process_time() - start

    assert min(seconds(3000) for _ in range(2)) < 35 * seconds(300)


@pytest.mark.parametrize("name", ["dqn_switches", "learning_to_run", "ppo_atari"])
def test_the_project_s_records_are_read(plainrl, name):
    path = ROOT / f"benchmarks/results/{name}.json"
    rows = table_rows(plainrl("report", path, "--unfinished"))
    assert sum(int(row[1]) for row in rows) == len(json.loads(path.read_bytes()))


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
    stored = sorted(ROOT.glob("tests/fixtures/format_1/*.zip"))
    assert len(stored) == 5
    for path in stored:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(run := Path("runs", path.stem))
        theirs = events(run)
        for tag, ours in read_scalars(run, theirs.Tags()["scalars"]).items():
            assert ours[:, ::2].tolist() == [[e.step, e.value] for e in theirs.Scalars(tag)]
        assert RETURN in read_scalars(run, [RETURN])
    assert sorted(label.split()[0] for label in labels(plainrl)) == [path.stem for path in stored]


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
def test_whether_a_run_of_the_first_release_finished(tmp_path, steps, seconds, episodes, finished):
    config = dict(total_timesteps=100, max_minutes=1, eval_episodes=5)
    result = dict(steps=steps, seconds=seconds, eval_episodes=episodes)
    record = dict(config=config | dict(env_id="A", exp_name="ppo", seed=1), result=result, curve=[])
    (tmp_path / "old.json").write_text(json.dumps([record]))
    (run,), _ = read_runs([tmp_path / "old.json"])
    assert run.finished == finished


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
    (axes,) = figure.draw(groups, ["minutes"], RETURN, {"A": {"human": 70}}).axes
    assert [line.get_xydata()[-1].tolist() for line in axes.lines] == [[10, 30], [1, 70]]
    corners = axes.collections[0].get_paths()[0].vertices
    assert set(corners[corners[:, 0] == 10, 1]) == {10, 60}

    plainrl("report", "runs", "--plot", "a.svg", "--tag", "losses/mine")
    assert "losses/mine" in (svg := Path("a.svg").read_text()) and r"_costs $\x$ (3" in svg
    assert "Mean over seeds, with its 95% bootstrap interval" in svg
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
        ("runs --latex runs/00/result.json", ".tex"),
        ("runs --normalize bad.json", '"A": [low, high]'),
        ("runs --marks bad.json", "--marks needs --plot"),
        ("runs --tag eval/checkpoints --reach 1", "plainrl evaluate"),
        ("runs --plot a.png --marks bad.json", "numbers by name"),
        ("runs --plot a.png --marks idea.py", "as JSON"),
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
