"""Speeds up the large imports with which a part starts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting() -> Iterator[None]:
    """What is made within is never collected. Looking for garbage in it would take a fifth of an import's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
