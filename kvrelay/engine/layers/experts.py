"""Builds a layer's mixture of experts from one rank's share of the weights."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch.nn import functional

from kvrelay.checkpoint.experts import Experts
from kvrelay.engine.layers.mixture import Expert, Router, mixture
from kvrelay.engine.layers.ops import Adding
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.layers.tally import Tally
from kvrelay.protocol.errors import StartupError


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
    if weights.fp8:
        raise StartupError("experts do not run in FP8; use --quantization none")
    ours, name = whole.sharded(parts.ranks.shard), f"{layer}.{names.router}"
    exact = replace(weights, dtype=torch.float32)  # the biases are large, and differ little
    router = Router(
        weights.take(f"{name}.weight", (whole.count, parts.config.hidden_size)),
        exact.take(f"{name}.e_score_correction_bias", (whole.count,)) if whole.biased else None,
    )
    experts = chain(_routed(parts, layer, names, whole), _shared(parts, layer, names, whole, ours))
    tally = parts.planner(Tally, lambda: Tally(ours, parts.sizes.device))
    return parts.into_residual(mixture(ours, router, experts, tally, number))


def _routed(parts: Parts, layer: str, names: Names, whole: Experts) -> Iterator[Expert]:
    """One by one, so that no more than a layer's are ever held twice."""
    if "{}" in names.routed[0]:
        for index in range(whole.count):
            yield _mlp(parts, [f"{layer}.{name.format(index)}" for name in names.routed], whole.width)
    else:
        stacks = _mlp(parts, [f"{layer}.{name}" for name in names.routed], whole.width, whole.count)
        yield from map(Expert, *stacks)


def _shared(parts: Parts, layer: str, names: Names, whole: Experts, ours: Experts) -> Iterator[Expert]:
    if ours.shared:
        gate, up, down = _mlp(parts, [f"{layer}.{name}" for name in names.shared], whole.shared_width)
        lacking = -ours.shared_width % ours.width
        gates, ups = (functional.pad(each, (0, 0, 0, lacking)).split(ours.width) for each in (gate, up))
        yield from map(Expert, gates, ups, functional.pad(down, (0, lacking)).split(ours.width, dim=1))


def _mlp(parts: Parts, names: list[str], width: int, *stacked: int) -> Expert:
    hidden, ours = parts.config.hidden_size, parts.ranks.shard.part(width)

    def take(name: str, shape: tuple[int, int], *part: range) -> torch.Tensor:
        return parts.weights.take(f"{name}.weight", (*stacked, *shape), *map(range, stacked), *part)

    if len(names) == 3:
        gate, up = (take(name, (width, hidden), ours) for name in names[:2])
    else:
        gate, up = (take(names[0], (2 * width, hidden), range(at + ours.start, at + ours.stop)) for at in (0, width))
    return Expert(gate, up, take(names[-1], (hidden, width), range(hidden), ours))
