"""The scripts stand alone, and what they repeat does not drift apart."""

import ast

import pytest

from tests.scripts import HIVE, PPO, ROOT, SCRIPTS

FOOT = "# ---- Run directory: the same in every script ----"
REPEATED = {"derive_seeds", "finished_episodes", "compute_gae", "clipped_policy_loss"}
OWN_VERSIONS = {
    "trpo_mpi": {"parse_args", "main"},  # presets by agent; rank 0 alone prints
    "ppo_atari_hivemind": {"NEVER_RESTORED", "Run.__init__", "Run.finish"},  # its name and result
}


def definitions(script, start=""):
    """The code of each constant, function and method, from the line `start` on."""
    source, found = (ROOT / f"{script.name}.py").read_text(), {}
    for node in ast.parse(source[source.index(start) :]).body:
        if isinstance(node, ast.ClassDef):
            methods = [m for m in node.body if isinstance(m, ast.FunctionDef)]
            found |= {f"{node.name}.{m.name}": ast.unparse(m) for m in methods}
        elif isinstance(node, ast.FunctionDef | ast.Assign):
            found[getattr(node, "name", None) or node.targets[0].id] = ast.unparse(node)
    return found


@pytest.mark.parametrize("script", SCRIPTS[1:], ids=str)
def test_the_bookkeeping_is_that_of_ppo_atari(script):
    ours, theirs = definitions(script), definitions(PPO)
    names = definitions(PPO, FOOT).keys() | (REPEATED & ours.keys())
    differing = {name for name in names if ours.get(name) != theirs[name]}
    assert differing == OWN_VERSIONS.get(script.name, set())


def test_the_swarm_s_ppo_is_that_of_ppo_atari():
    ours = definitions(HIVE)
    differing = {name for name, code in definitions(PPO).items() if ours.get(name) != code}
    changed = {"Args.__post_init__", "gradient_step", "update", "train", "evaluate_saved"}
    assert differing == changed | {"PACKAGES"} | OWN_VERSIONS[HIVE.name]


@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_a_script_imports_no_other_script_and_no_peer(script):
    nodes = list(ast.walk(ast.parse((ROOT / f"{script.name}.py").read_text())))
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    banned = {"stable_baselines3", "sb3_contrib", "tianshou", "benchmarks", *map(str, SCRIPTS)}
    assert not banned & {module.split(".")[0] for module in modules}
