"""Programs written against a release keep working, and its run directories keep opening.

The files in tests/fixtures are never made anew: see CONTRIBUTING.md.
"""

import dataclasses
import importlib
import inspect
import json
import shutil
from operator import attrgetter

import pytest
import torch

from tests.released import parameters
from tests.scripts import DQN, NO_STEP, ROOT, checkpoint, contents, curve, same

RELEASED = json.loads((ROOT / "tests/fixtures/api_1.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_released_names_are_there_and_take_every_call_that_they_took(name):
    module = importlib.import_module(name)
    for path, released in RELEASED[name]["names"].items():
        found = attrgetter(path)(module)
        if released is None:
            continue
        signature, today = inspect.signature(found), parameters(found)
        positional = [name for name, by_position, _ in released if by_position]
        signature.bind(*positional, **{name: 0 for name, _, _ in released[len(positional) :]})
        signature.bind(**{name: 0 for name, _, _ in released})
        signature.bind(**{name: 0 for name, _, required in released if required})
        for old, (new, _, _) in zip(positional, today, strict=False):
            assert old == new or new.startswith("_"), path


def test_released_settings_keep_their_order_defaults_flags_and_presets(script):
    released, module = RELEASED[script.name], script.module
    defaults = json.loads(json.dumps(dataclasses.asdict(module.Args())))
    assert list(defaults.items())[: len(released["defaults"])] == list(released["defaults"].items())
    for preset, settings in released["presets"].items():
        assert json.loads(json.dumps(module.PRESETS[preset])).items() >= settings.items()
    words = []
    for name, value in released["defaults"].items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name != "resume":
            words += [f"--{flag}", *(value if isinstance(value, list) else [value])]
    assert script.args(*words) == script.args()


def as_in_format_1(script, state):
    """DQN kept its optimiser's moments in one vector."""
    moments = state["optimizer"]["state"]
    if script is DQN and len(moments) > 1:
        (step,) = {float(part["step"]) for part in moments.values()}
        names = "exp_avg", "exp_avg_sq"
        flat = {n: torch.cat([part[n].flatten() for part in moments.values()]) for n in names}
        moments = {0: flat | {"step": torch.tensor(step)}}
    state.get("swarm", {}).pop("identity", None)
    return state | {"optimizer": moments, "format_version": None}  # its groups are Args


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_evaluates_and_resumes_whole(script, tmp_path, version):
    shutil.unpack_archive(ROOT / f"tests/fixtures/format_{version}/{script}.zip", tmp_path)
    then, saved = json.loads((tmp_path / "result.json").read_text()), checkpoint(tmp_path)
    files, steps = contents(tmp_path), then["steps"]
    assert saved["format_version"] == version

    played = script.run("--evaluate", tmp_path, "--device", "cpu").result
    assert played["eval_return_mean"] == then["eval_return_mean"]
    result = script.run("--resume", tmp_path, "--device", "cpu").result
    assert result.items() >= then.items() and result["finished"]
    assert contents(tmp_path) == files | {"run.lock": b""}

    assert script.run("--resume", tmp_path, *NO_STEP).status == 0
    assert checkpoint(tmp_path)["format_version"] == script.module.FORMAT_VERSION
    assert same(as_in_format_1(script, checkpoint(tmp_path)), as_in_format_1(script, saved))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["gamma"], config["legacy_env"]) == (0.9, version == 1)

    script.run("--resume", tmp_path, "--max-minutes", "None", "--total-timesteps", steps + 16)
    assert not same(checkpoint(tmp_path)["agent"], saved["agent"])
    assert len(curve(tmp_path, "charts/episodic_return")[0]) == steps + 16
