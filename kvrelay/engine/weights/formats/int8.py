"""The `int-quantized` format of compressed-tensors: `weight` in signed bytes, as in its W8A8 checkpoints."""

import torch

from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight


def find(weight: SavedWeight) -> StoredWeight | None:
    values = weight.get("weight")
    if values is None or values.dtype != torch.int8 or not weight.declared("int8"):
        return None
    codes = weight.packed("weight", 8, torch.int8, weight.shape, dim=-1)._replace(is_signed=True)
    stored = weight.with_scales("int8", codes, "weight_scale")
    if weight.get("weight_zero_point") is None:
        return stored
    zeros = weight.require("weight_zero_point", weight.require("weight_scale").shape, torch.int8)
    by_row = zeros.reshape(stored.scales.shape) if zeros.numel() == stored.scales.numel() else weight.by_tensor(zeros)
    assert by_row is not None
    return stored.with_zeros(codes._replace(words=by_row))
