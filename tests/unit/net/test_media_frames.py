import pytest
from msgspec.structs import replace

from kvrelay.net.sockets import MAX_MESSAGE_BYTES, attach_media, detach_media
from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Probe, Submit
from kvrelay.protocol.sampling_params import MediaPiece, SamplingParams, SequenceOptions
from tests.support.cluster import eventually
from tests.support.sockets import dial, listen, trust


def submit(*sizes):
    pieces = [MediaPiece(n, 1, bytes(32), False, memoryview(bytes([n]) * size)) for n, size in enumerate(sizes)]
    return Submit(1, [0] * len(sizes), SamplingParams(1), None, options=SequenceOptions(len(sizes), media=pieces))


@pytest.mark.parametrize("secret", [None, "sesame"])
def test_media_arrive_whole_and_in_turn_though_they_are_larger_than_a_message(secret):
    sent, events = submit(10, *[MAX_MESSAGE_BYTES // 2] * 2), []
    with listen(trust(secret)) as listener, dial(listener.port, trust(secret)) as link:
        assert link.send(sent) and link.send(Probe())
        eventually(lambda: events.extend(listener.receive()) or len(events) == 2)
    first, second = (event.message for event in events)
    assert [bytes(piece.data) for piece in first.options.media] == [piece.data.obj for piece in sent.options.media]
    assert (detach_media(first)[0], second) == (detach_media(sent)[0], Probe())


def test_frames_that_do_not_match_their_message_are_left_out():
    message, frames = detach_media(submit(3, 4))
    for each in (message, replace(message, options=None), Probe()):
        attach_media(Received("router", each), frames[:1])
    assert [piece.data for piece in message.options.media] == [b"", b""]
