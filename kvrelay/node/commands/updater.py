"""Changes and reads one rank's weights. All ranks make the same calls, and come to the same result."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import assert_never

import msgspec
import torch
from safetensors.torch import load, save
from torch import Tensor

from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.resident import Resident
from kvrelay.node.commands.broadcasts import Broadcasts, within
from kvrelay.node.commands.sources import Sources
from kvrelay.node.ranks.group import Group
from kvrelay.protocol.commands import (
    AddToParcel,
    CheckSource,
    CheckWeights,
    DropSource,
    LoadWeights,
    OfWeights,
    ReadWeight,
    SendWeights,
    Source,
    Taken,
    TakeWeights,
)
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.wishes import Weights

MAX_READ_VALUES = 2**21


class Updater:
    def __init__(
        self, resident: Resident, ranks: Group, sources: Sources, broadcasts: Broadcasts, rename: Callable[[str], None]
    ) -> None:
        """`rename` hears the digest of the weights that are being written."""
        self._resident, self._ranks, self._sources, self._broadcasts = resident, ranks, sources, broadcasts
        self._rename = rename
        self._ticket, self._written = "", set[str]()
        self._is_begun = False

    def carry_out(self, deed: OfWeights) -> bytes:
        match deed:
            case CheckWeights(path, is_local):
                return self._ranks.together(lambda: self._checked(path, is_local)).digest().encode()
            case LoadWeights(weights):
                return self._changing("", weights.digest, lambda: self._load(weights))
            case AddToParcel():
                self._sources.add(deed)
            case CheckSource(source):
                self._ranks.together(lambda: self._check(source))
            case DropSource(source):
                self._sources.drop(source)
            case TakeWeights():
                return self._changing(deed.ticket, deed.digest, lambda: self._take(deed))
            case ReadWeight(name, rows):
                return self._read(name, rows)
            case SendWeights(group, seconds):
                self._send(group, seconds)
            case _:
                assert_never(deed)
        return b""

    def _checked(self, path: str, is_local: bool = True) -> Saved:
        self._resident.check(saved := self._sources.checkpoint(path, is_local))
        saved.digest()
        return saved

    def _check(self, source: Source) -> None:
        for name, shape, dtype in self._sources.outline(source):
            self._resident.covered(name, shape, dtype)

    def _changing(self, ticket: str, digest: str, write: Callable[[], None]) -> bytes:
        if ticket != self._ticket:
            self._ticket, self._written = ticket, set()
        self._is_begun, error = False, None
        try:
            self._ranks.together(lambda: self._settled(write))
        except Exception as failure:  # whatever it was, the node must know what has become of its weights
            error = str(failure)
        states = self._ranks.gather(bytes([self._is_begun, self._written >= self._resident.shapes.keys()]))
        if is_begun := any(state[0] for state in states):
            self._rename(digest)
        return msgspec.msgpack.encode(Taken(error, is_begun, all(state[1] for state in states)))

    def _settled(self, write: Callable[[], None]) -> None:
        write()
        self._resident.settle()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _load(self, weights: Weights) -> None:
        def check() -> Saved:
            if (saved := self._checked(weights.path or "")).digest() != weights.digest:
                raise StartupError(f"{weights.path} no longer has the weights of version {weights.name!r}")
            return saved

        saved, self._is_begun = check(), True
        self._resident.load(saved)
        check()  # nobody has written to the files meanwhile

    def _take(self, deed: TakeWeights) -> None:
        try:
            with closing(self._sources.tensors(deed.source, deed.seconds)) as tensors:
                for name, tensor in tensors:
                    self._is_begun |= bool(self._resident.covered(name, tuple(tensor.shape), tensor.dtype))
                    self._written.update(self._resident.write(name, tensor))
        except Exception:
            self._sources.drop(deed.source)
            raise

    def _read(self, name: str, rows: int) -> bytes:
        if not (canonical := self._resident.canonical(name)):
            raise StartupError(f"the model has no single weight {name!r}")
        if (values := self._whole(canonical)[:rows]).numel() > MAX_READ_VALUES:
            raise StartupError(f"those are {values.numel()} values; lower `truncate_size` to get {MAX_READ_VALUES}")
        return msgspec.json.encode(values.float().tolist())

    def _send(self, name: str, seconds: float) -> None:
        is_first, shapes = not self._ranks.shard.rank, self._resident.shapes
        group = self._ranks.together(lambda: self._broadcasts[name] if is_first else None)
        tensors = ((each, self._whole(each)) for each in shapes)
        try:
            if group:
                specs = [(each, str(self._dtype(each)), shapes[each]) for each in shapes]
                group.seconds = seconds
                group.send(within(seconds, group, tensors), specs)
        except Exception:
            self._broadcasts.leave(name)
            raise
        finally:
            for _ in tensors if self._ranks.shard.ranks > 1 else ():  # the ranks stay in step, whatever has failed
                pass

    def _dtype(self, name: str) -> torch.dtype:
        """Some small tensors are kept in float32."""
        return torch.float32 if math.prod(self._resident.shapes[name]) < 2**20 else self._resident.dtype

    def _whole(self, name: str) -> Tensor:
        """On the host."""
        pieces = self._ranks.together(lambda: self._resident.pieces(name))
        ours = {",".join(str(each.start or 0) for each in part): piece for part, piece in pieces}
        everyone = [ours] if self._ranks.shard.ranks == 1 else map(load, self._ranks.gather(save(ours)))
        whole = torch.empty(self._resident.shapes[name], dtype=self._dtype(name))
        for corner, piece in (item for each in everyone for item in each.items()):
            starts = map(int, filter(None, corner.split(",")))
            whole[tuple(slice(at, at + size) for at, size in zip(starts, piece.shape, strict=False))] = piece
        return whole
