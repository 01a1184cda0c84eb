"""Checks and times one layer's paged prefill attention, in the Gluon kernel and in the Triton kernel, beside cuDNN.

    python -m benchmarks.prefill_attention
    TRITON_INTERPRET=1 python -m benchmarks.prefill_attention --only "triton llama"

The second command is a rehearsal without a GPU. Figures are in TFLOP/s, counting only the keys that a query sees, for
chunks named `tokens@context`. Times are of CUDA graphs that take turns among the layers of a band, whose pages are
scattered. The exit status is 1 if any result is wrong.
"""

import argparse
import faulthandler
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.group_gemm import DEVICE, DTYPE, ON_GPU, microseconds
from kvrelay.engine.batch import GraphSize, HostBatch, PageLayout
from kvrelay.engine.kernels.attention import prefill
from kvrelay.engine.layers.attention import AttentionShape, QKVLayout
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span

Spans = tuple[tuple[int, int], ...]  # each one's context and tokens
LAYERS = 4  # of a band
RAGGED: Spans = ((0, 2), (0, 129), (70, 128), (200, 5), (1501, 77) if ON_GPU else (1020, 7))  # only checked
TIMED: list[Spans] = [((28672, 4096),), ((0, 8192),), ((0, 2048),), ((0, 500),)]
TIMED += [((context, tokens),) for tokens in (128, 700, 1400) for context in (8000, 32000)]
TIMED += [((0, 4096),), ((12000, 2048),)]


class Model(NamedTuple):
    heads: int = 32 if ON_GPU else 2
    kv_heads: int = 8 if ON_GPU else 1
    head_dim: int = 128
    window: int | None = None
    gated: bool = False
    has_sinks: bool = False
    page_size: int = 16


class Step:
    """One step's inputs. The pool holds NaN wherever no query has to look."""

    def __init__(self, model: Model, spans: Spans) -> None:
        heads, kv_heads, dim, window, gated, has_sinks, page_size = model
        layout = PageLayout(page_size, LAYERS * page_size)
        self.shape = AttentionShape(
            heads, kv_heads, dim, dim**-0.5, None, window, layout, QKVLayout(gated=gated), has_sinks
        )
        self.spans = spans
        counts = [-(-sum(span) // page_size) for span in spans]
        tables = np.split(np.random.default_rng(0).permutation(sum(counts)).astype(np.int32), np.cumsum(counts))
        plan = [
            Span([0] * n, start, table, SamplingParams(1)) for (start, n), table in zip(spans, tables, strict=False)
        ]
        self.batch = batch = HostBatch(plan, page_size)
        pool = torch.full((kv_heads, sum(counts) * layout.page_rows, 2, dim), torch.nan, device=DEVICE, dtype=DTYPE)
        self.caches = [pool[:, layer * page_size :] for layer in range(LAYERS)]
        self.slots = [
            upload(batch.cache_slots(layout, np.array(i), np.arange(end))) for i, end in enumerate(batch.ends)
        ]
        draw = partial(torch.randn, device=DEVICE, dtype=DTYPE)
        for slots in self.slots:
            entries = draw(kv_heads, len(slots), 2, dim)
            for layer in self.caches:
                layer[:, slots] = entries
        self.qkv = draw(len(batch.tokens), heads * (1 + gated) + 2 * kv_heads, dim)
        self.sinks = 3 + draw(heads) if has_sinks else None
        self.out, self.pages = draw(len(batch.tokens), heads, dim), upload(batch.pages)
        self.flops = 4 * heads * dim * int((batch.positions + 1).clip(max=window).sum())

        self.attention = prefill.PrefillAttention(self.shape, DTYPE, torch.device(DEVICE))
        lines = self.attention.tiler.tables(batch, 0 * batch.counts)
        if len(batch.tokens) <= 512:  # padded as in a server's graph
            room = self.attention.tiler.capacity(GraphSize(len(batch.tokens), 8, 8))
            lines = {k: np.pad(v, ((0, room[k] // v.shape[1] - len(v)), (0, 0))) for k, v in lines.items()}
        self.tiles, self.merges = upload(lines["tiles"]), upload(lines["merges"])
        self.checked = np.unique(np.linspace(0, len(batch.tokens) - 1, 400).astype(int))
        self.expected = torch.cat([self._reference(span) for span in range(len(spans))])

    def _reference(self, span: int) -> Tensor:
        rows, shape = self.checked[self.batch.row_spans[self.checked] == span], self.shape
        keys, values = self.caches[0][:, self.slots[span]].float().unbind(2)
        queries, gates, *_ = shape.qkv_layout.split(self.qkv[upload(rows)].float(), shape.kv_heads)
        scores = torch.einsum("rhgd,hkd->hgrk", queries.unflatten(1, (shape.kv_heads, -1)) * shape.scale, keys)
        distances = upload(self.batch.positions[rows])[:, None] - torch.arange(keys.shape[1], device=DEVICE)
        scores.masked_fill_((distances < 0) | (distances >= (shape.window or keys.shape[1])), -torch.inf)
        out = torch.einsum("hgrk,hkd->rhgd", scores.softmax(-1), values).flatten(1, 2)
        if self.sinks is not None:
            out *= (scores.logsumexp(-1).flatten(0, 1).T - self.sinks).sigmoid()[..., None]
        return out * gates.sigmoid() if shape.qkv_layout.gated else out

    def error(self) -> float:
        """The worst relative error of a checked head, or NaN if any result is not finite."""
        errors = (self.out[upload(self.checked)] - self.expected).norm(dim=2) / self.expected.norm(dim=2)
        return float(errors.max() + 0 * self.out.float().sum())


def upload(array: np.ndarray[Any, Any]) -> Tensor:
    return torch.from_numpy(array).to(DEVICE)


def served(step: Step, layer: Tensor) -> None:
    step.attention(step.qkv, layer, step.out, step.tiles, step.merges, step.pages, sinks=step.sinks)


def without_gluon(step: Step, layer: Tensor) -> None:
    with patch.object(prefill, "suits_hopper_kernel", lambda *_: False):
        served(step, layer)


def cudnn_bound(step: Step, layer: Tensor) -> None:
    """A bound on cuDNN's speed, with no result: it leaves out the merge of the context's part and the chunk's."""
    (context, _), shape = step.spans[0], step.shape
    query, key, value = step.qkv[None].transpose(1, 2).split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        if context:
            gathered = layer[:, step.slots[0][:context]][None]
            scaled_dot_product_attention(query, *gathered.unbind(3), enable_gqa=True)


class Variant(NamedTuple):
    run: Callable[[Step, Tensor], None]
    model: Model = Model()


MODELS = {
    "llama": Model(),
    "qwen3.5": Model(16, 4, 256, gated=True),
    "gemma-4 local": Model(32, 16, 256, window=1024),
    "gemma-4 global": Model(32, 4, 512),
    "gpt-oss local": Model(64, 8, 64, window=128, has_sinks=True),
    "gpt-oss global": Model(64, 8, 64, has_sinks=True),
}
VARIANTS = {
    f"{kernel} {name}": Variant(run, model)
    for name, model in MODELS.items()
    for kernel, run in (("triton", without_gluon), ("served", served))
} | {"cudnn bound": Variant(cudnn_bound)}
step_of = lru_cache(len(TIMED) + 1)(Step)


def measure(name: str) -> bool:
    """Prints a line, and returns whether all results were right."""
    (run, model), errors = VARIANTS[name], [0.0]
    print(f"{name:26}", end="", flush=True)
    for spans in [RAGGED, *(TIMED if ON_GPU else [((20, 30),)])]:
        if run is cudnn_bound and spans not in (*TIMED[:3], TIMED[7]):
            print(" " * 11 * (spans != RAGGED), end="")
            continue
        step = step_of(model, spans)
        if run is not cudnn_bound:
            step.out.fill_(torch.nan)
            run(step, step.caches[-1])
            errors.append(step.error())
        if spans != RAGGED:
            time = microseconds([partial(run, step, layer) for layer in step.caches])
            print(f"{step.flops / time / 1e6:11.0f}", end="", flush=True)
    is_right = bool(np.max(errors) < 0.012)
    print(f"  error {max(errors):.4f}" if is_right else f"  WRONG {np.round(errors[1:], 3)}", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="the variants whose names start with this")
    options = parser.parse_args()
    names = [name for name in VARIANTS if name.startswith(options.only)]
    if ON_GPU:
        faulthandler.dump_traceback_later(120, exit=True)  # a kernel that waits for a barrier could hang
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    print(" " * 26 + "".join(f"{tokens}@{context}".rjust(11) for ((context, tokens),) in TIMED))
    results = [measure(name) for name in names]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
