"""The package, installed outside the checkout from a wheel and from a git URL."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from tests.scripts import BDQ, DQN, HIVE, PPO, ROOT, SAC, SCRIPTS, TRPO, VEC, Process

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what the build reads, so that building leaves the checkout clean."""
    copy = tmp_path_factory.mktemp("source")
    left_out = shutil.ignore_patterns(".*", "runs", "build", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, copy, ignore=left_out, dirs_exist_ok=True)
    identity = "-c", "user.name=plainrl", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


def install(what, home):
    """A new environment with the package in it. It borrows the dependencies from this one."""
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for library in Path(sys.prefix).glob("lib/*"):  # the mpich wheel's, and those that they load
        if not (link := home / "lib" / library.name).exists():
            link.symlink_to(library)
    subprocess.run([home / "bin/python", "-m", "pip", "install", *OFFLINE, what], check=True)
    return site


def trains(home, script, *flags):
    command = home / "bin" / script.name.replace("_", "-")
    flags = *script.tiny.split(), "--total-timesteps", 32, "--eval-episodes", 0, *flags
    process = Process(command, *flags, cwd=home, env={"PYTHONPATH": ""}, launcher=["env"])
    return process.wait().result["steps"] == 32


@pytest.mark.slow
def test_every_command_of_the_wheel_trains_and_a_git_url_installs_the_same(source, tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source]
    subprocess.run(build, check=True)
    from_wheel = install(next(tmp_path.glob("*.whl")), tmp_path / "wheel")
    assert len(PROJECT["scripts"]) == len(SCRIPTS) + 1
    for script in (PPO, HIVE, VEC, SAC, BDQ, TRPO):
        assert trains(tmp_path / "wheel", script)
    assert trains(tmp_path / "wheel", DQN, "--level", "shelves")
    report = [tmp_path / "wheel/bin/plainrl", "report", tmp_path / "wheel/runs"]
    assert "| dqn_factory " in subprocess.check_output(report, text=True)
    assert (from_wheel / "environments/twin/model.json").exists()

    def files(site):
        paths = [*site.glob("**/*.py"), *site.glob("environments/**/*.txt")]
        return {str(path.relative_to(site)): path.read_bytes() for path in paths}

    from_git = install(f"git+{source.as_uri()}", tmp_path / "git")
    assert files(from_git) == files(from_wheel) and trains(tmp_path / "git", DQN)
    assert not any(name.startswith(("tests", "benchmarks")) for name in files(from_wheel))


def test_the_package_needs_what_requirements_txt_pins():
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    assert {re.match(r"[\w-]+", line)[0] for line in PROJECT["dependencies"]} == set(pinned)


def test_without_box2d_its_tasks_give_an_install_command_and_others_train(tmp_path):
    program = BDQ.edited(tmp_path, "import sys; sys.modules['Box2D'] = None")
    Process(program, cwd=tmp_path).wait().assert_refused("pip install box2d", "box2d-py")
    assert Process(program, *BDQ.flags(), cwd=tmp_path).wait().result["finished"]


@pytest.mark.parametrize(
    ("script", "flags", "module", "extra"),
    [
        (DQN, ["--track"], "wandb", "track"),
        (HIVE, [], "hivemind", "hivemind"),
        (TRPO, ["--preset", "run"], "opensim", "run"),
        (TRPO, ["--env-id", "LearningToRunFast-v0"], "numba", "run-fast"),
    ],
    ids=["track", "hivemind", "run", "run-fast"],
)
def test_a_missing_extra_gives_its_install_command(tmp_path, script, flags, module, extra):
    program = f"import sys\nsys.modules[{module!r}] = None\nfrom {script} import main\nmain()"
    (tmp_path / "without.py").write_text(program)
    process = Process(tmp_path / "without.py", *flags, cwd=tmp_path).wait()
    process.assert_refused(f'pip install ".[{extra}]"')
    assert extra in PROJECT["optional-dependencies"] and not (tmp_path / "runs").exists()
