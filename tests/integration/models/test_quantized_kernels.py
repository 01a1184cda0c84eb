"""Quantized checkpoints on the GPU's code path, in CUDA graphs and eagerly, against their dequantized twins."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.saved_model import find_checkpoint
from tests.support.engine import errors, logits_by_step, reference_logits, steps_of_every_kind
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import BAMBA, DEEPSEEK_V3, GRANITE_HYBRID, random_hybrid
from tests.support.models import fresh_prompt, random_model, save
from tests.support.quantized import WIDE, quantized_pair
from tests.support.weight_pairs import LoadedEngine
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU

ONE_MAMBA_HEAD = {"num_hidden_layers": 2, "mamba_expand": 1, "mamba_n_heads": 1, "mamba_d_state": 64}  # for speed
GRANITE_EXPERTS = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_local_experts": 2,
    "intermediate_size": 64,
    "shared_intermediate_size": 64,
}
MODELS = {
    "llama": lambda: random_model(**WIDE, head_dim=16, attention_bias=True),
    "deepseek": lambda: random_model(**DEEPSEEK_V3 | WIDE | {"q_lora_rank": 64, "moe_intermediate_size": 32}),
    "bamba": lambda: random_hybrid(**BAMBA | WIDE | ONE_MAMBA_HEAD),
    "granite": lambda: random_hybrid(**GRANITE_HYBRID | WIDE | ONE_MAMBA_HEAD | GRANITE_EXPERTS),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees that the padding holds anything
@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(*case, marks=LONG_ON_A_CPU)
        for case in [
            ("llama", "awq"),
            ("llama", "w8a8"),
            ("deepseek", "block-fp8"),
            ("bamba", "gptq"),
            ("granite", "mxfp4-blocks"),
        ]
    ],
)
def test_float32_gives_the_logits_of_the_twin(family, name, tmp_path):
    quantized, twin = quantized_pair(save(MODELS[family](), tmp_path / "plain"), tmp_path, name)
    sequences, steps = [fresh_prompt(6)], [[(0, 0, 5)], [(0, 5, 6)]]
    with as_on_a_gpu():
        ours = logits_by_step(quantized, "float32", sequences, steps, max_sequences=1, step_tokens=8, kv_tokens=64)
    expected = reference_logits(AutoModelForCausalLM.from_pretrained(twin), sequences, steps)
    torch.testing.assert_close(ours, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "capability", "expected"), [("block-fp8", 9, True), ("block-fp8", 8, False), ("awq", 9, False)]
)
def test_norms_quantize_for_the_gemms_that_take_fp8(name, capability, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.weights.loader.compute_capability_major", lambda _: capability)
    quantized, _ = quantized_pair(save(MODELS["llama"](), tmp_path / "plain"), tmp_path, name)
    layer = LoadedEngine(quantized, dtype="bfloat16").models.model.layers[0]
    assert layer.mixer_norm.fp8_output == layer.mlp_norm.fp8_output == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["awq", "gptq", "w8a8", "nvfp4", "mxfp4", "block-fp8"])
def test_bfloat16_is_about_as_close_to_float32_as_the_twin_is(name, tmp_path):
    model = random_model(**WIDE, head_dim=64, max_position_embeddings=4096)
    quantized, twin = quantized_pair(save(model, tmp_path / "plain"), tmp_path, name)
    sequences, steps = steps_of_every_kind()
    exact = reference_logits(AutoModelForCausalLM.from_pretrained(twin), sequences, steps)
    ours, theirs = (errors(logits_by_step(each, "bfloat16", sequences, steps), exact) for each in (quantized, twin))
    print(f"mean errors: ours {ours.mean():.4f}, the twin's {theirs.mean():.4f}")
    assert ours.mean() < (25 if name == "block-fp8" else 2) * theirs.mean()  # FP8 activations have 4 bits fewer


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "deepseek"])
@pytest.mark.parametrize("name", ["awq", "nvfp4", "block-fp8"])
def test_codes_and_scales_are_updated_and_offloaded(family, name, tmp_path):
    plain = save(MODELS[family](), tmp_path / "plain")
    (old, _), (new, _) = (quantized_pair(plain, tmp_path / each, name) for each in ("old", "new"))
    ours, theirs = (LoadedEngine(folder, kv_dtype="fp8") for folder in (old, new))
    ours.weights.check_checkpoint_values(find_checkpoint(str(new)))
    ours.weights.load_checkpoint(find_checkpoint(str(new)))
    ours.weights.offload(), ours.weights.restore(), ours.start()
    assert ours.logits().equal(theirs.logits())
