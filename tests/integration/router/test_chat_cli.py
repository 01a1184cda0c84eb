"""`kvrelay chat` as a process, against a router with a stand-in node."""

import os
import pty
import select
import signal
import subprocess
from contextlib import contextmanager

import pytest
from tokenizers import Tokenizer

from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from tests.support.cluster import KVRELAY, arguments, eventually, free_port


@pytest.fixture(scope="module")
def words(chat_model):
    return Tokenizer.from_file(str(chat_model / "tokenizer.json"))


def start(url, stdin=subprocess.PIPE, out=subprocess.PIPE, **flags):
    # A suite that runs in the background would pass on that Ctrl-C is ignored.
    command = ["env", "--default-signal=INT", *KVRELAY, "chat", *arguments(url=url, **flags)]
    return subprocess.Popen(command, stdin=stdin, stdout=out, stderr=out)


def piped(url, text, **flags):
    chat = start(url, **flags)
    out, err = chat.communicate(text.encode(), timeout=60)
    return chat.returncode, out.decode(), err.decode()


def prompts(router, words):
    return [words.decode(submit.prompt) for submit in router.node.submits]


class Terminal:
    def __init__(self, end, process):
        self._end, self.process, self._unread = end, process, b""

    def type(self, text):
        self.wait_for("> ")
        os.write(self._end, text.encode())

    def wait_for(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._end], [], [], 60)[0], self._unread
            self._unread += os.read(self._end, 4096)
        self._unread = self._unread.partition(text.encode())[2]


@contextmanager
def terminal(url):
    ours, theirs = pty.openpty()
    with start(url, theirs, theirs) as chat:
        try:
            yield Terminal(ours, chat)
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)


def test_each_piped_line_is_a_turn_with_the_history_and_the_flags(start_router, words):
    router = start_router(api_key="key")
    flags = {"temperature": 0.5, "top_p": 0.75, "top_k": 3, "seed": 7, "max_tokens": 1}
    result = piped(router.url, "one\n\ntwo\n/clear\nthree", api_key="key", system="be brief", **flags)
    assert result == (0, " as\n" * 3, "")
    assert prompts(router, words) == [
        "system: be brief\nuser: one\n",
        "system: be brief\nuser: one\nassistant:  as\nuser: two\n",
        "system: be brief\nuser: three\n",
    ]
    sent = router.node.submits[0].sampling
    assert (sent.temperature, sent.top_p, sent.top_k, sent.seed, sent.max_new_tokens) == tuple(flags.values())


def test_no_control_character_reaches_the_terminal_and_a_failed_reply_is_an_error(router, words):
    router.node.mode = "hold"
    with start(router.url) as chat:
        chat.stdin.write(b"hello\n")
        chat.stdin.close()
        [room] = router.node.rooms(1)
        router.node.tell(
            SequenceUpdates([SequenceUpdate(room, words.encode("a\x1b[2J\x1b]0;b\x07\r\x08\x9bc\té\n").ids, 0, None)])
        )
        assert chat.stdout.readline().decode() == "a[2J]0;bc\té\n"
        router.node.tell(Refused(room, "out of\n\x1bluck", 400))
        assert (chat.wait(60), chat.stderr.read()) == (1, b"kvrelay: error: the reply failed: out of luck\n")


def test_at_a_terminal_ctrl_c_stops_a_reply_an_error_costs_one_turn_and_ctrl_d_leaves(start_router, words):
    router = start_router(max_tokens=100)
    router.node.mode = "hold"
    with terminal(router.url) as screen:
        screen.type("one\n")
        [room] = router.node.rooms(1)
        router.node.tell(SequenceUpdates([SequenceUpdate(room, words.encode("so far").ids, 0, None)]))
        screen.wait_for("so far")
        screen.process.send_signal(signal.SIGINT)
        eventually(lambda: router.node.aborted == [room])
        router.node.mode = "answer"
        screen.type("0" * 200 + "\n")
        screen.wait_for("error: the router answered 400")
        screen.wait_for("\n")  # The message has a "> " of its own, and a Ctrl-D that comes before the prompt is lost.
        screen.type("two\n")
        screen.type("\x04")
        assert screen.process.wait(60) == 0
    assert prompts(router, words) == ["user: one\n", "user: one\nassistant: so far\nuser: two\n"]


def test_each_error_is_one_line(start_router):
    router = start_router(api_key="key", max_tokens=100)
    for url, key, cause in [
        (f"127.0.0.1:{free_port()}", "key", "no kvrelay router answers at http://127.0.0.1"),
        (router.url, "wrong", "401: this route needs the router's --api-key"),
        (router.url, "key", "100"),
    ]:
        status, out, err = piped(url, "0" * 200, api_key=key)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert cause in err
