"""The messages between a node and its grammar workers."""

from msgspec import Struct

from kvrelay.protocol.extras import Grammar

MEMORY_GIB = 4  # of each worker


class GrammarError(Exception):
    """A grammar cannot be enforced. The message may quote it, so it is for the client and never for a log."""


class Start(Struct, array_like=True):
    """What a worker needs to create a sequence's matcher."""

    grammar: Grammar
    stop_ids: list[int]
    drops_lax_schemas: bool  # the arguments of a tool that is not strict may then be any object


class Order(Struct, array_like=True):
    key: int
    start: Start | None
    tokens: list[int]


class Orders(Struct, array_like=True):
    """A worker answers as many of the first orders as fit in a time slice. To exceed a time limit ends it."""

    orders: list[Order]
    forget: list[int]  # keys
    start_seconds: float  # of CPU time, to create one matcher
    mask_seconds: float  # to consume one order's tokens and compute its mask


class Answer(Struct, array_like=True):
    mask: bytes | None
    error: str = ""
    seconds: float = 0.0  # of CPU time
