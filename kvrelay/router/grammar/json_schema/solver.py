"""Resolves `allOf`, `anyOf`, `oneOf`, `not` and conditions into a list of alternatives for one value.

Combinations are multiplied out. A subschema that the value must not match, such as another branch of a `oneOf`, is
then subtracted from each alternative: one that cannot match it stays as it is, and any other is split by the ways in
which a value can violate that subschema. Ways that llguidance cannot express are left out, which only narrows.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.router.grammar.json_schema import patterns
from kvrelay.router.grammar.json_schema.constraints import (
    ALL_TYPES,
    ANYTHING,
    ARRAY,
    NULL,
    NUMBERS,
    OBJECT,
    STRING,
    Constraints,
    Items,
    KeywordError,
    Members,
    Negation,
    Scalar,
    Schema,
    Source,
    intersect,
)
from kvrelay.router.grammar.json_schema.reader import Combination, SchemaReader
from kvrelay.router.grammar.json_schema.time_limit import check_time

_MAX_SPLITS = 16  # of one alternative, by all that is subtracted from it
_MANY_ALTERNATIVES = 48  # beyond which impossible ones are looked for, and a lenient schema loses its other conditions
_MAX_UNTAGGED_BRANCHES = 256  # of a `oneOf` whose branches are compared in pairs
_OVERLAP_DEPTH = 3  # levels of required properties and items in which two subschemas are told apart
_NOT_NULL = Constraints(types=ALL_TYPES - NULL)

Conjunction = tuple[Schema, ...]  # subschemas that all apply to one value


class Solution(Struct):
    alternatives: list[Constraints]
    narrowed_by: Source | None = None  # a keyword for which valid values may have been left out


class Solver:
    def __init__(self, reader: SchemaReader, is_strict: bool) -> None:
        self._reader, self._is_strict = reader, is_strict
        self.strings = patterns.StringMatchers()
        # All are by identity, and the reader keeps the subschemas alive.
        self._solutions: dict[tuple[int, ...], Solution] = {}
        self._expansions: dict[tuple[int, bool], list[Constraints]] = {}
        self._emptiness: dict[tuple[int, ...], bool] = {}
        self._opposites: dict[int, Schema] = {}
        self._key_patterns: dict[tuple[str, bool], Constraints | None] = {}
        self._omissions = 0  # counts the times that valid values may have been left out

    def conjunction(self, schemas: Iterable[Schema]) -> Conjunction:
        distinct = {id(each): each for each in map(self._reader.canonical, schemas) if each is not True}
        return (False,) if id(False) in distinct else tuple(distinct.values())

    def solve(self, schemas: Conjunction) -> Solution:
        """Alternatives without negations, whose values all meet every one of the schemas."""
        key = tuple(map(id, schemas))
        if key not in self._solutions:
            self._solutions[key] = Solution([ANYTHING])  # what a recursive question is told meanwhile
            expanded = self._expand_all(schemas, is_wide=False)
            closed = list(map(self.closed, expanded))
            solution = self._without_negations(closed)
            if (
                not solution.alternatives and closed != expanded
            ):  # only a property that is not listed can tell them apart
                solution = self._without_negations(expanded)
                solution.alternatives = list(map(self.closed, solution.alternatives))
            self._solutions[key] = solution
        return self._solutions[key]

    def closed(self, constraints: Constraints) -> Constraints:
        """Forbids other properties in an object that lists some, unless its schema mentions others.

        Otherwise a model would invent keys until its tokens run out.
        """
        members = constraints.members
        if constraints.names or any(each.additional is not None for each in members):
            return constraints
        if not any(each.properties or each.patterns for each in members):
            return constraints
        if constraints.min_properties > len(constraints.listed_names()) and not any(each.patterns for each in members):
            return constraints
        if len(members) == 1 and all(name in members[0].properties for name in constraints.required):
            return replace(constraints, members=(replace(members[0], additional=False),))
        return replace(constraints, members=(*members, _others(constraints, constraints.listed_names(), False)))

    def property_schemas(self, constraints: Constraints, name: str) -> Conjunction:
        if name in constraints.absent:
            return (False,)
        schemas: list[Schema] = []
        for members in constraints.members:
            is_listed = name in members.properties
            schemas += [members.properties[name]] if is_listed else []
            for pattern, schema in members.patterns.items():
                may_match = self._key_matches(pattern, name, is_wide=True) is not False
                must_match = may_match and self._key_matches(pattern, name, is_wide=False) is True
                is_listed |= may_match if members.is_wide else must_match
                schemas += [schema] if (must_match if members.is_wide else may_match) else []
            if not is_listed and members.additional is not None:
                schemas.append(members.additional)
        return self.conjunction(schemas)

    def key_pattern(self, pattern: str, is_wide: bool) -> Constraints | None:
        """The names that a pattern of `patternProperties` matches, or None if it cannot be translated."""
        if (pattern, is_wide) not in self._key_patterns:
            self._key_patterns[pattern, is_wide] = None
            with suppress(ValueError):
                self._key_patterns[pattern, is_wide] = Constraints(patterns=(patterns.translate(pattern, is_wide),))
        return self._key_patterns[pattern, is_wide]

    def _key_matches(self, pattern: str, name: str, is_wide: bool) -> bool | None:
        names = self.key_pattern(pattern, is_wide and not (name.isascii() and name.isprintable()))
        return self.strings.matches(names, name) if names else None

    def _expand_all(self, schemas: Iterable[Schema], is_wide: bool, start: Constraints = ANYTHING) -> list[Constraints]:
        alternatives = [start]
        for schema in schemas:
            alternatives = self._product(alternatives, self._expand(schema, is_wide), is_wide)
        return alternatives

    def _product(self, left: list[Constraints], right: list[Constraints], is_wide: bool) -> list[Constraints]:
        if len(left) == 1 and left[0] is ANYTHING:
            return right
        product = []
        for a in left:
            for b in right:
                both = intersect(a, b)
                if both and (is_wide or len(left) * len(right) == 1 or not self._is_empty(both, depth=1)):
                    product.append(both)
        return product

    def _expand(self, schema: Schema, is_wide: bool) -> list[Constraints]:
        """The alternatives of a subschema. Wide ones allow every valid value, and have no negations."""
        if (known := self._expansions.get((id(schema), is_wide))) is not None:
            return known
        subschema = self._reader.read(schema, is_wide)
        alternatives = [subschema.own] if subschema.own else []
        steps = [step for each in subschema.combinations for step in self._steps(each)]
        for step in reversed([each for each in steps if each.is_first]):
            alternatives = self._apply(step, alternatives, is_wide)
        for step in (each for each in steps if not each.is_first):
            alternatives = self._apply(step, alternatives, is_wide)
        if (rest := subschema.unevaluated) is not None and not is_wide:
            alternatives = [_with_unevaluated(each, rest) for each in alternatives]
        if subschema.is_nullable:
            alternatives = [*alternatives, Constraints(types=NULL)]
        self._expansions[id(schema), is_wide] = alternatives
        return alternatives

    def _steps(self, combination: Combination) -> list[Combination]:
        """An `allOf` is applied schema by schema, so that the keywords beside it can prune each product."""
        if combination.kind != "all":
            return [combination]
        return [replace(combination, schemas=[each]) for each in self.conjunction(combination.schemas)]

    def _apply(self, step: Combination, alternatives: list[Constraints], is_wide: bool) -> list[Constraints]:
        if len(alternatives) > _MANY_ALTERNATIVES and not self._is_strict:
            return alternatives
        expanded = self._expand_combination(step, is_wide)
        product = self._product(*((expanded, alternatives) if step.is_first else (alternatives, expanded)), is_wide)
        if len(product) > _MANY_ALTERNATIVES and len(alternatives) > 1 and len(expanded) > 1:
            return [each for each in product if self._without_negations([each]) != Solution([])]
        return product

    def _expand_combination(self, combination: Combination, is_wide: bool) -> list[Constraints]:
        schemas, source = combination.schemas, combination.source
        if combination.kind == "all":
            return self._expand_all(schemas, is_wide)
        if combination.kind == "none":
            if any(self._reader.canonical(each) is True for each in schemas):
                return []
            source = self._reader.origin(source)
            return [ANYTHING if is_wide else Constraints(negations=tuple(Negation(each, source) for each in schemas))]
        if is_wide and source.keyword not in ("anyOf", "oneOf", "enum", "const"):
            return [ANYTHING]  # conditions seldom tell subschemas apart, and each would double the alternatives
        branches = [self._expand(self._reader.canonical(each), is_wide) for each in schemas]
        if is_wide:
            return [each for branch in branches for each in branch]
        branches = [[_with_discriminator(each, source) for each in branch] for branch in branches]
        is_exclusive = combination.kind == "one" and (self._is_strict or len(schemas) <= _MANY_ALTERNATIVES)
        if is_exclusive and not self._are_tagged(schemas, branches):
            if len(schemas) > _MAX_UNTAGGED_BRANCHES:
                raise KeywordError(source, f"can have only {_MAX_UNTAGGED_BRANCHES} branches without a discriminator")
            others = [Negation(each, source) for each in schemas]
            for at, branch in enumerate(branches):
                branches[at] = [
                    replace(each, negations=(*each.negations, *others[:at], *others[at + 1 :])) for each in branch
                ]
        alternatives = [each for branch in branches for each in branch]
        return list({id(each): each for each in alternatives}.values())

    def _are_tagged(self, schemas: list[Schema], branches: list[list[Constraints]]) -> bool:
        """Whether branches are distinct constants, or objects with a distinct constant in one required property.

        These usual cases take linear time here, where subtraction compares every pair.
        """
        wide = [self._expand(self._reader.canonical(each), is_wide=True) for each in schemas]
        narrow = [each for branch in branches for each in branch]

        def tags(constraints: Constraints, name: str | None) -> list[Scalar | None]:
            if name is None:
                return [None] if constraints.values is None else list(constraints.values)
            inner = self._expand_all(self.property_schemas(constraints, name), is_wide=True)
            return [tag for each in inner for tag in tags(each, None)]

        are_objects = bool(narrow) and all(each.types == OBJECT for each in narrow)
        for name in narrow[0].required[:4] if are_objects else [None]:
            if name is None or all(name in each.required for each in narrow):
                counts = Counter(tag for branch in wide for tag in {tag for each in branch for tag in tags(each, name)})
                if None not in counts and all(count == 1 for count in counts.values()):
                    return True
        return False

    def _is_empty(self, constraints: Constraints, depth: int = _OVERLAP_DEPTH) -> bool:
        """Whether it is certain that no value meets the constraints."""
        if constraints.values is not None:
            return not any(self.may_match(constraints, each) for each in constraints.values)
        if constraints.types - OBJECT - ARRAY - STRING:
            return False
        if "string" in constraints.types and not (constraints.patterns and self.strings.is_empty(constraints)):
            return False
        if "array" in constraints.types:
            indexes = range(min(constraints.min_items, constraints.prefix_length() + 1))
            if not any(self._have_no_value(self.conjunction(constraints.item_schemas(at)), depth) for at in indexes):
                return False
        return "object" not in constraints.types or any(
            self._have_no_value(self.property_schemas(constraints, name), depth) for name in constraints.required
        )

    def _have_no_value(self, schemas: Conjunction, depth: int) -> bool:
        if len(schemas) < 2 or not depth:
            return schemas == (False,)
        if (key := (depth, *map(id, schemas))) not in self._emptiness:
            alternatives = self._expand_all(schemas, is_wide=True)
            self._emptiness[key] = all(self._is_empty(each, depth - 1) for each in alternatives)
        return self._emptiness[key]

    def may_match(self, constraints: Constraints, scalar: Scalar) -> bool:
        """Whether one of the constraints' `values` may also meet their patterns and formats."""
        if scalar[0] != "string" or not (constraints.patterns or constraints.formats):
            return True
        return self.strings.matches(constraints, scalar[1]) is not False

    def _without_negations(self, alternatives: list[Constraints]) -> Solution:
        solution = Solution([])
        for alternative in alternatives:
            pieces = [replace(alternative, negations=()) if alternative.negations else alternative]
            for negation in alternative.negations:
                before = self._omissions
                rest = self._subtract_from_all(pieces, negation.schema)
                if self._omissions > before and not self._is_strict and not rest:
                    continue
                if self._omissions > before:
                    solution.narrowed_by = negation.source
                pieces = rest
            solution.alternatives += pieces
        return solution

    def _subtract_from_all(self, pieces: list[Constraints], schema: Schema) -> list[Constraints]:
        rest = list(islice((each for piece in pieces for each in self._subtract(piece, schema)), _MAX_SPLITS + 1))
        self._omissions += len(rest) > _MAX_SPLITS
        return rest[:_MAX_SPLITS]

    def _subtract(self, constraints: Constraints, schema: Schema) -> Iterator[Constraints]:
        """Parts of the constraints whose values do not match the schema. The parts may overlap."""
        schema = self._reader.canonical(schema)
        overlaps = [both for each in self._expand(schema, is_wide=True) if (both := intersect(constraints, each))]
        shared = frozenset(
            kind
            for both in overlaps
            for kind in both.types
            if (part := replace(both, types=frozenset({kind})).pruned()) and not self._is_empty(part)
        )
        if shared & NUMBERS and constraints.values is None and constraints.types >= NUMBERS:
            self._omissions += "fraction" not in shared  # llguidance has no type for the numbers that are no integers
            shared |= NUMBERS
        if not shared:
            yield constraints
            return
        if constraints.values is not None:
            matched = {value for both in overlaps for value in both.values or () if self.may_match(both, value)}
            apart, inside = Constraints(excluded=frozenset(matched)), Constraints(values=dict.fromkeys(sorted(matched)))
        else:
            apart, inside = Constraints(types=ALL_TYPES - shared), Constraints(types=shared)
        if part := intersect(constraints, apart):
            yield part
        if part := intersect(constraints, inside):
            yield from self._violating_parts(part, schema)

    def _violating_parts(self, constraints: Constraints, schema: Schema) -> Iterator[Constraints]:
        subschema = self._reader.read(schema, is_wide=True)
        remaining = intersect(constraints, _NOT_NULL) if subschema.is_nullable else constraints
        if remaining is None:
            return
        if subschema.own is None:
            yield remaining
            return
        self._omissions += subschema.is_approximate or subschema.unevaluated is not None
        for violation in self._violations(remaining, subschema.own):
            if part := intersect(remaining, violation):
                yield part
        for combination in subschema.combinations:
            if combination.kind == "all":
                for each in combination.schemas:
                    yield from self._subtract(remaining, each)
            elif combination.kind == "none":
                for each in combination.schemas:
                    yield from self._matching_parts(remaining, each)
            else:
                self._omissions += combination.kind == "one"  # a value also violates it by matching two branches
                pieces = [remaining]
                for each in combination.schemas:
                    pieces = self._subtract_from_all(pieces, each)
                yield from pieces

    def _matching_parts(self, constraints: Constraints, schema: Schema) -> list[Constraints]:
        expanded = self._expand_all([self._reader.canonical(schema)], is_wide=False, start=constraints)
        return self._without_negations([each for each in expanded if not self._is_empty(each)]).alternatives

    def _violations(self, constraints: Constraints, other: Constraints) -> Iterator[Constraints]:
        """Conditions that each make a value violate `other`, as far as they are of use with `constraints`."""
        types = constraints.types
        lacks_fractions = constraints.values is None and "integer" in other.types  # llguidance has no type for them
        yield Constraints(types=ALL_TYPES - other.types - (NUMBERS if lacks_fractions else frozenset()))
        if other.values is not None:
            yield Constraints(excluded=frozenset(other.values))
            return
        if types & NUMBERS:
            self._omissions += not set(other.multiples) <= set(constraints.multiples) and constraints.values is None
            if other.minimum[0] > -inf:
                yield Constraints(types=NUMBERS, maximum=other.minimum)
            if other.maximum[0] < inf:
                yield Constraints(types=NUMBERS, minimum=other.maximum)
        for kind, count in ((STRING, "length"), (ARRAY, "items"), (OBJECT, "properties")):
            if low := getattr(other, f"min_{count}"):
                yield replace(Constraints(types=kind), **{f"max_{count}": low - 1})
            if (high := getattr(other, f"max_{count}")) < inf:
                yield replace(Constraints(types=kind), **{f"min_{count}": high + 1})
        if "string" in types and constraints.values is None:
            for pattern in other.patterns:
                opposite = patterns.complement(pattern)
                self._omissions += 1
                if opposite and (both := intersect(constraints, Constraints(types=STRING, patterns=(opposite,)))):
                    yield from () if self._is_empty(both) else (Constraints(types=STRING, patterns=(opposite,)),)
        if "array" in types:
            self._omissions += bool(other.items or other.is_unique)  # only the leading items are made to differ
            for at in range(other.prefix_length() + 1):
                mine = self.conjunction(constraints.item_schemas(at))
                for opposite_item in self._differences(mine, self.conjunction(other.item_schemas(at))):
                    yield Constraints(types=ARRAY, min_items=at + 1, items=(Items([*[True] * at, opposite_item]),))
        if "object" in types:
            yield from self._object_violations(constraints, other)

    def _object_violations(self, constraints: Constraints, other: Constraints) -> Iterator[Constraints]:
        for name in other.required:
            yield Constraints(types=OBJECT, absent=(name,))
        self._omissions += bool(other.names) or any(
            each.patterns or each.additional not in (None, True, {}) for each in other.members
        )
        for name in dict.fromkeys(constraints.listed_names() + other.listed_names()):
            mine, theirs = self.property_schemas(constraints, name), self.property_schemas(other, name)
            for opposite in self._differences(mine, theirs):
                yield Constraints(types=OBJECT, required=(name,), members=(Members({name: opposite}),))

    def _differences(self, mine: Conjunction, theirs: Conjunction) -> Iterator[Schema]:
        """For each of `theirs` that a value of `mine` can violate, the schema that makes it do so."""
        check_time()
        for schema in theirs if theirs and not self._have_no_value(mine, _OVERLAP_DEPTH) else ():
            if any(schema is each for each in mine):
                continue
            if schema is False or self._have_no_value((*mine, schema), _OVERLAP_DEPTH):
                yield True
                return
            opposite = self._opposites.setdefault(id(schema), {"not": schema})
            solution = self.solve((*mine, opposite))
            self._omissions += solution.narrowed_by is not None
            if solution.alternatives:
                yield opposite


def _others(constraints: Constraints, names: Iterable[str], schema: Schema) -> Members:
    """Applies the schema to each property that has none of the names, and matches none of the constraints' patterns."""
    known = (pattern for each in constraints.members for pattern in each.patterns)
    return Members(dict.fromkeys(names, True), dict.fromkeys(known, True), schema)


def _with_unevaluated(constraints: Constraints, schema: Schema) -> Constraints:
    members = [each for each in constraints.members if not each.is_constant]
    if any(each.additional is not None for each in members):
        return constraints
    names = (name for each in members for name in each.properties)
    return replace(constraints, members=(*constraints.members, _others(constraints, names, schema)))


def _with_discriminator(constraints: Constraints, source: Source) -> Constraints:
    """Requires the tag of a discriminated union. Pydantic needs it, even where it has a default and looks optional."""
    discriminator = source.schema.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(name, str) and any(name in each.properties for each in constraints.members):
        return intersect(constraints, Constraints(required=(name,))) or constraints
    return constraints
