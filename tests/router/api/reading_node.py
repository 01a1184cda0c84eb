"""A stand-in node whose logprobs and hidden states say which position they belong to."""

import numpy as np

from kvrelay.protocol.extras import Details
from kvrelay.protocol.messages import Update, Updates
from tests.router.api.door import WORD


def rows(wanted, positions):
    table = np.zeros(len(positions), wanted.row)
    for at, position in enumerate(positions):
        ranks = np.arange(wanted.top)
        table[at] = -position, -position - ranks / 4, [-position - 0.5] * len(wanted.ids), ranks + 10
    return table.tobytes()


def step(door, index, width, *, room=None, finish=None):
    """Token `index` of the last sequence's answer."""
    submit = door.node.submits[-1]
    length, details = len(submit.prompt), None
    if wanted := submit.extras and submit.extras.wanted:
        details = Details(rows(wanted, [length + index] * wanted.logprobs))
        if not index and wanted.prompt_from:
            details.prompt = rows(wanted, range(wanted.prompt_from, length))
        if wanted.states_from is not None:
            positions = np.arange(length + index - 1 if index else wanted.states_from, length + index, dtype=np.float32)
            details.states = positions.repeat(width).tobytes()
    door.node.tell(Updates([Update(room or submit.room, [WORD + index], 0, finish, None, details)]))
