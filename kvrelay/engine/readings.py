"""Reads what is wanted of a step's hidden states: the prompt's logprobs, the states, or what they pool to."""

import numpy as np
from torch import Tensor

from kvrelay.engine.models import Model
from kvrelay.engine.scores import Scores
from kvrelay.engine.transit import download, upload
from kvrelay.protocol.extras import Details
from kvrelay.scheduler.step import Reading

SCORED_ROWS = 256  # the logits of a whole chunk could take more memory than the weights


class Read:
    """Reads a span's auxiliary outputs from its hidden states: prompt logprobs, and the states, pooled or not.

    The constructor launches the work. The methods may be called once the device is done.
    """

    def __init__(self, model: Model, states: Tensor, reading: Reading) -> None:
        self._wanted = reading.wanted
        self._blocks: list[Scores] = []
        scored = states[reading.first_scored :][: len(reading.targets)]
        targets = upload(np.array(reading.targets, np.int64), states.device)
        for start in range(0, len(scored), SCORED_ROWS):
            block = slice(start, start + SCORED_ROWS)
            self._blocks.append(Scores(model.logits(scored[block]), [reading.wanted]))
            self._blocks[-1].take(targets[block])
        states = states[reading.first_state :].float()
        if reading.wanted.states == "summed":
            states = states.sum(0, keepdim=True)[: len(states)]
        elif reading.wanted.states == "classified":
            states = states @ model.classes.float().T
        self._states = download(states)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._states.numpy()).all()) and not any(each.has_nan() for each in self._blocks)

    def details(self) -> Details:
        prompt = b"".join(scores.rows(slice(None), self._wanted) for scores in self._blocks)
        return Details(prompt=prompt, states=self._states.numpy().tobytes())
