"""Logprobs of output and prompt tokens, and the other auxiliary outputs of a step: hidden states and class scores."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.devices import download, upload
from kvrelay.engine.models import Model
from kvrelay.protocol.sampling_params import AuxOutputs, OutputOptions
from kvrelay.scheduler.step import OutputRows

LOGPROB_BLOCK_ROWS = 256  # the logits of a whole chunk could take more memory than the weights


class LogprobBlock:
    """The logprobs of a block of logits, encoded as the rows that `OutputOptions` describes.

    Every row is computed as wide as the widest that is asked for, and is cut on the host. After `gather`, the other
    methods may be called once the device is done.
    """

    def __init__(self, logits: Tensor, options: list[OutputOptions], has_ranks: bool = False) -> None:
        """`options` has one entry for each row, or one for all."""
        self._logprobs = torch.log_softmax(logits, dim=1, dtype=torch.float32)
        self._top, chosen = max(each.top for each in options), max(len(each.ids) for each in options)
        self._has_ranks = has_ranks
        self._ids = np.array([each.ids + [0] * (chosen - len(each.ids)) for each in options], np.int64)

    def gather(self, tokens: Tensor) -> None:
        """Keeps the logprobs of each row's token, of its top tokens and of the requested ids, and frees the rest."""
        logprobs = self._logprobs
        del self._logprobs
        top, top_ids = logprobs.topk(self._top)
        ids = upload(self._ids, logprobs.device).expand(len(logprobs), -1)
        own, chosen = logprobs.gather(1, tokens.long()[:, None]), logprobs.gather(1, ids)
        columns = [own, top, chosen, top_ids.int().view(torch.float32)]
        if self._has_ranks:  # counted in place, as summing booleans would copy them all to int64
            columns.append((logprobs.gt_(own).sum(1, keepdim=True).int() + 1).view(torch.float32))
        self._table = download(torch.cat(columns, dim=1))

    def has_nan(self) -> bool:
        """One logit that is NaN or infinite makes all logprobs of its row NaN."""
        return bool(np.isnan(self._table.numpy()[:, 0]).any())

    def rows(self, rows: slice, options: OutputOptions) -> bytes:
        table, chosen, top_ids = self._table.numpy()[rows], 1 + self._top, 1 + self._top + self._ids.shape[1]
        columns = (
            table[:, : 1 + options.top],
            table[:, chosen:][:, : len(options.ids)],
            table[:, top_ids:][:, : options.top],
            table[:, top_ids + self._top :],  # the ranks, if any
        )
        return np.hstack(columns).tobytes()


class AuxOutputReader:
    """Reads a span's auxiliary outputs from its hidden states: prompt logprobs, and the states, pooled or not.

    The constructor launches the work. The methods may be called once the device is done.
    """

    def __init__(self, model: Model, states: Tensor, rows: OutputRows) -> None:
        self._options = rows.outputs
        self._blocks: list[LogprobBlock] = []
        scored = states[rows.first_scored :][: len(rows.targets)]
        targets = upload(np.array(rows.targets, np.int64), states.device)
        for start in range(0, len(scored), LOGPROB_BLOCK_ROWS):
            block = slice(start, start + LOGPROB_BLOCK_ROWS)
            self._blocks.append(LogprobBlock(model.compute_logits(scored[block]), [rows.outputs], rows.outputs.ranks))
            self._blocks[-1].gather(targets[block])
        states = states[rows.first_state :].float()
        if rows.outputs.states == "summed":
            states = states.sum(0, keepdim=True)[: len(states)]
        elif rows.outputs.states == "classified":
            states = states @ model.classifier_weight.float().T
        self._states = download(states)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._states.numpy()).all()) and not any(each.has_nan() for each in self._blocks)

    def aux_outputs(self) -> AuxOutputs:
        prompt = b"".join(block.rows(slice(None), self._options) for block in self._blocks)
        return AuxOutputs(prompt=prompt, states=self._states.numpy().tobytes())
