"""Carries out an operator's commands on one rank: one at a time, and beside the step loop."""

import gc
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.node.control.collective_rpc import CollectiveRpc, RankContext
from kvrelay.node.control.expert_distribution import ExpertDistributionRecorder
from kvrelay.node.control.knobs import RuntimeKnobs
from kvrelay.node.control.lora import LoraLoader
from kvrelay.node.control.profiling import RankProfiler
from kvrelay.node.control.weight_updates import BroadcastGroups, WeightSources, WeightUpdater
from kvrelay.node.resources import DeviceResources
from kvrelay.protocol import commands
from kvrelay.protocol import commands as tuning
from kvrelay.protocol.commands import RankCommand
from kvrelay.protocol.errors import OperatorError, RequestError
from kvrelay.settings import NodeSettings
from kvrelay.transfer.status import TaskProgress

log = logging.getLogger(__name__)


class CommandHandler(NamedTuple):
    """How a rank executes some types of admin command."""

    commands: Any  # a type, or a union of them
    # Runs first, on the step loop's thread, so it must not block. If it returns a future, that has the result.
    inline: Callable[[Any], Future[bytes] | None] = lambda _: None
    background: Callable[[Any], bytes] | None = None  # runs next, on the command thread


class CommandExecutor:
    """Executes admin commands on one rank: one at a time, beside the step loop."""

    def __init__(self, handlers: Iterable[CommandHandler], device: torch.device, wake: Callable[[], None]) -> None:
        self._handlers = {
            kind: handler for handler in handlers for kind in get_args(handler.commands) or [handler.commands]
        }
        self._wake, self._thread = (
            wake,
            ThreadPoolExecutor(1, "command", _init_thread, (device, torch.get_num_threads())),
        )

    def start(self, command: RankCommand) -> TaskProgress:
        progress, handler = TaskProgress(), self._handlers[type(command)]
        try:
            future = handler.inline(command)
            if not future and handler.background:
                future = self._thread.submit(handler.background, command)
        except (RequestError, OperatorError, OSError) as error:
            (future := Future[bytes]()).set_exception(error)
        if not future:
            (future := Future[bytes]()).set_result(b"")
        future.add_done_callback(partial(self._finish, progress))
        return progress

    def _finish(self, progress: TaskProgress, done: Future[bytes]) -> None:
        if error := done.exception():
            is_expected = isinstance(error, RequestError | OperatorError)
            log.warning("a command has failed: %s", error, exc_info=None if is_expected else error)
        progress.error, progress.result = (str(error) or repr(error), b"") if error else (None, done.result())
        progress.over = True
        self._wake()


def _init_thread(device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def command_handlers(
    settings: NodeSettings,
    checkpoints: tuple[Checkpoint, Checkpoint | None],
    host: str,
    resources: DeviceResources,
    adapters: LoraLoader,
    profiler: RankProfiler,
    knobs: RuntimeKnobs,
) -> list[CommandHandler]:
    """The handler of each admin command. A new command is one more line here."""
    models, group, device = resources.models, resources.group, resources.sizes.device
    broadcasts = BroadcastGroups(group, device, host)
    sources = WeightSources(settings, broadcasts, device, group.shard.rank)
    on_new_digest = resources.copier.set_weights_digest if resources.copier else lambda _: None
    updater = WeightUpdater(models.weights, group, sources, broadcasts, on_new_digest)
    context = RankContext(group.shard.rank, group.shard.tp_size, device, models.weights)
    return [
        CommandHandler(commands.RecordExperts, ExpertDistributionRecorder(models.model, resources).execute),
        CommandHandler(commands.CheckAdapter | commands.LoadAdapter, background=adapters.execute),
        CommandHandler(commands.WeightCommand, background=updater.execute),
        CommandHandler(commands.GroupCommand, background=broadcasts.execute),
        CommandHandler(commands.SetReleasedMemory, profiler.stop, resources.execute),
        CommandHandler(tuning.PrepareProfile, background=profiler.prepare),
        CommandHandler(tuning.StartProfile, profiler.start),
        CommandHandler(tuning.StopProfile, profiler.stop, profiler.execute),
        CommandHandler(tuning.ReadTraceShare | tuning.AppendToMergedTrace, background=profiler.execute),
        CommandHandler(tuning.SlowDown, knobs.slow_down),
        CommandHandler(tuning.AdjustLimits, knobs.adjust),
        CommandHandler(
            tuning.CallMethod, background=CollectiveRpc(context, group, *checkpoints, settings.weights_root).call
        ),
        CommandHandler(tuning.FreezeGc, lambda _: gc.freeze()),
    ]
