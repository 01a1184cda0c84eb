"""Deferred sampling, for sequences with penalties, a grammar or logprobs.

The forward pass saves their logits. Just before the next step, once the host knows the previous token and the grammar
mask, the penalties, the logit processor and the mask are applied, in that order, and a token is sampled. Logprobs are
those of the raw logits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import sampling_table
from kvrelay.engine.devices import download, upload
from kvrelay.engine.sampling.logprobs import LogprobBlock
from kvrelay.engine.sampling.penalties import BIAS, PENALTY, REPETITION, LogitPenalties, without_tokens
from kvrelay.engine.spec_decode.acceptance import accept, acceptance_rules, accepted_counts
from kvrelay.protocol.sampling_params import AuxOutputs, SamplingParams, token_mask
from kvrelay.scheduler.step import NO_TOKEN, NON_FINITE, DeferredDraft, DeferredSample, StepResult

ROWS_PER_BLOCK = 128  # sampled at a time, which bounds the memory
_NO_TOKEN_LEFT = "`custom_logit_processor` has left no token to sample"


class _Row(NamedTuple):
    """One token to sample. A request has one for each choice of a fork, and one after each draft token."""

    request: DeferredSample
    sampling: SamplingParams
    penalties: LogitPenalties | None
    position: int
    logits_row: int
    mask: bytes | None
    draft: DeferredDraft | None = None  # the token before it


class DeferredSampler:
    def __init__(
        self,
        saved_logits: Tensor,
        slot_tokens: Tensor,
        sample: Callable[[Tensor, Tensor, Tensor], Tensor],
        draft_tokens: int = 0,
    ) -> None:
        """Steps write their logits to `saved_logits`. Each slot's token goes to `slot_tokens`, for the next step."""
        self._saved_logits, self._slot_tokens, self._draft_tokens = saved_logits, slot_tokens, draft_tokens
        self._sample, self._device = sample, saved_logits.device
        self._vocab_size, self._largest = saved_logits.shape[1], torch.finfo(saved_logits.dtype).max
        self._bits = upload(np.left_shift(1, np.arange(8)).astype(np.uint8), self._device)
        self._all_allowed = token_mask(slice(None), self._vocab_size)
        self._penalties: dict[int, LogitPenalties] = {}  # by slot

    def sample(self, requests: list[DeferredSample]) -> Callable[[], StepResult]:
        """Launches the sampling. The function that is returned may be called once the device is done."""
        rows, first_rows, result = list[_Row](), [], StepResult([])
        for request in requests:
            first_rows.append(len(rows))
            rows += self._rows_of(request)
        blocks = [
            self._sample_block(rows[start : start + ROWS_PER_BLOCK], start, result)
            for start in range(0, len(rows), ROWS_PER_BLOCK)
        ]
        if blocks:
            sampled = torch.cat([tokens for tokens, _ in blocks]) if len(blocks) > 1 else blocks[0][0]
            self._keep_newest(sampled, rows, first_rows)

        def finish() -> StepResult:
            for _, block in blocks:
                block()
            return result

        return finish

    def _rows_of(self, request: DeferredSample) -> list[_Row]:
        penalties, position = self._update_penalties(request), request.position
        rows = [
            _Row(request, each, penalties, position, request.logits_row, request.mask) for each in request.samplings
        ]
        for position, draft in enumerate(request.drafts, request.position + 1):
            penalties = penalties and penalties.after(draft.token)
            rows.append(_Row(request, request.samplings[0], penalties, position, draft.logits_row, draft.mask, draft))
        return rows

    def _keep_newest(self, sampled: Tensor, rows: list[_Row], first_rows: list[int]) -> None:
        """Leaves each slot's newest token for the next step. The other choices of a fork go on through the host."""
        slots, numbers = self._indices([[rows[number].request.slot for number in first_rows], first_rows])
        if self._draft_tokens:
            rules = acceptance_rules([row.draft.is_accepted if row.draft else False for row in rows])
            inputs = np.array([row.draft.token if row.draft else 0 for row in rows], np.int32)
            accepted, sampled = accept(
                upload(inputs, self._device), sampled, upload(rules, self._device), self._draft_tokens
            )
            accepted_counts(self._slot_tokens).index_copy_(0, slots, accepted.index_select(0, numbers))
        self._slot_tokens.index_copy_(0, slots, sampled.index_select(0, numbers))

    def _update_penalties(self, request: DeferredSample) -> LogitPenalties | None:
        """The penalties of the sequence in this slot, brought up to date with its new tokens."""
        if (history := request.history) is None:
            return None
        start = 0
        if params := history.logits_params:  # a new sequence in this slot
            start = history.output_start
            self._penalties[request.slot] = LogitPenalties(params, history.tokens[:start], self._vocab_size)
        self._penalties[request.slot].add_output(history.tokens[start:])
        return self._penalties[request.slot]

    def _sample_block(self, rows: list[_Row], offset: int, result: StepResult) -> tuple[Tensor, Callable[[], None]]:
        logits = self._saved_logits.index_select(0, self._indices([row.logits_row for row in rows]))
        logprob_options = {number: row.request.outputs for number, row in enumerate(rows) if row.request.outputs}
        if logprob_options:
            logprob_rows = self._indices(list(logprob_options))
            logprobs = LogprobBlock(logits.index_select(0, logprob_rows), list(logprob_options.values()))
        self._apply_penalties(logits, rows)
        errors = self._run_processors(logits, rows) | self._apply_masks(logits, rows)
        result.errors |= {offset + number: error for number, error in errors.items()}
        table = sampling_table([row.sampling for row in rows], np.array([row.position for row in rows], np.int32))
        tokens = self._sample(logits, upload(table, self._device), self._saved_logits)
        if logprob_options:
            logprobs.gather(tokens.index_select(0, logprob_rows).clamp_(min=0))
        on_host = download(tokens)

        def finish() -> None:
            result.tokens += on_host.tolist()
            for number in np.flatnonzero(on_host.numpy() == NO_TOKEN).tolist():
                penalties = rows[number].penalties
                error = _NO_TOKEN_LEFT if penalties and penalties.has_processor else NON_FINITE
                result.errors.setdefault(offset + number, error)
            for position, (number, each) in enumerate(logprob_options.items()):
                encoded = logprobs.rows(slice(position, position + 1), each)
                result.aux_outputs[offset + number] = AuxOutputs(output=encoded)

        return tokens, finish

    def _apply_penalties(self, logits: Tensor, rows: list[_Row]) -> None:
        """Applies the logit bias and then the repetition, frequency and presence penalties, in place."""
        entries = [(number, *row.penalties.entries) for number, row in enumerate(rows) if row.penalties]
        if not any(len(ids) for _, ids, _ in entries):
            return
        indexes = upload(np.concatenate([ids + number * self._vocab_size for number, ids, _ in entries]), self._device)
        edits = upload(np.concatenate([edits for _, _, edits in entries]), self._device)
        values = logits.take(indexes) + edits[:, BIAS]
        values = torch.where(values < 0, values * edits[:, REPETITION], values / edits[:, REPETITION])
        values = (values - edits[:, PENALTY]).clamp_(-self._largest, self._largest)
        logits.view(-1).index_copy_(0, indexes, values.to(logits.dtype))

    def _run_processors(self, logits: Tensor, rows: list[_Row]) -> dict[int, str]:
        """Runs each row's custom logit processor. Returns the errors, by row."""
        errors = {}
        for number, row in enumerate(rows):
            if row.penalties and row.penalties.has_processor:
                values = logits[number].float()
                try:
                    row.penalties.run_processor(values)
                except Exception as error:  # whatever a plug-in raises fails only its own sequence
                    errors[number] = f"`custom_logit_processor` has failed: {repr(error)[:500]}"
                logits[number] = values.clamp_(max=self._largest)
        return errors

    def _apply_masks(self, logits: Tensor, rows: list[_Row]) -> dict[int, str]:
        """Masks the tokens that each row may not sample. Returns the errors of the rows whose bans leave none."""
        masks, errors = [self._allowed_tokens(row) for row in rows], {}
        for number, row in enumerate(rows):
            if row.penalties and (bans := row.penalties.bans):
                if (mask := masks[number] & bans.mask_after(row.penalties.output)).any():
                    masks[number] = mask
                else:
                    errors[number] = _contradiction(row, row.penalties, bans.fields)
        if any(mask is not self._all_allowed for mask in masks):
            banned = (upload(np.stack(masks), self._device)[:, :, None] & self._bits) == 0
            logits.masked_fill_(banned.flatten(1)[:, : self._vocab_size], -torch.inf)
        return errors

    def _allowed_tokens(self, row: _Row) -> np.ndarray:
        """A bitmask of the allowed tokens: the grammar's, without the stop ids until `min_new_tokens` is reached.

        If the grammar allows nothing but stop ids, it wins over `min_new_tokens`.
        """
        mask = np.frombuffer(row.mask, np.uint8) if row.mask else self._all_allowed
        if not row.penalties or row.position >= row.penalties.first_stop_position:
            return mask
        without_stops = without_tokens(mask, (each for each in row.sampling.stop_ids if 0 <= each < self._vocab_size))
        return without_stops if without_stops.any() else mask

    def _indices(self, values: list[int] | list[list[int]]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)


def _contradiction(row: _Row, penalties: LogitPenalties, fields: list[str]) -> str:
    """The error of a sequence for which no token is left, with the options that rule them out between them."""
    others = {"the grammar": row.mask, "`min_tokens`": row.position < penalties.first_stop_position}
    causes = " and ".join([*fields, *(name for name, applies in others.items() if applies)])
    return f"{causes} leave no token to sample after {len(penalties.output)} tokens of the answer"
