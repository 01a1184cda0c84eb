"""What the families' readers have in common: from the fields of a `config.json` to a `ModelConfig`."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from kvrelay.checkpoint.config import Kind, ModelConfig
from kvrelay.checkpoint.quantization import read_fp8
from kvrelay.checkpoint.rope import longest_context, rope_fields

Fields = dict[str, Any]
Reader = Callable[[Fields], ModelConfig]  # it refuses with a `ValueError` that names the field
Config = TypeVar("Config", bound=ModelConfig)

_KINDS: dict[str, Kind] = {"full_attention": "full", "sliding_attention": "window"}
_MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
# Other families' code in `transformers` ignores these, so they count only where a reader settles them.
_OF_SOME = *_MULTIPLIERS, "attn_logit_softcapping", "final_logit_softcapping", "activation", "experts", "layer_kinds"


def present(saved: Fields, **defaults: Any) -> Fields:
    """`defaults` are what `transformers` assumes where a config is silent. A null overrides one, and is left out."""
    return {name: value for name, value in (defaults | saved).items() if value is not None}


def require(fields: Fields, **only: Any) -> None:
    """Refuses a field that has another value than the only one that the model code handles. It may be absent."""
    for name, value in only.items():
        if fields.get(name, value) != value:
            raise ValueError(f"`{name}` must be {value!r}, not {fields[name]!r}")


def convert(fields: Fields, kind: type[Config], **settled: Any) -> Config:
    """`settled` is what the family's reader has decided, and wins over `fields`."""
    implied = {
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": fields["hidden_size"] // fields["num_attention_heads"],
        "dtype": fields.get("torch_dtype", "bfloat16"),
        "rope": rope_fields(fields),
    }
    derived = _head(fields) | {"fp8": read_fp8(fields), "max_position_embeddings": longest_context(fields)}
    common = {name: value for name, value in fields.items() if name not in _OF_SOME}
    return msgspec.convert(implied | common | derived | settled, kind)


def multipliers(fields: Fields) -> Fields:
    """The factors by which Granite scales embeddings, attention, residuals and logits."""
    return {"attention_multiplier": 1.0} | {name: fields[name] for name in _MULTIPLIERS if name in fields}


def windows(fields: Fields, slides: Callable[[int], bool]) -> Fields:
    """The `layer_kinds` and `sliding_window`. `slides` is the family's rule for a config without `layer_types`."""
    window, layers = fields.get("sliding_window"), range(fields["num_hidden_layers"])
    if unknown := set(fields.get("layer_types", ())) - _KINDS.keys():
        raise ValueError(f"`layer_types` has {', '.join(sorted(unknown))}")
    kinds = [_KINDS[name] for name in fields.get("layer_types", ())] or [
        "window" if slides(n) else "full" for n in layers
    ]
    if not window or window >= longest_context(fields) or "window" not in kinds:  # it never slides
        return {"layer_kinds": (), "sliding_window": None}
    return {"layer_kinds": kinds, "sliding_window": window}


def _head(fields: Fields) -> Fields:
    architecture = str(next(iter(fields.get("architectures", ())), ""))
    if not architecture.endswith("ForSequenceClassification"):
        return {"head": "none" if architecture.endswith("Model") else "tokens", "labels": ()}
    names = dict(fields.get("id2label", {}))
    count = len(names) or fields.get("num_labels", 2)
    return {"head": "classes", "labels": [names.get(str(index), f"LABEL_{index}") for index in range(count)]}
