"""Reads the JSON file in a form, within the limits that hold for any body."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api.bodies import decode_fields
from kvrelay.router.api.outline import Outline
from kvrelay.router.api.uploads import BODY_SECONDS, MAX_BODY_BYTES, MAX_HELD_BYTES, Uploads

_PIECE_BYTES = 2**16
_EXPECTED = "the body must be multipart/form-data whose only part, `file`, is one JSON value"


@asynccontextmanager
async def read_file(uploads: Uploads, request: web.Request, field: str) -> AsyncIterator[dict[str, Any]]:
    """As the one field of a body. It counts as held in the block."""
    body, outline, size = bytearray(b'{"%b":' % field.encode()), Outline(), 0
    try:
        async for piece in _pieces(request):
            size += len(piece)
            uploads.held_bytes += len(piece)
            if size > MAX_BODY_BYTES:
                raise RequestError(f"`file` is over the limit of {MAX_BODY_BYTES >> 20} MiB", 413)
            if uploads.held_bytes > MAX_HELD_BYTES:
                raise RequestError(f"the router holds its limit of {MAX_HELD_BYTES >> 20} MiB of bodies", 429)
            outline.add(piece)
            body += piece
            await asyncio.sleep(0)
        body += b"}"
        if len(fields := decode_fields(body)) > 1:
            raise MalformedRequest(_EXPECTED)
        yield fields
    finally:
        uploads.held_bytes -= size


async def _pieces(request: web.Request) -> AsyncIterator[bytes]:
    if request.content_type != "multipart/form-data":
        raise MalformedRequest(_EXPECTED)
    if request.query:
        raise RequestError(
            f"`{min(request.query)[:200]}` is not supported: this route takes no options; /generate does"
        )
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline):
            parts = await request.multipart()
            part = await parts.next()
        if not isinstance(part, BodyPartReader) or part.name != "file":
            raise MalformedRequest(_EXPECTED)
        while not part.at_eof():
            async with asyncio.timeout_at(deadline):
                piece = await part.read_chunk(_PIECE_BYTES)
            yield piece
        async with asyncio.timeout_at(deadline):
            if await parts.next() is not None:  # an option there, or a salt, would go unheeded
                raise MalformedRequest(_EXPECTED)
    except TimeoutError:
        raise RequestError(f"the body did not arrive within {BODY_SECONDS} seconds", 408) from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):  # a broken form
        raise MalformedRequest(_EXPECTED) from None
