"""The multimodal encoders for tiles and audio, and the runner that turns a step's media into input embeddings.

A tower takes media pieces of one size, as [pieces, bytes], and returns [pieces, features, width]. Every rank holds the
whole tower, and it is never quantized.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvrelay.checkpoint.media_encoders import (
    AudioEncoderConfig,
    ImageEncoderConfig,
    MediaEncoderConfig,
    VisionEncoderConfig,
)
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.batch import EncodedMedia, HostBatch
from kvrelay.engine.devices import upload
from kvrelay.engine.image_towers import ImageTower, scaled_pixels
from kvrelay.engine.layers.mrope import apply_mrope
from kvrelay.engine.layers.parallel import TensorParallelGroup
from kvrelay.engine.quantization import values_of
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.weights.loader import ShardSpec, WeightLoader, WeightRegistry, open_weight_loader
from kvrelay.protocol.sampling_params import SCALES_BYTES, MediaPiece
from kvrelay.scheduler.step import MediaSlice

# Not cuDNN, which would build a new plan for each audio length while the step loop waits.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


_Indices = NDArray[np.intp]
_TensorFunction = Callable[[Tensor], Tensor]


class MediaEncoderRunner:
    """The encoder and its output cache, whose blocks the scheduler's `EncoderCache` assigns."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        encoder: MediaEncoderConfig,
        sizes: EngineSizes,
        tp_group: TensorParallelGroup,
        registry: WeightRegistry,
    ) -> None:
        self._device, self._tp_group, self._encoder = sizes.device, tp_group, encoder
        self._width, self._batch_size = encoder.feature_size, encoder.pieces_per_batch(sizes.step_tokens)
        self._mrope_section = encoder.mrope_section if isinstance(encoder, ImageEncoderConfig) else None
        with open_weight_loader(checkpoint, sizes, registry, encoder.parameters) as weights:
            self.tower = build_tower(weights, encoder)
        shape = encoder.cache_blocks * encoder.block_rows, self._width
        self._cache = torch.empty(shape, dtype=sizes.precision.dtype, device=self._device)
        registry.buffers.append(self._cache)

    def warm_up(self) -> None:
        """Runs the largest batch, to reserve its memory and load its kernels."""
        size, grid = self.tower.largest_input
        self._run_tower(self._upload([memoryview(bytes(size))] * self._batch_size), grid)

    def prepare(self, host_batch: HostBatch) -> None:
        """Encodes the step's new media, and gives the batch its `media`, and under M-RoPE its positions."""
        slices = host_batch.media_slices()
        cos_sin = apply_mrope(host_batch, slices, self._mrope_section, self._device) if self._mrope_section else None
        if not slices:
            return
        fresh = iter(self._encode([each.piece for _, each in slices if each.piece.data]))
        rows, features = [], []
        for row, each in slices:
            if each.piece.data:  # in order, as a step may reuse a block
                self._cache.index_copy_(0, self._cache_rows(each, np.arange(each.piece.features)), next(fresh))
            tokens, indices = _features_of(each)
            rows.append(row + tokens)
            features.append(self._cache.index_select(0, self._cache_rows(each, indices)))
        by_layer = torch.cat(features).unflatten(1, (-1, self._encoder.output_size))
        host_batch.media = EncodedMedia(upload(np.concatenate(rows), self._device), by_layer, cos_sin)

    def _cache_rows(self, media: MediaSlice, indices: _Indices) -> Tensor:
        """Where the cache has these features of a piece."""
        block, within = np.divmod(indices, size := self._encoder.block_rows)
        return upload(np.array(media.blocks)[block] * size + within, self._device)

    def _encode(self, pieces: list[MediaPiece]) -> list[Tensor]:
        """Encodes data-parallel: each rank takes some pieces, and an all-reduce gives every rank all outputs."""
        if not pieces:
            return []
        counts, shard = [piece.features for piece in pieces], self._tp_group.shard
        parts = list((outputs := self._cache.new_zeros(sum(counts), self._width)).split(counts))
        local = range(shard.rank, len(pieces), shard.tp_size)
        kinds = [(piece.is_encoded, piece.grid, len(piece.data)) for piece in pieces]
        for (is_encoded, grid, _), run in groupby(local, kinds.__getitem__):
            alike = list(run)
            for start in range(0, len(alike), self._batch_size):
                batch = alike[start : start + self._batch_size]
                data = self._upload([pieces[n].data for n in batch])
                results = data.view(torch.float32) if is_encoded else self._run_tower(data, grid)
                for n, result in zip(batch, results, strict=True):
                    parts[n].copy_(result.view_as(parts[n]))
        self._tp_group.all_reduce(outputs)
        return parts

    def _run_tower(self, data: Tensor, grid: tuple[int, int] | None) -> Tensor:
        with sdpa_kernel(_ATTENTION):
            return self.tower(data, grid)

    def _upload(self, data: list[memoryview]) -> Tensor:
        staged = torch.empty(len(data), len(data[0]), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.stack([np.frombuffer(each, np.uint8) for each in data], out=staged.numpy())
        return staged.to(self._device, non_blocking=True)


def _features_of(media: MediaSlice) -> tuple[_Indices, _Indices]:
    """Which of a slice's tokens have features, and the indices of those in the piece. A line break has none."""
    piece, tokens = media.piece, np.arange(media.count)
    if not piece.grid or piece.rows == piece.features:
        return tokens, media.first + tokens
    line, column = np.divmod(media.first + tokens, (width := piece.grid[1]) + 1)
    return tokens[column < width], (line * width + column)[column < width]


def load_media_encoder(
    checkpoint: Checkpoint, sizes: EngineSizes, tp_group: TensorParallelGroup, registry: WeightRegistry | None = None
) -> MediaEncoderRunner | None:
    encoder = checkpoint.config.media_encoder
    return MediaEncoderRunner(checkpoint, encoder, sizes, tp_group, registry or WeightRegistry()) if encoder else None


class EncoderWeightNames(NamedTuple):
    """The names of an encoder layer's modules in a checkpoint."""

    attention_norm: str
    mlp_norm: str
    mlp: str
    biased: str  # which of q, k and v have a bias


class VisionTower:
    """The SigLIP vision encoder and the pixel-shuffle connector of Idefics3."""

    def __init__(self, weights: WeightLoader, encoder: VisionEncoderConfig) -> None:
        self._encoder, self._dtype = encoder, weights.dtype
        self.largest_input = SCALES_BYTES + 3 * encoder.image_size**2, None
        name, hidden, patch = "model.vision_model", encoder.hidden_size, encoder.patch_size
        self._embed = _linear(weights, f"{name}.embeddings.patch_embedding", hidden, 3, patch, patch)
        self._positions = weights.load(f"{name}.embeddings.position_embedding.weight", (encoder.positions, hidden))
        names = EncoderWeightNames("layer_norm1", "layer_norm2", "mlp.", biased="qkv")
        self._stack = EncoderStack(weights, encoder, f"{name}.encoder.layers", names)
        self._norm = _layer_norm(weights, f"{name}.post_layernorm", encoder)
        shape = encoder.output_size, encoder.merged * hidden
        self._project = _linear(weights, "model.connector.modality_projection.proj", *shape, bias=False)

    def __call__(self, data: Tensor, _grid: object) -> Tensor:
        size, patch, scale = self._encoder.image_size, self._encoder.patch_size, self._encoder.scale_factor
        pixels = scaled_pixels(data, size, size).to(self._dtype)
        patches = pixels.unfold(1, patch, patch).unfold(2, patch, patch)  # [pieces, y, x, colour, y within, x within]
        x = self._norm(self._stack(self._embed(patches.flatten(3).flatten(1, 2)) + self._positions))
        side = size // patch // scale
        squares = x.view(len(x), side, scale, side, -1).transpose(2, 3)
        return self._project(squares.reshape(len(x), side * side, -1))


class AudioTower:
    """The Whisper encoder of Qwen2-Audio. Short audio is not padded here, so it needs no mask."""

    def __init__(self, weights: WeightLoader, encoder: AudioEncoderConfig) -> None:
        self._bins, self._dtype = encoder.num_mel_bins, weights.dtype
        self.largest_input = 4 * self._bins * (2 * encoder.positions + 1), None
        hidden = encoder.hidden_size
        self._first = _linear(weights, "audio_tower.conv1", hidden, self._bins, 3)
        self._second = _linear(weights, "audio_tower.conv2", hidden, hidden, 3)
        self._positions = weights.load("audio_tower.embed_positions.weight", (encoder.positions, hidden))
        names = EncoderWeightNames("self_attn_layer_norm", "final_layer_norm", "", biased="qv")
        self._stack = EncoderStack(weights, encoder, "audio_tower.layers", names)
        self._norm = _layer_norm(weights, "audio_tower.layer_norm", encoder)
        self._project = _linear(weights, "multi_modal_projector.linear", encoder.output_size, hidden)

    def __call__(self, data: Tensor, _grid: object) -> Tensor:
        x = data.view(torch.float32).unflatten(1, (-1, self._bins)).to(self._dtype)
        for convolve, stride in ((self._first, 1), (self._second, 2)):
            x = functional.gelu(convolve(functional.pad(x, (0, 0, 1, 0)).unfold(1, 3, stride).flatten(2)))
        x = self._stack(x + self._positions[: x.shape[1]])
        return self._project(self._norm(x.unfold(1, 2, 2).mean(3)))


def build_tower(weights: WeightLoader, encoder: MediaEncoderConfig) -> ImageTower | VisionTower | AudioTower:
    if isinstance(encoder, ImageEncoderConfig):
        return ImageTower(weights, encoder)
    return VisionTower(weights, encoder) if isinstance(encoder, VisionEncoderConfig) else AudioTower(weights, encoder)


class _Layer(NamedTuple):
    attention_norm: _TensorFunction
    qkv: _TensorFunction
    output: _TensorFunction
    mlp_norm: _TensorFunction
    up: _TensorFunction
    down: _TensorFunction


class EncoderStack:
    """Pre-norm transformer encoder layers, with bidirectional attention."""

    def __init__(
        self, weights: WeightLoader, encoder: MediaEncoderConfig, name: str, names: EncoderWeightNames
    ) -> None:
        self._heads = encoder.num_attention_heads
        self._approximation = "none" if encoder.hidden_act == "gelu" else "tanh"
        self._layers = [_layer(weights, encoder, f"{name}.{n}", names) for n in range(encoder.num_hidden_layers)]

    def __call__(self, x: Tensor) -> Tensor:
        """Transforms `x`, [pieces, positions, hidden], in place."""
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(x)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
            x += layer.output(functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
            x += layer.down(functional.gelu(layer.up(layer.mlp_norm(x)), approximate=self._approximation))
        return x


def _linear(weights: WeightLoader, name: str, *shape: int, bias: bool = True) -> _TensorFunction:
    """A linear layer, or a convolution on unfolded input: cuDNN would build plans, and round float32 to TF32."""
    weight = weights.load(f"{name}.weight", shape).flatten(1)
    return partial(functional.linear, weight=weight, bias=weights.load(f"{name}.bias", shape[:1]) if bias else None)


def _layer_norm(weights: WeightLoader, name: str, encoder: MediaEncoderConfig) -> _TensorFunction:
    shape = (encoder.hidden_size,)
    weight, bias = weights.load(f"{name}.weight", shape), weights.load(f"{name}.bias", shape)
    return partial(functional.layer_norm, normalized_shape=shape, weight=weight, bias=bias, eps=encoder.layer_norm_eps)


def _layer(weights: WeightLoader, encoder: MediaEncoderConfig, name: str, names: EncoderWeightNames) -> _Layer:
    hidden, inner = encoder.hidden_size, encoder.intermediate_size
    parts = {part: f"{name}.self_attn.{part}_proj" for part in "qkv"}
    qkv = weights.load_fused([ShardSpec(f"{each}.weight", (hidden, hidden)) for each in parts.values()])
    zeros = torch.zeros(hidden, dtype=weights.dtype, device=weights.device)
    biases = [ShardSpec(f"{each}.bias", (hidden,)) if part in names.biased else zeros for part, each in parts.items()]
    return _Layer(
        _layer_norm(weights, f"{name}.{names.attention_norm}", encoder),
        partial(functional.linear, weight=values_of(qkv.matrix), bias=values_of(weights.load_fused(biases).matrix)),
        _linear(weights, f"{name}.self_attn.out_proj", hidden, hidden),
        _layer_norm(weights, f"{name}.{names.mlp_norm}", encoder),
        _linear(weights, f"{name}.{names.mlp}fc1", inner, hidden),
        _linear(weights, f"{name}.{names.mlp}fc2", hidden, inner),
    )
