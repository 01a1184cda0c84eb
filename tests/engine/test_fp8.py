"""FP8 weights and KV against `transformers` with the same rounding, and FP8 checkpoints."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvrelay.checkpoint.saved import find_saved
from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.places import Places
from kvrelay.engine.sizing import choose_sizes
from kvrelay.engine.weights import open_weights
from kvrelay.protocol.errors import OperatorError
from kvrelay.settings import NodeSettings
from tests.support.engine import errors, four_layers_of_the_8b, logits_by_step, reference_logits, steps_of_every_kind
from tests.support.models import fresh_prompt, random_model

FP8 = torch.float8_e4m3fn
SEQUENCES = [fresh_prompt(40, seed=1), fresh_prompt(20, seed=2)]
STEPS = [[(0, 0, 30)], [(1, 0, 18), (0, 30, 38)], [(0, 38, 39), (1, 18, 19)], [(1, 19, 20), (0, 39, 40)]]


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448  # a padding token can give a row of zeros
    return (x / scales).to(FP8).float() * scales


def attend_to_rounded_kv(module, query, key, value, *more, **options):
    return sdpa_attention_forward(module, query, key.to(FP8).float(), value.to(FP8).float(), *more, **options)


def products(model):
    return {f"model.layers.{n}": m for n, m in model.model.layers.named_modules() if isinstance(m, torch.nn.Linear)}


def with_fp8(model, weights=False, inputs=False, kv=False):
    for layer in products(model).values():
        if weights:
            layer.weight.data = rounded(layer.weight.data)
        if inputs:
            layer.register_forward_pre_hook(lambda _, given: rounded(given[0]))
    if kv:
        AttentionInterface.register("rounded_kv", attend_to_rounded_kv)
        model.set_attn_implementation("rounded_kv")
    return model


def assert_rounds_like(ours, theirs, exact):
    """Now and then a value lies midway and falls the other way, so they are not equal, but far closer than FP8 is."""
    assert errors(ours, theirs).median() < 0.1 * errors(theirs, exact).median()


@pytest.mark.parametrize(("quantization", "kv_dtype"), [("fp8", "auto"), ("auto", "fp8"), ("fp8", "fp8")])
def test_logits_are_those_of_transformers_with_the_same_rounding(quantization, kv_dtype, tmp_path):
    model = random_model(attention_bias=True, mlp_bias=True)
    model.save_pretrained(tmp_path)
    exact = reference_logits(model, SEQUENCES, STEPS)
    model = with_fp8(model, quantization == "fp8", quantization == "fp8", kv_dtype == "fp8")

    options = {"quantization": quantization, "kv_dtype": kv_dtype, "device": "cpu"}
    ours = logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, **options)
    assert_rounds_like(ours, reference_logits(model, SEQUENCES, STEPS), exact)


def test_qwen2_may_have_its_weights_in_fp8_but_not_its_keys(tmp_path):
    random_model("qwen2").save_pretrained(tmp_path)
    assert logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, quantization="fp8", device="cpu").isfinite().all()
    with pytest.raises(OperatorError, match="--kv-dtype fp8 is not for qwen2"):
        logits_by_step(tmp_path, "float32", [], [], kv_dtype="fp8", device="cpu")


@pytest.mark.gpu
def test_the_kernels_lose_no_more_than_the_rounding_does(tmp_path):
    model, (sequences, steps) = four_layers_of_the_8b("llama", tmp_path).float(), steps_of_every_kind()
    exact = reference_logits(model, sequences, steps)
    theirs = errors(reference_logits(with_fp8(model, True, True, True), sequences, steps), exact)
    ours = errors(logits_by_step(tmp_path, "bfloat16", sequences, steps, quantization="fp8", kv_dtype="fp8"), exact)
    print(
        f"worst errors: ours {ours.max():.3f}, theirs {theirs.max():.3f}; means {ours.mean():.3f}, {theirs.mean():.3f}"
    )
    assert ours.mean() <= 1.1 * theirs.mean()
    assert ours.max() <= 1.2 * theirs.max()


def compressed_tensors(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


WHOLE, ROWS, BLOCKS = (10**6, 10**6), (1, 10**6), (64, 48)  # outputs and inputs that share a scale
FORMATS = {  # the config, the block, and the scales' name and shape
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
    for name, layer in products(model).items():
        weight = layer.weight.data
        tiles = [rows.split(block[1], 1) for rows in weight.split(block[0])]
        scales = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
        each = scales[torch.arange(len(weight)) // block[0]][:, torch.arange(weight.shape[1]) // block[1]]
        saved[f"{name}.weight"] = (weight / each).to(FP8)
        saved[f"{name}.{scale_name}"] = scales if scale_shape is None else scales.reshape(scale_shape)
        weight.copy_(saved[f"{name}.weight"].float() * each)
    save_file(saved, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


@pytest.mark.parametrize("saved", FORMATS.values(), ids=FORMATS)
def test_an_fp8_checkpoint_is_served_in_fp8_or_dequantized(saved, tmp_path):
    model = random_model()
    save_in_fp8(model, tmp_path, *saved)
    exact = reference_logits(model, SEQUENCES, STEPS)
    widened = logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, quantization="none", device="cpu")
    torch.testing.assert_close(widened, exact, atol=3e-4, rtol=0)

    model = with_fp8(model, weights=saved[1] == BLOCKS, inputs=True)  # only blocks have to be rounded again
    ours = logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, device="cpu")
    assert_rounds_like(ours, reference_logits(model, SEQUENCES, STEPS), exact)


@pytest.mark.parametrize("name", ["channels", "deepseek"])
def test_a_rank_reads_its_part_of_a_weight_with_the_right_scales(name, tmp_path):
    model = random_model()
    save_in_fp8(model, tmp_path, *FORMATS[name])
    saved = find_saved(str(tmp_path))
    with open_weights(saved, choose_sizes(NodeSettings(device="cpu"), saved.config, Shard()), Places(), 0) as weights:
        part = weights.take("model.layers.0.mlp.up_proj.weight", (96, 64), range(60, 70), range(40, 64))
    assert part.equal(model.model.layers[0].mlp.up_proj.weight[60:70, 40:])


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (({"quant_method": "fp8"}, BLOCKS, "weight_scale_inv", None), "weight_scale_inv has shape"),
        (({"quant_method": "fp8"}, WHOLE, "scale", ()), "lack model.layers.0.self_attn.q_proj.weight_scale"),
        ((compressed_tensors(type="int"), *FORMATS["channels"][1:]), "compressed-tensors quantization_config is not"),
        ((compressed_tensors(num_bits=4), *FORMATS["channels"][1:]), "compressed-tensors quantization_config is not"),
    ],
)
def test_what_could_be_misread_is_refused(saved, complaint, tmp_path):
    save_in_fp8(random_model(), tmp_path, *saved)
    with pytest.raises(OperatorError, match=complaint):
        logits_by_step(tmp_path, "float32", [], [], device="cpu")
