"""Carries all that a step needs to the device in one copy: its own tables, its planners', and then its pages."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.engine.batch import SAMPLING_COLUMNS, Batch, Ints, Layout
from kvrelay.engine.planner import GraphSize, Planner, Room

Table = tuple[Planner | None, str]


class Shape:
    """The lengths and offsets of a step's tables in one int32 buffer. The page tables follow them, at `size`.

    A step can run in any layout whose tables are at least as long as its own. The rest is padding.
    """

    def __init__(self, lengths: dict[Table, int]) -> None:
        self.lengths, self.places, self.size = lengths, dict[Table, slice](), 0
        for table, length in lengths.items():
            self.places[table] = slice(self.size, self.size + length)
            self.size += -(-length // 4) * 4  # so that all start at multiples of 16 bytes

    def holds(self, other: "Shape") -> bool:
        return all(self.lengths.get(table, 0) >= length for table, length in other.lengths.items())


class Staged(NamedTuple):
    """A step's tables on the host, ready to be packed."""

    shape: Shape
    tables: dict[Table, Ints]
    pages: Ints
    loose: dict[Planner, Any]


class Staging:
    """Packs a step's inputs, every builder's metadata and the page tables into one buffer, for a single upload."""

    def __init__(self, planners: list[Planner], device: torch.device) -> None:
        self.planners, self._device = planners, device

    def shapes(self, size: GraphSize) -> list[Shape]:
        """The layouts to capture for a graph size: one for each combination of the builders' capacities."""
        inputs = {"tokens": size.rows, "positions": size.rows, "sampling": size.spans * SAMPLING_COLUMNS}
        choices = [_keyed(None, inputs | {"last_rows": size.spans if size.tiles else 0})]
        for planner in self.planners:
            choices = [before | _keyed(planner, capacity) for before in choices for capacity in planner.rooms(size)]
        return [Shape(lengths) for lengths in choices]

    def stage(self, host_batch: Layout) -> Staged:
        inputs = {"tokens": host_batch.tokens, "positions": host_batch.positions, "sampling": host_batch.sampling}
        tables: dict[Table, Ints] = {(None, name): table for name, table in inputs.items()}
        loose = {}
        for planner in self.planners:
            metadata = planner.plan(host_batch)
            tables |= {(planner, name): table for name, table in metadata.tables.items()}
            if metadata.loose is not None:
                loose[planner] = metadata.loose
        lengths = {name: table.size for name, table in tables.items()}
        tables[None, "last_rows"] = host_batch.last_rows
        lengths[None, "last_rows"] = 0 if host_batch.only_single_tokens else len(host_batch.last_rows)
        return Staged(Shape(lengths), tables, host_batch.pages, loose)

    def pack(self, layout: Shape, staged: Staged | None) -> Tensor:
        """The buffer's contents, on the host. Without `staged`, the step is all padding."""
        size = layout.size + (len(staged.pages) if staged else 1)
        # Torch's pinned allocator does not reuse a block before the copy from it has finished.
        packed = torch.empty(size, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        host = packed.numpy()
        host[: layout.size + 1] = 0
        for (planner, name), where in layout.places.items():
            if planner and name in planner.padding:
                host[where] = planner.padding[name]
            if staged and where.stop > where.start and (table := staged.tables.get((planner, name))) is not None:
                host[where][: table.size] = table.ravel()
        if staged:
            host[layout.size :] = staged.pages
        return packed

    def enter(self, layout: Shape, buffer: Tensor, loose: dict[Planner, Any]) -> Batch:
        """Points the batch and the builders at their tables in `buffer`, which is on the device."""
        tables: dict[Planner | None, dict[str, Tensor]] = {planner: {} for planner in (None, *self.planners)}
        for (planner, name), where in layout.places.items():
            tables[planner][name] = buffer[where]
        for planner in self.planners:
            planner.enter(tables[planner], buffer[layout.size :], loose.get(planner))
        inputs = tables[None]
        last_rows = inputs["last_rows"] if len(inputs["last_rows"]) else None
        return Batch(inputs["tokens"], inputs["positions"], last_rows, inputs["sampling"].view(-1, SAMPLING_COLUMNS))

    def send(self, layout: Shape, staged: Staged | None) -> Batch:
        """Packs, uploads and binds a step that is launched eagerly."""
        buffer = self.pack(layout, staged).to(self._device, non_blocking=True)
        return self.enter(layout, buffer, staged.loose if staged else {})


def _keyed(planner: Planner | None, capacity: Room) -> dict[Table, int]:
    return {(planner, name): length for name, length in capacity.items()}
