"""How the twin is compiled, and kept on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import gymnasium as gym

try:
    import numba
    from numba.extending import register_jitable
except ImportError as error:
    message = 'numba is missing: run pip install ".[run-fast]" in the plainrl checkout'
    raise gym.error.DependencyNotInstalled(message) from error

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, and a division is not checked for zero, so that loops can use SIMD.
OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy"}


def compiled(function: Function) -> Function:
    """A function that is compiled into its callers. Called from Python, it stays Python."""
    register_jitable(forceinline=True, **OPTIONS)(function)
    return function


def cached(function: Function) -> Function:
    """A function for Python to call, whose machine code is kept on disk.

    numba notices an edit only in the function's own file, so the cache's name gets a digest of all
    that the code is made from. That also suits ranks which start at once: each renames a whole file
    into place, and files of one name hold the same code.
    """
    package = Path(__file__).parent
    sources = [*package.glob("*.py"), package / "model.json", package.parent / "learning_to_run.py"]
    digest = hashlib.sha256(numba.__version__.encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    function.__qualname__ += f"_{digest.hexdigest()[:16]}"
    return cast(Function, numba.njit(function, cache=True, **OPTIONS))
