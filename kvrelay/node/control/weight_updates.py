"""In-place weight updates on one rank, from a checkpoint, an upload, a broadcast or IPC handles."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import TypeVar, assert_never

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from kvrelay.checkpoint.files import allowed_source
from kvrelay.checkpoint.quantization import Scheme
from kvrelay.checkpoint.saved_model import Checkpoint, find_checkpoint
from kvrelay.engine.weights.loaded import CODES_SUFFIX, LoadedWeights, TiedHeadCheck, WeightBackup
from kvrelay.engine.weights.quantized_slice import QuantizedSlice, whole_slices
from kvrelay.net.ports import reserve_port
from kvrelay.node.rank_group import RankGroup, kv_scales_digest, weights_digest
from kvrelay.protocol.commands import (
    MAX_UPLOAD_BYTES,
    AnnouncedTensors,
    AppendToUpload,
    BroadcastTensors,
    CheckSource,
    CheckWeights,
    DropSource,
    EndUpdate,
    FindPort,
    GroupCommand,
    IpcTensors,
    JoinGroup,
    LeaveGroup,
    LoadWeights,
    ReadWeight,
    ReceiveWeights,
    SendWeights,
    TensorSpec,
    UpdateSource,
    UploadedTensors,
    WeightCommand,
    WeightWriteResult,
)
from kvrelay.protocol.desired_state import WeightsVersion, kv_digest
from kvrelay.protocol.errors import CommandError, OperatorError, blaming
from kvrelay.settings import NodeSettings
from kvrelay.weight_sync import broadcast, ipc
from kvrelay.weight_sync.tensors import parse_dtype

T = TypeVar("T")

TensorHeaders = list[tuple[str, tuple[int, ...], torch.dtype]]

MAX_GROUPS = 16

MAX_READ_VALUES = 2**21
_MIN_TIMEOUT_SECONDS = 0.1  # to torch, a timeout of 0 means none
# A weight copy between nodes blocks all other commands, so a stalled node times out long before the command would.
_INTERNAL_JOIN_SECONDS, _INTERNAL_TENSOR_SECONDS = 30.0, 120.0


class BroadcastGroups:
    """The `torch.distributed` groups that a rank has joined, to receive weights or to send its own."""

    def __init__(self, ranks: RankGroup, device: torch.device, host: str) -> None:
        self._ranks, self._device, self._host = ranks, device, host
        self._groups: dict[str, broadcast.BroadcastGroup] = {}
        self._reserved_port = ExitStack()  # the latest from `FindPort`, kept for the group that is to meet there

    def __getitem__(self, name: str) -> broadcast.BroadcastGroup:
        if name not in self._groups:
            raise CommandError(f"it is in no group {name!r}; after a failure or a restart, make the group again")
        return self._groups[name]

    def execute(self, command: GroupCommand) -> bytes:
        match command:
            case FindPort():
                self._reserved_port.close()
                try:
                    return b"%d" % self._reserved_port.enter_context(reserve_port(self._host))
                except OperatorError as error:
                    raise CommandError(str(error)) from error
            case JoinGroup():
                self._ranks.run_on_all(lambda: self._join(command))
            case LeaveGroup(name):
                self.leave(name)
        return b""

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _join(self, command: JoinGroup) -> None:
        """Joins a group. It replaces any of the same name, as a trainer that restarts cannot destroy its old one."""
        self.leave(command.name)
        if len(self._groups) >= MAX_GROUPS:
            raise CommandError(f"it is in {MAX_GROUPS} groups, which is the limit")
        if command.rank or not self._ranks.rank:
            self._groups[command.name] = broadcast.BroadcastGroup(
                address=command.address,
                port=command.port,
                rank=command.rank + self._ranks.rank,
                world_size=command.world_size,
                name=command.name,
                backend=command.backend,
                device=self._device,
                seconds=min(command.seconds, _INTERNAL_JOIN_SECONDS) if command.is_internal else command.seconds,
                is_confined=not command.is_internal,  # a node sends exactly what it has announced
                most_seconds=_INTERNAL_TENSOR_SECONDS if command.is_internal else math.inf,
            )


def with_deadline(seconds: float, group: broadcast.BroadcastGroup, tensors: Iterable[T]) -> Iterator[T]:
    """Yields the tensors, and sets the group's timeout before each to what is left of `seconds`."""
    deadline, group.seconds = time.monotonic() + seconds, max(seconds, _MIN_TIMEOUT_SECONDS)
    for tensor in tensors:
        yield tensor
        group.seconds = max(deadline - time.monotonic(), _MIN_TIMEOUT_SECONDS)


class WeightSources:
    """Opens the sources of new weights on one rank: a checkpoint, uploaded tensors, a broadcast or IPC handles."""

    def __init__(self, settings: NodeSettings, broadcasts: BroadcastGroups, device: torch.device, rank: int) -> None:
        self._settings, self._broadcasts, self._device, self._rank = settings, broadcasts, device, rank
        self._bytes, self._tensors = bytearray(), dict[str, Tensor]()  # an upload, before and after it is unpacked

    def checkpoint(self, path: str, is_local: bool = True) -> Checkpoint:
        with blaming(repr(path)):
            is_own = path == self._settings.model
            return find_checkpoint(
                path if is_own else allowed_source(path, self._settings.weights_root, "--weights-root", is_local)
            )

    def add(self, piece: AppendToUpload) -> None:
        """Appends a piece of an upload. Offset 0 starts a new one."""
        if not piece.offset:
            self._bytes, self._tensors = bytearray(), {}
        if piece.offset != len(self._bytes) or piece.offset + len(piece.data) > MAX_UPLOAD_BYTES:
            raise CommandError("the tensors' bytes have come out of order, or are too many")
        self._bytes += piece.data

    def headers(self, source: UpdateSource) -> TensorHeaders:
        """The name, shape and dtype of each tensor, as far as they are known before the tensors arrive."""
        match source:
            case UploadedTensors(size):
                self._unpack(size)
                return [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors.items()]
            case BroadcastTensors(name, specs):
                self._broadcasts[name]  # raises unless this rank has joined the group
                return self.headers(AnnouncedTensors(specs or []))
            case AnnouncedTensors(specs):
                return [(name, shape, parse_dtype(dtype)) for name, dtype, shape in specs]
        return []

    @property
    def uploaded(self) -> list[tuple[str, Tensor]]:
        """The uploaded tensors, once `headers` has unpacked them."""
        return [*self._tensors.items()]

    def tensors(
        self, source: UpdateSource, seconds: float, check: ipc.TensorCheck
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Yields the named tensors. `check` sees each one first, except for an upload's, which were checked earlier."""
        match source:
            case UploadedTensors():
                while self._tensors:
                    yield self._tensors.popitem()
            case BroadcastTensors(name, specs):
                for named in with_deadline(seconds, group := self._broadcasts[name], group.receive(specs)):
                    check([named])
                    yield named
            case IpcTensors(addresses, node):
                yield from ipc.receive_by_ipc(addresses, self._device, f"{node}/{self._rank}", seconds, check)

    def is_too_fast_for_backup(self, source: UpdateSource, tensor: Tensor) -> bool:
        """Whether to skip the backup: a GPU receives by IPC or NCCL many times faster than it can copy to the host."""
        return self._device.type == "cuda" and (isinstance(source, IpcTensors) or tensor.is_cuda)

    def drop(self, source: UpdateSource) -> None:
        self._bytes, self._tensors = bytearray(), {}
        if isinstance(source, BroadcastTensors):
            self._broadcasts.leave(source.group)

    def _unpack(self, size: int) -> None:
        data, self._bytes = bytes(self._bytes), bytearray()
        if len(data) != size:
            raise CommandError(f"{len(data)} of the tensors' {size} bytes have come")
        try:
            self._tensors = load(data)
        except (SafetensorError, KeyError) as error:  # the second is for a type that torch lacks
            raise CommandError(f"the tensors are not safetensors bytes, and no pickle is read: {error}") from error


class WeightUpdater:
    """Updates, reads and sends one rank's weights. All ranks make the same calls, and come to the same result."""

    def __init__(
        self,
        weights: LoadedWeights,
        ranks: RankGroup,
        sources: WeightSources,
        broadcasts: BroadcastGroups,
        on_new_digest: Callable[[str], None],
        clipped_adapters: Callable[[], list[str]],
    ) -> None:
        """`on_new_digest` is called with the `kv_digest` of the new weights, once any rank has begun to write them."""
        self._weights, self._ranks, self._sources, self._broadcasts = weights, ranks, sources, broadcasts
        self._node = ranks.whole_node  # which has all of the model, to read or to send
        self._on_new_digest, self._clipped_adapters = on_new_digest, clipped_adapters
        self._lock_id, self._written = "", set[str]()
        self._is_begun = False
        self._backup = WeightBackup(weights)
        self._head: TiedHeadCheck | None = (
            None  # the LM head of a model with tied embeddings, if the update has sent one
        )
        self._finite_digest = ""  # of the last checkpoint whose values were checked

    def execute(self, command: WeightCommand) -> bytes:
        match command:
            case CheckWeights(path, is_local):
                self._check_values(*self._open_checkpoint(path, is_local))
                return self._finite_digest.encode()
            case LoadWeights(weights):
                return self._run_update("", weights.digest, lambda: self._load(weights))
            case AppendToUpload():
                self._sources.add(command)
            case CheckSource(source):
                self._ranks.run_on_all(lambda: self._check_source(source))
            case DropSource(source):
                self._sources.drop(source)
            case ReceiveWeights():
                return self._run_update(command.lock_id, command.digest, lambda: self._receive(command))
            case EndUpdate(old):
                return self._run_update("", old.digest if old else "", partial(self._end, self._backup, bool(old)))
            case ReadWeight(name, rows):
                return self._read(name, rows)
            case SendWeights(group, seconds):
                self._send(group, seconds)
            case _:
                assert_never(command)
        return b""

    def _open_checkpoint(self, path: str, is_local: bool = True) -> tuple[Checkpoint, str]:
        """A collective. Returns the checkpoint, whose tensors fit the model, and its digest."""
        saved = self._ranks.run_on_all(lambda: self._sources.checkpoint(path, is_local))
        self._ranks.run_on_all(lambda: self._weights.check_checkpoint(saved))
        return saved, weights_digest(saved, self._ranks)

    def _check_values(self, saved: Checkpoint, digest: str) -> None:
        self._ranks.run_on_all(lambda: self._weights.check_checkpoint_values(saved))
        self._finite_digest = digest

    def _check_source(self, source: UpdateSource) -> None:
        for name, shape, dtype in self._sources.headers(source):
            self._weights.names_set_by(name, shape, dtype)
        if isinstance(source, UploadedTensors):
            self._weights.check_values(self._sources.uploaded)
        elif source == AnnouncedTensors([]) and self._head:  # no more tensors will come
            self._head.check()

    def _run_update(self, lock_id: str, digest: str, write: Callable[[], None]) -> bytes:
        """Runs `write` on all ranks, and returns the encoded result. Writes under one lock id share a backup."""
        if lock_id != self._lock_id:
            self._lock_id, self._written, self._backup, self._head = lock_id, set(), WeightBackup(self._weights), None
        self._is_begun, error = False, None
        try:
            self._ranks.run_on_all(lambda: self._write_and_sync(write))
        except Exception as failure:  # whatever the failure, the node must learn the state of its weights
            error = str(failure)
        ours = self._is_begun, self._written >= self._weights.essential, self._backup.is_complete
        begun, complete, backed_up = zip(*self._ranks.all_gather(bytes(ours)), strict=True)
        result = WeightWriteResult(error, any(begun), all(complete), all(backed_up))
        if result.is_begun:
            kv_scales = kv_scales_digest(self._weights, self._ranks)
            self._on_new_digest(kv_digest(digest, kv_scales))
            by_rank = self._ranks.all_gather(" ".join(self._clipped_adapters()).encode())
            clipped = frozenset(b" ".join(by_rank).decode().split())
            result = msgspec.structs.replace(result, kv_scales=kv_scales, clipped_adapters=clipped)
        if not all(backed_up):
            self._backup.discard()
        return msgspec.msgpack.encode(result)

    def _write_and_sync(self, write: Callable[[], None]) -> None:
        write()
        self._weights.repack()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _load(self, weights: WeightsVersion) -> None:
        def compare(digest: str) -> None:
            if digest != weights.digest:
                raise CommandError(f"{weights.path} no longer has the weights of version {weights.name!r}")

        def check() -> Checkpoint:
            saved, digest = self._open_checkpoint(weights.path or "")
            self._ranks.run_on_all(lambda: compare(digest))  # hosts may see different files
            return saved

        saved = check()
        if any(self._ranks.all_gather(b"unchecked" * (self._finite_digest != weights.digest))):
            self._check_values(saved, weights.digest)
        self._is_begun = True
        self._ranks.run_on_all(lambda: self._weights.load_checkpoint(saved))
        check()  # that the files did not change during the load

    def _receive(self, command: ReceiveWeights) -> None:
        changed: list[str] = []
        try:
            with closing(self._sources.tensors(command.source, command.seconds, self._weights.check_values)) as tensors:
                for name, tensor in tensors:
                    if self._sources.is_too_fast_for_backup(command.source, tensor):
                        self._backup.discard()
                    for canonical in self._weights.names_set_by(name, tuple(tensor.shape), tensor.dtype):
                        self._backup.add(canonical)
                        self._is_begun = True
                    self._written.update(written := self._weights.write(name, tensor))
                    changed += written
                    if not written:
                        self._head = self._weights.as_tied_head(name, tensor) or self._head
        except Exception:
            self._sources.drop(command.source)
            raise
        stale = self._weights.kv_scales_set_by(changed) - self._written  # another node sends its scales
        for name in stale:
            self._backup.add(name)
        self._weights.derive_kv_scales(stale)

    def _end(self, backup: WeightBackup, rolls_back: bool) -> None:
        self._is_begun = rolls_back
        if rolls_back:
            backup.restore()

    def _read(self, name: str, rows: int) -> bytes:
        if not (canonical := self._weights.canonical_name(name)):
            raise CommandError(f"the model has no single weight {name!r}")
        if (values := self._gather_tensor(canonical)[:rows]).numel() > MAX_READ_VALUES:
            raise CommandError(f"those are {values.numel()} values; lower `truncate_size` to get {MAX_READ_VALUES}")
        return msgspec.json.encode(values.float().tolist())

    def _send(self, name: str, seconds: float) -> None:
        """Broadcasts all weights from rank 0 of this node. The other ranks only take part in gathering them."""
        is_first, shapes = not self._node.rank, self._weights.shapes
        group = self._node.run_on_all(lambda: self._broadcasts[name] if is_first else None)
        tensors = map(self._gather_to_send, shapes)
        try:
            if group:
                specs = [self._spec_to_send(each) for each in shapes]
                group.seconds = seconds
                group.send(with_deadline(seconds, group, tensors), specs)
        except Exception:
            self._broadcasts.leave(name)
            raise
        finally:
            for _ in tensors if self._node.size > 1 else ():  # keeps the ranks in step after a failure
                pass

    def _spec_to_send(self, name: str) -> TensorSpec:
        shape = self._weights.shapes[name]
        if scheme := self._weights.grouped_scheme(name):
            return name + CODES_SUFFIX, str(torch.uint8), (QuantizedSlice.size_in_bytes(scheme, shape),)
        return name, str(self._dtype(name)), shape

    def _gather_to_send(self, name: str) -> tuple[str, Tensor]:
        """A collective. A weight in groups is sent as its codes and scales, so that the receiver rounds nothing."""
        if scheme := self._weights.grouped_scheme(name):
            return name + CODES_SUFFIX, self._gather_codes(name, scheme).to_bytes()
        return name, self._gather_tensor(name)

    def _gather_codes(self, name: str, scheme: Scheme) -> QuantizedSlice:
        pieces = self._node.run_on_all(lambda: self._weights.quantized_pieces(name))
        ours = {",".join(f"{each.start}:{each.stop}" for each in piece.slices): piece.to_bytes() for piece in pieces}
        whole = QuantizedSlice.empty(scheme, whole_slices(self._weights.shapes[name]))
        for bounds, data in self._from_all_ranks(ours):
            slices = tuple(slice(*map(int, each.split(":"))) for each in bounds.split(","))
            whole.put(QuantizedSlice.from_bytes(data, scheme, slices))
        return whole

    def _from_all_ranks(self, ours: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        everyone = [ours] if self._node.size == 1 else map(load, self._node.all_gather(save(ours)))
        return (item for each in everyone for item in each.items())

    def _dtype(self, name: str) -> torch.dtype:
        """The dtype in which a tensor is read or sent: float32 for small ones, as some of those are kept in it."""
        return torch.float32 if math.prod(self._weights.shapes[name]) < 2**20 else self._weights.dtype

    def _gather_tensor(self, name: str) -> Tensor:
        """A collective. Assembles a whole tensor on the host from the shards of all ranks."""
        pieces = self._node.run_on_all(lambda: self._weights.pieces(name))
        ours = {",".join(str(each.start or 0) for each in part): piece for part, piece in pieces}
        whole = torch.empty(self._weights.shapes[name], dtype=self._dtype(name))
        for corner, piece in self._from_all_ranks(ours):
            starts = map(int, filter(None, corner.split(",")))
            whole[tuple(slice(at, at + size) for at, size in zip(starts, piece.shape, strict=False))] = piece
        return whole
