"""The grid of features that a whole image is resized to, by the rule of each family's processor in `transformers`.

The processors' own output is in float32 patches, up to eight times the size of the pixels that are sent to a node.
"""

import math

import numpy as np

from kvrelay.checkpoint.towers import GEMMA4_FEATURES
from kvrelay.router.media.jobs import InvalidMedia, WholeImageProcessorConfig

_LOW_DETAIL_FEATURES = 256
_MAX_QWEN_ASPECT = 200


def feature_grid(height: int, width: int, config: WholeImageProcessorConfig, is_low_detail: bool) -> tuple[int, int]:
    """The features down and across, for an image of this many pixels."""
    encoder, unit = config.encoder, config.encoder.feature_pixels
    if encoder.fixed_side:
        return encoder.fixed_side, encoder.fixed_side
    low = GEMMA4_FEATURES[0] if encoder.tower.startswith("gemma4") else _LOW_DETAIL_FEATURES
    limit = min(encoder.max_rows, low) if is_low_detail else encoder.max_rows
    resized = {"qwen": _qwen_size, "pixtral": _pixtral_size}.get(encoder.tower, _gemma4_size)
    height, width = resized(height, width, config, limit)
    if not height * width:
        raise InvalidMedia("is too narrow for this model: less than a pixel would be left of one side")
    if (features := height * width // unit**2) > encoder.max_rows:
        raise InvalidMedia(f"would have {features} features, and the limit is {encoder.max_rows}")
    return height // unit, width // unit


def _qwen_size(height: int, width: int, config: WholeImageProcessorConfig, features: int) -> tuple[int, int]:
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    if max(height, width) > _MAX_QWEN_ASPECT * min(height, width):
        raise InvalidMedia(f"is too narrow for this model: one side is over {_MAX_QWEN_ASPECT} times the other")
    most = min(config.max_pixels, features * (unit := config.encoder.feature_pixels) ** 2)
    height, width = smart_resize(height, width, unit, min(config.min_pixels, most), most)
    return height, width


def _gemma4_size(height: int, width: int, config: WholeImageProcessorConfig, features: int) -> tuple[int, int]:
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    return get_aspect_ratio_preserving_size(
        height, width, config.encoder.feature_pixels, min(config.max_soft_tokens, features), pooling_kernel_size=1
    )


def _pixtral_size(height: int, width: int, config: WholeImageProcessorConfig, features: int) -> tuple[int, int]:
    from transformers.image_utils import ChannelDimension
    from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

    edge = min(config.longest_edge, math.isqrt(features) * (unit := config.encoder.feature_pixels))
    height, width = get_resize_output_image_size(np.empty((0, height, width)), edge, unit, ChannelDimension.FIRST)
    return height, width
