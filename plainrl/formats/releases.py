"""Which of today's scripts plays an old run."""

from hashlib import sha256
from pathlib import Path

from plainrl.errors import UserError, read_json
from plainrl.formats.settings import script_of
from plainrl.importing import bundled

# How the SHA-256 of each released script begins: two releases of format 2, and format 3.
RELEASED = (
    "84f062f9f9cdb4bf 9bfb7ff6b4448666 fa4c39afbd56be85 4d7ae85c5532abbc 2a5211952ad24552",
    "85b6543a0b150565 991b58bfe150ae01 bffa1a418c7be792 c33c38c7742ff5ae a48c5ad3dc0a8d09",
    "903688d4a17e8ba3 7f9af2932ccc807f b11f09a732f2abd3 0e049890cafce014 85f7fcc2fd9a3a56",
)


def script_for(run: Path) -> Path:
    """The script that takes the place of an old run's script.py, which no longer runs."""
    name, own = script_of(read_json(run / "config.json")), run / "script.py"
    if own.exists() and not is_released(own):
        raise UserError(
            f"{own} is an edited script of an earlier release; merge your edits into today's "
            "as docs/formats.md shows, and name that with --script"
        )
    script = bundled(name)
    if script is None:
        raise UserError(f"{run} is from no script that is known; name one with --script")
    return script


def is_released(script: Path) -> bool:
    source = script.read_bytes().replace(b"\r\n", b"\n")  # as git may check it out on Windows
    return any(sha256(source).hexdigest()[:16] in release.split() for release in RELEASED)
