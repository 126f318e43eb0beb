"""The scripts stand alone, and their bookkeeping does not drift apart."""

import ast

import pytest

from tests.scripts import PPO, ROOT, SCRIPTS

FOOT = "# ---- Run directory: the same in every script ----"
REPEATED = {"derive_seeds", "finished_episodes", "compute_gae", "clipped_policy_loss"}
OWN_VERSIONS = {"trpo_mpi": {"parse_args", "main"}}  # presets by agent; rank 0 alone prints


def definitions(source):
    nodes = ast.parse(source).body
    return {getattr(node, "name", ast.unparse(node)): ast.unparse(node) for node in nodes}


@pytest.mark.parametrize("script", SCRIPTS[1:], ids=str)
def test_the_bookkeeping_is_that_of_ppo_atari(script):
    model, source = ((ROOT / f"{s.name}.py").read_text() for s in (PPO, script))
    ours, theirs = definitions(source), definitions(model)
    names = definitions(model.split(FOOT)[1]).keys() | (REPEATED & ours.keys())
    for name in names - OWN_VERSIONS.get(script.name, set()):
        assert ours.get(name) == theirs[name], name


@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_a_script_imports_no_other_script_and_no_peer(script):
    nodes = list(ast.walk(ast.parse((ROOT / f"{script.name}.py").read_text())))
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    banned = {"stable_baselines3", "sb3_contrib", "tianshou", "benchmarks", *map(str, SCRIPTS)}
    assert not banned & {module.split(".")[0] for module in modules}
