"""The commands that look into a running node, or adjust it. None of them outlasts a restart."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Activity = Literal["CPU", "GPU", "MEM", "CUDA_PROFILER"]
Natural = Annotated[int, Meta(ge=0)]
Steps = Annotated[int, Meta(ge=1, le=10_000)]
Sleep = Annotated[float, Meta(ge=0, le=20)]  # seconds, which the watchdog must allow

TRACE_PIECE_BYTES = 16 * 2**20


class _Tagged(Struct, frozen=True, array_like=True):
    pass


class PrepareProfile(_Tagged, frozen=True, tag="PrepareProfile"):
    """Import what the profiler needs, which would stall the steps for seconds."""


class StartProfile(_Tagged, frozen=True, tag="StartProfile"):
    name: Annotated[str, Meta(pattern=r"^[\w-]{1,64}\Z")]  # the prefix of its files
    node: str
    folder: str | None
    is_local: bool  # the operator is on this host
    skipped_steps: Natural
    steps: Steps
    activities: frozenset[Activity] | None  # None means CPU, and GPU if the node has one
    with_stack: bool
    record_shapes: bool
    by_stage: bool
    merges: bool


class StopProfile(_Tagged, frozen=True, tag="StopProfile"):
    """The result is a `ProfileResult`."""


class Profiled(Struct, frozen=True):
    files: list[str]  # of all ranks
    share: int | None  # the size in bytes of this node's share of a merged trace, if one is wanted


class ReadShare(_Tagged, frozen=True, tag="ReadShare"):
    """Read the next piece of this node's share of a merged trace."""

    offset: Natural


class AddToMerged(_Tagged, frozen=True, tag="AddToMerged"):
    """Append a piece of some node's share to the merged trace. None ends the trace, and the result is then its path."""

    data: bytes | None


class SlowDown(_Tagged, frozen=True, tag="SlowDown"):
    seconds: Sleep


class FreezeGc(_Tagged, frozen=True, tag="FreezeGc"):
    pass


class Adjustments(Struct, frozen=True, forbid_unknown_fields=True):
    """Flags that can change while a node runs."""

    step_tokens: Annotated[int, Meta(ge=1)] | None = None
    reserved_decode_tokens: Natural | None = None
    draft_tokens: Annotated[int, Meta(ge=1)] | None = None
    draft_batch: Natural | None = None


class Adjust(_Tagged, frozen=True, tag="Adjust"):
    flags: Adjustments
    is_trial: bool  # a dry run: validate the flags and change nothing


class Call(_Tagged, frozen=True, tag="Call"):
    """Call a registered plug-in method on every rank. The result is a JSON list, by rank."""

    method: str
    arguments: bytes  # a JSON object
    is_local: bool
    weights: str | None  # the digest of the node's weights


OfProfiles = StopProfile | ReadShare | AddToMerged
Tuning = PrepareProfile | StartProfile | OfProfiles | SlowDown | FreezeGc | Adjust | Call
