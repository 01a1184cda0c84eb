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
    """The identity of one rank's process within its node and cluster."""

    role: RoleName
    node_id: str | None
    shard: Shard
    meeting: Meeting | None  # None for a node of one rank
    advertised: str  # the host's address
    on_death: Callable[[str], None]  # ends the process, from any thread, with this cause


def follow(settings: NodeSettings, info: Place, http: socket.socket | None, bootstrap: BootstrapClient) -> None:
    """The main function of the ranks other than 0. Returns when rank 0 tells them to stop."""
    assert info.meeting is not None
    if http:
        Presence(http, bootstrap)  # a further host answers /health, but never registers
    group = ManyRanks(info.shard, info.meeting, info.advertised, info.on_death)
    rank = Rank(settings, group, info.advertised, _new_faults(settings, info, group), wake=lambda: None)
    gc.freeze()
    for order in group.hear():
        rank.follow(order, info.on_death)


def lead(
    settings: NodeSettings,
    timing: TimingSettings,
    trust: Trust,
    info: Place,
    http: socket.socket,
    bootstrap: BootstrapClient,
) -> str | None:
    """The main function of rank 0. Returns once the node has drained: None if it was told to, and else the reason."""
    host, http_port = http.getsockname()[:2]
    server = Presence(http, bootstrap)
    events = KvEvents(trust, host, EventsConfig.parse(settings.kv_events_config))
    group = ManyRanks(info.shard, info.meeting, info.advertised, info.on_death) if info.meeting else Group()
    faults = _new_faults(settings, info, group)
    mailbox = Mailbox(trust, host, faults)
    rank = Rank(settings, group, info.advertised, faults, mailbox.wake)
    # Speculative decoding has no step overlap, so the device waits whenever the host does.
    mailbox.spins = rank.sizes.device.type == "cuda" and rank.sizes.guessing is not None
    name, http_url = info.node_id or f"{info.role}-{secrets.token_hex(3)}", url("http", info.advertised, http_port)
    grammar_pool = Guides(rank.folder, rank.limits.vocab_size, mailbox.post)
    node = Body(name, info.advertised, http_url, settings, timing, faults, rank, grammar_pool, mailbox, server, events)
    current = Incarnation(node, info.role)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C ends it
        mailbox.post(Stopping())

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    gc.freeze()  # a full collection over all that torch has imported would stall every stream
    watchdog_seconds = settings.watchdog_seconds or (30 if rank.sizes.device.type == "cuda" else 300)
    start_watchdog(lambda: current.loop.pulse, watchdog_seconds, info.on_death)
    while next_role := current.run():
        current = Incarnation(node, next_role, current)
    group.tell(Stop())
    events.close()
    return current.cause


def _new_faults(settings: NodeSettings, info: Place, group: Group) -> Faults:
    seed = secrets.token_hex(8) if settings.fault_seed is None else f"{settings.fault_seed} {info.node_id}"
    seed = f"{group.exchange('seed', seed)[0]} {info.role}"
    return Faults(settings.faults, settings.failure_prob, seed, info.role, info.shard.rank, info.shard.ranks)
