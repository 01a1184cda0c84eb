"""One tenant's TTFT on an idle cluster, and while another tenant floods it: `python -m benchmarks.tenant_flood`

The two phases alternate, so that other load on the machine falls on both alike. At the start the tenant floods the
cluster itself. That shows what a flood would cost if the cluster could not tell tenants apart, and the throughput of a
flood that has to spare nobody.
"""

import asyncio
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import aiohttp
import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from kvrelay.bench.shapes import write_shape, write_tokenizer
from kvrelay.launch.cluster import LocalCluster
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings

_SMALL_LLAMA = {  # 10M parameters: on a CPU, its prefill still takes far longer than the rest of a request
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "transformers_version": "5.17.0",
}
_FLOOD_NEW_TOKENS = 8


@dataclass
class Phase:
    ttfts: list[float] = field(default_factory=list)  # of the light tenant
    prompt_tokens: int = 0  # of all requests that were answered
    seconds: float = 0.0


class Clients:
    def __init__(self, session: aiohttp.ClientSession, prompt_tokens: int) -> None:
        self._session, self._prompt_tokens, self._rng = session, prompt_tokens, random.Random(0)
        self._answered = 0

    async def send(self, tenant: str, new_tokens: int = 1) -> float:
        """Sends a prompt that is in no cache, and returns the seconds until its answer."""
        prompt = self._rng.choices(range(1000), k=self._prompt_tokens)
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": new_tokens, "ignore_eos": True}}
        began = time.monotonic()
        async with self._session.post("/generate", json=body, headers={"x-api-key": tenant}) as reply:
            await reply.read()
        self._answered += 1
        return time.monotonic() - began

    async def ttfts(self, count: int, longest_pause: float) -> list[float]:
        """The light tenant's requests, one at a time. They arrive at random points of the nodes' steps."""
        found = []
        for _ in range(count):
            await asyncio.sleep(self._rng.uniform(0, longest_pause))
            found.append(await self.send("light"))
        return found

    async def measure(self, phase: Phase, count: int, longest_pause: float) -> None:
        answered, began = self._answered, time.monotonic()
        phase.ttfts += await self.ttfts(count, longest_pause)
        phase.prompt_tokens += (self._answered - answered) * self._prompt_tokens
        phase.seconds += time.monotonic() - began

    @asynccontextmanager
    async def flood(self, tenant: str, clients: int) -> AsyncIterator[None]:
        """Keeps `clients` requests open. The block begins once as many have been answered."""
        answered = asyncio.Semaphore(0)

        async def client() -> None:
            while True:
                await self.send(tenant, _FLOOD_NEW_TOKENS)
                answered.release()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client()) for _ in range(clients)]
            for _ in range(clients):
                await answered.acquire()
            yield
            for task in tasks:
                task.cancel()


async def _measure(url: str, prompt_tokens: int, clients: int, rounds: int, requests: int) -> dict[str, Phase]:
    phases = defaultdict[str, Phase](Phase)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        load = Clients(session, prompt_tokens)
        pause = 10 * min(await load.ttfts(3, 0))  # so the light tenant asks for a sixth of the cluster
        async with load.flood("light", clients):
            await load.measure(phases["it floods itself"], requests, pause)
        for _ in range(rounds):
            await load.ttfts(2, pause)  # the last flood's steps end meanwhile
            await load.measure(phases["alone"], requests, pause)
            async with load.flood("heavy", clients):
                await load.measure(phases["another tenant floods"], requests, pause)
    return phases


def main(
    shape: Annotated[str | None, typer.Option(help="As for kvrelay bench. Default: a Llama for CPUs.")] = None,
    prompt_tokens: Annotated[int, typer.Option(help="Of every request.", min=1)] = 512,
    clients: Annotated[int, typer.Option(help="Requests that the flood keeps open.", min=1)] = 32,
    prefill: Annotated[int, typer.Option(help="Prefill nodes, beside one decode node.", min=0)] = 1,
    step_tokens: Annotated[int | None, typer.Option(help="As for kvrelay up.", min=1)] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    requests: Annotated[int, typer.Option(help="Of the light tenant, in each phase of a round.", min=1)] = 10,
) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if shape:
            write_shape(shape, folder)
        else:
            (folder / "config.json").write_text(json.dumps(_SMALL_LLAMA))
            write_tokenizer(1024, folder)
        (keys := folder / "keys.yaml").write_text("tenants: {light: {keys: light}, heavy: {keys: heavy}}")
        node = NodeSettings(model=name, load_format="dummy", step_tokens=step_tokens, local_prefill_below=0, threads=1)
        with LocalCluster(
            ClusterSettings(prefill), node, RouterSettings(key_file=str(keys)), "127.0.0.1", 0
        ) as cluster:
            phases = asyncio.run(_measure(cluster.url, prompt_tokens, clients, rounds, requests))
    columns = "median ms", "p90 ms", "median / alone", "p90 / alone", "all prompt tokens/s"
    table = Table("TTFT of the light tenant", "requests", *columns, box=None)
    for name, phase in phases.items():
        found, alone = (np.percentile(each.ttfts, [50, 90]) for each in (phase, phases["alone"]))
        figures = *(f"{1e3 * x:.0f}" for x in found), *(f"{x:.2f}" for x in found / alone)
        table.add_row(name, str(len(phase.ttfts)), *figures, f"{phase.prompt_tokens / phase.seconds:.0f}")
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
