"""Configs of the text models of Mistral's multimodal wrapper, `mistral3`.

Mistral Small 3 is a plain Mistral. Ministral 3 and Devstral 2 scale their queries by position. So does Mistral Small 4,
which has DeepSeek's attention and experts.
"""

from msgspec import Struct

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families import llama
from kvrelay.checkpoint.families.deepseek import (
    MLAConfig,
    deepseek_experts,
    expert_groups,
    layers_after_dense,
    read_mla,
    v3_fields,
)
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, build_config, require, with_defaults
from kvrelay.checkpoint.rope import checked_rope, rope_fields
from kvrelay.checkpoint.towers import pixtral_tower, with_tower
from kvrelay.checkpoint.wrappers import text_model_reader

_MISTRAL4_DEFAULTS = {
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "first_k_dense_replace": 0,
    "n_routed_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}


class QueryScaling(Struct, frozen=True):
    """A query is multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: PositiveInt


class Ministral3Config(ModelConfig, frozen=True, kw_only=True):
    query_scaling: QueryScaling


class Mistral4Config(MLAConfig, frozen=True, kw_only=True):
    query_scaling: QueryScaling


def _query_scaling(fields: ConfigFields) -> ConfigFields:
    rope, names = rope_fields(fields), ("llama_4_scaling_beta", "original_max_position_embeddings")
    if missing := [name for name in names if name not in rope]:
        raise ValueError(f"`rope_parameters` (or `rope_scaling`) must have `{missing[0]}`")
    return {"beta": rope[names[0]], "period": rope[names[1]]}


def _nested_mistral(saved: ConfigFields) -> ModelConfig:
    """`transformers` follows a Mistral's `layer_types` only if it is not within a wrapper."""
    llama.uniform_window(with_defaults(saved, sliding_window=4096))
    return llama.READERS["mistral"](saved)


def _ministral3(saved: ConfigFields) -> ModelConfig:
    fields = with_defaults(saved, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    require(fields, hidden_act="silu")
    window, scaling = llama.uniform_window(fields), _query_scaling(fields)
    return build_config(fields, Ministral3Config, code="ministral", query_scaling=scaling, **window)


def _mistral4(saved: ConfigFields) -> ModelConfig:
    fields = v3_fields(saved, **_MISTRAL4_DEFAULTS)
    normalized, groups = fields.get("norm_topk_prob", False), expert_groups(fields, judged_by=2)
    experts = deepseek_experts(fields, layers_after_dense(fields), normalized=normalized, groups=groups)
    rope = checked_rope(fields, fields["qk_rope_head_dim"] / (fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"]))
    return read_mla(fields, experts, Mistral4Config, rope=rope, query_scaling=_query_scaling(fields))


_TEXT_READERS: dict[str, ConfigReader] = {"ministral3": _ministral3, "mistral4": _mistral4}
_wrapped_text = text_model_reader({"mistral": _nested_mistral} | _TEXT_READERS)
READERS = _TEXT_READERS | {"mistral3": with_tower(_wrapped_text, pixtral_tower, image_token=10)}
