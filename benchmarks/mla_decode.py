"""Times one layer's MLA decode attention on a GPU, with its two BMMs: `python -m benchmarks.mla_decode`.

The shape is DeepSeek-V3's in bfloat16, on scattered pages. A CUDA graph runs several layers, each with weights and a
cache of its own, so that they do not stay in L2. The tables are padded as those of a step's graph are.
"""

from functools import partial

import numpy as np
import torch

from benchmarks.group_gemm import microseconds
from kvrelay.engine.batch import GraphSize, HostBatch, MetadataPacker, PageLayout
from kvrelay.engine.kernels.mla.backend import TritonMLA
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.sizing import EngineSizes, Precision
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span

PAGE_SIZE, LAYERS, MAX_ROWS, LONGEST = 16, 5, 256, 2**15
UNEQUAL = np.random.default_rng(0).permutation(np.linspace(500, 3500, 64).astype(int)).tolist()
STEPS = {  # each sequence's context, and its new tokens
    **{f"{count} x 2,000": ([2000] * count, 1) for count in (1, 16, 48, 64, 96, 128)},
    "64 x 500 to 3,500": (UNEQUAL, 1),
    "4 x 32,000": ([32_000] * 4, 1),
    "32 x 2,000, 2 rows each": ([2000] * 32, 2),
}


def bind_step(heads: int, contexts: list[int], tokens: int, device: torch.device) -> tuple[TritonMLA, HostBatch]:
    dtype, rows = torch.bfloat16, len(contexts) * tokens
    sizes = EngineSizes(device, Precision(dtype, dtype, None), PAGE_SIZE, LONGEST, LONGEST, MAX_ROWS, MAX_ROWS)
    shape = MLAShape(heads, 512, 128, 64, 128, True, 0.07, PageLayout(PAGE_SIZE, PAGE_SIZE))
    backend = TritonMLA(shape, torch.empty(0), sizes)
    edges = (-(-np.array(contexts) // PAGE_SIZE)).cumsum()
    tables = np.split(np.random.default_rng(0).permutation(edges[-1]).astype(np.int32), edges[:-1])
    spans = [
        Span([0] * tokens, end - tokens, own, SamplingParams(1)) for end, own in zip(contexts, tables, strict=True)
    ]
    packer, batch = MetadataPacker([backend], device), HostBatch(spans, PAGE_SIZE)
    staged = packer.stage(batch)
    packer.upload(
        next(each for each in packer.layouts(GraphSize(rows, rows, tiles=int(tokens > 1))) if each.fits(staged.layout)),
        staged,
    )
    return backend, batch


def main() -> None:
    device = torch.device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    caches = random(LAYERS, 128 * 2000, 576)
    for heads in 128, 64, 16:
        weights = 0.04 * random(LAYERS, heads, 256, 512)
        for name, (contexts, tokens) in STEPS.items():
            backend, batch = bind_step(heads, contexts, tokens, device)
            attend = partial(backend.attend, random(len(batch.tokens), heads, 192))
            micros = microseconds([partial(attend, *layer) for layer in zip(weights, caches, strict=True)])
            print(f"{heads:3} heads, {name}: {micros:.1f} us")


if __name__ == "__main__":
    main()
