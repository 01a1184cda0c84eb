"""Starts a router, and runs it until it is told to stop."""

import asyncio
import gc
import random
import secrets
import socket
import time
from contextlib import closing, nullcontext

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.identity import identify
from kvrelay.net.http import on_termination, serving
from kvrelay.net.trust import Trust
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.router.api import adapter_routes, flushing, pause_routes, tuning_routes
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.app import build_app
from kvrelay.router.api.cluster import ClusterRoutes
from kvrelay.router.api.commands import Commands
from kvrelay.router.api.crew import Crew
from kvrelay.router.api.intake import Intake
from kvrelay.router.api.logging_route import LoggingRoute
from kvrelay.router.api.visits import Visits
from kvrelay.router.api.weight_routes import WeightRoutes
from kvrelay.router.commands.adapters import AdapterChanges
from kvrelay.router.commands.control import Control
from kvrelay.router.commands.recovery import recover_weights
from kvrelay.router.desks import Desks
from kvrelay.router.feeds import Feeds
from kvrelay.router.links import Links
from kvrelay.router.observe.metrics import RouterMetrics
from kvrelay.router.observe.observers import Observers
from kvrelay.router.requests.copies import Copies
from kvrelay.router.requests.service import Service
from kvrelay.router.routing.dispatch import Dispatcher
from kvrelay.router.routing.roster import Roster, ServedModel
from kvrelay.router.seats import Seat
from kvrelay.router.text.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings, TimingSettings

_GC_THRESHOLD = 50_000  # objects; at the default of 700, one large step has its updates examined several times


async def serve(
    model: str,
    tokenizer: Tokenizer,
    settings: RouterSettings,
    timing: TimingSettings,
    trust: Trust,
    bootstrap_url: str,
    wait_for_nodes: int,
    listener: socket.socket,
    seat: Seat | None = None,
) -> None:
    """Runs one router. With a `WorkerContext`, it runs as one of several workers."""
    links, bootstrap = Links(trust), BootstrapClient(bootstrap_url, trust)
    served = ServedModel(identify(tokenizer.folder), tokenizer.digest)
    roster = Roster(links, timing.silence_seconds, settings.prefix_index_pages, served)
    policy = settings.pairing, random.Random()
    dispatcher = Dispatcher(roster, tokenizer.digest, settings.max_attempts, _mint_room, time.monotonic, *policy)
    service = Service(settings.served_model_name or model, tokenizer, dispatcher, settings)
    admin = Admin(settings.admin_key, is_loopback(listener.getsockname()[0]))

    metrics, observers = RouterMetrics(dispatcher), Observers(settings, tokenizer.decode)
    crew = Crew(seat, metrics, admin) if seat else None
    totals, places = crew.totals if crew else None, seat.places if seat else None
    cluster = ClusterRoutes(dispatcher, links, bootstrap, metrics, wait_for_nodes, admin, totals)
    routes = [*cluster.routes(), *LoggingRoute(observers, admin).routes(), *flushing.routes(roster, links, admin)]
    intake = Intake(settings.max_requests, Visits(metrics, observers.all), places)
    desks = Desks(roster, tokenizer.digest, intake.abort, bootstrap.read_members)
    control = Control(roster, links, desks, bootstrap)
    links.listeners += control.handle, dispatcher.handle, desks.handle
    routes += adapter_routes.routes(AdapterChanges(roster, links, desks, bootstrap), service.model, admin)
    commands = Commands(control, admin)
    routes += [*pause_routes.routes(commands), *WeightRoutes(commands).routes(), *tuning_routes.routes(commands)]
    app = build_app(service, intake, desks, [*map(crew.share, routes)] if crew else routes, settings.api_key, admin)
    gc.freeze()  # a full collection over all that was imported would stall every stream
    gc.set_threshold(_GC_THRESHOLD)

    feeds = Feeds(roster, trust)

    def follow(directory: dict[str, NodeRecord]) -> None:
        roster.wishes = bootstrap.wishes
        roster.follow(directory)
        if bootstrap.server_has_stopped:
            desks.membership.note_outage(desks.clock())
        if dispatcher.pairing.policy.reads_caches:
            feeds.follow()

    terminated, grace = on_termination(), timing.drain_seconds + 1
    async with asyncio.TaskGroup() as group:
        duties = [*map(group.create_task, (bootstrap.watch(follow), _tick(dispatcher, feeds), Copies(desks).mend()))]
        duties.append(group.create_task(recover_weights(control)))
        with closing(observers):
            async with (
                crew.serving() if crew else nullcontext(),
                serving(app, listener, grace),
            ):
                await terminated.wait()
                loop = asyncio.get_running_loop()
                loop.call_later(timing.drain_seconds, dispatcher.refuse_all, "the router is stopping")
        for duty in duties:
            duty.cancel()


def _mint_room() -> int:
    return secrets.randbits(63) + 1


async def _tick(dispatcher: Dispatcher, feeds: Feeds) -> None:
    while True:
        await asyncio.sleep(PROBE_SECONDS)
        dispatcher.tick()
        feeds.tick()
