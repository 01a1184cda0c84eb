"""The worker of one rank: its shard of the model and of the KV pool, and the orders that it runs."""

import ctypes
import gc
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace

import msgspec
import torch

from kvrelay import host
from kvrelay.checkpoint.saved_model import Checkpoint, find_and_validate, identify_model
from kvrelay.engine.devices import explain_out_of_memory
from kvrelay.engine.executor import StepExecutor, make_executor
from kvrelay.engine.expert_parallel.layer import find_exchange
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.model_runner import LoadedModels, load_models
from kvrelay.engine.pipeline import make_runner
from kvrelay.engine.sampling.penalties import logit_processors
from kvrelay.engine.sizing import EngineSizes, choose_sizes, choose_spread_steps
from kvrelay.faults import Faults
from kvrelay.kvcache.pool import PagePool
from kvrelay.node.cache_tiers import TierCopier, host_cache_size, open_tiers
from kvrelay.node.control.collective_rpc import CollectiveRpc, RankContext
from kvrelay.node.control.executor import CommandExecutor, CommandHandler, RuntimeKnobs
from kvrelay.node.control.expert_distribution import ExpertDistributionRecorder
from kvrelay.node.control.lora import LoraLoader
from kvrelay.node.control.profiling import RankProfiler
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.control.replicas import Replicas
from kvrelay.node.control.weight_updates import BroadcastGroups, WeightSources, WeightUpdater
from kvrelay.node.interfaces import (
    AgreeOnTasks,
    AsyncOrder,
    ConnectPeer,
    DisconnectPeer,
    LaunchInterStepOps,
    LaunchStep,
    RankOrder,
    TaskConsensus,
)
from kvrelay.node.rank_group import RankGroup, check_ranks_match, fingerprint_of, initial_weights, kv_scales_digest
from kvrelay.protocol import commands
from kvrelay.protocol.desired_state import MemoryTag, kv_digest
from kvrelay.protocol.directory import RankAddress
from kvrelay.protocol.errors import CommandError, OperatorError, StartupError
from kvrelay.protocol.events import PushPages, RunCommand, TaskOutcome, TierCopy, VerifyTransfer, WriteMetadata
from kvrelay.protocol.sampling_params import LogitsProcessorParams, OutputOptions, SamplingParams, SequenceOptions
from kvrelay.protocol.stats import Counters
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import SchedulerLimits, Sequence
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult
from kvrelay.scheduler.tier_copies import TierConfig
from kvrelay.settings import NodeSettings
from kvrelay.transfer.backend import Backend, BackendOptions, why_not_free
from kvrelay.transfer.backends import open_backend
from kvrelay.transfer.connector import KvSender, TransferVerifier, publish_pool
from kvrelay.weight_sync import nccl_cumem


@dataclass(slots=True)
class ServingResources:
    """Everything that a rank needs to run steps and transfers.

    The CUDA graphs hold addresses, so this must be dropped before the weights or the KV pool are.
    """

    executor: StepExecutor
    sender: KvSender
    verifier: TransferVerifier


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
    def is_serving(self) -> bool:
        return self._serving is not None

    @property
    def serving(self) -> ServingResources:
        if self._serving is None:
            raise CommandError("its memory is released")
        return self._serving

    def execute(self, command: commands.SetReleasedMemory) -> bytes:
        self.set_released(command.released, CommandError)
        return b""

    def set_released(self, released: frozenset[MemoryTag], error_class: type[OperatorError]) -> None:
        """Releases what `released` names, and resumes the rest.

        All ranks call it together, with no step under way. After a failure it can be called again.
        A lack of memory is raised as `error_class`.
        """
        self.group.whole_node.run_on_all(lambda: self._release(released))
        with explain_out_of_memory(self.sizes.device, error_class):
            self.group.whole_node.run_on_all(lambda: self._resume(released))
            if not released:
                self._start_serving()

    def _release(self, released: frozenset[MemoryTag]) -> None:
        if not released:
            return
        if self._serving:
            self._serving.sender.disconnect_all()
            self._serving = None
        if self.copier:
            self.copier.release_host_memory()  # first, as the weights may need it
        if "kv_cache" in released and self.memory:
            if reason := why_not_free(self._backend):
                raise CommandError(f"it cannot release `kv_cache`: {reason}")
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
            self.memory = KvMemory.allocate(
                model.config, self.group.shard, self.sizes, self._backend.allocate, draft.config if draft else None
            )
            self._address, self.slots = publish_pool(self._backend, self.memory.stores, self.sizes.slots)
            if self.copier:
                self.copier.attach(self.memory.stores)

    def _start_serving(self) -> None:
        assert self.memory is not None
        models, stores, rank = self.models, self.memory.stores, self.group.rank
        executor = make_executor(runner := make_runner(models, self.memory, self.sizes))
        _warm_up(executor, self.sizes, self._limits, self.group)
        if runner.lockstep:
            executor.run_between_steps(runner.lockstep.join_until_all_are_idle).result()
        encoded = self.group.all_gather(msgspec.msgpack.encode(self._address))
        self.addresses = tuple(msgspec.msgpack.decode(each, type=RankAddress) for each in encoded)
        sender = KvSender(self._backend, self.addresses, rank, stores, self.slots, self._wake, self._faults)
        verifier = TransferVerifier(stores, self.slots, self._wake, self._faults)
        self._serving = ServingResources(executor, sender, verifier)


class RankWorker:
    """One process of a node. On rank 0 the step loop calls the methods, and each first sends its order to the others.

    On the other ranks, `run_order` turns those orders into the same calls.
    """

    def __init__(
        self, settings: NodeSettings, group: RankGroup, advertised: str, faults: Faults, wake: Callable[[], None]
    ) -> None:
        nccl_cumem.set_default()  # before any use of NCCL
        self._send_order = group.send_order if group.rank == 0 else lambda order: None
        self.all_responsive, self._wake = group.all_responsive, wake
        saved, draft = find_and_validate(settings)
        self.folder, self.model_id, config = saved.folder, identify_model(saved.folder), saved.config
        sizes = choose_sizes(settings, config, group.parallel, draft.config if draft else None)
        self.sizes = sizes = replace(
            sizes,
            pages=min(group.exchange_at_startup("pages", sizes.pages)),
            state_groups=tuple(
                each._replace(pages=min(group.exchange_at_startup(f"pages of {each.spec}", each.pages)))
                for each in sizes.state_groups
            ),
        )
        self.limits = SchedulerLimits(
            vocab_size=config.vocab_size,
            max_tokens=sizes.max_tokens,
            step_tokens=sizes.step_tokens,
            reserved_tokens=settings.reserved_decode_tokens,
            hidden_size=config.hidden_size,
            head=config.head,
            processors=tuple(sorted(logit_processors())),
            spec_config=sizes.spec_config,
            media_encoder=config.media_encoder,
            target_itl=settings.target_itl and settings.target_itl / 1000,
            mixed_graph_rows=sizes.mixed_graph_rows if sizes.device.type == "cuda" else (),
            spread_steps=choose_spread_steps(settings, config, sizes.device, sizes.spec_config, sizes.stage),
            stages=group.parallel.pp,
        )
        torch.set_num_threads(settings.threads or host.cores())
        if sizes.device.type == "cuda":
            torch.cuda.set_device(sizes.device)

        options = BackendOptions(sizes.device, advertised, settings.transfer_protocol, settings.ib_device)
        self.backend = backend = open_backend(settings.transfer, options)
        self.fingerprint = fingerprint_of(saved, draft, sizes, backend.reach)
        weights = initial_weights(saved, settings.model, sizes, group.whole_node)
        check_ranks_match(group, self.fingerprint, weights, f"{self.limits}, {sizes.slots} sequences")
        if len(set(group.exchange_at_startup("experts", f"{settings.spare_experts} {sizes.expert_parallel}"))) > 1:
            raise StartupError("the ranks were given different flags for their experts")
        replicas = Replicas(group.parallel.dp_rank, group.parallel.dp, weights.digest)
        self.reconciler = NodeReconciler(self.fingerprint.model, weights, self.model_id.computation, replicas)

        model_groups = group.new_model_groups(sizes.device, settings.tp_backend)
        self.agreement = model_groups.agreement
        self.models = models = load_models(saved, draft, sizes, model_groups)
        self.fingerprint = msgspec.structs.replace(self.fingerprint, kv_dtype=models.weights.precision_name())
        self.reconciler.kv_scales = kv_scales_digest(models.weights, group)
        lora = LoraLoader(settings, models.model, models.weights)
        self.reconciler.lora, self._counters = lora.load_initial(group), Counters()
        self.resources = resources = DeviceResources(models, sizes, self.limits, group, backend, faults, wake)
        resources.set_released(frozenset(), StartupError)
        self._tiers: TierConfig | None = None
        assert resources.memory is not None
        host_cache = host_cache_size(settings, sizes, resources.memory.stores, group)
        fitting = min(group.exchange_at_startup("host pages", host_cache.pages))
        if (host_cache := host_cache._replace(pages=fitting) if host_cache.grows else host_cache).pages:
            self._tiers, resources.copier = open_tiers(
                settings,
                fingerprint=self.fingerprint,
                weights_digest=kv_digest(weights.digest, self.reconciler.kv_scales),
                stores=resources.memory.stores,
                size=host_cache,
                address=advertised,
                wake=wake,
            )
        if len(set(group.exchange_at_startup("tiers", str(self._tiers)))) > 1:
            raise StartupError("the ranks were given different cache tiers")

        self._profiler = RankProfiler(settings.profile_root, group, self._executor, sizes.device)
        self._knobs = RuntimeKnobs(self.limits, faults.delay_seconds("step_delay"))
        handlers = self._command_handlers(settings, saved, draft, advertised, lora)
        exchange = find_exchange(models.model.metadata_builders)
        self._commands = CommandExecutor(handlers, sizes.device, wake, exchange.placement_lock if exchange else None)
        self.consensus = TaskConsensus(group.rank, group.all_reduce_min)

    def new_scheduler(self) -> Scheduler:
        """A scheduler with empty caches, for a new incarnation."""
        scheduler = Scheduler(_new_pool(self.sizes), self._knobs.limits, self._tiers, self._counters)
        self._knobs.scheduler = scheduler
        return scheduler

    def launch(self, plan: StepPlan, pushes: list[PushPages]) -> Future[StepResult]:
        """Launches a step. Each push sends a band of layers as soon as the step has stored it."""
        self._send_order(LaunchStep(plan, pushes))
        listeners = []
        for push in pushes:
            progress, listener = self.resources.serving.sender.push(push)
            self.consensus.add(push, progress)
            listeners.append(listener)

        def on_bands(bands: range) -> None:
            for listener in listeners:
                listener(bands)

        profile = self._profiler.session
        with profile.step(plan) if profile else nullcontext():
            step = self._executor().launch(plan, on_bands if pushes else None)
        if self._knobs.delay:
            step = self._knobs.delayed(step)
        step.add_done_callback(lambda _: self._wake())
        return step

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Future[StepResult]:
        self._send_order(LaunchInterStepOps(inter_step_ops))
        done = self._executor().launch_inter_step_ops(inter_step_ops)
        done.add_done_callback(lambda _: self._wake())
        return done

    def execute(self, order: AsyncOrder) -> None:
        """Starts an order that runs beside the steps. A task's outcome comes from `agree_on_tasks`."""
        self._send_order(order)
        match order:
            case PushPages():
                self.consensus.add(order, self.resources.serving.sender.push_cached(order))
            case WriteMetadata():
                self.consensus.add(order, self.resources.serving.sender.write_metadata(order))
            case VerifyTransfer():
                self.consensus.add(order, self.resources.serving.verifier.verify(order))
            case TierCopy():
                assert self.resources.copier is not None
                self.consensus.add(order, self.resources.copier.start(order))
            case RunCommand(_, command):
                self.consensus.add(order, self._commands.start(command.rank_command))
            case ConnectPeer(peer):
                self.resources.serving.sender.connect(peer)
            case DisconnectPeer(peer):
                self.resources.serving.sender.disconnect(peer)

    def agree_on_tasks(self) -> list[TaskOutcome]:
        """The outcomes of tasks that all ranks agree on. With no task under way, there is no collective."""
        if not self.consensus:
            return []
        self._send_order(AgreeOnTasks())
        return self.consensus.agree()

    def run_order(self, order: RankOrder, on_fatal: Callable[[str], None]) -> None:
        """Runs one of rank 0's orders on another rank, or an empty step on rank 0."""

        def check(step: Future[StepResult]) -> None:
            if step.exception():
                on_fatal(f"a step failed: {step.exception()!r}")

        match order:
            case LaunchStep(plan, pushes):
                self.launch(plan, pushes).add_done_callback(check)
            case LaunchInterStepOps(inter_step_ops):
                self.launch_inter_step_ops(inter_step_ops).add_done_callback(check)
            case AgreeOnTasks():
                self.agree_on_tasks()
            case _ if isinstance(order, AsyncOrder):
                self.execute(order)

    def _check_no_imposed_acceptance(self, _: commands.WeightCommand) -> None:
        if self.sizes.spec_config and self.sizes.spec_config.imposed_tokens is not None:
            raise CommandError("a node with --draft-acceptance gives wrong answers, so it keeps its dummy weights")

    def _executor(self) -> StepExecutor:
        return self.resources.serving.executor

    def _command_handlers(
        self, settings: NodeSettings, saved: Checkpoint, draft: Checkpoint | None, advertised: str, lora: LoraLoader
    ) -> list[CommandHandler]:
        """The handler of each admin command. A new command is one more line here."""
        resources, profiler, weights = self.resources, self._profiler, self.models.weights
        group, device = resources.group, self.sizes.device
        broadcasts = BroadcastGroups(group, device, advertised)
        sources = WeightSources(settings, broadcasts, device, group.rank)
        on_new_digest = resources.copier.set_weights_digest if resources.copier else lambda _: None
        updater = WeightUpdater(weights, group, sources, broadcasts, on_new_digest, lora.clipped)
        experts = ExpertDistributionRecorder(self.models.model, self._executor, group)
        context = RankContext(group.rank, group.size, device, weights)
        rpc = CollectiveRpc(context, group, saved, draft, settings.weights_root)
        return [
            CommandHandler(commands.RecordExperts, inline=experts.execute),
            CommandHandler(commands.CheckAdapter | commands.LoadAdapter, background=lora.execute),
            CommandHandler(
                commands.WeightCommand, inline=self._check_no_imposed_acceptance, background=updater.execute
            ),
            CommandHandler(commands.GroupCommand, background=broadcasts.execute),
            CommandHandler(commands.SetReleasedMemory, inline=profiler.stop, background=resources.execute),
            CommandHandler(commands.PrepareProfile, background=profiler.prepare),
            CommandHandler(commands.StartProfile, inline=profiler.start),
            CommandHandler(commands.StopProfile, inline=profiler.stop, background=profiler.execute),
            CommandHandler(commands.ReadTraceShare | commands.AppendToMergedTrace, background=profiler.execute),
            CommandHandler(commands.SlowDown, inline=self._knobs.slow_down),
            CommandHandler(commands.AdjustLimits, inline=self._knobs.adjust),
            CommandHandler(commands.CallMethod, background=rpc.call),
            CommandHandler(commands.FreezeGc, inline=lambda _: gc.freeze()),
        ]


def _new_pool(sizes: EngineSizes) -> PagePool:
    return PagePool(sizes.pages, sizes.page_size, sizes.slots, sizes.state_groups)


def _warm_up(executor: StepExecutor, sizes: EngineSizes, limits: SchedulerLimits, group: RankGroup) -> None:
    """Runs two short generations, so that a node which registers is known to work and has loaded its kernels.

    They have a pool and a scheduler of their own, so they leave no cached page and move no counter.
    """
    scheduler = Scheduler(_new_pool(sizes), limits)
    length, generates = min(4, limits.max_tokens // 2), limits.head == "tokens"
    sampling = SamplingParams(length * generates, temperature=1.0, top_p=0.9, stop_ids=frozenset([0]))
    logits_params = LogitsProcessorParams(repetition_penalty=1.1, min_new_tokens=length)
    outputs = OutputOptions(logprobs=True, prompt_from=1 if generates else None, top=1, ids=[0], states_from=0)
    for options in (None, SequenceOptions(length, logits_params, outputs=outputs)):
        scheduler.waiting.append(Sequence(1, "", [0] * length, sampling, age=0, options=options))

    def process(launched: Future[StepResult]) -> None:
        result = launched.result()
        if limits.stages > 1:  # only the last stage has results, and all must plan the same steps
            result = msgspec.msgpack.decode(group.all_gather(msgspec.msgpack.encode(result))[0], type=StepResult)
        scheduler.process_result(result)

    while True:
        if inter_step_ops := scheduler.plan_inter_step_ops():
            process(executor.launch_inter_step_ops(inter_step_ops))
        elif plan := scheduler.plan():
            process(executor.launch(plan))
        else:
            return
