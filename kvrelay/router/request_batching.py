"""Batching of requests on the event loop: those that arrive together do each part of their work side by side.

The code for one request is too large for the CPU's instruction cache and branch predictor. If each part runs for all
waiting requests before the next one starts, a short request takes up to a third less CPU time. A request that is alone
loses a few microseconds at each yield.
"""

import asyncio
import types
from collections.abc import Generator
from time import monotonic

_ITERATIONS_TO_SUBMIT = 6  # of the event loop, from a chat's headers to its message to a node
_MAX_WAIT_SECONDS = 0.005  # beside many streams, one iteration of the event loop can take this long


@types.coroutine
def yield_to_batch() -> Generator[None, None, None]:
    """Lets the batch's other requests come this far. Like `asyncio.sleep(0)`, without its two frames."""
    yield


class RequestBatcher:
    """Holds new requests while an earlier batch is on its way to the nodes, and then starts them together.

    Otherwise a steady flow of requests would be spread over all parts of the work, with only a few in each.
    """

    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []
        self._loop: asyncio.AbstractEventLoop | None = None  # while a batch is on its way

    async def wait_for_turn(self) -> None:
        if self._loop:
            self._waiting.append(turn := self._loop.create_future())
            await turn
        else:
            self._loop = asyncio.get_running_loop()
            self._count_down(self._loop, _ITERATIONS_TO_SUBMIT, monotonic() + _MAX_WAIT_SECONDS)

    def _count_down(self, loop: asyncio.AbstractEventLoop, iterations: int, deadline: float) -> None:
        """Runs once in each iteration of the event loop, for as long as batches follow each other."""
        if iterations and monotonic() < deadline:
            loop.call_soon(self._count_down, loop, iterations - 1, deadline)
        elif self._waiting:
            batch, self._waiting = self._waiting, []
            for turn in batch:
                if not turn.cancelled():
                    turn.set_result(None)
            loop.call_soon(self._count_down, loop, _ITERATIONS_TO_SUBMIT, monotonic() + _MAX_WAIT_SECONDS)
        else:
            self._loop = None
