"""A client's session: a tree of turns, of which several nodes hold copies.

A turn never changes and its name is never used again, so a copy can lack a turn but cannot have a wrong one. Copies
merge in any order to the same result, so routers need not agree on who writes.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvrelay.protocol.extras import Count

MAX_TURNS = 1024  # over a session's life, the removed ones included
MAX_TOKENS = 2**20  # in its turns together
MAX_IDLE_SECONDS = 24 * 3600
TOKEN = np.dtype("<i4")

Id = Annotated[str, Meta(min_length=1, max_length=256)]
Idle = Annotated[float, Meta(gt=0, le=MAX_IDLE_SECONDS)]


class Turn(Struct, frozen=True, array_like=True):
    parent: str | None
    kept: Count  # tokens of the parent's history, which come before these
    prompt: bytes  # of `TOKEN`
    output: bytes

    def __post_init__(self) -> None:
        if len(self.prompt) % TOKEN.itemsize or len(self.output) % TOKEN.itemsize:
            raise ValueError("a turn holds a part of a token")


class Session(Struct, frozen=True, array_like=True):
    opened: Annotated[int, Meta(ge=0, le=2**62)]  # Unix nanoseconds; of two sessions with one id, the later counts
    idle_seconds: Idle
    is_closed: bool = False
    turns: dict[str, Turn] = {}  # by rid; a parent comes before its children
    removed: frozenset[str] = frozenset()

    @property
    def tokens(self) -> int:
        return sum(len(turn.prompt) + len(turn.output) for turn in self.turns.values()) // TOKEN.itemsize

    @property
    def names(self) -> frozenset[str]:
        return self.removed.union(self.turns)

    def closed(self) -> "Session":
        return Session(self.opened, self.idle_seconds, is_closed=True)

    def merged(self, other: "Session") -> "Session":
        """A turn goes with its parent, and so do two different turns that have raced for one name."""
        if self.opened != other.opened:
            later = max(self, other, key=lambda session: session.opened)
            return later.merged(later)
        if self.is_closed or other.is_closed:
            return self.closed()
        removed, turns = self.removed | other.removed, dict[str, Turn]()
        for rid, turn in (self.turns | other.turns).items():
            if (
                rid not in removed
                and self.turns.get(rid, turn) == turn
                and (turn.parent is None or turn.parent in turns)
            ):
                turns[rid] = turn
        return replace(self, turns=turns, removed=(self.names | other.names).difference(turns))

    def history(self, rid: str, with_output: bool) -> list[int]:
        """The tokens up to the end of that turn's output, or of its prompt."""
        line = [self.turns[rid]]
        while (parent := line[-1].parent) is not None:
            line.append(self.turns[parent])
        tokens = bytearray()
        for turn in reversed(line):
            tokens[turn.kept * TOKEN.itemsize :] = turn.prompt + turn.output
        end = len(tokens) - (0 if with_output else len(line[0].output))
        history: list[int] = np.frombuffer(tokens[:end], TOKEN).tolist()
        return history
