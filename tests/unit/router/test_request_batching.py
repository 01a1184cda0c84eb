import asyncio
from itertools import count

from kvrelay.router import request_batching
from kvrelay.router.request_batching import RequestBatcher, yield_to_batch


def start_times(requests, cancelled=()):
    """The iteration of the event loop in which each request starts, if one arrives in each."""

    async def run():
        batcher, starts, tasks = RequestBatcher(), {}, []

        async def request(number):
            await batcher.wait_for_turn()
            starts[number] = iteration

        for iteration in range(requests + 20):
            if iteration < requests:
                tasks.append(asyncio.create_task(request(iteration)))
            if iteration - 1 in cancelled:
                tasks[iteration - 1].cancel()
            await yield_to_batch()
        return starts

    return asyncio.run(run())


def test_a_steady_flow_starts_in_batches_in_its_order_without_those_that_have_left(monkeypatch):
    monkeypatch.setattr(request_batching, "monotonic", lambda: 0.0)
    starts = start_times(14, cancelled={3})
    assert list(starts) == [number for number in range(14) if number != 3]
    assert starts[0] == 0
    assert len(set(starts.values())) == 4


def test_on_a_slow_event_loop_a_request_waits_for_no_batch(monkeypatch):
    monkeypatch.setattr(request_batching, "monotonic", count().__next__)
    starts = start_times(14)
    assert max(start - number for number, start in starts.items()) <= 2
    assert len(starts) == 14
