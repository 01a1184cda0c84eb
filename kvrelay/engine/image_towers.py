"""The vision towers that run on the code of `transformers`: those of Qwen3-VL, Qwen3.5, Gemma 3 and 4, and Mistral 3.

A tower is the wrapper's own model without its text model, and computes with the weight loader's tensors. Each family
has a function that lays an image out as its processor would.
"""

import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvrelay.checkpoint.media_encoders import ImageEncoderConfig
from kvrelay.engine.weights.loader import WeightLoader
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import SCALES_BYTES

# `transformers` renames these tensors as it loads them: from its own names to those that are published.
_PUBLISHED_NAMES = {
    "gemma3": {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    "gemma4_unified": {r"^embed_vision\.(?=patch_|pos_)": "vision_embedder.", r"multimodal_embedder\.": ""},
}


class ImageTower:
    def __init__(self, weights: WeightLoader, encoder: ImageEncoderConfig) -> None:
        self._encoder, self._module = encoder, _build_module(encoder, weights)
        side = math.isqrt(encoder.max_rows)
        grid = side, encoder.max_rows // side
        self.largest_input = SCALES_BYTES + 3 * math.prod(grid) * encoder.feature_pixels**2, grid
        tensors = {name: _load(weights, encoder, name, each) for name, each in self._module.state_dict().items()}
        self._module.load_state_dict(tensors, assign=True)

    def __call__(self, data: Tensor, grid: tuple[int, int] | None) -> Tensor:
        """Encodes a batch of one image, so that nothing is padded."""
        assert grid is not None
        [pixels] = scaled_pixels(data, *(side * self._encoder.feature_pixels for side in grid))
        inputs = _INPUTS[self._encoder.tower](pixels, self._encoder, self._module.config.vision_config)
        output = self._module.get_image_features(*inputs, return_dict=True)
        layers = [output.pooler_output, *(output.deepstack_features if self._encoder.deepstack else ())]
        # Each is a tensor, or a tuple with one for each image.
        features = [each if isinstance(each, Tensor) else each[0] for each in layers]
        return torch.cat([each.reshape(1, -1, self._encoder.output_size) for each in features], dim=2)


def scaled_pixels(data: Tensor, height: int, width: int) -> Tensor:
    """Pieces of images, [pieces, bytes], as normalized pixels: [pieces, height, width, colour] in float32."""
    factors, offsets = data[:, :SCALES_BYTES].flatten().view(torch.float32).view(-1, 2, 1, 1, 3).unbind(1)
    return torch.addcmul(offsets, data[:, SCALES_BYTES:].unflatten(1, (height, width, 3)), factors)


def _patches(pixels: Tensor, size: int) -> Tensor:
    """[y, x, colour, y within, x within]"""
    return pixels.unfold(0, size, size).unfold(1, size, size)


def _qwen_inputs(pixels: Tensor, encoder: ImageEncoderConfig, vision: Any) -> tuple[Tensor, ...]:
    """The patches of one feature are neighbors, and each is repeated as if it were in several frames of a video."""
    patches, merge = _patches(pixels, encoder.patch_size), encoder.merge_size
    grouped = patches.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)
    frames = grouped[:, :, None].expand(-1, -1, vision.temporal_patch_size, -1, -1)
    return frames.flatten(1), torch.tensor([[1, *patches.shape[:2]]], device=pixels.device)


def _gemma3_inputs(pixels: Tensor, _encoder: ImageEncoderConfig, _vision: Any) -> tuple[Tensor, ...]:
    return (pixels.permute(2, 0, 1)[None],)


def _gemma4_inputs(pixels: Tensor, encoder: ImageEncoderConfig, _vision: Any) -> tuple[Tensor, ...]:
    """The patches line by line, and the x and y of each."""
    patches = _patches(pixels, encoder.patch_size).movedim(2, -1)
    places = torch.cartesian_prod(*(torch.arange(side, device=pixels.device) for side in patches.shape[:2]))
    return patches.flatten(2).flatten(0, 1)[None], places.flip(1)[None]


def _pixtral_inputs(pixels: Tensor, _encoder: ImageEncoderConfig, _vision: Any) -> tuple[Tensor, ...]:
    return pixels.permute(2, 0, 1)[None], torch.tensor([pixels.shape[:2]])


_INPUTS: dict[str, Callable[[Tensor, ImageEncoderConfig, Any], tuple[Tensor, ...]]] = {
    "qwen": _qwen_inputs,
    "gemma3": _gemma3_inputs,
    "gemma4": _gemma4_inputs,
    "gemma4_unified": _gemma4_inputs,
    "pixtral": _pixtral_inputs,
}


def _build_module(encoder: ImageEncoderConfig, weights: WeightLoader) -> Any:
    """The module without weights, but with the buffers that no checkpoint has, such as RoPE's frequencies."""
    from transformers import AutoConfig, AutoModel  # slow to import

    fields = json.loads(encoder.source)
    fields["text_config"] |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    try:
        config = AutoConfig.for_model(encoder.family, **fields)
        with torch.device("meta"):
            module = AutoModel.from_config(config, dtype=weights.dtype, attn_implementation="sdpa")
    except Exception as error:  # each config validates itself in its own way
        raise StartupError(f"`transformers` cannot build the tower in `vision_config`: {error!r:.300}") from error
    del module.language_model
    saved = module.state_dict()
    for prefix, part in module.named_modules():
        for name, buffer in part.named_buffers(recurse=False):
            if f"{prefix}.{name}" not in saved:
                setattr(part, name, computed := torch.empty_like(buffer, device=weights.device))
                weights.registry.buffers.append(computed)
        if isinstance(part, nn.Conv2d | nn.Conv3d):
            part.forward = partial(_embed_patches, part)  # type: ignore[method-assign]
    module.initialize_weights()
    return module.eval().requires_grad_(False)


def _embed_patches(convolution: nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    """A convolution whose stride is its kernel, as one GEMM: cuDNN would build a plan for each size of image."""
    for axis, size in enumerate(convolution.kernel_size, 2):
        x = x.unfold(axis, size, size)
    channels, weight = 1 + len(convolution.kernel_size), convolution.weight.flatten(1)
    return functional.linear(x.movedim(1, channels).flatten(channels), weight, convolution.bias).movedim(-1, 1)


def _load(weights: WeightLoader, encoder: ImageEncoderConfig, own_name: str, like: Tensor) -> Tensor:
    """Loads a tensor by its published name, or else by that in `transformers`. An update may use either."""
    published = own_name
    for pattern, replacement in _PUBLISHED_NAMES.get(encoder.tower, {}).items():
        published = re.sub(pattern, replacement, published)
    name, alias = (published, own_name) if weights.source.has(f"model.{published}") else (own_name, published)
    tensor = weights.load(f"model.{name}", tuple(like.shape))
    if alias != name:
        weights.registry.add_alias(alias, f"model.{name}")
    return tensor
