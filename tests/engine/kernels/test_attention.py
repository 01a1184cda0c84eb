import numpy as np
import pytest
import torch

from kvrelay.engine.batch import Layout, Place
from kvrelay.engine.kernels.decode_attention import DecodeAttention
from kvrelay.engine.kernels.prefill_attention import prefill_attention, prefill_tiles
from kvrelay.engine.layers.attention import AttentionShape, GatheredAttention
from kvrelay.engine.layers.fp8 import FP8
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.step import Span

# Heads, KV heads, head size, page size, and whether the KV is in FP8.
SHAPES = [(4, 1, 128, 64, False), (6, 2, 64, 16, False), (2, 2, 32, 1, False), (4, 1, 128, 16, True)]


def scattered_step(spans, heads, kv_heads, dim, page_size, fp8, device, dtype):
    """A step whose pages lie anywhere in a pool that holds NaN wherever no sequence has written."""
    page_counts = [-(-(start + count) // page_size) for start, count in spans]
    pages = np.random.default_rng(0).permutation(sum(page_counts) + 3).astype(np.int32)
    tables = np.split(pages, np.cumsum(page_counts))
    plan = [Span([0] * count, start, table, Sampling(1)) for (start, count), table in zip(spans, tables, strict=False)]
    layout, place = Layout(plan, page_size), Place(page_size, 2 * page_size)  # the second layer of a band of two
    cache = torch.full((kv_heads, len(pages) * 2 * page_size, 2, dim), torch.nan, device=device)
    cache = cache.to(FP8 if fp8 else dtype)[:, page_size:]
    for span, end in enumerate(layout.ends):
        rows = layout.locate(place, np.array(span), np.arange(end))
        cache[:, rows] = torch.randn(kv_heads, end, 2, dim, device=device).to(cache.dtype)
    qkv = torch.randn(len(layout.tokens), heads + 2 * kv_heads, dim, device=device, dtype=dtype)
    reference = GatheredAttention(AttentionShape(heads, kv_heads, dim, dim**-0.5, None, None, place), None)
    reference.enter({"kv_rows": torch.zeros(0)}, None, layout)
    expected = reference.attend(qkv.float(), cache.float())
    return layout, qkv, cache, expected


def padded(table, device):
    return torch.from_numpy(np.vstack([table, np.zeros_like(table[:2])])).to(device)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "page_size", "fp8"), SHAPES)
def test_decode_attention_equals_torch(heads, kv_heads, dim, page_size, fp8, device, dtype, assert_close):
    spans = [(start, 1) for start in (0, 15, 16, 63, 64, 900, 150)]
    layout, qkv, cache, expected = scattered_step(spans, heads, kv_heads, dim, page_size, fp8, device, dtype)
    attention = DecodeAttention(len(spans), heads, kv_heads, dim, cache.dtype, device)
    pieces, pages = attention.pieces(layout), torch.from_numpy(layout.pages).to(device)
    assert pieces[:, 5].max() > 8, "the merge should take more than one round"

    for _layer in range(2):  # the second finds the counters as the first left them
        out = torch.full_like(expected, torch.nan, dtype=dtype)
        attention(qkv, cache, out, padded(pieces, device), pages, (page_size, 2 * page_size))
        assert_close(out, expected)


def test_pieces_cover_each_context_once_and_fit_their_buffers(device):
    random = np.random.default_rng(0)
    attention = DecodeAttention(200, 32, 8, 128, torch.float16, device)
    for _ in range(200):
        ends = random.integers(1, 2 ** random.integers(1, 17), size=random.integers(1, 200), endpoint=True)
        plan = [Span([0], end - 1, np.zeros(-(-end // 256), np.int32), Sampling(1)) for end in ends]
        rows, _, begin, end, _, _ = attention.pieces(Layout(plan, 256)).T
        assert len(rows) <= attention.max_pieces(len(plan))
        assert (begin < end).all()
        assert np.bincount(rows, end - begin).tolist() == ends.tolist()


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "page_size", "fp8"), SHAPES)
def test_prefill_attention_equals_torch(heads, kv_heads, dim, page_size, fp8, device, dtype, assert_close):
    spans = [(0, 2), (0, 129), (70, 128), (200, 5)]
    layout, qkv, cache, expected = scattered_step(spans, heads, kv_heads, dim, page_size, fp8, device, dtype)
    tiles = padded(prefill_tiles(layout, np.zeros(len(spans), np.int32)), device)

    out = torch.full_like(expected, torch.nan, dtype=dtype)
    prefill_attention(qkv, cache, out, tiles, torch.from_numpy(layout.pages).to(device), (page_size, 2 * page_size))
    assert_close(out, expected)
