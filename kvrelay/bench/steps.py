"""Times a colocated node's steps from outside, by the tokens of sequences that decode in them."""

import asyncio
import logging
from dataclasses import dataclass
from statistics import median

import numpy as np

from kvrelay.bench.bodies import COUNTED, Bodies
from kvrelay.bench.client import Client, Server, connect
from kvrelay.bench.stream import Stream
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.fitting import Sample
from kvrelay.sim.profile import Work
from kvrelay.sim.trace import BLOCK_TOKENS, Request

log = logging.getLogger(__name__)

_DECODE_ROWS = 1, 8, 32, 64, 128, 192, 256, 512
_PROMPT_ROWS = 16, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192
_ROWS_AFTER_A_PREFIX = 64, 512, 2048
_LONG_CONTEXTS = {8: 2**16, 32: 2**17, 128: 2**17}  # total context tokens, by batch size
_LONGEST_PREFIX = 48 * BLOCK_TOKENS
_NEW_TOKENS = 160
_COUNTED_STREAMS = 3  # per batch; usage in every chunk of every stream would keep the router busy
_CALM_CHUNKS = 3  # to wait for before and after a prompt


@dataclass(frozen=True, slots=True)
class Limits:
    """What the node can hold."""

    pool_tokens: int
    max_tokens: int
    step_tokens: int
    max_sequences: int


async def measure(server: Server, limits: Limits, probes: int) -> tuple[list[Sample], list[Sample]]:
    """Times a colocated node's steps from outside, by the ITL of sequences that decode in them.

    Returns samples of steps, and samples of the TTFT of requests that have only one uncached token.
    """
    longest = min(_LONGEST_PREFIX, min(limits.max_tokens, limits.pool_tokens) // 2 // BLOCK_TOKENS * BLOCK_TOKENS)
    if longest < 2 * BLOCK_TOKENS or min(limits.step_tokens, limits.max_sequences) < _PROMPT_ROWS[1]:
        raise StartupError("a profile needs --kv-tokens and --max-model-len 2048, --step-tokens and --max-sequences 64")
    async with connect(server, "completions") as client:
        timer = _Timer(client, server.vocab_size, probes, min(longest, 2048) - 64)
        steps = [await timer.decode(prompts) for prompts in _batches(limits)]
        max_rows, single_step_seconds = min(limits.step_tokens, longest), steps[0].seconds
        for rows in sorted({min(rows, max_rows) for rows in _PROMPT_ROWS}):
            steps.append(await timer.prompt(rows - 1, 0, single_step_seconds))
        firsts = [await timer.first_token(BLOCK_TOKENS)]
        for prefix in sorted({max(1, longest // BLOCK_TOKENS // part) * BLOCK_TOKENS for part in (6, 2, 1)}):
            firsts.append(await timer.first_token(prefix))
            for rows in sorted({min(rows, max_rows) for rows in _ROWS_AFTER_A_PREFIX}):
                steps.append(await timer.prompt(rows - 1, prefix, single_step_seconds))
    return steps, firsts


def _batches(limits: Limits) -> list[list[int]]:
    """The prompt lengths of each batch to time. Long ones are unequal, as in real traffic, which slows attention."""
    max_rows = min(limits.max_sequences, limits.step_tokens, limits.pool_tokens // (4 * _NEW_TOKENS))
    batches = [[32] * rows for rows in sorted({min(rows, max_rows) for rows in _DECODE_ROWS})]
    for rows, tokens in {min(rows, max_rows): tokens for rows, tokens in _LONG_CONTEXTS.items()}.items():
        mean = min(tokens // rows, limits.pool_tokens // rows // 2, limits.max_tokens // 3)
        lengths = np.linspace(0.25 * mean, 1.75 * mean, rows, dtype=int)
        batches.append(np.random.default_rng(rows).permutation(lengths).tolist())
    return batches


class _Timer:
    def __init__(self, client: Client, vocab_size: int, probes: int, max_new_tokens: int) -> None:
        self._client, self._probes, self._max_new_tokens = client, probes, max_new_tokens
        self._plain, self._counted = Bodies("ids", vocab_size, {}, (0,)), Bodies("ids", vocab_size, COUNTED, (1,))

    async def decode(self, prompts: list[int], new_tokens: int = _NEW_TOKENS) -> Sample:
        """Times a decode step of a batch of these prompts, which are sent at once."""
        makers = [self._counted] * _COUNTED_STREAMS + [self._plain] * len(prompts)
        bodies = [make(Request(prompt, new_tokens)) for make, prompt in zip(makers, prompts, strict=False)]
        streams = await asyncio.gather(*(self._send(body, Stream(new_tokens)) for body in bodies))
        start, end = max(stream.times[0] for stream in streams), min(stream.times[-1] for stream in streams)
        windows = (stream.progress(start + (end - start) / 8, end) for stream in streams[:_COUNTED_STREAMS])
        if not (paces := [ms / tokens for ms, tokens in windows if tokens >= _NEW_TOKENS // 8]):
            if 2 * new_tokens > self._max_new_tokens:
                raise StartupError(f"{len(prompts)} sequences never decoded together for long enough to be timed")
            return await self.decode(prompts, 2 * new_tokens)
        step_ms = median(paces)
        generated = sum(((start + end) / 2 - stream.times[0]) / step_ms for stream in streams)
        # capped: prefill steps are slower
        context = sum(prompts) + min(round(generated), len(prompts) * new_tokens * 5 // 8)
        return _noted(Work(len(prompts), context), step_ms / 1000)

    async def prompt(self, tokens: int, prefix: int, alone: float) -> Sample:
        """Times a prefill step, by how long it delays a sequence whose own steps take `alone` seconds."""
        found: list[Sample] = []
        for _ in range(4 * self._probes):  # the watched sequence may end too soon
            watched = Stream(self._max_new_tokens)
            decoding = asyncio.create_task(self._send(self._counted(Request(32, self._max_new_tokens)), watched))
            await _some_chunks(watched)
            while len(found) < self._probes and not watched.ended:
                body, start = self._plain(_after(prefix, tokens)), watched.times[-1]
                cached = (await self._send(body, Stream(1))).outcome().cached_tokens or 0
                if await _some_chunks(watched):
                    ms, steps = watched.progress(start, watched.times[-1])
                    work = Work.of([(32 + len(watched.times), 1), (cached, prefix + tokens - cached)])
                    found.append(Sample(work, ms / 1000 - (steps - 1) * alone))
            if decoding.cancel() or decoding.result():
                await asyncio.wait([decoding])
            if len(found) == self._probes:
                return _noted(*sorted(found, key=lambda sample: sample.seconds)[len(found) // 2])
        raise StartupError(f"no sequence decoded for long enough to time a prompt of {tokens} tokens")

    async def first_token(self, prefix: int) -> Sample:
        """Measures TTFT for one token after a cached prefix, which stays in the cache."""
        streams = [await self._send(self._plain(_after(prefix, 1)), Stream(1)) for _ in range(1 + self._probes)]
        ms = median(stream.times[0] - stream.sent for stream in streams[1:])
        return _noted(Work(1, prefix), ms / 1000, "request")

    async def _send(self, body: bytes, stream: Stream) -> Stream:
        await self._client.send(body, stream)
        if stream.error:
            raise StartupError(f"a request for the profile failed: {stream.error}")
        return stream


def _after(prefix: int, tokens: int) -> Request:
    return Request(prefix + tokens, 1, blocks=tuple(range(prefix // BLOCK_TOKENS)))


async def _some_chunks(stream: Stream) -> bool:
    """Waits for a few more chunks, and tells whether they came before the stream ended."""
    wanted = len(stream.times) + _CALM_CHUNKS
    while len(stream.times) < wanted and not stream.ended:  # noqa: ASYNC110  (a stream has no event for each chunk)
        await asyncio.sleep(0.001)
    return len(stream.times) >= wanted


def _noted(work: Work, seconds: float, what: str = "step") -> Sample:
    log.info("%s of %s: %.2f ms", what, work, 1000 * seconds)
    return Sample(work, seconds)
