"""What an operator has asked for outlasts restarts: of some nodes, and of every part at once."""

import os
import shutil
import signal
from contextlib import ExitStack

import psutil
import pytest
from transformers import AutoModelForCausalLM

from tests.support.adapters import random_adapter
from tests.support.cluster import Client, Component, cluster, eventually, free_port, generate_body
from tests.support.models import change_config, fresh_prompt, greedy, random_model, save
from tests.support.quantized import WIDE, quantized_pair
from tests.support.versions import as_json, push, states

NODE = {"dtype": "float32", "kv_tokens": 1024, "max_sequences": 8, "threads": 1}


def kill_all_children(client, number=signal.SIGKILL):
    """Returns the nodes, once they are all back and have done what they can."""
    children, old = psutil.Process(client.up.process.pid).children(), client.pids
    for each in (signal.SIGSTOP, number, signal.SIGCONT):  # so that none hears of another's end
        for child in children:
            if child.is_running():
                child.send_signal(each)

    def settled():
        nodes = client.nodes() if client.status("/health") == 200 else {}
        is_back = nodes.keys() == old.keys() and all(nodes[name]["pids"] != old[name] for name in old)
        return is_back and not {"starting", "updating"} & {node["state"] for node in nodes.values()} and nodes

    psutil.wait_procs(children, 100)
    nodes = eventually(settled, 200)
    client.note_pids()
    return nodes


def test_the_old_weights_never_answer_after_all_children_of_up_are_killed(versions, tmp_path):
    with cluster(versions.root / "default", prefill=0, disk_cache=tmp_path) as client:
        assert push(client, versions.tensors("one"), weight_version="one")[0] == 200
        versions.assert_serves(client, "one")
        eventually(lambda: [*tmp_path.rglob("*.kvpage")])
        client.post("/pause_generation", {})
        node = kill_all_children(client)["decode-0"]
        assert (node["state"], "lacks the weights of version 'one'" in node["failure"]) == ("out_of_service", True)
        assert client.status("/ready") == 503
        with client.open("/flush_cache", b"") as reply:  # the node has never had the version of those pages
            assert (reply.status, [*tmp_path.rglob("*.kvpage*")]) == (200, [])
        assert push(client, {"model.norm.weight": versions.tensors("two")["model.norm.weight"]})[0] == 400
        assert states(push(client, versions.tensors("two"), weight_version="two")[1])["decode-0"] == ("paused", "two")
        client.post("/continue_generation", {})
        versions.assert_serves(client, "two")


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_weights_on_disk_an_adapter_and_a_release_outlast_all_children(versions, tmp_path, number):
    with cluster(versions.root / "default", prefill=0, max_loras=1) as client:
        random_adapter(versions.models["one"], tmp_path)
        client.post("/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path)})
        versions.load(client, "one")
        client.post("/release_memory_occupation", {})
        assert kill_all_children(client, number)["decode-0"]["state"] == "released"
        client.post("/resume_memory_occupation", {})
        versions.assert_serves(client, "one")
        eventually(lambda: "a" in client.nodes()["decode-0"]["adapters"])


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"quantization": "fp8", "prefill_tp": 2}], ids=["unequal-ranks", "fp8"])
def test_several_nodes_of_both_roles_get_the_weights_from_the_one_that_is_left(versions, more):
    flags = {"decode": 2, "decode_tp": 2, "tp_backend": "gloo", "workers": 2} | more
    with cluster(versions.root / "default", **flags) as client:
        assert push(client, versions.tensors("one"), weight_version="one")[0] == 200
        prompts = [fresh_prompt(40) for _ in range(4)]
        expected, survivor = client.generate_at_once(prompts, 8), client.pids["decode-0"]
        for victims in (["decode-1", "prefill-0"], ["decode-0"]):
            for name in victims:
                os.kill(client.pids[name][0], signal.SIGKILL)
            for name in victims:
                client.await_successor(name)
            assert {node["weights"]["name"] for node in client.nodes().values()} == {"one"}
        assert client.pids["decode-0"] != survivor
        assert client.generate_at_once(prompts, 8) == expected
        assert client.up.output().count("copying the weights of") <= 3


@pytest.mark.long
def test_a_quantized_model_goes_bit_for_bit_to_a_node_with_other_ranks(tmp_path):
    quantized, twin = quantized_pair(save(random_model(**WIDE), tmp_path / "plain"), tmp_path, "awq")
    model, prompt = AutoModelForCausalLM.from_pretrained(twin), fresh_prompt(40)
    with cluster(quantized, decode_tp=2, tp_backend="gloo", local_prefill_below=0) as client:
        assert client.generate_at_once([prompt], 8) == [greedy(model, prompt, 8)]
        model.model.norm.weight.data.neg_()
        assert push(client, {"model.norm.weight": model.model.norm.weight.data}, weight_version="one")[0] == 200
        for name in ("prefill-0", "decode-0"):
            os.kill(client.pids[name][0], signal.SIGKILL)
            client.await_successor(name)
        assert client.up.output().count("copying the weights of") >= 2
        assert client.generate_at_once([prompt], 8) == [greedy(model, prompt, 8)]


class ByHand:
    """Parts that are started one by one, with default flags for the bootstrap server."""

    def __init__(self, stack, port):
        self._stack, self._joining = stack, {"bootstrap": f"127.0.0.1:{port}"}
        self.bootstrap = stack.enter_context(Component("bootstrap", port=port))

    def serve(self, model, name="decode"):
        client = Client(free_port())
        self._stack.enter_context(Component("router", model=model, port=client.port, **self._joining))
        self._stack.enter_context(Component("decode", model=model, node_id=name, **NODE, **self._joining))
        eventually(lambda: client.status("/health") == 200 and state_of(client, name) not in (None, "starting"), 200)
        return client


def state_of(client, name):
    return client.nodes().get(name, {}).get("state")


@pytest.mark.long
def test_an_update_outlasts_a_crash_of_parts_started_by_hand_but_binds_no_other_checkpoint(versions):
    port = free_port()
    with ExitStack() as stack:
        client = ByHand(stack, port).serve(versions.root / "default")
        assert push(client, versions.tensors("one"), weight_version="one")[0] == 200
    with ExitStack() as stack:
        client = ByHand(stack, port).serve(versions.root / "default")
        assert (state_of(client, "decode"), client.call("/generate", generate_body([1], 1))[0]) == (
            "out_of_service",
            503,
        )
    with ExitStack() as stack:
        client = (parts := ByHand(stack, port)).serve(versions.root / "two")
        versions.assert_serves(client, "default", model=versions.models["two"])
        parts.bootstrap.process.terminate()
        assert parts.bootstrap.process.wait(60) == 0
    with ExitStack() as stack:
        versions.assert_serves(ByHand(stack, port).serve(versions.root / "default"), "default")


@pytest.mark.long
def test_two_models_in_one_directory_are_updated_at_once_and_each_keeps_its_weights(versions, tmp_path):
    change_config(shutil.copytree(versions.root / "default", tmp_path / "other"), rms_norm_eps=0.1)
    with ExitStack() as stack:
        parts = ByHand(stack, free_port())
        ours, theirs = parts.serve(versions.root / "default", "ours"), parts.serve(tmp_path / "other", "theirs")
        update = ours.post("/begin_weight_update", {"weight_version": "one"})["update_id"]
        for name, tensor in versions.tensors("one").items():
            ours.post("/update_weights_from_tensor", as_json({name: tensor}, update_id=update))
            theirs.post("/update_weights_from_tensor", as_json({name: 2 * tensor}, weight_version="theirs"))
        assert states(ours.post("/end_weight_update", {"update_id": update})) == {"ours": ("ready", "one")}
        assert states(theirs.post("/update_weight_version", {"new_version": "x"})) == {"theirs": ("ready", "x")}
        for client in (ours, theirs):
            with client.open("/flush_cache", b"") as reply:
                assert "Nodes: 1." in reply.read().decode()
        versions.assert_serves(ours, "one")
        assert theirs.generate([1, 2], 1)["meta_info"]["weight_version"] == "x"
