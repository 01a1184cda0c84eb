"""Starts one rank of a node. The first runs the step loop, in one role after another; the others follow its orders."""

import gc
import secrets
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.shard import Shard
from kvrelay.faults import Faults
from kvrelay.net.events_config import EventsConfig
from kvrelay.net.ports import Meeting
from kvrelay.net.trust import Trust
from kvrelay.node.events.publisher import KvEvents
from kvrelay.node.grammars.guides import Guides
from kvrelay.node.incarnation import Body, Incarnation
from kvrelay.node.mailbox import Mailbox
from kvrelay.node.presence import Presence
from kvrelay.node.rank import Rank
from kvrelay.node.ranks.group import Group, ManyRanks
from kvrelay.node.ranks.orders import Stop
from kvrelay.node.watchdog import start_watchdog
from kvrelay.protocol.addresses import url
from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.events import Stopping
from kvrelay.settings import NodeSettings, TimingSettings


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
    host, http_port = http.getsockname()[:2]
    presence = Presence(http, bootstrap)
    events = KvEvents(trust, host, EventsConfig.parse(settings.kv_events_config))
    group = ManyRanks(place.shard, place.meeting, place.advertised, place.on_death) if place.meeting else Group()
    faults = _faults(settings, place, group)
    mailbox = Mailbox(trust, host, faults)
    rank = Rank(settings, group, place.advertised, faults, mailbox.wake)
    mailbox.spins = rank.sizes.device.type == "cuda" and rank.sizes.guessing is not None  # the device waits for us
    name, http_url = place.node_id or f"{place.role}-{secrets.token_hex(3)}", url("http", place.advertised, http_port)
    guides = Guides(rank.folder, rank.limits.vocab_size, mailbox.post)
    body = Body(name, place.advertised, http_url, settings, timing, faults, rank, guides, mailbox, presence, events)
    current = Incarnation(body, place.role)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C ends it
        mailbox.post(Stopping())

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    gc.freeze()  # a full collection over all that torch has imported would stall every stream
    patience = settings.watchdog_seconds or (30 if rank.sizes.device.type == "cuda" else 300)
    start_watchdog(lambda: current.loop.pulse, patience, place.on_death)
    while next_role := current.run():
        current = Incarnation(body, next_role, current)
    group.tell(Stop())
    events.close()
    return current.cause


def _faults(settings: NodeSettings, place: Place, group: Group) -> Faults:
    seed = secrets.token_hex(8) if settings.fault_seed is None else f"{settings.fault_seed} {place.node_id}"
    seed = f"{group.exchange('seed', seed)[0]} {place.role}"
    return Faults(settings.faults, settings.failure_prob, seed, place.role, place.shard.rank, place.shard.ranks)
