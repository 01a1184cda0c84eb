from kvrelay.node.peers import EXIT_CHECK_SECONDS, FORGET_SECONDS, PeerTracker
from kvrelay.protocol.events import PeerForgotten, PeerJoined, PeerLeft
from tests.support.fakes import record

PREFILL = record("p", "prefill")


def watch():
    exited, events = set(), []
    return PeerTracker(record("d", "decode"), exited.__contains__, events.append), exited, events


def test_only_the_other_role_with_our_fingerprint_joins(caplog):
    peers, _, events = watch()
    for _ in range(2):
        peers.update({"p": PREFILL, "d2": record("d2", "decode"), "odd": record("odd", "prefill", page_size=8)})
    assert events == [PeerJoined(PREFILL)]
    assert caplog.messages == ["will not pair with 'odd': page_size is 4 and 8"]


def test_a_peer_may_lose_its_lease_and_come_back():
    peers, _, events = watch()
    for nodes in ({"p": PREFILL}, {}, {"p": PREFILL}):
        peers.update(nodes)
        peers.check_exits()
    assert events == [PeerJoined(PREFILL), PeerLeft("p", exited=False), PeerJoined(PREFILL)]


def test_an_exit_is_told_once_and_does_not_wait_for_the_lease():
    peers, exited, events = watch()
    peers.update({"p": PREFILL})
    exited.add(b"p")
    for nodes in ({"p": PREFILL}, {}):
        peers.check_exits()
        peers.update(nodes)
    assert events == [PeerJoined(PREFILL), PeerLeft("p", exited=True), PeerForgotten("p")]


def test_a_peer_that_vanishes_without_proof_is_forgotten_in_the_end():
    peers, _, events = watch()
    peers.update({"p": PREFILL})
    peers.update({})
    for _ in range(int(FORGET_SECONDS / EXIT_CHECK_SECONDS)):
        assert events[-1] == PeerLeft("p", exited=False)
        peers.check_exits()
    assert events[2:] == [PeerForgotten("p")]
