"""DeepSeek-V3.2, GLM, Kimi, MiniMax-M2, Mistral 3 and the other relatives of DeepSeek-V3, against `transformers`."""

import json
import re
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.engine.kernels.mla import backend, decode, index_scores
from tests.support.config_fields import config_of
from tests.support.deepseek_relatives import RELATIVES, random_relative, random_wrapper
from tests.support.engine import (
    SEQUENCES,
    STEPS,
    assert_bfloat16_is_as_close_as_transformers,
    assert_logits_equal,
    errors,
    logits_by_step,
    reference_logits,
    steps_of_every_kind,
)
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import DEEPSEEK_V3, random_deepseek
from tests.support.fp8 import FP8
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import change_config, fresh_prompt, greedy, save
from tests.support.quantized import PROJECTION, WIDE, change_tensors, quantized_pair
from tests.support.weight_pairs import LoadedEngine

SPARSE = "deepseek_v32", "glm_moe_dsa"


def families(*default, among=RELATIVES):
    return pytest.mark.parametrize(
        "family", [each if each in default else pytest.param(each, marks=pytest.mark.long) for each in among]
    )


@pytest.mark.parametrize("family", RELATIVES)
def test_float32_logits_equal_transformers(family, tmp_path):
    model = random_relative(family)
    model.save_pretrained(tmp_path)
    assert_logits_equal(model, tmp_path)


@families("glm_moe_dsa")
def test_answers_equal_transformers_across_a_hand_off(family, tmp_path):
    model = random_relative(family)
    assert_equals_transformers(model, save(model, tmp_path), step_tokens=50)


@families()
def test_preempted_sequences_go_on_as_in_transformers(family, tmp_path):
    model, prompts = random_relative(family), [fresh_prompt(30) for _ in range(3)]
    harness = InProcessNodes(save(model, tmp_path), kv_tokens=160, reserved_decode_tokens=0)
    assert [answer.tokens for answer in harness.generate(prompts, 40)] == [greedy(model, each, 40) for each in prompts]
    assert harness.decode.counters.retractions > 0


@pytest.mark.parametrize(
    ("family", "text_family"),
    [
        ("kimi_k25", "deepseek_v3"),
        ("mistral3", "ministral3"),
        *(pytest.param("mistral3", each, marks=pytest.mark.long) for each in ("mistral", "mistral4")),
    ],
)
def test_the_text_model_of_a_wrapper_is_served_and_updated(family, text_family, tmp_path):
    model = random_wrapper(family, text_family)
    model.save_pretrained(tmp_path)
    assert_logits_equal(model, tmp_path)
    engine, tensors = LoadedEngine(tmp_path), model.state_dict()
    for tensor in tensors.values():
        tensor += 0.05 * torch.randn_like(tensor)
    assert set(engine.write(tensors)) == engine.weights.required
    engine.assert_answers_as(model)


@families(among=SPARSE)
def test_index_keys_come_back_from_host_memory(family, tmp_path):
    model, prompt = random_relative(family), fresh_prompt(97)
    harness = InProcessNodes(save(model, tmp_path), kv_tokens=128, host_cache_tokens=1024, reserved_decode_tokens=0)
    for each in (prompt, fresh_prompt(100), prompt):
        [answer] = harness.generate([each], 6)
    assert (answer.tokens, harness.prefill.counters.host_hit_tokens > 0) == (greedy(model, prompt, 6), True)


@families(among=SPARSE)
def test_draft_tokens_select_as_any_others(family, tmp_path):
    model, prompt = random_relative(family), fresh_prompt(50)
    [answer] = InProcessNodes(save(model, tmp_path), draft_model=str(tmp_path)).generate([prompt], 11)
    assert (answer.tokens, answer.spec_stats.accept_rate) == (greedy(model, prompt, 11), 1)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    model = random_deepseek(**DEEPSEEK_V3)
    change_config(save(model, tmp_path), model_type="kimi_k2")
    assert_logits_equal(model, tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())
    assert read_fields({"model_type": "kimi_k25", "text_config": text}) == read_config(tmp_path)


@pytest.mark.parametrize("family", SPARSE)
def test_the_selection_changes_only_what_lies_beyond_top_k(family, tmp_path):
    """The other tests would therefore notice a model that attends to every token."""
    save(random_relative(family), tmp_path)
    steps = [[(0, 0, 24)], [(0, 24, 60)]]
    sparse = logits_by_step(tmp_path, "float32", SEQUENCES, steps)
    change_config(tmp_path, index_topk=60)
    within, beyond = errors(sparse, logits_by_step(tmp_path, "float32", SEQUENCES, steps))
    assert within == 0 and beyond > 0.05


@families(among=(*SPARSE, "minimax_m2", "ministral3", "mistral4"))
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
def test_the_graphs_give_the_same_answers(family, tmp_path, monkeypatch):
    """A prompt's steps are dense, masked and gathered. Decode then crosses top-k in the short sequence."""
    for name, value in {"MIN_EXPANDED_SPAN": 8, "MIN_EXPANDED_SCORES": 1, "_MIN_CHUNK_TOKENS": 16}.items():
        monkeypatch.setattr(backend, name, value)
    monkeypatch.setattr(decode, "PROGRAMS", 4)
    monkeypatch.setattr(index_scores, "PROGRAMS", 2)
    experts = {"num_local_experts": 4} if family == "minimax_m2" else {"first_k_dense_replace": 3}
    model, prompts = random_relative(family, index_topk=4, **experts), [fresh_prompt(41), fresh_prompt(2)]
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path), max_sequences=2, step_tokens=16, page_size=4)
        answers = harness.generate(prompts, 5)
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 5) for prompt in prompts]


@families("deepseek_v32")
@pytest.mark.parametrize("setting", ["quantization", "kv_dtype"])
def test_fp8_logits_are_near_those_of_transformers(family, setting, tmp_path):
    """Every token is routed to all experts, as a near tie between two would count for more than all rounding."""
    experts = {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    model = random_relative(
        family, initializer_range=0.05, **experts | ({"index_topk": 190} if family in SPARSE else {})
    )
    model.save_pretrained(tmp_path)
    ours = logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, device="cpu", **{setting: "fp8"})
    assert 1e-4 < errors(ours, reference_logits(model, SEQUENCES, STEPS)).max() < 0.15


@pytest.mark.parametrize(("family", "norm"), [("deepseek_v32", "indexer.k_norm"), ("minimax_m2", "k_norm")])
@pytest.mark.parametrize("factor", [2.0**12, pytest.param(2.0**-14, marks=pytest.mark.long)])
def test_an_fp8_cache_holds_keys_of_any_size(family, norm, factor, tmp_path):
    """Neither factor changes an answer: that of an index key no selection, and that of a key is undone in the query."""
    model, logits = random_relative(family), []
    for _ in range(2):
        model.save_pretrained(tmp_path)
        logits.append(logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, device="cpu", kv_dtype="fp8"))
        for name, tensor in model.state_dict().items():
            tensor *= factor if f"self_attn.{norm}" in name else 1 / factor if "self_attn.q_norm" in name else 1
    assert errors(*logits).median() < 0.25


@families("glm_moe_dsa", among=("glm_moe_dsa", "glm4_moe", "minimax_m2", "ministral3"))
@pytest.mark.parametrize("name", ["block-fp8", *(pytest.param(x, marks=pytest.mark.long) for x in ("w4a16", "nvfp4"))])
def test_quantized_weights_answer_as_their_twin(family, name, tmp_path):
    """As published, an indexer's `weights_proj` is not quantized."""
    sizes = WIDE | {"q_lora_rank": 64, "kv_lora_rank": 64, "moe_intermediate_size": 64}
    with patch("tests.support.quantized.PROJECTION", re.compile(rf"{PROJECTION.pattern}|.*\.w(k|q_b)\.weight")):
        plain = save(random_relative(family, **sizes), tmp_path / "plain")
        quantized, twin = quantized_pair(plain, tmp_path, name, weights_proj=None)
    assert None not in LoadedEngine(quantized, device="cpu").weights.schemes.values()
    assert_logits_equal(AutoModelForCausalLM.from_pretrained(twin), quantized, device="cpu")


def test_experts_that_are_stacked_in_fp8_stay_in_fp8(tmp_path):
    """As Mistral Small 4 is published: with one scale for each expert."""
    model, changes = random_relative("mistral4"), {}
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 3:
            scales = tensor.abs().amax((1, 2), keepdim=True) / 448
            changes |= {name: (tensor / scales).to(FP8), f"{name}_scale_inv": scales}
            tensor.copy_(changes[name].float() * scales)
    model.save_pretrained(tmp_path)
    assert changes.keys() & load_file(tmp_path / "model.safetensors").keys()
    change_tensors(tmp_path, changes)
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert_logits_equal(model, tmp_path, quantization="none")
    schemes = LoadedEngine(tmp_path).weights.schemes
    assert {str(scheme) for name, scheme in schemes.items() if ".experts." in name} == {"fp8"}


def test_a_mistral_within_a_wrapper_has_one_mask_for_all_layers():
    with pytest.raises(ValueError, match="layer_types"):
        read_fields(config_of("mistral3", {"text_config.layer_types": ["full_attention"] * 2}))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("deepseek_v32", {"q_lora_rank": None}),
        ("deepseek_v32", {"index_head_dim": 8}),
        ("deepseek_v32", {"indexer_rope_interleave": True}),
        ("deepseek_v32", {"layer_types": ["full_attention"] * 2}),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"]}),
        ("glm_moe_dsa", {"index_topk_pattern": "F"}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "moe"]}),
        ("glm4_moe", {"partial_rotary_factor": 0.2}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("ministral3", {"rope_parameters": {"rope_type": "default"}}),
    ],
    ids=str,
)
def test_what_the_model_code_would_get_wrong_is_refused_by_name(family, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        read_fields(config_of(family, change))


_MLA = {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "q_lora_rank": 1536}
_MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128}
_GQA = {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 128}
PUBLISHED_HEADS = {
    "deepseek_v32": _MLA | _INDEXER | {"index_n_heads": 64, "attention_bias": False},
    "glm_moe_dsa": _MLA | _INDEXER | {"index_n_heads": 32, "qk_nope_head_dim": 192, "v_head_dim": 256},
    "mistral4": _MLA | {"kv_lora_rank": 256, "qk_nope_head_dim": 64},
    "glm4_moe_lite": _MLA
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "mlp_layer_types": ["dense"] * 2}
    | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "kimi_k2": _MLA | {"num_attention_heads": 64, "num_key_value_heads": 64},
    "sarvam_mla": _MLA | {"q_lora_rank": None},
    "youtu": _MLA,
    "glm4_moe": _GQA,
    "minimax_m2": _GQA | {"num_experts_per_tok": 8},
    "ministral3": _GQA,
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", PUBLISHED_HEADS)
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(family, tmp_path):
    """With dense layers, or all experts, as a near tie between two experts would count for more than all rounding."""
    shape = {
        "hidden_size": 1536,
        "intermediate_size": 1024,
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
    }
    shape |= PUBLISHED_HEADS[family] | {"initializer_range": 0.02}
    with torch.device("cuda"):
        model = random_deepseek(**DEEPSEEK_V3 | shape) if family == "kimi_k2" else random_relative(family, **shape)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    change_config(tmp_path, model_type=family)
    if family not in SPARSE:
        assert_bfloat16_is_as_close_as_transformers(model, tmp_path)
        return
    # Rounding also swaps tokens at the edge of the selection, which makes the errors larger and less even.
    sequences, steps = steps_of_every_kind()
    ours, theirs = logits_by_step(tmp_path, "bfloat16", sequences, steps), reference_logits(model, sequences, steps)
    exact = reference_logits(model.float(), sequences, steps)
    our_error, their_error = errors(ours, exact), errors(theirs, exact)
    print(f"errors: ours {our_error}, transformers' {their_error}")
    assert our_error.mean() <= 1.5 * their_error.mean()
    assert our_error.max() <= 2.5 * their_error.max()
