"""Traversal of a JSON schema: its subschemas, and the targets of its `$ref`s."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
SCHEMA_HOLDERS = ("items", "prefixItems", "additionalItems", "anyOf", "allOf", "oneOf", "additionalProperties")


def subschemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each subschema once, also those behind a `$ref`.

    The caller may change one before its children are seen.
    """
    pending: list[object] = [root]
    seen: dict[int, object] = {}  # it keeps them alive, so that no id is used twice
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and id(part) not in seen:
            seen[id(part)] = part
            yield part
            pending.append(referenced(root, part.get("$ref")))
            pending += [list(part[key].values()) for key in SCHEMA_MAPS if isinstance(part.get(key), dict)]
            pending += [part[key] for key in SCHEMA_HOLDERS if key in part]


def referenced(root: dict[str, Any], reference: object) -> object:
    """What a `$ref` of the form `#/a/b` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target
