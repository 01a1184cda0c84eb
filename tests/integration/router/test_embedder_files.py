"""The embedding routes follow a folder's sentence-transformers files, and a classifier's `pad_token_id`."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from kvrelay.bench.shapes import write_tokenizer
from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.router.tokenizer import Tokenizer
from tests.support.cluster import cluster
from tests.support.config_fields import config_of, save_weights, write_config
from tests.support.embedders import PROMPTED, write_embedder
from tests.support.models import VOCAB
from tests.support.router_harness import RouterHarness

CLASSIFIER = {"architectures": ["LlamaForSequenceClassification"], "pad_token_id": 7}
PADDED = [[1, 2, 3], [7, 1, 7, 2, 7, 7], [7, 7]]


def tokenizer_in(folder, **changes):
    write_config(config_of("llama", changes), folder)
    write_tokenizer(VOCAB, folder)
    return Tokenizer(folder)


def answered(router, path, body, states):
    """What the node was sent, and the reply once it has given those states."""
    router.node.mode, router.node.submits = "hold", []
    with router.sent(path, body) as connection:
        aux_outputs = AuxOutputs(states=np.array(states, np.float32).tobytes())
        router.node.tell(
            SequenceUpdates([SequenceUpdate(router.node.rooms(1)[0], [], 0, "length", aux_outputs=aux_outputs)])
        )
        return router.node.submits[0], json.load(connection.getresponse())


def test_the_default_prompt_and_the_limits_apply(start_router, tmp_path):
    write_embedder(tmp_path, model=PROMPTED | {"truncate_dim": 4}, transformer={"max_seq_length": 12})
    router = start_router(RouterHarness(tokenizer := tokenizer_in(tmp_path)))
    submit, reply = answered(router, "/v1/embeddings", {"input": "a cat"}, [1] * 64)
    assert (tokenizer.decode(submit.prompt), reply["data"][0]["embedding"]) == ("ask: a cat", [0.5] * 4)
    submit, reply = answered(router, "/encode", {"input_ids": [1] * 12, "dimensions": 16}, [1] * 64)
    assert (submit.prompt, reply["embedding"]) == ([1] * 12, [0.25] * 16)
    status, reply = router.call("/encode", {"input_ids": [[1], [1] * 13]})
    assert (status, "`max_seq_length`" in reply["message"]) == (400, True)


def test_a_setting_that_is_not_supported_is_named(start_router, tmp_path):
    router = start_router(RouterHarness(tokenizer_in(write_embedder(tmp_path, transformer={"do_lower_case": True}))))
    status, reply = router.call("/v1/embeddings", {"input": "A"})
    assert (status, "`do_lower_case`" in reply["error"]["message"]) == (400, True)


def test_a_classifier_reads_the_last_token_that_is_not_padding(start_router, tmp_path):
    router = start_router(RouterHarness(tokenizer_in(tmp_path, **CLASSIFIER)))
    for ids, position in zip(PADDED, [2, 3, 0], strict=True):
        rows = [[n, -n] for n in range(position, len(ids))]
        submit, reply = answered(router, "/classify", {"input_ids": ids}, rows)
        assert (submit.options.outputs.states_from, reply["embedding"]) == (position, rows[0])


@pytest.mark.long
def test_a_cluster_classifies_padded_prompts_as_transformers_does(tmp_path):
    tokenizer_in(tmp_path, **CLASSIFIER)
    save_weights(tmp_path)
    model, prompts = AutoModelForSequenceClassification.from_pretrained(tmp_path), [*PADDED, [*range(8, 38)] + [7] * 70]
    expected = [pytest.approx(model(torch.tensor([each])).logits[0].tolist(), abs=1e-3) for each in prompts]
    with cluster(tmp_path, step_tokens=40, prefill=0) as client:
        for _ in range(2):  # the second time, the prompts are in the cache
            assert [each["embedding"] for each in client.post("/classify", {"input_ids": prompts})] == expected
