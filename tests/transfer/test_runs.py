import numpy as np
import pytest

from kvrelay.protocol.directory import Region
from kvrelay.protocol.events import Firsts
from kvrelay.protocol.extras import MAX_CHOICES, Wanted
from kvrelay.transfer.runs import byte_ranges, group_runs
from kvrelay.transfer.slot import SLOT_BYTES, Metadata, SlotTable


def test_a_run_ends_where_either_side_jumps():
    runs = group_runs(np.array([4, 5, 6, 9, 10, 11], np.int32), np.array([0, 1, 7, 8, 9, 10], np.int32))
    assert runs.tolist() == [[4, 0, 2], [6, 7, 1], [9, 8, 3]]


@pytest.mark.parametrize("pages", [0, 1, 500])
def test_runs_cover_exactly_the_pairs(pages):
    source, destination = np.random.default_rng(0).choice([1, 1, 1, 3, -9], (2, pages)).cumsum(1, np.int32)
    pairs = [(s + n, d + n) for s, d, count in group_runs(source, destination) for n in range(count)]
    assert pairs == list(zip(source, destination, strict=True))


def test_ranges_are_in_bytes_of_each_region_also_past_four_gigabytes():
    runs = group_runs(np.array([70_000, 70_001], np.int32), np.array([3, 4], np.int32))
    ours, theirs = [Region(100, 2**16, 10**5), Region(2**40, 64, 10**5)], [Region(5, 2**16, 9), Region(7, 64, 9)]
    assert byte_ranges(runs, ours, theirs).tolist() == [
        [100 + 70_000 * 2**16, 5 + 3 * 2**16, 2**17],
        [2**40 + 70_000 * 64, 7 + 3 * 64, 128],
    ]


def test_slots_are_whole_cache_lines_and_do_not_overlap():
    assert SLOT_BYTES % 64 == 0
    table, metadata = SlotTable(np.zeros((2, 2, SLOT_BYTES), np.uint8)), Metadata(2**64 - 1, 9, 4, 2**64 - 1)
    shared = np.random.default_rng(0).bytes(Wanted(top=128, ids=[0] * 128).row.itemsize - 4)
    fullest = Firsts([128_255 - n for n in range(MAX_CHOICES)], [bytes([n] * 4) + shared for n in range(MAX_CHOICES)])
    for firsts in (fullest, Firsts([7])):
        table.write(1, 0, metadata, firsts)
        assert table.firsts(1) == firsts
    assert [table.read(slot, head) for head in (0, 1) for slot in (0, 1)] == [(0,) * 4, metadata, (0,) * 4, (0,) * 4]
