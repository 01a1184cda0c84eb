"""Draft token acceptance on the device, which lets the next step start before the host knows its outcome."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.batch import Ints
from kvrelay.scheduler.step import ACCEPTED_BASE

# A row has passed if its rule is above 1 once a draft token that equals the sample before it has added 1. So rows that
# are no draft tokens, and padding, have the rule 0.
_RULES = {False: 0, None: 1, True: 2}


def acceptance_rules(is_accepted: list[bool | None]) -> Ints:
    """For each row: None to compare its draft token, False if it has none, or else the imposed outcome."""
    return np.array([_RULES[each] for each in is_accepted], np.int32)


def accept(inputs: Tensor, sampled: Tensor, rules: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """For each row, how many of the rows after it are accepted draft tokens, and the sample of the last of those.

    inputs, sampled, rules: [rows]; a sequence's draft tokens, of which it has up to `most`, follow its newest token.
    """
    has_passed = functional.pad(rules[1:] + (inputs[1:] == sampled[:-1]) > 1, (0, most))
    accepted = has_passed.unfold(0, most, 1).cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
    return accepted, sampled.index_select(0, accepted + torch.arange(len(rules), device=rules.device))


def accepted_counts(device_tokens: Tensor) -> Tensor:
    """The part of the device's tokens that has, for each place of a newest token, the draft tokens before it."""
    return device_tokens[ACCEPTED_BASE:]
