import random

import numpy as np
import pytest

from kvrelay.kvcache.allocator import PageAllocator


def test_the_shortest_run_that_fits_is_taken():
    allocator = PageAllocator(20)
    pages = allocator.allocate(20)
    for hole in (pages[0:2], pages[4:12], pages[14:18]):
        allocator.free(hole)
    assert allocator.allocate(3).tolist() == [14, 15, 16]


def test_when_no_run_fits_the_longest_go_first():
    allocator = PageAllocator(20)
    allocator.allocate(20)
    allocator.free(np.array([0, 2, 4, 5, 6, 7, 10, 11], np.int32))
    assert allocator.allocate(6).tolist() == [4, 5, 6, 7, 10, 11]


def test_growth_continues_a_run():
    allocator = PageAllocator(20)
    pages = allocator.allocate(10)
    allocator.free(pages[:1])
    assert allocator.allocate(1, after=9).tolist() == [10]


def test_a_double_free_is_caught():
    allocator = PageAllocator(4)
    pages = allocator.allocate(2)
    allocator.free(pages)
    with pytest.raises(AssertionError, match="twice"):
        allocator.free(pages)


@pytest.mark.parametrize("seed", range(10))
def test_no_page_has_two_owners_and_freed_runs_merge(seed):
    rng, allocator, owned = random.Random(seed), PageAllocator(100), set()
    for _ in range(300):
        if rng.random() < 0.5:
            count = rng.randint(0, allocator.free_count)
            pages = set(allocator.allocate(count, after=rng.randrange(100)).tolist())
            assert len(pages) == count
            assert pages <= set(range(100)) - owned
            owned |= pages
        else:
            pages = rng.sample(sorted(owned), rng.randint(0, len(owned)))
            allocator.free(np.array(pages, np.int32))
            owned -= set(pages)
    allocator.free(np.array(list(owned), np.int32))
    assert allocator.allocate(100).tolist() == list(range(100))
