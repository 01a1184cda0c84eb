from functools import partial

import pytest

from kvrelay.bench.profile import LinkProfile
from kvrelay.sim.cluster import VirtualClock
from kvrelay.sim.links import TimedLinks


@pytest.mark.parametrize(
    ("writes", "landed"),
    [
        (["ab 100", "cd 100"], [1, 1]),
        (["ab 100", "ba 100"], [1, 1]),  # a link is full duplex
        (["ab 100", "ab 50"], [1, 1.5]),  # one route's writes follow each other
        (["ac 100", "bc 100"], [2, 2]),  # the receiver's link is shared
        (["ab 100", "ac 300"], [2, 4]),  # and the sender's, until one write ends
    ],
)
def test_writes_share_the_links_that_they_have_in_common(writes, landed):
    clock, times = VirtualClock(), {}
    links = TimedLinks(clock, LinkProfile(bytes_per_second=100, write_seconds=0.25, bands=4))
    for number, write in enumerate(writes):
        route, size = write.split()
        links.write(tuple(route), int(size), partial(lambda number: times.update({number: clock.now - 0.25}), number))
    clock.run(10)
    assert [times[number] for number in range(len(writes))] == pytest.approx(landed)
