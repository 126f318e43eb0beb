"""The scripts under contract, and how the tests run them and read their output."""

import importlib
import importlib.util
import io
import json
import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[1]
FOREVER = 10**9
PREAMBLE = r"device |notice: |run directory: |$|.*\d+/\d+ \["  # what may precede a refusal
NO_STEP = "--total-timesteps", FOREVER, "--max-minutes", 1e-12, "--device", "cpu"  # load, then save


@dataclass(frozen=True)
class Script:
    name: str
    kind: str  # of the games in tests/games.py
    tiny: str  # flags for a run that updates at least every 16 steps
    storage: str  # the flag that sizes its buffer
    edition: object = None  # the module of an edited copy

    def __str__(self):
        return self.name

    @property
    def module(self):
        return self.edition or importlib.import_module(self.name)

    def game(self, name):
        return f"tests.games:{name}{self.kind}-v0"

    def flags(self, game="Counter", steps=64):
        shared = ["--env-id", self.game(game), "--total-timesteps", steps, "--eval-episodes", 2]
        return [*self.tiny.split(), *shared, "--device", "cpu", "--num-threads", 1]

    def start(self, *flags, **options):
        path = self.edition.__file__ if self.edition else ROOT / f"{self.name}.py"
        return Process(path, *flags, **options)

    def run(self, *flags, **options):
        """Its command line: in this process, which is faster, unless it needs one of its own."""
        if "hivemind" in self.name or options.keys() - {"cwd"}:
            return self.start(*flags, **options).wait()
        return Call(self.module, *flags, **options)

    def train(self, directory, *flags, game="Counter", steps=64, **options):
        return self.run(*self.flags(game, steps), "--run-dir", directory, *flags, **options)

    def edited(self, folder, code):
        """A program that runs `code` on the module, as `script`, and then its command line."""
        path = Path(folder, "edited.py")
        path.write_text(f"import {self.name} as script\n{textwrap.dedent(code)}\nscript.main()\n")
        return path

    def copy(self, folder, *edits):
        """The script as a user would edit it: each (old, new) acts once, above the footer."""
        source = (ROOT / f"{self.name}.py").read_text()
        top, line, footer = source.partition("# ---- The algorithm ends here")
        for old, new in edits:
            assert old in top, old
            top = top.replace(old, new, 1)
        path = Path(tempfile.mkdtemp(dir=folder), "my_idea.py")
        path.write_text(top + line + footer)
        spec = importlib.util.spec_from_file_location(f"my_idea_{path.parent.name}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return replace(self, edition=module)

    def train_here(self, directory, *flags, game="Counter", steps=64):
        """`train`, in this process, so that a test can patch the module."""
        place = "--resume" if Path(directory, "checkpoint.pt").exists() else "--run-dir"
        return self.module.train(self.args(*self.flags(game, steps), place, directory, *flags))

    def args(self, *flags):
        return self.module.parse_args([str(flag) for flag in flags])


ROLLOUT = "--num-envs 2 --num-steps 8 --update-epochs 1"
SWARM = "--target-batch-size 16"
REPLAY = "--batch-size 8 --buffer-size 100 --learning-starts 8 --log-frequency 16"
SOFT = "--actor-sizes 16 --critic-sizes 16 --num-envs 2"
STEADY = "--final-gamma None --final-target-entropy None"
PLAIN = "--trunk-sizes 16 --exploration-fraction 1 --no-anneal-lr"

# A script joins the contract tests with a line here.
SCRIPTS = [
    PPO := Script("ppo_atari", "Image", f"{ROLLOUT} --num-minibatches 2", "--num-steps"),
    HIVE := Script("ppo_atari_hivemind", "Image", f"{PPO.tiny} {SWARM}", "--num-steps"),
    VEC := Script("ppo_vector", "Box", f"{ROLLOUT} --num-minibatches 2", "--num-steps"),
    SAC := Script("sac_mujoco", "Box", f"{REPLAY} {SOFT} {STEADY}", "--buffer-size"),
    BDQ := Script("bdq_bipedal", "Box", f"{REPLAY} --trunk-sizes 16 --num-envs 2", "--buffer-size"),
    TRPO := Script("trpo_mpi", "Box", ROLLOUT, "--num-steps"),
    DQN := Script("dqn_factory", "Discrete", f"{REPLAY} {PLAIN}", "--buffer-size"),
]
EACH = pytest.mark.parametrize("script", SCRIPTS, ids=str)
ONE = pytest.mark.parametrize("script", [DQN], ids=str)  # for the footer, which all scripts share

# Importing torch takes seconds, so most processes are forked from one that has done that alone.
FORKS = multiprocessing.get_context("forkserver")
PRELOADED = (
    "torch._dynamo tests.scripts tyro gymnasium imageio.v2 pydantic joblib ale_py cv2 hivemind"
)
FORKS.set_forkserver_preload(PRELOADED.split())


def run_as_main(argv, cwd, env, out, err):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    os.chdir(cwd)
    os.environ.update(env)
    os.dup2(os.open(out, os.O_WRONLY), 1)
    os.dup2(os.open(err, os.O_WRONLY), 2)
    sys.argv = argv
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    runpy.run_path(argv[0], run_name="__main__")


class Output:
    """What a command left: `status`, `stdout` and `stderr`."""

    @property
    def result(self):
        assert self.status == 0, self.stderr
        return strict_json(self.stdout.splitlines()[-1])

    def assert_refused(self, *words):
        """A user's mistake: status 2, and one or two lines that hold these words."""
        assert self.status == 2, self.stderr
        lines = [x for x in self.stderr.splitlines() if not re.match(PREAMBLE, x)]
        assert 1 <= len(lines) <= 2, self.stderr
        assert all(str(word) in " ".join(lines) for word in words), self.stderr
        assert not self.stdout


class Call(Output):
    """A script's `main`, called in this process."""

    def __init__(self, module, *flags, cwd=ROOT):
        out, err, self.status = io.StringIO(), io.StringIO(), 0
        argv = mock.patch("sys.argv", [module.__file__, *map(str, flags)])
        with (
            chdir(cwd),
            argv,
            mock.patch.dict(os.environ),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            try:
                module.main()
            except SystemExit as stop:
                self.status = stop.code
            except Exception:
                self.status = 1
                traceback.print_exc()
        self.stdout, self.stderr = out.getvalue(), err.getvalue()


class Process(Output):
    """A script in a process, and session, of its own. With a `launcher` it starts from nothing."""

    running = set()  # noqa: RUF012

    def __init__(self, script, *flags, cwd=ROOT, env=None, launcher=None):
        argv, env = [str(script), *map(str, flags)], {"PYTHONPATH": str(ROOT)} | (env or {})
        self.files = out, err = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        if launcher:
            self.process = subprocess.Popen(
                [*launcher, *argv],
                cwd=cwd,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        else:
            self.process = FORKS.Process(
                target=run_as_main, args=(argv, cwd, env, out.name, err.name)
            )
            self.process.start()
        self.pid = self.process.pid
        self.running.add(self)

    @property
    def status(self):
        return self.process.poll() if hasattr(self.process, "poll") else self.process.exitcode

    @property
    def stdout(self):
        return Path(self.files[0].name).read_text()

    @property
    def stderr(self):
        return Path(self.files[1].name).read_text()

    def wait(self, seconds=180):
        wait_for(lambda: self.status is not None, seconds)
        return self

    def wait_until(self, condition):
        wait_for(lambda: self.status is not None or condition())
        assert self.status is None, self.stderr
        return self

    def kill(self):
        if self.status is None:
            parent = psutil.Process(self.pid)
            for process in (*parent.children(recursive=True), parent):
                process.kill()
        self.running.discard(self)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def all_ended(processes):
    try:
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)
    except psutil.NoSuchProcess:
        return False  # one has just gone: look again


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def checkpoint(directory, name="checkpoint.pt"):
    return torch.load(Path(directory, name), weights_only=True)


def saved_step(directory):
    return checkpoint(directory)["global_step"] if Path(directory, "checkpoint.pt").exists() else -1


def events(directory):
    return EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()


def curve(directory, tag):
    """The steps and the values that TensorBoard shows for a tag."""
    points = events(directory).Scalars(tag)
    return [point.step for point in points], [point.value for point in points]


def same(a, b):
    """Whether two checkpoints, or parts of them, are equal bit for bit."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def start_forever(script, run, *flags, game="Counter", **options):
    return script.start(*script.flags(game, FOREVER), "--run-dir", run, *flags, **options)
