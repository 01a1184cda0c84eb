"""Validates a node's settings against its model and its draft model, before any weights are loaded."""

from dataclasses import fields

import msgspec

from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.checkpoint.lora import check_lora_flags
from kvrelay.checkpoint.saved_model import Checkpoint, find_checkpoint
from kvrelay.checkpoint.transformers_config import TransformersBackendConfig
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings, flag_name

CACHE_TIER_SETTINGS = "host_cache_tokens", "host_cache_ratio", "disk_cache", "mooncake_store"  # each turns a tier on
_SPEC_DECODE_SETTINGS = "draft_model", "draft_lookup"


def find_and_validate(settings: NodeSettings) -> tuple[Checkpoint, Checkpoint | None]:
    """Finds the model and any draft model, and refuses the settings that do not work with them."""
    weights = settings.load_format != "dummy"
    checkpoint = limit_context(find_checkpoint(settings.model, weights=weights), settings.max_model_len)
    draft = find_checkpoint(settings.draft_model, weights=weights) if settings.draft_model else None
    draft = draft and limit_context(draft, settings.max_model_len)
    _check_settings(settings, checkpoint, draft)
    check_lora_flags(settings)
    return checkpoint, draft


def limit_context(checkpoint: Checkpoint, length: int | None) -> Checkpoint:
    """The model for sequences of up to `length` tokens. If those fit in its window, no layer needs to slide."""
    if not (length and (window := checkpoint.config.sliding_window) and length <= window):
        return checkpoint
    config = msgspec.structs.replace(
        checkpoint.config, layer_kinds=(), sliding_window=None, max_position_embeddings=window
    )
    return checkpoint._replace(config=config)


def _check_settings(settings: NodeSettings, checkpoint: Checkpoint, draft: Checkpoint | None) -> None:
    config, unsupported = checkpoint.config, dict[str, str]()
    if not config.has_state_pool:
        unsupported["tail_pages"] = "it has neither windows that can slide nor recurrent layers"
    if window := config.sliding_window:
        why = f"the lower tiers hold no sliding windows; with --max-model-len {window} none slides"
        unsupported |= dict.fromkeys(CACHE_TIER_SETTINGS, why)
    if "recurrent" in config.caches:
        unsupported |= dict.fromkeys(CACHE_TIER_SETTINGS, "the lower tiers hold no recurrent states")
        unsupported |= dict.fromkeys(_SPEC_DECODE_SETTINGS, "a recurrent state cannot take a wrong guess back")
    if config.head != "tokens":
        unsupported |= dict.fromkeys(_SPEC_DECODE_SETTINGS, "it does not generate")
    _refuse(settings, config.model_type, unsupported | config.unsupported_settings)
    if settings.draft_model and settings.draft_lookup:
        raise StartupError("give --draft-model or --draft-lookup, not both")
    if draft:
        _check_draft(settings, checkpoint, draft)


def _check_draft(settings: NodeSettings, target: Checkpoint, draft: Checkpoint) -> None:
    if draft.config.has_state_pool or draft.config.head != "tokens":
        raise StartupError("--draft-model must generate, and have neither sliding windows nor recurrent layers")
    if tokenizer_digest(draft.folder) != tokenizer_digest(target.folder):
        raise StartupError("--draft-model must have the same tokenizer as --model")
    # Our own families extend RoPE beyond their context length. Others may look a position up in a table.
    context, length = draft.config.max_position_embeddings, settings.max_model_len
    if isinstance(draft.config, TransformersBackendConfig) and context < (
        length or target.config.max_position_embeddings
    ):
        raise StartupError(f"--draft-model has a context of only {context} tokens; give --max-model-len {context}")
    shared = "dtype", "quantization", "kv_dtype"
    _refuse(
        settings,
        f"the draft, {draft.config.model_type}",
        {n: why for n, why in draft.config.unsupported_settings.items() if n in shared},
    )


def _refuse(settings: NodeSettings, model: str, unsupported: dict[str, str]) -> None:
    for field in fields(settings):
        if field.name in unsupported and getattr(settings, field.name) not in (field.default, "none"):
            raise StartupError(f"{flag_name(field.name)} does not work with {model}: {unsupported[field.name]}")
