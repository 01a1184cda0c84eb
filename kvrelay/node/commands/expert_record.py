"""Starts, stops and dumps the count of each expert's tokens. All ranks choose alike, so any has the node's."""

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
    def __init__(self, model: Model, quarters: Quarters) -> None:
        self._quarters, self._recording = quarters, False
        self._tally = next((each for each in model.planners if isinstance(each, Tally)), None)
        self._at_stop: Tensor | None = None  # as the tally itself never stops

    def do(self, deed: RecordExperts) -> Future[bytes]:
        if self._tally is None:
            raise RequestError(NO_EXPERTS)
        return self._quarters.service.runner.between_steps(partial(self._launch, deed, self._tally))

    def _launch(self, deed: RecordExperts, tally: Tally) -> Callable[[], bytes]:
        if deed.action == "start":
            tally.counts.zero_()
            self._recording = True
        elif deed.action == "stop" and self._recording:
            self._at_stop, self._recording = tally.counts.clone(), False
        elif deed.action == "dump":
            counts = tally.counts if self._recording else self._at_stop
            on_host = torch.zeros_like(tally.counts, device="cpu") if counts is None else download(counts)
            return partial(_encoded, self._recording, tally.layers, on_host)
        return bytes


def _encoded(recording: bool, layers: tuple[int, ...], counts: Tensor) -> bytes:
    each = [LayerCounts(layer, *both) for layer, both in zip(layers, counts.tolist(), strict=True)]
    return msgspec.msgpack.encode(ExpertCounts(recording, each))
