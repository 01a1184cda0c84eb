"""Reasoning in each format: how it is parsed, counted and held to a budget."""

import random
import re
from types import SimpleNamespace

import pytest

from chaos.live.models import EOS, VOCAB
from kvrelay.node.grammar.messages import MaskBatch, MaskRequest, MatcherSpec
from kvrelay.node.grammar.worker import GrammarVocabulary, GrammarWorker
from kvrelay.protocol.reply_formats import QWEN, REASONING_FORMATS
from kvrelay.protocol.sampling_params import Grammar
from kvrelay.router.chat.output_events import OutputParser, ParserConfig, ReasoningDelta, TextDelta
from kvrelay.router.chat.reasoning_parser import ReasoningGrammar
from tests.support.scripted_router import marked_tokenizer

FORMATS = {tags: name for name, tags in reversed(REASONING_FORMATS.items())}
each_format = pytest.mark.parametrize("tags", FORMATS, ids=FORMATS.values())


@pytest.fixture(scope="module")
def tokenizer(chat_model, tmp_path_factory):
    """The tags of Seed-OSS and Kimi-VL are not tokens of it."""
    markers = re.findall(r"<\|\w+\|?>|<channel\|>|\[/?THINK]", " ".join(tags.markup for tags in FORMATS))
    return marked_tokenizer(chat_model, tmp_path_factory.mktemp("reasoning"), special=sorted(set(markers)))


@pytest.fixture(scope="module")
def worker(tokenizer):
    return GrammarWorker(GrammarVocabulary(tokenizer.folder, VOCAB))


def read(tokenizer, tags, tokens, step):
    config = ParserConfig(QWEN, {}, tags, tags.start, tokenizer.token_bytes)
    parser = OutputParser(config, SimpleNamespace(tokens=tokens, has_stops=False))
    push = tokenizer.detokenizer([], skip_special_tokens=False).push
    pieces = ["".join(map(push, tokens[at : at + step])) for at in range(0, len(tokens), step)]
    events = [event for piece in pieces for event in parser.read(piece, False)] + parser.read("", True)
    texts = ("".join(each.text for each in events if isinstance(each, kind)) for kind in (ReasoningDelta, TextDelta))
    return *texts, parser.reasoning_tokens


@each_format
def test_reasoning_is_separated_and_counted(tokenizer, tags):
    parts = [
        tags.opener,
        "so <b>\nthen",
        tags.closer + tags.next_message + tags.text_opener,
        f"Yes{tags.text_closer} is<|",
        tags.text_closer,
    ]
    ids = [tokenizer.encode(part, 999) for part in parts]
    for step in (1, 3, 999):
        tokens = [token for part in ids for token in part]
        assert read(tokenizer, tags, tokens, step) == (parts[1], parts[3], len(ids[1]))
        assert read(tokenizer, tags, ids[0] + ids[1], step) == (parts[1], "", len(ids[1]))
        if tags.start == "before":
            assert read(tokenizer, tags, tokenizer.encode(f"{tags.text_opener}Yes", 99), step) == ("", "Yes", 0)


@each_format
@pytest.mark.parametrize("answer", [None, "/[0-9]{3}/"])
@pytest.mark.parametrize("budget", [0, 6])
def test_the_answer_follows_when_the_budget_is_spent(tokenizer, worker, tags, answer, budget):
    """Each mask comes from a new matcher that replays the output, as on a node that a sequence has moved to."""
    builder, rng = ReasoningGrammar(tags, tokenizer, frozenset([EOS])), random.Random(budget)
    if answer:
        text = builder.before(builder.as_text_message(f"start: {answer}"), tags.start, budget)
    else:
        text = builder.budget_alone(tags.start, budget, [])
    tokens = tokenizer.encode(tags.opener, 99) if tags.start == "before" else []
    letters = [tokenizer.vocabulary[letter] for letter in "xyz789"]
    while len(tokens) < 60 and EOS not in tokens:
        request = MaskRequest(key=0, tokens=tokens, spec=MatcherSpec(Grammar(text, "budget"), [EOS], False))
        [reply] = worker.compute_masks(MaskBatch(requests=[request], forget=[], compile_seconds=9, mask_seconds=9))
        allowed = [token for token in range(VOCAB) if reply.mask[token // 8] >> token % 8 & 1]
        tokens.append(rng.choice([token for token in letters if token in allowed] or allowed))
    reasoning, content, count = read(tokenizer, tags, [token for token in tokens if token != EOS], 1)
    assert (count, len(reasoning) - budget in (0, 1)) == (budget, True)
    assert re.fullmatch("[0-9]{3}" if answer else "[xyz789]{5,}", content)
