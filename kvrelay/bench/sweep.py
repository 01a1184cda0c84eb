"""Puts each point of a sweep to a server: one that is running, or a cluster that is started for it."""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import uvloop

from kvrelay.bench.bodies import Bodies
from kvrelay.bench.client import Client, Server, connect
from kvrelay.bench.points import Point, points
from kvrelay.bench.results import Results
from kvrelay.bench.settings import LoadSettings, ServerSettings, Targets
from kvrelay.bench.stream import Stream
from kvrelay.bench.summary import Summary
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.launch.cluster import LocalCluster
from kvrelay.net.keys import bearer_token
from kvrelay.protocol.addresses import one_http_url
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import DEFAULT_MODEL, ClusterSettings, NodeSettings, RouterSettings
from kvrelay.sim.trace import Request

log = logging.getLogger(__name__)


def run(
    cluster: ClusterSettings, node: NodeSettings, remote: ServerSettings, load: LoadSettings, targets: Targets
) -> Results:
    sweep, extra, seed = points(load), _extra_body(load.extra_body or "{}"), load.seed or 0
    prompt_format = load.prompt_format or ("text" if remote.url or load.sharegpt else "ids")
    with _serving(cluster, node, remote, load.timeout) as server:
        model = _model(server, node.model)
        bodies = partial(Bodies, prompt_format, server.vocab_size, {"model": model} | extra)
        trial = Point("trial", 1, [Request(16, 2)])
        [tried] = uvloop.run(measure(server, bodies((seed, 0)), trial, targets)).outcomes
        if tried.error:
            raise StartupError(
                f"a trial request to {server.base} failed: {tried.error} "
                "(--prompt-format and --extra-body change what is sent)"
            )
        results = Results(targets, setup={"served_model": model})
        try:
            for number, point in enumerate(sweep, 1):
                log.info("%s %g: sending %d requests", point.name, point.level, len(point.requests))
                results.loads.append(uvloop.run(measure(server, bodies((seed, number)), point, targets)))
        except KeyboardInterrupt:
            if not results.loads:
                raise
            results.interrupted = True
    return results


@contextmanager
def _serving(cluster: ClusterSettings, node: NodeSettings, remote: ServerSettings, timeout: float) -> Iterator[Server]:
    if remote.url:
        url, key = one_http_url(remote.url, "--url"), bearer_token(remote.api_key, "--api-key")
        yield Server(re.sub(r"(/v1)?((/chat)?/completions)?$", "", url) + "/v1", key, timeout)
    else:
        config = read_config(find_model(node.model, weights=node.load_format != "dummy"))
        with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as running:
            yield Server(f"{running.url}/v1", None, timeout, config.vocab_size)


def _model(server: Server, requested: str) -> str:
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


async def measure(server: Server, bodies: Bodies, point: Point, targets: Targets) -> Summary:
    streams = [Stream(request.output_tokens) for request in point.requests]
    # Bodies are built lazily, as those of a long trace would fill the memory.
    work = ((request, bodies(request), stream) for request, stream in zip(point.requests, streams, strict=True))

    async def one_after_another(client: Client) -> None:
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
