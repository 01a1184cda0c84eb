"""The pool of processes that compile grammars and compute token masks, so that no grammar can stall or crash a node.

llguidance cannot be interrupted, except by ending its process. So each cost class has workers of its own, and quick
work never waits for more than a short time limit. A new grammar is first compiled by a trial worker, which holds no
stream's matcher and so loses nothing when it is ended.
"""

import signal
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, count, islice
from math import exp2, inf
from operator import attrgetter
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from msgspec.msgpack import decode, encode

from kvrelay import host
from kvrelay.net.confined import ForkedWorker, ForkServer
from kvrelay.node.grammar.messages import MEMORY_GIB, MaskBatch, MaskReply, MaskRequest, MatcherSpec
from kvrelay.node.grammar.variants import has_lenient_schema
from kvrelay.protocol.events import ComputeMask, MaskReady

T = TypeVar("T")

MAX_SECONDS = 3

_HALF_LIFE_SECONDS = 0.5
_NEGLIGIBLE_SECONDS = 1e-4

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


@dataclass(eq=False, slots=True, weakref_slot=True)
class WorkerUsage:
    """The worker time that one request has had, with exponential decay."""

    priority: int = 0
    serial: int = field(default_factory=count().__next__)  # a later request has a higher one
    _seconds: float = 0.0
    _charged_at: float = 0.0

    def seconds(self, now: float) -> float:
        return self._seconds * exp2((self._charged_at - now) / _HALF_LIFE_SECONDS)

    def charge(self, seconds: float, now: float) -> None:
        self._seconds, self._charged_at = self.seconds(now) + seconds, now


class FairQueue(Generic[T]):
    """A grammar worker's queue. Among requests of the highest priority, the one with the least worker time goes first.

    The cost of work is not known until it has run, so a burst of slow requests would go before everyone else. Other
    requests began either before that burst or after it. So a third of the worker's time goes to the newest request,
    and a third to the oldest, of those that have had less than a quantum.
    """

    def __init__(self, quantum_seconds: float) -> None:
        self._quantum_seconds = quantum_seconds
        self._waiting: dict[WorkerUsage, deque[T]] = {}  # in order of arrival
        self._served = dict.fromkeys(("least time", "newest", "oldest"), 0.0)  # seconds, by the ordering that was used

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, usage: WorkerUsage, item: T) -> None:
        if usage not in self._waiting:
            self._waiting[usage] = deque()
        self._waiting[usage].append(item)

    def remove(self, usage: WorkerUsage, item: T) -> None:
        self._waiting[usage].remove(item)
        if not self._waiting[usage]:
            del self._waiting[usage]

    def in_order(self, now: float) -> Iterator[T]:
        if (ordering := self._next_ordering()) == "least time":
            requests, unit = list(self._waiting), _NEGLIGIBLE_SECONDS
        else:
            requests = sorted(self._waiting, key=attrgetter("serial"), reverse=ordering == "newest")
            unit = self._quantum_seconds
        requests.sort(key=lambda usage: (-usage.priority, usage.seconds(now) // unit))
        return chain.from_iterable(map(self._waiting.__getitem__, requests))

    def note_served(self, seconds: float) -> None:
        """Counts the time that the worker has spent on the first items of `in_order`."""
        self._served[self._next_ordering()] += seconds

    def _next_ordering(self) -> str:
        return min(self._served, key=self._served.__getitem__)


class CostClass(NamedTuple):
    """A class of grammar workers, with limits in CPU seconds. Slower work moves up a class, or fails in the last."""

    trial_seconds: float  # to compile a new grammar, and again for its first mask
    mask_seconds: float
    mean_mask_seconds: float
    niceness: int


COST_CLASSES = (
    CostClass(0.025, 0.05, 0.005, niceness=0),
    CostClass(0.25, 0.5, 0.05, niceness=5),
    CostClass(MAX_SECONDS, MAX_SECONDS, inf, niceness=5),
)


@dataclass(slots=True)
class GrammarCost:
    """The cost class of a grammar. All its sequences share this, so that only one of them has to exceed a limit."""

    cost_class: int = 0
    has_passed_trial: bool = False


@dataclass(eq=False, slots=True)
class RequestCost(WorkerUsage):
    """The cost class of a request, shared by its sequences. Their masks may get slower as their answers grow."""

    cost_class: int = 0
    _mean_mask_seconds: float = 0.0

    def note_mask(self, seconds: float) -> None:
        self._mean_mask_seconds += (seconds - self._mean_mask_seconds) / 8
        if self._mean_mask_seconds > COST_CLASSES[self.cost_class].mean_mask_seconds:
            self.cost_class += 1


@dataclass(slots=True)
class _MatcherState:
    """The node's record of one sequence's matcher, from which any worker can rebuild it."""

    key: int
    spec: MatcherSpec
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


class GrammarWorkerPool:
    """The pool of grammar workers, by cost class. A worker's process starts when it first has work."""

    def __init__(self, folder: Path, vocab_size: int, post: Callable[..., None]) -> None:
        """`post` takes any number of `MaskReady`, from any thread."""
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(folder), str(vocab_size)]
        self.post, self.fork_server = post, ForkServer(command, _SILENCE_SECONDS)
        classes, width = range(len(COST_CLASSES)), min(_MAX_WORKERS, -(-host.cores() // 2))
        self._for_trials = [_WorkerProxy(self, each, is_for_trials=True) for each in classes]
        self._for_streams = [[_WorkerProxy(self, each, is_for_trials=False) for _ in range(width)] for each in classes]
        self._keys = count()
        self._request_costs = weakref.WeakValueDictionary[int, RequestCost]()
        self._grammar_costs = lru_cache(_MAX_KNOWN_GRAMMARS)(lambda *_: GrammarCost())

    def request_mask(self, job: ComputeMask) -> None:
        """Queues the computation of a sequence's next mask, and returns at once."""
        handle = job.grammar_handle
        if handle.matcher is None:
            spec = MatcherSpec(handle.grammar, list(handle.stop_ids), drops_lenient_schemas=False)
            request_cost = self._request_costs.setdefault(handle.request, RequestCost(handle.priority))
            handle.matcher = _MatcherState(next(self._keys), spec, self.cost_of(spec), request_cost)
            weakref.finalize(handle, handle.matcher.leave)
        handle.matcher.tokens += job.tokens
        self.enqueue(job)

    def cost_of(self, spec: MatcherSpec) -> GrammarCost:
        period = time.monotonic() // _COST_EXPIRY_SECONDS
        return self._grammar_costs(hash(spec.grammar), spec.drops_lenient_schemas, period)

    def worker_for(self, state: _MatcherState) -> "_WorkerProxy":
        if not state.grammar_cost.has_passed_trial:
            return self._for_trials[state.grammar_cost.cost_class]
        workers = self._for_streams[max(state.grammar_cost.cost_class, state.request_cost.cost_class)]
        return workers[state.key % len(workers)]

    def enqueue(self, job: ComputeMask) -> None:
        state: _MatcherState = job.grammar_handle.matcher
        if (worker := self.worker_for(state)) is not state.worker:
            state.leave()
            state.worker = worker
        worker.submit(job)


class _WorkerProxy:
    """One worker process, and the thread that feeds it. Requests are batched, as a message costs more than a mask."""

    def __init__(self, pool: GrammarWorkerPool, cost_class: int, is_for_trials: bool) -> None:
        self.forgotten: deque[int] = deque()  # keys of matchers to drop; any thread appends
        self._pool, self._cost_class = pool, cost_class
        limits = COST_CLASSES[cost_class]
        self._compile_seconds = limits.trial_seconds if is_for_trials else MAX_SECONDS
        self._mask_seconds = limits.trial_seconds if is_for_trials else limits.mask_seconds
        self._queue = FairQueue[ComputeMask](limits.trial_seconds)  # only the worker's thread uses it
        self._arrivals: deque[ComputeMask] = deque()
        self._thread, self._is_woken = ThreadPoolExecutor(1, "grammar"), False
        self._process: ForkedWorker | None = None

    def submit(self, job: ComputeMask) -> None:
        self._arrivals.append(job)
        if not self._is_woken:
            self._is_woken = True
            self._thread.submit(self._work)

    def _work(self) -> None:
        self._is_woken = False
        while self._arrivals or self._queue:
            while self._arrivals:
                job = self._arrivals.popleft()
                self._queue.add(job.grammar_handle.matcher.request_cost, job)
            if jobs := self._next_batch():
                self._serve(jobs)

    def _next_batch(self) -> list[ComputeMask]:
        """The next jobs. One that needs a new matcher goes alone. After a crash all do, so the culprit is found."""
        jobs: list[ComputeMask] = []
        for job in list(islice(self._queue.in_order(time.monotonic()), _MAX_BATCH_REQUESTS)):
            state: _MatcherState = job.grammar_handle.matcher
            if job.grammar_handle.dropped or self._pool.worker_for(state) is not self:
                self._requeue(job)
            elif state.process and state.process is self._process:
                jobs.append(job)
            else:
                return jobs or [job]
        return jobs

    def _serve(self, jobs: list[ComputeMask]) -> None:
        began = time.monotonic()
        try:
            if not self._process:
                self._process = self._pool.fork_server.fork(COST_CLASSES[self._cost_class].niceness)
        except OSError as error:
            self._fail(jobs[0], f"no process can be started to follow it: {error}")
            return
        process = self._process
        requests = [_mask_request(each, process) for each in jobs]
        forget = [self.forgotten.popleft() for _ in range(len(self.forgotten))]
        message = encode(MaskBatch(requests, forget, self._compile_seconds, self._mask_seconds))
        # Short work is left to finish even if it is not wanted, as killing its process would cost other streams more.
        reply = process.ask(
            message, lambda: not self._cost_class or not all(each.grammar_handle.dropped for each in jobs)
        )
        now = time.monotonic()
        self._queue.note_served(now - began)
        if reply:
            answered = zip(jobs, requests, decode(reply, type=list[MaskReply]), strict=False)
            if found := [mask for each in answered if (mask := self._accept(*each, now))]:
                self._pool.post(*found)
        else:
            self._process = None
            if len(jobs) == 1:
                self._handle_crash(jobs[0], process.returncode, now)

    def _accept(self, job: ComputeMask, request: MaskRequest, reply: MaskReply, now: float) -> MaskReady | None:
        """Records a reply. Returns the mask, unless it is an error or more tokens have to be replayed."""
        state: _MatcherState = job.grammar_handle.matcher
        state.process, state.has_crashed = self._process, False
        state.consumed = len(request.tokens) + (0 if request.spec else state.consumed)
        state.request_cost.charge(reply.seconds, now)
        if not reply.mask:
            self._fail(job, reply.error)
            return None
        state.grammar_cost.has_passed_trial = True
        if not request.spec:
            state.request_cost.note_mask(reply.seconds / (1 + len(reply.draft_masks)))
        if state.consumed < len(state.tokens):
            return None
        self._queue.remove(state.request_cost, job)
        return MaskReady(job.room, job.grammar_handle, reply.mask, draft_masks=reply.draft_masks)

    def _handle_crash(self, job: ComputeMask, return_code: int | None, now: float) -> None:
        """Handles a process that died on one job.

        CPU time is limited for each job, but memory for all together. So a crash counts only if it repeats.
        """
        state: _MatcherState = job.grammar_handle.matcher
        timed_out = return_code == -signal.SIGPROF
        state.request_cost.charge(self._mask_seconds, now)
        if timed_out and self._cost_class + 1 < len(COST_CLASSES):
            state.grammar_cost.cost_class = max(state.grammar_cost.cost_class, self._cost_class + 1)
        elif timed_out or state.has_crashed:
            self._fail(job, _ERROR_BY_RETURN_CODE.get(return_code, "the process that follows it keeps dying"))
        else:
            state.has_crashed = True

    def _fail(self, job: ComputeMask, error: str) -> None:
        """Tries again without lenient schemas if the grammar has any, and otherwise reports the error."""
        state: _MatcherState = job.grammar_handle.matcher
        if not state.spec.drops_lenient_schemas and has_lenient_schema(state.spec.grammar.text):
            state.leave()
            state.spec.drops_lenient_schemas, state.has_crashed = True, False
            state.grammar_cost = self._pool.cost_of(state.spec)
            self._requeue(job)
        else:
            self._queue.remove(state.request_cost, job)
            reason = f"`{job.grammar_handle.grammar.field}` cannot be enforced: {error.strip()[:_MAX_ERROR_CHARACTERS]}"
            self._pool.post(MaskReady(job.room, job.grammar_handle, None, reason))

    def _requeue(self, job: ComputeMask) -> None:
        self._queue.remove(job.grammar_handle.matcher.request_cost, job)
        if not job.grammar_handle.dropped:
            self._pool.enqueue(job)


def _mask_request(job: ComputeMask, process: ForkedWorker) -> MaskRequest:
    """The next request for a matcher. A long answer is replayed over several, between which others are served."""
    state: _MatcherState = job.grammar_handle.matcher
    spec, start = (None, state.consumed) if state.process is process else (state.spec, 0)
    end = start + _MAX_REQUEST_TOKENS
    return MaskRequest(state.key, spec, state.tokens[start:end], job.draft if end >= len(state.tokens) else ())
