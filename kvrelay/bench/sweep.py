"""Load sweeps: turns the load flags into points, and sends each to a running server or to a cluster started for it."""

import asyncio
import logging
import math
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle, islice
from typing import Any

import msgspec
import uvloop
from msgspec.structs import replace

from kvrelay.bench.client import LOAD_TIMEOUT, BodyBuilder, LoadClient, StreamRecorder, TargetServer, connect
from kvrelay.bench.datasets import TraceRequest, read_sharegpt, read_trace, synthetic_requests
from kvrelay.bench.results import BenchResults, LoadSummary
from kvrelay.bench.settings import LoadSettings, ServerSettings, SloTargets
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.launch.cluster import LocalCluster
from kvrelay.net.auth import bearer_token
from kvrelay.net.tls import client_context
from kvrelay.protocol.addresses import one_http_url
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import DEFAULT_MODEL, ClusterSettings, NodeSettings, RouterSettings, flag_name

log = logging.getLogger(__name__)

_DEFAULT_REQUESTS = 100
_CONFLICTS = {
    "trace": ("sharegpt", "prompt_tokens", "output_tokens"),
    "sharegpt": ("prompt_tokens", "output_tokens"),
    "rate": ("concurrency", "speedup"),
    "concurrency": ("speedup",),
}


@dataclass(frozen=True, slots=True)
class SweepPoint:
    """One load level of a sweep: which requests are sent, and when."""

    name: str
    level: float
    requests: list[TraceRequest]
    concurrency: int | None = None  # None is an open loop: each request is sent at its time


def run(
    cluster: ClusterSettings, node: NodeSettings, remote: ServerSettings, load: LoadSettings, targets: SloTargets
) -> BenchResults:
    sweep, extra, seed = sweep_points(load), _extra_body(load.extra_body or "{}"), load.seed or 0
    prompt_format = load.prompt_format or ("text" if remote.url or load.sharegpt else "ids")
    with serving(cluster, node, remote, load.timeout or LOAD_TIMEOUT) as server:
        model = served_model(server, node.model)
        bodies = partial(BodyBuilder, prompt_format, server.vocab_size, {"model": model} | extra)
        trial = SweepPoint("trial", 1, [TraceRequest(16, 2)])
        [tried] = uvloop.run(measure_point(server, bodies((seed, 0)), trial, targets)).outcomes
        if tried.error:
            raise StartupError(
                f"a trial request to {server.base} failed: {tried.error} "
                "(--prompt-format and --extra-body change what is sent)"
            )
        results = BenchResults(targets, setup={"served_model": model})
        try:
            for number, point in enumerate(sweep, 1):
                log.info("%s %g: sending %d requests", point.name, point.level, len(point.requests))
                results.loads.append(uvloop.run(measure_point(server, bodies((seed, number)), point, targets)))
        except KeyboardInterrupt:
            if not results.loads:
                raise
            results.end_early(f"interrupted after {results.loads[-1].title}")
    return results


async def measure_point(
    server: TargetServer, bodies: BodyBuilder, point: SweepPoint, targets: SloTargets
) -> LoadSummary:
    streams = [StreamRecorder(request.output_tokens) for request in point.requests]
    # Bodies are built lazily, as those of a long trace would fill the memory.
    work = ((request, bodies(request), stream) for request, stream in zip(point.requests, streams, strict=True))

    async def one_after_another(client: LoadClient) -> None:
        for _, body, stream in work:
            await client.send(body, stream)

    async with connect(server, bodies.route) as client:
        async with asyncio.TaskGroup() as tasks:
            if point.concurrency:
                for _ in range(min(point.concurrency, len(streams))):
                    tasks.create_task(one_after_another(client))
            else:
                for request, body, stream in work:
                    await client.wait_until(1000 * request.at)
                    tasks.create_task(client.send(body, stream))
        return client.summarize(targets, point.level, {point.name: streams})[0]


def sweep_points(load: LoadSettings) -> list[SweepPoint]:
    _check_load_flags(load)
    next_requests, seed = _request_source(load), load.seed or 0
    if load.rate is not None:
        return [
            SweepPoint("rate", rate, _poisson(next_requests(), rate, seed))
            for rate in parse_levels(load.rate, "--rate", float)
        ]
    if load.trace and load.concurrency is None:
        speedups = parse_levels(load.speedup or "1", "--speedup", float)
        return [
            SweepPoint("speedup", times, [replace(r, at=r.at / times) for r in next_requests()]) for times in speedups
        ]
    return [
        SweepPoint("concurrency", n, next_requests(), int(n))
        for n in parse_levels(load.concurrency or "8", "--concurrency", int)
    ]


def parse_levels(text: str, flag: str, kind: Callable[[str], float]) -> list[float]:
    try:
        found = [kind(level) for level in text.split(",")]
    except ValueError:
        found = []
    if not found or not all(0 < level < math.inf for level in found):
        raise StartupError(f"{flag} takes numbers above 0, as in 4 or 1,2,4, not {text!r}")
    return found


def _check_load_flags(load: LoadSettings) -> None:
    for name, others in _CONFLICTS.items():
        for other in others:
            if getattr(load, name) is not None and getattr(load, other) is not None:
                raise StartupError(f"{flag_name(other)} does not apply with --{name}")
    if load.speedup is not None and not load.trace:
        raise StartupError("--speedup needs --trace")
    if load.sharegpt and load.prompt_format == "ids":
        raise StartupError("--prompt-format ids does not apply with --sharegpt, which is text")


def _request_source(load: LoadSettings) -> Callable[[], list[TraceRequest]]:
    """A function that returns the requests of one point each time it is called."""
    count, seed = load.requests or _DEFAULT_REQUESTS, load.seed or 0
    if load.trace:
        return read_trace(load.trace)[: load.requests].copy
    if load.sharegpt:
        questions = read_sharegpt(load.sharegpt)
        random.Random(seed).shuffle(questions)
        unasked = cycle(questions)  # a question that was asked at the last point would be in the server's cache
        return lambda: list(islice(unasked, count))
    prompts = _parse_lengths(load.prompt_tokens or "512", "--prompt-tokens")
    return synthetic_requests(count, prompts, _parse_lengths(load.output_tokens or "128", "--output-tokens"), seed).copy


def _poisson(requests: list[TraceRequest], rate: float, seed: int) -> list[TraceRequest]:
    """Gives the requests Poisson arrival times. The exponential gaps are scaled to the period, so the rate is exact."""
    rng = random.Random(f"arrivals {seed}")
    *times, period = accumulate((rng.expovariate(1) for _ in requests), initial=0.0)
    return [replace(r, at=time / period * len(requests) / rate) for r, time in zip(requests, times, strict=True)]


def _parse_lengths(text: str, flag: str) -> range:
    ends = re.fullmatch(r"([1-9]\d{0,7})(?:-(\d{1,8}))?", text)
    if not ends or not (lengths := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        raise StartupError(f"{flag} takes a number above 0 or a range, as in 512 or 100-1024, not {text!r}")
    return lengths


@contextmanager
def serving(
    cluster: ClusterSettings, node: NodeSettings, remote: ServerSettings, timeout: float
) -> Iterator[TargetServer]:
    if remote.url:
        url, key = one_http_url(remote.url, "--url"), bearer_token(remote.api_key, "--api-key")
        base = re.sub(r"(/v1)?((/chat)?/completions)?$", "", url) + "/v1"
        yield TargetServer(base, key, timeout, tls=client_context(remote.tls_ca))
    else:
        config = read_config(find_model(node.model, weights=node.load_format != "dummy"))
        with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as running:
            yield TargetServer(f"{running.url}/v1", None, timeout, config.vocab_size)


def served_model(server: TargetServer, requested: str) -> str:
    if requested != DEFAULT_MODEL:
        return requested
    listed = uvloop.run(server.models())
    if requested not in listed and len(listed) != 1:
        raise StartupError(f"choose a --model; {server.base}/models lists {', '.join(listed[:20]) or 'none'}")
    return requested if requested in listed else listed[0]


def _extra_body(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise StartupError(f"--extra-body takes a JSON object: {error}") from error
