"""Request bodies: reading them within limits, decoding their JSON, and validating their fields."""

import asyncio
import codecs
import re
import warnings
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
)
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from msgspec import Raw, inspect

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.tokenizer import EmbedsPrompt, TokenIdsPrompt

MAX_BODY_BYTES = 16 * 2**20  # once inflated
MAX_HELD_BYTES = 256 * 2**20
BODY_SECONDS = 60
PIECE_BYTES = 2**16  # a body of up to one piece is read even if the budget is full
_SMALL_BYTES = 2**12  # of a body that takes less memory than its connection does

MAX_DEPTH = 64
MAX_VALUES = 2**21  # most of which can only be token ids
MAX_STRUCTURES = 2**17  # strings, arrays and objects, which cost far more than numbers
MAX_DIGITS = 100  # parsing an integer takes quadratic time
MAX_PROMPTS = 2048  # in one request, as for OpenAI's embeddings
_MAX_INNER_ITEMS = 128  # No list of integers inside another list may be longer.

MODEL = "model"  # the field or query parameter by which any request picks its model

_DIGITS, _BRACKETS = b"0123456789", b"[]{}"
_NORMALIZE_MARKS = bytes.maketrans(_DIGITS + _BRACKETS, b"0" * 10 + b"[][]")
_NO_MARKS = bytes(set(range(256)) - set(_DIGITS + _BRACKETS + b'",'))
_DEPTH_STEPS = bytes.maketrans(b"[]", b"\x01\xff")  # 1 and -1, as signed bytes
_TOO_MANY_DIGITS = b"0" * (MAX_DIGITS + 1)
_MAY_HOLD_IDS = ("prompt", "input_ids", "input_embeds", "input", "tokens")
_LIST_OF_LISTS = re.compile(rb"\[\s*+\[")
_LIST_OF_TABLES = re.compile(rb"\[\s*+\[\s*+\[")
_LIST_OF_NO_TEXTS = re.compile(rb'\[\s*+[^"]')
_MULTIPART_EXPECTED = "the body must be multipart/form-data whose only part, `file`, is one JSON value"

_T = TypeVar("_T")
Json = dict[str, Any]
Reserve = Callable[[int], None]  # takes bytes from the budget for bodies, and raises if there is no room
# Fields that would change the output but are not implemented, each with the values at which it has no effect.
Unsupported = Mapping[str, tuple[object, ...]]

# The true types of the fields that are decoded per prompt, for `RouteDoc.field_types`.
TOKEN_IDS_TYPES = list[int], list[list[int]]
PROMPT_TYPES = str, list[str], *TOKEN_IDS_TYPES

_PEEKED = web.RequestKey[AbstractAsyncContextManager[Json]]("peeked")

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_type_info = cache(inspect.type_info)

warnings.filterwarnings("ignore", module=r"aiohttp\.multipart")  # its warnings quote a client's malformed header


# Reading.


class JsonLimitScanner:
    """Checks the size and depth of JSON piece by piece, before parsing, as the parser blocks the event loop.

    Well-formedness is left to the parser, which stops at the first error.
    """

    def __init__(self) -> None:
        self._depth = self._commas = self._opened = self._quotes = 0
        self._escape = self._digits = b""  # what the previous piece ended in

    def add(self, piece: bytes) -> None:
        marks = self._marks_outside_strings(piece)
        self._commas += marks.count(b",")
        self._opened += marks.count(b"[")
        if self._commas >= MAX_VALUES:
            raise _too_large(f"has over {MAX_VALUES} values")
        if self._opened + self._quotes // 2 > MAX_STRUCTURES:
            raise _too_large(f"has over {MAX_STRUCTURES} strings, arrays and objects")

        numbers = self._digits + marks
        self._digits = numbers[-MAX_DIGITS:]
        if _TOO_MANY_DIGITS in numbers:
            raise MalformedRequest(f"the body has a number of over {MAX_DIGITS} digits")

        steps = memoryview(marks.translate(_DEPTH_STEPS, b"0,")).cast("b")
        depths = list(accumulate(steps, initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise MalformedRequest(f"the body's JSON is nested over {MAX_DEPTH} deep")
        if self._depth < 0:
            raise MalformedRequest("the body's JSON closes more than it opens")

    def _marks_outside_strings(self, piece: bytes) -> bytes:
        """Reduces the JSON outside strings to commas, `0` for any digit, and `[` and `]` for both kinds of bracket."""
        # `replace` is twice as fast if the length stays the same.
        unescaped = (self._escape + piece).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._escape = b"\\" if unescaped.endswith(b"\\") else b""
        parts = unescaped.translate(_NORMALIZE_MARKS, _NO_MARKS).split(b'"')
        outside = parts[self._quotes % 2 :: 2]
        self._quotes += len(parts) - 1
        return b"".join(outside)


def check_json_limits(whole: bytes) -> None:
    """Like `JsonLimitScanner`. A small text seldom has enough brackets or digits for a limit, even in its strings."""
    if len(whole) <= _SMALL_BYTES:
        marks = whole.translate(_NORMALIZE_MARKS, _NO_MARKS)
        if marks.count(b"[") <= MAX_DEPTH and _TOO_MANY_DIGITS not in marks:
            return
    JsonLimitScanner().add(whole)


@dataclass(eq=False, slots=True)
class _Upload:
    size: int = 0  # bytes counted against the budget
    timer: asyncio.Timeout | None = None  # None if the whole body had arrived before reading began
    is_evicted: bool = False


class BodyReader:
    """Reads request bodies, within limits on their size, their time, and the memory that they hold together.

    When the memory budget is full, the unfinished bodies that have gone longest without progress are evicted.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self._unfinished: OrderedDict[_Upload, asyncio.Timeout] = OrderedDict()  # oldest progress first

    def read(self, request: web.Request) -> AbstractAsyncContextManager[Json]:
        """Reads the body as JSON, whatever its content type says: `curl -d` labels JSON as a form."""
        peeked: AbstractAsyncContextManager[Json] | None = request.pop(_PEEKED, None)
        if peeked:
            return peeked
        _check_size(size := request.content_length or 0)
        if _is_compressed(request):
            return self.gather(request, _inflated(request), decode_fields)
        if not (0 < size <= _SMALL_BYTES and request.content.is_eof()):
            return self.gather(request, _pieces(request), decode_fields)
        check_json_limits(body := request.content.read_nowait())  # It has arrived, and needs no timer and no budget.
        return nullcontext(decode_fields(body))

    @asynccontextmanager
    async def peek(self, request: web.Request, name: str, *, removes: bool = False) -> AsyncIterator[object]:
        """Reads the body for one field. A `read` within the block takes the body over, and frees it as it ends."""
        async with AsyncExitStack() as reading:
            fields = await reading.enter_async_context(self.read(request))
            value, request[_PEEKED] = fields.pop(name, None) if removes else fields.get(name), _until(reading, fields)
            del fields
            try:
                yield value
            finally:
                request.pop(_PEEKED, None)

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
                late = RequestError(
                    f"the body did not arrive within {BODY_SECONDS} seconds", HTTPStatus.REQUEST_TIMEOUT
                )
                raise _budget_is_full() if upload.is_evicted else late from None
            finally:
                self._unfinished.pop(upload, None)
            yield decode(body)
        finally:
            self.held_bytes -= upload.size

    def reserving(self) -> AbstractContextManager[Reserve]:
        """Counts the bytes that a request keeps or fetches against the budget, until the block ends."""
        return _Reservation(self)

    async def _receive(self, upload: _Upload, pieces: AsyncIterator[bytes]) -> bytearray:
        body, scanner = bytearray(), JsonLimitScanner()
        async for piece in pieces:
            _check_size(len(body) + len(piece))
            self._hold(upload, len(piece))
            scanner.add(piece)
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


class _Reservation(msgspec.Struct):
    reader: BodyReader
    total: int = 0

    def __enter__(self) -> Reserve:
        return self._reserve

    def __exit__(self, *_: object) -> None:
        self.reader.held_bytes -= self.total

    def _reserve(self, size: int) -> None:
        if self.total + size > PIECE_BYTES and self.reader.held_bytes + size > MAX_HELD_BYTES:
            raise _budget_is_full()
        self.total += size
        self.reader.held_bytes += size


@asynccontextmanager
async def _until(reading: AsyncExitStack, fields: Json) -> AsyncIterator[Json]:
    async with reading:
        yield fields


def _budget_is_full() -> RequestError:
    return RequestError(
        f"the router holds its limit of {MAX_HELD_BYTES >> 20} MiB of bodies", HTTPStatus.TOO_MANY_REQUESTS
    )


async def read_admin_body(request: web.Request) -> Json:
    """Reads the optional body of an admin request, outside the budget that clients' bodies share."""
    if options := query_options(request):  # Ignoring `?tags=weights` would release everything.
        raise RequestError(f"{next(iter(options))[:200]!r} goes in a JSON body, and not in the query")
    if not request.body_exists:
        return {}
    async with BodyReader().read(request) as fields:
        return fields


def query_options(request: web.Request) -> dict[str, str]:
    """The query without `model`, which has picked the handler."""
    return {name: value for name, value in request.query.items() if name != MODEL}


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise _too_large(f"is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def _too_large(cause: str) -> RequestError:
    """The advice has the words by which LiteLLM and LangChain recognise a context overflow, whatever the status."""
    advice = "if its prompt is too long or exceeds the context window, shorten it"
    return RequestError(f"the body {cause}; {advice}", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _is_compressed(request: web.Request) -> bool:
    encoding = request.headers.get("Content-Encoding", "").lower()
    if encoding not in ("", "identity", "gzip", "deflate"):
        raise RequestError(
            f"the content encoding {encoding[:200]!r} is not gzip or deflate", HTTPStatus.UNSUPPORTED_MEDIA_TYPE
        )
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


def read_multipart_file(reader: BodyReader, request: web.Request, field: str) -> AbstractAsyncContextManager[Json]:
    """Like `BodyReader.read`, for a multipart form. The JSON in its part `file` becomes the body's only field."""

    def decode(file: bytearray) -> Json:
        file[: 3 * file.startswith(codecs.BOM_UTF8)] = b'{"%b":' % field.encode()  # in place, as it can be large
        file += b"}"
        if len(fields := decode_fields(file)) > 1:
            raise MalformedRequest(_MULTIPART_EXPECTED)
        return fields

    return reader.gather(request, _file_pieces(request), decode)


async def _file_pieces(request: web.Request) -> AsyncIterator[bytes]:
    if request.content_type != "multipart/form-data":
        raise MalformedRequest(_MULTIPART_EXPECTED)
    if options := query_options(request):
        raise RequestError(f"`{min(options)[:200]}` is not supported: this route takes no options; /generate does")
    try:
        parts = await request.multipart()
        part = await parts.next()
        if not isinstance(part, BodyPartReader) or part.name != "file":
            raise MalformedRequest(_MULTIPART_EXPECTED)
        while not part.at_eof():
            yield await part.read_chunk(PIECE_BYTES)
        if await parts.next() is not None:  # An option or a cache salt there would be ignored.
            raise MalformedRequest(_MULTIPART_EXPECTED)
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):  # a broken form
        raise MalformedRequest(_MULTIPART_EXPECTED) from None


# Decoding and validation.


def decode_fields(body: bytes | bytearray) -> Json:
    """Decodes a JSON object. A list that may hold token ids or embeddings stays raw, to be decoded per prompt."""
    try:
        fields = _decode_object(memoryview(body)[3 * body.startswith(codecs.BOM_UTF8) :])
        return {
            name: raw if name in _MAY_HOLD_IDS and _LIST_OF_NO_TEXTS.match(raw) else msgspec.json.decode(raw)
            for name, raw in fields.items()
        }
    except ValueError as error:
        raise MalformedRequest(f"the body is not a JSON object in UTF-8: {error}") from None


def parse(fields: Json, kind: type[_T], unsupported: Unsupported) -> _T:
    """Rejects `unsupported` fields, and validates the rest against the struct. A null counts as an absent field."""
    given = {name: value for name, value in fields.items() if value is not None}
    reject_unsupported(given, unsupported)
    return convert(given, kind)


def reject_unsupported(fields: Json, unsupported: Unsupported, place: str = "") -> None:
    """Raises if an unsupported field has a value with an effect. `place` is the object's path in the body."""
    for name in sorted(fields.keys() & unsupported.keys()):
        value = fields[name]  # 0 is not false here: `logprobs: 0` asks for the chosen tokens' logprobs
        neutral = (None, *unsupported[name])
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
            raise RequestError(f"`{place}{name}` is not supported")


def convert(value: object, kind: type[_T], name: str | None = None) -> _T:
    """Like `msgspec.convert`, but accepts 2.0 for 2, and reports a validation error as the client's."""
    try:
        try:
            return msgspec.convert(value, kind, str_keys=True)
        except msgspec.ValidationError as error:
            if "got `float`" not in str(error):
                raise
            return msgspec.convert(_with_whole_numbers(value, kind, MAX_PROMPTS), kind, str_keys=True)
    except msgspec.ValidationError as error:
        cause = str(error)
        if len(cause) > 400:  # The message can quote a value of any length, and ends with the field's path.
            cause = f"{cause[:200]}...{cause[-200:]}"
        raise MalformedRequest(f"`{name}`: {cause}" if name else cause) from error


def _with_whole_numbers(value: object, kind: type, max_items: int) -> object:
    """Turns 2.0 into 2 where `kind` wants an integer, as many languages write every number as a float.

    The type guides the conversion, so values that are passed on as they came (a schema, a tool call's arguments) do not
    change. A list of over `max_items` is skipped, as no list of integers may be longer.
    """
    return _floats_to_ints(value, _type_info(kind), max_items)


def _floats_to_ints(value: object, kind: inspect.Type, max_items: int) -> object:
    match kind, value:
        case inspect.IntType(), float(number) if number.is_integer():
            return int(number)
        case inspect.Metadata(type=inner), _:
            return _floats_to_ints(value, inner, max_items)
        case inspect.UnionType(types=members), _:
            for member in members:
                value = _floats_to_ints(value, member, max_items)
        case inspect.ListType(item_type=item), list(items) if len(items) <= max_items:
            return [_floats_to_ints(each, item, _MAX_INNER_ITEMS) for each in items]
        case inspect.StructType(fields=fields, tag_field=key, tag=tag), dict(given) if not key or given.get(key) == tag:
            kinds = {field.encode_name: field.type for field in fields if field.encode_name in given}
            return given | {name: _floats_to_ints(given[name], each, max_items) for name, each in kinds.items()}
    return value


def as_batch(prompt: object, name: str) -> tuple[Sequence[str | TokenIdsPrompt], bool]:
    """Returns the prompts in a text, a list of token ids, or a list of either, and whether they came as a batch."""
    if isinstance(prompt, str):
        return [prompt], False
    if isinstance(prompt, list):
        return convert(_within_limit(prompt, name), list[str], name), True
    if not isinstance(prompt, Raw):
        raise MalformedRequest(f"`{name}` is a text, a list of token ids, or a list of either")
    if _LIST_OF_LISTS.match(prompt):
        return [
            TokenIdsPrompt(each, name) for each in _within_limit(msgspec.json.decode(prompt, type=list[Raw]), name)
        ], True
    return [TokenIdsPrompt(prompt, name)], False


def as_id_batch(value: object, name: str) -> tuple[Sequence[str | TokenIdsPrompt], bool]:
    """Like `as_batch`, for a field that takes no text."""
    if not isinstance(value, Raw):
        raise MalformedRequest(f"`{name}` is a list of token ids, or a list of those, and not text")
    return as_batch(value, name)


def as_embeds(value: object, name: str) -> tuple[Sequence[EmbedsPrompt], bool]:
    """Returns the prompts in a list of embedding rows, or in a list of those, and whether they came as a batch."""
    if not isinstance(value, Raw):
        raise MalformedRequest(f"`{name}` is a list of rows of numbers, or a list of those")
    if _LIST_OF_TABLES.match(value):
        return [
            EmbedsPrompt(each, name) for each in _within_limit(msgspec.json.decode(value, type=list[Raw]), name)
        ], True
    return [EmbedsPrompt(value, name)], False


def _within_limit(prompts: list[_T], name: str) -> list[_T]:
    if len(prompts) > MAX_PROMPTS:
        raise RequestError(f"`{name}` has {len(prompts)} prompts; the limit is {MAX_PROMPTS}")
    return prompts


def per_prompt(value: object, prompts: int, name: str) -> list[Any]:
    """Returns a value for each prompt, from a field that holds one for all prompts or a list with one for each."""
    if not isinstance(value, list):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return value


def token_limit(value: int | None, name: str) -> int | None:
    if value is not None and value < 0:
        raise RequestError(f"`{name}` must be at least 0, not {value}")
    return value
