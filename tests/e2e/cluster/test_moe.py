"""Models with experts on real clusters."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS
from tests.support.cluster import cluster
from tests.support.models import fresh_prompt, greedy, random_model, save

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), pytest.param(2, 1, marks=pytest.mark.long)])
def test_answers_equal_transformers_and_every_nodes_tokens_are_counted_once(prefill_tp, decode_tp, tmp_path):
    model, prompts = random_model("mixtral", intermediate_size=45), [fresh_prompt(length) for length in (1, 17, 100)]
    model.set_experts_implementation("eager")  # the grouped GEMM takes no odd widths
    with cluster(save(model, tmp_path), prefill_tp=prefill_tp, decode_tp=decode_tp, tp_backend="gloo") as client:
        with client.open(EXPERT_RECORD_PATHS["start"], b"") as reply:
            assert reply.read() == b"Recording started. Nodes: 2.\n"
        assert client.generate_at_once(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]
        with client.open(EXPERT_RECORD_PATHS["stop"]) as reply:
            assert reply.read() == b"Recording stopped. Nodes: 2.\n"
        nodes = client.call(EXPERT_RECORD_PATHS["dump"])[1]["nodes"]
        counted = [(node["id"], node["role"], sum(node["layers"][0]["tokens"])) for node in nodes]
        assert counted == [("decode-0", "decode", 2 * 3 * 11), ("prefill-0", "prefill", 2 * 118)]
        client.assert_no_fallback()


@pytest.mark.long
def test_granite_answers_as_in_transformers():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    questions = "What is the capital of France?", "Write a Python function that reverses a list."
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    expected = [greedy(model, prompt, 24) for prompt in prompts]
    del model  # 5 GB
    with cluster(GRANITE, kv_tokens=1024, max_sequences=4) as client:
        assert client.generate_at_once(prompts, 24) == expected
        assert "Paris" in tokenizer.decode(expected[0])
        client.assert_no_fallback()
