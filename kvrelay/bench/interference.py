"""The workloads that send long prompts beside decoding streams: `interference` and `backlog`."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from kvrelay.bench.client import USAGE_PER_CHUNK, BodyBuilder, LoadClient, StreamRecorder, TargetServer, connect
from kvrelay.bench.datasets import TraceRequest
from kvrelay.bench.results import LoadSummary
from kvrelay.bench.settings import SloTargets
from kvrelay.bench.workloads import BatchLengths
from kvrelay.protocol.errors import StartupError

BACKLOG_PROMPTS = 6  # in a run

_BACKLOG_CLIENTS = 2  # so that a prompt always waits behind the one that is computed
_LONG_PROMPT_PERIOD_MS = 600
_MAX_LONG_PROMPTS = 40  # in a run, so that a device that cannot keep up still finishes

Streams = list[StreamRecorder]
# Takes the decoders' requests and the long prompt's, and returns the streams of each.
Run = Callable[[LoadClient, BodyBuilder, list[TraceRequest], TraceRequest], Awaitable[tuple[Streams, Streams]]]


async def measure_interference(
    server: TargetServer, fields: dict[str, Any], run: Run, lengths: BatchLengths, repeats: int, targets: SloTargets
) -> list[LoadSummary]:
    """Summaries of the decoders and of the long prompts, over all repeats of `run`.

    `lengths` has the long prompt first, then each decoding sequence.
    """
    long, *decoders = (TraceRequest(*pair) for pair in lengths)
    bodies = BodyBuilder("ids", server.vocab_size, USAGE_PER_CHUNK | fields, (secrets.randbits(64),))
    groups: dict[str, Streams] = {"decoders": [], "long prompts": []}
    async with connect(server, bodies.route) as client:
        for _ in range(repeats):
            for group, streams in zip(groups.values(), await run(client, bodies, decoders, long), strict=True):
                group += streams
        return client.summarize(targets, None, groups)


async def at_intervals(
    client: LoadClient, bodies: BodyBuilder, decoders: list[TraceRequest], long: TraceRequest
) -> tuple[Streams, Streams]:
    """Sends long prompts for as long as all decoders run, so that fast and slow clusters are disturbed alike."""
    arriving: Streams = []
    async with asyncio.TaskGroup() as tasks:
        steady = await _start_decoders(client, bodies, decoders, tasks)
        start = client.now()
        for number in range(_MAX_LONG_PROMPTS):
            body = bodies(long)
            await client.wait_until(start + number * _LONG_PROMPT_PERIOD_MS)
            if any(stream.ended for stream in steady):
                break
            arriving.append(StreamRecorder(long.output_tokens))
            tasks.create_task(client.send(body, arriving[-1]))
    return [*steady], arriving


async def without_pause(
    client: LoadClient, bodies: BodyBuilder, decoders: list[TraceRequest], long: TraceRequest
) -> tuple[Streams, Streams]:
    """Keeps long prompts waiting, and then hangs up on the decoders, so that all their gaps are beside a prefill."""
    prompts = {StreamRecorder(long.output_tokens): bodies(long) for _ in range(BACKLOG_PROMPTS)}
    unsent = iter(prompts.items())

    async def send_in_turn() -> None:
        for stream, body in unsent:
            await client.send(body, stream)

    async with asyncio.TaskGroup() as tasks:
        steady = await _start_decoders(client, bodies, decoders, tasks)
        await asyncio.gather(*(send_in_turn() for _ in range(_BACKLOG_CLIENTS)))
        ended = [stream for stream in steady if stream.ended]
        for stream, task in steady.items():
            task.cancel()
            stream.cut_short(client.now())
    if cause := next((stream.error for stream in (*ended, *prompts) if stream.error), None):
        raise StartupError(f"a request failed: {cause}")
    if ended:
        raise StartupError(f"{len(ended)} of the streams ended before the server had prefilled the long prompts")
    return [*steady], [*prompts]


def backlog_rates(long_prompts: LoadSummary, tokens: int) -> list[float]:
    """The prompt tokens/s of each run of `without_pause`, whose prompts had that many tokens each."""
    outcomes = long_prompts.outcomes
    runs = (outcomes[start : start + BACKLOG_PROMPTS] for start in range(0, len(outcomes), BACKLOG_PROMPTS))
    times_ms = (max(each.sent_ms + each.e2e_ms for each in run) - run[0].sent_ms for run in runs)
    return [1000 * BACKLOG_PROMPTS * tokens / ms for ms in times_ms]


async def _start_decoders(
    client: LoadClient, bodies: BodyBuilder, decoders: list[TraceRequest], tasks: asyncio.TaskGroup
) -> dict[StreamRecorder, asyncio.Task[None]]:
    """Returns once all decode."""
    started = {}
    for request in decoders:
        stream = StreamRecorder(request.output_tokens)
        started[stream] = tasks.create_task(client.send(bodies(request), stream))
    for stream in started:
        await stream.begun.wait()
    for stream in started:
        stream.forget_gaps()  # the decoders' own prefills caused those
    return started
