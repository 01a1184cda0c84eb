"""Follows one streamed reply, and notes when its tokens arrive."""

import asyncio
from bisect import bisect_left, bisect_right
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from kvrelay.bench.summary import Outcome


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def said(self) -> str | None:
        return self.delta.content or self.delta.reasoning or self.delta.reasoning_content if self.delta else self.text


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Stream:
    """Records when the tokens of one streamed reply arrive. Times are in ms, on the client's clock."""

    def __init__(self, wanted_tokens: int) -> None:
        self.sent = self.ended = 0.0
        self.error: str | None = None
        self.begun = asyncio.Event()  # set by the first token, or by the end
        self._wanted_tokens, self._usage, self._finish = wanted_tokens, _Usage(), ""
        self._rest = b""
        self.times: list[float] = []  # arrival of each chunk that has text
        self._counts: list[int] = []  # tokens so far, from servers that put usage in every chunk
        self._first_steady = 0  # the chunk from which gaps count

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"", b"[DONE]"):
                self._note(_decode(event), now)

    def end(self, now: float, error: str | None = None) -> None:
        is_complete = self._finish not in ("", "abort", "error")
        self.error = self.error or error or (None if is_complete else "the reply was not a whole stream of tokens")
        self.ended = now
        self.begun.set()

    def forget_gaps(self) -> None:
        """Leaves the gaps so far out of `gaps` and of the outcome."""
        self._first_steady = max(0, len(self.times) - 1)

    def gaps(self) -> np.ndarray:
        """Inter-token latencies (ITL). Where the server counted a chunk's tokens, they share its gap equally."""
        gaps = np.diff(self.times[self._first_steady :])
        if len(self._counts) < len(self.times) or not len(gaps):
            return gaps
        tokens = np.diff(self._counts[self._first_steady :]).clip(1)
        return np.repeat(gaps / tokens, tokens)

    def progress(self, start: float, end: float) -> tuple[float, int]:
        """The time and the tokens from the first to the last of the chunks that arrived between `start` and `end`."""
        first, last = bisect_left(self.times, start), bisect_right(self.times, end) - 1
        if last <= first:
            return 0.0, 0
        first = bisect_right(self.times, self.times[first]) - 1  # some may have been read at once
        return self.times[last] - self.times[first], self._counts[last] - self._counts[first]

    def outcome(self) -> Outcome:
        if self.error:
            return Outcome(self.sent, self.ended - self.sent, self._wanted_tokens, error=self.error)
        usage, gaps = self._usage, self.gaps()
        tokens = usage.completion_tokens or len(self.times)
        intervals = len(gaps) if len(self._counts) == len(self.times) else tokens - 1
        return Outcome(
            self.sent,
            self.ended - self.sent,
            self._wanted_tokens,
            ttft_ms=self.times[0] - self.sent,
            tpot_ms=float(gaps.sum()) / intervals if len(gaps) and intervals else None,
            longest_gap_ms=float(gaps.max()) if len(gaps) else None,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            output_tokens=tokens,
            chunks=len(self.times),
        )

    def _note(self, chunk: _Chunk, now: float) -> None:
        self._usage = chunk.usage or self._usage
        if chunk.error:
            self.error = f"in the stream: {chunk.error}"
        for choice in chunk.choices or ():
            self._finish = choice.finish_reason or self._finish
            if choice.said or (choice.finish_reason and not self.times):  # tokens can decode to nothing
                self.times.append(now)
                self.begun.set()
                if chunk.usage and chunk.usage.completion_tokens:
                    self._counts.append(chunk.usage.completion_tokens)
