"""A Llama whose next token depends only on the last one, so that it calls a tool without having been trained.

Its chat template ends with one of three cues. With tools, it polls a job until a tool result says "done", and then
answers. Without tools, it repeats the alphabet for ever.
"""

import string
from itertools import pairwise

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

ANSWER, ALPHABET = "The backup is done.", string.ascii_lowercase

_CALL = ['\n{"name": "poll', '_job", "argu', 'ments": {"job": "back', 'up"}}\n']
_ANSWER = ["The backup", " is done."]
_CHAINS = [
    ["<call>", "<tool_call>", *_CALL, "</tool_call>", "<eos>"],
    ["<answer>", *_ANSWER, "<eos>"],
    ["<recite>", *ALPHABET, ALPHABET[0]],
]
_TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
{{ m.role }}: {{ m.content }}
{% for call in m.tool_calls or [] %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{% endfor %}
{% if m.role == "tool" and m.tool_call_id not in messages[loop.index0 - 1].tool_calls | map(attribute="id") %}
{{ raise_exception("a result follows no call") }}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
assistant: {{ "<recite>" if not tools else "<answer>" if "done" in messages[-1].content else "<call>" }}
{%- endif %}"""


def save_bigram_model(folder):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = {text: byte_level.pre_tokenize_str(text)[0][0] for chain in _CHAINS for text in chain}
    tokens = [*sorted(byte_level.alphabet()), *map(spelled.get, _CALL + _ANSWER)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(text, special=False) for text in ("<tool_call>", "</tool_call>")])
    tokenizer.add_special_tokens(["<call>", "<answer>", "<recite>", "<eos>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=_TEMPLATE).save_pretrained(
        folder
    )

    size, ids = tokenizer.get_vocab_size(), {text: tokenizer.token_to_id(token) for text, token in spelled.items()}
    shape = {"hidden_size": 320, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(**shape, head_dim=16, vocab_size=size, eos_token_id=ids["<eos>"], max_position_embeddings=4096)
    model = LlamaForCausalLM(config).requires_grad_(False)
    [layer] = model.model.layers
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, model.lm_head.weight):
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size, config.hidden_size))
    for chain in _CHAINS:
        for last, following in pairwise(chain):
            model.lm_head.weight[ids[following], ids[last]] = 4  # a logit of 70, which wins at any usual temperature
    model.save_pretrained(folder)
    return folder
