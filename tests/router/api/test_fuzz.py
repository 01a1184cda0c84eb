"""No request gets a 5xx. The fixture checks that no error is logged, and that a node can decode what is accepted."""

import pytest

from tests.router.api.fuzz import fuzz


def test_a_few_thousand_requests(door):
    fuzz(door.port, range(2500))


@pytest.mark.long
@pytest.mark.parametrize("start", range(0, 100_000, 25_000))
def test_many_requests(door, start):
    fuzz(door.port, range(start, start + 25_000))
