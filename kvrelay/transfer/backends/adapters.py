"""Settles the protocol, and which RDMA adapters a device uses."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import BackendOptions

log = logging.getLogger(__name__)

SYSFS = Path("/sys/class/infiniband")
DEVICE_FILES = Path("/dev/infiniband")
GPU_DIRECT_NEEDS = "RDMA on GPU memory needs the nvidia-peermem module, or dma-buf with NVIDIA's open kernel driver"


def choose_protocol(options: BackendOptions) -> tuple[str, list[str]]:
    """The protocol and its adapters, of which `rdma` has at least one and the others have none."""
    present = sorted(adapter.name for adapter in SYSFS.glob("*"))
    protocol = options.protocol or ("tcp" if options.ib_device is None else "rdma")
    if protocol != "rdma":
        if options.ib_device is not None:
            raise StartupError(f"--ib-device is for RDMA, but --transfer-protocol is {protocol}")
        if present and options.protocol is None:
            log.warning("KV goes over TCP although this host has %s: see --transfer-protocol rdma", ", ".join(present))
        return protocol, []

    if not present:
        raise StartupError(f"RDMA was asked for, but {SYSFS} lists no adapter; for TCP, pass --transfer-protocol tcp")
    if options.ib_device is None:
        wanted = _nearest(options.device, [adapter for adapter in present if _is_usable(adapter)] or present)
        log.info("RDMA for %s uses %s; --ib-device chooses others", options.device, ", ".join(wanted))
    else:
        wanted = _adapters_of(options.device, options.ib_device)
    if missing := [adapter for adapter in wanted if adapter not in present]:
        raise StartupError(f"there is no RDMA adapter {missing[0]}: this host has {', '.join(present)}")
    return protocol, wanted


def ports_of(adapter: str) -> list[str]:
    return sorted(port.name for port in (SYSFS / adapter / "ports").glob("*"))


def has_peer_memory_module() -> bool:
    """Whether the kernel has NVIDIA's module for GPUDirect RDMA, under its present name or its former one."""
    return any((SYSFS.parents[1] / "module" / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))


def _is_usable(adapter: str) -> bool:
    """A container sees all of the host's adapters in /sys, but has device files only for those that it was given."""
    verbs = (SYSFS / adapter / "device" / "infiniband_verbs").glob("*")
    return _gigabits(adapter) > 0 and any((DEVICE_FILES / each.name).exists() for each in verbs)


def _gigabits(adapter: str) -> float:
    """The rate of the adapter's fastest port that is up. The files read like `4: ACTIVE` and `400 Gb/sec (4X NDR)`."""
    active = [port for port in (SYSFS / adapter / "ports").glob("*") if _words(port / "state")[-1:] == ["ACTIVE"]]
    return max((float(rate) for port in active for rate in _words(port / "rate")[:1]), default=0)


def _nearest(device: torch.device, adapters: list[str]) -> list[str]:
    """Those that share the most PCI bridges with the GPU, else its NUMA node, and among equals the fastest."""
    places = {adapter: (SYSFS / adapter / "device").resolve() for adapter in adapters}
    if device.type != "cuda" or not any(place.exists() for place in places.values()):
        return adapters
    card: Any = torch.cuda.get_device_properties(device)
    bus_id = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    gpu = (SYSFS.parents[1] / "bus/pci/devices" / bus_id).resolve()

    def merit(adapter: str) -> tuple[int, bool, float]:
        shared = Path(os.path.commonpath([gpu, places[adapter]]))
        return len(shared.parts), _words(places[adapter] / "numa_node") == _words(gpu / "numa_node"), _gigabits(adapter)

    best = max(map(merit, adapters))
    return [adapter for adapter in adapters if merit(adapter) == best]


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _adapters_of(device: torch.device, typed: str) -> list[str]:
    entries = [entry.rpartition("=") for entry in typed.replace(" ", "").split(",")]
    per_gpu = "=" in typed
    if not all(adapter and gpu.isdecimal() == per_gpu for gpu, _, adapter in entries):
        raise StartupError(f"--ib-device {typed!r} is neither like mlx5_0,mlx5_1 nor like 0=mlx5_0,1=mlx5_1")
    if not per_gpu:
        return [adapter for _, _, adapter in entries]
    if device.type == "cpu":
        raise StartupError("--ib-device names adapters per GPU, but this node runs on the CPU")
    own = [adapter for gpu, _, adapter in entries if int(gpu) == (device.index or 0)]
    if not own:
        raise StartupError(f"--ib-device names no adapter for GPU {device.index or 0}")
    return own
