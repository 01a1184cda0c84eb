"""One process of a node: its shard of the model and of the KV pool, and the orders that it carries out on them."""

import gc
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import msgspec
import torch

from kvrelay import host
from kvrelay.checkpoint.files import digest, tokenizer_digest
from kvrelay.checkpoint.fit import find_fitting
from kvrelay.engine.load import load_models
from kvrelay.engine.processors import processors
from kvrelay.engine.sizing import choose_sizes, host_pages
from kvrelay.faults import Faults
from kvrelay.node.agreement import Agreement
from kvrelay.node.broadcasts import Broadcasts
from kvrelay.node.copier import open_tiers
from kvrelay.node.deeds import Deeds, Doer
from kvrelay.node.expert_record import ExpertRecord
from kvrelay.node.group import Group
from kvrelay.node.lora import AdapterLoader
from kvrelay.node.methods import Methods, RankContext
from kvrelay.node.orders import Agree, Assignment, Connect, Disconnect, Do, Launch, Order
from kvrelay.node.profiles import Profiles
from kvrelay.node.quarters import Quarters
from kvrelay.node.sources import Sources
from kvrelay.node.updater import Updater
from kvrelay.node.warm_up import new_pool
from kvrelay.protocol.commands import CheckAdapter, LoadAdapter, Occupy, OfGroups, OfWeights, RecordExperts
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Check, Copy, Outcome, Perform, Push, Seal
from kvrelay.protocol.figures import Counters
from kvrelay.protocol.tuning import (
    AddToMerged,
    Adjust,
    Call,
    FreezeGc,
    PrepareProfile,
    ReadShare,
    SlowDown,
    StartProfile,
    StopProfile,
)
from kvrelay.protocol.wishes import Weights
from kvrelay.scheduler.duty import Duty
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import Chores, StepPlan, StepResult
from kvrelay.scheduler.tiers import TierPlan
from kvrelay.settings import NodeSettings
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import open_backend


class Rank:
    """On the first rank, the methods also tell the others. There, `follow` calls the same methods."""

    def __init__(
        self, settings: NodeSettings, group: Group, advertised: str, faults: Faults, wake: Callable[[], None]
    ) -> None:
        self._tell = group.tell if group.shard.rank == 0 else lambda order: None
        self.all_answer, self._wake = group.all_answer, wake
        self._step_delay, self._delayer = faults.seconds("step_delay"), ThreadPoolExecutor(1, "delay")
        self._slowed_by = 0.0
        dummy = settings.load_format == "dummy"
        self._saved = saved, draft = find_fitting(settings)
        self.folder, config = saved.folder, saved.config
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
        self._adjusted = self.limits
        self._scheduler: Scheduler | None = None  # the first rank's latest
        torch.set_num_threads(settings.threads or host.cores())
        if sizes.device.type == "cuda":
            torch.cuda.set_device(sizes.device)

        options = BackendOptions(sizes.device, advertised, settings.transfer_protocol, settings.ib_device)
        self.backend = backend = open_backend(settings.transfer, options)
        # Each kind of device draws its own random weights. A draft model's never change.
        weights = (
            Weights(digest([], sizes.device.type.encode())) if dummy else Weights(saved.digest(), path=settings.model)
        )
        model = digest(
            [], msgspec.json.encode([config.computation(), draft and (draft.config.computation(), draft.digest())])
        )
        dtype = str(sizes.precision)
        self.fingerprint = Fingerprint(model, tokenizer_digest(self.folder), dtype, sizes.page_size, backend.reach)
        self.duty = Duty(model, weights)
        self._check_all_ranks_are_alike(group, weights)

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
        self._profiles = Profiles(settings.profile_root, group, quarters, sizes.device)
        self._deeds = Deeds(self._doers(settings, group, advertised, loader), sizes.device, wake)
        self.agreement = Agreement(group.shard.rank, group.minimum)

    def new_scheduler(self) -> Scheduler:
        """With empty caches."""
        self._scheduler = scheduler = Scheduler(new_pool(self.sizes), self._adjusted, self._tiers, self._counters)
        scheduler.adapters, scheduler.duty = self._adapters, self.duty
        return scheduler

    def launch(self, plan: StepPlan, pushes: list[Push]) -> Future[StepResult]:
        self._tell(Launch(plan, pushes))
        listeners = []
        for push in pushes:
            progress, listener = self.quarters.service.writers.push(push)
            self.agreement.add(push, progress)
            listeners.append(listener)

        def on_bands(bands: range) -> None:
            for listener in listeners:
                listener(bands)

        with self._profiles.step(plan):
            step = self.quarters.service.runner.launch(plan, on_bands if pushes else None)
        if delay := self._step_delay + self._slowed_by:
            step = self._delayer.submit(_late, step, delay)
        step.add_done_callback(lambda _: self._wake())
        return step

    def do(self, chores: Chores) -> Future[StepResult]:
        self._tell(Do(chores))
        done = self.quarters.service.runner.do(chores)
        done.add_done_callback(lambda _: self._wake())
        return done

    def carry_out(self, order: Assignment) -> None:
        self._tell(order)
        match order:
            case Seal():
                self.agreement.add(order, self.quarters.service.writers.seal(order))
            case Check():
                self.agreement.add(order, self.quarters.service.checker.check(order))
            case Copy():
                assert self.quarters.copier is not None
                self.agreement.add(order, self.quarters.copier.start(order))
            case Perform(_, command):
                self.agreement.add(order, self._deeds.start(command.deed))
            case Connect(peer):
                self.quarters.service.writers.open(peer)
            case Disconnect(peer):
                self.quarters.service.writers.close(peer)

    def agree(self) -> list[Outcome]:
        """With no task under way, there is no collective."""
        if not self.agreement:
            return []
        self._tell(Agree())
        return self.agreement.reach()

    def follow(self, order: Order, on_death: Callable[[str], None]) -> None:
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

    def _doers(self, settings: NodeSettings, group: Group, advertised: str, loader: AdapterLoader) -> list[Doer]:
        quarters, profiles, device = self.quarters, self._profiles, self.sizes.device
        broadcasts = Broadcasts(group, device, advertised)
        sources = Sources(settings, broadcasts, device, group.shard.rank)
        rename = quarters.copier.rename if quarters.copier else lambda _: None
        context = RankContext(group.shard.rank, group.shard.ranks, device, self.models.resident)
        methods = Methods(context, group, *self._saved, settings.weights_root)
        return [
            Doer(RecordExperts, ExpertRecord(self.models.model, quarters).do),
            Doer(CheckAdapter | LoadAdapter, later=loader.carry_out),
            Doer(OfWeights, later=Updater(self.models.resident, group, sources, broadcasts, rename).carry_out),
            Doer(OfGroups, later=broadcasts.carry_out),
            Doer(Occupy, profiles.stop, quarters.carry_out),
            Doer(PrepareProfile, later=profiles.prepare),
            Doer(StartProfile, profiles.start),
            Doer(StopProfile, profiles.stop, profiles.carry_out),
            Doer(ReadShare | AddToMerged, later=profiles.carry_out),
            Doer(SlowDown, self._slow_down),
            Doer(Adjust, self._adjust),
            Doer(Call, later=methods.call),
            Doer(FreezeGc, lambda _: gc.freeze()),
        ]

    def _slow_down(self, deed: SlowDown) -> None:
        self._slowed_by = deed.seconds

    def _adjust(self, deed: Adjust) -> None:
        limits = self._adjusted.adjusted(deed.flags, self.limits)
        if self._scheduler and not deed.is_trial:
            self._adjusted = self._scheduler.limits = limits

    def _check_all_ranks_are_alike(self, group: Group, weights: Weights) -> None:
        shape = f"{self.limits}, {self.sizes.slots} sequences"
        for rank, theirs in enumerate(group.exchange("fingerprint", self.fingerprint)):
            if differences := self.fingerprint.differences(theirs):
                raise StartupError(f"ranks {group.shard.rank} and {rank} differ: {differences}")
        if len(set(group.exchange("weights", weights.digest))) > 1:
            raise StartupError("the ranks have different weights")
        if len(shapes := set(group.exchange("limits", shape))) > 1:
            raise StartupError(f"the ranks were given different limits: {' and '.join(sorted(shapes))}")


def _late(step: Future[StepResult], seconds: float) -> StepResult:
    result = step.result()
    time.sleep(seconds)
    return result
