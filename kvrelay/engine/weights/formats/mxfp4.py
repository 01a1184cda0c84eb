"""MXFP4: two E2M1 codes in a byte, and a power of two (E8M0) as the scale of 32 columns.

compressed-tensors has `weight_packed` and `weight_scale`. `transformers` appends `_blocks` and `_scales` to the
weight's name, and gives each group's 16 bytes a dimension of their own. DeepSeek-V4 has the codes in `weight`, as
signed bytes.
"""

import torch

from kvrelay.checkpoint.quantization import MXFP4
from kvrelay.engine.weights.formats.stored import PackedCodes, SavedWeight, StoredWeight
from kvrelay.protocol.errors import CheckpointError


def find(weight: SavedWeight) -> StoredWeight | None:
    if weight.get("weight_blocks") is not None:
        blocks = weight.require("weight_blocks", (*weight.shape[:-1], -(-weight.shape[-1] // 32), 16), torch.uint8)
        stored = weight.with_scales("fp4", PackedCodes(blocks.flatten(-2), bits=4), "weight_scales")
    elif weight.get("weight_packed") is not None:
        codes = weight.packed("weight_packed", 4, torch.uint8, weight.shape, dim=-1)
        stored = weight.with_scales("fp4", codes, "weight_scale")
    elif (values := weight.get("weight")) is not None and values.dtype == torch.int8 and weight.declared("fp4"):
        stored = weight.with_scales("fp4", weight.packed("weight", 4, torch.int8, weight.shape, dim=-1), "weight_scale")
    else:
        return None
    if stored.scheme != MXFP4:
        raise CheckpointError(
            f"weight {weight.name} needs E8M0 scales for 32 columns, as MXFP4, or NVFP4's global scale"
        )
    return stored
