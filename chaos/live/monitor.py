"""Monitors a cluster's counters and processes during a run, and looks for leaks after it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

import psutil

from chaos.live.cluster import LiveCluster
from kvrelay.protocol.directory import RoleName

CLEAN_SECONDS = 5
LONG_LIVED_SECONDS = 60
FLAT_GROWTH = 0.03
_START_SECONDS = 180
_POLLS_PER_SECOND = 4

Json = dict[str, Any]


@dataclass(slots=True)
class ProcessSamples:
    """One process's resident memory and open descriptors, sampled once a second under load."""

    name: str
    resident: list[int] = field(default_factory=list)  # bytes
    descriptors: list[int] = field(default_factory=list)

    @property
    def is_long_lived(self) -> bool:
        return len(self.resident) >= LONG_LIVED_SECONDS

    @property
    def is_flat(self) -> bool:
        early, late = early_and_late(self.resident)
        return late <= early * (1 + FLAT_GROWTH)


def early_and_late(samples: list[int]) -> tuple[int, int]:
    """The medians of the second and the last third. In the first a process warms up, and touches its pool."""
    third = len(samples) // 3
    return median_low(samples[third:-third]), median_low(samples[-third:])


def leaks(nodes: list[Json]) -> list[str]:
    """A line for each node that still has sequences, or pages that are neither free nor cached."""
    return [
        f"{node['id']} has {node['sequences']} sequences and the pages {pages}"
        for node in nodes
        if (pages := node["pages"])["free"] + pages["cached"] != pages["total"] or node["sequences"]
    ]


class ClusterMonitor:
    def __init__(self, cluster: LiveCluster) -> None:
        self.processes: dict[psutil.Process, ProcessSamples] = {}
        self.state: Json = {}  # as the router last told it
        self._cluster = cluster
        self._incarnations: dict[tuple[int, ...], Json] = {}  # by pids, as a restart resets a node's counters

    def total(self, counter: str, role: RoleName | None = None) -> int:
        return sum(node.get(counter, 0) for node in self._incarnations.values() if role in (None, node["role"]))

    async def follow(self) -> None:
        """Samples until it is cancelled. A rank is sampled only once its node reports, as loading is not growth."""
        while True:
            ranks = {pid for pids in self._incarnations for pid in pids}
            for process, name in self._cluster.processes().items():
                if process.pid in ranks or not name.startswith(("prefill", "decode", "node")):
                    self._sample(process, name)
            await asyncio.gather(self._read(), asyncio.sleep(1))

    async def await_nodes(self) -> list[str]:
        """Waits for all nodes to be ready. Returns a line for each that is not."""
        await self._poll_until(lambda: bool(self._cluster.exit_reasons()) or not self._absent(), _START_SECONDS)
        return self._cluster.exit_reasons() or [f"{node} is not ready" for node in self._absent()]

    async def await_clean(self) -> list[str]:
        """Waits for all nodes to be idle, and returns what has leaked. A node that does not report counts as a leak."""
        missing = await self.await_nodes()
        await self._poll_until(lambda: not self._absent() and not leaks(self.state["nodes"]), CLEAN_SECONDS)
        return (missing or [f"{node} has gone silent" for node in self._absent()]) + leaks(self.state["nodes"])

    def _absent(self) -> list[str]:
        ready = {node["id"] for node in self.state["nodes"] if node["state"] == "ready"}
        return [node for node in self._cluster.layout.nodes if node not in ready]

    def _sample(self, process: psutil.Process, name: str) -> None:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is ending
            resident, descriptors = process.memory_info().rss, process.num_fds()
            samples = self.processes.setdefault(process, ProcessSamples(name))
            samples.name = name  # between fork and exec, a process has its parent's name
            samples.resident.append(resident)
            samples.descriptors.append(descriptors)

    async def _poll_until(self, done: Callable[[], bool], seconds: int) -> None:
        for _ in range(seconds * _POLLS_PER_SECOND):  # counted, so that a stall of the machine does not use up the time
            await self._read()
            if done():
                return
            await asyncio.sleep(1 / _POLLS_PER_SECOND)

    async def _read(self) -> None:
        self.state |= await self._cluster.read()
        if bootstrap := self.state["bootstrap"].get("url"):
            self._cluster.keep_named_nodes(bootstrap)
        reported = (node for node in self.state["nodes"] if node["state"] != "starting")
        self._incarnations |= {tuple(node["pids"]): node for node in reported}
