"""The MoE families against `transformers`, and the recording of expert load."""

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.bench.shapes import SHAPES
from kvrelay.engine.layers.parallel import TensorParallelGroup
from kvrelay.engine.quantization import quantize
from kvrelay.protocol.commands import NO_EXPERTS, ExpertCounts, RecordExperts
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from tests.support.engine import (
    SEQUENCES,
    STEPS,
    assert_logits_equal,
    errors,
    executor_for,
    load,
    logits_by_step,
    reference_logits,
    steps_of_every_kind,
)
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import MOE_FAMILIES
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import change_config, fresh_prompt, greedy, random_model, save


@pytest.mark.parametrize("options", MOE_FAMILIES.values(), ids=MOE_FAMILIES)
def test_float32_logits_equal_transformers(options, tmp_path):
    model = random_model(**options)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_logits_equal(model, tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3", "granite"])
def test_answers_equal_transformers_across_a_hand_off(family, tmp_path):
    model = random_model(**MOE_FAMILIES[family])
    assert_equals_transformers(model, save(model, tmp_path))


def test_an_fp8_checkpoint_equals_its_original_quantized_at_load(tmp_path):
    random_model(**MOE_FAMILIES["qwen3"], initializer_range=0.05).save_pretrained(tmp_path)
    exact = logits_by_step(tmp_path, "float32", SEQUENCES, STEPS)
    rounded = logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, quantization="fp8", device="cpu")
    assert 0.01 < errors(rounded, exact).median() < 0.1

    saved = load_file(tmp_path / "model.safetensors")
    for name in [name for name in saved if name.endswith("_proj.weight")]:
        saved[name], saved[f"{name}_scale"], _ = quantize(saved[name])
    save_file(saved, tmp_path / "model.safetensors")
    change_config(tmp_path, quantization_config={"quant_method": "fbgemm_fp8"})
    assert logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, device="cpu").equal(rounded)


def record(harness, action):
    answers = harness.command(RecordExperts(action))
    assert not any(done.error for done in answers)
    return [msgspec.msgpack.decode(done.result, type=ExpertCounts) for done in answers if done.result]


def test_the_tokens_between_a_start_and_a_stop_are_counted_where_they_are_computed(tmp_path):
    model, prompt = random_model(**MOE_FAMILIES["qwen3-partly-dense"]), fresh_prompt(30)
    harness = InProcessNodes(save(model, tmp_path))
    harness.generate([fresh_prompt(5)], 3)
    assert not any(any(layer.tokens) for node in record(harness, "dump") for layer in node.layers)
    record(harness, "start")
    [answer] = harness.generate([prompt], 8)
    under_way = record(harness, "dump")
    record(harness, "stop")
    harness.generate([fresh_prompt(5)], 3)
    record(harness, "stop")
    prefill, decode = stopped = record(harness, "dump")
    assert [node.recording for node in under_way + stopped] == [True, True, False, False]
    assert [node.layers for node in under_way] == [node.layers for node in stopped]

    routed = model.model(torch.tensor([prompt + answer.tokens[:-1]]), output_router_logits=True).router_logits
    first, last = (torch.zeros(37, 12).scatter_(1, logits.topk(3).indices, 1).int() for logits in routed)
    assert [layer.layer for layer in decode.layers] == [1, 5]
    # The last layer has no use for any of a prompt's tokens but the last.
    assert [layer.tokens for layer in prefill.layers] == [first[:30].sum(0).tolist(), last[29].tolist()]
    assert [layer.tokens for layer in decode.layers] == [first[30:].sum(0).tolist(), last[30:].sum(0).tolist()]
    assert prefill.layers[0].steps == first[:30].amax(0).tolist()

    record(harness, "start")
    assert not any(any(layer.tokens) for node in record(harness, "dump") for layer in node.layers)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees that the padding holds anything
def test_a_graphs_padding_changes_no_answer_and_is_not_counted(tmp_path):
    model = random_model("qwen3_moe", head_dim=16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    prompt = fresh_prompt(5)
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path), max_sequences=2, step_tokens=8, kv_tokens=64, page_size=4)
        record(harness, "start")
        assert harness.generate([prompt], 3)[0].tokens == greedy(model, prompt, 3)
        counted = [[sum(layer.tokens) for layer in node.layers] for node in record(harness, "dump")]
    assert counted == [[2 * 5, 2 * 1], [2 * 2, 2 * 2]]


def test_a_dense_model_has_nothing_to_record(tmp_path):
    answers = InProcessNodes(save(random_model(), tmp_path)).command(RecordExperts("start"))
    assert [done.error for done in answers] == [NO_EXPERTS] * 2


def two_layers_of_the_30b(folder):
    shape = {name: value for name, value in SHAPES["qwen3-30b-a3b"].items() if name not in ("model_type", "dtype")}
    with torch.device("cuda"):
        model = random_model("qwen3_moe", **shape | {"num_hidden_layers": 2, "initializer_range": 0.02})
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)
    return model


@pytest.mark.gpu
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(tmp_path):
    """By the median, as in either of them a near tie now and then gives a token another expert."""
    model, (sequences, steps) = two_layers_of_the_30b(tmp_path), steps_of_every_kind()
    ours, theirs = logits_by_step(tmp_path, "bfloat16", sequences, steps), reference_logits(model, sequences, steps)
    exact = reference_logits(model.float(), sequences, steps)
    assert errors(ours, exact).median() <= min(0.04, 1.25 * errors(theirs, exact).median())


@pytest.mark.gpu
def test_no_step_compiles_a_kernel_even_without_graphs(tmp_path, monkeypatch):
    from triton import knobs

    two_layers_of_the_30b(tmp_path)
    monkeypatch.setattr(TensorParallelGroup, "supports_cuda_graph", False)
    model, memory, sizes = load(tmp_path)
    runner, compiled = executor_for(model, memory, sizes), []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    for rows in (1, 3, 129, 257, 400, 513, 1500, 4096):
        runner.launch([Span([5] * rows, 0, np.arange(sizes.pages, dtype=np.int32), SamplingParams(1))]).result()
    assert not compiled
