"""A torch.distributed group whose rank 0 is the engine, and whose other ranks are the nodes'."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from kvrelay.client.connection import Connection, ControlError, Json
from kvrelay.client.tensors import Bucket
from kvrelay.net.ports import bind
from kvrelay.shipping import cumem
from kvrelay.shipping.groups import Group, spec_of

T = TypeVar("T")

_SECONDS = 600.0  # as the router's default for an update


class LedGroup:
    """A torch.distributed group for weight broadcasts. Rank 0 is this process, and the nodes' ranks are the others."""

    def __init__(self, connection: Connection, name: str, backend: str, address: str, node_ranks: int) -> None:
        self._connection, self._name, size = connection, name, 1 + node_ranks
        if backend not in ("nccl", "gloo") or (backend == "nccl" and not torch.cuda.is_available()):
            raise ControlError(f"`backend` must be gloo, or nccl if this process has a GPU, and not {backend!r}")
        cumem.set_default()
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        listener = bind(address, 0)
        port = listener.getsockname()[1]
        rendezvous = _aside(lambda: Group(address, port, 0, size, name, backend, device, _SECONDS, listener))
        membership = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        self.joined = self._control("/init_weights_update_group", membership | {"backend": backend})
        self._group = rendezvous.result()
        self._group.check_settings()

    def deliver(self, bucket: Bucket, options: Json) -> Any:
        if self._group.closed:
            raise ControlError(f"the group {self._name!r} has failed; call `lead_weights_update_group` again")
        for device in {tensor.device for _, tensor in bucket if tensor.is_cuda}:
            torch.cuda.synchronize(device)  # another thread reads them, on another stream
        names, dtypes, shapes = zip(*(spec_of(*each) for each in bucket), strict=True)
        self._group.seconds = options["timeout"] or _SECONDS
        sending = _aside(lambda: self._group.send(bucket))
        try:
            outline = {"names": names, "dtypes": dtypes, "shapes": shapes}
            reply = self._control("/update_weights_from_distributed", options | outline)
        except BaseException as error:
            ours = sending.exception() if sending.done() else None
            self.close()
            raise error from ours
        sending.result()
        return reply

    def close(self) -> None:
        self._group.close()

    def _control(self, path: str, fields: Json) -> Any:
        return self._connection.background.run(self._connection.control(path, fields | {"group_name": self._name}))


def _aside(work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a thread that can be abandoned: if the router refuses, no node will ever join the collective."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kvrelay-broadcast", daemon=True).start()
    return outcome
