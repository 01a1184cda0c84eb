"""Updates while requests keep coming, hand-offs fail and nodes die."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import cluster, eventually, frozen
from tests.support.models import fresh_prompt
from tests.support.versions import as_json, occupied, push, states


@pytest.fixture(scope="module")
def client(versions):
    with cluster(versions.root / "default", decode=2, failure_prob=0.2, faults="write_delay=0.02") as client:
        yield client


def test_no_request_fails_and_each_answer_is_wholly_old_or_wholly_new(client, versions):
    with versions.under_load(client) as await_answers_of:
        await_answers_of("default")
        for name, update in [
            ("one", lambda: versions.load(client, "one", rolling=True)),
            (
                "two",
                lambda: client.post(
                    "/update_weights_from_tensor", as_json(versions.tensors("two"), weight_version="two")
                ),
            ),
            ("default", lambda: versions.load(client, "default")),
        ]:
            assert set(states(update()).values()) == {("ready", name)}
            await_answers_of(name)
        eventually(lambda: client.call("/cluster")[1]["retries"])
    client.assert_clean()


def test_a_node_that_dies_midway_gets_the_new_weights_from_a_peer_while_the_others_serve(client, versions):
    tensors = [*versions.tensors("one").items()]
    with versions.under_load(client) as await_answers_of:
        update = client.post("/begin_weight_update", {"weight_version": "one"})["update_id"]
        client.post("/update_weights_from_tensor", as_json(dict(tensors[:5]), update_id=update))
        os.kill(client.pids["decode-1"][0], signal.SIGKILL)
        client.post("/update_weights_from_tensor", as_json(dict(tensors[5:]), update_id=update))
        client.post("/end_weight_update", {"update_id": update})
        await_answers_of("one")
        client.await_successor("decode-1")
        assert client.nodes()["decode-1"]["weights"]["name"] == "one"
        eventually(lambda: client.nodes()["decode-1"]["tokens_generated"] > 100)
    assert set(states(client.post("/update_weights_from_node", {})).values()) == {("ready", "one")}


def test_a_node_that_misses_a_call_takes_the_version_only_from_a_peer(client, versions):
    versions.load(client, "default")
    tensors, update = [*versions.tensors("two").items()], client.post("/begin_weight_update", {"weight_version": "two"})
    client.post("/update_weights_from_tensor", as_json(dict(tensors[:5]), update_id=update["update_id"]))
    with frozen(client.pids["decode-1"][0]):
        eventually(lambda: "decode-1" not in client.nodes())
        client.post("/update_weights_from_tensor", as_json(dict(tensors[5:]), update_id=update["update_id"]))
        client.post("/end_weight_update", {"update_id": update["update_id"]})
    with versions.under_load(client) as await_answers_of:
        await_answers_of("two")
        eventually(lambda: (client.nodes().get("decode-1", {}).get("weights") or {}).get("name") == "two")
        before = client.nodes()["decode-1"]["tokens_generated"]
        eventually(lambda: client.nodes()["decode-1"]["tokens_generated"] > before + 100)


def test_a_batch_of_embeddings_has_one_version_while_an_update_rolls(client, versions):
    versions.load(client, "default")
    with ThreadPoolExecutor() as threads, occupied(client) as streams:
        update, seen = threads.submit(versions.load, client, "one", rolling=True), set()
        while not update.done():
            held = updating(client)  # by its stream, until the other node has answered a batch
            replies = client.post("/encode", {"input_ids": [fresh_prompt(5) for _ in range(8)]})
            [name] = {reply["meta_info"]["weight_version"] for reply in replies}
            seen.add(name)
            for node in held:
                streams[node].close()
    assert (update.result()["success"], seen) == (True, {"default", "one"})


@pytest.mark.long
def test_after_all_have_restarted_some_tensors_are_no_version(client, versions):
    push(client, versions.tensors("two"), weight_version="two")
    for [pid] in (old := client.pids).values():
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: [node["state"] for node in client.nodes().values()] == ["out_of_service"] * len(old), 200)
    client.note_pids()
    assert push(client, {"model.norm.weight": versions.tensors("two")["model.norm.weight"]})[0] == 400
    assert {
        client.call(route, {"new_version": "x"})[0] for route in ("/update_weight_version", "/update_weights_from_node")
    } == {400}


@pytest.mark.long
def test_a_node_that_restarts_loads_the_version_on_disk_though_the_bootstrap_server_has_restarted_too(client, versions):
    versions.load(client, "two")
    os.kill(client.call("/cluster")[1]["bootstrap"]["pid"], signal.SIGKILL)
    with versions.under_load(client) as await_answers_of:
        os.kill(client.pids["decode-0"][0], signal.SIGKILL)
        client.await_successor("decode-0")
        assert client.nodes()["decode-0"]["weights"]["name"] == "two"
        eventually(lambda: client.nodes()["decode-0"]["tokens_generated"] > 100)
        await_answers_of("two")


@pytest.mark.parametrize("rolling", [True, pytest.param(False, marks=pytest.mark.long)])
def test_files_that_vanish_midway_take_the_update_back(client, versions, tmp_path, rolling):
    versions.load(client, "default")
    shutil.copytree(versions.root / "one", tmp_path / "one")
    body = {"model_path": str(tmp_path / "one"), "weight_version": "one", "rolling": rolling}
    with ThreadPoolExecutor() as threads, occupied(client):
        update = threads.submit(client.call, "/update_weights_from_disk", body)
        eventually(lambda: updating(client))
        (tmp_path / "one/model.safetensors").unlink()
    status, reply = update.result()
    assert (status, "no model.safetensors" in reply["message"]) == (400, True)
    assert set(states(reply).values()) == {("ready", "default")}
    versions.assert_serves(client, "default")
    assert push(client, versions.tensors("two"), weight_version="two")[0] == 200


def updating(client):
    return [name for name, node in client.decodes().items() if node["state"] == "updating"]
