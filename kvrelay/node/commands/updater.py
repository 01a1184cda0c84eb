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
from kvrelay.protocol.errors import CommandError
from kvrelay.protocol.wishes import Weights

MAX_READ_VALUES = 2**21


class Updater:
    """Updates, reads and sends one rank's weights. All ranks make the same calls, and come to the same result."""

    def __init__(
        self,
        resident: Resident,
        ranks: Group,
        sources: Sources,
        broadcasts: Broadcasts,
        on_new_digest: Callable[[str], None],
    ) -> None:
        """`on_new_digest` is called with the digest of the new weights, once any rank has begun to write them."""
        self._resident, self._ranks, self._sources, self._broadcasts = resident, ranks, sources, broadcasts
        self._on_new_digest = on_new_digest
        self._ticket, self._written = "", set[str]()
        self._is_begun = False
        self._backup = Backup(resident)
        self._head: SentHead | None = None  # the LM head of a model with tied embeddings, if the update has sent one
        self._finite_digest = ""  # of the last checkpoint whose values were checked

    def carry_out(self, command: OfWeights) -> bytes:
        match command:
            case CheckWeights(path, is_local):
                self._check_values(*self._open_checkpoint(path, is_local))
                return self._finite_digest.encode()
            case LoadWeights(weights):
                return self._run_update("", weights.digest, lambda: self._load(weights))
            case AddToParcel():
                self._sources.add(command)
            case CheckSource(source):
                self._ranks.together(lambda: self._check_source(source))
            case DropSource(source):
                self._sources.drop(source)
            case TakeWeights():
                return self._run_update(command.ticket, command.digest, lambda: self._receive(command))
            case EndUpdate(old):
                return self._run_update("", old.digest if old else "", partial(self._end, self._backup, bool(old)))
            case ReadWeight(name, rows):
                return self._read(name, rows)
            case SendWeights(group, seconds):
                self._send(group, seconds)
            case _:
                assert_never(command)
        return b""

    def _open_checkpoint(self, path: str, is_local: bool = True) -> tuple[Saved, str]:
        """A collective. Returns the checkpoint, whose tensors fit the model, and its digest."""
        saved = self._ranks.together(lambda: self._sources.checkpoint(path, is_local))
        self._ranks.together(lambda: self._resident.check(saved))
        return saved, digest_once(saved, self._ranks)

    def _check_values(self, saved: Saved, digest: str) -> None:
        self._ranks.together(lambda: self._resident.check_saved_values(saved))
        self._finite_digest = digest

    def _check_source(self, source: Source) -> None:
        for name, shape, dtype in self._sources.outline(source):
            self._resident.covered(name, shape, dtype)
        if isinstance(source, Parcel):
            self._resident.check_values(self._sources.parcel)
        elif source == Announced([]) and self._head:  # no more tensors will come
            self._head.check()

    def _run_update(self, ticket: str, digest: str, write: Callable[[], None]) -> bytes:
        """Runs `write` on all ranks, and returns the encoded result. Writes under one lock id share a backup."""
        if ticket != self._ticket:
            self._ticket, self._written, self._backup, self._head = ticket, set(), Backup(self._resident), None
        self._is_begun, error = False, None
        try:
            self._ranks.together(lambda: self._write_and_sync(write))
        except Exception as failure:  # whatever the failure, the node must learn the state of its weights
            error = str(failure)
        ours = self._is_begun, self._written >= self._resident.shapes.keys(), self._backup.is_complete
        begun, complete, backed_up = zip(*self._ranks.gather(bytes(ours)), strict=True)
        if any(begun):
            self._on_new_digest(digest)
        if not all(backed_up):
            self._backup.discard()
        return msgspec.msgpack.encode(Taken(error, any(begun), all(complete), all(backed_up)))

    def _write_and_sync(self, write: Callable[[], None]) -> None:
        write()
        self._resident.settle()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _load(self, weights: Weights) -> None:
        def compare(digest: str) -> None:
            if digest != weights.digest:
                raise CommandError(f"{weights.path} no longer has the weights of version {weights.name!r}")

        def check() -> Saved:
            saved, digest = self._open_checkpoint(weights.path or "")
            self._ranks.together(lambda: compare(digest))  # hosts may see different files
            return saved

        saved = check()
        if any(self._ranks.gather(b"unchecked" * (self._finite_digest != weights.digest))):
            self._check_values(saved, weights.digest)
        self._is_begun = True
        self._ranks.together(lambda: self._resident.load(saved))
        check()  # that the files did not change during the load

    def _receive(self, command: TakeWeights) -> None:
        try:
            with closing(
                self._sources.tensors(command.source, command.seconds, self._resident.check_values)
            ) as tensors:
                for name, tensor in tensors:
                    if self._sources.outruns_a_backup(command.source, tensor):
                        self._backup.discard()
                    for canonical in self._resident.covered(name, tuple(tensor.shape), tensor.dtype):
                        self._backup.add(canonical)
                        self._is_begun = True
                    self._written.update(written := self._resident.write(name, tensor))
                    if not written:
                        self._head = self._resident.as_tied_head(name, tensor) or self._head
        except Exception:
            self._sources.drop(command.source)
            raise

    def _end(self, backup: Backup, rolls_back: bool) -> None:
        self._is_begun = rolls_back
        if rolls_back:
            backup.restore()

    def _read(self, name: str, rows: int) -> bytes:
        if not (canonical := self._resident.canonical(name)):
            raise CommandError(f"the model has no single weight {name!r}")
        if (values := self._gather_tensor(canonical)[:rows]).numel() > MAX_READ_VALUES:
            raise CommandError(f"those are {values.numel()} values; lower `truncate_size` to get {MAX_READ_VALUES}")
        return msgspec.json.encode(values.float().tolist())

    def _send(self, name: str, seconds: float) -> None:
        """Broadcasts all weights from rank 0 of this node. The other ranks only take part in gathering them."""
        is_first, shapes = not self._ranks.shard.rank, self._resident.shapes
        group = self._ranks.together(lambda: self._broadcasts[name] if is_first else None)
        tensors = ((each, self._gather_tensor(each)) for each in shapes)
        try:
            if group:
                specs = [(each, str(self._dtype(each)), shapes[each]) for each in shapes]
                group.seconds = seconds
                group.send(within(seconds, group, tensors), specs)
        except Exception:
            self._broadcasts.leave(name)
            raise
        finally:
            for _ in tensors if self._ranks.shard.ranks > 1 else ():  # keeps the ranks in step after a failure
                pass

    def _dtype(self, name: str) -> torch.dtype:
        """The dtype in which a tensor is read or sent: float32 for small ones, as some of those are kept in it."""
        return torch.float32 if math.prod(self._resident.shapes[name]) < 2**20 else self._resident.dtype

    def _gather_tensor(self, name: str) -> Tensor:
        """A collective. Assembles a whole tensor on the host from the shards of all ranks."""
        pieces = self._ranks.together(lambda: self._resident.pieces(name))
        ours = {",".join(str(each.start or 0) for each in part): piece for part, piece in pieces}
        everyone = [ours] if self._ranks.shard.ranks == 1 else map(load, self._ranks.gather(save(ours)))
        whole = torch.empty(self._resident.shapes[name], dtype=self._dtype(name))
        for corner, piece in (item for each in everyone for item in each.items()):
            starts = map(int, filter(None, corner.split(",")))
            whole[tuple(slice(at, at + size) for at, size in zip(starts, piece.shape, strict=False))] = piece
        return whole
