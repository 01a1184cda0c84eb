"""Checkpoints that the formats' own libraries write, against what those libraries compute from them.

The libraries are no dependencies of the project, and a test skips without its own. A writer quantizes the model in
`plain` into `folder`, and returns the library's model in float32, which quantizes no activations.
"""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.files import find_model
from tests.support.engine import errors, reference_logits
from tests.support.families import MOE_FAMILIES
from tests.support.models import change_config, random_model, save
from tests.support.perplexity import perplexity, text_windows
from tests.support.quantized import PROJECTION
from tests.support.weight_pairs import PROMPT, STEPS, LoadedEngine

pytestmark = pytest.mark.long

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "initializer_range": 0.05}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def with_weights(plain, weights):
    model = load(plain)
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model


def by_llmcompressor(plain, folder, scheme, group_size=None):
    llmcompressor = pytest.importorskip("llmcompressor")
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import CompressedTensorsConfig

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights.group_size = group_size or group.weights.group_size
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head", r"re:.*mlp\.gate$"])
    llmcompressor.oneshot(model=load(plain), recipe=recipe, output_dir=str(folder))
    model = load(folder, quantization_config=CompressedTensorsConfig(run_compressed=False))
    for module in model.modules():
        module.quantization_enabled = False
    return model


def by_modelopt(plain, folder, config):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = quantization.quantize(load(plain), getattr(quantization, config), lambda m: m(torch.tensor([PROMPT])))
    export_hf_checkpoint(model, dtype=torch.float32, export_dir=folder)
    change_config(folder, quantization_config=None)  # as in its older checkpoints, only its own file says so
    saved, weights = load_file(folder / "model.safetensors"), {}
    for name in filter(PROJECTION.fullmatch, saved):
        shape, scale = model.get_submodule(name.removesuffix(".weight")), saved[f"{name}_scale"]
        shape = torch.Size((shape.out_features, shape.in_features))
        if "NVFP4" in config:
            scales = {"scale": scale, "double_scale": saved[f"{name}_scale_2"], "block_sizes": {-1: 16}}
            weights[name] = quantization.qtensor.NVFP4QTensor(shape, torch.float32, saved[name]).dequantize(**scales)
        else:
            scales = (
                {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}} if scale.dim() else {"scale": scale}
            )
            weights[name] = quantization.qtensor.FP8QTensor(shape, torch.float32, saved[name]).dequantize(**scales)
    return with_weights(plain, weights)


def by_layer(plain, folder, config, write):
    """For a library whose packing runs on a CPU, though its calibration does not."""
    folder.mkdir()
    shutil.copyfile(plain / "config.json", folder / "config.json")
    saved, weights = load_file(plain / "model.safetensors"), {}
    for name in list(filter(PROJECTION.fullmatch, saved)):
        parts, weights[name] = write(saved.pop(name))
        saved |= {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
    save_file(saved, folder / "model.safetensors")
    change_config(folder, quantization_config=config)
    return with_weights(plain, weights)


def linear_of(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def by_autoawq(plain, folder):
    pytest.importorskip("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, 64, True

    def write(weight):
        rounded, scales, zeros = quantizer.pseudo_quantize_tensor(weight.half())
        layer = WQLinear_GEMM.from_linear(linear_of(rounded), 4, 64, False, scales.T.contiguous(), zeros.T.contiguous())
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64).T

    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
    return by_layer(plain, folder, config, write)


def by_gptqmodel(plain, folder, bits, sym):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = gptqmodel.QuantizeConfig(bits=bits, group_size=64, sym=sym, desc_act=False)

    def write(weight):
        (rows, columns), groups = weight.shape, weight.float().reshape(-1, 64)
        quantizer = Quantizer(config)
        quantizer.configure(perchannel=True)
        quantizer.find_params(groups, weight=True)
        layer = TorchLinear(bits, 64, sym, False, columns, rows, bias=False, register_buffers=True)
        scales, zeros = quantizer.scale.reshape(rows, -1), quantizer.zero.reshape(rows, -1)
        rounded = linear_of(quantizer.quantize(groups).reshape(rows, columns))
        layer.pack_original(rounded, scales, zeros, torch.arange(columns, dtype=torch.int32) // 64)
        layer.post_init()
        stored, layer.scales = layer.scales, layer.scales.float()
        with torch.compiler.set_stance("force_eager"):
            values = layer.dequantize_weight().T
        convert_gptq_v2_to_v1_format_module(layer, config)
        return {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": stored, "g_idx": layer.g_idx}, values

    return by_layer(plain, folder, config.to_dict(), write)


def by_transformers_mxfp4(plain, folder):
    """Its quantizer needs a GPU, so the codes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def write(weight):
        blocks = torch.randint(256, (len(weight), weight.shape[1] // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 122, blocks.shape[:2], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
        return {"weight_blocks": blocks, "weight_scales": scales}, values

    return by_layer(plain, folder, {"quant_method": "mxfp4"}, write)


def by_transformers_fp8(plain, folder):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config()

    def write(weight):
        parts = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": [weight]})
        return {name.removeprefix("x."): each for name, each in parts.items()}, weight

    by_layer(plain, folder, config.to_dict(), write)
    return load(folder, quantization_config=FineGrainedFP8Config(dequantize=True))


WRITERS = {
    **{
        f"llmcompressor-{scheme}": partial(by_llmcompressor, scheme=scheme)
        for scheme in ("W8A16", "W8A8", "FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_DYNAMIC")
    },
    "llmcompressor-W4A16": partial(by_llmcompressor, scheme="W4A16", group_size=64),
    "llmcompressor-W4A16_ASYM": partial(by_llmcompressor, scheme="W4A16_ASYM", group_size=64),
    "modelopt-FP8": partial(by_modelopt, config="FP8_DEFAULT_CFG"),
    "modelopt-FP8_PB_WO": partial(by_modelopt, config="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-NVFP4": partial(by_modelopt, config="NVFP4_DEFAULT_CFG"),
    "autoawq": by_autoawq,
    "gptqmodel-4": partial(by_gptqmodel, bits=4, sym=True),
    "gptqmodel-4-asymmetric": partial(by_gptqmodel, bits=4, sym=False),
    "gptqmodel-8": partial(by_gptqmodel, bits=8, sym=True),
    "transformers-mxfp4": by_transformers_mxfp4,
    "transformers-fp8": by_transformers_fp8,
}
BY_ROW = "llmcompressor-FP8_DYNAMIC", "modelopt-FP8"  # a node quantizes their activations too


@pytest.mark.parametrize("name", [*WRITERS, "llmcompressor-W4A16 with experts"])
def test_logits_are_those_of_the_library_that_wrote_the_checkpoint(name, tmp_path):
    experts = MOE_FAMILIES["qwen3"] | {"moe_intermediate_size": 128} if "experts" in name else {}
    plain = save(random_model(**SHAPE | experts), tmp_path / "plain")
    theirs = reference_logits(WRITERS[name.split()[0]](plain, tmp_path / "quantized"), [PROMPT], STEPS)
    ours = LoadedEngine(tmp_path / "quantized", device="cpu")
    assert None not in ours.weights.schemes.values()
    if name in BY_ROW:
        ours = LoadedEngine(tmp_path / "quantized", device="cpu", quantization="none")
    # compressed-tensors rounds dequantized NVFP4 to bfloat16, whatever the model's type is.
    assert errors(ours.logits(), theirs).max() < (0.01 if name == "llmcompressor-NVFP4A16" else 1e-5)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["llmcompressor-W4A16", "llmcompressor-NVFP4A16", "gptqmodel-4", "autoawq"])
@pytest.mark.parametrize(("size", "device"), [("135M", "cpu"), pytest.param("360M", "cuda", marks=pytest.mark.gpu)])
def test_the_perplexity_of_smollm_is_the_librarys_own(name, size, device, tmp_path):
    plain = find_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", weights=True)
    model, windows = WRITERS[name](plain, tmp_path / "quantized"), text_windows(plain, 4)
    with torch.inference_mode():
        theirs = torch.stack([model(each[None], labels=each[None]).loss for each in windows]).mean().exp().item()
    del model
    ours = perplexity(tmp_path / "quantized", windows, device)
    print(f"{name}: {ours:.4f}, against the library's {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.005)
