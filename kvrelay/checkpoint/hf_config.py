"""Turns the fields of a Hugging Face `config.json` into a `ModelConfig`.

The readers in `families/` share these helpers. A model without a reader is read here, for the `transformers` backend.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import msgspec

from kvrelay.checkpoint.config import LayerKind, ModelConfig
from kvrelay.checkpoint.quantization import read_quantization
from kvrelay.checkpoint.rope import checked_rope, longest_context

ConfigFields = dict[str, Any]
ConfigReader = Callable[[ConfigFields], ModelConfig]  # raises a `ValueError` that names the unsupported field
ConfigT = TypeVar("ConfigT", bound=ModelConfig)

NEEDS_A_FAMILY = "it needs a built-in family, which CONTRIBUTING.md says how to add"

_KINDS: dict[str, LayerKind] = {"full_attention": "full", "sliding_attention": "window"}
_MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
# These mean the same in every family. Any other field of a `ModelConfig` is set only if the family's reader passes it.
_COMMON = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings", "dtype"),
}
_FAMILY_SPECIFIC = set(ModelConfig.__struct_fields__) - _COMMON
_READ_BY_GEMMA4 = "per_layer_config", "num_kv_shared_layers"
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
    applied = _READ_BY_GEMMA4 if str(saved.get("model_type")).startswith("gemma4") else ()
    for name in ("kv_sharing_modes", *_READ_BY_GEMMA4):
        if saved.get(name) and name not in applied:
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
        "quantization": read_quantization(fields),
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
        raise ValueError(f"`layer_types` has {', '.join(sorted(unknown))}; {NEEDS_A_FAMILY}")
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


# All that follows is for the `transformers` backend.
_REQUIRED = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"
_OPTIONAL = (
    *("num_key_value_heads", "head_dim", "intermediate_size", "num_experts_per_tok"),
    *("sliding_window", "layer_types", "attention_chunk_size", "pad_token_id"),
    *("is_causal", "use_bidirectional_attention", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"),
)
_REFUSED = (
    *("is_encoder_decoder", "add_cross_attention", "alibi"),
    "index_topk",  # sparse attention, which is dense in a short context
    "attn_temperature_tuning",  # it goes by the length of the model's own cache, and only a long one would show that
)
# A checkpoint has no say in which code is run, or in what it returns.
_IGNORED_PREFIXES = (
    "_",
    "attn_implementation",
    "auto_map",
    "experts_implementation",
    "output_",
    "quantization_config",  # kvrelay reads quantized weights itself
    "return_dict",
    "transformers_",
)
_NO_EFFECT_ON_OUTPUT = re.compile(
    r"source|(torch_)?dtype|architectures|use_cache|initializer_range|id2label|label2id|problem_type|"
    r"(vision|audio)_config|task_specific_params|(bos|eos|pad)_token_id|.*(dropout|pdrop).*"
)
_ROPE_TYPES = "default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope"
_WHY = "it runs on the model code of `transformers`"


class TransformersBackendConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of a model that runs on the code of `transformers`. A node may still refuse it while it loads."""

    source: str  # all fields, as JSON, for any may shape the KV
    num_experts_per_tok: int = 1

    @property
    def peak_activation_values(self) -> int:
        """A generous estimate, as nothing is fused and norms are computed in float32."""
        return max(2, self.num_experts_per_tok) * super().peak_activation_values

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return {"kv_dtype": _WHY}

    def computation(self) -> dict[str, Any]:
        """The fields as `transformers` reads them, since a config gains the defaults when it is saved again."""
        return _with_effect(super().computation() | pretrained_config(self.source).to_dict())


def _with_effect(fields: ConfigFields) -> ConfigFields:
    return {
        name: _with_effect(value) if name == "text_config" and value else value
        for name, value in fields.items()
        if not _NO_EFFECT_ON_OUTPUT.fullmatch(name)
    }


def read_transformers_config(saved: ConfigFields) -> TransformersBackendConfig:
    """Of a multimodal wrapper, the fields are its text model's. Its own code is run too, as it has the LM head."""
    source = json.dumps(_without_ignored(saved, _family_fields(saved)))
    try:
        whole = pretrained_config(source)
        config = whole.text_config if is_wrapper_type(whole.model_type) else whole
        fields = with_defaults({name: getattr(config, name, None) for name in (*_REQUIRED, *_OPTIONAL, *_REFUSED)})
    except Exception as error:  # each config validates itself in its own way
        raise ValueError(" ".join(str(error).split())) from error
    require(fields, is_causal=True)
    if fields.get("use_bidirectional_attention") not in (None, False, "vision"):  # the last leaves text causal
        raise ValueError("`use_bidirectional_attention` is set, and only causal attention is supported")
    if refused := [name for name in _REFUSED if fields.get(name)]:
        raise ValueError(f"`{refused[0]}` is set in this {config.model_type}; {NEEDS_A_FAMILY}")
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"{config.model_type} has no `{missing[0]}`, as plain attention would; {NEEDS_A_FAMILY}")
    if config.model_type == "falcon":
        shares_one = config.multi_query and not config.new_decoder_architecture
        fields["num_key_value_heads"] = 1 if shares_one else config.num_kv_heads
    if fields.get("kv_lora_rank"):  # the model's code expands its latents, so each head has its own keys and values
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        fields["head_dim"] = fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"]
    if fields.get("sliding_window") == 0:  # some families' way to say that there is none
        del fields["sliding_window"]
    fields["max_position_embeddings"] = _static_rope_context(config)
    fields["id2label"] = {str(number): name for number, name in (whole.id2label or {}).items()}
    text = dict(saved.get("text_config") or {})
    fields["quantization_config"] = saved.get("quantization_config") or text.get("quantization_config")
    fields["dtype"] = saved.get("dtype") or saved.get("torch_dtype") or "bfloat16"
    return build_config(
        {"intermediate_size": 4 * fields["hidden_size"], "architectures": [_architecture(whole)]} | fields,
        TransformersBackendConfig,
        model_type=whole.model_type,
        code="generic",
        source=source,
        rope={},  # the model's own code has it
        **sliding_window_fields(fields, lambda _: True),
    )


def _without_ignored(saved: ConfigFields, declared: Collection[str] = ()) -> ConfigFields:
    """Also filters the configs that a wrapper nests."""
    kept = {name: saved[name] for name in sorted(saved) if name in declared or not name.startswith(_IGNORED_PREFIXES)}
    return {
        name: _without_ignored(value) if name.endswith("_config") and isinstance(value, dict) else value
        for name, value in kept.items()
    }


def is_wrapper_type(model_type: str) -> bool:
    """Whether `transformers` has this type as a multimodal wrapper around a text model."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

    return (
        model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and "text_config" in CONFIG_MAPPING[model_type].sub_configs
    )


def pretrained_config(source: str) -> Any:
    """The `PreTrainedConfig` for the JSON in `TransformersBackendConfig.source`."""
    saved = json.loads(source, object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each)
    return _config_class(saved).from_dict(saved)


def _family_fields(saved: ConfigFields) -> set[str]:
    """The fields that a family declares for its own layers, such as OPT's `_remove_final_layer_norm`."""
    from transformers import PreTrainedConfig

    own, shared = (
        {field.name for field in dataclasses.fields(kind)} for kind in (_config_class(saved), PreTrainedConfig)
    )
    return own - shared - {"output_router_logits", "output_attentions"}


def _config_class(saved: ConfigFields) -> Any:
    # Slow to import, and the families that have code here do not need it.
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family = str(saved.get("model_type"))
    if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_wrapper_type(family):
        raise ValueError(
            f"model_type {family!r} is no decoder that `transformers` has, and a checkpoint's code is not run; "
            "upgrade `transformers` if a later release has it"
        )
    return CONFIG_MAPPING[family]


def _static_rope_context(config: Any) -> int:
    """The longest context that is safe: beyond it, `dynamic` and `longrope` change the rotation of cached keys too."""
    saved = getattr(config, "rope_parameters", None) or {}
    lengths = [config.max_position_embeddings]
    for rope in [each for each in saved.values() if isinstance(each, dict)] or [saved]:
        if (rope_type := rope.get("rope_type", "default")) not in _ROPE_TYPES:
            raise ValueError(f"`rope_type` {rope_type!r} is none of {', '.join(_ROPE_TYPES)}")
        if rope_type == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
    return int(min(lengths))


def _architecture(config: Any) -> str:
    """The first of `architectures`, with an old suffix such as GPT-2's spelt as newer families do."""
    name = str(next(iter(config.architectures or ()), "ForCausalLM")).replace("LMHeadModel", "ForCausalLM")
    if not name.endswith(("ForCausalLM", "ForConditionalGeneration", "ForSequenceClassification", "Model")):
        raise ValueError(f"`architectures` has {name}, which neither generates, embeds nor classifies a sequence")
    return name
