"""Adapters through the routes of real clusters."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.support.adapters import model_with_adapters
from tests.support.cluster import Client, Component, cluster, eventually, free_port, generate_body
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy

LOAD, UNLOAD = "/load_lora_adapter", "/unload_lora_adapter"


def assert_answers_as(client, name, model, prompt=None):
    prompt = prompt or fresh_prompt(40)
    result = client.post("/generate", generate_body(prompt, 8) | {"lora_path": name})
    assert result["output_ids"] == greedy(model, prompt, 8)
    return result["meta_info"]["cached_tokens"]


def listed(client):
    return [card["id"] for card in client.call("/v1/models")[1]["data"]][1:]


def has_everywhere(client, names):
    return all(node["adapters"].keys() == names for node in client.nodes().values())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return model_with_adapters(tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="module")
def client(world):
    flags = {"lora": world.flags[0], "max_loras": 2, "lora_root": world.folder, "cluster_secret": "ours", "workers": 2}
    with cluster(world.folder, **flags) as client:
        yield client


def test_one_prompt_on_base_adapter_and_base_and_then_on_an_adapter_that_only_a_decode_node_has(client, world):
    prompt = fresh_prompt(40)
    cached = [assert_answers_as(client, name, world.models[name], prompt) for name in ("", "all", "")]
    assert cached == [0, 0, 32]
    client.assert_no_fallback()

    request = generate_body(prompt, 8) | {"lora_path": "some"}
    assert client.call("/generate", request)[0] == 400
    joining = {"bootstrap": client.call("/cluster")[1]["bootstrap"]["url"], "cluster_secret": "ours"}
    sizes = {"dtype": "float32", "threads": 1, "local_prefill_below": 0}
    with Component("decode", model=world.folder, lora=world.flags[1], node_id="own", **joining, **sizes):
        eventually(lambda: all("some" in listed(client) for _ in range(20)))  # on both workers
        assert_answers_as(client, "some", world.models["some"], prompt)
        assert client.nodes()["own"]["prompt_tokens_computed"] == 40
    assert client.call("/generate", request)[0] in (400, 503)
    eventually(lambda: not any("own" in client.nodes() for _ in range(20)))


def test_an_adapter_scores_and_embeds(client, world):
    prompt = fresh_prompt(20)
    with torch.inference_mode():
        computed = world.models["all"](torch.tensor([prompt]), output_hidden_states=True)
    scored = client.post(
        "/v1/completions", {"model": "all", "prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
    )
    expected = computed.logits[0].log_softmax(1)[range(19), prompt[1:]].tolist()
    assert scored["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    state = computed.hidden_states[-1][0, -1]
    [entry] = client.post("/v1/embeddings", {"model": "all", "input": prompt})["data"]
    assert entry["embedding"] == pytest.approx((state / state.norm()).tolist(), abs=1e-4)


def test_loading_and_unloading_act_on_every_node(client, world):
    prompt, before = fresh_prompt(40), client.nodes()["decode-0"]["prompt_tokens_computed"]
    reply = client.post(LOAD, {"lora_name": "new", "lora_path": "some", "pinned": True})
    assert reply["nodes"] == [{"id": name, "success": True, "error_message": ""} for name in sorted(client.pids)]
    assert {name: each["pinned"] for name, each in reply["loaded_adapters"].items()} == {"all": False, "new": True}
    assert_answers_as(client, "new", world.models["some"], prompt)

    for name, path, complaint in [
        ("new", "patterns", "loaded already"),
        ("third", "patterns", "--max-loras is 2"),
        ("third", "..", "--lora-root"),
        ("third", ".", "no adapter_config.json"),
    ]:
        status, reply = client.call(LOAD, {"lora_name": name, "lora_path": path})
        assert (status, reply["success"], complaint in reply["error_message"]) == (400, False, True), reply
    assert has_everywhere(client, {"all", "new"})

    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.post, "/generate", generate_body(prompt, 200) | {"lora_path": "new"})
        eventually(lambda: client.total("sequences") or running.done())
        client.post(UNLOAD, {"lora_name": "new"})
        assert (listed(client), client.call(UNLOAD, {"lora_name": "new"})[0]) == (["all"], 400)
        client.post(LOAD, {"lora_name": "new", "lora_path": "patterns"})
        output = running.result()["output_ids"]
    assert (len(output), output[:20]) == (200, greedy(world.models["some"], prompt, 20))
    assert assert_answers_as(client, "new", world.models["patterns"], prompt) == 0
    assert client.nodes()["decode-0"]["prompt_tokens_computed"] == before
    client.assert_clean()


@pytest.mark.long
def test_vllms_routes_do_the_same_and_answer_in_its_form(client, world):
    def change(path, **body):
        with client.open(f"/v1{path}", body) as reply:
            return reply.status, reply.read().decode()

    client.call(UNLOAD, {"lora_name": "new"})
    for path, complaint in ("..", "--lora-root"), (".", "no adapter_config.json"):
        status, reply = change(LOAD, lora_name="v", lora_path=path)
        assert (status, complaint in json.loads(reply)["error"]["message"]) == (400, True)
    added = change(LOAD, lora_name="v", lora_path="some", load_inplace=True)
    assert added == (200, "Success: LoRA adapter 'v' added successfully.")
    assert_answers_as(client, "v", world.models["some"])
    status, reply = change(LOAD, lora_name="v", lora_path="patterns", load_inplace=True)
    assert (status, json.loads(reply)["error"]["param"]) == (400, "load_inplace")
    assert change(UNLOAD, lora_name="v") == (200, "Success: LoRA adapter 'v' removed successfully.")
    assert (listed(client), change(UNLOAD, lora_name="v")[0]) == (["all"], 404)
    client.post(LOAD, {"lora_name": "new", "lora_path": "patterns"})


def test_of_two_loads_for_the_last_slot_one_leaves_no_trace(client):
    client.call(UNLOAD, {"lora_name": "new"})
    bodies = [{"lora_name": name, "lora_path": name} for name in ("some", "patterns")]
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(partial(client.call, LOAD), bodies))
    [loaded] = [body["lora_name"] for body, (status, _) in zip(bodies, replies, strict=True) if status == 200]
    assert has_everywhere(client, {"all", loaded})
    assert not any(node["failed_adapters"] for node in client.nodes().values())


@pytest.mark.long
def test_loaded_adapters_outlast_restarts_and_role_changes(world, tmp_path):
    for name in ("some", "patterns"):
        shutil.copytree(world.folder / name, tmp_path / name)
    with cluster(world.folder, lora=world.flags[0], decode=2, cluster_secret="ours") as client:
        for name in ("some", "patterns"):
            client.post(LOAD, {"lora_name": name, "lora_path": str(tmp_path / name)})
        client.post(UNLOAD, {"lora_name": "all"})
        shutil.copytree(world.folder / "all", tmp_path / "patterns", dirs_exist_ok=True)

        server = client.call("/cluster")[1]["bootstrap"]["pid"]
        os.kill(server, signal.SIGKILL)
        eventually(lambda: client.call("/cluster")[1]["bootstrap"]["pid"] not in (None, server))
        os.kill(client.pids["decode-0"][0], signal.SIGKILL)
        client.await_successor("decode-0")
        restarted = client.nodes()["decode-0"]
        assert restarted["adapters"].keys() == {"some"}
        assert "has changed" in restarted["failed_adapters"]["patterns"]

        client.post("/cluster/nodes/decode-1/role", {"role": "prefill"})
        assert client.nodes()["decode-1"]["adapters"].keys() == {"some", "patterns"}
        assert_answers_as(client, "some", world.models["some"])
        assert client.call("/generate", generate_body([1], 1) | {"model": "patterns"})[0] == 503

        other = Client(free_port())
        bootstrap = client.call("/cluster")[1]["bootstrap"]["url"]
        with Component("router", model=world.folder, port=other.port, bootstrap=bootstrap, cluster_secret="ours"):
            eventually(lambda: other.status("/ready") == 200)
            other.post(UNLOAD, {"lora_name": "patterns"})
        assert has_everywhere(client, {"some"})


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        {"prefill_tp": 2, "transfer": "nixl"},
        {"decode_tp": 2, "transfer": "mooncake"},
        {"decode": 2, "faults": "move_after=3"},
    ],
    ids=["2-to-1-nixl", "1-to-2-mooncake", "moved"],
)
def test_adapters_are_split_over_ranks_and_kept_in_a_move(world, flags):
    network = private_network() if "transfer" in flags else nullcontext()  # Mooncake listens on every interface
    with network, cluster(world.folder, lora=world.flags[0], **flags) as client:
        for name in ("some", "patterns"):
            client.post(LOAD, {"lora_name": name, "lora_path": str(world.folder / name)})
        prompt = fresh_prompt(40)
        results = client.post("/generate", generate_body([prompt] * 4, 12) | {"lora_path": list(world.models)})
        assert [each["output_ids"] for each in results] == [greedy(each, prompt, 12) for each in world.models.values()]
        assert client.total("kv_bytes_received")
        assert bool(client.call("/cluster")[1]["moves"]) == ("faults" in flags)
