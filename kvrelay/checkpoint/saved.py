"""A model that has been found, and is ready to be loaded."""

from pathlib import Path
from typing import NamedTuple

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model, weight_files


class Saved(NamedTuple):
    folder: Path
    config: ModelConfig
    files: list[Path]  # of weights; with none, they are random


def find_saved(model: str, *, weights: bool = True) -> Saved:
    folder = find_model(model, weights=weights)
    return Saved(folder, read_config(folder), weight_files(folder) if weights else [])
