"""Logprobs and hidden states in SGLang's shapes. Each position is turned into JSON once, however often it is sent."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from kvrelay.router.api.generate_requests import Shown
from kvrelay.router.api.replies import encode
from kvrelay.router.requests.choice import Choice
from kvrelay.router.requests.readings import Readings, Rows

TextOf = Callable[[int], str | None]

_LOGPROB_FIELDS = "token_logprobs", "top_logprobs", "token_ids_logprobs"
_ENCODE_BATCH = 16  # Positions per call of the JSON encoder, which holds the GIL.


class Logprobs:
    """Encodes one choice's logprobs as SGLang does: a (logprob, token id, text or null) triple for each position.

    Each position is encoded once, however often a cumulative stream sends it.
    """

    def __init__(self, options: Shown, text_of: TextOf) -> None:
        self._options, self._text_of = options, text_of
        names = [name for name, is_on in zip(_LOGPROB_FIELDS, (True, options.top, options.ids), strict=True) if is_on]
        self._input: dict[str, bytearray] = {name: bytearray() for name in names}  # elements, each after a comma
        self._output: dict[str, bytearray] = {name: bytearray() for name in names}
        self._has_prompt, self._tokens = False, 0

    def read(self, choice: Choice, aux: Readings) -> dict[str, object]:
        """Returns the lists for `meta_info`, with every position since the last `clear`."""
        if not self._has_prompt and 0 <= (start := self._options.start) < len(choice.prompt):
            first = choice.prompt[start]
            for name, column in self._input.items():
                column += b"," + encode((None, first, self._text_of(first)) if name == "token_logprobs" else None)
            self._add(self._input, choice.prompt[start + 1 :], aux.prompt())
        self._add(self._output, choice.tokens[self._tokens :], aux.output(self._tokens, len(choice.tokens)))
        self._has_prompt, self._tokens = True, len(choice.tokens)
        sides = ("input", self._input), ("output", self._output)
        lists = {f"{side}_{name}": _json_list([column]) for side, columns in sides for name, column in columns.items()}
        return {**lists, "output_token_logprobs_length": self._tokens}

    def clear(self) -> None:
        for column in (*self._input.values(), *self._output.values()):
            column.clear()

    def _add(self, columns: dict[str, bytearray], tokens: list[int], rows: Rows) -> None:
        for at in range(0, len(rows), _ENCODE_BATCH):
            for name, column in columns.items():
                column += _json_elements(
                    self._entries(name, tokens[at : at + _ENCODE_BATCH], rows[at : at + _ENCODE_BATCH])
                )

    def _entries(self, name: str, tokens: list[int], rows: Rows) -> object:
        if name == "token_logprobs":
            return self._triples(rows["own"].tolist(), tokens)
        if name == "top_logprobs":
            return [*map(self._triples, rows["top"].tolist(), rows["top_ids"].tolist())]
        return [self._triples(logprobs, self._options.ids) for logprobs in rows["chosen"].tolist()]

    def _triples(self, logprobs: list[float], ids: list[int]) -> list[tuple[float, int, str | None]]:
        return list(zip(logprobs, ids, map(self._text_of, ids), strict=True))


def hidden_states(choice: Choice, states: NDArray[np.float32], only_last: bool) -> object:
    """Returns the prompt's rows as one entry, then a row for each later token. A stop string may leave rows over."""
    steps = max(0, len(choice.tokens) - 1)
    if only_last:
        return states[steps].tolist()
    prompt = len(choice.prompt)
    return _json_list(
        [b",", _json_list(_encoded_rows(states[:prompt])), *_encoded_rows(states[prompt : prompt + steps])]
    )


def _encoded_rows(states: NDArray[np.float32]) -> Iterator[bytes]:
    return (_json_elements(states[at : at + _ENCODE_BATCH].tolist()) for at in range(0, len(states), _ENCODE_BATCH))


def _json_elements(values: object) -> bytes:
    return b"," + encode(values)[1:-1]


def _json_list(elements: Iterable[bytes | bytearray | Raw]) -> Raw:
    return Raw(b"".join([b"[", memoryview(b"".join(elements))[1:], b"]"]))
