"""Executes admin commands on one rank, and holds the settings that they can change while it runs."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from kvrelay.protocol.commands import AdjustLimits, RankCommand, SlowDown
from kvrelay.protocol.errors import OperatorError, RequestError
from kvrelay.protocol.events import TaskProgress
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import SchedulerLimits
from kvrelay.scheduler.step import StepResult

log = logging.getLogger(__name__)


class CommandHandler(NamedTuple):
    """How a rank executes some types of admin command."""

    commands: Any  # a type, or a union of them
    # Runs first, on the step loop's thread, so it must not block. If it returns a future, that has the result.
    inline: Callable[[Any], Future[bytes] | None] = lambda _: None
    background: Callable[[Any], bytes] | None = None  # runs next, on the command thread


class CommandExecutor:
    """Executes admin commands on one rank: one at a time, beside the step loop."""

    def __init__(
        self,
        handlers: Iterable[CommandHandler],
        device: torch.device,
        wake: Callable[[], None],
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        """`lock` is held while a command runs in the background."""
        self._handlers = {
            kind: handler for handler in handlers for kind in get_args(handler.commands) or [handler.commands]
        }
        self._wake, self._lock = wake, lock or nullcontext()
        self._thread = ThreadPoolExecutor(
            1, "command", initializer=_init_thread, initargs=(device, torch.get_num_threads())
        )

    def start(self, command: RankCommand) -> TaskProgress:
        progress, handler = TaskProgress(), self._handlers[type(command)]
        try:
            future = handler.inline(command)
            if not future and handler.background:
                future = self._thread.submit(self._run, handler.background, command)
        except (RequestError, OperatorError, OSError) as error:
            (future := Future[bytes]()).set_exception(error)
        if not future:
            (future := Future[bytes]()).set_result(b"")
        future.add_done_callback(partial(self._finish, progress))
        return progress

    def _run(self, background: Callable[[Any], bytes], command: RankCommand) -> bytes:
        with self._lock:
            return background(command)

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


class RuntimeKnobs:
    """The settings that an operator can change at run time: scheduler limits, and an artificial step delay."""

    def __init__(self, limits: SchedulerLimits, injected_delay: float) -> None:
        self.limits = self._initial_limits = limits
        self.scheduler: Scheduler | None = None  # the current one; only rank 0 has any
        self.delay = self._injected_delay = injected_delay
        self._delayer = ThreadPoolExecutor(1, "delay")

    def slow_down(self, command: SlowDown) -> None:
        self.delay = self._injected_delay + command.seconds

    def adjust(self, command: AdjustLimits) -> None:
        limits = self.limits.adjusted(command.flags, self._initial_limits)
        if self.scheduler and not command.is_trial:
            self.limits = self.scheduler.limits = limits

    def delayed(self, step: Future[StepResult]) -> Future[StepResult]:
        """A future that is done `delay` seconds after the step."""
        return self._delayer.submit(_result_after_delay, step, self.delay)


def _result_after_delay(step: Future[StepResult], seconds: float) -> StepResult:
    result = step.result()
    time.sleep(seconds)
    return result
