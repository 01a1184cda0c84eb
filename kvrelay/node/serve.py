"""Starts one rank of a node. The first registers and runs the step loop; the others follow its orders."""

import gc
import logging
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from kvrelay.checkpoint.shard import Shard
from kvrelay.decode_node.role import DecodeRole
from kvrelay.kvcache.pool import PagePool
from kvrelay.net.ports import Meeting
from kvrelay.net.sockets import Listener, new_incarnation
from kvrelay.node.group import Group, ManyRanks
from kvrelay.node.loop import Role, StepLoop
from kvrelay.node.mailbox import Mailbox
from kvrelay.node.orders import Stop
from kvrelay.node.peers import Peers
from kvrelay.node.presence import Presence
from kvrelay.node.rank import Rank
from kvrelay.prefill_node.role import PrefillRole
from kvrelay.protocol.addresses import url
from kvrelay.protocol.directory import NodeRecord, RoleName
from kvrelay.protocol.errors import StartupError
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.settings import NodeSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Place:
    """Where a rank stands among the others."""

    shard: Shard
    meeting: Meeting | None  # None if it is the only one
    advertised: str  # the host's address
    on_death: Callable[[str], None]  # ends the process, from any thread, with this cause


def follow(settings: NodeSettings, place: Place, http: socket.socket | None, bootstrap: str) -> None:
    assert place.meeting is not None
    if http:
        Presence(http, bootstrap)  # a further host answers /health, but never joins by itself
    group = ManyRanks(place.shard, place.meeting, place.advertised, place.on_death)
    rank = Rank(settings, group, place.advertised, wake=lambda: None)
    gc.freeze()
    for order in group.hear():
        rank.follow(order, place.on_death)


def lead(
    role_name: RoleName, settings: NodeSettings, place: Place, http: socket.socket, bootstrap: str, node_id: str | None
) -> None:
    (host, http_port), incarnation = http.getsockname()[:2], new_incarnation()
    presence, listener = Presence(http, bootstrap), Listener(incarnation, host)
    mailbox = Mailbox(incarnation, listener)
    group = ManyRanks(place.shard, place.meeting, place.advertised, place.on_death) if place.meeting else Group()
    rank = Rank(settings, group, place.advertised, mailbox.wake)
    record = NodeRecord(
        id=node_id or f"{role_name}-{incarnation[:6]}",
        incarnation=incarnation,
        role=role_name,
        address=url("tcp", place.advertised, listener.port),
        url=url("http", place.advertised, http_port),
        fingerprint=rank.fingerprint,
        max_tokens=rank.sizes.max_tokens,
        ranks=rank.addresses,
    )
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=NodeRecord)
    except msgspec.ValidationError as error:
        raise StartupError(f"--node-id or --advertise-host cannot be registered: {error}") from error

    scheduler = Scheduler(PagePool(rank.sizes.pages, rank.sizes.page_size, rank.sizes.max_spans), rank.limits)
    role: Role = PrefillRole(scheduler, settings.kv_checksum)
    if role_name == "decode":
        role = DecodeRole(scheduler, rank.slots, record.page_bytes, settings.local_prefill_below, settings.kv_checksum)
    loop = StepLoop(role, scheduler, rank, mailbox)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C ends it
        presence.draining = True
        loop.drain()

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    gc.freeze()  # a full collection over all that torch has imported would stall every stream
    presence.join(record, Peers(record, rank.backend.has_exited, mailbox.post))
    about = rank.sizes.device, place.shard.ranks, rank.fingerprint.kv_dtype, scheduler.pool.capacity, rank.backend.reach
    log.info("ready on %s, TP %d, in %s, with KV for %d tokens; transfers by %s", *about)
    loop.run()
    mailbox.close()
    presence.leave()
    group.tell(Stop())
