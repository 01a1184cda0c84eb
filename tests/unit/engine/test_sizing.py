import pytest
import torch
import yaml

from benchmarks.expert_parallel import DEEPSEEK_V3
from kvrelay.bench.shapes import SHAPES, write_shape
from kvrelay.checkpoint.draft_heads import read_mtp
from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.engine.sizing import choose_sizes, layers_per_band
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings
from tests.support.models import random_model
from tests.support.paths import ROOT


@pytest.fixture
def config(tmp_path):
    random_model().config.save_pretrained(tmp_path)
    return read_config(tmp_path)


def test_a_sequence_is_limited_by_the_model_the_flag_and_the_pool(config):
    choices = [{}, {"max_model_len": 100}, {"kv_tokens": 70}]
    assert [
        choose_sizes(NodeSettings(device="cpu", **each), config, ParallelConfig()).max_tokens for each in choices
    ] == [
        2048,
        100,
        64,
    ]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"max_model_len": 2049}, "--max-model-len 2049 exceeds the model's 2048"),
        ({"kv_tokens": 15}, "less than one page"),
        ({"kv_tokens": 10**12}, "too little memory"),
        ({"device": "tpu"}, "--device 'tpu'"),
        ({"device": "cuda:99"}, "--device cuda:99"),
        ({"memory": 0}, "too little memory"),
    ],
)
def test_what_cannot_work_is_refused_by_name(config, flags, complaint):
    with pytest.raises(StartupError, match=complaint):
        choose_sizes(NodeSettings(**flags), config, ParallelConfig())


def test_the_benchmark_shape_is_that_of_llama_8b(tmp_path):
    config = read_config(write_shape("llama-8b", tmp_path))
    norms = (2 * 32 + 1) * 4096
    assert (config.parameters + norms, 2 * config.kv_values_per_token) == (8_030_261_248, 128 * 1024)


def test_bands_divide_the_layers_evenly():
    assert [layers_per_band(layers) for layers in (2, 28, 30, 32, 61, 80)] == [1, 4, 5, 4, 1, 10]


def test_heads_that_cannot_be_split_are_refused(config):
    with pytest.raises(StartupError, match="4 query heads and 2 KV heads cannot be split over 3 ranks"):
        choose_sizes(NodeSettings(), config, ParallelConfig(tp=3))


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr("kvrelay.engine.sizing.find_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr("kvrelay.engine.sizing._check_precision", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (78 * 2**30, 0))


def test_the_padding_of_mxfp4_experts_is_counted(h100):
    """The files of gpt-oss-120b have 60.8 GiB."""
    config = read_fields({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}})
    with pytest.raises(StartupError, match=r"the weights take 63\.2"):
        choose_sizes(NodeSettings(memory=64), config, ParallelConfig())


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_charts_deepseek_example_fits_h100s_with_its_mtp_layer(role, h100, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.sizing.compute_capability_major", lambda _: 9)
    pool = yaml.safe_load((ROOT / "deploy/k8s/examples/deepseek.yaml").read_text())[role]
    layers = {"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
    config = read_fields(DEEPSEEK_V3 | layers)
    settings = NodeSettings(**{name.replace("-", "_"): value for name, value in pool.get("flags", {}).items()})
    parallel = ParallelConfig(**{axis: pool.get(axis, 1) for axis in ("tp", "dp", "pp")})
    assert choose_sizes(settings, config, parallel, read_mtp(config)).pages * settings.page_size > 150_000


@pytest.mark.parametrize("shape", ["qwen3.5-9b", "qwen3.6-35b-a3b-fp8-block", "gpt-oss-20b", "granite-4-h-micro"])
def test_the_pools_of_an_h100_hold_256_sequences_of_2048_tokens_and_some_checkpoints(shape, h100):
    sizes = choose_sizes(NodeSettings(), read_fields(SHAPES[shape]), ParallelConfig())
    [(_, retention, pages)] = sizes.state_groups
    assert min(sizes.pages // 128, pages // retention.quota(128, is_prompt=False)) >= 256 + 64
