"""The `mooncake` backend: Mooncake's transfer engine, peer to peer, over RDMA or TCP."""

import importlib
import os
import threading
from typing import Any

import torch

from kvrelay.net.ports import MOONCAKE_TRANSPORT_VARIABLES, restrict_to_loopback
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.transfer.backend import BackendOptions, TransferError
from kvrelay.transfer.backends.beacon import Identity, Line
from kvrelay.transfer.backends.network import NetworkBackend, Segment, own_address
from kvrelay.transfer.backends.nics import GPU_DIRECT_NEEDS, choose_protocol, has_peer_memory_module
from kvrelay.transfer.layout import Ranges

_APT_PACKAGES = {
    "libibverbs": "libibverbs1",
    "libnuma": "libnuma1",
    "libcurl": "libcurl4",
    "libmlx5": "ibverbs-providers",
}


def open_mooncake(options: BackendOptions) -> NetworkBackend:
    if options.protocol == "ipc":
        raise StartupError("--transfer mooncake speaks rdma or tcp: for ipc, use --transfer local or nixl")
    protocol, nics = choose_protocol(options)
    address = own_address(options.host)
    return NetworkBackend(f"mooncake {protocol}", address, _MooncakeLibrary(options.device, address, protocol, nics))


class _MooncakeLibrary:
    batch_ranges = 1024  # the size of its TCP queue for one peer; further ranges may wait only a second for room

    def __init__(self, device: torch.device, address: str, protocol: str, nics: list[str]) -> None:
        _configure(protocol, address)
        if protocol == "rdma" and device.type == "cuda":  # 0 registers by dma-buf. Mooncake's default is 1 on any host.
            os.environ.setdefault("WITH_NVIDIA_PEERMEM", "1" if has_peer_memory_module() else "0")
        self.engine = _load(device).TransferEngine()
        self._address = f"[{address}]" if ":" in address else address
        self._greetings: dict[str, list[bytes]] = {}  # every greeting seen at each address and port
        self._lock = threading.Lock()
        self.sockets_per_peer = _connections_per_peer() if protocol == "tcp" else 0
        names = ",".join(nics)
        with restrict_to_loopback(address):  # it binds to the wildcard address, whatever it is told
            failed = self.engine.initialize(self._address, "P2PHANDSHAKE", protocol, names)
        if failed:
            raise StartupError(f"Mooncake cannot start {protocol} on {names or address}: its log above has the cause")
        if nics:
            usable = self.engine.get_local_topology(names)
            if not any(f'"{nic}"' in usable for nic in nics):
                raise StartupError(f"Mooncake cannot use {names}: is the port up, and ibverbs-providers installed?")

    def register(self, segment: Segment) -> None:
        if self.engine.register_memory(segment.address, segment.size):
            needs = "" if segment.gpu is None else f"; {GPU_DIRECT_NEEDS}"
            raise OperatorError(f"Mooncake cannot register {segment.size} bytes: see `ulimit -l`{needs}")

    def deregister(self, segment: Segment) -> None:
        if self.engine.unregister_memory(segment.address):
            raise TransferError(f"Mooncake cannot deregister {segment.size} bytes: its log has the cause")

    def describe(self) -> bytes:
        return f"{self._address}:{self.engine.get_rpc_port()}".encode()

    def link(self, peer: Identity, description: bytes, line: Line) -> "_MooncakeLink":
        with self._lock:
            seen = self._greetings.setdefault(description.decode(), [])
            if line.greeting not in seen:
                seen.append(line.greeting)
        # The engine caches a session's data port and memory for ever. Leading zeros give the same port a new name.
        host, _, port = description.decode().rpartition(":")
        return _MooncakeLink(self.engine, f"{host}:{'0' * seen.index(line.greeting)}{port}")


class _MooncakeLink:
    def __init__(self, engine: Any, session: str) -> None:
        self._engine, self._session = engine, session

    def write(self, ranges: Ranges, source: Segment, destination: Segment) -> None:
        # After a failure, the synchronous call sends the batch again and may report success with the first still going.
        batch = self._engine.batch_transfer_async_write(self._session, *ranges.T.tolist())
        if not batch or self._engine.get_batch_transfer_status([batch]):
            raise OSError("Mooncake reports a failure or a timeout")

    def close(self) -> None:
        """The engine has no way to drop a session."""


def _configure(protocol: str, address: str) -> None:
    for name in [name for name in os.environ if name.startswith(MOONCAKE_TRANSPORT_VARIABLES)]:
        del os.environ[name]
    os.environ["MC_FORCE_TCP" if protocol == "tcp" else "MC_FORCE_HCA"] = "1"  # it ignores its protocol argument
    if ":" in address:
        os.environ["MC_USE_IPV6"] = "1"
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")


def _connections_per_peer() -> int:
    """How many TCP connections Mooncake opens to a busy peer."""
    value = os.environ.get("MC_TCP_LANES_PER_PEER", os.environ.get("MC_TCP_MAX_CONNECTIONS_PER_PEER", ""))
    return int(value) if value.isdecimal() and 1 <= int(value) <= 16 else 4


def _load(device: torch.device) -> Any:
    on_gpu = device.type == "cuda"
    install = f"pip install '.[{'mooncake-cuda13' if on_gpu else 'mooncake'}]'"
    try:
        module = importlib.import_module("mooncake.engine")
    except ModuleNotFoundError as error:
        raise StartupError(f"--transfer mooncake is not installed: {install}") from error
    except ImportError as error:
        packages = [package for library, package in _APT_PACKAGES.items() if library in str(error)]
        hint = f"apt install --no-install-recommends {packages[0]}" if packages else f"uninstall it, then {install}"
        raise StartupError(f"cannot load Mooncake ({error}): {hint}") from error
    if on_gpu and not module.SUPPORT_CUDA:
        raise StartupError(
            f"this Mooncake cannot reach GPU memory: pip uninstall mooncake-transfer-engine-non-cuda, then {install}"
        )
    return module
