"""A real node with an ITL target answers as `transformers` does, however its prompts are divided."""

from itertools import cycle
from unittest.mock import Mock

import pytest
import torch

from kvrelay.protocol.sampling_params import OutputOptions, SamplingParams, SequenceOptions
from tests.support.engine import errors, four_layers_of_the_8b, logits_by_step, reference_logits
from tests.support.fake_cuda import as_on_a_gpu, with_sm_partitions
from tests.support.families import GRANITE_HYBRID, random_hybrid
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, random_model, save


@pytest.mark.parametrize(
    "kind", ["dense", *(pytest.param(each, marks=pytest.mark.long) for each in ("recurrent", "speculating"))]
)
def test_prompts_are_cut_beside_a_stream_and_no_answer_changes(kind, tmp_path):
    model = random_hybrid(**GRANITE_HYBRID) if kind == "recurrent" else random_model()
    flags = {"draft_model": str(tmp_path)} if kind == "speculating" else {}
    harness = InProcessNodes(save(model, tmp_path), target_itl=1, step_tokens=128, **flags)
    prompts, new_tokens = [fresh_prompt(length) for length in (5, 300, 150)], [40, 4, 4]
    deferred = SequenceOptions(5, outputs=OutputOptions(logprobs=True))
    answers = [
        harness.submit(prompt, SamplingParams(count), handed_off=False, options=options)
        for prompt, count, options in zip(prompts, new_tokens, [deferred, None, None], strict=True)
    ]
    harness.run()
    assert [answer.tokens for answer in answers] == [*map(greedy, [model] * 3, prompts, new_tokens)]
    counters = harness.decode.counters
    assert (counters.prompt_tokens_computed, counters.kv_bytes_received) == (455, 0)
    assert counters.chunks_cut and harness.decode.scheduler.itl_target.model.steps


def skip_before_hopper():
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")


def always_in_the_lane(harness, monkeypatch):
    """Takes the partitions in turn. By its times, a tiny model would never use them."""
    lane, partitions = harness.decode.scheduler.lane, cycle(harness.decode.scheduler.limits.partitions)

    def prefers(*_):
        lane.partition = lane.partition if lane.in_flight else next(partitions)
        return True

    monkeypatch.setattr(lane, "prefers", prefers)


@pytest.mark.parametrize(
    "kind", [pytest.param("dense", marks=pytest.mark.long), pytest.param("moe", marks=pytest.mark.gpu)]
)
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
def test_the_prefill_lane_changes_no_answer(kind, monkeypatch, tmp_path):
    skip_before_hopper()
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = random_model("qwen3_moe", head_dim=16, **experts) if kind == "moe" else random_model(head_dim=16)
    sizes = {"max_sequences": 2, "step_tokens": 16, "kv_tokens": 256, "page_size": 4}
    with as_on_a_gpu(), with_sm_partitions():
        harness = InProcessNodes(save(model, tmp_path), target_itl=20, sm_partitions="auto", **sizes)
        always_in_the_lane(harness, monkeypatch)
        prompts, new_tokens = [fresh_prompt(length) for length in (16, 21, 18)], [24, 2, 2]
        answers = [
            harness.submit(prompt, SamplingParams(count), handed_off=False)
            for prompt, count in zip(prompts, new_tokens, strict=True)
        ]
        harness.run()
    assert [answer.tokens for answer in answers] == [*map(greedy, [model] * 3, prompts, new_tokens)]
    assert harness.decode.counters.lane_tokens >= 20


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_node_whose_driver_refuses_partitions_still_serves(caplog, monkeypatch, tmp_path):
    skip_before_hopper()
    model, prompt = random_model(head_dim=16), fresh_prompt(5)
    with as_on_a_gpu(), with_sm_partitions(), monkeypatch.context() as patches:
        patches.setattr("kvrelay.engine.partitioned_executor.green_streams", Mock(side_effect=RuntimeError("no SMs")))
        flags = {"max_sequences": 1, "step_tokens": 16, "kv_tokens": 64, "sm_partitions": "auto"}
        harness = InProcessNodes(save(model, tmp_path), target_itl=20, **flags)
        [answer] = harness.generate([prompt], 2, handed_off=False)
    assert (answer.tokens, harness.decode.scheduler.lane) == (greedy(model, prompt, 2), None)
    assert "cannot partition the SMs" in caplog.text


@pytest.mark.gpu
def test_bfloat16_is_close_to_float32_while_both_partitions_run(monkeypatch, tmp_path):
    skip_before_hopper()
    model, sizes = four_layers_of_the_8b("llama", tmp_path), {"kv_tokens": 32_768, "step_tokens": 2048}
    harness = InProcessNodes(tmp_path, dtype="bfloat16", target_itl=20, sm_partitions="auto", **sizes)
    always_in_the_lane(harness, monkeypatch)
    prompts, new_tokens = [fresh_prompt(length) for length in (2048, 5000, 3000, 2500)], [150, 20, 20, 20]
    answers = [
        harness.submit(prompt, SamplingParams(count), handed_off=False)
        for prompt, count in zip(prompts, new_tokens, strict=True)
    ]
    harness.run()
    assert harness.decode.counters.lane_tokens > 9000
    model.float()
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.inference_mode():
            logits = model(
                torch.tensor([prompt + answer.tokens[:-1]], device="cuda"), logits_to_keep=len(answer.tokens)
            )
        chosen = logits.logits[0, range(len(answer.tokens)), answer.tokens]
        assert (logits.logits[0].amax(1) - chosen).max() < 0.2 * logits.logits.std()


@pytest.mark.gpu
def test_bfloat16_in_a_shared_node_s_graphs_is_close_to_float32(tmp_path):
    model, sequences = four_layers_of_the_8b("llama", tmp_path), [fresh_prompt(2110), fresh_prompt(3700)]
    chunks = [(0, 30), (30, 530), (530, 1200), (1200, 2700), (2700, 3700)]
    steps = [[(0, 0, 2100)], *([(0, 2100 + n, 2101 + n), (1, *chunk)] for n, chunk in enumerate(chunks))]
    ours = logits_by_step(tmp_path, "bfloat16", sequences, steps, target_itl=20)
    assert errors(ours, reference_logits(model.float(), sequences, steps)).max() <= 0.04
