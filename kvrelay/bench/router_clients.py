"""Chat clients that only gather bytes while the clock runs, as an HTTP library would cost more than the router does."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from types import SimpleNamespace
from typing import Any

import msgspec

from kvrelay.bench.router_mocks import HOST
from kvrelay.protocol.errors import StartupError

_PROMPT = "In two sentences, explain to a curious child why the sky is blue at noon but turns red in the evening."
_DIALLING = 64  # connections at a time
_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"


class Client(asyncio.Protocol):
    """One connection that requests a streamed chat for each of its seeds in turn.

    It only collects bytes while the clock runs, because an HTTP library would cost more CPU than the router does.
    """

    transport: asyncio.Transport

    def __init__(self, seeds: range, tokens: int) -> None:
        self.replies: dict[int, bytearray] = {}  # by seed
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._seeds, self._tokens, self._reply = iter(seeds), tokens, bytearray()

    def ask(self) -> None:
        if (seed := next(self._seeds, None)) is None:
            self.done.set_result(None)
            return
        chat = {"messages": [{"role": "user", "content": _PROMPT}], "stream": True, "ignore_eos": True}
        body = msgspec.json.encode(chat | {"model": "default", "seed": seed, "max_completion_tokens": self._tokens})
        self._reply = self.replies[seed] = bytearray()
        self.transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (_HEAD, len(body), body))

    def data_received(self, data: bytes) -> None:
        self._reply += data
        if self._reply.endswith(b"\r\n0\r\n\r\n"):
            self.ask()
        elif not self._reply.startswith(b"HTTP/1.1 200"):
            self.transport.close()

    def connection_lost(self, _error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_result(None)  # `_parse_reply` will say what is wrong with the reply


class Crowd:
    def __init__(self, clients: list[Client]) -> None:
        self._clients = clients

    def __len__(self) -> int:
        return len(self._clients)

    def ask(self) -> None:
        for client in self._clients:
            client.ask()

    def answers(self) -> dict[int, str]:
        """The text of each reply, by seed."""
        return {seed: _read(reply) for seed, reply in self._replies().items()}

    def check_open(self) -> None:
        for client in self._clients:
            if client.done.done():
                raise StartupError(f"a stream ended early, in {[*map(_read, client.replies.values())]}")

    def events(self) -> int:
        """The number of SSE events received so far."""
        return sum(reply.count(b"data: {") for reply in self._replies().values())

    async def finish(self) -> None:
        await asyncio.wait([client.done for client in self._clients])

    def _replies(self) -> dict[int, bytearray]:
        return {seed: reply for client in self._clients for seed, reply in client.replies.items()}


@asynccontextmanager
async def crowd(port: int, connections: int, seeds: range, tokens: int) -> AsyncIterator[Crowd]:
    """Opens `connections` clients, and divides the seeds among them."""
    clients: list[Client] = []

    async def connect(numbers: range) -> None:
        for n in numbers:
            make = partial(Client, seeds[n::connections], tokens)
            transport, client = await asyncio.get_running_loop().create_connection(make, HOST, port)
            client.transport = transport
            clients.append(client)

    try:
        await asyncio.gather(*(connect(range(n, connections, _DIALLING)) for n in range(_DIALLING)))
        yield Crowd(clients)
    finally:
        for client in clients:
            client.transport.close()


def _read(reply: bytes | bytearray) -> str:
    """The text of a complete streamed reply. Raises if it is broken."""
    socket: Any = SimpleNamespace(makefile=lambda _mode: io.BytesIO(reply))
    try:
        response = HTTPResponse(socket)
        response.begin()
        body = response.read()
    except HTTPException as error:
        raise StartupError(f"a reply is broken: {error!r}") from error
    if response.status != HTTPStatus.OK or not body.endswith(b"data: [DONE]\n\n"):
        raise StartupError(f"a reply has the status {response.status}, and ends in {body[-200:]!r}")
    events = [msgspec.json.decode(event.removeprefix(b"data: ")) for event in body.split(b"\n\n")[:-2]]
    if failure := events[-1].get("error"):
        raise StartupError(f"a stream ends in an error: {failure}")
    return "".join(event["choices"][0]["delta"]["content"] for event in events)
