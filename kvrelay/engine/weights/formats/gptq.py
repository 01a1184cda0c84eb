"""GPTQ in 4 or 8 bits: `qweight` [words of inputs, outputs], `qzeros` [groups, words of outputs] and `scales`."""

import torch

from kvrelay.checkpoint.quantization import CODE_BITS
from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight
from kvrelay.engine.weights.quantized_slice import whole_slices
from kvrelay.protocol.errors import CheckpointError

_ONES = {4: 0x11111111, 8: 0x01010101}  # a word whose codes are all 1


def find(weight: SavedWeight) -> StoredWeight | None:
    config, words = weight.config, weight.get("qweight")
    if not config or config.method not in ("gptq", "gptq_v2") or words is None:
        return None
    code_type = weight.integer_type(words.shape[-2] if words.dim() > 1 else 0)
    bits = CODE_BITS[code_type]
    codes = weight.packed("qweight", bits, torch.int32, weight.shape, dim=-1, transposed=True)
    stored = weight.with_scales(code_type, codes, "scales", transposed=True)
    weight.check_group_order("g_idx", stored.scheme)
    zeros = weight.packed("qzeros", bits, torch.int32, stored.scales.shape, dim=-2, transposed=True)
    if config.method == "gptq":
        # The first layout stores zero points less 1. GPTQModel subtracts from whole words, so a 0 borrows.
        zeros = zeros._replace(words=zeros.words + _ONES[bits])
    if any(scheme.zero_points for scheme in weight.declared(code_type)):
        return stored.with_zeros(zeros)
    if not zeros.read(whole_slices(stored.scales.shape), words.device).eq(2 ** (bits - 1)).all():
        raise CheckpointError(
            f"{weight.name_of('qzeros')} is not symmetric; check `sym` and `checkpoint_format` in `quantization_config`"
        )
    return stored
