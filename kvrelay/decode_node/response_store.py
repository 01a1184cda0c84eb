"""A decode node's stored responses: bounded in bytes and count, and expiring.

The oldest responses of the tenant that has most make room for new ones.
"""

from collections import OrderedDict, defaultdict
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
    tenant: str


class _TenantResponses:
    """One tenant's responses. Equal parts are kept once, so a conversation's turn costs little more than it adds."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self.ids = OrderedDict[str, None]()  # the oldest first
        self._parts: dict[bytes, _SharedPart] = {}

    def add(self, name: str, parts: list[bytes]) -> list[_SharedPart]:
        self.ids[name] = None
        return [*map(self._share, parts)]

    def remove(self, name: str, parts: list[_SharedPart]) -> None:
        del self.ids[name]
        for part in parts:
            part.uses -= 1
            self.held_bytes -= _REFERENCE_BYTES
            if not part.uses:
                del self._parts[part.data]
                self.held_bytes -= len(part.data) + _PART_BYTES

    def _share(self, data: bytes) -> _SharedPart:
        if not (part := self._parts.get(data)):
            part = self._parts[data] = _SharedPart(data)
            self.held_bytes += len(data) + _PART_BYTES
        part.uses += 1
        self.held_bytes += _REFERENCE_BYTES
        return part


class ResponseStore:
    def __init__(self) -> None:
        self.held_bytes = 0
        self._responses: dict[str, _StoredResponse] = {}
        self._tenants = defaultdict[str, _TenantResponses](_TenantResponses)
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
        own = self._tenants[put.tenant]
        self.held_bytes -= own.held_bytes
        self._responses[put.id] = _StoredResponse(own.add(put.id, put.parts), now + put.seconds, put.tenant)
        self.held_bytes += own.held_bytes
        while self.held_bytes > MAX_BYTES:
            self._drop_oldest(max(self._tenants.values(), key=lambda tenant: tenant.held_bytes))
        while len(self._responses) > MAX_RESPONSES:
            self._drop_oldest(max(self._tenants.values(), key=lambda tenant: len(tenant.ids)))

    def _drop_oldest(self, tenant: _TenantResponses) -> None:
        self._drop(next(iter(tenant.ids)))

    def _drop(self, name: str) -> None:
        if stored := self._responses.pop(name, None):
            own = self._tenants[stored.tenant]
            self.held_bytes -= own.held_bytes
            own.remove(name, stored.parts)
            self.held_bytes += own.held_bytes
            if not own.ids:
                del self._tenants[stored.tenant]
