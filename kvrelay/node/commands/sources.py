"""Opens what an operator offers one rank as new weights: a checkpoint, a parcel, a broadcast or shared memory."""

from collections.abc import Generator

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from kvrelay.checkpoint.places import origin
from kvrelay.checkpoint.saved import Saved, find_saved
from kvrelay.node.commands.broadcasts import Broadcasts, within
from kvrelay.protocol.commands import MAX_PARCEL_BYTES, AddToParcel, Announced, Broadcast, Handles, Parcel, Source
from kvrelay.protocol.errors import CommandError, blaming
from kvrelay.settings import NodeSettings
from kvrelay.shipping import ipc
from kvrelay.shipping.groups import dtype_named

Outline = list[tuple[str, tuple[int, ...], torch.dtype]]


class Sources:
    """Opens the sources of new weights on one rank: a checkpoint, uploaded tensors, a broadcast or IPC handles."""

    def __init__(self, settings: NodeSettings, broadcasts: Broadcasts, device: torch.device, rank: int) -> None:
        self._settings, self._broadcasts, self._device, self._rank = settings, broadcasts, device, rank
        self._bytes, self._tensors = bytearray(), dict[str, Tensor]()  # an upload, before and after it is unpacked

    def checkpoint(self, path: str, is_local: bool = True) -> Saved:
        with blaming(repr(path)):
            is_own = path == self._settings.model
            return find_saved(path if is_own else origin(path, self._settings.weights_root, "--weights-root", is_local))

    def add(self, piece: AddToParcel) -> None:
        """Appends a piece of an upload. Offset 0 starts a new one."""
        if not piece.offset:
            self._bytes, self._tensors = bytearray(), {}
        if piece.offset != len(self._bytes) or piece.offset + len(piece.data) > MAX_PARCEL_BYTES:
            raise CommandError("the tensors' bytes have come out of order, or are too many")
        self._bytes += piece.data

    def outline(self, source: Source) -> Outline:
        """The name, shape and dtype of each tensor, as far as they are known before the tensors arrive."""
        match source:
            case Parcel(size):
                self._unpack(size)
                return [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors.items()]
            case Broadcast(name, specs):
                self._broadcasts[name]  # raises unless this rank has joined the group
                return self.outline(Announced(specs or []))
            case Announced(specs):
                return [(name, shape, dtype_named(dtype)) for name, dtype, shape in specs]
        return []

    @property
    def parcel(self) -> list[tuple[str, Tensor]]:
        """The uploaded tensors, once `headers` has unpacked them."""
        return [*self._tensors.items()]

    def tensors(self, source: Source, seconds: float, check: ipc.Check) -> Generator[tuple[str, Tensor], None, None]:
        """Yields the named tensors. `check` sees each one first, except for an upload's, which were checked earlier."""
        match source:
            case Parcel():
                while self._tensors:
                    yield self._tensors.popitem()
            case Broadcast(name, specs):
                for named in within(seconds, group := self._broadcasts[name], group.receive(specs)):
                    check([named])
                    yield named
            case Handles(addresses, node):
                yield from ipc.receive(addresses, self._device, f"{node}/{self._rank}", seconds, check)

    def outruns_a_backup(self, source: Source, tensor: Tensor) -> bool:
        """Whether to skip the backup: a GPU receives by IPC or NCCL many times faster than it can copy to the host."""
        return self._device.type == "cuda" and (isinstance(source, Handles) or tensor.is_cuda)

    def drop(self, source: Source) -> None:
        self._bytes, self._tensors = bytearray(), {}
        if isinstance(source, Broadcast):
            self._broadcasts.leave(source.group)

    def _unpack(self, size: int) -> None:
        data, self._bytes = bytes(self._bytes), bytearray()
        if len(data) != size:
            raise CommandError(f"{len(data)} of the tensors' {size} bytes have come")
        try:
            self._tensors = load(data)
        except (SafetensorError, KeyError) as error:  # the second is for a type that torch lacks
            raise CommandError(f"the tensors are not safetensors bytes, and no pickle is read: {error}") from error
