"""Configs of Qwen4, dense and MoE: Qwen3.5 with several residual streams, and an indexer in each attention layer."""

from typing import Annotated, Literal, Self

import msgspec

from kvrelay.checkpoint.config import CacheShape, ModelConfig, Shard
from kvrelay.checkpoint.families.deepseek_sparse import SCORES_PER_STEP_TOKEN
from kvrelay.checkpoint.families.qwen3_5 import MOE_DEFAULTS, Qwen35Config, read_delta_net, read_experts
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, require, with_defaults
from kvrelay.checkpoint.ngrams import NGramConfig
from kvrelay.checkpoint.wrappers import text_model_reader

_INDEXED = "indexed_attention", "qwen_sparse_attention"  # the second is the older name
_DEFAULTS = MOE_DEFAULTS | {"hc_count": 4, "hc_lowrank": 320}
_DEFAULTS |= {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


class Qwen4Config(Qwen35Config, frozen=True, kw_only=True):
    hc_count: Annotated[int, msgspec.Meta(ge=2)]  # residual streams
    hc_lowrank: PositiveInt
    indexer_n_heads: PositiveInt
    indexer_head_dim: PositiveInt
    indexer_budget: PositiveInt  # the tokens that a query attends to, besides those of its own incomplete block
    indexer_compress_ratio: PositiveInt  # the tokens of a block
    output_gate_type: Literal["silu", "sigmoid"] = "silu"  # of the delta nets

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("`indexer_compress_ratio` must divide `indexer_budget`")
        if self.indexer_head_dim < self.rotary_dim or self.indexer_head_dim % 2:
            raise ValueError(f"`indexer_head_dim` must be even, and cover the {self.rotary_dim} dimensions of RoPE")

    @property
    def caches(self) -> dict[str, CacheShape]:
        """The index keys have a store of their own. Its layers are numbered as if they came after the model's."""
        caches = super().caches
        if layers := tuple(self.num_hidden_layers + n for n, kind in enumerate(self.layer_kinds) if kind == "full"):
            caches["index"] = CacheShape("full", layers, 1, (self.indexer_head_dim,))
        return caches

    @property
    def residual_size(self) -> int:
        return self.hc_count * self.hidden_size

    @property
    def layer_parameters(self) -> int:
        blocks, streams = 2 * self.num_hidden_layers, self.hc_count
        mixing = streams * ((blocks + 1) * 2 * self.hc_lowrank + blocks * streams)
        indexers = self.layer_kinds.count("full") * (self.indexer_n_heads + 1) * self.indexer_head_dim
        return super().layer_parameters + self.hidden_size * (mixing + indexers)

    @property
    def peak_activation_values(self) -> int:
        """Adds the streams with their norms and gates, and the indexer's queries, scores and selection."""
        indexer = self.indexer_n_heads * self.indexer_head_dim + 2 * SCORES_PER_STEP_TOKEN + self.indexer_budget
        return super().peak_activation_values + 3 * self.hc_count * self.hidden_size + indexer

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return {"kv_dtype": "its index keys are cached before their norm, so nothing bounds them for FP8"}


class Qwen4NGramConfig(Qwen4Config, frozen=True, kw_only=True):
    """A model in which some layers have n-gram embeddings."""

    ngrams: NGramConfig
    table_values: int  # of all their tables

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = dict(enumerate(self.layer_kinds, 1))
        if any(kinds.get(layer) != "recurrent" for layer in self.ngrams.ple_layer_ids):
            raise ValueError("`ple_layer_ids` must name layers of linear attention, counted from 1")
        if self.vocab_size > 2**24:
            raise ValueError("with `ple_layer_ids`, `vocab_size` must be at most 2**24, as states are in float32")

    @property
    def ngram_layers(self) -> list[int]:
        """The layer that each table is added before."""
        return [number - 1 for number in self.ngrams.ple_layer_ids]

    def table_parameters(self, layers: range) -> int:
        return self.table_values * sum(n in layers for n in self.ngram_layers) // len(self.ngram_layers)

    @property
    def caches(self) -> dict[str, CacheShape]:
        """The n-gram embeddings have recurrent states of their own, which are numbered after the index keys."""
        layers = tuple(2 * self.num_hidden_layers + n for n in sorted(self.ngram_layers))
        state = self.ngrams.state_values(self.hc_count * self.hidden_size)
        return super().caches | {"ngrams": CacheShape("recurrent", layers, 1, (state,))}

    @property
    def parameters(self) -> int:
        projections = (self.hc_count + 1) * self.hidden_size * self.ngrams.ple_embed_dim
        return super().parameters + len(self.ngrams.ple_layer_ids) * projections + self.table_values

    @property
    def peak_activation_values(self) -> int:
        """The streams are there once for each tap of the convolution, and a few times more."""
        copies = self.ngrams.ple_conv_kernel_size + 6
        return max(super().peak_activation_values, copies * self.hc_count * self.hidden_size)

    def sharded(self, shard: Shard) -> Self:
        return msgspec.structs.replace(super().sharded(shard), table_values=len(shard.part(self.table_values)))


def _ngrams(fields: ConfigFields) -> ConfigFields:
    """The further fields of a `Qwen4NGramConfig`. Of several EOS tokens, the first counts."""
    eos = fields.get("eos_token_id")
    stated = {"ple_embed_dim": fields["hidden_size"]} | fields | {"ple_layer_ids": sorted(set(fields["ple_layer_ids"]))}
    ngrams = msgspec.convert(stated | {"eos_token_id": eos[0] if isinstance(eos, list) and eos else eos}, NGramConfig)
    tables = map(ngrams.table_shape, range(len(ngrams.ple_layer_ids)))
    return {"ngrams": ngrams, "table_values": sum(rows * width for rows, width in tables)}


def _read(saved: ConfigFields, fields: ConfigFields, **overrides: object) -> ModelConfig:
    require(fields, indexer_kv_heads=1)
    if "layer_types" in fields:
        fields["layer_types"] = ["full_attention" if x in _INDEXED else x for x in fields["layer_types"]]
    config_class = Qwen4NGramConfig if "ngrams" in overrides else Qwen4Config
    return read_delta_net({"partial_rotary_factor": 1.0} | saved, fields, config_class, code="qwen4", **overrides)


def _dense(saved: ConfigFields) -> ModelConfig:
    return _read(saved, with_defaults(saved, intermediate_size=12_288, indexer_n_heads=16, **_DEFAULTS))


def _moe(saved: ConfigFields) -> ModelConfig:
    defaults = {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True, "indexer_n_heads": 4}
    fields = with_defaults(saved, **_DEFAULTS | defaults)
    experts = read_experts(fields, list(range(fields["num_hidden_layers"])), fields.get("norm_topk_prob", False))
    if ngrams := _ngrams(fields) if fields.get("ple_layer_ids") else {}:
        fields.pop("number_of_conv_states", None)  # `transformers` counts their states in it
    return _read(saved, fields, experts=experts, intermediate_size=experts["shared_width"], **ngrams)


READERS: dict[str, ConfigReader] = {
    "qwen4_text": _dense,
    "qwen4_moe_text": _moe,
    "qwen4_exp_text": _moe,
    "qwen4": text_model_reader({"qwen4_text": _dense}),
    "qwen4_moe": text_model_reader({"qwen4_moe_text": _moe}),
    "qwen4_exp": text_model_reader({"qwen4_exp_text": _moe}),
}
