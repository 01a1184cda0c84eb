"""Opens and closes sessions, gives a request the history that it continues, and keeps its turn."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sessions import MAX_TOKENS, MAX_TURNS, TOKEN, Id, Session, Turn
from kvrelay.router.requests.choice import Choice
from kvrelay.router.requests.copies import Copies


class SessionParams(Struct, frozen=True, forbid_unknown_fields=True):
    id: Id
    rid: str | None = None  # the turn that is continued; without one, there is no history
    offset: int | None = None  # cuts the history, as the end of a slice does; 0 does not
    replace: bool | None = None  # removes the other turns that continue that one
    drop_previous_output: bool | None = None


@dataclass(frozen=True, slots=True)
class Branch:
    """Where a request continues a session. It lasts as long as the request, so it holds no other turn's tokens."""

    params: SessionParams
    context: list[int]  # the history, which comes before the request's prompt
    opened: int  # as in `Session`
    names: frozenset[str]  # of the session's turns, the removed ones included
    tokens: int  # in the session, less those of the replaced turns
    replaced: frozenset[str]


class Sessions:
    def __init__(self, copies: Copies) -> None:
        self._copies = copies

    async def open(self, name: str | None, idle_seconds: float) -> str:
        opened = time.time_ns()
        if name:
            found = await self._copies.find(name)
            if found.session and not found.session.is_closed:
                raise RequestError(f"`session_id` {name!r} is already open")
            if not found.is_sure:
                raise _in_doubt(f"whether {name!r} is open")
            opened = max(opened, found.session.opened + 1 if found.session else 0)  # the routers' clocks may differ
        name = name or secrets.token_hex(16)
        await self._copies.store(name, Session(opened, idle_seconds), idle_seconds, [])
        return name

    async def close(self, name: str) -> None:
        found = await self._copies.find(name)
        if not (await self._copies.close(name, found.session) if found.session else found.is_sure):
            raise _in_doubt(f"whether {name!r} is closed everywhere")

    async def branch(self, params: SessionParams, rids: Sequence[str] = ()) -> Branch:
        """`rids` names the turns that the request will add."""
        found = await self._copies.find_again(params.id, params.rid, is_use=True)
        if (session := found.session) is None and not found.is_sure:
            raise _in_doubt(f"whether {params.id!r} is open")
        if session is None or session.is_closed:
            raise RequestError(
                f"`session_params.id` {params.id!r} is not open, has expired, or was lost with its nodes"
            )
        if params.rid is not None and params.rid not in session.turns:
            if not found.is_sure and params.rid not in session.removed:
                raise _in_doubt(f"whether the session has a turn {params.rid[:200]!r}")
            raise RequestError(f"`session_params.rid` {params.rid[:200]!r} is not a finished turn of the session")
        if not session.names.isdisjoint(rids):
            raise RequestError("`rid` must be new to the session: each name stands for one turn")
        history = [] if params.rid is None else session.history(params.rid, not params.drop_previous_output)
        replaced = frozenset(rid for rid, turn in session.turns.items() if params.replace and turn.parent == params.rid)
        tokens = session.merged(replace(session, removed=replaced)).tokens
        return Branch(params, history[: params.offset or None], session.opened, session.names, tokens, replaced)

    def keeper(self, branch: Branch, choices: list[Choice], rids: list[str]) -> Callable[[], Awaitable[None]]:
        """What stores the choices as turns once they have ended. Those that might not fit are refused now."""
        turns, kept = len(branch.names) + len(rids), len(branch.context)
        if turns > MAX_TURNS:
            raise RequestError(f"the session of `session_params` would have over {MAX_TURNS} turns")
        if len(branch.names.union(rids)) < turns:
            raise RequestError("`rid` must be new to the session: each name stands for one turn")
        if branch.tokens + sum(len(c.prompt) - kept + c.sampling.max_new_tokens for c in choices) > MAX_TOKENS:
            raise RequestError(f"the session of `session_params` could grow to over {MAX_TOKENS} tokens")
        return partial(self._keep, branch, dict(zip(rids, choices, strict=True)))

    async def _keep(self, branch: Branch, choices: dict[str, Choice]) -> None:
        """If the session has gone meanwhile, the answer is still right, and it is the next turn that is refused."""
        params, kept = branch.params, len(branch.context)
        found = await self._copies.find_again(params.id, params.rid)
        if (session := found.session) is None and not found.is_sure:
            raise _in_doubt(f"whether {params.id!r} is open")
        if session and session.opened == branch.opened and not session.is_closed:
            turns = {
                rid: Turn(params.rid, kept, _packed(c.prompt[kept:]), _packed(c.tokens)) for rid, c in choices.items()
            }
            grown = session.merged(replace(session, turns=turns, removed=branch.replaced))
            await self._copies.store(params.id, grown, session.idle_seconds, found.holders)


def _packed(tokens: list[int]) -> bytes:
    return np.array(tokens, TOKEN).tobytes()


def _in_doubt(what: str) -> RequestError:
    return RequestError(f"a decode node does not answer, so it is not known {what}", HTTPStatus.SERVICE_UNAVAILABLE)
