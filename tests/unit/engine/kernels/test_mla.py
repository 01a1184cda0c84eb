"""The MLA kernels, through their backend, against the torch backend."""

import heapq

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import GraphSize, MetadataPacker, PageLayout
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.elementwise import quantize
from kvrelay.engine.kernels.mla import backend, bmm
from kvrelay.engine.kernels.mla import splits as splits_module
from kvrelay.engine.kernels.mla.splits import SPLIT_COST, MergeTiling, SplitPlanner
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.protocol.errors import StartupError
from tests.support.group_weights import exact, random_weight
from tests.support.shared_steps import Branch, shared_batch
from tests.unit.engine.kernels.helpers import assert_near
from tests.unit.engine.kernels.mla_steps import (
    GLM,
    REAL,
    SMALL,
    assert_attends,
    assert_backends_attend_alike,
    both_sides,
    make_backend,
    scales_on,
    scattered,
)

ON_A_GPU = [pytest.param(REAL._replace(heads=n), fp8, marks=pytest.mark.gpu) for n in (16, 128) for fp8 in (0, 1)]
ON_A_GPU += [pytest.param(GLM, 0, marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _interpreted_as_for_hopper(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(backend, "compute_capability_major", lambda _: HOPPER)


@pytest.mark.parametrize(
    ("shape", "fp8"), [(SMALL, 0), (SMALL._replace(heads=17, nope_dim=48, interleaved=False), 1), *ON_A_GPU]
)
@pytest.mark.parametrize("splits", [1, 2])
def test_queries_are_rotated_and_latents_stored(shape, fp8, splits, device, dtype, assert_close):
    ours, reference, positions, cache = both_sides(shape, [(30, 3), (0, 1)], fp8, dtype, device, padding=1)
    sizes = shape.heads * (shape.nope_dim + shape.rope_dim), shape.kv_lora_rank + shape.rope_dim
    given, weight = torch.randn(splits, 5, sum(sizes)).to(dtype), torch.randn(shape.kv_lora_rank).to(dtype)
    stored, norm = cache.cpu().float(), RMSNorm(weight.float(), 1e-6)
    expected = reference.store(
        *given[:, :4].float().split(sizes, 2), norm, positions[:4].cpu(), stored, scales_on("cpu", fp8)
    )

    queries = ours.store(
        *given.to(device).split(sizes, 2), RMSNorm(weight.to(device), 1e-6), positions, cache, scales_on(device, fp8)
    )
    assert_close(queries[:4].cpu(), expected)
    step = torch.finfo(cache.dtype).eps  # the interpreter does not round FP8 to the nearest
    torch.testing.assert_close(cache.cpu().float(), stored, rtol=4 * step, atol=max(1e-5, step / 8), equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "fp8"), [(SMALL, 0), (SMALL._replace(heads=33, nope_dim=48, page_layout=PageLayout(1, 2)), 1), *ON_A_GPU]
)
def test_mla_decode_equals_torch(shape, fp8, device, dtype):
    spans = [(0, 1), (63, 2), (1100, 1)] if shape.heads != 33 else [(70, 1), (3, 1)]
    assert_attends(shape, spans, fp8, dtype, device, padding=1)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [REAL._replace(heads=128), REAL._replace(heads=64, page_layout=PageLayout(1, 2))])
@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
def test_mla_decode_equals_torch_for_more_contexts_than_lanes(shape, device, dtype):
    """On Hopper, splits of every length up to several rounds of the ring buffer, and some that share a lane."""
    spans = [(start, 1) for start in range(0, 980, 7)]
    ours, reference, positions, cache = both_sides(shape, [*spans, (9000, 2)], False, dtype, device, padding=3)
    cache[:, shape.kv_lora_rank :] *= 8  # so that later blocks often raise the softmax's maximum by much
    assert_backends_attend_alike(ours, reference, positions, cache, dtype, padding=3)


@pytest.mark.parametrize(
    ("shape", "fp8", "dtype"),
    [
        (SMALL, 0, "float32"),
        pytest.param(SMALL._replace(heads=12), 0, "float16", marks=pytest.mark.long),
        pytest.param(SMALL, 1, "float16", marks=pytest.mark.long),
        *(pytest.param(shape, fp8, "bfloat16", marks=pytest.mark.gpu) for shape, fp8 in [(REAL, 0), (GLM, 1)]),
    ],
    indirect=["dtype"],
)
def test_mla_decode_with_a_shared_pass_equals_torch(shape, fp8, device, dtype, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.shared_prefixes.MIN_SAVED_BYTES", 0)
    monkeypatch.setattr("kvrelay.engine.kernels.mla.decode.PROGRAMS", 4)
    nested = Branch(70, (Branch(150, (Branch(3), Branch(40))), Branch(2, chunk=2), Branch(1)))
    batch = shared_batch([nested, Branch(130, drafts=1), Branch(5)], 16)
    assert len(make_backend(shape, dtype, device, fp8=fp8).build(batch).tables["pieces"]) >= 3
    assert_attends(shape, batch, fp8, dtype, device, padding=1)


@pytest.mark.parametrize(
    ("shape", "fp8"), [(SMALL._replace(heads=2), 0), (SMALL._replace(heads=1, nope_dim=48), 1), *ON_A_GPU]
)
def test_mla_prefill_equals_torch_over_several_context_chunks(shape, fp8, device, dtype, monkeypatch):
    monkeypatch.setattr(backend, "MIN_EXPANDED_SCORES", 1)
    monkeypatch.setattr(backend, "_MIN_CHUNK_TOKENS", 100)
    assert_attends(shape, [(0, 140), (20, 1), (170, 64)], fp8, dtype, device)


@pytest.mark.parametrize("card", ["sm80"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (SMALL._replace(heads=1), "float32"),
        *(pytest.param(REAL, dtype, marks=pytest.mark.gpu) for dtype in ("float32", "bfloat16")),
    ],
    indirect=["dtype"],
)
def test_both_forms_equal_torch_on_the_pre_hopper_path(card, shape, device, dtype, monkeypatch):
    monkeypatch.setattr(backend, "MIN_EXPANDED_SCORES", 1)
    monkeypatch.setattr(backend, "_MIN_CHUNK_TOKENS", 100)
    assert_attends(shape, [(20, 1), (40, 70)], False, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spans", "fp8", "interleaved"),
    [
        pytest.param([(3, 1), (9000, 2)], True, False, id="few"),
        pytest.param([(start, 1) for start in range(0, 4000, 70)], False, True, id="merged"),
        pytest.param([(20, 1), (600, 100), (3000, 1)], False, True, id="expanded"),
    ],
)
def test_attention_from_the_query_latents_equals_torch(spans, fp8, interleaved, device):
    """Rows whose splits are merged come first among the absorbed rows, and expanded rows are not among them."""
    if compute_capability_major(device) != HOPPER:
        pytest.skip("needs Hopper")
    shape, dtype = REAL._replace(heads=128, interleaved=interleaved), torch.bfloat16
    ours, reference, positions, cache = both_sides(shape, spans, fp8, dtype, device)
    weight, kv_b_weight = random_weight("block-fp8", 128 * 192, 1536, device, dtype), torch.randn(128, 256, 512) / 23
    x, latents = quantize(torch.randn(len(positions), 1536).to(device, dtype)), torch.randn(1, len(positions), 576)
    norm, exact_cache, scales = RMSNorm(torch.ones(512), 1e-6), cache.cpu().float(), scales_on("cpu", fp8)
    queries = (x.values.float() * x.scales[:, None] @ exact(weight).T).cpu()
    queries = reference.store(queries[None], latents, norm, positions.cpu(), exact_cache.clone(), scales)
    expected = reference.attend(queries, kv_b_weight, exact_cache, scales)

    attend = ours.fused_attend(Projection(FusedWeight([weight])), len(positions))
    out = attend(x, positions, kv_b_weight.to(device, dtype), cache, scales_on(device, fp8))
    assert_near(out.cpu().flatten(0, 1), expected.flatten(0, 1), tolerance=0.05)


def test_latents_are_stored_without_queries(device):
    ours, reference, positions, cache = both_sides(SMALL, [(30, 3), (0, 1)], False, torch.float32, device)
    given, norm, expected = torch.randn(2, 4, 80), RMSNorm(torch.randn(64), 1e-6), cache.cpu().clone()
    reference.store(given[:, :, :0], given, norm, positions.cpu(), expected)
    given, norm = given.to(device), norm._replace(weight=norm.weight.to(device))
    assert ours.store(given[:, :, :0], given, norm, positions, cache).shape == (4, 0, 48)
    torch.testing.assert_close(cache.cpu(), expected, equal_nan=True)


def test_warming_up_leaves_the_cache_alone(device):
    ours = make_backend(SMALL, torch.float32, device)
    packer, cache = MetadataPacker([ours], device), torch.zeros(32, 80, device=device)
    positions = packer.upload(packer.layouts(GraphSize(2, 2, 0))[0], None).positions
    given, norm = torch.randn(1, 2, 224, device=device), RMSNorm(torch.ones(64, device=device), 1e-6)
    queries = ours.store(*given.split([144, 80], 2), norm, positions, cache)
    ours.attend(queries, torch.randn(3, 48, 64, device=device), cache)
    ours.warm_up(100)
    assert not cache.any()


@pytest.mark.parametrize(
    ("spans", "absorbed_rows", "chunks"),
    [
        ([(0, 500), (9000, 1)], 501, 0),  # it fits into a graph
        ([(0, 1000), (9000, 1), (500, 20)], 21, 1),
        ([(9000, 100)], 0, 3),
    ],
)
def test_only_long_spans_with_much_to_attend_to_are_expanded(spans, absorbed_rows, chunks, device):
    plan = make_backend(REAL, torch.float16, device).build(scattered(spans, 16))
    assert (len(plan.tables["rows"]), len(plan.eager_data or ())) == (absorbed_rows, chunks)
    assert all(context.stop - context.start <= 4096 for context, _ in plan.eager_data or ())


@pytest.mark.parametrize("heads", [16, 128])
def test_kv_splits_cover_each_context_once_and_fit_a_graph(heads, device):
    random, attention = np.random.default_rng(0), make_backend(REAL._replace(heads=heads), torch.float16, device)
    for _ in range(100):
        ends = 1 + (2 ** random.uniform(0, random.integers(1, 17), size=random.integers(1, 100))).astype(int)
        tables = attention.build(scattered([(end - 1, 1) for end in ends], 16)).tables
        index, rows, _, begin, end, count, result = tables["splits"].T
        capacity = attention.capacities(GraphSize(len(ends), len(ends), 0))[0]
        assert all(table.size <= capacity[name] for name, table in tables.items())
        assert (begin < end).all() and (tables["absorbed_index"][rows] == index).all()
        assert np.bincount(rows, end - begin).tolist() == ends.tolist()
        assert (result[count > 1] < attention._decode._splits.max_partials).all()
        assert len(tables["merges"]) == len(set(index[count > 1]))
        for place, (first, own, _, _) in enumerate(tables["merges"]):
            splits = np.flatnonzero(index == place)
            splits = splits[begin[splits].argsort()]
            assert result[splits].tolist() == list(range(first, first + own))
            assert begin[splits].tolist() == [0, *end[splits[:-1]]]


@pytest.mark.parametrize(
    "lengths", [[2000] * 36, [2000] * 70, range(500, 3500, 47), [30_000, *[1000] * 100]], ids=lambda each: len(each)
)
def test_kv_splits_keep_all_lanes_busy(lengths):
    planner, lengths = SplitPlanner(lanes=66, block=64), np.array(lengths, np.int32)
    splits, lane_ends = planner.plan(lengths), [0] * planner.lanes
    for length in splits.ends - splits.begins:
        heapq.heapreplace(lane_ends, lane_ends[0] + SPLIT_COST + length)
    assert max(lane_ends) < lengths.sum() / planner.lanes + 4 * SPLIT_COST


@pytest.mark.parametrize("count", [48, 64, 128])
def test_contexts_that_fill_most_lanes_are_not_cut(count):
    assert len(SplitPlanner(lanes=66, block=64).plan(np.full(count, 2000, np.int32)).contexts) == count


def test_the_pipelined_bmm_scatters_and_scales_its_rows(device, monkeypatch):
    monkeypatch.setattr(bmm, "choose_tiling", lambda *_: bmm.BmmTiling(2048, rows=16, depth=64))
    x, weight = torch.randn(3, 2, 128, device=device).half(), torch.randn(2, 32, 128, device=device).half().mT
    out, rows = x.new_zeros(4, 2, 32), torch.tensor([2, -1, 0], dtype=torch.int32, device=device)
    bmm.per_head_bmm(x, weight, out, rows, gathers=False, scales=scales_on(device, True))
    expected = 1.7 * torch.einsum("rhi,hio->rho", x[[2, 0]].float(), weight.float())
    torch.testing.assert_close(out[[0, 2]], expected.half(), rtol=2e-3, atol=2e-3)
    assert not out[[1, 3]].any()


def test_mla_decode_equals_torch_with_contexts_that_wrap_around_the_lanes(device, dtype, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.kernels.mla.decode.PROGRAMS", 3)
    monkeypatch.setattr(splits_module, "SPLIT_COST", 0)
    monkeypatch.setattr(splits_module, "PARTIAL_COST", 0)
    monkeypatch.setattr(splits_module, "choose_tiling", lambda *_: MergeTiling(splits=1, heads=2, width=64, rows=1))
    spans = [(90, 1)] * 4
    assert len(make_backend(SMALL, dtype, device).build(scattered(spans, 16)).tables["merges"]) == 2
    assert_attends(SMALL, spans, False, dtype, device, padding=1)


def test_a_size_that_the_kernels_lack_is_named(device):
    with pytest.raises(StartupError, match="kv_lora_rank must be a power of two from 16 to 512, not 96"):
        make_backend(REAL._replace(kv_lora_rank=96), torch.float16, device)
