import json
import os

import pytest

from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model, hash_files, read_eos_ids, weight_files
from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.protocol.errors import CheckpointError
from tests.support.models import random_model

MINIMAL = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def read(tmp_path):
    def read(encoding="utf-8", **fields):
        (tmp_path / "config.json").write_text(json.dumps(MINIMAL | fields, indent=2), encoding, newline="\r\n")
        return read_config(tmp_path)

    return read


def test_old_and_new_spellings_mean_the_same(read):
    old = read(torch_dtype="float16", rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2}, head_dim=None)
    new = read(dtype="float16", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    assert old == new
    assert (new.rope, new.head_dim, new.num_key_value_heads) == (RopeConfig(5e5, "linear", 2.0), 16, 4)


def test_an_infinity_may_be_written_as_python_does(read):
    assert read(time_step_limit=[0.0, float("inf")]) == read()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "bamba", "gemma2"])
def test_the_fields_of_other_families_are_ignored_as_transformers_ignores_them(read, family):
    """A config that was converted from another family's often keeps some."""
    stray = {"embedding_multiplier": 12, "attention_multiplier": 0.5, "residual_multiplier": 0.2, "logits_scaling": 8}
    stray |= {"activation": "swiglu", "experts": 8, "max_window_layers": None}
    stray |= {} if family == "gemma2" else {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    assert read(model_type=family, **stray) == read(model_type=family)


def test_a_byte_order_mark_changes_nothing(read):
    assert read("utf-8-sig") == read()


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"model_type": "mistral"}, ("window", "window")),
        ({"model_type": "mistral", "sliding_window": None}, ()),
        ({"model_type": "mistral", "sliding_window": 8192}, ()),
        ({"model_type": "qwen2", "use_sliding_window": False, "max_window_layers": 1}, ()),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, ("full", "window")),
        ({"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]}, ("window", "full")),
    ],
)
def test_only_a_window_that_can_slide_counts(read, fields, kinds):
    assert read(**fields).layer_kinds == kinds


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"model_type": "homemade"}, "'homemade' is no decoder"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_hidden_layers": 2.0}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_what_the_model_code_would_get_wrong_is_refused_by_name(read, fields, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        read(**fields)


def test_the_generation_config_has_the_last_word_on_eos(read, tmp_path):
    read(eos_token_id=2)
    assert read_eos_ids(tmp_path) == {2}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert read_eos_ids(tmp_path) == {5, 6}


def test_missing_files_are_named(tmp_path):
    for call, complaint in [
        (lambda: find_model(str(tmp_path / "absent"), weights=True), "absent' is not a folder"),
        (lambda: read_config(tmp_path), r"cannot read .*config\.json"),
        (lambda: weight_files(tmp_path), r"no model\.safetensors"),
    ]:
        with pytest.raises(CheckpointError, match=complaint):
            call()


def test_one_changed_byte_changes_the_digest(tmp_path):
    file = tmp_path / "weights"
    file.write_bytes(bytes(10**6))
    before = hash_files([file])
    file.write_bytes(bytes(654_321) + b"\1" + bytes(10**6 - 654_322))
    assert hash_files([file]) != before


def test_other_weights_of_the_same_size_and_time_have_another_digest(read, tmp_path):
    def digest_after_copying(content):
        (copy := tmp_path / "copy").write_bytes(content)
        os.utime(copy, (0, 0))
        copy.replace(tmp_path / "model.safetensors")
        return find_checkpoint(str(tmp_path)).digest()

    read()
    assert digest_after_copying(b"old") != digest_after_copying(b"new")


def test_what_an_earlier_save_has_left_behind_is_not_read(tmp_path, caplog):
    model = random_model()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert weight_files(tmp_path) == [tmp_path / "model.safetensors"]

    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert weight_files(tmp_path) == sorted(tmp_path.glob("model-*"))
    assert "and not model.safetensors" in caplog.text
