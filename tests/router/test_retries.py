from kvrelay.protocol.messages import Sampling, Update
from kvrelay.router.retries import Course


def test_a_sequence_goes_on_from_its_last_delivered_token():
    course = Course([1, 2], Sampling(5, seed=9))
    course.deliver(Update(1, [7, 8], 0, None), "first")
    assert course.rest() == ([1, 2, 7, 8], Sampling(3, seed=9))
    assert course.deliver(Update(2, [9], 3, None), "second").cached_tokens == 0  # the later hit is on its own work
    assert course.fingerprint == "first"


def test_the_fourth_attempt_is_the_last():
    course = Course([1], Sampling(1))
    verdicts = [(course.may_retry_without(node), course.is_last_attempt) for node in "abcd"]
    assert verdicts == [(True, False), (True, False), (True, True), (False, False)]
