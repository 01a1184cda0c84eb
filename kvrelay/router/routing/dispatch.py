"""Sends sequences to nodes, brings their news back, and tries again where an attempt fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from itertools import islice
from math import ceil
from random import Random

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import HELD, Abort, Probe, Refused, Report, Sibling, Submit, Update, Updates
from kvrelay.router.routing.courses import FAILED, HOPELESS, LEAVING, Course, Failure, Leg
from kvrelay.router.routing.pairing import Pair, Pairing
from kvrelay.router.routing.restarts import Restarts
from kvrelay.router.routing.roster import NodeView, Roster
from kvrelay.settings import PairingPolicy

News = Update | Refused
Follower = tuple[Course, Callable[[News], None]]


@dataclass(slots=True)
class RetryCounts:
    retries: int = 0  # attempts after a failed one
    moves: int = 0  # of those, the ones in the middle of an answer
    local_retries: int = 0  # and the ones without a prefill node
    rested: int = 0  # first attempts that went without one, as the circuit breaker was open for their pairs


@dataclass(slots=True)
class _Attempt:
    course: Course
    on_news: Callable[[News], None]
    after: str | None  # what went wrong with the attempt before
    siblings: Sequence[Follower] = ()  # until the first token
    sibling_rooms: list[int] = field(default_factory=list)

    @property
    def leg(self) -> Leg:
        """The record of this attempt. There is none while it waits for a node."""
        return self.course.legs[-1]


class Dispatcher:
    """Sends sequences to nodes, passes their updates on, and retries failed attempts. Nothing else retries."""

    def __init__(
        self,
        roster: Roster,
        tokenizer: str,
        max_attempts: int,
        mint_room: Callable[[], int],
        clock: Callable[[], float] = lambda: 0.0,
        policy: PairingPolicy = "cost",
        dice: Random | None = None,
    ) -> None:
        self.roster, self.pairing = roster, Pairing(roster, tokenizer, policy, dice)
        self.counts, self._restarter = RetryCounts(), Restarts(roster)
        self._max_attempts, self._mint_room, self._clock = max_attempts, mint_room, clock
        self._attempts: dict[Course, _Attempt] = {}
        self._rooms: dict[int, tuple[_Attempt, Pair]] = {}
        self._waiting: dict[Course, _Attempt] = {}  # those without a room
        self._share = 0  # of those, how many each decode node gets that opens before the next tick

    def submit(self, course: Course, on_news: Callable[[News], None], siblings: Sequence[Follower] = ()) -> None:
        """Routes a sequence. `on_event` gets its updates until it finishes, is refused for good, or is aborted.

        `siblings` differ from it only in their seeds, and share its prefill. Until the first token they share its
        failures too, which only `on_event` gets.
        """
        self._start(_Attempt(course, on_news, None, siblings))

    def abort(self, course: Course) -> None:
        if (attempt := self._attempts.get(course)) and (pair := self._end(attempt)):
            for room in (attempt.leg.room, *attempt.sibling_rooms):  # the node may have forked already
                self.roster.wire.send(pair.decode.name, Abort(room))

    def refuse_all(self, reason: str) -> None:
        for course, attempt in list(self._attempts.items()):
            self.abort(course)
            attempt.on_news(Refused(0, reason, HTTPStatus.SERVICE_UNAVAILABLE))

    def tick(self) -> None:
        """Probes the nodes, and moves sequences off silent ones. Call it once in each `PROBE_SECONDS`."""
        self.pairing.tick()
        self._restarter.tick()
        if silent := self.roster.probe():
            self._move_from(set(silent), "has stopped answering")
        self._share = 0
        self._start_waiting()

    def handle(self, event: Received | Disconnected) -> None:
        node = self.roster.nodes.get(event.sender if isinstance(event, Received) else event.peer)
        if node is None:
            return
        if isinstance(event, Disconnected):
            self.roster.lose(node, "has lost its connection")
            if node.record.role == "decode":  # whether a prefill node has finished, its decode nodes know better
                self._move_from({node}, "has lost its connection")
            return
        before = node.openness
        if not isinstance(event.message, Refused):  # a node can refuse work though one of its ranks is frozen
            self.roster.heard(node)
        match event.message:
            case Updates(updates):
                for update in updates:
                    if (entry := self._rooms.get(update.room)) and entry[1].decode is node:
                        self._deliver(entry[0], entry[1], update)
            case Refused(room) as refusal if (entry := self._rooms.get(room)) and entry[1].decode is node:
                self._handle_refusal(*entry, refusal)
            case Report() as report:
                self.roster.note(node, report)
                if not (report.spent or report.draining):
                    node.well_at = self._clock()
        if self._waiting and node.record.role == "decode" and before != node.openness:
            self._review_waiting(node)

    def _start(self, attempt: _Attempt) -> None:
        course = attempt.course
        self._waiting.pop(course, None)
        is_last = 0 < len(course.failures) == self._max_attempts - 1  # then a hand-off is one risk too many
        try:
            pair = self.pairing.pair(course, local=is_last or not course.sampling.max_new_tokens)
        except RequestError as error:
            if not self._may_wait_for_a_node(course):
                self._attempts.pop(course, None)
                reason = f"{attempt.after}, and {error}" if attempt.after else str(error)
                attempt.on_news(Refused(0, reason, error.status))
                return
            pair = None
        self._attempts[course] = attempt
        if pair is None:
            self._waiting[course] = attempt
            return
        room = self._mint_room()
        self._rooms[room] = attempt, pair
        prefill, prefill_id = (pair.prefill.name, pair.prefill.record.id) if pair.prefill else (None, None)
        course.legs.append(Leg(room, pair.decode.record.id, prefill_id, self._clock()))
        attempt.sibling_rooms, siblings = [], []
        for sibling, _ in attempt.siblings:
            attempt.sibling_rooms.append(self._mint_room())
            siblings.append(Sibling(attempt.sibling_rooms[-1], sibling.sampling.seed))
        terms = prefill, course.priority, course.is_admitted, course.extras, siblings, pair.local_below, pair.weights
        prompt, sampling = course.rest()
        self.roster.wire.send(pair.decode.name, Submit(room, prompt, sampling, *terms, course.request))
        if attempt.after:
            self.counts.retries += 1
            self.counts.moves += bool(course.delivered)
            self.counts.local_retries += prefill is None
        else:
            self.counts.rested += pair.shuns and bool(course.sampling.max_new_tokens)

    def _may_wait_for_a_node(self, course: Course) -> bool:
        """Whether nodes are expected back: they may come and go in a pause, and a release of memory loses no answer."""
        if self.roster.wishes.pause:
            return True
        return course.is_admitted and not self.pairing.has_decode_nodes and self.roster.expects_nodes_back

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

    def _deliver(self, attempt: _Attempt, pair: Pair, update: Update) -> None:
        if not attempt.course.could_be(update):
            self.abort(attempt.course)
            self._retry(attempt, Failure(pair.decode.name, None), "the decode node sent the wrong number of tokens")
            return
        if update.timing:
            attempt.leg.timing, attempt.leg.first_token = update.timing, self._clock()
            if pair.prefill and update.timing.handed_off:
                self.pairing.rests.succeeded(pair.decode.name, pair.prefill.name)
        if not pair.is_prefilled:
            pair.prefilled()
            self._split_siblings(attempt, pair)
        if update.finish:
            self._end(attempt)
        attempt.on_news(attempt.course.deliver(update, pair.decode.record.fingerprint, pair.weights))

    def _split_siblings(self, lead: _Attempt, pair: Pair) -> None:
        """Tracks the other choices as sequences of their own, which they have become with the first token."""
        for (course, on_news), room in zip(lead.siblings, lead.sibling_rooms, strict=True):
            course.legs.append(replace(lead.leg, room=room, timing=None, first_token=None))
            self._attempts[course] = attempt = _Attempt(course, on_news, None)
            self._rooms[room] = attempt, replace(pair)
            pair.decode.add_load(1)
        lead.siblings, lead.sibling_rooms = (), []

    def _handle_refusal(self, attempt: _Attempt, pair: Pair, refusal: Refused) -> None:
        self._end(attempt)
        decode, attempt.leg.failure = pair.decode.name, refusal.reason
        if refusal.status == HOPELESS:
            attempt.on_news(refusal)
        elif refusal.status == HELD:
            attempt.leg.failure = None
            if attempt.leg.first_token is None:
                attempt.course.legs.pop()
            if not pair.decode.has_refused:
                pair.decode.has_refused = True
                self.roster.wire.send(decode, Probe())
            self._start(replace(attempt, after=None))
        elif refusal.status == FAILED:
            if pair.prefill:
                self.pairing.rests.failed(decode, pair.prefill.name)
            self._retry(attempt, Failure(decode, pair.prefill.name if pair.prefill else None), refusal.reason)
        else:  # nothing has failed, so this costs no attempt
            node = pair.prefill.name if refusal.by_prefill and pair.prefill else decode
            course, began, known = attempt.course, attempt.leg.started, self.roster.nodes
            well = [name for name in course.declined if name in known and known[name].well_at > began]
            course.decline(node, refusal.status, self._clock() - began, well)
            after = refusal.reason if refusal.status == LEAVING else None
            self._start(replace(attempt, after=after))

    def _move_from(self, nodes: set[NodeView], what: str) -> None:
        for attempt, pair in list(self._rooms.values()):
            if pair.decode in nodes:
                failure, role = Failure(pair.decode.name, None), "decode"
            elif pair.prefill and pair.prefill in nodes and not pair.is_prefilled:
                failure, role = Failure(pair.decode.name, pair.prefill.name), "prefill"
            else:
                continue
            self.abort(attempt.course)
            self._retry(attempt, failure, f"the {role} node {what}")

    def _retry(self, attempt: _Attempt, failure: Failure, reason: str) -> None:
        attempt.course.fail(failure)
        attempt.leg.failure = reason
        if len(attempt.course.failures) < self._max_attempts:
            self._start(replace(attempt, after=reason))
        else:
            reason = f"{reason}, in attempt {self._max_attempts}, the last"
            attempt.on_news(Refused(attempt.leg.room, reason, HTTPStatus.SERVICE_UNAVAILABLE))

    def _end(self, attempt: _Attempt) -> Pair | None:
        del self._attempts[attempt.course]
        if self._waiting.pop(attempt.course, None):
            return None
        _, pair = self._rooms.pop(attempt.leg.room)
        pair.ended()
        attempt.leg.ended = self._clock()
        return pair
