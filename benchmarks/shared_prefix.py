"""Checks and times one layer's decode attention where sequences share prefixes, and tries other tiles.

    python -m benchmarks.shared_prefix
    TRITON_INTERPRET=1 python -m benchmarks.shared_prefix --shrink 16 --cases pair

The second command is a rehearsal without a GPU. Times are in microseconds, of CUDA graphs that take turns among layers,
so that none is in L2. `limit` is the time to read every distinct token's KV once at the copy rate. `unshared` is
without the shared pass, and `served` is with it, even if it is empty.
A star marks a case that shares too little for a node to use the pass. `host` is the time to build the tables. The other
columns are named by the fields of `SharedTiling`.
The exit status is 1, and a time is NaN, if a result differs from float32's.
"""

import argparse
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.group_gemm import BEYOND_L2, DEVICE, DTYPE, ON_GPU, microseconds
from kvrelay.engine.batch import HostBatch, Ints, PageLayout
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.attention.decode import DecodeAttention
from kvrelay.engine.kernels.attention.shared_prefix import SharedTiling
from kvrelay.engine.kernels.mla.decode import MLADecode, PageTables
from kvrelay.engine.layers.attention import AttentionShape
from kvrelay.engine.layers.mla import MLAShape, TorchMLA
from kvrelay.engine.quantization import FP8
from tests.support.shared_steps import (
    Branch,
    attention_sizes,
    groups,
    padded_tables,
    reference_attention,
    shared_batch,
)

PAGE, CHECKED_ROWS, GPU = 16, 4, torch.device(DEVICE)
random = partial(torch.randn, device=DEVICE, dtype=DTYPE)
CASES = {
    "rollouts": groups(16, 16, 4096, 128),
    "agents": groups(2, 24, 8192, 4000),
    "256 of one": groups(1, 256, 8192, 128),
    "5 of 50": groups(5, 50, 3000, 300),
    "128 pairs": groups(128, 2, 2048, 128),
    "tree": [Branch(4096, tuple(groups(8, 8, 1024, 256)))] * 2,
    "pair": groups(1, 2, 32_000, 128),
    "16 of 1024": groups(1, 16, 1024, 128),
    "32 of 256": groups(1, 32, 256, 1024),
    "drafts 2k": [Branch(2048, drafts=4)],
    "drafts 8k": [Branch(8192, drafts=4)],
    "8 drafts 4k": [Branch(4096, drafts=4)] * 8,
    "none": [Branch(1152)] * 32,
}


class Gqa:
    """A layer with 32 query heads of size 128."""

    tilings = (
        SharedTiling(64, 64, 4, 5, 256),
        SharedTiling(64, 64, 4, 3, 256),
        SharedTiling(64, 32, 4, 5, 384),
        SharedTiling(128, 64, 8, 5, 128),
        SharedTiling(128, 128, 8, 5, 128),
    )

    def __init__(self, kv_heads: int, kv_dtype: torch.dtype = DTYPE) -> None:
        self.shape = AttentionShape(32, kv_heads, 128, 128**-0.5, None, None, PageLayout(PAGE, PAGE))
        self.kv_dtype, self.scales = kv_dtype, 0.5 + torch.rand(2, kv_heads, device=GPU) if kv_dtype == FP8 else None

    def attention(self, tiling: SharedTiling | None = None, max_tokens: int = 2**17) -> DecodeAttention:
        return DecodeAttention(self.shape, attention_sizes(256, DTYPE, self.kv_dtype, GPU, max_tokens), tiling)

    def inputs(self, rows: int, slots: int) -> tuple[Tensor, Tensor]:
        kv_heads = self.shape.kv_heads
        return 2 * random(rows, 32 + 2 * kv_heads, 128), random(kv_heads, slots, 2, 128).to(self.kv_dtype)

    def reference(self, batch: HostBatch, qkv: Tensor, cache: Tensor) -> Tensor:
        return reference_attention(self.shape, batch, qkv, cache, self.scales)

    def tables(self, attention: DecodeAttention, batch: HostBatch) -> dict[str, Ints]:
        return attention.tables(batch)

    def launcher(self, attention: DecodeAttention, step: "Step") -> Callable[[Tensor], None]:
        tables = padded_tables(attention.tables(step.batch), attention.capacities(len(step.out))[-1], GPU)
        return lambda cache: attention(step.queries, cache, step.out, tables, step.pages, self.scales)


class Mla:
    """A layer of DeepSeek-V2-Lite, or an eighth of one of DeepSeek-V3. Its times include both BMMs."""

    shape = MLAShape(16, 512, 128, 64, 128, True, 192**-0.5, PageLayout(PAGE, PAGE))
    tilings = SharedTiling(64, 32, 8, 3, 128), SharedTiling(64, 64, 8, 2, 128), SharedTiling(32, 32, 4, 3, 256)

    def __init__(self) -> None:
        self.kv_b_weight = random(16, 256, 512) * 512**-0.5

    def attention(self, tiling: SharedTiling | None = None, max_tokens: int = 2**17) -> MLADecode:
        sizes = attention_sizes(256, DTYPE, DTYPE, GPU, max_tokens)
        return MLADecode(self.shape, compute_capability_major(GPU) == HOPPER, sizes, True, tiling)

    def inputs(self, rows: int, slots: int) -> tuple[Tensor, Tensor]:
        return 2 * random(rows, 16, 192), random(slots, 576)

    def reference(self, batch: HostBatch, queries: Tensor, cache: Tensor) -> Tensor:
        reference = TorchMLA(self.shape, torch.zeros(0))
        with patch("torch.from_numpy", partial(torch.tensor, device=GPU)):  # it is written for a CPU
            reference.bind({"slot_mapping": torch.zeros(0)}, None, batch)
        return reference.attend(queries.float(), self.kv_b_weight.float(), cache.float())

    def tables(self, attention: MLADecode, batch: HostBatch) -> dict[str, Ints]:
        return attention.tables(batch, np.arange(len(batch.ends)), batch.ends, batch.page_offsets)

    def launcher(self, attention: MLADecode, step: "Step") -> Callable[[Tensor], None]:
        rows, contexts = len(step.out), PageTables(step.pages, self.shape.page_layout)
        tables = padded_tables(self.tables(attention, step.batch), attention.capacities(rows, rows)[-1], GPU)
        return lambda cache: attention(step.queries, self.kv_b_weight, cache, step.out, tables, contexts, None)


class Step:
    """Random queries, and enough layers of random KV."""

    def __init__(self, model: Gqa | Mla, branches: list[Branch], kv_bytes: float = BEYOND_L2) -> None:
        self.model, self.batch = model, shared_batch(branches, PAGE)
        self.pages, rows = torch.from_numpy(self.batch.pages).to(GPU), len(self.batch.tokens)
        self.queries, cache = model.inputs(rows, (int(self.batch.pages.max()) + 1) * PAGE)
        self.caches = [cache, *(cache.clone() for _ in range(int(kv_bytes // cache.nbytes)))]
        checked = HostBatch(self.batch.spans[:CHECKED_ROWS], PAGE)
        self.expected = model.reference(checked, self.queries[:CHECKED_ROWS], cache)
        self.out = random(rows, *self.expected.shape[1:])

    def time(self, attention: DecodeAttention | MLADecode) -> float:
        launch = self.model.launcher(attention, self)
        self.out.fill_(torch.nan)
        launch(self.caches[0])
        error = (self.out[:CHECKED_ROWS] - self.expected).norm(dim=2) / self.expected.norm(dim=2)
        if not (error.max() < 0.03 and self.out.isfinite().all()):
            return np.nan
        return microseconds([partial(launch, cache) for cache in self.caches])


def shrunk(branch: Branch, factor: int) -> Branch:
    children = tuple(shrunk(child, factor) for child in branch.children)
    return branch._replace(tokens=branch.tokens // factor, children=children)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shrink", type=int, choices=[1, 16], default=1, help="divides the lengths, for a rehearsal")
    options = parser.parse_args()
    models = {"llama-8b": Gqa(8), "qwen3-30b-a3b": Gqa(4), "llama-8b, FP8 KV": Gqa(8, FP8), "deepseek-v2-lite": Mla()}
    with patch("kvrelay.engine.shared_prefixes.MIN_SAVED_BYTES", 0):
        variants = {each: [*map(each.attention, (None, *each.tilings * ON_GPU))] for each in models.values()}
    if ON_GPU:
        steps = {model: Step(model, [Branch(PAGE)] * 2, kv_bytes=0) for model in variants}
        with ThreadPoolExecutor(16) as pool:  # compiling takes longer than timing
            for model, (_, *others) in variants.items():
                for attention in others:
                    pool.submit(model.launcher(attention, steps[model]), steps[model].caches[0])
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    source = torch.randint(256, (2**30 if ON_GPU else 2**20,), dtype=torch.uint8, device=DEVICE)
    bandwidth = 2 * source.nbytes / microseconds([partial(torch.empty_like(source).copy_, source)])

    is_right = True
    for title, model in models.items():
        titles = "host", "limit", "unshared", "served", *(",".join(map(str, each)) for each in model.tilings)
        print(f"\n{title:16}" + "".join(f" {each:>8}" for each in titles))
        unshared, as_on_a_node = model.attention(max_tokens=0), model.attention()
        for name in options.cases:
            step = Step(model, [shrunk(branch, options.shrink) for branch in CASES[name]])
            build = partial(model.tables, as_on_a_node, step.batch)
            times = [1e6 * min(timeit.repeat(build, number=1, repeat=5)), step.caches[0].nbytes / bandwidth]
            times += map(step.time, [unshared, *variants[model]])
            cells = (f" {time:{max(8, len(each))}.1f}" for time, each in zip(times, titles, strict=False))
            print(f"{name + '*' * ('lanes' not in build()):16}" + "".join(cells), flush=True)
            is_right &= not np.isnan(times).any()
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
