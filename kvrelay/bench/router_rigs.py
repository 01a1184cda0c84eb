"""A real router process with mocks behind it: ours, or `sglang-router`."""

import asyncio
import os
import secrets
import subprocess
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import aiohttp
import psutil

from kvrelay.bench.router_clients import Crowd
from kvrelay.bench.router_mocks import HOST, MockNodes, MockWorkers, Script
from kvrelay.launch.child import Child, die_with
from kvrelay.net.ports import held
from kvrelay.net.trust import Trust
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import TrustSettings

_START_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Rig:
    """A real router process, and the mocks behind it."""

    port: int
    pids: list[int]
    mocks: MockNodes | MockWorkers
    script: Script

    def cpu_seconds(self) -> float:
        """User and system time of all its threads. /proc counts in ticks, which are too coarse."""
        # The id of a process's CPU clock, as C's `clock_getcpuclockid` gives it. Python has no such function.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids)

    async def hold(self, clients: Crowd) -> None:
        """Waits until every client's sequence has reached a mock."""
        while self.mocks.sequences < len(clients):
            clients.check_open()
            await asyncio.sleep(0.01)

    async def step(self, steps: int, pace: float) -> None:
        began = time.monotonic()
        for step in range(1, steps + 1):
            self.mocks.step()
            await asyncio.sleep(max(pace / 2, began + step * pace - time.monotonic()))

    def check(self, answers: dict[int, str], tokens: int) -> None:
        for seed, text in answers.items():
            if text != (expected := self.mocks.text(self.script.tokens(seed, tokens))):
                raise StartupError(f"an answer is {text!r:.200} and should be {expected!r:.200}")


@asynccontextmanager
async def ours(script: Script, nodes: int, **settings: object) -> AsyncIterator[Rig]:
    """Starts a kvrelay router. Its links to the nodes are encrypted, as with `kvrelay up`."""
    secret = secrets.token_hex(16)
    mocks = MockNodes(nodes, script, Trust.of(TrustSettings(secret)))
    async with mocks.running() as bootstrap, AsyncExitStack() as stack:
        flags = {"model": script.folder, "bootstrap": bootstrap, "cluster_secret": secret, "wait_for_nodes": nodes}
        port = stack.enter_context(held(HOST))
        router = Child("the router", "router", flags | {"host": HOST, "port": port, "api_key": None, **settings})
        stack.callback(router.kill)
        yield Rig(port, await _once_ready(router.process, port, "/ready", router.obituary), mocks, script)


@asynccontextmanager
async def peer(script: Script, nodes: int, python: str) -> AsyncIterator[Rig]:
    """Starts `sglang-router` with its cheapest policy and without request logging."""
    mocks = MockWorkers(script)
    command = [python, "-m", "sglang_router.launch_router", "--pd-disaggregation", "--policy=round_robin"]
    command += [f"--host={HOST}", f"--prometheus-host={HOST}", "--log-level=error"]
    async with AsyncExitStack() as stack:
        for _ in range(nodes // 2):
            command += ["--prefill", await stack.enter_async_context(mocks.running("prefill"))]
            command += ["--decode", await stack.enter_async_context(mocks.running("decode"))]
        port, metrics_port = (stack.enter_context(held(HOST)) for _ in range(2))
        process = stack.enter_context(_spawn([*command, f"--port={port}", f"--prometheus-port={metrics_port}"]))
        stack.callback(process.kill)
        obituary = f"{python} cannot run sglang_router"
        yield Rig(port, await _once_ready(process, port, "/readiness", lambda: obituary), mocks, script)


def _spawn(command: list[str]) -> "subprocess.Popen[bytes]":
    try:
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        return subprocess.Popen(
            command, env=offline, stdout=subprocess.DEVNULL, preexec_fn=partial(die_with, os.getpid())
        )
    except OSError as error:
        raise StartupError(f"cannot run {command[0]}: {error.strerror}") from error


async def _once_ready(
    process: "subprocess.Popen[bytes]", port: int, path: str, exit_cause: Callable[[], str]
) -> list[int]:
    """Returns the ids of all the router's processes."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None:
        if time.monotonic() > deadline:
            raise StartupError(f"a router was not ready within {_START_SECONDS} s")
        with suppress(aiohttp.ClientError, TimeoutError):
            async with aiohttp.request("GET", f"http://{HOST}:{port}{path}", timeout=aiohttp.ClientTimeout(5)) as reply:
                if reply.ok:
                    return [process.pid, *(child.pid for child in psutil.Process(process.pid).children())]
        await asyncio.sleep(0.1)
    raise StartupError(exit_cause())
