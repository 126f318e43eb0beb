import os
import shutil
import signal
import sys

# The tests run two at a time, so each gets one thread. MPI ranks stay on this machine's loopback.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "SDL_VIDEODRIVER": "dummy"}
os.environ |= {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

import pytest
import torch

pytest.register_assert_rewrite("tests.scripts", "tests.command")

from tests.command import plainrl  # noqa: E402, F401  (a fixture)
from tests.scripts import SCRIPTS, Process  # noqa: E402

# Started in the background, the tests would pass an ignored Ctrl-C on to their processes.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    torch.manual_seed(0)
    yield
    for process in list(Process.running):
        process.kill()


@pytest.fixture(params=SCRIPTS, ids=str)
def script(request):
    return request.param


@pytest.fixture(scope="session")
def finished_runs():
    return {}


@pytest.fixture
def finished(script, finished_runs, tmp_path_factory):
    """One run of 64 steps by plain `python`, in the default place. Tests must not change it."""
    if script in finished_runs:
        return finished_runs[script]
    cwd = tmp_path_factory.mktemp("home")
    process = script.run(*script.flags(), "--seed", 0, cwd=cwd, launcher=[sys.executable])
    assert process.status == 0, process.stderr
    (process.dir,) = (cwd / "runs").iterdir()
    finished_runs[script] = process
    return process


@pytest.fixture
def saved(finished, tmp_path):
    """A copy of that run's directory."""
    return shutil.copytree(finished.dir, tmp_path / "saved")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
