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
_GROWTH = 1 / 8  # for each answer, so that a full cluster turns about one request in nine away


async def feed(count: int, send: Send, patience: float, on_answer: Callable[[], None]) -> list[Any]:
    """The replies in order. One failure aborts the rest, as does a cluster that stays full for `patience` seconds."""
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
                    if monotonic() - answered_at > patience:
                        raise RequestError(f"{error}, and has been for {patience:g} s", error.status) from None
                    await asyncio.sleep(random.uniform(0.1, 1))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if count > 1 else str(error), error.status) from None
            else:
                window, answered_at = min(window + _GROWTH, MAX_IN_FLIGHT), monotonic()
                on_answer()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return replies
