"""The GPU's executor never blocks the step loop."""

import threading
from unittest.mock import patch

import pytest

from kvrelay.scheduler.step import StepResult
from tests.support.engine import executor_for, load
from tests.support.fake_cuda import without_streams
from tests.support.models import random_model, save


@pytest.fixture
def executor(tmp_path):
    with without_streams():
        yield executor_for(*load(save(random_model(), tmp_path), dtype="float32", kv_tokens=64, step_tokens=16))


def test_a_launch_that_blocks_does_not_block_the_caller_and_keeps_its_place(executor):
    queue_has_room, order = threading.Event(), []

    def blocked():
        assert queue_has_room.wait(60)
        return lambda: order.append("first")

    steps = executor.run_between_steps(blocked), executor.run_between_steps(lambda: lambda: order.append("second"))
    assert not any(step.done() for step in steps)
    queue_has_room.set()
    assert ([step.result(60) for step in steps], order) == ([None, None], ["first", "second"])


def test_the_caller_does_not_wait_for_a_launch_once_the_step_before_has_ended(executor):
    launch_began, launch_may_end = threading.Event(), threading.Event()

    def slow_launch():
        launch_began.set()
        assert launch_may_end.wait(30)
        return lambda: None

    with patch("kvrelay.engine.executor._LAUNCH_SECONDS", 60):
        first = executor.run_between_steps(lambda: lambda: launch_began.wait(60))
        second = executor.run_between_steps(slow_launch)
    assert first.done() and not second.done()
    launch_may_end.set()
    assert second.result(60) is None


def test_a_step_is_timed_from_the_end_of_the_one_before(executor):
    with (
        patch.object(executor._runner, "run_step", return_value=lambda: StepResult([])),
        patch("torch.cuda.Event.elapsed_time", autospec=True, return_value=12.0) as elapsed_time,
    ):
        assert [executor.launch([]).result(60).interval for _ in range(2)] == [0.012, 0.012]
    (_, first_end), (second_start, second_end) = (call.args for call in elapsed_time.mock_calls)
    assert first_end is second_start is not second_end


def test_an_error_in_a_launch_or_after_it_is_the_steps_result(executor):
    for launch in (lambda: 1 / 0, lambda: lambda: 1 / 0):
        assert isinstance(executor.run_between_steps(launch).exception(60), ZeroDivisionError)


def test_a_decode_step_does_not_overtake_one_that_is_still_being_launched(executor):
    prefill_may_end, decode_may_end, order = threading.Event(), threading.Event(), []

    def launch(name, event=None):
        assert not event or event.wait(60)
        order.append(name)
        return lambda: None

    prefill = executor._start(lambda: launch("prefill", prefill_may_end), may_block=True)
    executor._start(lambda: launch("first decode", decode_may_end), may_block=False)
    prefill_may_end.set()
    prefill.result(60)
    last = executor._start(lambda: launch("second decode"), may_block=False)
    decode_may_end.set()
    last.result(60)
    assert order == ["prefill", "first decode", "second decode"]
