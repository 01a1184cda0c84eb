"""Lets a trainer's rank 0 act for all its ranks, which hear how that went instead of waiting for it in vain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import distributed

from kvrelay.client.connection import ControlError
from kvrelay.protocol.errors import StartupError


class Trainers:
    """A trainer of one process."""

    is_first = True

    def first(self, act: Callable[[], Any]) -> Any:
        """Calls `act` on rank 0. Every rank returns its result, which must be plain data, or raises its error."""
        return act()


class _Ranks(Trainers):
    """A torch.distributed trainer. Rank 0 acts for all ranks and broadcasts the outcome, so that none waits in vain."""

    def __init__(self, group: Any) -> None:
        self._group, self.is_first = group, distributed.get_rank() == 0

    def first(self, act: Callable[[], Any]) -> Any:
        if not self.is_first:
            return self._hear()
        try:
            result = act()
        except BaseException as error:
            cause = f"on rank 0: {str(error) or type(error).__name__}"
            failure = isinstance(error, StartupError), cause, getattr(error, "status", 500), getattr(error, "nodes", [])
            self._tell({"failure": failure})
            raise
        self._tell({"result": result})
        return result

    def _tell(self, outcome: object) -> None:
        """Broadcasts as JSON, since torch would pickle an object."""
        text = torch.frombuffer(bytearray(msgspec.json.encode(outcome)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(text)], device="cpu"), text):
            distributed.broadcast(tensor, 0, self._group)

    def _hear(self) -> Any:
        distributed.broadcast(size := torch.tensor([0], device="cpu"), 0, self._group)
        distributed.broadcast(text := torch.empty(int(size), dtype=torch.uint8, device="cpu"), 0, self._group)
        outcome = msgspec.json.decode(text.numpy().tobytes())
        if "failure" in outcome:
            is_startup, cause, status, nodes = outcome["failure"]
            raise StartupError(cause) if is_startup else ControlError(cause, status, nodes)
        return outcome["result"]


@contextmanager
def all_ranks(seconds: float) -> Iterator[Trainers]:
    """A collective of the default group. The ranks wait on gloo, as NCCL would spin on GPUs that nodes may share."""
    if not distributed.is_initialized():
        raise StartupError("this needs torch.distributed's default group: call `init_process_group` first")
    group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
    try:
        yield _Ranks(group)
    finally:
        distributed.destroy_process_group(group)
