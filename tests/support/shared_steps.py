"""Decode steps whose sequences share prefixes, for the tests and the benchmark of shared-prefix attention."""

from itertools import count, islice
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from kvrelay.engine.batch import HostBatch
from kvrelay.engine.layers.attention import TorchAttention
from kvrelay.kvcache.state_allocations import ABSENT
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span


class Branch(NamedTuple):
    """Tokens that follow those of the branches above. Without children it ends a sequence."""

    tokens: int
    children: tuple["Branch", ...] = ()
    drafts: int = 0  # draft tokens that follow a sequence, each as a span
    chunk: int = 1  # how many of a sequence's last tokens the step computes


def groups(number, members, shared, own):
    return [Branch(shared, (Branch(own),) * members)] * number


def shared_batch(branches, page_size, window=None, seed=0):
    """The step, in a shuffled order and on scattered pages. As in the prefix cache, only whole pages are shared."""
    fresh, found = count(), []

    def walk(branch, pages, length):
        length += branch.tokens
        needed = length // page_size if branch.children else -(-(length + branch.drafts) // page_size)
        pages = [*pages, *islice(fresh, needed - len(pages))]
        for child in branch.children:
            walk(child, pages, length)
        if not branch.children:
            found.append((pages, length - branch.chunk, branch.chunk))
            found.extend((pages, length + draft, 1) for draft in range(branch.drafts))

    for branch in branches:
        walk(branch, [], 0)
    random = np.random.default_rng(seed)
    scattered, plan = random.permutation(next(fresh)).astype(np.int32), []
    for pages, start, tokens in (found[index] for index in random.permutation(len(found))):
        plan.append(span := Span([0] * tokens, start, scattered[pages], SamplingParams(1)))
        if window:
            is_held = np.arange(len(pages)) >= (start + 1 - window) // page_size
            span.window_pages = (np.where(is_held, span.pages, np.int32(ABSENT)),)
    return HostBatch(plan, page_size)


def attention_sizes(max_spans, dtype, kv_dtype, device, max_tokens=2**17):
    """As much of `EngineSizes` as decode attention reads."""
    precision = SimpleNamespace(dtype=dtype, kv_dtype=kv_dtype)
    return SimpleNamespace(
        max_spans=max_spans, max_tokens=max_tokens, precision=precision, device=device, spec_config=None
    )


def padded_tables(tables, capacity, device):
    """The tables as a CUDA graph has them."""
    flat = {name: tables.get(name, np.zeros(0, np.int32)).ravel() for name in capacity}
    return {
        name: torch.from_numpy(np.pad(each, (0, capacity[name] - each.size))).to(device) for name, each in flat.items()
    }


def reference_attention(shape, batch, qkv, cache, scales=None, sinks=None):
    """In float32."""
    reference = TorchAttention(shape, None)
    reference.bind({"slot_mapping": torch.zeros(0)}, None, batch)
    return reference.attend(qkv.float(), cache.float(), scales, sinks)
