"""Identifies the model in a folder, so that a router can tell its own nodes from those of another model."""

from pathlib import Path

import msgspec

from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import digest
from kvrelay.protocol.directory import ModelId


def identify(folder: Path) -> ModelId:
    """Identifies the model in a folder, so that a router can tell its own nodes from those of another model."""
    config = read_config(folder)
    return ModelId(
        model_type=config.model_type,
        computation=digest([], msgspec.json.encode(config.computation())),
        config_file=digest([folder / "config.json"]),
    )
