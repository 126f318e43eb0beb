"""The flags that `sweep` and `tune` hand to a script, and those that the two share."""

import argparse
import json
import re
import shlex
from pathlib import Path

from plainrl.errors import Parser, UserError, count, user_error
from plainrl.records.identity import INCIDENTAL

OWN_FLAGS = {
    "seed": "give --seeds before the --",
    "log-dir": "give --log-dir before the --",
    "run-dir": "give --log-dir before the --",
    "resume": "the same command again goes on",
    "auto-resume": "the same command again goes on",
    "evaluate": "each run is evaluated at its end",
    "help": "ask the script itself",
}


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"must be whole numbers from 0 to 2**63 - 1, not {text!r}")
    return int(text)


def add_shared_flags(parser: Parser, log_dir: str) -> None:
    add = parser.add_argument
    add("--seeds", nargs="+", type=seed, default=[1, 2, 3], metavar="N", help="default: 1 2 3")
    add("--jobs", type=count, metavar="N", help="runs at a time; default: one a core, or one a GPU")
    add("--log-dir", type=Path, default=Path(log_dir), metavar="DIR", help="default: %(default)s")


def parse(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """What follows `--` is for the script, and becomes `flags`."""
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:split])
    if unknown:
        raise UserError(f"{parser.prog} does not know {unknown[0]}; a script's flags go after --")
    args.flags = argv[split + 1 :]
    args.seeds = list(dict.fromkeys(args.seeds))
    for word in args.flags:
        if word.startswith("--"):
            flag_name(word.partition("=")[0])
    return args


def flag_name(typed: str) -> str:
    name = typed.strip().lstrip("-").replace("_", "-")
    if name in OWN_FLAGS:
        raise UserError(f"--{name} cannot be passed to the script; {OWN_FLAGS[name]}")
    return name


def split_name(text: str, flag: str) -> tuple[str, str]:
    name, _, values = text.partition("=")
    if not name or not values:
        raise UserError(f"{flag} {text} must be NAME=VALUES, as in gamma=0.9,0.99")
    return varied_name(name), values


def varied_name(typed: str) -> str:
    """Runs that differ only in an incidental setting would be taken for one."""
    name = flag_name(typed)
    if name not in ("preset", "config") and name.replace("-", "_") in INCIDENTAL:
        raise UserError(f"{name} does not tell runs apart; give one --{name}, after the --")
    return name


def split_values(text: str) -> list[object]:
    """Values between commas. Lists, objects and quoted text are JSON."""
    if text.lstrip().startswith(("[", "{", '"')):
        with user_error(f"{text} must be JSON, as in [64,64],[128]", ValueError, RecursionError):
            return list(json.loads(f"[{text}]"))
    values = [value.strip() for value in text.split(",")]
    if not all(values):
        raise UserError(f"{text} has an empty value; write no space after a comma")
    if re.search(r"\d,0\d", text):
        raise UserError(f"{text} is split at each comma; write numbers as 10000, 1e4 or 0.05")
    return list(values)


def as_flags(values: dict[str, object]) -> list[str]:
    words = []
    for name, value in values.items():
        if str(value).lower() in ("true", "false"):
            words.append(f"--{name}" if str(value).lower() == "true" else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def shown(values: dict[str, object]) -> str:
    return shlex.join(as_flags(values))
