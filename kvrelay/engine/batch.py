"""A step's batch: `HostBatch` has flat arrays and the slot mapping, and `ForwardBatch` a model's input tensors."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import StepPlan

Ints = NDArray[np.int32]

# The columns of the sampling table, which has one row for each span. The first three hold float32 bits. The last is 0
# to sample within the step, or else 1 + the row of the saved logits that the span's logits go to.
TEMPERATURE, TOP_P, LOG_MIN_P, TOP_K, KEY_LOW, KEY_HIGH, LOGITS_ROW = range(7)
SAMPLING_COLUMNS = 7
_GREEDY_BELOW, _UNIFORM_ABOVE = 1e-5, 1e9  # temperatures past these would overflow float32, and change nothing


@dataclass(slots=True)
class ForwardBatch:
    """The inputs of a forward pass, on the device. A row is one token."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    last_rows: Tensor | None  # [spans], the rows that are sampled from; None if every row is
    sampling: Tensor  # [spans, SAMPLING_COLUMNS]
    all_rows: bool = False  # whether the final hidden states of all rows are needed, and not only of `last_rows`
    input_embeds: tuple[Tensor, Tensor] | None = None  # row indexes, and the embeddings that replace their tokens'

    def apply_input_embeds(self, embedded: Tensor) -> Tensor:
        """Overwrites token embeddings with the caller's embeddings and the encoded media, in place."""
        if self.input_embeds:
            embedded.index_copy_(0, self.input_embeds[0], self.input_embeds[1].to(embedded.dtype))
        return embedded


class PageLayout(NamedTuple):
    """The layout of pages in the cache of one kind of layer."""

    page_size: int
    page_rows: int  # the stride from one page to the next, in cache rows
    is_state: bool = False


class HostBatch:
    """A step's spans as flat arrays on the host: one row for each token, span after span.

    With speculative decoding the device idles while this is built, so every call of numpy counts.
    """

    def __init__(self, plan: StepPlan, page_size: int) -> None:
        self.spans, self.page_size = plan, page_size
        # Per span
        counts = [len(span.tokens) for span in plan]
        rows, offsets = [*accumulate(counts, initial=0)], [*accumulate((len(span.pages) for span in plan), initial=0)]
        columns = np.array([[span.start for span in plan], counts, rows[:-1], offsets[:-1]], np.int32)
        self.starts: Ints = columns[0]
        self.counts: Ints = columns[1]
        self.first_rows: Ints = columns[2]
        self.page_offsets: Ints = columns[3]  # into `pages`
        self.ends, self.last_rows = self.starts + self.counts, self.first_rows + self.counts - 1
        self.pages = np.concatenate([span.pages for span in plan])
        self.state_offsets = self.page_offsets + len(self.pages)
        if plan[0].state_pages is not None:
            state_tables = [span.state_pages for span in plan if span.state_pages is not None]
            self.pages = np.concatenate([self.pages, *state_tables])
        self.sampling = sampling_table([span.sampling for span in plan], self.ends)
        self.sampling[:, LOGITS_ROW] = [0 if span.logits_row is None else 1 + span.logits_row for span in plan]
        self.output_rows = {index: span.output_rows for index, span in enumerate(plan) if span.output_rows}
        self.needs_all_rows = any(self.counts[index] > 1 for index in self.output_rows)
        self.embeds = {int(self.first_rows[index]): span.embeds for index, span in enumerate(plan) if span.embeds}
        self.media: tuple[Tensor, Tensor] | None = None  # like `ForwardBatch.input_embeds`; set once encoded
        # Per row
        self.tokens = np.fromiter(chain.from_iterable(span.tokens for span in plan), np.int32)
        self.row_spans, self.positions = np.arange(len(plan), dtype=np.int32), self.starts
        if not self.only_single_tokens:
            self.row_spans, index = expand_counts(self.counts)
            self.positions = self.starts[self.row_spans] + index

    @property
    def only_single_tokens(self) -> bool:
        return len(self.tokens) == len(self.counts)

    def page_table_offsets(self, page_layout: PageLayout) -> Ints:
        """Where each span's page table begins in `pages`."""
        return self.state_offsets if page_layout.is_state else self.page_offsets

    def cache_slots(self, page_layout: PageLayout, spans: Ints, positions: Ints) -> Ints:
        """The rows of a layer's KV cache that hold these positions of these spans' sequences."""
        pages: Ints = self.pages[self.page_table_offsets(page_layout)[spans] + positions // page_layout.page_size]
        return pages * page_layout.page_rows + positions % page_layout.page_size

    def slot_mapping(self, page_layout: PageLayout) -> Ints:
        """The slot mapping: for each token of the step, the row of a layer's KV cache that its KV is written to."""
        return self.cache_slots(page_layout, self.row_spans, self.positions)

    def input_embeds_table(self, width: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The rows that have input embeddings in place of tokens, and those embeddings as [rows, width]."""
        rows = np.concatenate([np.arange(len(each) // (4 * width)) + row for row, each in self.embeds.items()])
        return rows, np.frombuffer(bytearray().join(self.embeds.values()), np.float32).reshape(-1, width)


def expand_counts(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` items of each group `i`: each item's group, and its index within the group."""
    groups = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return groups, np.arange(len(groups), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[groups]


def sampling_table(params: list[SamplingParams], positions: Ints) -> Ints:
    """Sampling parameters as [len(params), SAMPLING_COLUMNS], with the random key for each position."""
    rows = bytearray().join([_sampling_row(s.temperature, s.top_p, s.min_p, s.top_k) for s in params])
    table = np.frombuffer(rows, np.int32).reshape(-1, SAMPLING_COLUMNS)
    if any(s.temperature for s in params):
        # The noise depends on the seed and the position alone, so it does not matter which node or step samples.
        keys = _splitmix64(_splitmix64(np.array([s.seed for s in params], np.uint64)) + positions.astype(np.uint64))
        table[:, KEY_LOW:LOGITS_ROW] = keys.view(np.int32).reshape(-1, 2)
    return table


@lru_cache(4096)
def _sampling_row(temperature: float, top_p: float, min_p: float, top_k: int) -> bytes:
    floats = np.array([min(temperature, _UNIFORM_ABOVE), top_p, min_p], np.float32)
    floats[TEMPERATURE] *= floats[TEMPERATURE] >= _GREEDY_BELOW
    with np.errstate(divide="ignore"):
        floats[LOG_MIN_P] = np.log(floats[LOG_MIN_P])
    return floats.tobytes() + np.array([top_k, 0, 0, 0], np.int32).tobytes()


def _splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
