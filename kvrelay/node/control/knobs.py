"""Settings that an operator can change while a rank runs: scheduler limits, and an artificial step delay."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.protocol.commands import AdjustLimits, SlowDown
from kvrelay.scheduler.limits import SchedulerLimits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import StepResult


class RuntimeKnobs:
    def __init__(self, limits: SchedulerLimits, injected_delay: float) -> None:
        self.limits = self._initial_limits = limits
        self.scheduler: Scheduler | None = None  # the current one; only rank 0 has any
        self._delay = self._injected_delay = injected_delay
        self._delayer = ThreadPoolExecutor(1, "delay")

    def slow_down(self, command: SlowDown) -> None:
        self._delay = self._injected_delay + command.seconds

    def adjust(self, command: AdjustLimits) -> None:
        limits = self.limits.adjusted(command.flags, self._initial_limits)
        if self.scheduler and not command.is_trial:
            self.limits = self.scheduler.limits = limits

    def delayed(self, step: Future[StepResult]) -> Future[StepResult]:
        return self._delayer.submit(_result_after_delay, step, self._delay) if self._delay else step


def _result_after_delay(step: Future[StepResult], seconds: float) -> StepResult:
    result = step.result()
    time.sleep(seconds)
    return result
