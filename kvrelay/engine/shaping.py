"""One sequence's bias, penalties and processor, kept up to date as its tokens come."""

from collections import Counter

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.processors import Process, processors
from kvrelay.protocol.extras import Shaping

# The columns of an entry. The logit bias is added, the repetition penalty divides a positive logit and multiplies a
# negative one, and the sum of the frequency and presence penalties is subtracted.
BIAS, REPETITION, PENALTY = range(3)
_NO_EDIT = np.array([0, 1, 0], np.float32)


class Shaper:
    """One sequence's logit bias, penalties and logit processor, kept up to date as its tokens arrive.

    Only tokens that are biased or have occurred have an entry, so a step costs no pass over the vocabulary.
    """

    def __init__(self, shaping: Shaping, prompt: list[int], vocab_size: int) -> None:
        self.shaping, self.output_start, self._vocab_size = shaping, len(prompt), vocab_size
        self._repetition = max(shaping.repetition_penalty, 1e-30)  # not 0 in float32
        self._prompt, self._output, self._counts = prompt, list[int](), Counter[int]()
        self._processor: Process | None = None

        seen = np.array(prompt if self._repetition != 1 else [], np.int64)
        # Ids beyond the vocabulary stand for input embeddings.
        seen, biased = seen[seen < vocab_size], np.array(list(shaping.bias), np.int64)
        has_entry = np.zeros(vocab_size, bool)
        has_entry[seen] = has_entry[biased] = True
        self._ids = self._sorted_ids = np.flatnonzero(has_entry)
        self._edits = np.tile(_NO_EDIT, (len(self._ids), 1))
        self._edits[self._ids.searchsorted(biased), BIAS] = list(shaping.bias.values())
        has_entry[biased], has_entry[seen] = False, True
        self._edits[has_entry[self._ids], REPETITION] = self._repetition
        self._entry_indexes: dict[int, int] = {}  # the index of each output token's entry
        self._size = len(self._ids)

    @property
    def entries(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The token ids, and for each a row of `BIAS`, `REPETITION` and `PENALTY`."""
        return self._ids[: self._size], self._edits[: self._size]

    def see(self, output: list[int]) -> None:
        shaping = self.shaping
        self._output += output
        if self._repetition != 1 or shaping.frequency_penalty or shaping.presence_penalty:
            for token in output:
                self._counts[token] += 1
                index, penalty = self._entry_index(token), shaping.frequency_penalty * self._counts[token]
                self._edits[index, REPETITION:] = self._repetition, penalty + shaping.presence_penalty

    def process(self, logits: Tensor) -> None:
        """Runs the custom logit processor, which may raise anything."""
        assert self.shaping.processor is not None
        if self._processor is None:
            self._prompt = [token for token in self._prompt if token < self._vocab_size]
            params = msgspec.json.decode(self.shaping.processor_params, type=dict)
            self._processor = processors()[self.shaping.processor](params, self._vocab_size)
        self._processor(logits, self._prompt, self._output)

    def _entry_index(self, token: int) -> int:
        if token not in self._entry_indexes:
            index = int(self._sorted_ids.searchsorted(token))
            is_there = index < len(self._sorted_ids) and self._sorted_ids[index] == token
            self._entry_indexes[token] = index if is_there else self._append(token)
        return self._entry_indexes[token]

    def _append(self, token: int) -> int:
        if self._size == len(self._ids):
            more = 64 + self._size // 2
            self._ids = np.concatenate([self._ids, np.empty(more, np.int64)])
            self._edits = np.concatenate([self._edits, np.tile(_NO_EDIT, (more, 1))])
        self._ids[self._size] = token
        self._size += 1
        return self._size - 1
