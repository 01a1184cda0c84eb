"""The expert distribution record: how many tokens an MoE model routes to each expert."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec
import torch
from torch import Tensor

from kvrelay.engine.devices import download
from kvrelay.engine.executor import StepExecutor
from kvrelay.engine.layers.moe import ExpertLoadCounter
from kvrelay.engine.models import Model
from kvrelay.protocol.commands import NO_EXPERTS, ExpertCounts, LayerCounts, RecordExperts
from kvrelay.protocol.errors import RequestError


class ExpertDistributionRecorder:
    """Records how many tokens go to each expert. All ranks route alike, so any rank's counts are the replica's."""

    def __init__(self, model: Model, executor: Callable[[], StepExecutor]) -> None:
        self._executor, self._recording = executor, False
        self._counter = next((each for each in model.metadata_builders if isinstance(each, ExpertLoadCounter)), None)
        # The counter itself never stops, and is never reset, as the rebalancing of experts reads it too.
        self._counts_at_start: Tensor | int = 0
        self._recorded: Tensor | None = None  # between the start and the stop

    def execute(self, command: RecordExperts) -> Future[bytes]:
        if self._counter is None:
            raise RequestError(NO_EXPERTS)
        return self._executor().run_between_steps(partial(self._launch, command, self._counter))

    def _launch(self, command: RecordExperts, counter: ExpertLoadCounter) -> Callable[[], bytes]:
        """Runs between two steps. Returns a function that gives the result once the device has caught up."""
        if command.action == "start":
            self._counts_at_start, self._recording = counter.counts.clone(), True
        elif command.action == "stop" and self._recording:
            self._recorded, self._recording = counter.counts - self._counts_at_start, False
        elif command.action == "dump":
            counts = counter.counts - self._counts_at_start if self._recording else self._recorded
            on_host = torch.zeros_like(counter.counts, device="cpu") if counts is None else download(counts)
            return partial(_encode_counts, self._recording, counter.layers, on_host)
        return bytes


def _encode_counts(recording: bool, layers: tuple[int, ...], counts: Tensor) -> bytes:
    each = [LayerCounts(layer, *both) for layer, both in zip(layers, counts.tolist(), strict=True)]
    return msgspec.msgpack.encode(ExpertCounts(recording, each))
