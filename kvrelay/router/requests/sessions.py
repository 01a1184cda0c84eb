"""Opens and closes sessions, gives a request the history that it continues, and keeps its turn."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sessions import MAX_TOKENS, MAX_TURNS, TOKEN, Excerpt, Id, Query, Session, Turn
from kvrelay.router.requests.choice import Choice
from kvrelay.router.requests.copies import Copies, Found, InDoubt, in_doubt
from kvrelay.router.routing.roster import NodeView

T = TypeVar("T")

RETRY_SECONDS = 8.0  # long enough for a dead node to leave the directory
MAX_CACHED_BYTES = 2**25
_CACHE_ENTRY_BYTES = 2048  # about what a cached history takes beside its tokens
_LONGEST_RID = 1024  # no turn's name is as long
_IDS_A_MESSAGE = 4096


class SessionParams(Struct, frozen=True, forbid_unknown_fields=True):
    id: Id
    rid: str | None = None  # the turn that is continued; without one, there is no history
    offset: int | None = None  # cuts the history, as the end of a slice does; 0 does not
    replace: bool | None = None  # removes the other turns that continue that one
    drop_previous_output: bool | None = None


class SessionInfo(Struct, frozen=True):
    session_id: str
    idle_seconds: float  # since a turn began or ended
    timeout: float
    turns: int  # the removed ones included
    tokens: int
    nodes: list[str]


@dataclass(frozen=True, slots=True)
class Branch:
    """Where a request continues a session. It lasts as long as the request, so it holds no other turn's tokens."""

    params: SessionParams
    context: list[int]  # the history, which comes before the request's prompt
    change: Session  # without the new turns
    digest: int  # of the turn that is continued
    tokens: int  # in the session, less those of the replaced turns
    holders: list[NodeView]  # that can take the new turns without the rest of the session


class _History(NamedTuple):
    rid: str | None = None
    digest: int = 0
    tokens: bytes = b""


class _HistoryCache:
    """The history that this router last read of each session, so that nodes send only what comes after it."""

    def __init__(self) -> None:
        self._histories, self._bytes = OrderedDict[str, _History](), 0

    def get(self, name: str) -> _History:
        return self._histories.get(name, _History())

    def put(self, name: str, history: _History) -> None:
        self.drop(name)
        self._histories[name] = history
        self._bytes += len(history.tokens) + _CACHE_ENTRY_BYTES
        while self._bytes > MAX_CACHED_BYTES:
            self.drop(next(iter(self._histories)))

    def drop(self, name: str) -> None:
        if history := self._histories.pop(name, None):
            self._bytes -= len(history.tokens) + _CACHE_ENTRY_BYTES


class Sessions:
    def __init__(self, copies: Copies) -> None:
        self._copies, self._fencing, self._cache = copies, copies.fencing, _HistoryCache()

    async def open(self, name: str | None, idle_seconds: float) -> str:
        if name:
            await _retrying(partial(self._open_named, name, idle_seconds))
        else:
            await self._copies.create(name := secrets.token_hex(16), Session(_new_generation(), idle_seconds))
        return name

    async def close(self, names: list[str]) -> int:
        """Returns how many of them were open."""
        closed = set[str]()
        for start in range(0, len(names), _IDS_A_MESSAGE):
            await _retrying(partial(self._close, names[start : start + _IDS_A_MESSAGE], closed))
        return len(closed)

    async def close_all(self) -> int:
        """Returns how many were open. The second round dates from after the last silent node has lost its lease."""
        closed = set[str]()
        for _ in range(2):
            await _retrying(partial(self._close, None, closed))
        return len(closed)

    async def close_idle(self, idle_seconds: float) -> int:
        """Returns how many had been idle for at least so long."""

        async def find_idle() -> list[str]:
            sessions, is_complete = await self.describe(idle_seconds)
            if not is_complete:
                raise in_doubt("which sessions are idle")
            return [session.session_id for session in sessions]

        return await self.close(await _retrying(find_idle))

    async def describe(self, idle_seconds: float = 0.0) -> tuple[list[SessionInfo], bool]:
        """The sessions that have been idle for at least so long, by id; and whether every node has answered."""
        copies, is_complete = await self._copies.survey()
        sessions = []
        for name in sorted(copies):
            latest = max(copies[name].values(), key=lambda summary: summary.seconds)
            if (idle := max(0.0, latest.idle_seconds - latest.seconds)) >= idle_seconds:
                nodes = sorted(node.record.id for node in copies[name])
                sessions.append(SessionInfo(name, idle, latest.idle_seconds, latest.names, latest.tokens, nodes))
        return sessions, is_complete

    async def branch(self, params: SessionParams, rids: list[str]) -> Branch:
        """`rids` names the turns that the request will add."""
        if len(rids) > MAX_TURNS:
            raise _too_many_turns()
        cached, rid = self._cache.get(params.id), params.rid and params.rid[:_LONGEST_RID]
        query = Query(rid, bool(params.replace), rids, (cached.rid, cached.digest))
        found = await _retrying(partial(self._find, params.id, query))
        if not found.holders:
            self._cache.drop(params.id)
            if not found.is_sure:
                raise in_doubt(f"whether {params.id!r} is open")
            raise RequestError(
                f"`session_params.id` {params.id!r} is not open, has expired, or was lost with its nodes"
            )
        excerpts, holders = await self._excerpts(params.id, query, found)
        excerpt, largest = excerpts[0], max(found.holders.values(), key=lambda summary: summary.names)
        if excerpt.digest is None:
            if not found.is_sure and not any(each.is_removed for each in excerpts):
                raise in_doubt(f"whether the session has a turn {str(rid)[:200]!r}")
            raise RequestError(f"`session_params.rid` {str(rid)[:200]!r} is not a finished turn of the session")
        if largest.names + len(rids) > MAX_TURNS:
            raise _too_many_turns()
        if len(set(rids)) < len(rids) or any(each.is_name_taken for each in excerpts):
            raise RequestError("`rid` must be new to the session: each name stands for one turn")

        packed = cached.tokens[: excerpt.cached_tokens * TOKEN.itemsize] + excerpt.rest
        if rid is not None:
            self._cache.put(params.id, _History(rid, excerpt.digest, packed))
        history = np.frombuffer(packed, TOKEN)
        if params.drop_previous_output:
            history = history[: len(history) - excerpt.output_tokens]
        replaced = frozenset[str]().union(*(each.replaced for each in excerpts))
        return Branch(
            params,
            context=history[: params.offset or None].tolist(),
            change=Session(largest.opened, largest.idle_seconds, removed=replaced),
            digest=excerpt.digest,
            tokens=largest.tokens - excerpt.replaced_tokens,
            holders=holders,
        )

    def keeper(self, branch: Branch, choices: list[Choice], rids: list[str]) -> Callable[[], Awaitable[None]]:
        """What stores the choices as turns once they have ended. Those that might not fit are refused now."""
        kept = len(branch.context)
        if branch.tokens + sum(len(c.prompt) - kept + c.sampling.max_new_tokens for c in choices) > MAX_TOKENS:
            raise RequestError(f"the session of `session_params` could grow to over {MAX_TOKENS} tokens")
        return partial(self._keep, branch, dict(zip(rids, choices, strict=True)))

    async def _keep(self, branch: Branch, choices: dict[str, Choice]) -> None:
        """If the session has gone meanwhile, the answer is still right, and it is the next turn that is refused."""
        params, kept, change = branch.params, len(branch.context), branch.change
        turns = {rid: Turn(params.rid, kept, _packed(c.prompt[kept:]), _packed(c.tokens)) for rid, c in choices.items()}
        change = Session(change.opened, change.idle_seconds, turns=turns, removed=change.removed)
        await _retrying(partial(self._copies.add, params.id, change, (params.rid, branch.digest), branch.holders))

    async def _open_named(self, name: str, idle_seconds: float) -> None:
        """The copies come before the tombstones, so of two routers that open an id at once, one sees the other's."""
        found = await self._copies.find(name)
        if found.holders:
            raise RequestError(f"`session_id` {name!r} is already open")
        closed = [(node, name, answer.summary.opened) for node, answer in found.answers.items() if answer.summary]
        if not (found.is_sure and await self._fencing.drop(closed)):
            raise in_doubt(f"whether {name!r} is open")
        opened, is_claimed = _new_generation(), False
        try:
            await self._copies.create(name, Session(opened, idle_seconds))
            is_claimed = await self._fencing.claim(name, opened, {n: each.clock for n, each in found.answers.items()})
        finally:
            if not is_claimed:
                await self._fencing.drop((node, name, opened) for node in found.answers)
        if not is_claimed:
            raise in_doubt(f"whether {name!r} is open")

    async def _close(self, names: list[str] | None, closed: set[str]) -> None:
        if not await self._fencing.close(names, closed):
            what = repr(names[0]) if names and len(names) == 1 else "each session"
            raise in_doubt(f"whether {what} is closed everywhere")
        for name in closed:
            self._cache.drop(name)

    async def _find(self, name: str, query: Query) -> Found:
        """A copy in doubt is soon revalidated or dropped, which is worth waiting for."""
        found = await self._copies.find_again(name, query)
        if not found.holders and not found.is_sure and any(answer.summary for answer in found.answers.values()):
            raise in_doubt(f"whether {name!r} is open")
        return found

    async def _excerpts(self, name: str, query: Query, found: Found) -> tuple[list[Excerpt], list[NodeView]]:
        """The holders' answers, and those holders, if they agree about the turn. Otherwise their copies are merged."""
        nodes = found.current if found.has_turn(found.current) else list(found.holders)
        excerpts = [excerpt for node in nodes if (excerpt := found.answers[node].excerpt)]
        if len(excerpts) == len(nodes) and len({excerpt.digest for excerpt in excerpts}) == 1:
            return excerpts, nodes
        return [(await self._copies.read_whole(name, found)).excerpt(query)], []


async def _retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """The time counts from the first failure, as one attempt may wait long for a node that is frozen."""
    deadline = None
    while True:
        try:
            return await attempt()
        except InDoubt:
            now = asyncio.get_running_loop().time()
            if now >= (deadline := deadline or now + RETRY_SECONDS):
                raise
        await asyncio.sleep(0.1 + secrets.randbelow(200) / 1000)  # two routers that open one id must not stay in step


def _new_generation() -> int:
    return time.time_ns() + secrets.randbits(24)  # so that none repeats, whatever the routers' clocks show


def _packed(tokens: list[int]) -> bytes:
    return np.array(tokens, TOKEN).tobytes()


def _too_many_turns() -> RequestError:
    return RequestError(f"the session of `session_params` would have over {MAX_TURNS} turns")
