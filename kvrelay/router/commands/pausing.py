"""Stops and resumes a cluster's work, and its hold on device memory."""

from http import HTTPStatus

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.wishes import PauseMode, Tag
from kvrelay.router.commands.turns import Member, Turn

_WRITE_SECONDS = 5.0  # For cancelled hand-offs to end. A node that released its KV pool before that would have to exit.


async def pause(turn: Turn, mode: PauseMode | None) -> None:
    """Pauses generation on every node. A `mode` of None resumes it."""
    await turn.wish(pause=mode)
    if mode == "abort":
        turn.abort_all_requests()  # those that an earlier pause has stopped
    await turn.follow(turn.present)
    if mode == "abort":
        turn.abort_all_requests()
    if mode in ("abort", "retract"):
        await _await_quiet(turn, turn.present)


async def hold(turn: Turn, participants: list[Member], aborts: bool) -> None:
    """Makes new requests wait on these nodes, and waits for the running ones to finish or be aborted."""
    await turn.claim(participants, holds=True)
    if aborts:
        turn.abort_all_requests()
    await _await_quiet(turn, participants)


def check_nothing_is_interrupted(participants: list[Member]) -> None:
    if any(participant.role == "decode" and participant.standing.is_interrupted for participant in participants):
        cause = "the pause has stopped answers that could not go on with other weights"
        raise RequestError(f"{cause}; set `abort_all_requests`, or continue first", HTTPStatus.CONFLICT)


async def occupy(turn: Turn, released: frozenset[Tag]) -> None:
    """Has the nodes release these kinds of device memory, and reacquire all others."""
    if changing := [participant for participant in turn.present if participant.standing.released != released]:
        for role in ("decode", "prefill"):  # or a prefill node would turn away what waits in a decode node's queue
            await hold(turn, [participant for participant in changing if participant.role == role], aborts=False)
        await turn.until(changing, _is_untouched, "seen the end of every write to or from its pool", _WRITE_SECONDS)
    if turn.has_failed:
        return
    if "kv_cache" in released - turn.wishes.released:
        # A pool is not free while a peer has it mapped. Any release ends all mappings.
        await turn.wish(released=released - {"kv_cache"} | {"cuda_graph"})
        await turn.follow(turn.present)
    await turn.wish(released=released)
    await turn.follow(turn.present)
    for participant in turn.present:
        if participant.standing.released != released:
            participant.error = participant.error or participant.standing.failure


def _is_untouched(participant: Member) -> bool:
    report = participant.node.report
    return report is not None and not (report.sequences or report.pages.quarantined)


async def _await_quiet(turn: Turn, participants: list[Member]) -> None:
    await turn.until(participants, lambda participant: participant.standing.is_quiet, "finished its requests")
