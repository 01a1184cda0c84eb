"""What each constraint allows, by llguidance's own matcher."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation.options import StructuredOutputOptions
from kvrelay.router.grammar.lark import MAX_LINKS
from kvrelay.router.http.bodies import convert

BYTES = LLTokenizer("byte")
PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "legs": {"type": "array", "items": {"$ref": "#/$defs/a"}},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
    "$defs": {"a": {"enum": [1, "é\x7f", None]}},
}
LISTED = {"properties": {"a": {}}}
TAG = {"structures": [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}], "triggers": ["<f="]}


def matcher(**fields):
    return LLMatcher(BYTES, convert(fields, StructuredOutputOptions).grammar().text, log_level=0)


def allows(text, **fields):
    each = matcher(**fields)
    assert not each.is_error(), each.get_error()
    return each.consume_tokens(list(text.encode())) and each.is_accepting()


def ref_chain(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 1}}}


def rule_chain(length, start, sign):
    return (
        f"{start} {sign} a0\n" + "".join(f"a{at} {sign} a{at + 1}\n" for at in range(length)) + f'a{length} {sign} "1"'
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": PET},
        {"json_schema": json.dumps(PET), "regex": "", "response_format": {"type": "text"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "strict": None, "schema": PET}}},
        {"response_format": {"type": "json_object", "schema": PET}},
        {"ebnf": f"start: %json {json.dumps(PET)} // %json"},
    ],
)
def test_every_walk_through_a_schema_is_valid_json_on_one_line(fields):
    rng = random.Random(0)
    for _ in range(20):
        each, text = matcher(**fields), b""
        while not each.is_stopped():
            token = rng.choice([at for at, bias in enumerate(each.compute_logit_bias()) if bias])
            assert each.consume_token(token)
            text += bytes([token])
        jsonschema.validate(json.loads(text), PET)
        assert b"\n" not in text


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, ['{"a": [1,2]}', "{}"], ["[]", "{ }", '{"a":  1}', "{} "]),
        ({"json_schema": {"items": LISTED}}, ['[{"a": 1}]'], ['[{"a": 1, "b": 2}]']),
        ({"json_schema": LISTED | {"additionalProperties": True}}, ['{"a": 1, "b": 2}'], []),
        ({"json_schema": LISTED | {"required": ["b"]}}, ['{"a": 1, "b": 2}'], ['{"a": 1}']),
        ({"json_schema": {"$defs": {"x": LISTED}, "$ref": "#/$defs/x", "required": ["b"]}}, ['{"b": 2}'], ["{}"]),
        ({"json_schema": {"type": "object", "propertyNames": {"type": "string"}}}, ['{"a": 1}'], ["[]"]),
        ({"json_schema": {"items": {"format": "path"}, "uniqueItems": False}}, ['["a", "a"]'], []),
        ({"json_schema": {"allOf": [{"oneOf": [{"type": "string", "format": "path"}]}]}}, ['"a"'], ["1"]),
        ({"json_schema": {"items": {"maxLength": 1.0}, "minItems": 1.0}}, ['["a"]'], ["[]", '["ab"]']),
        ({"json_schema": {}}, ["1", "[]"], ["a"]),
        ({"json_schema": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}}, ["1"], ["2"]),
        ({"regex": "^a/\\d+\n$"}, ["a/12\n"], ["a/\n", "a/٣\n"]),
        ({"ebnf": '\ufeff# plural\r\nroot ::= a-word "s"\r\na-word ::= [a-z]+'}, ["cats", "ss"], ["s", "cat"]),
        ({"ebnf": 'root ::= "\\u00e9\\n#"\n  | [^\\]a-c&&-]{2} | "\\"" . |'}, ["é\n#", "xy", '"\n', ""], ["x]", "x-"]),
        ({"ebnf": 'root ::= ("(" root ")" | Ab | ab)*\nAb ::= "1"\nab ::= "2"'}, ["(1(2))()"], ["(()"]),
        ({"ebnf": 'root ::= word "s" | "(" root ")"\nword ::= [a-z]+'}, ["cats", "((ss))"], ["s", "(cat)"]),
        (
            {"ebnf": 'root ::= a "ü"* "é" | c "!"\na ::= "(" a ")" | c\nc ::= "<" d\nd ::= [à-ü]{1,}'},
            ["<àé", "(<é)é", "<é!"],
            ["<é", "<à"],
        ),
        ({"ebnf": 'start: "stop=" NUMBER+\nNUMBER: /[0-9]/'}, ["stop=12"], ["stop="]),
        ({"structural_tag": json.dumps(TAG)}, ["", "a <f <f=a>1</f> b<f=a>2</f>"], ["<f=b>", "<f=a>x", "<f=a>1"]),
        ({"response_format": {"type": "structural_tag", **TAG}}, ["a<f=a>1</f>"], ["a<f=a></f>"]),
        ({"json_schema": ref_chain(4000)}, ["1"], ["2"]),
        ({"ebnf": rule_chain(MAX_LINKS - 2, "root", "::=")}, ["1"], ["2"]),
    ],
)
def test_a_constraint_allows_just_its_language(fields, good, bad):
    assert [text for text in good + bad if allows(text, **fields)] == good


def test_a_rule_that_can_end_stays_a_lexeme():
    text = 'root ::= ws ws word "é" | "(" root ")"\nword ::= [^é]+\nws ::= " "*'
    assert convert({"ebnf": text}, StructuredOutputOptions).grammar().text.count("\nr_") == 1


NUMBER = {"type": "integer", "nullable": True}
ONE = {"$defs": {"one": {"const": 1}}}


@pytest.mark.parametrize(
    "schema",
    [
        NUMBER,
        {"type": ["integer"], "minimum": 1, "x-nullable": True},
        {"type": "INTEGER", "format": "enum", "enum": ["1"], "nullable": True},
        {"type": ["integer", "null"], "enum": [1], "nullable": True},
        {"const": 1, "nullable": True},
        {"$ref": "#/$defs/one", "nullable": True} | ONE,
        {"allOf": [{"$ref": "#/$defs/one"}], "nullable": True} | ONE,
        {"oneOf": [{"const": 1}, {"type": "null"}], "nullable": True},
        {"any_of": [{"type": "INTEGER"}, {"type": "BOOLEAN"}], "nullable": True},
        {"anyOf": [NUMBER, {"type": "boolean"}]},
        {"$ref": "#/components/schemas/a~1b", "components": {"schemas": {"a/b": NUMBER}}},
        {"ref": "#/defs/a", "defs": {"a": NUMBER}},
        {"$ref": "#/$defs/a/allOf/0", "$defs": {"a": {"allOf": [NUMBER], "nullable": True}}},
    ],
    ids=json.dumps,
)
def test_nullable_allows_null_and_nothing_else(schema):
    assert [text for text in ("1", "null", '"a"') if allows(text, json_schema=schema)] == ["1", "null"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "nullable": False}, ["1"], ["null"]),
        ({"properties": {"nullable": NUMBER}}, ['{"nullable": null}'], ['{"nullable": true}']),
        ({"const": {"nullable": True, "type": "A"}}, ['{"nullable": true, "type": "A"}'], ["null"]),
        ({"type": "object", "nullable": True} | LISTED, ["null", '{"a": 1}'], ['{"b": 1}']),
        ({"additionalProperties": NUMBER}, ['{"a": null}'], ['{"a": true}']),
        ({"items": [{"const": 1}], "additionalItems": NUMBER}, ["[1, null]"], ["[null]"]),
        ({"prefixItems": [NUMBER], "additionalItems": False}, ["[null, true]"], ["[true]"]),
        ({"type": "ARRAY", "min_items": "1", "maxItems": "1", "max_length": None}, ["[1]"], ["[]", "[1, 2]"]),
        (
            {"properties": {"a": {}, "b": {}}, "propertyOrdering": ["b", "a"]},
            ['{"b": 1, "a": 1}'],
            ['{"a": 1, "b": 1}'],
        ),
        ({"properties": {"a": {"type": "any", "required": True}, "b": {"required": False}}}, ['{"a": 1}'], ["{}"]),
        ({"type": "integer", "divisibleBy": 3, "minimum": 0, "exclusiveMinimum": True}, ["3"], ["0", "4"]),
        ({"type": "integer", "format": "int32", "minimum": 0}, ["2147483647"], ["2147483648", "-1"]),
        ({"type": "integer", "format": "int64", "maximum": 2**63 - 1}, [str(-(2**53))], [str(2**63)]),
        ({"items": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}}, ["[1]"], ["[2]"]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_the_keywords_of_other_dialects_are_honoured(schema, good, bad):
    assert [text for text in good + bad if allows(text, json_schema=schema)] == good


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("json_schema", "{", "truncated"),
        ("json_schema", "[]", "object"),
        ("json_schema", '{"a":' * 30_000, "nested"),
        ("json_schema", {"title": "a" * 2**18}, "limit"),
        ("json_schema", {"x-guidance": {"lenient": True}}, "x-guidance"),
        ("json_schema", {"items": {"extends": NUMBER}}, "`extends`"),
        ("json_schema", {"disallow": "null"}, "`disallow`"),
        ("json_schema", {"nullable": "yes"}, "`nullable`"),
        ("json_schema", {"min_items": 1, "minItems": 2}, "`min_items`"),
        ("json_schema", {"enum": [2**53 + 1]}, "`enum`"),
        ("regex", "a" * 2**18, "limit"),
        ("regex", "a\\", "backslash"),
        ("ebnf", "root ::= a", "'a' is not defined"),
        ("ebnf", 'a ::= "a"', "'root' is not defined"),
        ("ebnf", 'root ::= "a"\nroot ::= "b"', "line 2"),
        ("ebnf", 'root ::= "a', "line 1"),
        ("ebnf", "root ::= [\\d]", "\\d"),
        ("ebnf", 'root ::= "\\UFFFFFFFF"', "range"),
        ("ebnf", 'root ::= "\\ud800"', "surrogate"),
        ("ebnf", rule_chain(4000, "root", "::="), "rules"),
        ("ebnf", rule_chain(4000, "start", ":"), "rules"),
        ("ebnf", 'start: %json {"x-guidance": {"lenient": true}}', "x-guidance"),
        ("ebnf", '%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "%llguidance"),
        ("ebnf", "start: a\na[temperature=2]: /a/", "temperature"),
        ("structural_tag", {"type": "structural_tag", "format": {"type": "any_text"}}, "`format`"),
        ("structural_tag", TAG | {"triggers": ["<g"]}, "<g"),
        ("structural_tag", TAG | {"triggers": ["<", "<f"]}, "exactly one"),
        ("response_format", {"type": "structural_tag", "at_least_one": True, **TAG}, "at_least_one"),
        ("response_format", {"type": "structural_tag"}, "structures"),
        ("response_format", {"type": "json_schema", "json_schema": {"name": "a"}}, "json_schema.schema"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_refused_by_name(field, value, cause):
    with pytest.raises(RequestError, match=f"^`{field}`") as caught:
        matcher(**{field: value})
    assert cause in str(caught.value)


def test_there_is_one_constraint_at_most():
    assert convert({"regex": "", "response_format": {"type": "text"}}, StructuredOutputOptions).grammar() is None
    with pytest.raises(RequestError, match="`regex` and `response_format`"):
        matcher(regex="a", response_format={"type": "json_object"})
