"""Reads the keywords of a subschema, in any draft or dialect, into constraints, and resolves its `$ref`."""

import re
from collections.abc import Iterator
from decimal import Decimal
from math import inf
from sys import float_info
from typing import Any, Literal
from urllib.parse import urldefrag, urljoin

from msgspec import Struct

from kvrelay.protocol.json_schemas import referenced
from kvrelay.router.grammar.json_schema import patterns
from kvrelay.router.grammar.json_schema.constraints import (
    ALL_TYPES,
    ANYTHING,
    NUMBERS,
    Constraints,
    Items,
    KeywordError,
    Members,
    Schema,
    Source,
    as_scalar,
)
from kvrelay.router.grammar.json_schema.time_limit import check_time

EXACT_INTEGERS = 2**53  # llguidance holds numbers as doubles

_TYPES = {name: frozenset({name}) for name in ALL_TYPES - {"fraction"}}
_TYPES |= {"number": NUMBERS, "any": ALL_TYPES, "type_unspecified": ALL_TYPES}
_PLAIN_TYPES = ("string", "integer", "number", "boolean", "null")
_INTEGER_FORMATS = {
    f"{sign}int{bits}": (max(low, -EXACT_INTEGERS), min(low + 2**bits - 1, EXACT_INTEGERS))
    for bits in (8, 16, 32, 64)
    for sign, low in (("", -(2 ** (bits - 1))), ("u", 0))
}
_MAX_CONTAINED = 64
_MAX_URI_CHARACTERS = 2048
_MAX_COUNT = 2**31 - 1  # no answer is that long


def _snake_case(name: str) -> str:
    return re.sub("([A-Z])", r"_\1", name).lower()


_COUNTS = {end + of: _snake_case(end + of) for end in ("min", "max") for of in ("Length", "Items", "Properties")}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_GROWING_KEYWORDS = {"format", "exclusiveMinimum", "exclusiveMaximum"}
_SCALAR_KEYWORDS = {"type", "format", "minLength", "maxLength", *_BOUNDS}
_OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "required", "propertyNames"}
_ARRAY_KEYWORDS = {"items", "prefixItems", "additionalItems", "uniqueItems", "contains"}
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
_LISTING = {"$ref", "allOf", "anyOf", "oneOf"}  # their properties keep their place in the order
_COMBINERS = {*_LISTING, "not", "if", "unevaluatedProperties", *_DEPENDENCIES}
_UNSUPPORTED = {"extends", "disallow", "requires", "maxDecimal", "minimumCanEqual", "maximumCanEqual"}
_UNSUPPORTED |= {"maxContains", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}
_CAMEL_CASE = (*_COUNTS, "anyOf", "oneOf", "allOf", "additionalProperties", "prefixItems", "propertyOrdering")
_ALIASES = {_snake_case(name): name for name in (*_CAMEL_CASE, "uniqueItems")}  # Gemini's SDK
_ALIASES |= {"x-nullable": "nullable", "divisibleBy": "multipleOf", "ref": "$ref"}
_KEYWORDS = frozenset({"type", "enum", "const", "pattern", "format", "nullable"}).union(
    _COUNTS, _BOUNDS, _OBJECT_KEYWORDS, _ARRAY_KEYWORDS, _COMBINERS, _UNSUPPORTED, _ALIASES
)
# The keywords that a validator ignores, by draft.
_SINCE_2019 = {"prefixItems", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "minContains"}
_IGNORED = {2020: {"dependencies"}, 2019: {"dependencies", "prefixItems"}, 7: _SINCE_2019, 6: _SINCE_2019 | {"if"}}
_IGNORED[4] = _IGNORED[6] | {"const", "contains", "propertyNames"}
_IGNORED[3] = _IGNORED[4] | {"allOf", "anyOf", "oneOf", "not", "multipleOf", "minProperties", "maxProperties"}


class Combination(Struct):
    """Subschemas that apply to the same value, of which all, any, exactly one or none must hold."""

    kind: Literal["all", "any", "one", "none"]
    schemas: list[Schema]
    source: Source
    is_first: bool = False  # whether its properties come before those of the subschema that has it


class Subschema(Struct):
    own: Constraints | None  # None if no value meets them
    combinations: list[Combination] = []
    is_nullable: bool = False
    unevaluated: Schema | None = None
    is_approximate: bool = False  # a keyword was skipped


class _ConstantObject(dict[str, Any]):
    """The schema that stands for an object in `const` or `enum`."""


class SchemaReader:
    """Reads the subschemas of one schema, each once and only when it is needed. They are known by identity."""

    def __init__(self, root: dict[str, Any], is_strict: bool, may_have_ids: bool) -> None:
        self.root, self._is_strict, self._may_have_ids = root, is_strict, may_have_ids
        found = re.search("draft-0([3467])|draft/(2019)", str(root.get("$schema")))
        self._draft = int(found[1] or found[2]) if found else 2020
        self._read: dict[tuple[int, bool], tuple[Subschema, Schema]] = {}  # keeps each alive, so no id is used twice
        self._targets: dict[int, tuple[Schema, Schema]] = {}  # likewise
        self._shared: dict[str, Schema] = {}
        self._origins: dict[int, Source] = {}
        self._bases: dict[int, str] = {}
        self._by_uri: dict[str, dict[str, Any]] = {}

    def read(self, schema: Schema, is_wide: bool = False) -> Subschema:
        """The subschema's meaning. Where validators differ, it allows what all allow, or if `is_wide` what any does.

        The narrow reading says what may be generated. The wide reading is for a subschema that a value must not match.
        """
        if isinstance(schema, bool):
            return Subschema(ANYTHING if schema else None)
        if (known := self._read.get((id(schema), is_wide))) is None:
            check_time()
            known = self._read[id(schema), is_wide] = self._read_keywords(schema, is_wide), schema
        return known[0]

    def plain_type(self, schema: Schema) -> str | None:
        """The scalar type of a subschema that says nothing else. Most do, and need no further work."""
        if isinstance(schema, dict) and schema.get("type") in _PLAIN_TYPES and len(_KEYWORDS.intersection(schema)) == 1:
            return str(schema["type"])
        return None

    def canonical(self, schema: Schema) -> Schema:
        """The subschema at the end of a chain of bare `$ref`s, or True for one that has only annotations.

        Formats and exclusive bounds grow in translation, so equal subschemas with those become one.
        """
        seen = set()
        while isinstance(schema, dict) and id(schema) not in seen:
            if not (keywords := _KEYWORDS.intersection(schema)):
                return True
            if keywords <= _SCALAR_KEYWORDS and not keywords.isdisjoint(_GROWING_KEYWORDS):
                return self._shared.setdefault(repr([(each, schema[each]) for each in sorted(keywords)]), schema)
            if keywords != {"$ref"} or (target := self.target(schema, schema["$ref"])) is None:
                break
            seen.add(id(schema))
            schema = target
        return schema

    def origin(self, source: Source) -> Source:
        """The client's keyword, if the source is a `not` that stands for the other case of an `if`."""
        return self._origins.get(id(source.schema), source)

    def place(self, schema: dict[str, Any]) -> str | None:
        """The JSON pointer of a subschema, or None for one that the translation made."""
        return next((pointer for pointer, part, _ in self._walk() if part is schema), None)

    def _walk(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Each object in the schema, with its JSON pointer and its base URI."""
        pending: list[tuple[str, Any, str]] = [("#", self.root, "")]
        while pending:
            pointer, part, base = pending.pop()
            if isinstance(part, dict):
                if isinstance(name := self._id(part), str) and not name.startswith("#"):
                    check_time()
                    base = urldefrag(urljoin(base, name)).url
                    if len(base) > _MAX_URI_CHARACTERS:
                        raise ValueError(f"an `$id` has over {_MAX_URI_CHARACTERS} characters")
                yield pointer, part, base
            for key, inner in part.items() if isinstance(part, dict) else enumerate(part):
                if isinstance(inner, dict | list):
                    pending.append((f"{pointer}/{key}"[-200:], inner, base))

    def _id(self, part: dict[str, Any]) -> object:
        if self._draft <= 7 and "$ref" in part and part is not self.root:
            return None
        return part.get("id", part.get("$id")) if self._draft <= 4 else part.get("$id")

    def target(self, schema: dict[str, Any], reference: object) -> Schema | None:
        """What a `$ref` points to within the schema. Nothing is ever fetched."""
        if known := self._targets.get(id(schema)):
            return known[0]
        if not isinstance(reference, str):
            return None
        if not self._bases and (self._may_have_ids or reference.partition("/")[0] != "#"):
            for _, part, base in self._walk():
                self._bases[id(part)] = base
                self._by_uri.setdefault(base, part)
                for anchor in (part.get("$anchor"), str(self._id(part)).partition("#")[2]):
                    if anchor:
                        self._by_uri.setdefault(f"{base}#{anchor}", part)
        address, _, fragment = reference.partition("#")
        uri = urljoin(self._bases.get(id(schema), ""), address) if address else self._bases.get(id(schema), "")
        if fragment and not fragment.startswith("/"):
            target: object = self._by_uri.get(f"{uri}#{fragment}")
        else:
            target = referenced(self._by_uri[uri], f"#{fragment}") if uri in self._by_uri else None
        if target is None:
            target = referenced(self.root, reference)
        if not isinstance(target, dict | bool):
            return None
        self._targets[id(schema)] = target, schema
        return target

    def _read_keywords(self, schema: dict[str, Any], is_wide: bool) -> Subschema:
        given = self.with_standard_names(schema)
        if is_wide and self._draft <= 7 and "$ref" in given:
            given = {"$ref": given["$ref"], "nullable": given.get("nullable")}
        elif is_wide:
            given = {key: value for key, value in given.items() if key not in _IGNORED[self._draft]}
        own = Constraints()
        result = Subschema(own)
        for keyword, value in given.items():
            if keyword not in _KEYWORDS:
                continue
            source = Source(schema, keyword)
            try:
                if keyword in _COMBINERS:
                    for each in self._combinations(source, value, given, result):
                        each.is_first = keyword in _LISTING and not own.members
                        result.combinations.append(each)
                elif keyword in _OBJECT_KEYWORDS:
                    self._read_object_keyword(source, value, given, own, is_wide)
                elif keyword in _ARRAY_KEYWORDS:
                    self._read_array_keyword(source, value, given, own, result, is_wide)
                elif keyword in _BOUNDS:
                    _read_bound(source, value, given, own)
                else:
                    _read_value_keyword(source, value, given, own, result, is_wide)
            except ValueError as error:
                if self._is_strict and not is_wide:
                    raise KeywordError(source, str(error)) from None
                result.is_approximate = True
        result.own = ANYTHING if own == ANYTHING else own.pruned()
        return result

    def with_standard_names(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The subschema's keywords, with those of other dialects renamed."""
        if _ALIASES.keys().isdisjoint(schema):
            return schema
        renamed: dict[str, Any] = {}
        for key, value in schema.items():
            if (key in _ALIASES and value is None) or (key == "ref" and not str(value).startswith("#/")):
                continue
            name = _ALIASES.get(key, key)
            if renamed.setdefault(name, value) != value and self._is_strict:
                alias = next(each for each in schema if _ALIASES.get(each) == name)
                raise KeywordError(Source(schema, alias), f"is another name for `{name}`, and they differ")
        return renamed

    def _combinations(self, source: Source, value: Any, given: dict[str, Any], into: Subschema) -> list[Combination]:
        match source.keyword:
            case "$ref":
                if (target := self.target(source.schema, value)) is None:
                    raise ValueError(f"points to {value!r}, which is not in the schema")
                return [Combination("all", [target], source)]
            case "allOf":
                return [Combination("all", _schemas(value), source)]
            case "anyOf" | "oneOf":
                return [Combination("any" if source.keyword == "anyOf" else "one", _schemas(value), source)]
            case "not":
                return [Combination("none", [_schema(value)], source)]
            case "unevaluatedProperties":
                into.unevaluated = _schema(value)
                return []
            case "if":
                then, otherwise = _schema(given.get("then", True)), _schema(given.get("else", True))
                if otherwise is True and then is True:
                    return []
                cases: list[Schema] = [{"not": _schema(value), "allOf": [otherwise]}, {"allOf": [value, then]}]
                self._origins[id(cases[0])] = source
                return [Combination("any", cases, source)]
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        return [
            Combination("any", _dependency_cases(name, needs), source) for name, needs in value.items() if needs != []
        ]

    def _read_object_keyword(
        self, source: Source, value: Any, given: dict[str, Any], own: Constraints, is_wide: bool
    ) -> None:
        if source.keyword == "required":
            own.required += () if isinstance(value, bool) else _names(value)
            return
        if source.keyword == "propertyNames":
            if self.plain_type(_schema(value)) != "string" and self.canonical(value) is not True:
                own.names, own.sources = (value,), (*own.sources, source)
            return
        own.members = own.members or (Members({}, is_wide=is_wide, is_constant=isinstance(given, _ConstantObject)),)
        if source.keyword == "additionalProperties":
            own.members[0].additional = _schema(value)
            return
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        if malformed := [name for name, inner in value.items() if not isinstance(inner, dict | bool)]:
            if self._is_strict and not is_wide:
                raise ValueError(f"must have a schema for {malformed[0]!r}")
            value = value | dict.fromkeys(malformed, True)
        if source.keyword == "patternProperties":
            own.members[0].patterns, own.sources = value, (*own.sources, source)
            return
        if isinstance(order := given.get("propertyOrdering"), list):
            value = {name: value[name] for name in map(str, order) if name in value} | value
        own.members[0].properties = value
        if not is_wide or self._draft == 3:  # up to draft 3, a property itself says that it is required
            own.required += tuple(name for name, inner in value.items() if _is_required(inner))

    def _read_array_keyword(
        self, source: Source, value: Any, given: dict[str, Any], own: Constraints, into: Subschema, is_wide: bool
    ) -> None:
        match source.keyword:
            case "items" if isinstance(value, list):
                if "prefixItems" in given:
                    raise ValueError("cannot be a list beside `prefixItems`")
                own.items += (Items(_schemas(value), _schema(given.get("additionalItems", True))),)
            case "items":
                skipped = given.get("prefixItems") if self._draft == 2020 else None
                own.items += (Items([True] * len(skipped) if isinstance(skipped, list) else [], _schema(value)),)
            case "prefixItems":
                own.items += (Items(_schemas(value)),)
            case "uniqueItems" if value:
                own.is_unique, own.sources = True, (*own.sources, source)
            case "contains" if is_wide or not self._is_strict:
                into.is_approximate = True
            case "contains":
                count = max(_count(given.get("minContains", 1)), self._draft <= 7)
                if count > _MAX_CONTAINED:
                    raise ValueError(f"cannot ask for more than {_MAX_CONTAINED} items")
                leading = {"prefixItems": [_schema(value)] * count, "minItems": count}
                into.combinations.append(Combination("all", [leading], source))
                own.sources += (source,)


def read_types(value: Any) -> frozenset[str]:
    """The types that the keyword `type` allows."""
    try:
        return frozenset().union(*(_TYPES[name.lower()] for name in _listed(value)))
    except (KeyError, AttributeError):
        raise ValueError(f"cannot be {value!r}") from None


def _read_bound(source: Source, value: Any, given: dict[str, Any], own: Constraints) -> None:
    keyword = source.keyword
    if isinstance(value, bool) and keyword.startswith("exclusive"):  # draft 4
        value = given.get(keyword.removeprefix("exclusive").lower()) if value else None
        if value is None:
            return
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must be a number")
    value = max(-float_info.max, min(value, float_info.max))
    if keyword == "multipleOf":
        if not value:
            raise ValueError("cannot be 0")
        own.multiples = (abs(value),)
    elif keyword in ("minimum", "exclusiveMinimum"):
        own.minimum = max(own.minimum, (value, keyword != "minimum"))
    else:
        own.maximum = min(own.maximum, (value, keyword == "maximum"))


def _read_value_keyword(
    source: Source, value: Any, given: dict[str, Any], own: Constraints, into: Subschema, is_wide: bool
) -> None:
    match source.keyword:
        case "type":
            own.types = read_types(value)
        case "const":
            _read_values(source, [value], own, into)
        case "enum":
            if not isinstance(value, list) or not value:
                raise ValueError("must be a list of at least one value")
            is_integer = str(given.get("type")).lower() == "integer"
            _read_values(source, list(map(_as_integer, value)) if is_integer else value, own, into)
        case "pattern":
            if not isinstance(value, str):
                raise ValueError("must be a string")
            wanted, unwanted = patterns.split_lookaheads(value)
            own.patterns += tuple(patterns.translate(each, is_wide) for each in wanted)
            if unwanted:
                schemas: list[Schema] = [{"type": "string", "pattern": each} for each in unwanted]
                into.combinations.append(Combination("none", schemas, source))
        case "format":
            _read_format(str(value), given, own, is_wide)
            into.is_approximate |= str(value) in patterns.ENFORCED_FORMATS
        case "nullable":
            if not isinstance(value, bool | None):
                raise ValueError("must be true or false")
            into.is_nullable = bool(value)
        case keyword if keyword in _COUNTS:
            count = _count(value)
            if count > _MAX_COUNT and keyword.startswith("min"):
                raise ValueError(f"cannot be over {_MAX_COUNT}")
            setattr(own, _COUNTS[keyword], count if count <= _MAX_COUNT else inf)
            own.sources += (source,) if keyword.endswith("Properties") else ()
        case _:
            raise ValueError("is not supported")


def _read_values(source: Source, values: list[Any], own: Constraints, into: Subschema) -> None:
    scalars = [each for each in values if not isinstance(each, dict | list)]
    if len(scalars) < len(values):
        cases = [_only(each) for each in values if isinstance(each, dict | list)]
        into.combinations.append(Combination("any", [*cases, *([{"enum": scalars}] if scalars else [])], source))
        return
    listed = dict.fromkeys(map(as_scalar, scalars))
    if any(kind == "integer" and abs(value) > EXACT_INTEGERS for kind, value in listed):
        raise ValueError("cannot have an integer beyond 2**53")
    if misread := [value for kind, value in listed if kind == "fraction" and _is_misread(value)]:
        raise ValueError(f"cannot have {misread[0]}, which has too many digits")
    own.values = listed if own.values is None else {each: None for each in own.values if each in listed}


def _is_misread(number: float) -> bool:
    """Whether llguidance's JSON parser, which divides the digits by a power of ten, would get another double."""
    _, digits, exponent = Decimal(str(abs(number))).as_tuple()
    return int(exponent) < -308 or float("".join(map(str, digits))) / float(f"1e{-int(exponent)}") != abs(number)


def _only(value: dict[str, Any] | list[Any]) -> Schema:
    """The schema that allows just this object or array."""
    if isinstance(value, list):
        items = [{"enum": [each]} for each in value]
        return {"type": "array", "items": items, "minItems": len(value), "maxItems": len(value)}
    properties = {name: {"enum": [each]} for name, each in value.items()}
    return _ConstantObject(type="object", properties=properties, required=list(value), additionalProperties=False)


def _read_format(name: str, given: dict[str, Any], own: Constraints, is_wide: bool) -> None:
    if name in _INTEGER_FORMATS and "integer" in str(given.get("type")).lower() and not is_wide:
        low, high = _INTEGER_FORMATS[name]
        own.minimum, own.maximum = max(own.minimum, (low, False)), min(own.maximum, (high, True))
    elif is_wide:
        own.patterns += (
            (patterns.translate(patterns.WIDE_FORMATS[name], True),) if name in patterns.WIDE_FORMATS else ()
        )
    elif name in patterns.ENFORCED_FORMATS:
        own.patterns += (patterns.FORMAT_PATTERNS[name],) if name in patterns.FORMAT_PATTERNS else ()
        if name in patterns.FORMAT_SUBSETS or name not in patterns.FORMAT_PATTERNS:
            own.formats = (patterns.FORMAT_SUBSETS.get(name, name),)


def _dependency_cases(name: str, needs: object) -> list[Schema]:
    then = {"required": list(_names(_listed(needs)))} if isinstance(needs, list | str) else _schema(needs)
    return [{"not": {"type": "object", "required": [name]}}, {"type": "object", "required": [name], "allOf": [then]}]


def _is_required(part: Schema) -> bool:
    return isinstance(part, dict) and (part.get("required") is True or part.get("optional") is False)


def _schema(value: object) -> Schema:
    if not isinstance(value, dict | bool):
        raise ValueError("must be a schema")
    return value


def _schemas(value: object) -> list[Schema]:
    if not isinstance(value, list) or not all(isinstance(each, dict | bool) for each in value):
        raise ValueError("must be a list of schemas")
    return value


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError("must be a list of names")
    return tuple(value)


def _count(value: object) -> int:
    count = _as_integer(value)  # 2.0 is an integer to JSON Schema, and Gemini writes its counts as strings
    if type(count) is not int or count < 0:
        raise ValueError("must be an integer, and not negative")
    return count


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_integer(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if isinstance(value, str) and re.fullmatch("-?[0-9]{1,19}", value) else value
