"""Where in the tail pool each span finds its recurrent state, and after which tokens it leaves one there."""

import numpy as np

from kvrelay.engine.batch import Ints, Layout
from kvrelay.kvcache.tail import ABSENT

# A state table has a line for each span: its first row, and the page of the state pool that it starts from (`ABSENT`
# for a zero state). Then come its state checkpoints, each the row after it and the page to write. Padding is all 0.
SINGLE_COLUMNS = 2 + 2
PROMPT_COLUMNS = 2 + 2 * 4  # the page that it starts in, a saved prefix, the last whole page, the last partial one


def single_stops(layout: Layout) -> Ints:
    """The state table of the spans of one token, which have one checkpoint each."""
    pages = layout.pages[layout.tail_offsets + layout.starts // layout.page_size]
    table: Ints = np.stack([layout.first_rows, _initial_pages(layout), layout.first_rows + 1, pages], axis=1)
    return table.compress(layout.counts == 1, axis=0)


def prompt_stops(layout: Layout) -> Ints:
    """The state table of the spans of several tokens."""
    spans, size = np.flatnonzero(layout.counts > 1), layout.page_size
    table = np.zeros((len(spans), PROMPT_COLUMNS), np.int32)
    table[:, 0], table[:, 1] = layout.first_rows[spans], _initial_pages(layout)[spans]
    for line, span in zip(table, spans, strict=True):
        start, end, pages = layout.starts[span], layout.ends[span], layout.pages[layout.tail_offsets[span] :]
        written = start // size + np.flatnonzero(pages[start // size : -(-end // size)] != ABSENT)
        checkpoints = line[2:].reshape(-1, 2)[: len(written)]
        checkpoints[:, 0], checkpoints[:, 1] = line[0] + np.minimum((written + 1) * size, end) - start, pages[written]
    return table


def _initial_pages(layout: Layout) -> Ints:
    pages = layout.pages[layout.tail_offsets + (layout.starts - 1) // layout.page_size]
    return np.where(layout.starts > 0, pages, np.int32(ABSENT))
