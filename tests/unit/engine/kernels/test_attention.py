from unittest.mock import patch

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import GraphSize, HostBatch, MetadataPacker, PageLayout
from kvrelay.engine.kernels.attention.backend import TritonAttention
from kvrelay.engine.kernels.attention.decode import DecodeAttention
from kvrelay.engine.kernels.attention.prefill import PrefillAttention
from kvrelay.engine.kernels.attention.prefill_hopper import suits_hopper_kernel
from kvrelay.engine.kernels.attention.prefill_tiles import PrefillTiler
from kvrelay.engine.layers.attention import AttentionShape, QKVLayout, TorchAttention
from kvrelay.engine.quantization import FP8
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import MediaPiece, SamplingParams
from kvrelay.scheduler.step import MediaSlice, Span
from tests.support.shared_steps import Branch, attention_sizes, padded_tables, reference_attention, shared_batch
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU, as_generation


def shape_of(heads, kv_heads, dim, page_size, scale=None, softcap=None, window=None, sinks=False, **layout):
    page_layout = PageLayout(page_size, 2 * page_size, bool(window))  # the second layer of a band of two
    return AttentionShape(
        heads, kv_heads, dim, scale or dim**-0.5, softcap, window, page_layout, QKVLayout(**layout), sinks
    )


# The shape, whether the KV is in FP8, and the one dtype that a CPU tries by default. A GPU tries all.
SHAPES = [
    (shape_of(4, 1, 128, 64), False, None),
    (shape_of(6, 2, 64, 16), False, "float32"),
    (shape_of(2, 2, 32, 1), False, None),
    (shape_of(4, 2, 128, 16), True, "float16"),
    (shape_of(2, 1, 256, 16, scale=0.08, softcap=2.0, window=170), False, "float16"),
    (shape_of(1, 1, 80, 4, window=5), False, "float32"),
    (shape_of(1, 1, 32, 1), False, "float16"),
    (shape_of(3, 1, 96, 16, window=64), True, None),
    (shape_of(2, 2, 8, 16, softcap=1.0), False, None),
    (shape_of(2, 1, 32, 16, sinks=True, gated=True), False, "float32"),
    (shape_of(8, 1, 64, 16, window=128, sinks=True), True, None),
    (shape_of(4, 2, 256, 16, gated=True), False, None),
    (shape_of(2, 1, 512, 16, projections="qk"), False, None),
    (shape_of(8, 1, 512, 16, window=70), True, None),
    (shape_of(4, 2, 32, 16, window=40, projections="q"), False, None),
]
CASES = [
    *(
        pytest.param(shape, fp8, dtype, marks=() if dtype == default else LONG_ON_A_CPU)
        for shape, fp8, default in SHAPES
        for dtype in ("float32", "float16")
    ),
    *(pytest.param(shape, fp8, "bfloat16", marks=pytest.mark.gpu) for shape, fp8, _ in SHAPES),
]


def scattered_step(spans, shape, fp8, device, dtype, images=()):
    """A step whose pages lie anywhere in a pool that holds NaN after each sequence, and in pages before a window."""
    heads, kv_heads, dim, page_size = *shape[:3], shape.page_layout.page_size
    page_counts = [-(-(start + count) // page_size) for start, count in spans]
    pages = np.random.default_rng(0).permutation(sum(page_counts) + 3).astype(np.int32)
    plan = [
        Span(
            [0] * count,
            start,
            table * (not shape.window),
            SamplingParams(1),
            window_pages=(table,) if shape.window else (),
        )
        for (start, count), table in zip(spans, np.split(pages, np.cumsum(page_counts)), strict=False)
    ]
    for span, start, rows in images:
        piece, first = MediaPiece(start, rows, b"", False, b""), max(0, plan[span].start - start)
        plan[span].media += (MediaSlice(start + first - plan[span].start, (), first, rows - first, piece),)
    layout = HostBatch(plan, page_size)
    layout.media = bool(images)
    cache = torch.full((kv_heads, len(pages) * 2 * page_size, 2, dim), torch.nan, device=device)
    cache = cache.to(FP8 if fp8 else dtype)[:, page_size:]
    for span, (start, end) in enumerate(zip(layout.starts, layout.ends, strict=True)):
        first = max(0, start + 1 - (shape.window or end)) // page_size * page_size
        rows = layout.cache_slots(shape.page_layout, np.array(span), np.arange(first, end))
        cache[:, rows] = torch.randn(kv_heads, len(rows), 2, dim, device=device).to(cache.dtype)
    projections, gated = shape.qkv_layout
    row_heads = heads * (1 + gated) + (len(projections) - 1) * kv_heads
    qkv = torch.randn(len(layout.tokens), row_heads, dim, device=device, dtype=dtype)
    reference = TorchAttention(shape, None)
    reference.bind({"slot_mapping": torch.zeros(0)}, None, layout)
    scales = 0.25 + torch.rand(2, kv_heads, device=device) if fp8 else None
    sinks = 3 + 2 * torch.randn(heads, device=device, dtype=dtype) if shape.has_sinks else None
    return layout, qkv, cache, (scales, sinks), reference.attend(qkv.float(), cache.float(), scales, sinks)


def padded(table, device):
    return torch.from_numpy(np.vstack([table, np.zeros_like(table[:2])])).to(device)


@pytest.mark.parametrize(("shape", "fp8", "dtype"), CASES, indirect=["dtype"])
def test_decode_attention_equals_torch(shape, fp8, device, dtype, assert_close):
    spans = [(start, 1) for start in (0, 15, 16, 63, 64, 900, 150)]
    layout, qkv, cache, by_head, expected = scattered_step(spans, shape, fp8, device, dtype)
    attention = DecodeAttention(shape, attention_sizes(len(spans), dtype, cache.dtype, device))
    tables, pages = attention.tables(layout), torch.from_numpy(layout.pages).to(device)
    assert shape.window or tables["splits"][:, 5].max() > 8, "the merge should take more than one round"
    tables = padded_tables(tables, attention.capacities(len(spans))[0], device)

    for _layer in range(2):  # the second finds the counters as the first left them
        out = torch.full_like(expected, torch.nan, dtype=dtype)
        attention(qkv, cache, out, tables, pages, *by_head)
        assert_close(out, expected)


@pytest.mark.parametrize("window", [None, 1000])
def test_kv_splits_cover_each_context_once_and_fit_their_buffers(window, device):
    random = np.random.default_rng(0)
    sizes = attention_sizes(200, torch.float16, torch.float16, device, max_tokens=0)  # without a shared pass
    attention = DecodeAttention(shape_of(32, 8, 128, 256, window=window), sizes)
    for _ in range(200):
        ends = random.integers(1, 2 ** random.integers(1, 17), size=random.integers(1, 200), endpoint=True)
        plan = [Span([0], end - 1, np.zeros(-(-end // 256), np.int32), SamplingParams(1)) for end in ends]
        splits = attention.tables(HostBatch(plan, 256))["splits"]
        rows, _, begin, end, *_ = splits.T
        assert splits.size <= attention.capacities(len(plan))[0]["splits"]
        assert (begin < end).all()
        assert np.bincount(rows, end - begin).tolist() == np.minimum(ends, window or ends).tolist()


def test_long_contexts_are_cut_into_many_splits_and_short_ones_stay_whole(device):
    sizes = attention_sizes(256, torch.float16, torch.float16, device, max_tokens=0)
    attention = DecodeAttention(shape_of(32, 8, 128, 16), sizes)
    unequal, short = (
        attention.tables(prefill_batch([(start, 1) for start in starts]))["splits"]
        for starts in (range(2000, 6800, 100), [1150] * 32)
    )
    assert (unequal[:, 3] - unequal[:, 2]).max() <= 1300
    assert len(short) == 32


def check_prefill(spans, shape, fp8, device, dtype, assert_close, images=()):
    """Returns how many tiles were split."""
    layout, qkv, cache, by_head, expected = scattered_step(spans, shape, fp8, device, dtype, images)
    with patch("kvrelay.engine.kernels.attention.prefill.sm_count", lambda _: 132):
        attention = PrefillAttention(shape, dtype, device)
    tables = attention.tiler.tables(layout, np.zeros(len(spans), np.int32), horizons := shape.horizons(layout))
    horizons = torch.from_numpy(horizons).to(device) if images else None
    tiles, merges = padded(tables["tiles"], device), padded(tables["merges"], device)

    out = torch.full_like(expected, torch.nan, dtype=dtype)
    attention(qkv, cache, out, tiles, merges, torch.from_numpy(layout.pages).to(device), *by_head, horizons)
    assert_close(out, expected)
    return len(tables["merges"])


@pytest.mark.parametrize(("shape", "fp8", "dtype"), CASES, indirect=["dtype"])
def test_prefill_attention_equals_torch(shape, fp8, device, dtype, assert_close):
    check_prefill([(0, 2), (0, 129), (70, 128), (200, 5)], shape, fp8, device, dtype, assert_close)


@pytest.mark.parametrize(
    ("shape", "fp8", "dtype"),
    [
        (shape_of(3, 1, 24, 16, window=1100, sinks=True, gated=True), True, "float16"),
        pytest.param(shape_of(6, 2, 32, 16, sinks=True), False, "float32", marks=LONG_ON_A_CPU),
        pytest.param(shape_of(4, 1, 512, 16), False, "float32", marks=pytest.mark.long),
        pytest.param(shape_of(8, 2, 128, 16), False, "bfloat16", marks=pytest.mark.gpu),
    ],
    indirect=["dtype"],
)
def test_prefill_attention_that_is_split_along_the_context_equals_torch(shape, fp8, device, dtype, assert_close):
    assert check_prefill([(0, 3), (1520, 45)], shape, fp8, device, dtype, assert_close) >= 2


@pytest.mark.parametrize(
    ("shape", "fp8", "dtype"),
    [
        (shape_of(4, 1, 16, 16, window=50), False, "float16"),
        pytest.param(shape_of(2, 1, 128, 16), True, "float16", marks=LONG_ON_A_CPU),
        pytest.param(shape_of(4, 2, 256, 16, window=100), False, "float32", marks=pytest.mark.long),
        pytest.param(shape_of(32, 16, 128, 16), False, "bfloat16", marks=pytest.mark.gpu),
        pytest.param(shape_of(16, 8, 256, 16, window=100), False, "bfloat16", marks=pytest.mark.gpu),
    ],
    indirect=["dtype"],
)
def test_prefill_attention_both_ways_within_images_equals_torch(shape, fp8, device, dtype, assert_close):
    """Two images in one span, no image, and the rest of an image whose start is cached."""
    spans, images = [(0, 170), (9, 4), (144, 40)], [(0, 3, 140), (0, 145, 20), (2, 130, 50)]
    check_prefill(spans, shape._replace(bidirectional_images=True), fp8, device, dtype, assert_close, images)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (shape_of(32, 8, 128, 16), "bfloat16"),
        (shape_of(14, 2, 64, 48), "float16"),
        (shape_of(16, 2, 64, 16, window=1100, sinks=True), "bfloat16"),
        (shape_of(2, 2, 256, 16, window=1100, gated=True), "bfloat16"),
        (shape_of(8, 1, 512, 16, projections="qk"), "bfloat16"),
    ],
    indirect=["dtype"],
)
def test_the_gluon_kernel_equals_torch_with_persistent_programs_and_without(shape, device, dtype, assert_close):
    if not suits_hopper_kernel(shape, dtype, dtype, device):
        pytest.skip("needs Hopper")
    assert check_prefill([(0, 2), (0, 129), (70, 128), (5001, 177)], shape, False, device, dtype, assert_close)
    check_prefill([(0, 700), (1501, 300), (200, 5)], shape, False, device, dtype, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize(("shared", "chunk"), [(0, 0), (0, 200), (8192, 0), (8192, 200), (8192, 1000)])
@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
def test_kernels_that_run_at_once_equal_torch(shared, chunk, device, dtype, assert_close):
    """The shared pass, the rows' own pass and a chunk, in a CUDA graph whose earlier kernel writes their queries."""
    shape = shape_of(32, 8, 128, 16)._replace(page_layout=PageLayout(16, 16))
    streams = [Branch(own) for own in (3, 40, *range(2000, 9000, 1000))]
    batch = shared_batch([Branch(shared, (*streams, Branch(3000, chunk=chunk or 1)))], 16)
    rows, backend = len(batch.tokens), TritonAttention(shape, attention_sizes(16, dtype, dtype, device))
    cache = torch.randn(8, 16 * (batch.pages.max() + 1), 2, 128, device=device, dtype=dtype)
    queries = torch.zeros(rows, 48, 128, device=device, dtype=dtype)
    packer = MetadataPacker([backend], device)
    staged = packer.stage(batch)
    assert ((backend, "lanes") in staged.tables) == bool(shared)
    is_overlapped = chunk > 0 and suits_hopper_kernel(shape, dtype, dtype, device)
    assert ((backend, "prefill_sms") in staged.tables) == is_overlapped
    packer.upload(
        next(each for each in packer.layouts(GraphSize(rows, 16, chunk > 0)) if each.fits(staged.layout)), staged
    )
    backend.attend(queries, cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = backend.attend(2 * queries, cache)
    for _ in range(3):
        queries.normal_(std=0.5)
        graph.replay()
        assert_close(out, reference_attention(shape, batch, 2 * queries, cache))


def prefill_batch(spans):
    pages = np.zeros(1, np.int32)
    return HostBatch([Span([0] * count, start, pages, SamplingParams(1)) for start, count in spans], 16)


@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(32, 8, None), (28, 4, 4096), (1, 1, None), (71, 1, 100)])
def test_prefill_tiles_cover_each_query_s_keys_once_and_fit_their_buffers(heads, kv_heads, window):
    random = np.random.default_rng(0)
    tiler = PrefillTiler(shape_of(heads, kv_heads, 128, 16, window=window), 132)
    partials = len(tiler.allocate_partials(torch.float16, "meta").lse)
    for _ in range(50):
        starts, counts = (2 ** random.uniform(0, [17, 9], (random.integers(1, 9), 2))).astype(int).T
        batch = prefill_batch(zip(starts - 1, counts, strict=True))
        tables = tiler.tables(batch, np.zeros(len(counts), np.int32), beside=random.choice([0, 1e4, 1e6, 1e8]))
        assert 1 <= tables.pop("prefill_sms", 132) <= 132
        capacity = tiler.capacity(GraphSize(len(batch.tokens), len(counts), len(counts)))
        assert all(table.size <= capacity[name] for name, table in tables.items())
        assert tables["tiles"][:, -1].max(initial=0) < partials
        seen = np.zeros((kv_heads, len(batch.tokens)), int)
        for row, count, position, _, kv_head, begin, end, _ in tables["tiles"]:
            ends = position + 1 + np.arange(count)
            keys = np.minimum(end, ends) - np.maximum(begin, ends - (window or ends))
            assert keys.min() > 0
            seen[kv_head, row : row + count] += keys
        ends = batch.positions + 1
        assert (seen == np.minimum(ends, window or ends) * (counts > 1).repeat(counts)).all()


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (32, 4), (8, 2)])
@pytest.mark.parametrize("context", [8000, 32000])
def test_a_short_chunk_with_a_long_context_keeps_most_sms_busy(heads, kv_heads, context):
    tiler = PrefillTiler(shape_of(heads, kv_heads, 128, 16), 132)
    for chunk in range(128, 1400, 37):
        *_, begin, end, _ = tiler.tables(prefill_batch([(context, chunk)]), np.zeros(1, np.int32))["tiles"].T
        keys_by_sm = np.bincount(np.arange(len(end)) % 132, end - begin, 132)
        assert keys_by_sm.mean() > 0.75 * keys_by_sm.max(), chunk


@pytest.mark.parametrize("chunk", [100, 211, 500, 1000])
def test_a_chunk_beside_decoding_gets_its_share_of_the_sms_and_keeps_them_busy(chunk):
    tiler, batch = PrefillTiler(shape_of(32, 8, 128, 16), 132), prefill_batch([(12_000, chunk)])
    for ratio in 0.1, 0.5, 1, 2, 5:
        tables = tiler.tables(batch, np.zeros(1, np.int32), beside=ratio * 8 * -(-chunk // 32) * 12_800)
        [sms], (*_, begin, end, _) = tables["prefill_sms"], tables["tiles"].T
        assert sms == pytest.approx(132 / (1 + ratio), abs=2)
        keys_by_sm = np.bincount(np.arange(len(end)) % sms, end - begin, sms)
        assert keys_by_sm.mean() > 0.8 * keys_by_sm.max(), ratio


@pytest.mark.parametrize("tokens", [2048, 4096, 8192])
def test_the_sms_finish_the_start_of_a_prompt_together(tokens):
    tiler, keys_by_sm = PrefillTiler(shape_of(32, 8, 128, 16), 132), np.zeros(132)
    for *_, begin, end, _ in tiler.tables(prefill_batch([(0, tokens)]), np.zeros(1, np.int32))["tiles"]:
        keys_by_sm[keys_by_sm.argmin()] += end - begin
    assert keys_by_sm.mean() > 0.9 * keys_by_sm.max()


def test_more_query_heads_than_a_tile_holds_are_refused():
    with pytest.raises(StartupError, match="at most 128 query heads can share a KV head, not 256"):
        PrefillTiler(shape_of(256, 1, 64, 16), 132)


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=LONG_ON_A_CPU)], indirect=True)
def test_prefill_attention_equals_torch_with_hopper_s_blocks_for_short_steps(device, dtype, assert_close):
    shape = shape_of(2, 1, 32, 16, window=300, sinks=True)
    with as_generation(9):
        check_prefill([(0, 129), (420, 70)], shape, False, device, dtype, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["sm80"], indirect=True)
@pytest.mark.parametrize("shape", [shape_of(4, 1, 128, 64), shape_of(6, 2, 256, 16, window=170)])
def test_attention_equals_torch_on_the_pre_hopper_path(card, shape, device, dtype, assert_close):
    test_prefill_attention_equals_torch(shape, False, device, dtype, assert_close)
    test_decode_attention_equals_torch(shape, False, device, dtype, assert_close)
