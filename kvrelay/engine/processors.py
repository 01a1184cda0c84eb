"""Logit processors, which a request picks by name from the installed plug-ins. No code ever comes from a request."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import msgspec
import torch
from torch import Tensor

from kvrelay.protocol.errors import StartupError

Process = Callable[[Tensor, list[int], list[int]], None]  # changes the logits in place, given the prompt and the output
Processor = Callable[[dict[str, Any], int], Process]  # given `custom_params` and the size of the vocabulary

_ENTRY_POINT_GROUP = "kvrelay.logit_processors"


def disallowed_tokens(params: dict[str, Any], vocab_size: int) -> Process:
    ids = msgspec.convert(params.get("token_ids"), list[int])
    if not all(0 <= token < vocab_size for token in ids):
        raise ValueError("`token_ids` has an id outside the vocabulary")
    banned = torch.tensor(ids, dtype=torch.long)

    def process(logits: Tensor, _prompt: list[int], _output: list[int]) -> None:
        logits.index_fill_(0, banned.to(logits.device, non_blocking=True), -torch.inf)

    return process


@cache
def processors() -> dict[str, Processor]:
    """The logit processors that a request can name: ours and the installed plug-ins. No code comes from a request."""
    found: dict[str, Processor] = {"disallowed_tokens": disallowed_tokens}
    for entry in entry_points(group=_ENTRY_POINT_GROUP):
        try:
            found.setdefault(entry.name, entry.load())
        except Exception as error:  # importing can raise anything
            raise StartupError(f"cannot load the logit processor {entry.name!r}: {error!r}") from error
    return found
