"""Settles the protocol, and which RDMA adapters a device uses."""

import logging
from pathlib import Path

import torch

from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import BackendOptions

log = logging.getLogger(__name__)

SYSFS = Path("/sys/class/infiniband")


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

    wanted = present if options.ib_device is None else _adapters_of(options.device, options.ib_device)
    if not present:
        raise StartupError(f"RDMA was asked for, but {SYSFS} lists no adapter; for TCP, pass --transfer-protocol tcp")
    if missing := [adapter for adapter in wanted if adapter not in present]:
        raise StartupError(f"there is no RDMA adapter {missing[0]}: this host has {', '.join(present)}")
    return protocol, wanted


def ports_of(adapter: str) -> list[str]:
    return sorted(port.name for port in (SYSFS / adapter / "ports").glob("*"))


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
