"""Reads how a sentence-transformers folder makes one vector out of a text's hidden states."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from kvrelay.checkpoint.files import read_json

_OLD_PREFIX = "pooling_mode_"  # of one flag for each mode


class _Module(Struct):
    type: str
    path: str = ""


def read_modules(folder: Path) -> list[_Module]:
    listing = folder / "modules.json"
    return read_json(listing, list[_Module]) if listing.exists() else []


def pooling_config(folder: Path) -> dict[str, Any] | None:
    listed = [module.path for module in read_modules(folder) if module.type.rpartition(".")[2] == "Pooling"]
    path = folder / (listed or ["1_Pooling"])[-1] / "config.json"
    return read_json(path, dict[str, Any]) if listed or path.exists() else None


def read_pooling(folder: Path) -> str:
    """`lasttoken`, `mean`, or the names of whatever else the folder asks for."""
    kinds = {module.type.rpartition(".")[2] for module in read_modules(folder)}
    if others := kinds - {"Transformer", "Pooling", "Normalize"}:
        return " and ".join(sorted(others))
    if (saved := pooling_config(folder)) is None:
        return "lasttoken"
    flagged = [
        name.removeprefix(_OLD_PREFIX) for name, is_on in saved.items() if name.startswith(_OLD_PREFIX) and is_on
    ]
    modes = saved.get("pooling_mode") or flagged or "mean"
    return (" and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)).replace("mean_tokens", "mean")
