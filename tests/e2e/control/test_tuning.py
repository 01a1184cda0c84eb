"""Profiles, adjustments and registered methods."""

import gzip
import json
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.support.cluster import Component, cluster, eventually
from tests.support.models import fresh_prompt, greedy
from tests.support.versions import push

PLUG_IN = """
def where(rank, times):
    if times < 0 and rank.number:
        raise ValueError("not on this one")
    return [rank.number * times, len(rank.weights.shapes)]
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def client(versions, root):
    (root / "plug-1.dist-info").mkdir()
    (root / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    (root / "plug-1.dist-info/entry_points.txt").write_text("[kvrelay.methods]\nwhere = plug:where\n")
    (root / "plug.py").write_text(PLUG_IN)
    flags = {"decode_tp": 2, "tp_backend": "gloo", "draft_model": versions.root / "one", "step_tokens": 64}
    flags |= {"draft_fixed": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(root), prepend=":")
        with cluster(
            versions.root / "default", profile_root=root, weights_root=root, cluster_secret="ours", **flags
        ) as client:
            client.post("/set_internal_state", {"server_args": {"draft_batch": 0}})
            yield client


def events_in(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]


def steps_in(path):
    """By process and kind."""
    steps = (each for each in events_in(path) if each.get("cat") == "user_annotation" and " step of " in each["name"])
    return Counter((str(each["pid"]).partition(":")[0], each["name"].split()[0]) for each in steps)


def test_one_trace_has_the_chosen_steps_of_all_nodes_and_ranks(client, root):
    wanted = {"output_dir": "a", "start_step": 1, "num_steps": 3, "merge_profiles": True, "record_shapes": True}
    client.post("/start_profile", wanted)
    assert "already" in client.call("/start_profile", {})[1]["message"]
    client.generate(fresh_prompt(150), 20)
    reply = client.post("/stop_profile", {})
    assert [len(node["files"]) for node in reply["nodes"]] == [2, 1]
    assert Path(merged := reply["merged"]["file"]).parent == root / "a"
    decoding = {(f"decode-0 rank {rank}", "decode"): 3 for rank in range(2)}
    assert steps_in(merged) == decoding | {("prefill-0 rank 0", "prefill"): 2}
    assert any("Input Dims" in each.get("args", {}) for each in events_in(merged))
    assert any(each.get("cat") == "kernel" for each in events_in(merged)) == torch.cuda.is_available()
    assert "not being profiled" in client.call("/stop_profile")[1]["message"]


def test_by_stage_with_memory(client):
    activities = ["CPU", "MEM", "GPU", "CUDA_PROFILER"] if torch.cuda.is_available() else ["CPU", "MEM"]
    client.post("/start_profile", {"profile_by_stage": True, "num_steps": 2, "activities": activities})
    client.post("/encode", {"input_ids": fresh_prompt(20)})  # which a decode node computes itself
    client.generate(fresh_prompt(20), 9)
    files = client.post("/stop_profile", {})["nodes"][0]["files"]
    prefill, decode = (file for file in files if "rank1" in file and file.endswith(".gz"))
    assert [[(kind, n) for (_, kind), n in steps_in(each).items()] for each in (prefill, decode)] == [
        [("prefill", 1)],
        [("decode", 2)],
    ]
    assert any(each["name"] == "[memory]" for each in events_in(decode))
    assert sum(file.endswith("memory.pickle") for file in files) == 4 * torch.cuda.is_available()


def test_flags_change_while_it_runs(client, versions):
    def guesses(**flags):
        assert client.post("/set_internal_state", {"server_args": flags}) == [True, True]
        reply = client.generate(prompt := fresh_prompt(50), 12)
        assert reply["output_ids"] == greedy(versions.models["default"], prompt, 12)
        return reply["meta_info"].get("spec_draft_token_num", 0) / reply["meta_info"].get("spec_verify_ct", 1)

    assert (guesses(draft_batch=4, draft_tokens=1), guesses(draft_batch=0, step_tokens=10)) == (1, 0)
    client.post("/start_profile", {})
    client.generate(fresh_prompt(50), 1)
    assert [*steps_in(client.post("/stop_profile", {})["nodes"][1]["files"][0]).values()] == [5]
    client.post("/set_internal_state", {"server_args": {"step_tokens": 64}})
    assert client.call("/freeze_gc")[0] == 200


def test_a_registered_method_runs_on_every_rank(client):
    reply = client.post("/collective_rpc", {"method": "where", "kwargs": {"times": 5}})
    assert [node["results"] for node in reply["nodes"]] == [[[0, 21], [5, 21]], [[0, 21]]]


def test_updated_weights_and_the_draft_are_saved_and_a_node_starts_from_them(client, versions, root):
    assert push(client, versions.tensors("two"), weight_version="two")[0] == 200
    reply = client.post("/collective_rpc", {"method": "save_sharded_model", "kwargs": {"path": "s", "draft_path": "d"}})
    assert [len(files) for files in reply["nodes"][0]["results"]] == [2, 1]
    joining = {"bootstrap": client.call("/cluster")[1]["bootstrap"]["url"], "cluster_secret": "ours"}
    sizes = {"dtype": "float32", "threads": 1, "local_prefill_below": 0, "kv_tokens": 4096, "max_sequences": 32}
    with Component("decode", model=root / "s", draft_model=root / "d", node_id="late", **joining, **sizes):
        eventually(lambda: client.nodes().get("late", {}).get("state") == "ready", 200)
        eventually(lambda: versions.assert_serves(client, "two") or client.nodes()["late"]["kv_bytes_received"])
    eventually(lambda: "late" not in client.nodes())


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        ("/start_profile", {"output_dir": "../out"}, "--profile-root"),
        ("/start_profile", {"activities": ["RPD"]}, "RPD"),
        ("/set_internal_state", {"server_args": {"pp_max_micro_batch_size": 1}}, "`pp_max_micro_batch_size` cannot"),
        ("/set_internal_state", {"server_args": {"step_tokens": 65}}, "which is 64"),
        ("/release_memory_occupation?tags=weights", {}, "not in the query"),
        ("/slow_down", {"forward_sleep_time": 90}, "forward_sleep_time"),
        ("/collective_rpc", {"method": "os.system"}, "there is no method 'os.system'"),
        ("/collective_rpc", {"method": "where", "kwargs": {"times": -1}}, "on rank 1, not on this one"),
        ("/collective_rpc", {"method": "save_sharded_model", "kwargs": {"path": "/elsewhere"}}, "--weights-root"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, route, body, complaint):
    status, reply = client.call(route, body)
    assert (status, complaint in str(reply)) == (400, True), reply
