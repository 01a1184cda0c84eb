"""The files of a sentence-transformers folder that change an embedding are applied, or named as unsupported."""

import json

import pytest

from kvrelay.checkpoint.sentence_transformers import EmbedderConfig, read_embedder_config, read_pooling
from kvrelay.protocol.errors import CheckpointError
from tests.support.embedders import PROMPTED, write_embedder


@pytest.mark.parametrize(
    ("modules", "config", "expected"),
    [
        ([], None, "lasttoken"),
        (["Transformer", "Pooling"], {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, "lasttoken"),
        (["Transformer", "Pooling", "Normalize"], {"pooling_mode": "mean"}, "mean"),
        (["Pooling"], {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, "mean and cls_token"),
        (["Pooling"], {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (["Transformer", "Pooling", "Dense"], {"pooling_mode": "mean"}, "Dense"),
    ],
)
def test_pooling_is_read_in_both_spellings_and_all_else_is_named(tmp_path, modules, config, expected):
    if config:
        listing = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in modules]
        (tmp_path / "modules.json").write_text(json.dumps(listing))
        (tmp_path / "Pooling").mkdir()
        (tmp_path / "Pooling/config.json").write_text(json.dumps(config))
    assert read_pooling(tmp_path) == expected


def test_the_default_prompt_and_the_limits_are_read(tmp_path):
    inert = {"max_seq_length": 512, "do_lower_case": False, "tokenizer_args": {"padding_side": "left"}}
    write_embedder(tmp_path, model=PROMPTED | {"truncate_dim": 16, "similarity_fn_name": "dot"}, transformer=inert)
    assert read_embedder_config(tmp_path) == EmbedderConfig("ask: ", 16, 512, None)
    (tmp_path / "modules.json").unlink()
    assert read_embedder_config(tmp_path) == EmbedderConfig()


def test_a_prompt_that_is_not_the_default_is_not_used_and_the_tokenizer_may_have_the_limit(tmp_path):
    write_embedder(tmp_path, model=PROMPTED | {"default_prompt_name": None}, pooling={"include_prompt": False})
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 64}')
    assert read_embedder_config(tmp_path) == EmbedderConfig(max_tokens=64)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"transformer": {"do_lower_case": True}}, "`do_lower_case`"),
        ({"transformer": {"config_args": {"is_causal": False}}}, "`config_args`"),
        ({"transformer": {"processor_kwargs": {"add_eos_token": True}}}, "`processor_kwargs`"),
        ({"transformer": {"transformer_task": "text-generation"}}, "`transformer_task`"),
        ({"transformer": {"modality_config": {"text": {}, "message": {}}}}, "`modality_config`"),
        ({"model": PROMPTED, "pooling": {"include_prompt": False}}, "`include_prompt`"),
        ({"model": {"similarity_fn_name": "dot"}, "last": "sentence_transformers.models.Pooling"}, "Normalize"),
        ({"last": "custom.Normalize"}, "custom.Normalize"),
    ],
)
def test_what_would_give_other_embeddings_is_named(files, name, tmp_path):
    assert name in read_embedder_config(write_embedder(tmp_path, **files)).unsupported


def test_a_default_prompt_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="`default_prompt_name`"):
        read_embedder_config(write_embedder(tmp_path, model={"default_prompt_name": "other"}))
