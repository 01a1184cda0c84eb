from math import inf
from unittest.mock import Mock

import pytest

from kvrelay.scheduler.deferred_sampling import DeferredSamplingQueue


@pytest.mark.parametrize(("late", "deadline"), [(0, -inf), (1, 100 + 0.51 * 8), (25, 124 + 0.75 * 8)])
def test_the_more_masks_are_late_the_longer_a_launch_waits_for_them(late, deadline):
    queue = DeferredSamplingQueue(slots=128)
    queue.awaiting_sample = {Mock(lacks_mask=n < late, mask_asked_at=100 + n): None for n in range(50)}
    assert queue.mask_deadline(step_seconds=8, running=100) == pytest.approx(deadline)
