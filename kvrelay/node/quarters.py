"""What one rank keeps in device memory, and all that refers to it. Each part can be given up, and taken again."""

import ctypes
import gc
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import torch

from kvrelay.engine.device_work import DeviceWork
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.load import Models, enough_memory, make_runner
from kvrelay.engine.runner import Runner
from kvrelay.engine.sizing import Sizes
from kvrelay.faults import Faults
from kvrelay.node.copier import Copier
from kvrelay.node.ranks.group import Group
from kvrelay.node.warm_up import warm_up
from kvrelay.protocol.commands import Occupy
from kvrelay.protocol.directory import RankAddress
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.wishes import Tag
from kvrelay.scheduler.limits import Limits
from kvrelay.transfer.backend import Backend, why_not_free
from kvrelay.transfer.checker import Checker
from kvrelay.transfer.published import publish
from kvrelay.transfer.writers import Writers


@dataclass(slots=True)
class Service:
    """What a rank needs to serve. Its CUDA graphs hold addresses, so it outlasts neither the weights nor the pool."""

    runner: Runner
    writers: Writers
    checker: Checker


class Quarters:
    def __init__(
        self,
        models: Models,
        sizes: Sizes,
        limits: Limits,
        group: Group,
        backend: Backend,
        faults: Faults,
        wake: Callable[[], None],
    ) -> None:
        self.models, self.sizes, self._limits, self.group = models, sizes, limits, group
        self._backend, self._faults, self._wake = backend, faults, wake
        self.memory: KvMemory | None = None
        self.copier: Copier | None = None
        self._service: Service | None = None

    @property
    def service(self) -> Service:
        if self._service is None:
            raise StartupError("its memory is released")
        return self._service

    def carry_out(self, deed: Occupy) -> bytes:
        self.occupy(deed.released)
        return b""

    def occupy(self, released: frozenset[Tag]) -> None:
        """On all ranks at once, with no step under way. After a failure it can be called again."""
        self.group.together(lambda: self._give_up(released))
        with enough_memory(self.sizes.device):
            self.group.together(lambda: self._take(released))
            if not released:
                self._serve()

    def _give_up(self, released: frozenset[Tag]) -> None:
        if not released:
            return
        if self._service:
            self._service.writers.shut()
            self._service = None
        if "kv_cache" in released and self.memory:
            if objection := why_not_free(self._backend):
                raise StartupError(f"it cannot release `kv_cache`: {objection}")
            if self.copier:
                self.copier.detach()
            self._backend.free()
            self.memory = None
        if "weights" in released:
            self.models.resident.offload()
        gc.unfreeze()  # what was made at the start may be in cycles
        gc.collect()
        gc.freeze()
        if self.sizes.device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()  # each runner's stream has its own
            torch.cuda.empty_cache()
        else:
            ctypes.CDLL(None).malloc_trim(0)  # else each runner's thread leaves its arena full of freed memory

    def _take(self, released: frozenset[Tag]) -> None:
        model, draft = self.models.model, self.models.draft
        if "weights" not in released:
            self.models.resident.restore()
        if "kv_cache" not in released and not self.memory:
            shapes = model.config, self.group.shard, self.sizes
            self.memory = KvMemory.allocate(*shapes, self._backend.allocate, draft.config if draft else None)
            self._address, self.slots = publish(self._backend, self.memory.stores, self.sizes.slots)
            if self.copier:
                self.copier.attach(self.memory.stores)

    def _serve(self) -> None:
        assert self.memory is not None
        models, stores, shard = self.models, self.memory.stores, self.group.shard
        runner = make_runner(DeviceWork(models.model, models.draft, self.memory, self.sizes, models.encoding))
        warm_up(runner, self.sizes, self._limits)
        encoded = self.group.gather(msgspec.msgpack.encode(self._address))
        self.addresses = tuple(msgspec.msgpack.decode(each, type=RankAddress) for each in encoded)
        writers = Writers(self._backend, self.addresses, shard.rank, stores, self.slots, self._wake, self._faults)
        self._service = Service(runner, writers, Checker(stores, self.slots, self._wake, self._faults))
