"""What a mixture of experts computes, in plain torch."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.experts import Experts
from kvrelay.engine.layers.fp8 import Matrix, values_of
from kvrelay.engine.layers.ops import Adding, Linear, gated, linear
from kvrelay.engine.layers.rows import Projection, Rows
from kvrelay.engine.layers.tally import Tally


class Router(NamedTuple):
    """The weights of the MoE router."""

    weight: Tensor  # [experts, hidden]
    bias: Tensor | None  # [experts], float32; added to the scores for selection only


class Expert(NamedTuple):
    """One expert's MLP. The last of the shared experts may be narrower than the others."""

    gate_and_up: Rows  # two shards, each [width, hidden]
    down: Rows  # [hidden, width]


def choose(shape: Experts, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Top-k routing, limited to the best groups if there are any. Returns expert ids and weights, both [rows, k]."""
    scores = logits.softmax(1) if shape.scoring == "softmax" else logits.sigmoid()
    biased_scores = scores if bias is None else scores + bias
    if groups := shape.groups:
        grouped = biased_scores.unflatten(1, (groups.count, -1))
        best = grouped.topk(groups.judged_by).values.sum(2).topk(groups.per_token).indices
        is_excluded = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, best, False)
        biased_scores = grouped.masked_fill(is_excluded[:, :, None], -torch.inf).flatten(1)
    topk_ids = biased_scores.topk(shape.per_token).indices
    topk_weights = scores.gather(1, topk_ids)
    if shape.normalized:
        topk_weights /= topk_weights.sum(1, keepdim=True) + 1e-20  # sigmoids can all be 0
    return topk_ids, topk_weights * shape.scale


def mixture(shape: Experts, router: Router, experts: Iterable[Expert], tally: Tally, layer: int) -> Adding:
    """An MoE layer in torch: sorts the rows by expert, and runs each expert on its rows. Shared experts come last."""
    mlps = [_mlp(expert) for expert in experts]

    def run(matrix: Matrix, _: Tensor | None) -> Tensor:
        x = values_of(matrix)
        topk_ids, topk_weights = choose(shape, functional.linear(x.float(), router.weight.float()), router.bias)
        counts, order = topk_ids.flatten().bincount(minlength=shape.count), topk_ids.flatten().argsort(stable=True)
        tally.add(layer, counts)
        rows = order // shape.per_token
        inputs = x.index_select(0, rows).split(counts.tolist())
        results = torch.cat([mlp(each) for mlp, each in zip(mlps, inputs, strict=False) if len(each)])
        total = x.new_zeros(x.shape, dtype=torch.float32).index_add_(
            0, rows, results * topk_weights.take(order)[:, None]
        )
        for mlp in mlps[shape.count :]:
            total += mlp(x)
        return total.to(x.dtype)[None]

    return run


def _mlp(expert: Expert) -> Linear:
    gate_up, down = gated(Projection(expert.gate_and_up)), linear(Projection(expert.down))
    return lambda x: down(gate_up(x))
