"""The part of weight updates that needs torch: a trainer's tensors in buckets, its ranks, and broadcast groups."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from kvrelay.client.connection import (
    GRACE_SECONDS,
    ControlError,
    JsonDict,
    RouterConnection,
    abandon_update,
    begin_update,
)
from kvrelay.net.ports import bind
from kvrelay.protocol.errors import StartupError
from kvrelay.weight_sync import nccl_cumem
from kvrelay.weight_sync.broadcast import BroadcastGroup
from kvrelay.weight_sync.tensors import tensor_spec, why_not_finite

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}  # of torch.compile, and of activation checkpointing
_WHOLE_UPDATE_OPTIONS = "weight_version", "abort_all_requests"
T = TypeVar("T")
_GROUP_TIMEOUT_SECONDS = 600.0  # as the router's default for an update
TrainerTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
TensorBucket = list[tuple[str, Tensor]]
BucketSender = Callable[[TensorBucket, JsonDict], Any]  # given whole tensors, and the update's options


def validate_tensors(named_tensors: TrainerTensors) -> TensorBucket:
    """The tensors, detached and under their names in `transformers`. Nothing is copied."""
    found: dict[str, Tensor] = {}
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        match pair:
            case str() as given, Tensor() as tensor:
                name = ".".join(part for part in given.split(".") if part not in _WRAPPERS)
            case _:
                raise ControlError("tensors come as a state dict, or as pairs of a name and a tensor")
        if name in found or tensor.is_meta:
            raise ControlError(f"{name!r} {'is given twice' if name in found else 'is on the meta device'}")
        found[name] = tensor.detach()
    if not found:
        raise ControlError("there are no tensors; an iterator such as `named_parameters()` can be used only once")
    return list(found.items())


def check_finite(tensors: TensorBucket) -> None:
    """Rejects NaN and infinity before an update begins, as a GPU that takes weights by IPC keeps no backup."""
    floats = [(name, each) for name, each in tensors if each.is_floating_point() and each.itemsize > 1]
    for device in {each.device for _, each in floats}:
        if cause := why_not_finite((name, each, each.dtype) for name, each in floats if each.device == device):
            raise ControlError(cause)


def is_sharded(tensors: TensorBucket) -> bool:
    return any(isinstance(tensor, DTensor) for _, tensor in tensors)


def tensor_specs(tensors: TensorBucket) -> dict[str, list[object]]:
    """Names, dtypes and shapes, with which a node rejects a wrong tensor before it writes any."""
    specs = ((name, str(tensor.dtype), [*tensor.shape]) for name, tensor in tensors)
    return dict(zip(("names", "dtypes", "shapes"), map(list, zip(*specs, strict=True)), strict=True))


def split_into_buckets(tensors: TensorBucket, max_bytes: float) -> list[TensorBucket]:
    """Groups the tensors by size, in order. A tensor above `max_bytes` gets a bucket of its own."""
    found: list[TensorBucket] = []
    size = 0
    for name, tensor in tensors:
        own = tensor.numel() * tensor.element_size()  # of a DTensor, the whole
        if not found or size + own > max_bytes:
            found.append([])
            size = 0
        found[-1].append((name, tensor))
        size += own
    return found


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a DTensor, which is a collective. Other tensors are returned as they are."""
    gathered: Tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return gathered


def serialize_bucket(bucket: TensorBucket) -> bytes:
    """A bucket as safetensors. Each tensor is copied, as that format takes neither views nor shared memory."""
    if is_sharded(bucket):
        raise ControlError("DTensors cannot be sent this way; gather them with `full_tensor()`")
    return save({name: torch.empty(each.shape, dtype=each.dtype, device="cpu").copy_(each) for name, each in bucket})


def push_weights(
    connection: RouterConnection, tensors: TensorBucket, bucket_bytes: float, deliver: BucketSender, options: JsonDict
) -> Any:
    """Sends tensors as one weight version, a bucket at a time.

    With DTensors every rank of the trainer calls this. All of them gather, and only rank 0 keeps and sends the result.
    """

    def send(bucket: TensorBucket, fields: JsonDict) -> Any:
        gathered = [(name, each) for name, tensor in bucket for each in [full_tensor(tensor)] if trainers.is_rank_zero]
        return trainers.on_rank_zero(partial(deliver, gathered, fields))

    if bucket_bytes <= 0:
        raise ControlError(f"`bucket_bytes` must be above 0, not {bucket_bytes}")
    run = connection.loop.run
    parts, seconds = split_into_buckets(tensors, bucket_bytes), connection.control_seconds(options) + GRACE_SECONDS
    with trainer_ranks(seconds) if is_sharded(tensors) else nullcontext(SingleTrainer()) as trainers:
        update_id = trainers.on_rank_zero(lambda: options["update_id"])  # only rank 0 knows of an open update
        if update_id or len(parts) == 1:
            return [send(bucket, options) for bucket in parts][-1]
        update_id = trainers.on_rank_zero(lambda: run(begin_update(connection, options | tensor_specs(tensors))))[
            "update_id"
        ]
        begun = {"update_id": update_id}
        try:
            for bucket in parts:
                send(
                    bucket,
                    {name: value for name, value in options.items() if name not in _WHOLE_UPDATE_OPTIONS} | begun,
                )
        except BaseException:
            if trainers.is_rank_zero:
                run(abandon_update(connection, update_id))
            raise
        return trainers.on_rank_zero(lambda: connection.control_sync("/end_weight_update", begun))


class SingleTrainer:
    """A trainer of one process."""

    is_rank_zero = True

    def on_rank_zero(self, act: Callable[[], Any]) -> Any:
        """Calls `act` on rank 0. Every rank returns its result, which must be plain data, or raises its error."""
        return act()


class _DistributedTrainer(SingleTrainer):
    """A torch.distributed trainer. Rank 0 acts for all ranks and broadcasts the outcome, so that none waits in vain."""

    def __init__(self, group: Any) -> None:
        self._group, self.is_rank_zero = group, distributed.get_rank() == 0

    def on_rank_zero(self, act: Callable[[], Any]) -> Any:
        if not self.is_rank_zero:
            return self._receive()
        try:
            result = act()
        except BaseException as error:
            cause = f"on rank 0: {str(error) or type(error).__name__}"
            failure = isinstance(error, StartupError), cause, getattr(error, "status", 500), getattr(error, "nodes", [])
            self._broadcast({"failure": failure})
            raise
        self._broadcast({"result": result})
        return result

    def _broadcast(self, outcome: object) -> None:
        """Broadcasts as JSON, since torch would pickle an object."""
        text = torch.frombuffer(bytearray(msgspec.json.encode(outcome)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(text)], device="cpu"), text):
            distributed.broadcast(tensor, 0, self._group)

    def _receive(self) -> Any:
        distributed.broadcast(size := torch.tensor([0], device="cpu"), 0, self._group)
        distributed.broadcast(text := torch.empty(int(size), dtype=torch.uint8, device="cpu"), 0, self._group)
        outcome = msgspec.json.decode(text.numpy().tobytes())
        if "failure" in outcome:
            is_startup, cause, status, nodes = outcome["failure"]
            raise StartupError(cause) if is_startup else ControlError(cause, status, nodes)
        return outcome["result"]


@contextmanager
def trainer_ranks(seconds: float) -> Iterator[SingleTrainer]:
    """A collective of the default group. The ranks wait on gloo, as NCCL would spin on GPUs that nodes may share."""
    if not distributed.is_initialized():
        raise StartupError("this needs torch.distributed's default group: call `init_process_group` first")
    group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
    try:
        yield _DistributedTrainer(group)
    finally:
        distributed.destroy_process_group(group)


class EngineLedGroup:
    """A torch.distributed group for weight broadcasts. Rank 0 is this process, and the nodes' ranks are the others."""

    def __init__(self, connection: RouterConnection, name: str, backend: str, address: str, node_ranks: int) -> None:
        self._connection, self._name, size = connection, name, 1 + node_ranks
        if backend not in ("nccl", "gloo") or (backend == "nccl" and not torch.cuda.is_available()):
            raise ControlError(f"`backend` must be gloo, or nccl if this process has a GPU, and not {backend!r}")
        nccl_cumem.set_default()
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        listener = bind(address, 0)
        port = listener.getsockname()[1]
        rendezvous = _in_daemon_thread(
            lambda: BroadcastGroup(address, port, 0, size, name, backend, device, _GROUP_TIMEOUT_SECONDS, listener)
        )
        membership = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        self.joined = self._control("/init_weights_update_group", membership | {"backend": backend})
        self._group = rendezvous.result()
        self._group.check_settings()

    def deliver(self, bucket: TensorBucket, options: JsonDict) -> Any:
        if self._group.closed:
            raise ControlError(f"the group {self._name!r} has failed; call `lead_weights_update_group` again")
        for device in {tensor.device for _, tensor in bucket if tensor.is_cuda}:
            torch.cuda.synchronize(device)  # another thread reads them, on another stream
        names, dtypes, shapes = zip(*(tensor_spec(*each) for each in bucket), strict=True)
        self._group.seconds = options["timeout"] or _GROUP_TIMEOUT_SECONDS
        sending = _in_daemon_thread(lambda: self._group.send(bucket))
        try:
            specs = {"names": names, "dtypes": dtypes, "shapes": shapes}
            reply = self._control("/update_weights_from_distributed", options | specs)
        except BaseException as error:
            ours = sending.exception() if sending.done() else None
            self.close()
            raise error from ours
        sending.result()
        return reply

    def close(self) -> None:
        self._group.close()

    def _control(self, path: str, fields: JsonDict) -> Any:
        return self._connection.control_sync(path, fields | {"group_name": self._name})


def _in_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a thread that can be abandoned: if the router refuses, no node will ever join the collective."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kvrelay-broadcast", daemon=True).start()
    return outcome
