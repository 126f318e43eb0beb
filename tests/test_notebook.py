"""notebook.ipynb, and what a notebook needs of the scripts."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.command import table_rows
from tests.scripts import DQN, ROOT, Process

NOTEBOOK = ROOT / "notebook.ipynb"


def execute(notebook, folder, monkeypatch):
    """Returns all that the cells showed."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(folder / ".ipython"))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_the_notebook_is_valid_and_holds_no_output():
    notebook = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_the_notebook_runs_from_top_to_bottom_in_a_clone(tmp_path, monkeypatch):
    others = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "tests", "build")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=others)
    # pip works out what to install, but leaves this environment as it is. It reads 0 as "skip".
    pip = dict(DRY_RUN="1", NO_INDEX="1", NO_BUILD_ISOLATION="0", REPORT=str(tmp_path / "pip.json"))
    for name, value in pip.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    outputs = execute(nbformat.read(NOTEBOOK, 4), clone, monkeypatch)

    printed = "".join(output.get("text", "") for output in outputs).replace("\r\n", "\n")
    shown = [output["data"] for output in outputs if "data" in output]
    installed = json.loads((tmp_path / "pip.json").read_bytes())["install"]
    assert [package["metadata"]["name"] for package in installed] == ["plainrl"]
    assert "error:" not in printed.lower() and "Traceback" not in printed, printed
    assert sum("<video" in data.get("text/html", "") for data in shown) == 1
    assert sum("image/png" in data for data in shown) == 2
    assert "my_idea.py: 12 passed\n" in printed
    assert "nn.ReLU()" in (clone / "my_idea.py").read_text()
    assert {"ppo_vector", "my_idea"} <= {row[0] for row in table_rows(printed)}


CELLS = [
    """
import signal
import dqn_factory
from dqn_factory import Args, train
small = dict(env_id="CartPole-v1", total_timesteps=64, learning_starts=8, eval_episodes=1)
train(Args(**small, log_dir="runs"))
""",
    """
def epsilon_at(step, args):
    if step == 32 and args.seed == 3:
        signal.raise_signal(signal.SIGINT)  # as the notebook's stop button does
    return 0.5
dqn_factory.epsilon_at = epsilon_at
train(Args(**small, log_dir="runs", seed=2))
""",
    """
import contextlib, io
with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.suppress(SystemExit):
    train(Args(**small, log_dir="stopped", seed=3))
result = eval(said.getvalue().split("stopped at step 33; go on with: ")[1])
assert result["finished"] and result["steps"] == 64
""",
]


@pytest.mark.slow
def test_the_resume_hint_works_and_a_function_from_a_cell_makes_another_group(
    tmp_path, monkeypatch, plainrl
):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in CELLS])
    execute(notebook, tmp_path, monkeypatch)
    original, changed = sorted(row[0] for row in table_rows(plainrl("report", "runs")))
    assert "epsilon_at" in changed and "epsilon_at" not in original


TWO_RUNS = """
import os, random, signal, sys, threading
import numpy as np, torch
import {name} as script

def state():
    return dict(
        environment=dict(os.environ),
        directory=os.getcwd(),
        # hivemind keeps an idle thread of its own, which it gives no way to end.
        threads={{x for x in threading.enumerate() if not x.name.startswith("hivemind.")}},
        torch_threads=torch.get_num_threads(),
        handlers=[signal.getsignal(number) for number in signal.Signals],
        hooks=(sys.excepthook, sys.stdout, sys.stderr),
        python_generator=random.getstate(),
        numpy_generator=repr(np.random.get_state()[1:]) + str(np.random.get_state()[1].sum()),
        torch_generator=torch.get_rng_state().tolist(),
    )

# A first run imports libraries, some of which set variables or start a thread, once.
args, first = script.parse_args(), state()
script.train(args)
assert os.environ.get("CUDA_VISIBLE_DEVICES") == first["environment"].get("CUDA_VISIBLE_DEVICES")
os.environ.clear()
os.environ.update(first["environment"])
for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1:
    signal.signal(number, lambda *_: None)
random.seed(), np.random.seed(), torch.seed(), torch.set_num_threads(3)

before = state()
script.train(args)
print([name for name, value in state().items() if value != before[name]])
"""


def test_nothing_that_a_run_does_outlasts_it(script, tmp_path):
    program = tmp_path / "cells.py"
    program.write_text(TWO_RUNS.format(name=script.name))
    process = Process(program, *script.flags(), cwd=tmp_path).wait()
    assert process.stdout == "[]\n", process.stderr


def test_tensorflow_is_never_imported(tmp_path):
    """On Colab it is installed, and beside triton it ends in a segmentation fault."""
    (tmp_path / "tensorflow").mkdir()
    (tmp_path / "tensorflow/__init__.py").write_text("import os; os._exit(139)")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    def status(*words):
        return subprocess.run([sys.executable, *map(str, words)], cwd=tmp_path, env=env).returncode

    assert status("-c", "from tensorboard.compat import tf; tf.io") == 139  # the stand-in works
    assert status(ROOT / "dqn_factory.py", *DQN.flags()) == 0
    assert status("-m", "plainrl", "report", "runs") == 0
