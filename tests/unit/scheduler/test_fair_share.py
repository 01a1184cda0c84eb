"""What fair sharing costs the step loop."""

import pytest

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.fair_share import FairShare
from kvrelay.scheduler.sequence import Sequence


@pytest.mark.parametrize(("sequences", "requests", "a_second"), [(20, 2, 10), (2500, 1, 10), (2500, 2, 4)])
def test_only_a_long_queue_of_several_requests_is_reordered_less_often(sequences, requests, a_second):
    fair_share = FairShare(PagePool(64, 16, 8), lambda sequence: sequence.max_kv_length, 64)
    waiting = [
        Sequence(at, "router", [1], SamplingParams(8), age=at, request=1 + at % requests) for at in range(sequences)
    ]
    reorders = [fair_share.reorder([], waiting) for tick in range(256) if fair_share.is_due(tick / 256)]
    assert len(reorders) == a_second
