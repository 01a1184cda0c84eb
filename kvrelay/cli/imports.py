"""Speeds up the large imports with which a part starts."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def hide_torch() -> None:
    """Makes torch unimportable. `transformers` imports it if it can, which costs seconds and hundreds of megabytes."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@contextmanager
def lasting() -> Iterator[None]:
    """Turns garbage collection off for large imports, which it slows by a fifth, and freezes what they created."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
