"""Records the expert distribution of an MoE model: how many tokens were routed to each expert of each layer."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec
import torch
from torch import Tensor

from kvrelay.engine.layers.tally import Tally
from kvrelay.engine.models import Model
from kvrelay.engine.transit import download
from kvrelay.node.quarters import Quarters
from kvrelay.protocol.commands import RecordExperts
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.experts import NO_EXPERTS, ExpertCounts, LayerCounts


class ExpertRecord:
    """Starts, stops and dumps the record. All ranks route tokens alike, so any rank's counts are the node's."""

    def __init__(self, model: Model, quarters: Quarters) -> None:
        self._quarters, self._recording = quarters, False
        self._counter = next((each for each in model.planners if isinstance(each, Tally)), None)
        self._counts_at_stop: Tensor | None = None  # a copy, as the counter itself never stops

    def do(self, command: RecordExperts) -> Future[bytes]:
        if self._counter is None:
            raise RequestError(NO_EXPERTS)
        return self._quarters.service.runner.between_steps(partial(self._launch, command, self._counter))

    def _launch(self, command: RecordExperts, tally: Tally) -> Callable[[], bytes]:
        """Runs between two steps. Returns a function that gives the result once the device has caught up."""
        if command.action == "start":
            tally.counts.zero_()
            self._recording = True
        elif command.action == "stop" and self._recording:
            self._counts_at_stop, self._recording = tally.counts.clone(), False
        elif command.action == "dump":
            counts = tally.counts if self._recording else self._counts_at_stop
            on_host = torch.zeros_like(tally.counts, device="cpu") if counts is None else download(counts)
            return partial(_encode_counts, self._recording, tally.layers, on_host)
        return bytes


def _encode_counts(recording: bool, layers: tuple[int, ...], counts: Tensor) -> bytes:
    each = [LayerCounts(layer, *both) for layer, both in zip(layers, counts.tolist(), strict=True)]
    return msgspec.msgpack.encode(ExpertCounts(recording, each))
