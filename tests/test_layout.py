"""The scripts stand alone, and what they repeat does not drift apart."""

import ast
import shutil
import subprocess

from tests.scripts import HIVE, PPO, ROOT, SCRIPTS, Process

REPEATED = "set_learning_rate", "Args.checked"


def footer(path):
    source = path.read_bytes()
    return source[source.index(b"# ---- Run directory and") : source.index(b"\ndef main(")]


def definitions(script):
    """The code of each function and method."""
    found = {}
    for node in ast.parse((ROOT / f"{script}.py").read_text()).body:
        if isinstance(node, ast.ClassDef):
            methods = [m for m in node.body if isinstance(m, ast.FunctionDef)]
            found |= {f"{node.name}.{m.name}": ast.unparse(m) for m in methods}
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = ast.unparse(node)
    return found


def test_the_bookkeeping_is_that_of_ppo_atari(script):
    assert footer(ROOT / f"{script}.py") == footer(ROOT / "ppo_atari.py"), "run `make footer`"


def test_make_footer_copies_the_bookkeeping_and_nothing_else(tmp_path):
    for name in ("Makefile", *(f"{script}.py" for script in SCRIPTS)):
        shutil.copy(ROOT / name, tmp_path)
    old = footer(ROOT / "ppo_atari.py")
    new = old + b"EDIT = 1\n"
    (tmp_path / "ppo_atari.py").write_bytes((ROOT / "ppo_atari.py").read_bytes().replace(old, new))
    subprocess.run(["make", "footer"], cwd=tmp_path, check=True)
    for name in (f"{script}.py" for script in SCRIPTS):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes().replace(old, new)


def test_a_function_that_several_scripts_have_is_the_same_in_each():
    scripts = [definitions(script) for script in SCRIPTS if script is not HIVE]
    for name in REPEATED:
        copies = [own[name] for own in scripts if name in own]
        assert len(copies) > 1 and len(set(copies)) == 1, name


def test_the_swarm_s_ppo_is_that_of_ppo_atari():
    ours = definitions(HIVE)
    differing = {name for name, code in definitions(PPO).items() if ours.get(name) != code}
    changed = {"gradient_step", "update_agent", "set_learning_rate", "train"}
    assert differing == changed | {"Args.__post_init__"}


def test_a_script_runs_with_nothing_of_the_project_but_common_and_environments(script, tmp_path):
    others = ["stable_baselines3", "sb3_contrib", "tianshou", "benchmarks", "plainrl"]
    others += ["swarm"] * (script is not HIVE)
    others += [other.name for other in SCRIPTS if other is not script]
    program = tmp_path / "alone.py"
    program.write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({others}))\nimport {script}\n{script}.main()"
    )
    assert Process(program, *script.flags(), cwd=tmp_path).wait().result["finished"]
