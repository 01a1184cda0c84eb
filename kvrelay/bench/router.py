"""The `router` and `router-workers` workloads: a router's CPU cost and peak throughput, against mock nodes."""

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import uvloop

from kvrelay import host
from kvrelay.bench.results import Measurement
from kvrelay.bench.router_harness import RouterUnderTest, TokenScript, kvrelay_router, open_clients, sglang_router
from kvrelay.bench.router_requests import (
    APIS,
    CHAT,
    COMPLETIONS,
    PLAIN,
    UNSTORED_RESPONSES,
    WITH_TOOL,
    Api,
    Conversation,
    agent_conversation,
)
from kvrelay.checkpoint.files import read_json
from kvrelay.launch.child import process_pool
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

OURS, PEER = "kvrelay", "sglang-router"
_CONNECTIONS = 64
_TOKENS_PER_SECOND = 10_000  # over all open streams, which two cores carry beside the clients and the mocks
_TRIAL_SECONDS = 120
_AGENT_CONTEXT = 2**19  # tokens
_SCALING_STREAMS, _SCALING_TOKENS = 2048, 100
_SCALING_CONNECTIONS, _REQUESTS_PER_WORKER = 256, 2048
_MAX_WORKERS = 8  # that one process of mock nodes can keep busy
_Trial = Callable[[], Awaitable[float]]
_Trials = dict[str, dict[str, _Trial]]  # by name, then by router


def measure_cpu_cost(folder: Path, repeats: int, peer_python: str | None = None) -> list[Measurement]:
    """The `router` workload: the router's CPU time per token and per request, through each API.

    `folder` has a tokenizer with a chat template. `peer_python` is an interpreter that has `sglang_router`.
    """
    return uvloop.run(_measure_cpu_cost(TokenScript(folder), repeats, peer_python))


async def _measure_cpu_cost(script: TokenScript, repeats: int, peer_python: str | None) -> list[Measurement]:
    async with AsyncExitStack() as stack:
        rigs = {OURS: await stack.enter_async_context(kvrelay_router(script, 4))}
        if peer_python:
            rigs[PEER] = await stack.enter_async_context(sglang_router(script, 4, peer_python))
        trials: _Trials = {"64 whole streams": {name: partial(whole_streams, rig) for name, rig in rigs.items()}}
        for api in APIS[1:]:
            trials[f"64 whole streams, {api.name}"] = {OURS: partial(whole_streams, rigs[OURS], api)}
        for api in APIS:
            trials[f"64 whole streams with a tool, {api.name}"] = {
                OURS: partial(whole_streams, rigs[OURS], api, WITH_TOOL)
            }
        for streams in (100, 1000, 5000):
            trials[f"{streams:,} open streams"] = {OURS: partial(open_streams, rigs[OURS], streams)}
        measurements = await _run_interleaved(trials, "µs a token", repeats)

        trials = {"4 nodes": {name: partial(short_requests, rig) for name, rig in rigs.items()}}
        for api in (*APIS[1:], UNSTORED_RESPONSES):
            trials[f"4 nodes, {api.name}"] = {OURS: partial(short_requests, rigs[OURS], api)}
        for nodes in (40, 400):
            rig = await stack.enter_async_context(kvrelay_router(script, nodes))
            trials[f"{nodes} nodes"] = {OURS: partial(short_requests, rig)}
        measurements += await _run_interleaved(trials, "µs a request", repeats)

    async with agent_router(script) as rig:
        trials = {
            f"an agent's {name}, {api.name}": {OURS: partial(agent_turns, rig, api, is_first=is_first)}
            for name, is_first in (("first request", True), ("next turn", False))
            for api in (*APIS, COMPLETIONS)
        }
        return measurements + await _run_interleaved(trials, "ms a request", repeats)


async def whole_streams(
    rig: RouterUnderTest,
    api: Api = CHAT,
    conversation: Conversation = PLAIN,
    streams: int = _CONNECTIONS,
    tokens: int = 256,
) -> float:
    """CPU µs per token over whole streams, with a step every 10 ms. Tokens that share an event count as one."""
    await _wait_until_idle(rig)
    async with open_clients(rig.port, streams, dict.fromkeys(range(streams), conversation), tokens, api) as clients:
        began = rig.cpu_seconds()
        clients.start()
        await rig.wait_for_sequences(clients)
        await rig.step(tokens - 1, pace=0.01)
        await clients.finish()
        seconds = rig.cpu_seconds() - began
    rig.check(clients.answers(), tokens)
    return 1e6 * seconds / clients.events()


async def open_streams(rig: RouterUnderTest, streams: int, tokens_in_all: int = 25_000) -> float:
    """CPU µs per token in mid-stream. More streams are stepped more slowly, so the router is equally busy."""
    steps = tokens_in_all // streams
    async with open_clients(rig.port, streams, dict.fromkeys(range(streams), PLAIN), steps + 2) as clients:
        clients.start()
        await rig.wait_for_sequences(clients)
        await _wait_until_idle(rig)
        began, earlier = rig.cpu_seconds(), clients.events()
        await rig.step(steps, pace=streams / _TOKENS_PER_SECOND)
        await _wait_until_idle(rig)
        seconds, events = rig.cpu_seconds() - began, clients.events() - earlier
        rig.mocks.step()
        await clients.finish()
    rig.check(clients.answers(), steps + 2)
    return 1e6 * seconds / events


async def short_requests(rig: RouterUnderTest, api: Api = CHAT, requests: int = 3200) -> float:
    """CPU µs per request, for streamed replies of one token, sent back to back on kept-alive connections."""
    return 1e6 * await _one_token_requests(rig, api, _CONNECTIONS, [PLAIN] * requests)


@asynccontextmanager
async def agent_router(script: TokenScript) -> AsyncIterator[RouterUnderTest]:
    """A router for a copy of the model whose context has room for an agent's conversation."""
    with TemporaryDirectory() as scratch:
        _link_with_long_context(script.folder, Path(scratch))
        async with kvrelay_router(script, 4, model=scratch) as rig:
            yield rig


def _link_with_long_context(model: Path, folder: Path) -> None:
    config = read_json(model / "config.json", dict[str, Any])
    (config.get("text_config") or config)["max_position_embeddings"] = _AGENT_CONTEXT
    (folder / "config.json").write_text(json.dumps(config))
    for file in model.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.absolute())


async def agent_turns(
    rig: RouterUnderTest, api: Api, *, is_first: bool, tools: int = 100, turns: int = 190, requests: int = 5
) -> float:
    """CPU ms per one-token request with a long history. Unless `is_first`, only its last turn is new."""

    def text(tokens: int) -> str:
        return rig.script.text(rig.script.tokens(random.getrandbits(32), tokens))

    if is_first:
        conversations = [agent_conversation(text, tools, turns) for _ in range(requests)]
    else:
        whole = agent_conversation(text, tools, turns + requests)
        first, *conversations = (replace(whole, turns=whole.turns[: turns + at]) for at in range(requests + 1))
        await _one_token_requests(rig, api, 1, [first])
    return 1e3 * await _one_token_requests(rig, api, 1, conversations)


async def _one_token_requests(
    rig: RouterUnderTest, api: Api, connections: int, conversations: list[Conversation]
) -> float:
    """CPU seconds per request."""
    await _wait_until_idle(rig)
    async with open_clients(rig.port, connections, dict(enumerate(conversations)), 1, api) as clients:
        began = rig.cpu_seconds()
        clients.start()
        await clients.finish()
        seconds = rig.cpu_seconds() - began
    rig.check(clients.answers(), 1)
    return seconds / len(conversations)


async def _wait_until_idle(rig: RouterUnderTest) -> None:
    """Waits until the router has finished earlier work, such as closing the previous trial's connections."""
    before = 0.0
    while (now := rig.cpu_seconds()) - before > 0.001:
        before = now
        await asyncio.sleep(0.05)


async def _run_interleaved(trials: _Trials, unit: str, repeats: int) -> list[Measurement]:
    """Interleaves the repeats of all trials, so that a noisy machine disturbs them alike."""
    measurements = [Measurement(name, unit, {router: [] for router in each}) for name, each in trials.items()]
    for measurement in measurements * repeats:
        for router, runs in measurement.runs.items():
            try:
                runs.append(await asyncio.wait_for(trials[measurement.name][router](), _TRIAL_SECONDS))
            except TimeoutError:
                raise StartupError(f"{router} has not answered within {_TRIAL_SECONDS} s: {measurement.name}") from None
            log.info("%s, %s: %.1f %s", measurement.name, router, runs[-1], unit)
    return measurements


class _ClientResult(NamedTuple):
    """What one client process saw. Times are on the host's monotonic clock."""

    began: float
    ended: float
    answers: dict[int, str]


def measure_worker_scaling(folder: Path, repeats: int) -> list[Measurement]:
    """The `router-workers` workload: peak throughput for each number of workers. Clients get half of the cores."""
    max_workers = min(_MAX_WORKERS, max(2, host.cores() // 2))
    with process_pool(max_workers) as pool:
        measurements, script = [], TokenScript(folder)
        for workers in (2**power for power in range(max_workers.bit_length())):
            measurements += uvloop.run(_measure_workers(script, workers, _ClientProcesses(pool, max_workers), repeats))
    return sorted(measurements, key=lambda measurement: measurement.unit)


class _ClientProcesses(NamedTuple):
    pool: ProcessPoolExecutor
    processes: int

    def send(
        self, rig: RouterUnderTest, connections: int, requests: int, tokens: int
    ) -> "asyncio.Future[list[_ClientResult]]":
        seeds = [range(n, requests, self.processes) for n in range(self.processes)]
        jobs = [
            self.pool.submit(_run_client_process, rig.port, connections // self.processes, each, tokens)
            for each in seeds
        ]
        return asyncio.gather(*map(asyncio.wrap_future, jobs))


async def _measure_workers(
    script: TokenScript, workers: int, clients: _ClientProcesses, repeats: int
) -> list[Measurement]:
    async with kvrelay_router(script, 4, workers=workers) as rig:
        tokens, cores = zip(*[await _token_throughput(rig, clients) for _ in range(repeats)], strict=True)
        requests = [await _request_throughput(rig, clients, _REQUESTS_PER_WORKER * workers) for _ in range(repeats)]
    runs = {"tokens/s": tokens, "cores busy": cores, "requests/s": requests}
    return [Measurement(f"--workers {workers}", unit, {"kvrelay": list(each)}) for unit, each in runs.items()]


async def _token_throughput(rig: RouterUnderTest, clients: _ClientProcesses) -> tuple[float, float]:
    """Returns tokens per second, and the number of cores that the router kept busy."""
    streams = _SCALING_STREAMS // clients.processes * clients.processes
    asking = clients.send(rig, streams, streams, _SCALING_TOKENS)
    while rig.mocks.sequences < streams and not asking.done():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    began, cpu = time.monotonic(), rig.cpu_seconds()
    await rig.step(_SCALING_TOKENS - 1, pace=0.002)
    seconds = _check_and_end_time(rig, await asking, _SCALING_TOKENS) - began
    return streams * (_SCALING_TOKENS - 1) / seconds, (rig.cpu_seconds() - cpu) / seconds


async def _request_throughput(rig: RouterUnderTest, clients: _ClientProcesses, requests: int) -> float:
    results = await clients.send(rig, _SCALING_CONNECTIONS, requests, 1)
    return requests / (_check_and_end_time(rig, results, 1) - min(result.began for result in results))


def _check_and_end_time(rig: RouterUnderTest, results: list[_ClientResult], tokens: int) -> float:
    for result in results:
        rig.check(result.answers, tokens)
    return max(result.ended for result in results)


def _run_client_process(port: int, connections: int, seeds: range, tokens: int) -> _ClientResult:
    async def ask() -> _ClientResult:
        async with open_clients(port, connections, dict.fromkeys(seeds, PLAIN), tokens) as clients:
            began = time.monotonic()
            clients.start()
            await asyncio.wait_for(clients.finish(), 120)
            return _ClientResult(began, time.monotonic(), clients.answers())

    return uvloop.run(ask())
