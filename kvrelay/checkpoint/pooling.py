"""Reads how a sentence-transformers folder makes one vector out of a text's hidden states."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from kvrelay.checkpoint.files import read_json

_OLD_PREFIX = "pooling_mode_"  # of one flag for each mode


class _Module(Struct):
    type: str
    path: str = ""


def read_pooling(folder: Path) -> str:
    """`lasttoken`, `mean`, or the names of whatever else the folder asks for."""
    listing = folder / "modules.json"
    modules = read_json(listing, list[_Module]) if listing.exists() else []
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        return " and ".join(sorted(others))
    path = folder / paths.get("Pooling", "1_Pooling") / "config.json"
    if "Pooling" not in paths and not path.exists():
        return "lasttoken"
    saved = read_json(path, dict[str, Any])
    flagged = [
        name.removeprefix(_OLD_PREFIX) for name, is_on in saved.items() if name.startswith(_OLD_PREFIX) and is_on
    ]
    modes = saved.get("pooling_mode") or flagged or "mean"
    return (" and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)).replace("mean_tokens", "mean")
