"""A script as it was when the command started, and the runs that it is to make."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from plainrl.errors import UserError, one_line, read_json, user_error
from plainrl.jobs import Job, environment
from plainrl.runs import Settings, essential

BUNDLED = "ppo_atari", "ppo_atari_hivemind", "bdq_bipedal", "trpo_mpi", "dqn_factory"
# Finds this package even in a clone that is not installed, and nothing else beside it.
PROBE = """import pathlib, sys
sys.path.append(sys.argv[1])
from plainrl import probe
sys.path.pop()
probe.main(pathlib.Path(sys.argv[2]))"""


def bundled(name: str) -> Path | None:
    """Where one of the five scripts is installed, given its file's or its command's name."""
    module = name.removesuffix(".py").replace("-", "_")
    spec = find_spec(module) if module in BUNDLED else None
    return Path(spec.origin) if spec and spec.origin else None


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-.")[:60]


class Snapshot:
    """A file, read once. Runs use copies of that, so an edit cannot reach the later ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with user_error(f"cannot read {path}", OSError):
            self.content = path.read_bytes()
        self.sha256 = hashlib.sha256(self.content).hexdigest()

    def copy(self, log_dir: Path) -> Path:
        """Under its own name, which a script gives to its runs."""
        copy = log_dir / ".snapshots" / self.sha256[:10] / self.path.name
        with user_error(f"cannot write to --log-dir {log_dir}", OSError):
            if not copy.exists() or copy.read_bytes() != self.content:
                copy.parent.mkdir(parents=True, exist_ok=True)
                partial = copy.with_suffix(f".{os.getpid()}")
                partial.write_bytes(self.content)
                partial.replace(copy)
        return copy


@dataclass
class Checked:
    settings: list[Settings]  # what each list of flags comes to
    gpus: list[str]  # that the runs may use; none if they train on the CPU


class Script:
    def __init__(self, path: Path) -> None:
        installed = None if path.exists() else bundled(str(path))
        self.source = Snapshot(installed or path)
        self.home = Path.cwd() if installed else path.resolve().parent  # of what it imports
        self.configs: dict[str, Snapshot] = {}

    def pinned(self, flags: list[str], log_dir: Path) -> list[str]:
        """The flags, with a --config file swapped for its snapshot."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config", nargs="?")
        found, others = parser.parse_known_args(flags)
        if found.config in (None, "None"):
            return flags
        if found.config not in self.configs:
            self.configs[found.config] = Snapshot(Path(found.config))
        return ["--config", str(self.configs[found.config].copy(log_dir)), *others]

    def check(self, to_parse: list[list[str]], to_rehearse: list[list[str]]) -> Checked:
        """Have the script itself judge these flags. A mistake raises, and leaves no file."""
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            lists = [[self.pinned(flags, scratch) for flags in x] for x in (to_parse, to_rehearse)]
            exchange = scratch / "exchange.json"
            exchange.write_text(json.dumps([str(self.source.copy(scratch)), *lists]))
            process = subprocess.run(
                [sys.executable, "-P", "-c", PROBE, Path(__file__).parents[1], exchange],
                env=environment(self.home) | {"WANDB_MODE": "disabled", "PYTHONUTF8": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
            if process.returncode:
                last = one_line("".join(process.stderr.decode(errors="replace").splitlines()[-1:]))
                status = f"status {process.returncode}"
                raise UserError(f"{self.source.path} crashed as it set up, with {status}: {last}")
            reply: dict[str, Any] = read_json(exchange)
            if error := reply.get("error"):
                for file in (self.source, *self.configs.values()):
                    error = error.replace(str(file.copy(scratch)), str(file.path))
                raise UserError(error)
        return Checked(reply["settings"], reply["gpus"])

    def identity(self, settings: Settings) -> str:
        """The same for two runs only if their code and settings are, the seed apart."""
        return digest([self.source.sha256, essential(settings) | {"seed": None}])

    def job(self, log_dir: Path, flags: list[str], settings: Settings, seed: int) -> Job:
        parts = slug(settings["env_id"]), slug(settings["exp_name"]), self.identity(settings)
        directory = log_dir / "__".join([*parts, str(seed)])
        flags = [*self.pinned(flags, log_dir), "--seed", str(seed)]
        return Job(directory, self.source.copy(log_dir), self.home, flags, settings)
