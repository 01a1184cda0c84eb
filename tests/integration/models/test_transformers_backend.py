"""The Transformers backend: families that run on the model code of `transformers`."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.engine.sizing import Precision
from kvrelay.protocol.sampling_params import OutputOptions, SamplingParams, SequenceOptions
from tests.support.engine import (
    SEQUENCES,
    STEPS,
    errors,
    four_layers_of_the_8b,
    load,
    logits_by_step,
    reference_logits,
    steps_of_every_kind,
)
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import GENERIC_FAMILIES, MORE_GENERIC_FAMILIES, random_generic
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import VOCAB, change_config, fresh_prompt, greedy, save


@pytest.fixture(scope="module")
def cohere(tmp_path_factory):
    """Its head scales the logits, and one of its layers slides."""
    model = random_generic("cohere2")
    return model, save(model, tmp_path_factory.mktemp("cohere"))


@pytest.mark.parametrize(
    "family", [*GENERIC_FAMILIES, *(pytest.param(x, marks=pytest.mark.long) for x in MORE_GENERIC_FAMILIES)]
)
def test_answers_equal_transformers_across_a_hand_off(family, tmp_path):
    model = random_generic(family)
    assert_equals_transformers(model, save(model, tmp_path, max_shard_size="200KB"))


@torch.no_grad()
def test_logprobs_and_states_of_input_embeddings_equal_transformers(cohere):
    (model, folder), prompt = cohere, fresh_prompt(70)
    expected = model(torch.tensor([prompt]), output_hidden_states=True)
    outputs, embeds = OutputOptions(prompt_from=1, states_from=0), model.get_input_embeddings()(torch.tensor(prompt))
    harness, options = InProcessNodes(folder), SequenceOptions(70, embeds=embeds.numpy().tobytes())
    scored = harness.submit(prompt, SamplingParams(1), options=SequenceOptions(70, outputs=outputs))
    embedded = harness.submit(range(VOCAB, VOCAB + 70), SamplingParams(8), options=options)
    harness.run()

    logprobs = expected.logits[0].log_softmax(1)[range(69), prompt[1:]]
    np.testing.assert_allclose(np.frombuffer(scored.aux_outputs.prompt, outputs.row)["own"], logprobs, atol=1e-4)
    states = np.frombuffer(scored.aux_outputs.states, np.float32)
    np.testing.assert_allclose(states, expected.hidden_states[-1].flatten(), atol=1e-4)
    assert embedded.tokens == greedy(model, prompt, 8)


@pytest.mark.parametrize(("kind", "states"), [(AutoModel, "each"), (AutoModelForSequenceClassification, "classified")])
def test_a_model_without_a_head_embeds_and_a_classifier_classifies(kind, states, tmp_path):
    model, prompt = kind.from_config(random_generic("phi3").config).eval(), [1, *fresh_prompt(50), 1]
    harness, options = (
        InProcessNodes(save(model, tmp_path)),
        SequenceOptions(52, outputs=OutputOptions(states_from=51, states=states)),
    )
    [answer] = harness.generate([prompt], 0, handed_off=False, options=options)
    expected = model(torch.tensor([prompt]))[0].detach().flatten(0, -2)[-1]
    np.testing.assert_allclose(np.frombuffer(answer.aux_outputs.states, np.float32), expected, atol=1e-4)


def test_a_model_serves_as_draft_and_as_target(tmp_path):
    model, prompt = random_generic("olmo2"), fresh_prompt(50)
    [answer] = InProcessNodes(save(model, tmp_path), draft_model=str(tmp_path)).generate([prompt], 30)
    assert answer.tokens == greedy(model, prompt, 30)
    assert answer.spec_stats.accepted == answer.spec_stats.made > 0


@pytest.mark.parametrize("saved_dtype", [torch.float32, torch.bfloat16])
def test_the_checkpoint_is_unmapped_whether_or_not_its_weights_are_converted(saved_dtype, tmp_path):
    model, prompt = random_generic("olmo2").to(saved_dtype), fresh_prompt(20)
    harness = InProcessNodes(save(model, tmp_path))
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert harness.generate([prompt], 5)[0].tokens == greedy(model.float(), prompt, 5)


def test_dummy_weights_are_the_same_on_both_nodes(tmp_path):
    random_generic("phi3").config.save_pretrained(tmp_path)
    [one], [other] = (
        InProcessNodes(tmp_path, load_format="dummy").generate([range(50)], 10, handed_off=each)
        for each in (True, False)
    )
    assert one.tokens == other.tokens
    assert len(set(one.tokens)) > 1


def test_the_weights_are_counted_and_every_field_is_in_the_fingerprint(tmp_path):
    model = random_generic("olmoe")
    config = read_config(save(model, tmp_path))
    half = Precision(torch.float16, torch.float16, None)
    assert half.weight_bytes(config, torch.device("cpu")) == 2 * model.num_parameters()
    change_config(tmp_path, transformers_version="5.0.0", attn_implementation="someone/kernel")
    assert read_config(tmp_path) == config
    change_config(tmp_path, clip_qkv=1.0)
    assert read_config(tmp_path) != config


@pytest.mark.parametrize(("is_new", "kv_heads"), [(False, 1), (True, 2)])
def test_falcon_has_its_own_fields_for_kv_heads(is_new, kv_heads):
    fields = {"model_type": "falcon", "hidden_size": 64, "num_attention_heads": 4, "num_kv_heads": 2}
    assert read_fields(fields | {"new_decoder_architecture": is_new}).num_key_value_heads == kv_heads


def test_a_native_config_is_read_without_transformers_and_any_other_without_torch():
    script = """
import sys
from pathlib import Path
from kvrelay.checkpoint.families import read_fields
from kvrelay.cli.serve import hide_torch
read_fields({"model_type": "gemma2"})
assert "transformers" not in sys.modules
hide_torch()
assert read_fields({"model_type": "gpt2", "n_positions": 77}).max_position_embeddings == 77
assert read_fields({"model_type": "llava", "text_config": {"vocab_size": 88}}).vocab_size == 88
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["smollm3", "olmo2", "starcoder2"])
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(family, tmp_path):
    model, (sequences, steps) = four_layers_of_the_8b(family, tmp_path), steps_of_every_kind()
    ours, theirs = logits_by_step(tmp_path, "bfloat16", sequences, steps), reference_logits(model, sequences, steps)
    exact = reference_logits(model.float(), sequences, steps)
    assert errors(ours, exact).mean() <= 1.1 * errors(theirs, exact).mean()


def test_the_experts_that_a_model_chose_are_queued_without_the_padding():
    from kvrelay.engine.kernels.moe_routing import queue_tokens

    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights, chosen = torch.rand(700, 5, device=device).topk(3)
    queues = queue_tokens(5, chosen, weights, torch.tensor([690], dtype=torch.int32, device=device))
    for expert, (length, entries) in enumerate(zip(queues.lengths, queues.entries, strict=True)):
        assert entries[:length].tolist() == (chosen[:690].flatten() == expert).nonzero().flatten().tolist()


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "limit"), [("none", 0.05), ("fp8", 0.2)])
def test_experts_run_on_the_moe_kernels_in_cuda_graphs(quantization, limit, tmp_path):
    """The median is compared, as rounding changes the experts of a few tokens."""
    shape = {"hidden_size": 256, "intermediate_size": 128, "num_experts": 16, "initializer_range": 0.05}
    model = random_generic("olmoe", **shape).bfloat16().float()
    ours = logits_by_step(save(model, tmp_path), "bfloat16", SEQUENCES, STEPS, quantization=quantization)
    assert errors(ours, reference_logits(model, SEQUENCES, STEPS)).median() < limit
    assert load(tmp_path, quantization=quantization)[0].supports_cuda_graph


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
@pytest.mark.parametrize("family", ["phi3", "gpt2", "olmoe", "smollm3", "gemma", "granite_swa", "minicpm3"])
def test_only_code_that_never_synchronizes_runs_in_cuda_graphs(family, tmp_path):
    model, prompts = random_generic(family), [fresh_prompt(29), fresh_prompt(3)]
    with as_on_a_gpu():
        with patch(
            "kvrelay.engine.models.generic.make_rope_static"
        ):  # a dynamic rope then asks for the highest position
            assert not load(save(random_generic("gpt_neox"), tmp_path / "waiting"))[0].supports_cuda_graph
        harness = InProcessNodes(
            save(model, tmp_path / family), max_sequences=2, step_tokens=16, kv_tokens=256, page_size=4
        )
        answers = harness.generate(prompts, 4)
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 4) for prompt in prompts]
    assert harness.decode.rank.models.model.supports_cuda_graph
