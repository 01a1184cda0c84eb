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

_MAX_WORKERS = 8  # for the streams of one cost class
_SILENCE_SECONDS = 60  # timeout for a process that is stopped or stuck, and so uses no CPU time
_MAX_KNOWN_GRAMMARS = 4096
_COST_EXPIRY_SECONDS = 600  # so that one slow moment does not count against a grammar for ever
_MAX_BATCH_REQUESTS = 128
_MAX_REQUEST_TOKENS = 1024
_MAX_ERROR_CHARACTERS = 500
_ERROR_BY_RETURN_CODE: dict[int | None, str] = {
    -signal.SIGPROF: f"it takes over {MAX_SECONDS} s to compile or to follow",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGABRT: f"it takes over {MEMORY_GIB} GiB",
}


@dataclass(slots=True)
class _MatcherState:
    """The node's record of one sequence's matcher, from which any worker can rebuild it."""

    key: int
    start: Start
    grammar_cost: GrammarCost
    request_cost: RequestCost
    tokens: list[int] = field(default_factory=list)  # every output token so far
    worker: "_WorkerProxy | None" = None
    process: ForkedWorker | None = None  # the process that holds the matcher
    consumed: int = 0  # how many of the tokens that process has consumed
    has_crashed: bool = False  # whether its last request ended a process

    def leave(self) -> None:
        """Tells the worker that holds the matcher to drop it."""
        if self.worker and self.process:
            self.worker.forgotten.append(self.key)
        self.process = None


class Guides:
    """The pool of grammar workers, by cost class. A worker's process starts when it first has work."""

    def __init__(self, folder: Path, vocab_size: int, post: Callable[..., None]) -> None:
        """`post` takes any number of `MaskFound`, from any thread."""
        command = [sys.executable, "-P", "-m", f"{__package__}.matchers", str(folder), str(vocab_size)]
        self.post, self.fork_server = post, ForkServer(command, _SILENCE_SECONDS)
        classes, width = range(len(COST_CLASSES)), min(_MAX_WORKERS, -(-host.cores() // 2))
        self._for_trials = [_WorkerProxy(self, each, is_for_trials=True) for each in classes]
        self._for_streams = [[_WorkerProxy(self, each, is_for_trials=False) for _ in range(width)] for each in classes]
        self._keys = count()
        self._request_costs = weakref.WeakValueDictionary[int, RequestCost]()
        self._grammar_costs = lru_cache(_MAX_KNOWN_GRAMMARS)(lambda *_: GrammarCost())

    def find(self, job: FindMask) -> None:
        """Queues the computation of a sequence's next mask, and returns at once."""
        guide = job.guide
        if guide.matcher is None:
            start = Start(guide.grammar, list(guide.stop_ids), drops_lax_schemas=False)
            request_cost = self._request_costs.setdefault(guide.request, RequestCost(guide.priority))
            guide.matcher = _MatcherState(next(self._keys), start, self.cost_of(start), request_cost)
            weakref.finalize(guide, guide.matcher.leave)
        guide.matcher.tokens += job.tokens
        self.enqueue(job)

    def cost_of(self, start: Start) -> GrammarCost:
        return self._grammar_costs(
            hash(start.grammar), start.drops_lax_schemas, time.monotonic() // _COST_EXPIRY_SECONDS
        )

    def worker_for(self, state: _MatcherState) -> "_WorkerProxy":
        if not state.grammar_cost.has_passed_trial:
            return self._for_trials[state.grammar_cost.cost_class]
        workers = self._for_streams[max(state.grammar_cost.cost_class, state.request_cost.cost_class)]
        return workers[state.key % len(workers)]

    def enqueue(self, job: FindMask) -> None:
        state = job.guide.matcher
        if (worker := self.worker_for(state)) is not state.worker:
            state.leave()
            state.worker = worker
        worker.submit(job)


class _WorkerProxy:
    """One worker process, and the thread that feeds it. Requests are batched, as a message costs more than a mask."""

    def __init__(self, pool: Guides, cost_class: int, is_for_trials: bool) -> None:
        self.forgotten: deque[int] = deque()  # keys of matchers to drop; any thread appends
        self._pool, self._cost_class = pool, cost_class
        limits = COST_CLASSES[cost_class]
        self._seconds = (limits.trial_seconds,) * 2 if is_for_trials else (MAX_SECONDS, limits.mask_seconds)
        self._queue = FairQueue[FindMask](limits.trial_seconds)  # only the worker's thread uses it
        self._arrivals: deque[FindMask] = deque()
        self._thread, self._is_woken = ThreadPoolExecutor(1, "guide"), False
        self._process: ForkedWorker | None = None

    def submit(self, job: FindMask) -> None:
        self._arrivals.append(job)
        if not self._is_woken:
            self._is_woken = True
            self._thread.submit(self._work)

    def _work(self) -> None:
        self._is_woken = False
        while self._arrivals or self._queue:
            while self._arrivals:
                job = self._arrivals.popleft()
                self._queue.add(job.guide.matcher.request_cost, job)
            if jobs := self._next_batch():
                self._serve(jobs)

    def _next_batch(self) -> list[FindMask]:
        """The next jobs. One that needs a new matcher goes alone. After a crash all do, so the culprit is found."""
        jobs: list[FindMask] = []
        for job in list(islice(self._queue.in_order(time.monotonic()), _MAX_BATCH_REQUESTS)):
            state = job.guide.matcher
            if job.guide.dropped or self._pool.worker_for(state) is not self:
                self._requeue(job)
            elif state.process and state.process is self._process:
                jobs.append(job)
            else:
                return jobs or [job]
        return jobs

    def _serve(self, jobs: list[FindMask]) -> None:
        began = time.monotonic()
        try:
            self._process = process = self._process or self._pool.fork_server.fork(
                COST_CLASSES[self._cost_class].niceness
            )
        except OSError as error:
            self._fail(jobs[0], f"no process can be started to follow it: {error}")
            return
        requests = [_mask_request(each.guide.matcher, process) for each in jobs]
        forget = [self.forgotten.popleft() for _ in range(len(self.forgotten))]
        message = encode(Orders(requests, forget, *self._seconds))
        # Short work is left to finish even if it is not wanted, as killing its process would cost other streams more.
        reply = process.ask(message, lambda: not self._cost_class or not all(each.guide.dropped for each in jobs))
        now = time.monotonic()
        self._queue.note_served(now - began)
        if reply:
            answered = zip(jobs, requests, decode(reply, type=list[Answer]), strict=False)
            if found := [mask for each in answered if (mask := self._accept(*each, now))]:
                self._pool.post(*found)
        else:
            self._process = None
            if len(jobs) == 1:
                self._handle_crash(jobs[0], process.returncode, now)

    def _accept(self, job: FindMask, request: Order, answer: Answer, now: float) -> MaskFound | None:
        """Records a reply. Returns the mask, unless it is an error or more tokens have to be replayed."""
        state = job.guide.matcher
        state.process, state.has_crashed = self._process, False
        state.consumed = len(request.tokens) + (0 if request.start else state.consumed)
        state.request_cost.charge(answer.seconds, now)
        if not answer.mask:
            self._fail(job, answer.error)
            return None
        state.grammar_cost.has_passed_trial = True
        if not request.start:
            state.request_cost.note_mask(answer.seconds)
        if state.consumed < len(state.tokens):
            return None
        self._queue.remove(state.request_cost, job)
        return MaskFound(job.room, job.guide, answer.mask)

    def _handle_crash(self, job: FindMask, return_code: int | None, now: float) -> None:
        """Handles a process that died on one job.

        CPU time is limited for each job, but memory for all together. So a crash counts only if it repeats.
        """
        state, timed_out = job.guide.matcher, return_code == -signal.SIGPROF
        state.request_cost.charge(self._seconds[1], now)
        if timed_out and self._cost_class + 1 < len(COST_CLASSES):
            state.grammar_cost.cost_class = max(state.grammar_cost.cost_class, self._cost_class + 1)
        elif timed_out or state.has_crashed:
            self._fail(job, _ERROR_BY_RETURN_CODE.get(return_code, "the process that follows it keeps dying"))
        else:
            state.has_crashed = True

    def _fail(self, job: FindMask, error: str) -> None:
        """Tries again without lenient schemas if the grammar has any, and otherwise reports the error."""
        state = job.guide.matcher
        if not state.start.drops_lax_schemas and has_lax(state.start.grammar.text):
            state.leave()
            state.start.drops_lax_schemas, state.has_crashed = True, False
            state.grammar_cost = self._pool.cost_of(state.start)
            self._requeue(job)
        else:
            self._queue.remove(state.request_cost, job)
            reason = f"`{job.guide.grammar.field}` cannot be enforced: {error.strip()[:_MAX_ERROR_CHARACTERS]}"
            self._pool.post(MaskFound(job.room, job.guide, None, reason))

    def _requeue(self, job: FindMask) -> None:
        self._queue.remove(job.guide.matcher.request_cost, job)
        if not job.guide.dropped:
            self._pool.enqueue(job)


def _mask_request(state: _MatcherState, process: ForkedWorker) -> Order:
    """The next request for a matcher. A long answer is replayed over several, between which others are served."""
    if state.process is process:
        return Order(state.key, None, state.tokens[state.consumed : state.consumed + _MAX_REQUEST_TOKENS])
    return Order(state.key, state.start, state.tokens[:_MAX_REQUEST_TOKENS])
