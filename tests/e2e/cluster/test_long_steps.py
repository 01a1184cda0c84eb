"""A node whose steps take longer than `--silence-seconds` is not given up."""

import json

import pytest

from tests.support.cluster import cluster
from tests.support.models import fresh_prompt

# A step is over 1,000 launches, which fills CUDA's queue. Its many heads make the last steps take 3 to 5 s on an H100.
DEEP = {
    "model_type": "llama",
    "num_hidden_layers": 160,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 65536,
}


@pytest.mark.gpu
@pytest.mark.parametrize("prefill", [0, 1], ids=["colocated", "split"])
def test_a_deep_model_answers_probes_while_its_launch_queue_is_full(prefill, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEP))
    model = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16"}
    sizes = {"kv_tokens": 65536, "step_tokens": 16384, "max_sequences": 2}
    with cluster(tmp_path, prefill=prefill, silence_seconds=2, **model, **sizes) as client:
        result = client.generate(fresh_prompt(65000), 4)
        print(result["meta_info"]["timings"])
        assert (len(result["output_ids"]), result["meta_info"]["timings"]["attempts"]) == (4, 1)
        assert "stopped answering" not in client.up.output()
        client.assert_clean()
