"""Multi-turn sessions: opens and closes them, prepends a session's history to a request, and stores the new turn."""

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
from msgspec.structs import replace

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import MediaPiece
from kvrelay.protocol.sessions import (
    MAX_ID_CHARACTERS,
    MAX_SESSION_MEDIA_BYTES,
    MAX_TOKENS,
    MAX_TURNS,
    TOKEN,
    HistoryExcerpt,
    HistoryQuery,
    Session,
    SessionId,
    SessionTurn,
    bytes_of,
)
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.generation.session_replicas import SessionInDoubt, SessionLookup, SessionReplicas, in_doubt
from kvrelay.router.routing.roster import NodeView
from kvrelay.router.tenants.tenant import scoped

T = TypeVar("T")

RETRY_SECONDS = 8.0  # long enough for a dead node to leave the directory
MAX_CACHED_BYTES = 2**27
_CACHE_ENTRY_BYTES = 2048  # about what a cached history takes beside its tokens
_LONGEST_RID = 1024  # no turn's name is as long
_IDS_PER_MESSAGE = 4096
_MEDIA_REVISION = 2  # the first `OPTIONS_REVISION` whose nodes keep the media of a turn


class SessionParams(Struct, frozen=True, forbid_unknown_fields=True):
    id: SessionId
    rid: str | None = None  # the turn to continue; without one, there is no history
    offset: int | None = None  # truncates the history like the end of a slice; 0 keeps all of it
    replace: bool | None = None  # removes the other turns that continue that one
    drop_previous_output: bool | None = None


class SessionInfo(Struct, frozen=True):
    session_id: str
    idle_seconds: float  # since a turn began or ended
    timeout: float
    turns: int  # including removed turns
    tokens: int
    nodes: list[str]


@dataclass(frozen=True, slots=True)
class SessionBranch:
    """The point at which a request continues a session. Lives as long as the request, so holds no other turn."""

    params: SessionParams
    history: list[int]  # the tokens that come before the request's prompt
    media: list[MediaPiece]  # in those
    change: Session  # without the new turns
    digest: int  # of the turn that is continued
    tokens: int  # in the session, less those of the replaced turns
    media_bytes: int  # likewise
    holders: list[NodeView]  # nodes that can store the new turns without being sent the whole session


class _History(NamedTuple):
    rid: str | None = None
    digest: int = 0
    tokens: bytes = b""
    media: tuple[MediaPiece, ...] = ()

    @property
    def size(self) -> int:
        return len(self.tokens) + bytes_of(self.media) + _CACHE_ENTRY_BYTES


class _HistoryCache:
    """An LRU cache of the history last read from each session, so that nodes send only the tokens after it."""

    def __init__(self) -> None:
        self._histories, self._bytes = OrderedDict[str, _History](), 0

    def get(self, name: str) -> _History:
        return self._histories.get(name, _History())

    def put(self, name: str, history: _History) -> None:
        self.drop(name)
        self._histories[name] = history
        self._bytes += history.size
        while self._bytes > MAX_CACHED_BYTES:
            self.drop(next(iter(self._histories)))

    def drop(self, name: str) -> None:
        if history := self._histories.pop(name, None):
            self._bytes -= history.size


def scoped_session_id(name: str) -> str:
    """The id within the cluster of the session that the current client calls `name`."""
    if (excess := len(scoped(name)) - MAX_ID_CHARACTERS) > 0:
        raise RequestError(f"this tenant's session ids have at most {len(name) - excess} characters")
    return scoped(name)


class SessionManager:
    """`open` and `branch` take a client's own ids. The other methods take, and all errors show, the scoped ones."""

    def __init__(self, replicas: SessionReplicas) -> None:
        self._replicas, self._fencing, self._cache = replicas, replicas.fencing, _HistoryCache()

    async def open(self, name: str | None, idle_seconds: float) -> str:
        if name:
            await _retrying(partial(self._open_named, scoped_session_id(name), idle_seconds))
        else:
            name = secrets.token_hex(16)
            await self._replicas.create(scoped_session_id(name), Session(_new_generation(), idle_seconds))
        return name

    async def close(self, names: list[str]) -> int:
        """Closes sessions by id. Returns how many of them were open."""
        closed = set[str]()
        for start in range(0, len(names), _IDS_PER_MESSAGE):
            await _retrying(partial(self._close, names[start : start + _IDS_PER_MESSAGE], closed))
        return len(closed)

    async def close_all(self) -> int:
        """Returns how many sessions were open. A second round runs once the last silent node has lost its lease."""
        closed = set[str]()
        for _ in range(2):
            await _retrying(partial(self._close, None, closed))
        return len(closed)

    async def close_idle(self, idle_seconds: float) -> int:
        """Closes the sessions that have been idle for at least `idle_seconds`. Returns how many there were."""

        async def find_idle() -> list[str]:
            sessions, is_complete = await self.describe(idle_seconds)
            if not is_complete:
                raise in_doubt("which sessions are idle")
            return [session.session_id for session in sessions]

        return await self.close(await _retrying(find_idle))

    async def describe(self, idle_seconds: float = 0.0) -> tuple[list[SessionInfo], bool]:
        """The sessions idle for at least `idle_seconds`, sorted by id, and whether every node has answered."""
        replicas, is_complete = await self._replicas.list_all()
        sessions = []
        for name in sorted(replicas):
            latest = max(replicas[name].values(), key=lambda summary: summary.seconds)
            if (idle := max(0.0, latest.idle_seconds - latest.seconds)) >= idle_seconds:
                nodes = sorted(node.record.id for node in replicas[name])
                sessions.append(SessionInfo(name, idle, latest.idle_seconds, latest.names, latest.tokens, nodes))
        return sessions, is_complete

    async def branch(self, params: SessionParams, rids: list[str]) -> SessionBranch:
        """Reads the history that a request continues. `rids` names the turns that the request will add."""
        if len(rids) > MAX_TURNS:
            raise _too_many_turns()
        params = replace(params, id=scoped_session_id(params.id))
        cached, rid = self._cache.get(params.id), params.rid and params.rid[:_LONGEST_RID]
        query = HistoryQuery(rid, bool(params.replace), rids, (cached.rid, cached.digest))
        found = await _retrying(partial(self._find, params.id, query))
        if not found.holders:
            self._cache.drop(params.id)
            if not found.is_conclusive:
                raise in_doubt(f"whether {params.id!r} is open")
            raise RequestError(
                f"`session_params.id` {params.id!r} is not open, has expired, or was lost with its nodes"
            )
        excerpts, holders = await self._excerpts(params.id, query, found)
        excerpt, largest = excerpts[0], max(found.holders.values(), key=lambda summary: summary.names)
        if excerpt.digest is None:
            if not found.is_conclusive and not any(each.is_removed for each in excerpts):
                raise in_doubt(f"whether the session has a turn {str(rid)[:200]!r}")
            raise RequestError(f"`session_params.rid` {str(rid)[:200]!r} is not a finished turn of the session")
        if largest.names + len(rids) > MAX_TURNS:
            raise _too_many_turns()
        if len(set(rids)) < len(rids) or any(each.is_name_taken for each in excerpts):
            raise RequestError("`rid` must be new to the session: each name stands for one turn")

        packed = cached.tokens[: excerpt.cached_tokens * TOKEN.itemsize] + excerpt.rest
        media = [piece for piece in cached.media if piece.end <= excerpt.cached_tokens] + excerpt.media
        if rid is not None:
            self._cache.put(params.id, _History(rid, excerpt.digest, packed, tuple(media)))
        history = np.frombuffer(packed, TOKEN)
        if params.drop_previous_output:
            history = history[: len(history) - excerpt.output_tokens]
        history = history[: params.offset or None]
        if cut := next((piece for piece in media if piece.start < len(history) < piece.end), None):
            raise RequestError(f"`session_params.offset` cuts the media in tokens {cut.start} to {cut.end - 1}")
        replaced = frozenset[str]().union(*(each.replaced for each in excerpts))
        return SessionBranch(
            params,
            history=history.tolist(),
            media=[piece for piece in media if piece.end <= len(history)],
            change=Session(largest.opened, largest.idle_seconds, removed=replaced),
            digest=excerpt.digest,
            tokens=largest.tokens - excerpt.replaced_tokens,
            media_bytes=largest.media_bytes - excerpt.replaced_media_bytes,
            holders=holders,
        )

    def prepare_commit(
        self, branch: SessionBranch, choices: list[Choice], rids: list[str]
    ) -> Callable[[], Awaitable[None]]:
        """Returns a function that stores the finished choices as turns. Refuses now if they might not fit."""
        kept = len(branch.history)
        if branch.tokens + sum(len(c.prompt) - kept + c.sampling.max_new_tokens for c in choices) > MAX_TOKENS:
            raise RequestError(f"the session of `session_params` could grow to over {MAX_TOKENS} tokens")
        media = {
            rid: choice.sequence_options.media[len(branch.media) :] if choice.sequence_options else []
            for rid, choice in zip(rids, choices, strict=True)
        }
        if added := sum(map(bytes_of, media.values())):
            if branch.media_bytes + added > MAX_SESSION_MEDIA_BYTES:
                limit = f"{MAX_SESSION_MEDIA_BYTES >> 20} MiB"
                raise RequestError(f"the session of `session_params` would have over {limit} of decoded media")
            if not all(node.applies(_MEDIA_REVISION) for node in branch.holders):
                raise RequestError("the session of `session_params` is on a node whose release cannot keep media")
        return partial(self._commit, branch, dict(zip(rids, choices, strict=True)), media)

    async def _commit(
        self, branch: SessionBranch, choices: dict[str, Choice], media: dict[str, list[MediaPiece]]
    ) -> None:
        """Stores the turns. If the session has gone meanwhile, this response stands and the next turn is refused."""
        params, kept, change = branch.params, len(branch.history), branch.change
        turns = {
            rid: SessionTurn(params.rid, kept, _packed(c.prompt[kept:]), _packed(c.tokens), tuple(media[rid]))
            for rid, c in choices.items()
        }
        change = Session(change.opened, change.idle_seconds, turns=turns, removed=change.removed)
        await _retrying(partial(self._replicas.add, params.id, change, (params.rid, branch.digest), branch.holders))

    async def _open_named(self, name: str, idle_seconds: float) -> None:
        """Writes replicas before tombstones, so that of two routers opening one id at once, one sees the other."""
        found = await self._replicas.find(name)
        if found.holders:
            raise RequestError(f"`session_id` {name!r} is already open")
        closed = [(node, name, answer.summary.opened) for node, answer in found.answers.items() if answer.summary]
        if not (found.is_conclusive and await self._fencing.drop(closed)):
            raise in_doubt(f"whether {name!r} is open")
        opened, is_claimed = _new_generation(), False
        try:
            await self._replicas.create(name, Session(opened, idle_seconds))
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

    async def _find(self, name: str, query: HistoryQuery) -> SessionLookup:
        """Raises `SessionInDoubt`, for a retry, if there are only replicas in doubt: they are soon kept or dropped."""
        found = await self._replicas.find_for_turn(name, query)
        if not found.holders and not found.is_conclusive and any(answer.summary for answer in found.answers.values()):
            raise in_doubt(f"whether {name!r} is open")
        return found

    async def _excerpts(
        self, name: str, query: HistoryQuery, found: SessionLookup
    ) -> tuple[list[HistoryExcerpt], list[NodeView]]:
        """The holders' excerpts and those holders, if all agree on the turn; else the merged replicas' excerpt."""
        nodes = found.current if found.has_turn(found.current) else list(found.holders)
        excerpts = [excerpt for node in nodes if (excerpt := found.answers[node].excerpt)]
        if len(excerpts) == len(nodes) and len({excerpt.digest for excerpt in excerpts}) == 1:
            return excerpts, nodes
        return [(await self._replicas.read_merged(name, found)).excerpt(query)], []


async def _retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Retries on `SessionInDoubt`. The deadline runs from the first failure, as a frozen node can stall an attempt."""
    deadline = None
    while True:
        try:
            return await attempt()
        except SessionInDoubt:
            now = asyncio.get_running_loop().time()
            if now >= (deadline := deadline or now + RETRY_SECONDS):
                raise
        await asyncio.sleep(0.1 + secrets.randbelow(200) / 1000)  # jitter separates two routers that open one id


def _new_generation() -> int:
    return time.time_ns() + secrets.randbits(24)  # so that none repeats, whatever the routers' clocks show


def _packed(tokens: list[int]) -> bytes:
    return np.array(tokens, TOKEN).tobytes()


def _too_many_turns() -> RequestError:
    return RequestError(f"the session of `session_params` would have over {MAX_TURNS} turns")
