"""What an operator can turn up and down while a rank runs."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.protocol.tuning import Adjust, SlowDown
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import StepResult


class Dials:
    def __init__(self, limits: Limits, injected_delay: float) -> None:
        self.limits = self._first = limits
        self.scheduler: Scheduler | None = None  # the latest, which only the first rank has
        self._delay = self._injected_delay = injected_delay
        self._delayer = ThreadPoolExecutor(1, "delay")

    def slow_down(self, deed: SlowDown) -> None:
        self._delay = self._injected_delay + deed.seconds

    def adjust(self, deed: Adjust) -> None:
        limits = self.limits.adjusted(deed.flags, self._first)
        if self.scheduler and not deed.is_trial:
            self.limits = self.scheduler.limits = limits

    def delayed(self, step: Future[StepResult]) -> Future[StepResult]:
        return self._delayer.submit(_late, step, self._delay) if self._delay else step


def _late(step: Future[StepResult], seconds: float) -> StepResult:
    result = step.result()
    time.sleep(seconds)
    return result
