"""The console commands, such as `ppo-atari`, which run a script just as `python` would."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    script = Path(sys.argv[0]).stem.replace("-", "_")
    runpy.run_module(script, run_name="__main__", alter_sys=True)
