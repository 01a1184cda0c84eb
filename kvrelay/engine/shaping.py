"""One sequence's bias, penalties and processor, kept up to date as its tokens come."""

from collections import Counter

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.processors import Process, processors
from kvrelay.protocol.extras import Shaping

# What is done to a token's logit: the first is added, the second scales it down, and the third is taken off.
BIAS, REPETITION, PENALTY = range(3)


class Shaper:
    """Only tokens that are biased or have been seen have an entry, so a step costs no pass over the vocabulary."""

    def __init__(self, shaping: Shaping, output_start: int, vocab_size: int) -> None:
        self.shaping, self.output_start, self._vocab_size = shaping, output_start, vocab_size
        self._prompt: list[int] = []
        self._output: list[int] = []
        self._counts = Counter[int]()
        self._places: dict[int, int] = {}
        self._ids, self._edits = np.empty(0, np.int64), np.empty((0, 3), np.float32)
        self._process: Process | None = None
        places = self._place(list(shaping.bias))
        self._edits[places, BIAS] = list(shaping.bias.values())

    @property
    def entries(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        return self._ids[: len(self._places)], self._edits[: len(self._places)]

    def see(self, tokens: list[int]) -> None:
        shaping, of_prompt = self.shaping, self.output_start - len(self._prompt)
        output = tokens[of_prompt:]
        self._prompt += tokens[:of_prompt]
        self._output += output
        if shaping.repetition_penalty != 1:
            places = self._place([token for token in set(tokens) if token < self._vocab_size])  # or it is embedded
            self._edits[places, REPETITION] = max(shaping.repetition_penalty, 1e-30)  # which float32 can hold
        if shaping.frequency_penalty or shaping.presence_penalty:
            self._counts.update(output)
            for token, place in zip(output, self._place(output), strict=True):
                self._edits[place, PENALTY] = shaping.frequency_penalty * self._counts[token] + shaping.presence_penalty

    def process(self, logits: Tensor) -> None:
        """The plug-in may raise anything."""
        assert self.shaping.processor is not None
        if self._process is None:
            params = msgspec.json.decode(self.shaping.processor_params, type=dict)
            self._process = processors()[self.shaping.processor](params, self._vocab_size)
        self._process(logits, self._prompt, self._output)

    def _place(self, tokens: list[int]) -> list[int]:
        known = len(self._places)
        places = [self._places.setdefault(token, len(self._places)) for token in tokens]
        if (more := len(self._places) - len(self._ids)) > 0:
            more += len(self._ids)
            self._ids = np.concatenate([self._ids, np.empty(more, np.int64)])
            self._edits = np.concatenate([self._edits, np.tile(np.array([0, 1, 0], np.float32), (more, 1))])
        if len(self._places) > known:
            self._ids[places] = tokens
        return places
