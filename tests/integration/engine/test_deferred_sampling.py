"""Penalties, logit processors, logprobs, masks and forks, on a real node."""

from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import torch

from kvrelay.engine.layers.ops import TORCH_OPS
from kvrelay.engine.sampling.deferred import DeferredSampler
from kvrelay.protocol.messages import Sibling
from kvrelay.protocol.sampling_params import (
    LogitsProcessorParams,
    OutputOptions,
    SamplingParams,
    SequenceOptions,
    token_mask,
)
from kvrelay.scheduler.step import NO_TOKEN, DeferredSample, TokenHistory
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import VOCAB, fresh_prompt, greedy, random_model, save

EVERYTHING = OutputOptions(logprobs=True, prompt_from=1, top=5, ids=[7, 0], states_from=0)
ONLY_TOKEN_4 = b"\x10" + bytes(75)  # a grammar's mask


@pytest.fixture(scope="module")
def reference():
    return random_model()


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    return save(reference, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def nodes(folder):
    return InProcessNodes(folder, step_tokens=300, reserved_decode_tokens=0)


def submit(nodes, prompt, sampling, siblings=(), **options):
    """The decode node computes the prompt itself."""
    options = SequenceOptions(len(prompt), **options) if options else None
    return nodes.submit(prompt, sampling, handed_off=False, options=options, siblings=list(siblings))


def tokens_of(nodes, prompt, sampling, **options):
    """Also finishes all that has been submitted before."""
    answer = submit(nodes, prompt, sampling, **options)
    nodes.run()
    assert not answer.refusal
    return answer.tokens


def sample_with_mask(mask, sampling, logits_params):
    """The `StepResult` for a sequence's first token, from logits that are all 0."""
    sampler = DeferredSampler(torch.zeros(1, VOCAB), torch.zeros(1, dtype=torch.int32), TORCH_OPS.sample)
    history = TokenHistory(tokens=[1, 2], output_start=2, logits_params=logits_params)
    request = DeferredSample(
        slot=0, logits_row=0, position=2, samplings=[sampling], history=history, mask=mask, outputs=None
    )
    return sampler.sample([request])()


@torch.inference_mode()
def assert_outputs_match_transformers(reference, prompt, answer, outputs):
    tokens, aux_outputs = torch.tensor(prompt + answer.tokens), answer.aux_outputs
    computed = reference(tokens[None], output_hidden_states=True)
    expected = computed.logits[0, :-1].log_softmax(1)
    rows = np.frombuffer(aux_outputs.prompt + aux_outputs.output, outputs.row)
    expected, targets = expected[(outputs.prompt_from or len(prompt)) - 1 :], tokens[-len(rows) :]
    close = {"atol": 2e-4, "rtol": 0}
    np.testing.assert_allclose(rows["own"], expected.gather(1, targets[:, None])[:, 0], **close)
    np.testing.assert_allclose(rows["top"], expected.topk(outputs.top).values, **close)
    np.testing.assert_allclose(rows["top"], expected.gather(1, torch.tensor(rows["top_ids"].copy()).long()), **close)
    np.testing.assert_allclose(rows["chosen"], expected[:, outputs.ids], **close)
    states = computed.hidden_states[-1][0, :-1][len(tokens) if outputs.states_from is None else outputs.states_from :]
    np.testing.assert_allclose(np.frombuffer(aux_outputs.states, np.float32), states.flatten(), **close)


def test_logprobs_and_states_are_those_of_transformers_in_a_mixed_batch_and_from_a_cached_prompt(nodes, reference):
    prompt, plain = fresh_prompt(601), fresh_prompt(20)
    requested = [
        EVERYTHING,
        OutputOptions(logprobs=True, prompt_from=333, top=128, states_from=500),
        OutputOptions(logprobs=True, ids=list(range(128))),
    ]
    for _ in range(2):
        answers = [submit(nodes, prompt, SamplingParams(6, 1.0, seed=n), outputs=x) for n, x in enumerate(requested)]
        assert tokens_of(nodes, plain, SamplingParams(12)) == greedy(reference, plain, 12)
        for answer, outputs in zip(answers, requested, strict=True):
            assert_outputs_match_transformers(reference, prompt, answer, outputs)
    assert [answer.cached_tokens for answer in answers] == [0, 320, 592]


def test_no_more_logits_than_a_block_exist_at_once(folder):
    nodes = InProcessNodes(folder, step_tokens=2048)
    model = nodes.decode.rank.models.model
    with patch.object(model, "compute_logits", side_effect=model.compute_logits) as compute_logits:
        tokens_of(nodes, fresh_prompt(1000), SamplingParams(0), outputs=OutputOptions(prompt_from=1))
    rows = [len(call.args[0]) for call in compute_logits.call_args_list]
    assert (max(rows), sum(rows)) == (256, 1000)


@torch.inference_mode()
def penalized_by_hand(reference, prompt, count, logits_params):
    tokens = list(prompt)
    for _ in range(count):
        logits = reference(torch.tensor([tokens])).logits[0, -1]
        for token, bias in logits_params.bias.items():
            logits[token] += bias
        for token in set(tokens):
            logits[token] *= logits_params.repetition_penalty ** (1 if logits[token] < 0 else -1)
        for token in set(output := tokens[len(prompt) :]):
            logits[token] -= logits_params.frequency_penalty * output.count(token) + logits_params.presence_penalty
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def test_logit_bias_and_penalties_affect_only_their_own_sequence(nodes, reference):
    all_params = [
        LogitsProcessorParams(bias={5: 5.0, 9: -100}),
        LogitsProcessorParams(repetition_penalty=0.5),
        LogitsProcessorParams(frequency_penalty=-1.5),
        LogitsProcessorParams(presence_penalty=-2),
        LogitsProcessorParams(bias={3: 9.0}, repetition_penalty=1.3, frequency_penalty=0.7, presence_penalty=0.4),
    ]
    prompt = fresh_prompt(40)
    answers = [submit(nodes, prompt, SamplingParams(30), logits_params=each) for each in all_params]
    plain = tokens_of(nodes, prompt, SamplingParams(30))
    for answer, logits_params in zip(answers, all_params, strict=True):
        assert plain != answer.tokens == penalized_by_hand(reference, prompt, 30, logits_params)


def test_no_stop_comes_before_min_new_tokens_unless_a_mask_allows_nothing_else(nodes):
    sampling = SamplingParams(9, stop_ids=frozenset([4]))
    eager_to_stop = LogitsProcessorParams(bias={4: 100.0}, min_new_tokens=3)
    assert tokens_of(nodes, fresh_prompt(5), sampling, logits_params=eager_to_stop).index(4) == 3
    assert sample_with_mask(None, sampling, eager_to_stop).tokens != [4]
    assert sample_with_mask(ONLY_TOKEN_4, sampling, eager_to_stop).tokens == [4]


@pytest.mark.parametrize("length", [16, 21])
def test_siblings_answer_as_they_would_alone_from_one_prefill(nodes, reference, length):
    prompt, before = fresh_prompt(length), nodes.decode.counters.prompt_tokens_computed
    rooms, forks = zip(*(nodes.room() for _ in range(3)), strict=True)
    siblings = [Sibling(room, seed) for seed, room in enumerate(rooms, 1)]
    lead = submit(nodes, prompt, SamplingParams(8, 1.0), siblings, outputs=EVERYTHING)
    nodes.run()
    assert nodes.decode.counters.prompt_tokens_computed - before == length
    for seed, choice in enumerate([lead, *forks]):
        assert choice.tokens == tokens_of(nodes, prompt, SamplingParams(8, 1.0, seed=seed))
        assert_outputs_match_transformers(reference, prompt, choice, EVERYTHING)


def test_embeddings_stand_in_for_tokens_across_chunks(nodes, reference):
    prompt = fresh_prompt(350)
    embeds = reference.get_input_embeddings().weight[prompt].detach().numpy().tobytes()
    keys = [VOCAB + token for token in prompt]
    assert tokens_of(nodes, keys, SamplingParams(5), embeds=embeds) == greedy(reference, prompt, 5)


def disallowing(ids):
    return LogitsProcessorParams(
        processor="disallowed_tokens", processor_params=msgspec.json.encode({"token_ids": ids})
    )


def test_a_processor_that_fails_ends_only_its_own_sequence(nodes, reference):
    prompt = fresh_prompt(9)
    [first] = greedy(reference, prompt, 1)
    broken = submit(nodes, prompt, SamplingParams(3), logits_params=disallowing([VOCAB]))
    assert first not in tokens_of(nodes, prompt, SamplingParams(3), logits_params=disallowing([first]))
    assert "outside the vocabulary" in broken.refusal


def test_a_processor_that_bans_all_that_a_mask_allows_is_an_error():
    result = sample_with_mask(ONLY_TOKEN_4, SamplingParams(1), disallowing([0, 4]))
    assert (result.tokens, result.errors) == ([NO_TOKEN], {0: "`custom_logit_processor` has left no token to sample"})


def allowing(ids, **others):
    return LogitsProcessorParams(allowed_mask=token_mask(ids, VOCAB).tobytes(), **others)


def test_no_bias_or_temperature_outweighs_a_ban(nodes):
    bans = allowing([3, 4, 5], bad_words=[[4], [3, 3], [5, 5, 5]], bias={4: 100.0, 9: 100.0})
    for temperature in 0, 1, 1e9:
        answer = tokens_of(nodes, [3, 5, 5], SamplingParams(40, temperature, top_k=50), logits_params=bans)
        spelled = "".join(map(str, answer))
        assert (set(answer), "33" in spelled, "555" in spelled) == ({3, 5}, False, False)


def test_a_bad_word_that_began_in_the_prompt_may_be_finished(nodes):
    assert tokens_of(nodes, [3], SamplingParams(1), logits_params=allowing([5], bad_words=[[3, 5]])) == [5]


@pytest.mark.parametrize("handed_off", [False, True])
def test_bans_that_leave_no_token_end_only_their_own_sequence(nodes, reference, handed_off):
    def start(params):
        sampling = SamplingParams(5, stop_ids=frozenset([7]))
        return nodes.submit([1, 2], sampling, handed_off, options=SequenceOptions(2, logits_params=params))

    at_once, later = start(allowing([4], bad_words=[[4]])), start(allowing([4], bad_words=[[4, 4, 4]]))
    too_short = start(allowing([7], min_new_tokens=1))
    assert tokens_of(nodes, [1, 2], SamplingParams(5)) == greedy(reference, [1, 2], 5)
    assert "`allowed_token_ids` and `bad_words` leave no token to sample after 0 tokens" in at_once.refusal
    assert (later.tokens, "after 2 tokens" in later.refusal) == ([4, 4], True)
    assert "`allowed_token_ids` and `min_tokens` leave no token" in too_short.refusal


def test_a_ban_wins_over_a_grammar():
    assert sample_with_mask(ONLY_TOKEN_4, SamplingParams(1), allowing([3, 4])).tokens == [4]
    [error] = sample_with_mask(ONLY_TOKEN_4, SamplingParams(1), LogitsProcessorParams(bad_words=[[4]])).errors.values()
    assert error.startswith("`bad_words` and the grammar leave no token")


def test_a_node_refuses_bans_for_another_vocabulary(nodes):
    params = LogitsProcessorParams(bad_words=[[1, VOCAB]]), LogitsProcessorParams(allowed_mask=b"\1")
    answers = [submit(nodes, [1], SamplingParams(1), logits_params=each) for each in params]
    nodes.run()
    assert all("vocabulary" in answer.refusal for answer in answers)


def test_in_bfloat16_deferred_sampling_gives_the_token_that_a_step_samples(folder):
    nodes, prompt = InProcessNodes(folder, dtype="bfloat16"), fresh_prompt(10)
    sampling = SamplingParams(40, temperature=0.9, top_p=0.9, top_k=50, min_p=0.02)
    deferred = tokens_of(nodes, prompt, sampling, outputs=OutputOptions(logprobs=True))
    assert deferred == tokens_of(nodes, prompt, sampling)
