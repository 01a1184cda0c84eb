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


class PutResponse(Struct, frozen=True, array_like=True, tag="PutResponse"):
    """Keep a response for `seconds`. Without parts: drop it, and remember for as long that it was deleted."""

    call: int
    id: _Id
    seconds: Annotated[float, Meta(ge=0, le=MAX_STORE_SECONDS)]
    parts: Annotated[list[bytes], Meta(max_length=MAX_PARTS)]


class GetResponse(Struct, frozen=True, array_like=True, tag="GetResponse"):
    """Send a response's first `count` parts."""

    call: int
    id: _Id
    count: Annotated[int, Meta(ge=1, le=MAX_PARTS)]


class ResponseReply(Struct, frozen=True, array_like=True, tag="ResponseReply"):
    """What a node knows of a response, after either RPC."""

    call: int
    is_stored: bool = False
    is_deleted: bool = False
    seconds: Annotated[float, Meta(ge=0, le=MAX_STORE_SECONDS)] = 0.0  # until it expires
    parts: list[bytes] = []
