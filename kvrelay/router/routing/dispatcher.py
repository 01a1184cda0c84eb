"""The dispatcher: sends sequences to nodes, retries and migrates them after failures, and has nodes restart in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from itertools import islice
from math import ceil
from random import Random

from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import (
    Abort,
    Drain,
    NodeReport,
    Probe,
    RefusalStatus,
    Refused,
    SequenceUpdate,
    SequenceUpdates,
    Sibling,
    Submit,
)
from kvrelay.router.routing.load_shedding import LoadShedder
from kvrelay.router.routing.pairing import NodePair, Pairing
from kvrelay.router.routing.role_balancer import RoleBalancer
from kvrelay.router.routing.roster import NodeRegistry, NodeView
from kvrelay.router.routing.routed_sequence import AttemptRecord, FailedPair, RoutedSequence
from kvrelay.settings import PairingPolicy

_COMEBACK_SECONDS = 300.0  # for a node that has gone to be replaced
_AGREEMENT_SECONDS = 1.5  # for all routers to see the same nodes, and so pick the same one


SequenceEvent = SequenceUpdate | Refused
SiblingSequence = tuple[RoutedSequence, Callable[[SequenceEvent], None]]


@dataclass(slots=True)
class RetryCounts:
    retries: int = 0  # attempts after a failed one
    moves: int = 0  # of those, the ones in the middle of an answer
    local_retries: int = 0  # and the ones without a prefill node
    rested: int = 0  # first attempts that went without one, as the circuit breaker was open for their pairs


@dataclass(slots=True)
class _Attempt:
    routed: RoutedSequence
    on_event: Callable[[SequenceEvent], None]
    after: str | None  # what went wrong with the attempt before
    siblings: Sequence[SiblingSequence] = ()  # until the first token
    sibling_rooms: list[int] = field(default_factory=list)

    @property
    def record(self) -> AttemptRecord:
        """The record of this attempt. There is none while it waits for a node."""
        return self.routed.attempt_records[-1]


class Dispatcher:
    """Sends sequences to nodes, passes their updates on, and retries failed attempts. Nothing else retries."""

    def __init__(
        self,
        registry: NodeRegistry,
        tokenizer: str,
        max_attempts: int,
        mint_room: Callable[[], int],
        clock: Callable[[], float] = lambda: 0.0,
        policy: PairingPolicy = "cost",
        rng: Random | None = None,
        counts: RetryCounts | None = None,
        target_ttft: float | None = None,
    ) -> None:
        """The dispatchers of several models can add to the same `counts`. With `target_ttft` (s), it sheds load."""
        self.registry = registry
        self.pairing = Pairing(registry, tokenizer, policy, rng, LoadShedder(target_ttft, clock))
        self._balancer = RoleBalancer(registry)
        self.counts = counts or RetryCounts()
        self._restarters = RollingRestarter(registry, "decode"), RollingRestarter(registry, "prefill")
        self._max_attempts, self._mint_room, self._clock = max_attempts, mint_room, clock
        self._attempts: dict[RoutedSequence, _Attempt] = {}
        self._rooms: dict[int, tuple[_Attempt, NodePair]] = {}
        self._waiting: dict[RoutedSequence, _Attempt] = {}  # those without a room
        self._share = 0  # of those, how many each decode node gets that opens before the next tick

    @property
    def has_sequences(self) -> bool:
        return bool(self._attempts)

    def submit(
        self,
        routed: RoutedSequence,
        on_event: Callable[[SequenceEvent], None],
        siblings: Sequence[SiblingSequence] = (),
    ) -> None:
        """Routes a sequence. `on_event` gets its updates until it finishes, is refused for good, or is aborted.

        `siblings` differ from it only in their seeds, and share its prefill. Until the first token they share its
        failures too, which only `on_event` gets.
        """
        self._start(_Attempt(routed, on_event, after=None, siblings=siblings))

    def abort(self, routed: RoutedSequence) -> None:
        if (attempt := self._attempts.get(routed)) and (pair := self._end(attempt)):
            for room in (attempt.record.room, *attempt.sibling_rooms):  # the node may have forked already
                self.registry.wire.send(pair.decode.name, Abort(room))

    def refuse_all(self, reason: str) -> None:
        for routed, attempt in list(self._attempts.items()):
            self.abort(routed)
            attempt.on_event(Refused(0, reason, HTTPStatus.SERVICE_UNAVAILABLE))

    def tick(self) -> None:
        """Probes the nodes, and moves sequences off silent ones. Call it once in each `PROBE_SECONDS`."""
        self.pairing.tick()
        self.pairing.shedder.tick(self._attempts)
        for restarter in self._restarters:
            restarter.tick()
        held = sum(routed.held_since is not None for routed in self._waiting)
        self._balancer.tick(held_share=held / max(1, len(self._rooms)))
        if silent := self.registry.probe():
            self._move_from(set(silent), "has stopped answering")
        self._share = 0
        self._start_waiting()

    def handle(self, event: Received | Disconnected) -> None:
        node = self.registry.nodes.get(event.sender if isinstance(event, Received) else event.peer)
        if node is None:
            return
        if isinstance(event, Disconnected):
            self.registry.lose(node, "has lost its connection")
            # Whether it has finished the prompts that it was computing for others, those nodes know better.
            self._move_from({node}, "has lost its connection", moves_prompts=False)
            return
        before = node.openness
        # A node can refuse work, and answer for its sessions, though one of its ranks is frozen.
        if isinstance(event.message, SequenceUpdates | NodeReport):
            self.registry.heard(node)
        match event.message:
            case SequenceUpdates(updates):
                for update in updates:
                    if (entry := self._rooms.get(update.room)) and entry[1].decode is node:
                        self._deliver(entry[0], entry[1], update)
            case Refused(room) as refusal if (entry := self._rooms.get(room)) and entry[1].decode is node:
                self._handle_refusal(entry[0], entry[1], refusal)
            case NodeReport() as report:
                self.registry.note(node, report)
                if not (report.needs_restart or report.draining):
                    node.well_at = self._clock()
        if self._waiting and node.record.role == "decode" and before != node.openness:
            self._review_waiting(node)

    def _start(self, attempt: _Attempt) -> None:
        routed = attempt.routed
        self._waiting.pop(routed, None)
        is_last = 0 < len(routed.failures) == self._max_attempts - 1  # then a hand-off is one risk too many
        try:
            pair = self.pairing.pair(routed, local=is_last or not routed.sampling.max_new_tokens)
        except RequestError as error:
            if not self._may_wait_for_a_node(routed):
                self._attempts.pop(routed, None)
                reason = f"{attempt.after}, and {error}" if attempt.after else str(error)
                attempt.on_event(Refused(0, reason, error.status))
                return
            pair = None
        self._attempts[routed] = attempt
        if pair is None:
            self._waiting[routed] = attempt
            return
        self.pairing.shedder.note_sent(routed)
        room = self._mint_room()
        self._rooms[room] = attempt, pair
        prefill, prefill_id = (pair.prefill.name, pair.prefill.record.id) if pair.prefill else (None, None)
        routed.attempt_records.append(AttemptRecord(room, pair.decode.record.id, prefill_id, self._clock()))
        attempt.sibling_rooms, siblings = [], []
        for sibling, _ in attempt.siblings:
            attempt.sibling_rooms.append(self._mint_room())
            siblings.append(Sibling(attempt.sibling_rooms[-1], sibling.sampling.seed))
        prompt, sampling = routed.remaining()
        submit = Submit(
            room=room,
            prompt=prompt,
            sampling=sampling,
            prefill=prefill,
            priority=routed.priority,
            admitted=routed.is_admitted,
            options=routed.options,
            siblings=siblings,
            local_below=pair.local_below,
            weights=pair.weights,
            request=routed.request,
        )
        self.registry.wire.send(pair.decode.name, submit)
        if attempt.after:
            self.counts.retries += 1
            self.counts.moves += bool(routed.delivered)
            self.counts.local_retries += prefill is None
        else:
            self.counts.rested += pair.avoids_prefill and bool(routed.sampling.max_new_tokens)

    def _may_wait_for_a_node(self, routed: RoutedSequence) -> bool:
        """Whether nodes are expected back: they may come and go in a pause, and a release of memory loses no answer."""
        if self.registry.desired_state.pause:
            return True
        return routed.is_admitted and not self.pairing.has_decode_nodes and self.registry.expects_nodes_back

    def _review_waiting(self, changed: NodeView) -> None:
        """Starts a node's share of the waiting sequences, so the first to report after a pause does not get them all.

        The shares of nodes that stay closed are started by the next tick.
        """
        if not changed.expected:  # those that only it could take are refused
            self._start_waiting()
        elif changed.takes(admitted=True):
            self._share = max(self._share, ceil(len(self._waiting) / len(changed.ranking)))
            self._start_waiting(self._share)

    def _start_waiting(self, most: int | None = None) -> None:
        if self._waiting and self.pairing.is_held():
            return
        for attempt in list(islice(self._waiting.values(), most)):
            self._start(attempt)

    def _deliver(self, attempt: _Attempt, pair: NodePair, update: SequenceUpdate) -> None:
        if not attempt.routed.is_plausible(update):
            self.abort(attempt.routed)
            self._retry(attempt, FailedPair(pair.decode.name, None), "the decode node sent the wrong number of tokens")
            return
        if update.timing:
            attempt.record.timing, attempt.record.first_token = update.timing, self._clock()
            if pair.prefill and update.timing.handed_off:
                self.pairing.circuit_breaker.succeeded(pair.decode.name, pair.prefill.name)
        if not pair.is_prefilled:
            pair.prefilled()
            self._split_siblings(attempt, pair)
        if update.finish:
            self._end(attempt)
        attempt.on_event(attempt.routed.deliver(update, pair.decode.record.fingerprint, pair.weights))
        if update.finish and self._waiting:
            for held in [each for each in self._waiting.values() if each.routed.awaited == pair.decode.name]:
                self._start(held)

    def _split_siblings(self, lead: _Attempt, pair: NodePair) -> None:
        """Tracks the other choices as sequences of their own, which they have become with the first token."""
        for (routed, on_event), room in zip(lead.siblings, lead.sibling_rooms, strict=True):
            routed.attempt_records.append(replace(lead.record, room=room, timing=None, first_token=None))
            self._attempts[routed] = attempt = _Attempt(routed, on_event, after=None)
            self._rooms[room] = attempt, replace(pair)
            pair.decode.add_load(1)
        lead.siblings, lead.sibling_rooms = (), []

    def _handle_refusal(self, attempt: _Attempt, pair: NodePair, refusal: Refused) -> None:
        self._end(attempt)
        decode, attempt.record.failure = pair.decode.name, refusal.reason
        if refusal.status == RefusalStatus.INVALID:
            attempt.on_event(refusal)
        elif refusal.status == RefusalStatus.HELD:
            attempt.record.failure = None
            if attempt.record.first_token is None:
                attempt.routed.attempt_records.pop()
            if not pair.decode.has_refused:
                pair.decode.has_refused = True
                self.registry.wire.send(decode, Probe())
            self._start(replace(attempt, after=None))
        elif refusal.status == RefusalStatus.FAILED:
            if pair.prefill:
                self.pairing.circuit_breaker.failed(decode, pair.prefill.name)
            self._retry(attempt, FailedPair(decode, pair.prefill.name if pair.prefill else None), refusal.reason)
        else:  # nothing has failed, so this costs no attempt
            node = pair.prefill.name if refusal.by_prefill and pair.prefill else decode
            routed, began, known = attempt.routed, attempt.record.started, self.registry.nodes
            well = [name for name in routed.declined if name in known and known[name].well_at > began]
            routed.decline(node, refusal.status, self._clock() - began, well)
            after = refusal.reason if refusal.status == RefusalStatus.LEAVING else None
            self._start(replace(attempt, after=after))

    def _move_from(self, nodes: set[NodeView], what: str, moves_prompts: bool = True) -> None:
        for attempt, pair in list(self._rooms.values()):
            if pair.decode in nodes:
                failure, role = FailedPair(pair.decode.name, None), "decode"
            elif moves_prompts and pair.prefill and pair.prefill in nodes and not pair.is_prefilled:
                failure, role = FailedPair(pair.decode.name, pair.prefill.name), "prefill"
            else:
                continue
            self.abort(attempt.routed)
            self._retry(attempt, failure, f"the {role} node {what}")

    def _retry(self, attempt: _Attempt, failure: FailedPair, reason: str) -> None:
        attempt.routed.fail(failure)
        attempt.record.failure = reason
        if len(attempt.routed.failures) < self._max_attempts:
            self._start(replace(attempt, after=reason))
        else:
            reason = f"{reason}, in attempt {self._max_attempts}, the last"
            attempt.on_event(Refused(attempt.record.room, reason, HTTPStatus.SERVICE_UNAVAILABLE))

    def _end(self, attempt: _Attempt) -> NodePair | None:
        del self._attempts[attempt.routed]
        if self._waiting.pop(attempt.routed, None):
            return None
        _, pair = self._rooms.pop(attempt.record.room)
        pair.ended()
        attempt.record.ended = self._clock()
        return pair


class RollingRestarter:
    """Restarts a role's nodes that need it, one at a time: one frozen writer fills all their quarantines at once."""

    def __init__(self, registry: NodeRegistry, role: RoleName) -> None:
        self._registry, self._role = registry, role
        self._usual: set[str] = set()  # the nodes that there were lately
        self._short_for = 0.0  # seconds for which there have been fewer
        self._due: list[NodeView] = []
        self._due_for = 0.0  # seconds for which the same nodes have needed a restart

    def tick(self) -> None:
        nodes = [node for node in self._registry.nodes.values() if node.available and node.record.role == self._role]
        self._usual -= {node.record.id for node in self._registry.nodes.values() if node.record.role != self._role}
        self._short_for += PROBE_SECONDS
        if len(nodes) >= len(self._usual) or self._short_for > _COMEBACK_SECONDS:
            self._usual, self._short_for = {node.record.id for node in nodes}, 0
        due = [node for node in nodes if node.report and node.report.needs_restart]
        self._due, self._due_for = due, self._due_for + PROBE_SECONDS if due == self._due else 0
        if due and self._due_for >= _AGREEMENT_SECONDS and not self._short_for:
            node = min(due, key=lambda node: node.name)
            alike = [other for other in nodes if other.record.fingerprint == node.record.fingerprint]
            is_alone = all(other.record.whole_node == node.record.whole_node for other in alike)
            if not (is_alone and any(replica.report and replica.report.sequences for replica in alike)):
                self._registry.wire.send(node.name, Drain(only_if_needed=True))
