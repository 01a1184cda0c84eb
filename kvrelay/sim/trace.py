"""The requests that are replayed, and how a trace is made to load a larger cluster."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from itertools import takewhile
from math import ceil
from random import Random

from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest


class SyntheticPrompts:
    """Generates token ids that are equal exactly where the requests' block ids are."""

    VOCAB = 128  # a byte each in a message

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def __call__(self, request: TraceRequest) -> list[int]:
        tokens = [0] * request.prompt_tokens
        for start, block in zip(range(0, len(tokens), BLOCK_TOKENS), [*request.blocks, object()], strict=False):
            number = self._numbers.setdefault(block, len(self._numbers) + 1)
            tokens[start : start + 5] = [number >> shift & 127 for shift in range(0, 35, 7)]
        del tokens[request.prompt_tokens :]
        return tokens


def trace_seconds(trace: list[TraceRequest]) -> float:
    """The trace's duration, including one mean gap after the last arrival. Needs two distinct arrival times."""
    return trace[-1].at * (1 + 1 / (len({request.at for request in trace}) - 1))


def scale_trace(trace: list[TraceRequest], rate: float, seconds: float) -> list[TraceRequest]:
    """A trace of about `rate` requests/s for `seconds`, made by adding users of the same kind, not by speeding them up.

    Copies of the trace play at once, each from another offset. Within a copy, prefixes are shared as in the trace and
    after the same delays. Between copies, only the blocks that most requests have are shared, such as a system prompt.
    A fractional copy keeps that fraction of its conversations.
    """
    duration, times = trace_seconds(trace), [request.at for request in trace]
    copies, common = rate * duration / len(trace), _common_blocks(trace)
    numbers, requests = dict[object, int](), []
    for copy in range(ceil(copies)):
        rng, kept = Random(copy), dict[int, bool]()
        start = copy * 0.618034 % 1 * duration  # spreads any number of copies evenly
        for lap in range(ceil((start + seconds) / duration)):  # each lap has new users
            offset = start - lap * duration
            for index in range(bisect_left(times, offset), bisect_left(times, offset + seconds)):
                request = trace[index]
                conversation = next((2 * block for block in request.blocks if block not in common), 2 * index + 1)
                if kept.setdefault(conversation, rng.random() < copies - copy):
                    names = (block if block in common else (copy, lap, block) for block in request.blocks)
                    blocks = tuple(numbers.setdefault(name, len(numbers)) for name in names)
                    requests.append(
                        TraceRequest(request.prompt_tokens, request.output_tokens, request.at - offset, blocks)
                    )
    return sorted(requests, key=lambda request: request.at)


def _common_blocks(trace: list[TraceRequest]) -> set[int]:
    counts = Counter(block for request in trace for block in request.blocks)
    return {block for block, count in counts.items() if 2 * count > len(trace)}


def lru_hit_rate(trace: list[TraceRequest], tokens: int) -> float:
    """The share of prompt tokens that one cache of this size would supply, if each prompt entered it on arrival."""
    cache, hits = OrderedDict[int, int](), 0  # tokens by block
    held = 0
    for request in trace:
        blocks = request.blocks[: ceil(request.prompt_tokens / BLOCK_TOKENS)]
        hits += min(BLOCK_TOKENS * len([*takewhile(cache.__contains__, blocks)]), request.prompt_tokens - 1)
        for index, block in reversed([*enumerate(blocks)]):  # a prefix outlasts what follows it
            held -= cache.pop(block, 0)
            cache[block] = min(BLOCK_TOKENS, request.prompt_tokens - index * BLOCK_TOKENS)
            held += cache[block]
        while held > tokens:
            held -= cache.popitem(last=False)[1]
    return hits / sum(request.prompt_tokens for request in trace)
