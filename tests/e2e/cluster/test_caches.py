"""Sliding windows, MLA, a draft model's KV and SSM states on the network backends, with sequences that keep moving."""

import pytest

from tests.support.cluster import cluster
from tests.support.families import DEEPSEEK_V3, GRANITE_HYBRID, random_hybrid
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy, random_model, save

pytestmark = pytest.mark.long


@pytest.mark.parametrize("transfer", ["mooncake", "nixl"])
@pytest.mark.parametrize("kind", ["window-with-an-mla-draft", "recurrent"])
def test_answers_equal_transformers(kind, transfer, tmp_path):
    model = random_hybrid(**GRANITE_HYBRID) if kind == "recurrent" else random_model("mistral", sliding_window=24)
    flags = {} if kind == "recurrent" else {"draft_model": save(random_model(**DEEPSEEK_V3), tmp_path / "draft")}
    flags |= {"transfer": transfer, "decode": 2, "faults": "move_after=7", "kv_checksum": True, "step_tokens": 40}
    prompts = [fresh_prompt(length) for length in (1, 16, 100)]
    with private_network(), cluster(save(model, tmp_path / "model"), **flags) as client:
        assert client.generate_at_once(prompts, 30) == [greedy(model, prompt, 30) for prompt in prompts]
        assert client.call("/cluster")[1]["moves"] >= 3 * len(prompts)
        assert client.total("prompt_tokens_computed") == client.nodes()["prefill-0"]["prompt_tokens_computed"]
        client.assert_clean()
