"""Samples from kept logits, once they have been shaped and masked, and scores what it has drawn."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import sampling_table
from kvrelay.engine.scores import Scores
from kvrelay.engine.shaping import BIAS, PENALTY, REPETITION, Shaper
from kvrelay.engine.transit import download, upload
from kvrelay.protocol.extras import Details
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.step import NO_TOKEN, NON_FINITE, Draw, StepResult

DRAWN_ROWS = 128  # at a time
_NO_TOKEN_LEFT = "`custom_logit_processor` has left no token to sample"


class _Row(NamedTuple):
    draw: Draw
    sampling: Sampling
    shaper: Shaper | None


class Drawer:
    def __init__(self, kept: Tensor, drawn: Tensor, sample: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        """`kept` has the logits that steps have kept, and `drawn` gets each slot's token."""
        self._kept, self._drawn, self._sample, self._device = kept, drawn, sample, kept.device
        self._vocab_size, self._largest = kept.shape[1], torch.finfo(kept.dtype).max
        self._bits = upload(np.left_shift(1, np.arange(8)).astype(np.uint8), self._device)
        self._all_allowed = np.packbits(
            np.arange(-(-self._vocab_size // 32) * 32) < self._vocab_size, bitorder="little"
        )
        self._shapers: dict[int, Shaper] = {}  # by slot

    def draw(self, draws: list[Draw]) -> Callable[[], StepResult]:
        """What it returns may be called once the device is done."""
        rows = []
        for draw in draws:
            shaper = self._shaper(draw)
            rows += [_Row(draw, sampling, shaper) for sampling in draw.samplings]
        result = StepResult([])
        blocks = [self._block(rows[at : at + DRAWN_ROWS], at, result) for at in range(0, len(rows), DRAWN_ROWS)]

        def finish() -> StepResult:
            for block in blocks:
                block()
            return result

        return finish

    def _shaper(self, draw: Draw) -> Shaper | None:
        if (history := draw.history) is None:
            return None
        start = history.output_start if history.shaping else 0
        if history.shaping:
            self._shapers[draw.slot] = Shaper(history.shaping, history.tokens[:start], self._vocab_size)
        self._shapers[draw.slot].see(history.tokens[start:])
        return self._shapers[draw.slot]

    def _block(self, rows: list[_Row], offset: int, result: StepResult) -> Callable[[], None]:
        logits = self._kept.index_select(0, self._indices([row.draw.kept for row in rows]))
        wanted = {number: row.draw.wanted for number, row in enumerate(rows) if row.draw.wanted}
        if wanted:
            scored = self._indices(list(wanted))
            scores = Scores(logits.index_select(0, scored), list(wanted.values()))
        self._edit(logits, rows)
        result.errors |= {offset + number: error for number, error in self._process(logits, rows).items()}
        self._mask(logits, rows)
        table = sampling_table([row.sampling for row in rows], np.array([row.draw.position for row in rows], np.int32))
        tokens = self._sample(logits, upload(table, self._device), self._kept)
        # A sibling's token goes on through the host, as it has no slot yet.
        leads = [number for number, row in enumerate(rows) if row.sampling is row.draw.samplings[0]]
        slots, numbers = self._indices([[rows[number].draw.slot for number in leads], leads])
        self._drawn.index_copy_(0, slots, tokens.index_select(0, numbers))
        if wanted:
            scores.take(tokens.index_select(0, scored).clamp_(min=0))
        on_host = download(tokens)

        def finish() -> None:
            result.tokens += on_host.tolist()
            for number in np.flatnonzero(on_host.numpy() == NO_TOKEN).tolist():
                shaper = rows[number].shaper
                is_processed = shaper and shaper.shaping.processor is not None
                result.errors.setdefault(offset + number, _NO_TOKEN_LEFT if is_processed else NON_FINITE)
            for place, (number, each) in enumerate(wanted.items()):
                result.details[offset + number] = Details(output=scores.rows(slice(place, place + 1), each))

        return finish

    def _edit(self, logits: Tensor, rows: list[_Row]) -> None:
        entries = [(number, *row.shaper.entries) for number, row in enumerate(rows) if row.shaper]
        if not any(len(ids) for _, ids, _ in entries):
            return
        places = upload(np.concatenate([ids + number * self._vocab_size for number, ids, _ in entries]), self._device)
        edits = upload(np.concatenate([edits for _, _, edits in entries]), self._device)
        values = logits.take(places) + edits[:, BIAS]
        values = torch.where(values < 0, values * edits[:, REPETITION], values / edits[:, REPETITION])
        values = (values - edits[:, PENALTY]).clamp_(-self._largest, self._largest)
        logits.view(-1).index_copy_(0, places, values.to(logits.dtype))

    def _process(self, logits: Tensor, rows: list[_Row]) -> dict[int, str]:
        errors = {}
        for number, row in enumerate(rows):
            if row.shaper and row.shaper.shaping.processor is not None:
                values = logits[number].float()
                try:
                    row.shaper.process(values)
                except Exception as error:  # whatever the plug-in has done wrong, its sequence fails alone
                    errors[number] = f"`custom_logit_processor` has failed: {repr(error)[:500]}"
                logits[number] = values.clamp_(max=self._largest)
        return errors

    def _mask(self, logits: Tensor, rows: list[_Row]) -> None:
        masks = [self._allowed(row) for row in rows]
        if any(mask is not self._all_allowed for mask in masks):
            banned = (upload(np.stack(masks), self._device)[:, :, None] & self._bits) == 0
            logits.masked_fill_(banned.flatten(1)[:, : self._vocab_size], -torch.inf)

    def _allowed(self, row: _Row) -> np.ndarray:
        """A grammar that allows nothing but a stop id goes before `min_new_tokens`."""
        mask = np.frombuffer(row.draw.mask, np.uint8) if row.draw.mask else self._all_allowed
        if not row.shaper or row.draw.position >= row.shaper.output_start + row.shaper.shaping.min_new_tokens:
            return mask
        without_stops = mask.copy()
        for token in row.sampling.stop_ids:
            if 0 <= token < self._vocab_size:
                without_stops[token // 8] &= 0xFF ^ (1 << token % 8)
        return without_stops if without_stops.any() else mask

    def _indices(self, values: list[int] | list[list[int]]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)
