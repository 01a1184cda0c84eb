"""Keeps as many of a batch's requests under way as the cluster takes."""

import asyncio
import random
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from kvrelay.client.connection import MAX_IN_FLIGHT, Full
from kvrelay.protocol.errors import RequestError

Send = Callable[[int], Coroutine[Any, Any, Any]]  # given a request's index

_FIRST_WINDOW = 1024  # well within what one decode node takes by default
_GROWTH = 1 / 8  # per reply, so that a full cluster rejects about one request in nine


async def feed(count: int, send: Send, full_timeout: float, on_reply: Callable[[], None]) -> list[Any]:
    """Sends `count` requests, with as many in flight as the cluster accepts, and returns the replies in order.

    The window shrinks on a 429 and grows with each reply. One failure aborts the rest, and so does a cluster that stays
    full for `full_timeout` seconds.
    """
    replies: list[Any] = [None] * count
    waiting, window, answered_at = deque(range(count)), float(_FIRST_WINDOW), monotonic()
    running: dict[asyncio.Task[Any], int] = {}
    ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
    try:
        while waiting or running:
            while waiting and len(running) < int(window):
                task = asyncio.create_task(send(waiting[0]))
                task.add_done_callback(ended.put_nowait)
                running[task] = waiting.popleft()
            index = running.pop(task := await ended.get())
            try:
                replies[index] = task.result()
            except Full as error:
                waiting.appendleft(index)
                window = max(1, len(running))
                if not running:
                    if monotonic() - answered_at > full_timeout:
                        raise RequestError(f"{error}, and has been for {full_timeout:g} s", error.status) from None
                    await asyncio.sleep(random.uniform(0.1, 1))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if count > 1 else str(error), error.status) from None
            else:
                window, answered_at = min(window + _GROWTH, MAX_IN_FLIGHT), monotonic()
                on_reply()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return replies
