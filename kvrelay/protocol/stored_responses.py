"""The RPCs by which routers keep the responses of the Responses API on decode nodes.

To a node, a response is a list of opaque parts that never changes. A node of an earlier release would take these
messages for lost ones, so they go only to a node whose report has `stores_responses`.
"""

from typing import Annotated

from msgspec import Meta, Struct

MAX_RESPONSE_BYTES = 2**25  # of one response's parts together
MAX_PARTS = 2**14
MAX_STORE_SECONDS = 30 * 86_400

_Id = Annotated[str, Meta(max_length=128)]
_Seconds = Annotated[float, Meta(ge=0, le=MAX_STORE_SECONDS)]


class ResponseWrite(Struct, frozen=True, array_like=True):
    """Keep a response for `seconds`. Without parts: drop it, and remember for as long that it was deleted."""

    id: _Id
    seconds: _Seconds
    parts: Annotated[list[bytes], Meta(max_length=MAX_PARTS)]
    tenant: _Id = ""


class PutResponses(Struct, frozen=True, array_like=True, tag="PutResponses"):
    """Apply these writes. The reply says only that they have arrived."""

    call: int
    writes: list[ResponseWrite]


class GetResponse(Struct, frozen=True, array_like=True, tag="GetResponse"):
    """Send a response's first `count` parts, or only their size if that is over `max_bytes`."""

    call: int
    id: _Id
    count: Annotated[int, Meta(ge=1, le=MAX_PARTS)]
    max_bytes: int


class ResponseReply(Struct, frozen=True, array_like=True, tag="ResponseReply"):
    """The reply to either RPC, with what a node knows of the response that it was asked for."""

    call: int
    is_stored: bool = False
    is_deleted: bool = False
    seconds: _Seconds = 0.0  # until it expires
    size: int = 0  # of the parts that were asked for
    parts: list[bytes] = []
