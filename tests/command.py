"""How the tests run the `plainrl` command, and read what it leaves."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from plainrl.__main__ import main
from tests.scripts import ROOT, Process


def copy_stand_in(path):
    return Path(shutil.copy(ROOT / "tests/quick_script.py", path))


def start(*words, **options):
    """In a process and a session of its own, in the current directory."""
    return Process("plainrl", *words, cwd=Path.cwd(), launcher=[sys.executable, "-m"], **options)


class Command:
    """Runs it in this process, which is quicker."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *words, status=0):
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            self.stdout, self.stderr = self.capsys.readouterr()
            assert stop.code == status, self.stdout + self.stderr
        return self.stdout

    def refuses(self, *words, saying):
        assert not self(*words, status=2)
        assert len(self.stderr.splitlines()) == 1 and saying in self.stderr, self.stderr


def edit(old, new, path="idea.py"):
    assert old in Path(path).read_text(), old
    Path(path).write_text(Path(path).read_text().replace(old, new))


def stored(name, under="runs"):
    """That JSON file of each run, by the run's directory."""
    return {f.parent: json.loads(f.read_bytes()) for f in sorted(Path(under).glob(f"*/{name}"))}


def invocations(under="runs"):
    return [trace["invocations"] for trace in stored("run.json", under).values()]


def table_rows(text):
    """The cells of every Markdown table in it, without the headers."""
    lines = [line.strip("|") for line in text.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split(" | ")] for line in lines]
    rules = [i for i, row in enumerate(rows) if row[0].startswith("---")]
    return [row for i, row in enumerate(rows) if i not in rules and i + 1 not in rules]


@pytest.fixture
def plainrl(tmp_path, monkeypatch, capsys):
    """The command, in a directory that holds only idea.py, a copy of the stand-in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    copy_stand_in("idea.py")
    return Command(capsys)
