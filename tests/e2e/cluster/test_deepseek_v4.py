"""DeepSeek-V4's window, entries and pending tokens between real nodes of unequal sizes."""

import pytest

from tests.support.cluster import cluster
from tests.support.deepseek_v4 import random_deepseek_v4
from tests.support.models import fresh_prompt, greedy, save


@pytest.mark.long
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 4)])  # four ranks are two for each group of heads
def test_answers_equal_transformers(prefill_tp, decode_tp, tmp_path):
    model, prompts = random_deepseek_v4(), [fresh_prompt(length) for length in (1, 31, 122)]
    flags = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "tp_backend": "gloo"}
    with cluster(save(model, tmp_path), step_tokens=45, kv_checksum=True, **flags) as client:
        expected = [greedy(model, prompt, 12) for prompt in prompts]
        assert client.generate_at_once(prompts, 12) == expected
        choices = client.generate(prompts[2], 12, n=2)
        assert [each["output_ids"] for each in choices] == [expected[2]] * 2
        assert {each["meta_info"]["cached_tokens"] for each in choices} == {112}
        client.assert_clean()
        client.assert_no_fallback()
