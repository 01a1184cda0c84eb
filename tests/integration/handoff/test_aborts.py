from kvrelay.protocol.events import Received, Send
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.messages import AbortByRid, Probe
from tests.support.fake_nodes import FakeNodePair


def test_an_abort_is_passed_on_to_every_live_router_even_without_a_sequence():
    role = FakeNodePair().decode.role
    for router, now in [("gone", 0), ("reading", SILENCE_SECONDS), ("aborting", SILENCE_SECONDS)]:
        role.handle(Received(router, Probe()), now)
    role.handle(Received("aborting", AbortByRid("r")), SILENCE_SECONDS)
    assert role.outbox == [Send("reading", AbortByRid("r"))]
