"""Every option of the generating routes, in requests that show its effect."""

from typing import NamedTuple

from tests.support.chat import CITY, STRICT_TOOLS, TOOLS
from tests.support.models import EOS

NEW_TOKENS = 24
PROMPT_TOKENS = 45  # several chunks, and a page that is not full


class Row(NamedTuple):
    """A value may be a function of the answer without the row's options."""

    params: dict = {}  # `sampling_params`; on OpenAI's routes, they stand at the top level
    fields: dict = {}
    route: str = "/generate"


def ids(start, stop):
    return lambda plain: plain.ids[start:stop]


def text(start, stop):
    return lambda plain: plain.decode(plain.ids[start:stop])


def biases(value, start, stop):
    return lambda plain: {str(token): value for token in plain.ids[start:stop]}


SEEDED = {"temperature": 1.0, "seed": 7}
SCHEMA = CITY | {"additionalProperties": False}
LOGPROBS = {"return_logprob": True}
TAG = {"structures": [{"begin": "<f>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<f"]}
TOWARDS_THE_TAG = {"27": 100, "69": 50}  # "<", and then "f"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

TABLE = {
    "temperature": Row({"temperature": 1.5, "seed": 3}),
    "sampling_seed": Row({"temperature": 1.0, "sampling_seed": 4}),
    "top_k": Row({"temperature": 3.0, "seed": 5, "top_k": 3}),
    "top_p": Row({"temperature": 3.0, "seed": 5, "top_p": 0.1}),
    "min_p": Row({"temperature": 3.0, "seed": 5, "min_p": 0.6}),
    "repetition_penalty": Row({"repetition_penalty": 0.6}),
    "frequency_penalty": Row({"frequency_penalty": -2.0}),
    "presence_penalty": Row({"presence_penalty": -2.0}),
    "logit_bias": Row({"logit_bias": biases(-100, 0, 9)}),
    "min_new_tokens": Row({"logit_bias": {str(EOS): 100}, "ignore_eos": False, "min_new_tokens": 9}),
    "min_tokens": Row({"logit_bias": {str(EOS): 100}, "ignore_eos": False, "min_tokens": 7}),
    "allowed_token_ids": Row({"allowed_token_ids": [*range(300, 310), EOS], "n": 2, **SEEDED}),
    "bad_words": Row({"allowed_token_ids": [64, 65, 66], "bad_words": ["aa", "bab", "ccc", "cb"], "n": 2, **SEEDED}),
    "bans under a grammar": Row(
        {"regex": "[0-9]{20}", "bad_words": [*"01234", "55", "678"], "ignore_eos": False, "logit_bias": {"20": 100}}
    ),
    "max_new_tokens": Row({"max_new_tokens": 7}),
    "stop_token_ids": Row({"stop_token_ids": ids(9, 10)}),
    "stop": Row({"stop": text(8, 11)}),
    "stop_regex": Row({"stop_regex": r"(?s)^.{25}"}),
    "no_stop_trim": Row({"stop": text(8, 11), "no_stop_trim": True}),
    "include_stop_str_in_output": Row({"stop": text(8, 11), "include_stop_str_in_output": True}),
    "skip_special_tokens": Row({"logit_bias": {"598": 100}, "skip_special_tokens": False}),
    "stream_interval": Row({"stream_interval": 5, **SEEDED}),
    "n": Row({"n": 4, **SEEDED}, LOGPROBS | {"top_logprobs_num": 2, "logprob_start_len": 0}),
    "built-in processor": Row(
        {"custom_params": lambda plain: {"token_ids": plain.ids}}, {"custom_logit_processor": "disallowed_tokens"}
    ),
    "installed processor": Row({"custom_params": {"step": 3}}, {"custom_logit_processor": "counting"}),
    "json_schema": Row({"json_schema": SCHEMA, "ignore_eos": False, "max_new_tokens": 60, **SEEDED}),
    "regex": Row({"regex": r"( [a-c]+){6}\d\d", "ignore_eos": False, "max_new_tokens": 60, "n": 2, **SEEDED}),
    "ebnf": Row({"ebnf": 'root ::= ("yes " | "no "){3} "!"', "ignore_eos": False}),
    "structural_tag": Row({"structural_tag": TAG, "logit_bias": TOWARDS_THE_TAG, "ignore_eos": False}),
    "return_logprob": Row(SEEDED, LOGPROBS | {"return_text_in_logprobs": True, "return_prompt_token_ids": True}),
    "logprob_start_len": Row({}, LOGPROBS | {"logprob_start_len": 20}),
    "top_logprobs_num": Row({}, LOGPROBS | {"logprob_start_len": 0, "top_logprobs_num": 128}),
    "token_ids_logprob": Row({}, LOGPROBS | {"logprob_start_len": 40, "token_ids_logprob": [5, 0, EOS]}),
    "return_hidden_states": Row({}, {"return_hidden_states": True}),
    "input_embeds": Row({"repetition_penalty": 0.6}, {"input_embeds": lambda plain: plain.embeds, "input_ids": None}),
    "cache_salt": Row(SEEDED, {"cache_salt": "ours", "extra_key": "too"}),
    "priority": Row(SEEDED, {"priority": 3, "rid": "named"}),
    "all at once": Row(
        {"n": 3, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
        | {"regex": "[a-z ]{40}", "ignore_eos": False, "max_new_tokens": 45, **SEEDED},
        LOGPROBS | {"logprob_start_len": 3, "top_logprobs_num": 3, "return_hidden_states": True},
    ),
    "echo": Row({"n": 2, "best_of": 2, **SEEDED}, {"echo": True, "logprobs": 3}, COMPLETIONS),
    "prompt_logprobs": Row(
        {"n": 2, "structured_outputs": {"choice": ["a long answer", "another answer"]}, "ignore_eos": False, **SEEDED},
        {"prompt_logprobs": 2, "return_token_ids": True},
        COMPLETIONS,
    ),
    "suffix": Row({}, {"prompt": "def f(", "suffix": "): pass", "return_hidden_states": True}, COMPLETIONS),
    "chat logprobs": Row(SEEDED, {"logprobs": True, "top_logprobs": 4, "max_completion_tokens": 20}, CHAT),
    "response_format": Row(
        {"ignore_eos": False, "max_tokens": 60, **SEEDED},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}},
        CHAT,
    ),
    "tool_choice": Row(
        {"ignore_eos": False, "max_tokens": 99, **SEEDED},
        {"tools": STRICT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        CHAT,
    ),
    "strict tools": Row(
        {"ignore_eos": False, "max_tokens": 99, "logit_bias": {"592": 6}, **SEEDED}, {"tools": STRICT_TOOLS}, CHAT
    ),
    "reasoning": Row(
        {"logit_bias": {"595": 5}, **SEEDED},
        {"tools": TOOLS, "chat_template_kwargs": {"cue": "<think>"}, "separate_reasoning": True},
        CHAT,
    ),
    "continue_final_message": Row(
        SEEDED,
        {"continue_final_message": True, "messages": [{"role": "assistant", "content": "Once upon"}]},
        CHAT,
    ),
}

# These have no bearing on what nodes do, or need several requests; the routes' own tests have them.
ELSEWHERE = {"model", "text", "stream", "stream_options", "session_params", "spaces_between_special_tokens"}
ELSEWHERE |= {"add_generation_prompt", "reasoning_effort", "stream_reasoning", "documents", "do_sample"}
ELSEWHERE |= {"enable_thinking", "think", "thinking", "reasoning", "thinking_token_budget", "include_reasoning"}
ELSEWHERE |= {"image_data", "video_data", "audio_data", "modalities"}  # see tests/integration/media
ELSEWHERE |= {"add_special_tokens", "truncate_prompt_tokens", "truncation_side", "return_tokens_as_token_ids"}
ELSEWHERE |= {"lora_path"}  # see tests/integration/lora
