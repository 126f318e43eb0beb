"""A run's policy, rebuilt by the script that trained it."""

import os
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from plainrl.errors import UserError, read_json
from plainrl.probe import import_script
from plainrl.scripts import bundled

Place = str | os.PathLike[str]

IMPORTS = count()  # each script gets a module name of its own


def script_of(run: Path) -> Path:
    name = str(read_json(run / "config.json").get("exp_name"))
    if (run / "script.py").exists():
        return run / "script.py"
    if script := bundled(name):  # the first release kept no copy
        return script
    raise UserError(f"{run} has no script.py; say which script trained it, with --script")


def load_module(run: Place, script: Place | None = None) -> Any:
    """The script's `saved_policy`: a module from a batch of observations to one of actions."""
    run = Path(run)
    if not (run / "checkpoint.pt").is_file():
        raise UserError(f"{run} is not a run directory: it has no checkpoint.pt")
    path = Path(script) if script else script_of(run)
    module = import_script(path, f"plainrl_script_{next(IMPORTS)}")
    if not hasattr(module, "saved_policy"):
        raise UserError(
            f"{path} has no saved_policy; copy that function from the script's original"
        )
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]):  # loading must not reseed the caller's program
            flags = ["--evaluate", str(run), "--device", "cpu", "--no-capture-video"]
            return module.saved_policy(run, module.parse_args(flags))
    except module.UserError as error:
        raise UserError(str(error)) from error
    finally:
        torch.set_num_threads(threads)


def as_batch(module: Any, observation: Any) -> torch.Tensor:
    """One observation, as the module takes it."""
    shape = module.example.shape[1:]
    if len(shape) == 1:
        observation = spaces.flatten(module.observation_space, observation)
    if np.shape(observation) != shape:
        raise ValueError(f"the observation is not of {module.observation_space}. {module.expects}")
    return torch.tensor(np.asarray(observation), dtype=module.example.dtype)[None]


def as_callable(module: Any) -> Callable[[Any], Any]:
    def policy(observation: Any) -> Any:
        with torch.no_grad():
            output = module(as_batch(module, observation))
        actions = output[0] if isinstance(output, tuple) else output
        return actions.numpy()[0]

    return policy
