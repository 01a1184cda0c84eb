"""The record of one generation request (`RequestContext`), and how it is logged and dumped to files."""

import logging
import os
import re
import secrets
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import responses
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import SequenceOptions
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.routing.routed_sequence import AttemptRecord

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it
ID_HEADER = "X-Request-Id"
_SANE_ID = re.compile(r"[\w.:/+=@;-]{1,128}", re.ASCII)  # it goes into headers and logs

FULL_DETAIL = 3
_SHORT = 2048  # characters

FILE_TOKENS = 2**20  # A file is written at this size, whatever the threshold.
MAX_WAITING_TOKENS = 2 * FILE_TOKENS  # waiting for the disk
_TOKEN_BYTES = 50  # of memory
_SEQUENCE_TOKENS = 100  # The rest of a sequence takes as much memory as this many tokens.

_Json = dict[str, Any]


@dataclass(eq=False, slots=True)
class RequestContext:
    """The state of one generation request, from its headers to the last byte of its response."""

    method: str
    route: str
    headers: Mapping[str, str]
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    began: float = field(default_factory=time.monotonic)
    unix_time: float = field(default_factory=time.time)  # of `began`
    choices: list[Choice] = field(default_factory=list)  # once the request is found valid
    tenant: str = ""
    model: str = ""  # only on a router with named models or tenants
    ended: float = 0.0
    status: int = 200  # of a stream that ends in an error, the error's
    error: str | None = None  # as the client got it, so it may quote the client's own text

    @property
    def redacted_error(self) -> str | None:
        """The name of the error's status, for logs and traces that must hold no client's text."""
        return self.error and responses.get(self.status, "Client Closed Request")

    @property
    def owners(self) -> dict[str, str]:
        """The tenant and the model, where the router tells them apart."""
        return {name: value for name, value in (("tenant", self.tenant), ("model", self.model)) if value}

    def adopt_client_id(self, rid: object = None) -> None:
        """Takes the client's request id, if any. The header wins over the body's `rid`, as proxies have logged it."""
        for given in (rid, self.headers.get(ID_HEADER)):
            if isinstance(given, str) and _SANE_ID.fullmatch(given):
                self.id = given

    def fail(self, error: RequestError) -> None:
        """Keeps the first error, as a client may well disconnect on receiving it."""
        if self.error is None:
            self.status, self.error = error.status, str(error)

    def end(self) -> None:
        for choice in self.choices:
            choice.timeline.end()
        self.ended = time.monotonic()


@dataclass(slots=True)
class RequestLog:
    """Logs failed attempts and, with `--log-requests`, every request."""

    is_on: bool
    level: int

    def observe(self, context: RequestContext) -> None:
        for choice in context.choices:
            for number, attempt in enumerate(choice.timeline.attempts, 1):
                if attempt.failure and context.status != 429:  # an overloaded cluster needs no flood of lines as well
                    fields = {
                        "request_id": context.id,
                        "sequence": choice.index,
                        "attempt": number,
                        **_describe_attempt(attempt),
                    }
                    log.warning("an attempt failed", extra={"fields": fields})
        if self.is_on:
            log.info("a request ended", extra={"fields": describe_request(context, self.level)})


def describe_request(context: RequestContext, level: int) -> _Json:
    """The levels are SGLang's: 0 is metadata, 1 adds sampling parameters, 2 adds shortened texts, and 3 full texts."""
    return {
        "request_id": context.id,
        "route": context.route,
        **context.owners,
        "status": context.status,
        "error": context.error if level >= 2 else context.redacted_error,
        "began": round(context.unix_time, 6),
        "seconds": round(context.ended - context.began, 6),
        "sequences": [_describe_sequence(choice, level) for choice in context.choices],
    }


def _describe_sequence(choice: Choice, level: int) -> _Json:
    fields: _Json = {
        "prompt_tokens": len(choice.prompt),
        "cached_tokens": choice.cached_tokens,
        "completion_tokens": len(choice.tokens),
        "finish_reason": choice.finish,
        "timings": msgspec.to_builtins(choice.timeline.breakdown()) if choice.timeline.last_token else None,
        "attempts": [_describe_attempt(attempt) for attempt in choice.timeline.attempts],
    }
    if level >= 1:
        fields["sampling"] = msgspec.to_builtins(choice.sampling) | {"stop": choice.stops, "n": choice.num_samples}
        if choice.sequence_options:
            fields["sampling"] |= _describe_options(choice.sequence_options, level)
    # The ids of input embeddings stand for no text.
    prompt = [] if choice.sequence_options and choice.sequence_options.embeds else choice.prompt
    if level == 2:
        ids = prompt if len(prompt) <= 2 * _SHORT else prompt[:_SHORT] + prompt[-_SHORT:]
        fields |= {"prompt": _shorten(choice.tokenizer.decode(ids)), "text": _shorten(choice.text)}
    if level == FULL_DETAIL:
        fields |= {"prompt": choice.tokenizer.decode(prompt), "text": choice.text}
        fields |= {"input_ids": prompt, "output_ids": choice.tokens}
    return fields


def _describe_options(options: SequenceOptions, level: int) -> _Json:
    """A grammar, bad words and a plug-in's parameters are a client's text, so they appear only with the full prompt."""
    fields: _Json = {"input_embeds": True} if options.embeds else {}
    if options.media:
        fields["media_tokens"] = sum(piece.rows for piece in options.media)
    if params := options.logits_params:
        fields |= msgspec.to_builtins(replace(params, allowed_mask=b"", bad_words=[]), str_keys=True)
        if fields.pop("processor_params", None) and level == FULL_DETAIL:
            fields["processor_params"] = params.processor_params.decode()
        if params.allowed_mask:
            fields["allowed_tokens"] = int.from_bytes(params.allowed_mask).bit_count()
        if params.bad_words:
            fields["bad_words"] = params.bad_words if level == FULL_DETAIL else len(params.bad_words)
    if options.grammar:
        fields["grammar"] = (
            msgspec.to_builtins(options.grammar) if level == FULL_DETAIL else {"field": options.grammar.field}
        )
    if options.outputs:
        fields["wanted"] = msgspec.to_builtins(options.outputs)
    return fields


def _describe_attempt(attempt: AttemptRecord) -> _Json:
    return {
        "room": str(attempt.room),  # most readers of JSON would round it
        "decode_node": attempt.decode,
        "prefill_node": attempt.prefill,
        "seconds": attempt.ended and round(attempt.ended - attempt.started, 6),
        "failure": attempt.failure,
    }


def _shorten(text: str) -> str:
    return text if len(text) <= _SHORT else f"{text[: _SHORT // 2]} ... {text[-_SHORT // 2 :]}"


class RequestDumper:
    """Writes whole requests to JSON-lines files, on a thread. If the disk is too slow, dumps are dropped."""

    def __init__(self, folder: Path | None, threshold: int, max_bytes: float) -> None:
        self.folder, self.threshold = folder, threshold
        self._max_bytes = max_bytes
        self._gathered: list[RequestContext] = []
        self._tokens = 0
        self._writer = ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Future[None], int]] = deque()  # with their tokens
        self._files: deque[tuple[Path, int]] = deque()  # with their sizes; only the writer thread uses it
        self._bytes = 0

    def observe(self, context: RequestContext) -> None:
        if self.folder is None or not context.choices:
            return
        self._gathered.append(context)
        for choice in context.choices:
            self._tokens += _SEQUENCE_TOKENS + len(choice.prompt) + len(choice.tokens) + sum(map(len, choice.stops))
            if options := choice.sequence_options:
                choice.aux_outputs = None  # the response is written, and a dump has no use for them
                self._tokens += _bytes_of(options) // _TOKEN_BYTES
        if len(self._gathered) >= self.threshold or self._tokens >= FILE_TOKENS:
            self.flush()

    def flush(self, limit: float | None = None) -> None:
        while self._waiting and self._waiting[0][0].done():
            self._waiting.popleft()
        if sum(tokens for _, tokens in self._waiting) >= (limit or MAX_WAITING_TOKENS):
            log.warning("%d requests are not dumped, as the disk is too slow", len(self._gathered))
        elif self.folder and self._gathered:
            self._waiting.append((self._writer.submit(self._write, self.folder, self._gathered), self._tokens))
        self._gathered, self._tokens = [], 0

    def close(self) -> None:
        self.flush(limit=float("inf"))
        self._writer.shutdown()

    def _write(self, folder: Path, contexts: list[RequestContext]) -> None:
        name = f"requests-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
        partial, path = folder / f"{name}.partial", folder / f"{name}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.touch(0o600, exist_ok=False)  # prompts are private
            with partial.open("wb") as file:
                lines = (msgspec.json.encode(describe_request(context, FULL_DETAIL)) + b"\n" for context in contexts)
                size = sum(map(file.write, lines))
            self._rotate(partial.rename(path), size)
        except OSError as error:
            log.warning("%d requests are not dumped: %s", len(contexts), error)
            with suppress(OSError):
                partial.unlink()

    def _rotate(self, path: Path, size: int) -> None:
        self._files.append((path, size))
        self._bytes += size
        while self._bytes > self._max_bytes and len(self._files) > 1:
            oldest, size = self._files.popleft()
            self._bytes -= size
            oldest.unlink(missing_ok=True)


def _bytes_of(options: SequenceOptions) -> int:
    size = len(options.embeds) + (len(options.grammar.text) if options.grammar else 0)
    if params := options.logits_params:
        tokens = len(params.bias) + sum(map(len, params.bad_words))
        size += tokens * _TOKEN_BYTES + len(params.processor_params) + len(params.allowed_mask)
    return size


def ensure_writable(folder: Path) -> Path:
    """Creates the folder, and raises now the `OSError` that would otherwise come when the first file is written."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder.resolve()
