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

# The old role stays this long to refuse late requests: the process does not exit, so peers get no proof that way.
_LINGER_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Body:
    """Everything that a node's incarnations share."""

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
    """One run of a node in one role: it registers, serves and drains. The weights and the KV pool can outlast it."""

    def __init__(self, node: Body, role: RoleName, previous: "Incarnation | None" = None) -> None:
        self.cause: str | None = None  # set if the process must exit although nobody asked it to
        self._node = node
        # Sessions live in the RPC handler, so it is kept for as long as the role stays the same.
        self._desk: Desk = previous._desk if previous and previous._record.role == role else Desk(node.presence.lease)
        node.rank.duty.begin_incarnation()
        self._record: NodeRecord = _new_record(node, role)
        scheduler = node.rank.new_scheduler()
        self._role = _new_role(node, self._record, scheduler, self._desk)
        node.events.start_afresh()
        outputs = Outlets(
            node.mailbox.send, node.guides.find, partial(_publish_cache_changes, scheduler.counters, node.events)
        )
        self.loop = StepLoop(self._role, scheduler, node.rank, outputs, node.timing.drain_seconds)

    def run(self) -> RoleName | None:
        """Serves until the incarnation ends. Returns the role of the next one, or None if the node is to exit."""
        node, loop = self._node, self.loop
        peers = Peers(self._record, node.rank.backend.has_exited, node.mailbox.post)
        node.presence.join(registration := Membership(self._record, peers, lambda: loop.report, node.mailbox.post))
        self._log_ready()
        wait: float | None = 0
        while wait is not None:
            wait = loop.turn(node.mailbox.receive(wait), time.monotonic())
        self.cause = loop.cause and f"{loop.cause}; only a new process gets them back"
        # Without a drain, the incarnation has ended to release or resume memory, and the role stays.
        next_role = loop.next_role if self._role.draining else self._record.role
        if next_role:
            self._role.give_up()
            registration.leave()
            peers.update({})
            self._wait_until_pool_is_unused()
            node.mailbox.close()
            next_role = loop.next_role if self._role.draining else next_role  # a signal may have come meanwhile
        else:
            node.mailbox.close()  # first, so that routers retry the remaining streams without waiting for the directory
            registration.leave()
        return None if self.cause else next_role

    def _wait_until_pool_is_unused(self) -> None:
        node, start = self._node, time.monotonic()
        linger = _LINGER_SECONDS if self._record.has_pool else 0
        while (now := time.monotonic()) < start + linger or not self.loop.is_empty:
            if now > start + _LINGER_SECONDS + node.settings.quarantine_seconds:
                self.cause = "the pool cannot be emptied, as a write to or from it may still be under way"
                return
            self.loop.turn(node.mailbox.receive(0.01), time.monotonic())

    def _log_ready(self) -> None:
        record, sizes = self._record, self._node.rank.sizes
        if record.faults:
            log.warning("*** FAULT INJECTION IS ON: %s ***", record.faults)
        if idle := self._node.faults.idle_on(record.role):
            log.info("these faults act only on the other role: %s", ", ".join(idle))
        if not record.has_pool:
            log.info("serves nothing until its memory is resumed")
            return
        about = sizes.device, len(record.ranks), record.fingerprint.kv_dtype, sizes.pages * sizes.page_size
        text = "ready to %s on %s, TP %d, in %s, with KV for %d tokens; transfers by %s"
        log.info(text, record.role, *about, record.fingerprint.transfer)


def _publish_cache_changes(counters: Counters, events: KvEvents, changes: list[CacheChange]) -> None:
    counters.flushes += sum(change.kind == "cleared" for change in changes)
    events.publish(changes)


def _new_record(node: Body, role: RoleName) -> NodeRecord:
    """The directory record of a new incarnation. Opens the mailbox, and validates the record by a round trip."""
    incarnation, rank, ranks = new_incarnation(), node.rank, node.rank.quarters.addresses
    record = NodeRecord(
        id=node.id,
        incarnation=incarnation,
        role=role,
        address=url("tcp", node.host, node.mailbox.open(incarnation)),
        url=node.url,
        fingerprint=rank.fingerprint,
        max_tokens=rank.sizes.max_tokens,
        ranks=tuple(RankAddress(each.pid, b"", ()) for each in ranks) if rank.duty.is_dormant else ranks,
        capacity=rank.sizes.slots + node.settings.max_queued,
        faults=node.faults.active_on(role),
        local_prefill_below=node.settings.local_prefill_below,
        events=EventsAddress(*(url("tcp", node.host, port) for port in node.events.ports)),
        model=rank.model_id,
    )
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=NodeRecord)
    except msgspec.ValidationError as error:
        raise StartupError(f"--node-id or --advertise-host cannot be registered: {error}") from error


def _new_role(node: Body, record: NodeRecord, scheduler: Scheduler, desk: Desk) -> Role:
    settings = node.settings
    if record.role == "prefill":
        return PrefillRole(scheduler, settings.kv_checksum, node.faults, node.timing.silence_seconds)
    limits = node.timing.silence_seconds, settings.quarantine_seconds, settings.quarantine_limit
    move_after = node.faults.tokens_before_a_move()
    policy = Policy(record.capacity, settings.local_prefill_below, settings.kv_checksum, *limits, move_after)
    return DecodeRole(scheduler, node.rank.quarters.slots, record, policy, desk)
