"""What translated JSON schemas allow under llguidance's own masks, with `jsonschema` and Pydantic as the references."""

import asyncio
import datetime
import enum
import gc
import json
import random
import re
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel, Field

from kvrelay.protocol.errors import RequestError
from kvrelay.router.grammar import lark
from kvrelay.router.grammar.json_schema import time_limit

BYTES = LLTokenizer("byte")
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
# Pieces that a uniform choice of bytes would seldom spell.
PIECES = [each.encode() for each in ("9" * 18, "0" * 18, "\\u0061", '\\n"', 'a"', 'b"', "é", "٣", "-02-29", "60")]
DECIMALS = [0, 0.001, 0.05, 0.1, 0.15, 0.155, 0.9, 0.95, 0.99, 1, 1.05, 1.5, 2, 9, 9.9, 10, 10.25, 99, 99.9, 100]
WEIGHTS = [
    12 if chr(at) in '"{}[],' else 4 if chr(at) in "abc012tfn-" else 1 if at < 128 else 0.03 for at in range(256)
]


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """As in a router. A full collection of this process's heap would count towards a translation's CPU time."""
    gc.freeze()
    yield
    gc.unfreeze()


def compiled(schema, is_strict=True):
    return LLMatcher(BYTES, f"start: {lark.json(schema, is_strict)}", log_level=0)


def allowed(schema, texts, is_strict=True):
    start = compiled(schema, is_strict)
    assert not start.is_error(), start.get_error()
    return [
        text
        for text in texts
        if (each := start.deep_copy()).consume_tokens(list(text.encode())) and each.is_accepting()
    ]


def outputs(start, rng, count):
    """Random walks under the masks, without those that do not finish soon."""
    for _ in range(count):
        matcher, text = start.deep_copy(), b""
        while len(text) < 1500:
            if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.3):
                yield text.decode()
                break
            piece = matcher.compute_ff_bytes() or (rng.choice(PIECES) if rng.random() < 0.25 else b"")
            if not piece or matcher.validate_tokens(list(piece)) < len(piece):
                choices = [at for at, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
                if not choices and matcher.is_accepting():  # only EOS is left
                    continue
                piece = bytes(rng.choices(choices, [WEIGHTS[at] for at in choices]))
            assert matcher.consume_tokens(list(piece))
            text += piece


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def distinct(values, **keywords):
    return {"type": "array", "uniqueItems": True, "items": {"enum": list(values)}, **keywords}


ABC = record(a=INTEGER, b=INTEGER, c=INTEGER)
TREE = record(a={"$ref": "#/$defs/tree", "required": ["b"]}, b=INTEGER)


@pytest.mark.filterwarnings("ignore:Possible set intersection")
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1, "c": 1}, {"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        ({"oneOf": [record(a=INTEGER), record("b", b=STRING)]}, [{"a": 1}], [{"b": ""}]),
        ({"oneOf": [record("a", a=INTEGER), record("b", b=INTEGER)]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
        ({"oneOf": [{"enum": ["ab", 1]}, STRING]}, [1, "", "a", "abc", "b"], ["ab"]),
        ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]}, [2, 6], [3, 5]),
        ({"oneOf": [STRING | {"format": "ipv4"}, STRING | {"format": "ipv6"}]}, ["1.2.3.4", "::1"], ["a"]),
        ({"oneOf": [STRING | {"pattern": "^a"}, STRING | {"pattern": "b$"}]}, ["cb"], ["ab"]),
        ({"oneOf": [{"type": "array", "items": each} for each in (STRING, INTEGER)]}, [["a"], [1, 2]], [[], [1, "a"]]),
        ({"oneOf": [{"const": at, "title": str(at)} for at in range(2000)]}, [0, 1999], [2000]),
        ({"oneOf": [record("k", k={"const": at}) for at in range(300)]}, [{"k": 299}], [{}]),
        ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
        (record(a={"not": {}}), [{}], [{"a": 1}]),
        ({"not": {"type": ["string", "null"]}}, [1, [], {}], ["a", None]),
        (INTEGER | {"not": {"enum": [0, 2]}}, [-1, 1, 3], [0, 2]),
        (STRING | {"not": {"pattern": "^x-"}}, ["", "x", "ax-"], ["x-a"]),
        (ABC | {"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
        ({"enum": [[1], {"a": 1}, 1, True], "not": {"const": 1}}, [[1], {"a": 1}, True], [1, [], {}]),
        (ABC | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        (ABC | DRAFT_7 | {"dependencies": {"a": record(b={"const": 2})}}, [{"b": 1}, {"a": 1}], [{"a": 1, "b": 1}]),
        (
            ABC | {"if": record("a", a={"const": 1}), "then": {"required": ["b"]}, "else": {"required": ["c"]}},
            [{"a": 1, "b": 1}, {"a": 2, "c": 1}, {"c": 1}],
            [{"a": 1, "c": 1}, {"a": 2, "b": 1}],
        ),
        (
            record("k", k=INTEGER)
            | {"allOf": [{"if": record(k={"const": at}), "then": {"required": [str(at)]}} for at in range(20)]},
            [{"k": 7, "7": 1}, {"k": 20}],
            [{"k": 7}],
        ),
        (distinct("abcde"), [[], ["e", "a"], list("edcba")], [["a", "a"], ["a", "b", "a"]]),
        (distinct(range(12), minItems=1), [[11], [0, 1, 5], list(range(12))], [[], [3, 3], [1, 2, 2]]),
        (distinct(range(30), maxItems=2), [[29, 0]], [[1, 1], [1, 2, 3]]),
        (distinct([1, 1.0, True]), [[1, True]], [[1, 1]]),
        ({"uniqueItems": True, "maxItems": 1}, [["a"]], [["a", "b"]]),
        ({"type": "array", "contains": STRING}, [["a", 1]], [[], [1]]),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER}, [{"b": 1}], [{"c": 1}, {"a": ""}]),
        ({"propertyNames": {"pattern": "^x"}}, [{"xa": 1}], [{"a": 1}]),
        ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
        ({"allOf": [record(a=INTEGER)], "unevaluatedProperties": STRING}, [{"a": 1, "b": ""}], [{"b": 1}]),
        ({"enum": [{"a": 1}, {"a": ""}], "unevaluatedProperties": STRING}, [{"a": ""}], [{"a": 1}]),
        (ABC | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": 1}], [{"a": 1}, {"a": 1, "b": 1, "c": 1}]),
        ({"type": "object", "minProperties": 2, "required": ["a"]}, [{"a": 1, "b": 1}], [{"a": 1}]),
        (ABC | {"minProperties": 1}, [{"b": 1}], [{}]),
        (record(a=INTEGER) | {"patternProperties": {"^[a-z]+$": NUMBER}}, [{"a": 1, "ab": 0.5}], [{"a": 0.5}]),
        ({"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}, [{"a": {"a": {"b": 1}, "b": 1}}], [{"a": {}}]),
        ({"$ref": "#one", "$defs": {"a": {"$anchor": "one", "const": 1}}}, [1], [2]),
        (
            {"$ref": "b", "$defs": {"a": STRING, "b": {"$id": "b", "$ref": "#/$defs/a", "$defs": {"a": INTEGER}}}},
            [1],
            ["a"],
        ),
        # An old draft ignores the keywords beside a `$ref`, and those of later drafts.
        (DRAFT_7 | {"not": {"$ref": "#/definitions/a", "minimum": 5}, "definitions": {"a": NUMBER}}, ["a"], [1]),
        (DRAFT_4 | {"not": {"type": "string", "const": "a"}}, [1], ["b"]),
        (STRING | {"format": "cuid2"}, ["any thing"], [1]),
        (STRING | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,}$"}, ["aB1c"], ["abc1", "aB1"]),
        (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}, ["-1.5", ".5"], ["", "-."]),
        (
            STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.org$"},
            ["a.b@c.org"],
            ["a..b@c.org"],
        ),
        (STRING | {"pattern": r"^[a&&b[]{\<$"}, ["&{<", "[{<"], ["c{<"]),
        (STRING | {"pattern": r"^\D\W\S$"}, ["é-é"], ["٣-a", "aéa", "a-\x1c"]),
        (NUMBER | {"minimum": -3.4e38, "maximum": 1.7e308}, [-1.5, 10**18], ["a"]),
        (NUMBER | {"minimum": 1e30} | {"type": ["number", "null"]}, [None], [1]),
        (STRING | {"maxLength": 2**53}, ["a"], [1]),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_schema_allows_its_valid_values_and_no_others(schema, good, bad):
    is_valid = jsonschema.validators.validator_for(schema)(schema, format_checker=jsonschema.FormatChecker()).is_valid
    assert [each for each in good + bad if is_valid(each)] == good
    texts = [json.dumps(each, ensure_ascii=False) for each in good + bad]
    assert allowed(schema, texts) == texts[: len(good)]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(a=INTEGER) | {"additionalProperties": STRING}, ['{"a": 1, "b": ""}'], ['{"a": 1, "\\u0061": ""}']),
        (record(a={"const": "\0"}) | {"additionalProperties": STRING}, ['{"a": "\\u0000"}'], ['{"\\u0061": ""}']),
        (NUMBER | {"exclusiveMaximum": 1}, ["0.999999"], ["0." + "9" * 20]),
        (NUMBER | {"exclusiveMinimum": 0}, ["0.000000000001"], ["0." + "0" * 400 + "1"]),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"']),
        ({"format": "date-time"}, ['"2024-12-31T23:59:59.5+01:00"'], ['"2024-12-31T23:59:60Z"']),
        ({"format": "uri-reference"}, ['"../a?b#c"', '"https://a.b:80/c"', '"urn:a:b"'], ['"a b"', '"[a"', '"%zz"']),
        ({"format": "json-pointer"}, ['""', '"/a~1b/0"'], ['"a"', '"/~2"']),
        ({"format": "uri-template"}, ['"https://a.b/{c}{?d,e*}"'], ['"a/{"', '"{}"']),
        ({"format": "iri"}, ['"https://a.b/c"'], ['"a"']),
        ({"format": "idn-hostname"}, ['"a-1.b"'], ['""', '"a b"', '"xn--a"', '"a-"', f'"{"a" * 64}"']),
        (
            {"format": "regex"},
            [json.dumps(each) for each in (r"^[\w.+-]+@(?:[a-z0-9-]+\.)+[a-z]{2,63}$", r"((a|b)\d{3})*?", "")],
            [json.dumps(each) for each in ("(", "a)", "*", "a**", "^*", "[z-a]", "[]", "a{2,1}", "\\", r"\q", r"\1")],
        ),
        ({"format": "hostname"}, ['"a.b"'], ['"' + "a." * 127 + 'a"']),
        ({"patternProperties": {"^a$": INTEGER}, "additionalProperties": STRING}, ['{"a": 1}'], ['{"a\\n": ""}']),
        ({"allOf": [record(a=INTEGER), record(b=INTEGER)]}, ['{"a": 1, "b": 1}'], ['{"c": 1}']),
        ({"allOf": [record(a=INTEGER)]} | record(b=INTEGER), ['{"a": 1, "b": 1}'], ['{"b": 1, "a": 1}']),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_text_that_validators_could_reject_or_that_invents_keys_is_masked(schema, good, bad):
    assert allowed(schema, good + bad) == good


@pytest.mark.parametrize(
    ("inner", "keyword", "value"),
    [
        ({"items": STRING, "uniqueItems": True}, "uniqueItems", ["a", "b"]),
        (distinct(range(13)), "uniqueItems", [2, 1]),
        ({"oneOf": [INTEGER, NUMBER]}, "oneOf", 1.5),
        ({"oneOf": [{"required": [str(at)]} for at in range(300)]}, "oneOf", {"1": 1}),
        (INTEGER | {"not": {"multipleOf": 2}}, "not", 1),
        (INTEGER | {"if": {"multipleOf": 2}, "then": False}, "if", 1),
        (record(a=INTEGER) | {"minProperties": 2}, "minProperties", {"a": 1, "b": 1}),
        ({"type": "object", "minProperties": 2}, "minProperties", {"a": 1, "b": 1}),
        ({"patternProperties": {"^a": {}}, "minProperties": 2}, "minProperties", {"a": 1, "ab": 1}),
        ({"propertyNames": {"format": "email"}}, "propertyNames", {"a@b": 1}),
        ({"patternProperties": {"a": STRING, "b": INTEGER}}, "patternProperties", {"a": ""}),
        ({"prefixItems": [INTEGER], "contains": STRING}, "contains", [1, "a"]),
        ({"pattern": r"(a)\1"}, "pattern", "aa"),
        ({"const": 0.09876334465914771}, "const", 0.09876334465914771),
        ({"$ref": "https://example.com/schema.json"}, "$ref", 1),
        ({"$dynamicRef": "#a"}, "$dynamicRef", 1),
        ({"type": "str"}, "type", "a"),
        ({"required": "a"}, "required", {}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_with_its_place_unless_the_schema_is_lenient(inner, keyword, value):
    schema = record("b", a={"anyOf": [inner, {"type": "null"}]}, b=INTEGER)
    with pytest.raises(ValueError) as caught:
        lark.json(schema)
    assert str(caught.value).startswith(f"`{keyword}` at #/properties/a/anyOf/0 ")
    texts = [json.dumps({"a": value, "b": each}) for each in (1, "1")]
    assert allowed(schema, texts, is_strict=False) == texts[:1]


def test_a_range_allows_exactly_the_numbers_in_it():
    rng = random.Random(0)
    texts = [str(sign * each) for sign in (1, -1) for each in DECIMALS if each or sign == 1]
    for _ in range(150):
        low, high = sorted(map(json.loads, rng.sample(texts, 2)))
        bounds = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        schema = NUMBER | dict(rng.sample(bounds, rng.randint(1, 2)))
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        assert allowed(schema, texts) == [each for each in texts if is_valid(json.loads(each))], schema


def test_every_output_for_the_format_regex_compiles():
    start, rng = compiled(STRING | {"format": "regex"}), random.Random(0)
    pieces = [*"()[]{}^$|*+?.-,a19 ", "(?:", "a-z", "{1,2}", "\\\\", "\\\\d", "[a]", "(a)"]
    for _ in range(500):
        matcher, text = start.deep_copy(), ""
        for piece in ['"', *rng.choices(pieces, k=12)]:
            if matcher.validate_tokens(tokens := list(piece.encode())) == len(tokens):
                matcher.consume_tokens(tokens)
                text += piece
                if matcher.validate_tokens([ord('"')]):
                    re.compile(json.loads(f'{text}"'))


def test_a_schema_without_a_valid_value_is_refused_with_the_place_of_the_conflict():
    with pytest.raises(ValueError, match=r"no value is valid for the schema at #/properties/a$"):
        lark.json(record("a", a={"allOf": [STRING, INTEGER]}))


def doubling(link):
    links = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(50)}
    return {"$ref": "#/$defs/0", "$defs": links | {"50": INTEGER}}


@pytest.mark.parametrize("link", [lambda rest: {"allOf": [rest, rest]}, lambda rest: record(a=rest, b=rest)])
def test_a_shared_subschema_is_translated_once(link):
    assert len(lark.json(doubling(link))) < 10_000


@pytest.mark.parametrize("keywords", [{"format": "date-time"}, NUMBER | {"exclusiveMaximum": 1}, {"minimum": 1}])
def test_a_schema_with_many_equal_properties_does_not_grow(keywords):
    schema = record(**{str(at): keywords for at in range(500)})
    assert len(lark.json(schema)) < len(json.dumps(schema))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (doubling(lambda rest: {"anyOf": [rest, rest | {"minimum": 1}]}), "CPU time"),
        ({"dependentRequired": {f"a{at}": [f"b{at}"] for at in range(40)}}, "CPU time"),
        ({"properties": {"a" * 100_000: {}}, "anyOf": [{"type": "object"} for _ in range(9)]}, "over the limit"),
        ({"not": {"const": "a" * 100_000}}, "too long"),
        ({"enum": ["a" * 2000 + "!"], "pattern": "^(a+)+$"}, "no value"),
        ({"$id": "a" * 100_000, "$ref": "#b"}, "`\\$id`"),
        ({"not": {"$ref": "#"}}, "nested"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_whose_translation_would_explode_is_refused(schema, cause, monkeypatch):
    monkeypatch.setattr(time_limit, "MAX_CPU_SECONDS", 0.05 if cause == "CPU time" else 60)
    with pytest.raises(RequestError, match=cause), lark.as_request_error("json_schema"):
        lark.json(schema)


def test_the_schemas_of_one_field_share_the_time_limit(monkeypatch):
    monkeypatch.setattr(time_limit, "MAX_CPU_SECONDS", 0.05)
    with pytest.raises(RequestError, match="CPU time"), lark.as_request_error("tools"):
        for _ in range(100_000):
            lark.json(ABC)


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: Annotated["Cat | Dog", Field(discriminator="kind")] | None = None


class Order(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colours: set[Colour]
    stock: dict[Colour, int]
    size: tuple[int, Annotated[float, Field(gt=0, lt=1)]]
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}\d$")]
    due: datetime.datetime
    notes: Path = Path("notes")


class Links(BaseModel):
    price: Decimal = Field(max_digits=5, decimal_places=2)
    home: pydantic.HttpUrl
    database: pydantic.PostgresDsn
    key: pydantic.UUID4
    counts: dict[uuid.UUID, int]


ORDER = Order(
    pet=Dog(friend=Cat()),
    colours={Colour.BLUE},
    stock={Colour.RED: 1},
    size=(1, 0.5),
    code="AB1",
    due=datetime.datetime(2024, 2, 29, tzinfo=datetime.UTC),
)
KEY = uuid.UUID(int=1, version=4)
LINKS = Links(price="1.50", home="https://a.example/b", database="postgres://a/b", key=KEY, counts={KEY: 1})


@pytest.mark.parametrize("mode", ["validation", "serialization"])
@pytest.mark.parametrize("example", [ORDER, LINKS], ids=["order", "links"])
def test_a_pydantic_model_can_be_written_and_every_output_is_valid(example, mode):
    schema, text = example.model_json_schema(mode=mode), example.model_dump_json()
    assert allowed(schema, [text]) == [text]
    texts = list(outputs(compiled(schema), random.Random(0), 10))
    assert len(texts) > 5
    for each in texts:
        jsonschema.Draft202012Validator(schema).validate(json.loads(each))
        if example is ORDER:  # the schema of `Links` says less than Pydantic checks
            Order.model_validate_json(each)


def test_every_output_for_the_schema_of_an_mcp_tool_is_a_call_that_the_server_takes():
    server = MCPServer("shop")

    @server.tool()
    def place(order: Order, copies: Annotated[int, Field(ge=1)] = 1, tags: frozenset[Colour] | None = None) -> str:
        return order.code

    [tool] = asyncio.run(server.list_tools())
    calls = list(map(json.loads, outputs(compiled(tool.input_schema), random.Random(0), 10)))
    assert len(calls) > 5
    for arguments in calls:
        assert asyncio.run(server.call_tool("place", arguments)).content[0].text == arguments["order"]["code"]


def random_schema(rng, depth):
    """A schema over few names and values, so that its subschemas often overlap."""

    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.choice([True, False, {"$ref": "#/$defs/a"}])

    def value():
        return rng.choice([0, 1, 1.5, "a", "ab", "", None, True, [], [1], {"a": 1}])

    def some(choices):
        return rng.sample(choices, rng.randint(1, 2))

    patterns = ["^a", "b$", "^[ab]*$", "a", r"^\w+$", r"\W", r"^\D*$", "^(?!a)"]
    families = {
        "string": {"pattern": lambda: rng.choice(patterns), "minLength": 2, "maxLength": 2, "format": "ipv4"},
        "integer": {"minimum": 0.5, "exclusiveMaximum": 2, "multipleOf": 2},
        "number": {"exclusiveMinimum": -1 / 3, "exclusiveMaximum": 1, "maximum": 2**53 + 1},
        "any": {"enum": lambda: [value(), value(), value()], "const": value},
        "array": {
            "items": inner,
            "prefixItems": lambda: [inner()],
            "minItems": 1,
            "uniqueItems": True,
            "contains": inner,
        },
        "object": {
            "properties": lambda: {name: inner() for name in some("abc")},
            "required": lambda: some("abc"),
            "additionalProperties": inner,
            "patternProperties": lambda: {rng.choice(patterns): inner()},
            "propertyNames": lambda: random_schema(rng, 0),
            "minProperties": 2,
            "maxProperties": 2,
            "dependencies": lambda: {"a": ["b"]},
            "dependentSchemas": lambda: {"b": inner()},
            "unevaluatedProperties": inner,
        },
    }
    kind = rng.choice([*families, "object", "object"] if depth > 0 else list(families)[:4])
    keywords = [each for at, each in enumerate(families[kind].items()) if rng.random() < (0.6 if at < 2 else 0.15)]
    if depth > 0:
        lists = dict.fromkeys(["oneOf", "anyOf", "allOf"], lambda: [inner(), inner()])
        keywords += [
            each for each in (lists | dict.fromkeys(["not", "if", "then", "else"], inner)).items() if rng.random() < 0.2
        ]
    typed = {"type": kind} if kind != "any" and rng.random() < 0.6 else {}
    return typed | {name: made() if callable(made) else made for name, made in keywords}


def test_every_output_for_random_schemas_is_valid():
    checked = 0
    for seed in range(600):
        rng = random.Random(seed)
        definitions = {"$defs": {"a": {"properties": {"a": {"$ref": "#/$defs/a"}, "b": random_schema(rng, 0)}}}}
        schema = random_schema(rng, rng.randint(1, 2)) | definitions | rng.choice([{}, DRAFT_7])
        lark.json(schema, is_strict=False)
        try:
            start = compiled(schema)
        except ValueError:
            continue
        validator = jsonschema.validators.validator_for(schema)(schema, format_checker=jsonschema.FormatChecker())
        for text in outputs(start, rng, 0 if start.is_error() else 6):
            assert validator.is_valid(json.loads(text)), (schema, text)
            checked += 1
    assert checked > 2000
