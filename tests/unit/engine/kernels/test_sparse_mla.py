"""The kernels of sparse MLA, against the torch backend."""

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import GraphSize, HostBatch, PageLayout
from kvrelay.engine.kernels.mla import backend, index_scores, sparse
from kvrelay.engine.kernels.mla.decode import PageTables
from kvrelay.engine.kernels.mla.top_k import select_top_k
from kvrelay.engine.layers.sparse_mla import IndexerShape, LayerNorm
from kvrelay.protocol.errors import StartupError
from tests.support.moved_steps import plan_of
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU
from tests.unit.engine.kernels.mla_steps import (
    GLM,
    REAL,
    SMALL,
    assert_backends_attend_alike,
    both_sides,
    make_backend,
    scattered,
)

TINY = IndexerShape(heads=20, head_dim=32, rope_dim=16, interleaved=False, top_k=24)
V32 = IndexerShape(heads=64, head_dim=128, rope_dim=64, interleaved=False, top_k=2048)
GLM5 = V32._replace(heads=32, interleaved=True)
ONE_HEAD = SMALL._replace(heads=1)


@pytest.mark.parametrize(
    ("shape", "indexer", "fp8"),
    [(SMALL, TINY, 0), (SMALL, TINY._replace(interleaved=True), 1), pytest.param(GLM, GLM5, 0, marks=pytest.mark.gpu)],
)
def test_index_keys_are_stored_and_queries_rotated(shape, indexer, fp8, device, dtype, assert_close):
    ours, reference, positions, cache = both_sides(shape, [(30, 3), (0, 1)], fp8, dtype, device, 1, indexer)
    keys, exact, dim = torch.randn(2, 5, indexer.head_dim).to(dtype), cache.cpu().float(), indexer.head_dim
    norm, queries = torch.randn(2, dim), torch.randn(5, indexer.heads, dim).to(dtype)
    reference.store_index_keys(keys[:, :4], LayerNorm(*norm, 0.1), positions[:4].cpu(), exact[:, -dim:])
    ours.store_index_keys(keys.to(device), LayerNorm(*norm.to(device), 0.1), positions, cache[:, -dim:])
    step = torch.finfo(cache.dtype).eps  # the interpreter does not round FP8 to the nearest
    torch.testing.assert_close(cache.cpu().float(), exact, rtol=4 * step, atol=max(1e-5, step / 8), equal_nan=True)

    rotated, expected = queries.to(device, copy=True), queries.float()
    reference._rotate(expected, positions.cpu())
    sparse.rotate_index_queries(indexer, rotated, ours.cos_sin_cache, positions)
    assert_close(rotated.cpu(), expected)


@pytest.mark.parametrize(("top_k", "longest"), [(6, 150), pytest.param(2048, 131_072, marks=LONG_ON_A_CPU)])
def test_the_selection_is_exact_and_prefers_early_tokens_among_equals(top_k, longest, device):
    rising = torch.arange(longest)
    rows = [
        torch.randint(2**31, (longest,)),
        torch.randint(3, (longest - 1,)),
        torch.full((top_k + 1,), 2**31 - 1),
        rising * (rising % 16 == 0),  # the best share a few lanes, so that nearly all tokens are candidates
        rising[:top_k],
        rising[:1],
        rising[:0],
    ]
    stride = -(-longest // 16) * 16
    scores = torch.stack([torch.nn.functional.pad(row, (0, stride - len(row)), value=2**31 - 1) for row in rows])
    scores, pages = scores.to(device, torch.int32), torch.randperm(stride // 4, dtype=torch.int32)
    table = torch.tensor([(len(row), 0, n * stride) for n, row in enumerate(rows)], dtype=torch.int32, device=device)
    slots, mask = table.new_full((len(rows), top_k), -1), table.new_zeros(len(rows), stride // 64 + 1, dtype=torch.long)
    contexts = PageTables(pages.to(device), PageLayout(4, 8))
    select_top_k(scores, torch.empty_like(scores), table, range(len(rows)), contexts, slots, mask)
    for row, found, words in zip(rows, slots.cpu(), mask.cpu(), strict=True):
        best = row.sort(descending=True, stable=True).indices[:top_k].sort().values
        assert found[found >= 0].tolist() == (pages[best // 4] * 8 + best % 4).tolist()
        assert (words[:, None] >> torch.arange(64) & 1).flatten().nonzero().flatten().tolist() == best.tolist()


def assert_attends_sparsely(shape, indexer, spans, fp8, dtype, device, padding=0):
    """Queries, keys and weights are integers, and RoPE makes a quarter turn, so that no score is rounded."""
    ours, reference, positions, cache = both_sides(shape, spans, fp8, dtype, device, padding, indexer)
    rows, (latents, keys) = len(positions) - padding, cache.tensor_split([-indexer.head_dim], dim=1)
    keys.copy_(keys.float().round())
    for side in ours, reference:
        side.cos_sin_cache[:, 0], side.cos_sin_cache[:, 1] = 0, 1
    queries = torch.randint(-40, 40, (len(positions), indexer.heads, indexer.head_dim)).float()
    weights = torch.randint(-100, 100, queries.shape[:2]).float()
    ours.select(queries.to(device, dtype, copy=True), weights.to(device, dtype), positions, keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "topk", stable_topk)
        reference.select(queries[:rows], weights[:rows], positions[:rows].cpu(), keys.cpu())
    assert_backends_attend_alike(ours, reference, positions, latents, dtype, padding)
    return ours._step


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_a_moved_step_selects_from_its_final_contexts(device, dtype):
    """One context grows past top-k, one could have, one stays within it, and one was beyond it."""
    plan = plan_of([(19, 1, 3), (20, 0, 2), (5, 0, 1), (60, 0, 1)], 16)
    assert_attends_sparsely(ONE_HEAD, TINY, HostBatch(plan, 16), 0, dtype, device)


def stable_topk(scores, count, sorted):
    values, indices = scores.sort(descending=True, stable=True)
    return torch.return_types.topk((values[..., :count], indices[..., :count]))


@pytest.mark.parametrize(
    ("dtype", "fp8"), [pytest.param("float32", 0, marks=LONG_ON_A_CPU), ("float16", 1)], indirect=["dtype"]
)
def test_rows_attend_to_their_selection_in_a_graphs_layout(fp8, device, dtype):
    assert_attends_sparsely(SMALL, TINY, [(0, 1), (23, 2), (300, 1)], fp8, dtype, device, padding=1)


@pytest.mark.parametrize("dtype", ["float16"], indirect=True)
def test_long_spans_are_masked_or_gathered_in_several_passes(device, dtype, monkeypatch):
    for name, value in {"MIN_EXPANDED_SPAN": 4, "MIN_EXPANDED_SCORES": 1, "_MIN_CHUNK_TOKENS": 100}.items():
        monkeypatch.setattr(backend, name, value)
    monkeypatch.setattr(sparse, "SCORES_PER_STEP_TOKEN", 8)
    indexer = TINY._replace(top_k=20)
    step = assert_attends_sparsely(ONE_HEAD, indexer, [(17, 6), (5, 1), (150, 5), (170, 4)], 0, dtype, device)
    assert (step.needs_mask, step.tile_rows, len(step.passes), len(step.chunks)) == (True, 4, 2, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
@pytest.mark.parametrize(("shape", "indexer", "fp8"), [(REAL, V32, 0), (GLM, GLM5, 1)], ids=["v32", "glm5"])
def test_the_published_shapes_attend_to_their_selection(shape, indexer, fp8, device, dtype):
    assert_attends_sparsely(shape, indexer, [(0, 1), (2047, 2), (70_000, 1)], fp8, dtype, device, padding=1)
    step = assert_attends_sparsely(shape, indexer, [(1900, 300), (9, 1), (17_000, 65)], fp8, dtype, device)
    assert step.needs_mask and step.passes


def test_only_a_step_with_a_context_beyond_top_k_runs_the_indexer(device):
    ours = make_backend(REAL, torch.float16, device, V32, max_tokens=4096)
    dense, selecting = ours.capacities(GraphSize(2, 2, 0))
    assert ours.build(scattered([(2047, 1), (5, 1)], 16)).tables.keys() == dense.keys()
    assert ours.build(scattered([(2048, 1), (5, 1)], 16)).tables.keys() == selecting.keys()
    assert make_backend(REAL, torch.float16, device, V32, max_tokens=2048).capacities(GraphSize(2, 2, 0)) == [dense]


def test_every_score_has_a_place_of_its_own_in_a_buffer_of_bounded_size():
    random = np.random.default_rng(0)
    for _ in range(30):
        spans = [(int(2 ** random.uniform(0, 17)), int(2 ** random.uniform(0, 6))) for _ in range(random.integers(9))]
        batch, tile_rows, capacity = (
            scattered([*spans, (2040, 9)], 16),
            random.choice([1, 4]),
            random.choice([2**16, 2**25]),
        )
        plan = index_scores.plan_scores(batch, 2048, tile_rows, capacity)
        assert [row for each in plan.passes for row in each.rows] == list(range(len(batch.tokens)))
        assert len(plan.passes) > 1 or len(plan.splits) <= len(batch.tokens) + index_scores.PROGRAMS
        for rows, splits in plan.passes:
            scored = np.zeros_like(batch.positions)
            for first, count, _, begin, end, offset, stride, _ in plan.splits[splits]:
                assert plan.offsets[first : first + count].tolist() == [offset + n * stride for n in range(count)]
                scored[first : first + count] += end - begin
            long = [row for row in rows if batch.positions[row] >= 2048]
            assert np.flatnonzero(scored > batch.positions).tolist() == long
            limits = [*plan.offsets[long[1:]], capacity + tile_rows * (batch.ends.max() + 15)]
            assert (plan.offsets[long] + scored[long] <= limits).all()


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_warming_up_runs_on_padding_alone(device, dtype):
    ours = make_backend(ONE_HEAD, dtype, device, TINY)
    ours._scores.fill_(7)
    ours.warm_up(100)
    assert ours._scores.eq(7).all() and not ours._mask.bits.any()


@pytest.mark.parametrize(
    ("change", "name"),
    [({"head_dim": 96}, "index_head_dim"), ({"heads": 129}, "index_n_heads"), ({"top_k": 5000}, "index_topk")],
)
def test_a_size_that_the_kernels_lack_is_named(change, name, device):
    with pytest.raises(StartupError, match=name):
        make_backend(REAL, torch.float16, device, V32._replace(**change))
