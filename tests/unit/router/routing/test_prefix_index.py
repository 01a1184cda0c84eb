import random

import pytest

from kvrelay.checkpoint.config import CacheSpec
from kvrelay.kvcache.groups import CacheGroup, RetentionPolicy
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.pages import CacheChange, PageKeyChain, events_of, hashes, state_keys
from kvrelay.protocol.sampling_params import OutputOptions, SequenceOptions
from kvrelay.router.routing.prefix_index import PrefixIndex, PromptHashes
from tests.support.fakes import PAGE, cached, make_scheduler, reserve


def marks(prompt, stride=1, options=None):
    return PromptHashes(prompt, options).sampled(PAGE, stride)


def overlap(index, node, prompt, options=None):
    found = marks(prompt, index.stride, options)
    return [found.tokens[count] for count in index.caches[node].overlap(found.hashes)]


def test_the_index_matches_a_pool_through_evictions_and_flushes():
    rng, pool, index, prompts = random.Random(0), make_scheduler(pages=40).pool, PrefixIndex(), [[]]
    index.open("n")
    for _ in range(500):
        prompts.append(prompt := rng.choice(prompts[-20:])[: rng.randrange(50)] + rng.choices(range(9), k=9))
        pool.cache_prefix(allocation := reserve(pool, prompt, len(prompt)), len(prompt))
        pool.release(allocation)
        if rng.random() < 0.01:
            pool.flush()
        index.note("n", pool.changes)
        pool.changes.clear()
        assert index.pages == pool.counts().cached
        assert [overlap(index, "n", each)[0] for each in prompts[1:][-9:]] == [
            cached(pool, p) for p in prompts[1:][-9:]
        ]


@pytest.mark.parametrize(("host_from", "expected"), [(0, [8, 20, 28]), (2, [8, 20, 28]), (3, [8, 8, 8])])
def test_a_lower_tier_counts_only_where_it_continues_the_prefix(host_from, expected):
    index, prompt = PrefixIndex(), list(range(40))
    index.open("n")
    pages = marks(prompt).hashes
    for tier, part in (("GPU", pages[:2]), ("CPU_PINNED", pages[host_from:5]), ("DISK", pages[5:7])):
        index.store("n", tier, part)
    assert overlap(index, "n", prompt) == expected


def test_a_recurrent_model_counts_only_up_to_the_checkpoints_that_its_pool_has():
    states = CacheGroup(CacheSpec("recurrent"), RetentionPolicy(PAGE, 64), pages=12)
    rng, pool, index, prompts = random.Random(0), PagePool(200, PAGE, 2, [states]), PrefixIndex(), [[]]
    cache, shortened = index.open("n"), 0
    for _ in range(200):
        prompts.append(prompt := rng.choice(prompts[-20:])[: rng.randrange(50)] + rng.choices(range(9), k=9))
        found = marks(prompt)
        with_kv, hit = cache.overlap(found.hashes), cached(pool, prompt)
        assert found.tokens[cache.at_checkpoints(found.hashes, with_kv).pool] == hit
        shortened += 0 < hit < found.tokens[with_kv.pool]
        allocation = reserve(pool, prompt, len(prompt))
        allocation.recurrent.schedule(hit, len(prompt))
        pool.mark_computed(allocation, len(prompt), cache=True)
        pool.release(allocation, len(prompt))
        index.note("n", pool.changes)
        pool.changes.clear()
    assert shortened > 10


@pytest.mark.parametrize(("tier", "expected"), [("GPU", (4, 4, 4)), ("CPU_PINNED", (0, 4, 4)), ("DISK", (0, 0, 4))])
def test_a_checkpoint_in_a_lower_tier_counts_for_that_tier_and_only_routers_hear_of_it(tier, expected):
    index, keys = PrefixIndex(), PageKeyChain(list(range(40)), PAGE).keys(9)
    cache, change = index.open("n"), CacheChange("stored", tier, state_keys(keys[3:4], parts=5))
    index.store("n", "GPU", pages := hashes(keys).tolist())
    [event] = events_of(change, for_routers=True)
    index.store("n", tier, event.block_hashes)
    assert (cache.at_checkpoints(pages, cache.overlap(pages)), len(event.block_hashes)) == (expected, 1)
    assert not list(events_of(change, for_routers=False))


def test_another_salt_finds_nothing_and_scored_tokens_are_not_looked_for():
    index, prompt = PrefixIndex(), list(range(41))
    index.open("n")
    index.store("n", "GPU", marks(prompt).hashes)
    options = (
        None,
        SequenceOptions(41, salt="a"),
        SequenceOptions(41, outputs=OutputOptions(prompt_from=10)),
        SequenceOptions(41, outputs=OutputOptions(states_from=0)),
    )
    assert [overlap(index, "n", prompt, each)[0] for each in options] == [40, 0, 8, 0]


def test_a_full_index_grows_coarse_but_forgets_no_prompt_and_invents_none():
    index, prompts = PrefixIndex(most_pages=1000), {f"n{n}": [n] * 4001 for n in range(10)}
    for node, prompt in prompts.items():
        index.open(node)
        index.store(node, "GPU", marks(prompt[:3001]).hashes)
        assert index.pages == sum(map(len, index.caches.values())) <= 1000
    assert all(2700 < overlap(index, node, prompt)[0] <= 3000 for node, prompt in prompts.items())
    for node in prompts:
        index.clear(node)
    assert (index.pages, index.stride) == (0, 1)


def test_a_prompt_that_was_sent_counts_until_its_events_must_have_come():
    index, prompt = PrefixIndex(), list(range(41))
    first, second = (index.expect(index.open("n"), marks(prompt[:length])) for length in (41, 21))
    seen = []
    for promise in (None, first, second):
        if promise:
            index.settle(promise)
        for _ in range(2):
            index.tick()
            seen.append(overlap(index, "n", prompt)[0])
    assert (seen, index.pages) == ([40, 40, 40, 20, 20, 0], 0)
