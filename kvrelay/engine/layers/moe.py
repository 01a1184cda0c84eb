"""Mixture of experts (MoE) in torch: top-k routing, the experts' MLPs, and the counter of expert load.

`moe_block.py` builds a layer from a checkpoint.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation, MoEConfig
from kvrelay.engine.batch import GraphSize, HostBatch, MetadataBuilder, StepMetadata, TableCapacity
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.layers.linear import ACT_AND_MUL, Linear, linear, squared_relu
from kvrelay.engine.quantization import Matrix, values_of


class MoEGate(NamedTuple):
    """The weights of the MoE router."""

    weight: Tensor  # [experts, hidden]; with one more row, the sigmoid of that logit weighs the shared experts
    bias: Tensor | None  # [experts], float32; added to the scores for selection only
    logit_bias: Tensor | None = None  # [experts]; added to the logits
    expert_scales: Tensor | None = None  # [experts]; multiplies an expert's final routing weight


class ExpertWeights(NamedTuple):
    """One expert's MLP. The last of the shared experts may be narrower than the others."""

    gate_up: FusedWeight  # two shards, each [width, hidden], or one if the activation pairs neighbours or has no gate
    down: FusedWeight  # [hidden, width]


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's activation, (up + 1) * gate * sigmoid(alpha * gate), on rows in which gate and up alternate."""

    alpha: float
    limit: float  # on the gate from above, and on up from both sides


class ExpertOptions(NamedTuple):
    """What a layer's experts have beside their matrices. "relu2", the squared ReLU, has no gate."""

    activation: Activation | ClampedSwiGLU | Literal["relu2"] = "silu"
    gate_up_bias: Tensor | None = None  # [experts, 2 * width], for `ClampedSwiGLU` only
    down_bias: Tensor | None = None  # [experts, hidden]
    latent_size: int | None = None  # of the experts' inputs and outputs, if not that of the router's input
    limit: float | None = None  # of a plain gated activation: on the gate from above, and on up from both sides


SWIGLU = ExpertOptions()


class MoE(Protocol):
    """A rank's part of an MoE layer: a `RowParallelLinear` whose router may have an input of its own.

    In hash routing, `given_ids` are each row's experts, as [rows, k] in float32, and the router only weighs them.
    """

    def __call__(
        self, x: Matrix, residual: Tensor | None, /, router_input: Tensor | None = None, given_ids: Tensor | None = None
    ) -> Tensor: ...


# Experts without a router: (x, expert ids, routing weights), the last two [rows, k], to partial sums as `MoE` has them.
RoutedExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


class ExpertLoadCounter(MetadataBuilder):
    """Counts the tokens routed to each expert. It is always on, so that recording does not change a step.

    It also tells the kernels how many of a step's rows are real, because padding must be routed to no expert.
    """

    is_movable = True
    real_rows: Tensor  # [1]

    def __init__(self, shape: MoEConfig, device: torch.device) -> None:
        self.layers = shape.layers
        self.run_padding: Callable[[int], object] = lambda _: None  # runs an MoE layer on this many rows of padding
        # [layers, 2, experts]: the tokens routed to the expert, and the steps in which it had any.
        self.counts = torch.zeros(len(shape.layers), 2, shape.count, dtype=torch.int64, device=device)

    def layer_counts(self, layer: int) -> Tensor:
        return self.counts[self.layers.index(layer)]

    def add(self, layer: int, tokens: Tensor) -> None:
        self.layer_counts(layer).add_(torch.stack([tokens, tokens > 0]))

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"rows": 1, "spans": 1}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        rows, spans = np.array([[len(host_batch.tokens)], [len(host_batch.spans)]], np.int32)
        return StepMetadata({"rows": rows, "spans": spans})

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self.real_rows, self._spans = tables["rows"], tables["spans"]

    def keep_last_rows(self) -> None:
        self.real_rows = self._spans

    def warm_up(self, max_rows: int) -> None:
        """Runs each power of two, because the kernels' tile sizes double with the number of rows."""
        self.real_rows = self.counts.new_zeros(1, dtype=torch.int32)
        for power in range(max_rows.bit_length()):
            self.run_padding(2**power)


_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


def select_experts(
    shape: MoEConfig, logits: Tensor, bias: Tensor | None, given_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Top-k routing, limited to the best groups if there are any. Returns expert ids and weights, both [rows, k]."""
    scores = _SCORINGS[shape.scoring](logits)
    biased_scores = scores if bias is None else scores + bias
    if given_ids is not None:  # an expert that is given twice counts twice, and another fills its place with no weight
        biased_scores = (given_ids[:, :, None] == torch.arange(shape.count, device=logits.device)).sum(1)
        scores = scores * biased_scores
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


def route_rows(shape: MoEConfig, router: MoEGate, x: Tensor, given_ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The whole router. Returns expert ids and weights, and the shared experts' logit, which may have no column."""
    logits, shared_logit = functional.linear(x.float(), router.weight.float()).tensor_split([shape.count], dim=1)
    if router.logit_bias is not None:
        logits += router.logit_bias
    topk_ids, topk_weights = select_experts(shape, logits, router.bias, given_ids)
    if router.expert_scales is not None:
        topk_weights *= router.expert_scales[topk_ids]
    return topk_ids, topk_weights, shared_logit


def torch_moe(
    shape: MoEConfig,
    router: MoEGate,
    experts: Iterable[ExpertWeights],
    load_counter: ExpertLoadCounter,
    layer: int,
    options: ExpertOptions = SWIGLU,
) -> MoE:
    """An MoE layer in torch: sorts the rows by expert, and runs each expert on its rows. Shared experts come last."""
    mlps = [_mlp(expert, index, options) for index, expert in enumerate(experts)]

    def run(
        matrix: Matrix, _: Tensor | None, router_input: Tensor | None = None, given_ids: Tensor | None = None
    ) -> Tensor:
        x = values_of(matrix)
        topk_ids, topk_weights, shared_logit = route_rows(
            shape, router, x if router_input is None else router_input, given_ids
        )
        total = _run_routed(mlps[: shape.count], x, topk_ids, topk_weights, partial(load_counter.add, layer))
        for mlp in mlps[shape.count :]:
            total += mlp(x) * shared_logit.sigmoid() if shared_logit.numel() else mlp(x)
        return total.to(x.dtype)[None]

    return run


def torch_experts(
    experts: Iterable[ExpertWeights], count: Callable[[Tensor], None], options: ExpertOptions
) -> RoutedExperts:
    """The experts of `torch_moe`, for a model that does its own routing. `count` is as in `_run_routed`."""
    mlps = [_mlp(expert, n, options) for n, expert in enumerate(experts)]
    return lambda x, topk_ids, topk_weights: _run_routed(mlps, x, topk_ids, topk_weights, count).to(x.dtype)[None]


def _run_routed(
    mlps: list[Linear], x: Tensor, topk_ids: Tensor, topk_weights: Tensor, count: Callable[[Tensor], None]
) -> Tensor:
    """The weighted sum of each row's experts, in float32. `count` is given the number of rows of each expert."""
    counts, order = topk_ids.flatten().bincount(minlength=len(mlps)), topk_ids.flatten().argsort(stable=True)
    count(counts)
    rows = order // topk_ids.shape[1]
    inputs = x.index_select(0, rows).split(counts.tolist())
    results = torch.cat([mlp(each) for mlp, each in zip(mlps, inputs, strict=True) if len(each)])
    total = x.new_zeros(x.shape, dtype=torch.float32)
    return total.index_add_(0, rows, results * topk_weights.float().take(order)[:, None])


def _mlp(expert: ExpertWeights, index: int, options: ExpertOptions) -> Linear:
    gate_up, down = linear(Projection(expert.gate_up)), linear(Projection(expert.down))

    def add_bias(x: Tensor, biases: Tensor | None) -> Tensor:
        return x if biases is None else x.add_(biases[index])

    return lambda x: add_bias(down(_activate(add_bias(gate_up(x), options.gate_up_bias), options)), options.down_bias)


def clamp_gate_up(gate_up: Tensor, limit: float) -> Tensor:
    """Limits the gate from above, and up from both sides, in place."""
    gate_up.clamp_(max=limit)[:, gate_up.shape[1] // 2 :].clamp_(min=-limit)
    return gate_up


def _activate(x: Tensor, options: ExpertOptions) -> Tensor:
    if isinstance(options.activation, ClampedSwiGLU):
        alpha, limit = options.activation
        gate, up = x[:, ::2].clamp(max=limit), x[:, 1::2].clamp(-limit, limit)
        return (up + 1) * gate * (alpha * gate).sigmoid()
    if options.limit:
        clamp_gate_up(x, options.limit)
    return squared_relu(x) if options.activation == "relu2" else ACT_AND_MUL[options.activation](x)
