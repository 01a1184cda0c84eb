"""Times one layer's sparse MLA on a GPU, beside dense MLA: `python -m benchmarks.sparse_mla [HEADS]`.

The shape is DeepSeek-V3.2's, by default with the 16 heads that a rank has at a tensor-parallel size of 8. The times are
those of the kernels after the projections, replayed from a CUDA graph.
"""

import sys
from functools import partial

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.engine.batch import HostBatch, MetadataPacker, PageLayout
from kvrelay.engine.kernels.mla.backend import TritonMLA
from kvrelay.engine.kernels.mla.sparse import TritonSparseMLA
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.layers.rope import make_cos_sin_cache
from kvrelay.engine.layers.sparse_mla import IndexerShape
from kvrelay.engine.sizing import EngineSizes, Precision
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span

PAGE_SIZE, LONGEST, STEP_TOKENS = 16, 2**17, 8192
INDEXER = IndexerShape(heads=64, head_dim=128, rope_dim=64, interleaved=False, top_k=2048)
STEPS = [  # sequences, new tokens of each, and its context with them
    *((sequences, 1, context) for sequences in (1, 32) for context in (2048, 8192, LONGEST)),
    *((1, min(context, STEP_TOKENS), context) for context in (2048, 8192, 16_384, 16_400, LONGEST)),
]


def main(heads: int) -> None:
    device, dtype = torch.device("cuda"), torch.bfloat16
    random = partial(torch.randn, device=device, dtype=dtype)
    sizes = EngineSizes(
        device, Precision(dtype, dtype, None), PAGE_SIZE, LONGEST, LONGEST, slots=32, step_tokens=STEP_TOKENS
    )
    shape = MLAShape(heads, 512, 128, 64, 128, True, 0.07, PageLayout(PAGE_SIZE, PAGE_SIZE))
    cos_sin = make_cos_sin_cache(RopeConfig(), shape.rope_dim, LONGEST).to(device)
    dense, sparse = TritonMLA(shape, cos_sin, sizes), TritonSparseMLA(shape, cos_sin, INDEXER, sizes)
    packer, kv_b_weight = MetadataPacker([dense, sparse], device), 0.04 * random(heads, 256, 512)
    print("sequences  tokens  context  dense us  indexer us  sparse us")
    for sequences, tokens, context in STEPS:
        pages = np.random.default_rng(0).permutation(sequences * context // PAGE_SIZE).astype(np.int32)
        spans = [Span([0] * tokens, context - tokens, each, SamplingParams(1)) for each in np.split(pages, sequences)]
        staged, rows = packer.stage(HostBatch(spans, PAGE_SIZE)), sequences * tokens
        positions = packer.upload(staged.layout, staged).positions
        latents, keys = random(sequences * context, 704).split([576, 128], dim=1)
        select = partial(sparse.select, random(rows, 64, 128), random(rows, 64), positions, keys)
        indexer_us = 1000 * do_bench_cudagraph(select) if sparse.needs_selection else 0
        if sparse.needs_selection:
            select()  # again, as the graph's memory has been freed
        queries = random(rows, heads, 192)
        dense_us, sparse_us = (
            1000 * do_bench_cudagraph(partial(each.attend, queries, kv_b_weight, latents)) for each in (dense, sparse)
        )
        print(f"{sequences:9} {tokens:7} {context:8} {dense_us:9.0f} {indexer_us:11.0f} {sparse_us:10.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 16)
