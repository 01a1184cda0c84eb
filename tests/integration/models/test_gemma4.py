"""Gemma 4 against `transformers`: the 31B's layers, the 26B's experts, and the small models' shared KV."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.saved_model import find_checkpoint
from tests.support.engine import assert_logits_equal, errors, logits_by_step, reference_logits, steps_of_every_kind
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import GEMMA4_MODELS, random_gemma4
from tests.support.fp8 import FP8_SEQUENCES, FP8_STEPS, assert_rounds_like, with_fp8
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import fresh_prompt, greedy, save
from tests.support.quantized import change_tensors
from tests.support.weight_pairs import LoadedEngine


@pytest.mark.parametrize("name", GEMMA4_MODELS)
def test_logits_equal_transformers_and_all_matrices_are_counted(name, tmp_path):
    model = random_gemma4(**GEMMA4_MODELS[name])
    assert_logits_equal(model, save(model, tmp_path))
    assert read_config(tmp_path).parameters == sum(each.numel() for each in model.parameters() if each.dim() > 1)


@pytest.mark.parametrize("name", ["e2b", *(pytest.param(name, marks=pytest.mark.long) for name in ("31b", "26b"))])
def test_answers_equal_transformers_across_a_hand_off(name, tmp_path):
    model = random_gemma4(**GEMMA4_MODELS[name])
    assert_equals_transformers(model, save(model, tmp_path), step_tokens=40)


@pytest.mark.long
@pytest.mark.parametrize("name", GEMMA4_MODELS)
def test_preempted_answers_equal_transformers(name, tmp_path):
    model, prompts = random_gemma4(**GEMMA4_MODELS[name]), [fresh_prompt(30) for _ in range(3)]
    harness = InProcessNodes(save(model, tmp_path), kv_tokens=160, tail_pages=40, reserved_decode_tokens=0)
    assert [answer.tokens for answer in harness.generate(prompts, 60)] == [greedy(model, each, 60) for each in prompts]
    assert harness.decode.counters.retractions > 0


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees that the padding holds anything
@pytest.mark.parametrize("name", GEMMA4_MODELS)
def test_answers_on_the_gpu_path_equal_transformers(name, tmp_path):
    model, prompt = random_gemma4(**GEMMA4_MODELS[name] | {"sliding_window": 6}), fresh_prompt(11)
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path), max_sequences=1, step_tokens=8, kv_tokens=128, page_size=4)
        assert harness.generate([prompt], 3)[0].tokens == greedy(model, prompt, 3)


def test_the_layers_that_share_kv_have_gemms_only_for_a_prompt_s_last_token(tmp_path):
    model, prompt = random_gemma4(**GEMMA4_MODELS["e2b"]), fresh_prompt(30)
    harness, rows = InProcessNodes(save(model, tmp_path)), []
    for layer in harness.prefill.rank.models.model.layers:
        layer.mixer.output = lambda x, residual, output=layer.mixer.output: rows.append(len(x)) or output(x, residual)
    assert (harness.generate([prompt], 1)[0].tokens, rows) == (greedy(model, prompt, 1), [30, 30, 1, 1, 1])


def test_local_layers_keep_their_heads_where_the_window_never_slides(tmp_path):
    model, prompt = random_gemma4(**GEMMA4_MODELS["e2b"]), fresh_prompt(18)
    harness = InProcessNodes(save(model, tmp_path), max_model_len=24, page_size=4)
    assert harness.generate([prompt], 6)[0].tokens == greedy(model, prompt, 6)
    token_bytes = 2 * 2 * (2 * 16 + 32) * 4  # heads, key and value, the three layers that have KV, float32
    assert harness.decode.counters.kv_bytes_received == 20 * token_bytes


@pytest.mark.parametrize(("family", "name"), [("gemma4", "e2b"), ("gemma4_unified", "31b")])
def test_the_text_model_of_a_multimodal_checkpoint_runs(family, name, tmp_path):
    options = GEMMA4_MODELS[name] | {"family": f"{family}_text", "tie_word_embeddings": True}
    text = random_gemma4(**options)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, text_config=text.config)).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    change_tensors(tmp_path, {"model.language_model.layers.4.self_attn.k_norm.weight": torch.ones(32)})
    assert_logits_equal(model, tmp_path)


def test_an_update_sets_stacked_experts_and_the_routers_scales(tmp_path):
    old, new = (random_gemma4(seed=seed, **GEMMA4_MODELS["26b"]) for seed in (0, 1))
    ours = LoadedEngine(save(old, tmp_path))
    assert sorted(ours.write(new.state_dict())) == list(ours.weights.shapes)
    ours.assert_answers_as(new)
    ours.weights.load_checkpoint(find_checkpoint(str(tmp_path)))
    ours.assert_answers_as(old)


def test_the_published_fields_for_global_heads_mean_what_transformers_saves(tmp_path):
    published = SHAPES["gemma-4-31b"]
    AutoConfig.for_model(**published).save_pretrained(tmp_path)
    config = read_fields(published)
    assert config == read_config(tmp_path)
    assert (config.kv_values_per_token, round(config.parameters / 1e9, 1)) == (10 * 4 * 2 * 512, 30.7)


@pytest.mark.parametrize(
    "field",
    [
        {"use_bidirectional_attention": "all"},
        {"num_kv_shared_layers": 25},
        {"per_layer_config": {"5": {"head_dim": 512}}},
        {"vocab_size_per_layer_input": 1000},
        {"rope_parameters": {"rope_theta": 1e4}},
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        read_fields({"model_type": "gemma4", "text_config": field})


@pytest.mark.parametrize("name", ["e2b", pytest.param("31b", marks=pytest.mark.long)])
def test_fp8_weights_and_kv_round_as_in_transformers(name, tmp_path):
    model = random_gemma4(**GEMMA4_MODELS[name] | {"sliding_window": 64})  # the rounding reference has no mask
    exact, folder = reference_logits(model, FP8_SEQUENCES, FP8_STEPS), save(model, tmp_path)
    ours = logits_by_step(folder, "float32", FP8_SEQUENCES, FP8_STEPS, quantization="fp8", kv_dtype="fp8", device="cpu")
    assert_rounds_like(ours, reference_logits(with_fp8(model, True, True, True), FP8_SEQUENCES, FP8_STEPS), exact)


_FULL_SIZE = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 1024, "max_position_embeddings": 8192}
_PUBLISHED_SIZES = {
    "31b": {"hidden_size": 5376, "intermediate_size": 21_504, "num_hidden_layers": 2, "num_attention_heads": 32}
    | {"num_key_value_heads": 16, "num_global_key_value_heads": 4},
    "26b": {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"num_global_key_value_heads": 2, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704},
    "e2b": {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 256},
}


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fp8"), [("31b", False), ("31b", True), ("26b", False), ("e2b", False)])
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(name, fp8, tmp_path):
    with torch.device("cuda"), torch.no_grad():
        model = random_gemma4(**GEMMA4_MODELS[name] | _FULL_SIZE | _PUBLISHED_SIZES[name] | {"initializer_range": 0.02})
        for layer in model.model.layers:  # scores are not scaled, so they would be far sharper than a trained model's
            layer.self_attn.q_norm.weight /= 16
    model.bfloat16().save_pretrained(tmp_path)
    sequences, steps = steps_of_every_kind()
    ours = logits_by_step(tmp_path, "bfloat16", sequences, steps, quantization="fp8" if fp8 else "none")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16", attn_implementation="eager").cuda()
    theirs, exact = reference_logits(model, sequences, steps), reference_logits(model.float(), sequences, steps)
    theirs = reference_logits(with_fp8(model, True, True), sequences, steps) if fp8 else theirs
    our_error, their_error = errors(ours, exact).median(), errors(theirs, exact).median()
    print(f"median errors: ours {our_error:.4f}, transformers' {their_error:.4f}")
    assert our_error <= 1.25 * their_error
