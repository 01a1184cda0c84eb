"""The page allocator: best fit over runs of free pages, because every run that is transferred has a fixed cost."""

from bisect import bisect_left, insort
from itertools import pairwise

import numpy as np

from kvrelay.protocol.pages import NO_PAGES, Pages


class PageAllocator:
    def __init__(self, total: int) -> None:
        self.total = total
        self.free_count = 0
        self._is_free = bytearray(total)
        # Each free run is listed three ways: to grow forwards, to grow backwards, and for the best fit.
        self._end_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}
        self._by_length: list[tuple[int, int]] = []  # (length, start), sorted
        self.free(np.arange(total, dtype=np.int32))

    def allocate(self, count: int, after: int | None = None) -> Pages:
        """Takes `count` pages, continuing the run that ends with page `after` where that is possible."""
        assert count <= self.free_count, f"{count} pages wanted, {self.free_count} free"
        runs = [NO_PAGES]
        while count:
            start = after + 1 if after is not None and after + 1 in self._end_by_start else self._best_fit(count)
            end = self._remove_run(start)
            stop = min(end, start + count)
            if stop < end:
                self._add_run(stop, end)
            self._is_free[start:stop] = bytes(stop - start)
            self.free_count -= stop - start
            count -= stop - start
            runs.append(np.arange(start, stop, dtype=np.int32))
        return np.concatenate(runs)

    def in_longest_runs(self, runs: int) -> int:
        """How many pages the longest `runs` free runs have together."""
        return sum(length for length, _ in self._by_length[-runs:])

    def free(self, pages: Pages) -> None:
        for start, end in _runs(pages):
            assert 1 not in self._is_free[start:end], "a page was freed twice"
            self._is_free[start:end] = b"\1" * (end - start)
            self.free_count += end - start
            if start in self._start_by_end:
                start = self._start_by_end[start]
                self._remove_run(start)
            if end in self._end_by_start:
                end = self._remove_run(end)
            self._add_run(start, end)

    def _best_fit(self, count: int) -> int:
        """The start of the shortest run that holds `count` pages, or else of the longest run."""
        index = min(bisect_left(self._by_length, (count, 0)), len(self._by_length) - 1)
        return self._by_length[index][1]

    def _add_run(self, start: int, end: int) -> None:
        self._end_by_start[start] = end
        self._start_by_end[end] = start
        insort(self._by_length, (end - start, start))

    def _remove_run(self, start: int) -> int:
        end = self._end_by_start.pop(start)
        del self._start_by_end[end]
        del self._by_length[bisect_left(self._by_length, (end - start, start))]
        return end


def _runs(pages: Pages) -> list[tuple[int, int]]:
    """The start and the end of each run of these pages."""
    if len(pages) < 2:  # as for a decoding sequence, many times a step
        return [(page, page + 1) for page in pages.tolist()]
    pages = np.sort(pages)
    gaps = (pages[1:] - pages[:-1] != 1).nonzero()[0].tolist()  # the indices after which a run ends
    return [(int(pages[before + 1]), int(pages[last]) + 1) for before, last in pairwise([-1, *gaps, len(pages) - 1])]
