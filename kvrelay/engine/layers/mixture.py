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
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None  # float32


class Expert(NamedTuple):
    """The last of the shared ones may be narrower."""

    gate_and_up: Rows  # each [width, hidden]
    down: Rows  # [hidden, width]


def choose(shape: Experts, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares in its result, both [tokens, per token]."""
    scores = logits.softmax(1) if shape.scoring == "softmax" else logits.sigmoid()
    merits = scores if bias is None else scores + bias
    if groups := shape.groups:
        grouped = merits.unflatten(1, (groups.count, -1))
        best = grouped.topk(groups.judged_by).values.sum(2).topk(groups.per_token).indices
        barred = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, best, False)
        merits = grouped.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
    chosen = merits.topk(shape.per_token).indices
    shares = scores.gather(1, chosen)
    if shape.normalized:
        shares /= shares.sum(1, keepdim=True) + 1e-20  # sigmoids can all be 0
    return chosen, shares * shape.scale


def mixture(shape: Experts, router: Router, experts: Iterable[Expert], tally: Tally, layer: int) -> Adding:
    """The shared experts come last."""
    mlps = [_mlp(expert) for expert in experts]

    def run(matrix: Matrix, _: Tensor | None) -> Tensor:
        x = values_of(matrix)
        chosen, shares = choose(shape, functional.linear(x.float(), router.weight.float()), router.bias)
        counts, order = chosen.flatten().bincount(minlength=shape.count), chosen.flatten().argsort(stable=True)
        tally.add(layer, counts)
        rows = order // shape.per_token
        inputs = x.index_select(0, rows).split(counts.tolist())
        results = torch.cat([mlp(each) for mlp, each in zip(mlps, inputs, strict=False) if len(each)])
        total = x.new_zeros(x.shape, dtype=torch.float32).index_add_(0, rows, results * shares.take(order)[:, None])
        for mlp in mlps[shape.count :]:
            total += mlp(x)
        return total.to(x.dtype)[None]

    return run


def _mlp(expert: Expert) -> Linear:
    widen, narrow = gated(Projection(expert.gate_and_up)), linear(Projection(expert.down))
    return lambda x: narrow(widen(x))
