"""Records the expert distribution of an MoE model: how many tokens were routed to each expert of each layer."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec
import torch
from torch import Tensor

from kvrelay.engine.devices import download
from kvrelay.engine.layers.moe import ExpertLoadCounter
from kvrelay.engine.models import Model
from kvrelay.node.resources import DeviceResources
from kvrelay.protocol.commands import NO_EXPERTS, ExpertCounts, LayerCounts, RecordExperts
from kvrelay.protocol.errors import RequestError


class ExpertDistributionRecorder:
    """Starts, stops and dumps the record. All ranks route tokens alike, so any rank's counts are the node's."""

    def __init__(self, model: Model, resources: DeviceResources) -> None:
        self._resources, self._recording = resources, False
        self._counter = next((each for each in model.metadata_builders if isinstance(each, ExpertLoadCounter)), None)
        self._counts_at_stop: Tensor | None = None  # a copy, as the counter itself never stops

    def execute(self, command: RecordExperts) -> Future[bytes]:
        if self._counter is None:
            raise RequestError(NO_EXPERTS)
        return self._resources.serving.runner.run_between_steps(partial(self._launch, command, self._counter))

    def _launch(self, command: RecordExperts, load_counter: ExpertLoadCounter) -> Callable[[], bytes]:
        """Runs between two steps. Returns a function that gives the result once the device has caught up."""
        if command.action == "start":
            load_counter.counts.zero_()
            self._recording = True
        elif command.action == "stop" and self._recording:
            self._counts_at_stop, self._recording = load_counter.counts.clone(), False
        elif command.action == "dump":
            counts = load_counter.counts if self._recording else self._counts_at_stop
            on_host = torch.zeros_like(load_counter.counts, device="cpu") if counts is None else download(counts)
            return partial(_encode_counts, self._recording, load_counter.layers, on_host)
        return bytes


def _encode_counts(recording: bool, layers: tuple[int, ...], counts: Tensor) -> bytes:
    each = [LayerCounts(layer, *both) for layer, both in zip(layers, counts.tolist(), strict=True)]
    return msgspec.msgpack.encode(ExpertCounts(recording, each))
