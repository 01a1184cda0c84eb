"""Measures a backend between two processes, which may be on two hosts: one offers memory, and the other fills it."""

import asyncio
import socket
import time
from statistics import median

import aiohttp
import msgspec
import torch
import xxhash
from aiohttp import web
from torch import Tensor

from kvrelay.bench.bare import RANGE_BYTES, spaced_ranges
from kvrelay.net.http import on_termination, serving
from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import Backend, TransferError

_BYTES = 128 * RANGE_BYTES
_PATIENCE_SECONDS = 60  # for the other side to start


class _Offer(msgspec.Struct):
    reach: str
    endpoint: bytes
    address: int


async def offer(backend: Backend, device: torch.device, listener: socket.socket) -> None:
    """The receiving end of a link test: registers a buffer, and serves one measurement."""
    memory, done = _allocate(backend, device), on_termination()

    async def describe(_request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(_Offer(backend.reach, backend.endpoint(), memory.data_ptr())))

    async def finish(_request: web.Request) -> web.Response:
        done.set()
        return web.Response(text=_digest(memory))

    app = web.Application()
    app.add_routes([web.get("/offer", describe), web.post("/finish", finish)])
    async with serving(app, listener, grace=5):
        await done.wait()


async def measure(backend: Backend, device: torch.device, url: str) -> float:
    """The sending end of a link test. Returns bytes per second in ranges of 1 MiB, and verifies what arrived."""
    memory = _allocate(backend, device)
    try:
        async with aiohttp.ClientSession(
            raise_for_status=True, timeout=aiohttp.ClientTimeout(_PATIENCE_SECONDS)
        ) as http:
            theirs = await _fetch_offer(http, url)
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


async def _fetch_offer(http: aiohttp.ClientSession, url: str) -> _Offer:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while True:
            try:
                async with http.get(f"{url}/offer") as response:
                    return msgspec.json.decode(await response.read(), type=_Offer)
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.2)


def _allocate(backend: Backend, device: torch.device) -> Tensor:
    memory = backend.allocate(2 * _BYTES, device)
    memory.view(torch.int64).random_(generator=torch.Generator(device).manual_seed(time.time_ns()))
    memory[0].item()  # waits for a GPU
    return memory


def _digest(memory: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(memory.view(-1, 2, RANGE_BYTES)[:, 0].contiguous().cpu().numpy().data)
