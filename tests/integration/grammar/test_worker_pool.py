import json
import queue
import signal

import numpy as np
import psutil
import pytest

from kvrelay.bench.shapes import write_tokenizer
from kvrelay.node.grammar.pool import COST_CLASSES, FairQueue, GrammarWorkerPool, WorkerUsage
from kvrelay.protocol.events import ComputeMask, GrammarHandle
from kvrelay.protocol.sampling_params import Grammar
from kvrelay.router.grammar import lark
from kvrelay.scheduler.sequence import SchedulerLimits
from tests.support.cluster import eventually
from tests.support.models import EOS, VOCAB

A, B, C = 64, 65, 66  # in the generated tokenizer
CRASHING = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)) + 'r15000: "a"'
SLOW_TO_COMPILE = "start: /" + "a?" * 100_000 + "/"
AMBIGUOUS = 'start: s\ns: s s | s s s | s s s s | /./ | ""'


class Finder:
    def __init__(self, folder, vocab_size=VOCAB):
        self.found, self._mask_bytes = queue.Queue(), SchedulerLimits(vocab_size, 1, 1, 0).mask_bytes
        self.guides = GrammarWorkerPool(folder, vocab_size, lambda *found: [*map(self.found.put, found)])
        self._asked, self._others = [], set(psutil.Process().children(recursive=True))

    def __call__(self, grammar_handle, *tokens):
        """The tokens that may come next, or the error."""
        self.ask(grammar_handle, *tokens)
        return self.wait_for(grammar_handle)

    def ask(self, grammar_handle, *tokens):
        self._asked.append(grammar_handle)
        self.guides.request_mask(ComputeMask(1, grammar_handle, list(tokens)))

    def processes(self):
        return set(psutil.Process().children(recursive=True)) - self._others

    def drop_all(self):
        for each in self._asked:
            each.dropped = True

    def wait_for(self, grammar_handle):
        """Results for other sequences that come before this one's are kept in `passed`."""
        self.passed = []
        while (found := self.found.get(timeout=100)).grammar_handle is not grammar_handle:
            self.passed.append(found)
        assert found.error or len(found.mask) == self._mask_bytes
        return (
            found.error or np.unpackbits(np.frombuffer(found.mask, np.uint8), bitorder="little").nonzero()[0].tolist()
        )


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.host.cores", lambda: 1)  # so that all grammars share a process
    write_tokenizer(VOCAB, tmp_path)
    yield (finder := Finder(tmp_path))
    finder.drop_all()


def new_handle(text, request=0):
    return GrammarHandle(Grammar(text, "ebnf"), frozenset([EOS]), request)


def is_busy(process):
    try:
        return process.status() == psutil.STATUS_RUNNING
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start: (", "Expected"),
        (CRASHING, "nested too deeply"),
        (SLOW_TO_COMPILE, "over 3 s"),
    ],
    ids=["malformed", "crashing", "slow"],
)
def test_a_bad_grammar_fails_alone_and_by_name(find, text, cause):
    bystander = new_handle('start: "abc"')
    assert (find(bystander), find(bystander, A)) == ([A], [B])
    error = find(new_handle(text))
    assert error.startswith("`ebnf` cannot be enforced") and cause in error
    assert (find(bystander, B), find(bystander, C)) == ([C], [EOS])


def test_a_crash_among_several_requests_fails_only_the_grammar_that_caused_it(capfd, find):
    guides = [new_handle(text) for text in ('start: "a"', 'start: "b"', CRASHING, 'start: "c"')]
    for each in guides:
        find.ask(each)
    errors = {found.grammar_handle: found.error for found in (find.found.get(timeout=100) for _ in guides)}
    assert [errors[each] for each in guides] == ["", "", "`ebnf` cannot be enforced: it is nested too deeply", ""]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("signal_number", "hits_the_server"), [(signal.SIGKILL, True), (signal.SIGABRT, False), (signal.SIGSTOP, False)]
)
def test_an_answer_goes_on_when_its_processes_die_or_freeze(find, signal_number, hits_the_server):
    ours = new_handle('start: "abc"')
    assert (find(ours), find(ours, A)) == ([A], [B])
    for process in [each for each in find.processes() if hits_the_server or each.parent() != psutil.Process()]:
        process.send_signal(signal_number)
    if signal_number == signal.SIGSTOP:
        find.guides.fork_server.silence_seconds = 1
    assert find(ours, B) == [C]
    for process in find.processes():
        process.resume()


@pytest.mark.parametrize("requests", [1, 64])
def test_grammars_that_are_slow_to_compile_hold_up_no_other_and_stop_when_they_leave(find, requests):
    running, slow = (
        new_handle('start: "abc"', 100),
        [new_handle(f"{SLOW_TO_COMPILE} // {n}", n % requests) for n in range(64)],
    )
    assert (find(running), find(running, A)) == ([A], [B])
    for each in slow:
        find.ask(each)
    for each, tokens, allowed in [(running, [B], [C]), (new_handle('start: "b"', 101), [], [B])]:
        assert (find(each, *tokens), find.passed) == (allowed, [])
    find.drop_all()
    eventually(lambda: not any(map(is_busy, find.processes())))
    assert (find(new_handle('start: "a"')), find.passed) == ([A], [])


def test_work_that_nobody_waits_for_is_ended(find):
    slow, last = new_handle(SLOW_TO_COMPILE), len(COST_CLASSES) - 1
    find.ask(slow)
    eventually(lambda: slow.matcher.grammar_cost.cost_class == last and slow.matcher.worker._process)
    process, slow.dropped = slow.matcher.worker._process, True
    assert eventually(lambda: process.returncode) == -signal.SIGKILL


@pytest.mark.parametrize("requests", [1, 64])
def test_grammars_that_are_slow_to_follow_hold_up_no_other(find, requests):
    running = new_handle("start: /[a-x]+/", 100)
    assert A in find(running) and A in find(new_handle(AMBIGUOUS))
    for n in range(64):
        find.ask(new_handle(AMBIGUOUS, n % requests), *[A] * 60)
    passed = 0
    for _ in range(8):
        assert EOS in find(running, A)
        passed += len(find.passed)
    assert passed < 32


def test_a_request_whose_masks_get_slow_goes_on_in_other_processes(find):
    slow = new_handle(AMBIGUOUS)
    first = find(slow)
    while not (slow.matcher.request_cost.cost_class or slow.matcher.grammar_cost.cost_class):
        assert find(slow, A) == first
    assert find(slow, A) == first
    assert slow.matcher.worker not in find.guides._for_streams[0]


def test_the_request_that_has_had_the_least_time_goes_first_unless_another_has_priority():
    waiting, usages = (
        FairQueue(0.025),
        {name: WorkerUsage() for name in ("heavy", "light", "new")} | {"urgent": WorkerUsage(1)},
    )
    for name, seconds in {"heavy": 1, "light": 0.01, "urgent": 5}.items():
        usages[name].charge(seconds, 0)
    for name, usage in usages.items():
        waiting.add(usage, name)
    assert list(waiting.in_order(0)) == ["urgent", "new", "light", "heavy"]
    assert list(waiting.in_order(60)) == ["urgent", "heavy", "light", "new"]


def test_requests_from_before_and_after_a_burst_do_not_wait_for_it():
    before, *burst, after = (WorkerUsage() for _ in range(66))
    waiting, served = FairQueue(0.025), []
    for usage in (before, after):  # their answers are under way, so they have had more time than the burst
        usage.charge(0.002, 0)
    for usage in [*burst[:32], before, after, *burst[32:]]:
        waiting.add(usage, usage)
    for _ in range(6):
        served.append(usage := next(waiting.in_order(0)))
        waiting.remove(usage, usage)
        waiting.note_served(0.05)
    assert served == [burst[0], after, before, burst[1], burst[63], burst[2]]


def test_a_long_answer_is_replayed_whole(find):
    assert find(new_handle('start: /a{2500}/ "b"'), *[A] * 2500) == [B]


def test_a_lenient_schema_that_ends_its_process_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.node.grammar.pool.COST_CLASSES", COST_CLASSES[1:2])  # to time out sooner
    write_tokenizer(VOCAB, tmp_path)
    find = Finder(tmp_path)
    wide = {"type": "object", "properties": {f"{n:x}": {} for n in range(20_000)}}
    answer = json.dumps({"other": 1}).encode()
    assert find(
        new_handle(f"start: {lark.json(wide, is_strict=False)}"), *(byte - 33 for byte in answer if byte > 32)
    ) == [EOS]


def test_a_vocabulary_of_whole_words_gets_a_mask_of_its_own_size(find, tmp_path):
    assert Finder(tmp_path, 640)(new_handle('start: "a"')) == [A]


def test_a_token_outside_the_grammar_is_an_error(find):
    assert "cannot be enforced" in find(new_handle('start: "abc"'), C)


def test_a_model_without_a_tokenizer_refuses_grammars(tmp_path):
    assert "tokenizer.json" in Finder(tmp_path)(new_handle('start: "a"'))
