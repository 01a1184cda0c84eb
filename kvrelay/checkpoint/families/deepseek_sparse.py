"""Configs of DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer, which selects the tokens that MLA attends to."""

from kvrelay.checkpoint.config import LayerKind, ModelConfig
from kvrelay.checkpoint.families.deepseek import (
    MLAConfig,
    layers_of_type,
    listed_moe_layers,
    read_mla,
    v3_experts,
    v3_fields,
)
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, require, with_defaults

SCORES_PER_STEP_TOKEN = 4096  # in the buffer for an indexer's scores; a step that has more is scored in several passes

_SPARSE_LAYER_TYPES = {"indexed_attention", "deepseek_sparse_attention"}  # the second is the older name
_INDEXER_DEFAULTS = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_GLM_DEFAULTS = {
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "index_n_heads": 32,
}


class SparseMLAConfig(MLAConfig, frozen=True, kw_only=True):
    """A token's index key follows its latent in one cache entry, so pages are sent and stored as any others are."""

    index_topk: PositiveInt
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    is_indexer_interleaved: bool
    indexer_layers: tuple[int, ...]  # any other layer uses the selection of the last of these before it

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.q_lora_rank:
            raise ValueError("`q_lora_rank` must be set, as the indexer's queries come from that latent")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError(f"`index_head_dim` must be at least `qk_rope_head_dim`, not {self.index_head_dim}")

    def cache_entry(self, kind: LayerKind) -> tuple[int, tuple[int, ...]]:
        return 1, (self.latent_size + self.index_head_dim,)

    @property
    def layer_parameters(self) -> int:
        heads, dim = self.index_n_heads, self.index_head_dim
        indexer = heads * dim * (self.q_lora_rank or 0) + (heads + dim) * self.hidden_size
        return super().layer_parameters + len(self.indexer_layers) * indexer

    @property
    def peak_activation_values(self) -> int:
        """Adds the index queries, the selection with its mask, and the two buffers of 32-bit scores.

        The buffers never grow, and sizing doubles this figure, so one value stands for each 32 bits of them.
        """
        indexer = self.index_n_heads * self.index_head_dim + 3 * self.index_topk + 2 * SCORES_PER_STEP_TOKEN
        return super().peak_activation_values + indexer


def _sparse_fields(saved: ConfigFields, **defaults: object) -> ConfigFields:
    fields = v3_fields(saved, **_INDEXER_DEFAULTS | defaults)
    if "num_experts" in fields and "num_local_experts" not in fields:
        fields["n_routed_experts"] = fields["num_experts"]
    if not set(fields.pop("layer_types", ())) <= _SPARSE_LAYER_TYPES:
        raise ValueError("`layer_types` must be indexed_attention throughout")
    # `transformers` reads neither of these in a family that always has layer types.
    return with_defaults(fields | {"sliding_window": None, "attention_chunk_size": None})


def _read(fields: ConfigFields, indexer_layers: list[int], is_indexer_interleaved: bool) -> ModelConfig:
    # `transformers` ignores these two fields and other servers do not, so there would be no right answer.
    require(fields, rope_interleave=True, indexer_rope_interleave=is_indexer_interleaved)
    return read_mla(
        fields,
        v3_experts(fields, listed_moe_layers(fields)),
        SparseMLAConfig,
        rope_interleave=True,
        is_indexer_interleaved=is_indexer_interleaved,
        indexer_layers=indexer_layers,
    )


def _deepseek_v32(saved: ConfigFields) -> ModelConfig:
    fields = _sparse_fields(saved)
    return _read(fields, list(range(fields["num_hidden_layers"])), is_indexer_interleaved=False)


def _glm5(saved: ConfigFields) -> ModelConfig:
    fields = _sparse_fields(saved, **_GLM_DEFAULTS)
    return _read(fields, _glm_indexer_layers(fields), is_indexer_interleaved=True)


def _glm_indexer_layers(fields: ConfigFields) -> list[int]:
    """They are listed, or spelt in letters, or are the first few and then one in every `index_topk_freq`."""
    name = next((each for each in ("indexer_types", "index_topk_pattern") if each in fields), None)
    if not name:
        period, first = max(1, fields.get("index_topk_freq", 1)), fields.get("index_skip_topk_offset", 2)
        layers = [n for n in range(fields["num_hidden_layers"]) if n < first or (n + 1 - first) % period == 0]
    else:
        layers = layers_of_type(fields, name, *("FS" if isinstance(fields[name], str) else ("full", "shared")))
    if 0 not in layers:
        raise ValueError(f"`{name or 'index_skip_topk_offset'}` must give the first layer an indexer")
    return layers


READERS: dict[str, ConfigReader] = {"deepseek_v32": _deepseek_v32, "glm_moe_dsa": _glm5}
