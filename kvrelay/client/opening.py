"""Opens an update of several calls, and abandons one that will not be finished."""

import asyncio
from contextlib import suppress
from typing import Any

from kvrelay.client.connection import Connection, Json
from kvrelay.protocol.errors import RequestError


async def begin(connection: Connection, options: Json) -> Any:
    """The router opens it even if the caller leaves, and would then hold all requests until its timeout."""
    opening = asyncio.create_task(connection.control("/begin_weight_update", options))
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        with suppress(RequestError):
            await abandon(connection, (await opening)["update_id"])
        raise


async def abandon(connection: Connection, update_id: str) -> None:
    with suppress(RequestError):  # after a failure that it knows of, the router has done so
        await connection.control("/end_weight_update", {"update_id": update_id, "abandon": True})
