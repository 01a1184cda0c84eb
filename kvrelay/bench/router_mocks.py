"""Stand-ins for what is behind a router. Each gives a sequence its first token at once, and one more with each step."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import msgspec
from aiohttp import web
from tokenizers import Tokenizer

from kvrelay.bootstrap.memory import MemoryStore
from kvrelay.bootstrap.server import BootstrapServer
from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.net.http import healthy, serving
from kvrelay.net.ports import bind
from kvrelay.net.sockets import Listener, new_incarnation
from kvrelay.net.trust import Trust
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, RoleName
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Received
from kvrelay.protocol.figures import Counters, PageCounts
from kvrelay.protocol.messages import Probe, Report, Submit, Timing, Update, Updates

HOST = "127.0.0.1"
_PAGES = PageCounts(30_000, 30_000, 0, 0, 0)  # about an H100's
_TIMING = Timing(0.0, 0.0, 0.0, 0.0, handed_off=True)


class Script:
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


class _Node:
    """A node that gives each sequence its first token at once, and one more with each `step`."""

    def __init__(self, role: RoleName, fingerprint: Fingerprint, script: Script, trust: Trust) -> None:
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
                    report = Report(
                        draining=False, sequences=sequences, queued_tokens=0, pages=_PAGES, counters=Counters()
                    )
                    self.listener.send(router, report)
                case Received(router, Submit(room, _, sampling)):
                    self.rooms[router][room] = deque(self._script.tokens(sampling.seed, sampling.max_new_tokens))
                    self.listener.send(router, Updates([self._update(self.rooms[router], room, _TIMING)]))

    def step(self) -> None:
        for router, rooms in self.rooms.items():
            if rooms:
                self.listener.send(router, Updates([self._update(rooms, room) for room in list(rooms)]))
        self.read()  # ZeroMQ's descriptor is edge-triggered, and sending may have consumed the edge

    def _update(self, rooms: dict[int, deque[int]], room: int, timing: Timing | None = None) -> Update:
        is_last = len(rooms[room]) == 1
        left = rooms.pop(room) if is_last else rooms[room]
        return Update(room, [left.popleft()], 0, "length" if is_last else None, timing)


class MockNodes:
    """Prefill and decode nodes in equal numbers, listed in a real bootstrap server whose leases never end."""

    def __init__(self, count: int, script: Script, trust: Trust) -> None:
        fingerprint = Fingerprint("mock", tokenizer_digest(script.folder), "float32", 16, "local")
        self._nodes = [_Node("prefill" if n % 2 else "decode", fingerprint, script, trust) for n in range(count)]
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


class MockWorkers:
    """SGLang's prefill and decode servers, as far as `sglang-router` needs them."""

    def __init__(self, script: Script) -> None:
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
