"""The formats of quantized weights in safetensors files. Each module reads one, and a weight's tensors say which.

A format only describes where the codes, scales and zero points lie, as a `StoredWeight`. Sharding, repacking, updates
and saves are the same for all.
"""

from kvrelay.engine.weights.formats import awq, fp8, gptq, int8, mxfp4, nvfp4, pack_quantized
from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight
from kvrelay.protocol.errors import CheckpointError

PACKED_NAMES = "qweight", "weight_packed", "weight_blocks"  # of the codes, in formats that have no `weight`

_FORMATS = fp8.find, int8.find, awq.find, gptq.find, pack_quantized.find, nvfp4.find, mxfp4.find


def find_quantized(weight: SavedWeight) -> StoredWeight | None:
    """Returns None for a weight that is not quantized."""
    stored = next(filter(None, (find(weight) for find in _FORMATS)), None)
    if stored and weight.get("pre_quant_scale") is not None:
        raise CheckpointError(f"weight {weight.name} has a `pre_quant_scale` for its inputs, which is not supported")
    if not stored and (part := next((each for each in PACKED_NAMES if weight.get(each) is not None), None)):
        raise CheckpointError(f"{weight.name_of(part)} is in no format that `quantization_config` declares")
    return stored
