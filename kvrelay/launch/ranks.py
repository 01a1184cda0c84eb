"""Starts a node's other tensor-parallel ranks on this host."""

import threading
from dataclasses import asdict, replace
from typing import Any

from kvrelay.checkpoint.shard import Shard
from kvrelay.checkpoint.validate_model import find_and_validate
from kvrelay.launch.child import ChildProcess, exit_now
from kvrelay.launch.placement import find_devices, place_ranks
from kvrelay.net.ports import Rendezvous, bind, split_address
from kvrelay.protocol.addresses import url
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings, RankSettings


def start_ranks(
    command: str, settings: NodeSettings, ranks: RankSettings, flags: dict[str, Any]
) -> tuple[NodeSettings, Rendezvous | None]:
    """Returns the settings of this process's own rank, and the rendezvous address of all ranks."""
    _validate(ranks)
    if ranks.tp == 1:
        return settings, None
    host, port = split_address(ranks.dist_init_addr) if ranks.dist_init_addr else (flags["advertise_host"], 0)
    listener = bind(host, port) if ranks.rank == 0 else None
    meeting = Rendezvous(host, listener.getsockname()[1] if listener else port, listener)
    if ranks.local_rank:
        return settings, meeting

    saved, _ = find_and_validate(settings)
    saved.config.sharded(Shard(0, ranks.tp))
    own, *others = place_ranks(
        replace(settings, model=str(saved.folder)), ranks.tp // ranks.nnodes, find_devices(settings.device)
    )
    for local_rank, theirs in enumerate(others, 1):
        place = replace(ranks, local_rank=local_rank, dist_init_addr=url("tcp", host, meeting.port))
        child = ChildProcess(f"rank {place.rank}", command, flags | asdict(theirs) | asdict(place))
        threading.Thread(target=_exit_if_failed, args=(child,), daemon=True).start()
    return own, meeting


def _validate(ranks: RankSettings) -> None:
    if ranks.tp % ranks.nnodes:
        raise StartupError(f"--tp {ranks.tp} is not a multiple of --nnodes {ranks.nnodes}")
    if ranks.node_rank >= ranks.nnodes:
        raise StartupError(f"--node-rank {ranks.node_rank} is not below --nnodes {ranks.nnodes}")
    if ranks.tp == 1 and ranks.dist_init_addr:
        raise StartupError("--dist-init-addr needs --tp above 1")
    if ranks.nnodes > 1 and not ranks.dist_init_addr:
        raise StartupError("--nnodes needs --dist-init-addr HOST:PORT, the same on every host")


def _exit_if_failed(child: ChildProcess) -> None:
    if child.process.wait():
        exit_now(child.exit_reason())
