"""Draw learning curves, and print Markdown tables of final scores.

    python benchmarks/plot.py runs --output curves.png
    python benchmarks/plot.py benchmarks/results/dqn_factory.json runs/*my-idea* --x minutes

This is `plainrl report --unfinished --plot`, under the command line that it had first.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for a clone that is not installed

from plainrl import report
from plainrl.errors import Parser, exit_with


def main(argv: list[str] | None = None) -> int:
    parser = Parser("benchmarks/plot.py", __doc__)
    paths = "run directories, directories that hold some, or files from benchmarks/results"
    parser.add_argument("paths", nargs="+", help=paths)
    parser.add_argument("--x", choices=["steps", "minutes"], default="steps")
    parser.add_argument("--output", default="curves.png", help="PNG, SVG or PDF")
    parser.add_argument("--marks", help="scores to mark: {env_id: {source: score}}")
    args = parser.parse_args(argv)
    marks = [f"--marks={args.marks}"] if args.marks else []
    return report.main(
        [*args.paths, "--unfinished", f"--plot={args.output}", "--x", args.x, *marks]
    )


if __name__ == "__main__":
    exit_with(main)
