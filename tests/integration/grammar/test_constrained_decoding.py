"""Grammars from a `Submit` to the last token, on real nodes with real grammar workers."""

import json

import jsonschema
import pytest
from tokenizers import Tokenizer

from kvrelay.protocol.sampling_params import Grammar, SamplingParams, SequenceOptions
from kvrelay.router.grammar import lark
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, random_model, save

SHIP = {
    "type": "object",
    "properties": {"port": {"type": "string", "maxLength": 8}, "berth": {"enum": [1, 2]}},
    "required": ["port", "berth"],
}
END_OF_TURN = 500  # the router's stop token, which the model's config does not name


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """Its tokenizer has one token more than the model."""
    folder = save(random_model(), tmp_path_factory.mktemp("constrained"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    harness = InProcessNodes(folder)
    harness.tokenizer = tokenizer
    return harness


def answer(harness, prompt, prefix, delivered=(), handed_off=True):
    options = SequenceOptions(len(prompt), grammar=Grammar(f"start: {lark.json(SHIP)}", "json_schema", prefix))
    sampling = SamplingParams(100, temperature=1.0, seed=1, stop_ids=frozenset([END_OF_TURN]))
    result = harness.submit([*prompt, *delivered], sampling, handed_off, options=options)
    harness.run()
    return result


@pytest.mark.parametrize("prefix", ["", '{"port": "', '{\n  "port": "Bre'])
def test_prefix_and_reply_are_valid_together_across_a_hand_off_and_a_retry(harness, prefix):
    prompt = fresh_prompt(20)
    whole = answer(harness, prompt, prefix)
    assert (whole.finish, whole.tokens[-1]) == ("stop", END_OF_TURN)
    jsonschema.validate(json.loads(prefix + harness.tokenizer.decode(whole.tokens[:-1])), SHIP)
    assert answer(harness, prompt, prefix, handed_off=False).tokens == whole.tokens
    assert answer(harness, prompt, prefix, delivered=whole.tokens[:3]).tokens == whole.tokens[3:]


def test_a_complete_answer_prefix_ends_at_once_and_an_invalid_one_is_refused(harness):
    assert answer(harness, fresh_prompt(20), '{"port": "", "berth": 1}').tokens == [END_OF_TURN]
    assert "`continue_final_message`" in answer(harness, fresh_prompt(20), "[").refusal
