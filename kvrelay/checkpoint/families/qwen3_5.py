"""Configs of Qwen3.5 and its successors, dense and MoE, and of Qwen3-Next. Most layers are gated delta nets."""

import msgspec

from kvrelay.checkpoint.config import LayerKind, ModelConfig
from kvrelay.checkpoint.families.hybrid import HybridConfig, layer_kinds
from kvrelay.checkpoint.families.llama import qwen_moe_layers
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, bool_fields, build_config, require, with_defaults
from kvrelay.checkpoint.rope import checked_rope, rope_fields
from kvrelay.checkpoint.towers import qwen_tower, with_tower
from kvrelay.checkpoint.wrappers import text_model_reader

_DEFAULTS = {"head_dim": 256, "num_attention_heads": 16, "max_position_embeddings": 32_768, "vocab_size": 248_320}
_DENSE = _DEFAULTS | {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4}
MOE_DEFAULTS = _DEFAULTS | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
MOE_DEFAULTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_NEXT = MOE_DEFAULTS | {
    "vocab_size": 151_936,
    "num_hidden_layers": 48,
    "intermediate_size": 5632,
    "norm_topk_prob": True,
}


class _DeltaNetFields(msgspec.Struct):
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = 4
    full_attention_interval: PositiveInt = 4

    def __post_init__(self) -> None:
        if not 2 <= self.linear_conv_kernel_dim <= 8:
            raise ValueError(f"`linear_conv_kernel_dim` must be from 2 to 8, not {self.linear_conv_kernel_dim}")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("`linear_num_key_heads` must divide `linear_num_value_heads`")

    def as_mamba(self) -> ConfigFields:
        """A gated delta net has the shape of a Mamba-2 layer whose x, B and C are values, keys and queries."""
        return {
            "n_heads": self.linear_num_value_heads,
            "d_head": self.linear_value_head_dim,
            "n_groups": self.linear_num_key_heads,
            "d_state": self.linear_key_head_dim,
            "d_conv": self.linear_conv_kernel_dim,
            "slices": self.linear_num_value_heads,  # so that a decode kernel's program has a head's state to itself
            "conv_bias": False,
            "proj_bias": False,
        }


class Qwen35Config(HybridConfig, frozen=True, kw_only=True):
    @property
    def layer_parameters(self) -> int:
        """Adds the projections to attention's output gate, to beta, and to the shared expert's gate."""
        kinds, gated_experts = self.layer_kinds, len(self.experts.layers) if self.experts else 0
        rows = kinds.count("full") * self.num_attention_heads * self.head_dim + gated_experts
        return super().layer_parameters + self.hidden_size * (rows + kinds.count("recurrent") * self.mamba.n_heads)

    @property
    def peak_activation_values(self) -> int:
        """Adds attention's output gate. The solved chunks of a delta net take no more than a Mamba-2 layer is given."""
        return super().peak_activation_values + self.num_attention_heads * self.head_dim


def read_delta_net(
    saved: ConfigFields,
    fields: ConfigFields,
    config_class: type[Qwen35Config] = Qwen35Config,
    code: str = "qwen3_5",
    **overrides: object,
) -> ModelConfig:
    """`fields` is `saved` with its defaults, and without its nulls."""
    require(fields, hidden_act="silu", number_of_conv_states=1)
    net, layers = msgspec.convert(fields, _DeltaNetFields), range(1, fields["num_hidden_layers"] + 1)
    kinds: list[LayerKind] = ["recurrent" if number % net.full_attention_interval else "full" for number in layers]
    outer = saved.get("partial_rotary_factor", 0.25)
    rotated: float = rope_fields(fields).get("partial_rotary_factor") or (1.0 if outer is None else outer)
    if not 0 < rotated <= 1:
        raise ValueError(f"`partial_rotary_factor` must be above 0 and at most 1, not {rotated}")
    return build_config(
        fields,
        config_class,
        code=code,
        layer_kinds=layer_kinds(fields["layer_types"]) if "layer_types" in fields else kinds,
        mamba=net.as_mamba(),
        rotated=rotated,
        rope=checked_rope(fields, rotated),  # for text, the three positions of M-RoPE are equal
        **bool_fields(fields, "attention_bias") | overrides,
    )


def read_experts(fields: ConfigFields, layers: list[int], normalized: bool) -> ConfigFields:
    return {
        "layers": layers,
        "count": fields["num_experts"],
        "per_token": fields["num_experts_per_tok"],
        "width": fields["moe_intermediate_size"],
        "shared_width": msgspec.convert(fields["shared_expert_intermediate_size"], PositiveInt),
        "normalized": normalized,
    }


def _dense(saved: ConfigFields) -> ModelConfig:
    return read_delta_net(saved, with_defaults(saved, intermediate_size=12_288, **_DENSE))


def _moe(saved: ConfigFields) -> ModelConfig:
    fields = with_defaults(saved, num_experts=256, num_experts_per_tok=8, **MOE_DEFAULTS)
    experts = read_experts(fields, list(range(fields["num_hidden_layers"])), normalized=True)
    return read_delta_net(saved, fields, experts=experts, intermediate_size=experts["shared_width"])


def _next(saved: ConfigFields) -> ModelConfig:
    fields = with_defaults(saved, num_experts=512, num_experts_per_tok=10, **_NEXT)
    layers = qwen_moe_layers(fields) if fields["num_experts"] else []
    return read_delta_net(
        saved, fields, experts=read_experts(fields, layers, fields.get("norm_topk_prob", False)) if layers else None
    )


def _wrapper(family: str, text_reader: ConfigReader) -> ConfigReader:
    tower = qwen_tower(mrope_section=(11, 11, 10), deepstack=None)
    return with_tower(text_model_reader({family: text_reader}), tower, image_token=248_056)


READERS: dict[str, ConfigReader] = {
    "qwen3_5_text": _dense,
    "qwen3_5_moe_text": _moe,
    "qwen3_5": _wrapper("qwen3_5_text", _dense),
    "qwen3_5_moe": _wrapper("qwen3_5_moe_text", _moe),
    "qwen3_next": _next,
}
