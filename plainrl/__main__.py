"""Many runs of plainrl's scripts, or of your copies of them.

    plainrl check     try your copy of a script on tiny tasks with known answers
    plainrl sweep     train scripts over seeds and a grid of settings, here or on Slurm
    plainrl tune      search for good settings
    plainrl report    compare runs: tables, a figure, a CSV file
    plainrl evaluate  score every checkpoint that a run has kept
    plainrl watch     play a run's policy in a window
    plainrl export    write a run's policy as an ONNX file

Each has its own --help.
"""

import importlib
import io
import sys

from plainrl.errors import Parser, exit_with, require_extra

MODULES = {
    "check": "plainrl.check",
    "sweep": "plainrl.sweep.command",
    "tune": "plainrl.tune.command",
    "report": "plainrl.report.command",
    "evaluate": "plainrl.play.evaluate",
    "watch": "plainrl.play.watch",
    "export": "plainrl.play.export",
}


def dispatch(argv: list[str]) -> int:
    parser = Parser("plainrl", __doc__)
    parser.add_argument("command", choices=MODULES)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    require_extra(command)
    status: int = importlib.import_module(MODULES[command]).main(argv[1:])
    return status


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the console cannot show
    exit_with(lambda: dispatch(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    main()
