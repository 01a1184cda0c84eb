import queue
import signal
from multiprocessing.connection import Connection

import numpy as np
import psutil
import pytest

from kvrelay.bench.shapes import write_tokenizer
from kvrelay.node.grammars.guides import Guides
from kvrelay.protocol.events import FindMask, Guide
from kvrelay.protocol.extras import Grammar
from kvrelay.scheduler.limits import Limits
from tests.support.models import EOS, VOCAB

A, B, C = 64, 65, 66  # in the generated tokenizer
CRASHING = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)) + 'r15000: "a"'


class Finder:
    def __init__(self, folder, vocab_size=VOCAB):
        self._found, self._mask_bytes = queue.Queue(), Limits(vocab_size, 1, 1, 0).mask_bytes
        self._guides = Guides(folder, vocab_size, lambda *found: [*map(self._found.put, found)])

    def __call__(self, guide, *tokens):
        """The tokens that may come next, or the error."""
        self.ask(guide, *tokens)
        return self.hear()

    def ask(self, guide, *tokens):
        self._guides.find(FindMask(1, guide, list(tokens)))

    def hear(self):
        found = self._found.get(timeout=100)
        assert found.error or len(found.mask) == self._mask_bytes
        return (
            found.error or np.unpackbits(np.frombuffer(found.mask, np.uint8), bitorder="little").nonzero()[0].tolist()
        )


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.host.cores", lambda: 1)  # so that all grammars share a process
    write_tokenizer(VOCAB, tmp_path)
    return Finder(tmp_path)


def guide(text):
    return Guide(Grammar(text, "ebnf"), frozenset([EOS]))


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


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGABRT, signal.SIGSTOP])
def test_an_answer_goes_on_when_its_process_dies_or_freezes(find, blow, monkeypatch):
    before, ours = set(psutil.Process().children()), guide('start: "abc"')
    assert find(ours, A) == [B]
    (process,) = set(psutil.Process().children()) - before
    process.send_signal(blow)
    patience = iter([0.1 if blow == signal.SIGSTOP else 100, 100])
    monkeypatch.setattr(Connection, "poll", lambda line, _, poll=Connection.poll: poll(line, next(patience)))
    assert find(ours, B) == [C]


def test_a_vocabulary_of_whole_words_gets_a_mask_of_its_own_size(find, tmp_path):
    assert Finder(tmp_path, 640)(guide('start: "a"')) == [A]


def test_a_token_outside_the_grammar_is_an_error(find):
    assert "cannot be enforced" in find(guide('start: "abc"'), C)


def test_a_model_without_a_tokenizer_refuses_grammars(tmp_path):
    assert "tokenizer.json" in Finder(tmp_path)(guide('start: "a"'))
