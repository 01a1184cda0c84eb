"""Configs of DeepSeek-V4, whose layers attend to a sliding window and to a compressed cache, and its tensor names."""

import re
from typing import Annotated, NamedTuple, Self

import msgspec
from msgspec import Meta

from kvrelay.checkpoint.config import CacheShape, ModelConfig, Shard
from kvrelay.checkpoint.families.deepseek import deepseek_experts, layers_of_type
from kvrelay.checkpoint.families.deepseek_sparse import SCORES_PER_STEP_TOKEN
from kvrelay.checkpoint.field_types import PositiveFloat, PositiveInt
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    build_config,
    require,
    resolve_aliases,
    with_defaults,
)
from kvrelay.checkpoint.quantization import MXFP4, DeclaredScheme, QuantizationConfig, read_quantization
from kvrelay.checkpoint.rope import RopeConfig, checked_rope
from kvrelay.protocol.errors import StartupError

_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_TYPES_BY_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}
_DEFAULTS: ConfigFields = {"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
_DEFAULTS |= {"sliding_window": 128, "compress_rope_theta": 160_000.0}
_DEFAULTS |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
_DEFAULTS |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
_DEFAULTS |= {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
_DEFAULTS |= {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 10.0}

# From DeepSeek's names to those of a model that `transformers` has loaded, in order. It saves a mix of the two.
_RENAMES = [
    (re.compile(pattern), name)
    for pattern, name in {
        r"^embed\.": "embed_tokens.",
        r"^head\.": "lm_head.",
        r"^hc_head_": "hc_head.hc_",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"(?<!_hc)\.scale$": ".weight_scale",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.attn\.indexer\.(compressor\.)?": ".attn.compressor.indexer.",
        r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
        r"\.attn\.": ".self_attn.",
        r"\.attn_sink$": ".sinks",
        r"\.ape$": ".position_bias",
        r"\.norm\.": ".kv_norm.",
        r"\.q_norm\.": ".q_a_norm.",
        r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
        r"\.ffn\.": ".mlp.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }.items()
]


class Compression(NamedTuple):
    """How a layer compresses its cache: each `ratio` tokens make one entry."""

    ratio: int
    is_sparse: (
        bool  # CSA, and not HCA: an entry also pools the tokens of the one before, and an indexer selects entries
    )

    @property
    def pooled_groups(self) -> int:
        """The groups of `ratio` tokens that an entry pools. A token has a value and a gate for each."""
        return 1 + self.is_sparse

    @property
    def entry_store(self) -> str:
        return "sparse entries" if self.is_sparse else "heavy entries"

    @property
    def pending_store(self) -> str:
        return "sparse pending" if self.is_sparse else "heavy pending"


class DeepseekV4Config(ModelConfig, frozen=True, kw_only=True):
    """`rope` is that of the layers with a compressed cache, and `intermediate_size` that of the shared expert."""

    window: Annotated[int, Meta(ge=2)]  # not `sliding_window`, as no context is short enough to do without the pool
    window_rope: RopeConfig  # of the layers that have only the window
    qk_rope_head_dim: PositiveInt  # the last values of a head, which are rotated
    compressions: tuple[Compression | None, ...]  # by layer
    q_lora_rank: PositiveInt
    o_groups: PositiveInt  # of heads, each with its own first output projection
    o_lora_rank: PositiveInt
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt
    hc_mult: PositiveInt  # residual streams
    hc_sinkhorn_iters: PositiveInt
    hc_eps: PositiveFloat
    hash_layers: tuple[int, ...]  # whose experts a table chooses, by the token's id
    swiglu_limit: PositiveFloat

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_attention_heads % self.o_groups:
            raise ValueError(f"`o_groups` must divide `num_attention_heads`, and {self.o_groups} does not")
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > min(self.head_dim, self.index_head_dim):
            raise ValueError(
                f"`qk_rope_head_dim` or `partial_rotary_factor` rotates {self.qk_rope_head_dim} values, which must be "
                "even and fit `head_dim` and `index_head_dim`"
            )

    @property
    def residual_size(self) -> int:
        return self.hc_mult * self.hidden_size

    def tensor_name(self, saved: str) -> str:
        for pattern, name in _RENAMES:
            saved = pattern.sub(name, saved)
        return saved

    def entry_size(self, compression: Compression) -> int:
        """A compressed entry, followed by any index key."""
        return self.head_dim + compression.is_sparse * self.index_head_dim

    def pending_size(self, compression: Compression) -> int:
        """A token's values and gates, which are kept until its entries are complete."""
        return 2 * compression.pooled_groups * self.entry_size(compression)

    def store_layers(self, layer: int) -> tuple[int, int, int]:
        """A layer's numbers in its stores: that of the window, that of the entries, and that of pending tokens."""
        return layer, layer + self.num_hidden_layers, layer + 2 * self.num_hidden_layers

    @property
    def caches(self) -> dict[str, CacheShape]:
        layers = tuple(range(self.num_hidden_layers))
        caches = {"window": CacheShape("window", layers, 1, (self.head_dim,), self.window)}
        for kind in sorted(filter(None, set(self.compressions))):
            own = (self.store_layers(layer) for layer, each in enumerate(self.compressions) if each == kind)
            (_, entries, pending), pooled = zip(*own, strict=True), kind.pooled_groups * kind.ratio
            caches[kind.entry_store] = CacheShape("full", entries, 1, (self.entry_size(kind),), None, kind.ratio)
            caches[kind.pending_store] = CacheShape("window", pending, 1, (self.pending_size(kind),), pooled)
        return dict(sorted(caches.items()))

    @property
    def mlp_parameters(self) -> int:
        return super().mlp_parameters + self.num_hidden_layers * 3 * self.hidden_size * self.intermediate_size

    @property
    def layer_parameters(self) -> int:
        hidden, heads, streams = self.hidden_size, self.num_attention_heads * self.head_dim, self.hc_mult
        attention = hidden * (self.q_lora_rank + self.head_dim + self.o_groups * self.o_lora_rank)
        attention += heads * (self.q_lora_rank + self.o_lora_rank)
        mixing = streams**2 * hidden * (2 * (2 + streams) * self.num_hidden_layers + 1)
        indexer = self.index_n_heads * (self.index_head_dim * self.q_lora_rank + hidden)
        compressors = (hidden * self.pending_size(x) + x.is_sparse * indexer for x in filter(None, self.compressions))
        return self.num_hidden_layers * attention + mixing + sum(compressors) + self.mlp_parameters

    @property
    def peak_activation_values(self) -> int:
        """Adds the streams twice, two copies of the heads, the pending values, and the indexer as in V3.2."""
        heads, pending = self.num_attention_heads * self.head_dim, 4 * (self.head_dim + self.index_head_dim)
        indexer = self.index_n_heads * self.index_head_dim + 2 * self.index_topk + 2 * SCORES_PER_STEP_TOKEN
        return super().peak_activation_values + 2 * self.hc_mult * self.hidden_size + 2 * heads + pending + indexer

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return {
            "kv_dtype": "its cache is compressed already, and nothing bounds its pending values for FP8",
            **dict.fromkeys(("lora", "max_loras"), "none of its projections can be adapted"),
        }

    def sharded(self, shard: Shard) -> Self:
        if self.o_groups % shard.tp_size and shard.tp_size % self.o_groups:
            raise StartupError(f"{self.o_groups} groups of heads cannot be split over {shard.tp_size} ranks")
        ungrouped = ModelConfig.sharded(msgspec.structs.replace(self, o_groups=1), shard)
        return msgspec.structs.replace(ungrouped, o_groups=len(shard.kv_heads(self.o_groups)))


def _compressions(fields: ConfigFields) -> list[Compression | None]:
    """A list may go on past the last layer, for the multi-token prediction (MTP) layers."""
    count = fields["num_hidden_layers"]
    if "layer_types" in fields:
        name, types = "layer_types", fields["layer_types"][:count]
    elif "compress_ratios" in fields:
        name, types = "compress_ratios", [_TYPES_BY_RATIO.get(each) for each in fields["compress_ratios"][:count]]
    else:
        name, types = "", [_SPARSE if layer > 2 and layer % 2 else _HEAVY for layer in range(count)]
    if len(types) != count or not set(types) <= set(_TYPES_BY_RATIO.values()):
        choices = _TYPES_BY_RATIO.values() if name == "layer_types" else _TYPES_BY_RATIO
        raise ValueError(f"`{name}` must have one of {', '.join(map(str, choices))} for each of `num_hidden_layers`")
    ratios = dict(fields.get("compress_rates", {_SPARSE: 4, _HEAVY: 128}))
    ratios |= with_defaults({_SPARSE: fields.get("compress_rate_csa"), _HEAVY: fields.get("compress_rate_hca")})
    if not all(isinstance(ratios.get(each), int) and ratios[each] > 1 for each in set(types) - {_SLIDING}):
        raise ValueError("`compress_rates`, `compress_rate_csa` and `compress_rate_hca` must give rates of at least 2")
    return [None if each == _SLIDING else Compression(ratios[each], each == _SPARSE) for each in types]


def _hash_layers(fields: ConfigFields) -> list[int]:
    count = fields["num_hidden_layers"]
    if "mlp_layer_types" not in fields:
        return list(range(min(count, fields.get("num_hash_layers", 3))))
    listed = fields | {"mlp_layer_types": fields["mlp_layer_types"][:count]}
    return layers_of_type(listed, "mlp_layer_types", "hash_moe", "moe")


def _ropes(fields: ConfigFields) -> ConfigFields:
    """DeepSeek's configs scale only the compressed layers' RoPE. `transformers` saves an entry for each of the two."""
    saved = dict(fields.get("rope_scaling") or fields.get("rope_parameters", {}))
    share = fields["qk_rope_head_dim"] / fields["head_dim"] if "qk_rope_head_dim" in fields else 1 / 8
    share = fields.get("partial_rotary_factor", share)
    if not all(isinstance(saved.get(name), dict) for name in ("main", "compress")):
        compress = {"attention_factor": 1.0} | saved | {"rope_theta": fields["compress_rope_theta"]}
        saved = {"main": {}, "compress": compress | {"partial_rotary_factor": share}}
        if "yarn" not in (compress.get("type"), compress.get("rope_type")):
            del saved["compress"]["attention_factor"]
    outer = {name: fields[name] for name in ("rope_theta", "max_position_embeddings") if name in fields}
    main, compress = (checked_rope(outer | {"rope_parameters": saved[name]}, share) for name in ("main", "compress"))
    return {"window_rope": main, "rope": compress, "qk_rope_head_dim": int(fields["head_dim"] * share)}


def _quantization(fields: ConfigFields) -> QuantizationConfig | None:
    """Beside the FP8 that `quantization_config` declares, the routed experts may be in MXFP4.

    The first release has them so without an `expert_dtype`. Its `scale_fmt` tells it from other FP8 checkpoints.
    """
    declared = read_quantization(fields)
    if not declared or declared.method != "fp8":
        return declared
    stated = fields | fields["quantization_config"]
    if stated.get("expert_dtype", "fp4" if stated.get("scale_fmt") == "ue8m0" else None) != "fp4":
        return declared
    return msgspec.structs.replace(declared, declared=(DeclaredScheme(MXFP4), *declared.declared))


def _read(saved: ConfigFields) -> ModelConfig:
    saved = resolve_aliases(saved, num_local_experts="n_routed_experts", intermediate_size="moe_intermediate_size")
    fields = with_defaults(saved, **_DEFAULTS)
    # `transformers` ignores the first four and DeepSeek's own code does not, so there would be no right answer.
    require(fields, num_key_value_heads=1, n_shared_experts=1, norm_topk_prob=True, attention_bias=False)
    require(fields, hidden_act="silu", mlp_bias=False)
    if (scoring := fields["scoring_func"]) != "sigmoid":
        require(fields, scoring_func="sqrtsoftplus")
    layers = list(range(fields["num_hidden_layers"]))
    experts = deepseek_experts(fields | {"n_shared_experts": 0}, layers, scoring=scoring, biased=True)
    if not isinstance(window := fields.get("sliding_window"), int) or window < 2:
        raise ValueError(f"`sliding_window` must be at least 2, not {window}")
    return build_config(
        fields,
        DeepseekV4Config,
        code="deepseek_v4",
        num_key_value_heads=1,
        intermediate_size=fields["moe_intermediate_size"],
        max_position_embeddings=fields["max_position_embeddings"],
        window=window,
        compressions=_compressions(fields),
        hash_layers=_hash_layers(fields),
        experts=experts,
        quantization=_quantization(fields),
        **_ropes(fields),
    )


READERS: dict[str, ConfigReader] = {"deepseek_v4": _read}
