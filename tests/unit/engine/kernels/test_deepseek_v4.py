"""The kernels of DeepSeek-V4's attention and hyper-connections, beside their twins in torch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.checkpoint.families.deepseek_v4 import Compression
from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.engine.batch import HostBatch, MetadataPacker, PageLayout
from kvrelay.engine.kernels import hyper_connection as kernels
from kvrelay.engine.kernels.compressed_attention import attend
from kvrelay.engine.kernels.compressed_attention.backend import TritonCompressedAttention
from kvrelay.engine.layers.compressed_attention import (
    CompressedAttentionShape,
    CompressedCacheShape,
    Compressor,
    TorchCompressedAttention,
)
from kvrelay.engine.layers.hyper_connection import HyperConnection, Residual, read_streams
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.rope import make_cos_sin_cache
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU

PAGE_SIZE, PAGES, INDEX_HEADS, INDEX_DIM = 8, 48, 24, 16
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02}


def assert_close(ours, expected):
    torch.testing.assert_close(ours.float().cpu(), expected, atol=TOLERANCES[ours.dtype], rtol=0.0, equal_nan=True)


def cast(tensor, device, dtype):
    return tensor.to(device, dtype, copy=True)


@pytest.mark.parametrize(
    ("rows", "count", "hidden", "has_block", "dtype"),
    [(3, 4, 96, True, "float16"), (2, 3, 40, True, "float32"), (6, 4, 544, False, "float32")],
    indirect=["dtype"],
)
def test_a_hyper_connection_equals_torch(rows, count, hidden, has_block, dtype, device, monkeypatch):
    monkeypatch.setattr(kernels, "_FEW_ROWS", 4)
    logits = count * (2 + count if has_block else 1)
    weights = torch.randn(logits, count * hidden) / hidden**0.5, torch.randn(logits), torch.rand(3 if has_block else 1)
    streams, partials = (torch.randn(shape).to(dtype).float() for shape in ((rows, count, hidden), (2, rows, hidden)))
    mix, gain = torch.rand(rows, 1 + count, count) / 2, torch.rand(hidden)

    def read(function, device, dtype):
        connection = HyperConnection(*(each.to(device) for each in weights), RMSNorm(gain.to(device), 0.01), 0.01, 3)
        x, after = function(
            Residual(cast(streams, device, dtype), mix.to(device), cast(partials, device, dtype)), connection
        )
        return x, after.streams, *([after.mix.to(dtype)] if has_block else [])

    for ours, expected in zip(
        read(kernels.read_streams, device, dtype), read(read_streams, "cpu", torch.float32), strict=True
    ):
        assert_close(ours, expected)


def run_layer(backend, spans, device, dtype):
    """A layer's operations on random inputs, and on caches whose unused slots hold NaN. Returns all that it writes."""
    shape, noise, batch = backend.shape, torch.Generator().manual_seed(0), HostBatch(spans, PAGE_SIZE)
    packer, rows, dim, cache = (
        MetadataPacker([backend], torch.device(device)),
        len(batch.tokens),
        shape.head_dim,
        shape.compressed,
    )
    staged = packer.stage(batch)
    packer.upload(staged.layout, staged)

    def draw(*size, dtype=dtype):
        return cast(torch.randn(size, generator=noise).half(), device, dtype)

    def draw_cache(layout, size):
        by_page, used = draw(PAGES, layout.page_rows, size), np.concatenate([span.pages for span in spans])
        by_page[np.setdiff1d(np.arange(PAGES), used)] = torch.nan
        return by_page.flatten(0, 1)

    window, norm, queries = (
        draw_cache(shape.window_layout, dim),
        RMSNorm(draw(dim) / 2, 1e-6),
        draw(rows, shape.heads, dim),
    )
    backend.store(draw(2, rows, dim + 16)[:, :, 16:], norm, window)
    backend.rotate(queries, 1e-6)
    ratio, size = cache.compression.ratio, cache.compression.pooled_groups * dim
    pending, entries = draw_cache(cache.pending_layout, 2 * size), draw_cache(cache.entry_layout, dim + INDEX_DIM)
    backend.store_pending(draw(rows, 2 * size), pending)
    backend.compress(Compressor(draw(ratio, size, dtype=torch.float32), norm), pending, entries[:, :dim])
    if backend.needs_selection:
        backend.select(draw(rows, INDEX_HEADS, INDEX_DIM), draw(rows, INDEX_HEADS), entries[:, dim:])
    return (
        window,
        pending,
        entries,
        backend.attend(queries, window, entries[:, :dim], draw(shape.heads, dtype=torch.float32)),
    )


@pytest.mark.parametrize(
    ("compression", "heads", "dim", "programs", "dtype"),
    [
        (Compression(4, is_sparse=True), 2, 32, 32, "float32"),  # four splits, and several passes of the indexer
        pytest.param(Compression(20, is_sparse=False), 20, 512, 1, "float16", marks=LONG_ON_A_CPU),
        pytest.param(Compression(2, is_sparse=False), 2, 64, 264, "float16", marks=LONG_ON_A_CPU),  # most splits idle
    ],
    indirect=["dtype"],
)
def test_attention_and_its_caches_equal_torch(compression, heads, dim, programs, dtype, device, monkeypatch):
    monkeypatch.setattr(attend, "PROGRAMS", programs)
    by_token, by_entry = (
        PageLayout(PAGE_SIZE, 2 * PAGE_SIZE),
        PageLayout(PAGE_SIZE, 3 * -(-PAGE_SIZE // compression.ratio)),
    )
    cache = CompressedCacheShape(compression, by_entry, by_token, INDEX_HEADS, INDEX_DIM, top_k=20)
    shape, cos_sin = (
        CompressedAttentionShape(heads, dim, 2, 21, by_token, cache),
        make_cos_sin_cache(RopeConfig(), 8, 128),
    )
    precision = SimpleNamespace(dtype=dtype)
    sizes = SimpleNamespace(max_tokens=128, step_tokens=2, page_size=PAGE_SIZE, precision=precision, device=device)
    pages = np.random.default_rng(0).permutation(PAGES).astype(np.int32).reshape(3, -1)
    spans = [
        Span([0] * (end - start), start, own[: -(-end // PAGE_SIZE)], SamplingParams(1))
        for (start, end), own in zip([(118, 121), (0, 4), (39, 40)], pages, strict=True)
    ]
    ours = run_layer(TritonCompressedAttention(shape, cos_sin.to(device), sizes), spans, device, dtype)
    expected = run_layer(TorchCompressedAttention(shape, cos_sin), spans, "cpu", torch.float32)
    for pair in zip(ours, expected, strict=True):
        assert_close(*pair)
