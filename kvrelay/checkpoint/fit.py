"""Refuses, before anything is loaded, the settings that do not go with a model or with each other."""

from dataclasses import fields

from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.checkpoint.lora.sources import check_flags
from kvrelay.checkpoint.saved import Saved, find_saved
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings

_TIERS = "host_cache_tokens", "host_cache_ratio", "disk_cache", "mooncake_store"
_GUESSES = "draft_model", "draft_lookup"


def find_fitting(settings: NodeSettings) -> tuple[Saved, Saved | None]:
    """The model, and any draft model."""
    weights = settings.load_format != "dummy"
    saved = find_saved(settings.model, weights=weights)
    draft = find_saved(settings.draft_model, weights=weights) if settings.draft_model else None
    _check(settings, saved, draft)
    check_flags(settings)
    return saved, draft


def _check(settings: NodeSettings, saved: Saved, draft: Saved | None) -> None:
    config, refusals = saved.config, dict[str, str]()
    if set(config.caches) == {"full"}:
        refusals["tail_pages"] = "it has neither sliding windows nor recurrent layers"
    else:
        refusals |= dict.fromkeys(_TIERS, "the lower tiers hold neither sliding windows nor recurrent states")
    if "recurrent" in config.caches:
        refusals |= dict.fromkeys(_GUESSES, "a recurrent state cannot take a wrong guess back")
    if config.head != "tokens":
        refusals |= dict.fromkeys(_GUESSES, "it does not generate")
    _refuse(settings, config.model_type, refusals | config.refusals)
    if settings.draft_model and settings.draft_lookup:
        raise StartupError("give --draft-model or --draft-lookup, not both")
    if draft:
        _check_draft(settings, saved, draft)


def _check_draft(settings: NodeSettings, saved: Saved, draft: Saved) -> None:
    if set(draft.config.caches) != {"full"} or draft.config.head != "tokens":
        raise StartupError("--draft-model must generate, and have neither sliding windows nor recurrent layers")
    if tokenizer_digest(draft.folder) != tokenizer_digest(saved.folder):
        raise StartupError("--draft-model must have the same tokenizer as --model")
    shared = "dtype", "quantization", "kv_dtype"
    _refuse(
        settings,
        f"the draft, {draft.config.model_type}",
        {n: why for n, why in draft.config.refusals.items() if n in shared},
    )


def _refuse(settings: NodeSettings, model: str, refusals: dict[str, str]) -> None:
    for field in fields(settings):
        if field.name in refusals and getattr(settings, field.name) not in (field.default, "none"):
            raise StartupError(f"--{field.name.replace('_', '-')} does not work with {model}: {refusals[field.name]}")
