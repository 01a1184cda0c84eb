"""Embeddings of prompts with media."""

import json

import numpy as np
from msgspec.structs import replace

from kvrelay.protocol.desired_state import NodeStatus, WeightsVersion
from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sampling_params import AuxOutputs
from tests.support.media_files import fresh_image, to_base64


def test_a_batch_that_meets_a_weight_update_is_computed_again_with_its_images(router):
    node, state = router.node, np.ones(router.processor.tokenizer.config.hidden_size, np.float32).tobytes()
    updated = replace(
        router.dispatcher.registry.nodes["d"].report, status=NodeStatus(weights=WeightsVersion("ab", "new"))
    )

    def done(room):
        return SequenceUpdates([SequenceUpdate(room, [], 0, "length", aux_outputs=AuxOutputs(states=state))])

    node.mode = "hold"
    with router.sent(
        "/encode", {"text": ["<image>a", "<image>b"], "image_data": to_base64(fresh_image())}
    ) as connection:
        first, second = node.rooms(2)
        node.tell(done(first), updated, Refused(second, "it has failed", 502))
        node.tell(done(node.rooms(3)[2]))
        again = node.rooms(5)[3:]
        sent = [(submit.prompt, submit.options) for submit in node.submits]
        assert sent[3:] == sent[:2]
        node.tell(*map(done, again))
        results = json.load(connection.getresponse())
    assert [result["meta_info"]["weight_version"] for result in results] == ["new"] * 2
