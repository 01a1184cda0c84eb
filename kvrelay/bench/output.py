"""Shows results as tables and plots, and checks beforehand that their files can be written."""

import importlib
import os
from pathlib import Path

from kvrelay.bench import tables
from kvrelay.bench.results import Results
from kvrelay.bench.settings import OutputSettings
from kvrelay.protocol.errors import StartupError


def check(output: OutputSettings) -> None:
    """Fails before the run if its results could not be written afterwards."""
    for path in filter(None, (output.json, output.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise StartupError(f"cannot write {path}: name a file in a folder that exists and may be written")
    if output.plot:
        if output.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise StartupError(f"--plot takes a .png, .svg or .pdf file, not {output.plot}")
        try:
            importlib.import_module("matplotlib")
        except ImportError as error:
            raise StartupError(f"--plot needs `pip install 'kvrelay[plot]'`: {error}") from error


def show(runs: dict[str, Results], plot: Path | None) -> None:
    tables.show(runs)
    if plot:
        from kvrelay.bench.plots import draw  # matplotlib is optional

        draw(runs, plot)
