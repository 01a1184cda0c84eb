import json
import re
import subprocess
from dataclasses import replace
from typing import get_args

import msgspec
import pytest
import torch

from chaos.live.models import TINY
from kvrelay.bench.hardware import _gemm_shapes, measure_limits, step_bytes
from kvrelay.bench.shapes import SHAPES
from kvrelay.bench.workloads import Workload
from kvrelay.checkpoint.families import read_fields
from kvrelay.checkpoint.quantization import FP8_AT_LOAD
from kvrelay.cli.bench import Shape
from kvrelay.engine.quantization import FP8
from kvrelay.engine.sizing import Precision
from kvrelay.settings import NodeSettings
from tests.support.cluster import KVRELAY, arguments
from tests.support.models import random_model, save

GPU, BF16 = torch.device("cuda"), Precision(torch.bfloat16, torch.bfloat16, None)
LLAMA, QWEN = read_fields(SHAPES["llama-8b"]), read_fields(SHAPES["qwen3-30b-a3b"])


def test_a_dense_step_reads_all_but_the_embedding():
    assert step_bytes(LLAMA, BF16, GPU, 32, 1000) == pytest.approx(15.01e9 + 32_000 * 2**17, rel=0.001)
    fp8 = Precision(torch.bfloat16, FP8, FP8_AT_LOAD)
    assert step_bytes(LLAMA, fp8, GPU, 32, 1000) == pytest.approx(8.03e9 + 32_000 * 2**16, rel=0.001)


def test_a_window_is_read_only_as_far_as_it_reaches():
    sliding = msgspec.structs.replace(LLAMA, layer_kinds=("full", "window") * 16, sliding_window=100)
    assert step_bytes(sliding, BF16, GPU, 1, 1000) == step_bytes(LLAMA, BF16, GPU, 1, 550)


def test_a_step_reads_only_the_experts_that_are_chosen():
    more = step_bytes(QWEN, BF16, GPU, 32, 0) - step_bytes(QWEN, BF16, GPU, 1, 0)
    assert more == pytest.approx((111.8 - 8) * 48 * 3 * 2048 * 768 * 2, rel=0.001)


def test_a_step_of_qwen3_5_reads_and_writes_each_state_once():
    config, state = read_fields(SHAPES["qwen3.5-9b"]), 24 * 32 * (128 * 128 + 3 * 3 * 128) * 4
    assert step_bytes(config, BF16, GPU, 32, 1000) == pytest.approx(15.87e9 + 32_000 * 2**15 + 64 * state, rel=0.001)


def test_a_step_of_gpt_oss_reads_attention_in_16_bits_and_four_experts_in_4():
    config = read_fields(SHAPES["gpt-oss-20b"])
    weights = 24 * 2880 * (2 * (5120 + 4096) + 4 * 3 * 2880 * 17 / 32) + 2 * 201_088 * 2880
    moved = step_bytes(config, replace(BF16, quantization=config.quantization), GPU, 1, 1000)
    assert moved == pytest.approx(weights + 12 * (1000 + 128) * 2048, rel=0.002)


@pytest.mark.parametrize(
    "name", ["llama-8b", "qwen3-30b-a3b", "qwen3.5-9b", "qwen3.6-35b-a3b", "gpt-oss-20b", "gemma-4-31b"]
)
def test_the_prefill_limit_multiplies_by_the_weights_that_a_token_reads(name):
    config = read_fields(SHAPES[name])
    shapes = [shape for layer in range(config.num_hidden_layers) for shape in _gemm_shapes(config, layer)]
    assert sum(outputs * inputs for outputs, inputs in shapes) == pytest.approx(config.parameters_read(1), rel=0.012)


@pytest.mark.long
def test_only_plain_layers_have_a_prefill_limit():
    config = read_fields(TINY | {"model_type": "mixtral"})
    settings, workloads = NodeSettings(device="cpu"), [Workload("prefill", "prompt tokens/s", [(64, 1)])]
    assert measure_limits(settings, config, workloads).limits["prefill"] > 0
    assert not measure_limits(settings, msgspec.structs.replace(config, code="deepseek"), workloads).limits


@pytest.mark.long
def test_the_limit_follows_the_experts_that_the_nodes_have_read(tmp_path):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    save(random_model("mixtral", num_local_experts=64, **shape), tmp_path)
    flags = arguments(model=tmp_path, workloads="single,batch32", repeats=1, kv_tokens=48_000, prefill=0, threads=1)
    run = subprocess.run([*KVRELAY, "bench", *flags, f"--json={tmp_path}/run.json"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    single, batch = map(float, re.findall(r"a step reads ([\d.]+) experts", run.stderr))
    assert single == pytest.approx(2, abs=0.1)
    assert 10 < batch < 45
    assert all(figure["limit"] > 0 for figure in json.loads((tmp_path / "run.json").read_text())["figures"])


@pytest.mark.long
def test_replicas_hold_a_batch_together_and_have_no_limit(tmp_path):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    save(random_model("mixtral", **shape), tmp_path)
    flags = arguments(model=tmp_path, workloads="batch32", repeats=1, prefill=0, threads=1, json=tmp_path / "run.json")
    flags += arguments(decode_dp=2, kv_tokens=24_000, max_sequences=16)
    run = subprocess.run([*KVRELAY, "bench", *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [figure["limit"] for figure in json.loads((tmp_path / "run.json").read_text())["figures"]] == [None]


def test_every_shape_can_be_named_and_a_quantized_one_moves_fewer_bytes():
    assert set(get_args(Shape)) == SHAPES.keys()
    for name, gigabytes in {"gptq": 4.65, "awq": 4.70, "fp8-block": 8.25, "int8": 8.03, "nvfp4": 4.98}.items():
        config = read_fields(SHAPES[f"llama-8b-{name}"])
        precision = Precision(torch.bfloat16, torch.bfloat16, config.quantization)
        assert step_bytes(config, precision, GPU, 1, 0) == pytest.approx(gigabytes * 1e9, rel=0.002)
