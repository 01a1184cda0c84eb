"""Builds a layer's mixture of experts from one rank's share of the weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.experts import Experts
from kvrelay.engine.layers.fp8 import quantize
from kvrelay.engine.layers.mixture import Expert, Router
from kvrelay.engine.layers.ops import Adding
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.layers.tally import Tally

Read = tuple[str, tuple[int, int], list[range]]  # a matrix, its whole shape, and a part of it


class Names(NamedTuple):
    """Of the weights within a layer. An MLP has a gate, an up and a down matrix, or the first two as one."""

    router: str
    routed: tuple[str, ...]  # with a place for the expert's number, or else each holds all experts
    shared: tuple[str, ...] = ()


_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
USUAL = Names(
    "mlp.gate",
    tuple(f"mlp.experts.{{}}.{each}" for each in _PROJECTIONS),
    tuple(f"mlp.shared_experts.{each}" for each in _PROJECTIONS),
)
MIXTRAL = Names("block_sparse_moe.gate", tuple(f"block_sparse_moe.experts.{{}}.w{each}" for each in "132"))
GRANITE = Names(
    "block_sparse_moe.router.layer",
    ("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
    ("shared_mlp.input_linear", "shared_mlp.output_linear"),
)


def sparse_mlp(parts: Parts, layer: str, number: int, names: Names = USUAL) -> Adding:
    """For a layer such as `model.layers.3`, as `config.experts` says."""
    whole, weights = parts.config.experts, parts.weights
    assert whole is not None
    ours, name = whole.sharded(parts.ranks.shard), f"{layer}.{names.router}"
    exact = replace(weights, dtype=torch.float32)  # the biases are large, and differ little
    router = Router(
        weights.take(f"{name}.weight", (whole.count, parts.config.hidden_size)),
        exact.take(f"{name}.e_score_correction_bias", (whole.count,)) if whole.biased else None,
    )
    experts = chain(_routed(parts, layer, names, whole), _shared(parts, layer, names, whole, ours))
    tally = parts.planner(Tally, lambda: Tally(ours, parts.sizes.device))
    if parts.has_kernels:
        from kvrelay.engine.kernels.mixture import mixture
    else:
        from kvrelay.engine.layers.mixture import mixture
    return parts.into_residual(mixture(ours, router, experts, tally, number))


def _routed(parts: Parts, layer: str, names: Names, whole: Experts) -> Iterator[Expert]:
    """One by one, so that no more than a layer's are ever held twice."""
    if "{}" in names.routed[0]:
        for index in range(whole.count):
            reads = _reads(parts, layer, [name.format(index) for name in names.routed], whole.width)
            yield Expert(*(parts.weights.matrix(name, shape, *part) for name, shape, part in reads))
    else:
        reads, count = _reads(parts, layer, names.routed, whole.width), whole.count
        stacks = [parts.weights.take(name, (count, *shape), range(count), *part) for name, shape, part in reads]
        yield from _cut(parts, *stacks)


def _shared(parts: Parts, layer: str, names: Names, whole: Experts, ours: Experts) -> Iterator[Expert]:
    if ours.shared:
        reads, lacking = _reads(parts, layer, names.shared, whole.shared_width), -ours.shared_width % ours.width
        gate, up, down = (parts.weights.take(name, shape, *part) for name, shape, part in reads)
        gates, ups = (functional.pad(each, (0, 0, 0, lacking)).split(ours.width) for each in (gate, up))
        yield from _cut(parts, gates, ups, functional.pad(down, (0, lacking)).split(ours.width, dim=1))


def _cut(parts: Parts, *matrices: Iterable[Tensor]) -> Iterator[Expert]:
    for three in zip(*matrices, strict=True):
        yield Expert(*(quantize(each) if parts.weights.fp8 else each.contiguous() for each in three))


def _reads(parts: Parts, layer: str, mlp: Sequence[str], width: int) -> list[Read]:
    """Of this rank's gate, up and down."""
    hidden, ours = parts.config.hidden_size, parts.ranks.shard.part(width)
    *widening, down = (f"{layer}.{name}.weight" for name in mlp)
    reads: list[Read] = [(name, (width, hidden), [ours]) for name in widening]
    if len(widening) == 1:
        reads = [(widening[0], (2 * width, hidden), [range(at + ours.start, at + ours.stop)]) for at in (0, width)]
    return [*reads, (down, (hidden, width), [range(hidden), ours])]
