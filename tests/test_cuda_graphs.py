"""CUDA graphs, on a GPU where there is one, and with a stand-in for the GPU everywhere.

The stand-in does what a graph does: it records a stage's aten calls, and replays them with no
Python in between. So a frozen Python number, or a branch on a tensor, goes wrong here too.
"""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.scripts import DQN, HIVE, PPO, SCRIPTS, Process, checkpoint, same

READS_BACK = {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"}


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.__name__.split(".")[0] not in READS_BACK, "a GPU cannot capture this"
        if operator.namespace == "profiler":
            return operator(*args, **kwargs or {})
        if operator._schema.is_mutable:
            self.overwritten += [(t, t.clone()) for t in tensors((args, kwargs))]
        output = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, output))
        return output

    @contextmanager
    def capture(self, stream):
        """A capture runs nothing, so what it did is undone."""
        with torch.random.fork_rng(devices=[]), self:
            yield
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operator, args, kwargs, output in self.calls:
            if not operator.is_view:
                fresh = operator(*tree_map_only(torch.Tensor, lambda t: t.data, args), **kwargs)
                for place, values in zip(tensors(output), tensors(fresh), strict=True):
                    place.data.copy_(values)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.fixture
def stand_in(monkeypatch):
    """Call it with a script's module, which from then on takes its path for a GPU."""

    def switch_on(module):
        monkeypatch.setattr(module, "uses_graphs", lambda args, device: args.cuda_graphs)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", Graph.capture)
        monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(Graph, "replays", 0)

    return switch_on


def schedule_the_clip_range(module, monkeypatch):
    update, clips = module.update_agent, [0.1, 1e-4, 0.3, 1e-5] * 2

    def scheduled(agent, optimizer, rollout, args):
        return update(agent, optimizer, rollout, replace(args, clip_coef=clips.pop(0)))

    monkeypatch.setattr(module, "update_agent", scheduled)


@pytest.mark.parametrize(
    ("learner", "flags"),
    [(PPO, ""), (PPO, "--normalize-obs --env-id Pong"), (HIVE, ""), (HIVE, "--mode gradients")],
    ids=str,
)
def test_replayed_stages_give_the_bits_of_eager_ones_as_settings_change(
    learner, flags, stand_in, tmp_path, monkeypatch
):
    flags = *flags.split(), "--num-minibatches", 4, "--eval-episodes", 0, "--network", "small"
    schedule_the_clip_range(learner.module, monkeypatch)
    learner.train_here(tmp_path / "eager", *flags, game="Match")
    stand_in(learner.module)
    learner.train_here(tmp_path / "replayed", *flags, game="Match")
    assert Graph.replays == 4 * (7 + 3)  # all but the first call of each rollout and update
    assert same(*(checkpoint(tmp_path / name)["agent"] for name in ("eager", "replayed")))


def test_the_stand_in_shows_a_frozen_number_and_a_branch(stand_in):
    stand_in(PPO.module)
    factors = [1, 2, 3]
    frozen = PPO.module.CudaGraph(lambda x: (x * factors.pop(0),), warm_up=1)
    assert [frozen(torch.tensor(10))[0].item() for _ in range(3)] == [10, 20, 20]
    with pytest.raises(AssertionError, match="cannot capture"):
        PPO.module.CudaGraph(lambda x: (x if x > 0 else -x,), warm_up=0)(torch.tensor(1))


def test_an_optimiser_that_cannot_be_captured_runs_without_a_graph(stand_in, run, monkeypatch):
    stand_in(PPO.module)
    monkeypatch.setattr(torch.optim, "Adam", lambda weights, rate, **_: torch.optim.SGD(weights))
    with pytest.warns(UserWarning, match="not capturable"):
        PPO.train_here(run, steps=16)
    assert Graph.replays == 7


@pytest.mark.parametrize("learner", [s for s in SCRIPTS if s.name != "trpo_mpi"], ids=str)
def test_auto_is_the_cpu_when_a_gpu_is_counted_but_does_not_work(learner, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert learner.module.set_up_torch(learner.module.Args(num_threads=1)).type == "cpu"


def test_a_run_on_the_cpu_hides_the_gpus_and_does_not_start_cuda(run, tmp_path):
    code = """
        import atexit, os, torch
        seen = lambda: print(os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.is_initialized())
        atexit.register(seen)
    """
    flags = *DQN.flags(), "--run-dir", run
    process = Process(DQN.edited(tmp_path, code), *flags, launcher=[sys.executable]).wait()
    assert process.status == 0 and process.stdout.splitlines()[-1] == " False"


@pytest.mark.cuda
@pytest.mark.parametrize("learner", [PPO, HIVE], ids=str)
def test_graphs_and_eager_code_agree_on_a_gpu_as_settings_change(learner, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    schedule_the_clip_range(learner.module, monkeypatch)
    for flag in ("--cuda-graphs", "--no-cuda-graphs"):
        flags = flag, "--device", "cuda", "--num-minibatches", 4, "--normalize-obs"
        learner.train_here(tmp_path / flag, *flags, game="Match")
    graphs, eager = checkpoint(tmp_path / "--cuda-graphs"), checkpoint(tmp_path / flag)
    assert graphs["optimizer"]["state"][0]["step"] == 16  # the warm-up adds none
    torch.testing.assert_close(graphs["agent"], eager["agent"], atol=1e-5, rtol=1e-3)


@pytest.mark.cuda
def test_a_graph_acts_on_new_observations_with_new_random_numbers():
    args, device = PPO.module.Args(), torch.device("cuda")
    agent = PPO.module.Agent(PPO.module.make_envs(args, 1), args, device)
    batches = torch.randint(256, (16, 8, 4, 84, 84), dtype=torch.uint8, device=device)
    act = PPO.module.graphed(agent.act, args, device)
    actions, log_pi, values = map(torch.stack, zip(*map(act, batches), strict=True))
    expected = agent.act(batches.flatten(0, 1))[1:]
    torch.testing.assert_close(
        (log_pi.flatten(0, 1), values.flatten()), expected, atol=1e-2, rtol=0
    )
    assert len(actions[4:].unique(dim=0)) > 1
