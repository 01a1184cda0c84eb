"""The worker of one tensor-parallel rank: its shard of the model and of the KV pool, and the orders that it runs."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import torch

from kvrelay import host
from kvrelay.checkpoint.fit import find_fitting
from kvrelay.checkpoint.identity import identify
from kvrelay.engine.load import load_models
from kvrelay.engine.processors import processors
from kvrelay.engine.sizing import choose_sizes, host_pages
from kvrelay.faults import Faults
from kvrelay.node.commands.adapters import AdapterLoader
from kvrelay.node.commands.deeds import Deeds
from kvrelay.node.commands.dials import Dials
from kvrelay.node.commands.doers import doers
from kvrelay.node.commands.profiles import Profiles
from kvrelay.node.copier import open_tiers
from kvrelay.node.quarters import Quarters
from kvrelay.node.ranks.agreement import Agreement
from kvrelay.node.ranks.group import Group
from kvrelay.node.ranks.identity import check_all_ranks_are_alike, fingerprint_of, first_weights
from kvrelay.node.ranks.orders import Agree, Assignment, Connect, Disconnect, Do, Launch, Order
from kvrelay.node.warm_up import new_pool
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Check, Copy, Outcome, Perform, Push, Seal
from kvrelay.protocol.figures import Counters
from kvrelay.scheduler.duty import Duty
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import Chores, StepPlan, StepResult
from kvrelay.scheduler.tiers import TierPlan
from kvrelay.settings import NodeSettings
from kvrelay.shipping import cumem
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import open_backend


class Rank:
    """One process of a node. On rank 0 the step loop calls the methods, and each first sends its order to the others.

    On the other ranks, `run_order` turns those orders into the same calls.
    """

    def __init__(
        self, settings: NodeSettings, group: Group, advertised: str, faults: Faults, wake: Callable[[], None]
    ) -> None:
        cumem.set_default()  # before any use of NCCL
        self._send_order = group.tell if group.shard.rank == 0 else lambda order: None
        self.all_answer, self._wake = group.all_answer, wake
        saves = saved, draft = find_fitting(settings)
        self.folder, self.model_id, config = saved.folder, identify(saved.folder), saved.config
        sizes = choose_sizes(settings, config, group.shard, draft.config if draft else None)
        pages, tail_pages = (min(group.exchange(name, getattr(sizes, name))) for name in ("pages", "tail_pages"))
        self.sizes = sizes = replace(sizes, pages=pages, tail_pages=tail_pages)
        self.limits = Limits(
            vocab_size=config.vocab_size,
            max_tokens=sizes.max_tokens,
            step_tokens=sizes.step_tokens,
            reserved_tokens=settings.reserved_decode_tokens,
            hidden_size=config.hidden_size,
            head=config.head,
            processors=tuple(sorted(processors())),
            guessing=sizes.guessing,
            media_encoder=config.media_encoder,
        )
        torch.set_num_threads(settings.threads or host.cores())
        if sizes.device.type == "cuda":
            torch.cuda.set_device(sizes.device)

        options = BackendOptions(sizes.device, advertised, settings.transfer_protocol, settings.ib_device)
        self.backend = backend = open_backend(settings.transfer, options)
        self.fingerprint = fingerprint_of(saved, draft, sizes, backend.reach)
        weights = first_weights(saved, settings.model, sizes, group)
        check_all_ranks_are_alike(group, self.fingerprint, weights, f"{self.limits}, {sizes.slots} sequences")
        self.duty = Duty(self.fingerprint.model, weights, self.model_id.computation)

        self.models = models = load_models(saved, draft, sizes, group.tensors(sizes.device, settings.tp_backend))
        loader = AdapterLoader(settings, models.model)
        self._adapters, self._counters = loader.start(group), Counters()
        self.quarters = quarters = Quarters(models, sizes, self.limits, group, backend, faults, wake)
        quarters.occupy(frozenset())
        self._tiers: TierPlan | None = None
        if (pages := host_pages(settings, sizes.pages)) and quarters.memory:
            kept = self.fingerprint, weights.digest, quarters.memory.stores, pages
            self._tiers, quarters.copier = open_tiers(settings, *kept, advertised, wake)
        if len(set(group.exchange("tiers", str(self._tiers)))) > 1:
            raise StartupError("the ranks were given different cache tiers")
        self._profiler = Profiles(settings.profile_root, group, quarters, sizes.device)
        self._knobs = Dials(self.limits, faults.seconds("step_delay"))
        parts = quarters, loader, self._profiler, self._knobs
        self._commands = Deeds(doers(settings, saves, advertised, *parts), sizes.device, wake)
        self.agreement = Agreement(group.shard.rank, group.minimum)

    def new_scheduler(self) -> Scheduler:
        """A scheduler with empty caches, for a new incarnation."""
        scheduler = Scheduler(new_pool(self.sizes), self._knobs.limits, self._tiers, self._counters)
        scheduler.adapters, scheduler.duty, self._knobs.scheduler = self._adapters, self.duty, scheduler
        return scheduler

    def launch(self, plan: StepPlan, pushes: list[Push]) -> Future[StepResult]:
        """Launches a step. Each push sends a band of layers as soon as the step has stored it."""
        self._send_order(Launch(plan, pushes))
        listeners = []
        for push in pushes:
            progress, listener = self.quarters.service.writers.push(push)
            self.agreement.add(push, progress)
            listeners.append(listener)

        def on_bands(bands: range) -> None:
            for listener in listeners:
                listener(bands)

        with self._profiler.step(plan):
            step = self.quarters.service.runner.launch(plan, on_bands if pushes else None)
        step = self._knobs.delayed(step)
        step.add_done_callback(lambda _: self._wake())
        return step

    def do(self, chores: Chores) -> Future[StepResult]:
        self._send_order(Do(chores))
        done = self.quarters.service.runner.do(chores)
        done.add_done_callback(lambda _: self._wake())
        return done

    def carry_out(self, order: Assignment) -> None:
        """Starts an order that runs beside the steps. A task's outcome comes from `agree_on_tasks`."""
        self._send_order(order)
        match order:
            case Seal():
                self.agreement.add(order, self.quarters.service.writers.seal(order))
            case Check():
                self.agreement.add(order, self.quarters.service.checker.check(order))
            case Copy():
                assert self.quarters.copier is not None
                self.agreement.add(order, self.quarters.copier.start(order))
            case Perform(_, command):
                self.agreement.add(order, self._commands.start(command.deed))
            case Connect(peer):
                self.quarters.service.writers.open(peer)
            case Disconnect(peer):
                self.quarters.service.writers.close(peer)

    def agree(self) -> list[Outcome]:
        """The outcomes of tasks that all ranks agree on. With no task under way, there is no collective."""
        if not self.agreement:
            return []
        self._send_order(Agree())
        return self.agreement.reach()

    def follow(self, order: Order, on_death: Callable[[str], None]) -> None:
        """Runs one of rank 0's orders on another rank."""

        def check(step: Future[StepResult]) -> None:
            if step.exception():
                on_death(f"a step failed: {step.exception()!r}")

        match order:
            case Launch(plan, pushes):
                self.launch(plan, pushes).add_done_callback(check)
            case Do(chores):
                self.do(chores).add_done_callback(check)
            case Agree():
                self.agree()
            case Seal() | Check() | Copy() | Perform() | Connect() | Disconnect():
                self.carry_out(order)
