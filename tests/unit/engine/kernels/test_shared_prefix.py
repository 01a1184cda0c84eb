from unittest.mock import patch

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import PageLayout
from kvrelay.engine.kernels.attention.decode import DecodeAttention
from kvrelay.engine.kernels.attention.shared_prefix import SharedTiling, choose_tiling
from kvrelay.engine.layers.attention import AttentionShape, QKVLayout
from kvrelay.engine.quantization import FP8
from tests.support.shared_steps import (
    Branch,
    attention_sizes,
    groups,
    padded_tables,
    reference_attention,
    shared_batch,
)
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU

TILING = SharedTiling(64, 64, 4, 5, 256)
# Nested groups, draft tokens, a sequence alone, and a prompt chunk that shares pages but is not decoded.
TREE = [
    Branch(150, (Branch(90, (Branch(3), Branch(70), Branch(9), Branch(30, chunk=20))), Branch(1), Branch(170))),
    Branch(140, drafts=2),
    Branch(40),
]


def shape_of(heads, kv_heads, dim, page_size=16, window=None, softcap=None, sinks=False, **layout):
    page_layout = PageLayout(page_size, page_size, bool(window))
    return AttentionShape(heads, kv_heads, dim, dim**-0.5, softcap, window, page_layout, QKVLayout(**layout), sinks)


@pytest.fixture
def always_shared(monkeypatch):
    monkeypatch.setattr("kvrelay.engine.shared_prefixes.MIN_SAVED_BYTES", 0)


SHAPES = [
    (shape_of(6, 1, 24, sinks=True, gated=True), False, "float32"),
    (shape_of(2, 2, 32, page_size=4, window=200, softcap=2.0), True, "float16"),
    (shape_of(8, 2, 128), False, None),
    (shape_of(8, 1, 64, page_size=1, window=200, sinks=True), True, None),
    (shape_of(2, 1, 256, window=260, projections="q"), False, None),
    (shape_of(8, 1, 512, projections="qk"), False, None),
]


@pytest.mark.usefixtures("always_shared")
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
def test_attention_with_a_shared_pass_equals_torch(shape, fp8, device, dtype, assert_close):
    heads, kv_heads, dim, page_size = *shape[:3], shape.page_layout.page_size
    batch = shared_batch(TREE, page_size, shape.window)
    cache = torch.full((kv_heads, (batch.pages.max() + 2) * page_size, 2, dim), torch.nan, device=device)
    for span, (start, end) in enumerate(zip(batch.starts, batch.ends, strict=True)):
        seen = np.arange(max(0, start + 1 - (shape.window or end)), end)
        slots = batch.cache_slots(shape.page_layout, np.array(span), seen)
        cache[:, slots] = torch.randn(kv_heads, len(slots), 2, dim, device=device)
    cache, (projections, gated) = cache.to(FP8 if fp8 else dtype), shape.qkv_layout
    qkv = torch.randn(len(batch.tokens), heads * (1 + gated) + (len(projections) - 1) * kv_heads, dim, device=device)
    qkv, rows = qkv.to(dtype), batch.first_rows[batch.counts == 1]
    scales = 0.25 + torch.rand(2, kv_heads, device=device) if fp8 else None
    sinks = 3 + 2 * torch.randn(heads, device=device, dtype=dtype) if shape.has_sinks else None
    expected = reference_attention(shape, batch, qkv, cache, scales, sinks)

    tiling = choose_tiling(shape, dtype, cache.dtype, device)._replace(programs=3 * kv_heads)
    attention = DecodeAttention(shape, attention_sizes(len(batch.spans), dtype, cache.dtype, device), tiling)
    tables, pages = attention.tables(batch), torch.from_numpy(batch.pages).to(device)
    assert len(tables["pieces"]) >= 3
    out = torch.full_like(expected, torch.nan, dtype=dtype)
    attention(qkv, cache, out, padded_tables(tables, attention.capacities(len(rows))[1], device), pages, scales, sinks)
    assert_close(out[rows], expected[rows])


def planned(branches, shape, seed=0):
    batch = shared_batch(branches, shape.page_layout.page_size, shape.window, seed)
    sizes = attention_sizes(len(batch.spans), torch.bfloat16, torch.bfloat16, torch.device("meta"))
    attention = DecodeAttention(shape, sizes, TILING)
    return batch, attention.tables(batch), attention.capacities(len(batch.spans))[-1]


def random_tree(random, depth):
    tokens = int(2 ** random.uniform(0, 11))
    if not depth or random.random() < 0.3:
        return Branch(tokens, drafts=random.choice([0, 0, 0, 4]), chunk=min(tokens, random.choice([1, 1, 1, 5])))
    return Branch(tokens, tuple(random_tree(random, depth - 1) for _ in range(random.integers(1, 5))))


@pytest.mark.usefixtures("always_shared")
@pytest.mark.parametrize("shape", [shape_of(32, 8, 8), shape_of(28, 1, 8, 64), shape_of(8, 2, 8, 4, window=700)])
def test_every_row_reads_its_own_context_once_and_the_tables_fit(shape):
    random, layout = np.random.default_rng(0), shape.page_layout
    comb = Branch(1)
    for _ in range(40):  # every sequence branches off at another depth
        comb = Branch(200, (comb, Branch(5)))
    forests = [[comb], *([random_tree(random, 3) for _ in range(random.integers(1, 4))] for _ in range(25))]
    for seed, branches in enumerate(forests):
        batch, tables, capacity = planned(branches, shape, seed)
        assert all(table.size <= capacity[name] for name, table in tables.items())
        ranges, partials = {row: [] for row in batch.first_rows[batch.counts == 1]}, {}
        for row, offset, begin, end, *_, first_shared, shared in tables["splits"]:
            assert begin < end
            ranges[row].append((begin, end, offset))
            partials[row] = set(range(first_shared, first_shared + shared))
        base = min(set().union(*partials.values()), default=0)
        for offset, begin, end, first, count in tables.get("pieces", ()):
            assert begin < end and count * shape.heads <= TILING.queries * shape.kv_heads
            assert batch.pages[offset + begin // layout.page_size] >= 0, "the window has left this page"
            for row, partial, first_seen in tables["members"][first : first + count]:
                ranges[row].append((max(begin, first_seen), end, offset))
                partials[row].remove(base + partial)
        assert not any(partials.values())
        for row, parts in ranges.items():
            span, end = batch.row_spans[row], batch.positions[row] + 1
            read = [batch.pages[at + np.arange(a, b) // layout.page_size] for a, b, at in sorted(parts)]
            seen = np.arange(max(0, end - (shape.window or end)), end)
            assert np.array_equal(np.concatenate([np.arange(a, b) for a, b, _ in sorted(parts)]), seen)
            assert np.array_equal(np.concatenate(read), batch.spans[span].pages[seen // layout.page_size])


@pytest.mark.parametrize(
    ("branches", "tokens"),
    [
        (groups(16, 16, 4096, 100), 16 * 4096),
        (groups(1, 256, 8192, 100), 16 * 8192),  # once for each tile of 16
        (groups(128, 2, 1000, 100), 128 * 992),
        (groups(1, 2, 64_000, 100), 64_000),
        ([Branch(4096, tuple(groups(3, 5, 1024, 50)))] * 3, 3 * 4096 + 9 * 1024),
        ([Branch(9001, drafts=4)], 9000),
    ],
)
def test_each_prefix_is_read_once_a_tile_and_the_lanes_share_the_work(branches, tokens):
    _, tables, _ = planned(branches, shape_of(32, 8, 128))
    lengths = tables["pieces"][:, 2] - tables["pieces"][:, 1]
    assert lengths.sum() == tokens
    by_lane = np.diff(np.concatenate([[0], lengths.cumsum()])[tables["lanes"]])
    assert by_lane.max() <= tokens / 32 + 2 * TILING.block


@pytest.mark.parametrize("branches", [[Branch(30_000)] * 8, groups(1, 32, 64, 2000), [Branch(500, drafts=4)]])
def test_a_step_that_shares_little_has_no_shared_pass(branches):
    assert planned(branches, shape_of(32, 8, 128))[1].keys() == {"splits"}


@pytest.mark.parametrize(
    ("branches", "kv_heads", "gains"),
    [
        (groups(1, 2, 32_000, 128), 8, False),
        (groups(128, 2, 2048, 128), 4, True),
        (groups(1, 16, 1024, 128), 8, False),
        ([Branch(8192, drafts=4)], 8, True),
        ([Branch(8192, drafts=4)], 4, False),
    ],
)
def test_the_pass_runs_where_it_was_faster_on_an_h100(branches, kv_heads, gains):
    assert ("lanes" in planned(branches, shape_of(32, kv_heads, 128))[1]) == gains


@pytest.mark.parametrize(("own", "lanes"), [(100, 32), (4000, 16)])
def test_with_pdl_a_pass_that_long_contexts_hide_leaves_them_half_of_the_gpu(own, lanes):
    with patch("kvrelay.engine.kernels.attention.decode.pdl_options", return_value={"PDL": True}):
        _, tables, _ = planned(groups(2, 16, 8192, own), shape_of(32, 8, 128))
    assert np.count_nonzero(np.diff(tables["lanes"])) == lanes
    assert (tables["pieces"][:, 2] - tables["pieces"][:, 1]).sum() == 2 * 8192


def test_a_plan_does_not_depend_on_the_steps_before_it():
    shape = shape_of(32, 8, 128)
    attention = DecodeAttention(shape, attention_sizes(32, *[torch.bfloat16] * 2, torch.device("meta")), TILING)
    for seed, (shared, own) in enumerate([(4096, 16), (4096, 17), (4096, 40), (2048, 40)]):  # other rows and pages too
        batch, expected, _ = planned(groups(2, 16, shared, own), shape, seed)
        assert "lanes" in expected
        np.testing.assert_equal(attention.tables(batch), expected)
