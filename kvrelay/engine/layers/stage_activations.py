"""The activations that pass from one pipeline stage to the next, as a model reads and returns them."""

import torch
from torch import Tensor

from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.factory import LayerFactory


class StageActivations:
    """A row has the residual, and then the input of each earlier layer that a draft head reads.

    They arrive in a buffer that never moves, so that CUDA graphs can read it.
    """

    def __init__(self, factory: LayerFactory) -> None:
        config, sizes, self._stage = factory.config, factory.sizes, factory.stage
        self._earlier = sorted({layer for layer in self._stage.tapped_layers if layer < self._stage.layers.start})
        self._widths = [config.residual_size, *[config.hidden_size] * len(self._earlier)]
        rows = 0 if self._stage.is_first else max(sizes.step_tokens, sizes.max_spans)
        self._buffer = torch.zeros(rows, sum(self._widths), dtype=sizes.precision.dtype, device=sizes.device)
        self._received = self._buffer
        factory.weights.registry.buffers.append(self._buffer)

    def place_for(self, rows: int) -> Tensor:
        """Where to receive the next step's activations. An image that must stay whole can exceed the buffer."""
        fits = rows <= len(self._buffer)
        self._received = self._buffer if fits else self._buffer.new_empty(rows, sum(self._widths))
        return self._received[:rows]

    def unpack(self, batch: ForwardBatch) -> Tensor:
        """Returns the residual that has been received, and gives the batch the inputs of earlier layers."""
        residual, *inputs = self._received[: len(batch.positions)].split(self._widths, dim=1)
        if batch.layer_inputs:
            batch.layer_inputs.update(zip(self._earlier, inputs, strict=True))
        copy: Tensor = residual.clone(memory_format=torch.contiguous_format)  # or padding would grow from step to step
        return copy

    def pack(self, residual: Tensor, batch: ForwardBatch) -> Tensor:
        inputs = [each for _, each in sorted((batch.layer_inputs or {}).items()) if each is not None]
        return torch.cat([residual.flatten(1), *inputs], dim=1) if inputs else residual.flatten(1)
