import pytest

from kvrelay.bench.profile import StepSample, fit_request_times, fit_step_times
from kvrelay.scheduler.step_cost import StepWork
from tests.support.profiles import TIMES

DECODES = [[(100, 1)], [(100, 1)] * 32, [(100, 1)] * 64, [(4000, 1)] * 32]
PROMPTS = [[(50, 1), (start, rows - 1)] for start in (0, 2048, 8192) for rows in (16, 256, 1024)]


def test_step_times_are_found_again_from_their_samples():
    found = fit_step_times(
        [StepSample(StepWork.of(spans), TIMES.seconds(StepWork.of(spans))) for spans in DECODES + PROMPTS]
    )
    unseen = StepWork.of([(3000, 1)] * 20 + [(5000, 700)])
    assert found.seconds(unseen) == pytest.approx(TIMES.seconds(unseen))
    firsts = [StepSample(StepWork(1, n), TIMES.seconds(StepWork(1, n)) + 0.003 + n * 1e-6) for n in (512, 8192)]
    assert fit_request_times(firsts, found) == pytest.approx((0.003, 1e-6))


def test_noise_never_makes_work_save_time():
    works = [StepWork.of(spans) for spans in DECODES + PROMPTS]
    found = fit_step_times([StepSample(work, 0.01 - 1e-8 * (work.context + work.prefix)) for work in works])
    assert min(found.context, found.prefix, found.pair) == 0
