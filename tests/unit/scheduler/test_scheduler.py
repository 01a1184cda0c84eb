import random

import pytest

from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult
from tests.support.fakes import VOCAB, FakeDevice, answer, make_scheduler


def add(scheduler, prompt, new_tokens, age=0, **options):
    scheduler.waiting.append(Sequence(age + 1, "", list(prompt), SamplingParams(new_tokens, **options), age))
    return scheduler.waiting[-1]


def shape(plan):
    return [(span.start, len(span.tokens)) for span in plan]


def test_a_long_prompt_is_chunked_and_never_crowds_out_a_stream():
    scheduler = make_scheduler(step_tokens=10)
    add(scheduler, range(25), 5, age=1)
    assert shape(scheduler.plan()) == [(0, 10)]
    scheduler.process_result(StepResult([0]))

    younger = Sequence(9, "", [1, 2, 3], SamplingParams(5), age=2)
    scheduler.reserve(younger)
    scheduler.adopt(younger, StepResult([7]))
    assert shape(scheduler.plan()) == [(3, 1), (10, 9)]


@pytest.mark.parametrize(("shared", "computed"), [(2000, 2100 + 3 * 100), (1000, 4 * 2100)])
def test_a_long_prefix_of_prompts_that_arrive_together_is_computed_once(shared, computed):
    scheduler, device = make_scheduler(pages=4000, step_tokens=5000), FakeDevice(4000)
    prompts = [[1] * shared + [2 + number] * (2100 - shared) for number in range(4)]
    sequences = [add(scheduler, prompt, 2, age=age) for age, prompt in enumerate(prompts)]
    while not all(sequence.finish for sequence in sequences):
        while len(device.steps) < 2 and (plan := scheduler.plan()):
            device.steps.append(plan)
        scheduler.process_result(device.finish_step())
    assert scheduler.counters.prompt_tokens_computed == computed
    assert [sequence.tokens[2100:] for sequence in sequences] == [
        answer(prompt, SamplingParams(2)) for prompt in prompts
    ]


def test_a_token_that_is_still_being_sampled_is_planned_by_reference():
    scheduler = make_scheduler()
    add(scheduler, [1, 2], 1, age=0)
    add(scheduler, [3, 4, 5], 2, age=1)
    scheduler.plan()
    assert [span.tokens for span in scheduler.plan()] == [[~1]]  # the first sequence needs no second step
    assert scheduler.plan() == []


def test_pages_come_back_only_after_the_last_step_that_touches_them():
    scheduler = make_scheduler()
    sequence = add(scheduler, [1, 2], 9, stop_ids=frozenset([7]))
    scheduler.plan(), scheduler.plan()

    assert scheduler.process_result(StepResult([7])) == [sequence]
    assert (sequence.finish, scheduler.pool.counts().held) == ("stop", 1)
    assert scheduler.process_result(StepResult([8])) == []
    assert (sequence.tokens, scheduler.pool.counts().held) == ([1, 2, 7], 0)


def test_under_pressure_the_youngest_is_retracted():
    scheduler = make_scheduler(pages=2)
    oldest, youngest = add(scheduler, [1] * 4, 4, age=0), add(scheduler, [2] * 4, 4, age=1)
    scheduler.plan()
    assert scheduler.plan() == []  # nothing is taken from a step in flight
    scheduler.process_result(StepResult([5, 6]))

    assert shape(scheduler.plan()) == [(4, 1)]
    assert (scheduler.running, scheduler.retracted, youngest.tokens) == ([oldest], [youngest], [2, 2, 2, 2, 6])


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_gets_its_answer_whatever_the_pressure(seed):
    rng = random.Random(seed)
    scheduler = make_scheduler(12, rng.randint(1, 8), rng.randint(1, 30), rng.choice([0, 3, 100]))
    device, prompts = FakeDevice(12), [rng.choices([0, 1], [9, 1], k=rng.randint(1, 24)) for _ in range(20)]
    stop_ids = frozenset([rng.randrange(VOCAB)])
    sequences = [add(scheduler, p, rng.randint(1, 24), age, stop_ids=stop_ids) for age, p in enumerate(prompts)]

    for _ in range(5000):
        scheduler.waiting.extendleft(scheduler.retracted)
        scheduler.retracted.clear()
        if len(device.steps) < 2 and (plan := scheduler.plan()):
            assert sum(len(span.tokens) for span in plan) <= scheduler.limits.step_tokens
            device.steps.append(plan)
        elif device.steps:
            scheduler.process_result(device.finish_step())

    for prompt, sequence in zip(prompts, sequences, strict=True):
        assert sequence.tokens[len(prompt) :] == answer(prompt, sequence.sampling)
    assert scheduler.pool.counts().held == 0
