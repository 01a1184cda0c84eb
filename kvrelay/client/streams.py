"""Hands a stream's events from the background thread to its reader. Dropping the iterator aborts the requests."""

import asyncio
from collections.abc import AsyncIterator, Iterator

from kvrelay.client.batches import Batch
from kvrelay.client.connection import Connection, Json
from kvrelay.client.feeding import feed

_Events = asyncio.Queue[Json | Exception | None]

_UNREAD_EVENTS = 16  # beyond these the sockets fill up, and the router merges steps


def events(connection: Connection, batch: Batch) -> Iterator[Json]:
    """Passes a stream's events from the engine's thread to the caller. Dropping the iterator aborts the requests."""
    queue = _Events(_UNREAD_EVENTS)
    filling = connection.background.submit(_fill(connection, batch, queue))
    try:
        while event := connection.background.run(_next(queue)):
            yield event
    finally:
        filling.cancel()


async def async_events(connection: Connection, batch: Batch) -> AsyncIterator[Json]:
    queue = _Events(_UNREAD_EVENTS)
    filling = connection.background.submit(_fill(connection, batch, queue))
    try:
        while event := await connection.background.awaited(_next(queue)):
            yield event
    finally:
        filling.cancel()


async def _fill(connection: Connection, batch: Batch, queue: _Events) -> None:
    async def send(index: int) -> None:
        await connection.stream("/generate", batch.bodies[index], lambda event: queue.put(batch.placed(index, event)))

    try:
        await feed(len(batch.bodies), send, connection.timeout, lambda: None)
    except Exception as error:
        await queue.put(error)
    else:
        await queue.put(None)


async def _next(queue: _Events) -> Json | None:
    event = await queue.get()
    if isinstance(event, Exception):
        raise event
    return event
