"""Normalizes a client's JSON schema for llguidance: translates other dialects, and closes open objects."""

import re
from collections.abc import Iterator
from typing import Any

from kvrelay.protocol.json_schemas import referenced, subschemas

_Schema = dict[str, Any]

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_CAMEL_CASE = (*_COUNTS, "anyOf", "oneOf", "allOf", "additionalProperties", "prefixItems", "propertyOrdering")
_ALIASES = {re.sub("([A-Z])", r"_\1", name).lower(): name for name in (*_CAMEL_CASE, "uniqueItems")}  # Gemini's SDK
_ALIASES |= {"x-nullable": "nullable", "divisibleBy": "multipleOf"}
_UNSUPPORTED = {"extends", "disallow", "requires", "maxDecimal", "minimumCanEqual", "maximumCanEqual"}
_COMBINERS = ("$ref", "allOf", "oneOf", "anyOf")
_EXACT_INTEGERS = 2**53  # llguidance holds numbers as doubles
_INTEGER_FORMATS = {
    f"{sign}int{bits}": (max(low, -_EXACT_INTEGERS), min(low + 2**bits - 1, _EXACT_INTEGERS))
    for bits in (8, 16, 32, 64)
    for sign, low in (("", -(2 ** (bits - 1))), ("u", 0))
}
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


def translate_dialects(schema: _Schema, is_strict: bool) -> None:
    """Rewrites the keywords of OpenAPI, Gemini and old JSON Schema drafts into draft 2020-12, in place.

    llguidance ignores keywords that it does not know, so each one that changes what is valid is translated. One without
    a translation is refused if `is_strict`, and otherwise ignored.
    """
    targets: dict[str, object] = {}
    for part in subschemas(schema):
        _rename(part)
        _translate_values(part)
        _translate_properties(part)
        if is_strict:
            _refuse_unsupported(part)
        if (target := referenced(schema, part.get("$ref"))) is not None:
            targets[part["$ref"]] = target
    for part in list(subschemas(schema)):
        if isinstance(part.get("required"), bool):
            del part["required"]
        if part.pop("nullable", False):
            _allow_null(part)
    _keep_references(schema, targets)


def drop_no_op_keywords(schema: dict[str, Any]) -> None:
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


def _rename(part: _Schema) -> None:
    part.pop("$schema", None)  # under an old draft, llguidance would ignore the newer keywords
    for alias in part.keys() & _ALIASES.keys():
        if (value := part.pop(alias)) is not None and part.setdefault(_ALIASES[alias], value) != value:
            raise ValueError(f"`{alias}` and `{_ALIASES[alias]}` are one keyword, and they differ")
    if str(part.get("ref")).startswith("#/"):
        part.setdefault("$ref", part.pop("ref"))
    if not isinstance(part.get("items"), list):  # it then has no effect, but llguidance would drop `prefixItems`
        part.pop("additionalItems", None)


def _translate_values(part: _Schema) -> None:
    if "type" in part:
        names = [name.lower() if isinstance(name, str) else name for name in _listed(part["type"])]
        part["type"] = names[0] if len(names) == 1 else names
        if "any" in names or "type_unspecified" in names:
            del part["type"]
    for keyword in part.keys() & _COUNTS:  # 2.0 is an integer to JSON Schema, and Gemini writes its counts as strings
        part[keyword] = _as_integer(part[keyword])
    if part.get("type") == "integer" and isinstance(part.get("enum"), list):
        part["enum"] = list(map(_as_integer, part["enum"]))
    if "integer" in _listed(part.get("type")) and (bounds := _INTEGER_FORMATS.get(str(part.get("format")))):
        for keyword, bound, tighter in zip(("minimum", "maximum"), bounds, (max, min), strict=True):
            if isinstance(given := part.get(keyword, bound), int | float):
                part[keyword] = tighter(given, bound)


def _translate_properties(part: _Schema) -> None:
    if not isinstance(properties := part.get("properties"), dict):
        return
    if isinstance(order := part.get("propertyOrdering"), list):
        part["properties"] = {name: properties[name] for name in map(str, order) if name in properties} | properties
    # Up to draft 3, a property itself says that it is required.
    marked = [name for name, inner in properties.items() if isinstance(inner, dict) and _is_required(inner)]
    if marked:
        listed = part["required"] if isinstance(part.get("required"), list) else []
        part["required"] = listed + marked


def _is_required(part: _Schema) -> bool:
    return part.get("required") is True or part.get("optional") is False


def _refuse_unsupported(part: _Schema) -> None:
    if keywords := part.keys() & _UNSUPPORTED:
        raise ValueError(f"the keyword `{min(keywords)}` is not supported")
    if not isinstance(part.get("nullable"), bool | None):
        raise ValueError("`nullable` must be true or false")
    if isinstance(part.get("items"), list) and "prefixItems" in part:
        raise ValueError("`items` cannot be a list beside `prefixItems`")
    for keyword in ("const", "enum"):
        if any(isinstance(value, int) and abs(value) > _EXACT_INTEGERS for value in _listed(part.get(keyword))):
            raise ValueError(f"`{keyword}` cannot have an integer beyond 2**53")


def _allow_null(part: _Schema) -> None:
    """Translates `nullable`. Keywords not changed here apply to one type only, and so allow null already."""
    if "const" in part:
        const = part.pop("const")
        part["enum"] = [const] if const in _listed(part.get("enum", [const])) else []
    for keyword, null in (("type", "null"), ("enum", None)):
        if keyword in part and null not in _listed(part[keyword]):
            part[keyword] = [*_listed(part[keyword]), null]
    if combined := {keyword: part.pop(keyword) for keyword in list(part) if keyword in _COMBINERS}:
        part["anyOf"] = [combined, {"type": "null"}]


def _keep_references(schema: _Schema, targets: dict[str, object]) -> None:
    """Repoints each `$ref` whose path led through a keyword that has moved to a copy of its target in `$defs`."""
    lost = (reference for reference, target in targets.items() if referenced(schema, reference) is not target)
    names = {reference: f"kvrelay-{at}" for at, reference in enumerate(lost)}
    if names and isinstance(definitions := schema.setdefault("$defs", {}), dict):
        definitions.update({name: targets[reference] for reference, name in names.items()})
        for part in subschemas(schema):
            if name := names.get(str(part.get("$ref"))):
                part["$ref"] = f"#/$defs/{name}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_integer(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if isinstance(value, str) and re.fullmatch("-?[0-9]{1,19}", value) else value


def _combines(part: dict[str, Any]) -> bool:
    sources = ("$ref" in part) + ("anyOf" in part) + bool(part.keys() & _SHAPE_KEYWORDS) + ("patternProperties" in part)
    return sources > 1 or "allOf" in part or "oneOf" in part
