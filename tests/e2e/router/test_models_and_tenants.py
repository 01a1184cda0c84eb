"""Named models come and go behind a running router of two workers, whose tenants' limits hold for both."""

import json
from contextlib import ExitStack

import pytest

from chaos.live.models import random_model, save
from kvrelay import Engine
from tests.support.bootstrap import Replica
from tests.support.cluster import Client, Component, eventually, free_port, generate_body
from tests.support.models import fresh_prompt, greedy

CALLS = 12  # each on a new connection, and so almost surely on both workers


@pytest.mark.long
def test_named_models_behind_workers(tmp_path, chat_model):
    references = {"a": random_model(seed=1), "org/b": random_model(seed=2, vocab_size=700)}
    folders = {name: save(model, tmp_path / name) for name, model in references.items()}
    tenants = {"all": {"keys": ["sk-all"]}, "slow": {"keys": ["sk-slow"], "models": ["a"], "requests_per_minute": 1}}
    (keys := tmp_path / "keys.yaml").write_text(json.dumps({"tenants": tenants}))
    port, prompt = free_port(), fresh_prompt(20)
    client, slow, admin = (Client(port, admin_key=f"sk-{each}") for each in ("all", "slow", "admin"))

    def start_node(name, **flags):
        flags |= {"model": folders[name], "model_name": name, "bootstrap": bootstrap.url, "threads": 1}
        return stack.enter_context(Component("decode", **flags))

    def everywhere(path, read, expected):
        eventually(lambda: all(read(client.call(path)[1]) == expected for _ in range(CALLS)), 200)

    def listed(*names):
        everywhere("/v1/models", lambda reply: tuple(model["id"] for model in reply["data"]), names)

    def answers_as(name):
        body, expected = generate_body(prompt, 4) | {"model": name}, greedy(references[name], prompt, 4)
        return [client.post("/generate", body)["output_ids"] for _ in range(CALLS)] == [expected] * CALLS

    with ExitStack() as stack:
        bootstrap = stack.enter_context(Replica()).wait()
        flags = {"port": port, "workers": 2, "key_file": keys, "admin_key": "sk-admin", "bootstrap": bootstrap.url}
        router = stack.enter_context(Component("router", model=chat_model, served_model_name="own", **flags))
        first, second = map(start_node, references)
        eventually(lambda: client.status("/ready") == 200, 200)
        listed("a", "org/b")
        assert answers_as("a") and answers_as("org/b")
        assert [slow.call("/generate", generate_body(prompt, 1))[0] for _ in range(CALLS)] == [200] + [429] * (
            CALLS - 1
        )

        admin.post("/pause_generation", {"model": "a"})
        assert {node["model"]: node["state"] for node in admin.nodes().values()} == {"a": "paused", "org/b": "ready"}
        assert answers_as("org/b")
        admin.post("/continue_generation?model=a", {})

        with Engine(url=client.url, api_key="sk-all", admin_key="sk-admin", model_name="org/b") as engine:
            references["org/b"] = random_model(seed=3, vocab_size=700)
            engine.update_weights_from_tensor(references["org/b"].named_parameters())
            assert engine.get_server_info()["served_model_name"] == "org/b"
            assert engine.generate(**generate_body(prompt, 4))["output_ids"] == greedy(references["org/b"], prompt, 4)
        assert answers_as("a") and answers_as("org/b")

        second.process.terminate()
        listed("a")
        assert client.call("/generate", generate_body(prompt, 1) | {"model": "org/b"})[0] == 503

        start_node("a", router_options=json.dumps({"model": str(tmp_path / "later"), "tool_call_parser": "hermes"}))
        eventually(lambda: [node["state"] for node in admin.nodes().values()] == ["ready"] * 2, 200)
        first.process.terminate()
        eventually(lambda: "is not a folder" in admin.call("/cluster")[1].get("pending_models", {}).get("a", ""))
        assert answers_as("a")  # with the files that the router has
        (tmp_path / "later").symlink_to(folders["a"])
        everywhere("/server_info?model=a", lambda reply: reply["tool_call_parser"], "hermes")
        assert answers_as("a")

        router.process.terminate()
        assert (router.process.wait(), "sk-" in router.output(), "Traceback" in router.output()) == (0, False, False)
