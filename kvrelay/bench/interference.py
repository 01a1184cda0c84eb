"""Long prompts that arrive while other sequences decode: the load that the split exists for."""

import asyncio

from kvrelay.bench.bodies import COUNTED, Bodies
from kvrelay.bench.client import Client, Server, connect
from kvrelay.bench.settings import Targets
from kvrelay.bench.stream import Stream
from kvrelay.bench.summary import Summary
from kvrelay.bench.workloads import Lengths
from kvrelay.sim.trace import Request

_PERIOD_MS = 600
_MOST_LONG_PROMPTS = 40  # in a run, so that a device that cannot keep up still finishes


async def measure(server: Server, lengths: Lengths, repeats: int, targets: Targets, seed: int) -> list[Summary]:
    """The `interference` workload: long prompts arrive while other sequences decode.

    `lengths` has the long prompt first, then each decoding sequence. All repeats are summarized together.
    """
    long, *decoders = (Request(*pair) for pair in lengths)
    bodies = Bodies("ids", server.vocab_size, COUNTED, (seed,))
    groups: dict[str, list[Stream]] = {"decoders": [], "long prompts": []}
    async with connect(server, bodies.route) as client:
        for _ in range(repeats):
            for group, streams in zip(groups.values(), await _run(client, bodies, decoders, long), strict=True):
                group += streams
        return client.summarize(targets, None, groups)


async def _run(
    client: Client, bodies: Bodies, decoders: list[Request], long: Request
) -> tuple[list[Stream], list[Stream]]:
    """Sends long prompts for as long as all decoders run, so that fast and slow clusters are disturbed alike."""
    steady = [Stream(request.output_tokens) for request in decoders]
    arriving: list[Stream] = []
    async with asyncio.TaskGroup() as tasks:
        for request, stream in zip(decoders, steady, strict=True):
            tasks.create_task(client.send(bodies(request), stream))
        for stream in steady:
            await stream.begun.wait()
        for stream in steady:
            stream.forget_gaps()  # the decoders' own prefills caused those
        start = client.now()
        for number in range(_MOST_LONG_PROMPTS):
            body = bodies(long)
            await client.wait_until(start + number * _PERIOD_MS)
            if any(stream.ended for stream in steady):
                break
            arriving.append(Stream(long.output_tokens))
            tasks.create_task(client.send(body, arriving[-1]))
    return steady, arriving
