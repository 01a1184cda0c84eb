"""Attention in steps with draft tokens, also when the device moves a step by the draft tokens accepted before it."""

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import GraphSize, HostBatch, PageLayout
from kvrelay.engine.kernels.attention import shared_prefix, verify
from kvrelay.engine.kernels.attention.backend import TritonAttention
from kvrelay.engine.kernels.attention.verify import VerifyTiles
from kvrelay.engine.layers.attention import AttentionShape, QKVLayout
from kvrelay.engine.quantization import FP8
from kvrelay.scheduler.sequence import SpecConfig
from tests.support.moved_steps import final_batch, moving_packer, plan_of
from tests.support.shared_steps import attention_sizes, reference_attention
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU
from tests.unit.engine.kernels.mla_steps import REAL, SMALL, assert_backends_attend_alike, both_sides


def shape_of(heads, kv_heads, dim, window=None, softcap=None, sinks=False, **layout):
    return AttentionShape(
        heads, kv_heads, dim, dim**-0.5, softcap, window, PageLayout(4, 4), QKVLayout(**layout), sinks
    )


def assert_moved_step_equals_torch(shape, plan, fp8, device, dtype, assert_close):
    """The cache has NaN wherever the moved step must not read. Returns the names of the step's tables."""
    heads, kv_heads, dim = shape[:3]
    final = final_batch(HostBatch(plan, 4))
    cache = torch.full((kv_heads, (final.pages.max() + 1) * 4, 2, dim), torch.nan, device=device)
    for span, end in enumerate(final.ends):
        slots = final.cache_slots(
            shape.page_layout, np.array(span), np.arange(max(0, end - (shape.window or end)), end)
        )
        cache[:, slots] = torch.randn(kv_heads, len(slots), 2, dim, device=device)
    cache, rows = cache.to(FP8 if fp8 else dtype), len(plan)
    qkv = torch.randn(rows + 1, heads * (1 + shape.qkv_layout.gated) + 2 * kv_heads, dim, device=device).to(dtype)
    scales = 0.25 + torch.rand(2, kv_heads, device=device) if fp8 else None
    sinks = 3 + 2 * torch.randn(heads, device=device, dtype=dtype) if shape.has_sinks else None

    sizes = attention_sizes(rows + 1, dtype, cache.dtype, device)
    sizes.spec_config = SpecConfig(7, 8, "chain")
    backend = TritonAttention(shape, sizes)
    packer = moving_packer(backend, device)
    staged = packer.stage(HostBatch(plan, 4))
    layout = next(each for each in packer.layouts(GraphSize(rows + 1, rows + 1, 0)) if each.fits(staged.layout))
    batch = packer.upload(layout, staged)
    assert batch.positions[:rows].tolist() == final.positions.tolist()
    assert batch.sampling[:rows].tolist() == final.sampling.tolist()
    assert backend.slot_mapping[:rows].tolist() == final.slot_mapping(shape.page_layout).tolist()
    expected = reference_attention(shape, final, qkv[:rows], cache, scales, sinks)
    assert_close(backend.attend(qkv, cache, scales, sinks)[:rows], expected)
    return {name for _, name in staged.tables}


SHAPES = [
    (shape_of(3, 1, 24, window=150, sinks=True, gated=True), False, "float32"),
    (shape_of(8, 2, 128), False, None),
    (shape_of(16, 2, 64, window=5, softcap=2.0), True, None),
    (shape_of(8, 2, 256, gated=True), False, None),
]


@pytest.mark.parametrize(
    ("shape", "fp8", "dtype"),
    [
        *(
            pytest.param(shape, fp8, dtype, marks=() if dtype == default else LONG_ON_A_CPU)
            for shape, fp8, default in SHAPES
            for dtype in ("float32", "float16")
        ),
        *(pytest.param(shape, fp8, "bfloat16", marks=pytest.mark.gpu) for shape, fp8, _ in SHAPES),
    ],
    indirect=["dtype"],
)
@pytest.mark.parametrize(("drafts", "in_tiles"), [(0, False), (2, False), (7, True)])
def test_a_moved_step_equals_torch(shape, fp8, drafts, in_tiles, device, dtype, assert_close, monkeypatch):
    """These contexts are too short for tiles, unless any saving is enough."""
    if in_tiles:
        monkeypatch.setattr(verify, "MIN_SAVED_KEYS", 0)
    monkeypatch.setattr(shared_prefix, "PROGRAMS", 6 * shape.kv_heads)
    monkeypatch.setattr("kvrelay.engine.kernels.attention.decode.PROGRAMS", 6 * shape.kv_heads)
    plan = plan_of([(1, drafts, 1), (250, drafts, 2), (146, min(drafts, 2), 3), (70, 0, 0)], 4)
    tables = assert_moved_step_equals_torch(shape, plan, fp8, device, dtype, assert_close)
    assert ("verify_splits" in tables) == in_tiles


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_sequences_with_a_common_prefix_still_share_it(device, dtype, assert_close, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.shared_prefixes.MIN_SAVED_BYTES", 0)
    monkeypatch.setattr(verify, "MIN_SAVED_KEYS", 0)
    monkeypatch.setattr(shared_prefix, "PROGRAMS", 2)
    plan = plan_of([(170, 2, 1), (165, 1, 4)], 4, shared_pages=40)
    assert "lanes" in assert_moved_step_equals_torch(shape_of(2, 1, 16), plan, False, device, dtype, assert_close)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(SMALL, "float32"), pytest.param(REAL, "bfloat16", marks=pytest.mark.gpu)],
    indirect=["dtype"],
)
@pytest.mark.parametrize("drafts", [0, 6])
def test_a_moved_step_of_mla_equals_torch(shape, drafts, device, dtype):
    plan = plan_of([(187, drafts, 3), (9, min(drafts, 1), 0), (186, drafts, 2)], 16)
    ours, *rest = both_sides(shape, HostBatch(plan, 16), 0, dtype, device, padding=1)
    assert ("verify_splits" in ours._tables) == bool(drafts)
    assert_backends_attend_alike(ours, *rest, dtype, padding=1)


def test_a_sequence_is_read_once_and_the_tables_fit():
    random, tiles = np.random.default_rng(0), VerifyTiles(8, 32, 64, PageLayout(256, 256))
    for count in random.integers(1, 33, 30).tolist():
        sequences = [(int(2 ** random.uniform(0, 14)), int(random.integers(8)), 0) for _ in range(count)]
        batch = HostBatch(plan_of(sequences, 256), 256)
        tables, capacity = tiles.tables(batch), tiles.capacity(len(batch.spans), len(batch.spans))
        assert all(table.size <= capacity[name] for name, table in tables.items())
        _, _, _, begins, ends, *_ = tables["verify_splits"].T
        assert (ends - begins).sum() == sum(start + 1 + drafts for start, drafts, _ in sequences)
        assert tables["verify_merges"][:, 1:].sum(1).max(initial=0) <= tiles.max_partials
