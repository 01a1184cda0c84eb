"""Carries all that a step needs to the device in one copy: its own tables, its planners', and then its pages."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.engine.batch import SAMPLING_COLUMNS, Batch, Ints, Layout
from kvrelay.engine.planner import GraphSize, Planner, Room

Table = tuple[Planner | None, str]


class Shape:
    """The lengths of a step's tables. A step runs in any shape that is no smaller; the rest is padding."""

    def __init__(self, lengths: dict[Table, int]) -> None:
        self.lengths, self.places, self.size = lengths, dict[Table, slice](), 0
        for table, length in lengths.items():
            self.places[table] = slice(self.size, self.size + length)
            self.size += -(-length // 4) * 4  # so that all start at multiples of 16 bytes

    def holds(self, other: "Shape") -> bool:
        return all(self.lengths.get(table, 0) >= length for table, length in other.lengths.items())


class Staged(NamedTuple):
    """A step on the host."""

    shape: Shape
    tables: dict[Table, Ints]
    pages: Ints
    loose: dict[Planner, Any]


class Staging:
    def __init__(self, planners: list[Planner], device: torch.device) -> None:
        self.planners, self._device = planners, device

    def shapes(self, size: GraphSize) -> list[Shape]:
        own = {"tokens": size.rows, "positions": size.rows, "sampling": size.spans * SAMPLING_COLUMNS}
        choices = [_of(None, own | {"last_rows": size.spans if size.tiles else 0})]
        for planner in self.planners:
            choices = [before | _of(planner, room) for before in choices for room in planner.rooms(size)]
        return [Shape(lengths) for lengths in choices]

    def stage(self, layout: Layout) -> Staged:
        own = {"tokens": layout.tokens, "positions": layout.positions, "sampling": layout.sampling}
        tables: dict[Table, Ints] = {(None, name): table for name, table in own.items()}
        loose = {}
        for planner in self.planners:
            plan = planner.plan(layout)
            tables |= {(planner, name): table for name, table in plan.tables.items()}
            if plan.loose is not None:
                loose[planner] = plan.loose
        lengths = {name: table.size for name, table in tables.items()}
        tables[None, "last_rows"] = layout.last_rows
        lengths[None, "last_rows"] = 0 if layout.only_single_tokens else len(layout.last_rows)
        return Staged(Shape(lengths), tables, layout.pages, loose)

    def pack(self, shape: Shape, staged: Staged | None) -> Tensor:
        """On the host. Without `staged`, the step is all padding."""
        size = shape.size + (len(staged.pages) if staged else 1)
        # Torch's pinned allocator does not reuse a block before the copy from it has finished.
        packed = torch.empty(size, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        host = packed.numpy()
        host[: shape.size + 1] = 0
        for (planner, name), place in shape.places.items():
            if planner and name in planner.padding:
                host[place] = planner.padding[name]
            if staged and place.stop > place.start and (table := staged.tables.get((planner, name))) is not None:
                host[place][: table.size] = table.ravel()
        if staged:
            host[shape.size :] = staged.pages
        return packed

    def enter(self, shape: Shape, buffer: Tensor, loose: dict[Planner, Any]) -> Batch:
        """Points the batch and the planners at what was packed in this shape, and has gone to `buffer`."""
        tables: dict[Planner | None, dict[str, Tensor]] = {planner: {} for planner in (None, *self.planners)}
        for (planner, name), place in shape.places.items():
            tables[planner][name] = buffer[place]
        for planner in self.planners:
            planner.enter(tables[planner], buffer[shape.size :], loose.get(planner))
        own = tables[None]
        last_rows = own["last_rows"] if len(own["last_rows"]) else None
        return Batch(own["tokens"], own["positions"], last_rows, own["sampling"].view(-1, SAMPLING_COLUMNS))

    def send(self, shape: Shape, staged: Staged | None) -> Batch:
        """For a step that is launched kernel by kernel."""
        buffer = self.pack(shape, staged).to(self._device, non_blocking=True)
        return self.enter(shape, buffer, staged.loose if staged else {})


def _of(planner: Planner | None, room: Room) -> dict[Table, int]:
    return {(planner, name): length for name, length in room.items()}
