"""SGLang's routes that change and read a cluster's weights."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import msgspec
from aiohttp import web

from kvrelay.protocol.commands import (
    MAX_PARCEL_BYTES,
    Broadcast,
    Handles,
    JoinGroup,
    LeaveGroup,
    ReadWeight,
    SendWeights,
)
from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api import bodies
from kvrelay.router.api import weight_requests as asks
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.commands import Commands
from kvrelay.router.api.uploads import admin_fields
from kvrelay.router.commands import weight_groups
from kvrelay.router.commands.turns import Turn
from kvrelay.router.commands.updates import Update

_PIECE_BYTES = 8 * 2**20


class WeightRoutes:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def routes(self) -> list[web.RouteDef]:
        post = partial(self._commands.routes, "POST", unsupported=asks.UNSUPPORTED)
        return [
            *post("/update_weights_from_disk", asks.FromDisk, self._from_disk),
            *self._commands.guarded("POST", "/update_weights_from_tensor", self._from_tensor),
            *post("/update_weights_from_distributed", asks.FromGroup, self._from_group),
            *post("/update_weights_from_ipc", asks.FromIpc, self._from_ipc),
            *post("/update_weights_from_node", asks.FromNode, self._from_node),
            *post("/begin_weight_update", asks.Outlined, self._begin),
            *post("/end_weight_update", asks.End, self._end),
            *post("/update_weight_version", asks.Rename, self._rename),
            *post("/init_weights_update_group", asks.Join, self._join),
            *post("/destroy_weights_update_group", asks.Leave, self._leave),
            *post("/init_weights_send_group_for_remote_instance", asks.JoinToSend, self._join_to_send),
            *post("/send_weights_to_remote_instance", asks.Send, self._send),
            *self._commands.routes("GET POST", "/get_weights_by_name", asks.Lookup, self._look_up),
        ]

    async def _from_disk(self, turn: Turn, body: asks.FromDisk) -> Json:
        update = Update(turn, body.weight_version, body.abort_all_requests)
        await update.from_disk(body.model_path, self._commands.admin.on_loopback, body.rolling)
        return {"num_paused_requests": update.waited_for}

    async def _from_tensor(self, request: web.Request) -> web.Response:
        """A binary body is forwarded piece by piece, so the router never holds all of it."""
        if request.content_type == "application/octet-stream":
            body, pieces = _options_from_query(request), partial(_body_pieces, request)
        else:
            body = parsed = bodies.parse(await admin_fields(request), asks.FromTensor, asks.UNSUPPORTED)
            if len(set(parsed.serialized_named_tensors)) > 1:
                raise RequestError("`serialized_named_tensors` takes whole tensors, the same for every rank")
            pieces = partial(_one_piece, parsed.serialized_named_tensors[0])

        async def act(turn: Turn, body: asks.Part) -> None:
            await self._run_call(turn, body, lambda update: update.from_bytes(pieces(turn)))

        return await self._commands.run(body, act)

    async def _from_group(self, turn: Turn, body: asks.FromGroup) -> None:
        await self._run_call(turn, body, lambda update: update.take(lambda _: Broadcast(body.group_name, body.specs)))

    async def _from_ipc(self, turn: Turn, body: asks.FromIpc) -> None:
        await self._run_call(
            turn, body, lambda update: update.take(lambda to: Handles(body.zmq_handles, to.node.record.id))
        )

    async def _run_call(self, turn: Turn, body: asks.Part, send: Callable[[Update], Awaitable[None]]) -> None:
        """Runs one call of an update. Any failure ends an open update, so a partial one cannot become a version."""
        update = Update(turn, body.weight_version, body.abort_all_requests)
        await update.check(body.specs)
        await send(update)
        if not body.update_id:
            await update.commit()
        elif turn.has_failed:
            await update.abandon()
        else:
            await update.keep_open(body.timeout)

    async def _begin(self, turn: Turn, body: asks.Outlined) -> Json:
        update = Update(turn, body.weight_version, body.abort_all_requests)
        await update.check(body.specs)
        if not turn.has_failed:
            await update.begin(turn.present)
        if turn.has_failed:
            return {}
        await update.keep_open(body.timeout)
        return {"update_id": turn.ticket}

    async def _end(self, turn: Turn, body: asks.End) -> None:
        update = Update(turn, None, aborts=False)
        await (update.abandon() if body.abandon else update.commit())

    async def _from_node(self, turn: Turn, body: asks.FromNode) -> None:
        source = weight_groups.holder_of(turn, turn.weights, body.source)
        await weight_groups.copy_from(turn, Update(turn, None, body.abort_all_requests), source)

    async def _rename(self, turn: Turn, body: asks.Rename) -> Json:
        await Update(turn, body.new_version, body.abort_all_requests).rename()
        return {"new_version": body.new_version}

    async def _join(self, turn: Turn, body: asks.Join) -> None:
        place = body.master_address, body.master_port, body.rank_offset, body.world_size
        await weight_groups.join(turn, JoinGroup(body.group_name, *place, body.backend, body.timeout), turn.present)

    async def _leave(self, turn: Turn, body: asks.Leave) -> None:
        await turn.command(LeaveGroup(body.group_name))

    async def _join_to_send(self, turn: Turn, body: asks.JoinToSend) -> None:
        sender = weight_groups.holder_of(turn, turn.weights, host=body.master_address)
        place = body.master_address, bodies.convert(int(body.ports), asks.Port, "ports"), 0, body.world_size
        await turn.command(JoinGroup(body.group_name, *place, body.backend, body.timeout), [sender])

    async def _send(self, turn: Turn, body: asks.Send) -> None:
        sender = weight_groups.holder_of(turn, turn.weights, host=body.master_address)
        await turn.command(SendWeights(body.group_name, turn.seconds_left), [sender])

    async def _look_up(self, turn: Turn, body: asks.Lookup) -> web.Response:
        holder = weight_groups.holder_of(turn, turn.weights)
        if (values := (await turn.command(ReadWeight(body.name, body.truncate_size), [holder])).get(holder)) is None:
            raise RequestError(f"{holder.node.record.id}: {holder.error}")
        return web.Response(body=values, content_type="application/json")


def _options_from_query(request: web.Request) -> asks.Part:
    if (request.content_length or 0) > MAX_PARCEL_BYTES:
        raise RequestError(f"the body is over the limit of {MAX_PARCEL_BYTES >> 30} GiB", 413)
    query = {name: value.lower() if name == "flush_cache" else value for name, value in request.query.items()}
    for name, neutral in asks.UNSUPPORTED.items():
        if name in query and query[name] not in (str(each).lower() for each in neutral):
            raise RequestError(f"`{name}` is not supported")
    try:
        return msgspec.convert(query, asks.Part, strict=False)
    except msgspec.ValidationError as error:
        raise MalformedRequest(f"the query: {error}") from error


async def _body_pieces(request: web.Request, turn: Turn) -> AsyncIterator[bytes]:
    while not request.content.at_eof() and not turn.has_failed:
        try:
            yield await asyncio.wait_for(request.content.readexactly(_PIECE_BYTES), turn.seconds_left)
        except asyncio.IncompleteReadError as last:
            yield last.partial
        except (TimeoutError, ConnectionError, web.RequestPayloadError) as error:
            raise RequestError("the body has not all come within the `timeout`", 408) from error


async def _one_piece(data: bytes, _turn: Turn) -> AsyncIterator[bytes]:
    yield data
