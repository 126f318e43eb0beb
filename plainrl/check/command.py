"""Try a script, or your copy of one, on a tiny task with known answers.

    plainrl check my_idea.py
    plainrl check my_idea.py -- --preset quick --seed 2

The flags after -- are the script's own. The check replaces the task, the sizes and the rate of
learning, and prints which of your flags that concerns. The status is 1 if any check fails.
"""

import argparse
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

from plainrl.check.checks import RUNS, Verdict, run_checks
from plainrl.check.exam import Exam
from plainrl.check.settings import as_flag
from plainrl.check.subject import Subject
from plainrl.check.task import ACTIONS
from plainrl.check.verdicts import Crashed, Failed, Skipped
from plainrl.errors import Parser, UserError
from plainrl.importing import bundled

WIDTH = 100


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, and the script's flags."""
    parser = Parser("plainrl check", __doc__)
    parser.add_argument("script", type=Path, help="a script's file")
    parser.add_argument("--seed", help="short for -- --seed SEED")
    parser.add_argument(
        "--actions", choices=ACTIONS, help="the task's; by default the first that the script takes"
    )
    split = argv.index("--") if "--" in argv else len(argv)
    options, flags = parser.parse_args(argv[:split]), argv[split + 1 :]
    if options.seed is not None:
        flags = [*flags, "--seed", options.seed]
    return options, flags


def replaced_flags(subject: Subject, flags: list[str]) -> list[str]:
    """The settings that were typed, or that a preset or a config changed, and do not hold here."""
    typed = {word.split("=")[0].replace("_", "-").replace("--no-", "--") for word in flags}
    own = dict.fromkeys(["env_id", "total_timesteps", "eval_episodes", "run_dir"], "the check's")
    in_use = subject.fixed | own
    for name in "config", "cuda_graphs":  # the one has been read, and the other is tried last
        in_use.pop(name, None)
    names = []
    for name, value in vars(subject.args).items():
        is_chosen = as_flag(name) in typed or value != getattr(type(subject.args), name, value)
        if is_chosen and in_use.get(name, value) != value:
            names.append(as_flag(name))
    return names


def say(label: str, text: str) -> None:
    indent = " " * len(label)
    lines = textwrap.wrap(text, WIDTH - len(label), break_on_hyphens=False)
    print(label + f"\n{indent}".join(lines), flush=True)


def show(title: str, verdict: Verdict) -> str:
    """Returns the word under which it is counted."""
    if isinstance(verdict, Failed):
        say("FAIL  ", title)
        say("      seen:  ", verdict.seen)
        say("      right: ", verdict.right)
        say("      cause: ", verdict.cause)
        return "failed"
    if isinstance(verdict, Skipped):
        say("skip  ", f"{title}: {verdict}")
        return "skipped"
    say("ok    ", title)
    return "passed"


def examine(path: Path, flags: list[str], actions: str | None, scratch: Path) -> int:
    try:
        subject = Subject(path, flags, scratch)
    except Crashed as crash:
        show(RUNS, crash)
        return 1

    counts = Counter[str]()
    for title, verdict in run_checks(Exam(subject, actions)):
        if title == RUNS:
            replaced = replaced_flags(subject, flags)
            if replaced:
                say("note  ", f"the check's own task and sizes replace your {' '.join(replaced)}")
            title = f"{RUNS}, on {subject.observations} observations and {subject.actions} actions"
        counts[show(title, verdict)] += 1
    print(f"{path.name}: {', '.join(f'{count} {word}' for word, count in counts.items())}")
    return 1 if counts["failed"] else 0


def main(argv: list[str]) -> int:
    options, flags = parse(argv)
    path = options.script if options.script.exists() else bundled(str(options.script))
    if path is None or not path.is_file():
        raise UserError(f"there is no script {options.script}")
    path = path.resolve()
    sys.path.insert(0, str(path.parent))  # as under `python my_idea.py`
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return examine(path, flags, options.actions, Path(scratch))
    finally:
        sys.path.remove(str(path.parent))
