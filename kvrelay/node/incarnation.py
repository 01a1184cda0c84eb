"""A node's life in one role: it registers, serves and drains. The weights and the pool's memory can outlast it."""

import logging
import time
from dataclasses import dataclass
from functools import partial

import msgspec

from kvrelay.decode_node.desk import Desk
from kvrelay.decode_node.policy import Policy
from kvrelay.decode_node.role import DecodeRole
from kvrelay.faults import Faults
from kvrelay.net.sockets import new_incarnation
from kvrelay.node.contracts import Outlets, Role
from kvrelay.node.events.publisher import KvEvents
from kvrelay.node.grammars.guides import Guides
from kvrelay.node.loop import StepLoop
from kvrelay.node.mailbox import Mailbox
from kvrelay.node.peers import Peers
from kvrelay.node.presence import Membership, Presence
from kvrelay.node.rank import Rank
from kvrelay.prefill_node.role import PrefillRole
from kvrelay.protocol.addresses import url
from kvrelay.protocol.directory import EventsAddress, NodeRecord, RankAddress, RoleName
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import CacheChange
from kvrelay.protocol.figures import Counters
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.settings import NodeSettings, TimingSettings

log = logging.getLogger(__name__)

_LINGER_SECONDS = 1.0  # a job sent to the old role must be refused: no exit will prove that nothing came of it


@dataclass(frozen=True, slots=True)
class Body:
    """What a node's incarnations have in common."""

    id: str
    host: str
    url: str
    settings: NodeSettings
    timing: TimingSettings
    faults: Faults
    rank: Rank
    guides: Guides
    mailbox: Mailbox
    presence: Presence
    events: KvEvents


class Incarnation:
    def __init__(self, body: Body, role: RoleName, before: "Incarnation | None" = None) -> None:
        self.cause: str | None = None  # of an end that nobody asked for
        self._body = body
        # The desk has the sessions.
        self._desk: Desk = before._desk if before and before._record.role == role else Desk(body.presence.lease)
        body.rank.duty.begin_incarnation()
        self._record: NodeRecord = _record(body, role)
        scheduler = body.rank.new_scheduler()
        self._role = _role(body, self._record, scheduler, self._desk)
        body.events.start_afresh()
        outlets = Outlets(body.mailbox.send, body.guides.find, partial(_publish, scheduler.counters, body.events))
        self.loop = StepLoop(self._role, scheduler, body.rank, outlets, body.timing.drain_seconds)

    def run(self) -> RoleName | None:
        """Returns the role to go on in, if there is one."""
        body, loop = self._body, self.loop
        peers = Peers(self._record, body.rank.backend.has_exited, body.mailbox.post)
        body.presence.join(member := Membership(self._record, peers, lambda: loop.report, body.mailbox.post))
        self._announce()
        wait: float | None = 0
        while wait is not None:
            wait = loop.turn(body.mailbox.receive(wait), time.monotonic())
        self.cause = loop.cause and f"{loop.cause}; only a new process gets them back"
        next_role = loop.next_role if self._role.draining else self._record.role  # to release memory, or to take it
        if next_role:
            self._role.give_up()
            member.leave()
            peers.update({})
            self._empty_the_pool()
            body.mailbox.close()
            next_role = loop.next_role if self._role.draining else next_role  # a signal may have come meanwhile
        else:
            body.mailbox.close()  # first, so that the streams that are left move without waiting for the directory
            member.leave()
        return None if self.cause else next_role

    def _empty_the_pool(self) -> None:
        body, start = self._body, time.monotonic()
        linger = _LINGER_SECONDS if self._record.has_pool else 0
        while (now := time.monotonic()) < start + linger or not self.loop.is_empty:
            if now > start + _LINGER_SECONDS + body.settings.quarantine_seconds:
                self.cause = "the pool cannot be emptied, as a write to or from it may still be under way"
                return
            self.loop.turn(body.mailbox.receive(0.01), time.monotonic())

    def _announce(self) -> None:
        record, sizes = self._record, self._body.rank.sizes
        if record.faults:
            log.warning("*** FAULT INJECTION IS ON: %s ***", record.faults)
        if idle := self._body.faults.idle_on(record.role):
            log.info("these faults act only on the other role: %s", ", ".join(idle))
        if not record.has_pool:
            log.info("serves nothing until its memory is resumed")
            return
        about = sizes.device, len(record.ranks), record.fingerprint.kv_dtype, sizes.pages * sizes.page_size
        text = "ready to %s on %s, TP %d, in %s, with KV for %d tokens; transfers by %s"
        log.info(text, record.role, *about, record.fingerprint.transfer)


def _publish(counters: Counters, events: KvEvents, changes: list[CacheChange]) -> None:
    counters.flushes += sum(change.kind == "cleared" for change in changes)
    events.publish(changes)


def _record(body: Body, role: RoleName) -> NodeRecord:
    incarnation, rank, ranks = new_incarnation(), body.rank, body.rank.quarters.addresses
    record = NodeRecord(
        id=body.id,
        incarnation=incarnation,
        role=role,
        address=url("tcp", body.host, body.mailbox.open(incarnation)),
        url=body.url,
        fingerprint=rank.fingerprint,
        max_tokens=rank.sizes.max_tokens,
        ranks=tuple(RankAddress(each.pid, b"", ()) for each in ranks) if rank.duty.is_dormant else ranks,
        capacity=rank.sizes.slots + body.settings.max_queued,
        faults=body.faults.active_on(role),
        local_prefill_below=body.settings.local_prefill_below,
        events=EventsAddress(*(url("tcp", body.host, port) for port in body.events.ports)),
        model=rank.model_id,
    )
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=NodeRecord)
    except msgspec.ValidationError as error:
        raise StartupError(f"--node-id or --advertise-host cannot be registered: {error}") from error


def _role(body: Body, record: NodeRecord, scheduler: Scheduler, desk: Desk) -> Role:
    settings = body.settings
    if record.role == "prefill":
        return PrefillRole(scheduler, settings.kv_checksum, body.faults, body.timing.silence_seconds)
    limits = body.timing.silence_seconds, settings.quarantine_seconds, settings.quarantine_limit
    move_after = body.faults.tokens_before_a_move()
    policy = Policy(record.capacity, settings.local_prefill_below, settings.kv_checksum, *limits, move_after)
    return DecodeRole(scheduler, body.rank.quarters.slots, record, policy, desk)
