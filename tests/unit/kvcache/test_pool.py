import random
import struct
from hashlib import sha256

import pytest

from kvrelay.bench.transfer import age_pool
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.pages import PageKeyChain, digests, hashes, parents
from kvrelay.protocol.stats import PageCounts
from kvrelay.transfer.layout import group_runs
from tests.support.fakes import cached, reserve


def cache(pool, tokens):
    allocation = reserve(pool, tokens, len(tokens))
    pool.cache_prefix(allocation, len(tokens))
    pool.release(allocation)


def test_a_match_is_whole_pages_and_ends_before_the_last_token():
    pool = PagePool(8, 2, slots=2)
    cache(pool, [1, 2, 3, 4, 5])
    asked = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4], [1, 2, 3, 9, 9], [1, 2], [3, 4, 5]]
    assert [cached(pool, tokens) for tokens in asked] == [4, 2, 2, 0, 0]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool, first, second = PagePool(6, 1, slots=2), [1, 2, 3], [4, 5, 6]
    cache(pool, first)
    cache(pool, second)
    pool.release(reserve(pool, [*first, 0], 3))
    reserve(pool, [7, 8], 2)
    assert (cached(pool, [*first, 0]), cached(pool, [*second, 0])) == (3, 1)


def test_a_reservation_is_all_or_nothing():
    pool = PagePool(4, 1, slots=2)
    cache(pool, [1, 2])
    assert reserve(pool, [1, 2, 3], 5) is None
    assert pool.counts() == PageCounts(total=4, free=2, cached=2, held=0, quarantined=0)
    assert [reserve(pool, [9], 1) is None for _ in range(3)] == [False, False, True]  # pages are left, but no slot


def test_release_is_idempotent():
    pool = PagePool(4, 1, slots=1)
    allocation = reserve(pool, [1, 2], 3)
    pool.release(allocation)
    pool.release(allocation)
    assert pool.counts().free == 4


def test_sequences_that_have_computed_one_prefix_twice_go_on_with_the_same_pages():
    pool = PagePool(8, 1, slots=2)
    first, second = reserve(pool, [1, 2, 3], 4), reserve(pool, [1, 2, 4], 4)
    in_flight = second.pages.tolist()
    pool.cache_prefix(first, 3)
    pool.cache_prefix(second, 3)
    assert second.pages.tolist() == [*first.pages[:2], *in_flight[2:]]
    assert pool.counts().held == 8


def test_a_leaked_page_is_noticed():
    pool = PagePool(4, 1, slots=1)
    allocation = reserve(pool, [1, 2], 3)
    allocation.pages = allocation.pages[:-1]
    with pytest.raises(LeakError, match="leaked"):
        pool.counts()


@pytest.mark.parametrize("seed", range(30))
def test_a_page_always_holds_what_its_holders_expect(seed):
    draw, pool, contents, live = random.Random(seed), PagePool(24, 2, slots=5), {}, []
    for _ in range(300):
        tokens = draw.choices([0, 1], weights=[5, 1], k=draw.randint(1, 20))
        if draw.random() < 0.5 and (allocation := reserve(pool, tokens, len(tokens))):
            for index in range(allocation.prefix.depth, len(allocation.pages)):
                contents[allocation.pages[index]] = tokens[: 2 * index + 2]
            live.append((allocation, tokens))
        elif live:
            allocation, tokens = live[index := draw.randrange(len(live))]
            pool.cache_prefix(allocation, draw.randint(0, len(tokens)))
            if draw.random() < 0.6:
                pool.release(live.pop(index)[0])
        pool.counts()
        for allocation, tokens in live:
            assert [contents[page] for page in allocation.pages] == [
                tokens[: 2 * n + 2] for n in range(len(allocation.pages))
            ]
    for allocation, _ in live:
        pool.release(allocation)
    assert sorted(reserve(pool, [7], 48).pages) == list(range(24))


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_after_long_traffic_a_prompt_still_gets_long_runs(role):
    pool = PagePool(4096, 16, slots=256)
    age_pool(pool, role, reserved_tokens=256)
    counts, pages = pool.counts(), reserve(pool, [10**6] * 4096, 4096).pages
    assert len(group_runs(pages, pages)) <= 8
    assert counts.cached > 3 * counts.free  # and the cache has paid little for it


def test_a_salt_keeps_prefixes_apart():
    pool, tokens = PagePool(8, 2, slots=2), [1, 2, 3, 4, 5]
    pool.cache_prefix(pool.reserve(PageKeyChain(tokens, 2, "ours"), 5, 5), 5)
    assert [pool.cached_tokens(PageKeyChain(tokens, 2, salt), 5) for salt in ("ours", "theirs", "")] == [4, 0, 0]


def test_what_is_held_during_a_flush_never_comes_back_into_the_cache():
    pool, tokens = PagePool(8, 1, slots=2), [1, 2, 3, 4]
    cache(pool, [1, 2, 9])
    allocation = reserve(pool, tokens, 4)
    pool.flush()
    assert pool.counts() == PageCounts(total=8, free=4, cached=0, held=4, quarantined=0)
    pool.cache_prefix(allocation, 4)
    pool.audit({allocation})
    pool.release(allocation)
    assert (pool.counts().free, cached(pool, tokens), pool.changes[-1].kind) == (8, 0, "cleared")


def test_a_key_is_the_hash_that_sglang_gives_its_page():
    first = sha256(struct.pack("<2I", 7, 8)).digest()
    second = sha256(first + struct.pack("<2I", 9, 70_000)).digest()
    chain = PageKeyChain([7, 8, 9, 70_000, 1], 2)
    assert digests(chain.keys(1)) == [first]
    keys, signed = chain.keys(2), [int.from_bytes(each[:8], signed=True) for each in (first, second)]
    assert (digests(keys), hashes(keys).tolist(), parents(keys).tolist()) == ([first, second], signed, [0, signed[0]])
