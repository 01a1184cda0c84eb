"""The config of a model that has no code here, and runs on the `transformers` backend.

A node may still refuse such a model while it loads.
"""

import dataclasses
import json
import re
from typing import Any

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.hf_config import ConfigFields, build_config, require, sliding_window_fields, with_defaults
from kvrelay.checkpoint.shard import Shard
from kvrelay.protocol.errors import StartupError

_REQUIRED = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"
_OPTIONAL = (
    *("num_key_value_heads", "head_dim", "intermediate_size", "num_experts_per_tok"),
    *("sliding_window", "layer_types", "attention_chunk_size", "id2label", "pad_token_id"),
)
_REFUSED = (
    *("is_encoder_decoder", "add_cross_attention", "text_config", "quantization_config", "kv_lora_rank", "alibi"),
    "attn_temperature_tuning",  # it goes by the length of the model's own cache, and only a long one would show that
)
# A checkpoint has no say in which code is run, or in what it returns.
_IGNORED_PREFIXES = (
    "_",
    "attn_implementation",
    "auto_map",
    "experts_implementation",
    "output_",
    "return_dict",
    "transformers_",
)
_NO_EFFECT_ON_OUTPUT = re.compile(
    r"source|(torch_)?dtype|architectures|use_cache|initializer_range|id2label|label2id|problem_type|"
    r"task_specific_params|(bos|eos|pad)_token_id|.*(dropout|pdrop).*"
)
_ROPE_TYPES = "default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope"
_WHY = "it runs on the model code of `transformers`"


class TransformersBackendConfig(ModelConfig, frozen=True, kw_only=True):
    source: str  # all fields, as JSON, for any may shape the KV
    num_experts_per_tok: int = 1

    @property
    def peak_activation_values(self) -> int:
        """A generous estimate, as nothing is fused and norms are computed in float32."""
        return max(2, self.num_experts_per_tok) * super().peak_activation_values

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return dict.fromkeys(("quantization", "kv_dtype", "lora", "max_loras"), _WHY)

    def computation(self) -> dict[str, Any]:
        """The fields as `transformers` reads them, since a config gains the defaults when it is saved again."""
        fields = super().computation() | pretrained_config(self.source).to_dict()
        return {name: value for name, value in fields.items() if not _NO_EFFECT_ON_OUTPUT.fullmatch(name)}

    def sharded(self, shard: Shard) -> "TransformersBackendConfig":
        if shard.tp_size > 1:
            raise StartupError(f"tensor parallelism does not work with {self.model_type}: {_WHY}")
        return self


def read_transformers_config(saved: ConfigFields) -> TransformersBackendConfig:
    require(saved, is_causal=True)
    if saved.get("use_bidirectional_attention") not in (None, False, "vision"):  # the last leaves text causal
        raise ValueError("`use_bidirectional_attention` is set, and only causal attention is supported")
    declared = _family_fields(saved)
    names = [name for name in sorted(saved) if name in declared or not name.startswith(_IGNORED_PREFIXES)]
    source = json.dumps({name: saved[name] for name in names})
    try:
        config = pretrained_config(source)
        fields = with_defaults({name: getattr(config, name, None) for name in (*_REQUIRED, *_OPTIONAL, *_REFUSED)})
    except Exception as error:  # each config validates itself in its own way
        raise ValueError(" ".join(str(error).split())) from error
    if refused := [name for name in _REFUSED if fields.get(name)]:
        raise ValueError(f"`{refused[0]}` does not work with {config.model_type}: {_WHY}")
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"{config.model_type} has no `{missing[0]}`, as a decoder with plain attention would")
    if config.model_type == "falcon":
        shares_one = config.multi_query and not config.new_decoder_architecture
        fields["num_key_value_heads"] = 1 if shares_one else config.num_kv_heads
    if fields.get("sliding_window") == 0:  # some families' way to say that there is none
        del fields["sliding_window"]
    fields["max_position_embeddings"] = _static_rope_context(config)
    fields["id2label"] = {str(number): name for number, name in fields.get("id2label", {}).items()}
    return build_config(
        {"intermediate_size": 4 * fields["hidden_size"], "architectures": [_architecture(config)]} | fields,
        TransformersBackendConfig,
        model_type=config.model_type,
        code="generic",
        dtype=saved.get("dtype") or saved.get("torch_dtype") or "bfloat16",
        source=source,
        rope={},  # the model's own code has it
        **sliding_window_fields(fields, lambda _: True),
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

    if (family := str(saved.get("model_type"))) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ValueError(f"model_type {family!r} is no decoder that `transformers` has; a checkpoint's code is not run")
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
    if not name.endswith(("ForCausalLM", "ForSequenceClassification", "Model")):
        raise ValueError(f"`architectures` has {name}, which neither generates, embeds nor classifies a sequence")
    return name
