"""The `nixl` backend: NIXL's UCX plugin over RDMA, TCP, or the direct paths within one host.

It calls NIXL's bindings, as the Python wrapper's progress thread spins on a whole core while idle.
"""

import importlib
import os
import secrets
import threading
import time
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from kvrelay.net.ports import interface_with
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.transfer.backend import BackendOptions, TransferError
from kvrelay.transfer.backends.beacon import Identity, Line
from kvrelay.transfer.backends.local import this_host
from kvrelay.transfer.backends.network import NetworkBackend, Segment, own_address
from kvrelay.transfer.backends.nics import GPU_DIRECT_NEEDS, choose_protocol, ports_of
from kvrelay.transfer.layout import Ranges

# UCX's transports. Within one host, TCP carries UCX's own messages. NIXL will not start without `cuda_copy` wherever
# the PCI bus has an NVIDIA card, even for a process that cannot use it.
_TRANSPORTS = {"rdma": "ib,cuda_copy", "tcp": "tcp,cuda_copy", "ipc": "sm,tcp,cuda_copy,cuda_ipc"}
_IDLE_WAKE_MICROSECONDS = 10_000  # traffic wakes the progress thread at once; this is for wake-ups that UCX loses
_SPIN_SECONDS = 200e-6  # about what the shortest sleep takes
_LONGEST_SLEEP_SECONDS = 0.005


def open_nixl(options: BackendOptions) -> NetworkBackend:
    protocol, nics = choose_protocol(options)
    address = own_address(options.host)
    _configure(protocol, nics, address, options.device)
    reach = f"nixl ipc ({this_host()})" if protocol == "ipc" else f"nixl {protocol}"
    why_no_free = None
    if protocol == "ipc" and options.device.type == "cuda":
        if os.environ.get("UCX_CUDA_IPC_CACHE") == "n":
            reach += " without UCX's cache"  # the writer's cache holds the mapping, so all must agree
        else:
            why_no_free = "UCX keeps a peer's GPU memory mapped for ever, unless all nodes have UCX_CUDA_IPC_CACHE=n"
    return NetworkBackend(reach, address, _NixlLibrary(options.device), why_no_free)


class _NixlLibrary:
    batch_ranges = 4096  # posting holds the one UCX worker, which writes to other peers also need

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.api = _load(on_gpu)
        self._gpu = torch.empty(0, device=device).device if on_gpu else None  # with its index
        self._thread = threading.local()
        self._links: Counter[str] = Counter()  # how many links share each remote agent
        self._greeted: dict[bytes, tuple[bytes, str]] = {}  # by a linked peer's token: its greeting and its agent
        self._lock = threading.Lock()
        self.bind_thread()
        config = self.api.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_WAKE_MICROSECONDS
        config.syncMode = self.api.NIXL_THREAD_SYNC_RW
        try:
            self.agent = self.api.nixlAgent(f"kvrelay-{secrets.token_hex(8)}", config)
            self._ucx = [self.agent.createBackend("UCX", {})]
        except Exception as error:  # NIXL's errors have no common base
            transports, devices = os.environ["UCX_TLS"], os.environ["UCX_NET_DEVICES"]
            raise StartupError(f"NIXL cannot start UCX with {transports} on {devices}: {error}") from error

    def bind_thread(self) -> None:
        """Makes the device's CUDA context current on the calling thread, as UCX calls the driver directly."""
        if self._gpu is not None and not hasattr(self._thread, "bound"):
            torch.cuda.set_device(self._gpu)
            torch.cuda.Stream(self._gpu).synchronize()  # set_device alone may leave the context unbound
            self._thread.bound = True

    def kind(self, segment: Segment) -> Any:
        return self.api.DRAM_SEG if segment.gpu is None else self.api.VRAM_SEG

    def register(self, segment: Segment) -> None:
        self.bind_thread()
        try:
            self.agent.registerMem(self._registration(segment), self._ucx)
        except Exception as error:
            memory = "host memory" if segment.gpu is None else f"GPU {segment.gpu}"
            raise OperatorError(f"NIXL cannot register {segment.size} bytes of {memory}: {error}") from error

    def deregister(self, segment: Segment) -> None:
        self.bind_thread()
        try:
            self.agent.deregisterMem(self._registration(segment), self._ucx)
        except Exception as error:
            raise TransferError(f"NIXL cannot deregister {segment.size} bytes: {error}") from error

    def describe(self) -> bytes:
        return bytes(self.agent.getLocalMD())

    def link(self, peer: Identity, description: bytes, line: Line) -> "_NixlLink":
        self.bind_thread()
        with self._lock:
            if (known := self._greeted.get(peer.token)) and known[0] != line.greeting:
                self._forget(known[1])  # NIXL would add the new memory to the old
            try:
                name = self.agent.loadRemoteMD(description).decode()
            except Exception as error:
                raise OSError(f"UCX finds no way to it ({error})") from error
            self._links[name] += 1
            self._greeted[peer.token] = line.greeting, name
        return _NixlLink(self, name, line)

    def unlink(self, name: str) -> None:
        self.bind_thread()
        with self._lock:
            self._links[name] -= 1
            if not self._links[name]:
                del self._links[name]
                self._forget(name)

    def _forget(self, name: str) -> None:
        self._greeted = {token: known for token, known in self._greeted.items() if known[1] != name}
        with suppress(self.api.nixlNotFoundError):  # NIXL drops a peer by itself when a write finds it dead
            self.agent.invalidateRemoteMD(name)

    def _registration(self, segment: Segment) -> Any:
        return self.api.nixlRegDList(self.kind(segment), [(segment.address, segment.size, segment.gpu or 0, "")])


class _NixlLink:
    def __init__(self, nixl: _NixlLibrary, name: str, line: Line) -> None:
        self._nixl, self._name, self._line = nixl, name, line

    def write(self, ranges: Ranges, source: Segment, destination: Segment) -> None:
        self._nixl.bind_thread()
        api, agent = self._nixl.api, self._nixl.agent
        try:
            ours, theirs = self._descriptors(ranges, 0, source), self._descriptors(ranges, 1, destination)
            request = agent.createXferReq(api.NIXL_WRITE, ours, theirs, self._name, b"", [])
            try:
                self._post_and_wait(request)
            finally:
                agent.releaseXferReq(request)
        except Exception as error:
            if source.gpu is not None and os.environ.get("UCX_PROTO_EMULATION_ENABLE") == "n":
                raise OSError(f"{error}; if UCX logs that it has no zero-copy protocol, {GPU_DIRECT_NEEDS}") from error
            raise OSError(str(error)) from error

    def close(self) -> None:
        self._nixl.unlink(self._name)

    def _descriptors(self, ranges: Ranges, column: int, segment: Segment) -> Any:
        blocks = np.empty((len(ranges), 3), np.uint64)  # (address, bytes, device)
        blocks[:, 0], blocks[:, 1], blocks[:, 2] = ranges[:, column], ranges[:, 2], segment.gpu or 0
        return self._nixl.api.nixlXferDList(self._nixl.kind(segment), blocks)

    def _post_and_wait(self, request: int) -> None:
        api, agent = self._nixl.api, self._nixl.agent
        started = time.perf_counter()
        status = agent.postXferReq(request, b"")
        while status == api.NIXL_IN_PROG:
            waited = time.perf_counter() - started
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 64, _LONGEST_SLEEP_SECONDS))  # so oversleeping costs a long write under 2%
            if waited > 1:
                self._line.check()  # NIXL has no timeout, and would wait for ever for a host that has vanished
            status = agent.getXferStatus(request)
        if status != api.NIXL_SUCCESS:
            raise OSError(f"NIXL reports {status}")


def _configure(protocol: str, nics: list[str], address: str, device: torch.device) -> None:
    """Configures UCX through the environment, which is the only way to give it lists."""
    os.environ["UCX_TLS"] = _TRANSPORTS[protocol]
    if device.type != "cuda":
        # silences the warning that the CUDA transports are missing
        os.environ.setdefault("UCX_WARN_INVALID_CONFIG", "n")
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    if protocol == "rdma":
        os.environ["UCX_NET_DEVICES"] = ",".join(f"{name}:{port}" for name in nics for port in ports_of(name))
        os.environ.setdefault("UCX_PROTO_EMULATION_ENABLE", "n")  # without GPUDirect, it would copy through the host
        return
    os.environ["UCX_NET_DEVICES"] = interface_with(address)
    os.environ["UCX_TCP_AF_PRIO"] = "inet6" if ":" in address else "inet"
    os.environ["UCX_TCP_BRIDGE_ENABLE"] = "y"
    os.environ.setdefault("UCX_MODULES", "^ib")  # beside Debian's ibverbs-providers, that module crashes at exit


def _load(on_gpu: bool) -> Any:
    """Imports the bindings that were built for torch's CUDA version. For host memory, any build will do."""
    majors = [str(torch.version.cuda).partition(".")[0]] if on_gpu else ["12", "13"]
    installed = [package for major in majors if find_spec(package := f"nixl_cu{major}")]
    if not installed:
        raise StartupError("--transfer nixl is not installed: pip install '.[nixl]'")
    try:
        return importlib.import_module(f"{installed[0]}._bindings")
    except ImportError as error:
        raise StartupError(f"cannot load NIXL ({error}): pip install --force-reinstall {installed[0]}") from error
