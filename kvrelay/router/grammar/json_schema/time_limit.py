"""The limit on a translation's CPU time, and its pauses for the event loop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

MAX_CPU_SECONDS = 1.0

# Between releases of the GIL. Without them the event loop would wait 5 ms for it after each system call.
_SLICE_SECONDS = 0.0005


@dataclass(slots=True)
class _Limit:
    """Both times are on the thread's CPU clock."""

    deadline: float
    next_pause: float


_limit: ContextVar[_Limit | None] = ContextVar("limit", default=None)


@contextmanager
def time_limit() -> Iterator[None]:
    """Limits the CPU time of all translations in the block together. An enclosing limit stays in force."""
    now = time.thread_time()
    token = _limit.set(_limit.get() or _Limit(deadline=now + MAX_CPU_SECONDS, next_pause=now + _SLICE_SECONDS))
    try:
        yield
    finally:
        _limit.reset(token)


def check_time() -> None:
    """Raises `ValueError` once the limit is reached, and lets other threads run after each slice."""
    if (limit := _limit.get()) and (now := time.thread_time()) > limit.next_pause:
        if now > limit.deadline:
            raise ValueError(f"the request's schemas cannot be translated in {MAX_CPU_SECONDS:g} s of CPU time")
        limit.next_pause = now + _SLICE_SECONDS
        time.sleep(0)
