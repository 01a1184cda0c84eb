"""Sends sequences to a router as streamed completions, and times them."""

import asyncio
import time
from typing import Any

import aiohttp
import msgspec
import numpy as np
import uvloop

from kvrelay.bench.adapters import adapter_name
from kvrelay.bench.bodies import GREEDY_STREAM
from kvrelay.bench.client import post
from kvrelay.bench.workloads import Lengths, Workload
from kvrelay.protocol.errors import StartupError


class RouterTimer:
    """Times a batch of streamed completions on fresh random prompts."""

    def __init__(self, url: str, vocab_size: int) -> None:
        self._url, self._vocab_size = f"{url}/v1/completions", vocab_size
        self._random = np.random.default_rng(0)

    def __call__(self, workload: Workload, lengths: Lengths) -> float:
        options = [workload.options if n < (workload.with_options or len(lengths)) else {} for n in range(len(lengths))]
        if workload.adapters:
            options = [each | {"model": adapter_name(n % workload.adapters)} for n, each in enumerate(options)]
        requests = [(self._body(*pair, each), pair[1]) for pair, each in zip(lengths, options, strict=True)]
        return uvloop.run(self._time(requests))

    def _body(self, prompt_tokens: int, new_tokens: int, options: dict[str, Any]) -> bytes:
        prompt = self._random.integers(self._vocab_size, size=prompt_tokens).tolist()
        return msgspec.json.encode({"prompt": prompt, "max_tokens": new_tokens} | GREEDY_STREAM | options)

    async def _time(self, requests: list[tuple[bytes, int]]) -> float:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector) as session:
            started = time.perf_counter()
            await asyncio.gather(*(self._stream(session, body, new_tokens) for body, new_tokens in requests))
            return time.perf_counter() - started

    async def _stream(self, session: aiohttp.ClientSession, body: bytes, new_tokens: int) -> None:
        """A run counts only if every token was generated and no prompt token came from a cache."""
        events = await post(session, self._url, body)
        last = events.rsplit(b"\n\n", 3)[-3].removeprefix(b"data: ")  # the one before [DONE]
        usage = msgspec.json.decode(last).get("usage")
        if not usage or usage["completion_tokens"] != new_tokens or usage["prompt_tokens_details"]["cached_tokens"]:
            raise StartupError(f"a request for {new_tokens} tokens ended with {last.decode()}")
