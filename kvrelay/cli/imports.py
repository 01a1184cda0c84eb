"""Speeds up the large imports with which a part starts."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def hide_torch() -> None:
    """`transformers` imports torch whenever it can, which would cost seconds and hundreds of megabytes."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@contextmanager
def lasting() -> Iterator[None]:
    """What is made within is never collected. Looking for garbage in it would take a fifth of an import's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
