"""Carries out an operator's commands on one rank: one at a time, and beside the step loop."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import assert_never

from kvrelay.engine.load import Engine
from kvrelay.node.expert_record import ExpertRecord
from kvrelay.node.lora import AdapterLoader
from kvrelay.protocol.commands import CheckAdapter, Deed, LoadAdapter, RecordExperts
from kvrelay.protocol.errors import RequestError
from kvrelay.transfer.status import Progress

log = logging.getLogger(__name__)


class Deeds:
    def __init__(self, engine: Engine, loader: AdapterLoader, wake: Callable[[], None]) -> None:
        self._wake, self._thread = wake, ThreadPoolExecutor(1, "deed")
        self._experts, self._loader = ExpertRecord(engine), loader

    def start(self, deed: Deed) -> Progress:
        progress = Progress()
        try:
            self._begin(deed).add_done_callback(lambda done: self._finish(progress, done.exception(), done.result))
        except RequestError as error:
            self._finish(progress, error, bytes)
        return progress

    def _begin(self, deed: Deed) -> Future[bytes]:
        """On the step loop's thread, so it must not wait. What is slow goes to our own thread."""
        match deed:
            case RecordExperts():
                return self._experts.do(deed)
            case CheckAdapter() | LoadAdapter():
                return self._thread.submit(self._loader.carry_out, deed)
            case _:
                assert_never(deed)

    def _finish(self, progress: Progress, error: BaseException | None, result: Callable[[], bytes]) -> None:
        if error:
            log.warning("a command has failed: %s", error)
        progress.error, progress.result = str(error) if error else None, b"" if error else result()
        progress.over = True
        self._wake()
