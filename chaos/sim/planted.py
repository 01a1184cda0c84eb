"""Bugs to plant in the real code, each of which the simulator must find."""

import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from kvrelay.decode_node.prealloc_queue import DecodeJob
from kvrelay.decode_node.role import DecodeRole
from kvrelay.handoff.prefill_jobs import PrefillJob, PrefillJobs
from kvrelay.handoff.quarantine import Quarantine
from kvrelay.handoff.receiving import IncomingHandoffs
from kvrelay.handoff.sending import OutgoingHandoffs as Writes
from kvrelay.kvcache.pool import PagePool
from kvrelay.kvcache.state_allocations import RecurrentAllocation, WindowAllocation
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.router.routing.costs import Costs
from kvrelay.router.routing.pairing import PairCircuitBreaker, Pairing
from kvrelay.router.routing.roster import ExpectedModel, NodeRegistry
from kvrelay.router.routing.routed_sequence import RoutedSequence
from kvrelay.scheduler.fair_share import FairShare
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.spec_decode import Speculator


class Bug(NamedTuple):
    invariant: int
    method: Callable[..., Any]
    right: str  # in the method's source
    wrong: str


BUGS = {
    "repeated-token": Bug(
        1, RoutedSequence.remaining, "self.prompt + self.delivered", "self.prompt + self.delivered[:-1]"
    ),
    "kept-slot": Bug(2, PagePool.release, "self._free_slots.append(allocation.slot)", "pass"),
    "kept-pin": Bug(2, PrefillJob.release, "self.scheduler.unpin(self.sequence)", "pass"),
    "lease-as-proof": Bug(3, IncomingHandoffs.lose, "if exited:", "if True:"),
    "timeout-as-proof": Bug(3, Writes.finish_task, "if outcome.may_still_land:", "if False:"),
    "freed-under-a-step": Bug(
        3, Scheduler.end, "if not sequence.pins:", "if sequence.pins == self.in_flight.count(sequence):"
    ),
    "short-push": Bug(4, PrefillJobs.pushes, "pool.pages_for(sequence.num_scheduled) if is_last else ", ""),
    "cached-early": Bug(
        4,
        Scheduler._release,
        "prefix(sequence.allocation, sequence.num_computed",
        "prefix(sequence.allocation, len(sequence.tokens)",
    ),
    "oldest-retracted": Bug(
        5, Scheduler._make_room, "self.fair_share.first_to_retract(self.running)", "self.running[0]"
    ),
    "first-come": Bug(5, FairShare.is_due, "return True", "return False"),
    "endless-queue": Bug(5, DecodeRole._has_room_for, "self._config.capacity", "10**6"),
    "untold-failure": Bug(6, DecodeRole._hand_back, "self._refuse(", "("),
    "no-deadline": Bug(6, NodeRegistry.probe, "node.missed_probes > self._patience", "False"),
    "nameless-messages": Bug(7, Envelopes.open, "envelope.to != self.incarnation or ", ""),
    "ban-for-ever": Bug(7, PairCircuitBreaker.tick, "streak.idle += PROBE_SECONDS", "pass"),
    "no-handoff-works": Bug(7, PrefillJob.metadata, "(sequence.num_computed,", "(sequence.num_computed + 1,"),
    "abort-ignored": Bug(2, DecodeRole.handle, "self._drop(room)", "pass"),
    "early-429": Bug(5, DecodeRole._has_room_for, "self._config.capacity", "1"),
    "writer-not-probed": Bug(6, IncomingHandoffs._probe, "if is_silent:", "if False:"),
    "early-restart": Bug(10, Quarantine.review, "now - patience", "now"),
    "all-to-one-writer": Bug(11, IncomingHandoffs.may_entrust, "not held or", "True or"),
    "uncopied-page": Bug(1, Scheduler._fork, "self.deferred.copy_pages(", "("),
    "unguided-move": Bug(1, DecodeJob.mask_order, "options.output_start", "sequence.prompt_length"),
    "stale-history": Bug(1, Scheduler._retract, "AuxOutputs(), 0", "AuxOutputs(), sequence.num_history_sent"),
    "trusted-guess": Bug(1, Speculator.accepts, "== sequence.tokens[-1]", ">= 0"),
    "unmoved-step": Bug(1, Speculator.finish_draft, "sequence.num_scheduled += accepted", "pass"),
    "short-window": Bug(1, WindowAllocation._advance, "> self._first:", "> self._first and (first := first + 1):"),
    "stale-state": Bug(1, RecurrentAllocation._go_on_in_next_draft, "self._drafts.pop(0)", "self._drafts.pop()"),
    "kept-state": Bug(2, RecurrentAllocation.reject_drafts, "self.pool.drop(self._drafts)", "pass"),
    "shifted-fetch": Bug(4, PagePool.find, "[main.start :]", "[: len(main)]"),
    "fetch-without-quarantine": Bug(
        3,
        IncomingHandoffs.poll,
        "if handoff.closed and",
        "if (handoff.closed or (sequence.ended and sequence.is_for_peer)) and",
    ),
    "any-model": Bug(8, ExpectedModel.difference, "if node.model and not", "if False and not"),
    "any-weights": Bug(1, Pairing._candidates, " and node.computes_as(routed.weights)", ""),
    "moved-to-other-weights": Bug(8, Costs.holder_for, "holder.can_send_kv_to(decode)", "True"),
}


@contextmanager
def planted(name: str) -> Iterator[None]:
    _, method, right, wrong = BUGS[name]
    source, module = textwrap.dedent(inspect.getsource(method)), sys.modules[method.__module__]
    if source.count(right) != 1:
        raise ValueError(f"{method.__qualname__} no longer has one {right!r}")
    defined: dict[str, Any] = {}
    exec(source.replace(right, wrong), vars(module), defined)
    with patch(f"{method.__module__}.{method.__qualname__}", defined[method.__name__]):
        yield
