"""The scripts stand alone, and what they repeat does not drift apart."""

import ast
import shutil
import subprocess
import sys

import pytest

from tests.scripts import BDQ, DQN, HIVE, PPO, ROOT, SAC, SCRIPTS, TRPO, VEC, Process

LINE = "# ---- The algorithm ends here"
# Where a script's footer has needs of its own.
SMALL = {"choose_device", "describe_machine", "set_up"}
OWN = {
    PPO: set(),
    HIVE: {"Run.__init__", "make_result"},
    VEC: SMALL,
    SAC: SMALL,
    BDQ: {"choose_device", "set_up", "save_checkpoint", "load_agent", "examine"},
    DQN: SMALL | {"named_files", "examine"},
    TRPO: SMALL | {"make_result", "resume_command", "with_saved_settings", "read_preset", "main"},
}


def definitions(script, in_footer):
    """The code of each function and method."""
    found, text = {}, (ROOT / f"{script}.py").read_text().split(LINE)[in_footer]
    for node in ast.parse("#" * in_footer + text).body:
        if isinstance(node, ast.ClassDef):
            methods = [m for m in node.body if isinstance(m, ast.FunctionDef)]
            found |= {f"{node.name}.{m.name}": ast.unparse(m) for m in methods}
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = ast.unparse(node)
    return found


def differing(script, in_footer):
    ours = definitions(script, in_footer)
    return {name for name, code in definitions(PPO, in_footer).items() if ours.get(name) != code}


def test_the_footers_are_alike(script):
    assert differing(script, in_footer=True) <= OWN[script], "run `make footer`"


def test_the_swarm_s_ppo_is_that_of_ppo_atari():
    assert differing(HIVE, False) == {"gradient_step", "update_agent", "train", "Args.complete"}


def test_make_footer_repeats_an_edit_of_the_footer_and_nothing_else(tmp_path):
    for name in ("Makefile", *(f"{script}.py" for script in SCRIPTS)):
        shutil.copy(ROOT / name, tmp_path)
    git = "git", "-c", "user.name=plainrl", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]:
        subprocess.run([*git, *words], cwd=tmp_path, check=True)
    old, new = "deque(maxlen=100)", "deque(maxlen=50)"
    edited = (ROOT / "ppo_atari.py").read_text().replace(old, new).replace("1e-8", "1e-7")
    (tmp_path / "ppo_atari.py").write_text(edited)
    subprocess.run(["make", "footer"], cwd=tmp_path, check=True)
    for name in (f"{script}.py" for script in SCRIPTS if script is not PPO):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text().replace(old, new)


def program_without(folder, script, modules):
    program = folder / "alone.py"
    blocked = f"import sys\nsys.modules.update(dict.fromkeys({modules}))"
    program.write_text(f"{blocked}\nimport {script}\n{script}.main()")
    return program


def test_a_script_runs_with_nothing_of_the_project_but_common_and_environments(script, tmp_path):
    others = ["stable_baselines3", "sb3_contrib", "tianshou", "benchmarks", "plainrl"]
    others += ["swarm"] * (script is not HIVE)
    others += [other.name for other in SCRIPTS if other is not script]
    program = program_without(tmp_path, script, others)
    assert Process(program, *script.flags(), cwd=tmp_path).wait().result["finished"]


@pytest.mark.slow
def test_ppo_atari_and_common_alone_train_resume_and_evaluate_breakout(tmp_path):
    shutil.copy(ROOT / "ppo_atari.py", tmp_path)
    shutil.copytree(ROOT / "common", tmp_path / "common")
    program = program_without(tmp_path, PPO, ["environments", "plainrl", "swarm"])
    options = dict(cwd=tmp_path, env={"PYTHONPATH": ""}, launcher=[sys.executable])
    first = *PPO.tiny.split(), "--eval-episodes", 1, "--total-timesteps", 16, "--run-dir", "run"
    for flags in first, ("--resume", "run", "--total-timesteps", 32), ("--evaluate", "run"):
        result = Process(program, *flags, **options).wait().result
    assert (result["steps"], result["eval_episodes_cut"]) == (32, 0)


@pytest.mark.parametrize(
    ("module", "unknown"),
    [("common.atari", "environments"), ("environments.adapters.images", "torch")],
)
def test_the_shared_code_imports_no_more_than_it_should(module, unknown):
    code = f"import sys, {module}; sys.exit({unknown!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
