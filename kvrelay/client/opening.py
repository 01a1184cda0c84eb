"""Opens an update of several calls, and abandons one that will not be finished."""

import asyncio
from contextlib import suppress
from typing import Any

from kvrelay.client.connection import Connection, Json
from kvrelay.protocol.errors import RequestError


async def begin(connection: Connection, options: Json) -> Any:
    """Opens a weight update of several calls.

    If this is cancelled, the router still opens the update. It is then abandoned, or it would block all requests.
    """
    opening = asyncio.create_task(connection.control("/begin_weight_update", options))
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        with suppress(RequestError):
            await abandon(connection, (await opening)["update_id"])
        raise


async def abandon(connection: Connection, update_id: str) -> None:
    with suppress(RequestError):  # the router may have abandoned it already, after a failure
        await connection.control("/end_weight_update", {"update_id": update_id, "abandon": True})
