from kvrelay.protocol.messages import Sampling, Update
from kvrelay.router.routing.courses import Course, Failure


def test_a_sequence_goes_on_from_its_last_delivered_token():
    course = Course([1, 2], Sampling(5, seed=9))
    course.deliver(Update(1, [7, 8], 0, None), "first")
    assert course.rest() == ([1, 2, 7, 8], Sampling(3, seed=9))
    assert course.deliver(Update(2, [9], 3, None), "second").cached_tokens == 0  # the later hit is on its own work
    assert course.fingerprint == "first"


def test_a_token_renews_the_budget_of_attempts():
    course = Course([1], Sampling(5))
    assert not course.is_admitted
    course.fail(Failure("d", "p"))
    assert (len(course.failures), course.is_admitted) == (1, True)
    course.deliver(Update(1, [7], 0, None), "first")
    assert (len(course.failures), course.is_admitted) == (0, True)


def test_no_more_tokens_are_believed_than_were_asked_for():
    course = Course([1], Sampling(3), delivered=[7])
    updates = [([], "stop"), ([1], None), ([1, 2], None), ([1, 2], "length"), ([1, 2, 3], "length")]
    assert [course.could_be(Update(1, tokens, 0, finish)) for tokens, finish in updates] == [0, 1, 0, 1, 0]


def test_a_node_that_declined_is_asked_again_after_a_wait_elsewhere():
    course = Course([1], Sampling(1))
    for node, status in (("spent", 503), ("full", 429), ("blocked", 507)):
        course.decline(node, status, waited=0.5)
    assert list(course.declined) == ["spent", "full", "blocked"]
    course.decline("slow", 503, waited=2)
    assert course.declined == {"blocked": 507, "slow": 503}
