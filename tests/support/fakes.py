"""A device without tensors, whose tokens still depend on every page that a sequence reads."""

import zlib
from collections import deque

import numpy as np

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, Region, StoreAddress
from kvrelay.protocol.pages import PageKeyChain
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import SchedulerLimits
from kvrelay.scheduler.step import StepResult

VOCAB = 50
PAGE = 4


def next_token(tokens):
    return zlib.crc32(np.array(tokens, np.int32).tobytes()) % VOCAB


def answer(prompt, sampling):
    tokens = list(prompt)
    for _ in range(sampling.max_new_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in sampling.stop_ids:
            break
    return tokens[len(prompt) :]


class FakeDevice:
    """A token's KV is the token itself. Steps run only when `finish_step` is called, so they can be late."""

    def __init__(self, pages):
        self.kv = np.full((pages, PAGE), -1, np.int32)
        self.steps = deque()
        self._sampled = []

    def finish_step(self):
        sampled = []
        for span in self.steps.popleft():
            for position, token in enumerate(span.tokens, span.start):
                self.kv[span.pages[position // PAGE], position % PAGE] = token if token >= 0 else self._sampled[~token]
            sampled.append(next_token(self.kv[span.pages].ravel()[: span.start + len(span.tokens)]))
        self._sampled = sampled
        return StepResult(sampled)


def make_scheduler(pages=32, slots=8, step_tokens=10, reserved_tokens=0, tiers=None):
    return Scheduler(
        PagePool(pages, PAGE, slots), SchedulerLimits(VOCAB, pages * PAGE, step_tokens, reserved_tokens), tiers
    )


def reserve(pool, tokens, length):
    return pool.reserve(PageKeyChain(tokens, pool.page_size), len(tokens), length)


def cached(pool, tokens):
    return pool.cached_tokens(PageKeyChain(tokens, pool.page_size), len(tokens))


def record(name, role, max_tokens=1000, slots=8, **fingerprint):
    """The node's name is also its incarnation."""
    rank = RankAddress(
        1, name.encode(), (StoreAddress(0, ((Region(0, 1, max_tokens // PAGE),),), (Region(0, 64, slots),)),)
    )
    fields = {"model": "m", "tokenizer": "t", "kv_dtype": "float32", "page_size": PAGE, "transfer": "local"}
    return NodeRecord(
        name, name, role, "tcp://127.0.0.1:1", "", Fingerprint(**fields | fingerprint), max_tokens, (rank,), 1000
    )
