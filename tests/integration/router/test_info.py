import json

import numpy as np
import openai
import pytest

from kvrelay import __version__
from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.router.http import monitoring
from kvrelay.router.routing.load_shedding import LoadShedder
from tests.support.router_harness import scrape


def test_the_model_has_the_length_that_nodes_can_hold(start_router):
    router = start_router(max_tokens=300)
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
        [listed] = client.models.list().data
        assert (listed.max_model_len, client.models.retrieve("tiny")) == (300, listed)
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("some/other")
    assert router.post("/tokenize", {"prompt": "a"})["max_model_len"] == 300


def test_the_version_is_given_as_in_vllm(router):
    assert router.call("/version") == (200, {"version": __version__})


def test_models_and_embeddings_fit_the_openai_clients_types(router):
    """The client itself would let a missing or mistyped field pass."""
    [card] = router.call("/v1/models")[1]["data"]
    assert openai.types.Model.model_validate(card, strict=True).id == "tiny"
    router.node.mode, state = "hold", np.ones(router.processor.tokenizer.config.hidden_size, np.float32).tobytes()
    with router.sent(
        "/v1/embeddings", {"input": [[1, 2]], "model": "tiny", "dimensions": 4, "user": "a"}
    ) as connection:
        router.node.tell(
            SequenceUpdates(
                [SequenceUpdate(*router.node.rooms(1), [], 0, "length", aux_outputs=AuxOutputs(states=state))]
            )
        )
        reply = openai.types.CreateEmbeddingResponse.model_validate_json(connection.getresponse().read(), strict=True)
    assert (reply.model, reply.data[0].embedding, reply.usage.total_tokens) == ("tiny", [0.5] * 4, 2)


@pytest.mark.parametrize("name", ["model_info", "server_info"])
def test_info_has_both_names_and_no_secret(start_router, name):
    router = start_router(api_key="secret-a", admin_key="secret-b", chat_template="/secret/path")
    router.headers = {"Authorization": "Bearer secret-a"}
    status, info = router.call(f"/{name}")
    assert (status, info) == router.call(f"/get_{name}")
    assert (info["model_path"], info["is_generation"], "secret" in json.dumps(info)) == ("tiny", True, False)


def test_loads_are_chosen_by_rank(router):
    assert router.call("/v1/loads?dp_rank=0")[1]["loads"] == router.call("/get_load")[1] != []
    assert [router.call(f"/v1/loads?{query}")[0] for query in ("dp_rank=1", "dp_rank=x", "format=xml")] == [400] * 3


def test_the_probe_computes_a_token_and_is_no_clients_request(router):
    assert router.status("/health_generate") == 200
    assert [submit.sampling.max_new_tokens for submit in router.node.submits] == [1]
    router.post("/tokenize", {"prompt": "a"})
    series = scrape(router, "?nodes=0")
    assert series["num_requests_total{200}"] == series["time_to_first_token_seconds_count"] == 0


def test_the_probe_passes_while_clients_are_shed(router, monkeypatch):
    shedder = LoadShedder(target_ttft=1)
    monkeypatch.setattr(shedder, "would_be_late", lambda *_: True)
    monkeypatch.setattr(router.dispatcher.pairing, "shedder", shedder)
    assert (router.call("/generate", {"text": "a"})[0], router.status("/health_generate")) == (429, 200)


@pytest.mark.parametrize("mode", ["hold", "full"])
def test_the_probe_fails_if_no_token_comes(router, monkeypatch, mode):
    monkeypatch.setattr(monitoring, "HEALTH_GENERATE_SECONDS", 0.05)
    router.node.mode = mode
    assert router.status("/health_generate") == 503
