"""One process of a node: its shard of the model and of the KV pool, and the orders that it carries out on them."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import msgspec
import torch

from kvrelay import host
from kvrelay.checkpoint.files import digest, tokenizer_digest
from kvrelay.checkpoint.fit import find_fitting
from kvrelay.engine.load import load_engine
from kvrelay.engine.processors import processors
from kvrelay.engine.sizing import choose_sizes, host_pages
from kvrelay.faults import Faults
from kvrelay.kvcache.pool import PagePool
from kvrelay.kvcache.tail import TailPool
from kvrelay.node.agreement import Agreement
from kvrelay.node.copier import open_tiers
from kvrelay.node.deeds import Deeds
from kvrelay.node.group import Group
from kvrelay.node.lora import AdapterLoader
from kvrelay.node.orders import Agree, Assignment, Connect, Disconnect, Do, Launch, Order
from kvrelay.node.warm_up import warm_up
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Check, Copy, Outcome, Perform, Push, Seal
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import Chores, StepPlan, StepResult
from kvrelay.scheduler.tiers import TierPlan
from kvrelay.settings import NodeSettings
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import open_backend
from kvrelay.transfer.checker import Checker
from kvrelay.transfer.published import publish
from kvrelay.transfer.writers import Writers


class Rank:
    """On the first rank, the methods also tell the others. There, `follow` calls the same methods."""

    def __init__(
        self, settings: NodeSettings, group: Group, advertised: str, faults: Faults, wake: Callable[[], None]
    ) -> None:
        self._tell = group.tell if group.shard.rank == 0 else lambda order: None
        self.all_answer, self._wake = group.all_answer, wake
        self._step_delay, self._delayer = faults.seconds("step_delay"), ThreadPoolExecutor(1, "delay")
        dummy = settings.load_format == "dummy"
        saved, draft = find_fitting(settings)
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
        torch.set_num_threads(settings.threads or host.cores())
        if sizes.device.type == "cuda":
            torch.cuda.set_device(sizes.device)

        options = BackendOptions(sizes.device, advertised, settings.transfer_protocol, settings.ib_device)
        self.backend = backend = open_backend(settings.transfer, options)
        # The config shapes the KV as much as the weights do, and each kind of device draws its own random weights.
        models = [saved, *filter(None, [draft])]
        salt = msgspec.json.encode([*(model.config for model in models), dummy and sizes.device.type])
        weights = digest([file for model in models for file in model.files], salt)
        dtype = str(sizes.precision)
        self.fingerprint = Fingerprint(weights, tokenizer_digest(self.folder), dtype, sizes.page_size, backend.reach)
        self._check_all_ranks_are_alike(group)

        tensors = group.tensors(sizes.device, settings.tp_backend)
        self.engine = engine = load_engine(saved, draft, sizes, tensors, backend.allocate)
        self._runner, stores, loader = engine.runner, engine.memory.stores, AdapterLoader(settings, engine.model)
        self._adapters, self._deeds = loader.start(group), Deeds(engine, loader, wake)
        warm_up(self._runner, self._new_pool(), self.limits)

        self._tiers: TierPlan | None = None
        if pages := host_pages(settings, sizes.pages):
            self._tiers, self._copier = open_tiers(settings, self.fingerprint, stores, pages, advertised, wake)
        if len(set(group.exchange("tiers", str(self._tiers)))) > 1:
            raise StartupError("the ranks were given different cache tiers")
        address, self.slots = publish(backend, stores, sizes.slots)
        self.addresses = tuple(group.exchange("address", address))
        self._writers = Writers(backend, self.addresses, group.shard.rank, stores, self.slots, wake, faults)
        self._checker = Checker(stores, self.slots, wake, faults)
        self.agreement = Agreement(group.shard.rank, group.minimum)

    def new_scheduler(self) -> Scheduler:
        """With empty caches."""
        scheduler = Scheduler(self._new_pool(), self.limits, self._tiers)
        scheduler.adapters = self._adapters
        return scheduler

    def launch(self, plan: StepPlan, pushes: list[Push]) -> Future[StepResult]:
        self._tell(Launch(plan, pushes))
        listeners = []
        for push in pushes:
            progress, listener = self._writers.push(push)
            self.agreement.add(push, progress)
            listeners.append(listener)

        def on_bands(bands: range) -> None:
            for listener in listeners:
                listener(bands)

        step = self._runner.launch(plan, on_bands if pushes else None)
        if self._step_delay:
            step = self._delayer.submit(_late, step, self._step_delay)
        step.add_done_callback(lambda _: self._wake())
        return step

    def do(self, chores: Chores) -> Future[StepResult]:
        self._tell(Do(chores))
        done = self._runner.do(chores)
        done.add_done_callback(lambda _: self._wake())
        return done

    def carry_out(self, order: Assignment) -> None:
        self._tell(order)
        match order:
            case Seal():
                self.agreement.add(order, self._writers.seal(order))
            case Check():
                self.agreement.add(order, self._checker.check(order))
            case Copy():
                self.agreement.add(order, self._copier.start(order))
            case Perform(_, command):
                self.agreement.add(order, self._deeds.start(command.deed))
            case Connect(peer):
                self._writers.open(peer)
            case Disconnect(peer):
                self._writers.close(peer)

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

    def _new_pool(self) -> PagePool:
        sizes = self.sizes
        return PagePool(
            sizes.pages, sizes.page_size, sizes.slots, TailPool(sizes.tail_pages, sizes.tail) if sizes.tail else None
        )

    def _check_all_ranks_are_alike(self, group: Group) -> None:
        shape = f"{self.limits}, {self.sizes.slots} sequences"
        for rank, theirs in enumerate(group.exchange("fingerprint", self.fingerprint)):
            if differences := self.fingerprint.differences(theirs):
                raise StartupError(f"ranks {group.shard.rank} and {rank} differ: {differences}")
        if len(shapes := set(group.exchange("limits", shape))) > 1:
            raise StartupError(f"the ranks were given different limits: {' and '.join(sorted(shapes))}")


def _late(step: Future[StepResult], seconds: float) -> StepResult:
    result = step.result()
    time.sleep(seconds)
    return result
