"""Train a script on several environments and seeds. Flags not listed here go to the script.

    python benchmarks/scores.py trpo_mpi.py --env-ids Hopper-v5 Walker2d-v5 --jobs 2 --agent ppo

This is `plainrl sweep`, under the command line that it had first.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for a clone that is not installed

from plainrl import sweep
from plainrl.errors import Parser, exit_with


def main() -> int:
    parser = Parser("benchmarks/scores.py", __doc__)
    parser.add_argument("script", help="one of the scripts, or your copy of one")
    parser.add_argument("--env-ids", nargs="+", default=[], help="default: the script's")
    parser.add_argument("--seeds", nargs="+", default=["1", "2", "3"], help="default: 1 2 3")
    parser.add_argument("--jobs", default="1", help="runs at a time; they share the cores")
    parser.add_argument("--log-dir", default="runs", help="default: runs")
    args, flags = parser.parse_known_args()
    own = ["--seeds", *args.seeds, "--jobs", args.jobs, f"--log-dir={args.log_dir}"]
    grid = [f"--set=env-id={env_id}" for env_id in args.env_ids]
    return sweep.main([args.script, *own, *grid, "--", *(flag for flag in flags if flag != "--")])


if __name__ == "__main__":
    exit_with(main)
