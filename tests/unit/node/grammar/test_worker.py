"""What a grammar worker's masks allow, over a vocabulary with added and special tokens."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, normalizers

from kvrelay.bench.shapes import write_tokenizer
from kvrelay.node.grammar.messages import GrammarError, MaskBatch, MaskRequest, MatcherSpec
from kvrelay.node.grammar.worker import GrammarVocabulary, GrammarWorker
from kvrelay.protocol.reply_formats import QWEN
from kvrelay.protocol.sampling_params import Grammar
from kvrelay.router.chat.tool_choice import FunctionDefinition, ToolSelection
from kvrelay.router.chat.tool_grammar import tool_call_grammar
from kvrelay.router.generation.options import StructuredOutputOptions
from kvrelay.router.http.bodies import convert

THINK, END_THINK, EOS, END_OF_TURN, PLAIN_ADDED, SIZE = range(400, 406)
SHIP = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 8},
        "berth": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["port", "berth"],
}


class Model:
    """Samples uniformly from each mask."""

    def __init__(self, folder, size=SIZE):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.size, self._matchers = size, GrammarWorker(GrammarVocabulary(folder, size))

    def allowed(self, grammar, tokens=(), stop_ids=(EOS,)):
        """From a new matcher, as after a move."""
        return self._ask(MaskRequest(0, MatcherSpec(grammar, list(stop_ids), False), list(tokens)))

    def replies(self, grammar, stop_ids=(EOS,), count=5):
        for seed in range(count):
            rng = random.Random(seed)
            tokens = [rng.choice(self.allowed(grammar, (), stop_ids))]
            while tokens[-1] not in stop_ids:
                assert len(tokens) < 300
                allowed = self._ask(MaskRequest(0, None, tokens[-1:]))
                tokens.append(rng.choice(allowed))
            assert tokens[-1] in self.allowed(grammar, tokens[:-1], stop_ids)
            yield self.tokenizer.decode(tokens[:-1], skip_special_tokens=True)

    def _ask(self, order):
        [answer] = self._matchers.compute_masks(MaskBatch([order], [], 0, 0))
        if answer.mask is None:
            raise GrammarError(answer.error)
        assert len(answer.mask) == -(-self.size // 32) * 4
        return np.unpackbits(np.frombuffer(answer.mask, np.uint8), bitorder="little").nonzero()[0].tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    write_tokenizer(THINK, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("[END]", lstrip=True)])
    tokenizer.add_tokens(["yesno"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder)


def grammar(prefix="", **fields):
    made = convert(fields, StructuredOutputOptions).grammar()
    return Grammar(made.text, made.field, prefix)


def test_the_masks_after_draft_tokens_end_at_one_that_is_not_allowed_and_do_not_advance_the_matcher(folder, model):
    worker = GrammarWorker(GrammarVocabulary(folder, SIZE))
    a, b, x = (model.tokenizer.token_to_id(letter) for letter in "abx")

    def ask(*request):
        return worker.compute_masks(MaskBatch([MaskRequest(0, *request)], [], 0, 0))[0]

    spec = MatcherSpec(grammar(regex="a+b+c+"), [EOS], False)
    ahead = ask(spec, [], (a, b, x, b))
    assert [ahead.mask, *ahead.draft_masks] == [ask(None, tokens).mask for tokens in ([], [a], [b])]
    assert len({ahead.mask, *ahead.draft_masks}) == 3


@pytest.mark.parametrize(
    "prefix",
    [
        '{"port": "',
        '{"port":"Le Hav',
        '{\n    "port" : "',
        '\n {\t"port": "Br",\r\n\t"berth": 1 ',
        '{"port": "<think>',
        '{"port": "\\u00e9',
        '{"port": "e\u0301',
        '{"berth": 4, "po',
        '{\n  "be',
        " ",
    ],
)
def test_a_json_prefix_and_its_reply_are_valid_together(model, prefix):
    for reply in model.replies(grammar(prefix, json_schema=SHIP)):
        jsonschema.validate(json.loads(prefix + reply), SHIP)


def test_a_reply_to_json_that_was_begun_on_one_line_stays_on_it(model):
    assert not any("\n" in reply for reply in model.replies(grammar('{"port": "a b', json_schema=SHIP)))


@pytest.mark.parametrize("prefix", ['{"port": "a", "berth": 1}', '{\n "port": "a",\n "berth": 1\n}\n'])
def test_an_answer_prefix_that_is_complete_can_only_end(model, prefix):
    assert model.allowed(grammar(prefix, json_schema=SHIP)) == [EOS]


@pytest.mark.parametrize(
    ("prefix", "fields", "pattern"),
    [
        ("ab", {"regex": "abc[de]"}, "c[de]"),
        ("<think>", {"regex": "<think>[ab]"}, "[ab]"),
        ("(( ", {"ebnf": 'root ::= "(" root ")" | " "'}, r"\)\)"),
        ("<think>a</think>", {"ebnf": 'start: <think> /[a-z]*/ </think> %json {"const": 1}'}, "1"),
        ("<think></think>\n[ ", {"ebnf": 'start: <think> </think> %json {"const": [1]}'}, r"1\s?\] ?"),
    ],
)
def test_any_grammar_continues_from_an_answer_prefix(model, prefix, fields, pattern):
    assert all(re.fullmatch(pattern, reply) for reply in model.replies(grammar(prefix, **fields)))


@pytest.mark.parametrize(
    ("prefix", "fields"),
    [
        ("Sure! ", {"json_schema": SHIP}),
        ('{"port": 1', {"json_schema": SHIP}),
        ('{"port": "a\n', {"json_schema": SHIP}),
        ('{"port": "a", "berth": 1 2', {"json_schema": SHIP}),
        ('{"port": "a", "berth": 1} and', {"json_schema": SHIP}),
        ('"a b', {"json_schema": {"type": "string", "pattern": "^[a-z]+$"}}),
        ("a b", {"regex": "[a-z]+"}),
        ("ab", {"regex": "a"}),
    ],
)
def test_a_prefix_that_starts_no_valid_answer_is_refused(model, prefix, fields):
    with pytest.raises(GrammarError, match="continue_final_message"):
        model.allowed(grammar(prefix, **fields))


@pytest.mark.parametrize("text", ["<think>", "a</think>b", "<|endoftext|>", "a [END]", "yesno", "e\u0301"])
def test_a_literal_is_matched_as_text_whatever_the_tokenizer_makes_of_it(model, text):
    quoted, pattern = json.dumps(text, ensure_ascii=False), re.escape(text).replace("\\ ", " ")
    for fields, expected in [
        ({"regex": f"{pattern}[a-z]{{3}}{pattern}(yes|no)"}, f"{pattern}[a-z]{{3}}{pattern}(yes|no)"),
        ({"ebnf": f"root ::= {quoted} [ab]"}, f"{pattern}[ab]"),
        ({"ebnf": f"start: /[ab]/ {quoted}"}, f"[ab]{pattern}"),
        ({"json_schema": {"enum": [text, f"x{text}"]}}, f'"x?{pattern}"'),
        ({"json_schema": {"type": "string", "pattern": f"^{pattern}$"}}, f'"{pattern}"'),
        ({"json_schema": {"const": {text: text}}}, f'{{"{pattern}": ?"{pattern}"}}'),
    ]:
        assert all(re.fullmatch(expected, reply) for reply in model.replies(grammar(**fields), count=3))


def test_an_answer_ends_with_any_of_its_own_stop_tokens_and_only_once_it_is_complete(model):
    seven, digits = model.tokenizer.token_to_id("7"), set(map(model.tokenizer.token_to_id, "0123456789"))
    stop_ids, two_or_more = (END_OF_TURN, THINK, seven), grammar(regex="[0-9]{2,}")
    assert set(model.allowed(two_or_more, [seven + 1], stop_ids)) == digits - {seven}
    assert set(model.allowed(two_or_more, [seven + 1] * 2, stop_ids)) == digits | {END_OF_TURN, THINK}
    assert model.allowed(grammar(regex="8"), [seven + 1], stop_ids) == sorted(stop_ids)


def test_the_text_of_a_stop_token_is_spelled_with_other_tokens(model):
    assert set(model.replies(grammar(regex="yesno!"), (EOS, PLAIN_ADDED))) == {"yesno!"}


def test_a_stop_token_that_the_grammar_names_may_be_sampled(model):
    assert model.allowed(grammar(ebnf='start: <think> "a"'), (), (EOS, THINK)) == [THINK]


def test_stop_tokens_that_leave_no_way_to_a_complete_answer_are_refused(model):
    a = model.tokenizer.token_to_id("a")
    with pytest.raises(GrammarError, match="needs a token of `stop_token_ids`"):
        model.allowed(grammar(regex="ab"), (), (EOS, a))
    with pytest.raises(GrammarError, match="no EOS token"):
        model.allowed(grammar(regex="a"), [a], ())


@pytest.mark.parametrize("size", [384, SIZE - 1, 416, 500])
def test_the_model_may_have_fewer_or_more_logits_than_the_tokenizer_has_tokens(folder, size):
    model, stop_ids = Model(folder, size), (300, 1000)
    assert max(model.allowed(grammar(regex="(?s).*"), (), stop_ids)) == (
        PLAIN_ADDED if size >= SIZE else min(size, THINK) - 1
    )
    assert set(model.replies(grammar(regex="yesno ex"), stop_ids)) == {"yesno ex"}


def test_a_matcher_that_exhausts_its_lexer_does_not_fail_later_ones(model):
    exponential = grammar(regex="[ab]*a[ab]{20}!")
    noise = random.Random(0).choices([model.tokenizer.token_to_id(letter) for letter in "ab"], k=100_000)
    with pytest.raises(GrammarError, match="lexer error"):
        model.allowed(exponential, noise)
    assert model.allowed(exponential, noise[::-1][:100])


def required_call(parameters, strict=None):
    offer = ToolSelection(
        [FunctionDefinition("odd", parameters=parameters, strict=strict), FunctionDefinition("dock", parameters=SHIP)],
        True,
        True,
    )
    return Grammar(tool_call_grammar(offer, QWEN, None, {}), "tools")


def takes(model, grammar, name, arguments):
    call = QWEN.render([(name, arguments)])
    try:
        return model.allowed(Grammar(grammar.text, grammar.field, call)) == [EOS]
    except GrammarError as error:
        assert "no valid answer starts" in str(error)
        return False


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "^[0-9]{4}(?!0)$"},
        {"type": "string", "pattern": r"(a)\1"},
        {"type": "str"},
        "string",
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"minLength": 5, "maxLength": -1},
        {"type": "string", "enum": []},
        {"patternProperties": {"a": {"type": "string"}, "ab": {}}},
        {"extends": {}},
    ],
    ids=json.dumps,
)
def test_a_tool_that_is_not_strict_loses_only_the_keywords_that_cannot_be_enforced(model, odd):
    properties = {"code": odd, "day": {"type": "string", "pattern": "^[a-z]+$"}}
    parameters = {"type": "object", "properties": properties, "required": ["code", "day"]}
    lenient = required_call(parameters)
    assert takes(model, lenient, "odd", {"code": "12345", "day": "a"})
    assert not takes(model, lenient, "odd", {"code": "12345", "day": "1"})
    assert not takes(model, lenient, "dock", {})
    with pytest.raises((GrammarError, ValueError)):
        model.allowed(required_call(parameters, strict=True))


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "dict", "properties": {"a": {}}},
        {"type": "array", "minItems": 1},
        {"x-guidance": {"odd": 1}},
        {"description": "a" * 2**18, "properties": {"a": {}}},
        {"properties": {"a": False}, "required": ["a"]},
        {"properties": {"a": {"min_items": 1, "minItems": 2}}},
        {"properties": {"a": {}}, "allOf": [{"$ref": "#"}]},
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_tool_that_is_not_strict_can_be_called_whatever_its_schema(model, parameters):
    lenient = required_call(parameters)
    assert takes(model, lenient, "odd", {"a": 1})
    assert not takes(model, lenient, "odd", None)
    assert not takes(model, lenient, "dock", {})
