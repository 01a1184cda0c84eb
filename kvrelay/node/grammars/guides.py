"""Has grammars compiled and their masks found in other processes, so that no grammar can stall or crash a node.

llguidance cannot be interrupted, except by ending its process. So each cost class has workers of its own, and quick
work never waits for more than a short time limit. A new grammar is first compiled by a trial worker, which holds no
stream's matcher and so loses nothing when it is ended.
"""

import signal
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, islice
from pathlib import Path

from msgspec.msgpack import decode, encode

from kvrelay import host
from kvrelay.net.fork_server import ForkedWorker, ForkServer
from kvrelay.node.grammars.costs import COST_CLASSES, MAX_SECONDS, GrammarCost, RequestCost
from kvrelay.node.grammars.fair_queue import FairQueue
from kvrelay.node.grammars.orders import MEMORY_GIB, Answer, Order, Orders, Start
from kvrelay.node.grammars.variants import has_lax
from kvrelay.protocol.events import FindMask, MaskFound

_MOST_WORKERS = 8  # for the streams of one cost class
_SILENCE_SECONDS = 60  # of a process that is stopped or stuck, and so uses up none of its time
_KNOWN_GRAMMARS = 4096
_KNOWN_SECONDS = 600  # so that one slow moment does not count against a grammar for ever
_MESSAGE_ORDERS = 128
_ORDER_TOKENS = 1024
_REASON_CHARACTERS = 500
_DEATHS: dict[int | None, str] = {
    -signal.SIGPROF: f"it takes over {MAX_SECONDS} s to compile or to follow",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGABRT: f"it takes over {MEMORY_GIB} GiB",
}


@dataclass(slots=True)
class _Place:
    """Of a guide's matcher."""

    key: int
    start: Start
    grammar_cost: GrammarCost
    request_cost: RequestCost
    tokens: list[int] = field(default_factory=list)  # all that it has been given
    worker: "_Worker | None" = None
    process: ForkedWorker | None = None  # that has it
    consumed: int = 0  # of the tokens, by that process
    has_crashed: bool = False  # a process, with its last order

    def leave(self) -> None:
        if self.worker and self.process:
            self.worker.forgotten.append(self.key)
        self.process = None


class Guides:
    """A process starts when it first has work."""

    def __init__(self, folder: Path, vocab_size: int, post: Callable[..., None]) -> None:
        """`post` takes any number of `MaskFound`, from any thread."""
        command = [sys.executable, "-P", "-m", f"{__package__}.matchers", str(folder), str(vocab_size)]
        self.post, self.fork_server = post, ForkServer(command, _SILENCE_SECONDS)
        classes, width = range(len(COST_CLASSES)), min(_MOST_WORKERS, -(-host.cores() // 2))
        self._for_trials = [_Worker(self, each, is_for_trials=True) for each in classes]
        self._for_streams = [[_Worker(self, each, is_for_trials=False) for _ in range(width)] for each in classes]
        self._keys = count()
        self._request_costs = weakref.WeakValueDictionary[int, RequestCost]()
        self._grammar_costs = lru_cache(_KNOWN_GRAMMARS)(lambda *_: GrammarCost())

    def find(self, order: FindMask) -> None:
        guide = order.guide
        if guide.matcher is None:
            start = Start(guide.grammar, list(guide.stop_ids), drops_lax_schemas=False)
            request_cost = self._request_costs.setdefault(guide.request, RequestCost(guide.priority))
            guide.matcher = _Place(next(self._keys), start, self.cost_of(start), request_cost)
            weakref.finalize(guide, guide.matcher.leave)
        guide.matcher.tokens += order.tokens
        self.enqueue(order)

    def cost_of(self, start: Start) -> GrammarCost:
        return self._grammar_costs(hash(start.grammar), start.drops_lax_schemas, time.monotonic() // _KNOWN_SECONDS)

    def worker_for(self, place: _Place) -> "_Worker":
        if not place.grammar_cost.has_passed_trial:
            return self._for_trials[place.grammar_cost.cost_class]
        workers = self._for_streams[max(place.grammar_cost.cost_class, place.request_cost.cost_class)]
        return workers[place.key % len(workers)]

    def enqueue(self, order: FindMask) -> None:
        place = order.guide.matcher
        if (worker := self.worker_for(place)) is not place.worker:
            place.leave()
            place.worker = worker
        worker.take(order)


class _Worker:
    """One process, and the thread that feeds it. Many orders go in one message, which costs more than a mask does."""

    def __init__(self, guides: Guides, cost_class: int, is_for_trials: bool) -> None:
        self.forgotten: deque[int] = deque()  # keys, from any thread
        self._guides, self._cost_class = guides, cost_class
        limits = COST_CLASSES[cost_class]
        self._seconds = (limits.trial_seconds,) * 2 if is_for_trials else (MAX_SECONDS, limits.mask_seconds)
        self._queue = FairQueue[FindMask](limits.trial_seconds)  # only the worker's thread uses it
        self._arrivals: deque[FindMask] = deque()
        self._thread, self._is_woken = ThreadPoolExecutor(1, "guide"), False
        self._process: ForkedWorker | None = None

    def take(self, order: FindMask) -> None:
        self._arrivals.append(order)
        if not self._is_woken:
            self._is_woken = True
            self._thread.submit(self._work)

    def _work(self) -> None:
        self._is_woken = False
        while self._arrivals or self._queue:
            while self._arrivals:
                order = self._arrivals.popleft()
                self._queue.add(order.guide.matcher.request_cost, order)
            if orders := self._next_orders():
                self._serve(orders)

    def _next_orders(self) -> list[FindMask]:
        """An order that needs a new matcher goes alone. After a crash all of them do, so the culprit shows."""
        orders: list[FindMask] = []
        for order in list(islice(self._queue.in_order(time.monotonic()), _MESSAGE_ORDERS)):
            place = order.guide.matcher
            if order.guide.dropped or self._guides.worker_for(place) is not self:
                self._requeue(order)
            elif place.process and place.process is self._process:
                orders.append(order)
            else:
                return orders or [order]
        return orders

    def _serve(self, orders: list[FindMask]) -> None:
        began = time.monotonic()
        try:
            self._process = process = self._process or self._guides.fork_server.fork(
                COST_CLASSES[self._cost_class].niceness
            )
        except OSError as error:
            self._fail(orders[0], f"no process can be started to follow it: {error}")
            return
        parts = [_order(each.guide.matcher, process) for each in orders]
        forget = [self.forgotten.popleft() for _ in range(len(self.forgotten))]
        message = encode(Orders(parts, forget, *self._seconds))
        # Short work is left to finish, as ending its process would cost the other streams more.
        reply = process.ask(message, lambda: not self._cost_class or not all(each.guide.dropped for each in orders))
        now = time.monotonic()
        self._queue.note_served(now - began)
        if reply:
            answered = zip(orders, parts, decode(reply, type=list[Answer]), strict=False)
            if found := [mask for each in answered if (mask := self._accept(*each, now))]:
                self._guides.post(*found)
        else:
            self._process = None
            if len(orders) == 1:
                self._blame(orders[0], process.returncode, now)

    def _accept(self, order: FindMask, part: Order, answer: Answer, now: float) -> MaskFound | None:
        place = order.guide.matcher
        place.process, place.has_crashed = self._process, False
        place.consumed = len(part.tokens) + (0 if part.start else place.consumed)
        place.request_cost.charge(answer.seconds, now)
        if not answer.mask:
            self._fail(order, answer.error)
            return None
        place.grammar_cost.has_passed_trial = True
        if not part.start:
            place.request_cost.note_mask(answer.seconds)
        if place.consumed < len(place.tokens):
            return None
        self._queue.remove(place.request_cost, order)
        return MaskFound(order.room, order.guide, answer.mask)

    def _blame(self, order: FindMask, death: int | None, now: float) -> None:
        """Time is charged to one order, but memory to all. So a crash counts only if it repeats in a new process."""
        place, is_late = order.guide.matcher, death == -signal.SIGPROF
        place.request_cost.charge(self._seconds[1], now)
        if is_late and self._cost_class + 1 < len(COST_CLASSES):
            place.grammar_cost.cost_class = max(place.grammar_cost.cost_class, self._cost_class + 1)
        elif is_late or place.has_crashed:
            self._fail(order, _DEATHS.get(death, "the process that follows it keeps dying"))
        else:
            place.has_crashed = True

    def _fail(self, order: FindMask, error: str) -> None:
        place = order.guide.matcher
        if not place.start.drops_lax_schemas and has_lax(place.start.grammar.text):
            place.leave()
            place.start.drops_lax_schemas, place.has_crashed = True, False
            place.grammar_cost = self._guides.cost_of(place.start)
            self._requeue(order)
        else:
            self._queue.remove(place.request_cost, order)
            reason = f"`{order.guide.grammar.field}` cannot be enforced: {error.strip()[:_REASON_CHARACTERS]}"
            self._guides.post(MaskFound(order.room, order.guide, None, reason))

    def _requeue(self, order: FindMask) -> None:
        self._queue.remove(order.guide.matcher.request_cost, order)
        if not order.guide.dropped:
            self._guides.enqueue(order)


def _order(place: _Place, process: ForkedWorker) -> Order:
    """A long answer is replayed over several orders, between which others are served."""
    if place.process is process:
        return Order(place.key, None, place.tokens[place.consumed : place.consumed + _ORDER_TOKENS])
    return Order(place.key, place.start, place.tokens[:_ORDER_TOKENS])
