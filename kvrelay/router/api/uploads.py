"""Reads request bodies, within limits on their size, their time, and the memory that they hold together."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api.bodies import Json, decode_fields
from kvrelay.router.api.outline import Outline

MAX_BODY_BYTES = 16 * 2**20  # once inflated
MAX_HELD_BYTES = 256 * 2**20
BODY_SECONDS = 60
PIECE_BYTES = 2**16  # a body of up to one piece is read even if the budget is full


@dataclass(eq=False, slots=True)
class _Upload:
    size: int = 0  # bytes counted against the budget
    timer: asyncio.Timeout | None = None  # None if the whole body had arrived before reading began
    is_evicted: bool = False


class Uploads:
    """Reads request bodies, within limits on their size, their time, and the memory that they hold together.

    When the memory budget is full, the unfinished bodies that have gone longest without progress are evicted.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self._unfinished: OrderedDict[_Upload, asyncio.Timeout] = OrderedDict()  # oldest progress first

    def read(self, request: web.Request) -> AbstractAsyncContextManager[Json]:
        """Reads the body as JSON, whatever its content type says: `curl -d` labels JSON as a form."""
        _check_size(request.content_length or 0)
        return self.gather(request, _inflated(request) if _is_compressed(request) else _pieces(request), decode_fields)

    @asynccontextmanager
    async def gather(
        self, request: web.Request, pieces: AsyncIterator[bytes], decode: Callable[[bytearray], Json]
    ) -> AsyncIterator[Json]:
        """Reads and decodes `pieces`, whose bytes count against the budget until the block ends.

        Only received bytes count, so a client takes nothing from others by announcing a large `Content-Length`.
        """
        upload = _Upload()
        try:
            try:
                async with nullcontext() if request.content.is_eof() else asyncio.timeout(BODY_SECONDS) as upload.timer:
                    body = await self._receive(upload, pieces)
            except TimeoutError:
                late = RequestError(f"the body did not arrive within {BODY_SECONDS} seconds", 408)
                raise _budget_is_full() if upload.is_evicted else late from None
            finally:
                self._unfinished.pop(upload, None)
            yield decode(body)
        finally:
            self.held_bytes -= upload.size

    async def _receive(self, upload: _Upload, pieces: AsyncIterator[bytes]) -> bytearray:
        body, outline = bytearray(), Outline()
        async for piece in pieces:
            _check_size(len(body) + len(piece))
            self._hold(upload, len(piece))
            outline.add(piece)
            body += piece
            if len(body) > PIECE_BYTES:
                await asyncio.sleep(0)  # Buffered or decompressed pieces come without yielding to the event loop.
        return body

    def _hold(self, upload: _Upload, size: int) -> None:
        if upload.is_evicted:
            raise _budget_is_full()
        before, upload.size = upload.size, upload.size + size
        self.held_bytes += size
        if upload.timer:
            self._unfinished[upload] = upload.timer
            if upload.size // PIECE_BYTES > before // PIECE_BYTES:  # a trickle of bytes is no progress
                self._unfinished.move_to_end(upload)
        while self.held_bytes > MAX_HELD_BYTES and next(iter(self._unfinished), upload) is not upload:
            self._evict(*self._unfinished.popitem(last=False))
        if self.held_bytes > MAX_HELD_BYTES and upload.size > PIECE_BYTES:
            raise _budget_is_full()

    def _evict(self, upload: _Upload, timer: asyncio.Timeout) -> None:
        self.held_bytes -= upload.size
        upload.size, upload.is_evicted = 0, True
        if not timer.expired():
            timer.reschedule(0)


def _budget_is_full() -> RequestError:
    return RequestError(f"the router holds its limit of {MAX_HELD_BYTES >> 20} MiB of bodies", 429)


async def admin_fields(request: web.Request) -> Json:
    """Reads the optional body of an admin request, outside the budget that clients' bodies share."""
    if request.query:  # Ignoring `?tags=weights` would release everything.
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
    while not request.content.at_eof():
        try:
            piece = await request.content.read(PIECE_BYTES)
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
