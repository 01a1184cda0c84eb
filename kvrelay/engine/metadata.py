"""Per-step metadata: the builder that each kind of layer has, and the packing of all tables into one upload."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from kvrelay.engine.batch import SAMPLING_COLUMNS, ForwardBatch, HostBatch, Ints

TableCapacity = dict[str, int]  # the most values that each table may have, by its name


class GraphSize(NamedTuple):
    """The largest batch that a CUDA graph is captured for."""

    rows: int
    spans: int
    tiles: int  # prefill tiles, of up to 128 tokens of one span each; 0 for a graph that only decodes


class StepMetadata(NamedTuple):
    """What one builder has made for one step."""

    tables: dict[str, Ints]  # uploaded in one copy with those of all other builders
    eager_data: Any = None  # anything else that `bind` needs. If it is set, the step cannot run in a CUDA graph.


class MetadataBuilder:
    """Builds the per-step metadata of one kind of layer: the slot mapping and page tables of attention, for example.

    All layers of that kind share one builder, and read the step's metadata from it while they run.
    """

    padding: ClassVar[Mapping[str, int]] = {}  # the value that pads each table, if not 0

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        """A CUDA graph is captured for each capacity, with all tables padding. A step runs in the first that fits."""
        return [{}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        """Computes the step's tables, on the host."""
        return StepMetadata({})

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        """Takes the uploaded tables, which are flat, and the page tables, before the model runs or is captured."""

    def keep_last_rows(self) -> None:
        """Notes that for the rest of this step only the last row of each span is computed."""

    def warm_up(self, max_rows: int) -> None:
        """Compiles the kernels that steps of padding do not reach."""


TableKey = tuple[MetadataBuilder | None, str]  # a table's builder, or None for the batch's own, and its name


class BufferLayout:
    """The lengths and offsets of a step's tables in one int32 buffer. The page tables follow them, at `size`.

    A step can run in any layout whose tables are at least as long as its own. The rest is padding.
    """

    def __init__(self, lengths: dict[TableKey, int]) -> None:
        self.lengths, self.slices, self.size = lengths, dict[TableKey, slice](), 0
        for table, length in lengths.items():
            self.slices[table] = slice(self.size, self.size + length)
            self.size += -(-length // 4) * 4  # so that all start at multiples of 16 bytes

    def fits(self, other: "BufferLayout") -> bool:
        return all(self.lengths.get(table, 0) >= length for table, length in other.lengths.items())


class StagedStep(NamedTuple):
    """A step's tables on the host, ready to be packed."""

    layout: BufferLayout
    tables: dict[TableKey, Ints]
    pages: Ints
    eager_data: dict[MetadataBuilder, Any]


class MetadataPacker:
    """Packs a step's inputs, every builder's metadata and the page tables into one buffer, for a single upload."""

    def __init__(self, metadata_builders: list[MetadataBuilder], device: torch.device) -> None:
        self.metadata_builders, self._device = metadata_builders, device

    def layouts(self, size: GraphSize) -> list[BufferLayout]:
        """The layouts to capture for a graph size: one for each combination of the builders' capacities."""
        inputs = {"tokens": size.rows, "positions": size.rows, "sampling": size.spans * SAMPLING_COLUMNS}
        choices = [_keyed(None, inputs | {"last_rows": size.spans if size.tiles else 0})]
        for builder in self.metadata_builders:
            choices = [
                before | _keyed(builder, capacity) for before in choices for capacity in builder.capacities(size)
            ]
        return [BufferLayout(lengths) for lengths in choices]

    def stage(self, host_batch: HostBatch) -> StagedStep:
        inputs = {"tokens": host_batch.tokens, "positions": host_batch.positions, "sampling": host_batch.sampling}
        tables: dict[TableKey, Ints] = {(None, name): table for name, table in inputs.items()}
        eager_data = {}
        for builder in self.metadata_builders:
            metadata = builder.build(host_batch)
            tables |= {(builder, name): table for name, table in metadata.tables.items()}
            if metadata.eager_data is not None:
                eager_data[builder] = metadata.eager_data
        lengths = {name: table.size for name, table in tables.items()}
        tables[None, "last_rows"] = host_batch.last_rows
        lengths[None, "last_rows"] = 0 if host_batch.only_single_tokens else len(host_batch.last_rows)
        return StagedStep(BufferLayout(lengths), tables, host_batch.pages, eager_data)

    def pack(self, layout: BufferLayout, staged: StagedStep | None) -> Tensor:
        """The buffer's contents, on the host. Without `staged`, the step is all padding."""
        size = layout.size + (len(staged.pages) if staged else 1)
        # Torch's pinned allocator does not reuse a block before the copy from it has finished.
        packed = torch.empty(size, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        host = packed.numpy()
        host[: layout.size + 1] = 0
        for (builder, name), where in layout.slices.items():
            if builder and name in builder.padding:
                host[where] = builder.padding[name]
            if staged and where.stop > where.start and (table := staged.tables.get((builder, name))) is not None:
                host[where][: table.size] = table.ravel()
        if staged:
            host[layout.size :] = staged.pages
        return packed

    def bind(self, layout: BufferLayout, buffer: Tensor, eager_data: dict[MetadataBuilder, Any]) -> ForwardBatch:
        """Points the batch and the builders at their tables in `buffer`, which is on the device."""
        tables: dict[MetadataBuilder | None, dict[str, Tensor]] = {
            builder: {} for builder in (None, *self.metadata_builders)
        }
        for (builder, name), where in layout.slices.items():
            tables[builder][name] = buffer[where]
        for builder in self.metadata_builders:
            builder.bind(tables[builder], buffer[layout.size :], eager_data.get(builder))
        inputs = tables[None]
        last_rows = inputs["last_rows"] if len(inputs["last_rows"]) else None
        sampling = inputs["sampling"].view(-1, SAMPLING_COLUMNS)
        return ForwardBatch(inputs["tokens"], inputs["positions"], last_rows, sampling)

    def upload(self, layout: BufferLayout, staged: StagedStep | None) -> ForwardBatch:
        """Packs, uploads and binds a step that is launched eagerly."""
        buffer = self.pack(layout, staged).to(self._device, non_blocking=True)
        return self.bind(layout, buffer, staged.eager_data if staged else {})


def _keyed(builder: MetadataBuilder | None, capacity: TableCapacity) -> dict[TableKey, int]:
    return {(builder, name): length for name, length in capacity.items()}
