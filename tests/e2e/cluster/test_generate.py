"""What `/generate` reports beside the text is, position by position, what `transformers` computes."""

import torch

from tests.support.cluster import generate_body
from tests.support.models import fresh_prompt, greedy


@torch.inference_mode()
def test_logprobs_and_hidden_states_stand_at_their_positions(split, reference):
    prompt = fresh_prompt(50)
    asked = {"return_logprob": True, "logprob_start_len": 10, "top_logprobs_num": 2, "return_hidden_states": True}
    for result in split.post("/generate", generate_body(prompt, 3, n=2, temperature=1) | asked):
        meta, tokens = result["meta_info"], prompt + result["output_ids"]
        output = reference(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        logprobs = output.logits[0, 10:].log_softmax(-1)
        first, *scored = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        assert (first, [token for _, token, _ in scored]) == ([None, prompt[10], None], tokens[11:])
        expected = logprobs[range(len(scored)), tokens[11:]]
        assert torch.allclose(torch.tensor([logprob for logprob, _, _ in scored]), expected, atol=1e-3)
        tops = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        assert [[token for _, token, _ in top] for top in tops] == logprobs.topk(2).indices.tolist()
        rows, *steps = meta["hidden_states"]
        assert torch.allclose(torch.tensor(rows + steps), output.hidden_states[-1][0], atol=1e-3)


def test_a_prompts_embeddings_stand_for_it(split, reference):
    prompt = fresh_prompt(20)
    body = generate_body(None, 5) | {"input_embeds": reference.get_input_embeddings().weight[prompt].tolist()}
    assert split.post("/generate", body)["output_ids"] == greedy(reference, prompt, 5)
