"""Steps for the MLA backends, dense or sparse, and the comparison of the kernels with torch."""

from types import SimpleNamespace

import numpy as np
import torch

from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.engine.batch import GraphSize, HostBatch, PageLayout
from kvrelay.engine.kernels.mla.backend import TritonMLA
from kvrelay.engine.kernels.mla.sparse import TritonSparseMLA
from kvrelay.engine.layers.mla import MLAShape, TorchMLA
from kvrelay.engine.layers.rope import make_cos_sin_cache
from kvrelay.engine.layers.sparse_mla import TorchSparseMLA
from kvrelay.engine.quantization import FP8
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.sequence import SpecConfig
from kvrelay.scheduler.step import Span
from tests.support.moved_steps import ACCEPTED, final_batch, moving_packer

SMALL = MLAShape(3, 64, 32, 16, 16, True, 0.1, PageLayout(16, 32))  # in a band of two layers
REAL = MLAShape(16, 512, 128, 64, 128, True, 0.1, PageLayout(16, 32))
GLM = REAL._replace(heads=8, nope_dim=192, v_dim=256)


def make_backend(shape, dtype, device, indexer=None, step_tokens=100, max_tokens=2048, fp8=False):
    precision = SimpleNamespace(dtype=dtype, kv_dtype=FP8 if fp8 else dtype)
    sizes = SimpleNamespace(
        precision=precision, device=device, step_tokens=step_tokens, max_tokens=max_tokens, max_spans=100
    )
    sizes.spec_config = SpecConfig(3, 8, "chain")
    cos_sin = make_cos_sin_cache(RopeConfig(), shape.rope_dim, max_tokens).to(device)
    return TritonSparseMLA(shape, cos_sin, indexer, sizes) if indexer else TritonMLA(shape, cos_sin, sizes)


def scattered(spans, page_size):
    page_counts = [-(-(start + count) // page_size) for start, count in spans]
    tables = np.split(np.random.default_rng(0).permutation(sum(page_counts)).astype(np.int32), np.cumsum(page_counts))
    plan = [
        Span([0] * count, start, table, SamplingParams(1)) for (start, count), table in zip(spans, tables, strict=False)
    ]
    return HostBatch(plan, page_size)


def scales_on(device, fp8):
    return torch.tensor([[0.3], [1.7]], device=device) if fp8 else None


def both_sides(shape, spans, fp8, dtype, device, padding=0, indexer=None):
    """Returns both backends bound to a step, its positions, and a cache with NaN wherever no sequence has written."""
    layout = spans if isinstance(spans, HostBatch) else scattered(spans, shape.page_layout.page_size)
    longest = int(layout.ends.max()) + (0 if layout.moves is None else max(ACCEPTED))
    ours = make_backend(shape, dtype, device, indexer, max_tokens=longest, fp8=fp8)
    packer, rows = moving_packer(ours, device), len(layout.tokens) + padding
    staged, size = packer.stage(layout), GraphSize(rows, rows, tiles=int(not layout.has_drafts))
    fitting = [each for each in packer.layouts(size) if each.fits(staged.layout)]
    batch = packer.upload(fitting[-1] if padding else staged.layout, staged)
    layout = final_batch(layout)
    cos_sin = ours.cos_sin_cache.cpu()
    reference = TorchSparseMLA(shape, cos_sin, indexer) if indexer else TorchMLA(shape, cos_sin)
    reference.bind({"slot_mapping": torch.from_numpy(layout.slot_mapping(shape.page_layout))}, None, layout)
    entry = shape.kv_lora_rank + shape.rope_dim + (indexer.head_dim if indexer else 0)
    cache = torch.full(((layout.pages.max() + 1) * shape.page_layout.page_rows, entry), torch.nan)
    for span, end in enumerate(layout.ends):
        cache[layout.cache_slots(shape.page_layout, np.array(span), np.arange(end))] = torch.randn(end, cache.shape[1])
    return ours, reference, batch.positions, cache.to(FP8 if fp8 else dtype).to(device)


def assert_attends(shape, spans, fp8, dtype, device, padding=0):
    assert_backends_attend_alike(*both_sides(shape, spans, fp8, dtype, device, padding), dtype, padding)


def assert_backends_attend_alike(ours, reference, positions, cache, dtype, padding):
    shape, device, fp8 = ours.shape, cache.device, cache.dtype == FP8
    queries = torch.randn(len(positions), shape.heads, shape.nope_dim + shape.rope_dim).to(dtype)
    kv_b_weight = (
        torch.randn(shape.heads, shape.nope_dim + shape.v_dim, shape.kv_lora_rank) * shape.kv_lora_rank**-0.5
    ).to(dtype)
    expected = reference.attend(
        queries[: len(queries) - padding].float(), kv_b_weight.float(), cache.cpu().float(), scales_on("cpu", fp8)
    )
    out = ours.attend(queries.to(device), kv_b_weight.to(device), cache, scales_on(device, fp8))[: len(expected)].cpu()
    assert ((out - expected).norm(dim=2) / expected.norm(dim=2)).max() < max(2e-5, 3 * torch.finfo(dtype).eps)
