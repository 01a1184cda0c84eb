"""Times the kernels of Qwen3.5-9B's delta net and decode attention beside their limits, and tries other tiles.

    python -m benchmarks.delta_rule
    python -m benchmarks.delta_rule --batches --prompts --contexts 1x1152 32x1152 1x8192
    TRITON_INTERPRET=1 python -m benchmarks.delta_rule --heads 2 --batches 1 --prompts 1x70 --contexts 1x40

The second command times attention, and the third is a rehearsal without a GPU. A limit is the time to move, at the copy
rate, the bytes that a kernel reads and writes; for all of prefill, only its inputs and its output. Decode takes turns
among layers, so that no state is in L2. A star marks the settings that are served. A scan's are the fields of
`ScanTiling`, and attention's are its block, warps and stages. The exit status is 1 if a setting changes a result.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.group_gemm import BEYOND_L2, DEVICE, DTYPE, ON_GPU, microseconds
from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.batch import PageLayout
from kvrelay.engine.kernels import delta_rule
from kvrelay.engine.kernels.attention import decode
from kvrelay.engine.kernels.delta_rule import ScanTiling, TritonDeltaRule
from kvrelay.engine.kernels.recurrent import CausalConv1d
from kvrelay.engine.layers.attention import AttentionShape, QKVLayout
from kvrelay.engine.layers.delta_rule import DeltaParams
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.recurrent import DECODE_COLUMNS, PREFILL_COLUMNS, ConvWeights, state_table
from tests.support.shared_steps import Branch, attention_sizes, padded_tables, shared_batch

HIDDEN, HEAD = 4096, 128
TILINGS = [ScanTiling(64, 64, 4, 3), ScanTiling(32, 64, 4, 4), ScanTiling(64, 128, 8, 2), ScanTiling(64, 32, 8, 3)]
floats = partial(torch.randn, device=DEVICE)


class Case(NamedTuple):
    kernel: str
    setting: str
    bytes: int
    calls: list[Callable[[], object]]  # which take turns
    result: Callable[[], Tensor] | None = None  # of the first call; the same for all settings of a kernel


class Layer:
    """Random weights and inputs for some sequences. Each reads one page of the cache, and writes `pages` further on."""

    def __init__(self, shape: MambaConfig, sequences: int, tokens: int, pages: int) -> None:
        channels, heads, rows = shape.slices * shape.conv_channels, shape.n_heads, sequences * tokens
        conv = ConvWeights(floats(shape.d_conv, channels) / 2, torch.zeros(channels, device=DEVICE))
        ab_weight, norm = floats(2 * heads, HIDDEN, dtype=DTYPE) / HIDDEN**0.5, RMSNorm(floats(HEAD), 1e-6)
        self.params = DeltaParams(conv, ab_weight, floats(heads) - 4, -floats(heads).exp(), norm)
        self.x, self.projected = (floats(rows, n, dtype=DTYPE) for n in (HIDDEN, shape.in_proj_size - heads))
        self.y, self.cache = (
            floats(rows, shape.inner_size, dtype=DTYPE),
            floats(heads, sequences + pages, sum(shape.state_values)),
        )
        lines = [[n * tokens, n, (n + 1) * tokens, n + pages] for n in range(sequences)]
        self.spans = torch.tensor(state_table(lines, PREFILL_COLUMNS if tokens > 1 else DECODE_COLUMNS), device=DEVICE)


def decode_cases(shape: MambaConfig, batch: int) -> Iterator[Case]:
    moved = 2 * 4 * batch * shape.slices * sum(shape.state_values)
    # Only the first layer, whose result is compared, leaves its states as they were. The others update them in place.
    layers = [Layer(shape, batch, 1, pages=0 if n else batch) for n in range(2 + int(2 * BEYOND_L2 / moved))]
    for warps in dict.fromkeys([delta_rule.DECODE_WARPS, 4, 8]):
        arguments = [(shape, x.x, x.projected, x.params, x.y, x.cache, x.spans, warps) for x in layers]
        calls = [partial(delta_rule.decode_step, *each) for each in arguments]
        yield Case(f"decode {batch}", f"{warps} warps", moved, calls, layers[0].y.clone)


def prefill_cases(shape: MambaConfig, sequences: int, tokens: int) -> Iterator[Case]:
    layer, name = Layer(shape, sequences, tokens, pages=sequences), f"{sequences}x{tokens}"
    x, projected, params, y, cache, spans = layer.x, layer.projected, layer.params, layer.y, layer.cache, layer.spans
    backend, served = TritonDeltaRule(shape, y.device), delta_rule.scan_tiling(shape, y, sequences)
    backend.bind({"decode": spans[:0], "prefill": spans}, spans, None)
    yield Case(f"prefill {name}", "", projected.nbytes + y.nbytes, [partial(backend.run, x, projected, params, cache)])

    convolved, qkv_bytes = floats(len(y), shape.slices * shape.conv_channels, dtype=DTYPE), projected.nbytes - y.nbytes
    conv1d = CausalConv1d(shape, y.device)
    convolve = partial(conv1d.all_rows, projected, params.conv, torch.empty_like(convolved), skips_copies=True)
    yield Case(f"  conv1d {name}", "", 2 * qkv_bytes, [convolve])
    yield Case(f"  dt, beta {name}", "", x.nbytes, [project := partial(functional.linear, x, params.ab_weight)])
    solve = partial(delta_rule.solve_chunks, shape, convolved, project(), params, spans, served.chunk)
    solved = solve()
    moved = qkv_bytes + y.nbytes + solved.weights.nbytes
    for warps in dict.fromkeys([delta_rule.SOLVE_WARPS, 4, 8]):
        call = partial(solve, warps)
        yield Case(f"  solve {name}", f"{warps} warps", moved - 2 * y.nbytes, [call], lambda run=call: run().weights)
    for tiling in dict.fromkeys([served, *TILINGS]):
        solved = delta_rule.solve_chunks(shape, convolved, project(), params, spans, tiling.chunk)
        call = partial(delta_rule.chunk_scan, shape, convolved, solved, y, cache, spans, tiling)
        yield Case(f"  scan {name}", str(tuple(tiling)), moved, [call], y.clone)
    yield Case(f"  norm {name}", "", 3 * y.nbytes, [partial(delta_rule.gated_norm, y, projected, params)])


def attention_cases(batch: int, context: int) -> Iterator[Case]:
    """Decode in the attention layers between the delta nets, whose heads are wide and gated."""
    shape = AttentionShape(16, kv_heads := 4, 256, 1 / 16, None, None, PageLayout(16, 16), QKVLayout(gated=True))
    attention = decode.DecodeAttention(shape, attention_sizes(batch, DTYPE, DTYPE, torch.device(DEVICE)))
    step = shared_batch([Branch(context)] * batch, page_size=16)
    tables, pages = (
        padded_tables(attention.tables(step), attention.capacities(batch)[0], DEVICE),
        torch.tensor(step.pages, device=DEVICE),
    )
    cache = floats(kv_heads, 16 * len(pages), 2, 256, dtype=DTYPE)
    caches = [cache.clone() for _ in range(1 + int(BEYOND_L2 / cache.nbytes))]
    qkv, out = floats(batch, 2 * (16 + kv_heads), 256, dtype=DTYPE), floats(batch, 16, 256, dtype=DTYPE)

    def attend(cache: Tensor, options: dict[str, int]) -> None:
        with patch.object(decode, "_launch_options", lambda *_: options):
            attention(qkv, cache, out, tables, pages)

    served = decode._launch_options(qkv, 16 // kv_heads, is_gated=True)
    for options in served, served | {"num_warps": 1}, served | {"BLOCK": 32}:
        calls = [partial(attend, each, options) for each in caches]
        yield Case(f"attention {batch}x{context}", str(tuple(options.values())), cache.nbytes, calls, out.clone)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, default=32, help="value heads; there are half as many key heads")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 32, 128])
    parser.add_argument("--prompts", nargs="*", default=["1x8192", "8x1024"], help="sequences x tokens")
    parser.add_argument("--contexts", nargs="*", default=[], help="sequences x tokens, for decode attention")
    options = parser.parse_args()
    heads = {"n_heads": options.heads, "n_groups": options.heads // 2, "slices": options.heads}
    shape = MambaConfig(d_head=HEAD, d_state=HEAD, d_conv=4, conv_bias=False, proj_bias=False, **heads)
    cases = [case for batch in options.batches for case in decode_cases(shape, batch)]
    cases += [case for each in options.prompts for case in prefill_cases(shape, *map(int, each.split("x")))]

    if ON_GPU:
        distinct = {(case.kernel.split()[0], case.setting): case.calls[0] for case in cases}
        with ThreadPoolExecutor(16) as pool:  # compiling takes far longer than timing
            list(pool.map(lambda call: call(), distinct.values()))
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for each in options.contexts:  # not compiled in threads, as they patch a module
        cases += attention_cases(*map(int, each.split("x")))
    source = torch.randint(256, (2**30 if ON_GPU else 2**20,), dtype=torch.uint8, device=DEVICE)
    bandwidth = 2 * source.nbytes / microseconds([partial(torch.empty_like(source).copy_, source)])
    print(f"Microseconds for one layer, and the limit at the copy rate, {bandwidth / 1e6:.2f} TB/s.")
    served: dict[str, Tensor | None] = {}
    wrong = 0
    for case in cases:
        mark, time = " " if case.kernel in served else "*", microseconds(case.calls)
        result = case.result().float() if case.result else None
        expected = served.setdefault(case.kernel, result)
        is_wrong = result is not None and not (result - expected).norm() <= 0.01 * expected.norm()
        wrong += is_wrong
        limit = case.bytes / bandwidth
        print(f"{case.kernel:22}{mark}{case.setting:18}{time:10.1f}{limit:8.1f}{limit / time:6.0%}", "WRONG" * is_wrong)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
