from contextlib import closing

import pytest

from kvrelay.net.sockets import Link, Listener
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Abort, Probe
from tests.support.cluster import eventually


@pytest.fixture
def listener():
    with closing(Listener("node", "127.0.0.1")) as listener:
        yield listener


def dial(listener, peer="node"):
    return closing(Link("router", peer, f"tcp://127.0.0.1:{listener.port}"))


def test_an_answer_goes_back_on_the_same_connection_and_a_break_is_told(listener):
    assert not listener.send("router", Probe())
    with dial(listener) as link:
        link.send(Probe())
        assert eventually(lambda: list(listener.receive())) == [Received("router", Probe())]
        assert listener.send("router", Abort(1))
        assert eventually(lambda: list(link.receive())) == [Received("node", Abort(1))]
        listener.close()
        assert eventually(lambda: list(link.receive())) == [Disconnected("node")]


def test_malformed_messages_and_those_for_an_earlier_incarnation_are_dropped(listener):
    with dial(listener, peer="earlier") as link:
        link.send(Abort(1))
        for frames in ([b"node"], [b"node", b"\xc1"], [b"node", b"\x92\xa5Abort\x00"], [b"node", b"\x92\xa5Abort\x02"]):
            link.socket.send_multipart(frames)
        assert eventually(lambda: list(listener.receive())) == [Received("router", Abort(2))]
