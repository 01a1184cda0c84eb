"""Seeds for random inputs, so that a test has the same ones alone as after any others."""

import os
from collections import defaultdict
from itertools import count
from random import Random

_draws = defaultdict(count)


def fresh_seed():
    test = os.environ.get("PYTEST_CURRENT_TEST")  # with its phase, so a shared fixture's draws do not shift the test's
    return Random(f"{test} {next(_draws[test])}").getrandbits(64)
