"""What cannot run exactly on the model code of `transformers` is refused at start."""

import pytest

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.families import read_fields
from kvrelay.checkpoint.saved_model import find_and_validate
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.settings import NodeSettings
from tests.support.engine import load, load_rank
from tests.support.families import random_generic
from tests.support.models import change_config, save


def test_longrope_is_served_up_to_its_original_context(tmp_path):
    with pytest.raises(StartupError, match="--max-model-len 257 exceeds the model's 256"):
        load(save(random_generic("phi3"), tmp_path), max_model_len=257)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "code is not run; upgrade"),
        ({"model_type": "t5"}, "'t5' is no decoder"),
        ({"model_type": "bart"}, "is_encoder_decoder"),
        ({"model_type": "mamba"}, "has no `num_attention_heads`.*needs a built-in family"),
        ({"model_type": "llama4_text", "attn_temperature_tuning": False}, "chunked_attention; it needs a built-in"),
        ({"model_type": "falcon", "alibi": True}, "alibi.*needs a built-in family"),
        ({"model_type": "minicpm3", "index_topk": 2048}, "index_topk"),
        ({"model_type": "paligemma"}, "use_bidirectional_attention"),
        ({"model_type": "olmo2", "quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        ({"model_type": "olmo2", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
    ],
)
def test_a_config_that_cannot_run_exactly_is_refused_by_name(fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_fields(fields)


@pytest.mark.parametrize(
    ("family", "options", "complaint"),
    [
        ("xglm", {"ffn_dim": 32}, "does not use the attention interface"),
        ("diffllama", {}, "attends more than once"),
        ("bert", {"num_key_value_heads": 4}, "layer 0 attends to later tokens, as an encoder does"),
        ("olmo2", {"sliding_window": 1000}, "layer 0 does not see exactly the last 1000 tokens"),
        ("gpt_neox", {"num_key_value_heads": 2}, "have the heads and sizes"),
        # It counts positions from its padding token, which only trying it shows.
        ("roberta", {"num_key_value_heads": 4, "is_decoder": True}, r"outputs are [\d.]+% off"),
    ],
)
def test_a_model_that_cannot_run_exactly_is_refused_with_the_reason(family, options, complaint, tmp_path):
    with pytest.raises(StartupError, match=f"{family} cannot be served: .*{complaint}.*needs a built-in family"):
        load(save(random_generic(family, **options), tmp_path), dtype="bfloat16")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"num_hidden_layers": 3}, "lack model.layers.2"), ({"intermediate_size": 128}, r"gate_proj.*\(96, 64\)")],
)
def test_weights_that_do_not_fit_the_config_are_named(change, complaint, tmp_path):
    change_config(save(random_generic("olmo2"), tmp_path), **change)
    with pytest.raises(CheckpointError, match=complaint):
        load(tmp_path)


def test_a_torn_weight_file_is_named(tmp_path):
    file = save(random_generic("olmo2"), tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"cannot read .*model\.safetensors"):
        load(tmp_path)


def test_an_fp8_kv_cache_is_refused_by_name(tmp_path):
    save(random_generic("cohere2"), tmp_path)
    with pytest.raises(StartupError, match="--kv-dtype does not work with cohere2"):
        find_and_validate(NodeSettings(model=str(tmp_path), kv_dtype="fp8"))


@pytest.mark.parametrize(
    ("family", "options", "settings", "complaint"),
    [
        ("gpt2", {}, {"quantization": "fp8"}, "only with --quantization none: .*no plain `torch.nn.Linear`"),
        ("gpt2", {}, {"shard": Shard(0, 2)}, "only with --tp 1"),
        ("gpt2", {}, {"max_loras": 1}, "only without --lora"),
        ("olmoe", {"hidden_act": "relu"}, {"shard": Shard(0, 2)}, "--tp 1: .*do not fit model.layers.0.mlp.experts"),
    ],
)
def test_a_setting_that_would_miss_most_weights_is_refused(family, options, settings, complaint, tmp_path):
    with pytest.raises(StartupError, match=complaint):
        load_rank(save(random_generic(family, **options), tmp_path), **settings)
