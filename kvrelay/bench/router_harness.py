"""The harness for router benchmarks: mock nodes, lightweight clients, and a real router process between them."""

import asyncio
import io
import os
import random
import secrets
import subprocess
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import aiohttp
import msgspec
import psutil
from aiohttp import web
from tokenizers import Tokenizer

from kvrelay.bench.router_requests import CHAT, Api, Conversation
from kvrelay.bootstrap.server import BootstrapServer
from kvrelay.bootstrap.store import MemoryStore
from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.launch.child import ChildProcess, die_with
from kvrelay.net.auth import ClusterAuth
from kvrelay.net.http import healthy, serving
from kvrelay.net.ports import bind, reserve_port
from kvrelay.net.sockets import Listener, new_incarnation
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, RoleName
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import AttemptTiming, NodeReport, Probe, SequenceUpdate, SequenceUpdates, Submit
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.protocol.stored_responses import PutResponses, ResponseReply
from kvrelay.settings import TrustSettings

HOST = "127.0.0.1"
_PAGES = PageCounts(30_000, 30_000, 0, 0, 0)  # about an H100's
_TIMING = AttemptTiming(0.0, 0.0, 0.0, 0.0, handed_off=True)
_CONNECT_CONCURRENCY = 64  # connections at a time
_START_SECONDS = 60


class TokenScript:
    """The tokens that mocks generate: the whole vocabulary in a random order, from an offset that the seed picks."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._tokenizer = folder, Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._ids = sorted(set(self._tokenizer.get_vocab().values()) - set(self._tokenizer.get_added_tokens_decoder()))
        random.Random(0).shuffle(self._ids)

    def tokens(self, seed: int, count: int) -> list[int]:
        return [self._ids[(seed * count + n) % len(self._ids)] for n in range(count)]

    def text(self, tokens: Iterable[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens))
        return text


class _MockNode:
    """A node that gives each sequence its first token at once, and one more with each `step`."""

    def __init__(self, role: RoleName, fingerprint: Fingerprint, script: TokenScript, trust: ClusterAuth) -> None:
        name, self._script = new_incarnation(), script
        self.listener = Listener(Envelopes(name), trust, HOST)
        self.record = NodeRecord(
            id=f"{role}-{name}",
            incarnation=name,
            role=role,
            address=f"tcp://{HOST}:{self.listener.port}",
            url="",
            fingerprint=fingerprint,
            max_tokens=2**20,
            ranks=(RankAddress(0, b"", ()),),
            capacity=2**20,
        )
        self.rooms: defaultdict[str, dict[int, deque[int]]] = defaultdict(dict)  # the tokens to come, by router

    def read(self) -> None:
        for event in self.listener.receive():
            match event:
                case Received(router, Probe()):
                    sequences = sum(map(len, self.rooms.values()))
                    report = NodeReport(
                        draining=False,
                        sequences=sequences,
                        queued_tokens=0,
                        pages=_PAGES,
                        counters=Counters(),
                        stores_responses=True,
                    )
                    self.listener.send(router, report)
                case Received(router, Submit(room, _, sampling)):
                    self.rooms[router][room] = deque(self._script.tokens(sampling.seed, sampling.max_new_tokens))
                    self.listener.send(router, SequenceUpdates([self._update(self.rooms[router], room, _TIMING)]))
                case Received(router, PutResponses(call)):
                    self.listener.send(router, ResponseReply(call))

    def step(self) -> None:
        for router, rooms in self.rooms.items():
            if rooms:
                self.listener.send(router, SequenceUpdates([self._update(rooms, room) for room in list(rooms)]))
        self.read()  # ZeroMQ's descriptor is edge-triggered, and sending may have consumed the edge

    def _update(self, rooms: dict[int, deque[int]], room: int, timing: AttemptTiming | None = None) -> SequenceUpdate:
        is_last = len(rooms[room]) == 1
        left = rooms.pop(room) if is_last else rooms[room]
        return SequenceUpdate(room, [left.popleft()], 0, "length" if is_last else None, timing)


class MockNodes:
    """Prefill and decode nodes in equal numbers, listed in a real bootstrap server whose leases never end."""

    def __init__(self, count: int, script: TokenScript, trust: ClusterAuth) -> None:
        fingerprint = Fingerprint("mock", tokenizer_digest(script.folder), "float32", 16, "local")
        self._nodes = [_MockNode("prefill" if n % 2 else "decode", fingerprint, script, trust) for n in range(count)]
        self._trust, self.text = trust, script.text

    @property
    def sequences(self) -> int:
        return sum(len(rooms) for node in self._nodes for rooms in node.rooms.values())

    def step(self) -> None:
        for node in self._nodes:
            node.step()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        """Yields the bootstrap server's URL."""
        store, listener, loop = MemoryStore(), bind(HOST, 0), asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            for node in self._nodes:
                socket = stack.enter_context(closing(node.listener)).socket
                loop.add_reader(socket.fileno(), node.read)
                stack.callback(loop.remove_reader, socket.fileno())
                node.read()  # a ZeroMQ socket signals nothing until it has been drained once
                await store.put(node.record)
            await stack.enter_async_context(serving(BootstrapServer(store, self._trust).app, listener))
            yield f"http://{HOST}:{listener.getsockname()[1]}"


class MockSglangWorkers:
    """SGLang's prefill and decode servers, as far as `sglang-router` needs them."""

    def __init__(self, script: TokenScript) -> None:
        self._script = script
        self._stepped = asyncio.Event()
        self.sequences = 0

    def text(self, tokens: Iterable[int]) -> str:
        return "".join(self._script.text([token]) for token in tokens)

    def step(self) -> None:
        self._stepped.set()
        self._stepped.clear()

    @asynccontextmanager
    async def running(self, role: RoleName) -> AsyncIterator[str]:
        """Yields the URL of one server."""

        async def describe(_request: web.Request) -> web.Response:
            return web.json_response({"model_path": str(self._script.folder), "disaggregation_mode": role})

        app, listener = web.Application(), bind(HOST, 0)
        app.add_routes(
            [web.get("/health", healthy), web.get("/server_info", describe), web.get("/model_info", describe)]
        )
        app.router.add_post("/v1/chat/completions", self._decode if role == "decode" else self._prefill)
        async with serving(app, listener):
            yield f"http://{HOST}:{listener.getsockname()[1]}"

    async def _prefill(self, request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=b"data: [DONE]\n\n", content_type="text/event-stream")

    async def _decode(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        *tokens, last = self._script.tokens(body["seed"], body["max_completion_tokens"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.sequences += 1
        for token in tokens:
            await response.write(self._event(token, None))
            await self._stepped.wait()
        self.sequences -= 1
        await response.write_eof(self._event(last, "length") + b"data: [DONE]\n\n")
        return response

    def _event(self, token: int, finish: str | None) -> bytes:
        choice = {"index": 0, "delta": {"content": self.text([token])}, "logprobs": None, "finish_reason": finish}
        head = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 2**30, "model": "mock"}
        return b"data: %b\n\n" % msgspec.json.encode({**head, "choices": [choice], "usage": None})


class RawClient(asyncio.Protocol):
    """One connection that sends each of its requests in turn.

    It only collects bytes while the clock runs, because an HTTP library would cost more CPU than the router does.
    """

    transport: asyncio.Transport

    def __init__(self, requests: dict[int, bytes]) -> None:
        """`requests` has whole HTTP requests, by their seed."""
        self.replies: dict[int, bytearray] = {}  # by seed
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._requests, self._seeds, self._reply = requests, iter(requests), bytearray()

    def send_next(self) -> None:
        if (seed := next(self._seeds, None)) is None:
            self.done.set_result(None)
            return
        self._reply = self.replies[seed] = bytearray()
        self.transport.write(self._requests[seed])

    def data_received(self, data: bytes) -> None:
        self._reply += data
        if self._reply.endswith(b"\r\n0\r\n\r\n"):
            self.send_next()
        elif not self._reply.startswith(b"HTTP/1.1 200"):
            self.transport.close()

    def connection_lost(self, _error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_result(None)  # `_parse_reply` will say what is wrong with the reply


class RawClientGroup:
    def __init__(self, clients: list[RawClient], api: Api) -> None:
        self._clients, self._api = clients, api

    def __len__(self) -> int:
        return len(self._clients)

    def start(self) -> None:
        for client in self._clients:
            client.send_next()

    def answers(self) -> dict[int, str]:
        """The text of each reply, by seed."""
        return {seed: _parse_reply(reply, self._api) for seed, reply in self._replies().items()}

    def check_open(self) -> None:
        for client in self._clients:
            if client.done.done():
                texts = [_parse_reply(reply, self._api) for reply in client.replies.values()]
                raise StartupError(f"a stream ended early, in {texts}")

    def events(self) -> int:
        """The number of SSE events with a token that have been received so far."""
        return sum(reply.count(self._api.delta_marker) for reply in self._replies().values())

    async def finish(self) -> None:
        await asyncio.wait([client.done for client in self._clients])

    def _replies(self) -> dict[int, bytearray]:
        return {seed: reply for client in self._clients for seed, reply in client.replies.items()}


@asynccontextmanager
async def open_clients(
    port: int, connections: int, conversations: Mapping[int, Conversation], tokens: int, api: Api = CHAT
) -> AsyncIterator[RawClientGroup]:
    """Opens `connections` clients, and divides the conversations among them. Each conversation's key is its seed."""
    clients: list[RawClient] = []
    requests = [(seed, api.request(each, seed, tokens)) for seed, each in conversations.items()]

    async def connect(numbers: range) -> None:
        for n in numbers:
            make = partial(RawClient, dict(requests[n::connections]))
            transport, client = await asyncio.get_running_loop().create_connection(make, HOST, port)
            client.transport = transport
            clients.append(client)

    try:
        await asyncio.gather(
            *(connect(range(n, connections, _CONNECT_CONCURRENCY)) for n in range(_CONNECT_CONCURRENCY))
        )
        yield RawClientGroup(clients, api)
    finally:
        for client in clients:
            client.transport.close()


def _parse_reply(reply: bytes | bytearray, api: Api) -> str:
    """The text of a complete streamed reply. Raises if it is broken."""
    socket: Any = SimpleNamespace(makefile=lambda _mode: io.BytesIO(reply))
    try:
        response = HTTPResponse(socket)
        response.begin()
        body = response.read()
    except HTTPException as error:
        raise StartupError(f"a reply is broken: {error!r}") from error
    *events, last = body.removesuffix(b"\n\n").split(b"\n\n")
    has_failed = any(event.startswith(b'data: {"error"') for event in events[-1:])  # a chat ends as usual after this
    if response.status != HTTPStatus.OK or has_failed or not last.startswith(api.last_event):
        raise StartupError(f"a reply has the status {response.status}, and ends in {body[-400:]!r}")
    deltas = (event.partition(b"data: ")[2] for event in events if api.delta_marker in event)
    return "".join(api.text(msgspec.json.decode(delta)) for delta in deltas)


@dataclass(frozen=True, slots=True)
class RouterUnderTest:
    """A real router process, and the mocks behind it."""

    port: int
    pids: list[int]
    mocks: MockNodes | MockSglangWorkers
    script: TokenScript

    def cpu_seconds(self) -> float:
        """User and system time of all its threads. /proc counts in ticks, which are too coarse."""
        # The id of a process's CPU clock, as C's `clock_getcpuclockid` gives it. Python has no such function.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids)

    async def wait_for_sequences(self, clients: RawClientGroup) -> None:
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
async def kvrelay_router(script: TokenScript, nodes: int, **settings: object) -> AsyncIterator[RouterUnderTest]:
    """Starts a kvrelay router. Its links to the nodes are encrypted, as with `kvrelay up`."""
    secret = secrets.token_hex(16)
    mocks = MockNodes(nodes, script, ClusterAuth.from_settings(TrustSettings(secret)))
    async with mocks.running() as bootstrap, AsyncExitStack() as stack:
        flags = {"model": script.folder, "bootstrap": bootstrap, "cluster_secret": secret, "wait_for_nodes": nodes}
        flags["tool_call_parser"] = "qwen25"  # a model of an unknown format would refuse tools
        port = stack.enter_context(reserve_port(HOST))
        router = ChildProcess("the router", "router", flags | {"host": HOST, "port": port, "api_key": None, **settings})
        stack.callback(router.kill)
        yield RouterUnderTest(
            port, await _wait_until_ready(router.process, port, "/ready", router.exit_reason), mocks, script
        )


@asynccontextmanager
async def sglang_router(script: TokenScript, nodes: int, python: str) -> AsyncIterator[RouterUnderTest]:
    """Starts `sglang-router` with its cheapest policy and without request logging."""
    mocks = MockSglangWorkers(script)
    command = [python, "-m", "sglang_router.launch_router", "--pd-disaggregation", "--policy=round_robin"]
    command += [f"--host={HOST}", f"--prometheus-host={HOST}", "--log-level=error"]
    async with AsyncExitStack() as stack:
        for _ in range(nodes // 2):
            command += ["--prefill", await stack.enter_async_context(mocks.running("prefill"))]
            command += ["--decode", await stack.enter_async_context(mocks.running("decode"))]
        port, metrics_port = (stack.enter_context(reserve_port(HOST)) for _ in range(2))
        process = stack.enter_context(_spawn([*command, f"--port={port}", f"--prometheus-port={metrics_port}"]))
        stack.callback(process.kill)
        exit_reason = f"{python} cannot run sglang_router"
        yield RouterUnderTest(
            port, await _wait_until_ready(process, port, "/readiness", lambda: exit_reason), mocks, script
        )


def _spawn(command: list[str]) -> "subprocess.Popen[bytes]":
    try:
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        return subprocess.Popen(
            command, env=offline, stdout=subprocess.DEVNULL, preexec_fn=partial(die_with, os.getpid())
        )
    except OSError as error:
        raise StartupError(f"cannot run {command[0]}: {error.strerror}") from error


async def _wait_until_ready(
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
