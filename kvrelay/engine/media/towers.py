"""The encoders. Each takes the data of some pieces of one size, as [pieces, bytes], and gives [pieces, rows, width]."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.encoders import MediaEncoder, SoundEncoder, TileEncoder
from kvrelay.engine.media.stack import Spelling, Stack, linear, norm
from kvrelay.engine.weights import Weights
from kvrelay.protocol.media import SCALES_BYTES


class TileTower:
    """The SigLIP vision encoder and the pixel-shuffle connector of Idefics3."""

    def __init__(self, weights: Weights, encoder: TileEncoder) -> None:
        self._encoder, self._dtype = encoder, weights.dtype
        self.longest = SCALES_BYTES + 3 * encoder.image_size**2
        name, hidden, patch = "model.vision_model", encoder.hidden_size, encoder.patch_size
        self._embed = linear(weights, f"{name}.embeddings.patch_embedding", hidden, 3, patch, patch)
        self._positions = weights.take(f"{name}.embeddings.position_embedding.weight", (encoder.positions, hidden))
        names = Spelling("layer_norm1", "layer_norm2", "mlp.", biased="qkv")
        self._stack = Stack(weights, encoder, f"{name}.encoder.layers", names)
        self._norm = norm(weights, f"{name}.post_layernorm", encoder)
        shape = encoder.output_size, encoder.merged * hidden
        self._project = linear(weights, "model.connector.modality_projection.proj", *shape, bias=False)

    def __call__(self, data: Tensor) -> Tensor:
        size, patch, scale = self._encoder.image_size, self._encoder.patch_size, self._encoder.scale_factor
        factors, offsets = data[:, :SCALES_BYTES].flatten().view(torch.float32).view(-1, 2, 1, 1, 3).unbind(1)
        pixels = torch.addcmul(offsets, data[:, SCALES_BYTES:].unflatten(1, (size, size, 3)), factors).to(self._dtype)
        patches = pixels.unfold(1, patch, patch).unfold(2, patch, patch)  # [pieces, y, x, colour, y within, x within]
        x = self._norm(self._stack(self._embed(patches.flatten(3).flatten(1, 2)) + self._positions))
        side = size // patch // scale
        squares = x.view(len(x), side, scale, side, -1).transpose(2, 3)
        return self._project(squares.reshape(len(x), side * side, -1))


class SoundTower:
    """The Whisper encoder of Qwen2-Audio. Short audio is not padded here, so it needs no mask."""

    def __init__(self, weights: Weights, encoder: SoundEncoder) -> None:
        self._bins, self._dtype = encoder.num_mel_bins, weights.dtype
        self.longest = 4 * self._bins * (2 * encoder.positions + 1)
        hidden = encoder.hidden_size
        self._first = linear(weights, "audio_tower.conv1", hidden, self._bins, 3)
        self._second = linear(weights, "audio_tower.conv2", hidden, hidden, 3)
        self._positions = weights.take("audio_tower.embed_positions.weight", (encoder.positions, hidden))
        names = Spelling("self_attn_layer_norm", "final_layer_norm", "", biased="qv")
        self._stack = Stack(weights, encoder, "audio_tower.layers", names)
        self._norm = norm(weights, "audio_tower.layer_norm", encoder)
        self._project = linear(weights, "multi_modal_projector.linear", encoder.output_size, hidden)

    def __call__(self, data: Tensor) -> Tensor:
        x = data.view(torch.float32).unflatten(1, (-1, self._bins)).to(self._dtype)
        for convolve, stride in ((self._first, 1), (self._second, 2)):
            x = functional.gelu(convolve(functional.pad(x, (0, 0, 1, 0)).unfold(1, 3, stride).flatten(2)))
        x = self._stack(x + self._positions[: x.shape[1]])
        return self._project(self._norm(x.unfold(1, 2, 2).mean(3)))


def tower_of(weights: Weights, encoder: MediaEncoder) -> TileTower | SoundTower:
    return TileTower(weights, encoder) if isinstance(encoder, TileEncoder) else SoundTower(weights, encoder)
