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
    """Everything that a rank needs to run steps and transfers.

    The CUDA graphs hold addresses, so this must be dropped before the weights or the KV pool are.
    """

    runner: Runner
    writers: Writers
    checker: Checker


class Quarters:
    """One rank's weights and KV pool, and all that refers to them. Each can be released and resumed."""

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
        self._serving: Service | None = None

    @property
    def service(self) -> Service:
        if self._serving is None:
            raise StartupError("its memory is released")
        return self._serving

    def carry_out(self, command: Occupy) -> bytes:
        self.occupy(command.released)
        return b""

    def occupy(self, released: frozenset[Tag]) -> None:
        """Releases what `released` names, and resumes the rest.

        All ranks call it together, with no step under way. After a failure it can be called again.
        """
        self.group.together(lambda: self._release(released))
        with enough_memory(self.sizes.device):
            self.group.together(lambda: self._resume(released))
            if not released:
                self._start_serving()

    def _release(self, released: frozenset[Tag]) -> None:
        if not released:
            return
        if self._serving:
            self._serving.writers.shut()
            self._serving = None
        if "kv_cache" in released and self.memory:
            if reason := why_not_free(self._backend):
                raise StartupError(f"it cannot release `kv_cache`: {reason}")
            if self.copier:
                self.copier.detach()
            self._backend.free()
            self.memory = None
        if "weights" in released:
            self.models.resident.offload()
        gc.unfreeze()  # objects from start-up may be in reference cycles
        gc.collect()
        gc.freeze()
        if self.sizes.device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()  # each executor's stream has its own
            torch.cuda.empty_cache()
        else:
            ctypes.CDLL(None).malloc_trim(0)  # otherwise each executor's thread keeps freed memory in its arena

    def _resume(self, released: frozenset[Tag]) -> None:
        model, draft = self.models.model, self.models.draft
        if "weights" not in released:
            self.models.resident.restore()
        if "kv_cache" not in released and not self.memory:
            shapes = model.config, self.group.shard, self.sizes
            self.memory = KvMemory.allocate(*shapes, self._backend.allocate, draft.config if draft else None)
            self._address, self.slots = publish(self._backend, self.memory.stores, self.sizes.slots)
            if self.copier:
                self.copier.attach(self.memory.stores)

    def _start_serving(self) -> None:
        assert self.memory is not None
        models, stores, shard = self.models, self.memory.stores, self.group.shard
        runner = make_runner(DeviceWork(models.model, models.draft, self.memory, self.sizes, models.encoding))
        warm_up(runner, self.sizes, self._limits)
        encoded = self.group.gather(msgspec.msgpack.encode(self._address))
        self.addresses = tuple(msgspec.msgpack.decode(each, type=RankAddress) for each in encoded)
        writers = Writers(self._backend, self.addresses, shard.rank, stores, self.slots, self._wake, self._faults)
        self._serving = Service(runner, writers, Checker(stores, self.slots, self._wake, self._faults))
