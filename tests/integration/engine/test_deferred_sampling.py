"""Penalties, logprobs, masks and forks, through the real scheduler and executor, with two launches in flight."""

from collections import deque

import msgspec
import numpy as np
import pytest
import torch

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.messages import Sibling
from kvrelay.protocol.sampling_params import LogitsProcessorParams, OutputOptions, SamplingParams, SequenceOptions
from kvrelay.scheduler.limits import SchedulerLimits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from tests.support.engine import executor_for, load
from tests.support.models import VOCAB, fresh_prompt, greedy, random_model, save

EVERYTHING = OutputOptions(logprobs=True, prompt_from=1, top=5, ids=[7, 0], states_from=0)


class Engine:
    def __init__(self, folder, dtype):
        model, memory, sizes = load(folder, dtype=dtype, max_sequences=8, step_tokens=300, kv_tokens=2048)
        limits = SchedulerLimits(VOCAB, 2048, 300, 0, model.config.hidden_size)
        self.runner = executor_for(model, memory, sizes)
        self.scheduler = Scheduler(PagePool(sizes.pages, sizes.page_size, 8), limits)

    def add(self, prompt, sampling, siblings=(), mask=None, **options):
        options = SequenceOptions(len(prompt), **options) if options else None
        sequence = Sequence(1, "", list(prompt), sampling, 0, options=options, siblings=list(siblings), mask=mask)
        self.scheduler.enqueue(sequence)
        return sequence

    def run(self):
        scheduler, in_flight = self.scheduler, deque()
        while scheduler.waiting or scheduler.running or in_flight:
            if len(in_flight) < 2:
                if inter_step_ops := scheduler.plan_inter_step_ops():
                    in_flight.append(self.runner.do(inter_step_ops))
                if plan := scheduler.plan():
                    in_flight.append(self.runner.launch(plan))
                    continue
            scheduler.process_result(in_flight.popleft().result())
        assert scheduler.pool.counts().held == 0

    def answer(self, prompt, sampling, **options):
        sequence = self.add(prompt, sampling, **options)
        self.run()
        return sequence.tokens[len(prompt) :]


@pytest.fixture(scope="module")
def reference():
    return random_model()


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    return save(reference, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(folder, "float32")


@torch.inference_mode()
def assert_outputs_match_transformers(reference, sequence):
    tokens, wanted, aux_outputs = torch.tensor(sequence.tokens), sequence.options.wanted, sequence.aux_outputs
    computed = reference(tokens[None], output_hidden_states=True)
    expected = computed.logits[0, :-1].log_softmax(1)
    rows = np.frombuffer(aux_outputs.prompt + aux_outputs.output, wanted.row)
    expected, targets = expected[(wanted.prompt_from or sequence.prompt_length) - 1 :], tokens[-len(rows) :]
    close = {"atol": 2e-4, "rtol": 0}
    np.testing.assert_allclose(rows["own"], expected.gather(1, targets[:, None])[:, 0], **close)
    np.testing.assert_allclose(rows["top"], expected.topk(wanted.top).values, **close)
    np.testing.assert_allclose(rows["top"], expected.gather(1, torch.tensor(rows["top_ids"].copy()).long()), **close)
    np.testing.assert_allclose(rows["chosen"], expected[:, wanted.ids], **close)
    states = computed.hidden_states[-1][0, :-1][len(tokens) if wanted.states_from is None else wanted.states_from :]
    np.testing.assert_allclose(np.frombuffer(aux_outputs.states, np.float32), states.flatten(), **close)


def test_logprobs_and_states_are_those_of_transformers_in_a_mixed_batch_and_from_a_cached_prompt(engine, reference):
    prompt, plain = fresh_prompt(601), fresh_prompt(20)
    requested = [
        EVERYTHING,
        OutputOptions(True, 333, top=128, states_from=500),
        OutputOptions(True, ids=list(range(128))),
    ]
    for _ in range(2):
        sequences = [
            engine.add(prompt, SamplingParams(6, 1.0, seed=n), wanted=each) for n, each in enumerate(requested)
        ]
        assert engine.answer(plain, SamplingParams(12)) == greedy(reference, plain, 12)
        for sequence in sequences:
            assert_outputs_match_transformers(reference, sequence)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 320, 592]


def test_no_more_logits_than_a_block_exist_at_once(folder):
    model, memory, sizes = load(folder, dtype="float32")
    engine, head, rows = Engine(folder, "float32"), model.head, []
    engine.scheduler.limits, engine.runner = (
        SchedulerLimits(VOCAB, 2048, 2048, 0, 64),
        executor_for(model, memory, sizes),
    )
    model.head = lambda states: (rows.append(len(states)), head(states))[1]
    engine.answer(fresh_prompt(1000), SamplingParams(0), wanted=OutputOptions(prompt_from=1))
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


def test_logit_bias_and_penalties_affect_only_their_own_sequence(engine, reference):
    all_params = [
        LogitsProcessorParams({5: 5.0, 9: -100}),
        LogitsProcessorParams(repetition_penalty=0.5),
        LogitsProcessorParams(frequency_penalty=-1.5),
    ]
    all_params += [LogitsProcessorParams(presence_penalty=-2), LogitsProcessorParams({3: 9.0}, 1.3, 0.7, 0.4)]
    prompt = fresh_prompt(40)
    sequences = [engine.add(prompt, SamplingParams(30), logits_params=each) for each in all_params]
    plain = engine.answer(prompt, SamplingParams(30))
    for sequence, logits_params in zip(sequences, all_params, strict=True):
        assert plain != sequence.tokens[40:] == penalized_by_hand(reference, prompt, 30, logits_params)


def test_no_stop_comes_before_min_new_tokens_unless_a_mask_allows_nothing_else(engine):
    sampling, eager = SamplingParams(9, stop_ids=frozenset([4])), LogitsProcessorParams({4: 100.0}, min_new_tokens=3)
    assert engine.answer(fresh_prompt(5), sampling, logits_params=eager).index(4) == 3
    assert engine.answer(fresh_prompt(5), sampling, logits_params=eager, mask=b"\x10" + bytes(75)) == [4]


@pytest.mark.parametrize("length", [16, 21])
def test_siblings_answer_as_they_would_alone_from_one_prefill(engine, reference, length):
    prompt, before = fresh_prompt(length), engine.scheduler.counters.prompt_tokens_computed
    lead = engine.add(prompt, SamplingParams(8, 1.0), [Sibling(seed, seed) for seed in (1, 2, 3)], wanted=EVERYTHING)
    engine.run()
    assert engine.scheduler.counters.prompt_tokens_computed - before == length
    for seed, choice in enumerate([lead, *lead.forks]):
        assert choice.tokens[length:] == engine.answer(prompt, SamplingParams(8, 1.0, seed=seed))
        assert_outputs_match_transformers(reference, choice)


def test_embeddings_stand_in_for_tokens_across_chunks(engine, reference):
    prompt = fresh_prompt(350)
    embeds = reference.get_input_embeddings().weight[prompt].detach().numpy().tobytes()
    keys = [VOCAB + token for token in prompt]
    assert engine.answer(keys, SamplingParams(5), embeds=embeds) == greedy(reference, prompt, 5)


def test_a_processor_that_fails_ends_only_its_own_sequence(engine, reference):
    prompt = fresh_prompt(9)
    first = greedy(reference, prompt, 1)
    good, bad = (
        LogitsProcessorParams(processor="disallowed_tokens", processor_params=msgspec.json.encode({"token_ids": ids}))
        for ids in (first, [VOCAB])
    )
    broken = engine.add(prompt, SamplingParams(3), logits_params=bad)
    assert first[0] not in engine.answer(prompt, SamplingParams(3), logits_params=good)
    assert "outside the vocabulary" in broken.error


def test_a_processor_that_bans_all_that_a_mask_allows_is_an_error(engine):
    logits_params = LogitsProcessorParams(processor="disallowed_tokens", processor_params=b'{"token_ids": [0, 4]}')
    sequence = engine.add([1, 2], SamplingParams(1), logits_params=logits_params, mask=b"\x10" + bytes(75))
    engine.run()
    assert (sequence.tokens, sequence.error) == ([1, 2], "`custom_logit_processor` has left no token to sample")


def test_in_bfloat16_deferred_sampling_gives_the_token_that_a_step_samples(folder):
    engine, prompt, sampling = (
        Engine(folder, "bfloat16"),
        fresh_prompt(10),
        SamplingParams(40, 0.9, 0.9, 50, min_p=0.02),
    )
    assert engine.answer(prompt, sampling, wanted=OutputOptions(logprobs=True)) == engine.answer(prompt, sampling)
