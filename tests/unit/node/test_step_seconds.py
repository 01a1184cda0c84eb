"""The time that the step loop gives the scheduler for each step."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from kvrelay.protocol.sampling_params import SamplingParams
from tests.support.fake_nodes import FakeNodePair


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [([None] * 3, [10, 17, 3]), ([5000, 10, 10], [10, 10, 10])],
    ids=["by the host's clock", "by the device's, but without its idle time"],
)
def test_a_host_that_sees_a_step_end_late(intervals, expected):
    pair = FakeNodePair(local_prefill_below=99)
    node, finish_step, intervals = pair.decode, pair.decode.device.finish_step, iter(intervals)
    node.device.finish_step = lambda: replace(finish_step(), interval=(ms := next(intervals)) and ms / 1000)
    pair.submit(1, [1, 2], SamplingParams(3))
    for _ in range(2):
        pair.step(node, finish=False)
    with patch.object(node.scheduler, "note_step") as noted:
        for pair.now in (0.010, 0.027, 0.030):
            pair.step(node)
    assert [1000 * call.args[1] for call in noted.mock_calls] == pytest.approx(expected)
