"""The model config that routers and nodes share. A family that needs more fields subclasses it, in `families/`."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.layer_configs import (
    Fp8Config,
    MediaEncoderConfig,
    MoEConfig,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
)
from kvrelay.checkpoint.shard import Shard
from kvrelay.protocol.errors import StartupError

# What a layer caches: KV for every token, KV for a sliding window, or one recurrent state for the whole sequence.
LayerKind = Literal["full", "window", "recurrent"]
Activation = Literal["silu", "gelu"]  # of an MLP's gate; the GELU is the tanh approximation


class CacheShape(NamedTuple):
    """The shape of the cache of all layers of one kind."""

    kind: LayerKind
    layers: tuple[int, ...]
    heads: int  # divided among the ranks by `Shard.kv_heads`
    entry: tuple[int, ...]  # of one head in one layer: for each token, or for a recurrent state

    @property
    def values(self) -> int:
        return len(self.layers) * self.heads * math.prod(self.entry)


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Field names are those of `config.json`, where it has them.

    The names and values, nested structs included, are hashed into the fingerprint that stored KV pages are found by.
    Renaming, reordering or adding a field therefore makes those pages miss.
    """

    model_type: str
    code: str  # the module in `engine/models`
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rope: RopeConfig
    layer_kinds: tuple[LayerKind, ...] = ()  # empty if every layer has full attention
    sliding_window: Annotated[int, Meta(ge=2)] | None = None  # the tokens attended to, including the query's own
    experts: MoEConfig | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    activation: Activation = "silu"
    embedding_multiplier: float = 1.0
    attention_multiplier: PositiveFloat | None = None  # if not the inverse root of `head_dim`
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0  # a divisor
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    dtype: str = "bfloat16"
    fp8: Fp8Config | None = None  # from `quantization_config`
    head: Literal["tokens", "classes", "none"] = "tokens"  # from `architectures`
    labels: tuple[str, ...] = ()  # of the classes
    pad_token_id: int | None = None  # only of a classifier, which skips it at the end of a prompt
    media_encoder: MediaEncoderConfig | None = None  # the other fields then describe the text model

    def __post_init__(self) -> None:
        if self.layer_kinds and len(self.layer_kinds) != self.num_hidden_layers:
            raise ValueError(f"it has types for {len(self.layer_kinds)} of {self.num_hidden_layers} layers")
        if "window" in self.layer_kinds and (not self.sliding_window or "recurrent" in self.layer_kinds):
            raise ValueError("sliding layers need a `sliding_window`, and cannot go with recurrent ones")

    def kind_of(self, layer: int) -> LayerKind:
        return self.layer_kinds[layer] if self.layer_kinds else "full"

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def classified_position(self, ids: list[int]) -> int:
        """The position whose state a classifier reads: the last that is not padding, as in `transformers`."""
        return next((n for n in reversed(range(len(ids))) if ids[n] != self.pad_token_id), 0)

    def cache_entry(self, kind: LayerKind) -> tuple[int, tuple[int, ...]]:
        """The `heads` and the `entry` of a `CacheShape`."""
        return self.num_key_value_heads, (2, self.head_dim)

    @property
    def caches(self) -> dict[LayerKind, CacheShape]:
        kinds = [self.kind_of(layer) for layer in range(self.num_hidden_layers)]
        layers = {kind: tuple(n for n, each in enumerate(kinds) if each == kind) for kind in sorted(set(kinds))}
        return {kind: CacheShape(kind, layers[kind], *self.cache_entry(kind)) for kind in layers}

    @property
    def has_state_pool(self) -> bool:
        """Whether any layer has a sliding window or a recurrent state."""
        return any(kind != "full" for kind in self.layer_kinds)

    @property
    def kv_values_per_token(self) -> int:
        """The KV values of one token in the layers with full attention."""
        return self.caches["full"].values if "full" in self.caches else 0

    @property
    def qkv_size(self) -> int:
        return (self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_dim

    @property
    def mlp_parameters(self) -> int:
        """The parameters of the MLPs of all layers, dense or MoE."""
        dense = sum(not self.has_experts(layer) for layer in range(self.num_hidden_layers))
        sparse = self.experts.parameters(self.hidden_size) if self.experts else 0
        return dense * 3 * self.hidden_size * self.intermediate_size + sparse

    @property
    def layer_parameters(self) -> int:
        """The parameters in the matrices of all layers: without the embedding and the LM head."""
        attention = self.qkv_size + self.num_attention_heads * self.head_dim
        return self.num_hidden_layers * self.hidden_size * attention + self.mlp_parameters

    @property
    def parameters(self) -> int:
        return (1 if self.tie_word_embeddings else 2) * self.vocab_size * self.hidden_size + self.layer_parameters

    def parameters_read(self, tokens: int) -> float:
        """How many of `layer_parameters` a step of that many tokens is expected to read."""
        return self.layer_parameters - (
            self.experts.expected_unread_parameters(self.hidden_size, tokens) if self.experts else 0
        )

    @property
    def peak_activation_values(self) -> int:
        """The most activation values that a layer holds at once for one token."""
        mlp = max(
            3 * self.intermediate_size, self.experts.peak_activation_values(self.hidden_size) if self.experts else 0
        )
        return mlp + 4 * self.hidden_size + self.qkv_size

    @property
    def unsupported_settings(self) -> dict[str, str]:
        """The fields of the node's settings that this family does not work with, each with the reason."""
        return {}

    def computation(self) -> dict[str, Any]:
        """The fields that must be equal for one model's weights to take the place of another's."""
        free = "dtype", "fp8", "labels", "pad_token_id", "max_position_embeddings"
        return {name: value for name, value in msgspec.structs.asdict(self).items() if name not in free}

    def sharded(self, shard: Shard) -> Self:
        """The shape of one tensor-parallel rank's shard, as if that were a whole model."""
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        if heads % shard.tp_size or (kv_heads % shard.tp_size and shard.tp_size % kv_heads):
            raise StartupError(
                f"{heads} query heads and {kv_heads} KV heads cannot be split over {shard.tp_size} ranks"
            )
        return msgspec.structs.replace(
            self,
            num_attention_heads=heads // shard.tp_size,
            num_key_value_heads=len(shard.kv_heads(kv_heads)),
            intermediate_size=len(shard.part(self.intermediate_size)),
            experts=self.experts and self.experts.sharded(shard),
            vocab_size=len(shard.part(self.vocab_size)),
        )
