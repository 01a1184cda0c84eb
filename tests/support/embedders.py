"""Writes the files that sentence-transformers saves beside a model."""

import json

PROMPTED = {"prompts": {"query": "ask: ", "document": ""}, "default_prompt_name": "query"}


def write_embedder(folder, model=(), transformer=(), pooling=(), last="sentence_transformers.models.Normalize"):
    kinds = "sentence_transformers.models.Transformer", "sentence_transformers.models.Pooling", last
    files = {
        "modules.json": [{"type": kind, "path": "1_Pooling" if "Pooling" in kind else ""} for kind in kinds],
        "config_sentence_transformers.json": dict(model),
        "sentence_bert_config.json": dict(transformer),
        "1_Pooling/config.json": {"pooling_mode": "mean"} | dict(pooling),
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
