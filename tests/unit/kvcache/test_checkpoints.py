"""What a state pool reserves, which checkpoints it keeps, and what later prompts find of them."""

import random

import pytest

from kvrelay.checkpoint.config import CacheSpec
from kvrelay.kvcache.groups import MAX_STATE_CHECKPOINTS, CacheGroup, RetentionPolicy
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.pages import PageKeyChain

PAGE, STEP = 16, 8192


def pool_with(states):
    group = CacheGroup(CacheSpec("recurrent"), RetentionPolicy(PAGE, STEP), states)
    return PagePool(pages=2**16, page_size=PAGE, slots=256, groups=[group])


def text(seed, length):
    return random.Random(seed).choices(range(50_000), k=length)


def reserve(pool, prompt):
    return pool.reserve(PageKeyChain(prompt, PAGE), len(prompt), len(prompt))


def compute(pool, prompt):
    allocation = reserve(pool, prompt)
    for start in range(allocation.hit_pages * PAGE, len(prompt), STEP):
        end = min(start + STEP, len(prompt))
        assert len(allocation.recurrent.schedule(start, end).written) <= MAX_STATE_CHECKPOINTS
        pool.mark_computed(allocation, end, cache=True)
    pool.release(allocation, len(prompt))
    pool.audit(set())


def cached(pool, prompt):
    return pool.cached_tokens(PageKeyChain([*prompt, 0], PAGE), len(prompt) + 1)


@pytest.mark.parametrize("length", [500, 1030, 2100, 3100, 8000, 30_000])
def test_the_second_use_of_a_prefix_computes_little_of_it_again(length):
    pool, prompt = pool_with(states=400), text(0, length)
    compute(pool, prompt)
    lost = [shared - cached(pool, prompt[:shared]) for shared in range(length // 8, length, length // 97)]
    assert max(lost) < max(320, length / 16 if length > 3072 else length / 8) + 2 * PAGE
    assert length - 100 - cached(pool, prompt[:-100]) < max(128, length / 64)


def test_in_a_full_pool_recent_prompts_keep_fine_checkpoints_and_older_ones_their_ends():
    pool, prompts = pool_with(states=200), [text(seed, 4104) for seed in range(130)]
    for prompt in prompts:
        compute(pool, prompt)
    assert cached(pool, prompts[-1][:3900]) == 3840 and cached(pool, prompts[-1][:3700]) == 3584
    assert cached(pool, prompts[-10][:3900]) == 3840 and cached(pool, prompts[-10][:3700]) == 3072
    assert cached(pool, prompts[-110][:3900]) == 0 and cached(pool, prompts[-110]) == 4096


def test_guessed_checkpoints_leave_room_for_sequences_to_start():
    pool, prompt = pool_with(states=60), text(0, 8000)
    assert all(reserve(pool, text(seed, 20)) for seed in range(1, 21))
    assert len(reserve(pool, prompt).recurrent.schedule(0, len(prompt)).written) > 2
    assert all(reserve(pool, text(seed, 20)) for seed in range(21, 30))


@pytest.mark.parametrize("window", [2, 8, 17, 128, 1024])
def test_a_decoding_sequence_reserves_the_most_window_pages_that_it_holds_and_no_more(window):
    policy = RetentionPolicy(PAGE, STEP, window, speculates=False)
    pool = PagePool(pages=128, page_size=PAGE, slots=1, groups=[CacheGroup(CacheSpec("window", window), policy, 128)])
    allocation, held = pool.reserve(PageKeyChain(text(0, 1100), PAGE), 1100, 1200, given=1100), []
    [state] = allocation.windows
    for computed in range(1100, 1190):
        allocation.chain.tokens.append(0)
        pool.mark_computed(allocation, computed, cache=False)
        allocation.schedule_windows(computed, computed + policy.steps_in_flight)
        held.append(len(state.pages))
    assert max(held) == state.quota
