"""The model config that routers and nodes share: the shapes of a decoder, its experts, its caches and its shards.

`ModelConfig` comes last. A family that needs more fields subclasses it, in `families/`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.field_types import PositiveFloat, PositiveInt
from kvrelay.checkpoint.media_encoders import ImageEncoderConfig, MediaEncoderConfig
from kvrelay.checkpoint.quantization import QuantizationConfig
from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.protocol.errors import StartupError

MAX_EXPERTS = 512  # a token's scores are ranked in registers

# What a layer caches: KV for every token, KV for a sliding window, or one recurrent state for the whole sequence.
LayerKind = Literal["full", "window", "recurrent"]
Activation = Literal["silu", "gelu"]  # of an MLP's gate; the GELU is the tanh approximation


@dataclass(frozen=True, slots=True)
class Shard:
    """A rank's place in tensor parallelism, which decides the slice of each dimension that it holds."""

    rank: int = 0
    tp_size: int = 1

    def part(self, total: int) -> range:
        """This rank's range of a dimension. All are as long as the first, except that the last ones end at `total`."""
        size = -(-total // self.tp_size)
        return range(total)[self.rank * size : (self.rank + 1) * size]

    def kv_heads(self, total: int) -> range:
        """With more ranks than KV heads, neighbouring ranks each hold a copy of the same head."""
        first = self.rank * total // self.tp_size
        return range(first, first + max(1, total // self.tp_size))


class ExpertGroups(Struct, frozen=True):
    """Group-limited routing: consecutive experts form groups, and a token chooses only within its best groups."""

    count: PositiveInt
    per_token: PositiveInt
    judged_by: Literal[1, 2]  # a group's score is the sum of this many top scores: 1 in DeepSeek-V2, 2 in V3


class MoEConfig(Struct, frozen=True, kw_only=True):
    """A mixture of experts (MoE): in place of one MLP a layer has many, and a router sends each token to a few."""

    layers: tuple[int, ...]  # the MoE layers; the others are dense
    count: PositiveInt
    per_token: PositiveInt
    width: PositiveInt  # the intermediate size of one expert
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    biased: bool = False  # a correction bias is added to the scores for the top-k choice, but not to the weights
    groups: ExpertGroups | None = None
    normalized: bool = True  # a token's routing weights add up to 1, before `scale`
    scale: float = 1.0
    shared_width: Annotated[int, Meta(ge=0)] = 0  # the intermediate size of all shared experts together

    def __post_init__(self) -> None:
        groups = self.groups or ExpertGroups(1, 1, 1)
        size, rest = divmod(self.count, groups.count)
        if self.count > MAX_EXPERTS:
            raise ValueError(f"it has {self.count} experts, and at most {MAX_EXPERTS} are supported")
        if rest or size < groups.judged_by or groups.per_token > groups.count:
            raise ValueError(f"{self.count} experts do not make {groups.count} groups to choose {groups.per_token} of")
        if self.per_token > size * groups.per_token:
            raise ValueError(f"`num_experts_per_tok` is {self.per_token}, of {size * groups.per_token} to choose from")

    @property
    def shared_experts(self) -> int:
        """The shared width is cut into this many experts of the routed ones' size, the last padded with zeros."""
        return -(-self.shared_width // self.width)

    def parameters(self, hidden: int) -> int:
        """The parameters of the experts and the routers of all MoE layers."""
        return len(self.layers) * hidden * (self.count + 3 * (self.count * self.width + self.shared_width))

    def parameters_per_expert(self, hidden: int) -> int:
        """The parameters of one expert from each layer."""
        return len(self.layers) * 3 * hidden * self.width

    def expected_active(self, tokens: int) -> float:
        """How many of a layer's experts these tokens are expected to activate, with uniform random routing."""
        return self.count * (1 - (1 - self.per_token / self.count) ** tokens)

    def expected_unread_parameters(self, hidden: int, tokens: int) -> float:
        """The parameters of the experts that a step of these tokens is expected not to activate."""
        return self.parameters_per_expert(hidden) * (self.count - self.expected_active(tokens))

    def peak_activation_values(self, hidden: int) -> int:
        """The most activation values that the experts hold at once for one token."""
        return (self.per_token + self.shared_experts) * (self.width + hidden)

    def sharded(self, shard: Shard) -> Self:
        """Every rank has a slice of every expert, so all have the same work however the tokens are routed."""
        if not Shard(shard.tp_size - 1, shard.tp_size).part(self.width):
            raise StartupError(f"experts of width {self.width} cannot be split over {shard.tp_size} ranks")
        width, shared_width = len(shard.part(self.width)), len(shard.part(self.shared_width))
        return msgspec.structs.replace(self, width=width, shared_width=shared_width)


class CacheSpec(NamedTuple):
    """The positions that a layer caches. All layers with one spec form a cache group, and share a pool of pages."""

    kind: LayerKind
    window: int | None = None


class CacheShape(NamedTuple):
    """The shape of a cache store: what some layers of one cache group keep."""

    kind: LayerKind
    layers: tuple[int, ...]
    heads: int  # divided among the ranks by `Shard.kv_heads`
    entry: tuple[int, ...]  # of one head in one layer: for each token, or for a recurrent state
    window: int | None = None
    entry_tokens: int = 1  # that one entry stands for, in a compressed cache. It lies in the page of the last of them.
    whole_layers: tuple[int, ...] = ()  # on a pipeline stage: the store's layers on all stages

    @property
    def spec(self) -> CacheSpec:
        return CacheSpec(self.kind, self.window)

    @property
    def first_layer(self) -> int:
        """How many of the store's layers are on earlier pipeline stages."""
        return self.whole_layers.index(self.layers[0]) if self.whole_layers else 0

    @property
    def values(self) -> int:
        return len(self.layers) * self.heads * math.prod(self.entry)

    def entries_per_page(self, page_size: int) -> int:
        return 1 if self.kind == "recurrent" else -(-page_size // self.entry_tokens)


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
    quantization: QuantizationConfig | None = None
    head: Literal["tokens", "classes", "none"] = "tokens"  # from `architectures`
    labels: tuple[str, ...] = ()  # of the classes
    pad_token_id: int | None = None  # only of a classifier, which skips it at the end of a prompt
    media_encoder: MediaEncoderConfig | None = None  # the other fields then describe the text model

    def __post_init__(self) -> None:
        if self.layer_kinds and len(self.layer_kinds) != self.num_hidden_layers:
            raise ValueError(f"it has types for {len(self.layer_kinds)} of {self.num_hidden_layers} layers")
        if "window" in self.layer_kinds and not self.sliding_window:
            raise ValueError("sliding layers need a `sliding_window`")

    @property
    def image_encoder(self) -> ImageEncoderConfig | None:
        return self.media_encoder if isinstance(self.media_encoder, ImageEncoderConfig) else None

    @property
    def saved_layers(self) -> int:
        """The layers as the names of the tensors count them."""
        return self.num_hidden_layers

    @property
    def residual_size(self) -> int:
        """The values of one token that go from layer to layer."""
        return self.hidden_size

    def saved_range(self, layers: range) -> range:
        """These layers as the names of the tensors count them."""
        return layers

    def tensor_name(self, saved: str) -> str:
        """The model code's name for a tensor of a checkpoint or an update. Both are without the model's prefix."""
        return saved

    def kind_of(self, layer: int) -> LayerKind:
        return self.layer_kinds[layer] if self.layer_kinds else "full"

    def window_of(self, layer: int) -> int | None:
        """The layer's sliding window. A family with several sizes overrides this, and has the least as its field."""
        return self.sliding_window if self.kind_of(layer) == "window" else None

    def store_of(self, layer: int) -> str:
        """The name of the layer's cache store: its kind, with its window if that is not `sliding_window`."""
        window = self.window_of(layer)
        return self.kind_of(layer) if window in (None, self.sliding_window) else f"window of {window}"

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def classified_position(self, ids: list[int]) -> int:
        """The position whose state a classifier reads: the last that is not padding, as in `transformers`."""
        return next((n for n in reversed(range(len(ids))) if ids[n] != self.pad_token_id), 0)

    def cache_entry(self, kind: LayerKind) -> tuple[int, tuple[int, ...]]:
        """The `heads` and the `entry` of a `CacheShape`."""
        return self.num_key_value_heads, (2, self.head_dim)

    @property
    def caches(self) -> dict[str, CacheShape]:
        """The cache stores, by name."""
        layers = defaultdict[str, tuple[int, ...]](tuple)
        for layer in range(self.num_hidden_layers):
            layers[self.store_of(layer)] += (layer,)
        caches = {}
        for name, own in sorted(layers.items()):
            kind = self.kind_of(own[0])
            caches[name] = CacheShape(kind, own, *self.cache_entry(kind), self.window_of(own[0]))
        return caches

    @property
    def has_state_pool(self) -> bool:
        """Whether any layer has a sliding window or a recurrent state."""
        return any(each.kind != "full" for each in self.caches.values())

    @property
    def kv_values_per_token(self) -> int:
        """The KV values of one token in the layers with full attention."""
        return sum(each.values // each.entry_tokens for each in self.caches.values() if each.kind == "full")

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

    def table_parameters(self, layers: range) -> int:
        """The parameters of any embedding tables that belong to these layers."""
        return 0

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
        """The fields that must be equal for one model's weights to take the place of another's.

        A wrapper's text has the same KV with and without its tower, whose config is in each image's digest instead.
        """
        free = "dtype", "quantization", "labels", "pad_token_id", "max_position_embeddings"
        fields = msgspec.structs.asdict(self) | ({"media_encoder": None} if self.image_encoder else {})
        return {name: value for name, value in fields.items() if name not in free}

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
