"""SGLang's routes that profile and adjust a running cluster, and the one that calls a method on every rank."""

# MERGED: SGLang's routes that record how tokens are spread over experts. A dump comes in the reply; no file is written.

import gc
import secrets
import time
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.commands import (
    NO_EXPERTS,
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
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import json_response
from kvrelay.router.http.routes import AdminAuth, routes_for
from kvrelay.router.node_rpc import NodeRpcClient
from kvrelay.router.routing.roster import NodeView

_ON_ONE_NODE = "save_sharded_model", "save_remote_model"  # as all would write the same files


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


def routes(commands: CommandRoutes) -> list[web.RouteDef]:
    is_local = commands.admin.on_loopback
    return [
        *commands.routes("GET POST", "/start_profile", StartProfileRequest, partial(_start_profile, is_local)),
        *commands.routes("GET POST", "/stop_profile", CommandRequest, _stop_profile),
        *commands.routes("POST PUT", "/set_internal_state", SetInternalStateRequest, _set_internal_state),
        *commands.routes("GET POST", "/slow_down", SlowDownRequest, _slow_down),
        *commands.routes("GET POST", "/freeze_gc", CommandRequest, _freeze_gc),
        *commands.routes("POST", "/collective_rpc", CollectiveRpcRequest, partial(_collective_rpc, commands)),
    ]


async def _start_profile(is_local: bool, transaction: AdminTransaction, body: StartProfileRequest) -> None:
    """Starts the profiler on all nodes, or on none."""
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    what = body.start_step, body.num_steps, body.activities, body.with_stack, body.record_shapes
    terms = body.output_dir, is_local, *what, body.profile_by_stage, body.merge_profiles
    await transaction.run_command(PrepareProfile())
    started = await transaction.run_commands(
        {each: StartProfile(name, each.node.record.id, *terms) for each in transaction.present}
    )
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
    return json_response([not participant.error for participant in transaction.participants])


async def _slow_down(transaction: AdminTransaction, body: SlowDownRequest) -> None:
    await transaction.run_command(SlowDown(body.forward_sleep_time))


async def _freeze_gc(transaction: AdminTransaction, _body: CommandRequest) -> None:
    gc.freeze()
    await transaction.run_command(FreezeGc())


async def _collective_rpc(commands: CommandRoutes, transaction: AdminTransaction, body: CollectiveRpcRequest) -> None:
    targets = transaction.present
    if body.node or body.method in _ON_ONE_NODE:
        targets = [node_with_weights(transaction, transaction.weights, body.node)]
    terms = body.method, msgspec.json.encode(body.kwargs), commands.admin.on_loopback
    calls = {each: CallMethod(*terms, ours.digest if (ours := each.standing.weights) else None) for each in targets}
    for participant, results in (await transaction.run_commands(calls)).items():
        participant.response_fields["results"] = msgspec.Raw(results)


_RecordAction = Literal["start", "stop", "dump"]
_RECORD_ACTIONS: tuple[_RecordAction, ...] = "start", "stop", "dump"
EXPERT_RECORD_PATHS = {action: f"/{action}_expert_distribution_record" for action in _RECORD_ACTIONS}


class NodeExpertCounts(ExpertCounts, frozen=True):
    id: str
    role: str


class ExpertDistribution(Struct):
    nodes: list[NodeExpertCounts]


def expert_routes(node_rpc: NodeRpcClient, admin: AdminAuth) -> list[web.RouteDef]:
    handlers = {
        path: admin.only(partial(_record_experts, node_rpc, action)) for action, path in EXPERT_RECORD_PATHS.items()
    }
    return [route for path, handler in handlers.items() for route in routes_for("GET POST", path, handler)]


async def _record_experts(node_rpc: NodeRpcClient, action: _RecordAction, _request: web.Request) -> web.Response:
    answers = await node_rpc.broadcast_command(RecordExperts(action))
    if not answers:
        raise RequestError("there is no node to record experts on", 503)
    if not (answers := {node: done for node, done in answers.items() if done.error != NO_EXPERTS}):
        raise RequestError(f"{NO_EXPERTS} to record")
    if failures := sorted(f"{node.record.id}: {done.error}" for node, done in answers.items() if done.error):
        raise RequestError(f"not every node could {action} its record ({'; '.join(failures)})", 503)
    if action != "dump":
        return web.Response(text=f"Recording {'started' if action == 'start' else 'stopped'}. Nodes: {len(answers)}.\n")
    nodes = (_expert_counts(node, done.result) for node, done in answers.items())
    return json_response(ExpertDistribution(sorted(nodes, key=lambda node: node.id)))


def _expert_counts(node: NodeView, result: bytes) -> NodeExpertCounts:
    counts = msgspec.msgpack.decode(result, type=ExpertCounts)
    return NodeExpertCounts(counts.recording, counts.layers, node.record.id, node.record.role)
