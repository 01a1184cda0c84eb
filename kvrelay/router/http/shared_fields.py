"""Request fields that all dialects share: `model` and `lora_path`, the cache salt, and other servers' fields.

A field that changes the output in another server is either an alias of one of ours, or is rejected. The tables cover
OpenAI, vLLM, SGLang, llama.cpp, TGI, Ollama, OpenRouter, DeepSeek, Anthropic, Mistral and DashScope.
"""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from http import HTTPStatus
from typing import Annotated, Literal, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.lora import base_model_names
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Priority
from kvrelay.protocol.sampling_params import MAX_TOP_LOGPROBS, OutputOptions
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput, SamplingOptions
from kvrelay.router.http import bodies
from kvrelay.router.http.bodies import MAX_PROMPTS, Json, Unsupported, per_prompt
from kvrelay.router.http.responses import UnknownModel
from kvrelay.router.media.inputs import NO_MEDIA
from kvrelay.router.routing.roster import NodeView
from kvrelay.router.tenants.tenant import current_tenant
from kvrelay.router.tokenizer import Side, TokenizeOptions

_T = TypeVar("_T")


Rid = Annotated[str, Meta(max_length=256)]  # every event repeats it
LoraPath = str | Annotated[list[str | None], Meta(max_length=MAX_PROMPTS)]  # a name for all prompts, or one for each
_OneSalt = Annotated[str, Meta(max_length=1024)]
CacheSalt = _OneSalt | Annotated[list[_OneSalt | None], Meta(max_length=MAX_PROMPTS)]  # for all prompts, or for each
TruncateTo = Annotated[int, Meta(ge=-1)]  # -1 is as many tokens as fit

# Some clients ask for their maker's models unless they are told otherwise. Those names stand for the default model.
CLAUDE_MODEL = re.compile(r"claude-")  # Claude Code, on Anthropic's routes
OPENAI_MODEL = re.compile(r"gpt-\d")  # Codex and openai-agents, on /v1/responses

_names_of_base = cache(base_model_names)  # parsing a path for each request would add 5% to a short one


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIRequest(SamplingOptions, kw_only=True):
    """The fields that the chat and completions APIs share."""

    model: str | None = None
    lora_path: LoraPath = ""
    priority: Priority = 0
    cache_salt: CacheSalt = ""
    extra_key: CacheSalt = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    return_hidden_states: bool | Literal["last"] = False  # the last either way
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False  # in logprobs
    echo: bool = False
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: TruncateTo | None = None
    truncation_side: Side = "left"

    def tokenize_options(self) -> TokenizeOptions | None:
        return tokenize_options(self)

    def outputs_with(self, top_logprobs: int | None, scores_prompt: bool = False) -> OutputOptions | None:
        """The logprobs and hidden states to return. `top_logprobs` is None if the output's logprobs are not wanted.

        Nodes have one count of top logprobs for the prompt and the output, so a formatter may get more than it shows.
        """
        has_ranks = self.prompt_logprobs is not None
        if top_logprobs is None and not (has_ranks or self.return_hidden_states):
            return None
        return OutputOptions(
            logprobs=top_logprobs is not None,
            prompt_from=1 if scores_prompt or has_ranks else None,
            top=max(top_logprobs or 0, self.prompt_logprobs or 0),
            states_from=-1 if self.return_hidden_states else None,
            ranks=has_ranks,
        )

    def token_limit(self, default: int | None) -> int | None:
        for name in ("max_completion_tokens", "max_tokens"):
            if getattr(self, name) is not None:
                return bodies.token_limit(getattr(self, name), name)
        return default


class HasTokenizeFields(Protocol):
    add_special_tokens: bool | None
    truncate_prompt_tokens: TruncateTo | None
    truncation_side: Side


def tokenize_options(body: HasTokenizeFields) -> TokenizeOptions | None:
    adds, keep = body.add_special_tokens, body.truncate_prompt_tokens
    if adds is None and keep is None:
        return None
    if keep == 0:
        raise RequestError("`truncate_prompt_tokens` must be at least 1, or -1 for as many tokens as fit")
    return TokenizeOptions(add_special_tokens=adds, truncate_to=keep, side=body.truncation_side)


class HasModelFields(Protocol):
    model: str | None
    lora_path: LoraPath


def served_adapters(processor: InputProcessor) -> list[str]:
    """Returns the names of the LoRA adapters that some decode node has loaded."""
    nodes = processor.dispatcher.registry.rankings.get(processor.tokenizer.digest) or ()
    return sorted({name for node in nodes for name in node.adapters.named if _is_current(processor, node, name)})


def max_model_len(processor: InputProcessor) -> int:
    """The most tokens that a sequence can have. While no decode node is ready, that is the model's context length."""
    tokenizer = processor.tokenizer
    nodes = processor.dispatcher.registry.rankings.get(tokenizer.digest)
    return min(tokenizer.context_length, nodes.max_tokens) if nodes else tokenizer.context_length


def resolve_model_name(processor: InputProcessor, asked: str | None) -> str:
    """Returns the name that a response gives for the requested model or adapter. Raises if it is not served."""
    return _adapter_in(processor, asked) or processor.model


def served_if_unknown(processor: InputProcessor, asked: str) -> str:
    """Like `resolve_model_name`, for a name that clients send by default. It stands for the served model."""
    try:
        return resolve_model_name(processor, asked)
    except UnknownModel:
        return processor.model


def resolve_adapters(processor: InputProcessor, body: HasModelFields, inputs: list[GenerationInput]) -> None:
    """Sets each input's adapter by digest, so that a sequence keeps its adapter if the name is unloaded or reused."""
    by_model = _adapter_in(processor, body.model)
    if not (given := body.lora_path or by_model):
        return
    names = [name or "" for name in per_prompt(given, len(inputs), "lora_path")]
    if by_model and set(names) != {by_model}:
        raise RequestError(f"`model` names the adapter {by_model!r}, and `lora_path` something else")
    digests = {name: _adapter_digest(processor, name) for name in set(names) if name}
    for name, digest in digests.items():
        if not digest:
            raise _missing_adapter_error(
                processor, name, RequestError(f"`lora_path` {name[:200]!r} is not the name of a loaded adapter")
            )
    for each, name in zip(inputs, names, strict=True):
        each.adapter = digests.get(name, "")


def _adapter_in(processor: InputProcessor, model: str | None) -> str:
    """The adapter that `model` names, as `adapter` or as `base:adapter`. Empty for the base model."""
    if not model or model in _names_of_base(processor.model):  # no adapter may have such a name
        return ""
    base, _, name = model.rpartition(":")
    name = name if base in _names_of_base(processor.model) else model
    if _adapter_digest(processor, name):
        return name
    raise _missing_adapter_error(processor, name, UnknownModel(model, processor.model))


def _adapter_digest(processor: InputProcessor, name: str) -> str:
    """Returns the digest of the named adapter, or "". Where nodes differ the majority wins, so all routers agree."""
    nodes = processor.dispatcher.registry.rankings.get(processor.tokenizer.digest) or ()
    if not (holders := [node for node in nodes if name in node.adapters.named and _is_current(processor, node, name)]):
        return ""
    counts = Counter(node.adapters.named[name].digest for node in holders)
    return max(counts, key=lambda digest: (counts[digest], digest))


def _is_current(processor: InputProcessor, node: NodeView, name: str) -> bool:
    """Whether the node's adapter is the desired one. A frozen or cut-off node may have an older one of that name."""
    desired_state, adapter = processor.dispatcher.registry.desired_state, node.adapters.named.get(name)
    desired_adapter = desired_state.adapters.get(name, adapter) if node.matched < desired_state.version else adapter
    return bool(adapter and desired_adapter and adapter.digest == desired_adapter.digest)


def _missing_adapter_error(processor: InputProcessor, name: str, unknown: RequestError) -> RequestError:
    """Returns `unknown` if the adapter surely does not exist, and otherwise a 503."""
    registry = processor.dispatcher.registry
    if registry.desired_state.adapters.get(name) or any(
        _is_current(processor, node, name) for node in registry.members
    ):
        return RequestError(f"no decode node that has the adapter {name!r} is ready", HTTPStatus.SERVICE_UNAVAILABLE)
    if not registry.rankings.get(processor.tokenizer.digest):  # one that is starting may have it in its `--lora`
        return RequestError(
            f"no decode node is ready, so it is not known whether {name[:200]!r} is an adapter",
            HTTPStatus.SERVICE_UNAVAILABLE,
        )
    return unknown


class HasSaltFields(Protocol):
    cache_salt: CacheSalt
    extra_key: CacheSalt


def cache_salts(body: HasSaltFields, prompts: int) -> list[str]:
    """Returns a digest of the tenant, `cache_salt` and `extra_key` for each prompt.

    Only prompts that agree in it share cached pages, token ids or media. The nodes get a digest so that the client's
    own text goes no further.
    """
    if isinstance(body.cache_salt, str) and isinstance(body.extra_key, str):
        return [_salt_digest(body.cache_salt, body.extra_key)] * prompts
    salts, keys = per_prompt(body.cache_salt, prompts, "cache_salt"), per_prompt(body.extra_key, prompts, "extra_key")
    return [_salt_digest(salt or "", key or "") for salt, key in zip(salts, keys, strict=True)]


def _salt_digest(salt: str, key: str) -> str:
    tenant = current_tenant.get()
    parts = [salt, key, tenant.cache_scope] if tenant else [salt, key]
    return sha256(msgspec.json.encode(parts)).hexdigest() if tenant or salt or key else ""


# Other servers' fields.

# Other servers select a LoRA adapter with these. If they were ignored, the base model would answer.
OTHER_ADAPTER_FIELDS: Unsupported = dict.fromkeys(
    ["lora_name", "lora_id", "lora_request", "lora", "adapter_id"], ("", [])
)
THINKING_BUDGETS = (
    "thinking_token_budget thinking_budget thinking_budget_tokens reasoning_budget reasoning_budget_tokens "
    "max_thinking_tokens"
)


def _table(names: str, *neutral: object) -> Unsupported:
    return dict.fromkeys(names.split(), neutral)


UNSUPPORTED_IN_SAMPLING: Unsupported = {
    **_table("typical_p typ_p tfs_z tfs length_penalty beam_width num_beams guidance_scale", 1),
    **_table("top_a mirostat dry_multiplier xtc_probability dynatemp_range no_repeat_ngram_size n_indent", 0),
    **_table("epsilon_cutoff eta_cutoff penalty_alpha top_h smoothing_factor min_length", 0),
    **_table("top_n_sigma t_max_predict_ms", -1, 0),
    **_table("adaptive_target", -1),
    **_table("min_keep", 0, 1),
    **_table("use_beam_search early_stopping watermarking grammar_lazy ebnf_full_assistant", False),
    **_table("watermark", False, {"enabled": False}),
    **_table("bad_words_ids banned_strings banned_regex samplers grammar_triggers", []),
    **_table("repetition_detection vllm_xargs extra_args", {}),
    **_table("logits_processors trace_decode_token_ids", []),
    **_table("guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern"),
    **_table("penalty_prompt max_input_tokens"),
    **_table("truncate", False),
    **_table("detokenize", True),
}
_MEDIA_OPTIONS: Unsupported = {
    **_table("mm_processor_kwargs media_io_kwargs images_config video_config image_config doc_split_options", {}),
    **_table("max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch"),
    **_table("use_audio_in_video vl_high_resolution_images", False),
}
_UNSUPPORTED_IN_GENERATION: Unsupported = {
    **UNSUPPORTED_IN_SAMPLING,
    **OTHER_ADAPTER_FIELDS,
    **_MEDIA_OPTIONS,
    **_table("prompt_logprob_token_ids prompt_logprob_start"),
    **_table("return_routed_experts return_sampling_mask return_token_offsets", False),
    **_table("return_weight_versions return_tokens return_prompt_text return_full_text post_sampling_probs", False),
    **_table("return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask", False),
    **_table("n_probs top_n_tokens", 0),
    **_table("logprob_token_ids response_fields images", []),
    **_table("options parameters", {}),  # in which Ollama and TGI have their sampling options
    **_table("system system_prompt template format", ""),
}
UNSUPPORTED_IN_OPENAI: Unsupported = {
    **NO_MEDIA,  # a chat has its media in `content`
    **_UNSUPPORTED_IN_GENERATION,
    **_table("audio web_search_options search_parameters session_params input_ids input_embeds prompt_embeds"),
    **_table("return_prompt_token_ids return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext", False),
    **_table("enable_search enable_code_interpreter", False),
    **_table("functions plugins transforms models", []),
    **_table("modalities", ["text"]),
}
UNSUPPORTED_IN_COMPLETIONS: Unsupported = {
    **_table(THINKING_BUDGETS, -1),
    **_table("tools context", []),
    **_table("top_logprobs", 0),
    **_table("raw", True),
}
UNSUPPORTED_IN_TOKENIZE: Unsupported = {
    **_table("return_token_strs with_pieces", False),
    **_table("parse_special", True),
}
UNSUPPORTED_IN_CHAT: Unsupported = {
    **UNSUPPORTED_IN_TOKENIZE,
    **_table("chat_template"),  # a template is code, which no client may have the router run
    **_table("moderation task prompt_mode preserve_thinking clear_thinking deferred_tools"),
    **_table("translation_options ocr_options asr_options output_config", {}),
    **_table("safe_prompt disable_reasoning", False),
    **_table("suffix tool_prompt guideline", ""),
    **_table("mcp_servers", []),
    **_table("function_call", "none"),
    **_table("best_of", 1),
    **_table("verbosity", "medium"),
    **_table("reasoning_format", "auto", "deepseek", "parsed"),
    **_table("result_format", "message"),
    **_table("incremental_output", True),
}
UNSUPPORTED_IN_GENERATE: Unsupported = {
    **_UNSUPPORTED_IN_GENERATION,
    **_table(THINKING_BUDGETS, -1),
    **_table("data_parallel_rank routed_dp_rank disagg_prefill_dp_rank session_id positional_embed_overrides"),
    **_table("token_ids_logprob_rows decision_layout multi_item_delimiter_indices token_indices_to_pool logprobs"),
    **_table("background require_reasoning return_indexer_topk return_bytes return_entropy", False),
    **_table("prompt_logprobs truncate_prompt_tokens"),
    **_table("return_token_ids return_tokens_as_token_ids", False),
    **_table("bidir_prefix_len", 0),
    **_table("add_special_tokens", True),
}

# A chat message's fields, for the APIs that have items or blocks in their place.
UNSUPPORTED_IN_OTHER_MESSAGES: Unsupported = {
    **_table("tool_calls images reasoning_details", []),
    **_table("reasoning reasoning_content thinking tool_call_id", ""),
    **_table("function_call audio"),
    **_table("prefix partial", False),
}

# The objects within a body. A path goes through every item of a list.
NestedUnsupported = dict[tuple[str, ...], Unsupported]
_UNSUPPORTED_IN_NESTED: NestedUnsupported = {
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
SAMPLING_ALIASES = {
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "random_seed": "seed",
    "n_cmpl": "n",
    "grammar": "ebnf",
}
OPENAI_ALIASES = {
    **SAMPLING_ALIASES,
    **dict.fromkeys(["max_new_tokens", "max_output_tokens", "n_predict", "num_predict"], "max_tokens"),
    "sampling_seed": "seed",
}
CHAT_ALIASES = {
    **OPENAI_ALIASES,
    **dict.fromkeys(THINKING_BUDGETS.split(), "thinking_token_budget"),
    "chat_template_args": "chat_template_kwargs",
}


def parse_with_aliases(fields: Json, kind: type[_T], unsupported: Unsupported, aliases: Mapping[str, str]) -> _T:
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
    reject_nested(fields, body, _UNSUPPORTED_IN_NESTED)
    if fields.get("repeat_last_n") not in (None, -1) and _has_penalty(fields):
        raise RequestError("`repeat_last_n` is not supported: penalties see all tokens")
    return body


def reject_nested(fields: Json, body: object, tables: NestedUnsupported) -> None:
    """Rejects the unsupported fields of the objects within a body, which has been parsed from `fields`."""
    for path, table in tables.items():
        if path[0] in fields and hasattr(body, path[0]):
            _reject_nested(fields[path[0]], path[1:], table, f"{path[0]}.")


def _reject_nested(value: object, path: tuple[str, ...], table: Unsupported, place: str) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            if not isinstance(item, dict):
                continue
            if isinstance(item.get(path[0]), (dict, list)) if path else not table.keys().isdisjoint(item):
                _reject_nested(item, path, table, f"{place[:-1]}[{index}].")
    elif isinstance(value, dict) and path:
        _reject_nested(value.get(path[0]), path[1:], table, f"{place}{path[0]}.")
    elif isinstance(value, dict):
        bodies.reject_unsupported(value, table, place)


def _has_penalty(fields: Json) -> bool:
    repeats = fields.get("repetition_penalty") not in (None, 1)
    return repeats or bool(fields.get("frequency_penalty") or fields.get("presence_penalty"))
