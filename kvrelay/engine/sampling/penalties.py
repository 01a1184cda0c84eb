"""Logit penalties (repetition, frequency and presence), logit bias, custom logit processors and banned tokens.

This module keeps each sequence's state on the host. `DeferredSampler` applies it to the logits.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, MutableMapping
from copy import copy
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import LogitsProcessorParams, token_mask

_ENTRY_POINT_GROUP = "kvrelay.logit_processors"

# The columns of an entry. The logit bias is added, the repetition penalty divides a positive logit and multiplies a
# negative one, and the sum of the frequency and presence penalties is subtracted.
BIAS, REPETITION, PENALTY = range(3)
_NO_EDIT = np.array([0, 1, 0], np.float32)

# Changes the logits in place, given the prompt and the output so far.
LogitProcessor = Callable[[Tensor, list[int], list[int]], None]
# Makes one sequence's processor, given `custom_params` and the size of the vocabulary.
LogitProcessorFactory = Callable[[dict[str, Any], int], LogitProcessor]


class TokenBans:
    """One sequence's `allowed_token_ids` and `bad_words`. They are masks, so no logit can outweigh them."""

    def __init__(self, params: LogitsProcessorParams, vocab_size: int) -> None:
        given = {"`allowed_token_ids`": params.allowed_mask, "`bad_words`": params.bad_words}
        self.fields = [name for name, value in given.items() if value]
        self._banned_after: dict[tuple[int, ...], list[int]] = {}  # by the tokens that the output ends in
        for word in params.bad_words:
            self._banned_after.setdefault(tuple(word[:-1]), []).append(word[-1])
        self._always_allowed = token_mask(slice(None), vocab_size) & ~token_mask(
            self._banned_after.pop((), []), vocab_size
        )
        if params.allowed_mask:
            self._always_allowed &= np.frombuffer(params.allowed_mask, np.uint8)
        self._lengths = {*map(len, self._banned_after)}

    def mask_after(self, output: list[int]) -> NDArray[np.uint8]:
        """The bitmask of the tokens that may follow this output."""
        endings = {tuple(output[-length:]) for length in self._lengths}
        banned = [token for ending in endings for token in self._banned_after.get(ending, ())]
        return without_tokens(self._always_allowed, banned) if banned else self._always_allowed


def without_tokens(mask: NDArray[np.uint8], tokens: Iterable[int]) -> NDArray[np.uint8]:
    """A copy of a bitmask in which these tokens are cleared."""
    cleared = bytearray(mask.data)
    for token in tokens:
        cleared[token // 8] &= ~(1 << token % 8)
    return np.frombuffer(cleared, np.uint8)


class LogitPenalties:
    """One sequence's logit bias, penalties, logit processor and bans, kept up to date as its tokens arrive.

    Only tokens that are biased or have occurred have an entry, so a step costs no pass over the vocabulary.
    """

    def __init__(self, params: LogitsProcessorParams, prompt: list[int], vocab_size: int) -> None:
        self._params, self._vocab_size = params, vocab_size
        self.has_processor = params.processor is not None
        self.bans = TokenBans(params, vocab_size) if params.has_bans else None
        self.first_stop_position = len(prompt) + params.min_new_tokens  # no stop id may come before it
        self._repetition = max(params.repetition_penalty, 1e-30)  # not 0 in float32
        self._prompt, self.output = prompt, list[int]()
        self._counts: MutableMapping[int, int] = Counter()
        self._processor: LogitProcessor | None = None

        seen = np.array(prompt if self._repetition != 1 else [], np.int64)
        # Ids beyond the vocabulary stand for input embeddings.
        seen, biased = seen[seen < vocab_size], np.array(list(params.bias), np.int64)
        has_entry = np.zeros(vocab_size, bool)
        has_entry[seen] = has_entry[biased] = True
        self._ids = self._sorted_ids = np.flatnonzero(has_entry)
        self._edits = np.tile(_NO_EDIT, (len(self._ids), 1))
        self._edits[self._ids.searchsorted(biased), BIAS] = list(params.bias.values())
        has_entry[biased], has_entry[seen] = False, True
        self._edits[has_entry[self._ids], REPETITION] = self._repetition
        self._entry_indexes: MutableMapping[int, int] = {}  # the index of each output token's entry
        self._size = len(self._ids)

    @property
    def entries(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The token ids, and for each a row of `BIAS`, `REPETITION` and `PENALTY`."""
        return self._ids[: self._size], self._edits[: self._size]

    def add_output(self, output: list[int]) -> None:
        params = self._params
        self.output += output
        if self._repetition != 1 or params.frequency_penalty or params.presence_penalty:
            for token in output:
                self._counts[token] += 1
                index, penalty = self._entry_index(token), params.frequency_penalty * self._counts[token]
                self._edits[index, REPETITION:] = self._repetition, penalty + params.presence_penalty

    def after(self, token: int) -> "LogitPenalties":
        """The penalties if the output goes on with this draft token. These stay as they are."""
        ahead = copy(self)
        ahead.output, ahead._ids, ahead._edits = self.output.copy(), self._ids.copy(), self._edits.copy()
        ahead._counts, ahead._entry_indexes = ChainMap({}, self._counts), ChainMap({}, self._entry_indexes)
        ahead.add_output([token])
        return ahead

    def run_processor(self, logits: Tensor) -> None:
        """Runs the custom logit processor, which may raise anything."""
        assert self._params.processor is not None
        if self._processor is None:
            self._prompt = [token for token in self._prompt if token < self._vocab_size]
            custom_params = msgspec.json.decode(self._params.processor_params, type=dict)
            self._processor = logit_processors()[self._params.processor](custom_params, self._vocab_size)
        self._processor(logits, self._prompt, self.output)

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


def disallowed_tokens(params: dict[str, Any], vocab_size: int) -> LogitProcessor:
    ids = msgspec.convert(params.get("token_ids"), list[int])
    if not all(0 <= token < vocab_size for token in ids):
        raise ValueError("`token_ids` has an id outside the vocabulary")
    banned = torch.tensor(ids, dtype=torch.long)

    def process(logits: Tensor, _prompt: list[int], _output: list[int]) -> None:
        logits.index_fill_(0, banned.to(logits.device, non_blocking=True), -torch.inf)

    return process


@cache
def logit_processors() -> dict[str, LogitProcessorFactory]:
    """The logit processors that a request can name: ours and the installed plug-ins. No code comes from a request."""
    found: dict[str, LogitProcessorFactory] = {"disallowed_tokens": disallowed_tokens}
    for entry in entry_points(group=_ENTRY_POINT_GROUP):
        try:
            found.setdefault(entry.name, entry.load())
        except Exception as error:  # importing can raise anything
            raise StartupError(f"cannot load the logit processor {entry.name!r}: {error!r}") from error
    return found
