"""Has grammars compiled and their masks found in other processes, so that no grammar can stall or crash a node."""

import signal
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from multiprocessing import Pipe
from pathlib import Path

import msgspec

from kvrelay import host
from kvrelay.node import matchers
from kvrelay.node.matchers import MEMORY_GIB, ORDER_SECONDS, Answer, Order
from kvrelay.protocol.events import FindMask, MaskFound

_MOST_WORKERS = 4
_REASON_CHARACTERS = 500
_DEATHS = {
    -signal.SIGPROF: f"it takes over {ORDER_SECONDS} s to compile or to follow",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGABRT: f"it takes over {MEMORY_GIB} GiB",
}


@dataclass(slots=True)
class _Place:
    """Of a guide's matcher."""

    worker: "_Worker"
    key: int
    tokens: list[int]  # all that it has been given
    process: object = None  # that has it


class Guides:
    """The processes start with the first grammar."""

    def __init__(self, folder: Path, vocab_size: int, post: Callable[[MaskFound], None]) -> None:
        command = [sys.executable, "-P", "-m", matchers.__name__, str(folder), str(vocab_size)]
        self._workers = [_Worker(command, post) for _ in range(min(_MOST_WORKERS, host.cores()))]
        self._keys = count()

    def find(self, order: FindMask) -> None:
        if order.guide.matcher is None:
            worker, key = min(self._workers, key=lambda worker: len(worker.keys)), next(self._keys)
            for each in self._workers if key == 0 else ():
                each.prepare()
            order.guide.matcher = _Place(worker, key, [])
            worker.keys.add(key)
            weakref.finalize(order.guide, worker.forget, key)
        order.guide.matcher.worker.take(order)


class _Worker:
    def __init__(self, command: list[str], post: Callable[[MaskFound], None]) -> None:
        self.keys: set[int] = set()
        self._command, self._post, self._thread = command, post, ThreadPoolExecutor(1, "guide")
        self._process: subprocess.Popen[bytes] | None = None
        self._forgotten: deque[int] = deque()

    def prepare(self) -> None:
        self._thread.submit(self._start)

    def take(self, order: FindMask) -> None:
        self._thread.submit(self._find, order)

    def forget(self, key: int) -> None:
        self.keys.discard(key)
        self._forgotten.append(key)

    def _find(self, order: FindMask) -> None:
        if order.guide.dropped:
            return
        order.guide.matcher.tokens += order.tokens
        try:
            answer = self._ask(order) or self._ask(order) or Answer(None, "the process that follows it has died")
        except OSError as error:
            answer = Answer(None, f"no process can be started to follow it: {error}")
        reason = f"`{order.guide.grammar.field}` cannot be enforced: {answer.error.strip()[:_REASON_CHARACTERS]}"
        self._post(MaskFound(order.room, order.guide, answer.mask, "" if answer.mask else reason))

    def _ask(self, order: FindMask) -> Answer | None:
        """None if the process has ended through no fault of this grammar. The next one is told all again."""
        process, place = self._process or self._start(), order.guide.matcher
        text, tokens = (None, order.tokens) if place.process is process else (order.guide.grammar.text, place.tokens)
        forget, place.process = [self._forgotten.popleft() for _ in range(len(self._forgotten))], process
        try:
            self._line.send_bytes(msgspec.msgpack.encode(Order(place.key, text, tokens, forget)))
            return msgspec.msgpack.decode(self._line.recv_bytes(), type=Answer)
        except (EOFError, ConnectionError):
            self._line.close()
            self._process, cause = None, _DEATHS.get(process.wait())
            return Answer(None, cause) if cause else None

    def _start(self) -> "subprocess.Popen[bytes]":
        self._line, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(self._command, stdin=theirs.fileno())
        return self._process
