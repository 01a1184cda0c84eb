"""Nemotron-H and Nemotron 3 against `transformers`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.saved_model import find_and_validate, find_checkpoint
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.settings import NodeSettings
from tests.support.engine import assert_bfloat16_is_as_close_as_transformers, assert_logits_equal
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import NEMOTRON_3, NEMOTRON_3_LATENT, NEMOTRON_H, random_hybrid
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import change_config, fresh_prompt, greedy, save
from tests.support.quantized import WIDE, quantized_pair

FAMILIES = {
    "dense": NEMOTRON_H | {"mlp_bias": True, "use_bias": True, "hybrid_override_pattern": "M-*M-M"},
    "experts": NEMOTRON_3,
    "latent-experts": NEMOTRON_3_LATENT,
}


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_float32_logits_equal_transformers_and_memory_is_planned_for_all_matrices(options, tmp_path):
    model = random_hybrid(**options)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    assert_logits_equal(model, save(model, tmp_path))
    assert "backbone.embeddings.weight" in load_file(tmp_path / "model.safetensors"), "as it is published"
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "conv1d" not in name]
    assert read_config(tmp_path).parameters == sum(each.numel() for each in matrices)


def test_answers_equal_transformers_across_a_hand_off(tmp_path):
    model = random_hybrid(**NEMOTRON_3)
    assert_equals_transformers(model, save(model, tmp_path), step_tokens=48)


def test_the_size_of_a_quantized_checkpoint_counts_all_its_blocks(tmp_path):
    quantized, _ = quantized_pair(save(random_hybrid(**NEMOTRON_H | WIDE), tmp_path / "plain"), tmp_path, "w8a8")
    assert find_checkpoint(str(quantized)).config.quantization.stored_bytes == pytest.approx(1.05, abs=0.05)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # hashes, and rows of padding
@pytest.mark.long
def test_answers_on_the_gpu_path_equal_transformers(tmp_path):
    few_programs = {"hybrid_override_pattern": "M*E", "mamba_num_heads": 1, "n_groups": 1, "n_routed_experts": 4}
    model, prompts = random_hybrid(**NEMOTRON_3_LATENT | few_programs), [fresh_prompt(3), fresh_prompt(21)]
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path), max_sequences=2, step_tokens=16, kv_tokens=256, page_size=4)
        answers = harness.generate(prompts, 4)
    assert [answer.tokens for answer in answers] == [greedy(model, each, 4) for each in prompts]


@pytest.mark.gpu
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(tmp_path):
    """Blocks of Nemotron 3 Nano, with a latent. All experts are chosen, so that no rounding changes a choice."""
    shape = {"hidden_size": 2688, "intermediate_size": 1856, "num_attention_heads": 32, "head_dim": 128}
    shape |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "n_group": 1}
    shape |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_latent_size": 1024, "moe_intermediate_size": 1856}
    shape |= {"moe_shared_expert_intermediate_size": 3712, "hybrid_override_pattern": "M-M*E"}
    with torch.device("cuda"):
        model = random_hybrid(**NEMOTRON_3 | shape | {"max_position_embeddings": 4096, "initializer_range": 0.02})
    model.bfloat16().save_pretrained(tmp_path)
    assert_bfloat16_is_as_close_as_transformers(model, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"layers_block_type": ["mamba", "mlp", "moe"]},
        {"mlp_hidden_act": "silu"},
        {"time_step_limit": [0.0, 10.0]},
        {"conv_kernel": 1},
        {"mlp_bias": True, "moe_latent_size": 64},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_code_would_get_wrong_is_refused_by_name(change, tmp_path):
    AutoConfig.for_model("nemotron_h").save_pretrained(tmp_path)
    change_config(tmp_path, **change)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        read_config(tmp_path)


def test_adapters_are_refused(tmp_path):
    with pytest.raises(StartupError, match="--max-loras does not work"):
        find_and_validate(NodeSettings(model=str(save(random_hybrid(**NEMOTRON_H), tmp_path)), max_loras=1))
