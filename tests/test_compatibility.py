"""Run directories that a released version wrote still evaluate and resume.

The archives in tests/fixtures are never made anew: see CONTRIBUTING.md.
"""

import json
import shutil

import pytest

from tests.scripts import ROOT, SCRIPTS, checkpoint, curve, same


@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_a_run_of_format_1_evaluates_and_resumes(script, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/fixtures/format_1/{script}.zip", tmp_path)
    then, saved = json.loads((tmp_path / "result.json").read_text()), checkpoint(tmp_path)
    config, steps = json.loads((tmp_path / "config.json").read_text()), then["steps"]
    assert saved["format_version"] == 1

    played = script.run("--evaluate", tmp_path, "--device", "cpu").result
    assert played["eval_return_mean"] == then["eval_return_mean"]

    assert script.run("--resume", tmp_path, "--device", "cpu").result.keys() >= then.keys()
    loaded = checkpoint(tmp_path)
    del saved["optimizer"]["param_groups"], loaded["optimizer"]["param_groups"]  # these are Args
    assert same({name: loaded[name] for name in saved}, saved)
    assert json.loads((tmp_path / "config.json").read_text())["gamma"] == config["gamma"] == 0.9

    script.run("--resume", tmp_path, "--device", "cpu", "--total-timesteps", steps + 16)
    assert not same(checkpoint(tmp_path)["agent"], saved["agent"])
    assert len(curve(tmp_path, "charts/episodic_return")[0]) == steps + 16
