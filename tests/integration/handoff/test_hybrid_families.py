"""The newer hybrid families through preemption and the host cache. `test_recurrent_states.py` has the details."""

import pytest
from transformers import CONFIG_MAPPING

from tests.support.families import NEMOTRON_3, QWEN3_5_MOE, QWEN3_NEXT, QWEN4_NGRAMS, random_hybrid
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, save

pytestmark = pytest.mark.long


@pytest.fixture(params=[QWEN3_5_MOE, QWEN3_NEXT, QWEN4_NGRAMS, NEMOTRON_3], ids=lambda options: options["family"])
def model(request):
    if request.param["family"] not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    return random_hybrid(**request.param)


def test_preempted_sequences_go_on_as_if_nothing_had_happened(model, tmp_path):
    harness = InProcessNodes(save(model, tmp_path), kv_tokens=160, tail_pages=30, reserved_decode_tokens=0)
    prompts = [fresh_prompt(length) for length in (5, 16, 30)]
    assert [answer.tokens for answer in harness.generate(prompts, 60)] == [greedy(model, each, 60) for each in prompts]
    assert harness.decode.counters.retractions


def test_an_evicted_prompt_comes_back_from_host_memory(model, tmp_path):
    harness = InProcessNodes(save(model, tmp_path), kv_tokens=128, host_cache_tokens=1024, reserved_decode_tokens=0)
    for each in (prompt := fresh_prompt(97)), fresh_prompt(100), prompt:
        [answer] = harness.generate([each], 6)
    assert answer.tokens == greedy(model, prompt, 6)
    assert harness.prefill.counters.host_hit_tokens
