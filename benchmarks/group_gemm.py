"""Checks and times the GEMMs of group-quantized weights on the 8B shape, and sweeps their tiles.

    python -m benchmarks.group_gemm
    TRITON_INTERPRET=1 python -m benchmarks.group_gemm --shrink 64 --formats awq --sweep awq --rows 1

The second command is a rehearsal without a GPU. Times are of CUDA graphs that take turns among copies of a weight, so
that none is in L2. They leave out the reduction of split-K sums, which the next norm does. A tiling is printed as the
fields of `GroupTiling`; `TILE_LIMITS` is the table to change. On Hopper most sizes are served by `group_gemm_hopper`,
which the sweep then compares with the Triton kernel. The exit status is 1 if any result is wrong.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.group_gemm import GroupTiling, group_gemm, group_tiling, suits_group_gemm
from kvrelay.engine.kernels.linear import cublas_gemm, quantize_like, splitk_tiling
from kvrelay.engine.kernels.ops import TRITON_OPS
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.layers.linear import silu_and_mul
from kvrelay.engine.quantization import split_rows
from tests.support.group_weights import FORMATS, exact, random_weight

SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
ROW_PARALLEL, LAYERS = ("o", "down"), 32
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
BEYOND_L2 = 150e6 if ON_GPU else 0  # bytes


class Case(NamedTuple):
    weight_format: str
    name: str
    outputs: int
    inputs: int
    rows: int


class Layer:
    """One copy of a weight, and the ways to multiply with it."""

    def __init__(self, name: str, weight: GroupTensor) -> None:
        self.name, projection = name, Projection(FusedWeight(split_rows(weight, [weight.shape[0] // 2] * 2)))
        if name in ROW_PARALLEL:
            self.served = partial(lambda run, x: run(x, None), TRITON_OPS.row_parallel_linear(projection))
        else:
            self.served = (TRITON_OPS.gated_linear if name == "gate_up" else TRITON_OPS.linear)(projection)
        self.weight = projection.weight

    def run(self, tiling: GroupTiling | None, x: Tensor) -> Tensor:
        """With this tiling, or else as a server does."""
        if tiling is None:
            return self.served(x)
        activation = "silu" if self.name == "gate_up" else None
        return group_gemm(quantize_like(x, self.weight), self.weight, None, tiling, activation)


@lru_cache(maxsize=1)
def layers(weight_format: str, name: str, outputs: int, inputs: int) -> tuple[GroupTensor, list[Layer]]:
    weight = random_weight(weight_format, outputs, inputs, DEVICE, DTYPE)
    return weight, [Layer(name, weight) for _ in range(1 + int(BEYOND_L2 / weight_bytes(weight)))]


def weight_bytes(weight: GroupTensor) -> int:
    return sum(each.nbytes for each in weight.tensors())


def triton_tiling(case: Case, weight: GroupTensor) -> GroupTiling:
    return group_tiling(weight, case.rows, *splitk_tiling(weight, 1 if case.name == "gate_up" else 4))


def nearby_tilings(case: Case) -> Iterator[GroupTiling]:
    """The Triton kernel's tiling, and those that differ from it in one respect."""
    weight, _ = layers(*case[:4])
    if not suits_group_gemm(weight, case.rows):
        return
    base = triton_tiling(case, weight)
    free = base._replace(registers=255)
    tilings = [base, free, base._replace(stages=base.stages + 1), base._replace(stages=max(2, base.stages - 1))]
    tilings += [
        free._replace(block_n=n, warps=w, stages=3) for n, w in ((32, 2), (64, 4), (128, 4), (128, 8), (256, 8))
    ]
    tilings += [free._replace(block_m=max(16, base.block_m // 2))]
    if case.weight_format != "block-fp8":
        tilings += [free._replace(block_k=base.block_k // 2), free._replace(block_k=base.block_k * 2, stages=3)]
    for tiling in dict.fromkeys(tilings):
        if not case.outputs % tiling.block_n and not case.inputs % tiling.block_k and tiling.block_k >= 32:
            splits = {1, 2, 4, 8} if case.name in ROW_PARALLEL and case.rows <= 256 else {1}
            yield from (tiling._replace(splits=each) for each in sorted(splits) if each * tiling.block_k <= case.inputs)


def compile_case(case: Case, tilings: list[GroupTiling | None]) -> None:
    """Fills Triton's cache on disk. It runs in worker processes, as compiling takes far longer than timing."""
    layer, x = layers(*case[:4])[1][0], torch.randn(case.rows, case.inputs, device=DEVICE, dtype=DTYPE)
    for tiling in tilings:
        with suppress(OutOfResources, PTXASError):
            layer.run(tiling, x)


def microseconds(calls: list[Callable[[], object]]) -> float:
    """The median time of one of the calls."""
    if not ON_GPU:
        start = time.perf_counter()
        calls[0]()
        return (time.perf_counter() - start) * 1e6
    calls[0]()
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    calls = calls * -(-8 // len(calls))
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1000 / len(calls)


def measure(case: Case, tilings: list[GroupTiling | None], bandwidth: float) -> dict[str, float]:
    """Prints a line, and returns its times in microseconds. A wrong result counts as NaN."""
    (weight, copies), x = layers(*case[:4]), torch.randn(case.rows, case.inputs, device=DEVICE, dtype=DTYPE)
    torch.cuda.empty_cache()  # of earlier graphs
    plain = exact(weight)
    product = x[-256:].float() @ plain.T
    expected = silu_and_mul(product) if case.name == "gate_up" else product
    tolerance = 0.06 if case.weight_format == "block-fp8" else 0.012
    times: dict[GroupTiling | None, float] = {}
    for tiling in tilings:
        with suppress(*(OutOfResources, PTXASError) if tiling else ()):
            out = copies[0].run(tiling, x)
            out = out.reshape(-1, *out.shape[-2:])[:, -256:].float().sum(0)
            if not (error := ((out - expected).norm(dim=1) / expected.norm(dim=1)).max()) < tolerance:
                print(f"WRONG: {case}, {tiling or 'as served'}: relative error {error:.3g}")
                return {"served": torch.nan}
            times[tiling] = microseconds([partial(layer.run, tiling, x) for layer in copies])
    best = min(times, key=times.__getitem__)
    wide = [plain.to(DTYPE) for _ in range(1 + len(copies) // 2)]
    result = {"limit": weight_bytes(weight) / bandwidth, "served": times[None], "best": times[best]}
    result["cuBLAS-16"] = microseconds([partial(cublas_gemm, x, each, None) for each in wide])
    if case.rows > 256:
        result["dequantized"] = microseconds([partial(cublas_gemm, x, layer.weight, None) for layer in copies])
    change = f"{tuple(triton_tiling(case, weight))} -> {tuple(best)}" if best else ""
    print(f"{case.weight_format:10}{case.name:8}{case.rows:5}  {columns(result, 1)}  {change}", flush=True)
    return result


def columns(times: dict[str, float], factor: float) -> str:
    return "  ".join(f"{name} {value * factor:7.2f}" for name, value in times.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["awq", "block-fp8", "mxfp4", "nvfp4", "int8"])
    parser.add_argument("--sweep", nargs="*", choices=FORMATS, default=["awq", "block-fp8"], help="formats to sweep")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 32, 128, 768, 8192])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--shrink", type=int, choices=[1, 64], default=1, help="divides the shapes, for a rehearsal")
    options = parser.parse_args()
    work: dict[Case, list[GroupTiling | None]] = {}
    for weight_format, name, rows in itertools.product(options.formats, options.shapes, options.rows):
        case = Case(weight_format, name, *(size // options.shrink for size in SHAPES[name]), rows)
        work[case] = [None, *(nearby_tilings(case) if weight_format in options.sweep else ())]

    if ON_GPU:
        workers = min(16, len(os.sched_getaffinity(0)))
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(compile_case, work, work.values()))
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    source = torch.randint(256, (2**30 if ON_GPU else 2**20,), dtype=torch.uint8, device=DEVICE)
    bandwidth = 2 * source.nbytes / microseconds([partial(torch.empty_like(source).copy_, source)])
    print(f"Microseconds for each GEMM. The limit is the weight's bytes at the copy rate, {bandwidth / 1e6:.2f} TB/s.")
    totals: dict[tuple[str, int], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for case, tilings in work.items():
        for name, value in measure(case, tilings, bandwidth).items():
            totals[case.weight_format, case.rows][name] += value
    print(f"Milliseconds for these GEMMs in {LAYERS} layers.")
    for (weight_format, rows), times in totals.items():
        print(f"{weight_format:10}{rows:5}  {columns(times, LAYERS / 1000)}")
    return int(any(math.isnan(times["served"]) for times in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
