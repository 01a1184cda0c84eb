"""Reads the JSON file in a form, within the limits that hold for any body."""

import codecs
import warnings
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api.bodies import Json, decode_fields
from kvrelay.router.api.uploads import PIECE_BYTES, Uploads

_EXPECTED = "the body must be multipart/form-data whose only part, `file`, is one JSON value"

warnings.filterwarnings("ignore", module=r"aiohttp\.multipart")  # its warnings quote a client's malformed header


def read_file(uploads: Uploads, request: web.Request, field: str) -> AbstractAsyncContextManager[Json]:
    """Like `BodyReader.read`, for a multipart form. The JSON in its part `file` becomes the body's only field."""

    def decode(file: bytearray) -> Json:
        file[: 3 * file.startswith(codecs.BOM_UTF8)] = b'{"%b":' % field.encode()  # in place, as it can be large
        file += b"}"
        if len(fields := decode_fields(file)) > 1:
            raise MalformedRequest(_EXPECTED)
        return fields

    return uploads.gather(request, _pieces(request), decode)


async def _pieces(request: web.Request) -> AsyncIterator[bytes]:
    if request.content_type != "multipart/form-data":
        raise MalformedRequest(_EXPECTED)
    if request.query:
        raise RequestError(
            f"`{min(request.query)[:200]}` is not supported: this route takes no options; /generate does"
        )
    try:
        parts = await request.multipart()
        part = await parts.next()
        if not isinstance(part, BodyPartReader) or part.name != "file":
            raise MalformedRequest(_EXPECTED)
        while not part.at_eof():
            yield await part.read_chunk(PIECE_BYTES)
        if await parts.next() is not None:  # An option or a cache salt there would be ignored.
            raise MalformedRequest(_EXPECTED)
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):  # a broken form
        raise MalformedRequest(_EXPECTED) from None
