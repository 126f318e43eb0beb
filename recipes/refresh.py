"""Write the patches anew, after a script has changed or a recipe has been edited.

    python -m recipes.refresh                # carry every patch over to today's scripts
    python -m recipes.refresh ppo_lstm.py    # take this edited file as its recipe's result

The lines that open each patch stay as they are.
"""

import difflib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path(__file__).parent


def script_of(patch: Path) -> Path:
    """The script that it changes, which the diff's first line names."""
    return FOLDER.parent / patch.read_text("utf-8").split("\n--- ")[1].split("\n")[0]


def apply(patch: Path, output: Path, script: Path | None = None) -> None:
    """All of its context must match: with fuzz, added lines can land anywhere."""
    command = ["patch", "--silent", "--force", "--fuzz=0", "--output", str(output)]
    files = [str(script or script_of(patch)), str(patch)]
    subprocess.run([*command, *files], check=True, capture_output=True)


def rewrite(patch: Path, result: Path) -> None:
    script = script_of(patch)
    opening = patch.read_text("utf-8").split("\n--- ")[0]
    old = script.read_text("utf-8").splitlines(keepends=True)
    new = result.read_text("utf-8").splitlines(keepends=True)
    if any(line.startswith("<<<<<<<") for line in new):
        sys.exit(f"{result} still has a conflict")
    diff = difflib.unified_diff(old, new, script.name, f"{patch.stem}.py", n=2)
    patch.write_text(f"{opening}\n{''.join(diff)}", "utf-8", newline="\n")


def git(*words: str | Path) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *words], cwd=FOLDER.parent, capture_output=True)


def versions_of(script: Path) -> Iterator[bytes]:
    """Today's, and then those that were committed, from the newest on."""
    yield script.read_bytes()
    for commit in git("log", "--format=%H", "--", script.name).stdout.decode().split():
        yield git("show", f"{commit}:./{script.name}").stdout


def carry_over(patch: Path, result: Path) -> str | None:
    """Apply it to the newest script that it fits, and merge in what has changed since.

    Returns what is left to do by hand, if anything.
    """
    script, base = script_of(patch), result.with_name("base.py")
    for version in versions_of(script):
        base.write_bytes(version)
        try:
            apply(patch, result, base)
        except subprocess.CalledProcessError:
            continue
        if git("merge-file", result, base, script.resolve()).returncode:
            return f"settle the conflicts that are marked in {result}"
        return None
    try:
        apply(patch, result)  # this leaves the hunks that do not fit in a file of their own
    except subprocess.CalledProcessError:
        return f"add the hunks of {result}.rej to {result}"
    return None


def refresh_all() -> None:
    chores = []
    for patch in sorted(FOLDER.glob("*.patch")):
        result = Path(tempfile.mkdtemp(), f"{patch.stem}.py")
        chore = carry_over(patch, result)
        if chore:
            chores.append(f"{chore}, then: python -m recipes.refresh {result}")
        else:
            rewrite(patch, result)
            shutil.rmtree(result.parent)
    if chores:
        sys.exit("\n".join(chores))


def main(edited: list[Path]) -> None:
    if not edited:
        refresh_all()
    for result in edited:
        patch = FOLDER / f"{result.stem}.patch"
        if not (result.is_file() and patch.is_file()):
            sys.exit(f"{result} must be a file that is named after a patch in {FOLDER}")
        rewrite(patch, result)


if __name__ == "__main__":
    main([Path(word) for word in sys.argv[1:]])
