"""Confines the paths in admin commands to the folder or the URL that a node's flag allows."""

import os
import re
from pathlib import Path

from kvrelay.checkpoint.files import is_url
from kvrelay.protocol.errors import CheckpointError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_PLAIN_PATH = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*/?", re.ASCII)


def resolve_within(path: str, root: str | None, flag: str) -> Path:
    """Resolves `path`. With `root`, the path must lie within that, and may be relative to it."""
    try:
        base = Path(root or "").expanduser().resolve()
        resolved = (base / Path(path).expanduser()).resolve()
    except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL, and a loop of links
        raise CheckpointError(f"it is not a folder: {error}") from error
    if root and not resolved.is_relative_to(base):
        raise CheckpointError(f"it is not within the node's {flag}")
    return resolved


def allowed_destination(path: str, root: str | None, flag: str, is_local: bool) -> str:
    """The folder or URL to write to. Without `root`, only an operator on this host may name one."""
    if not (root or is_local):
        raise CheckpointError(f"a folder or a URL needs nodes that have {flag}")
    if root and is_url(root):
        if not _PLAIN_PATH.fullmatch(rest := path.removeprefix(base := f"{root.rstrip('/')}/")):
            raise CheckpointError(f"it is not within the node's {flag}")
        return base + rest
    if root and is_url(path):
        raise CheckpointError(f"it is not within the node's {flag}")
    return path if is_url(path) else str(resolve_within(path, root, flag))


def allowed_source(path: str, root: str | None, flag: str, is_local: bool) -> str:
    """Where to read from: what `allowed_destination` allows, or a name on the hub, which needs no `root`."""
    if not (HUB_NAME.fullmatch(path) and not os.path.exists(path)):
        return allowed_destination(path, root, flag, is_local)
    inside = allowed_destination(path, root, flag, is_local) if root else None
    return inside if inside and (is_url(inside) or os.path.isdir(inside)) else path
