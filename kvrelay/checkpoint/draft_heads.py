"""Configs of draft heads, which draft from the target model's hidden states: MTP, EAGLE-3, DFlash and DSpark.

A head's `config.json` is in its authors' layout or in that of the `speculators` library. An MTP layer has none of its
own, as it lies in the target's checkpoint.
"""

from collections.abc import Collection
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvrelay.checkpoint.config import CacheShape, ModelConfig
from kvrelay.checkpoint.families import read_fields
from kvrelay.checkpoint.families.deepseek_sparse import SparseMLAConfig
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import ConfigFields, require, with_defaults
from kvrelay.checkpoint.rope import rope_fields

_MTP_CODES = "deepseek", "glm", "qwen3_5"
_AUTHORS_KINDS = {
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Qwen3Eagle3Model": "eagle3",
    "DFlashDraftModel": "dflash",
    "Qwen3DSparkModel": "dspark",
}
_HEAD_FIELDS = "speculators_model_type", "draft_vocab_size", "dflash_config", "target_layer_ids"  # no model has these


class DraftHeadConfig(ModelConfig, frozen=True, kw_only=True):
    """A draft head. The fields of a `ModelConfig` are those of `decoder`, but for `code`."""

    decoder: ModelConfig  # of its transformer layers
    target_layers: tuple[int, ...] = ()  # whose inputs it reads. Without any, it reads the final hidden states.
    draft_vocab_size: PositiveInt
    has_embedding: bool = False  # or else it uses the target's
    has_lm_head: bool = False
    # Of each layer that slides. Its cache keeps every token anyway, in the main pool.
    windows: dict[int, PositiveInt] = {}

    @property
    def input_size(self) -> int:
        """The target's values that it reads for a token."""
        return max(1, len(self.target_layers)) * self.hidden_size

    @property
    def caches(self) -> dict[str, CacheShape]:
        return self.decoder.caches

    @property
    def layer_parameters(self) -> int:
        """Adds the projections of the target's states and of an embedding."""
        return self.decoder.layer_parameters + (self.input_size + self.qkv_size) * self.hidden_size

    @property
    def parameters(self) -> int:
        rows = self.vocab_size * self.has_embedding + self.draft_vocab_size * self.has_lm_head
        return self.layer_parameters + rows * self.hidden_size

    @property
    def peak_activation_values(self) -> int:
        """The target's states are held while its layers run, which are taken to be like the head's."""
        return self.decoder.peak_activation_values + 2 * self.input_size

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return self.decoder.unsupported_settings

    def computation(self) -> dict[str, Any]:
        return super().computation() | {"decoder": self.decoder.computation()}


class MTPConfig(DraftHeadConfig, frozen=True, kw_only=True):
    prefix: str  # of its tensors' names
    projection: str  # the name of its input projection, which no ordinary layer has


class Eagle3Config(DraftHeadConfig, frozen=True, kw_only=True):
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm of all the target's states
    fc_norm: bool = False  # a norm for each of them
    norm_output: bool = False  # the state that it passes on to the next draft token is normalized


class DFlashConfig(DraftHeadConfig, frozen=True, kw_only=True):
    """DFlash, and DSpark, which adds a Markov head."""

    block_size: Annotated[int, Meta(ge=2, le=17)]
    mask_token_id: Annotated[int, Meta(ge=0)]
    sample_from_anchor: bool  # whether each row predicts the token after it, and not its own
    markov_rank: Annotated[int, Meta(ge=0)] = 0
    sliding_window_non_causal: bool = False  # or else, in a layer that slides, a row sees no later row of the block

    @property
    def most_tokens(self) -> int:
        return self.block_size - (not self.sample_from_anchor)

    @property
    def parameters(self) -> int:
        """With a second copy of the layers' key and value projections."""
        copied = 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim * self.hidden_size
        return super().parameters + copied + self.markov_rank * (self.vocab_size + self.draft_vocab_size)


def is_draft_head(saved: ConfigFields) -> bool:
    return any(name in saved for name in _HEAD_FIELDS) or _architecture(saved) in _AUTHORS_KINDS


def read_mtp(target: ModelConfig) -> MTPConfig:
    """The config of a model's first MTP layer, which has full attention and an MLP like that of its last layer."""
    if target.code not in _MTP_CODES:
        raise ValueError(f"only DeepSeek-V3, GLM and Qwen3.5 have an MTP layer that can draft, not {target.model_type}")
    has_experts = target.experts and target.has_experts(target.num_hidden_layers - 1)
    experts = msgspec.structs.replace(target.experts, layers=(0,)) if target.experts and has_experts else None
    sparse = {"indexer_layers": (0,)} if isinstance(target, SparseMLAConfig) else {}
    decoder = msgspec.structs.replace(
        target, num_hidden_layers=1, layer_kinds=(), experts=experts, media_encoder=None, **sparse
    )
    prefix, name = (
        ("mtp", "fc") if target.code == "qwen3_5" else (f"model.layers.{target.num_hidden_layers}", "eh_proj")
    )
    return MTPConfig(
        **_shared_fields(decoder),
        code="mtp",
        draft_vocab_size=target.vocab_size,
        prefix=prefix,
        projection=f"{prefix}.{name}",
    )


def read_draft_head(saved: ConfigFields, target: ModelConfig, tensors: Collection[str]) -> DraftHeadConfig:
    """`tensors` are the names of the head's weights, without the model's prefix."""
    kind = saved.get("speculators_model_type") or _AUTHORS_KINDS.get(_architecture(saved))
    if not kind and _architecture(saved) == "LlamaForCausalLM" and "draft_vocab_size" in saved:
        kind = "eagle3"
    if kind not in ("eagle3", "dflash", "dspark"):
        raise ValueError(f"a draft head must be EAGLE-3, DFlash or DSpark, not {kind or _architecture(saved)}")
    fields = with_defaults(saved | dict(saved.get("eagle_config") or saved.get("dflash_config") or {}))
    decoder = _read_decoder(layers := dict(saved.get("transformer_layer_config", saved)), kind, target)
    require(fields, target_hidden_size=target.hidden_size)
    draft_vocab_size = fields.get("draft_vocab_size", target.vocab_size)
    own = {
        "draft_vocab_size": draft_vocab_size,
        "windows": _read_windows(layers, decoder.num_hidden_layers),
        "has_embedding": "embed_tokens.weight" in tensors,
        "has_lm_head": "lm_head.weight" in tensors or draft_vocab_size != target.vocab_size,
    }
    given = fields | _shared_fields(decoder) | own
    head = _read_eagle3(given, target) if kind == "eagle3" else _read_dflash(given, is_dspark=kind == "dspark")
    if not (head.target_layers and all(0 <= layer < target.num_hidden_layers for layer in head.target_layers)):
        raise ValueError(
            f"it reads the inputs of the layers {list(head.target_layers)}, and --model has {target.num_hidden_layers}"
        )
    if head.draft_vocab_size > target.vocab_size:
        raise ValueError(f"`draft_vocab_size` exceeds the {target.vocab_size} tokens of --model")
    return head


def _read_decoder(saved: ConfigFields, kind: str, target: ModelConfig) -> ModelConfig:
    """DFlash always has Qwen3's layers. The head follows the target's context, beyond its own if need be."""
    model_type = saved.get("model_type", "qwen3") if kind == "eagle3" else "qwen3"
    if model_type not in ("llama", "qwen3"):
        raise ValueError(f"an EAGLE-3 head's `model_type` must be llama or qwen3, not {model_type}")
    implied = {"max_position_embeddings": target.max_position_embeddings}
    decoder = read_fields(implied | saved | {"model_type": model_type, "architectures": [], "sliding_window": None})
    if kind == "eagle3" and "mrope_section" in (rope := rope_fields(implied | saved)):
        require(rope, partial_rotary_factor=1)  # which `speculators` applies there, though `transformers` does not
    for name in ("hidden_size", "vocab_size"):
        if (own := getattr(decoder, name)) != getattr(target, name):
            raise ValueError(f"its `{name}` is {own}, and that of --model is {getattr(target, name)}")
    return decoder


def _read_windows(saved: ConfigFields, layers: int) -> dict[int, int]:
    kinds = saved.get("layer_types") or ["full_attention"] * layers
    if len(kinds) != layers:
        raise ValueError(f"`layer_types` has {len(kinds)} of {layers} layers")
    return {layer: saved["sliding_window"] for layer, kind in enumerate(kinds) if kind == "sliding_attention"}


def _read_eagle3(fields: ConfigFields, target: ModelConfig) -> DraftHeadConfig:
    require(fields, num_hidden_layers=1, use_aux_hidden_state=True, parallel_drafting=False)
    count = target.num_hidden_layers
    layers = fields.get("eagle_aux_hidden_state_layer_ids") or _layers_after(fields.get("target_layer_ids", ()))
    layers = layers or (2, count // 2, count - 3)
    return msgspec.convert(fields | {"code": "eagle3", "target_layers": layers}, Eagle3Config)


def _read_dflash(fields: ConfigFields, is_dspark: bool) -> DraftHeadConfig:
    require(fields, markov_head_type="vanilla", causal=False)
    if not is_dspark:
        require(fields, markov_rank=0)
    layers = fields.get("aux_hidden_state_layer_ids") or _layers_after(fields["target_layer_ids"])
    defaults = {"sample_from_anchor": is_dspark, "markov_rank": 256 * is_dspark}
    head = msgspec.convert(defaults | fields | {"code": "dflash", "target_layers": layers}, DFlashConfig)
    if head.mask_token_id >= head.vocab_size:
        raise ValueError(f"`mask_token_id` is outside the vocabulary of {head.vocab_size}")
    return head


def _layers_after(target_layer_ids: Collection[int]) -> list[int]:
    """That field names the layers whose outputs are read, which are the inputs of the next ones."""
    return [layer + 1 for layer in target_layer_ids]


def _shared_fields(decoder: ModelConfig) -> dict[str, Any]:
    names = (name for name in ModelConfig.__struct_fields__ if name != "code")
    return {name: getattr(decoder, name) for name in names} | {"decoder": decoder}


def _architecture(saved: ConfigFields) -> str:
    return str(next(iter(saved.get("architectures") or ()), ""))
