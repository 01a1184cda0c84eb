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
_NO_EDIT = np.array([0, 1, 0], np.float32)


class Shaper:
    """Only tokens that are biased or have been seen have an entry, so a step costs no pass over the vocabulary."""

    def __init__(self, shaping: Shaping, prompt: list[int], vocab_size: int) -> None:
        self.shaping, self.output_start, self._vocab_size = shaping, len(prompt), vocab_size
        self._repetition = max(shaping.repetition_penalty, 1e-30)  # which float32 can hold
        self._prompt, self._output, self._counts = prompt, list[int](), Counter[int]()
        self._process: Process | None = None

        seen = np.array(prompt if self._repetition != 1 else [], np.int64)
        seen, biased = seen[seen < vocab_size], np.array(list(shaping.bias), np.int64)  # the others are embedded
        has_entry = np.zeros(vocab_size, bool)
        has_entry[seen] = has_entry[biased] = True
        self._ids = self._first_ids = np.flatnonzero(has_entry)
        self._edits = np.tile(_NO_EDIT, (len(self._ids), 1))
        self._edits[self._ids.searchsorted(biased), BIAS] = list(shaping.bias.values())
        has_entry[biased], has_entry[seen] = False, True
        self._edits[has_entry[self._ids], REPETITION] = self._repetition
        self._places: dict[int, int] = {}  # of the output's tokens
        self._size = len(self._ids)

    @property
    def entries(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        return self._ids[: self._size], self._edits[: self._size]

    def see(self, output: list[int]) -> None:
        shaping = self.shaping
        self._output += output
        if self._repetition != 1 or shaping.frequency_penalty or shaping.presence_penalty:
            for token in output:
                self._counts[token] += 1
                place, penalty = self._place(token), shaping.frequency_penalty * self._counts[token]
                self._edits[place, REPETITION:] = self._repetition, penalty + shaping.presence_penalty

    def process(self, logits: Tensor) -> None:
        """The plug-in may raise anything."""
        assert self.shaping.processor is not None
        if self._process is None:
            self._prompt = [token for token in self._prompt if token < self._vocab_size]
            params = msgspec.json.decode(self.shaping.processor_params, type=dict)
            self._process = processors()[self.shaping.processor](params, self._vocab_size)
        self._process(logits, self._prompt, self._output)

    def _place(self, token: int) -> int:
        if token not in self._places:
            place = int(self._first_ids.searchsorted(token))
            is_there = place < len(self._first_ids) and self._first_ids[place] == token
            self._places[token] = place if is_there else self._append(token)
        return self._places[token]

    def _append(self, token: int) -> int:
        if self._size == len(self._ids):
            more = 64 + self._size // 2
            self._ids = np.concatenate([self._ids, np.empty(more, np.int64)])
            self._edits = np.concatenate([self._edits, np.tile(_NO_EDIT, (more, 1))])
        self._ids[self._size] = token
        self._size += 1
        return self._size - 1
