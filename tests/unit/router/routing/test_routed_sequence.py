from kvrelay.protocol.messages import SequenceUpdate
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.router.routing.routed_sequence import FailedPair, RoutedSequence


def test_a_sequence_goes_on_from_its_last_delivered_token():
    routed = RoutedSequence([1, 2], SamplingParams(5, seed=9))
    routed.deliver(SequenceUpdate(1, [7, 8], 0, None), "first")
    assert routed.remaining() == ([1, 2, 7, 8], SamplingParams(3, seed=9))
    assert (
        routed.deliver(SequenceUpdate(2, [9], 3, None), "second").cached_tokens == 0
    )  # the later hit is on its own work
    assert routed.fingerprint == "first"


def test_a_token_renews_the_budget_of_attempts():
    routed = RoutedSequence([1], SamplingParams(5))
    assert not routed.is_admitted
    routed.fail(FailedPair("d", "p"))
    assert (len(routed.failures), routed.is_admitted) == (1, True)
    routed.deliver(SequenceUpdate(1, [7], 0, None), "first")
    assert (len(routed.failures), routed.is_admitted) == (0, True)


def test_no_more_tokens_are_believed_than_were_asked_for():
    routed = RoutedSequence([1], SamplingParams(3), delivered=[7])
    updates = [([], "stop"), ([1], None), ([1, 2], None), ([1, 2], "length"), ([1, 2, 3], "length")]
    assert [routed.is_plausible(SequenceUpdate(1, tokens, 0, finish)) for tokens, finish in updates] == [0, 1, 0, 1, 0]


def test_a_node_that_declined_is_asked_again_after_a_wait_elsewhere():
    routed = RoutedSequence([1], SamplingParams(1))
    for node, status in (("spent", 503), ("full", 429), ("blocked", 507)):
        routed.decline(node, status, waited=0.5)
    assert list(routed.declined) == ["spent", "full", "blocked"]
    routed.decline("slow", 503, waited=2)
    assert routed.declined == {"blocked": 507, "slow": 503}
