"""The messages between routers and decode nodes that are not about one sequence."""

from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.protocol.sessions import MAX_IDLE_SECONDS, Id, Session

SecondsLeft = Annotated[float, Meta(ge=0, le=MAX_IDLE_SECONDS)]


class _Errand(Struct, frozen=True, tag=True, array_like=True):
    pass


class Recall(_Errand, frozen=True):
    """Abort a client's request, or with None all of them. A node passes it on to the routers of its sequences."""

    rid: str | None


class Share(_Errand, frozen=True):
    """Merge this copy of a session, if there is one, into the node's. Answered by `Shared`."""

    call: int
    id: Id
    session: Session | None = None
    seconds: SecondsLeft = 0.0  # for which it is kept at least
    is_use: bool = False  # the session's idle time starts again


class Shared(_Errand, frozen=True):
    """The node's copy. If there was no room for more, it is as it was."""

    call: int
    session: Session | None
    seconds: SecondsLeft
    is_full: bool = False  # there was no room for the last change, be it this call's or an earlier one's


class Census(_Errand, frozen=True):
    """Answered by `Held`."""

    call: int


class Held(_Errand, frozen=True):
    """The open sessions that the node has a copy of."""

    call: int
    opened: dict[Id, int]  # as in `Session`


Errand = Recall | Share | Shared | Census | Held
