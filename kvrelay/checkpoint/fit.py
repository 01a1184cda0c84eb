"""Validates a node's settings against its model and its draft model, before any weights are loaded."""

from dataclasses import fields

import msgspec

from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.checkpoint.generic import GenericConfig
from kvrelay.checkpoint.lora.sources import check_flags
from kvrelay.checkpoint.saved import Saved, find_saved
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings, spelt

TIERS = "host_cache_tokens", "host_cache_ratio", "disk_cache", "mooncake_store"  # each turns a tier on
_SPEC_DECODE_SETTINGS = "draft_model", "draft_lookup"


def find_fitting(settings: NodeSettings) -> tuple[Saved, Saved | None]:
    """Finds the model and any draft model, and refuses the settings that do not work with them."""
    weights = settings.load_format != "dummy"
    checkpoint = within(find_saved(settings.model, weights=weights), settings.max_model_len)
    draft = find_saved(settings.draft_model, weights=weights) if settings.draft_model else None
    draft = draft and within(draft, settings.max_model_len)
    _check_settings(settings, checkpoint, draft)
    check_flags(settings)
    return checkpoint, draft


def within(checkpoint: Saved, length: int | None) -> Saved:
    """The model for sequences of up to `length` tokens. If those fit in its window, no layer needs to slide."""
    if not (length and (window := checkpoint.config.sliding_window) and length <= window):
        return checkpoint
    config = msgspec.structs.replace(
        checkpoint.config, layer_kinds=(), sliding_window=None, max_position_embeddings=window
    )
    return checkpoint._replace(config=config)


def _check_settings(settings: NodeSettings, checkpoint: Saved, draft: Saved | None) -> None:
    config, unsupported = checkpoint.config, dict[str, str]()
    if not config.has_tail:
        unsupported["tail_pages"] = "it has neither windows that can slide nor recurrent layers"
    if window := config.sliding_window:
        why = f"the lower tiers hold no sliding windows; with --max-model-len {window} none slides"
        unsupported |= dict.fromkeys(TIERS, why)
    if "recurrent" in config.caches:
        unsupported |= dict.fromkeys(TIERS, "the lower tiers hold no recurrent states")
        unsupported |= dict.fromkeys(_SPEC_DECODE_SETTINGS, "a recurrent state cannot take a wrong guess back")
    if config.head != "tokens":
        unsupported |= dict.fromkeys(_SPEC_DECODE_SETTINGS, "it does not generate")
    _refuse(settings, config.model_type, unsupported | config.refusals)
    if settings.draft_model and settings.draft_lookup:
        raise StartupError("give --draft-model or --draft-lookup, not both")
    if draft:
        _check_draft(settings, checkpoint, draft)


def _check_draft(settings: NodeSettings, target: Saved, draft: Saved) -> None:
    if draft.config.has_tail or draft.config.head != "tokens":
        raise StartupError("--draft-model must generate, and have neither sliding windows nor recurrent layers")
    if tokenizer_digest(draft.folder) != tokenizer_digest(target.folder):
        raise StartupError("--draft-model must have the same tokenizer as --model")
    # Our own families extend RoPE beyond their context length. Others may look a position up in a table.
    context, length = draft.config.max_position_embeddings, settings.max_model_len
    if isinstance(draft.config, GenericConfig) and context < (length or target.config.max_position_embeddings):
        raise StartupError(f"--draft-model has a context of only {context} tokens; give --max-model-len {context}")
    shared = "dtype", "quantization", "kv_dtype"
    _refuse(
        settings,
        f"the draft, {draft.config.model_type}",
        {n: why for n, why in draft.config.refusals.items() if n in shared},
    )


def _refuse(settings: NodeSettings, model: str, unsupported: dict[str, str]) -> None:
    for field in fields(settings):
        if field.name in unsupported and getattr(settings, field.name) not in (field.default, "none"):
            raise StartupError(f"{spelt(field.name)} does not work with {model}: {unsupported[field.name]}")
