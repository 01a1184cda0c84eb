"""Writes whole requests to files of JSON lines, on a thread of its own. Dumps give way; requests never do."""

import logging
import secrets
import tempfile
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from kvrelay.protocol.extras import Extras
from kvrelay.router.observe.logs import EVERYTHING, Decode, describe
from kvrelay.router.observe.visit import Visit

log = logging.getLogger(__name__)

FILE_TOKENS = 2**20  # A file is written at this size, whatever the threshold.
MAX_WAITING_TOKENS = 2 * FILE_TOKENS  # waiting for the disk
_TOKEN_BYTES = 50  # of memory
_SEQUENCE_TOKENS = 100  # The rest of a sequence takes as much memory as this many tokens.


class Dumps:
    """Writes whole requests to JSON-lines files, on a thread. If the disk is too slow, dumps are dropped."""

    def __init__(self, decode: Decode, folder: Path | None, threshold: int, max_bytes: float) -> None:
        self.folder, self.threshold = folder, threshold
        self._decode, self._max_bytes = decode, max_bytes
        self._gathered: list[Visit] = []
        self._tokens = 0
        self._writer = ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Future[None], int]] = deque()  # with their tokens
        self._files: deque[tuple[Path, int]] = deque()  # with their sizes; only the writer thread uses it
        self._bytes = 0

    def observe(self, visit: Visit) -> None:
        if self.folder is None or not visit.choices:
            return
        self._gathered.append(visit)
        for choice in visit.choices:
            self._tokens += _SEQUENCE_TOKENS + len(choice.prompt) + len(choice.tokens) + sum(map(len, choice.stops))
            if extras := choice.extras:
                choice.readings = None  # the reply is written, and a dump has no use for them
                self._tokens += _bytes_of(extras) // _TOKEN_BYTES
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

    def _write(self, folder: Path, contexts: list[Visit]) -> None:
        name = f"requests-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
        partial, path = folder / f"{name}.partial", folder / f"{name}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.touch(0o600, exist_ok=False)  # prompts are private
            with partial.open("wb") as file:
                lines = (msgspec.json.encode(describe(visit, EVERYTHING, self._decode)) + b"\n" for visit in contexts)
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


def _bytes_of(extras: Extras) -> int:
    shaping = len(extras.shaping.bias) * _TOKEN_BYTES + len(extras.shaping.processor_params) if extras.shaping else 0
    return len(extras.embeds) + shaping + (len(extras.grammar.text) if extras.grammar else 0)


def writable(folder: Path) -> Path:
    """Creates the folder, and raises now the `OSError` that would otherwise come when the first file is written."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder.resolve()
