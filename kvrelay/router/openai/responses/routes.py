"""The routes of the Responses API: creating a response, counting its input, and reading or ending a stored one."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.catalog import ModelCatalog
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json, Reserve
from kvrelay.router.http.responses import HttpHandler, encode, json_response, write_json_response
from kvrelay.router.http.shared_fields import OPENAI_MODEL, served_if_unknown
from kvrelay.router.openai.responses.items import Item, ItemReference, listed_item
from kvrelay.router.openai.responses.output import ResponseWriter
from kvrelay.router.openai.responses.request import (
    ResponsesRequest,
    Translation,
    check_conversation,
    parse_request,
    responses_error,
    translate,
)
from kvrelay.router.openai.responses.store import (
    RESULT_ONLY,
    WHOLE,
    WITHOUT_INPUT,
    NotStored,
    is_response_id,
    item_id,
    response_json,
    response_of,
)
from kvrelay.router.served_model import ServedModel

_T = TypeVar("_T")

MAX_REFERENCED_RESPONSES = 1024  # by the `item_reference` items of one request
CANCEL_SECONDS = 2.0  # for which `cancel` waits for the response to end and be stored

_SMALL_BYTES = 2**12  # of JSON, which is translated in less time than it takes to wake a thread

_decode_item: Callable[[bytes], Item] = msgspec.json.Decoder(Item).decode


class _StoredResult(Struct):
    output: list[Item]


class _PageQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ResponsesRoutes:
    def __init__(self, model: ServedModel, catalog: ModelCatalog, admission: Admission) -> None:
        self._service, self._replicas, self._admission = model.chat, model.responses, admission
        self._replicas_of = catalog.replicas_of  # a conversation may go on with another model than it began with
        self._reserving = admission.body_reader.reserving  # Stored items count as a part of the request's body.

    def model_routes(self) -> list[Route]:
        create = RouteDoc("Create a response", [ResponsesRequest])
        count = RouteDoc("Count the tokens of a response's input", [ResponsesRequest])
        return [
            self._admission.route("POST", "/v1/responses", self._prepare, create, errors=responses_error),
            Route(
                "POST",
                "/v1/responses/input_tokens",
                self._count_tokens,
                count,
                errors=responses_error,
                track=self._admission.tracker.track,
            ),
        ]

    def router_routes(self) -> list[Route]:
        """The routes that name no model, and serve the responses of all."""

        def route(method: str, path: str, handler: HttpHandler, doc: RouteDoc) -> Route:
            return Route(
                method, f"/v1/responses/{{id}}{path}", handler, doc, errors=responses_error, is_rate_limited=False
            )

        compact = RouteDoc("Refuse to compact a conversation, which is not supported")
        listing = RouteDoc("List a stored response's input", query=_PageQuery.__struct_fields__)
        return [
            Route("POST", "/v1/responses/compact", _refuse_compaction, compact, errors=responses_error),
            route("GET", "", self._get, RouteDoc("Give a stored response")),
            route("DELETE", "", self._delete, RouteDoc("Delete a stored response")),
            route("POST", "/cancel", self._cancel, RouteDoc("End a response that is in progress")),
            route("GET", "/input_items", self._input_items, listing),
        ]

    async def _translate(self, fields: Json, reserve: Reserve) -> tuple[ResponsesRequest, list[Item], Translation]:
        """The body, its whole conversation with the items of stored responses, and the chat that they make."""
        size = len(encode(fields))
        body, given = await self._compute(size, parse_request, fields)
        if body.model and OPENAI_MODEL.match(body.model):
            body.model = served_if_unknown(self._service.processor, body.model)
        history, history_size = list[Item](), 0
        if previous := body.previous_response_id:
            history, history_size = await self._read_items(previous, WHOLE, "`previous_response_id`", reserve)
        items, referenced_size = await self._resolve_references(given, reserve)
        size += history_size + referenced_size
        check_conversation(len(history) + len(items), size)
        translation = await self._compute(size, translate, fields, body, history, items, self._service.capabilities)
        return body, history + items, translation

    async def _count_tokens(self, request: web.Request) -> web.Response:
        async with self._admission.body_reader.read(request) as fields:
            with self._reserving() as reserve:
                _, _, translation = await self._translate(fields, reserve)
                tokens = await self._service.tokenize(translation.chat)
        return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})

    async def _prepare(self, fields: Json, _request_id: str) -> PreparedRequest:
        service = self._service
        with self._reserving() as reserve:
            body, items, (request, style, settings) = await self._translate(fields, reserve)
            chat = await service.prepare(request)

        sampling = chat.generation.choices[0].sampling
        settings |= {"model": chat.model, "temperature": sampling.temperature, "top_p": sampling.top_p}
        is_stored, response_id, streams = (
            body.store and self._replicas.seconds > 0,
            self._replicas.new_id(),
            body.stream,
        )
        parts = [encode(settings), *map(encode, items if is_stored else ())]
        tokenizer, response = service.processor.tokenizer, Raw()
        writer = ResponseWriter(
            response_id=response_id, chat=chat, style=style, settings=parts[0], tokenizer=tokenizer, streams=streams
        )
        unfinished = PreparedRequest(
            chat.generation,
            writer.sse_format(is_stored, lambda: response) if streams else None,
            lambda: response,
            rids=[self._replicas.scoped_id(response_id)],
            is_plain=chat.parser_config.is_plain,
            held_bytes=sum(map(len, parts)),
        )

        async def finalize() -> None:
            nonlocal response
            result = await asyncio.to_thread(writer.finish) if unfinished.may_be_slow else writer.finish()
            was_stored = is_stored and await self._replicas.write(response_id, [result, *parts])
            response = Raw(response_json(result, parts[0], was_stored))

        return msgspec.structs.replace(unfinished, finalize=finalize)

    async def _read_items(self, response_id: str, count: int, what: str, reserve: Reserve) -> tuple[list[Item], int]:
        """The input and then the output items in a stored response's first `count` parts, and their size in bytes."""
        parts = await self._replicas_of(response_id).read(response_id, count, what, reserve)
        return await self._compute(sum(map(len, parts)), _items_of, parts[0], parts[WITHOUT_INPUT:])

    async def _resolve_references(self, given: list[Item | ItemReference], reserve: Reserve) -> tuple[list[Item], int]:
        """The items with each reference replaced by its item, and the bytes that this adds.

        The response of the last reference usually has all earlier ones in its input, so only that one is read whole.
        """
        known: dict[str | None, Item] = {}
        items, size, responses, read = list[Item](), 0, 0, 0
        for at, item in reversed([*enumerate(given)]):
            if isinstance(item, ItemReference):
                what = f"`input[{at}].id`"
                if item.id not in known:
                    if responses == MAX_REFERENCED_RESPONSES:
                        raise RequestError(f"`input` refers to the items of over {responses} responses")
                    count = RESULT_ONLY if responses else WHOLE
                    found, found_size = await self._read_items(response_of(item.id), count, what, reserve)
                    known |= {each.id: each for each in found}
                    responses, read = responses + 1, read + found_size
                if item.id not in known:
                    raise NotStored(what)
                items.append(known[item.id])
                size += (item_size := len(encode(items[-1])))
                check_conversation(len(items), max(size, read))
                reserve(item_size)  # each reference makes a copy in the prompt
            else:
                items.append(item)
        return items[::-1], size

    async def _compute(self, size: int, work: Callable[..., _T], *arguments: object) -> _T:
        if size <= _SMALL_BYTES:
            return work(*arguments)
        return await self._service.processor.run_in_thread(size, work, *arguments)

    async def _get(self, request: web.Request) -> web.StreamResponse:
        if request.query.get("stream", "false") != "false":
            raise RequestError("`stream` is not supported here: it resumes a `background` response")
        return await self._send_stored(request)

    async def _send_stored(self, request: web.Request) -> web.StreamResponse:
        replicas = self._replicas_of(response_id := request.match_info["id"])
        with self._reserving() as reserve:
            result, settings = await replicas.read(response_id, WITHOUT_INPUT, "the response", reserve)
            return await write_json_response(request, Raw(response_json(result, settings, is_stored=True)))

    async def _delete(self, request: web.Request) -> web.Response:
        response_id = request.match_info["id"]
        await self._replicas_of(response_id).delete(response_id, "the response")
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _cancel(self, request: web.Request) -> web.StreamResponse:
        """Aborts the generation on whichever router runs it, and waits for that router to store what it has."""
        if is_response_id(response_id := request.match_info["id"]):
            self._replicas_of(response_id).cancel(response_id)
            pause = CANCEL_SECONDS / 64
            while pause < CANCEL_SECONDS:
                with suppress(NotStored):
                    return await self._send_stored(request)
                await asyncio.sleep(pause)
                pause *= 2
        return await self._send_stored(request)

    async def _input_items(self, request: web.Request) -> web.StreamResponse:
        try:
            query = msgspec.convert(dict(request.query), _PageQuery, strict=False)
        except msgspec.ValidationError as error:
            raise MalformedRequest(f"in the query: {str(error)[-400:]}") from None
        response_id = request.match_info["id"]
        with self._reserving() as reserve:
            _, _, *inputs = await self._replicas_of(response_id).read(response_id, WHOLE, "the response", reserve)
            page = await self._compute(sum(map(len, inputs)), _page, response_id, inputs, query)
            return await write_json_response(request, page)


async def _refuse_compaction(_request: web.Request) -> web.Response:
    advice = "ask the model for a summary, and send that in place of the earlier items"
    raise RequestError(f"/v1/responses/compact is not supported: {advice}")


def _items_of(result: bytes, inputs: list[bytes]) -> tuple[list[Item], int]:
    output = msgspec.json.decode(result, type=_StoredResult).output
    return [*map(_decode_item, inputs), *output], sum(map(len, inputs)) + len(encode(output))


def _page(response_id: str, inputs: list[bytes], query: _PageQuery) -> Json:
    """One page of a response's input. An item gets an id here if it has none, or the same as an earlier one."""
    by_id: dict[str, Item] = {}
    for at, item in enumerate(map(_decode_item, inputs)):
        by_id[item.id if item.id and item.id not in by_id else item_id("item", response_id, at)] = item
    ids = [*by_id] if query.order == "asc" else [*reversed(by_id)]
    if query.after is not None and query.after not in by_id:
        raise RequestError("`after` is not the id of one of the response's input items")
    start = 0 if query.after is None else ids.index(query.after) + 1
    page = ids[start : start + query.limit]
    return {
        "object": "list",
        "data": [listed_item(by_id[name]) | {"id": name} for name in page],
        "first_id": page[0] if page else "",
        "last_id": page[-1] if page else "",
        "has_more": start + query.limit < len(ids),
    }
