"""Windows and recurrent states pass between a node of the last release and one of this, as in a rolling upgrade."""

from contextlib import ExitStack

import pytest

from tests.support.cluster import Client, Component, eventually, free_port
from tests.support.families import GEMMA_FAMILIES, GRANITE_HYBRID, random_gemma, random_hybrid
from tests.support.last_release import check_out
from tests.support.models import fresh_prompt, greedy, save


def states(client):
    return [node["state"] for node in client.nodes().values()]


@pytest.mark.long
@pytest.mark.parametrize("old_role", ["prefill", "decode"])
@pytest.mark.parametrize("kind", ["window", "recurrent"])
def test_answers_equal_transformers(kind, old_role, tmp_path, monkeypatch):
    model = random_gemma(**GEMMA_FAMILIES["gemma3"]) if kind == "window" else random_hybrid(**GRANITE_HYBRID)
    bootstrap, client = Client(free_port()), Client(free_port())
    joining = {"model": save(model, tmp_path / "model"), "bootstrap": bootstrap.url}
    node = {"dtype": "float32", "threads": 1, "local_prefill_below": 0, "kv_checksum": True, **joining}
    with ExitStack() as stack:
        stack.enter_context(Component("bootstrap", port=bootstrap.port))
        stack.enter_context(Component("router", port=client.port, **joining))
        stack.enter_context(Component("decode" if old_role == "prefill" else "prefill", **node))
        with monkeypatch.context() as patch:
            patch.chdir(check_out(tmp_path))  # `python -m` looks there first
            stack.enter_context(Component(old_role, **node))
        eventually(lambda: client.status("/ready") == 200 and states(client) == ["ready"] * 2, seconds=300)
        shared = fresh_prompt(100)
        next_turn = shared + greedy(model, shared, 20) + fresh_prompt(5)  # the decode node has more of it
        for prompt in (shared, shared[:64], shared + fresh_prompt(30), next_turn):
            assert client.generate(prompt, 20)["output_ids"] == greedy(model, prompt, 20)
        client.assert_no_fallback()
