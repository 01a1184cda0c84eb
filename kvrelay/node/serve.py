"""Starts one rank of a node. The first registers and runs the step loop; the others follow its orders."""

import gc
import logging
import secrets
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.shard import Shard
from kvrelay.decode_node.policy import Policy
from kvrelay.decode_node.role import DecodeRole
from kvrelay.faults import Faults
from kvrelay.kvcache.pool import PagePool
from kvrelay.net.ports import Meeting
from kvrelay.net.sockets import new_incarnation
from kvrelay.net.trust import Trust
from kvrelay.node.group import Group, ManyRanks
from kvrelay.node.loop import Role, StepLoop
from kvrelay.node.mailbox import Mailbox
from kvrelay.node.orders import Stop
from kvrelay.node.peers import Peers
from kvrelay.node.presence import Presence
from kvrelay.node.rank import Rank
from kvrelay.node.watchdog import start_watchdog
from kvrelay.prefill_node.role import PrefillRole
from kvrelay.protocol.addresses import url
from kvrelay.protocol.directory import NodeRecord, RoleName
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Stopping
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.settings import NodeSettings, TimingSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Place:
    """Where a rank stands among the others."""

    role: RoleName
    node_id: str | None
    shard: Shard
    meeting: Meeting | None  # None if it is the only one
    advertised: str  # the host's address
    on_death: Callable[[str], None]  # ends the process, from any thread, with this cause


def follow(settings: NodeSettings, place: Place, http: socket.socket | None, bootstrap: BootstrapClient) -> None:
    assert place.meeting is not None
    if http:
        Presence(http, bootstrap)  # a further host answers /health, but never joins by itself
    group = ManyRanks(place.shard, place.meeting, place.advertised, place.on_death)
    rank = Rank(settings, group, place.advertised, _faults(settings, place, group), wake=lambda: None)
    gc.freeze()
    for order in group.hear():
        rank.follow(order, place.on_death)


def lead(
    settings: NodeSettings,
    timing: TimingSettings,
    trust: Trust,
    place: Place,
    http: socket.socket,
    bootstrap: BootstrapClient,
) -> str | None:
    """Returns once the node has drained: with the cause, unless it was told to."""
    (host, http_port), incarnation = http.getsockname()[:2], new_incarnation()
    presence = Presence(http, bootstrap)
    group = ManyRanks(place.shard, place.meeting, place.advertised, place.on_death) if place.meeting else Group()
    faults = _faults(settings, place, group)
    mailbox = Mailbox(incarnation, trust, host, faults)
    rank = Rank(settings, group, place.advertised, faults, mailbox.wake)
    record = NodeRecord(
        id=place.node_id or f"{place.role}-{incarnation[:6]}",
        incarnation=incarnation,
        role=place.role,
        address=url("tcp", place.advertised, mailbox.port),
        url=url("http", place.advertised, http_port),
        fingerprint=rank.fingerprint,
        max_tokens=rank.sizes.max_tokens,
        ranks=rank.addresses,
        capacity=rank.sizes.max_spans + settings.max_queued,
        faults=str(faults),
    )
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=NodeRecord)
    except msgspec.ValidationError as error:
        raise StartupError(f"--node-id or --advertise-host cannot be registered: {error}") from error

    scheduler = Scheduler(PagePool(rank.sizes.pages, rank.sizes.page_size, rank.sizes.max_spans), rank.limits)
    role: Role = (
        DecodeRole(scheduler, rank.slots, record.page_bytes, _policy(settings, timing, record.capacity))
        if place.role == "decode"
        else PrefillRole(scheduler, settings.kv_checksum, faults, timing.silence_seconds)
    )
    loop = StepLoop(role, scheduler, rank, mailbox.send, timing.drain_seconds)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C ends it
        mailbox.post(Stopping())

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    gc.freeze()  # a full collection over all that torch has imported would stall every stream
    presence.join(record, Peers(record, rank.backend.has_exited, mailbox.post))
    about = rank.sizes.device, place.shard.ranks, rank.fingerprint.kv_dtype, scheduler.pool.capacity, rank.backend.reach
    log.info("ready on %s, TP %d, in %s, with KV for %d tokens; transfers by %s", *about)
    patience = settings.watchdog_seconds or (30 if rank.sizes.device.type == "cuda" else 300)
    start_watchdog(lambda: loop.pulse, patience, place.on_death)

    wait: float | None = 0
    while wait is not None:
        wait = loop.turn(mailbox.receive(wait), time.monotonic())
        presence.draining = role.draining
    mailbox.close()
    presence.leave()
    group.tell(Stop())
    return loop.cause and f"{loop.cause}; only a new process gets them back"


def _faults(settings: NodeSettings, place: Place, group: Group) -> Faults:
    seed = secrets.token_hex(8) if settings.fault_seed is None else f"{settings.fault_seed} {place.node_id}"
    seed = f"{group.exchange('seed', seed)[0]} {place.role}"
    faults = Faults(settings.faults, settings.failure_prob, seed, place.role, place.shard.rank, place.shard.ranks)
    if str(faults):
        log.warning("*** FAULT INJECTION IS ON: %s ***", faults)
    if faults.for_the_other_role:
        log.info("these faults act only on the other role: %s", ", ".join(faults.for_the_other_role))
    return faults


def _policy(settings: NodeSettings, timing: TimingSettings, capacity: int) -> Policy:
    quarantine = settings.quarantine_seconds, settings.quarantine_limit
    return Policy(capacity, settings.local_prefill_below, settings.kv_checksum, timing.silence_seconds, *quarantine)
