"""Stages of a request's work on the event loop, which requests that arrive together go through side by side.

The code for one request is too large for the CPU's instruction cache and branch predictor. If each stage runs for all
waiting requests before the next one starts, a short request takes about a third less CPU time. A request that is alone
loses a few microseconds at each boundary.
"""

import types
from collections.abc import Generator


@types.coroutine
def next_stage() -> Generator[None, None, None]:
    """Lets the other requests finish the current stage. Like `asyncio.sleep(0)`, without its two frames."""
    yield
