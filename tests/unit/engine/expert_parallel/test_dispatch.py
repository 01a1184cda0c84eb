"""The built-in dispatcher among three ranks, which are threads on gloo."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from kvrelay.engine.expert_parallel.dispatch import (
    MAX_GATHERED_ROWS,
    NO_SLOT,
    CollectiveDispatcher,
    DispatchShape,
    Tokens,
)
from kvrelay.engine.quantization import dequantized, quantize

RANKS, SLOTS, PER_TOKEN, HIDDEN = 3, 2, 2, 16


def gloo_group(store, rank):
    group, kind = distributed.ProcessGroup(store, rank, RANKS), distributed.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    backend = distributed.ProcessGroupGloo(store, rank, RANKS, timedelta(seconds=60))
    group._register_backend(torch.device("cpu"), kind, backend)
    return group


def experts(tokens, slots):
    """The expert in slot `n` multiplies by `n + 1`."""
    is_here = (tokens.slots >= slots.start) & (tokens.slots < slots.stop)
    return dequantized(tokens.x).float() * (tokens.weights * (tokens.slots + 1) * is_here).sum(1, keepdim=True)


@pytest.mark.parametrize("convert", [torch.Tensor.bfloat16, quantize], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("most_rows", [7, MAX_GATHERED_ROWS + 1], ids=["all-gather", "all-to-all"])
def test_two_open_exchanges_bring_each_token_its_sum_also_if_a_rank_sends_or_gets_none(most_rows, convert, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()

    def batch(rows):
        slots = torch.randint(NO_SLOT, (RANKS - 1) * SLOTS, (rows, PER_TOKEN), dtype=torch.int32)  # none of the last's
        return Tokens(convert(torch.randn(rows, HIDDEN)), slots, torch.rand(rows, PER_TOKEN))

    def on_rank(rank, batches):
        shape = DispatchShape(gloo_group(store, rank), SLOTS, PER_TOKEN, HIDDEN, most_rows, torch.device("cpu"))
        own, dispatcher = range(rank * SLOTS, (rank + 1) * SLOTS), CollectiveDispatcher(shape)
        exchanges = [dispatcher.dispatch(each, most_rows) for each in batches]
        returning = [each.combine(experts(each.received(), own)) for each in exchanges]
        return [wait() for wait in returning]

    by_rank = [[batch(0), batch(0)], [batch(most_rows), batch(most_rows - 1)], [batch(1), batch(0)]]
    with ThreadPoolExecutor(RANKS) as threads:
        sums = list(threads.map(on_rank, range(RANKS), by_rank))
    torch.testing.assert_close(sums, [[experts(each, range(RANKS * SLOTS)) for each in own] for own in by_rank])
