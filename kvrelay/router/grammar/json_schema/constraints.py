"""Constraints on one JSON value in normal form, and their intersection."""

from fractions import Fraction
from math import inf
from typing import Any

from msgspec import Struct

from kvrelay.router.grammar.json_schema.time_limit import check_time

Schema = dict[str, Any] | bool
Scalar = tuple[str, Any]  # with its type, since Python takes True for 1

NUMBERS = frozenset({"integer", "fraction"})  # a fraction is a number that is no integer
STRING, ARRAY, OBJECT, NULL = (frozenset({name}) for name in ("string", "array", "object", "null"))
ALL_TYPES = NUMBERS | STRING | ARRAY | OBJECT | NULL | {"boolean"}


class Source(Struct):
    """A keyword and the subschema that has it, for error messages."""

    schema: dict[str, Any]
    keyword: str


class KeywordError(Exception):
    """A keyword is malformed, or cannot be enforced. The reason continues a sentence that starts with the keyword."""

    def __init__(self, source: Source, reason: str) -> None:
        self.source, self.reason = source, reason


class Members(Struct):
    """One subschema's `properties`, `patternProperties` and `additionalProperties`, which depend on each other."""

    properties: dict[str, Schema]
    patterns: dict[str, Schema] = {}
    additional: Schema | None = None
    is_wide: bool = False  # see `SchemaReader.read`
    is_constant: bool = False  # they stand for an object in `const` or `enum`, and so evaluate no property


class Items(Struct):
    """One subschema's `prefixItems` and `items`."""

    prefix: list[Schema]
    rest: Schema = True


class Negation(Struct):
    schema: Schema
    source: Source


class Constraints(Struct):
    """Conditions that all hold for a value. Each one but the first three applies to values of its own type only."""

    types: frozenset[str] = ALL_TYPES
    values: dict[Scalar, None] | None = None  # an ordered set
    excluded: frozenset[Scalar] = frozenset()
    minimum: tuple[float, bool] = (-inf, False)  # and whether it is exclusive, so that the greater one is tighter
    maximum: tuple[float, bool] = (inf, True)  # and whether it is inclusive, so that the lesser one is tighter
    multiples: tuple[float, ...] = ()
    min_length: int = 0
    max_length: float = inf
    patterns: tuple[str, ...] = ()  # in llguidance's syntax
    formats: tuple[str, ...] = ()
    min_items: int = 0
    max_items: float = inf
    items: tuple[Items, ...] = ()
    is_unique: bool = False
    min_properties: int = 0
    max_properties: float = inf
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    names: tuple[Schema, ...] = ()
    negations: tuple[Negation, ...] = ()  # applied last, when all else about the value is known
    sources: tuple[Source, ...] = ()  # of the keywords that may yet turn out to be unenforceable

    def listed_names(self) -> list[str]:
        return list(dict.fromkeys([*(name for each in self.members for name in each.properties), *self.required]))

    def item_schemas(self, index: int) -> list[Schema]:
        return [each.prefix[index] if index < len(each.prefix) else each.rest for each in self.items]

    def prefix_length(self) -> int:
        return max((len(each.prefix) for each in self.items), default=0)

    def allows(self, scalar: Scalar) -> bool:
        """Whether the scalar meets every condition but `values`, patterns and formats."""
        kind, value = scalar
        if kind not in self.types or scalar in self.excluded:
            return False
        if kind in NUMBERS:
            is_multiple = all(_divides(each, value) for each in self.multiples)
            return is_multiple and self.minimum <= (value, False) and (value, True) <= self.maximum
        return kind != "string" or self.min_length <= len(value) <= self.max_length

    def pruned(self) -> "Constraints | None":
        """Removes, in place, the types and values that the conditions exclude. Returns None if nothing is left."""
        (low, is_exclusive), (high, is_inclusive) = self.minimum, self.maximum
        if low > high or (low == high and (is_exclusive or not is_inclusive)):
            self.types -= NUMBERS
        if self.min_length > self.max_length:
            self.types -= STRING
        if self.min_items > self.max_items:
            self.types -= ARRAY
        if self.min_properties > self.max_properties or (self.absent and set(self.absent) & set(self.required)):
            self.types -= OBJECT
        if self.values is not None:
            self.values = dict.fromkeys(filter(self.allows, self.values))
            self.types = frozenset(kind for kind, _ in self.values)
        return self if self.types else None


ANYTHING = Constraints()


def as_scalar(value: object) -> Scalar:
    if isinstance(value, str):
        return "string", value
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean", value
    assert isinstance(value, int | float)
    return ("integer", int(value)) if value == int(value) else ("fraction", value)


def intersect(a: Constraints, b: Constraints) -> Constraints | None:
    """The conditions of both, with the properties of `a` first. None if no value can meet them."""
    check_time()
    if a is ANYTHING or b is ANYTHING:
        return b if a is ANYTHING else a
    if not (types := a.types & b.types):
        return None
    values = b.values if a.values is None else a.values
    if a.values is not None and b.values is not None:
        fewer, more = (a.values, b.values) if len(a.values) <= len(b.values) else (b.values, a.values)
        if not (values := {each: None for each in fewer if each in more}):
            return None
    return Constraints(
        types=types,
        values=values,
        excluded=a.excluded | b.excluded,
        minimum=max(a.minimum, b.minimum),
        maximum=min(a.maximum, b.maximum),
        multiples=_union(a.multiples, b.multiples),
        min_length=max(a.min_length, b.min_length),
        max_length=min(a.max_length, b.max_length),
        patterns=_union(a.patterns, b.patterns),
        formats=_union(a.formats, b.formats),
        min_items=max(a.min_items, b.min_items),
        max_items=min(a.max_items, b.max_items),
        items=_distinct(a.items, b.items),
        is_unique=a.is_unique or b.is_unique,
        min_properties=max(a.min_properties, b.min_properties),
        max_properties=min(a.max_properties, b.max_properties),
        members=_distinct(a.members, b.members),
        required=_union(a.required, b.required),
        absent=_union(a.absent, b.absent),
        names=_distinct(a.names, b.names),
        negations=_distinct(a.negations, b.negations),
        sources=_distinct(a.sources, b.sources),
    ).pruned()


def _divides(divisor: float, value: float) -> bool:
    check_time()
    return Fraction(str(value)) % Fraction(str(divisor)) == 0


def _union(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b


def _distinct(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    """The union by identity. With repeats, a chain of `allOf`s that each name the next twice would double each time."""
    return tuple({id(each): each for each in a + b}.values()) if a and b else a or b
