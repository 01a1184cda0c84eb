"""Changes and reads one rank's weights. All ranks make the same calls, and come to the same result."""

import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import assert_never

import msgspec
import torch
from safetensors.torch import load, save
from torch import Tensor

from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.backup import Backup
from kvrelay.engine.resident import Resident
from kvrelay.engine.tied_head import SentHead
from kvrelay.node.commands.broadcasts import Broadcasts, within
from kvrelay.node.commands.sources import Sources
from kvrelay.node.ranks.group import Group
from kvrelay.node.ranks.identity import digest_once
from kvrelay.protocol.commands import (
    AddToParcel,
    Announced,
    CheckSource,
    CheckWeights,
    DropSource,
    EndUpdate,
    LoadWeights,
    OfWeights,
    Parcel,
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
        self._backup = Backup(resident)
        self._head: SentHead | None = None  # of a tied model, if the update has sent one
        self._finite_digest = ""  # of the last checkpoint whose values were checked

    def carry_out(self, deed: OfWeights) -> bytes:
        match deed:
            case CheckWeights(path, is_local):
                self._check_values(*self._checked(path, is_local))
                return self._finite_digest.encode()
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
            case EndUpdate(old):
                return self._changing("", old.digest if old else "", partial(self._end, self._backup, bool(old)))
            case ReadWeight(name, rows):
                return self._read(name, rows)
            case SendWeights(group, seconds):
                self._send(group, seconds)
            case _:
                assert_never(deed)
        return b""

    def _checked(self, path: str, is_local: bool = True) -> tuple[Saved, str]:
        """On all ranks together: the checkpoint, and its digest."""
        saved = self._ranks.together(lambda: self._sources.checkpoint(path, is_local))
        self._ranks.together(lambda: self._resident.check(saved))
        return saved, digest_once(saved, self._ranks)

    def _check_values(self, saved: Saved, digest: str) -> None:
        self._ranks.together(lambda: self._resident.check_saved_values(saved))
        self._finite_digest = digest

    def _check(self, source: Source) -> None:
        for name, shape, dtype in self._sources.outline(source):
            self._resident.covered(name, shape, dtype)
        if isinstance(source, Parcel):
            self._resident.check_values(self._sources.parcel)
        elif source == Announced([]) and self._head:  # no more tensors will come
            self._head.check()

    def _changing(self, ticket: str, digest: str, write: Callable[[], None]) -> bytes:
        if ticket != self._ticket:
            self._ticket, self._written, self._backup, self._head = ticket, set(), Backup(self._resident), None
        self._is_begun, error = False, None
        try:
            self._ranks.together(lambda: self._settled(write))
        except Exception as failure:  # whatever it was, the node must know what has become of its weights
            error = str(failure)
        ours = self._is_begun, self._written >= self._resident.shapes.keys(), self._backup.is_complete
        begun, complete, backed_up = zip(*self._ranks.gather(bytes(ours)), strict=True)
        if any(begun):
            self._rename(digest)
        if not all(backed_up):
            self._backup.discard()
        return msgspec.msgpack.encode(Taken(error, any(begun), all(complete), all(backed_up)))

    def _settled(self, write: Callable[[], None]) -> None:
        write()
        self._resident.settle()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _load(self, weights: Weights) -> None:
        def compare(digest: str) -> None:
            if digest != weights.digest:
                raise StartupError(f"{weights.path} no longer has the weights of version {weights.name!r}")

        def check() -> Saved:
            saved, digest = self._checked(weights.path or "")
            self._ranks.together(lambda: compare(digest))  # hosts may see different files
            return saved

        saved = check()
        if any(self._ranks.gather(b"unchecked" * (self._finite_digest != weights.digest))):
            self._check_values(saved, weights.digest)
        self._is_begun = True
        self._ranks.together(lambda: self._resident.load(saved))
        check()  # nobody has written to the files meanwhile

    def _take(self, deed: TakeWeights) -> None:
        try:
            with closing(self._sources.tensors(deed.source, deed.seconds, self._resident.check_values)) as tensors:
                for name, tensor in tensors:
                    if self._sources.outruns_a_backup(deed.source, tensor):
                        self._backup.discard()
                    for canonical in self._resident.covered(name, tuple(tensor.shape), tensor.dtype):
                        self._backup.add(canonical)
                        self._is_begun = True
                    self._written.update(written := self._resident.write(name, tensor))
                    if not written:
                        self._head = self._resident.as_tied_head(name, tensor) or self._head
        except Exception:
            self._sources.drop(deed.source)
            raise

    def _end(self, backup: Backup, rolls_back: bool) -> None:
        self._is_begun = rolls_back
        if rolls_back:
            backup.restore()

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
