"""A model's `computation()` is in the identity of its stored KV pages. These are the digests of release 71d03c9."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import hf_hub_download

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.files import hash_files
from tests.support.config_fields import OWN, config_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": "640069d493786b9f",
    "granite": "d19fb34b7f0d877d",
    "mistral": "5b833005e39f0e6c",
    "qwen2": "17d7f1eb1479f3d0",
    "qwen3": "b59bbce970370989",
    "mixtral": "9ffa7988cc2d34d7",
    "granitemoe": "8786660b922673a4",
    "qwen3_moe": "b4a31ac1256b987d",
    "deepseek_v2": "f68db308ae3b0087",
    "deepseek_v3": "ce06620d7ed1f165",
    "kimi_k25": "ce06620d7ed1f165",
    "sarvam_mla": "71fc734d7f004edb",
    "youtu": "d8348bcb9242e6b8",
    "deepseek_v32": "f0b4faa377783d32",
    "glm_moe_dsa": "185b330505192c2d",
    "glm4_moe": "71e9eff62bbfef73",
    "glm4_moe_lite": "9b274e3ad0ef2dd2",
    "minimax_m2": "d577a64cf95b0b3e",
    "ministral3": "a0d5b6e195813030",
    "mistral4": "8f7d09db810a82c9",
    "mistral3": "5b833005e39f0e6c",
    "gemma2": "5db510567c8aed1b",
    "gemma3_text": "80ac7d279b54aaa5",
    "gemma3": "3fac83d648a0a13d",
    "gemma4_text": "f1c2d3230f8c4e4f",
    "gemma4_unified_text": "17b5275ee962f57c",
    "gemma4": "f1c2d3230f8c4e4f",
    "gemma4_unified": "17b5275ee962f57c",
    "gpt_oss": "4bcf03908a29409d",
    "granitemoehybrid": "c79215df31fdaa9a",
    "bamba": "6fa4bb6e9694e04c",
    "qwen3_5_text": "e096b86f1b943139",
    "qwen3_5_moe_text": "6744efe941dbd890",
    "qwen3_5": "e096b86f1b943139",
    "qwen3_5_moe": "6744efe941dbd890",
    "qwen3_vl": "b958db549588e10e",
    "qwen3_vl_moe": "ed2334fb3490df21",
    "qwen3_next": "473a6bde27589012",
    "nemotron_h": "eda48839fae785ba",
    "deepseek_v4": "38d6466339207b5a",
    "qwen4_text": "c6828743a371b195",
    "qwen4_moe_text": "c245ae51e9b9e124",
    "qwen4_exp_text": "f0b7ea48587889bd",
    "qwen4": "c6828743a371b195",
    "qwen4_moe": "c245ae51e9b9e124",
    "qwen4_exp": "f0b7ea48587889bd",
    "idefics3": "b38b83065e0b0454",
    "smolvlm": "da0b7b4915720199",
    "qwen2_audio": "bc7af6bd5b82adda",
}
BENCH_SHAPES = {
    "llama-8b": "577c30fb7c3eaee3",
    "qwen3-30b-a3b": "1a4e936d312e7573",
    "deepseek-v2-lite": "b6bc2795539b3da5",
    "granite-4-h-micro": "eb7e161621b4c2a1",
    "llama-8b-echo": "6caff113b7ca706d",
}
PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "95b5dc8ab8ae9d98",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "cd34df51c4075207",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "aeb18afea2ecb759",
}
RIGHT = [
    (
        "llama",
        {"rope_scaling": YARN, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        "f14a9430e92f22ac",
    ),
    ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 64}, "3f934c9816f01a8a"),
    ("llama", {"partial_rotary_factor": 0.5, "is_causal": True, "sliding_window": 256}, "640069d493786b9f"),
    (
        "qwen3",
        {"architectures": ["Qwen3Model"], "use_sliding_window": False, "attention_bias": True},
        "11768b58b60e80e2",
    ),
    ("qwen2", {"architectures": ["Qwen2ForSequenceClassification"], "pad_token_id": 7}, "741acdf7b1a708b0"),
    ("gemma3", {"text_config.rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "75afd207b25251f1"),
    ("bamba", {"attention_bias": True, "mlp_bias": True, "mamba_proj_bias": True}, "a1ce25c0e940dd80"),
]
WRONG = [
    ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 16}, "3f934c9816f01a8a"),
    ("llama", {"rope_scaling": LLAMA3}, "1ccaf568ab614d0d"),
    ("mistral", {"attention_bias": True}, "f36e4e77d54d6be0"),
    ("bamba", {"mamba_conv_bias": None}, "6fa4bb6e9694e04c"),
    ("qwen2_audio", {"audio_config.num_attention_heads": 8}, "bc7af6bd5b82adda"),
]


def digest_of(config):
    return hash_files([], msgspec.json.encode(config.computation()))


def test_a_model_that_was_computed_rightly_keeps_its_digest():
    assert {family: digest_of(read_fields(config_of(family))) for family in OWN} == FAMILIES
    assert {name: digest_of(read_fields(SHAPES[name])) for name in BENCH_SHAPES} == BENCH_SHAPES
    for family, changes, released in RIGHT:
        assert digest_of(read_fields(config_of(family, changes))) == released, changes


@pytest.mark.parametrize(("family", "changes", "released"), WRONG)
def test_a_model_that_was_computed_wrongly_has_another_digest(family, changes, released):
    assert digest_of(read_fields(config_of(family, changes))) != released


@pytest.mark.long
@pytest.mark.parametrize(("name", "released"), PUBLISHED.items())
def test_a_published_model_keeps_its_digest(name, released):
    assert digest_of(read_config(Path(hf_hub_download(name, "config.json")).parent)) == released


def test_our_own_families_are_read_without_torch_or_transformers():
    code = """
import json, sys
from kvrelay.checkpoint.families import read_fields
for fields in json.load(sys.stdin):
    read_fields(fields).computation()
print(*{"torch", "transformers"} & sys.modules.keys())
"""
    configs = json.dumps([config_of(family) for family in OWN])
    assert subprocess.check_output([sys.executable, "-c", code], input=configs, text=True).strip() == ""
