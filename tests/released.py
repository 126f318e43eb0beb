"""What a checkout offers to programs: `python tests/released.py CHECKOUT > fixtures/api_N.json`."""

import ast
import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path

MODULES = ["ppo_atari", "ppo_atari_hivemind", "bdq_bipedal", "trpo_mpi", "dqn_factory"]
MODULES += ["common.atari", "common.layers"]
MODULES += [f"environments.{name}" for name in ("dirt_factory", "learning_to_run", "levels")]
MODULES += ["environments.scripted_cleaner"]


def parameters(function):
    """Each parameter's name, and whether it can be given by position, and whether it must be."""
    found = inspect.signature(function).parameters.values()
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [[p.name, p.kind != p.KEYWORD_ONLY, p.default is p.empty] for p in named]


def interface(module):
    """The module's own names, with the parameters of those that are functions or methods."""
    names = {}
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = parameters(getattr(module, node.name))
        elif isinstance(node, ast.ClassDef):
            kind, names[node.name] = getattr(module, node.name), None
            methods = [m.name for m in node.body if isinstance(m, ast.FunctionDef)]
            for base in (base for base in kind.__mro__[1:] if base.__module__ == module.__name__):
                methods += [name for name, value in vars(base).items() if inspect.isfunction(value)]
            for name in methods + ["__init__"] * dataclasses.is_dataclass(kind):
                method = getattr(kind, name)
                names[f"{node.name}.{name}"] = parameters(method) if callable(method) else None
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names |= {n.id: None for n in ast.walk(target) if isinstance(n, ast.Name)}
    settings = {}
    if hasattr(module, "Args"):
        settings = {"defaults": dataclasses.asdict(module.Args()), "presets": module.PRESETS}
    return {"names": names} | settings


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    lines = [f'"{m}": {json.dumps(interface(importlib.import_module(m)))}' for m in MODULES]
    print("{\n" + ",\n".join(lines) + "\n}")
