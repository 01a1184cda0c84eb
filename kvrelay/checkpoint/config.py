"""The model config that routers and nodes share, and its parts: RoPE, MoE, Mamba-2, media encoders.

`ModelConfig` comes last. A family that needs more fields subclasses it, in `families/`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.quantization import QuantizationConfig
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import SCALES_BYTES, MediaPiece

MAX_EXPERTS = 512  # a token's scores are ranked in registers

_MAX_TP_SIZE = 8  # that a Mamba-2 state is sliced for
_KEPT_ROWS = 2**14  # in a node's encoder cache
_IMAGE_BLOCK_ROWS = 64  # the unit in which that cache holds whole images
_BATCH_POSITIONS = 2**14  # the most that a media encoder computes at once

PositiveInt = Annotated[int, Meta(gt=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]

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


class RopeConfig(Struct, frozen=True):
    """The parameters of a rotary position embedding (RoPE), named as in `transformers`."""

    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: Annotated[float, Meta(gt=0, le=2**20)] = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    # YaRN's
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def yarn_mscale(self, weight: float) -> float:
        """YaRN scales queries and keys by this, as attention over a longer context would otherwise be flatter."""
        return 1 + 0.1 * weight * math.log(max(1, self.factor)) if self.rope_type != "default" else 1

    @property
    def cos_sin_scale(self) -> float:
        """The factor by which the cosines and sines are multiplied."""
        if self.rope_type != "yarn":
            return 1
        # DeepSeek's form, which applies the second factor to the attention scores
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self.yarn_mscale(self.mscale) / self.yarn_mscale(self.mscale_all_dim)
        return self.attention_factor or self.yarn_mscale(1)


class ProportionalRopeConfig(RopeConfig, frozen=True):
    """RoPE with the frequencies of a whole head, of which only the highest `turning` share turn."""

    turning: Annotated[float, Meta(ge=0, le=1)] = 1.0


def rope_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `RopeConfig`, also from a config that `transformers` 4 has written."""
    saved = dict(fields.get("rope_scaling") or fields.get("rope_parameters", {}))
    rope = {"rope_theta": fields.get("rope_theta", 10_000.0), "rope_type": saved.get("type", "default")}
    rope |= {name: value for name, value in saved.items() if value is not None}
    if rope["rope_type"] in ("yarn", "llama3"):
        longest, name = fields["max_position_embeddings"], "original_max_position_embeddings"
        rope[name] = fields.get(name, rope.get(name, longest))  # the outer field wins
        if rope["rope_type"] == "yarn" and "factor" not in rope:
            rope["factor"] = longest / rope[name]
    return rope


def checked_rope(fields: dict[str, Any], rotated: float = 1.0) -> dict[str, Any]:
    """`rope_fields`, checked for our own model code, which rotates the fraction `rotated` of each head."""
    rope = rope_fields(fields)
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise ValueError(f"`rope_parameters` and `rope_scaling` cannot have an entry for {nested[0]} in this family")
    if rope["rope_type"] in ("linear", "llama3") and "factor" not in rope:
        raise ValueError(f"{rope['rope_type']} rope needs a `factor`")
    # In a family that rotates whole heads, the default RoPE ignores `partial_rotary_factor`, but no scaled RoPE does.
    share = rope.get("partial_rotary_factor", fields.get("partial_rotary_factor", rotated))
    if share != rotated and (rope["rope_type"] != "default" or rotated != 1):
        raise ValueError(f"`partial_rotary_factor` must be {rotated}, not {share!r}")
    return rope


def longest_context(fields: dict[str, Any]) -> int:
    """The context length. Qwen's configs extend theirs with YaRN, and keep their `max_position_embeddings`."""
    stated: int = fields["max_position_embeddings"]
    if (saved := rope_fields(fields))["rope_type"] != "yarn":
        return stated
    rope = msgspec.convert(saved, RopeConfig)
    return max(stated, int(rope.factor * rope.original_max_position_embeddings))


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


def count_slices(heads: int, groups: int) -> int:
    """The number of slices that a Mamba-2 state is cut into for tensor parallelism. None has heads of two groups."""
    return math.lcm(groups, math.gcd(heads, _MAX_TP_SIZE))


class MambaConfig(Struct, frozen=True, kw_only=True):
    """The shape of a Mamba-2 layer. Field names are those of `config.json`, without `mamba_`.

    A slice has the SSM states of some heads, and the convolution state for them and for their group's B and C. As each
    slice has its own copy of the latter, a state is the same bytes at any tensor-parallel size.
    """

    n_heads: PositiveInt
    d_head: PositiveInt
    d_state: PositiveInt
    n_groups: PositiveInt  # of heads, which share B, C and the norm
    d_conv: int
    conv_bias: bool
    proj_bias: bool
    slices: PositiveInt

    def __post_init__(self) -> None:
        if not 2 <= self.d_conv <= 8:
            raise ValueError(f"`mamba_d_conv` must be from 2 to 8, not {self.d_conv}")
        if self.n_heads % self.n_groups:
            raise ValueError(f"`mamba_n_groups` must divide `mamba_n_heads`, and {self.n_groups} does not")

    @property
    def inner_size(self) -> int:
        """The size of all heads together."""
        return self.n_heads * self.d_head

    @property
    def in_proj_size(self) -> int:
        """The outputs of `in_proj`: a token's gate, x, B, C and time steps, in this order."""
        return 2 * self.inner_size + 2 * self.n_groups * self.d_state + self.n_heads

    @property
    def conv_channels(self) -> int:
        """The channels of one slice's convolution: x, B and C."""
        return self.inner_size // self.slices + 2 * self.d_state

    @property
    def state_values(self) -> tuple[int, int]:
        """The sizes of one slice's SSM state, [head, d_head, d_state], and convolution state, [d_conv - 1, channel]."""
        return self.inner_size // self.slices * self.d_state, (self.d_conv - 1) * self.conv_channels

    def sharded(self, shard: Shard) -> Self:
        if self.slices % shard.tp_size or (self.n_groups % shard.tp_size and shard.tp_size % self.n_groups):
            raise StartupError(
                f"{self.n_heads} Mamba heads in {self.n_groups} groups cannot be split over {shard.tp_size} ranks"
            )
        heads, groups = self.n_heads // shard.tp_size, len(shard.kv_heads(self.n_groups))
        return msgspec.structs.replace(self, n_heads=heads, n_groups=groups, slices=self.slices // shard.tp_size)


class _EncoderConfig(Struct, frozen=True, kw_only=True, tag=True):
    """A multimodal encoder: transformer layers with bidirectional attention within each piece of media.

    A piece is an image tile or a stretch of audio. Its encoded rows replace the embeddings of placeholder tokens.
    """

    family: str  # the checkpoint's `model_type`
    placeholder: Annotated[int, Meta(ge=0)]  # the id of the tokens that the encoder's rows replace
    output_size: PositiveInt  # the text model's hidden size
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"]
    layer_norm_eps: float
    positions: PositiveInt  # the most that one piece has
    merged: PositiveInt  # how many positions are merged into one row

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"its encoder cannot split {self.hidden_size} values into {self.num_attention_heads} heads"
            )

    @property
    def max_rows(self) -> int:
        """The most rows that one piece is encoded into."""
        return self.positions // self.merged

    @property
    def feature_size(self) -> int:
        """The values of an encoded row."""
        return self.output_size

    @property
    def block_rows(self) -> int:
        """The rows in a block of the encoder cache. A piece takes whole blocks."""
        return self.max_rows

    @property
    def cache_blocks(self) -> int:
        return max(2 * -(-self.max_rows // self.block_rows), _KEPT_ROWS // self.block_rows)

    @property
    def parameters(self) -> int:
        layer = 4 * self.hidden_size + 2 * self.intermediate_size
        return self.hidden_size * (self.num_hidden_layers * layer + self.positions + self._outer_width)

    def pieces_per_batch(self, step_tokens: int) -> int:
        return max(1, min(_BATCH_POSITIONS, 2 * step_tokens) // self.positions)

    def working_values(self, step_tokens: int) -> int:
        """Twice a batch's peak activations, as for the text model, plus the rows in the encoder cache and in a step."""
        widest = 2 * self.intermediate_size + 6 * self.hidden_size
        rows = self.cache_blocks * self.block_rows + 4 * (self.max_rows + step_tokens)
        return 2 * self.pieces_per_batch(step_tokens) * self.positions * widest + rows * self.feature_size

    def accepts(self, pieces: list[MediaPiece], prompt_tokens: int) -> bool:
        """Whether the pieces have valid sizes, and lie within the prompt without overlapping."""
        limits = [*(piece.start for piece in pieces[1:]), prompt_tokens]
        return all(piece.end <= limit and self._fits(piece) for piece, limit in zip(pieces, limits, strict=True))

    def _fits(self, piece: MediaPiece) -> bool:
        if piece.grid:
            return False
        if piece.is_encoded:
            return piece.rows <= self.max_rows and len(piece.data) == 4 * piece.rows * self.output_size
        return self._rows_of(len(piece.data)) == piece.rows

    @property
    def _outer_width(self) -> int:
        """The parameters of the input and output projections together, divided by `hidden_size`."""
        raise NotImplementedError

    def _rows_of(self, size: int) -> int | None:
        """The rows that a piece of `size` bytes is encoded into, or None if no piece has that size."""
        raise NotImplementedError


# The encoders' tags are hashed into fingerprints, so they must not change.
class VisionEncoderConfig(_EncoderConfig, frozen=True, kw_only=True, tag="TileEncoder"):
    """A vision encoder for square tiles. A position is a patch of pixels, and a square of patches makes a row."""

    image_size: PositiveInt
    patch_size: PositiveInt
    scale_factor: PositiveInt

    @property
    def _outer_width(self) -> int:
        return 3 * self.patch_size**2 + self.merged * self.output_size

    def _rows_of(self, size: int) -> int | None:
        return self.max_rows if size == SCALES_BYTES + 3 * self.image_size**2 else None


class AudioEncoderConfig(_EncoderConfig, frozen=True, kw_only=True, tag="SoundEncoder"):
    """An audio encoder for log-mel spectrograms. A position is two frames, and also sees the frame after them."""

    num_mel_bins: PositiveInt

    @property
    def _outer_width(self) -> int:
        return 3 * (self.num_mel_bins + self.hidden_size) + self.output_size

    def _rows_of(self, size: int) -> int | None:
        positions, rest = divmod(size - 4 * self.num_mel_bins, 8 * self.num_mel_bins)
        return None if rest or positions > self.positions else positions // self.merged


class ImageEncoderConfig(_EncoderConfig, frozen=True, kw_only=True, tag=True):
    """A vision tower of `transformers`, which takes a whole image as one piece and gives a grid of features."""

    tower: Literal["qwen", "gemma3", "gemma4", "gemma4_unified", "pixtral"]
    source: str  # the wrapper's fields that the tower is built from, as JSON
    patch_size: PositiveInt
    tower_parameters: PositiveInt
    hidden_act: Literal["gelu"] = "gelu"  # the tower reads this and the next from `source`
    layer_norm_eps: float = 0.0
    num_hidden_layers: Annotated[int, Meta(ge=0)]
    fixed_side: PositiveInt | None = None  # of the grid, if every image is resized to one square
    deepstack: int = 0  # further features of each row, which are added to the outputs of the text model's first layers
    mrope_section: tuple[int, int, int] | None = None  # M-RoPE's frequencies for time, height and width
    bidirectional: Literal["all", "local"] | None = None  # the text layers in which a token sees all of its image
    pad_token_id: Annotated[int, Meta(ge=0)] = 0  # the token whose per-layer embeddings an image's rows get

    @property
    def feature_size(self) -> int:
        return self.output_size * (1 + self.deepstack)

    @property
    def block_rows(self) -> int:
        return _IMAGE_BLOCK_ROWS

    @property
    def parameters(self) -> int:
        return self.tower_parameters

    @property
    def merge_size(self) -> int:
        """The side in patches of the square that makes one feature."""
        return math.isqrt(self.merged)

    @property
    def feature_pixels(self) -> int:
        """The side of that square in pixels."""
        return self.merge_size * self.patch_size

    def tokens_of(self, grid: tuple[int, int]) -> int:
        """The tokens from an image's first feature to its last. Pixtral has one between any two lines."""
        return grid[0] * grid[1] + (grid[0] - 1) * (self.tower == "pixtral")

    def pieces_per_batch(self, step_tokens: int) -> int:
        return 1

    def working_values(self, step_tokens: int) -> int:
        """Pixtral also makes a mask for all pairs of patches, of which attention takes an aligned copy."""
        return super().working_values(step_tokens) + 2 * self.positions**2 * (self.tower == "pixtral")

    def _fits(self, piece: MediaPiece) -> bool:
        if piece.is_encoded or not piece.grid or (self.fixed_side and set(piece.grid) != {self.fixed_side}):
            return False
        size = SCALES_BYTES + 3 * piece.features * self.feature_pixels**2
        return piece.features <= self.max_rows and (piece.rows, len(piece.data)) == (self.tokens_of(piece.grid), size)


MediaEncoderConfig = VisionEncoderConfig | AudioEncoderConfig | ImageEncoderConfig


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

    @property
    def spec(self) -> CacheSpec:
        return CacheSpec(self.kind, self.window)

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
