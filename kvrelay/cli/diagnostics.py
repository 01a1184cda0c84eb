"""The checks of `kvrelay doctor`: the host's inventory, and a transfer backend's bandwidth between two processes."""

import asyncio
import os
import platform
import socket
import time
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata
from statistics import median

import aiohttp
import msgspec
import torch
import xxhash
from aiohttp import web
from torch import Tensor

from kvrelay import __version__, host
from kvrelay.bench.transfer import RANGE_BYTES, spaced_ranges
from kvrelay.engine.devices import why_no_gpu, why_too_old
from kvrelay.launch.child import process_pool
from kvrelay.net.http import on_termination, serving
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.settings import GIB
from kvrelay.transfer.backend import Backend, BackendOptions, TransferError
from kvrelay.transfer.backends import backend_names, open_backend
from kvrelay.transfer.backends.nics import SYSFS, ports_of

_PACKAGES = ("torch ", "triton ", "transformers ", "pyzmq ", "mooncake", "nixl")  # the last two have several builds
_BYTES = 128 * RANGE_BYTES
_PEER_TIMEOUT_SECONDS = 60  # for the other side to start


def findings(device: torch.device) -> Iterator[tuple[str, str]]:
    """The host's inventory, as pairs of a subject and its description."""
    installed = {f"{each.name} {each.version}" for each in metadata.distributions()}
    versions = sorted(each for each in installed if each.lower().startswith(_PACKAGES))
    yield "versions", ", ".join([f"kvrelay {__version__}", f"Python {platform.python_version()}", *versions])
    yield "host", f"{host.cores()} cores, {host.free_memory() / GIB:.1f} GiB free"
    yield from _gpus()
    yield from _rdma_nics()
    for name in backend_names():
        # In a process of its own, as a library that is badly installed may crash, and none can be unloaded.
        with process_pool(1) as child:
            try:
                yield name, child.submit(_try_backend, name, device).result()
            except BrokenProcessPool:
                yield name, "crashed while it was loading: reinstall it"


def _gpus() -> Iterator[tuple[str, str]]:
    if not torch.cuda.is_available():
        cause = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch has no CUDA support"
        yield "GPUs", f"none; {why_no_gpu() or cause}"
        return
    for index in range(torch.cuda.device_count()):
        yield f"cuda:{index}", why_too_old(index) or _memory_of(index)


def _memory_of(index: int) -> str:
    free, total = torch.cuda.mem_get_info(index)
    return f"{torch.cuda.get_device_name(index)}, {free / GIB:.1f} of {total / GIB:.1f} GiB free"


def _rdma_nics() -> Iterator[tuple[str, str]]:
    adapters = sorted(adapter.name for adapter in SYSFS.glob("*"))
    for name in adapters:
        for port in ports_of(name):
            facts = [(SYSFS / name / "ports" / port / fact).read_text().strip() for fact in ("state", "rate")]
            yield f"{name}:{port}", ", ".join(facts)
    if not adapters:
        yield "RDMA", f"no adapter in {SYSFS}, so between hosts there is only TCP"


def _try_backend(name: str, device: torch.device) -> str:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # even a healthy Mooncake logs errors as it closes, which would clutter the output
    try:
        return f"loads, as {open_backend(name, BackendOptions(device)).reach}"
    except OperatorError as error:
        return f"does not load: {error}"


class _TargetBuffer(msgspec.Struct):
    reach: str
    endpoint: bytes
    address: int


async def serve_link_test(backend: Backend, device: torch.device, listener: socket.socket) -> None:
    """The receiving end of a link test: registers a buffer, and serves one measurement."""
    memory, done = _allocate(backend, device), on_termination()

    async def describe(_request: web.Request) -> web.Response:
        return web.Response(
            body=msgspec.json.encode(_TargetBuffer(backend.reach, backend.endpoint(), memory.data_ptr()))
        )

    async def finish(_request: web.Request) -> web.Response:
        done.set()
        return web.Response(text=_digest(memory))

    app = web.Application()
    app.add_routes([web.get("/offer", describe), web.post("/finish", finish)])
    async with serving(app, listener, grace=5):
        await done.wait()


async def measure_link_rate(backend: Backend, device: torch.device, url: str) -> float:
    """The sending end of a link test. Returns bytes per second in ranges of 1 MiB, and verifies what arrived."""
    memory = _allocate(backend, device)
    try:
        async with aiohttp.ClientSession(
            raise_for_status=True, timeout=aiohttp.ClientTimeout(_PEER_TIMEOUT_SECONDS)
        ) as http:
            theirs = await _fetch_target(http, url)
            if theirs.reach != backend.reach:
                raise StartupError(f"this side transfers by {backend.reach}, but the other by {theirs.reach}")
            connection, seconds = backend.connect(theirs.endpoint), []
            for _ in range(5):
                began = time.perf_counter()
                connection.write(spaced_ranges(memory.data_ptr(), theirs.address, _BYTES))
                seconds.append(time.perf_counter() - began)
            async with http.post(f"{url}/finish") as response:
                if await response.text() != _digest(memory):
                    raise StartupError("the bytes that arrived are not those that were sent")
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        raise StartupError(f"no `kvrelay doctor --listen` answers at {url}: {error!r}") from error
    except TransferError as error:
        raise StartupError(f"{error}; the backend's own ports must be open between the hosts") from error
    return _BYTES / median(seconds)


async def _fetch_target(http: aiohttp.ClientSession, url: str) -> _TargetBuffer:
    async with asyncio.timeout(_PEER_TIMEOUT_SECONDS):
        while True:
            try:
                async with http.get(f"{url}/offer") as response:
                    return msgspec.json.decode(await response.read(), type=_TargetBuffer)
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.2)


def _allocate(backend: Backend, device: torch.device) -> Tensor:
    memory = backend.allocate(2 * _BYTES, device)
    memory.view(torch.int64).random_(generator=torch.Generator(device).manual_seed(time.time_ns()))
    memory[0].item()  # waits for a GPU
    return memory


def _digest(memory: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(memory.view(-1, 2, RANGE_BYTES)[:, 0].contiguous().cpu().numpy().data)
