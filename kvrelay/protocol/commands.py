"""What an operator has every rank of a node do, between two steps."""

from typing import Literal

from msgspec import Struct


class _Tagged(Struct, frozen=True, tag=True, array_like=True):
    pass


class RecordExperts(_Tagged, frozen=True):
    """Count the tokens that go to each expert."""

    action: Literal["start", "stop", "dump"]


class CheckAdapter(_Tagged, frozen=True):
    """Read an adapter, and see that it could be loaded. The result is its digest."""

    path: str
    is_local: bool  # the operator is on this host, and so may name any folder unless there is a `--lora-root`


class LoadAdapter(_Tagged, frozen=True):
    """Only from the node's own step loop, which knows the slots."""

    path: str
    digest: str
    slot: int


Deed = RecordExperts | CheckAdapter | LoadAdapter


class Command(_Tagged, frozen=True):
    """Answered by `Done`."""

    call: int
    deed: Deed


class Done(_Tagged, frozen=True):
    call: int
    error: str | None  # on any rank
    result: bytes = b""  # the first rank's
