import os

# The tests run two at a time, so each gets one thread. MPI ranks stay on this machine's loopback.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "SDL_VIDEODRIVER": "dummy"}
os.environ |= {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo"}

import pytest
import torch

pytest.register_assert_rewrite("tests.scripts")

from tests.scripts import Process  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs only where there is a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    torch.manual_seed(0)
    yield
    for process in list(Process.running):
        process.kill()
