"""Seeds for environments, and for the global generators that many of them draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def derive_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds for one purpose. With `seed + i`, runs 1 and 2 would share all but one of theirs."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return [int(word) >> 1 for word in sequence.generate_state(count)]  # fits a signed 32-bit int


def seed_globals(seed: int, purpose: str) -> None:
    python_seed, numpy_seed = derive_seeds(seed, f"globals for {purpose}", 2)
    random.seed(python_seed)
    np.random.seed(numpy_seed)


@contextmanager
def fork_globals() -> Iterator[None]:
    """Afterwards, `random` and NumPy go on as if nothing had been drawn."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
