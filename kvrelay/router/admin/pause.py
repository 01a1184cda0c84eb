"""Stops and resumes a cluster's work, and its hold on device memory."""

# MERGED: SGLang's routes that pause a cluster, and that release its memory.

from http import HTTPStatus
from typing import Annotated, get_args

from aiohttp import web
from msgspec import Meta

from kvrelay.protocol.desired_state import MemoryTag, PauseMode
from kvrelay.protocol.errors import RequestError
from kvrelay.router.admin.transaction import AdminTransaction, CommandRequest, CommandRoutes, Participant
from kvrelay.router.http.bodies import Json

_WRITE_SECONDS = 5.0  # For cancelled hand-offs to end. A node that released its KV pool before that would have to exit.


async def set_pause(transaction: AdminTransaction, mode: PauseMode | None) -> None:
    """Pauses generation on every node. A `mode` of None resumes it."""
    await transaction.set_desired_state(pause=mode)
    if mode == "abort":
        transaction.abort_all_requests()  # those that an earlier pause has stopped
    await transaction.reconcile(transaction.present)
    if mode == "abort":
        transaction.abort_all_requests()
    if mode in ("abort", "retract"):
        await _await_quiet(transaction, transaction.present)


async def quiesce(transaction: AdminTransaction, participants: list[Participant], aborts: bool) -> None:
    """Makes new requests wait on these nodes, and waits for the running ones to finish or be aborted."""
    await transaction.claim(participants, blocks_admission=True)
    if aborts:
        transaction.abort_all_requests()
    await _await_quiet(transaction, participants)


def check_nothing_is_interrupted(participants: list[Participant]) -> None:
    if any(participant.role == "decode" and participant.standing.is_interrupted for participant in participants):
        cause = "the pause has stopped answers that could not go on with other weights"
        raise RequestError(f"{cause}; set `abort_all_requests`, or continue first", HTTPStatus.CONFLICT)


async def set_released_memory(transaction: AdminTransaction, released: frozenset[MemoryTag]) -> None:
    """Has the nodes release these kinds of device memory, and reacquire all others."""
    if changing := [participant for participant in transaction.present if participant.standing.released != released]:
        for role in ("decode", "prefill"):  # or a prefill node would turn away what waits in a decode node's queue
            await quiesce(
                transaction, [participant for participant in changing if participant.role == role], aborts=False
            )
        await transaction.wait_until(
            changing, _is_untouched, "seen the end of every write to or from its pool", _WRITE_SECONDS
        )
    if transaction.has_failed:
        return
    if "kv_cache" in released - transaction.desired_state.released:
        # A pool is not free while a peer has it mapped. Any release ends all mappings.
        await transaction.set_desired_state(released=released - {"kv_cache"} | {"cuda_graph"})
        await transaction.reconcile(transaction.present)
    await transaction.set_desired_state(released=released)
    await transaction.reconcile(transaction.present)
    for participant in transaction.present:
        if participant.standing.released != released:
            participant.error = participant.error or participant.standing.failure


def _is_untouched(participant: Participant) -> bool:
    report = participant.node.report
    return report is not None and not (report.sequences or report.pages.quarantined)


async def _await_quiet(transaction: AdminTransaction, participants: list[Participant]) -> None:
    await transaction.wait_until(
        participants, lambda participant: participant.standing.is_quiet, "finished its requests"
    )


class PauseRequest(CommandRequest):
    mode: PauseMode = "abort"


class MemoryOccupationRequest(CommandRequest):
    tags: Annotated[frozenset[MemoryTag], Meta(min_length=1)] = frozenset(get_args(MemoryTag))


def routes(commands: CommandRoutes) -> list[web.RouteDef]:
    async def switch(transaction: AdminTransaction, body: CommandRequest) -> Json:
        await set_pause(transaction, body.mode if isinstance(body, PauseRequest) else None)
        return {"status": "error" if transaction.has_failed else "ok"}

    async def release(transaction: AdminTransaction, body: MemoryOccupationRequest) -> None:
        await set_released_memory(transaction, transaction.desired_state.released | body.tags)

    async def resume(transaction: AdminTransaction, body: MemoryOccupationRequest) -> None:
        await set_released_memory(transaction, transaction.desired_state.released - body.tags)

    return [
        *commands.routes("POST", "/pause_generation", PauseRequest, switch),
        *commands.routes("POST", "/continue_generation", CommandRequest, switch),
        *commands.routes("GET POST", "/release_memory_occupation", MemoryOccupationRequest, release),
        *commands.routes("GET POST", "/resume_memory_occupation", MemoryOccupationRequest, resume),
    ]
