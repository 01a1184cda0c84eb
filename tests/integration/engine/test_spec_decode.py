"""Speculative decoding changes how many steps an answer takes, and nothing else."""

from unittest.mock import patch

import msgspec
import pytest

from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.messages import Sibling
from kvrelay.protocol.sampling_params import (
    Grammar,
    LogitsProcessorParams,
    OutputOptions,
    SamplingParams,
    SequenceOptions,
)
from tests.support.families import random_generic
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import blurred, fresh_prompt, greedy, random_model, save


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(folder):
    return InProcessNodes(folder)


@pytest.fixture(scope="module")
def drafting(model, folder, tmp_path_factory):
    return InProcessNodes(
        folder, draft_model=str(save(blurred(model), tmp_path_factory.mktemp("draft"))), draft_batch=4, draft_fixed=True
    )


def test_a_draft_of_another_shape_has_its_kv_sent_too(model, folder, plain, tmp_path):
    draft = random_model(seed=1, num_hidden_layers=3, hidden_size=32, num_attention_heads=2, num_key_value_heads=1)
    harness = assert_equals_transformers(model, folder, draft_model=str(save(draft, tmp_path)))
    assert harness.decode.record.page_bytes[0] - plain.decode.record.page_bytes[0] == 16 * 3 * 2 * 16 * 4
    assert "model" in harness.decode.record.incompatibility(plain.prefill.record)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    "options", [None, {"logits_params": LogitsProcessorParams(bias={7: 1e-9})}], ids=["sampled", "deferred"]
)
def test_a_model_that_drafts_for_itself_is_always_right(folder, temperature, options):
    """The draft model must sample with the same noise, and have its KV after a hand-off or a cache hit."""
    harness, prompt = InProcessNodes(folder, draft_model=str(folder)), fresh_prompt(50)
    for handed_off in (True, False):
        answer = harness.submit(
            prompt,
            SamplingParams(41, temperature, seed=5),
            handed_off,
            options=options and SequenceOptions(50, **options),
        )
        harness.run()
        assert msgspec.structs.astuple(answer.spec_stats) == (8, 32, 32)
        prompt = prompt + answer.tokens[:-1]
        prompt = prompt[:50] if options else prompt


@pytest.mark.parametrize("streams", [1, 3, 7])
def test_answers_with_sampling_penalties_logprobs_and_forks_are_unchanged(plain, drafting, streams):
    kinds = [
        {"outputs": OutputOptions(logprobs=True)},
        {},
        {"logits_params": LogitsProcessorParams(repetition_penalty=1.3)},
    ]
    prompts, both = [fresh_prompt(10 + 9 * n) for n in range(streams)], []
    for harness in (plain, drafting):
        room, sibling = harness.room()
        answers = [sibling]
        for n, prompt in enumerate(prompts):
            fields = {
                "options": SequenceOptions(len(prompt), **kinds[n % 3]),
                "siblings": [] if n else [Sibling(room, 99)],
            }
            answers.append(harness.submit(prompt, SamplingParams(30 + 5 * n, 0.7, 0.9, seed=n), **fields))
        harness.run()
        both.append([(answer.tokens, len(answer.aux_outputs.output)) for answer in answers])
    assert both[0] == both[1]
    assert 0 < answers[-1].spec_stats.accepted < answers[-1].spec_stats.made


@pytest.mark.parametrize(
    "options",
    [
        {"grammar": Grammar("start: /[^e]{400}/", "regex")},
        {"logits_params": LogitsProcessorParams(frequency_penalty=0.5, presence_penalty=0.2, bad_words=[[5], [7, 7]])},
    ],
    ids=["grammar", "penalties"],
)
def test_a_draft_is_sampled_in_one_launch_beside_another_stream(plain, drafting, options):
    """At this temperature the noise decides, and most draft tokens are right."""
    prompt, both = fresh_prompt(20), []
    for harness in (plain, drafting):
        executor = harness.decode.rank.resources.serving.executor
        answer = harness.submit(prompt, SamplingParams(60, 20.0, seed=3), options=SequenceOptions(20, **options))
        with patch.object(executor, "launch_inter_step_ops", wraps=executor.launch_inter_step_ops) as launch:
            harness.generate([prompt[:9]], 30)
        both.append(answer.tokens)
    assert both[0] == both[1] and len(both[0]) == 60
    assert 0 < answer.spec_stats.accepted < answer.spec_stats.made and answer.spec_stats.accept_length > 2
    assert sum(bool(call.args[0].samples) for call in launch.call_args_list) <= answer.spec_stats.steps + 1


def test_a_custom_logit_processor_gets_no_draft_tokens(drafting):
    params = LogitsProcessorParams(processor="disallowed_tokens", processor_params=b'{"token_ids": [1]}')
    [answer] = drafting.generate([fresh_prompt(9)], 8, options=SequenceOptions(9, params))
    assert not answer.spec_stats.made


@pytest.mark.parametrize("end", range(1, 8))
def test_an_answer_ends_in_the_middle_of_accepted_draft_tokens(model, drafting, end):
    prompt = fresh_prompt(20)
    whole = greedy(model, prompt, 12)
    stopped = drafting.submit(prompt, SamplingParams(12, stop_ids=frozenset([whole[end]])))
    cut = drafting.submit(prompt, SamplingParams(end))
    drafting.run()
    assert (stopped.tokens, stopped.finish) == (whole[: whole.index(whole[end]) + 1], "stop")
    assert (cut.tokens, cut.finish) == (whole[:end], "length")


def test_the_lookup_drafts_from_an_earlier_request_until_a_flush(model, folder):
    harness, prompt = InProcessNodes(folder, draft_lookup=True), fresh_prompt(20)

    def accepted(salt):
        [answer] = harness.generate([prompt], 60, options=SequenceOptions(20, salt=salt))
        assert answer.tokens == expected
        return answer.spec_stats.accepted

    expected = greedy(model, prompt, 60)
    first, other_salt, again = accepted("a"), accepted("b"), accepted("a")
    harness.decode.scheduler.flush()
    assert max(first, other_salt, accepted("a")) < 5 and again > 25


def test_the_lookup_drafts_what_has_come_before(tmp_path):
    model = random_model(tie_word_embeddings=True, initializer_range=0.05)  # it soon repeats itself
    harness = assert_equals_transformers(model, save(model, tmp_path), draft_lookup=True)
    assert harness.decode.counters.spec_stats.accept_length > 2


def test_drafting_works_with_a_sliding_window_and_a_full_pool(folder, tmp_path):
    model = random_model("mistral", sliding_window=24)
    harness = InProcessNodes(save(model, tmp_path), draft_model=str(folder), kv_tokens=192, reserved_decode_tokens=0)
    prompts = [fresh_prompt(20) for _ in range(4)]
    assert [each.tokens for each in harness.generate(prompts, 90)] == [greedy(model, each, 90) for each in prompts]
    assert harness.decode.counters.retractions


def test_the_host_tier_keeps_the_drafts_kv(folder):
    harness = InProcessNodes(
        folder, draft_model=str(folder), kv_tokens=128, host_cache_tokens=1024, reserved_decode_tokens=0
    )
    prompt = fresh_prompt(97)
    for each in (prompt, fresh_prompt(100), prompt):
        [answer] = harness.generate([each], 11, handed_off=False)
    assert (harness.decode.counters.host_hit_tokens > 0, answer.spec_stats.accept_rate) == (True, 1)


@pytest.mark.parametrize(
    ("draft", "settings", "complaint"),
    [
        ({"vocab_size": 700}, {}, "same tokenizer"),
        ({}, {"draft_lookup": True}, "not both"),
        ({"family": "qwen2"}, {"kv_dtype": "fp8"}, "not for qwen2"),
    ],
)
def test_a_draft_that_cannot_work_is_refused(folder, tmp_path, draft, settings, complaint):
    with pytest.raises(StartupError, match=complaint):
        InProcessNodes(folder, draft_model=str(save(random_model(**draft), tmp_path)), **settings)


def test_a_draft_is_never_asked_for_a_position_that_it_lacks(model, folder, tmp_path):
    draft, prompt = str(save(random_generic("gpt2", max_position_embeddings=32), tmp_path)), fresh_prompt(22)
    with pytest.raises(StartupError, match="give --max-model-len 32"):
        InProcessNodes(folder, draft_model=draft)
    [answer] = InProcessNodes(folder, draft_model=draft, max_model_len=32).generate([prompt], 10)
    assert answer.tokens == greedy(model, prompt, 10)
