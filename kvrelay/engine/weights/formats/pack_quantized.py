"""The `pack-quantized` format of compressed-tensors: integers of 4 or 8 bits in `weight_packed` [outputs, words]."""

import torch

from kvrelay.checkpoint.quantization import CODE_BITS
from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight
from kvrelay.protocol.errors import CheckpointError


def find(weight: SavedWeight) -> StoredWeight | None:
    if (words := weight.get("weight_packed")) is None or words.dtype != torch.int32:
        return None
    code_type = weight.integer_type(words.shape[-1] if words.dim() else 0)
    bits = CODE_BITS[code_type]
    codes = weight.packed("weight_packed", bits, torch.int32, weight.shape, dim=-1)
    stored = weight.with_scales(code_type, codes, "weight_scale")
    weight.check_group_order("weight_g_idx", stored.scheme)
    if weight.get("weight_zero_point") is not None:
        return stored.with_zeros(weight.packed("weight_zero_point", bits, torch.int32, stored.scales.shape, dim=-2))
    if all(scheme.zero_points for scheme in weight.declared(code_type)):
        raise CheckpointError(f"the weights lack {weight.name_of('weight_zero_point')}")
    return stored
