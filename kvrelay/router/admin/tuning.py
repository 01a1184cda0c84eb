"""The routes that inspect and tune running nodes: profiling, expert distribution, runtime flags, `/collective_rpc`."""

import gc
import secrets
import time
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.commands import (
    NO_EXPERTS,
    SAVE_METHODS,
    TRACE_PIECE_BYTES,
    Activity,
    AdjustLimits,
    Adjustments,
    AppendToMergedTrace,
    CallMethod,
    ExpertCounts,
    FreezeGc,
    Natural,
    PrepareProfile,
    ProfileResult,
    ProfileSteps,
    ReadTraceShare,
    RecordExperts,
    SleepSeconds,
    SlowDown,
    StartProfile,
    StopProfile,
)
from kvrelay.protocol.errors import RequestError
from kvrelay.router.admin.transaction import AdminTransaction, CommandRequest, CommandRoutes, Participant
from kvrelay.router.admin.weight_update import node_with_weights
from kvrelay.router.admin.weights import ShortString
from kvrelay.router.http import bodies
from kvrelay.router.http.app import Auth, Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import json_response, native_error
from kvrelay.router.links import NodeRpcClient
from kvrelay.router.routing.roster import NodeView

_RecordAction = Literal["start", "stop", "dump"]
_RECORD_ACTIONS: tuple[_RecordAction, ...] = "start", "stop", "dump"
EXPERT_RECORD_PATHS = {action: f"/{action}_expert_distribution_record" for action in _RECORD_ACTIONS}


class StartProfileRequest(CommandRequest):
    output_dir: ShortString | None = None
    start_step: Natural = 0  # counted from now
    num_steps: ProfileSteps = 200
    activities: Annotated[frozenset[Activity], Meta(min_length=1)] | None = None
    with_stack: bool = False
    record_shapes: bool = False
    profile_by_stage: bool = False
    merge_profiles: bool = False


class SetInternalStateRequest(CommandRequest):
    server_args: dict[str, Any]


class SlowDownRequest(CommandRequest):
    forward_sleep_time: SleepSeconds = 0


class CollectiveRpcRequest(CommandRequest):
    method: ShortString
    kwargs: dict[str, Any] = {}
    node: ShortString | None = None  # the id of the only one to call it on


class NodeExpertCounts(ExpertCounts, frozen=True):
    id: str
    role: str


class ExpertDistribution(Struct):
    nodes: list[NodeExpertCounts]


def routes(commands: CommandRoutes, node_rpc: NodeRpcClient) -> list[Route]:
    def record(action: _RecordAction, doc: RouteDoc) -> Route:
        handler = partial(_record_experts, node_rpc, action)
        return Route("GET POST", EXPERT_RECORD_PATHS[action], handler, doc, errors=native_error, auth=Auth.ADMIN_KEY)

    start_profile = partial(_start_profile, commands.on_loopback)
    collective_rpc = partial(_collective_rpc, commands.on_loopback)
    route = commands.route
    return [
        route("GET POST", "/start_profile", "Record the next steps of every rank", StartProfileRequest, start_profile),
        route("GET POST", "/stop_profile", "End that, and name the traces", CommandRequest, _stop_profile),
        route(
            "POST PUT",
            "/set_internal_state",
            "Change flags of the running nodes",
            SetInternalStateRequest,
            _set_internal_state,
            response=list[bool],
        ),
        route("GET POST", "/slow_down", "Make every step take longer", SlowDownRequest, _slow_down),
        route(
            "GET POST", "/freeze_gc", "Exempt all objects so far from garbage collection", CommandRequest, _freeze_gc
        ),
        route(
            "POST", "/collective_rpc", "Call a registered method on every rank", CollectiveRpcRequest, collective_rpc
        ),
        record("start", RouteDoc("Count each expert's tokens, from zero", response=str, media_type="text/plain")),
        record("stop", RouteDoc("Stop counting them", response=str, media_type="text/plain")),
        record("dump", RouteDoc("Give the counts, by node and layer", response=ExpertDistribution)),
    ]


async def _start_profile(is_local: bool, transaction: AdminTransaction, body: StartProfileRequest) -> None:
    """Starts the profiler on all nodes, or on none."""
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    start = partial(
        StartProfile,
        name=name,
        folder=body.output_dir,
        is_local=is_local,
        skipped_steps=body.start_step,
        steps=body.num_steps,
        activities=body.activities,
        with_stack=body.with_stack,
        record_shapes=body.record_shapes,
        by_stage=body.profile_by_stage,
        merges=body.merge_profiles,
    )
    await transaction.run_command(PrepareProfile())
    started = await transaction.run_commands({each: start(node=each.node.record.id) for each in transaction.present})
    if transaction.has_failed:
        await transaction.run_command(StopProfile(), [*started])


async def _stop_profile(transaction: AdminTransaction, _body: CommandRequest) -> Json:
    shares: dict[Participant, int] = {}
    for participant, result in (await transaction.run_command(StopProfile())).items():
        profiled = msgspec.msgpack.decode(result, type=ProfileResult)
        participant.response_fields["files"] = profiled.files
        shares |= {} if profiled.share is None else {participant: profiled.share}
    if not shares:
        return {}
    keeper = next(iter(shares))
    for participant, size in shares.items():
        for offset in range(0, size, TRACE_PIECE_BYTES):
            for piece in (await transaction.run_command(ReadTraceShare(offset), [participant])).values():
                await transaction.run_command(AppendToMergedTrace(piece), [keeper])
    path = (await transaction.run_command(AppendToMergedTrace(None), [keeper])).get(keeper)
    return {"merged": {"node": keeper.node.record.id, "file": path.decode()}} if path else {}


async def _set_internal_state(transaction: AdminTransaction, body: SetInternalStateRequest) -> web.Response:
    if unknown := sorted(body.server_args.keys() - set(known := Adjustments.__struct_fields__)):
        raise RequestError(f"`{unknown[0][:200]}` cannot be set; these can: {', '.join(known)}")
    flags = bodies.convert(body.server_args, Adjustments, "server_args")
    await transaction.run_command(AdjustLimits(flags, is_trial=True))
    if not transaction.has_failed:
        await transaction.run_command(AdjustLimits(flags, is_trial=False))
    return json_response([not each.error for each in transaction.participants])


async def _slow_down(transaction: AdminTransaction, body: SlowDownRequest) -> None:
    await transaction.run_command(SlowDown(body.forward_sleep_time))


async def _freeze_gc(transaction: AdminTransaction, _body: CommandRequest) -> None:
    gc.freeze()
    await transaction.run_command(FreezeGc())


async def _collective_rpc(is_local: bool, transaction: AdminTransaction, body: CollectiveRpcRequest) -> None:
    targets = transaction.present
    if body.node or body.method in SAVE_METHODS:  # all would write the same files
        targets = [node_with_weights(transaction, transaction.weights, body.node)]
    call = partial(CallMethod, method=body.method, arguments=msgspec.json.encode(body.kwargs), is_local=is_local)
    calls = {each: call(weights=ours.digest if (ours := each.status.weights) else None) for each in targets}
    for participant, results in (await transaction.run_commands(calls)).items():
        participant.response_fields["results"] = msgspec.Raw(results)


async def _record_experts(node_rpc: NodeRpcClient, action: _RecordAction, _request: web.Request) -> web.Response:
    """A dump comes in the response. Unlike in SGLang, no file is written."""
    answers = await node_rpc.broadcast_command(RecordExperts(action))
    if not answers:
        raise RequestError("there is no node to record experts on", HTTPStatus.SERVICE_UNAVAILABLE)
    if not (answers := {node: done for node, done in answers.items() if done.error != NO_EXPERTS}):
        raise RequestError(f"{NO_EXPERTS} to record")
    if failures := sorted(f"{node.record.id}: {done.error}" for node, done in answers.items() if done.error):
        raise RequestError(
            f"not every node could {action} its record ({'; '.join(failures)})", HTTPStatus.SERVICE_UNAVAILABLE
        )
    if action != "dump":
        return web.Response(text=f"Recording {'started' if action == 'start' else 'stopped'}. Nodes: {len(answers)}.\n")
    nodes = (_expert_counts(node, done.result) for node, done in answers.items())
    return json_response(ExpertDistribution(sorted(nodes, key=lambda node: node.id)))


def _expert_counts(node: NodeView, result: bytes) -> NodeExpertCounts:
    counts = msgspec.msgpack.decode(result, type=ExpertCounts)
    return NodeExpertCounts(counts.recording, counts.layers, node.record.id, node.record.role)
