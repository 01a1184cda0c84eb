"""What cannot run exactly on the model code of `transformers` is refused at start."""

import pytest

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.saved_model import find_and_validate
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.settings import NodeSettings
from tests.support.engine import load
from tests.support.families import random_generic
from tests.support.models import change_config, save


def test_longrope_is_served_up_to_its_original_context(tmp_path):
    with pytest.raises(StartupError, match="--max-model-len 257 exceeds the model's 256"):
        load(save(random_generic("phi3"), tmp_path), max_model_len=257)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "a checkpoint's code is not run"),
        ({"model_type": "t5"}, "'t5' is no decoder"),
        ({"model_type": "bart"}, "is_encoder_decoder"),
        ({"model_type": "mamba"}, "has no `num_attention_heads`"),
        ({"model_type": "llama4_text", "attn_temperature_tuning": False}, "chunked_attention"),
        ({"model_type": "falcon", "alibi": True}, "alibi"),
        ({"model_type": "minicpm3"}, "kv_lora_rank"),
        ({"model_type": "olmo2", "quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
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
        ("gpt_oss", {"num_local_experts": 4}, "attention sinks"),
        ("diffllama", {}, "attends more than once"),
        ("bert", {"num_key_value_heads": 4}, "layer 0 attends to later tokens, as an encoder does"),
        ("olmo2", {"sliding_window": 1000}, "layer 0 does not see exactly the last 1000 tokens"),
        ("gpt_neox", {"num_key_value_heads": 2}, "have the heads and sizes"),
        # It counts positions from its padding token, which only trying it shows.
        ("roberta", {"num_key_value_heads": 4, "is_decoder": True}, r"outputs are [\d.]+% off"),
    ],
)
def test_a_model_that_cannot_run_exactly_is_refused_with_the_reason(family, options, complaint, tmp_path):
    with pytest.raises(StartupError, match=f"{family} cannot be served: .*{complaint}"):
        load(save(random_generic(family, **options), tmp_path), dtype="bfloat16")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"num_hidden_layers": 3}, "lack model.layers.2"), ({"intermediate_size": 128}, r"down_proj.*\(64, 96\)")],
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


def test_settings_that_need_our_own_model_code_are_refused_by_name(tmp_path):
    save(random_generic("cohere2"), tmp_path)
    for name, value in {"quantization": "fp8", "kv_dtype": "fp8", "max_loras": 2, "lora": ["it=./it"]}.items():
        with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} does not work with cohere2"):
            find_and_validate(NodeSettings(model=str(tmp_path), **{name: value}))
    with pytest.raises(StartupError, match="tensor parallelism does not work with cohere2"):
        read_config(tmp_path).sharded(Shard(0, 2))
