"""The messages between a node and its grammar workers."""

from msgspec import Struct

from kvrelay.protocol.extras import Grammar


class GrammarError(Exception):
    """A grammar cannot be enforced. The message may quote it, so it is for the client and never for a log."""


class Start(Struct, array_like=True):
    """What a worker needs to create a sequence's matcher."""

    grammar: Grammar
    stop_ids: list[int]


class Order(Struct, array_like=True):
    key: int
    start: Start | None
    tokens: list[int]


class Orders(Struct, array_like=True):
    orders: list[Order]
    forget: list[int]  # keys


class Answer(Struct, array_like=True):
    mask: bytes | None
    error: str = ""
