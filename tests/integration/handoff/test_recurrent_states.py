"""Recurrent states through the state pool of two real nodes. Every answer is that of `transformers`."""

import random
from itertools import chain

import pytest

from kvrelay.protocol.sampling_params import SamplingParams
from tests.support.checked_nodes import CheckedNodes, storm
from tests.support.families import GRANITE_HYBRID, random_hybrid
from tests.support.models import VOCAB, fresh_prompt, greedy, save

STATE_BYTES = 2 * 8 * (16 * 16 + 3 * 48) * 4  # layers, slices, a head's state and its convolution's, float32
PAGE_BYTES = 16 * 2 * 2 * 16 * 4  # tokens, heads, key and value, head size, float32
either_way = pytest.mark.parametrize("handed_off", [True, False], ids=["handed-off", "local"])


@pytest.fixture(scope="module")
def model():
    return random_hybrid(**GRANITE_HYBRID)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("hybrid"))


@either_way
def test_a_shared_prefix_of_plain_text_hits_nearly_in_full_at_its_second_use(model, folder, handed_off):
    harness, system = CheckedNodes(model, folder, step_tokens=512), fresh_prompt(440)
    hits = [harness.hit(system + fresh_prompt(length), handed_off=handed_off) for length in (45, 60, 3)]
    assert hits == [0, 416, 432]  # first from a fine checkpoint, and then from where the prompts part


@either_way
@pytest.mark.parametrize(("shared_messages", "hit"), [(1, 32), (3, 112)], ids=["system-prompt", "examples"])
def test_shared_messages_hit_in_full_at_their_second_use(model, folder, handed_off, shared_messages, hit):
    """However small a part of the first chat they are. A message ends with a stop token."""
    harness, end = CheckedNodes(model, folder, step_tokens=512), VOCAB - 1
    first, second = (
        [[token for token in fresh_prompt(length) if token != end] + [end] for length in (40, 30, 45, 400)]
        for _ in range(2)
    )
    for messages in first, first[:shared_messages] + second[-1:]:
        prompt = [*chain(*messages), 1, 2, 3]
        answer = harness.submit(prompt, SamplingParams(1, stop_ids=frozenset({end})), handed_off=handed_off)
        harness.run()
    assert (answer.cached_tokens, answer.tokens) == (hit, greedy(model, prompt, 1))


@either_way
@pytest.mark.parametrize("lacking", [0, 4, None], ids=["no-answer", "no-generation-prompt", "whole"])
def test_a_conversation_hits_at_each_turn_whatever_it_keeps_of_the_last(model, folder, handed_off, lacking):
    harness, prompt = CheckedNodes(model, folder), fresh_prompt(50)
    expected = 0
    for _ in range(3):
        [answer] = harness.ask(prompt, 40, handed_off=handed_off, logprobs=False)
        harness.run()
        assert answer.cached_tokens == expected // 16 * 16
        kept = prompt + answer.tokens if lacking is None else prompt[: len(prompt) - lacking]
        expected = min(len(kept), len(prompt) + 39)
        prompt = kept + fresh_prompt(37)


@either_way
def test_a_prompt_that_ends_with_a_page_is_resumed_only_where_a_state_is(model, folder, handed_off):
    harness, prompt = CheckedNodes(model, folder, step_tokens=200), fresh_prompt(64)
    prompts = prompt, prompt + fresh_prompt(1), prompt, prompt, prompt[:40]
    assert [harness.hit(each, handed_off=handed_off) for each in prompts] == [0, 64, 48, 48, 32]


def test_one_state_is_sent_with_each_prompt_however_long_or_cached(model, folder):
    harness, long = CheckedNodes(model, folder), fresh_prompt(150)
    for prompt, pages in ((fresh_prompt(1), 1), (fresh_prompt(32), 2), (long, 10), (long, 1)):
        before = harness.prefill.counters.kv_bytes_sent
        harness.hit(prompt)
        assert harness.prefill.counters.kv_bytes_sent - before == pages * PAGE_BYTES + STATE_BYTES
    assert harness.decode.counters.kv_bytes_received == harness.prefill.counters.kv_bytes_sent


@either_way
@pytest.mark.parametrize("length", [1, 32, 47])
def test_choices_fork_from_one_state(model, folder, handed_off, length):
    harness = CheckedNodes(model, folder)
    answers = harness.ask(fresh_prompt(length), 20, choices=3, handed_off=handed_off)
    harness.run()
    assert len({tuple(answer.tokens) for answer in answers if len(answer.tokens) == 20}) == 3
    assert sum(node.counters.prompt_tokens_computed for node in harness.nodes) == length


@either_way
def test_prompt_logprobs_are_computed_from_a_state_before_them(model, folder, handed_off):
    harness, prompt = CheckedNodes(model, folder, step_tokens=32), fresh_prompt(100)
    hits = [harness.hit(prompt, prompt_from=first, handed_off=handed_off) for first in (None, 99, 60, 60, 1)]
    assert hits == [0, 96, 48, 48, 0]


@either_way
def test_retracted_sequences_go_on_as_if_nothing_had_happened(model, folder, handed_off):
    harness = CheckedNodes(model, folder, kv_tokens=160, tail_pages=30, reserved_decode_tokens=0)
    answers = [
        answer for length in (5, 16, 30) for answer in harness.ask(fresh_prompt(length), 60, handed_off=handed_off)
    ]
    harness.run()
    assert [len(answer.tokens) for answer in answers] == [60] * 3
    assert harness.decode.counters.retractions


@either_way
def test_a_flush_forgets_states_and_spares_running_sequences(model, folder, handed_off):
    harness, prompt = CheckedNodes(model, folder), fresh_prompt(50)
    harness.hit(prompt, handed_off=handed_off)
    [running] = harness.ask(prompt + fresh_prompt(3), 30, handed_off=handed_off)
    while not running.tokens:
        for node in harness.nodes:
            node.turn()
    for node in harness.nodes:
        node.scheduler.flush()
    harness.run()
    assert (running.cached_tokens, len(running.tokens)) == (48, 30)
    assert [node.scheduler.pool.state_counts().cached for node in harness.nodes] == [0, 0]
    assert harness.hit(prompt, handed_off=handed_off) == 0


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 32))])
def test_a_storm_in_small_pools_changes_no_answer_and_leaks_nothing(model, folder, seed):
    rng = random.Random(seed)
    settings = {"page_size": (1, 16, 2, 4)[seed % 4], "step_tokens": rng.choice([7, 16, 40]), "kv_tokens": 192}
    harness = CheckedNodes(
        model, folder, tail_pages=rng.choice([2, 5, 24]), reserved_decode_tokens=rng.choice([0, 8]), **settings
    )
    storm(harness, rng)
