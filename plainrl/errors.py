"""A user's mistake gets one line and exit status 2. A bug keeps its traceback."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

EXTRAS = {
    "plot": ["matplotlib"],
    "tune": ["optuna"],
    "slurm": ["submitit"],
    "export": ["onnx", "onnxscript", "onnxruntime"],
}


class UserError(Exception):
    """A mistake that the user can mend."""


class Parser(argparse.ArgumentParser):
    """Reports a mistake as a UserError, and takes no abbreviation of a flag."""

    def __init__(self, prog: str | None, description: str | None) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, formatter_class=layout, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


def count(text: str) -> int:
    """The type of a flag that is a whole number from 1 up."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def one_line(text: object) -> str:
    return " ".join(str(text).split())[:400]


@contextmanager
def user_error(advice: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UserError(f"{advice} ({one_line(error)})") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    with user_error(f"cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield


def write_whole(path: Path, content: bytes) -> None:
    """Whoever reads `path` meanwhile finds the old file or the new one."""
    partial = path.with_suffix(f".{os.getpid()}")
    with writing(path):
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_json(path: Path, kind: type = dict) -> Any:
    """From bytes, so that the encodings that editors and PowerShell write are all read."""
    with user_error(f"cannot read {path} as JSON", OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, kind):
        raise UserError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
    return content


def require_extra(extra: str) -> None:
    if missing := " ".join(name for name in EXTRAS.get(extra, ()) if not find_spec(name)):
        raise UserError(f'run pip install {missing}, or in a clone: pip install ".[{extra}]"')


def exit_with(command: Callable[[], int]) -> NoReturn:
    try:
        status = command()
        print(end="", flush=True)
        sys.exit(status)
    except BrokenPipeError:  # as under `| head`
        sys.stdout = io.StringIO()
        sys.exit(141)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
