"""How often `plainrl check` is wrong.

python -m benchmarks.check faults               # which planted faults does it find?
python -m benchmarks.check seeds 101 102 103    # does a script or a recipe ever fail?
"""

import io
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.faults import FAULTS, ROOT, plant, write_copy
from plainrl.check import main as check


def sound_scripts() -> list[str]:
    """The names of all scripts and recipes."""
    return [path.stem for path in sorted(ROOT.glob("*.py")) + sorted(ROOT.glob("recipes/*.patch"))]


def failures(script: Path, flags: list[str]) -> list[str]:
    """The checks that it fails."""
    with redirect_stdout(io.StringIO()) as printed:
        check([str(script), "--", *flags])
    lines = printed.getvalue().splitlines()
    return [line.removeprefix("FAIL").strip() for line in lines if line.startswith("FAIL")]


def count_faults(names: list[str]) -> None:
    found = 0
    for name in names:
        fault = FAULTS[name]
        with tempfile.TemporaryDirectory() as folder:
            failed = failures(plant(fault, Path(folder)), fault.flags.split())
        found += any(fault.check in title for title in failed)
        print(f"{name} ({fault.script}): {'; '.join(failed) or 'MISSED'}", flush=True)
    print(f"{found} of {len(names)} faults failed the check that is meant for them")


def count_passes(seeds: list[str]) -> None:
    passes, names = 0, sound_scripts()
    for seed in seeds:
        for name in names:
            started = time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                failed = failures(write_copy(name, Path(folder)), ["--seed", seed])
            passes += not failed
            outcome = f"FAILED {'; '.join(failed)}" if failed else "passed"
            seconds = time.process_time() - started
            print(f"{name}, seed {seed}, {seconds:.1f} CPU seconds: {outcome}", flush=True)
    print(f"{passes} of {len(seeds) * len(names)} passed")


if __name__ == "__main__":
    if sys.argv[1:2] == ["faults"]:
        count_faults(sys.argv[2:] or list(FAULTS))
    elif sys.argv[1:2] == ["seeds"]:
        count_passes(sys.argv[2:])
    else:
        sys.exit(__doc__)
