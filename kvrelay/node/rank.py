"""The worker of one tensor-parallel rank: its shard of the model and of the KV pool, and the orders that it runs."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import torch

from kvrelay import host
from kvrelay.checkpoint.saved_model import identify_model
from kvrelay.checkpoint.validate_model import find_and_validate
from kvrelay.engine.model_runner import load_models
from kvrelay.engine.sampling.penalties import logit_processors
from kvrelay.engine.sizing import choose_sizes, host_cache_pages
from kvrelay.faults import Faults
from kvrelay.node.cache_tiers import open_tiers
from kvrelay.node.control.executor import CommandExecutor, command_handlers
from kvrelay.node.control.knobs import RuntimeKnobs
from kvrelay.node.control.lora import LoraLoader
from kvrelay.node.control.profiling import RankProfiler
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.rank_group import RankGroup, check_ranks_match, fingerprint_of, initial_weights
from kvrelay.node.rank_protocol import (
    AgreeOnTasks,
    AsyncOrder,
    ConnectPeer,
    DisconnectPeer,
    LaunchInterStepOps,
    LaunchStep,
    RankOrder,
    TaskConsensus,
)
from kvrelay.node.resources import DeviceResources, new_pool
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import PushPages, RunCommand, TaskOutcome, TierCopy, VerifyTransfer, WriteMetadata
from kvrelay.protocol.stats import Counters
from kvrelay.scheduler.cache_tiers import TierConfig
from kvrelay.scheduler.limits import SchedulerLimits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult
from kvrelay.settings import NodeSettings
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import open_backend
from kvrelay.weight_sync import nccl_cumem


class RankWorker:
    """One process of a node. On rank 0 the step loop calls the methods, and each first sends its order to the others.

    On the other ranks, `run_order` turns those orders into the same calls.
    """

    def __init__(
        self, settings: NodeSettings, group: RankGroup, advertised: str, faults: Faults, wake: Callable[[], None]
    ) -> None:
        nccl_cumem.set_default()  # before any use of NCCL
        self._send_order = group.send_order if group.shard.rank == 0 else lambda order: None
        self.all_responsive, self._wake = group.all_responsive, wake
        saves = saved, draft = find_and_validate(settings)
        self.folder, self.model_id, config = saved.folder, identify_model(saved.folder), saved.config
        sizes = choose_sizes(settings, config, group.shard, draft.config if draft else None)
        pages, tail_pages = (
            min(group.exchange_at_startup(name, getattr(sizes, name))) for name in ("pages", "tail_pages")
        )
        self.sizes = sizes = replace(sizes, pages=pages, tail_pages=tail_pages)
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
        )
        torch.set_num_threads(settings.threads or host.cores())
        if sizes.device.type == "cuda":
            torch.cuda.set_device(sizes.device)

        options = BackendOptions(sizes.device, advertised, settings.transfer_protocol, settings.ib_device)
        self.backend = backend = open_backend(settings.transfer, options)
        self.fingerprint = fingerprint_of(saved, draft, sizes, backend.reach)
        weights = initial_weights(saved, settings.model, sizes, group)
        check_ranks_match(group, self.fingerprint, weights, f"{self.limits}, {sizes.slots} sequences")
        self.reconciler = NodeReconciler(self.fingerprint.model, weights, self.model_id.computation)

        self.models = models = load_models(
            saved, draft, sizes, group.new_tensor_group(sizes.device, settings.tp_backend)
        )
        loader = LoraLoader(settings, models.model)
        self.reconciler.lora, self._counters = loader.load_initial(group), Counters()
        self.resources = resources = DeviceResources(models, sizes, self.limits, group, backend, faults, wake)
        resources.set_released(frozenset())
        self._tiers: TierConfig | None = None
        if (pages := host_cache_pages(settings, sizes.pages)) and resources.memory:
            kept = self.fingerprint, weights.digest, resources.memory.stores, pages
            self._tiers, resources.copier = open_tiers(settings, *kept, advertised, wake)
        if len(set(group.exchange_at_startup("tiers", str(self._tiers)))) > 1:
            raise StartupError("the ranks were given different cache tiers")
        self._profiler = RankProfiler(settings.profile_root, group, resources, sizes.device)
        self._knobs = RuntimeKnobs(self.limits, faults.delay_seconds("step_delay"))
        parts = resources, loader, self._profiler, self._knobs
        self._commands = CommandExecutor(command_handlers(settings, saves, advertised, *parts), sizes.device, wake)
        self.consensus = TaskConsensus(group.shard.rank, group.all_reduce_min)

    def new_scheduler(self) -> Scheduler:
        """A scheduler with empty caches, for a new incarnation."""
        scheduler = Scheduler(new_pool(self.sizes), self._knobs.limits, self._tiers, self._counters)
        self._knobs.scheduler = scheduler
        return scheduler

    def launch(self, plan: StepPlan, pushes: list[PushPages]) -> Future[StepResult]:
        """Launches a step. Each push sends a band of layers as soon as the step has stored it."""
        self._send_order(LaunchStep(plan, pushes))
        listeners = []
        for push in pushes:
            progress, listener = self.resources.serving.writers.push(push)
            self.consensus.add(push, progress)
            listeners.append(listener)

        def on_bands(bands: range) -> None:
            for listener in listeners:
                listener(bands)

        with self._profiler.step(plan):
            step = self.resources.serving.runner.launch(plan, on_bands if pushes else None)
        step = self._knobs.delayed(step)
        step.add_done_callback(lambda _: self._wake())
        return step

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Future[StepResult]:
        self._send_order(LaunchInterStepOps(inter_step_ops))
        done = self.resources.serving.runner.launch_inter_step_ops(inter_step_ops)
        done.add_done_callback(lambda _: self._wake())
        return done

    def execute(self, order: AsyncOrder) -> None:
        """Starts an order that runs beside the steps. A task's outcome comes from `agree_on_tasks`."""
        self._send_order(order)
        match order:
            case WriteMetadata():
                self.consensus.add(order, self.resources.serving.writers.write_metadata(order))
            case VerifyTransfer():
                self.consensus.add(order, self.resources.serving.checker.verify(order))
            case TierCopy():
                assert self.resources.copier is not None
                self.consensus.add(order, self.resources.copier.start(order))
            case RunCommand(_, command):
                self.consensus.add(order, self._commands.start(command.rank_command))
            case ConnectPeer(peer):
                self.resources.serving.writers.connect(peer)
            case DisconnectPeer(peer):
                self.resources.serving.writers.disconnect(peer)

    def agree_on_tasks(self) -> list[TaskOutcome]:
        """The outcomes of tasks that all ranks agree on. With no task under way, there is no collective."""
        if not self.consensus:
            return []
        self._send_order(AgreeOnTasks())
        return self.consensus.agree()

    def run_order(self, order: RankOrder, on_fatal: Callable[[str], None]) -> None:
        """Runs one of rank 0's orders on another rank."""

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
            case WriteMetadata() | VerifyTransfer() | TierCopy() | RunCommand() | ConnectPeer() | DisconnectPeer():
                self.execute(order)
