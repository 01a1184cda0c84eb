"""Helpers with which each family's reader turns the fields of a Hugging Face `config.json` into a `ModelConfig`."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from kvrelay.checkpoint.config import LayerKind, ModelConfig
from kvrelay.checkpoint.layer_configs import checked_rope, longest_context, read_fp8_config

ConfigFields = dict[str, Any]
ConfigReader = Callable[[ConfigFields], ModelConfig]  # raises a `ValueError` that names the unsupported field
ConfigT = TypeVar("ConfigT", bound=ModelConfig)

_KINDS: dict[str, LayerKind] = {"full_attention": "full", "sliding_attention": "window"}
_MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
# These mean the same in every family. Any other field of a `ModelConfig` is set only if the family's reader passes it.
_COMMON = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings", "dtype"),
}
_FAMILY_SPECIFIC = set(ModelConfig.__struct_fields__) - _COMMON
_OTHER_HEADS = "ForTokenClassification", "ForQuestionAnswering"


def with_defaults(saved: ConfigFields, **defaults: Any) -> ConfigFields:
    """Adds the `defaults` that `transformers` assumes, and drops nulls. A null in the config overrides a default."""
    return {name: value for name, value in (defaults | saved).items() if value is not None}


def resolve_aliases(saved: ConfigFields, **aliases: str) -> ConfigFields:
    """Resolves a config's `attribute_map`. As in `transformers`, an alias wins over the field that it stands for."""
    return saved | {name: saved[alias] for alias, name in aliases.items() if alias in saved}


def bool_fields(fields: ConfigFields, *names: str) -> ConfigFields:
    """The named switches. One that is absent or null is off."""
    return {name: fields.get(name, False) for name in names}


def require(fields: ConfigFields, **supported: Any) -> None:
    """Refuses a field whose value is not the only one that the model code supports. The field may be absent."""
    for name, value in supported.items():
        if fields.get(name, value) != value:
            raise ValueError(f"`{name}` must be {value!r}, not {fields[name]!r}")


def require_plain_decoder(saved: ConfigFields) -> None:
    """Refuses the fields with which the shared code of `transformers` changes any family's masks, layers or cache."""
    require(saved, is_causal=True)
    for name in ("per_layer_config", "kv_sharing_modes", "num_kv_shared_layers"):
        if saved.get(name):
            raise ValueError(f"`{name}` is set, and only layers that are alike and have their own KV are supported")


def build_config(fields: ConfigFields, config_class: type[ConfigT], **overrides: Any) -> ConfigT:
    """Builds and validates a config. `overrides` are what the family's reader has decided, and win over `fields`."""
    implied = {
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": fields["hidden_size"] // fields["num_attention_heads"],
        "dtype": fields.get("torch_dtype", "bfloat16"),
    }
    if "rope" not in overrides:
        overrides["rope"] = checked_rope(fields)
    derived = _head_fields(fields) | {
        "fp8": read_fp8_config(fields),
        "max_position_embeddings": longest_context(fields),
    }
    common = {name: value for name, value in fields.items() if name not in _FAMILY_SPECIFIC}
    return msgspec.convert(implied | common | derived | overrides, config_class)


def granite_multipliers(fields: ConfigFields) -> ConfigFields:
    """The factors by which Granite scales embeddings, attention, residuals and logits."""
    return {"attention_multiplier": 1.0} | {name: fields[name] for name in _MULTIPLIERS if name in fields}


def sliding_window_fields(fields: ConfigFields, slides: Callable[[int], bool]) -> ConfigFields:
    """The `layer_kinds` and `sliding_window`. `slides` is the family's rule for a config without `layer_types`."""
    window, layers = fields.get("sliding_window"), range(fields["num_hidden_layers"])
    if unknown := set(fields.get("layer_types", ())) - _KINDS.keys():
        raise ValueError(f"`layer_types` has {', '.join(sorted(unknown))}")
    if window is None and "layer_types" not in fields and "attention_chunk_size" in fields:
        raise ValueError("`attention_chunk_size` is set, and chunked attention is not supported")
    kinds = [_KINDS[name] for name in fields.get("layer_types", ())] or [
        "window" if slides(n) else "full" for n in layers
    ]
    if window is None or window >= longest_context(fields) or "window" not in kinds:  # it never slides
        return {"layer_kinds": (), "sliding_window": None}
    return {"layer_kinds": kinds, "sliding_window": window}


def require_full_attention(fields: ConfigFields) -> None:
    """For a family whose masks have no window. The cache of `transformers` would still drop keys outside of one."""
    if sliding_window_fields(fields, lambda _: True)["layer_kinds"]:
        raise ValueError(
            f"`sliding_window` must be null for {fields['model_type']}: `transformers` applies it to decoded tokens "
            "but not to prompts, so there is no answer to match"
        )


def _head_fields(fields: ConfigFields) -> ConfigFields:
    architecture = str(next(iter(fields.get("architectures", ())), ""))
    if architecture.endswith(_OTHER_HEADS):
        raise ValueError(f"`architectures` has {architecture}, whose head is not supported")
    if not architecture.endswith("ForSequenceClassification"):
        return {"head": "none" if architecture.endswith("Model") else "tokens", "labels": ()}
    names = dict(fields.get("id2label", {}))
    count = len(names) or fields.get("num_labels", 2)
    labels = [names.get(str(index), f"LABEL_{index}") for index in range(count)]
    return {"head": "classes", "labels": labels, "pad_token_id": fields.get("pad_token_id")}
