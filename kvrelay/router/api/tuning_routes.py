"""SGLang's routes that profile and adjust a running cluster, and the one that calls a method on every rank."""

import gc
import secrets
import time
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.tuning import (
    TRACE_PIECE_BYTES,
    Activity,
    AddToMerged,
    Adjust,
    Adjustments,
    Call,
    FreezeGc,
    Natural,
    PrepareProfile,
    Profiled,
    ReadShare,
    Sleep,
    SlowDown,
    StartProfile,
    Steps,
    StopProfile,
)
from kvrelay.router.api import bodies
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.commands import Commands, Timed
from kvrelay.router.api.replies import json_reply
from kvrelay.router.api.weight_requests import Name
from kvrelay.router.commands.turns import Member, Turn
from kvrelay.router.commands.weight_groups import holder_of

_ON_ONE_NODE = "save_sharded_model", "save_remote_model"  # as all would write the same files


class Profiling(Timed):
    output_dir: Name | None = None
    start_step: Natural = 0  # counted from now
    num_steps: Steps = 200
    activities: Annotated[frozenset[Activity], Meta(min_length=1)] | None = None
    with_stack: bool = False
    record_shapes: bool = False
    profile_by_stage: bool = False
    merge_profiles: bool = False


class InternalState(Timed):
    server_args: dict[str, Any]


class Slowing(Timed):
    forward_sleep_time: Sleep = 0


class Rpc(Timed):
    method: Name
    kwargs: dict[str, Any] = {}
    node: Name | None = None  # the id of the only one to call it on


def routes(commands: Commands) -> list[web.RouteDef]:
    is_local = commands.admin.on_loopback
    return [
        *commands.routes("GET POST", "/start_profile", Profiling, partial(_start_profile, is_local)),
        *commands.routes("GET POST", "/stop_profile", Timed, _stop_profile),
        *commands.routes("POST PUT", "/set_internal_state", InternalState, _set_internal_state),
        *commands.routes("GET POST", "/slow_down", Slowing, _slow_down),
        *commands.routes("GET POST", "/freeze_gc", Timed, _freeze_gc),
        *commands.routes("POST", "/collective_rpc", Rpc, partial(_collective_rpc, commands)),
    ]


async def _start_profile(is_local: bool, turn: Turn, body: Profiling) -> None:
    """Starts the profiler on all nodes, or on none."""
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    what = body.start_step, body.num_steps, body.activities, body.with_stack, body.record_shapes
    terms = body.output_dir, is_local, *what, body.profile_by_stage, body.merge_profiles
    await turn.command(PrepareProfile())
    started = await turn.commands({each: StartProfile(name, each.node.record.id, *terms) for each in turn.present})
    if turn.has_failed:
        await turn.command(StopProfile(), [*started])


async def _stop_profile(turn: Turn, _body: Timed) -> Json:
    shares: dict[Member, int] = {}
    for participant, result in (await turn.command(StopProfile())).items():
        profiled = msgspec.msgpack.decode(result, type=Profiled)
        participant.told["files"] = profiled.files
        shares |= {} if profiled.share is None else {participant: profiled.share}
    if not shares:
        return {}
    keeper = next(iter(shares))
    for participant, size in shares.items():
        for offset in range(0, size, TRACE_PIECE_BYTES):
            for piece in (await turn.command(ReadShare(offset), [participant])).values():
                await turn.command(AddToMerged(piece), [keeper])
    path = (await turn.command(AddToMerged(None), [keeper])).get(keeper)
    return {"merged": {"node": keeper.node.record.id, "file": path.decode()}} if path else {}


async def _set_internal_state(turn: Turn, body: InternalState) -> web.Response:
    if unknown := sorted(body.server_args.keys() - set(known := Adjustments.__struct_fields__)):
        raise RequestError(f"`{unknown[0][:200]}` cannot be set; these can: {', '.join(known)}")
    flags = bodies.convert(body.server_args, Adjustments, "server_args")
    await turn.command(Adjust(flags, is_trial=True))
    if not turn.has_failed:
        await turn.command(Adjust(flags, is_trial=False))
    return json_reply([not participant.error for participant in turn.members])


async def _slow_down(turn: Turn, body: Slowing) -> None:
    await turn.command(SlowDown(body.forward_sleep_time))


async def _freeze_gc(turn: Turn, _body: Timed) -> None:
    gc.freeze()
    await turn.command(FreezeGc())


async def _collective_rpc(commands: Commands, turn: Turn, body: Rpc) -> None:
    targets = turn.present
    if body.node or body.method in _ON_ONE_NODE:
        targets = [holder_of(turn, turn.weights, body.node)]
    terms = body.method, msgspec.json.encode(body.kwargs), commands.admin.on_loopback
    calls = {each: Call(*terms, ours.digest if (ours := each.standing.weights) else None) for each in targets}
    for participant, results in (await turn.commands(calls)).items():
        participant.told["results"] = msgspec.Raw(results)
