"""Writes a schema's alternatives with the keywords that llguidance enforces correctly, or refuses the schema."""

import re
from collections import Counter
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context, Decimal
from itertools import chain, combinations, islice, pairwise, permutations
from math import ceil, floor, inf
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS
from kvrelay.router.grammar.json_schema import patterns
from kvrelay.router.grammar.json_schema.constraints import (
    ANYTHING,
    NULL,
    NUMBERS,
    STRING,
    Constraints,
    KeywordError,
    Scalar,
    Schema,
    Source,
    as_scalar,
    intersect,
)
from kvrelay.router.grammar.json_schema.reader import EXACT_INTEGERS, SchemaReader
from kvrelay.router.grammar.json_schema.solver import Conjunction, Solver
from kvrelay.router.grammar.json_schema.time_limit import check_time, time_limit

MAX_CASES = 256  # into which one `uniqueItems`, `minProperties` or `maxProperties` is expanded

_Object = dict[str, Any]

_LARGEST_BOUND = 9 * 10**18  # llguidance turns bounds into 64-bit integers
_SMALLEST_BOUND = Decimal("1e-22")
_BOUND_DIGITS = 15  # llguidance's JSON parser may round a number with more
_MAX_INLINE_DEPTH = 48  # llguidance's JSON parser stops at 128 levels
_MAX_REPEATED_BYTES = 48  # a longer subschema is written once, however often it is used
_ALL_TYPE_NAMES = {"object", "array", "string", "number", "boolean", "null"}
_ESCAPES_WITHOUT_UNICODE = 'nrbtf"\\'


def translate_schema(schema: _Object, is_strict: bool, may_have_ids: bool) -> _Object:
    """A schema for llguidance that allows only values that are valid for the client's.

    What cannot be enforced raises `ValueError` if `is_strict`, and is skipped otherwise.
    """
    reader = SchemaReader(schema, is_strict, may_have_ids)
    try:
        with time_limit():
            solver = Solver(reader, is_strict)
            writer = _Writer(reader, solver, is_strict, allows_other_names=True)
            result = writer.write_root(schema)
            if not writer.has_other_names:
                return result
            # llguidance takes "\u0061" for another name than "a". Only control characters need such an escape.
            if not re.search(rb"\x7f|\\u00", msgspec.json.encode(result).replace(rb"\\", b"")):
                return result | {"x-guidance": {"json_allowed_escapes": _ESCAPES_WITHOUT_UNICODE}}
            return _Writer(reader, solver, is_strict, allows_other_names=False).write_root(schema)
    except KeywordError as error:
        place = reader.place(error.source.schema)
        raise ValueError(f"`{error.source.keyword}` {f'at {place} ' if place else ''}{error.reason}") from None


class _Writer:
    """Builds a graph of schemas, which may share parts and have cycles, and then turns it into a tree with `$defs`."""

    def __init__(self, reader: SchemaReader, solver: Solver, is_strict: bool, allows_other_names: bool) -> None:
        self._reader, self._solver, self._is_strict = reader, solver, is_strict
        self._allows_other_names = allows_other_names
        self.has_other_names = False  # whether an object has names or patterns, and may have other properties too
        self._written: dict[tuple[int, ...], Schema] = {}
        self._characters = 0  # a lower bound on the size of the result
        self._depth, self._needs_definitions = 0, False
        self._empty: Schema = False  # the innermost subschema of the last ones that had no value

    def write_root(self, schema: _Object) -> _Object:
        root = self._write(self._solver.conjunction([schema]))
        if root is False and self._is_strict:
            place = self._reader.place(self._empty) if isinstance(self._empty, dict) else None
            raise ValueError(f"no value is valid for the schema at {place or '#'}")
        if isinstance(root, bool):
            return {"type": "object"} if schema.get("type") == "object" else {}
        return _with_definitions(root) if self._needs_definitions else root

    def _refuse(self, constraints: Constraints, keyword: str, reason: str) -> None:
        """Raises for a strict schema. The caller otherwise goes on without the keyword."""
        if self._is_strict:
            source = next((each for each in constraints.sources if each.keyword == keyword), Source({}, keyword))
            raise KeywordError(source, reason)

    def _write(self, schemas: Conjunction) -> Schema:
        if not schemas or schemas[0] is False:
            return not schemas
        if len(schemas) == 1 and (name := self._reader.plain_type(schemas[0])):
            return {"type": name}
        if (key := tuple(map(id, schemas))) in self._written:
            self._needs_definitions = True
            return self._written[key]
        solution = self._solver.solve(schemas)
        result: _Object = {}
        self._written[key] = result
        self._depth += 4
        self._needs_definitions |= self._depth > _MAX_INLINE_DEPTH or len(solution.alternatives) > 2
        options: list[_Object] = []
        for each in solution.alternatives:
            options += map(self._counted_in, self._options(each))
        self._depth -= 4
        options = _merged(options)
        source = solution.narrowed_by
        if source and self._is_strict and options in ([], [{"type": "null"}]) and self._reader.place(source.schema):
            raise KeywordError(
                source, "cannot be enforced: a grammar cannot tell the values that it excludes from the rest"
            )
        if not options:
            result["enum"] = []  # for a recursive use that was written meanwhile
            self._written[key] = False
            self._empty = self._empty or schemas[0]
            return False
        self._empty = False
        result.update(options[0] if len(options) == 1 else {"anyOf": options})
        return result

    def _counted_in(self, option: _Object) -> _Object:
        """Counts the client's text in an option. Alternatives repeat it, and could fill the memory when encoded."""
        self._characters += len(option)
        for keyword, value in option.items():
            if keyword in ("properties", "patternProperties", "required", "pattern"):
                self._characters += len(value) if keyword == "pattern" else sum(map(len, value))
            elif keyword in ("enum", "allOf"):
                self._characters += len(msgspec.json.encode(value))
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"the translated schema is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
        return option

    def _options(self, constraints: Constraints) -> list[_Object]:
        check_time()
        if constraints is ANYTHING:
            return [{}]
        if constraints.values is not None:
            return self._listed_values(constraints)
        types, options = constraints.types, []
        if "object" in types:
            options += self._objects(constraints)
        if "array" in types:
            options += self._arrays(constraints)
        if "string" in types:
            options += _strings(constraints)
        if "integer" in types:
            options += _numbers(constraints)
        if "boolean" in types:
            values = [each for each in (True, False) if ("boolean", each) not in constraints.excluded]
            options += [{"type": "boolean"}] if len(values) == 2 else [{"enum": values}] if values else []
        if "null" in types and ("null", None) not in constraints.excluded:
            options.append({"type": "null"})
        return options

    def _listed_values(self, constraints: Constraints) -> list[_Object]:
        scalars = [each for each in constraints.values or () if self._solver.may_match(constraints, each)]
        if constraints.patterns or constraints.formats:
            matches = self._solver.strings.matches
            if any(kind == "string" and not matches(constraints, text) for kind, text in scalars):
                others = [each[1] for each in scalars if each[0] != "string"]
                strings = patterns.string_schema(constraints) | {
                    "enum": [each[1] for each in scalars if each[0] == "string"]
                }
                return [strings, {"enum": others}] if others else [strings]
        return [{"enum": [value for _, value in scalars]}] if scalars else []

    def _finite_values(self, schemas: Conjunction) -> list[Scalar] | None:
        """All values of the schemas, if they are a list of scalars."""
        found: dict[Scalar, None] = {}
        for each in self._solver.solve(schemas).alternatives:
            if each.values is None and not each.types <= NULL | {"boolean", "integer"}:
                return None
            candidates: list[Scalar] = [("null", None), ("boolean", True), ("boolean", False)]
            if each.values is None and "integer" in each.types:
                if not each.maximum[0] - each.minimum[0] <= MAX_CASES:
                    return None
                candidates += [("integer", at) for at in range(ceil(each.minimum[0]), floor(each.maximum[0]) + 1)]
            is_plain = not (each.patterns or each.formats)
            for scalar in filter(each.allows, candidates) if each.values is None else each.values:
                if is_plain or scalar[0] != "string" or self._solver.strings.matches(each, scalar[1]):
                    found[scalar] = None
        return list(found)

    def _arrays(self, constraints: Constraints) -> list[_Object]:
        low, high, length = constraints.min_items, constraints.max_items, constraints.prefix_length()
        schemas = [self._solver.conjunction(constraints.item_schemas(at)) for at in range(length + 1)]
        items: list[Schema] = []
        for each in schemas:
            if len(items) < high and (item := self._write(each)) is not False:
                items.append(item)
            else:
                high = len(items)
                break
        if low > high:
            if any(each.keyword == "contains" for each in constraints.sources):
                self._refuse(constraints, "contains", "can be enforced only if the first items can match it")
            return []
        if constraints.is_unique and high > 1 and self._is_strict:
            if (cases := self._unique_arrays(schemas[: len(items)], low, high)) is not None:
                return cases
            self._refuse(constraints, "uniqueItems", "can be enforced only for items from a short `enum`")
        array: _Object = {"type": "array"} | _counts("Items", low, high)
        if items[:length]:
            array["prefixItems"] = items[:length]
        if items[length:] not in ([], [True]):
            array["items"] = items[length]
        return [array]

    def _unique_arrays(self, schemas: list[Conjunction], low: int, high: float) -> list[_Object] | None:
        """Arrays of distinct values: in any order if those are few enough to list, and else in the enum's order."""
        scalars = self._finite_values(schemas[0])
        if scalars is None or any(self._finite_values(each) != scalars for each in schemas[1:]):
            return None
        values = [value for _, value in scalars]
        longest = int(min(high, len(values)))
        if low > longest:
            return []
        if len(values) > MAX_CASES:
            return None
        for ways in (_in_any_order, _in_listed_order):
            if len(cases := list(islice(ways(len(values), longest), MAX_CASES + 1))) <= MAX_CASES:
                self._needs_definitions = True
                choices = {at: self._counted_in({"enum": [values[each] for each in at]}) for at in set(chain(*cases))}
                return [
                    {"type": "array", "prefixItems": [choices[at] for at in case]} | _counts("Items", low, len(case))
                    for case in cases
                    if len(case) >= low
                ]
        return None

    def _objects(self, constraints: Constraints) -> list[_Object]:
        solver, required = self._solver, dict.fromkeys(constraints.required)
        key_schemas = solver.conjunction([*constraints.names, {"type": "string"}]) if constraints.names else ()
        keys = self._finite_values(key_schemas) if key_schemas else None
        properties: dict[str, Schema] = {}
        for name in chain(constraints.listed_names(), (name for _, name in keys or ()), constraints.absent):
            if name not in properties:
                check_time()
                is_allowed = not key_schemas or self._finite_values((*key_schemas, {"enum": [name]}))
                properties[name] = self._write(solver.property_schemas(constraints, name)) if is_allowed else False
                if properties[name] is False and name in required:
                    if self._is_strict:
                        return []
                    properties[name] = True
        by_pattern, additional = ({}, False) if keys is not None else self._unlisted(constraints, key_schemas)
        if additional is False and not by_pattern:
            properties = {name: each for name, each in properties.items() if each is not False}
        if (properties or by_pattern) and additional is not False:
            self.has_other_names = True
            additional = self._allows_other_names and additional
        result: _Object = {"type": "object"}
        for keyword, value in (
            ("properties", properties),
            ("required", list(required)),
            ("patternProperties", by_pattern),
        ):
            if value:
                result[keyword] = value
        if additional is not True:
            result["additionalProperties"] = additional
        is_counted = constraints.min_properties > len(required) or constraints.max_properties < inf
        return self._counted_objects(constraints, result) if is_counted else [result]

    def _unlisted(self, constraints: Constraints, key_schemas: Conjunction) -> tuple[dict[str, Schema], Schema]:
        """The `patternProperties` and `additionalProperties` of an object. llguidance needs disjoint patterns."""
        solver, members = self._solver, constraints.members
        others = solver.conjunction(each.additional for each in members if each.additional is not None)
        given = list(dict.fromkeys(pattern for each in members for pattern in each.patterns))
        if key_schemas:
            if given or (pattern := self._key_pattern(key_schemas)) is None:
                self._refuse(constraints, "propertyNames", "can be enforced only as an `enum`, one pattern or a length")
            else:
                value = self._write(others)
                return {} if value is False else {pattern: value}, False
        if not given:
            return {}, self._write(others)
        groups: dict[tuple[int, ...], tuple[Conjunction, list[str]]] = {}  # patterns for the same schemas may overlap
        for pattern in given:
            each_layer = (each.patterns.get(pattern, each.additional) for each in members)
            schemas = solver.conjunction(each for each in each_layer if each is not None)
            groups.setdefault(tuple(map(id, schemas)), (schemas, []))[1].append(pattern)
        sources = [each[0] if len(each) == 1 else "|".join(f"(?:{one})" for one in each) for _, each in groups.values()]
        narrow = [solver.key_pattern(each, is_wide=False) for each in sources]
        wide = [solver.key_pattern(each, is_wide=True) for each in sources]
        by_pattern: dict[str, Schema] = {}
        for at, ((schemas, _), names) in enumerate(zip(groups.values(), narrow, strict=True)):
            rivals = (other and names and intersect(names, other) for other in wide[:at] + wide[at + 1 :])
            if names is None or not all(both and solver.strings.is_empty(both) for both in rivals):
                self._refuse(constraints, "patternProperties", "needs disjoint patterns without look-around")
                return {}, True
            if "$" not in names.patterns[0] and solver.strings.matches(names, ""):  # it matches every name
                return {}, self._write(schemas)
            by_pattern[names.patterns[0]] = self._write(schemas)
        # Where validators disagree on whether a name matches, no schema for its value is safe.
        additional = self._write(others) if narrow == wide or not self._is_strict else False
        return {
            key: each for key, each in by_pattern.items() if each is not False or additional is not False
        }, additional

    def _key_pattern(self, key_schemas: Conjunction) -> str | None:
        """One pattern for the names that `propertyNames` allows, if there is one."""
        options = []
        for each in self._solver.solve(key_schemas).alternatives:
            if each.values is not None:
                texts = [text for _, text in each.values if self._solver.strings.matches(each, text)]
                options += [f"^{patterns.escape(text)}$" for text in texts]
                continue
            wanted = _with_exclusions(each).patterns
            if each.formats or len(wanted) > 1:
                return None
            if not wanted:
                options.append(f"^(?s:.{{{each.min_length},{'' if each.max_length == inf else each.max_length}}})$")
                continue
            too_short = [Constraints(patterns=wanted, max_length=each.min_length - 1)] * (each.min_length > 0)
            too_long = (
                [Constraints(patterns=wanted, min_length=int(each.max_length) + 1)] if each.max_length < inf else []
            )
            if not all(map(self._solver.strings.is_empty, too_short + too_long)):
                return None
            options.append(wanted[0])
        return "|".join(f"(?:{each})" for each in options)

    def _counted_objects(self, constraints: Constraints, whole: _Object) -> list[_Object]:
        """Enforces `minProperties` and `maxProperties`, which llguidance cannot where some properties are optional."""
        properties, required = whole.get("properties", {}), dict.fromkeys(whole.get("required", []))
        optional = [name for name, each in properties.items() if each is not False and name not in required]
        needed, room = max(constraints.min_properties - len(required), 0), constraints.max_properties - len(required)
        is_open = "patternProperties" in whole or whole.get("additionalProperties") is not False
        counted = whole | _counts("Properties", constraints.min_properties if needed else 0, constraints.max_properties)
        if room < 0 or (not is_open and needed > len(optional)):
            return []
        if not is_open and needed <= 1 and (room == 1 or room >= len(optional)):
            return [counted if room == 1 else whole | _counts("Properties", len(required) + 1 if needed else 0, inf)]
        if not self._is_strict and (optional or needed > 1):
            return [whole]
        if is_open and not optional and needed <= 1:
            return [counted]
        if needed > len(optional):  # llguidance would count a repeated name each time
            self._refuse(constraints, "minProperties", "can be enforced only if listed properties are enough for it")
        self._needs_definitions = True
        cases = (
            [counted | {"properties": properties | dict.fromkeys(optional, False)}] if is_open and needed <= 1 else []
        )
        base = whole
        if room < inf:
            base = {key: each for key, each in whole.items() if key != "patternProperties"} | {
                "additionalProperties": False
            }
        for allowed in combinations(optional, int(min(room, len(optional)))):
            left_out = set(optional) - set(allowed)
            kept = {name: each for name, each in properties.items() if name not in left_out}
            check_time()
            for present in combinations(allowed, needed):
                cases.append(base | {"properties": kept, "required": [*required, *present]})
                if len(cases) > MAX_CASES:
                    keyword = "minProperties" if needed else "maxProperties"
                    self._refuse(
                        constraints, keyword, f"allows over {MAX_CASES} combinations of the optional properties"
                    )
        return cases


def _counts(of: str, low: int, high: float) -> _Object:
    return ({f"min{of}": low} if low else {}) | ({f"max{of}": high} if high < inf else {})


def _in_any_order(count: int, length: int) -> Iterator[list[tuple[int, ...]]]:
    """Lists of the choices for each item, whose prefixes are all sequences of distinct numbers below `count`."""
    for start in permutations(range(count), max(length - 1, 0)):
        check_time()
        yield [*((each,) for each in start), tuple(each for each in range(count) if each not in start)][:length]


def _in_listed_order(count: int, length: int, start: int = 0) -> Iterator[list[tuple[int, ...]]]:
    """The same for increasing sequences. Every second item is fixed, and those between them range freely."""
    yield [tuple(range(start, count))] if length and start < count else []
    for fixed in range(start + 1, count) if length > 1 else ():
        for rest in _in_listed_order(count, length - 2, fixed + 1):
            yield [tuple(range(start, fixed)), (fixed,), *rest]


def _with_exclusions(constraints: Constraints) -> Constraints:
    """The constraints with their excluded strings as a pattern."""
    if texts := [text for kind, text in constraints.excluded if kind == "string"]:
        return replace(constraints, types=STRING, patterns=(*constraints.patterns, patterns.none_of(texts)))
    return constraints


def _strings(constraints: Constraints) -> list[_Object]:
    if "hostname" in constraints.formats:  # llguidance bounds only the labels
        constraints = replace(constraints, max_length=min(constraints.max_length, 253))
    return [patterns.string_schema(_with_exclusions(constraints))]


def _numbers(constraints: Constraints) -> list[_Object]:
    """A range between each two excluded numbers."""
    is_integer = "fraction" not in constraints.types
    unexcluded = replace(constraints, excluded=frozenset()) if constraints.excluded else constraints
    gaps = sorted(each[1] for each in constraints.excluded if each[0] in NUMBERS and unexcluded.allows(each))
    options = []
    for below, above in pairwise([-inf, *gaps, inf]):
        (low, is_exclusive), (high, is_inclusive) = (
            max(constraints.minimum, (below, True)),
            min(constraints.maximum, (above, False)),
        )
        low, high = _lower_bound(low, is_exclusive, is_integer), -_lower_bound(-high, not is_inclusive, is_integer)
        if low <= high and low < inf and high > -inf:
            option: _Object = {"type": "integer" if is_integer else "number"}
            option |= {name: bound for name, bound in (("minimum", low), ("maximum", high)) if abs(bound) < inf}
            if multiples := [{"multipleOf": each} for each in constraints.multiples]:
                option |= multiples[0] if len(multiples) == 1 else {"allOf": multiples}
            options.append(option)
            shorter = [each for each in (*_truncations(low), *_truncations(high)) if low <= each <= high]
            if values := [each for each in shorter if constraints.allows(as_scalar(each))]:
                options.append({"enum": values})
    return options


def _truncations(bound: float) -> list[float]:
    """The bound with fewer decimals. llguidance masks these by mistake, such as 0.9 under a maximum of 0.95."""
    if not isinstance(bound, float) or abs(bound) == inf:
        return []
    text = f"{Decimal(str(bound)):f}"
    return list(dict.fromkeys(float(text[:end]) or 0.0 for end in range(text.index(".") + 1, len(text) + 1)))


def _lower_bound(bound: float, is_exclusive: bool, is_integer: bool) -> float:
    """An inclusive bound that llguidance reads exactly.

    Above an exclusive 1 it would allow 1.000000000000000001, which parses as 1.
    """
    if bound == -inf or not -_LARGEST_BOUND < bound < _LARGEST_BOUND:
        return bound if bound == -inf else -_LARGEST_BOUND if bound < 0 else inf
    if is_integer:
        bound, is_exclusive = floor(bound) + 1 if is_exclusive else ceil(bound), False
    if bound == int(bound) and abs(bound) <= EXACT_INTEGERS and not is_exclusive:
        return int(bound)
    context = Context(prec=_BOUND_DIGITS, rounding=ROUND_CEILING)
    exact = Decimal(str(bound))
    rounded = context.next_plus(exact) if is_exclusive else context.plus(exact)
    if abs(rounded) < Decimal("1e-7"):
        rounded = rounded.quantize(_SMALLEST_BOUND, rounding=ROUND_CEILING)
    return int(rounded) if rounded == int(rounded) else float(rounded)


def _merged(options: list[_Object]) -> list[_Object]:
    """The options with all listed values in one, and the first option of each type in another."""
    if len(options) < 2:
        return options
    if {} in options:
        return [{}]
    by_type: dict[str, _Object] = {}
    values, rest = [], []
    for each in options:
        if each.keys() == {"enum"}:
            values += each["enum"]
        elif each.keys() & {"enum", "allOf"} or by_type.setdefault(_kind(each), each) is not each:
            rest.append(each)
    types = [each["type"] for each in by_type.values()]
    joined = {key: value for each in by_type.values() for key, value in each.items() if key != "type"}
    if set(types) != _ALL_TYPE_NAMES:
        joined["type"] = types[0] if len(types) == 1 else types
    return [*([joined] if types else []), *rest, *([{"enum": values}] if values else [])]


def _kind(option: _Object) -> str:
    """The option's type. Integers count as numbers, since the two share their keywords."""
    return "number" if option["type"] == "integer" else str(option["type"])


def _children(schema: _Object) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties"):
            yield from value.values()
        elif keyword in ("anyOf", "prefixItems"):
            yield from value
        elif keyword in ("items", "additionalProperties"):
            yield value


def _with_definitions(root: _Object) -> _Object:
    """A tree for the graph. Subschemas that are shared or deeply nested move to `$defs`."""
    uses, pending = Counter([id(root)]), [root]
    while pending:
        check_time()
        for child in _children(pending.pop()):
            uses[id(child)] += 1
            if uses[id(child)] == 1 and isinstance(child, dict):
                pending.append(child)
    references: dict[int, _Object] = {}
    definitions: _Object = {}

    def use(schema: Schema, depth: int) -> Schema:
        if isinstance(schema, bool) or id(schema) in references:
            return references.get(id(schema), schema)
        if uses[id(schema)] == 1 and depth < _MAX_INLINE_DEPTH:
            return copy(schema, depth)
        if next(_children(schema), None) is None and len(msgspec.json.encode(schema)) <= _MAX_REPEATED_BYTES:
            return references.setdefault(id(schema), schema)
        pending.append(schema)
        return references.setdefault(id(schema), {"$ref": f"#/$defs/{len(references)}"})

    def copy(schema: _Object, depth: int) -> _Object:
        result = dict(schema)
        for keyword, value in schema.items():
            if keyword in ("properties", "patternProperties"):
                result[keyword] = {name: use(each, depth + 2) for name, each in value.items()}
            elif keyword in ("anyOf", "prefixItems"):
                result[keyword] = [use(each, depth + 2) for each in value]
            elif keyword in ("items", "additionalProperties"):
                result[keyword] = use(value, depth + 1)
        return result

    if uses[id(root)] > 1:
        references[id(root)] = {"$ref": "#"}
    tree = copy(root, 0)
    while pending:
        schema = pending.pop()
        definitions[references[id(schema)]["$ref"].removeprefix("#/$defs/")] = copy(schema, 0)
    return tree | {"$defs": definitions} if definitions else tree
