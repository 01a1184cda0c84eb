"""NVFP4: two E2M1 codes in a byte, an E4M3 scale for 16 columns, and a float32 scale for the tensor.

ModelOpt multiplies `weight` by `weight_scale_2`, and compressed-tensors divides `weight_packed` by
`weight_global_scale`.
"""

import torch

from kvrelay.checkpoint.quantization import NVFP4
from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight
from kvrelay.protocol.errors import CheckpointError


def find(weight: SavedWeight) -> StoredWeight | None:
    if (global_scale := weight.get("weight_scale_2")) is not None:
        part = "weight"
    elif (divisor := weight.get("weight_global_scale")) is not None:
        part, global_scale = "weight_packed", 1 / divisor.float()
    else:
        return None
    stored = weight.with_scales("fp4", weight.packed(part, 4, torch.uint8, weight.shape, dim=-1), "weight_scale")
    if stored.scheme != NVFP4 or (row_scales := weight.by_tensor(global_scale)) is None:
        raise CheckpointError(f"weight {weight.name} needs E4M3 scales for 16 columns, and one global scale, as NVFP4")
    return stored._replace(row_scales=row_scales)
