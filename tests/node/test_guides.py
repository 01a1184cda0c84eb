import json
import queue

import numpy as np
import psutil
import pytest

from kvrelay.bench.shapes import write_tokenizer
from kvrelay.node.guides import Guides
from kvrelay.protocol.events import FindMask, Guide
from kvrelay.protocol.extras import Grammar
from tests.support.models import EOS, VOCAB

A, B, C = 64, 65, 66  # in the generated tokenizer
CRASHING = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)) + 'r15000: "a"'


class Finder:
    def __init__(self, folder):
        self._found = queue.Queue()
        self._guides = Guides(folder, VOCAB, lambda *found: [*map(self._found.put, found)])

    def __call__(self, guide, *tokens):
        """The tokens that may come next, or the error."""
        self.ask(guide, *tokens)
        return self.hear()

    def ask(self, guide, *tokens):
        self._guides.find(FindMask(1, guide, list(tokens)))

    def hear(self):
        found = self._found.get(timeout=100)
        return (
            found.error or np.unpackbits(np.frombuffer(found.mask, np.uint8), bitorder="little").nonzero()[0].tolist()
        )


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.host.cores", lambda: 1)  # so that all grammars share a process
    write_tokenizer(VOCAB, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": EOS}))
    return Finder(tmp_path)


def guide(text):
    return Guide(Grammar(text, "ebnf"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start: (", "Expected"),
        (CRASHING, "nested too deeply"),
        ("start: /" + "a?" * 100_000 + "/", "over 3 s"),
    ],
    ids=["malformed", "crashing", "slow"],
)
def test_a_bad_grammar_fails_alone_and_by_name(find, text, cause):
    other = guide('start: "abc"')
    assert (find(other), find(other, A)) == ([A], [B])
    error = find(guide(text))
    assert error.startswith("`ebnf` cannot be enforced") and cause in error
    assert (find(other, B), find(other, C)) == ([C], [EOS])


def test_a_crash_among_several_orders_is_laid_at_the_right_door(find):
    for text in ('start: "a"', 'start: "b"', CRASHING, 'start: "c"'):
        find.ask(guide(text))
    assert [find.hear() for _ in range(4)] == [[A], [B], "`ebnf` cannot be enforced: it is nested too deeply", [C]]


def test_an_answer_goes_on_when_its_process_is_killed(find):
    before, ours = set(psutil.Process().children()), guide('start: "abc"')
    assert find(ours, A) == [B]
    (process,) = set(psutil.Process().children()) - before
    process.kill()
    assert find(ours, B) == [C]


def test_a_token_outside_the_grammar_is_an_error(find):
    assert "cannot be enforced" in find(guide('start: "abc"'), C)


def test_a_model_without_a_tokenizer_refuses_grammars(tmp_path):
    assert "tokenizer.json" in Finder(tmp_path)(guide('start: "a"'))
