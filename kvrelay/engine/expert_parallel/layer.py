"""An expert-parallel MoE layer: route, dispatch, run this rank's experts, and combine."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from threading import Lock
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from kvrelay.checkpoint.config import MoEConfig
from kvrelay.engine.batch import MetadataBuilder
from kvrelay.engine.expert_parallel.dispatch import MAX_GATHERED_ROWS, NO_SLOT, DispatchShape, Tokens, open_dispatcher
from kvrelay.engine.expert_parallel.placement import ROUTE_COLUMNS
from kvrelay.engine.expert_parallel.slots import ExpertSlots
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import RowParallelLinear
from kvrelay.engine.layers.moe import (
    ExpertLoadCounter,
    ExpertOptions,
    ExpertWeights,
    MoEGate,
    route_rows,
    torch_experts,
)
from kvrelay.engine.quantization import Matrix, dequantized, map_tensors, values_of
from kvrelay.engine.sizing import EXPERT_CHUNK_ROWS

if TYPE_CHECKING:
    from kvrelay.engine.kernels.moe_slots import SlotBuffers

# (the router's input, any given expert ids) to the slots and the weights of `Tokens`. It counts the experts' load.
Router = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class LocalExperts(Protocol):
    """The experts in this rank's slots."""

    def prepare(self, x: Matrix) -> Matrix:
        """`x` as the experts take it. Quantizing before the exchange halves its bytes."""
        ...

    def compute(self, tokens: Tokens) -> Tensor:
        """[rows, hidden]: the weighted sum of each row's experts on this rank, or zeros if it has none here.

        The next call, in any layer, may overwrite the result, and counts on finding it unchanged.
        """
        ...


class ExpertExchange(MetadataBuilder):
    """What a model's expert-parallel layers share: the dispatcher, and the size that the ranks have agreed on."""

    is_movable = True

    def __init__(self, factory: LayerFactory, shape: MoEConfig) -> None:
        sizes, group = factory.sizes, factory.groups.data
        assert group is not None
        slots, hidden = sizes.parallel.expert_slots(shape.count), factory.config.hidden_size
        dispatch_shape = DispatchShape(group, slots, shape.per_token, hidden, sizes.step_tokens, sizes.device)
        self.dispatcher = open_dispatcher(sizes.expert_parallel.dispatcher, dispatch_shape)
        self.two_batch_tokens = sizes.expert_parallel.two_batch_tokens
        self.groups, self.placement_lock = factory.groups, Lock()  # while that is held, no expert moves
        self.layers: list[ExpertParallelMoE] = []
        self.most_rows: int | None = None  # of any rank in this step. None while all have the same, as in a capture.
        self.shared_stream = torch.cuda.Stream(sizes.device) if sizes.device.type == "cuda" else None
        self.buffers: SlotBuffers | None = None  # of the kernels. The first layer allocates them.


def find_exchange(builders: Iterable[MetadataBuilder]) -> ExpertExchange | None:
    """A model's exchange, if it is expert-parallel."""
    return next((each for each in builders if isinstance(each, ExpertExchange)), None)


class ExpertParallelMoE:
    """An `MoE`. Its output is the sum over the ranks with one TP rank, so it still needs the replica's all-reduce."""

    def __init__(
        self,
        factory: LayerFactory,
        number: int,
        router: MoEGate,
        slots: ExpertSlots,
        experts: Iterable[ExpertWeights],
        options: ExpertOptions,
        shared: RowParallelLinear | None,
    ) -> None:
        shape, sizes = factory.config.experts, factory.sizes
        assert shape is not None
        counter = factory.metadata_builder(ExpertLoadCounter, lambda: ExpertLoadCounter(shape, sizes.device))
        self._exchange = factory.metadata_builder(ExpertExchange, lambda: ExpertExchange(factory, shape))
        self._exchange.layers.append(self)
        counts = counter.layer_counts(number)
        self.slots, self.loads, self._shared = slots, counts[0], shared
        self._no_rows = router.weight.new_empty(0, options.latent_size or router.weight.shape[1])
        options = options._replace(
            gate_up_bias=slots.by_slot(options.gate_up_bias), down_bias=slots.by_slot(options.down_bias)
        )
        local, first_slot = sizes.parallel.local_experts(shape), sizes.parallel.dp_rank * slots.count
        experts = slots.keep(experts)
        self._chunk_rows = min(sizes.parallel.dp * sizes.step_tokens, EXPERT_CHUNK_ROWS)
        self._route: Router
        self._experts: LocalExperts
        if factory.has_kernels:
            from kvrelay.engine.kernels.moe_routing import route_to_slots
            from kvrelay.engine.kernels.moe_slots import SlotBuffers, TritonLocalExperts

            if self._exchange.buffers is None:
                self._exchange.buffers = SlotBuffers.allocate(local, shape.per_token, self._chunk_rows, self._no_rows)
                factory.weights.registry.buffers += self._exchange.buffers
            self._route = lambda x, given_ids: route_to_slots(
                shape, x, router, counter.real_rows, given_ids, slots.routes, counts
            )
            self._experts = TritonLocalExperts(shape, local, experts, first_slot, options, self._exchange.buffers)
        else:
            self._route = partial(_torch_route, shape, router, slots.routes, partial(counter.add, number))
            self._experts = _TorchLocalExperts(experts, range(first_slot, first_slot + slots.count), options)
        self._per_token = shape.per_token
        self._no_tokens = _rows(self._padding(1), slice(0))
        counter.run_padding = lambda rows: self._run_experts(self._padding(rows * sizes.parallel.dp))

    def __call__(
        self, x: Matrix, residual: Tensor | None, /, router_input: Tensor | None = None, given_ids: Tensor | None = None
    ) -> Tensor:
        """In a small step, the shared experts and the router both leave most of a GPU idle, so they run at once."""
        stream, shared = self._exchange.shared_stream, partial(self._shared, x, None) if self._shared else None
        if not (stream and shared and residual is not None and len(residual) <= MAX_GATHERED_ROWS):
            return self._round_trip(self._tokens(x, router_input, given_ids), shared)
        from kvrelay.engine.kernels.gemm import add_partials

        stream.wait_stream(current := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                add_partials(shared(), residual)
            return self._round_trip(self._tokens(x, router_input, given_ids), None)
        finally:  # a capture cannot end without it
            current.wait_stream(stream)

    def _tokens(self, x: Matrix, router_input: Tensor | None, given_ids: Tensor | None) -> Tokens:
        routing = self._route(dequantized(x) if router_input is None else router_input, given_ids)
        return Tokens(self._experts.prepare(x), *routing)

    def serve_others(self) -> None:
        """The whole layer, for a replica that has no tokens in this step."""
        self._round_trip(self._no_tokens, None)

    def _round_trip(self, tokens: Tokens, shared: Callable[[], Tensor] | None) -> Tensor:
        """The shared experts compute while the first batch travels, and each half batch while the other travels."""
        dispatch, rows = self._exchange.dispatcher.dispatch, len(tokens.slots)
        most = self._exchange.most_rows or rows
        if 0 < self._exchange.two_batch_tokens <= most:
            half = -(-rows // 2)
            batches, most = [_rows(tokens, slice(half)), _rows(tokens, slice(half, None))], -(-most // 2)
        else:
            batches = [tokens]
        exchanges = [dispatch(batches[0], most)]
        shared_partials = shared() if shared else None
        exchanges += [dispatch(batch, most) for batch in batches[1:]]
        *earlier, last = exchanges  # whose outputs would overwrite those of an earlier batch
        returning = [exchange.combine(self._run_experts(exchange.received()).clone()) for exchange in earlier]
        returning.append(last.combine(self._run_experts(last.received())))
        routed = _concat([wait() for wait in returning])[None]  # one more partial sum
        return routed if shared_partials is None else torch.cat([routed, shared_partials])

    def _run_experts(self, tokens: Tokens) -> Tensor:
        """In chunks, as the experts' working memory for all ranks' prompts at once would be many gigabytes."""
        if 0 < (rows := len(tokens.slots)) <= self._chunk_rows:
            return self._experts.compute(tokens)
        sums = self._no_rows.new_empty(rows, self._no_rows.shape[1])
        for chunk in (slice(start, start + self._chunk_rows) for start in range(0, rows, self._chunk_rows)):
            sums[chunk] = self._experts.compute(_rows(tokens, chunk))
        return sums

    def _padding(self, rows: int) -> Tokens:
        x = self._experts.prepare(self._no_rows.new_zeros(rows, self._no_rows.shape[1]))
        slots = self._no_rows.new_full((rows, self._per_token), NO_SLOT, dtype=torch.int32)
        return Tokens(x, slots, slots.float())


def _rows(tokens: Tokens, rows: slice) -> Tokens:
    return Tokens(map_tensors(itemgetter(rows), tokens.x), tokens.slots[rows], tokens.weights[rows])


def _concat(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _torch_route(
    shape: MoEConfig,
    router: MoEGate,
    routes: Tensor,
    count: Callable[[Tensor], None],
    x: Tensor,
    given_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    topk_ids, topk_weights, _ = route_rows(shape, router, x, given_ids)
    count(topk_ids.flatten().bincount(minlength=shape.count))
    return routes[topk_ids, torch.arange(len(x), device=x.device)[:, None] % ROUTE_COLUMNS], topk_weights


class _TorchLocalExperts:
    def __init__(self, experts: Iterable[ExpertWeights], slots: range, options: ExpertOptions) -> None:
        self._experts, self._slots = torch_experts(experts, lambda _: None, options), slots

    def prepare(self, x: Matrix) -> Matrix:
        return values_of(x)

    def compute(self, tokens: Tokens) -> Tensor:
        x, is_here = values_of(tokens.x), (tokens.slots >= self._slots.start) & (tokens.slots < self._slots.stop)
        sums, rows = torch.zeros_like(x), is_here.nonzero()[:, 0]
        if not len(rows):
            return sums
        slots, weights = tokens.slots[is_here][:, None] - self._slots.start, tokens.weights[is_here][:, None]
        return sums.index_add_(0, rows, self._experts(x[rows], slots, weights)[0])
