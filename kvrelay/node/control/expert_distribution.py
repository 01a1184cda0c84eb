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
from kvrelay.node.rank_group import RankGroup
from kvrelay.protocol.commands import NO_EXPERTS, ExpertCounts, LayerCounts, RecordExperts
from kvrelay.protocol.errors import RequestError


class ExpertDistributionRecorder:
    """Records how many tokens go to each expert. All ranks of a stage route alike, so one's counts serve."""

    def __init__(self, model: Model, executor: Callable[[], StepExecutor], ranks: RankGroup) -> None:
        self._executor, self._ranks, self._recording = executor, ranks, False
        self._counter = next((each for each in model.metadata_builders if isinstance(each, ExpertLoadCounter)), None)
        if not self._counter and (experts := model.config.experts) and ranks.parallel.pp > 1:  # only other stages count
            self._counter = ExpertLoadCounter(experts, torch.device("cpu"))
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
            return partial(self._encode, self._recording, counter.layers, on_host)
        return bytes

    def _encode(self, recording: bool, layers: tuple[int, ...], counts: Tensor) -> bytes:
        if self._ranks.parallel.pp > 1:  # each stage has counted its own layers
            by_stage = self._ranks.all_gather(counts.numpy().tobytes())[:: self._ranks.parallel.tp]
            counts = torch.frombuffer(bytearray().join(by_stage), dtype=counts.dtype).view(-1, *counts.shape).sum(0)
        each = [LayerCounts(layer, *both) for layer, both in zip(layers, counts.tolist(), strict=True)]
        return msgspec.msgpack.encode(ExpertCounts(recording, each))
