import json

import pytest

from kvrelay.checkpoint.pooling import read_pooling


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
