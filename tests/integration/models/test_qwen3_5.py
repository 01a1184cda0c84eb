"""Qwen3.5, dense and MoE, and Qwen3-Next against `transformers`."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.protocol.errors import CheckpointError
from tests.support.engine import assert_bfloat16_is_as_close_as_transformers, assert_logits_equal
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, random_hybrid
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import change_config, fresh_prompt, greedy, save
from tests.support.quantized import WIDE, change_tensors, quantized_pair
from tests.support.weight_pairs import LoadedEngine

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.5}
FAMILIES = {"dense": QWEN3_5, "moe": QWEN3_5_MOE, "next": QWEN3_NEXT}
VARIANTS = {
    "tied-yarn": QWEN3_5 | {"tie_word_embeddings": True, "rope_parameters": YARN, "attention_bias": True},
    "three-heads-a-key": QWEN3_NEXT | {"linear_num_value_heads": 6, "linear_conv_kernel_dim": 2},
}


def by_default(name, cases):
    return [pytest.param(case, id=each, marks=() if each == name else pytest.mark.long) for each, case in cases.items()]


@pytest.mark.parametrize("options", (FAMILIES | VARIANTS).values(), ids=FAMILIES | VARIANTS)
def test_float32_logits_equal_transformers_and_memory_is_planned_for_all_matrices(options, tmp_path):
    model = random_hybrid(**options)
    assert_logits_equal(model, save(model, tmp_path))
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "conv1d" not in name]
    assert read_config(tmp_path).parameters == sum(each.numel() for each in matrices)


@pytest.mark.parametrize("options", by_default("dense", FAMILIES))
def test_answers_equal_transformers_across_a_hand_off(options, tmp_path):
    model = random_hybrid(**options)
    assert_equals_transformers(model, save(model, tmp_path), step_tokens=48)


def test_the_published_layout_loads_with_its_wrapper_its_stacked_experts_and_its_mtp_layer(tmp_path):
    text = random_hybrid(**QWEN3_5_MOE)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    config.save_pretrained(save(text, tmp_path))
    save_file(model.state_dict() | {"mtp.fc.weight": torch.ones(64, 128)}, tmp_path / "model.safetensors")
    engine = LoadedEngine(tmp_path, device="cpu")
    engine.assert_answers_as(model)
    assert engine.write({"mtp.fc.weight": torch.ones(64, 128)}) == []
    engine.weights.load_checkpoint(find_checkpoint(str(save(text, tmp_path / "one-tensor-for-each-expert"))))
    engine.assert_answers_as(text)
    engine.weights.load_checkpoint(find_checkpoint(str(tmp_path)))
    engine.assert_answers_as(model)

    change_tensors(tmp_path, {"model.language_model.layers.0.mlp.experts.down_proj": torch.ones(3, 64, 32)})
    with pytest.raises(CheckpointError, match=r"experts\.down_proj has shape \(3, 64, 32\)"):
        LoadedEngine(tmp_path, device="cpu")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("moe", "block-fp8", {"in_proj_a": None, "in_proj_b": None}), id="as-qwen-publishes-fp8"),
        pytest.param(("next", "gptq", {"shared_expert": None}), id="shared-expert-in-16-bits"),
    ],
)
def test_a_checkpoint_that_leaves_some_projections_alone_keeps_the_others_quantized(case, tmp_path, caplog):
    family, name, exceptions = case
    plain = save(
        random_hybrid(**FAMILIES[family] | WIDE | {"num_hidden_layers": 2, "layer_types": QWEN3_5["layer_types"][:2]}),
        tmp_path / "plain",
    )
    quantized, twin = quantized_pair(plain, tmp_path, name, **exceptions)
    ours = LoadedEngine(quantized, device="cpu")
    torch.testing.assert_close(ours.logits(), LoadedEngine(twin, device="cpu").logits(), atol=1e-5, rtol=0)
    assert all(scheme for name, scheme in ours.weights.schemes.items() if "shared_expert" not in name)
    assert "dequantized" not in caplog.text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # hashes, and rows of padding
@pytest.mark.long
@pytest.mark.parametrize("settings", [{}, {"draft_lookup": 2}], ids=["plain", "speculating"])
def test_answers_on_the_gpu_path_equal_transformers(settings, tmp_path):
    few_programs = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1}
    few_programs |= {"num_hidden_layers": 2, "layer_types": QWEN3_5["layer_types"][:2]}
    model, prompts = random_hybrid(**QWEN3_5_MOE | few_programs), [fresh_prompt(3), fresh_prompt(7) * 3]
    with as_on_a_gpu():
        sizes = {"max_sequences": 2, "step_tokens": 16, "kv_tokens": 256, "page_size": 4}
        harness = InProcessNodes(save(model, tmp_path), **sizes | settings)
        answers = harness.generate(prompts, 4, handed_off=False) + harness.generate(prompts[1:], 4)
    assert [answer.tokens for answer in answers] == [greedy(model, each, 4) for each in (*prompts, prompts[1])]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(family, tmp_path):
    """Three layers with the mixers of Qwen3.6-35B-A3B. All experts are chosen, so that no rounding changes a choice."""
    shape = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "head_dim": 256}
    shape |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    shape |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    shape |= {"num_experts_per_tok": 4, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    with torch.device("cuda"):
        model = random_hybrid(**FAMILIES[family] | shape, max_position_embeddings=4096, initializer_range=0.02)
    for parameter in model.parameters():  # the rotary frequencies stay in float32, as they do in a loaded model
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    assert_bfloat16_is_as_close_as_transformers(model, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
        {"linear_num_key_heads": 3},
        {"linear_conv_kernel_dim": 1},
        {"linear_key_head_dim": 0},
        {"hidden_act": "gelu"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_code_would_get_wrong_is_refused_by_name(change, tmp_path):
    AutoConfig.for_model("qwen3_5_text", num_hidden_layers=3).save_pretrained(tmp_path)
    change_config(tmp_path, **change)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        read_config(tmp_path)
