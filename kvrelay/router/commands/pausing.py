"""Stops and resumes a cluster's work, and its hold on device memory."""

from http import HTTPStatus

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.wishes import PauseMode, Tag
from kvrelay.router.commands.turns import Member, Turn

_WRITE_SECONDS = 5.0  # for cancelled hand-offs. A node that gave up its pool before their end would have to exit.


async def pause(turn: Turn, mode: PauseMode | None) -> None:
    """A `mode` of None ends the pause."""
    await turn.wish(pause=mode)
    if mode == "abort":
        turn.abort_all_requests()  # those that an earlier pause has stopped
    await turn.follow(turn.present)
    if mode == "abort":
        turn.abort_all_requests()
    if mode in ("abort", "retract"):
        await _await_quiet(turn, turn.present)


async def hold(turn: Turn, members: list[Member], aborts: bool) -> None:
    """New requests wait from now on, and those under way end."""
    await turn.claim(members, holds=True)
    if aborts:
        turn.abort_all_requests()
    await _await_quiet(turn, members)


def check_nothing_is_interrupted(members: list[Member]) -> None:
    if any(member.role == "decode" and member.standing.is_interrupted for member in members):
        cause = "the pause has stopped answers that could not go on with other weights"
        raise RequestError(f"{cause}; set `abort_all_requests`, or continue first", HTTPStatus.CONFLICT)


async def occupy(turn: Turn, released: frozenset[Tag]) -> None:
    """Has the nodes release these kinds of memory, and take all others back."""
    if changing := [member for member in turn.present if member.standing.released != released]:
        for role in ("decode", "prefill"):  # or a prefill node would turn away what waits in a decode node's queue
            await hold(turn, [member for member in changing if member.role == role], aborts=False)
        await turn.until(changing, _is_untouched, "seen the end of every write to or from its pool", _WRITE_SECONDS)
    if turn.has_failed:
        return
    if "kv_cache" in released - turn.wishes.released:
        # A pool is not free while a peer has it mapped. Any release ends all mappings.
        await turn.wish(released=released - {"kv_cache"} | {"cuda_graph"})
        await turn.follow(turn.present)
    await turn.wish(released=released)
    await turn.follow(turn.present)
    for member in turn.present:
        if member.standing.released != released:
            member.error = member.error or member.standing.failure


def _is_untouched(member: Member) -> bool:
    report = member.node.report
    return report is not None and not (report.sequences or report.pages.quarantined)


async def _await_quiet(turn: Turn, members: list[Member]) -> None:
    await turn.until(members, lambda member: member.standing.is_quiet, "finished its requests")
