"""An OpenAI-compatible server on a thread of the test's process, with the quirks of various real ones."""

import asyncio
import json
import socket
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from kvrelay.net.http import serving
from tests.support.background import in_background


@dataclass
class MockServer:
    models: tuple[str, ...] = ("mock",)
    api_key: str | None = None
    tokens_per_chunk: int = 1
    usage: bool = True
    usage_per_choice: bool = False  # as llama.cpp's: in each choice's last chunk, and no total
    usage_fields: dict = field(default_factory=dict)  # added to the usage, or in place of its own
    refuses: tuple[str, ...] = ()  # fields
    takes_ids: bool = True
    faults: dict[int, str] = field(default_factory=dict)  # by the request's number, from 0
    together: int = 1  # after the first request, none is answered until this many are in flight
    bodies: list[dict] = field(default_factory=list)
    under_way: int = 0
    most_under_way: int = 0

    @contextmanager
    def running(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{route:(chat/)?completions}", self._complete)
        listener = socket.create_server(("127.0.0.1", 0))
        self.url, self._gathered = f"http://127.0.0.1:{listener.getsockname()[1]}", asyncio.Event()
        with in_background(serving(app, listener)):
            yield self

    def _admit(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            raise web.HTTPUnauthorized(text="wrong key")

    async def _models(self, request):
        self._admit(request)
        return web.json_response({"data": [{"id": model} for model in self.models]})

    async def _complete(self, request):
        self._admit(request)
        body = await request.json()
        number = len(self.bodies)
        self.bodies.append(body)
        assert request.content_type == "application/json"
        assert ("messages" in body) == ("chat" in request.path)
        if body.keys() & self.refuses or (isinstance(body.get("prompt"), list) and not self.takes_ids):
            raise web.HTTPBadRequest(text="not understood")
        if (fault := self.faults.get(number)) == "full":
            raise web.HTTPTooManyRequests(text=f"request {number} found the queue full")
        self.under_way += 1
        self.most_under_way = max(self.most_under_way, self.under_way)
        if self.under_way >= self.together:
            self._gathered.set()
        if number:
            await self._gathered.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in self._events(body, fault):
            await response.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
        self.under_way -= 1
        if fault == "hang up":
            request.transport.close()
        else:
            await response.write(b": a comment\r\n\r\ndata: [DONE]\r\n\r\n")
        return response

    def _events(self, body, fault):
        def choice(text, finish=None):
            content = {"delta": {"content": text}} if "messages" in body else {"text": text}
            return {"choices": [content | {"finish_reason": finish}]}

        yield choice("")
        for _ in range(0, body["max_tokens"], self.tokens_per_chunk):
            yield choice(" word" * self.tokens_per_chunk)
        if fault == "error event":
            yield {"error": {"message": "the node died"}}
        elif self.usage_per_choice:
            yield from [choice("", "length") | {"usage": {"completion_tokens": body["max_tokens"]}}] * body.get("n", 1)
        elif not fault:
            yield choice("", "length")
            if self.usage:
                tokens = body["max_tokens"] * body.get("n", 1)
                yield {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": tokens} | self.usage_fields}
