"""Gemma 2 and Gemma 3 against `transformers`, and what their sliding layers send."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config

from kvrelay.checkpoint.families import read_fields
from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import SequenceOptions
from tests.support.engine import assert_logits_equal, errors, logits_by_step, reference_logits, steps_of_every_kind
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import GEMMA_FAMILIES, random_gemma
from tests.support.fp8 import FP8_SEQUENCES, FP8_STEPS, assert_rounds_like, with_fp8
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import VOCAB, fresh_prompt, greedy, save


@pytest.mark.parametrize("options", GEMMA_FAMILIES.values(), ids=GEMMA_FAMILIES)
def test_logits_and_answers_equal_transformers(options, tmp_path):
    model = random_gemma(**options)
    assert_logits_equal(model, save(model, tmp_path))
    assert_equals_transformers(model, tmp_path)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
@pytest.mark.parametrize("family", GEMMA_FAMILIES)
def test_answers_on_the_gpu_path_equal_transformers(family, tmp_path):
    model, prompts = random_gemma(**GEMMA_FAMILIES[family] | {"sliding_window": 6}), [fresh_prompt(21), fresh_prompt(3)]
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path), max_sequences=2, step_tokens=16, kv_tokens=256, page_size=4)
        answers = harness.generate(prompts, 4)
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 4) for prompt in prompts]


def test_local_layers_keep_their_rope_where_the_window_is_as_long_as_the_context(tmp_path):
    model = random_gemma(**GEMMA_FAMILIES["gemma3"] | {"sliding_window": 2048, "tie_word_embeddings": True})
    assert_logits_equal(model, save(model, tmp_path))


@pytest.mark.parametrize(("original_names", "tied"), [(True, True), (True, False), (False, False)])
def test_the_text_model_of_a_multimodal_checkpoint_runs(original_names, tied, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = random_gemma(**GEMMA_FAMILIES["gemma3"] | {"tie_word_embeddings": tied})
    config = Gemma3Config(text_config=text.config, vision_config=vision, tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=original_names)
    assert_logits_equal(model, tmp_path)


def test_a_published_config_that_leaves_most_out_is_read():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = read_fields({"model_type": "gemma3", "text_config": text, "torch_dtype": "float16"})
    assert (config.caches["full"].layers, config.head_dim, config.dtype) == ((5, 11, 17, 23, 29), 256, "bfloat16")
    assert (config.rope_of(5), config.rope_of(6)) == (RopeConfig(1e6, "linear", 8.0), RopeConfig(1e4))


@pytest.mark.parametrize("field", [{"use_bidirectional_attention": True}, {"hidden_activation": "gelu"}])
def test_what_would_be_computed_wrongly_is_refused_by_name(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        read_fields({"model_type": "gemma3_text"} | field)


def test_float16_is_refused(tmp_path):
    with pytest.raises(StartupError, match="--dtype float16 does not work with gemma2"):
        logits_by_step(save(random_gemma(**GEMMA_FAMILIES["gemma2"]), tmp_path), "float16", [], [])


def test_fp8_logits_are_those_of_transformers_with_the_same_rounding(tmp_path):
    model = random_gemma(**GEMMA_FAMILIES["gemma3"])
    exact, folder = reference_logits(model, FP8_SEQUENCES, FP8_STEPS), save(model, tmp_path)
    ours = logits_by_step(folder, "float32", FP8_SEQUENCES, FP8_STEPS, quantization="fp8", device="cpu")
    assert_rounds_like(ours, reference_logits(with_fp8(model, True, True), FP8_SEQUENCES, FP8_STEPS), exact)


def test_embeddings_that_a_request_brings_are_not_scaled_again(tmp_path):
    model, prompt = random_gemma(**GEMMA_FAMILIES["gemma3"]), fresh_prompt(50)
    embeds = model.get_input_embeddings()(torch.tensor(prompt)).detach().numpy().tobytes()
    harness = InProcessNodes(save(model, tmp_path))
    [answer] = harness.generate([list(range(VOCAB, VOCAB + 50))], 8, options=SequenceOptions(50, embeds=embeds))
    assert answer.tokens == greedy(model, prompt, 8)


@pytest.mark.parametrize(("length", "window_pages"), [(1000, 2), (996, 3), (20, 2)])
def test_sliding_layers_send_only_the_pages_of_their_window(length, window_pages, tmp_path):
    model, prompt = random_gemma(**GEMMA_FAMILIES["gemma3"]), fresh_prompt(length)
    harness = InProcessNodes(save(model, tmp_path), step_tokens=100, tail_pages=20)
    assert harness.generate([prompt], 30)[0].tokens == greedy(model, prompt, 30)

    page_bytes = 16 * 2 * 2 * 32 * 4  # of a layer: tokens, heads, key and value, head size, float32
    expected = (-(-length // 16) + 2 * window_pages) * page_bytes
    assert harness.prefill.counters.kv_bytes_sent == harness.decode.counters.kv_bytes_received == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "fp8"), [("gemma2", False), ("gemma3_text", False), ("gemma3_text", True)])
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(family, fp8, tmp_path):
    shape = {"hidden_size": 3584, "intermediate_size": 14_336, "num_attention_heads": 16, "num_key_value_heads": 8}
    layers = {"num_hidden_layers": 2, "sliding_window_pattern": 2, "sliding_window": 1024}
    with torch.device("cuda"):
        model = random_gemma(family=family, max_position_embeddings=8192, initializer_range=0.02, **shape | layers)
    model.save_pretrained(tmp_path)
    model, (sequences, steps) = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16"), steps_of_every_kind()
    ours = logits_by_step(tmp_path, "bfloat16", sequences, steps, quantization="fp8" if fp8 else "none")
    model.cuda().set_attn_implementation("eager")
    theirs, exact = reference_logits(model, sequences, steps), reference_logits(model.float(), sequences, steps)
    theirs = reference_logits(with_fp8(model, True, True), sequences, steps) if fp8 else theirs
    our_error, their_error = errors(ours, exact), errors(theirs, exact)
    print(f"mean errors: ours {our_error.mean():.4f}, transformers' {their_error.mean():.4f}")
    assert our_error.mean() <= 1.1 * their_error.mean()
