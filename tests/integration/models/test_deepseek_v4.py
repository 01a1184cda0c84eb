"""DeepSeek-V4 against `transformers`, with contexts several times as long as its window, its groups and its top-k."""

import re
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.sizing import choose_sizes, page_bytes
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, NodeSettings
from tests.support.deepseek_v4 import HEAVY, SLIDING, SPARSE, random_deepseek_v4
from tests.support.engine import (
    assert_bfloat16_is_as_close_as_transformers,
    assert_logits_equal,
    logits_by_step,
    reference_logits,
)
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import fresh_prompt, greedy, save
from tests.support.quantized import WIDE, fp8, mxfp4, quantized_pair
from tests.support.weight_pairs import LoadedEngine

YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}
MODELS = {
    "published-rates": {"compress_rates": None, "sliding_window": 128, "rope_scaling": YARN},
    "odd-sizes": {"compress_rates": {SPARSE: 2, HEAVY: 6}, "hc_mult": 3, "o_groups": 1, "scoring_func": "sigmoid"},
    "windows-only": {"layer_types": [SLIDING] * 4, "tie_word_embeddings": True},
}

# What DeepSeek-V4-Flash does not leave to the defaults
FLASH = {"model_type": "deepseek_v4", "vocab_size": 129_280, "hidden_size": 4096, "num_hidden_layers": 43}
FLASH |= {"num_attention_heads": 64, "max_position_embeddings": 2**20, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
FLASH |= {"rope_scaling": YARN | {"original_max_position_embeddings": 2**16}, "expert_dtype": "fp4"}
FLASH |= {"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}}


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_float32_logits_equal_transformers_and_memory_is_planned_for_all_matrices(options, tmp_path):
    model = random_deepseek_v4(**options)
    assert_logits_equal(model, save(model, tmp_path))
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "position_bias" not in name]
    assert read_config(tmp_path).parameters == sum(each.numel() for each in matrices)


def test_answers_equal_transformers_across_a_hand_off(tmp_path):
    model = random_deepseek_v4()
    assert_equals_transformers(model, save(model, tmp_path), step_tokens=45)


def test_a_rejected_draft_token_leaves_nothing_in_an_entry(tmp_path):
    model, prompt = random_deepseek_v4(), fresh_prompt(59)
    draft = save(random_deepseek_v4(seed=1), tmp_path / "draft")
    [answer] = InProcessNodes(save(model, tmp_path / "model"), draft_model=str(draft)).generate([prompt], 12)
    assert (answer.tokens, answer.spec_stats.accept_rate < 0.5) == (greedy(model, prompt, 12), True)


@pytest.mark.long
def test_preempted_sequences_go_on_as_in_transformers(tmp_path):
    model, prompts = random_deepseek_v4(), [fresh_prompt(30) for _ in range(3)]
    harness = InProcessNodes(save(model, tmp_path), kv_tokens=160, tail_pages=40, reserved_decode_tokens=0)
    assert [answer.tokens for answer in harness.generate(prompts, 60)] == [greedy(model, each, 60) for each in prompts]
    assert harness.decode.counters.retractions > 0


def as_published(folder, **options):
    """A checkpoint with DeepSeek's names, FP8 in blocks and experts in FP4, and its twin that `transformers` loads."""

    def blocks(shape):
        return fp8(shape, rows=128, group=128, name="scale", dtype=torch.float8_e8m0fnu)

    def experts(shape):
        tensors, values = mxfp4(shape, in_blocks=False)
        codes, scales = tensors["weight_packed"], tensors["weight_scale"]
        return {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}, values

    plain, scheme = save(random_deepseek_v4(**WIDE | options), folder / "plain"), (FLASH["quantization_config"], blocks)
    quantized, twin = quantized_pair(plain, folder, scheme, **{".experts.": experts, "weights_proj": None})
    tensors = load_file(quantized / "model.safetensors") | {"mtp.0.enorm.weight": torch.ones(4)}
    renames = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}
    for pattern, name in renames.items():
        tensors = {re.sub(pattern, name, saved): tensor for saved, tensor in tensors.items()}
    save_file(tensors, quantized / "model.safetensors")
    return quantized, AutoModelForCausalLM.from_pretrained(twin)


def test_deepseeks_own_names_and_formats_load_and_update(tmp_path):
    (old, old_twin), (new, new_twin) = (as_published(tmp_path / name) for name in ("old", "new"))
    ours = LoadedEngine(old, device="cpu")
    ours.assert_answers_as(old_twin)
    schemes = {(".experts." in name, str(scheme)) for name, scheme in ours.weights.schemes.items()}
    assert schemes == {(True, "fp4-g32-e8m0"), (False, "fp8-g128-float32")}
    ours.weights.load_checkpoint(find_checkpoint(str(new)))
    ours.assert_answers_as(new_twin)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees that the padding holds anything
@(pytest.mark.gpu if torch.cuda.is_available() else pytest.mark.long)
def test_deepseeks_own_formats_run_on_the_gpu_path(tmp_path):
    few_programs = {"num_hidden_layers": 1, "layer_types": [SPARSE], "n_routed_experts": 2, "index_topk": 2}
    folder, twin = as_published(tmp_path, **few_programs)
    with as_on_a_gpu():
        LoadedEngine(folder).assert_answers_as(twin)


@pytest.mark.parametrize(("expert_dtype", "scheme"), [(None, "fp4-g32-e8m0"), ("fp8", "fp8-g128-float32")])
def test_memory_is_planned_for_the_format_of_the_experts(expert_dtype, scheme):
    assert str(read_fields(FLASH | {"expert_dtype": expert_dtype}).quantization.scheme) == scheme


def test_flash_has_its_published_size_and_its_cache_has_room_for_long_contexts():
    config = read_fields(FLASH)
    assert (round(config.parameters / 1e9), str(config.quantization.scheme)) == (284, "fp4-g32-e8m0")
    with (
        patch("kvrelay.engine.sizing.find_device", lambda _: torch.device("cuda")),
        patch("kvrelay.engine.sizing._check_precision"),
        patch("torch.cuda.mem_get_info", lambda _: (78.6 * GIB, None)),
    ):
        sizes = choose_sizes(NodeSettings(model="flash"), config, ParallelConfig(tp=4))
    by_store = {name: page_bytes(shape, sizes.precision, 16) // 16 for name, shape in config.caches.items()}
    assert by_store["sparse entries"] + by_store["heavy entries"] == 8000
    assert sizes.pages * sizes.page_size > 8 * 2**17


@pytest.mark.parametrize(
    "change",
    [
        *({"compress_ratios": [0, 8] * 22}, {"compress_ratios": [4]}, {"compress_rate_csa": 1}, {"o_groups": 5}),
        *({"n_shared_experts": 2}, {"norm_topk_prob": False}, {"scoring_func": "softmax"}, {"qk_rope_head_dim": 256}),
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_code_would_get_wrong_is_refused_by_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        read_fields(FLASH | change)


@pytest.mark.parametrize("setting", [{"page_size": 2}, {"kv_dtype": "fp8"}, {"max_loras": 2}], ids=str)
def test_settings_that_do_not_work_are_refused(setting, tmp_path):
    with pytest.raises(StartupError, match=f"--{next(iter(setting)).replace('_', '-')}"):
        InProcessNodes(save(random_deepseek_v4(), tmp_path), **setting)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # hashes, and rows of padding
@pytest.mark.long
def test_float32_logits_on_the_gpu_path_equal_transformers(tmp_path):
    """A dense step, and sparse steps of prompts and of single tokens, in CUDA graphs and launched eagerly."""
    few_programs = {"num_hidden_layers": 3, "num_attention_heads": 2, "n_routed_experts": 2, "num_experts_per_tok": 1}
    model = random_deepseek_v4(**few_programs, index_topk=3, compress_rates={SPARSE: 4, HEAVY: 12})
    sequences = [fresh_prompt(29), fresh_prompt(4)]
    steps = [[(0, 0, 11)], [(0, 11, 25), (1, 0, 2)], [(0, 25, 27)], [(1, 2, 3), (0, 27, 28)], [(0, 28, 29)]]
    with as_on_a_gpu():
        sizes = {"max_sequences": 2, "step_tokens": 16, "kv_tokens": 128, "page_size": 8}
        ours = logits_by_step(save(model, tmp_path), "float32", sequences, steps, **sizes)
    torch.testing.assert_close(ours, reference_logits(model, sequences, steps), atol=3e-4, rtol=0)


@pytest.mark.gpu
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(tmp_path):
    """Flash's attention, as one of four ranks has it. All experts are chosen, so no rounding changes their choice."""
    shape = {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 512, "qk_rope_head_dim": 64}
    shape |= {"q_lora_rank": 1024, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
    shape |= {"num_experts_per_tok": 4, "intermediate_size": 512, "num_hidden_layers": 3, "initializer_range": 0.02}
    with torch.device("cuda"):
        model = random_deepseek_v4(**MODELS["published-rates"] | shape, max_position_embeddings=4096)
    for parameter in model.parameters():  # the rotary frequencies stay in float32, as they do in a loaded model
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    assert_bfloat16_is_as_close_as_transformers(model, tmp_path)
