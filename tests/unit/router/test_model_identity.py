"""A router gives work only to the nodes of its own model."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvrelay.checkpoint.saved_model import identify_model
from kvrelay.protocol.desired_state import NodeStatus, WeightsVersion
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import NodeReport
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.routing.pairing import Pairing
from kvrelay.router.routing.roster import ExpectedModel, NodeRegistry
from kvrelay.router.routing.routed_sequence import RoutedSequence
from tests.support.fakes import record

CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}


@pytest.fixture
def model(tmp_path_factory):
    def with_fields(**changes):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(CONFIG | changes))
        return identify_model(folder)

    return with_fields


def pairing_of(served, **nodes):
    """Each node has weights of its own."""
    registry = NodeRegistry(
        SimpleNamespace(dial=id, hang_up=id, send=lambda *_: None), served=ExpectedModel(served, "t")
    )
    registry.follow(nodes)
    for name, node in registry.nodes.items():
        status = NodeStatus(weights=WeightsVersion(name))
        registry.note(node, NodeReport(False, 0, 0, PageCounts(99, 99, 0, 0, 0), Counters(), status=status))
    return Pairing(registry, "t"), registry


def decode_node(name, model, **fingerprint):
    return replace(record(name, "decode", **fingerprint), model=model)


def picked(pairing):
    return {pairing.pair(RoutedSequence([1], SamplingParams(1))).decode.record.id for _ in range(8)}


@pytest.mark.parametrize("change", [{"model_type": "qwen3"}, {"num_hidden_layers": 3}, {"rope_theta": 5e5}], ids=str)
def test_a_node_of_another_model_gets_no_work(model, change, caplog):
    pairing, registry = pairing_of(
        model(), other=decode_node("other", model(**change)), own=decode_node("own", model())
    )
    assert picked(pairing) == {"own"}
    assert ([node.name for node in registry.answering], registry.weights.digest) == (["own"], "own")
    assert "'other' gets no work, as the router's model is llama" in caplog.text


def test_with_only_nodes_of_another_model_the_cause_is_named(model):
    for node, cause in [
        (decode_node("d", model(model_type="qwen3")), "'d' serves another model.* the node's is qwen3"),
        (decode_node("d", model(), tokenizer="u"), "tokenizer is t but the node's is u"),
    ]:
        with pytest.raises(RequestError, match=cause) as refusal:
            picked(pairing_of(model(), d=node)[0])
        assert refusal.value.status == 503


def test_new_weights_serve_beside_the_old_though_their_config_was_saved_anew(model):
    saved_anew = model(transformers_version="9.0", dtype="bfloat16", hidden_act="silu", max_position_embeddings=256)
    pairing, _ = pairing_of(model(), old=decode_node("old", model()), new=decode_node("new", saved_anew))
    assert picked(pairing) == {"old", "new"}


def test_nodes_of_other_releases_serve_during_an_upgrade(model):
    nodes = {"older": None, "newer": replace(model(), computation="read otherwise")}
    pairing, _ = pairing_of(model(), **{name: decode_node(name, each) for name, each in nodes.items()})
    assert picked(pairing) == {"older", "newer"}
