"""FP8 references: `transformers` models that round where a node does, and checkpoints in each FP8 format."""

import json
from copy import deepcopy
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.support.engine import errors
from tests.support.models import fresh_prompt

FP8 = torch.float8_e4m3fn
FP8_SEQUENCES = [fresh_prompt(40, seed=1), fresh_prompt(20, seed=2)]
FP8_STEPS = [[(0, 0, 30)], [(1, 0, 18), (0, 30, 38)], [(0, 38, 39), (1, 18, 19)], [(1, 19, 20), (0, 39, 40)]]


WHOLE, ROWS, BLOCKS = (10**6, 10**6), (1, 10**6), (64, 48)  # outputs and inputs that share a scale


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448  # a padding token can give a row of zeros
    return (x / scales).to(FP8).float() * scales


def with_rounded_kv(decoder, scales=lambda layer: (1, 1)):
    def attend(module, query, key, value, *more, **options):
        key, value = ((x / s).to(FP8).float() * s for x, s in zip((key, value), scales(module.layer_idx), strict=True))
        return sdpa_attention_forward(module, query, key, value, *more, **options)

    AttentionInterface.register("rounded_kv", attend)
    decoder.set_attn_implementation("rounded_kv")


class RoundedGemms(TorchFunctionMode):
    """Rounds the weights and the inputs of the GEMMs in a decoder's layers: the experts' too, but not the routers'."""

    def __init__(self, decoder):
        super().__init__()
        weights = (each for name, each in decoder.layers.named_parameters() if "proj" in name)
        self._storages, self.calls = {each.untyped_storage().data_ptr() for each in weights}, 0

    def __torch_function__(self, function, _types, arguments=(), options=None):
        if function is torch.nn.functional.linear and arguments[1].untyped_storage().data_ptr() in self._storages:
            arguments, self.calls = (rounded(arguments[0]), rounded(arguments[1]), *arguments[2:]), self.calls + 1
        return function(*arguments, **options or {})


def linear_layers(model):
    return {f"model.layers.{n}": m for n, m in model.model.layers.named_modules() if isinstance(m, torch.nn.Linear)}


def with_fp8(model, weights=False, inputs=False, kv=False):
    for layer in linear_layers(model).values():
        if weights:
            layer.weight.data = rounded(layer.weight.data)
        if inputs:
            layer.register_forward_pre_hook(lambda _, given: rounded(given[0]))
    if kv:
        with_rounded_kv(model)
    return model


def assert_rounds_like(ours, theirs, exact):
    """Now and then a value lies midway and falls the other way, so they are not equal, but far closer than FP8 is."""
    assert errors(ours, theirs).median() < 0.1 * errors(theirs, exact).median()


def compressed_tensors(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


FP8_FORMATS = {  # the config, the block, and the scales' name and shape
    "autofp8": ({"quant_method": "fp8", "activation_scheme": "static"}, WHOLE, "weight_scale", ()),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, WHOLE, "weight_scale", (1,)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, ROWS, "weight_scale", (-1, 1)),
    "channels": (compressed_tensors(strategy="channel"), ROWS, "weight_scale", (-1, 1)),
    "blocks": (compressed_tensors(strategy="block", block_structure=BLOCKS), BLOCKS, "weight_scale", None),
    "deepseek": ({"quant_method": "fp8", "weight_block_size": BLOCKS}, BLOCKS, "weight_scale_inv", None),
}


def save_in_fp8(model, folder, quantization_config, block, scale_name, scale_shape):
    """Leaves the model with the weights that the checkpoint stands for."""
    model.save_pretrained(folder)
    saved, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name, layer in linear_layers(model).items():
        weight = layer.weight.data
        tiles = [rows.split(block[1], 1) for rows in weight.split(block[0])]
        scales = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
        each = scales[torch.arange(len(weight)) // block[0]][:, torch.arange(weight.shape[1]) // block[1]]
        saved[f"{name}.weight"] = (weight / each).to(FP8)
        saved[f"{name}.{scale_name}"] = scales if scale_shape is None else scales.reshape(scale_shape)
        weight.copy_(saved[f"{name}.weight"].float() * each)
    save_file(saved, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


@torch.no_grad()
def rescaled(model, keys=1.0, values=1.0):
    """A twin that computes the same, with its keys and values (or its RoPE keys and latents) multiplied by these."""
    twin = deepcopy(model)

    def multiply(module, factor, rows=slice(None)):
        offset = int("Gemma" in type(module).__name__)  # its norms multiply by 1 + weight
        for parameter in module.parameters():
            parameter[rows] = (parameter[rows] + offset) * factor - offset

    for block in (module for name, module in twin.named_modules() if name.endswith("self_attn")):
        if hasattr(block, "kv_b_proj"):
            queries = block.q_proj or block.q_b_proj
            is_rotated = torch.arange(queries.out_features) % block.qk_head_dim >= block.qk_nope_head_dim
            multiply(block.kv_a_proj_with_mqa, keys, slice(block.kv_lora_rank, None))
            multiply(queries, 1 / keys, is_rotated)
            multiply(block.kv_a_layernorm, values)
            block.kv_b_proj.weight /= values
        else:
            multiply(getattr(block, "k_norm", block.k_proj), keys)
            multiply(getattr(block, "q_norm", block.q_proj), 1 / keys)
            multiply(block.v_proj, values)
            block.o_proj.weight /= values
    return twin


def unscaled():
    """Models that load in this context keep KV scales of 1, as the first release did."""
    return patch("kvrelay.engine.weights.kv_scales.KvScale.load")
