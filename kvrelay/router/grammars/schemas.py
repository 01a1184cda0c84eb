"""Walks a JSON schema, to narrow and to measure it."""

from collections.abc import Iterator
from typing import Any

from kvrelay.protocol.json_schemas import subschemas

_SHAPE_KEYWORDS = {
    "properties",
    "required",
    "additionalProperties",
    "items",
    "prefixItems",
    "minProperties",
    "const",
    "enum",
}
_EXTRA_PROPERTY_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
_NO_OP_VALUES: dict[str, list[object]] = {
    "uniqueItems": [False],
    "propertyNames": [{"type": "string"}],
    "format": ["binary", "password", "path", "enum"],
}


def drop_idle_keywords(schema: dict[str, Any]) -> None:
    """Removes keywords from Pydantic, Zod and Gemini that rule nothing out, but that llguidance would refuse."""
    for part in subschemas(schema):
        for keyword, values in _NO_OP_VALUES.items():
            if part.get(keyword) in values:
                del part[keyword]


def close_objects(schema: dict[str, Any]) -> None:
    """Forbids additional properties in an object that lists its properties, unless its schema mentions others.

    The output is still valid, and otherwise a model would invent keys until its tokens run out. Where schemas are
    combined, closing one could exclude another's keys, so then nothing is changed.
    """
    parts = list(subschemas(schema))
    if any(map(_combines, parts)):
        return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if (
            listed
            and isinstance(listed, dict)
            and isinstance(required, list)
            and not part.keys() & _EXTRA_PROPERTY_KEYWORDS
        ):
            part["additionalProperties"] = not all(str(name) in listed for name in required)


def reference_depths(value: object, depth: int = 1) -> Iterator[tuple[str, int]]:
    """Each `$ref` in a schema, with the depth at which it is nested."""
    if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
        yield target, depth
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from reference_depths(inner, depth + 1)


def _combines(part: dict[str, Any]) -> bool:
    sources = ("$ref" in part) + ("anyOf" in part) + bool(part.keys() & _SHAPE_KEYWORDS) + ("patternProperties" in part)
    return sources > 1 or "allOf" in part or "oneOf" in part
