"""Granite 4 and Bamba against `transformers`."""

import pytest
import torch

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.engine.sizing import choose_sizes
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.settings import NodeSettings
from tests.support.adapters import PROJECTIONS, digests, random_adapter, submit
from tests.support.engine import (
    SEQUENCES,
    STEPS,
    assert_bfloat16_is_as_close_as_transformers,
    assert_logits_equal,
    errors,
    logits_by_step,
    reference_logits,
)
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import BAMBA, GRANITE_HYBRID, random_hybrid
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import change_config, fresh_prompt, greedy, save

MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
FAMILIES = {
    "granite": GRANITE_HYBRID | MULTIPLIERS | {"tie_word_embeddings": True, "embedding_multiplier": 0.5},
    "granite-experts-rope": GRANITE_HYBRID | MULTIPLIERS | {"num_local_experts": 4, "position_embedding_type": "rope"},
    "bamba": BAMBA,
}
VARIANTS = {
    "only-attention": GRANITE_HYBRID | {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
    "only-mamba": BAMBA | {"attn_layer_indices": None, "use_cache": False},
    "biased": BAMBA | {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True, "mlp_bias": True},
    "in-bands-of-two": BAMBA | {"num_hidden_layers": 13, "mamba_d_conv": 3, "initializer_range": 0.1},
    "groups": GRANITE_HYBRID | {"mamba_n_groups": 2, "mamba_n_heads": 12, "mamba_expand": 3},
}


@pytest.mark.parametrize("options", (FAMILIES | VARIANTS).values(), ids=FAMILIES | VARIANTS)
def test_float32_logits_equal_transformers(options, tmp_path):
    model = random_hybrid(**options)
    assert_logits_equal(model, save(model, tmp_path))


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_answers_equal_transformers_across_a_hand_off(options, tmp_path):
    model = random_hybrid(**options)
    assert_equals_transformers(model, save(model, tmp_path))


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")  # hashes, and rows of padding
@pytest.mark.long
def test_answers_on_the_gpu_path_equal_transformers(tmp_path):
    few_programs = {"num_hidden_layers": 2, "mamba_expand": 1, "mamba_n_heads": 1, "mamba_d_state": 64}
    model, prompts = random_hybrid(**BAMBA | few_programs), [fresh_prompt(3), fresh_prompt(21)]
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path), max_sequences=2, step_tokens=16, kv_tokens=256, page_size=4)
        answers = harness.generate(prompts, 4, handed_off=False) + harness.generate(prompts[1:], 4)
    assert [answer.tokens for answer in answers] == [greedy(model, each, 4) for each in (*prompts, prompts[1])]


@pytest.mark.gpu
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(tmp_path):
    """Three layers of Granite-4.0-H-Micro."""
    shape = {"hidden_size": 2048, "shared_intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    shape |= {"mamba_n_heads": 64, "mamba_d_state": 128, "max_position_embeddings": 4096, "initializer_range": 0.02}
    with torch.device("cuda"):
        model = random_hybrid(**GRANITE_HYBRID | shape | {"residual_multiplier": 0.22, "attention_multiplier": 1 / 64})
    model.bfloat16().save_pretrained(tmp_path)
    assert_bfloat16_is_as_close_as_transformers(model, tmp_path)


@pytest.mark.parametrize(
    ("settings", "most"), [({"dtype": "bfloat16"}, 0.04), ({"quantization": "fp8", "kv_dtype": "fp8"}, 0.2)]
)
def test_bfloat16_and_fp8_stay_close_to_float32(settings, most, tmp_path):
    model = random_hybrid(**BAMBA | {"initializer_range": 0.05})
    ours = logits_by_step(save(model, tmp_path), sequences=SEQUENCES, steps=STEPS, **{"dtype": "float32"} | settings)
    assert 1e-3 < errors(ours, reference_logits(model, SEQUENCES, STEPS)).max() < most


def test_an_adapter_of_attention_has_states_of_its_own_and_one_of_mamba_is_refused(tmp_path):
    model, prompt = random_hybrid(**BAMBA), fresh_prompt(50)
    adapted = random_adapter(model, tmp_path / "it", spread=0.5, target_modules=PROJECTIONS[:4])
    harness = InProcessNodes(save(model, tmp_path), lora=[f"it={tmp_path}/it"])
    for name, reference, cached in (("", model, 0), ("it", adapted, 0), ("it", adapted, 48)):
        answer = submit(harness, prompt, digests(harness)[name])
        harness.run()
        assert (answer.tokens, answer.cached_tokens) == (greedy(reference, prompt, 12), cached)
    random_adapter(model, tmp_path / "it", target_modules=["in_proj"])
    with pytest.raises(CheckpointError, match=r"adapts model\.layers\.0\.mamba\.in_proj"):
        InProcessNodes(tmp_path, lora=[f"it={tmp_path}/it"])


def config_with(folder, **changes):
    change_config(folder, **changes)
    return read_config(folder)


@pytest.fixture
def granite(tmp_path):
    return save(random_hybrid(**GRANITE_HYBRID), tmp_path)


def test_a_config_of_transformers_4_means_the_same(granite):
    older = {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope", "time_step_limit": None}
    older |= {"rope_parameters": None, "rope_scaling": None, "rope_theta": 10_000, "num_experts_per_tok": 0}
    assert read_config(granite) == config_with(granite, **older)


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_memory_is_planned_for_all_matrices(options, tmp_path):
    model = random_hybrid(**options)
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "conv1d" not in name]
    assert read_config(save(model, tmp_path)).parameters == sum(each.numel() for each in matrices)


@pytest.mark.parametrize(
    "change",
    [
        {"layer_types": ["mamba", "sliding_attention", "mamba"]},
        {"position_embedding_type": "alibi"},
        {"time_step_limit": [0.0, 10.0]},
        {"mamba_d_head": 8},
        {"mamba_n_groups": 3},
        {"head_dim": 7},
        {"hidden_act": "gelu"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_code_would_get_wrong_is_refused_by_name(granite, change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        config_with(granite, **change)


@pytest.mark.parametrize(
    ("settings", "states"), [({}, 64), ({"memory": 16}, 31), ({"memory": 16, "kv_tokens": 2**17}, 17)]
)
def test_a_cpu_keeps_a_few_states_or_as_many_as_fit(settings, states, monkeypatch):
    """A state takes 75 MiB. Of 16 GiB the model leaves 3.3, and the KV of 2**17 tokens takes 2 of those."""
    monkeypatch.setattr("kvrelay.host.free_memory", lambda: 2**37)
    config = read_fields(SHAPES["granite-4-h-micro"])
    assert (
        choose_sizes(NodeSettings(device="cpu", **settings), config, ParallelConfig()).state_groups[0].pages == states
    )


def test_states_that_do_not_fit_are_refused_with_their_number_and_size(monkeypatch):
    monkeypatch.setattr("kvrelay.host.free_memory", lambda: 2**36)
    with pytest.raises(StartupError, match=r"the cache 72\.9, for --kv-tokens 8192 with --tail-pages 1000"):
        choose_sizes(
            NodeSettings(device="cpu", tail_pages=1000), read_fields(SHAPES["granite-4-h-micro"]), ParallelConfig()
        )


def test_heads_that_the_ranks_cannot_share_are_refused(granite):
    with pytest.raises(StartupError, match="2 Mamba heads in 1 groups cannot be split over 4 ranks"):
        config_with(granite, mamba_n_heads=2, mamba_d_head=64).sharded(Shard(0, 4))
