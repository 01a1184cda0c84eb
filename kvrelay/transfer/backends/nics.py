"""Chooses the transfer protocol, and the RDMA NICs (host channel adapters) for a device."""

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
    """The protocol and its NICs. `rdma` has at least one, and the others have none."""
    present = sorted(nic.name for nic in SYSFS.glob("*"))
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
        wanted = _nearest(options.device, [nic for nic in present if _is_usable(nic)] or present)
        log.info("RDMA for %s uses %s; --ib-device chooses others", options.device, ", ".join(wanted))
    else:
        wanted = _parse_ib_device(options.device, options.ib_device)
    if missing := [nic for nic in wanted if nic not in present]:
        raise StartupError(f"there is no RDMA adapter {missing[0]}: this host has {', '.join(present)}")
    return protocol, wanted


def ports_of(nic: str) -> list[str]:
    return sorted(port.name for port in (SYSFS / nic / "ports").glob("*"))


def has_peer_memory_module() -> bool:
    """Whether the kernel has NVIDIA's module for GPUDirect RDMA, under either of its names."""
    return any((SYSFS.parents[1] / "module" / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))


def _is_usable(nic: str) -> bool:
    """Whether a NIC is up and accessible. A container sees all NICs in /sys, but has device files only for its own."""
    verbs = (SYSFS / nic / "device" / "infiniband_verbs").glob("*")
    return _gigabits(nic) > 0 and any((DEVICE_FILES / each.name).exists() for each in verbs)


def _gigabits(nic: str) -> float:
    """The rate of the NIC's fastest port that is up. The files read like `4: ACTIVE` and `400 Gb/sec (4X NDR)`."""
    active = [port for port in (SYSFS / nic / "ports").glob("*") if _read_words(port / "state")[-1:] == ["ACTIVE"]]
    return max((float(rate) for port in active for rate in _read_words(port / "rate")[:1]), default=0)


def _nearest(device: torch.device, nics: list[str]) -> list[str]:
    """The NICs that share the most PCI bridges with the GPU, else its NUMA node, and among equals the fastest."""
    pci_paths = {nic: (SYSFS / nic / "device").resolve() for nic in nics}
    if device.type != "cuda" or not any(path.exists() for path in pci_paths.values()):
        return nics
    properties: Any = torch.cuda.get_device_properties(device)
    bus_id = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    gpu = (SYSFS.parents[1] / "bus/pci/devices" / bus_id).resolve()

    def closeness(nic: str) -> tuple[int, bool, float]:
        shared = Path(os.path.commonpath([gpu, pci_paths[nic]]))
        return (
            len(shared.parts),
            _read_words(pci_paths[nic] / "numa_node") == _read_words(gpu / "numa_node"),
            _gigabits(nic),
        )

    best = max(map(closeness, nics))
    return [nic for nic in nics if closeness(nic) == best]


def _read_words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _parse_ib_device(device: torch.device, ib_device: str) -> list[str]:
    entries = [entry.rpartition("=") for entry in ib_device.replace(" ", "").split(",")]
    per_gpu = "=" in ib_device
    if not all(nic and gpu.isdecimal() == per_gpu for gpu, _, nic in entries):
        raise StartupError(f"--ib-device {ib_device!r} is neither like mlx5_0,mlx5_1 nor like 0=mlx5_0,1=mlx5_1")
    if not per_gpu:
        return [nic for _, _, nic in entries]
    if device.type == "cpu":
        raise StartupError("--ib-device names adapters per GPU, but this node runs on the CPU")
    own = [nic for gpu, _, nic in entries if int(gpu) == (device.index or 0)]
    if not own:
        raise StartupError(f"--ib-device names no adapter for GPU {device.index or 0}")
    return own
