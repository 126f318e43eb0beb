"""The commands of docs/tutorial.md, run as they stand there."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.command import table_rows
from tests.scripts import ROOT
from tests.test_watch import screen  # noqa: F401  (a fixture)


@pytest.mark.slow
def test_the_tutorial_goes_from_cartpole_to_a_deployed_policy(tmp_path, screen):  # noqa: F811
    page, printed = (ROOT / "docs/tutorial.md").read_text(), []
    shutil.copy(ROOT / "ppo_vector.py", tmp_path)  # a copy runs from any folder
    for name, code in re.findall(r"Save this as `(\S+)`.*\n\n```python\n([^`]*)```", page):
        (tmp_path / name).write_text(code)
    env = os.environ | screen[0] | {"PYTHONPATH": ""}
    for block in re.findall(r"```sh\n([^`]*)```", page):
        for line in block.replace("\\\n", "").splitlines():
            program, *words = shlex.split(line)
            command = [os.path.join(os.path.dirname(sys.executable), program), *words]
            command += ["--episodes", "1", "--speed", "9"] * (words[0] == "watch")
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, f"{line}\n{done.stderr}"
            printed.append(done.stdout)
    cartpole, corridor = (json.loads(printed[i])["eval_return_mean"] for i in (0, 2))
    assert cartpole >= 475 and corridor == 0 and printed[-1] == "arrived\n"
    returns = [float(row[1]) for row in table_rows(printed[4])]
    assert returns[0] < -2 and returns[-1] == 0, printed[4]
