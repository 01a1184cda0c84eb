"""The torch operations on the tokens that stay on the device from one step to the next. See `Span` for their places."""

import torch
from torch import Tensor

from kvrelay.engine.spec_decode.acceptance import accept, accepted_counts
from kvrelay.scheduler.step import VERIFIED_BASE


def read_tokens(tokens: Tensor, device_tokens: Tensor, max_token: int) -> Tensor:
    """Replaces each placeholder `~i` among the tokens by `device_tokens[i]`, and clamps all to valid ids.

    A sequence that has sampled `NO_TOKEN` may be in the next step before the host knows.
    """
    pending = device_tokens.index_select(0, (~tokens).clamp_(min=0))
    return torch.where(tokens < 0, pending, tokens).clamp_(0, max_token)


def keep_accepted(inputs: Tensor, rules: Tensor, device_tokens: Tensor, most: int) -> None:
    """Leaves what `accept` gives for the step's samples at each span's place after `VERIFIED_BASE`."""
    places = slice(VERIFIED_BASE, VERIFIED_BASE + len(rules))
    accepted, newest = accept(inputs, device_tokens[: len(rules)], rules, most)
    accepted_counts(device_tokens)[places], device_tokens[places] = accepted, newest


def apply_patches(accepted: Tensor, buffer: Tensor, patches: Tensor) -> None:
    """Moves a step's tables in `buffer` by the counts of `accepted` draft tokens.

    A row of `patches` is an entry of `buffer`, an index into `accepted`, and the entry's value for each count.
    """
    counts = accepted[patches[:, 1]].long()
    buffer[patches[:, 0]] = patches[:, 2:].gather(1, counts[:, None])[:, 0]
