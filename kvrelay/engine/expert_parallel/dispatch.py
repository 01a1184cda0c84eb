"""Dispatch and combine: sends each token to the ranks that hold its experts, and sums their outputs on its own rank.

The built-in dispatcher uses the collectives of `torch.distributed`. A library such as DeepEP plugs in as an entry point
that takes a `DispatchShape` and returns a `Dispatcher`.
"""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvrelay.engine.quantization import Matrix, map_tensors, tensors_of, values_of, with_tensors
from kvrelay.protocol.errors import StartupError

NO_SLOT = -1
MAX_GATHERED_ROWS = 512  # the largest CUDA graph

_ENTRY_POINT_GROUP = "kvrelay.dispatchers"
# Later releases of torch have renamed these two.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
_reduce_scatter = getattr(distributed, "reduce_scatter_single", None) or distributed.reduce_scatter_tensor


class DispatchShape(NamedTuple):
    """What a dispatcher is built for. Rank `r` of the group has the expert slots from `r * slots_per_rank` on."""

    group: distributed.ProcessGroup
    slots_per_rank: int
    per_token: int
    hidden_size: int
    max_rows: int  # of one rank in one step
    device: torch.device


class Tokens(NamedTuple):
    """Tokens on their way to their experts."""

    x: Matrix  # [rows, hidden], in FP8 with a scale for each row if the experts take that
    slots: Tensor  # [rows, per_token], int32: where each of a token's experts is, or `NO_SLOT`
    weights: Tensor  # [rows, per_token], float32


class Exchange(Protocol):
    """One batch's round trip. Each wait holds back the current stream, and need not hold back the host."""

    def received(self) -> Tokens:
        """Waits for the tokens that have an expert on this rank. Other rows among them do no harm."""
        ...

    def combine(self, outputs: Tensor) -> Callable[[], Tensor]:
        """Starts to send one output for each received row back. The function waits for the sums of our own rows.

        `outputs` must be left as they are, and the next layer overwrites them once that function has been called.
        """
        ...


class Dispatcher(Protocol):
    def dispatch(self, tokens: Tokens, most_rows: int) -> Exchange:
        """Starts an exchange. All ranks call it in one order, with the same `most_rows`, and at most two are open.

        A rank may have fewer rows than that, or none. Up to `MAX_GATHERED_ROWS`, a CUDA graph must be able to hold it.
        """
        ...


def open_dispatcher(name: str, shape: DispatchShape) -> Dispatcher:
    if name == "torch":
        return CollectiveDispatcher(shape)
    if name not in (found := entry_points(group=_ENTRY_POINT_GROUP)).names:
        raise StartupError(
            f"there is no --expert-dispatcher {name!r}: choose from {', '.join(['torch', *found.names])}"
        )
    make: Callable[[DispatchShape], Dispatcher] = found[name].load()
    return make(shape)


class CollectiveDispatcher:
    """Small steps use collectives of fixed shapes, which a CUDA graph can hold. Large ones send only what is needed."""

    def __init__(self, shape: DispatchShape) -> None:
        self._shape = shape

    def dispatch(self, tokens: Tokens, most_rows: int) -> Exchange:
        if most_rows <= MAX_GATHERED_ROWS:
            return _AllGather(self._shape.group, tokens, most_rows)
        return _AllToAll(self._shape, tokens)


class _AllGather:
    """Every rank gets all tokens, padded to `rows` from each, and a reduce-scatter sums the outputs."""

    def __init__(self, group: distributed.ProcessGroup, tokens: Tokens, rows: int) -> None:
        self._group, self._tokens = group, tokens
        sent = _pack(tokens)
        if missing := rows - len(tokens.slots):
            sent = [
                functional.pad(each, (0, 0, 0, missing), value=fill)
                for each, fill in zip(sent, (0, NO_SLOT), strict=True)
            ]
        self._received = [each.new_empty(group.size() * rows, each.shape[1]) for each in sent]
        self._works = [
            _all_gather(into, each, group, async_op=True) for into, each in zip(self._received, sent, strict=True)
        ]

    def received(self) -> Tokens:
        for work in self._works:
            work.wait()
        return _unpack(self._received, like=self._tokens)

    def combine(self, outputs: Tensor) -> Callable[[], Tensor]:
        sums = outputs.new_empty(len(outputs) // self._group.size(), outputs.shape[1])
        work = _reduce_scatter(sums, outputs, group=self._group, async_op=True)

        def result() -> Tensor:
            work.wait()
            return sums[: len(self._tokens.slots)]

        return result


class _AllToAll:
    """A token goes once to each rank that has any of its experts. The host waits for the ranks' counts first."""

    def __init__(self, shape: DispatchShape, tokens: Tokens) -> None:
        self._group, self._tokens = shape.group, tokens
        ranks = torch.arange(shape.group.size(), device=tokens.slots.device)
        goes_to = (tokens.slots // shape.slots_per_rank == ranks[:, None, None]).any(2)  # [ranks, rows]
        counts = goes_to.sum(1).repeat(2, 1)
        distributed.all_to_all_single(counts[1], counts[0], group=shape.group)
        self._sent_counts, self._received_counts = counts.tolist()
        self._rows = goes_to.nonzero()[:, 1]
        self._arriving = [
            self._send(each.index_select(0, self._rows), self._sent_counts, self._received_counts)
            for each in _pack(tokens)
        ]

    def received(self) -> Tokens:
        return _unpack([wait() for wait in self._arriving], like=self._tokens)

    def combine(self, outputs: Tensor) -> Callable[[], Tensor]:
        wait = self._send(outputs, self._received_counts, self._sent_counts)

        def result() -> Tensor:
            """Adds one rank's outputs at a time, in which no row repeats, so that the order of the sum is fixed."""
            returned = wait()
            sums = returned.new_zeros(len(self._tokens.slots), returned.shape[1], dtype=torch.float32)
            for rows, part in zip(self._rows.split(self._sent_counts), returned.split(self._sent_counts), strict=True):
                sums.index_add_(0, rows, part.float())
            return sums.to(returned.dtype)

        return result

    def _send(self, rows: Tensor, counts: list[int], received_counts: list[int]) -> Callable[[], Tensor]:
        received = rows.new_empty(sum(received_counts), rows.shape[1])
        work = distributed.all_to_all_single(received, rows, received_counts, counts, self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return received

        return wait


def _pack(tokens: Tokens) -> list[Tensor]:
    """Two matrices, so that two collectives do: the values as bytes, and the bits of slots, weights and any scales."""
    values, *scales = tensors_of(tokens.x)
    floats = [tokens.weights, *(each[:, None] for each in scales)]
    return [values.view(torch.uint8), torch.cat([tokens.slots, *(each.view(torch.int32) for each in floats)], dim=1)]


def _unpack(packed: list[Tensor], like: Tokens) -> Tokens:
    values, routing = packed
    count, floats = like.slots.shape[1], routing.view(torch.float32)
    x = with_tensors(like.x, [values.view(values_of(like.x).dtype), *floats[:, 2 * count :].unbind(1)])
    return Tokens(map_tensors(Tensor.contiguous, x), routing[:, :count], floats[:, count : 2 * count])
