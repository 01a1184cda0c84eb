"""Records which model each namespace of pages in a folder belongs to, so that a flush can spare other models' pages.

A page's name is a hash that does not show its model. The record is an empty file, `models/FAMILY-MODEL`.
"""

import os
from collections.abc import Container
from pathlib import Path

_OWNER_RECORD_GLOB = "[0-9a-f]" * 16 + "-" + "[0-9a-f]" * 16


def record_owner(folder: Path, namespace: str, model: str) -> None:
    """Records which model a namespace of pages belongs to, so that a flush can spare other models' pages.

    A page's name is a hash that does not show its model. The record is an empty file, `models/NAMESPACE-MODEL`.
    """
    (folder / "models").mkdir(0o700, exist_ok=True)
    os.close(os.open(folder / "models" / f"{namespace}-{model}", os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))


def families_of_other_models(folder: Path, model: str) -> set[str]:
    return {record.name[:16] for record in (folder / "models").glob(_OWNER_RECORD_GLOB) if record.name[17:] != model}


def forget_owners(folder: Path, namespaces_in_use: Container[str]) -> None:
    """Removes the records of namespaces that have no page left, as each version of the weights makes a new one."""
    for record in (folder / "models").glob(_OWNER_RECORD_GLOB):
        if record.name[:16] not in namespaces_in_use:
            record.unlink(missing_ok=True)
