"""Refuses, before anything is loaded, the settings that do not go with a model or with each other."""

from dataclasses import fields

import msgspec

from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.checkpoint.generic import GenericConfig
from kvrelay.checkpoint.lora.sources import check_flags
from kvrelay.checkpoint.saved import Saved, find_saved
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings, spelt

TIERS = "host_cache_tokens", "host_cache_ratio", "disk_cache", "mooncake_store"  # the settings that turn one on
_GUESSES = "draft_model", "draft_lookup"


def find_fitting(settings: NodeSettings) -> tuple[Saved, Saved | None]:
    """The model, and any draft model."""
    weights = settings.load_format != "dummy"
    saved = within(find_saved(settings.model, weights=weights), settings.max_model_len)
    draft = find_saved(settings.draft_model, weights=weights) if settings.draft_model else None
    draft = draft and within(draft, settings.max_model_len)
    _check(settings, saved, draft)
    check_flags(settings)
    return saved, draft


def within(saved: Saved, length: int | None) -> Saved:
    """The model for sequences of up to `length` tokens. If those fit in its window, no layer needs to slide."""
    if not (length and (window := saved.config.sliding_window) and length <= window):
        return saved
    config = msgspec.structs.replace(saved.config, layer_kinds=(), sliding_window=None, max_position_embeddings=window)
    return saved._replace(config=config)


def _check(settings: NodeSettings, saved: Saved, draft: Saved | None) -> None:
    config, refusals = saved.config, dict[str, str]()
    if not config.has_tail:
        refusals["tail_pages"] = "it has neither windows that can slide nor recurrent layers"
    if window := config.sliding_window:
        why = f"the lower tiers hold no sliding windows; with --max-model-len {window} none slides"
        refusals |= dict.fromkeys(TIERS, why)
    if "recurrent" in config.caches:
        refusals |= dict.fromkeys(TIERS, "the lower tiers hold no recurrent states")
        refusals |= dict.fromkeys(_GUESSES, "a recurrent state cannot take a wrong guess back")
    if config.head != "tokens":
        refusals |= dict.fromkeys(_GUESSES, "it does not generate")
    _refuse(settings, config.model_type, refusals | config.refusals)
    if settings.draft_model and settings.draft_lookup:
        raise StartupError("give --draft-model or --draft-lookup, not both")
    if draft:
        _check_draft(settings, saved, draft)


def _check_draft(settings: NodeSettings, saved: Saved, draft: Saved) -> None:
    if draft.config.has_tail or draft.config.head != "tokens":
        raise StartupError("--draft-model must generate, and have neither sliding windows nor recurrent layers")
    if tokenizer_digest(draft.folder) != tokenizer_digest(saved.folder):
        raise StartupError("--draft-model must have the same tokenizer as --model")
    # Our own families turn their rope on beyond their context. Others may look a position up in a table.
    context, length = draft.config.max_position_embeddings, settings.max_model_len
    if isinstance(draft.config, GenericConfig) and context < (length or saved.config.max_position_embeddings):
        raise StartupError(f"--draft-model has a context of only {context} tokens; give --max-model-len {context}")
    shared = "dtype", "quantization", "kv_dtype"
    _refuse(
        settings,
        f"the draft, {draft.config.model_type}",
        {n: why for n, why in draft.config.refusals.items() if n in shared},
    )


def _refuse(settings: NodeSettings, model: str, refusals: dict[str, str]) -> None:
    for field in fields(settings):
        if field.name in refusals and getattr(settings, field.name) not in (field.default, "none"):
            raise StartupError(f"{spelt(field.name)} does not work with {model}: {refusals[field.name]}")
