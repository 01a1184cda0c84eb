"""New weights for a running cluster, from every source."""

import base64
import copy
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

from kvrelay.protocol.errors import RequestError
from kvrelay.weight_sync.broadcast import BroadcastGroup
from kvrelay.weight_sync.ipc import serve_ipc_buffer
from tests.support.cluster import cluster, eventually, free_port
from tests.support.models import change_config, fresh_prompt, greedy
from tests.support.versions import as_json, push, slowed, states, streaming

QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def running(versions, tmp_path_factory):
    tiers = {"host_cache_tokens": 1024, "disk_cache": tmp_path_factory.mktemp("disk")}
    ranks = {"decode_tp": 2, "tp_backend": "gloo", "workers": 2}
    with cluster(versions.root / "default", weights_root=versions.root, **tiers, **ranks) as client:
        client.disk = tiers["disk_cache"]
        yield client


@pytest.fixture
def client(running, versions):
    versions.load(running, "default")
    yield running
    running.assert_clean()


def everywhere(name):
    return {"decode-0": ("ready", name), "prefill-0": ("ready", name)}


def test_from_disk_no_tier_serves_kv_of_the_old_weights(client, versions):
    prompt = fresh_prompt(70)
    assert [versions.assert_serves(client, "default", prompt) for _ in range(2)] == [0, 64]
    reply = client.post("/update_weights_from_disk", {"model_path": "one", "weight_version": "one"})
    assert (reply["success"], states(reply)) == (True, everywhere("one"))
    assert [versions.assert_serves(client, "one", prompt) for _ in range(2)] == [0, 64]
    eventually(lambda: all(client.call("/get_weight_version")[1] == {"weight_version": "one"} for _ in range(10)))
    assert client.call("/get_model_info")[1]["weight_version"] == "one"


def flush(client):
    with client.open("/flush_cache", b"") as reply:
        return reply.status, reply.read().decode()


def store_pages(client, versions, name):
    before = {*client.disk.rglob("*.kvpage")}
    versions.assert_serves(client, name)
    eventually(lambda: {*client.disk.rglob("*.kvpage")} - before)


@pytest.mark.parametrize("state", ["updating", "paused", pytest.param("released", marks=pytest.mark.long)])
def test_a_flush_removes_the_pages_of_every_version_in_any_state(client, versions, state):
    store_pages(client, versions, "default")
    versions.load(client, "one")
    store_pages(client, versions, "one")
    if state == "updating":
        update = client.post("/begin_weight_update", {})["update_id"]
        assert push(client, {QUERY: versions.tensors("two")[QUERY]}, update_id=update)[0] == 200
        ending = "/end_weight_update", {"update_id": update, "abandon": True}
    else:
        client.post("/pause_generation" if state == "paused" else "/release_memory_occupation", {})
        ending = "/continue_generation" if state == "paused" else "/resume_memory_occupation", {}
    result = flush(client)[0], [*client.disk.rglob("*.kvpage*")]
    client.post(*ending)
    assert result == (200, [])


def test_a_flush_that_cannot_clear_storage_says_so(client):
    folder = client.disk / "kvrelay-pages"
    folder.rename(aside := client.disk / "aside")
    folder.symlink_to(folder)  # it cannot be listed, even by root
    status, text = flush(client)
    folder.unlink()
    aside.rename(folder)
    assert (status, "could not clear their storage: decode-0, prefill-0" in text) == (503, True)
    assert flush(client)[0] == 200


@pytest.mark.parametrize(
    ("name", "rows"), [(QUERY, 50), ("model.layers.0.mlp.down_proj.weight", 2), ("model.norm.weight", 5)]
)
def test_a_weight_is_read_whole_from_the_ranks(client, versions, name, rows):
    values = client.post("/get_weights_by_name", {"name": name, "truncate_size": rows})
    assert torch.equal(torch.tensor(values), versions.tensors("default")[name][:rows])


def test_tensors_may_be_all_or_some(client, versions):
    assert push(client, versions.tensors("two"), weight_version="two")[0] == 200
    versions.assert_serves(client, "two", prompt := fresh_prompt(40))
    mixed = copy.deepcopy(versions.models["two"])
    mixed.load_state_dict(some := {QUERY: 3 * versions.tensors("one")[QUERY]}, strict=False)
    client.post("/update_weights_from_tensor", as_json(some, weight_version="mixed"))
    assert versions.assert_serves(client, "mixed", prompt, mixed) == 0


def test_several_calls_are_one_version_for_which_requests_and_other_commands_wait(client, versions):
    update = client.post("/begin_weight_update", {"weight_version": "one"})["update_id"]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(versions.assert_serves, client, "one")
        queued = threads.submit(client.post, "/get_weights_by_name", {"name": QUERY})
        for name, tensor in versions.tensors("one").items():
            client.post("/update_weights_from_tensor", as_json({name: tensor}, update_id=update))
        assert not waiting.done()
        assert client.call("/freeze_gc", {"timeout": 0.2})[0] == 409
        assert states(client.post("/end_weight_update", {"update_id": update})) == everywhere("one")
        waiting.result()
        assert queued.result() == versions.tensors("one")[QUERY].tolist()
    assert "no update with that" in client.call("/end_weight_update", {"update_id": update})[1]["message"]


@pytest.mark.parametrize("ending", ["abandoned", "a wrong shape", "a NaN", "forgotten"])
def test_an_update_that_is_not_completed_goes_back_to_a_version_that_is_on_no_disk(client, versions, ending):
    assert push(client, versions.tensors("two"), weight_version="two")[0] == 200
    update, tensors = client.post("/begin_weight_update", {})["update_id"], {QUERY: versions.tensors("one")[QUERY]}
    assert push(client, tensors, update_id=update, timeout=2 if ending == "forgotten" else 600)[0] == 200
    if ending == "abandoned":
        client.post("/end_weight_update", {"update_id": update, "abandon": True})
    elif ending != "forgotten":
        bad = torch.full((64, 64), torch.nan) if ending == "a NaN" else torch.zeros(3)
        status, reply = push(client, {QUERY: bad}, update_id=update)
        assert (status, states(reply)) == (400, everywhere("two"))
    versions.assert_serves(client, "two")
    assert client.post("/get_weights_by_name", {"name": QUERY}) == versions.tensors("two")[QUERY].tolist()


@pytest.mark.parametrize(
    "mistake", ["more bytes", *(pytest.param(each, marks=pytest.mark.long) for each in ("fewer bytes", "NaN", "death"))]
)
def test_from_a_trainers_group_until_it_makes_a_mistake(client, versions, mistake):
    port, tensors = free_port(), versions.tensors("one")
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "backend": "gloo"}
    assert "at least 4" in client.call("/init_weights_update_group", place | {"world_size": 3})[1]["message"]
    specs = {
        "names": [*tensors],
        "dtypes": ["float32"] * len(tensors),
        "shapes": [each.shape for each in tensors.values()],
    }
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(client.post, "/init_weights_update_group", place | {"world_size": 4})
        group = BroadcastGroup("127.0.0.1", port, 0, 4, "weight_update_group", "gloo", torch.device("cpu"), 120)
        joining.result()
        for name in ("one", "two"):
            update = threads.submit(client.post, "/update_weights_from_distributed", specs | {"weight_version": name})
            group.send(versions.tensors(name).items())
            update.result()
            versions.assert_serves(client, name)

        # It happens at the sixth tensor, and no node has the version before on a disk.
        sent = [*tensors.items()][: 5 if mistake == "death" else 6]
        specs["dtypes"][5] = {"more bytes": "bfloat16", "fewer bytes": "float64"}.get(mistake, "float32")
        if mistake == "NaN":
            sent[5][1][0] = torch.nan
        update = threads.submit(client.call, "/update_weights_from_distributed", specs | {"weight_version": "one"})
        with suppress(RequestError):
            group.send(sent)
        group.close()
        status, reply = update.result()
    cause = {"more bytes": "more bytes come", "fewer bytes": "shorter", "NaN": "not finite", "death": "by peer"}
    assert (status, cause[mistake] in reply["message"], states(reply)) == (400, True, everywhere("two")), reply
    versions.assert_serves(client, "two")
    client.post("/destroy_weights_update_group", {})


@pytest.mark.long
def test_a_trainer_that_counts_too_many_ranks_is_told_how_many_there_are(client):
    place = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "backend": "gloo"}
    assert client.call("/init_weights_update_group", place | {"world_size": 5, "timeout": 0.5})[0] == 400
    assert "the nodes have 3 ranks, so the group waits for others from rank 4 on" in client.up.output()


@pytest.mark.long
def test_a_trainer_that_never_sends_holds_the_cluster_only_for_the_timeout(client, versions):
    place = {"master_address": "127.0.0.1", "master_port": (port := free_port()), "rank_offset": 1, "world_size": 4}
    with ThreadPoolExecutor() as threads:
        threads.submit(client.post, "/init_weights_update_group", place | {"backend": "gloo", "timeout": 3600})
        group = BroadcastGroup("127.0.0.1", port, 0, 4, "weight_update_group", "gloo", torch.device("cpu"), 60)
    body = {"names": [QUERY], "dtypes": ["float32"], "shapes": [[64, 64]], "timeout": 0.5}
    assert client.call("/update_weights_from_distributed", body)[0] == 400
    versions.assert_serves(client, "default")
    group.close()


def test_a_load_that_outlasts_its_timeout_is_not_taken_back_to_a_version_that_is_gone(client, versions):
    for seconds in (0.003, 0.006, 0.012, 0.025, 0.05):
        assert push(client, versions.tensors("two"), weight_version="two")[0] == 200
        client.call("/update_weights_from_disk", {"model_path": "one", "weight_version": "one", "timeout": seconds})
        eventually(lambda: {node["state"] for node in client.nodes().values()} == {"ready"})


def test_from_shared_memory(client, versions):
    with serve_ipc_buffer(versions.tensors("two").items(), ["decode-0/0", "decode-0/1", "prefill-0/0"]) as handles:
        client.post("/update_weights_from_ipc", {"zmq_handles": handles, "weight_version": "two"})
    versions.assert_serves(client, "two")

    tensors = versions.tensors("one")
    tensors["lm_head.weight"][7, 7] = torch.inf  # in a later fill of the buffer
    with (
        pytest.raises(RequestError, match="failed"),
        serve_ipc_buffer(tensors.items(), ["decode-0/0", "decode-0/1", "prefill-0/0"], buffer_bytes=1) as handles,
    ):
        status, reply = client.call("/update_weights_from_ipc", {"zmq_handles": handles})
    assert (status, "lm_head.weight has a value that is not finite" in reply["message"]) == (400, True)
    versions.assert_serves(client, "two")


def test_bad_updates_change_nothing(client, versions):
    tensors = versions.tensors("one")
    for name in ("lacking", "misshapen", "other", "empty", "nan"):
        shutil.copytree(versions.root / "one", versions.root / name, dirs_exist_ok=True)
    save_file(
        {name: each for name, each in tensors.items() if name != QUERY}, versions.root / "lacking/model.safetensors"
    )
    save_file(tensors | {QUERY: torch.zeros(2, 2)}, versions.root / "misshapen/model.safetensors")
    one_nan = tensors | {QUERY: tensors[QUERY].clone()}
    one_nan[QUERY][-1, 0] = torch.nan  # which only the second rank of the decode node reads
    save_file(one_nan, versions.root / "nan/model.safetensors")
    change_config(versions.root / "other", rms_norm_eps=0.1)
    (versions.root / "empty/model.safetensors").unlink()
    pickled = {"serialized_named_tensors": [base64.b64encode(pickle.dumps(tensors)).decode()]}
    versions.assert_serves(client, "default", prompt := fresh_prompt(40))

    for route, body, complaint in [
        ("disk", {"model_path": "lacking"}, QUERY),
        ("disk", {"model_path": "misshapen"}, "(2, 2)"),
        ("disk", {"model_path": "other"}, "rms_norm_eps"),
        ("disk", {"model_path": "empty"}, "no model.safetensors"),
        ("disk", {"model_path": "./absent"}, "not a folder"),
        ("disk", {"model_path": "../one"}, "--weights-root"),
        ("disk", {"model_path": "one", "flush_cache": False}, "`flush_cache`"),
        ("disk", {"model_path": "nan"}, "not finite"),
        ("tensor", as_json(tensors | {QUERY: torch.full((64, 64), torch.nan)}), "not finite"),
        ("tensor", as_json({QUERY: 1e300 * tensors[QUERY].double()}), "overflows"),
        ("tensor", pickled, "no pickle"),
        ("tensor", as_json(tensors | {"extra.weight": torch.zeros(1)}), "extra.weight"),
        ("tensor", as_json({QUERY: tensors[QUERY].long()}), "int64"),
        ("ipc", {"zmq_handles": {"cpu": "ipc://x"}, "names": [QUERY], "dtypes": ["float32"], "shapes": [[3]]}, "(3,)"),
        ("distributed", {"names": [QUERY], "dtypes": ["float32"], "shapes": [[64, 64]]}, "no group"),
        ("ipc", {"zmq_handles": {"GPU-1": "tcp://example.com:1"}}, "decode-0"),
    ]:
        status, reply = client.call(f"/update_weights_from_{route}", body)
        assert (status, complaint in str(reply)) == (400, True), reply
    assert versions.assert_serves(client, "default", prompt) == 32


@pytest.mark.parametrize("aborts", [False, True])
def test_work_in_flight_finishes_or_is_aborted(client, versions, aborts):
    with slowed(client), streaming(client, prompt := fresh_prompt(20), 60) as running:
        assert versions.load(client, "one", abort_all_requests=aborts)["num_paused_requests"] == 1
        reply = running.result()[1]
    assert (reply["meta_info"]["finish_reason"]["type"], reply["meta_info"]["weight_version"]) == (
        "abort" if aborts else "length",
        "default",
    )
    assert reply["output_ids"] == greedy(versions.models["default"], prompt, 60)[: len(reply["output_ids"])]


def test_a_new_name_keeps_the_weights_and_the_cache(client, versions):
    versions.assert_serves(client, "default", prompt := fresh_prompt(40))
    assert client.post("/update_weight_version", {"new_version": "v7"})["new_version"] == "v7"
    assert versions.assert_serves(client, "v7", prompt, versions.models["default"]) == 32


def test_concurrent_updates_queue(client, versions):
    with ThreadPoolExecutor() as threads:
        names = ["one", "two"] * 3
        replies = threads.map(lambda name: versions.load(client, name), names)
        assert all(reply["success"] for reply in replies)
    [last] = {node["weights"]["name"] for node in client.nodes().values()}
    versions.assert_serves(client, last)


@pytest.mark.long
def test_from_another_cluster(client, versions):
    place = {"master_address": "127.0.0.1", "backend": "gloo", "world_size": 2, "timeout": 60}
    versions.load(client, "two")
    with cluster(versions.root / "one", prefill=0, load_format="dummy") as other, ThreadPoolExecutor() as threads:
        ours = place | {"ports": str(port := free_port()), "group_rank": 0, "group_name": "g"}
        leading = threads.submit(client.post, "/init_weights_send_group_for_remote_instance", ours)
        other.post("/init_weights_update_group", place | {"master_port": port, "rank_offset": 1, "group_name": "g"})
        leading.result()
        sending = threads.submit(client.post, "/send_weights_to_remote_instance", ours)
        other.post("/update_weights_from_distributed", {"group_name": "g", "weight_version": "two"})
        sending.result()
        versions.assert_serves(other, "two")
