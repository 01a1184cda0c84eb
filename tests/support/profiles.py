"""A small device profile with round numbers, and a trace for it."""

import random

from kvrelay.bench.datasets import TraceRequest
from kvrelay.bench.profile import DeviceProfile, LinkProfile, StepTimes

TIMES = StepTimes([(1, 0.01), (64, 0.02)], [(16, 0.012), (1024, 0.1)], context=1e-7, prefix=2e-7, pair=1e-8)
PROFILE = DeviceProfile("a test", TIMES, 0.002, 1e-6, LinkProfile(1e9, 0.001, 4), 10_000, 16_384, 8192, 16, 1024, 64)


def chats(count, gap, seed=0):
    """Half of the prompts go on from an earlier one. All start with block 0."""
    rng, made = random.Random(seed), []
    for number in range(count):
        before = rng.choice(made).blocks[:-1][:4] if made and rng.random() < 0.5 else ()
        blocks = (*(before or [0]), *(100 * (number + 1) + more for more in range(rng.randint(1, 3))))
        made.append(TraceRequest(512 * len(blocks) - rng.randrange(500), rng.randint(1, 120), number * gap, blocks))
    return made
