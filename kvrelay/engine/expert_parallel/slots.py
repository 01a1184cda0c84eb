"""One layer's expert slots on one rank: their weights, the routes to all ranks' slots, and moves between ranks."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, distributed

from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.engine.expert_parallel.dispatch import NO_SLOT
from kvrelay.engine.expert_parallel.placement import ROUTE_COLUMNS, Placement, initial_placement, routes
from kvrelay.engine.layers.fused_weight import ShardSlot
from kvrelay.engine.layers.moe import ExpertWeights
from kvrelay.engine.quantization import tensors_of, with_tensors
from kvrelay.engine.weights.loader import ShardSpec, WeightLoader


class ExpertSlots:
    """The weight registry follows every move, so updates and saves find each expert where it is now."""

    def __init__(self, parallel: ParallelConfig, loader: WeightLoader, specs: list[list[ShardSpec]]) -> None:
        """`specs` has the gate, up and down matrices of each of the layer's experts."""
        self._parallel, self._loader, self._specs = parallel, loader, specs
        self._weights: list[ExpertWeights] = []  # by slot
        self._gathered: list[tuple[Tensor, Tensor]] = []
        self.count = parallel.expert_slots(len(specs))
        self.routes = torch.empty(len(specs), ROUTE_COLUMNS, dtype=torch.int32, device=loader.device)
        self._held = torch.empty(self.count, dtype=torch.int64, device=loader.device)
        loader.registry.shapes |= {spec.name: spec.shape for expert in specs for spec in expert}
        loader.registry.divided_experts |= {spec.name for expert in specs for spec in expert}
        self._adopt(initial_placement(len(specs), parallel.ep, self.count))

    @property
    def specs(self) -> list[list[ShardSpec]]:
        """By slot."""
        return [self._specs[expert] for expert in self.placement[self._parallel.ep_rank]]

    def keep(self, loaded: Iterable[ExpertWeights]) -> Iterator[ExpertWeights]:
        """Passes each slot's weights on, and notes where they are."""
        for expert in loaded:
            self._weights.append(expert)
            yield expert

    def by_slot(self, by_expert: Tensor | None) -> Tensor | None:
        """The slots' rows of a small weight that every rank has for all experts, such as a bias."""
        if by_expert is None:
            return None
        self._gathered.append((own := self._loader.derived(lambda whole: whole[self._held], by_expert), by_expert))
        return own

    def move(self, placement: Placement, group: distributed.ProcessGroup) -> int:
        """A collective, between two steps. Copies experts to their new slots in place, and returns how many moved."""
        own, moves = self._parallel.ep_rank, _moves(self.placement, placement)
        sent, received = moves[moves[:, 0] == own], moves[moves[:, 2] == own]
        received = received[received[:, 0].argsort(kind="stable")]
        like = [shard.get() for shard in self._shards(0)]
        tensors = [tensor for matrix in like for tensor in tensors_of(matrix)]
        sizes = [tensor.nbytes for tensor in tensors]
        outgoing, incoming = (
            self.routes.new_empty(len(each), sum(sizes), dtype=torch.uint8) for each in (sent, received)
        )
        for row, slot in zip(outgoing, sent[:, 1], strict=True):
            parts = (tensor for shard in self._shards(slot) for tensor in tensors_of(shard.get()))
            torch.cat([part.contiguous().view(torch.uint8).flatten() for part in parts], out=row)
        from_each, to_each = (
            np.bincount(ranks, minlength=len(placement)).tolist() for ranks in (received[:, 0], sent[:, 2])
        )
        distributed.all_to_all_single(incoming, outgoing, from_each, to_each, group)
        for row, slot in zip(incoming, received[:, 3], strict=True):
            parts = (
                data.clone().view(each.dtype).view(each.shape)
                for data, each in zip(row.split(sizes), tensors, strict=True)
            )
            for shard, matrix in zip(self._shards(slot), like, strict=True):
                shard.put(with_tensors(matrix, parts))
            self._rename(slot, placement[own, slot])
        self._adopt(placement)
        return len(moves)

    def _shards(self, slot: int) -> list[ShardSlot]:
        return [shard for fused in self._weights[slot] for shard in fused.slots]

    def _rename(self, slot: int, expert: int) -> None:
        registry, weights = self._loader.registry, self._weights[slot]
        places = [(fused, position) for fused in weights for position in range(len(fused.slots))]
        for place, old, new in zip(places, self.specs[slot], self._specs[expert], strict=True):
            entry = next(each for each in registry.entries[old.name] if (each.fused, each.position) == place)
            registry.entries[old.name].remove(entry)
            registry.add(new.name, new.shape, entry._replace(slices=new.slices))

    def _adopt(self, placement: Placement) -> None:
        """All ranks of a replica have the same tokens, so each sends them only to the ranks with its own TP rank."""
        self.placement, parallel = placement, self._parallel
        self._loader.registry.placements[self._specs[0][0].name] = placement.tolist()
        ranks, slots = np.divmod(routes(placement, first_copy=parallel.dp_rank), self.count)
        replicas, tp_ranks = np.divmod(ranks, parallel.tp)
        self.routes.copy_(
            torch.from_numpy(np.where(tp_ranks == parallel.tp_rank, replicas * self.count + slots, NO_SLOT))
        )
        self._held.copy_(torch.from_numpy(placement[parallel.ep_rank]))
        for own, by_expert in self._gathered:
            own.copy_(by_expert[self._held])


def _moves(old: Placement, new: Placement) -> Placement:
    """[moves, 4]: the rank and slot of a source and of its destination, in the order of the destinations."""
    moves = []
    for rank, slot in np.argwhere(old != new):
        holders = np.argwhere(old == new[rank, slot])
        moves.append([*holders[np.abs(holders[:, 0] - rank).argmin()], rank, slot])
    return np.array(moves, np.int64).reshape(-1, 4)
