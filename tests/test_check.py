"""`plainrl check`, as a user meets it. benchmarks/check.py plants all the faults."""

import re
from pathlib import Path

import pytest

from benchmarks.faults import FAULTS, plant, write_copy
from tests.command import edit


def failed(printed):
    return re.findall(r"^FAIL +(.*)", printed, re.MULTILINE)


def unwrapped(printed):
    return " ".join(printed.split())


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_can_still_be_planted(name, tmp_path):
    compile(plant(FAULTS[name], tmp_path).read_text(), name, "exec")
    assert FAULTS[name].new in (tmp_path / f"{FAULTS[name].script}.py").read_text()


@pytest.mark.parametrize(
    "name",
    [
        "TRPO takes a time limit for a terminal state",
        "the optimiser is left out of the checkpoint",
        pytest.param("TRPO bootstraps a terminal state", marks=pytest.mark.slow),
        pytest.param("episode lengths are off by one", marks=pytest.mark.slow),
        pytest.param("curiosity is left out of the optimiser", marks=pytest.mark.slow),
        pytest.param("exploration starts over on a resume", marks=pytest.mark.slow),
        pytest.param("exploration is not seeded", marks=pytest.mark.slow),
        pytest.param("a CUDA graph's output is fed back", marks=pytest.mark.slow),
    ],
)
def test_a_fault_fails_its_own_check_alone_and_is_explained(name, plainrl):
    fault = FAULTS[name]
    printed = plainrl("check", plant(fault, Path()), "--", *fault.flags.split(), status=1)
    (title,) = failed(printed)
    assert fault.check in title
    assert re.search(r"seen: +\S.*right: +\S.*cause: +\S", printed, re.DOTALL)


def test_a_sound_copy_passes_leaves_no_file_and_is_told_which_flags_are_replaced(plainrl):
    copy = write_copy("trpo_mpi", Path())
    Path("my_layers.py").write_text("from torch.nn import Softsign")
    edit("nn.Tanh()", "__import__('my_layers').Softsign()", copy)
    flags = "--agent ppo --env-id LearningToRun-v0 --coached --total-timesteps 1e6 --run-dir mine"
    printed = plainrl("check", copy, "--", *flags.split(), "--clip-coef=0.3", "--num-envs=2")
    note = unwrapped(printed.split("\nok")[0]).split("replace your ")[1]
    assert note == "--env-id --total-timesteps --num-envs --coached --run-dir"
    assert printed.endswith("trpo_mpi.py: 11 passed, 1 skipped\n")
    assert {path.name for path in Path().iterdir()} <= {
        "idea.py",
        "trpo_mpi.py",
        "my_layers.py",
        "__pycache__",
    }


def test_the_flags_reach_the_copy_and_a_crash_is_a_failure_with_its_line(plainrl):
    copy = write_copy("trpo_mpi", Path())
    edit("clipped_ratio * batch.advantages", "clipped_ratio * advantages", copy)
    printed = plainrl("check", copy, "--", "--agent", "ppo", status=1)
    assert len(failed(printed)) == 1 and not plainrl.stderr
    assert "NameError: name 'advantages' is not defined" in printed
    assert re.search(r"trpo_mpi.py, line \d+, in ppo_loss: loss = ", printed)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("import math\n", "import maths\n", "No module named 'maths'"),
        ("def train(args", "def train((args", "SyntaxError"),
        ("        agent = Agent(envs, args, run.device)\n", "        sys.exit(3)\n", "SystemExit"),
    ],
)
def test_so_is_a_copy_that_cannot_start(old, new, said, plainrl):
    edit(old, new, copy := write_copy("trpo_mpi", Path()))
    assert said in plainrl("check", copy, status=1)


def test_the_user_s_own_ctrl_c_ends_the_check_and_fails_nothing(plainrl):
    copy = write_copy("trpo_mpi", Path())
    edit("            check_agreement(agent)\n", "            signal.raise_signal(2)\n", copy)
    assert plainrl("check", copy, status=130) == ""


def test_a_mistake_in_the_command_gets_one_line(plainrl):
    copy = write_copy("trpo_mpi", Path())
    Path("other.py").write_text("x = 1")
    plainrl.refuses("check", "missing.py", saying="there is no script missing.py")
    plainrl.refuses("check", "other.py", saying="is not a plainrl script")
    plainrl.refuses("check", copy, "--", "--gama", 1, saying="--gama")
    plainrl.refuses("check", copy, "--seed", -1, saying="--seed")
    plainrl.refuses("check", copy, "--gamma", 1, saying="see plainrl check --help")
