"""Reads request bodies, within limits on their size, their time, and the memory that they hold together."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api.bodies import Json, decode_fields
from kvrelay.router.api.outline import Outline

MAX_BODY_BYTES = 16 * 2**20  # once inflated
MAX_HELD_BYTES = 256 * 2**20
BODY_SECONDS = 60
PIECE_BYTES = 2**16  # a body of up to one piece is never turned away for the others' sake


class Uploads:
    def __init__(self) -> None:
        self.held_bytes = 0

    def read(self, request: web.Request) -> AbstractAsyncContextManager[Json]:
        """The body as JSON, whatever its content type says: `curl -d` calls it a form."""
        _check_size(request.content_length or 0)
        return self.gather(_inflated(request) if _is_compressed(request) else _pieces(request), decode_fields)

    @asynccontextmanager
    async def gather(self, pieces: AsyncIterator[bytes], decode: Callable[[bytearray], Json]) -> AsyncIterator[Json]:
        """The bytes count as held until the block ends.

        What counts is what has come, so that a length that is only announced takes nothing from anybody.
        """
        body, outline, size = bytearray(), Outline(), 0
        try:
            async for piece in pieces:
                size += len(piece)
                self.held_bytes += len(piece)
                _check_size(size)
                outline.add(piece)
                body += piece
                if size > PIECE_BYTES:
                    if self.held_bytes > MAX_HELD_BYTES:
                        raise RequestError(f"the router holds its limit of {MAX_HELD_BYTES >> 20} MiB of bodies", 429)
                    await asyncio.sleep(0)  # pieces that are at hand, or are inflated, come without a pause
            yield decode(body)
        finally:
            self.held_bytes -= size


async def admin_fields(request: web.Request) -> Json:
    """The body of an operator's request, which may be left out. What clients hold never turns it away."""
    if request.query:  # to pass over `?tags=weights` would release everything
        raise RequestError(f"{next(iter(request.query))[:200]!r} goes in a JSON body, and not in the query")
    if not request.body_exists:
        return {}
    async with Uploads().read(request) as fields:
        return fields


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", 413)


def _is_compressed(request: web.Request) -> bool:
    encoding = request.headers.get("Content-Encoding", "").lower()
    if encoding not in ("", "identity", "gzip", "deflate"):
        raise RequestError(f"the content encoding {encoding[:200]!r} is not gzip or deflate", 415)
    return encoding in ("gzip", "deflate")


async def _pieces(request: web.Request) -> AsyncIterator[bytes]:
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    while not request.content.at_eof():
        try:
            async with nullcontext() if request.content.is_eof() else asyncio.timeout_at(deadline):  # timers are dear
                piece = await request.content.read(PIECE_BYTES)
        except TimeoutError:
            raise RequestError(f"the body did not arrive within {BODY_SECONDS} seconds", 408) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise MalformedRequest("the body's chunked encoding is broken") from None
        yield piece


async def _inflated(request: web.Request) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # tells gzip from deflate by the header
    try:
        async for piece in _pieces(request):
            yield inflater.decompress(piece, PIECE_BYTES)
            while inflater.unconsumed_tail and not inflater.eof:
                yield inflater.decompress(inflater.unconsumed_tail, PIECE_BYTES)
            if inflater.unused_data:
                raise MalformedRequest("the compressed body goes on after its end")
    except zlib.error as error:
        raise MalformedRequest(f"the compressed body is broken: {error}") from None
    if not inflater.eof:
        raise MalformedRequest("the compressed body is cut short")
