"""A step's batch, on its way from the scheduler's plan to a model's inputs.

`HostBatch` flattens the spans, and has the slot mapping. Each kind of layer has a `MetadataBuilder` that makes its
tables from that. `MetadataPacker` uploads all tables in one copy, and gives the `ForwardBatch` that a model takes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, product
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import MediaSlice, StepPlan

# The columns of the sampling table, which has one row for each span. The first three hold float32 bits. The last is 0
# to sample within the step, or else 1 + the row of the saved logits that the span's logits go to.
TEMPERATURE, TOP_P, LOG_MIN_P, TOP_K, KEY_LOW, KEY_HIGH, LOGITS_ROW = range(7)
SAMPLING_COLUMNS = 7
PATCH_COLUMNS = 3  # for a patched entry: its place, its count's, and its value. Each draft token adds a value.
_GREEDY_BELOW, _UNIFORM_ABOVE = 1e-5, 1e9  # temperatures past these would overflow float32, and change nothing

Ints = NDArray[np.int32]
_T = TypeVar("_T")


class EncodedMedia(NamedTuple):
    """What the media of a step give the text model, on the device. Such a step is launched eagerly."""

    rows: Tensor  # [features], the step's rows whose embeddings they replace
    features: Tensor  # [features, 1 + deepstack layers, hidden]
    cos_sin: Callable[[Tensor], Tensor] | None = None  # M-RoPE: from a table by position, makes one by row

    def add_deepstack(self, residual: Tensor, layer: int) -> None:
        """Adds the features that belong to the input of a layer after the first, if there are any."""
        if 0 < layer < self.features.shape[1]:
            residual.index_add_(0, self.rows, self.features[:, layer])


@dataclass(slots=True)
class ForwardBatch:
    """The inputs of a forward pass, on the device. A row is one token."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], each one's entry in RoPE's table
    last_rows: Tensor | None  # [spans], the rows that are sampled from; None if every row is
    sampling: Tensor  # [spans, SAMPLING_COLUMNS]
    all_rows: bool = False  # whether the final hidden states of all rows are needed, and not only of `last_rows`
    input_embeds: tuple[Tensor, Tensor] | None = None  # row indexes, and the embeddings that replace their tokens'
    media: EncodedMedia | None = None
    layer_inputs: dict[int, Any] | None = None  # a draft head names layers here, and the model fills in their inputs

    def of_last_rows(self, rows: Tensor) -> Tensor:
        return rows if self.last_rows is None else rows.index_select(0, self.last_rows)

    def apply_input_embeds(self, embedded: Tensor) -> Tensor:
        """Overwrites token embeddings with the caller's embeddings and the encoded media, in place."""
        if self.input_embeds:
            embedded.index_copy_(0, self.input_embeds[0], self.input_embeds[1].to(embedded.dtype))
        if self.media:
            embedded.index_copy_(0, self.media.rows, self.media.features[:, 0])
        return embedded

    def rope_table(self, by_position: Tensor | None) -> Tensor | None:
        """The cosines and sines that `positions` index."""
        if self.media and self.media.cos_sin and by_position is not None:
            return self.media.cos_sin(by_position)
        return by_position


class PageLayout(NamedTuple):
    """The layout of pages in the cache of one kind of layer."""

    page_size: int
    page_rows: int  # the stride from one page to the next, in cache rows
    group: int = 0  # the number of its cache group


class Patch(NamedTuple):
    """Entries of a table that depend on how many draft tokens the step before accepts, and their choices."""

    entries: Ints  # in the flat table
    spans: Ints  # that each belongs to
    values: Ints  # [entries, HostBatch.moves' columns], for each number of accepted draft tokens


class HostBatch:
    """A step's spans as flat arrays on the host: one row for each token, span after span."""

    def __init__(self, plan: StepPlan, page_size: int) -> None:
        self.spans, self.page_size = plan, page_size
        # Per span
        counts = [len(span.tokens) for span in plan]
        rounds = [span.draft_round for span in plan]
        columns = np.array(
            [[span.start for span in plan], counts, [*accumulate(counts[:-1], initial=0)], rounds], np.int32
        )
        self.starts: Ints = columns[0]
        self.counts: Ints = columns[1]
        self.first_rows: Ints = columns[2]
        self.draft_rounds: Ints = columns[3]
        self.ends, self.last_rows = self.starts + self.counts, self.first_rows + self.counts - 1
        self.has_drafts = any(rounds)
        owners = [span for span in plan if not span.draft_round]  # a draft token has its sequence's page tables
        offsets = np.array([*accumulate((len(span.pages) for span in owners), initial=0)], np.int32)
        self.page_offsets: Ints = offsets[(self.draft_rounds == 0).cumsum() - 1]  # into `pages`
        self.pages = np.concatenate([span.pages for span in owners])
        self._table_size = len(self.pages)  # the page tables of each group of sliding windows follow
        if plan[0].window_pages:
            by_group = zip(*(span.window_pages for span in owners), strict=True)
            self.pages = np.concatenate([self.pages, *chain.from_iterable(by_group)])
        # [spans, 1 + most]: how far each span moves if the step before accepts that many of its draft tokens.
        self.moves: Ints | None = None
        if any(span.unverified for span in plan):
            most = np.array([span.unverified.tokens if span.unverified else 0 for span in plan], np.int32)
            self.moves = np.minimum(np.arange(1 + most.max(), dtype=np.int32), most[:, None])
        self.sample_at(self.ends)
        self.sampling[:, LOGITS_ROW] = [0 if span.logits_row is None else 1 + span.logits_row for span in plan]
        self.output_rows = {index: span.output_rows for index, span in enumerate(plan) if span.output_rows}
        self.needs_all_rows = any(self.counts[index] > 1 for index in self.output_rows)
        self.embeds = {int(self.first_rows[index]): span.embeds for index, span in enumerate(plan) if span.embeds}
        self.media: EncodedMedia | None = None  # set once encoded
        # Per row
        self.tokens = np.fromiter(chain.from_iterable(span.tokens for span in plan), np.int32)
        self.row_spans, self.positions = np.arange(len(plan), dtype=np.int32), self.starts
        if not self.only_single_tokens:
            self.row_spans, index = expand_counts(self.counts)
            self.positions = self.starts[self.row_spans] + index
        self.rope_positions = self.positions  # for `ForwardBatch.positions`; only M-RoPE changes them
        self.stored_positions = self.positions  # where their KV goes; only a block head changes them

    def sample_at(self, positions: Ints) -> None:
        """Makes the sampling table, for each span's token at that position."""
        self._sampled_positions = positions
        self.sampling = sampling_table([span.sampling for span in self.spans], positions)

    @property
    def only_single_tokens(self) -> bool:
        return len(self.tokens) == len(self.counts)

    def horizons(self) -> Ints | None:
        """The last position that each row sees, if an image's tokens see all of it. None if all see just their past."""
        if not self.media:
            return None
        horizons: Ints = self.positions.copy()
        for row, each in self.media_slices():
            horizons[row : row + each.count] = each.piece.end - 1
        return horizons

    def media_slices(self) -> list[tuple[int, MediaSlice]]:
        """The step's media, each with its first row."""
        spans = zip(self.first_rows.tolist(), self.spans, strict=True)
        return [(first + each.row, each) for first, span in spans for each in span.media]

    def page_table_offsets(self, page_layout: PageLayout) -> Ints:
        """Where each span's page table begins in `pages`."""
        return self.page_offsets + page_layout.group * self._table_size if page_layout.group else self.page_offsets

    def cache_slots(self, page_layout: PageLayout, spans: Ints, positions: Ints) -> Ints:
        """The rows of a layer's KV cache that hold these positions of these spans' sequences."""
        pages: Ints = self.pages[self.page_table_offsets(page_layout)[spans] + positions // page_layout.page_size]
        return pages * page_layout.page_rows + positions % page_layout.page_size

    def slot_mapping(self, page_layout: PageLayout) -> Ints:
        """The slot mapping: for each token of the step, the row of a layer's KV cache that its KV is written to."""
        return self.cache_slots(page_layout, self.row_spans, self.stored_positions)

    def moved(self, by_span: Ints) -> Ints:
        """A position of each span, for each number of accepted draft tokens."""
        assert self.moves is not None
        return by_span[:, None] + self.moves

    def row_patch(self, values: Ints) -> Patch:
        """For a table by row, given each span's values. Only spans of one row are ever moved."""
        return Patch(self.last_rows, self.row_spans[self.last_rows], values)

    def slot_patch(self, page_layout: PageLayout) -> Patch:
        spans, positions = self.row_spans[self.last_rows], self.moved(self.stored_positions[self.last_rows])
        return self.row_patch(self.cache_slots(page_layout, spans[:, None], positions))

    def input_patches(self) -> dict[str, Patch]:
        """The patches of a `ForwardBatch`'s own tables."""
        patches = {"positions": self.row_patch(self.moved(self.rope_positions[self.last_rows]))}
        if any(span.sampling.temperature for span in self.spans):
            keys = _sampling_keys([span.sampling for span in self.spans], self.moved(self._sampled_positions))
            spans, halves = np.divmod(np.arange(2 * len(self.spans), dtype=np.int32), 2)
            patches["sampling"] = Patch(spans * SAMPLING_COLUMNS + KEY_LOW + halves, spans, keys[spans, :, halves])
        return patches

    def input_embeds_table(self, width: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The rows that have input embeddings in place of tokens, and those embeddings as [rows, width]."""
        rows = np.concatenate([np.arange(len(each) // (4 * width)) + row for row, each in self.embeds.items()])
        return rows, np.frombuffer(bytearray().join(self.embeds.values()), np.float32).reshape(-1, width)


def expand_counts(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` items of each group `i`: each item's group, and its index within the group."""
    groups = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return groups, np.arange(len(groups), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[groups]


TableCapacity = dict[str, int]  # the most values that each table may have, by its name


class GraphSize(NamedTuple):
    """The largest batch that a CUDA graph is captured for."""

    rows: int
    spans: int
    tiles: int  # prefill tiles, of up to 128 tokens of one span each; 0 for a graph that only decodes


class StepMetadata(NamedTuple):
    """One builder's metadata for one step, such as attention's slot mapping."""

    tables: dict[str, Ints]  # uploaded in one copy with those of all other builders
    eager_data: Any = None  # anything else that `bind` needs. If it is set, the step cannot run in a CUDA graph.


class MetadataBuilder:
    """Builds the per-step metadata of one kind of layer: the slot mapping and page tables of attention, for example.

    All layers of that kind share one builder, and read the step's metadata from it while they run.
    """

    padding: ClassVar[Mapping[str, int]] = {}  # the value that pads each table, if not 0
    # Whether `patches` covers all that depends on a span's position. If not, the host waits to learn the position.
    is_movable = False

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        """A CUDA graph is captured for each capacity, with all tables padding. A step runs in the first that fits."""
        return [{}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        """Computes the step's tables, on the host."""
        return StepMetadata({})

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        """For a step that has `HostBatch.moves`: how the tables that `build` has made change with them."""
        return {}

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
    patches: dict[TableKey, Patch]
    pending: Ints  # by span, if there are patches: its `Unverified.pending`


class MetadataPacker:
    """Packs a step's inputs, every builder's metadata and the page tables into one buffer, for a single upload."""

    def __init__(
        self,
        metadata_builders: list[MetadataBuilder],
        device: torch.device,
        apply_patches: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        """Steps that are moved need `Ops.apply_patches`, bound to the device's counts of accepted draft tokens."""
        self.metadata_builders, self._device, self._apply_patches = metadata_builders, device, apply_patches

    def layouts(self, size: GraphSize) -> list[BufferLayout]:
        """The layouts to capture for a graph size: one for each combination of the builders' capacities.

        Builders of one class, such as attention with and without a window, go through their capacities together.
        """
        inputs = {"tokens": size.rows, "positions": size.rows, "sampling": size.spans * SAMPLING_COLUMNS}
        choices = [_keyed(None, inputs | {"last_rows": size.spans if size.tiles else 0})]
        for kind in dict.fromkeys(map(type, self.metadata_builders)):
            options = {builder: builder.capacities(size) for builder in self.metadata_builders if type(builder) is kind}
            together = [dict[TableKey, int]() for _ in max(options.values(), key=len)]
            for (number, lengths), (builder, capacities) in product(enumerate(together), options.items()):
                lengths.update(_keyed(builder, capacities[min(number, len(capacities) - 1)]))
            choices = [before | lengths for before in choices for lengths in together]
        return [BufferLayout(lengths) for lengths in choices]

    def stage(self, host_batch: HostBatch) -> StagedStep:
        inputs = {"tokens": host_batch.tokens, "positions": host_batch.rope_positions, "sampling": host_batch.sampling}
        tables: dict[TableKey, Ints] = {(None, name): table for name, table in inputs.items()}
        eager_data, is_moved = {}, host_batch.moves is not None
        patches = _keyed(None, host_batch.input_patches()) if is_moved else {}
        for builder in self.metadata_builders:
            metadata = builder.build(host_batch)
            tables |= {(builder, name): table for name, table in metadata.tables.items()}
            if metadata.eager_data is not None:
                eager_data[builder] = metadata.eager_data
            if is_moved:
                patches |= _keyed(builder, builder.patches(host_batch, metadata.tables))
        lengths = {name: table.size for name, table in tables.items()}
        tables[None, "last_rows"] = host_batch.last_rows
        lengths[None, "last_rows"] = 0 if host_batch.only_single_tokens else len(host_batch.last_rows)
        pending = [span.unverified.pending if span.unverified else 0 for span in host_batch.spans] if is_moved else []
        return StagedStep(
            BufferLayout(lengths), tables, host_batch.pages, eager_data, patches, np.array(pending, np.int32)
        )

    def write(self, layout: BufferLayout, staged: StagedStep | None, buffer: Tensor | None = None) -> Tensor:
        """Uploads the step into `buffer` or a new one, and moves it by the draft tokens that the step before accepts.

        Without `staged`, the step is all padding.
        """
        patches = _patch_table(layout, staged)
        packed = self._pack(layout, staged, patches)
        buffer = torch.empty(len(packed), dtype=torch.int32, device=self._device) if buffer is None else buffer
        written = buffer[: len(packed)].copy_(packed, non_blocking=True)
        if self._apply_patches and (len(patches) or not staged):  # a step of padding compiles the kernel
            self._apply_patches(buffer, written[len(written) - patches.size :].view(patches.shape))
        return buffer

    def _pack(self, layout: BufferLayout, staged: StagedStep | None, patches: Ints) -> Tensor:
        """The buffer's contents, on the host: the tables, the page tables, and the patches."""
        size = layout.size + (len(staged.pages) if staged else 1)
        # Torch's pinned allocator does not reuse a block before the copy from it has finished.
        packed = torch.empty(size + patches.size, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        host = packed.numpy()
        host[: layout.size + 1] = 0
        for (builder, name), where in layout.slices.items():
            if builder and name in builder.padding:
                host[where] = builder.padding[name]
            if staged and where.stop > where.start and (table := staged.tables.get((builder, name))) is not None:
                host[where][: table.size] = table.ravel()
        if staged:
            host[layout.size : size], host[size:] = staged.pages, patches.ravel()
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
        return self.bind(layout, self.write(layout, staged), staged.eager_data if staged else {})


def _patch_table(layout: BufferLayout, staged: StagedStep | None) -> Ints:
    """The step's patches, as `Ops.apply_patches` takes them."""
    if not (staged and staged.patches):
        return np.empty((0, PATCH_COLUMNS), np.int32)
    entries = np.concatenate([layout.slices[table].start + each.entries for table, each in staged.patches.items()])
    pending = staged.pending[np.concatenate([each.spans for each in staged.patches.values()])]
    values = np.concatenate([each.values for each in staged.patches.values()])
    return np.concatenate([entries[:, None], pending[:, None], values], axis=1, dtype=np.int32)


def _keyed(builder: MetadataBuilder | None, by_name: dict[str, _T]) -> dict[TableKey, _T]:
    return {(builder, name): each for name, each in by_name.items()}


def sampling_table(params: list[SamplingParams], positions: Ints) -> Ints:
    """Sampling parameters as [len(params), SAMPLING_COLUMNS], with the random key for each position."""
    rows = bytearray().join([_sampling_row(s.temperature, s.top_p, s.min_p, s.top_k) for s in params])
    table = np.frombuffer(rows, np.int32).reshape(-1, SAMPLING_COLUMNS)
    if any(s.temperature for s in params):
        table[:, KEY_LOW:LOGITS_ROW] = _sampling_keys(params, positions[:, None])[:, 0]
    return table


def _sampling_keys(params: list[SamplingParams], positions: Ints) -> Ints:
    """The two halves of the key for each of a row's `positions`.

    The noise depends on the seed and the position alone, so it does not matter which node or step samples.
    """
    seeds = splitmix64(np.array([[s.seed] for s in params], np.uint64))
    return splitmix64(seeds + positions.astype(np.uint64))[:, :, None].view(np.int32)


@lru_cache(4096)
def _sampling_row(temperature: float, top_p: float, min_p: float, top_k: int) -> bytes:
    floats = np.array([min(temperature, _UNIFORM_ABOVE), top_p, min_p], np.float32)
    floats[TEMPERATURE] *= floats[TEMPERATURE] >= _GREEDY_BELOW
    with np.errstate(divide="ignore"):
        floats[LOG_MIN_P] = np.log(floats[LOG_MIN_P])
    return floats.tobytes() + np.array([top_k, 0, 0, 0], np.int32).tobytes()


def splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
