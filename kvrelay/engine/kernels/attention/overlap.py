"""Runs a mixed step's prefill attention and decode attention at once, on different SMs.

Decode attention is bound by memory, which well under half of the SMs can saturate. Prefill attention is bound by the
tensor cores. A program of Hopper's prefill kernel fills an SM, so that kernel starts first, on as many SMs as
`PrefillTiler` has given it, and the decode kernels get the others.
"""

from collections.abc import Callable

import torch

MAX_OVERLAP_ROWS = 1536  # a longer step has little decoding to hide, and its tiles are better balanced by the GPU


class AttentionOverlap:
    def __init__(self, device: torch.device) -> None:
        self._stream, self._marker = torch.cuda.Stream(device), torch.empty(1, device=device)

    def run(self, prefill: Callable[[], None], decode: Callable[[], None]) -> None:
        """Both come between the current stream's earlier and later work. `decode` must not allocate."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        prefill()
        with torch.cuda.stream(self._stream):
            self._marker.zero_()  # a launch without PDL, or decoding would start early too, and spread over all SMs
            decode()
        current.wait_stream(self._stream)
