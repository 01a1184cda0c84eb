"""Keeps `NCCL_CUMEM_ENABLE` the same on all ranks of a group. This module does not import torch.

NCCL's ranks on one host share buffers either by cuMem handles or by CUDA IPC handles. Each reads the other's handle
as its own kind, so the two kinds cannot be mixed. A process reads the variable once, when it first uses NCCL.
"""

import os
import socket
import sys
from typing import Any

VARIABLE = "NCCL_CUMEM_ENABLE"
_NCCLS_DEFAULT = "-2"  # on wherever the driver supports it


def set_default() -> None:
    """Turns cuMem off unless the variable is set. SGLang does the same, and so do the trainers written for it.

    A process that already has an NCCL group may have read the variable. It gets the value that it would have read,
    which the nodes that it starts then inherit.
    """
    distributed = sys.modules.get("torch.distributed")
    is_too_late = distributed and distributed.is_initialized() and "nccl" in distributed.get_backend_config()
    os.environ.setdefault(VARIABLE, _NCCLS_DEFAULT if is_too_late else "0")


def publish(store: Any, rank: int) -> None:
    store.set(f"kvrelay-cumem/{rank}", f"{socket.gethostname()} {_setting()}")


def check(store: Any, world_size: int) -> None:
    """Raises `ValueError` if a rank on this host has published another setting than ours."""
    for rank in range(world_size):
        if store.check([key := f"kvrelay-cumem/{rank}"]):
            host, _, theirs = store.get(key).decode().rpartition(" ")
            if host == socket.gethostname() and theirs != _setting():
                raise ValueError(
                    f"{VARIABLE} is {_setting()} here and {theirs} on rank {rank}, which is on the same host;"
                    " start the trainer and the nodes with the same value"
                )


def _setting() -> str:
    return "0" if os.environ.get(VARIABLE) == "0" else "1"
