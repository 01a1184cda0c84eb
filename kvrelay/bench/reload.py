"""Times a prompt's first token when it is computed, and again when its pages have to come from host memory."""

import asyncio
import time
from statistics import median

import aiohttp
import msgspec
import numpy as np

from kvrelay.bench.client import post
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError

_PROMPTS_A_RUN = 3


async def measure(url: str, vocab_size: int, tokens: int, repeats: int) -> dict[str, list[float]]:
    """The `reload` workload: TTFT in ms when a prompt is computed, and when its KV is loaded from the host cache.

    The prompts of a run evict each other from the device's pool.
    """
    rng, runs = np.random.default_rng(1), {"kvrelay": list[float](), "recomputed": list[float]()}
    async with aiohttp.ClientSession() as session:

        async def first_token(prompt: np.ndarray) -> float:
            body = msgspec.json.encode({"prompt": prompt.tolist(), "max_tokens": 1, "temperature": 0})
            await asyncio.sleep(0.1)  # lets the previous prompt reach the host cache
            started = time.perf_counter()
            await post(session, f"{url}/v1/completions", body)
            return 1000 * (time.perf_counter() - started)

        for _ in range(repeats):
            prompts = rng.integers(vocab_size, size=(_PROMPTS_A_RUN, tokens + 1))  # the last is always computed
            runs["recomputed"].append(median([await first_token(prompt) for prompt in prompts]))
            before = await _loaded_tokens(url)
            runs["kvrelay"].append(median([await first_token(prompt) for prompt in prompts]))
            if await _loaded_tokens(url) - before != _PROMPTS_A_RUN * tokens:
                flags = f"--kv-tokens {2 * tokens} --host-cache-tokens {4 * tokens}"
                raise StartupError(
                    f"the prompts did not come whole from host memory; use one prefill node, and {flags}"
                )
    return runs


async def _loaded_tokens(url: str) -> int:
    return sum(node["host_hit_tokens"] for node in (await read_cluster(url))["nodes"])
