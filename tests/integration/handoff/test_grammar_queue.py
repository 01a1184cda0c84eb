"""The count of sequences that wait for their grammar."""

from kvrelay.protocol.events import MaskReady, Received
from kvrelay.protocol.messages import Submit
from kvrelay.protocol.sampling_params import Grammar, SamplingParams, SequenceOptions
from tests.support.fake_nodes import FakeNodePair


def test_a_sequence_is_in_the_grammar_queue_until_its_first_mask():
    pair = FakeNodePair()
    pair.submit(1, [1, 2, 3])
    for room in (2, 3):
        options = SequenceOptions(3, grammar=Grammar("start: /a+/", "regex"))
        pair.decode.inbox.append(Received("router", Submit(room, [1, 2, 3], SamplingParams(4), None, options=options)))
    pair.step(pair.decode)
    assert pair.decode.role.queues().grammar == 2

    order = pair.decode.mask_orders[0]
    pair.decode.inbox.append(MaskReady(order.room, order.grammar_handle, b"\xff" * 64))
    pair.step(pair.decode)
    assert pair.decode.role.queues().grammar == 1
