"""Every script and recipe on a pretend GPU, and the rules of that."""

import copy

import pytest
import torch
from torch import nn

from plainrl.check.devices import keeps_to_device
from plainrl.check.gpu import DeviceError, pretend_gpu
from tests.scripts import ROOT, SCRIPTS
from tests.test_probes import RECIPES, outcome

CPU_ONLY = "trpo_mpi"
NAMES = [script.name for script in SCRIPTS if script.name != CPU_ONLY] + RECIPES


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_resumes_and_evaluates_on_a_gpu(name, tmp_path):
    assert outcome(name, tmp_path, [keeps_to_device], flags_for_graphs(name)) == "passed"


def flags_for_graphs(name):
    """CUDA graphs only add rules, so one run with them stands for one without."""
    patch = ROOT / "recipes" / f"{name}.patch"
    script = patch.read_text().split("\n--- ")[1].split()[0] if patch.exists() else f"{name}.py"
    return "--cuda-graphs" if "cuda_graphs" in (ROOT / script).read_text() else ""


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo_atari", "--preset quick --no-clip-rewards --no-shared-trunk --target-kl 0.01"),
        ("bdq_bipedal", "--preset paper"),
        ("dqn_factory", "--env-id CartPole-v1"),
        pytest.param("ppo_atari_hivemind", "--mode gradients", marks=pytest.mark.slow),
    ],
)
def test_so_do_the_parts_that_are_off_by_default(name, flags, tmp_path):
    assert outcome(name, tmp_path, [keeps_to_device], flags) == "passed"


def test_a_script_that_refuses_a_gpu_is_skipped(tmp_path):
    assert outcome(CPU_ONLY, tmp_path, [keeps_to_device]).startswith("Skipped: --device cuda is")


@pytest.mark.parametrize(
    "call",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: torch.cat([cpu, gpu[:1]]),
        lambda gpu, cpu: cpu[gpu.long()],
        lambda gpu, cpu: gpu.index_select(0, cpu.long()),
        lambda gpu, cpu: (2 * gpu).numpy(),
        lambda gpu, cpu: nn.Linear(3, 1)(gpu),
        lambda gpu, cpu: copy.deepcopy(nn.Linear(3, 1).cuda())(cpu),
    ],
)
def test_the_pretend_gpu_refuses_what_cuda_does(call):
    with pretend_gpu(), pytest.raises(DeviceError):
        call(torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.parametrize(
    ("call", "device"),
    [
        (lambda gpu, cpu: gpu * cpu.sum(), "cuda"),
        (lambda gpu, cpu: gpu[cpu.long()], "cuda"),
        (lambda gpu, cpu: gpu.copy_(cpu), "cuda"),
        (lambda gpu, cpu: cpu.copy_(gpu), "cpu"),
        (lambda gpu, cpu: cpu.to(gpu) + cpu.type_as(gpu) + cpu.cuda() + gpu.double(), "cuda"),
        (lambda gpu, cpu: gpu.cpu() + gpu.to("cpu", torch.float64) + cpu, "cpu"),
        (lambda gpu, cpu: torch.as_tensor(cpu, device=gpu.device) + gpu.new_zeros(3), "cuda"),
        (lambda gpu, cpu: nn.Linear(3, 1, device="cuda")(gpu), "cuda"),
        (lambda gpu, cpu: torch.distributions.Normal(gpu, 1.0).sample(), "cuda"),
    ],
)
def test_it_allows_what_cuda_does_and_leaves_the_inputs_where_they_were(call, device):
    with pretend_gpu():
        gpu, cpu = torch.ones(3, device="cuda"), torch.ones(3)
        assert call(gpu, cpu).device.type == device
        assert gpu.is_cuda and cpu.is_cpu


def test_a_graph_s_output_lasts_until_the_next_call_unless_a_backward_pass_needs_it():
    with pretend_gpu():
        network = torch.compile(nn.Linear(1, 1).cuda(), mode="reduce-overhead")
        x = torch.ones(1, device="cuda")
        (network(x) + network(x)).backward()
        with torch.no_grad():
            first = network(x)
            kept = first.clone()
            assert network(x) == kept
            with pytest.raises(DeviceError, match="overwritten"):
                first.sum()


def test_nothing_of_it_is_left_afterwards():
    before = torch.compile, torch.accelerator.device_index
    with pretend_gpu():
        tensor = torch.ones(1, device="cuda")
    assert (torch.compile, torch.accelerator.device_index) == before and tensor.is_cpu
