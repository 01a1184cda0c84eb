"""What an operator has every rank of a node do, between two steps."""

from typing import Literal

from msgspec import Struct


class _Tagged(Struct, frozen=True, tag=True, array_like=True):
    pass


class RecordExperts(_Tagged, frozen=True):
    """Count the tokens that go to each expert."""

    action: Literal["start", "stop", "dump"]


Deed = RecordExperts


class Command(_Tagged, frozen=True):
    """Answered by `Done`."""

    call: int
    deed: Deed


class Done(_Tagged, frozen=True):
    call: int
    error: str | None  # on any rank
    result: bytes = b""  # the first rank's
