"""Carries out an operator's commands on one rank: one at a time, and beside the step loop."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from kvrelay.protocol.commands import Deed
from kvrelay.protocol.errors import OperatorError, RequestError
from kvrelay.transfer.status import Progress

log = logging.getLogger(__name__)


class Doer(NamedTuple):
    """How a rank executes some types of admin command."""

    deeds: Any  # a type, or a union of them
    # Runs first, on the step loop's thread, so it must not block. If it returns a future, that has the result.
    at_once: Callable[[Any], Future[bytes] | None] = lambda _: None
    later: Callable[[Any], bytes] | None = None  # runs next, on the command thread


class Deeds:
    """Executes admin commands on one rank: one at a time, beside the step loop."""

    def __init__(self, handlers: Iterable[Doer], device: torch.device, wake: Callable[[], None]) -> None:
        self._handlers = {kind: handler for handler in handlers for kind in get_args(handler.deeds) or [handler.deeds]}
        self._wake, self._thread = (
            wake,
            ThreadPoolExecutor(1, "command", _init_thread, (device, torch.get_num_threads())),
        )

    def start(self, command: Deed) -> Progress:
        progress, handler = Progress(), self._handlers[type(command)]
        try:
            future = handler.at_once(command)
            if not future and handler.later:
                future = self._thread.submit(handler.later, command)
        except (RequestError, OperatorError, OSError) as error:
            (future := Future[bytes]()).set_exception(error)
        if not future:
            (future := Future[bytes]()).set_result(b"")
        future.add_done_callback(partial(self._finish, progress))
        return progress

    def _finish(self, progress: Progress, done: Future[bytes]) -> None:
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
