"""Fetching a cached prefix: the hand-off from a decode node to a prefill node, so that no KV is computed twice.

A job *offers* the part of its prompt that the decode node has cached, such as a conversation's last answer. If the
prefill node has less when the job's turn comes, it preallocates and sends a `Fetch`. Whatever goes wrong with that, the
prefill node computes the tokens instead.
"""

import logging
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from kvrelay.handoff.direction import Direction
from kvrelay.handoff.receiving import IncomingHandoff, IncomingHandoffs
from kvrelay.handoff.sending import Metadata, OutgoingHandoff, OutgoingHandoffs, Push
from kvrelay.kvcache.pool import CachedPages, PagePool
from kvrelay.protocol.events import RoleAction, TransferStatus
from kvrelay.protocol.messages import Fetch, RefusalStatus
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence

log = logging.getLogger(__name__)

FAILURES_IN_A_ROW = 3  # after which a peer is not asked for a while, as each failure has delayed a prompt
FIRST_PAUSE, _LONGEST_PAUSE = 4.0, 256.0  # seconds


class _Streak(NamedTuple):
    """A peer's failed fetches since its last success."""

    failures: int = 0
    pause: float = 0.0
    paused_until: float = 0.0

    def after_failure(self, now: float) -> "_Streak":
        failures = self.failures + 1
        pause = 0.0 if failures < FAILURES_IN_A_ROW else min(max(2 * self.pause, FIRST_PAUSE), _LONGEST_PAUSE)
        return _Streak(failures, pause, now + pause)


class PrefixFetcher:
    """The prefill node's side: it decides whether a prefix is fetched, and asks for it."""

    def __init__(self, scheduler: Scheduler, incoming: IncomingHandoffs, incarnation: str) -> None:
        self._scheduler, self._incoming = scheduler, incoming
        # A job's room comes back when its sequence is preempted, and a late `RoomClosed` must not close the new fetch.
        self._rooms = Random(incarnation)
        self._streaks: dict[str, _Streak] = {}  # by peer

    def start(self, sequence: Sequence, now: float) -> bool:
        """Starts a job's fetch, or gives up its offer. Returns False if the job must wait; see `Scheduler`."""
        peer, incoming = sequence.client, self._incoming
        if now >= self._streaks.get(peer, _Streak()).paused_until:
            if incoming.may_entrust(peer, sequence):
                return incoming.open_fetch(sequence, self._rooms.randrange(1, 2**63), now)
            # It waits only for other fetches, as a prompt that the peer computes may itself be waiting for this node.
            is_fetching = any(h.writer == peer and h.direction == Direction.FETCH for h in incoming.rooms.values())
            if is_fetching and not incoming.is_stalled(peer, now):
                return False
        sequence.offered_tokens = 0
        self._scheduler.counters.failed_fetches += 1
        return True

    def settle(self, handoff: IncomingHandoff, now: float) -> None:
        peer, streak = handoff.writer, self._streaks.get(handoff.writer, _Streak())
        if handoff.status == TransferStatus.SUCCESS:
            self.forget(peer)
            tokens = len(handoff.pages.main) * self._scheduler.pool.page_size
            self._scheduler.step_times.fetch.add_load(tokens, handoff.sequence.reserved_at, now)
        elif handoff.refusal == RefusalStatus.FAILED and now >= streak.paused_until:
            log.warning("a prefix is computed again, as its fetch has failed: %s", handoff.error)
            self._streaks[peer] = streak.after_failure(now)

    def forget(self, peer: str) -> None:
        self._streaks.pop(peer, None)


@dataclass(eq=False, kw_only=True)
class PrefixTransfer(OutgoingHandoff):
    """A room that is filled from the prefix cache.

    Its pages are not locked, so it needs no slot or quota, and a stalled peer keeps nothing from the node's streams. It
    fails if any of them has been evicted by the time that all have landed.
    """

    direction = Direction.FETCH

    order: Fetch
    token_count: int
    source: CachedPages | None = None

    def metadata(self) -> Metadata:
        return Metadata(self.token_count)

    def release(self) -> None:
        self.source = None


class PrefixServer:
    """The decode node's side: it sends a prefill node the cached pages that it asks for."""

    def __init__(
        self,
        pool: PagePool,
        reconciler: AdmissionState,
        incoming: IncomingHandoffs,
        outgoing: OutgoingHandoffs,
        outbox: list[RoleAction],
    ) -> None:
        self._pool, self._reconciler, self._outbox = pool, reconciler, outbox
        self._incoming, self._outgoing = incoming, outgoing

    def open(self, peer: str, fetch: Fetch, now: float) -> None:
        token_count = (fetch.first_page + len(fetch.pages)) * self._pool.page_size
        self._outgoing.open(PrefixTransfer(peer=peer, order=fetch, token_count=token_count, last_progress=now))

    def advance(self) -> None:
        """Starts the new transfers, and fails those whose pages are gone. Call it before the metadata is written."""
        for transfer in self._outgoing.rooms.values():
            if not isinstance(transfer, PrefixTransfer) or transfer.tasks:
                continue
            if transfer.status == TransferStatus.BOOTSTRAPPING:
                self._start(transfer)
            elif transfer.status == TransferStatus.TRANSFERRING and not self._is_intact(transfer):
                self._outgoing.fail(transfer, "the prefix was evicted while it was sent", declined=True)

    def _is_intact(self, transfer: PrefixTransfer) -> bool:
        return transfer.source is not None and self._pool.still_has(transfer.source)

    def _start(self, transfer: PrefixTransfer) -> None:
        fetch, outgoing = transfer.order, self._outgoing
        sequence = self._incoming.prompt_awaited_from(transfer.peer, fetch.job)
        if not (sequence and transfer.peer in outgoing.receivers and fetch.weights == self._reconciler.kv_digest):
            outgoing.fail(transfer, "the decode node has no such job, or has other weights", declined=True)
        elif transfer.token_count >= len(sequence.tokens):
            outgoing.fail(transfer, "the fetch goes beyond the job's tokens")
        elif reason := outgoing.invalid_destination(transfer, transfer.token_count):
            outgoing.fail(transfer, reason)
        else:
            main, states = range(fetch.first_page, fetch.first_page + len(fetch.pages)), outgoing.state_pages(fetch)
            transfer.source = self._pool.find(sequence.chain(self._pool.page_size), main, states)
            if transfer.source:
                self._outbox.append(outgoing.push([Push(transfer, transfer.source.pages, main, states)]))
            else:
                outgoing.fail(transfer, "the prefix is no longer cached", declined=True)
