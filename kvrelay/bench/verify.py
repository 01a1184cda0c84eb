"""Times a step that checks guesses, on one sequence."""

import random
import time
from typing import Any

import aiohttp
import msgspec

from kvrelay.bench.client import post
from kvrelay.protocol.errors import StartupError

_SETTLING_TOKENS = 16
_FEWEST_CHECKED = 0.9  # of the draft tokens that the steps have room for


async def measure(url: str, vocab_size: int, lengths: tuple[int, int], draft_tokens: int, repeats: int) -> list[float]:
    """The `verify1` workload: ms per speculative decoding step of one sequence.

    N-gram lookup proposes drafts only in text that repeats itself.
    """
    (prompt_tokens, new_tokens), runs = lengths, []
    async with aiohttp.ClientSession() as session:

        async def generate(prompt: list[int], count: int) -> tuple[float, dict[str, Any]]:
            sampling, started = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}, time.perf_counter()
            body = msgspec.json.encode({"input_ids": prompt, "sampling_params": sampling})
            reply = msgspec.json.decode(await post(session, f"{url}/generate", body))
            return time.perf_counter() - started, reply

        prompt = random.Random(0).choices(range(vocab_size), k=prompt_tokens)
        prompt += (await generate(prompt, _SETTLING_TOKENS))[1]["output_ids"]
        await generate(prompt, 1)  # so that all runs find it cached
        for _ in range(repeats):
            (first, _), (seconds, reply) = await generate(prompt, 1), await generate(prompt, new_tokens)
            steps = new_tokens - 1 - reply["meta_info"].get("spec_accept_token_num", 0)
            if (drafted := reply["meta_info"].get("spec_draft_token_num", 0)) < _FEWEST_CHECKED * draft_tokens * steps:
                needs = "--draft-model, or --draft-lookup with --shape llama-8b-echo"
                raise StartupError(f"verify1 needs {needs}; {steps} steps had {drafted} draft tokens")
            runs.append(1000 * (seconds - first) / steps)
    return runs
