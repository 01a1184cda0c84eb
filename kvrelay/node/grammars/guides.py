"""Has grammars compiled and their masks found in other processes, so that no grammar can stall or crash a node."""

import signal
import sys
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from msgspec.msgpack import decode, encode

from kvrelay import host
from kvrelay.net.confined import Confined
from kvrelay.node.grammars import matchers
from kvrelay.node.grammars.matchers import MEMORY_GIB, ORDER_SECONDS
from kvrelay.node.grammars.orders import Answer, Order, Orders, Start
from kvrelay.protocol.events import FindMask, MaskFound

T = TypeVar("T")

_MOST_WORKERS = 8
_SILENCE_SECONDS = 60  # of a process that is stopped or stuck, and so uses up none of its time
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

    def __init__(self, folder: Path, vocab_size: int, post: Callable[..., None]) -> None:
        """`post` takes any number of `MaskFound`, from any thread."""
        command = [sys.executable, "-P", "-m", matchers.__name__, str(folder), str(vocab_size)]
        self._workers = [_Worker(command, post) for _ in range(min(_MOST_WORKERS, -(-host.cores() // 2)))]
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
    """All the orders of one step go in one message: for each by itself, the threads would cost more than the masks."""

    def __init__(self, command: list[str], post: Callable[..., None]) -> None:
        self.keys: set[int] = set()
        self._command, self._post, self._thread = command, post, ThreadPoolExecutor(1, "guide")
        self._process: Confined | None = None
        self._orders: deque[FindMask] = deque()
        self._forgotten: deque[int] = deque()

    def prepare(self) -> None:
        self._thread.submit(self._start)

    def take(self, order: FindMask) -> None:
        self._orders.append(order)
        if len(self._orders) == 1:
            self._thread.submit(self._work)

    def forget(self, key: int) -> None:
        self.keys.discard(key)
        self._forgotten.append(key)

    def _work(self) -> None:
        while self._orders:
            orders = [order for order in _take_all(self._orders) if not order.guide.dropped]
            for order in orders:
                order.guide.matcher.tokens += order.tokens
            # Those that have to compile go last, and each by itself.
            under_way = [order for order in orders if order.guide.matcher.process]
            for batch in filter(None, [under_way, *([each] for each in orders if not each.guide.matcher.process)]):
                self._post(*map(_found, batch, self._answers(batch)))

    def _answers(self, orders: list[FindMask], may_retry: bool = True) -> list[Answer]:
        """If the process ends, the next one is told all again, an order at a time, so that a culprit shows."""
        try:
            process = self._process or self._start()
        except OSError as error:
            return [Answer(None, f"no process can be started to follow it: {error}")] * len(orders)
        message = encode(Orders([_order(each, process) for each in orders], _take_all(self._forgotten)))
        if reply := process.ask(message, _SILENCE_SECONDS):
            return decode(reply, type=list[Answer])
        self._process, death = None, process.returncode
        # Time is charged to one order, but memory to all.
        if len(orders) == 1 and (death == -signal.SIGPROF or not may_retry):
            return [Answer(None, _DEATHS.get(death, "the process that follows it keeps dying"))]
        return [self._answers([order], may_retry=False)[0] for order in orders]

    def _start(self) -> Confined:
        self._process = Confined(self._command)
        return self._process


def _order(order: FindMask, process: object) -> Order:
    place = order.guide.matcher
    is_known, place.process = place.process is process, process
    if is_known:
        return Order(place.key, None, order.tokens)
    return Order(place.key, Start(order.guide.grammar, list(order.guide.stop_ids)), place.tokens)


def _found(order: FindMask, answer: Answer) -> MaskFound:
    if answer.mask:
        return MaskFound(order.room, order.guide, answer.mask)
    reason = f"`{order.guide.grammar.field}` cannot be enforced: {answer.error.strip()[:_REASON_CHARACTERS]}"
    return MaskFound(order.room, order.guide, None, reason)


def _take_all(queue: deque[T]) -> list[T]:
    """While another thread may add more."""
    return [queue.popleft() for _ in range(len(queue))]
