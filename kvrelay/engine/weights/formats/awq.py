"""AWQ's GEMM layout: `qweight` [inputs, outputs / 8], `qzeros` [groups, outputs / 8] and `scales` [groups, outputs]."""

import torch

from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight

_ORDER = 0, 4, 1, 5, 2, 6, 3, 7  # a word holds the even outputs, and then the odd ones


def find(weight: SavedWeight) -> StoredWeight | None:
    if not weight.config or weight.config.method != "awq" or weight.get("qweight") is None:
        return None
    codes = weight.packed("qweight", 4, torch.int32, weight.shape, dim=-2, transposed=True)
    stored = weight.with_scales("int4", codes._replace(order=_ORDER), "scales", transposed=True)
    zeros = weight.packed("qzeros", 4, torch.int32, stored.scales.shape, dim=-2, transposed=True)
    return stored.with_zeros(zeros._replace(order=_ORDER))
