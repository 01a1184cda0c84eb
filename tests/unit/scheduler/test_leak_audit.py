import pytest

from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.scheduler import OwnershipSnapshot, audit
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult
from tests.support.fakes import make_scheduler, reserve

LEAKS = {
    "rows": lambda scheduler, sequence: scheduler.running.remove(sequence),
    "rows have": lambda scheduler, sequence: scheduler.waiting.append(sequence),
    "pins": lambda scheduler, sequence: scheduler.unpin(sequence),
    "allocations": lambda scheduler, sequence: reserve(scheduler.pool, [9], 1),
    "slots": lambda scheduler, sequence: setattr(sequence.allocation, "slot", 0),
    "cached pages": lambda scheduler, sequence: setattr(
        sequence.allocation, "prefix", sequence.allocation.prefix.parent
    ),
    "^pages": lambda scheduler, sequence: setattr(sequence.allocation, "pages", sequence.allocation.pages[:-1]),
}


@pytest.mark.parametrize("what", LEAKS)
def test_a_leak_is_found_while_a_step_is_in_flight(what):
    scheduler, sequence = make_scheduler(), Sequence(1, "", list(range(9)), SamplingParams(5), age=0)
    scheduler.enqueue(sequence)
    scheduler.plan(), scheduler.process_result(StepResult([1])), scheduler.plan()
    audit(scheduler, ownership := OwnershipSnapshot([sequence], [], []))

    LEAKS[what](scheduler, sequence)
    with pytest.raises(LeakError, match=what):
        audit(scheduler, ownership)


def test_a_leak_is_found_when_idle():
    scheduler = make_scheduler()
    reserve(scheduler.pool, [1], 1)
    with pytest.raises(LeakError, match="the pool has 1, the sequences 0"):
        audit(scheduler, OwnershipSnapshot([], [], []))
