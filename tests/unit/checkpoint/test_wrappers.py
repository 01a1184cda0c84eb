"""The config of the text model inside a multimodal wrapper."""

import json

import pytest

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.families import llama, read_fields
from kvrelay.checkpoint.files import read_eos_ids
from kvrelay.checkpoint.wrappers import text_model_reader

TEXT = SHAPES["llama-8b"]
FP8 = {"quantization_config": {"quant_method": "fp8"}}
read = text_model_reader({name: llama.READERS[name] for name in ("llama", "qwen3")})


@pytest.mark.parametrize("change", [FP8, {"tie_word_embeddings": True}, {"dtype": "float16"}], ids=str)
def test_a_field_of_the_whole_model_counts_in_either_place(change):
    changed = read_fields(TEXT | change)
    assert changed != read_fields(TEXT)
    assert read({"text_config": TEXT} | change) == changed
    assert read({"text_config": TEXT | change} | dict.fromkeys(change)) == changed


def test_the_wrapper_decides_on_the_head():
    text = TEXT | {"architectures": ["LlamaModel"], "tie_word_embeddings": True, "model_type": None}
    assert read({"text_config": text, "tie_word_embeddings": False}) == read_fields(TEXT)


@pytest.mark.parametrize(
    ("text", "name"), [(None, "text_config"), ({"model_type": "gpt2"}, "gpt2"), ({"is_causal": False}, "is_causal")]
)
def test_a_text_model_that_is_not_supported_is_refused_by_name(text, name):
    with pytest.raises(ValueError, match=name):
        read({"text_config": text and TEXT | text})


@pytest.mark.parametrize(("outer", "ids"), [(None, {2, 3}), (0, {0})])
def test_the_text_model_has_the_eos_ids_that_the_wrapper_lacks(outer, ids, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": outer, "text_config": {"eos_token_id": [2, 3]}}))
    assert read_eos_ids(tmp_path) == ids
