"""Measures the CPU time that a router spends on a token and on a request, with mock nodes behind it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import uvloop

from kvrelay.bench.results import Figure
from kvrelay.bench.router_clients import crowd
from kvrelay.bench.router_mocks import Script
from kvrelay.bench.router_rigs import Rig, ours, peer
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

OURS, PEER = "kvrelay", "sglang-router"
_CONNECTIONS = 64
_TOKENS_A_SECOND = 10_000  # over all open streams, which two cores carry beside the clients and the mocks
_TRIAL_SECONDS = 120

Trial = Callable[[], Awaitable[float]]
Trials = dict[str, dict[str, Trial]]  # by name, then by router


def run(folder: Path, repeats: int, peer_python: str | None = None) -> list[Figure]:
    """The `router` workload: the router's CPU time per token and per request.

    `folder` has a tokenizer with a chat template. `peer_python` is an interpreter that has `sglang_router`.
    """
    return uvloop.run(_measure(Script(folder), repeats, peer_python))


async def _measure(script: Script, repeats: int, peer_python: str | None) -> list[Figure]:
    async with AsyncExitStack() as stack:
        rigs = {OURS: await stack.enter_async_context(ours(script, 4))}
        if peer_python:
            rigs[PEER] = await stack.enter_async_context(peer(script, 4, peer_python))
        trials: Trials = {"64 whole streams": {name: partial(whole_streams, rig) for name, rig in rigs.items()}}
        for streams in (100, 1000, 5000):
            trials[f"{streams:,} open streams"] = {OURS: partial(open_streams, rigs[OURS], streams)}
        measurements = await _take_turns(trials, "µs a token", repeats)

        trials = {"4 nodes": {name: partial(short_requests, rig) for name, rig in rigs.items()}}
        for nodes in (40, 400):
            rig = await stack.enter_async_context(ours(script, nodes))
            trials[f"{nodes} nodes"] = {OURS: partial(short_requests, rig)}
        return measurements + await _take_turns(trials, "µs a request", repeats)


async def whole_streams(rig: Rig, streams: int = _CONNECTIONS, tokens: int = 256) -> float:
    """CPU µs per token over whole streams, with a step every 10 ms. Tokens that share an event count as one."""
    await _quiet(rig)
    async with crowd(rig.port, streams, range(streams), tokens) as clients:
        began = rig.cpu_seconds()
        clients.ask()
        await rig.hold(clients)
        await rig.step(tokens - 1, pace=0.01)
        await clients.finish()
        seconds = rig.cpu_seconds() - began
    rig.check(clients.answers(), tokens)
    return 1e6 * seconds / clients.events()


async def open_streams(rig: Rig, streams: int, tokens_in_all: int = 25_000) -> float:
    """CPU µs per token in mid-stream. More streams are stepped more slowly, so the router is equally busy."""
    steps = tokens_in_all // streams
    async with crowd(rig.port, streams, range(streams), steps + 2) as clients:
        clients.ask()
        await rig.hold(clients)
        await _quiet(rig)
        began, earlier = rig.cpu_seconds(), clients.events()
        await rig.step(steps, pace=streams / _TOKENS_A_SECOND)
        await _quiet(rig)
        seconds, events = rig.cpu_seconds() - began, clients.events() - earlier
        rig.mocks.step()
        await clients.finish()
    rig.check(clients.answers(), steps + 2)
    return 1e6 * seconds / events


async def short_requests(rig: Rig, requests: int = 3200) -> float:
    """CPU µs per request, for streamed replies of one token, sent back to back on kept-alive connections."""
    await _quiet(rig)
    async with crowd(rig.port, _CONNECTIONS, range(requests), 1) as clients:
        began = rig.cpu_seconds()
        clients.ask()
        await clients.finish()
        seconds = rig.cpu_seconds() - began
    rig.check(clients.answers(), 1)
    return 1e6 * seconds / requests


async def _quiet(rig: Rig) -> None:
    """Waits until the router has finished earlier work, such as closing the previous trial's connections."""
    before = 0.0
    while (now := rig.cpu_seconds()) - before > 0.001:
        before = now
        await asyncio.sleep(0.05)


async def _take_turns(trials: Trials, unit: str, repeats: int) -> list[Figure]:
    """Interleaves the repeats of all trials, so that a noisy machine disturbs them alike."""
    measurements = [Figure(name, unit, {router: [] for router in each}) for name, each in trials.items()]
    for measurement in measurements * repeats:
        for router, runs in measurement.runs.items():
            try:
                runs.append(await asyncio.wait_for(trials[measurement.name][router](), _TRIAL_SECONDS))
            except TimeoutError:
                raise StartupError(f"{router} has not answered within {_TRIAL_SECONDS} s: {measurement.name}") from None
            log.info("%s, %s: %.1f %s", measurement.name, router, runs[-1], unit)
    return measurements
