"""The two roles together: what is sent when, and what becomes of the pages when it goes wrong."""

import random

import pytest

from kvrelay.handoff.sending import WRITE_TIMEOUT
from kvrelay.protocol.events import BOOTSTRAP_TIMEOUT, Disconnected, PeerLeft, Received, WriteMetadata
from kvrelay.protocol.messages import NodeReport, Prefill, RoomClosed, RoomFailed
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.protocol.stats import Counters
from tests.support.fake_nodes import FakeNodePair
from tests.support.fakes import VOCAB, answer, cached

PROMPT = list(range(23))
ANSWER = answer(PROMPT, SamplingParams(3))


@pytest.fixture
def writing():
    """A pair whose one room has all its writes under way."""
    pair = FakeNodePair(step_tokens=10)
    pair.submit(1, PROMPT)
    pair.run(land=False)
    return pair


def test_pages_go_chunk_by_chunk_and_a_partial_one_only_at_the_end(writing):
    # Chunks end at tokens 10, 20 and 23; pages at 4, 8, 12, 16, 20 and 24.
    assert [len(write.source.main) for write in writing.writes] == [2, 3, 1]


def test_nothing_is_decoded_or_cached_before_the_last_write_has_landed(writing):
    for _ in range(3):
        writing.land()
    writing.run(land=False)
    assert [type(write) for write in writing.writes] == [WriteMetadata]
    assert (writing.tokens, cached(writing.decode.scheduler.pool, PROMPT)) == ({}, 0)

    writing.run()
    assert writing.tokens[1] == ANSWER
    assert writing.decode.scheduler.counters.kv_bytes_received == writing.prefill.scheduler.counters.kv_bytes_sent == 6
    writing.assert_clean()


def test_a_cancelled_room_stays_in_quarantine_until_the_writer_has_stopped(writing):
    writing.abort(1)
    for writing.now in (0, 30, 3000):
        writing.run(land=False)
        assert (writing.decode.role.sequences, writing.decode.pages.quarantined) == (0, 6)

    writing.run()
    assert (writing.tokens, writing.decode.pages.cached) == ({}, 0)
    writing.assert_clean()


def test_a_lost_lease_fails_the_room_but_only_an_exit_frees_its_pages(writing):
    writing.decode.inbox.append(PeerLeft("prefill", exited=False))
    writing.step(writing.decode)
    assert (writing.refused[1].status, writing.decode.pages.quarantined) == (502, 6)

    writing.decode.inbox.append(PeerLeft("prefill", exited=True))
    writing.step(writing.decode)
    assert writing.decode.pages.free == 32


def test_a_cancel_is_repeated_if_its_answer_was_lost(writing):
    writing.abort(1)
    writing.step(writing.decode)
    while writing.writes:
        writing.land()
    writing.step(writing.prefill)
    writing.decode.inbox.clear()
    writing.run()
    assert writing.decode.pages.quarantined == 6

    writing.now += 2
    writing.run()
    writing.assert_clean()


def test_one_failed_write_fails_the_room_though_later_ones_land(writing):
    writing.land("the cable is out")
    writing.run()
    assert "the cable is out" in writing.refused[1].reason
    assert (writing.tokens, writing.decode.pages.cached) == ({}, 0)
    writing.assert_clean()


def test_a_room_is_never_closed_after_a_failed_write_that_may_still_land(writing):
    writing.land("timed out", may_still_land=True)
    for writing.now in (0, 30, 3000):
        writing.run()
    assert ("timed out" in writing.refused[1].reason, writing.decode.pages.quarantined) == (True, 6)
    assert (writing.prefill.role.sequences, writing.prefill.pages.held) == (0, 0)


def test_a_stalled_write_is_told_without_freeing_anything(writing):
    writing.now += WRITE_TIMEOUT + 1
    writing.run(land=False)
    assert "no write" in writing.refused[1].reason
    assert writing.decode.pages.quarantined == 6


def test_a_stalled_write_keeps_no_pages_from_others_once_its_peer_has_left(writing):
    assert writing.prefill.pages.held == 6
    writing.prefill.inbox.append(PeerLeft("decode", exited=False))
    writing.run(land=False)
    assert (writing.prefill.pages.held, writing.prefill.role.queued_tokens) == (0, 0)
    assert writing.decode.pages.quarantined == 6


@pytest.mark.parametrize("answers", [True, False])
def test_a_writer_may_be_slow_but_not_silent(answers):
    pair = FakeNodePair()
    pair.submit(1, PROMPT)
    for pair.now in range(100):
        pair.step(pair.decode)
        if answers:
            pair.decode.inbox.append(Received("prefill", NodeReport(False, 1, 23, pair.prefill.pages, Counters())))
    assert ([refusal.status for refusal in pair.refused.values()], pair.decode.pages.quarantined) == (
        ([], 0) if answers else ([502], 6)
    )


def test_success_is_not_believed_without_the_slot(writing):
    writing.decode.inbox.append(Received("prefill", RoomClosed(1, complete=True)))
    writing.run(land=False)
    assert "metadata slot" in writing.refused[1].reason


def test_only_the_writer_can_close_a_room(writing):
    writing.decode.inbox.append(Received("stranger", RoomClosed(1, complete=False)))
    writing.run()
    assert writing.tokens[1] == ANSWER


def test_a_second_job_for_a_live_room_is_refused(writing):
    writing.submit(1, [5, 5, 5])
    writing.prefill.inbox.append(Received("decode", Prefill(1, [5], SamplingParams(1), 0, [9], 0)))
    writing.run()
    assert ("in use" in writing.refused[1].reason, writing.tokens[1]) == (True, ANSWER)


def test_a_router_that_is_gone_has_its_sequences_dropped(writing):
    writing.decode.inbox.append(Disconnected("router"))
    writing.run()
    assert writing.tokens == {}
    writing.assert_clean()


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        ({"pages": [32]}, "outside"),
        ({"slot": 8}, "outside"),
        ({"pages": [1, 2]}, "2 pages"),
        ({"first_page": 1, "pages": []}, "0 pages"),
        ({"tokens": [VOCAB]}, "vocabulary"),
    ],
)
def test_a_bad_job_fails_alone_and_writes_nothing(job, complaint):
    pair = FakeNodePair()
    fields = {"room": 1, "tokens": [1], "sampling": SamplingParams(1), "first_page": 0, "pages": [0], "slot": 0}
    pair.prefill.inbox.append(Received("decode", Prefill(**fields | job)))
    pair.step(pair.prefill)
    _, failed, closed = pair.decode.inbox
    assert isinstance(failed.message, RoomFailed)
    assert (complaint in failed.message.reason, closed.message) == (True, RoomClosed(1, complete=False))
    assert not pair.prefill.device.steps


def test_a_sequence_waits_for_its_prefill_node_to_show_up_in_the_directory():
    pair = FakeNodePair(joined=False)
    pair.submit(1, PROMPT)
    pair.run()
    pair.join()
    pair.run()
    assert (pair.tokens[1], pair.decode.scheduler.counters.prompt_tokens_computed) == (ANSWER, 0)


@pytest.mark.parametrize("options", [{"joined": False}, {"prefill_pages": 4}])
def test_without_a_prefill_node_that_can_do_it_the_decode_node_does(options):
    pair = FakeNodePair(**options)
    pair.submit(1, PROMPT)
    pair.run()
    pair.now += BOOTSTRAP_TIMEOUT
    pair.run()
    counters = pair.decode.scheduler.counters
    assert (pair.tokens[1], counters.prompt_tokens_computed, counters.fallbacks) == (ANSWER, 23, 1)


def test_nobody_waits_for_a_prefill_node_that_has_left():
    pair = FakeNodePair()
    pair.submit(1, PROMPT)
    pair.decode.inbox.append(PeerLeft("prefill", exited=True))
    pair.run()
    assert (pair.tokens[1], pair.decode.scheduler.counters.fallbacks) == (ANSWER, 1)


def test_few_uncached_tokens_are_computed_where_they_are():
    pair = FakeNodePair(local_prefill_below=4)
    for room in (1, 2):
        pair.submit(room, PROMPT)
        pair.run()
    counters = pair.decode.scheduler.counters
    assert pair.tokens == {1: ANSWER, 2: ANSWER}
    assert (pair.finished[2].cached_tokens, counters.prompt_tokens_computed, counters.fallbacks) == (20, 3, 0)


@pytest.mark.parametrize("seed", range(150))
def test_in_any_order_of_events_an_answer_is_right_or_refused_and_nothing_leaks(seed):
    rng = random.Random(seed)
    limits = {"step_tokens": rng.randint(1, 30), "reserved_tokens": rng.choice([0, 8])}
    pair = FakeNodePair(rng.randint(12, 30), rng.randint(6, 20), rng.choice([0, 0, 6]), **limits)
    expected, aborted, faulty = {}, set(), rng.random() < 0.5

    for _ in range(500):
        chance = rng.random()
        if chance < 0.04:
            prompt = rng.choices([0, 1], [9, 1], k=rng.randint(1, 24))
            sampling, room = SamplingParams(rng.randint(1, 24), stop_ids=frozenset([3])), len(expected) + 1
            expected[room] = answer(prompt, sampling)
            pair.submit(room, prompt, sampling)
        elif chance < 0.06 and expected:
            aborted.add(room := max(1, len(expected) - rng.randrange(3)))
            pair.abort(room)
        elif chance < 0.07 and faulty:
            node, peer = rng.sample([pair.decode, pair.prefill], 2)
            node.inbox.append(Disconnected(peer.name))
        elif chance < 0.17 and pair.writes:
            pair.land("injected" if faulty and rng.random() < 0.1 else None)
        else:
            pair.step(rng.choice([pair.decode, pair.prefill]), finish=rng.random() < 0.7)
    pair.run(1500)

    assert faulty or not pair.refused
    assert pair.finished.keys() | pair.refused.keys() | aborted == expected.keys()
    for room, tokens in expected.items():
        assert pair.tokens[room] == (tokens if room in pair.finished else tokens[: len(pair.tokens[room])])
    pair.assert_clean()
