"""The request fields that change the answer in other servers. Each is another name for one of ours, or is refused.

They are those of OpenAI, vLLM, SGLang, llama.cpp, TGI, Ollama, OpenRouter, DeepSeek, Anthropic, Mistral and DashScope.
"""

from collections.abc import Mapping
from typing import TypeVar

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import bodies
from kvrelay.router.api.bodies import Json, Unsupported
from kvrelay.router.api.model_names import OTHER_ADAPTER_FIELDS

T = TypeVar("T")


def _table(names: str, *neutral: object) -> Unsupported:
    return dict.fromkeys(names.split(), neutral)


SAMPLING: Unsupported = {
    **_table("typical_p typ_p tfs_z tfs length_penalty beam_width num_beams guidance_scale", 1),
    **_table("top_a mirostat dry_multiplier xtc_probability dynatemp_range no_repeat_ngram_size n_indent", 0),
    **_table("epsilon_cutoff eta_cutoff penalty_alpha top_h smoothing_factor min_length", 0),
    **_table("top_n_sigma t_max_predict_ms", -1, 0),
    **_table("adaptive_target", -1),
    **_table("min_keep", 0, 1),
    **_table("use_beam_search early_stopping watermarking grammar_lazy ebnf_full_assistant", False),
    **_table("watermark", False, {"enabled": False}),
    **_table("bad_words bad_words_ids allowed_token_ids banned_strings banned_regex samplers grammar_triggers", []),
    **_table("repetition_detection vllm_xargs extra_args", {}),
    **_table("logits_processors trace_decode_token_ids", []),
    **_table("guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern structured_outputs"),
    **_table("penalty_prompt truncate_prompt_tokens max_input_tokens"),
    **_table("truncate", False),
    **_table("detokenize", True),
}
THINKING_BUDGETS = (
    "thinking_token_budget thinking_budget thinking_budget_tokens reasoning_budget reasoning_budget_tokens "
    "max_thinking_tokens"
)
_MEDIA_OPTIONS: Unsupported = {
    **_table("mm_processor_kwargs media_io_kwargs images_config video_config image_config doc_split_options", {}),
    **_table("max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch"),
    **_table("use_audio_in_video vl_high_resolution_images", False),
}
_UNSUPPORTED_IN_GENERATION: Unsupported = {
    **SAMPLING,
    **OTHER_ADAPTER_FIELDS,
    **_MEDIA_OPTIONS,
    **_table("prompt_logprobs prompt_logprob_token_ids"),
    **_table("return_routed_experts return_sampling_mask return_tokens_as_token_ids return_token_offsets", False),
    **_table("return_token_ids return_tokens return_prompt_text return_full_text post_sampling_probs", False),
    **_table("return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask", False),
    **_table("n_probs top_n_tokens", 0),
    **_table("logprob_token_ids response_fields images", []),
    **_table("options parameters", {}),  # in which Ollama and TGI have their sampling options
    **_table("system system_prompt template format", ""),
}
OPENAI: Unsupported = {
    **_UNSUPPORTED_IN_GENERATION,
    **_table("audio web_search_options search_parameters session_params input_ids input_embeds prompt_embeds"),
    **_table("return_prompt_token_ids return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext", False),
    **_table("enable_search enable_code_interpreter", False),
    **_table("functions plugins transforms models", []),
    **_table("modalities", ["text"]),
}
COMPLETIONS: Unsupported = {
    **_table(THINKING_BUDGETS, -1),
    **_table("tools context", []),
    **_table("top_logprobs", 0),
    **_table("add_special_tokens raw", True),
}
TOKENIZE: Unsupported = {**_table("return_token_strs with_pieces", False), **_table("parse_special", True)}
CHAT: Unsupported = {
    **TOKENIZE,
    **_table("chat_template"),  # a template is code, which no client may have the router run
    **_table("moderation task prompt_mode preserve_thinking clear_thinking deferred_tools"),
    **_table("translation_options ocr_options asr_options output_config", {}),
    **_table("echo add_special_tokens safe_prompt disable_reasoning", False),
    **_table("suffix tool_prompt guideline", ""),
    **_table("mcp_servers", []),
    **_table("function_call", "none"),
    **_table("best_of", 1),
    **_table("verbosity", "medium"),
    **_table("reasoning_format", "auto", "deepseek", "parsed"),
    **_table("result_format", "message"),
    **_table("incremental_output", True),
}
GENERATE: Unsupported = {
    **_UNSUPPORTED_IN_GENERATION,
    **_table(THINKING_BUDGETS, -1),
    **_table("data_parallel_rank routed_dp_rank disagg_prefill_dp_rank session_id positional_embed_overrides"),
    **_table("token_ids_logprob_rows decision_layout multi_item_delimiter_indices token_indices_to_pool logprobs"),
    **_table("background require_reasoning return_indexer_topk return_bytes return_entropy", False),
    **_table("bidir_prefix_len", 0),
    **_table("add_special_tokens", True),
}

# The objects within a body. A path goes through every item of a list.
_UNSUPPORTED_IN_NESTED: dict[tuple[str, ...], Unsupported] = {
    ("stream_options",): _table("include_internal_content", False),
    ("response_format",): _table("value"),
    ("thinking",): _table("clear_thinking keep"),
    ("reasoning",): {**_table("enable reasoning_effort mode"), **_table("context summary", "auto")},
    ("tool_choice",): _table("disable_parallel_tool_use", False),
    ("tools",): {**_table("defer_loading strict", False), **_table("parameters input_schema input_examples", {}, [])},
    ("tools", "function"): {
        **_table("defer_loading", False),
        **_table("arguments input_schema input_examples", {}, []),
    },
    ("messages",): {
        **_table("tools tool_responses", []),
        **_table("configuration_update task tool_plan response_format"),
        **_table("phase", "final_answer"),
    },
    ("messages", "content"): {
        **_table("min_pixels max_pixels total_pixels resized_height resized_width fps nframes max_frames"),
        **_table("max_dynamic_patch min_dynamic_patch image video audio file"),
        **_table("detail", "auto", "high"),
        **_table("modalities", "image", "multi-images"),
    },
}

SAMPLING_NAMES = {
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "random_seed": "seed",
    "n_cmpl": "n",
    "grammar": "ebnf",
}
OPENAI_NAMES = {
    **SAMPLING_NAMES,
    **dict.fromkeys(["max_new_tokens", "max_output_tokens", "n_predict", "num_predict"], "max_tokens"),
    "sampling_seed": "seed",
}
CHAT_NAMES = {
    **OPENAI_NAMES,
    **dict.fromkeys(THINKING_BUDGETS.split(), "thinking_token_budget"),
    "chat_template_args": "chat_template_kwargs",
}


def parse(fields: Json, kind: type[T], unsupported: Unsupported, aliases: Mapping[str, str]) -> T:
    """Like `bodies.parse`, also for nested objects. `aliases` maps other servers' field names to ours."""
    given = [name for name in sorted(fields.keys() & aliases.keys()) if fields[name] is not None]
    for name in given:
        if name in ("n_predict", "num_predict") and fields[name] == -1:  # which is llama.cpp's default
            continue
        if fields.get(aliases[name]) not in (None, fields[name]):
            raise RequestError(f"`{name}` and `{aliases[name]}` are one option, and they differ")
        fields = fields | {aliases[name]: fields[name]}
    try:
        body = bodies.parse(fields, kind, unsupported)
    except RequestError as error:
        if renamed := [name for name in given if aliases[name] in str(error)]:
            raise type(error)(f"`{renamed[0]}` is taken as `{aliases[renamed[0]]}`: {error}") from None
        raise
    for path, table in _UNSUPPORTED_IN_NESTED.items():
        if fields.get(path[0]) and hasattr(body, path[0]):
            _reject_nested(fields[path[0]], path[1:], table, f"{path[0]}.")
    if fields.get("repeat_last_n") not in (None, -1) and _has_penalty(fields):
        raise RequestError("`repeat_last_n` is not supported: penalties see all tokens")
    return body


def _reject_nested(value: object, path: tuple[str, ...], table: Unsupported, place: str) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict) and (path or not table.keys().isdisjoint(item)):
                _reject_nested(item, path, table, f"{place[:-1]}[{index}].")
    elif isinstance(value, dict) and path:
        _reject_nested(value.get(path[0]), path[1:], table, f"{place}{path[0]}.")
    elif isinstance(value, dict):
        bodies.refuse(value, table, place)


def _has_penalty(fields: Json) -> bool:
    repeats = fields.get("repetition_penalty") not in (None, 1)
    return repeats or bool(fields.get("frequency_penalty") or fields.get("presence_penalty"))
