"""In float32, whatever way a sequence takes, its tokens are those of `transformers`."""

import pytest

from tests.support.cluster import cluster
from tests.support.models import fresh_prompt, greedy

PAGE = 16
PAGE_BYTES = PAGE * 2 * 2 * 2 * 16 * 4  # layers, key and value, KV heads, head size, float32


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 31, 32, 33, 39, 40, 41, 48, 80, 81, 333])
def test_one_sequence_cold_then_warm(either, reference, length):
    prompt = fresh_prompt(length)
    cold, warm = either.generate(prompt, 35), either.generate(prompt, 35)

    assert cold["output_ids"] == warm["output_ids"] == greedy(reference, prompt, 35)
    assert cold["meta_info"]["cached_tokens"] == 0
    assert warm["meta_info"]["cached_tokens"] == (length - 1) // PAGE * PAGE


def test_more_sequences_at_once_than_a_node_has_slots(either, reference):
    shared = fresh_prompt(50)
    prompts = [shared[: 10 * (n % 6)] + fresh_prompt(1 + 3 * n) for n in range(48)]
    assert either.generate_at_once(prompts, 20) == [greedy(reference, prompt, 20) for prompt in prompts]


def test_equal_prompts_at_once(either, reference):
    prompt = fresh_prompt(70)
    assert either.generate_at_once([prompt] * 8, 30) == [greedy(reference, prompt, 30)] * 8


def test_only_the_pages_that_decode_lacks_are_sent(split, reference):
    def received(prompt):
        before = split.total("kv_bytes_received")
        reply = split.generate(prompt, 40)
        assert reply["output_ids"] == greedy(reference, prompt, 40)
        return reply, (split.total("kv_bytes_received") - before) / PAGE_BYTES

    first_turn = fresh_prompt(70)
    reply, pages = received(first_turn)
    assert pages == 5
    assert received(first_turn)[1] == 1

    # Decode has 6 pages, with the answer. Prefill has only 4, and fetches the other two.
    reply, pages = received(first_turn + reply["output_ids"] + fresh_prompt(20))
    assert (pages, reply["meta_info"]["cached_tokens"]) == (3, 6 * PAGE)


@pytest.mark.parametrize("prefill", [1, pytest.param(0, marks=pytest.mark.long)])
def test_retracted_sequences_lose_and_repeat_nothing(tiny, reference, prefill):
    prompts = [fresh_prompt(20 + n) for n in range(8)]
    with cluster(tiny, prefill=prefill, kv_tokens=512, reserved_decode_tokens=0, page_size=4) as small:
        assert small.generate_at_once(prompts, 256) == [greedy(reference, prompt, 256) for prompt in prompts]
        decode = small.nodes()["decode-0"]
        assert decode["retractions"] > 0
        if prefill:
            small.assert_no_fallback()

        filling_the_pool = fresh_prompt(500)
        assert small.generate(filling_the_pool, 12)["output_ids"] == greedy(reference, filling_the_pool, 12)
        status, reply = small.call("/generate", {"input_ids": filling_the_pool})
        assert (status, "512" in reply["error"]["message"]) == (400, True)
        small.assert_clean()


def test_a_seed_gives_one_answer_split_or_colocated_alone_or_not(split, colocated, reference):
    prompts, options = [fresh_prompt(n) for n in (5, 45, 90)], {"temperature": 1.5, "top_p": 0.9, "top_k": 50}
    alone = [split.generate(prompt, 30, sampling_seed=7, **options)["output_ids"] for prompt in prompts]

    assert colocated.generate_at_once(prompts, 30, sampling_seed=7, **options) == alone
    assert alone[0] != greedy(reference, prompts[0], 30)
    assert alone[0] != split.generate(prompts[0], 30, sampling_seed=8, **options)["output_ids"]
    assert len({tuple(split.generate(prompts[0], 30, **options)["output_ids"]) for _ in range(2)}) == 2


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}])
def test_sampling_narrowed_to_one_token_is_greedy(split, reference, narrowing):
    prompt = fresh_prompt(20)
    assert split.generate(prompt, 20, temperature=2, **narrowing)["output_ids"] == greedy(reference, prompt, 20)
