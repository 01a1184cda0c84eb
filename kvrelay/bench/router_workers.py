"""Measures what a router carries with more and more workers, when it is given all that it can take."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import uvloop

from kvrelay import host
from kvrelay.bench.results import Figure
from kvrelay.bench.router_clients import crowd
from kvrelay.bench.router_mocks import Script
from kvrelay.bench.router_rigs import Rig, ours
from kvrelay.launch.child import process_pool

_STREAMS, _TOKENS = 2048, 100
_CONNECTIONS, _REQUESTS = 256, 2048
_MOST_WORKERS = 8  # that one process of mock nodes can keep busy


class _Share(NamedTuple):
    """What one client process saw. Times are on the host's monotonic clock."""

    began: float
    ended: float
    answers: dict[int, str]


def run(folder: Path, repeats: int) -> list[Figure]:
    """The `router-workers` workload: peak throughput for each number of workers. Clients get half of the cores."""
    max_workers = min(_MOST_WORKERS, max(2, host.cores() // 2))
    with process_pool(max_workers) as pool:
        measurements, script = [], Script(folder)
        for workers in (2**power for power in range(max_workers.bit_length())):
            measurements += uvloop.run(_measure(script, workers, _Clients(pool, max_workers), repeats))
    return sorted(measurements, key=lambda measurement: measurement.unit)


class _Clients(NamedTuple):
    pool: ProcessPoolExecutor
    processes: int

    def ask(self, rig: Rig, connections: int, requests: int, tokens: int) -> "asyncio.Future[list[_Share]]":
        seeds = [range(n, requests, self.processes) for n in range(self.processes)]
        jobs = [self.pool.submit(_ask, rig.port, connections // self.processes, each, tokens) for each in seeds]
        return asyncio.gather(*map(asyncio.wrap_future, jobs))


async def _measure(script: Script, workers: int, clients: _Clients, repeats: int) -> list[Figure]:
    async with ours(script, 4, workers=workers) as rig:
        tokens, cores = zip(*[await _streams(rig, clients) for _ in range(repeats)], strict=True)
        requests = [await _requests(rig, clients, _REQUESTS * workers) for _ in range(repeats)]
    runs = {"tokens/s": tokens, "cores busy": cores, "requests/s": requests}
    return [Figure(f"--workers {workers}", unit, {"kvrelay": list(each)}) for unit, each in runs.items()]


async def _streams(rig: Rig, clients: _Clients) -> tuple[float, float]:
    """Returns tokens per second, and the number of cores that the router kept busy."""
    streams = _STREAMS // clients.processes * clients.processes
    asking = clients.ask(rig, streams, streams, _TOKENS)
    while rig.mocks.sequences < streams and not asking.done():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    began, cpu = time.monotonic(), rig.cpu_seconds()
    await rig.step(_TOKENS - 1, pace=0.002)
    seconds = _ended(rig, await asking, _TOKENS) - began
    return streams * (_TOKENS - 1) / seconds, (rig.cpu_seconds() - cpu) / seconds


async def _requests(rig: Rig, clients: _Clients, requests: int) -> float:
    results = await clients.ask(rig, _CONNECTIONS, requests, 1)
    return requests / (_ended(rig, results, 1) - min(result.began for result in results))


def _ended(rig: Rig, results: list[_Share], tokens: int) -> float:
    for result in results:
        rig.check(result.answers, tokens)
    return max(result.ended for result in results)


def _ask(port: int, connections: int, seeds: range, tokens: int) -> _Share:
    async def ask() -> _Share:
        async with crowd(port, connections, seeds, tokens) as clients:
            began = time.monotonic()
            clients.ask()
            await asyncio.wait_for(clients.finish(), 120)
            return _Share(began, time.monotonic(), clients.answers())

    return uvloop.run(ask())
