"""The logprobs and hidden states that have come for one choice."""

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.extras import Details, Wanted

Rows = NDArray[np.void]  # structured rows, of the dtype `OutputOptions.row`


class Readings:
    """The logprobs and hidden states that one choice has received, kept in their packed wire format."""

    def __init__(self, wanted: Wanted) -> None:
        self.wanted, self._row = wanted, wanted.row
        self._output, self._prompt, self._states = bytearray(), bytearray(), bytearray()

    def add(self, details: Details) -> None:
        self._output += details.output
        self._prompt += details.prompt
        self._states += details.states

    def cut(self, prompt_tokens: int, tokens: int, width: int) -> None:
        """Drops the rows after the first `tokens` output tokens: a stop string can match in the middle of an update."""
        del self._output[tokens * self._row.itemsize :]
        if self.wanted.states_from is not None:
            del self._states[(prompt_tokens + tokens - 1 - self.wanted.states_from) * width * 4 :]

    def output(self, start: int, end: int) -> Rows:
        """The rows for the choice's `tokens[start:end]`."""
        return np.frombuffer(self._output[start * self._row.itemsize : end * self._row.itemsize], self._row)

    def prompt(self) -> Rows:
        """The rows for the prompt, from `prompt_from` on. They all arrive with the first update."""
        return np.frombuffer(bytes(self._prompt), self._row)

    def states(self, width: int) -> NDArray[np.float32]:
        """[tokens, width], from `states_from` on. The last output token is never fed to the model, so it has no row."""
        return np.frombuffer(bytes(self._states), np.float32).reshape(-1, width)
