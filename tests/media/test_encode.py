"""Embeddings of prompts with media."""

import json

import numpy as np
from msgspec.structs import replace

from kvrelay.protocol.extras import Details
from kvrelay.protocol.messages import Refused, Update, Updates
from kvrelay.protocol.standing import Standing
from kvrelay.protocol.wishes import Weights
from tests.media.files import bare, fresh_image


def test_a_batch_that_meets_a_weight_update_is_computed_again_with_its_images(door):
    node, state = door.node, np.ones(door.service.tokenizer.config.hidden_size, np.float32).tobytes()
    updated = replace(door.dispatcher.roster.nodes["d"].report, standing=Standing(weights=Weights("ab", "new")))

    def done(room):
        return Updates([Update(room, [], 0, "length", details=Details(states=state))])

    node.mode = "hold"
    with door.sent("/encode", {"text": ["<image>a", "<image>b"], "image_data": bare(fresh_image())}) as connection:
        first, second = node.rooms(2)
        node.tell(done(first), updated, Refused(second, "it has failed", 502))
        node.tell(done(node.rooms(3)[2]))
        again = node.rooms(5)[3:]
        sent = [(submit.prompt, submit.extras) for submit in node.submits]
        assert sent[3:] == sent[:2]
        node.tell(*map(done, again))
        results = json.load(connection.getresponse())
    assert [result["meta_info"]["weight_version"] for result in results] == ["new"] * 2
