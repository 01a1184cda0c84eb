"""A prefill node fetches a conversation's KV from a real decode node. Every answer is scored by `transformers`."""

import pytest

from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Flush
from kvrelay.transfer.layout import SLOT_BYTES
from tests.support.checked_nodes import CheckedNodes
from tests.support.draft_heads import Eagle3
from tests.support.families import (
    DEEPSEEK_V3,
    GEMMA_FAMILIES,
    GRANITE_HYBRID,
    random_deepseek,
    random_gemma,
    random_hybrid,
)
from tests.support.models import fresh_prompt, random_model, save

ANSWER, REPLY = 33, 15  # tokens; all of an answer but its last token fills whole pages
MODELS = {
    "plain": random_model,
    "window": lambda: random_gemma(**GEMMA_FAMILIES["gemma3"]),
    "recurrent": lambda: random_hybrid(**GRANITE_HYBRID),
    "mla": lambda: random_deepseek(**DEEPSEEK_V3),
}


def converse(harness, prompt, **options):
    """One turn. Returns the next one's prompt."""
    [answer] = harness.ask(prompt, ANSWER, **options)
    harness.run()
    return prompt + answer.tokens + fresh_prompt(REPLY)


def assert_nothing_is_computed_twice(harness):
    prompt, counters = converse(harness, fresh_prompt(48)), harness.prefill.counters
    prompt = converse(harness, prompt)
    harness.prefill.inbox.append(Received("router", Flush()))  # as if the turn went to another prefill node
    converse(harness, prompt)
    assert (counters.prompt_tokens_computed, counters.fetched_tokens) == (48 + 2 * (1 + REPLY), 32 + 128)
    assert harness.decode.counters.prompt_tokens_computed == counters.failed_fetches == 0
    assert counters.kv_bytes_fetched == harness.decode.counters.kv_bytes_sent_back > 0


@pytest.mark.parametrize("kind", ["plain", "window", "recurrent", pytest.param("mla", marks=pytest.mark.long)])
def test_no_kv_is_computed_twice(kind, tmp_path):
    model = MODELS[kind]()
    assert_nothing_is_computed_twice(CheckedNodes(model, save(model, tmp_path)))


@pytest.mark.parametrize("drafter", ["head", pytest.param("model", marks=pytest.mark.long)])
def test_a_drafts_kv_is_fetched_with_the_targets(drafter, tmp_path):
    model = random_model(num_hidden_layers=3)
    folder, head = save(model, tmp_path), Eagle3(model)
    flags = head.save(folder / "head", head.config("authors")) if drafter == "head" else {"draft_model": str(folder)}
    harness = CheckedNodes(model, folder, draft_tokens=3, draft_fixed=True, **flags)
    assert_nothing_is_computed_twice(harness)
    assert harness.prefill.counters.kv_bytes_fetched == (2 + 8) * harness.prefill.record.page_bytes[0]
    assert harness.decode.counters.spec_stats.made


def test_a_recurrent_state_is_fetched_alone_if_the_prefill_node_has_all_other_pages(tmp_path):
    model = MODELS["recurrent"]()
    harness = CheckedNodes(model, save(model, tmp_path))
    prompt, prefill = converse(harness, fresh_prompt(48), handed_off=False), harness.prefill
    converse(harness, prompt)
    prefill.scheduler.pool.state_pools[0].flush()
    before = prefill.counters.kv_bytes_fetched
    assert harness.hit(prompt[:80] + fresh_prompt(5)) == 80
    assert prefill.counters.kv_bytes_fetched - before == prefill.record.page_bytes[1]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = random_model()
    return model, save(model, tmp_path_factory.mktemp("plain"))


def test_a_prefix_that_the_decode_node_has_only_in_host_memory_is_fetched_too(plain):
    harness = CheckedNodes(*plain, kv_tokens=256, reserved_decode_tokens=0, host_cache_tokens=1024)
    prompt = converse(harness, fresh_prompt(48), handed_off=False)
    harness.hit(fresh_prompt(250), handed_off=False)
    assert (harness.hit(prompt), harness.decode.counters.host_hit_tokens) == (80, 80)
    assert harness.decode.counters.cache_query_tokens == 48 + 250 + len(prompt)


def test_only_tokens_before_the_first_wanted_logprob_are_fetched(plain):
    harness = CheckedNodes(*plain)
    prompt = converse(harness, fresh_prompt(48), handed_off=False)
    assert harness.hit(prompt, prompt_from=40) == harness.prefill.counters.fetched_tokens == 32


@pytest.mark.parametrize("check", ["link test", "checksum"])
def test_pages_that_arrive_garbled_are_computed_and_never_used(plain, check, monkeypatch, caplog):
    harness = CheckedNodes(*plain)
    prompt = converse(harness, fresh_prompt(48))
    if check == "checksum":
        prompt = converse(harness, prompt)  # the link has now passed its test
    pool = harness.prefill.rank.resources.memory.stores[0].pages.untyped_storage()

    def garble(ranges, write=harness.backend.write):
        write(ranges)
        if ranges[0, 2] != SLOT_BYTES and 0 <= ranges[0, 1] - pool.data_ptr() < pool.nbytes():
            harness.backend._at(int(ranges[0, 1]), 4).bitwise_not_()

    monkeypatch.setattr(harness.backend, "write", garble)
    converse(harness, prompt)
    assert harness.prefill.counters.failed_fetches == 1
    assert ("test pattern" if check == "link test" else "checksum") in caplog.text
