"""Generations that need no peer, so that a node which registers is known to work, and has loaded its kernels."""

import ctypes
import gc
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import torch

from kvrelay.engine.devices import explain_out_of_memory
from kvrelay.engine.executor import StepExecutor, make_executor
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.model_runner import LoadedModels, ModelRunner
from kvrelay.engine.sizing import EngineSizes
from kvrelay.faults import Faults
from kvrelay.kvcache.pool import PagePool
from kvrelay.kvcache.state_pool import StatePool
from kvrelay.node.cache_tiers import TierCopier
from kvrelay.node.rank_group import RankGroup
from kvrelay.protocol.commands import SetReleasedMemory
from kvrelay.protocol.desired_state import MemoryTag
from kvrelay.protocol.directory import RankAddress
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import LogitsProcessorParams, OutputOptions, SamplingParams, SequenceOptions
from kvrelay.scheduler.limits import SchedulerLimits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.backend import Backend, why_not_free
from kvrelay.transfer.sender import KvSender, publish_pool
from kvrelay.transfer.verify import TransferVerifier


def new_pool(sizes: EngineSizes) -> PagePool:
    state_pool = StatePool(sizes.tail_pages, sizes.retention) if sizes.retention else None
    return PagePool(sizes.pages, sizes.page_size, sizes.slots, state_pool)


def warm_up(runner: StepExecutor, sizes: EngineSizes, limits: SchedulerLimits) -> None:
    """Runs two short generations, so that a node which registers is known to work and has loaded its kernels.

    They have a pool and a scheduler of their own, so they leave no cached page and move no counter.
    """
    scheduler = Scheduler(new_pool(sizes), limits)
    length, generates = min(4, limits.max_tokens // 2), limits.head == "tokens"
    sampling = SamplingParams(length * generates, temperature=1.0, top_p=0.9, stop_ids=frozenset([0]))
    logits_params = LogitsProcessorParams(repetition_penalty=1.1, min_new_tokens=length)
    wanted = OutputOptions(logprobs=True, prompt_from=1 if generates else None, top=1, ids=[0], states_from=0)
    for options in (None, SequenceOptions(length, logits_params, outputs=wanted)):
        scheduler.waiting.append(Sequence(1, "", [0] * length, sampling, age=0, options=options))
    while True:
        if inter_step_ops := scheduler.plan_inter_step_ops():
            scheduler.process_result(runner.launch_inter_step_ops(inter_step_ops).result())
        elif plan := scheduler.plan():
            scheduler.process_result(runner.launch(plan).result())
        else:
            return


@dataclass(slots=True)
class ServingResources:
    """Everything that a rank needs to run steps and transfers.

    The CUDA graphs hold addresses, so this must be dropped before the weights or the KV pool are.
    """

    runner: StepExecutor
    writers: KvSender
    checker: TransferVerifier


class DeviceResources:
    """One rank's weights and KV pool, and all that refers to them. Each can be released and resumed."""

    def __init__(
        self,
        models: LoadedModels,
        sizes: EngineSizes,
        limits: SchedulerLimits,
        group: RankGroup,
        backend: Backend,
        faults: Faults,
        wake: Callable[[], None],
    ) -> None:
        self.models, self.sizes, self._limits, self.group = models, sizes, limits, group
        self._backend, self._faults, self._wake = backend, faults, wake
        self.memory: KvMemory | None = None
        self.copier: TierCopier | None = None
        self._serving: ServingResources | None = None

    @property
    def serving(self) -> ServingResources:
        if self._serving is None:
            raise StartupError("its memory is released")
        return self._serving

    def execute(self, command: SetReleasedMemory) -> bytes:
        self.set_released(command.released)
        return b""

    def set_released(self, released: frozenset[MemoryTag]) -> None:
        """Releases what `released` names, and resumes the rest.

        All ranks call it together, with no step under way. After a failure it can be called again.
        """
        self.group.run_on_all(lambda: self._release(released))
        with explain_out_of_memory(self.sizes.device):
            self.group.run_on_all(lambda: self._resume(released))
            if not released:
                self._start_serving()

    def _release(self, released: frozenset[MemoryTag]) -> None:
        if not released:
            return
        if self._serving:
            self._serving.writers.disconnect_all()
            self._serving = None
        if "kv_cache" in released and self.memory:
            if reason := why_not_free(self._backend):
                raise StartupError(f"it cannot release `kv_cache`: {reason}")
            if self.copier:
                self.copier.detach()
            self._backend.free()
            self.memory = None
        if "weights" in released:
            self.models.weights.offload()
        gc.unfreeze()  # objects from start-up may be in reference cycles
        gc.collect()
        gc.freeze()
        if self.sizes.device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()  # each executor's stream has its own
            torch.cuda.empty_cache()
        else:
            ctypes.CDLL(None).malloc_trim(0)  # otherwise each executor's thread keeps freed memory in its arena

    def _resume(self, released: frozenset[MemoryTag]) -> None:
        model, draft = self.models.model, self.models.draft
        if "weights" not in released:
            self.models.weights.restore()
        if "kv_cache" not in released and not self.memory:
            shapes = model.config, self.group.shard, self.sizes
            self.memory = KvMemory.allocate(*shapes, self._backend.allocate, draft.config if draft else None)
            self._address, self.slots = publish_pool(self._backend, self.memory.stores, self.sizes.slots)
            if self.copier:
                self.copier.attach(self.memory.stores)

    def _start_serving(self) -> None:
        assert self.memory is not None
        models, stores, shard = self.models, self.memory.stores, self.group.shard
        runner = make_executor(ModelRunner(models.model, models.draft, self.memory, self.sizes, models.encoding))
        warm_up(runner, self.sizes, self._limits)
        encoded = self.group.all_gather(msgspec.msgpack.encode(self._address))
        self.addresses = tuple(msgspec.msgpack.decode(each, type=RankAddress) for each in encoded)
        writers = KvSender(self._backend, self.addresses, shard.rank, stores, self.slots, self._wake, self._faults)
        self._serving = ServingResources(
            runner, writers, TransferVerifier(stores, self.slots, self._wake, self._faults)
        )
