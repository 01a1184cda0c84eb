"""Walks a JSON schema, to narrow and to measure it."""

from collections.abc import Iterator
from typing import Any

from kvrelay.protocol.json_schemas import subschemas

_SHAPES = {"properties", "required", "additionalProperties", "items", "prefixItems", "minProperties", "const", "enum"}
_FURTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
_IDLE: dict[str, list[object]] = {
    "uniqueItems": [False],
    "propertyNames": [{"type": "string"}],
    "format": ["binary", "password", "path", "enum"],
}


def drop_idle_keywords(schema: dict[str, Any]) -> None:
    """Pydantic, Zod and Gemini write these. They rule nothing out, but llguidance would refuse them."""
    for part in subschemas(schema):
        for keyword, values in _IDLE.items():
            if part.get(keyword) in values:
                del part[keyword]


def close_objects(schema: dict[str, Any]) -> None:
    """An object that lists its properties gets no others, unless its schema speaks of others.

    That is still valid, and a model would invent keys until its tokens run out. Where schemas are combined, closing
    one could shut out the other's keys, so then nothing is changed.
    """
    parts = list(subschemas(schema))
    if any(map(_combines, parts)):
        return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if listed and isinstance(listed, dict) and isinstance(required, list) and not part.keys() & _FURTHER_KEYS:
            part["additionalProperties"] = not all(str(name) in listed for name in required)


def reference_depths(value: object, depth: int = 1) -> Iterator[tuple[str, int]]:
    if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
        yield target, depth
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from reference_depths(inner, depth + 1)


def _combines(part: dict[str, Any]) -> bool:
    sources = ("$ref" in part) + ("anyOf" in part) + bool(part.keys() & _SHAPES) + ("patternProperties" in part)
    return sources > 1 or "allOf" in part or "oneOf" in part
