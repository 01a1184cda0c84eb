"""A real node with an ITL target answers as `transformers` does, however its prompts are divided."""

from unittest.mock import patch

import pytest

from kvrelay.protocol.sampling_params import OutputOptions, SamplingParams, SequenceOptions
from tests.support.engine import errors, four_layers_of_the_8b, logits_by_step, reference_logits
from tests.support.families import GRANITE_HYBRID, random_hybrid
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, random_model, save


@pytest.mark.parametrize(
    "kind", ["dense", *(pytest.param(each, marks=pytest.mark.long) for each in ("recurrent", "speculating"))]
)
def test_prompts_are_cut_beside_a_stream_and_no_answer_changes(kind, tmp_path):
    model = random_hybrid(**GRANITE_HYBRID) if kind == "recurrent" else random_model()
    flags = {"draft_model": str(tmp_path)} if kind == "speculating" else {}
    harness = InProcessNodes(save(model, tmp_path), target_itl=1, step_tokens=128, **flags)
    prompts, new_tokens = [fresh_prompt(length) for length in (5, 300, 150)], [40, 4, 4]
    deferred = SequenceOptions(5, outputs=OutputOptions(logprobs=True))
    answers = [
        harness.submit(prompt, SamplingParams(count), handed_off=False, options=options)
        for prompt, count, options in zip(prompts, new_tokens, [deferred, None, None], strict=True)
    ]
    harness.run()
    assert [answer.tokens for answer in answers] == [*map(greedy, [model] * 3, prompts, new_tokens)]
    counters = harness.decode.counters
    assert (counters.prompt_tokens_computed, counters.kv_bytes_received) == (455, 0)
    assert counters.chunks_cut and harness.decode.scheduler.itl_target.model.steps


def test_a_prompt_is_spread_beside_streams_and_no_answer_changes(tmp_path):
    model = random_model()
    harness = InProcessNodes(save(model, tmp_path), spread_steps=4, step_tokens=512)
    scheduler = harness.decode.scheduler
    prompts, new_tokens = [fresh_prompt(length) for length in (5, 7, 300)], [12, 12, 2]
    answers = [harness.submit(prompt, SamplingParams(12), handed_off=False) for prompt in prompts[:2]]
    while len(answers[1].tokens) < 6:
        harness.decode.turn()
    with patch.object(scheduler, "note_step", wraps=scheduler.note_step) as noted:
        answers.append(harness.submit(prompts[2], SamplingParams(2), handed_off=False))
        harness.run()
    assert [answer.tokens for answer in answers] == [*map(greedy, [model] * 3, prompts, new_tokens)]
    assert [len(span.tokens) for call in noted.mock_calls for span in call.args[0] if len(span.tokens) > 1] == [254, 46]


@pytest.mark.gpu
def test_bfloat16_in_a_shared_node_s_graphs_is_close_to_float32(tmp_path):
    model, sequences = four_layers_of_the_8b("llama", tmp_path), [fresh_prompt(2110), fresh_prompt(3700)]
    chunks = [(0, 30), (30, 530), (530, 1200), (1200, 2700), (2700, 3700)]
    steps = [[(0, 0, 2100)], *([(0, 2100 + n, 2101 + n), (1, *chunk)] for n, chunk in enumerate(chunks))]
    ours = logits_by_step(tmp_path, "bfloat16", sequences, steps, target_itl=20)
    assert errors(ours, reference_logits(model.float(), sequences, steps)).max() <= 0.04
