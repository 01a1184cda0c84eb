"""FP8: `weight` in E4M3, with scales for the tensor, for each row, or for blocks, such as DeepSeek's 128 x 128."""

import torch

from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight


def find(weight: SavedWeight) -> StoredWeight | None:
    if (values := weight.get("weight")) is None or not values.is_floating_point() or values.itemsize > 1:
        return None
    codes = weight.packed("weight", 8, torch.float8_e4m3fn, weight.shape, dim=-1)
    # In spite of its name, `weight_scale_inv` is a multiplier too.
    is_inverse = weight.get("weight_scale") is None and weight.get("weight_scale_inv") is not None
    return weight.with_scales("fp8", codes, "weight_scale_inv" if is_inverse else "weight_scale")
