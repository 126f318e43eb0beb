"""Write the patches anew, after a script has changed or a recipe has been edited.

    python -m recipes.refresh                # carry every patch over to today's scripts
    python -m recipes.refresh ppo_lstm.py    # take this edited file as its recipe's result

The lines that open each patch stay as they are.
"""

import difflib
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent


def script_of(patch: Path) -> Path:
    """The script that it changes, which the diff's first line names."""
    return FOLDER.parent / patch.read_text("utf-8").split("\n--- ")[1].split("\n")[0]


def apply(patch: Path, output: Path, fuzz: int = 0) -> None:
    command = ["patch", "--silent", "--force", f"--fuzz={fuzz}", "--output", str(output)]
    subprocess.run([*command, script_of(patch), patch], check=True)


def rewrite(patch: Path, result: Path) -> None:
    script, opening = script_of(patch), patch.read_text("utf-8").split("\n--- ")[0]
    old, new = (path.read_text("utf-8").splitlines(keepends=True) for path in (script, result))
    diff = difflib.unified_diff(old, new, script.name, f"{patch.stem}.py", n=2)
    patch.write_text(f"{opening}\n{''.join(diff)}", "utf-8", newline="\n")


def main(edited: list[Path]) -> None:
    for result in edited:
        rewrite(FOLDER / f"{result.stem}.patch", result)
    for patch in [] if edited else sorted(FOLDER.glob("*.patch")):
        result = Path(tempfile.mkdtemp(), f"{patch.stem}.py")
        try:
            apply(patch, result, fuzz=2)
        except subprocess.CalledProcessError:
            sys.exit(
                f"add the hunks of {result}.rej by hand, then: python -m recipes.refresh {result}"
            )
        rewrite(patch, result)
        result.unlink()


if __name__ == "__main__":
    main([Path(word) for word in sys.argv[1:]])
