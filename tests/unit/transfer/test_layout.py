"""Head routes, runs of pages, byte ranges and metadata slots."""

import itertools
from collections import Counter

import numpy as np
import pytest

from kvrelay.checkpoint.config import Shard
from kvrelay.engine.sizing import PATTERN_BYTES
from kvrelay.protocol.directory import Region, covers
from kvrelay.protocol.events import FirstTokens
from kvrelay.protocol.sampling_params import MAX_CHOICES, OutputOptions
from kvrelay.transfer.connector import pattern_ranges
from kvrelay.transfer.layout import (
    SLOT_BYTES,
    HeadRoute,
    MetadataSlots,
    SlotHeader,
    byte_ranges,
    group_runs,
    route_heads,
)
from kvrelay.transfer.receipts import pattern_share


def heads(total, ranks):
    return [Shard(rank, ranks).kv_heads(total) for rank in range(ranks)]


@pytest.mark.parametrize(("total", "sizes"), [(2, (1, 2, 4, 8)), (8, (1, 2, 4, 8, 16)), (6, (1, 2, 3, 6, 12))])
def test_every_copy_of_every_head_is_sent_exactly_once(total, sizes):
    for senders, receivers in itertools.product([heads(total, size) for size in sizes], repeat=2):
        got = Counter()
        for sender, receiver, source, destination in route_heads(senders, receivers):
            assert senders[sender][source] == receivers[receiver][destination]
            got.update((receiver, head) for head in senders[sender][source])
        assert got == Counter((rank, head) for rank, wanted in enumerate(receivers) for head in wanted)


def test_at_equal_sizes_each_rank_sends_to_its_twin():
    assert route_heads(heads(2, 4), heads(2, 4)) == [HeadRoute(n, n, slice(0, 1), slice(0, 1)) for n in range(4)]
    assert route_heads(heads(8, 2), heads(8, 2)) == [HeadRoute(n, n, slice(0, 4), slice(0, 4)) for n in range(2)]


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
    table, metadata = MetadataSlots(np.zeros((2, 2, SLOT_BYTES), np.uint8)), SlotHeader(2**64 - 1, 9, 4, 2**64 - 1)
    shared = np.random.default_rng(0).bytes(OutputOptions(top=128, ids=[0] * 128).row.itemsize - 4)
    fullest = FirstTokens(
        [128_255 - n for n in range(MAX_CHOICES)], [bytes([n] * 4) + shared for n in range(MAX_CHOICES)]
    )
    for first_tokens in (fullest, FirstTokens([7])):
        table.write(1, 0, metadata, first_tokens)
        assert table.first_tokens(1) == first_tokens
    assert [table.read(slot, head) for head in (0, 1) for slot in (0, 1)] == [(0,) * 4, metadata, (0,) * 4, (0,) * 4]


def test_the_stages_shares_of_a_test_pattern_make_it_up_and_are_aligned_for_a_gpu():
    shares = [pattern_share(range(n, n + 1), range(94), PATTERN_BYTES) for n in range(94)]
    place = (Region(0, PATTERN_BYTES, 2),)
    ranges = np.concatenate([pattern_ranges(place, place, 0, share) for share in shares])
    assert covers([range(start, start + size) for _, start, size in ranges], range(PATTERN_BYTES))
    assert not (ranges % 16).any()
