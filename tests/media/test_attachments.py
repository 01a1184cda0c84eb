import pytest
from msgspec.structs import replace

from kvrelay.net.attachments import attach, detached
from kvrelay.net.sockets import MAX_MESSAGE_BYTES
from kvrelay.protocol.events import Received
from kvrelay.protocol.extras import Extras
from kvrelay.protocol.media import Piece
from kvrelay.protocol.messages import Probe, Sampling, Submit
from tests.net.test_sockets import dial, listen, trust
from tests.support.cluster import eventually


def submit(*sizes):
    pieces = [Piece(n, 1, bytes(32), False, memoryview(bytes([n]) * size)) for n, size in enumerate(sizes)]
    return Submit(1, [0] * len(sizes), Sampling(1), None, extras=Extras(len(sizes), media=pieces))


@pytest.mark.parametrize("secret", [None, "sesame"])
def test_media_arrive_whole_and_in_turn_though_they_are_larger_than_a_message(secret):
    sent, events = submit(10, *[MAX_MESSAGE_BYTES // 2] * 2), []
    with listen(trust(secret)) as listener, dial(listener.port, trust(secret)) as link:
        assert link.send(sent) and link.send(Probe())
        eventually(lambda: events.extend(listener.receive()) or len(events) == 2)
    first, second = (event.message for event in events)
    assert [bytes(piece.data) for piece in first.extras.media] == [piece.data.obj for piece in sent.extras.media]
    assert (detached(first)[0], second) == (detached(sent)[0], Probe())


def test_frames_that_do_not_match_their_message_are_left_out():
    message, frames = detached(submit(3, 4))
    for each in (message, replace(message, extras=None), Probe()):
        attach(Received("router", each), frames[:1])
    assert [piece.data for piece in message.extras.media] == [b"", b""]
