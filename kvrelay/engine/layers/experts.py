"""Builds a layer's mixture of experts from one rank's share of the weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.experts import Experts
from kvrelay.checkpoint.names import bare
from kvrelay.engine.layers.mixture import Expert, Router
from kvrelay.engine.layers.ops import Adding
from kvrelay.engine.layers.parts import Parts, Split
from kvrelay.engine.layers.tally import Tally
from kvrelay.engine.places import Alias
from kvrelay.engine.weights import Read


class Names(NamedTuple):
    """Of the weights within a layer. An MLP has a gate, an up and a down matrix, or the first two as one."""

    router: str
    routed: tuple[str, ...]  # with a place for the expert's number, or else each holds all experts
    shared: tuple[str, ...] = ()
    block: str = "mlp"  # in a model that `transformers` has loaded
    gate: str = "gate"  # the router, within that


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
    "block_sparse_moe",
    "router",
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
    mixed = mixture(ours, router, experts, tally, number)
    _add_aliases(parts, layer, names, whole)
    return parts.ranks.summed(mixed)


def _routed(parts: Parts, layer: str, names: Names, whole: Experts) -> Iterator[Expert]:
    """One by one, so that no more than one is ever held twice."""
    ours, count = parts.ranks.shard.part(whole.width), whole.count
    for index in range(count):
        reads = _reads(parts, layer, [name.format(index) for name in names.routed], whole.width, ours)
        if "{}" not in names.routed[0]:
            reads = [Read(name, (count, *shape), (range(index, index + 1), *part)) for name, shape, part in reads]
        yield _expert(parts, *reads)


def _shared(parts: Parts, layer: str, names: Names, whole: Experts, ours: Experts) -> Iterator[Expert]:
    inner = parts.ranks.shard.part(whole.shared_width)
    if whole.shared_width:  # of which this rank may have nothing
        reads = _reads(parts, layer, names.shared, whole.shared_width, inner)
        parts.weights.places.shapes |= {read.name: read.shape for read in reads}
    for start in range(0, len(inner), ours.width):
        yield _expert(parts, *_reads(parts, layer, names.shared, whole.shared_width, inner[start:][: ours.width]))


def _expert(parts: Parts, gate: Read, up: Read, down: Read) -> Expert:
    weights = parts.weights
    return Expert(weights.stacked([gate, up], weights.fp8), weights.stacked([down], weights.fp8))


def _reads(parts: Parts, layer: str, mlp: Sequence[str], width: int, ours: range) -> list[Read]:
    """Of a part of the gate, up and down."""
    hidden = parts.config.hidden_size
    *widening, down = (f"{layer}.{name}.weight" for name in mlp)
    reads = [Read(name, (width, hidden), (ours,)) for name in widening]
    if len(widening) == 1:
        reads = halves(widening[0], (width, ours), hidden)
    return [*reads, Read(down, (hidden, width), (range(hidden), ours))]


def halves(name: str, inner: Split, hidden: int) -> list[Read]:
    """Of a gate and what it gates, which are saved as one matrix."""
    width, ours = inner
    return [Read(name, (2 * width, hidden), (range(at + ours.start, at + ours.stop),)) for at in (0, width)]


def _add_aliases(parts: Parts, layer: str, names: Names, whole: Experts) -> None:
    """In memory, `transformers` has all of a layer's experts in two tensors."""
    places, count, width, hidden = parts.weights.places, whole.count, whole.width, parts.config.hidden_size
    block, saved = f"{layer}.{names.block}", [f"{layer}.{name}.weight" for name in names.routed]
    fused = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    places.rename(f"{block}.{names.gate}.weight", f"{layer}.{names.router}.weight")
    if "{}" not in saved[0]:
        for alias, name in zip(fused, saved, strict=True):
            places.rename(alias, name)
        return

    def cuts(name: str, rows: slice) -> dict[str, Callable[[Tensor], Tensor]]:
        return {name.format(index): itemgetter((index, rows)) for index in range(count)}

    widening = cuts(saved[0], slice(width)) | cuts(saved[1], slice(width, None))
    places.aliases[bare(fused[0])] = Alias((count, 2 * width, hidden), widening)
    places.aliases[bare(fused[1])] = Alias((count, hidden, width), cuts(saved[2], slice(None)))
