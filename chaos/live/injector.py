"""Injects faults into a serving cluster: process kills, freezes and network partitions."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle

import psutil

from chaos.live.cluster import LiveCluster
from chaos.live.hosts import cut
from kvrelay.protocol.directory import AssignedRole

_FREEZE_SECONDS = 1, 12
_CUT_SECONDS = (6, 12), (1, 4)  # alternating by round: longer than the failure timeout, then shorter


@dataclass(frozen=True, slots=True)
class InjectedFault:
    kind: str
    start: float
    end: float


class FaultInjector:
    """Injects a fault every `every` seconds, but never before the previous one has ended."""

    def __init__(self, cluster: LiveCluster, seed: int, minutes: float, every: float) -> None:
        self.injected: list[InjectedFault] = []
        self.killed: set[psutil.Process] = set()
        self.spared = 0  # faults that were redirected away from a model's last ready decode node
        self._cluster, self._rng, self._every = cluster, random.Random(seed), every
        self._count = math.ceil(minutes * 60 / every)

    async def kill_and_freeze(self) -> None:
        for _ in range(self._count):
            async with self._interval():
                await self._kill_or_freeze_one()

    async def change_roles_and_kill(self) -> None:
        """Has the nodes of a pool swap roles every second, which no router would, amid kills and freezes."""
        faults = asyncio.create_task(self.kill_and_freeze())
        nodes = self._cluster.layout.nodes
        while not faults.done():
            roles: list[AssignedRole] = ["prefill", "decode", "shared"]
            await asyncio.gather(*map(self._cluster.assign, self._rng.sample(nodes, len(nodes)), cycle(roles)))
            await asyncio.wait([faults], timeout=1)
        await faults

    async def partition(self) -> None:
        """Runs whole rounds, each of which has every kind of partition."""
        for number in range(math.ceil(self._count / len(self._cuts()))):
            for kind, (these, those) in self._cuts().items():
                sides = ([self._cluster.hosts[part] for part in side] for side in (these, those))
                seconds = self._rng.uniform(*_CUT_SECONDS[number % 2])
                async with self._interval():
                    await self._inject(f"cut {kind}", f"{these} from {those}", cut(*sides), seconds)

    async def _kill_or_freeze_one(self) -> None:
        state = await self._cluster.read()
        ours = {process.pid: process for process in self._cluster.processes()}  # no other is ever signalled
        ready = [node for node in state["nodes"] if node["state"] == "ready" and ours.keys() >= set(node["pids"])]
        parts = {node["id"]: node["pids"] for node in ready}
        if state["bootstrap"]["pid"] in ours:
            parts["bootstrap"] = [state["bootstrap"]["pid"]]
        decodes = {node["id"]: node.get("model") for node in ready if node["role"] == "decode"}
        for part in self._rng.sample(list(parts), len(parts)):
            if part not in decodes or list(decodes.values()).count(decodes[part]) > 1:
                break
            self.spared += 1
        else:
            return
        ranks, role = [ours[pid] for pid in parts[part]], part.partition("-")[0]
        victim = self._rng.choice(ranks)
        target = f"{part} rank {ranks.index(victim)}"
        if self._rng.random() < 0.5:
            self.killed.update(ranks)  # no rank outlives another
            await self._inject(f"kill {role}", target, _killed(victim), 0)
        else:
            await self._inject(f"freeze {role}", target, _frozen(victim), self._rng.uniform(*_FREEZE_SECONDS))

    def _cuts(self) -> dict[str, tuple[list[str], list[str]]]:
        parts = list(self._cluster.hosts)
        prefills, decodes = ([part for part in parts if part.startswith(role)] for role in ("prefill", "decode"))

        def isolate(part: str) -> tuple[list[str], list[str]]:
            return [part], [other for other in parts if other != part]

        return {
            "a prefill from all": isolate(self._rng.choice(prefills)),
            "a decode from all": isolate(self._rng.choice(decodes)),
            "prefills from decodes": (prefills, decodes),
            "router from a decode": (["router"], [self._rng.choice(decodes)]),
            "bootstrap from all": isolate("bootstrap"),
        }

    @asynccontextmanager
    async def _interval(self) -> AsyncIterator[None]:
        """One interval. Its fault comes early, so that the load sees both the failure and the recovery."""
        end = time.monotonic() + self._every
        await asyncio.sleep(self._every / 10)
        yield
        await asyncio.sleep(end - time.monotonic())

    async def _inject(self, kind: str, target: str, fault: AbstractContextManager[None], seconds: float) -> None:
        with self._cluster.log.open("a") as log:
            print(f"{time.strftime('%H:%M:%S')} chaos: {kind}: {target}, for {seconds:.1f} s", file=log)
        start = time.monotonic()
        with fault:
            await asyncio.sleep(seconds)
        self.injected.append(InjectedFault(kind, start, time.monotonic()))


@contextmanager
def _killed(process: psutil.Process) -> Iterator[None]:
    process.kill()
    yield


@contextmanager
def _frozen(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):  # the report will have it among the deaths
            process.resume()
