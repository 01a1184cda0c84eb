"""Qwen4 against `transformers`, with contexts several times as long as the indexer's budget."""

import shutil

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.files import layer_bytes
from kvrelay.protocol.errors import CheckpointError, StartupError
from tests.support.engine import (
    SEQUENCES,
    assert_bfloat16_is_as_close_as_transformers,
    assert_logits_equal,
    load,
    logits_by_step,
    reference_logits,
)
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import QWEN4, QWEN4_MOE, QWEN4_NGRAMS, random_hybrid
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import change_config, fresh_prompt, greedy, save
from tests.support.quantized import change_tensors

ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
FAMILIES = {
    "dense": QWEN4,
    "moe": QWEN4_MOE | {"output_gate_type": "sigmoid", "rope_parameters": ROPE, "indexer_head_dim": 16},
    "blocks-of-two": QWEN4 | {"indexer_compress_ratio": 2, "hc_count": 3, "layer_types": ["full_attention"] * 3},
    "ngrams": QWEN4_NGRAMS,
    "other-ngrams": QWEN4_NGRAMS
    | {"ple_layer_ids": [3, 1], "ngram_size": 4, "heads_per_ngram": 2, "ple_embed_dim": 24, "ple_conv_kernel_size": 2}
    | {"make_ngram_vocab_size_divisible_by": 7, "eos_token_id": [SEQUENCES[0][148], 9]},
}


def random_qwen4(**options):
    if options["family"] not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {options['family']}")
    return random_hybrid(**options)


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_float32_logits_equal_transformers_and_memory_is_planned_for_all_matrices(options, tmp_path):
    model = random_qwen4(**options)
    assert_logits_equal(model, save(model, tmp_path))
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "conv1d" not in name]
    assert read_config(tmp_path).parameters == sum(each.numel() for each in matrices)


def test_answers_equal_transformers_across_a_hand_off(tmp_path):
    model = random_qwen4(**QWEN4_NGRAMS)
    assert_equals_transformers(model, save(model, tmp_path), step_tokens=45)


def test_a_rejected_draft_token_leaves_nothing_in_the_key_of_its_block_or_in_an_ngram(tmp_path):
    model, prompt = random_qwen4(**QWEN4_NGRAMS), fresh_prompt(41)
    draft = save(random_hybrid(**QWEN4_NGRAMS | {"seed": 1}), tmp_path / "draft")
    [answer] = InProcessNodes(save(model, tmp_path / "model"), draft_model=str(draft)).generate([prompt], 12)
    assert (answer.tokens, answer.spec_stats.accept_rate < 0.5) == (greedy(model, prompt, 12), True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # hashes, and rows of padding
@pytest.mark.long
def test_float32_logits_on_the_gpu_path_equal_transformers(tmp_path):
    """A dense step, and sparse steps of prompts and of single tokens, in CUDA graphs."""
    few_programs = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1, "hc_count": 2}
    few_programs |= {"num_hidden_layers": 2, "layer_types": QWEN4["layer_types"][:2], "indexer_budget": 8}
    few_programs |= {"num_experts": 2, "num_experts_per_tok": 1, "ple_layer_ids": [1]}
    model = random_qwen4(**QWEN4_NGRAMS | FAMILIES["moe"] | few_programs)
    sequences = [fresh_prompt(29), fresh_prompt(4)]
    steps = [[(0, 0, 11)], [(0, 11, 25), (1, 0, 2)], [(0, 25, 27)], [(1, 2, 3), (0, 27, 28)], [(0, 28, 29)]]
    with as_on_a_gpu():
        sizes = {"max_sequences": 2, "step_tokens": 16, "kv_tokens": 128, "page_size": 8}
        ours = logits_by_step(save(model, tmp_path), "float32", sequences, steps, **sizes)
    torch.testing.assert_close(ours, reference_logits(model, sequences, steps), atol=3e-4, rtol=0)


@pytest.mark.gpu
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(tmp_path):
    """The prompt is longer than the budget. All experts are chosen, so that no rounding changes their choice."""
    shape = {"family": "qwen4_exp_text", "hidden_size": 2048, "num_attention_heads": 16, "head_dim": 256}
    shape |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
    shape |= {"linear_value_head_dim": 128, "hc_lowrank": 320, "indexer_head_dim": 128, "indexer_budget": 2048}
    shape |= {"num_experts_per_tok": 4, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    shape |= {"max_position_embeddings": 4096, "initializer_range": 0.02}
    with torch.device("cuda"):
        model = random_qwen4(**QWEN4_NGRAMS | FAMILIES["moe"] | shape)
    for parameter in model.parameters():  # the rotary frequencies stay in float32, as they do in a loaded model
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    assert_bfloat16_is_as_close_as_transformers(model, tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_qwen4(**QWEN4_NGRAMS), tmp_path_factory.mktemp("qwen4"))


@pytest.mark.parametrize(
    "change",
    [
        {"ple_layer_ids": [2]},
        {"ple_embed_dim": 40},
        {"eos_token_id": None},
        {"indexer_kv_heads": 2},
        {"indexer_budget": 6},
        {"output_gate_type": "gelu"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_code_would_get_wrong_is_refused_by_name(change, folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    change_config(tmp_path, **change)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        read_config(tmp_path)


def test_the_hash_follows_the_seed_and_a_saved_one_that_differs_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, seed=1)
    with pytest.raises(CheckpointError, match="layer_multipliers does not follow from the config's `seed`"):
        load(tmp_path)
    load(save(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)), tmp_path))


def test_a_table_in_fp8_has_one_scale_for_all_its_parts_and_is_counted_once(tmp_path):
    """As it is published."""
    model, name = random_qwen4(**QWEN4_NGRAMS), "model.layers.2.ple.ple_embedding.ngram_embedding"
    table, scale = model.get_parameter(f"{name}.weight").data, torch.tensor([2**-7], dtype=torch.bfloat16)
    table.copy_((codes := (table / scale).to(torch.float8_e4m3fn)).float() * scale)
    parts = {f"{name}.shard_{number}.weight": part.clone() for number, part in enumerate(codes.chunk(5))}
    before = layer_bytes([save(model, tmp_path) / "model.safetensors"], 3)
    change_tensors(tmp_path, parts | {f"{name}.weight_scale": scale})
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_logits_equal(model, tmp_path)
    assert layer_bytes([tmp_path / "model.safetensors"], 3) == before


def test_the_default_table_has_the_published_size():
    config = read_fields({"model_type": "qwen4_exp_text", "hidden_size": 2560, "ple_layer_ids": [2], "eos_token_id": 1})
    assert config.ngrams.table_shape(0) == (320_001_536, 160)


@pytest.mark.parametrize("setting", [{"page_size": 2}, {"kv_dtype": "fp8"}], ids=lambda each: next(iter(each)))
def test_settings_that_the_indexer_does_not_support_are_refused(setting, folder):
    with pytest.raises(StartupError, match=f"--{next(iter(setting)).replace('_', '-')}"):
        InProcessNodes(folder, **setting)
