"""The tensors of published checkpoints, where they differ from what `transformers` saves of a model of that family."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.deepseek_relatives import random_relative, random_wrapper
from tests.support.engine import assert_logits_equal
from tests.support.families import DEEPSEEK_V3, random_deepseek
from tests.support.fp8 import FP8
from tests.support.models import change_config, save
from tests.support.quantized import WIDE, change_tensors, quantized_pair
from tests.support.weight_pairs import LoadedEngine

pytestmark = pytest.mark.long
SIZES = WIDE | {"q_lora_rank": 64, "kv_lora_rank": 64, "moe_intermediate_size": 64}
MTP_TENSORS = "eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head", "shared_head.norm", "self_attn.o_proj"


@pytest.mark.parametrize("text_family", ["ministral3", "mistral4"])
def test_mistral_s_fp8_has_scalar_scales_in_bfloat16_and_scales_for_activations(text_family, tmp_path):
    model, tensors = random_wrapper("mistral3", text_family), {}
    for held, tensor in model.state_dict().items():
        name = held.removeprefix("model.").replace("language_model.", "language_model.model.")
        name = name.replace("lm_head", "language_model.lm_head")
        tensors[name] = tensor
        if "language_model" in name and "_proj" in name:
            is_stack = tensor.dim() == 3
            scales = (tensor.abs().amax((-1, -2), keepdim=is_stack) / 440).bfloat16()
            activations = f"{name}_activation_scale" if is_stack else name.replace(".weight", ".activation_scale")
            tensors |= {name: (tensor / scales).to(FP8), f"{name}_scale_inv": scales, activations: scales.clone()}
            tensor.copy_(tensors[name].float() * scales)
    model.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    change_config(tmp_path, quantization_config=quantization)
    assert_logits_equal(model, tmp_path, quantization="none")
    assert {str(scheme) for scheme in LoadedEngine(tmp_path).weights.schemes.values()} == {"fp8"}


@pytest.mark.parametrize("name", ["block-fp8", "w4a16"])
def test_an_indexer_may_be_in_16_bits_beside_quantized_attention(name, tmp_path):
    plain = save(random_relative("glm_moe_dsa", **SIZES), tmp_path / "plain")
    quantized, twin = quantized_pair(plain, tmp_path, name, indexer=None)
    assert_logits_equal(AutoModelForCausalLM.from_pretrained(twin), quantized, device="cpu")


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "glm4_moe", "glm4_moe_lite"])
def test_the_layer_that_predicts_further_tokens_is_skipped_at_start_and_in_updates(family, tmp_path):
    model = random_relative(family)
    layer = f"model.layers.{model.config.num_hidden_layers}"
    change_tensors(save(model, tmp_path), extra := {f"{layer}.{name}.weight": torch.ones(4) for name in MTP_TENSORS})
    engine = LoadedEngine(tmp_path)
    assert set(engine.write(model.state_dict() | extra)) == engine.weights.required
    engine.assert_answers_as(model)


def test_kimi_has_its_text_model_in_layers_and_only_its_routed_experts_in_4_bits(tmp_path):
    plain = save(random_deepseek(**DEEPSEEK_V3 | SIZES), tmp_path / "plain")
    in_16_bits = dict.fromkeys(("self_attn", "shared_experts", "layers.0."))
    quantized, twin = quantized_pair(plain, tmp_path, "w4a16", **in_16_bits)
    tensors, text = load_file(quantized / "model.safetensors"), json.loads((quantized / "config.json").read_text())
    assert any(name.endswith("experts.0.gate_proj.weight_packed") for name in tensors)
    save_file({f"language_model.{name}": each for name, each in tensors.items()}, quantized / "model.safetensors")
    wrapper = {"model_type": "kimi_k25", "text_config": text | {"model_type": "kimi_k2"}}
    (quantized / "config.json").write_text(json.dumps(wrapper))
    assert_logits_equal(AutoModelForCausalLM.from_pretrained(twin), quantized, device="cpu")
