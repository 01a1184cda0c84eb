"""Checkpoints in each quantized format, with random codes and scales, and their exactly dequantized twins.

The packing here follows each format's description, and shares no code with the package.
"""

import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import change_config, save

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_MODULES = r"_proj\w*|\.w[123]|put_linear|\.w[qo]_[ab]|attn\.wkv"
PROJECTION = re.compile(rf"(language_|text_|model\.|backbone\.)*layers\.\d+\..*({_MODULES})\.weight")
WIDE = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.1}  # two ranks cut a group of 64


def words(codes, bits, dim=-1):
    """Packs unsigned codes into int32 words along `dim`, with the first in the lowest bits."""
    codes = codes.movedim(dim, -1).long()
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return (codes << torch.arange(0, 32, bits)).sum(-1).int().movedim(-1, dim)


def pairs(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def by_value(groups, shape, group, rows=1):
    return groups.float()[..., torch.arange(shape[-2]) // rows, :][..., torch.arange(shape[-1]) // (group or 10**6)]


def random_scales(shape, group, size, rows=1):
    return size * (0.5 + torch.rand(*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // group) if group else 1))


def integers(shape, bits, group, symmetric, dtype):
    """Codes, scales, zero points, and the values that they stand for."""
    codes, scales = torch.randint(2**bits, shape), random_scales(shape, group, 0.25 / 2**bits).to(dtype)
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint_like(zeros, -2, 2)
        zeros[..., 1, 0] = 0  # from which GPTQ's first layout subtracts 1
    return codes, scales, zeros, (codes - by_value(zeros, shape, group)) * by_value(scales, shape, group)


def awq(shape, group=64):
    codes, scales, zeros, values = integers(shape, 4, group, False, torch.float16)

    def packed(x):
        x = torch.nn.functional.pad(x.mT, (0, -x.shape[-2] % 8))
        return words(x.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2), 4)

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.mT}, values


def gptq(shape, bits=4, group=64, symmetric=True, offset=1):
    codes, scales, zeros, values = integers(shape, bits, group, symmetric, torch.float16)
    return {
        "qweight": words(codes, bits).mT,
        "qzeros": words(zeros.mT, bits) - words(torch.full_like(zeros.mT, offset), bits),
        "scales": scales.mT,
        "g_idx": (torch.arange(shape[-1]) // (group or shape[-1])).int(),
    }, values


def pack_quantized(shape, bits=4, group=64, symmetric=True):
    codes, scales, zeros, values = integers(shape, bits, group, symmetric, torch.float32)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return tensors | ({} if symmetric else {"weight_zero_point": words(zeros, bits, dim=-2)}), values


def int8(shape):
    codes, scales, _, values = integers(shape, 8, None, True, torch.bfloat16)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def fp8(shape, rows=1, group=None, name="weight_scale", dtype=torch.float32):
    codes, scales = (100 * torch.randn(shape)).clamp(-448, 448).to(FP8), random_scales(shape, group, 1e-3, rows)
    scales = scales.to(dtype)
    return {"weight": codes, name: scales}, codes.float() * by_value(scales, shape, group, rows)


def nvfp4(shape, is_modelopt):
    codes, scales = torch.randint(16, shape), random_scales(shape, 16, 100).to(FP8)
    factor = 2.0 ** -torch.randint(11, 13, ())  # so that dividing by its inverse is exact
    tensors = {"weight": pairs(codes), "weight_scale_2": factor}
    if not is_modelopt:
        tensors = {"weight_packed": pairs(codes), "weight_global_scale": 1 / factor[None]}
    return tensors | {"weight_scale": scales}, E2M1[codes] * by_value(scales, shape, 16) * factor


def mxfp4(shape, in_blocks):
    codes, exponents = torch.randint(16, shape), torch.randint(120, 123, (*shape[:-1], shape[-1] // 32))
    tensors = {"weight_packed": pairs(codes), "weight_scale": exponents.to(torch.uint8)}
    if in_blocks:
        tensors = {"weight_blocks": pairs(codes).unflatten(-1, (-1, 16)), "weight_scales": tensors["weight_scale"]}
    return tensors, E2M1[codes] * by_value(2.0 ** (exponents - 127), shape, 32)


def compressed(*weights, **fields):
    groups = {f"group_{n}": {"targets": ["Linear"], "weights": each} for n, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **fields}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [48, 128]}
INT4, ROW_FP8 = {"type": "int", "num_bits": 4, "group_size": 64}, {"type": "float", "num_bits": 8}
FORMATS = {  # the `quantization_config`, and what writes one weight
    "block-fp8": (_BLOCKS, partial(fp8, rows=48, group=128, name="weight_scale_inv")),
    "block-fp8-e8m0": (_BLOCKS, partial(fp8, rows=48, group=128, name="weight_scale_inv", dtype=torch.float8_e8m0fnu)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, awq),
    "gptq": (_GPTQ, gptq),
    "gptq-short-group": (_GPTQ | {"group_size": 128, "sym": False}, partial(gptq, group=128, symmetric=False)),
    "gptq-v2": (_GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, partial(gptq, symmetric=False, offset=0)),
    "gptq-8-by-row": (_GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}, partial(gptq, bits=8, group=None)),
    "w4a16": (compressed(INT4), pack_quantized),
    "w4a16-asymmetric": (compressed(INT4 | {"symmetric": False}), partial(pack_quantized, symmetric=False)),
    "w8a16": (compressed(INT4 | {"num_bits": 8}), partial(pack_quantized, bits=8)),
    "w8a8": (compressed({"type": "int", "num_bits": 8, "strategy": "channel"}), int8),
    "nvfp4-modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, is_modelopt=True)),
    "nvfp4": (compressed({"type": "float", "num_bits": 4, "group_size": 16}), partial(nvfp4, is_modelopt=False)),
    "mxfp4": (compressed({"type": "float", "num_bits": 4, "group_size": 32}), partial(mxfp4, in_blocks=False)),
    "mxfp4-blocks": ({"quant_method": "mxfp4"}, partial(mxfp4, in_blocks=True)),
}


def quantized_pair(plain, folder, name, **exceptions):
    """Makes `folder`/quantized and `folder`/twin from a saved model, with new projections.

    `name` is a key of `FORMATS`, or such a pair. A weight whose name contains a key of `exceptions` is written by that
    function, or is left as it is for None.
    """
    config, default = FORMATS[name] if isinstance(name, str) else name
    quantized, twin = (shutil.copytree(plain, folder / each) for each in ("quantized", "twin"))
    tensors = load_file(plain / "model.safetensors")
    saved = dict(tensors)
    for key in filter(PROJECTION.fullmatch, tensors):
        if write := next((each for part, each in exceptions.items() if part in key), default):
            parts, tensors[key] = write(saved.pop(key).shape)
            saved |= {key.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
    save_file(saved, quantized / "model.safetensors", {"format": "pt"})
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    change_config(quantized, quantization_config=config)
    return quantized, twin


@torch.no_grad()
def save_in_mxfp4(gpt_oss, folder):
    """Gives the model new experts, and saves those under the names of OpenAI's checkpoints."""
    changes = {}
    for name, parameter in gpt_oss.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parts, values = mxfp4(parameter.mT.shape, in_blocks=True)
            parameter.copy_(values.mT)
            changes |= {name: None} | {name + part.removeprefix("weight"): each for part, each in parts.items()}
    change_tensors(save(gpt_oss, folder), changes)
    change_config(folder, quantization_config=FORMATS["mxfp4-blocks"][0])
    return folder


def change_tensors(folder, changes):
    """A tensor of None is removed."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")
