"""What `transformers` generates under a request's options. Only the noise is ours, as torch's cannot be asked for."""

from collections import Counter

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvrelay.engine.batch import sampling_table
from kvrelay.engine.sampling.reference import sample
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.router.generation.options import StructuredOutputOptions
from tests.support.models import EOS, VOCAB

_WARPERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}


@torch.inference_mode()
def generate(model, tokenizer, prompt, params, fields, choice):
    """The new ids, before any stop string is applied."""
    stop_ids = params.get("stop_token_ids", []) + ([] if params["ignore_eos"] else [EOS])
    options = {
        "max_new_tokens": params["max_new_tokens"],
        "min_new_tokens": params.get("min_new_tokens") or params.get("min_tokens"),
        "repetition_penalty": params.get("repetition_penalty"),
        "sequence_bias": {(int(token),): float(bias) for token, bias in params.get("logit_bias", {}).items()} or None,
        "suppress_tokens": params.get("custom_params", {}).get("token_ids"),
        "bad_words_ids": [tokenizer.encode(word).ids for word in params.get("bad_words", ())] or None,
        "eos_token_id": stop_ids or None,
    }
    if ids := params.get("allowed_token_ids"):
        options["prefix_allowed_tokens_fn"] = lambda _batch, _tokens: ids
    if fields.get("input_embeds"):
        given, start = {"inputs_embeds": torch.tensor([fields["input_embeds"]])}, 0
    else:
        given, start = {"input_ids": torch.tensor([prompt])}, len(prompt)

    def rest(tokens, scores):
        """What `generate` has no argument for."""
        output = tokens[0, start:].tolist()
        for token, count in Counter(output).items():
            scores[0, token] -= params.get("frequency_penalty", 0) * count + params.get("presence_penalty", 0)
        if step := params.get("custom_params", {}).get("step"):
            scores[0, len(prompt) + step * len(output)] += 1000
        scores[0, ~allowed(tokenizer, params, output)] = -torch.inf
        return _noisy(scores, params, choice, len(prompt) + len(output)) if params["temperature"] else scores

    mask = torch.ones(1, len(prompt), dtype=torch.long)
    tokens = model.generate(**given, attention_mask=mask, logits_processor=[rest], pad_token_id=0, **options)
    return tokens[0, start:].tolist()


def allowed(tokenizer, params, output):
    constraints = StructuredOutputOptions(
        **{name: params[name] for name in StructuredOutputOptions.__struct_fields__ if name in params}
    )
    if not (grammar := constraints.grammar()):
        return torch.ones(VOCAB, dtype=torch.bool)
    matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), VOCAB, EOS), grammar.text)
    assert matcher.consume_tokens(output)
    return torch.tensor(list(matcher.compute_logit_bias())[:VOCAB]) > 0


def _noisy(scores, params, choice, position):
    scores = TemperatureLogitsWarper(params["temperature"])(None, scores)
    for name, warper in _WARPERS.items():
        scores = warper(params[name])(None, scores) if name in params else scores
    seed = (params.get("sampling_seed", params.get("seed")) + choice * 0x9E3779B97F4A7C15) % 2**64
    table = sampling_table([SamplingParams(1, temperature=1.0, seed=seed)], np.array([position], np.int32))
    return torch.nn.functional.one_hot(sample(scores, torch.from_numpy(table), None).long(), VOCAB).float()
