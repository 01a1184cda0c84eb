"""Logits or hidden states that are not finite fail their own sequence, and no other."""

from contextlib import nullcontext

import pytest
import torch

from kvrelay.protocol.messages import Sibling
from kvrelay.protocol.sampling_params import LogitsProcessorParams, OutputOptions, SamplingParams, SequenceOptions
from kvrelay.scheduler.step import NON_FINITE
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, random_model, save

PROMPT = fresh_prompt(20, seed=1)


def poisoned(folder, family="llama", **settings):
    """Nodes on which the third token of the answer to `PROMPT` has come to be embedded as NaN."""
    model = random_model(family)
    answer = greedy(model, PROMPT, 3)
    assert answer[2] not in PROMPT + answer[:2]
    harness = InProcessNodes(save(model, folder), **settings)
    for node in harness.nodes:
        with torch.inference_mode():
            node.rank.models.model.embedding[answer[2]] = torch.nan
    return harness, model, answer


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return poisoned(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("handed_off", [True, False])
@pytest.mark.parametrize(
    ("sampling", "logits_params", "outputs"),
    [
        (SamplingParams(5), None, None),
        (SamplingParams(5, temperature=1.0, top_p=0.5), None, None),
        (SamplingParams(5), LogitsProcessorParams(repetition_penalty=1.2), OutputOptions(logprobs=True, top=2)),
        (
            SamplingParams(5),
            LogitsProcessorParams(processor="disallowed_tokens", processor_params=b'{"token_ids": [1]}'),
            None,
        ),
        (SamplingParams(0), None, OutputOptions(prompt_from=1)),
        (SamplingParams(0), None, OutputOptions(states_from=0, states="summed")),
    ],
    ids=["greedy", "sampled", "logprobs", "processor", "scored", "embedded"],
)
def test_a_prompt_fails_alone(llama, sampling, logits_params, outputs, handed_off):
    harness, _, answer = llama
    prompt = [*fresh_prompt(50), answer[2], *fresh_prompt(50)]
    options = SequenceOptions(len(prompt), logits_params, outputs=outputs) if logits_params or outputs else None
    failed = harness.submit(prompt, sampling, handed_off and sampling.max_new_tokens, options=options)
    [beside] = harness.generate([PROMPT], 3)
    assert (NON_FINITE in failed.refusal, failed.tokens, beside.tokens) == (True, [], answer)


def test_samples_of_one_prompt_fail_together(llama):
    harness, _, answer = llama
    room, sibling = harness.room()
    lead = harness.submit([answer[2]], SamplingParams(5), siblings=[Sibling(room, 1)])
    harness.run()
    assert (NON_FINITE in lead.refusal, lead.tokens, sibling.tokens) == (True, [], [])


@pytest.mark.parametrize(
    ("family", "settings", "device"),
    [
        ("llama", {}, nullcontext),
        ("llama", {"draft_lookup": True}, nullcontext),
        pytest.param("llama", {"max_sequences": 2}, as_on_a_gpu, marks=pytest.mark.long),
        pytest.param("llama", {}, nullcontext, marks=pytest.mark.gpu),
        pytest.param("mixtral", {}, nullcontext, marks=pytest.mark.gpu),
    ],
)
def test_an_answer_ends_at_its_last_good_token_and_the_node_serves_on(family, settings, device, tmp_path):
    with device():
        harness, _, answer = poisoned(tmp_path, family, **settings)
        failed = harness.submit(PROMPT, SamplingParams(9))
        harness.run()
        assert (failed.tokens, failed.refusal) == (answer, NON_FINITE)
        assert harness.generate([PROMPT], 3)[0].tokens == answer
