"""The routes that update and read weights, for RL trainers and rollouts. `weight_update.py` has their steps."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from kvrelay.protocol.commands import (
    MAX_UPLOAD_BYTES,
    BroadcastTensors,
    IpcTensors,
    JoinGroup,
    LeaveGroup,
    Natural,
    ReadWeight,
    SendWeights,
    TensorSpec,
)
from kvrelay.protocol.desired_state import Digest, VersionName, WeightsPath
from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.admin import weight_update
from kvrelay.router.admin.transaction import AdminTransaction, CommandRequest, CommandRoutes
from kvrelay.router.admin.weight_update import WeightUpdate
from kvrelay.router.http import bodies
from kvrelay.router.http.app import Auth, Route, RouteDoc
from kvrelay.router.http.bodies import Json, Unsupported, read_admin_body
from kvrelay.router.http.responses import native_error

# KV computed with the old weights would give wrong output, so the cache is always flushed.
UNSUPPORTED: Unsupported = {"flush_cache": (True,), "load_format": ("auto", "safetensors")}


_PIECE_BYTES = 8 * 2**20
_BINARY = "application/octet-stream"


ShortString = Annotated[str, Meta(min_length=1, max_length=512)]
_Port = Annotated[int, Meta(ge=1, le=65_535)]
_WorldSize = Annotated[int, Meta(ge=2, le=2**16)]
_Backend = Literal["nccl", "gloo"]


class NewVersionRequest(CommandRequest, kw_only=True):
    weight_version: VersionName | None = None  # None keeps the name
    abort_all_requests: bool = False


class BeginUpdateRequest(NewVersionRequest, kw_only=True):
    """Announces the tensors that will come, so that they are checked before any is written."""

    names: list[ShortString] | None = None
    dtypes: list[ShortString] = []
    shapes: list[tuple[Natural, ...]] = []

    @property
    def specs(self) -> list[TensorSpec] | None:
        if not len(self.names or ()) == len(self.dtypes) == len(self.shapes):
            raise RequestError("`names`, `dtypes` and `shapes` must be equally long")
        return None if self.names is None else [*zip(self.names, self.dtypes, self.shapes, strict=True)]


class UpdateCallRequest(BeginUpdateRequest, kw_only=True):
    update_id: Digest | None = None  # of an open update; without one, this is a whole update


class EndUpdateRequest(CommandRequest):
    update_id: Digest
    abandon: bool = False


class UpdateFromDiskRequest(NewVersionRequest):
    model_path: WeightsPath
    rolling: bool = False


class UpdateFromTensorRequest(UpdateCallRequest):
    serialized_named_tensors: Annotated[list[bytes], Meta(min_length=1)]  # base64 of safetensors


class UpdateFromDistributedRequest(UpdateCallRequest):
    """`names` is absent if another cluster sends, as that announces the names itself."""

    group_name: ShortString = "weight_update_group"


class UpdateFromIpcRequest(UpdateCallRequest):
    zmq_handles: Annotated[dict[ShortString, ShortString], Meta(min_length=1)]


class UpdateFromNodeRequest(CommandRequest):
    source: ShortString | None = None  # a node's id
    abort_all_requests: bool = False


class UpdateVersionRequest(CommandRequest):
    new_version: VersionName
    abort_all_requests: bool = True


class GetWeightsRequest(CommandRequest):
    name: ShortString
    truncate_size: Natural = 100


class InitUpdateGroupRequest(CommandRequest):
    master_address: ShortString
    master_port: _Port
    rank_offset: Annotated[int, Meta(ge=1)]  # 0 is the sender
    world_size: _WorldSize
    group_name: ShortString = "weight_update_group"
    backend: _Backend = "nccl"


class DestroyUpdateGroupRequest(CommandRequest):
    group_name: ShortString = "weight_update_group"


class SendWeightsRequest(CommandRequest):
    master_address: ShortString  # of the node that is to send
    ports: Annotated[str, Meta(pattern=r"^\s*\d{1,5}\s*\Z")]  # one, whatever the number of ranks
    group_name: ShortString = "weight_send_group"


class InitSendGroupRequest(SendWeightsRequest, kw_only=True):
    group_rank: Literal[0]
    world_size: _WorldSize
    backend: _Backend = "nccl"


class WeightRoutes:
    def __init__(self, commands: CommandRoutes) -> None:
        self._commands = commands

    def routes(self) -> list[Route]:
        post = partial(self._commands.route, "POST", unsupported=UNSUPPORTED)
        return [
            post(
                "/update_weights_from_disk", "Load a checkpoint on every node", UpdateFromDiskRequest, self._from_disk
            ),
            post(
                "/update_weights_from_distributed",
                "Overwrite weights with a group's broadcasts",
                UpdateFromDistributedRequest,
                self._from_group,
            ),
            post(
                "/update_weights_from_ipc",
                "Overwrite weights from memory on the nodes' host",
                UpdateFromIpcRequest,
                self._from_ipc,
            ),
            post(
                "/update_weights_from_node",
                "Copy one node's weights to those that lack them",
                UpdateFromNodeRequest,
                self._from_node,
            ),
            post("/begin_weight_update", "Open an update of several calls", BeginUpdateRequest, self._begin),
            post("/end_weight_update", "Make an open update one version, or abandon it", EndUpdateRequest, self._end),
            post("/update_weight_version", "Rename the weights' version", UpdateVersionRequest, self._rename),
            post(
                "/init_weights_update_group",
                "Join a trainer's torch.distributed group",
                InitUpdateGroupRequest,
                self._join,
            ),
            post("/destroy_weights_update_group", "Leave a group", DestroyUpdateGroupRequest, self._leave),
            post(
                "/init_weights_send_group_for_remote_instance",
                "Have a node lead a group",
                InitSendGroupRequest,
                self._join_to_send,
            ),
            post("/send_weights_to_remote_instance", "Have it broadcast its weights", SendWeightsRequest, self._send),
            Route(
                "POST",
                "/update_weights_from_tensor",
                self._from_tensor,
                RouteDoc("Overwrite weights with safetensors bytes", [UpdateFromTensorRequest]),
                errors=native_error,
                auth=Auth.ADMIN_KEY,
                raw_media_type=_BINARY,
            ),
            self._commands.route(
                "GET POST",
                "/get_weights_by_name",
                "Give a weight's first rows",
                GetWeightsRequest,
                self._get_weights,
                response=list[Any],
            ),
        ]

    async def _from_disk(self, transaction: AdminTransaction, body: UpdateFromDiskRequest) -> Json:
        update = WeightUpdate(transaction, body.weight_version, body.abort_all_requests)
        await update.from_disk(body.model_path, self._commands.on_loopback, body.rolling)
        return {"num_paused_requests": update.waited_for}

    async def _from_tensor(self, request: web.Request) -> web.Response:
        """A binary body is forwarded piece by piece, so the router never holds all of it."""
        if request.content_type == _BINARY:
            body, pieces = _options_from_query(request), partial(_body_pieces, request)
        else:
            body = parsed = bodies.parse(await read_admin_body(request), UpdateFromTensorRequest, UNSUPPORTED)
            if len(set(parsed.serialized_named_tensors)) > 1:
                raise RequestError("`serialized_named_tensors` takes whole tensors, the same for every rank")
            pieces = partial(_one_piece, parsed.serialized_named_tensors[0])

        async def act(transaction: AdminTransaction, body: UpdateCallRequest) -> None:
            await self._run_call(transaction, body, lambda update: update.from_bytes(pieces(transaction)))

        return await self._commands.run(body, act)

    async def _from_group(self, transaction: AdminTransaction, body: UpdateFromDistributedRequest) -> None:
        await self._run_call(
            transaction, body, lambda update: update.overwrite(lambda _: BroadcastTensors(body.group_name, body.specs))
        )

    async def _from_ipc(self, transaction: AdminTransaction, body: UpdateFromIpcRequest) -> None:
        await self._run_call(
            transaction,
            body,
            lambda update: update.overwrite(lambda to: IpcTensors(body.zmq_handles, to.node.record.id)),
        )

    async def _run_call(
        self, transaction: AdminTransaction, body: UpdateCallRequest, send: Callable[[WeightUpdate], Awaitable[None]]
    ) -> None:
        """Runs one call of an update. Any failure ends an open update, so a partial one cannot become a version."""
        update = WeightUpdate(transaction, body.weight_version, body.abort_all_requests)
        await update.check(body.specs)
        await send(update)
        if not body.update_id:
            await update.commit()
        elif transaction.has_failed:
            await update.abandon()
        else:
            await update.keep_open(body.timeout)

    async def _begin(self, transaction: AdminTransaction, body: BeginUpdateRequest) -> Json:
        update = WeightUpdate(transaction, body.weight_version, body.abort_all_requests)
        await update.check(body.specs)
        if not transaction.has_failed:
            await update.begin(transaction.present)
        if transaction.has_failed:
            return {}
        await update.keep_open(body.timeout)
        return {"update_id": transaction.lock_id}

    async def _end(self, transaction: AdminTransaction, body: EndUpdateRequest) -> None:
        update = WeightUpdate(transaction, None, aborts=False)
        await (update.abandon() if body.abandon else update.commit())

    async def _from_node(self, transaction: AdminTransaction, body: UpdateFromNodeRequest) -> None:
        source = weight_update.node_with_weights(transaction, transaction.weights, body.source)
        await weight_update.copy_from(transaction, WeightUpdate(transaction, None, body.abort_all_requests), source)

    async def _rename(self, transaction: AdminTransaction, body: UpdateVersionRequest) -> Json:
        await WeightUpdate(transaction, body.new_version, body.abort_all_requests).rename()
        return {"new_version": body.new_version}

    async def _join(self, transaction: AdminTransaction, body: InitUpdateGroupRequest) -> None:
        group = JoinGroup(
            name=body.group_name,
            address=body.master_address,
            port=body.master_port,
            rank=body.rank_offset,
            world_size=body.world_size,
            backend=body.backend,
            seconds=body.timeout,
        )
        await weight_update.join_group(transaction, group, transaction.present)

    async def _leave(self, transaction: AdminTransaction, body: DestroyUpdateGroupRequest) -> None:
        await transaction.run_command(LeaveGroup(body.group_name))

    async def _join_to_send(self, transaction: AdminTransaction, body: InitSendGroupRequest) -> None:
        sender = weight_update.node_with_weights(transaction, transaction.weights, host=body.master_address)
        group = JoinGroup(
            name=body.group_name,
            address=body.master_address,
            port=bodies.convert(int(body.ports), _Port, "ports"),
            rank=0,
            world_size=body.world_size,
            backend=body.backend,
            seconds=body.timeout,
        )
        await transaction.run_command(group, [sender])

    async def _send(self, transaction: AdminTransaction, body: SendWeightsRequest) -> None:
        sender = weight_update.node_with_weights(transaction, transaction.weights, host=body.master_address)
        await transaction.run_command(SendWeights(body.group_name, transaction.seconds_left), [sender])

    async def _get_weights(self, transaction: AdminTransaction, body: GetWeightsRequest) -> web.Response:
        holder = weight_update.node_with_weights(transaction, transaction.weights)
        results = await transaction.run_command(ReadWeight(body.name, body.truncate_size), [holder])
        if (values := results.get(holder)) is None:
            raise RequestError(f"{holder.node.record.id}: {holder.error}")
        return web.Response(body=values, content_type="application/json")


def _options_from_query(request: web.Request) -> UpdateCallRequest:
    if (request.content_length or 0) > MAX_UPLOAD_BYTES:
        raise RequestError(
            f"the body is over the limit of {MAX_UPLOAD_BYTES >> 30} GiB", HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        )
    query = {name: value.lower() if name == "flush_cache" else value for name, value in request.query.items()}
    for name, neutral in UNSUPPORTED.items():
        if name in query and query[name] not in (str(each).lower() for each in neutral):
            raise RequestError(f"`{name}` is not supported")
    try:
        return msgspec.convert(query, UpdateCallRequest, strict=False)
    except msgspec.ValidationError as error:
        raise MalformedRequest(f"the query: {error}") from error


async def _body_pieces(request: web.Request, transaction: AdminTransaction) -> AsyncIterator[bytes]:
    while not request.content.at_eof() and not transaction.has_failed:
        try:
            yield await asyncio.wait_for(request.content.readexactly(_PIECE_BYTES), transaction.seconds_left)
        except asyncio.IncompleteReadError as last:
            yield last.partial
        except (TimeoutError, ConnectionError, web.RequestPayloadError) as error:
            raise RequestError("the body has not all come within the `timeout`", HTTPStatus.REQUEST_TIMEOUT) from error


async def _one_piece(data: bytes, _transaction: AdminTransaction) -> AsyncIterator[bytes]:
    yield data
