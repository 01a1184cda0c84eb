"""A decode node's stored responses: bounded in bytes and count, and expiring. The oldest make room for new ones."""

from collections import OrderedDict
from dataclasses import dataclass

from kvrelay.protocol.stored_responses import (
    MAX_RESPONSE_BYTES,
    MAX_STORE_SECONDS,
    GetResponse,
    PutResponses,
    ResponseReply,
    ResponseWrite,
)

MAX_RESPONSES = 2**15
MAX_BYTES = 2**28

_PART_BYTES = 192  # what a distinct part costs besides its content
_REFERENCE_BYTES = 64  # charged for each use of a part, which also bounds the work of evicting
_SWEEP_SECONDS = 10.0


@dataclass(slots=True)
class _SharedPart:
    data: bytes
    uses: int = 0


@dataclass(slots=True)
class _StoredResponse:
    parts: list[_SharedPart]  # none once it is deleted
    expires: float


class ResponseStore:
    """Equal parts are kept once, so each turn of a conversation costs little more than what it adds."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._responses: OrderedDict[str, _StoredResponse] = OrderedDict()  # the oldest first
        self._parts: dict[bytes, _SharedPart] = {}
        self._next_sweep = 0.0

    def __len__(self) -> int:
        return len(self._responses)

    def serve(self, rpc: PutResponses | GetResponse, now: float) -> ResponseReply:
        if isinstance(rpc, PutResponses):
            for write in rpc.writes:
                self._put(write, now)
            return ResponseReply(rpc.call)
        if not ((stored := self._responses.get(rpc.id)) and stored.expires > now):
            return ResponseReply(rpc.call)
        parts = [part.data for part in stored.parts[: rpc.count]]
        size = sum(map(len, parts))
        return ResponseReply(
            rpc.call,
            is_stored=bool(stored.parts),
            is_deleted=not stored.parts,
            seconds=min(stored.expires - now, MAX_STORE_SECONDS),
            size=size,
            parts=parts if size <= rpc.max_bytes else [],
        )

    def sweep(self, now: float) -> None:
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            for name in [name for name, stored in self._responses.items() if stored.expires <= now]:
                self._drop(name)

    def _put(self, put: ResponseWrite, now: float) -> None:
        """A write that arrives after the response's deletion changes nothing."""
        if put.parts and (put.id in self._responses or sum(map(len, put.parts)) > MAX_RESPONSE_BYTES):
            return
        self._drop(put.id)
        self._responses[put.id] = _StoredResponse([*map(self._share, put.parts)], now + put.seconds)
        while self.held_bytes > MAX_BYTES or len(self._responses) > MAX_RESPONSES:
            self._drop(next(iter(self._responses)))

    def _share(self, data: bytes) -> _SharedPart:
        if not (part := self._parts.get(data)):
            part = self._parts[data] = _SharedPart(data)
            self.held_bytes += len(data) + _PART_BYTES
        part.uses += 1
        self.held_bytes += _REFERENCE_BYTES
        return part

    def _drop(self, name: str) -> None:
        stored = self._responses.pop(name, None)
        for part in stored.parts if stored else ():
            part.uses -= 1
            self.held_bytes -= _REFERENCE_BYTES
            if not part.uses:
                del self._parts[part.data]
                self.held_bytes -= len(part.data) + _PART_BYTES
