"""Configs of Gemma 4's text model, alone or inside its multimodal wrapper."""

from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta

from kvrelay.checkpoint.config import CacheShape, Shard
from kvrelay.checkpoint.families.gemma import GemmaConfig
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    bool_fields,
    build_config,
    require,
    sliding_window_fields,
    with_defaults,
)
from kvrelay.checkpoint.rope import ProportionalRopeConfig, checked_rope
from kvrelay.checkpoint.towers import TowerReader, gemma4_tower, gemma4_unified_tower, with_tower
from kvrelay.checkpoint.wrappers import text_model_reader

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    _LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    _GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    """`num_key_value_heads` and `head_dim` are those of the local layers. Experts work beside a dense MLP."""

    rope: ProportionalRopeConfig
    local_rope: ProportionalRopeConfig
    num_global_key_value_heads: PositiveInt
    global_head_dim: PositiveInt
    attention_k_eq_v: bool  # in global layers, the key projection also gives the values
    num_kv_shared_layers: Annotated[int, Meta(ge=0)] = 0  # the last layers, which read the KV of earlier ones
    use_double_wide_mlp: bool  # in those layers
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0)] = 0  # of the per-layer embeddings
    vocab_size_per_layer_input: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if set(map(self.store_of, range(self.num_hidden_layers))) != self.caches.keys():
            raise ValueError("`num_kv_shared_layers` must leave a layer of each type with its own KV")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("`vocab_size_per_layer_input` must be at least `vocab_size`")

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def store_of(self, layer: int) -> str:
        """The name in `caches` of the store that the layer reads."""
        return "local" if layer in self.local_layers else "global"

    def projections_of(self, layer: int) -> Literal["qkv", "qk", "q"]:
        if self.shares_kv(layer):
            return "q"
        return "qk" if self.attention_k_eq_v and layer not in self.local_layers else "qkv"

    def attention_sizes(self, layer: int) -> tuple[int, int]:
        """The outputs of the layer's fused QKV projection, and the inputs of its output projection."""
        cache, heads = self.caches[self.store_of(layer)], self.num_attention_heads
        return (heads + (len(self.projections_of(layer)) - 1) * cache.heads) * cache.entry[-1], heads * cache.entry[-1]

    def mlp_width(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self.shares_kv(layer) else 1)

    @property
    def caches(self) -> dict[str, CacheShape]:
        """Local layers keep a store of their own also where their window never slides."""
        own, caches = range(self.num_hidden_layers - self.num_kv_shared_layers), {}
        sizes = {
            "global": (self.num_global_key_value_heads, self.global_head_dim),
            "local": (self.num_key_value_heads, self.head_dim),
        }
        for name, (heads, dim) in sizes.items():
            if layers := tuple(layer for layer in own if self.store_of(layer) == name):
                caches[name] = CacheShape(self.kind_of(layers[0]), layers, heads, (2, dim), self.window_of(layers[0]))
        return caches

    @property
    def qkv_size(self) -> int:
        """Of the widest layer."""
        return max((self.num_attention_heads + 2 * each.heads) * each.entry[-1] for each in self.caches.values())

    @property
    def mlp_parameters(self) -> int:
        dense = 3 * self.hidden_size * sum(map(self.mlp_width, range(self.num_hidden_layers)))
        return dense + (self.experts.parameters(self.hidden_size) if self.experts else 0)

    @property
    def layer_parameters(self) -> int:
        attention = sum(sum(self.attention_sizes(layer)) for layer in range(self.num_hidden_layers))
        per_layer_inputs = 2 * self.num_hidden_layers * self.hidden_size_per_layer_input
        return (attention + per_layer_inputs) * self.hidden_size + self.mlp_parameters

    @property
    def parameters(self) -> int:
        per_layer_inputs = self.num_hidden_layers * self.hidden_size_per_layer_input
        return super().parameters + (self.vocab_size + self.hidden_size) * per_layer_inputs

    @property
    def peak_activation_values(self) -> int:
        widening = 3 * (self.mlp_width(self.num_hidden_layers - 1) - self.intermediate_size)
        return super().peak_activation_values + widening + 3 * self.num_hidden_layers * self.hidden_size_per_layer_input

    def sharded(self, shard: Shard) -> Self:
        global_layers = msgspec.structs.replace(self, num_key_value_heads=self.num_global_key_value_heads)
        heads = GemmaConfig.sharded(global_layers, shard).num_key_value_heads
        return msgspec.structs.replace(super().sharded(shard), num_global_key_value_heads=heads)


def _gemma4_text(saved: ConfigFields) -> Gemma4Config:
    fields = with_defaults(saved, **_DEFAULTS)
    require(fields, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention="vision", rope_scaling=None)
    layers = range(fields["num_hidden_layers"])
    types = list(fields.get("layer_types") or (_LOCAL if (n + 1) % 6 else _GLOBAL for n in layers))
    fields["layer_types"] = types = [*types[:-1], _GLOBAL]  # as in `transformers`, whatever the config says
    return build_config(
        fields | bool_fields(fields, "attention_k_eq_v", "use_double_wide_mlp"),
        Gemma4Config,
        code="gemma4",
        activation="gelu",
        attention_multiplier=1.0,
        dtype="bfloat16",  # whatever it was saved in, as float16 would overflow
        final_logit_softcapping=fields.get("final_logit_softcapping"),
        local_layers=[n for n, name in enumerate(types) if name == _LOCAL],
        rope=_rope(fields, _GLOBAL),
        local_rope=_rope(fields, _LOCAL),
        experts=_experts(fields) if fields.get("enable_moe_block") else None,
        **_global_heads(fields, is_listed="per_layer_config" in saved),
        **bool_fields(fields, "attention_bias") | sliding_window_fields(fields, lambda _: True),
    )


def _gemma4_unified_text(saved: ConfigFields) -> Gemma4Config:
    """The 12B model has other defaults, and neither experts nor per-layer embeddings."""
    absent = {"enable_moe_block": False, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    return _gemma4_text({"max_position_embeddings": 262_144, "sliding_window": 1024} | saved | absent)


def _global_heads(fields: ConfigFields, is_listed: bool) -> ConfigFields:
    """The global layers' heads. Published configs have fields for them, and `transformers` saves them by layer."""
    local = {name: fields[name] for name in ("num_key_value_heads", "head_dim")}
    if is_listed:
        listed = {int(n): local | dict(each) for n, each in dict(fields.get("per_layer_config", {})).items()}
        heads = listed.get(len(fields["layer_types"]) - 1, local)
        expected = (heads if name == _GLOBAL else local for name in fields["layer_types"])
        if heads.keys() != local.keys() or any(listed.get(n, local) != each for n, each in enumerate(expected)):
            raise ValueError("`per_layer_config` may only give all global layers one head size and number of KV heads")
    else:
        count = fields.get("num_global_key_value_heads") if fields.get("attention_k_eq_v") else None
        heads = {"num_key_value_heads": count or local["num_key_value_heads"], "head_dim": fields["global_head_dim"]}
    return {"num_global_key_value_heads": heads["num_key_value_heads"], "global_head_dim": heads["head_dim"]}


def _rope(fields: ConfigFields, layer_type: str) -> ConfigFields:
    if layer_type not in fields["layer_types"]:
        return {}
    if not (rope := dict(fields.get("rope_parameters", _ROPES).get(layer_type) or {})).get("rope_theta"):
        raise ValueError(f"`rope_parameters` must have an entry for {layer_type}, with a `rope_theta`")
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) in ("default", "linear"):
        return checked_rope(fields | {"rope_parameters": rope})
    if rope_type != "proportional":
        raise ValueError(f"`rope_type` must be default, linear or proportional, not {rope_type!r}")
    turning = rope.get("partial_rotary_factor", fields.get("partial_rotary_factor", 1.0))
    return {
        "rope_type": "linear",
        "rope_theta": rope["rope_theta"],
        "factor": rope.get("factor", 1),
        "turning": turning,
    }


def _experts(fields: ConfigFields) -> ConfigFields:
    return {
        "layers": list(range(fields["num_hidden_layers"])),
        "count": fields["num_experts"],
        "per_token": fields["top_k_experts"],
        "width": fields["moe_intermediate_size"],
    }


def _wrapper(family: str, text_reader: ConfigReader, tower: TowerReader) -> ConfigReader:
    """As in `transformers`, the wrapper ties the LM head by default, whatever its text model says."""
    read = text_model_reader({family: text_reader})
    return with_tower(lambda saved: read({"tie_word_embeddings": True} | saved), tower, image_token=258_880)


READERS: dict[str, ConfigReader] = {
    "gemma4_text": _gemma4_text,
    "gemma4_unified_text": _gemma4_unified_text,
    "gemma4": _wrapper("gemma4_text", _gemma4_text, gemma4_tower),
    "gemma4_unified": _wrapper("gemma4_unified_text", _gemma4_unified_text, gemma4_unified_tower),
}
