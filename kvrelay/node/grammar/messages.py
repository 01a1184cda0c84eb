"""The messages between a node and its grammar workers."""

from msgspec import Struct

from kvrelay.protocol.sampling_params import Grammar

MEMORY_GIB = 4  # of each worker


class GrammarError(Exception):
    """A grammar cannot be enforced. The message may quote it, so it is for the client and never for a log."""


class MatcherSpec(Struct, array_like=True):
    """What a worker needs to create a sequence's matcher."""

    grammar: Grammar
    stop_ids: list[int]
    drops_lenient_schemas: bool  # a tool that is not strict may then have any object as arguments


class MaskRequest(Struct, array_like=True):
    """Asks for the mask after more tokens. With a spec, the matcher under `key` is created first."""

    key: int
    spec: MatcherSpec | None
    tokens: list[int]
    draft: tuple[int, ...] = ()  # as in `ComputeMask`


class MaskBatch(Struct, array_like=True):
    """One message to a worker. Exceeding one of its time limits ends the worker."""

    requests: list[MaskRequest]
    forget: list[int]  # keys of matchers to drop
    compile_seconds: float  # of CPU time, to create one matcher
    mask_seconds: float  # to consume one order's tokens and compute its mask


class MaskReply(Struct, array_like=True):
    mask: bytes | None
    error: str = ""
    seconds: float = 0.0  # of CPU time
    draft_masks: tuple[bytes, ...] = ()
