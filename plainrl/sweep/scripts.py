"""A script as it was when the command started, and the runs that it is to make."""

import argparse
import hashlib
import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from plainrl.errors import UserError, one_line, read_json, user_error, write_whole
from plainrl.importing import bundled
from plainrl.records.identity import Settings, digest, essential
from plainrl.sweep.jobs import Job, Plan, environment

# Finds this package even if it is not installed or the script has another, and nothing beside it.
PROBE = """import pathlib, sys
sys.path.insert(0, sys.argv[1])
from plainrl.sweep import probe
sys.path.pop(0)
probe.main(pathlib.Path(sys.argv[2]))"""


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
        if not copy.is_file() or copy.read_bytes() != self.content:
            write_whole(copy, self.content)
        return copy


class Script:
    def __init__(self, path: Path) -> None:
        installed = None if path.exists() else bundled(str(path))
        self.source = Snapshot(installed or path)
        self.home = Path.cwd() if installed else path.resolve().parent  # of what it imports
        self.configs: dict[str, Snapshot] = {}
        self.gpus: list[str] = []  # that its runs may use; none if they train on the CPU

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

    def check(self, to_parse: list[list[str]], to_rehearse: list[list[str]]) -> list[Plan]:
        """What each list of flags comes to, by the script itself. A mistake leaves no file."""
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            lists = [[self.pinned(flags, scratch) for flags in x] for x in (to_parse, to_rehearse)]
            exchange = scratch / "exchange.json"
            exchange.write_text(json.dumps([str(self.source.copy(scratch)), *lists]))
            process = subprocess.run(
                [sys.executable, "-P", "-c", PROBE, Path(__file__).parents[2], exchange],
                env=environment(self.home) | {"WANDB_MODE": "disabled", "PYTHONUTF8": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
            if process.returncode:
                last = one_line("".join(process.stderr.decode(errors="replace").splitlines()[-1:]))
                status = f"status {process.returncode}"
                raise UserError(f"{self.source.path} crashed as it set up, with {status}: {last}")
            if error := (reply := read_json(exchange)).get("error"):
                for file in (self.source, *self.configs.values()):
                    error = error.replace(str(file.copy(scratch)), str(file.path))
                raise UserError(error)
        self.gpus = self.gpus or reply["gpus"]
        return [Plan(**plan) for plan in reply["plans"]]

    def identity(self, settings: Settings, files: object) -> str:
        """The same for two runs only if their script, settings and files are, the seed apart."""
        return digest([self.source.sha256, essential(settings) | {"seed": None}, files])

    def job(self, log_dir: Path, flags: list[str], plan: Plan, seed: int) -> Job:
        """In the directory of an earlier run that imported the same code, or else in a new one.

        The name alone cannot tell: which modules a rehearsal imports depends on the whole grid.
        """
        parts = slug(plan.settings["env_id"]), slug(plan.settings["exp_name"])
        stem = "__".join([*parts, self.identity(plan.settings, plan.files)])
        earlier = filter(plan.has_made, sorted(log_dir.glob(f"{stem}*__{seed}")))
        new = (log_dir / f"{stem}{digest([plan.code, n])[:6]}__{seed}" for n in itertools.count())
        directory = next(x for x in itertools.chain(earlier, new) if not plan.differences(x))
        flags = [*self.pinned(flags, log_dir), "--seed", str(seed)]
        return Job(directory, self.source.copy(log_dir), self.home, flags, plan)
