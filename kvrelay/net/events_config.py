"""`--kv-events-config`: a stream of KV events for consumers outside the cluster, described in SGLang's keys."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.net.ports import resolve
from kvrelay.protocol.addresses import is_loopback, url
from kvrelay.protocol.errors import StartupError

_FLAG = "--kv-events-config"
_TCP = re.compile(r"tcp://(?:\[(?P<ipv6>.+)\]|(?P<host>.+)):(?P<port>\d{1,5})", re.ASCII)

_Size = Annotated[int, Meta(ge=1, le=10**8)]


class KvEventsConfig(Struct, frozen=True, forbid_unknown_fields=True):
    publisher: Literal["null", "zmq"] = "null"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: _Size = 10_000
    hwm: _Size = 100_000
    max_queue_size: _Size = 100_000
    bind: bool | None = None
    format: Literal["default"] = "default"
    insecure: bool = False  # kvrelay's own key: token ids may leave the host unencrypted

    @classmethod
    def parse(cls, text: str | None) -> "KvEventsConfig":
        try:
            fields = msgspec.json.decode(text or "{}", type=dict[str, object])
            given = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in fields.items()}
            return msgspec.convert({name: value for name, value in given.items() if value is not None}, cls)
        except ValueError as error:
            raise StartupError(f"{_FLAG}: {error}") from error

    def resolved(self, host: str) -> "KvEventsConfig":
        """The config with numeric addresses, for a node that listens on `host`, for which `*` stands."""
        if self.publisher == "null":
            return self
        binds = self.bind
        if binds is None:
            binds = self.endpoint.startswith(("ipc://", "tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:"))
        endpoint = self._resolve_endpoint("endpoint", self.endpoint, host)
        replay = self.replay_endpoint and self._resolve_endpoint("replay_endpoint", self.replay_endpoint, host)
        return msgspec.structs.replace(self, endpoint=endpoint, replay_endpoint=replay, bind=binds)

    def for_nodes(self, count: int) -> list[str]:
        """The flag for each node of one host. Node `n` adds `n` to the ports, as SGLang's data-parallel ranks do."""
        pairs = [
            (_offset_endpoint(self.endpoint, n), _offset_endpoint(self.replay_endpoint or "", n)) for n in range(count)
        ]
        if self.publisher != "null" and {first for first, _ in pairs} & {second for _, second in pairs}:
            raise StartupError(
                f"{_FLAG}: each node takes the next port, so set `replay_endpoint` {count} or more apart"
            )
        configs = (
            msgspec.structs.replace(self, endpoint=first, replay_endpoint=second or None) for first, second in pairs
        )
        return [msgspec.json.encode(config).decode() for config in configs]

    def _resolve_endpoint(self, key: str, endpoint: str, own_host: str) -> str:
        if endpoint.startswith("ipc://"):
            return endpoint
        if not (parts := _TCP.fullmatch(endpoint)) or not 0 < int(parts["port"]) < 2**16:
            raise StartupError(f"{_FLAG}: `{key}` is tcp://HOST:PORT or ipc://PATH, not {endpoint!r}")
        host = resolve(own_host if parts["host"] == "*" else parts["ipv6"] or parts["host"])
        if not (is_loopback(host) or self.insecure):
            risk = f"`{key}` is on {host}, and events hold users' token ids, in the clear"
            raise StartupError(f'{_FLAG}: {risk}; use loopback or ipc://, or add "insecure": true')
        return url("tcp", host, parts["port"])


def _offset_endpoint(endpoint: str, by: int) -> str:
    if parts := _TCP.fullmatch(endpoint):
        return f"{endpoint.rpartition(':')[0]}:{int(parts['port']) + by}"
    return f"{endpoint}.{by}" if endpoint and by else endpoint
