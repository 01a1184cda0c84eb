"""Rank placement: divides a host's devices, cores and memory among ranks, and starts a node's ranks on them.

The shares are fixed first, as any rank would otherwise take all that is free.
"""

import ctypes
import json
import logging
import subprocess
import sys
import threading
from dataclasses import asdict, replace
from typing import Any

from kvrelay import host
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import CACHE_TIER_SETTINGS, find_and_validate
from kvrelay.launch.child import ChildProcess, exit_now
from kvrelay.net.ports import Rendezvous, bind, split_address
from kvrelay.protocol.addresses import url
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import (
    DEFAULT_TARGET_ITL,
    EXPERT_PARALLEL_SETTINGS,
    GIB,
    MEMORY_SHARE,
    ClusterSettings,
    NodeSettings,
    RankSettings,
    flag_name,
)

log = logging.getLogger(__name__)

_HANDOFF_SETTINGS = (
    "local_prefill_below",
    "transfer",
    "transfer_protocol",
    "kv_checksum",
    "no_kv_fetch",
    "failure_prob",
    "faults",
)


def find_devices(flag: str) -> dict[str, int]:
    """The free bytes of each device that `--device` names."""
    cpu = {"cpu": host.free_memory()}
    if flag == "cpu":
        return cpu
    found, names = _find_gpus(), flag.replace(",", " ").split()
    gpus = {name: free for name, free in found.items() if isinstance(free, int)}
    for name in [name for name in found if name not in gpus]:
        if name in names:
            raise StartupError(str(found[name]))
        if flag in ("auto", "cuda"):
            log.warning("leaves a GPU out: %s", found[name])
    if flag == "auto":
        return gpus or cpu
    names = list(gpus) if flag == "cuda" else names
    if flag.startswith("cuda") and not gpus:
        raise StartupError(f"--device {flag} needs a GPU, and there is none to be had: `kvrelay doctor` says why")
    if not names or not set(names) <= gpus.keys():
        raise StartupError(f"--device {flag!r} is not auto, cpu, or among the GPUs here: {', '.join(gpus) or 'none'}")
    return {name: gpus[name] for name in names}


def choose_nodes(
    cluster: ClusterSettings, node: NodeSettings, devices: dict[str, int]
) -> tuple[dict[str, int], NodeSettings]:
    """How many nodes of each role run on this host, and their settings.

    One GPU gets one shared node, which is a decode node with an ITL target, unless a flag is about the roles.
    """
    if cluster.nodes:
        return {"prefill": 0, "decode": cluster.nodes}, node
    flags = asdict(cluster) | asdict(node)
    defaults = asdict(ClusterSettings()) | asdict(NodeSettings())
    given = {name for name, value in flags.items() if value != defaults[name]}
    is_split = any(name.startswith(("prefill", "decode")) or name in _HANDOFF_SETTINGS for name in given)
    if len(devices) == 1 and "cpu" not in devices and not is_split:
        return {"prefill": 0, "decode": 1}, replace(node, target_itl=node.target_itl or DEFAULT_TARGET_ITL)
    return {"prefill": 1 if cluster.prefill is None else cluster.prefill, "decode": cluster.decode or 1}, node


def place_ranks(
    settings: NodeSettings, ranks: int, devices: dict[str, int], memory_share: float = MEMORY_SHARE
) -> list[NodeSettings]:
    """Settings for each rank. Devices are assigned round-robin, and what the operator has set is kept."""
    threads = threads_per_rank(settings, ranks)
    taken = [list(devices)[rank % len(devices)] for rank in range(ranks)]
    shares = {device: round(devices[device] * memory_share / taken.count(device) / GIB, 2) for device in taken}
    memory = shares if settings.memory is None else dict.fromkeys(taken, settings.memory)
    has_host_cache = "cpu" not in devices or any(getattr(settings, tier) for tier in CACHE_TIER_SETTINGS)
    if has_host_cache and settings.host_memory is None:
        settings = replace(settings, host_memory=round(host.free_memory() * MEMORY_SHARE / ranks / GIB, 2))
    return [replace(settings, device=device, memory=memory[device], threads=threads) for device in taken]


def threads_per_rank(settings: NodeSettings, ranks: int) -> int:
    return settings.threads or max(1, host.cores() // ranks)


def merge_rank_settings(ranks: list[NodeSettings]) -> NodeSettings:
    """Node settings from which the node's own `place_ranks` gives each rank the same device again."""
    devices = ",".join(dict.fromkeys(rank.device for rank in ranks))
    return replace(ranks[0], device=devices, memory=min(rank.memory or 0 for rank in ranks))


def _find_gpus() -> dict[str, int | str]:
    """The free bytes of each GPU, or why it cannot be used. A child asks, so that this process stays without torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # without the driver, torch would take seconds to say the same
        if not host.has_gpu_device_file():
            return {}
    probe = subprocess.run([sys.executable, "-P", "-m", "kvrelay.engine.devices"], capture_output=True, text=True)
    complaint = probe.stderr.strip().rpartition("\n")[2]
    if probe.returncode:
        raise StartupError(f"cannot use the GPUs: {complaint}")
    gpus: dict[str, int | str] = json.loads(probe.stdout.splitlines()[-1])
    if complaint and not gpus:
        log.warning("%s", complaint)
    return gpus


def start_ranks(
    command: str, settings: NodeSettings, ranks: RankSettings, flags: dict[str, Any]
) -> tuple[NodeSettings, Rendezvous | None]:
    """Starts a node's other ranks on this host. Returns the settings of our own rank, and the rendezvous of all."""
    _validate_ranks(ranks)
    if ranks.dp == 1 and (
        given := [name for name in EXPERT_PARALLEL_SETTINGS if getattr(settings, name) != getattr(NodeSettings, name)]
    ):
        raise StartupError(f"{flag_name(given[0])} needs --dp above 1")
    if settings.target_itl and ranks.size > ranks.tp:  # a gap is then not one step of its own
        raise StartupError(f"--target-itl works only with tensor parallelism, and not with {ParallelConfig.of(ranks)}")
    if ranks.size == 1:
        return settings, None
    host, port = split_address(ranks.dist_init_addr) if ranks.dist_init_addr else (flags["advertise_host"], 0)
    listener = bind(host, port) if ranks.rank == 0 else None
    rendezvous = Rendezvous(host, listener.getsockname()[1] if listener else port, listener)
    if ranks.local_rank:
        return settings, rendezvous

    saved, _ = find_and_validate(settings)
    ParallelConfig.of(ranks).rank_config(saved.config)
    own, *others = place_ranks(
        replace(settings, model=str(saved.folder)), ranks.size // ranks.nnodes, find_devices(settings.device)
    )
    for local_rank, theirs in enumerate(others, 1):
        place = replace(ranks, local_rank=local_rank, dist_init_addr=url("tcp", host, rendezvous.port))
        child = ChildProcess(ParallelConfig.of(place).rank_name(), command, flags | asdict(theirs) | asdict(place))
        threading.Thread(target=_exit_if_failed, args=(child,), daemon=True).start()
    return own, rendezvous


def _validate_ranks(ranks: RankSettings) -> None:
    if ranks.size % ranks.nnodes:
        raise StartupError(
            f"{ParallelConfig.of(ranks)} has {ranks.size} ranks, which is not a multiple of --nnodes {ranks.nnodes}"
        )
    if ranks.node_rank >= ranks.nnodes:
        raise StartupError(f"--node-rank {ranks.node_rank} is not below --nnodes {ranks.nnodes}")
    if ranks.size == 1 and ranks.dist_init_addr:
        raise StartupError("--dist-init-addr needs --tp, --pp or --dp above 1")
    if ranks.nnodes > 1 and not ranks.dist_init_addr:
        raise StartupError("--nnodes needs --dist-init-addr HOST:PORT, the same on every host")


def _exit_if_failed(child: ChildProcess) -> None:
    if child.process.wait():
        exit_now(child.exit_reason())
