"""Pauses and resumes generation, and releases and reacquires device memory."""

from http import HTTPStatus
from typing import Annotated, get_args

from msgspec import Meta

from kvrelay.protocol.desired_state import MemoryTag, PauseMode
from kvrelay.protocol.errors import RequestError
from kvrelay.router.admin.transaction import AdminTransaction, CommandRequest, CommandRoutes, Participant
from kvrelay.router.http.app import Route
from kvrelay.router.http.bodies import Json

_WRITE_SECONDS = 5.0  # For cancelled hand-offs to end. A node that released its KV pool before that would have to exit.


class PauseRequest(CommandRequest):
    mode: PauseMode = "abort"


class MemoryOccupationRequest(CommandRequest):
    tags: Annotated[frozenset[MemoryTag], Meta(min_length=1)] = frozenset(get_args(MemoryTag))


def routes(commands: CommandRoutes) -> list[Route]:
    async def switch(transaction: AdminTransaction, body: CommandRequest) -> Json:
        await set_pause(transaction, body.mode if isinstance(body, PauseRequest) else None)
        return {"status": "error" if transaction.has_failed else "ok"}

    async def release(transaction: AdminTransaction, body: MemoryOccupationRequest) -> None:
        await set_released_memory(transaction, transaction.desired_state.released | body.tags)

    async def resume(transaction: AdminTransaction, body: MemoryOccupationRequest) -> None:
        await set_released_memory(transaction, transaction.desired_state.released - body.tags)

    return [
        commands.route(
            "POST", "/pause_generation", "Stop generating, and keep new requests waiting", PauseRequest, switch
        ),
        commands.route("POST", "/continue_generation", "End a pause", CommandRequest, switch),
        commands.route(
            "GET POST", "/release_memory_occupation", "Give device memory back", MemoryOccupationRequest, release
        ),
        commands.route("GET POST", "/resume_memory_occupation", "Take it again", MemoryOccupationRequest, resume),
    ]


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
    await transaction.update_locks(participants, blocks_admission=True)
    if aborts:
        transaction.abort_all_requests()
    await _await_quiet(transaction, participants)


def check_nothing_is_interrupted(participants: list[Participant]) -> None:
    if any(each.role == "decode" and each.status.is_interrupted for each in participants):
        cause = "the pause has stopped answers that could not go on with other weights"
        raise RequestError(f"{cause}; set `abort_all_requests`, or continue first", HTTPStatus.CONFLICT)


async def set_released_memory(transaction: AdminTransaction, released: frozenset[MemoryTag]) -> None:
    """Has the nodes release these kinds of device memory, and reacquire all others."""
    if changing := [each for each in transaction.present if each.status.released != released]:
        for role in ("decode", "prefill"):  # or a prefill node would turn away what waits in a decode node's queue
            await quiesce(transaction, [each for each in changing if each.role == role], aborts=False)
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
        if participant.status.released != released:
            participant.error = participant.error or participant.status.failure


def _is_untouched(participant: Participant) -> bool:
    report = participant.node.report
    return report is not None and not (report.sequences or report.pages.quarantined)


async def _await_quiet(transaction: AdminTransaction, participants: list[Participant]) -> None:
    await transaction.wait_until(participants, lambda each: each.status.is_quiet, "finished its requests")
