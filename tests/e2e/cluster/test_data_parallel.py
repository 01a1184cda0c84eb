"""Nodes with data-parallel attention and expert parallelism."""

import os
import re
import signal
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from threading import Event

import psutil
import pytest
import torch
from safetensors.torch import save as to_bytes
from transformers import AutoModelForCausalLM

from kvrelay.net.ports import bind
from kvrelay.protocol.addresses import url
from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS
from kvrelay.settings import ClusterSettings
from kvrelay.weight_sync.broadcast import BroadcastGroup
from tests.support import families
from tests.support.cluster import (
    Client,
    Component,
    assert_fails_with_one_line,
    cluster,
    eventually,
    free_port,
    frozen,
    have_ended,
    run_command,
)
from tests.support.deepseek_v4 import random_deepseek_v4
from tests.support.draft_heads import MTP
from tests.support.families import DEEPSEEK_MODELS, MOE_FAMILIES, random_deepseek, random_gpt_oss
from tests.support.hosts import hosts
from tests.support.models import blurred, fresh_prompt, greedy, random_model, save
from tests.support.quantized import quantized_pair

FAMILIES = {
    "qwen3": partial(random_model, **MOE_FAMILIES["qwen3"]),
    "deepseek": partial(random_deepseek, **DEEPSEEK_MODELS["v3"]),
    "gpt-oss": random_gpt_oss,
}
LAYOUTS = {
    "tp2-to-dp4": {"prefill_tp": 2, "decode_dp": 4},
    "pp2-to-dp2": {"prefill_pp": 2, "decode_dp": 2},
    "dp2-tp2-to-tp1": {"prefill_dp": 2, "prefill_tp": 2},
}
REBALANCING = {"tp_backend": "gloo", "spare_experts": 2, "rebalance_steps": 3, "two_batch_tokens": 4}
FAULTS = {"failure_prob": 0.25, "faults": "write_delay=0.01", "fault_seed": 1, "kv_checksum": True}
CPU = torch.device("cpu")
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


def assert_answers(client, model, lengths=(1, 17, 40, 100), new_tokens=12):
    prompts = [fresh_prompt(length) for length in lengths]
    assert client.generate_at_once(prompts, new_tokens) == [greedy(model, prompt, new_tokens) for prompt in prompts]


def upload(client, model):
    tensors = b64encode(to_bytes({name: each.contiguous() for name, each in model.state_dict().items()})).decode()
    assert client.post("/update_weights_from_tensor", {"serialized_named_tensors": [tensors]})["success"]


def broadcast(client, model, ranks, **options):
    """As a trainer does, which leads a group with all of the cluster's ranks."""
    state, listener = model.state_dict(), bind("127.0.0.1", 0)
    address, port = listener.getsockname()
    joining = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": 1 + ranks}
    outline = {"names": [*state], "dtypes": ["float32"] * len(state), "shapes": [x.shape for x in state.values()]}
    named = {"group_name": "trainer"}
    with ThreadPoolExecutor(1) as thread:
        joined = thread.submit(client.post, "/init_weights_update_group", joining | named | {"backend": "gloo"})
        with closing(BroadcastGroup(address, port, 0, 1 + ranks, "trainer", "gloo", CPU, 60, listener)) as group:
            joined.result()
            updated = thread.submit(client.post, "/update_weights_from_distributed", outline | named | options)
            group.send(state.items())
            assert updated.result()["success"]


def moves(client):
    return len(re.findall(r"moved \d+ experts", client.up.output()))


def assert_equals_transformers(family, layout, folder, **flags):
    model = FAMILIES[family]()
    with cluster(save(model, folder), step_tokens=1200, **LAYOUTS[layout] | REBALANCING | FAULTS | flags) as client:
        assert_answers(client, model, [30], 30)  # the other replicas are idle
        assert_answers(client, model, [1, 16, 17, 40, 100, 1150, 700, 9], 20)  # halves of over 512 use the all-to-all
        assert_answers(client, model, range(20, 32), 3)
        assert moves(client)
        assert client.total("failed_handoffs") and client.total("kv_bytes_received")
        work = "tokens_generated" if "decode_dp" in LAYOUTS[layout] else "prompt_tokens_computed"
        assert all(node[work] for name, node in client.nodes().items() if ".dp" in name)
        client.assert_clean()
        client.up.process.terminate()
        assert client.up.process.wait(60) == 0
        assert not any(word in client.up.output() for word in ("Traceback", "has gone"))


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_answers_equal_transformers_with_idle_replicas_rebalances_and_faults(family, layout, tmp_path):
    assert_equals_transformers(family, layout, tmp_path, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek", "dp2-tp2-to-tp1"),
        pytest.param("qwen3", "tp2-to-dp4", marks=pytest.mark.long),
        pytest.param("gpt-oss", "pp2-to-dp2", marks=pytest.mark.long),
    ],
)
def test_the_same_on_one_gpu(family, layout, tmp_path):
    """NCCL refuses two ranks on one card, so these use gloo, and no CUDA graphs."""
    assert_equals_transformers(family, layout, tmp_path, device="cuda:0", memory=3, host_cache_tokens=0)


OTHER_FAMILIES = {
    "granite": partial(random_model, **MOE_FAMILIES["granite"]),
    "qwen3.5": partial(families.random_hybrid, **families.QWEN3_5_MOE),
    "nemotron-3": partial(families.random_hybrid, **families.NEMOTRON_3_LATENT),
    "gemma4": partial(families.random_gemma4, **families.GEMMA4_MODELS["26b"]),
    "deepseek-v4": random_deepseek_v4,
}


@pytest.mark.long
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_every_other_kind_of_moe_layer_equals_transformers(family, tmp_path):
    model = OTHER_FAMILIES[family]()
    with cluster(save(model, tmp_path), prefill=0, decode_dp=2, decode_tp=2, **REBALANCING) as client:
        assert_answers(client, model, [30])
        assert_answers(client, model)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    model = FAMILIES["deepseek"]()
    return model, save(model, tmp_path_factory.mktemp("deepseek") / "first")


@pytest.fixture(scope="module")
def two_replicas(deepseek):
    _, folder = deepseek
    with cluster(folder, prefill=0, decode_dp=2, step_tokens=1200, weights_root=folder.parent, **REBALANCING) as client:
        yield client


def test_replicas_share_the_requests_and_move_experts_in_mid_stream(two_replicas, deepseek):
    client, (model, _) = two_replicas, deepseek
    client.open(EXPERT_RECORD_PATHS["start"], b"").close()
    assert_answers(client, model, [30], 30)
    assert_answers(client, model, [1, 17, 100, 1100])
    assert moves(client)
    assert sorted(client.nodes()) == ["decode-0.dp0", "decode-0.dp1"]
    assert all(node["tokens_generated"] for node in client.nodes().values())
    counted = [sum(node["layers"][0]["tokens"]) for node in client.call(EXPERT_RECORD_PATHS["dump"])[1]["nodes"]]
    assert all(counted) and sum(counted) % model.config.num_experts_per_tok == 0
    client.assert_clean()


def test_a_prompt_goes_back_to_the_replica_that_has_it_cached(two_replicas):
    for prompt in [fresh_prompt(300) for _ in range(2)]:
        assert [two_replicas.generate(prompt, 1)["meta_info"]["cached_tokens"] for _ in range(3)] == [0, 288, 288]


def test_every_thread_of_an_idle_node_sleeps(two_replicas):
    two_replicas.generate(fresh_prompt(5), 2)
    threads = [
        psutil.Process(each.id) for [pid] in two_replicas.pids.values() for each in psutil.Process(pid).threads()
    ]
    eventually(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in threads * 10))


def test_any_expert_can_be_read_and_replaced_wherever_it_has_moved(two_replicas, deepseek):
    client, (model, folder) = two_replicas, deepseek
    assert_answers(client, model, [20, 21], 20)
    for expert in range(model.config.n_routed_experts):
        rows = client.post("/get_weights_by_name", {"name": EXPERT.format(expert), "truncate_size": 2})
        assert torch.tensor(rows).equal(model.model.layers[1].mlp.experts.gate_up_proj[expert].chunk(2)[1][:2])
    changed = blurred(model)
    upload(client, changed)
    assert_answers(client, changed)
    assert client.post("/update_weights_from_disk", {"model_path": str(folder), "rolling": True})["success"]
    assert_answers(client, model)


def test_a_replica_keeps_its_role(two_replicas):
    status, reply = two_replicas.call("/cluster/nodes/decode-0.dp1/role", {"role": "prefill"})
    assert (status, "keeps its role" in reply["error"]["message"]) == (409, True)


@pytest.mark.long
def test_memory_is_released_and_resumed_by_all_replicas(two_replicas, deepseek):
    for path in ("/release_memory_occupation", "/resume_memory_occupation"):
        assert two_replicas.post(path, {})["success"]
    assert_answers(two_replicas, deepseek[0])


@pytest.mark.long
def test_a_save_has_every_expert_and_loads_in_another_layout(two_replicas, deepseek):
    model, folder = deepseek
    assert_answers(two_replicas, model, [20, 21], 20)
    saving = {"method": "save_sharded_model", "kwargs": {"path": str(folder.parent / "saved")}}
    assert two_replicas.post("/collective_rpc", saving)["success"]
    status, reply = two_replicas.call("/collective_rpc", saving | {"node": "decode-0.dp1"})
    assert (status, "name the first replica" in reply["message"]) == (400, True)
    with cluster(folder.parent / "saved", decode_dp=3, tp_backend="gloo") as client:
        assert_answers(client, model)


@pytest.mark.long
@pytest.mark.parametrize("end", ["dies", "freezes", "drains"])
def test_when_a_replica_ends_its_node_does_and_no_answer_is_lost(deepseek, end):
    (model, folder), prompts = deepseek, [fresh_prompt(20) for _ in range(8)]
    flags = {"prefill": 0, "decode": 2, "decode_dp": 2, "faults": "step_delay=0.05", "tp_backend": "gloo"}
    with cluster(folder, **flags, silence_seconds=4) as client, ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        processes = [psutil.Process(*client.pids[f"decode-0.dp{replica}"]) for replica in range(2)]
        answers = thread.submit(client.generate_at_once, prompts, 100)
        eventually(lambda: all(node["sequences"] for node in client.nodes().values()))
        if end == "freezes":
            stack.enter_context(frozen(processes[1].pid))
        else:
            os.kill(processes[1].pid, signal.SIGKILL if end == "dies" else signal.SIGTERM)
            eventually(lambda: have_ended(processes))
        assert answers.result() == [greedy(model, prompt, 100) for prompt in prompts]
        assert bool(client.call("/cluster")[1]["retries"]) == (end != "drains")


@pytest.mark.long
def test_a_restarted_node_copies_tensors_from_another_data_parallel_node(deepseek):
    (model, folder), changed = deepseek, blurred(deepseek[0])
    with cluster(folder, prefill=0, decode=2, decode_dp=2, **REBALANCING) as client:
        assert_answers(client, model, range(10, 18))
        upload(client, changed)
        os.kill(*client.pids["decode-0.dp1"], signal.SIGKILL)
        for replica in ("decode-0.dp0", "decode-0.dp1"):
            client.await_successor(replica)
        assert_answers(client, changed, range(10, 18))
        assert all(node["tokens_generated"] for node in client.nodes().values())


@pytest.mark.long
def test_mtp_drafts_on_each_replica(deepseek, tmp_path):
    model, _ = deepseek
    donor = random_deepseek(**DEEPSEEK_MODELS["v3"] | {"num_hidden_layers": 1, "first_k_dense_replace": 0})
    flags = MTP(model, donor).add_to(save(model, tmp_path))
    with cluster(tmp_path, decode_dp=2, **flags, draft_fixed=True, draft_tokens=2, **REBALANCING) as client:
        assert_answers(client, model, [30], 20)
        assert_answers(client, model)
        assert all(node["guesses"]["steps"] for node in client.decodes().values())


@pytest.mark.long
@pytest.mark.parametrize("name", ["block-fp8", "awq"])
def test_quantized_experts_move_bit_for_bit(name, tmp_path):
    plain = save(random_model(**MOE_FAMILIES["qwen3"] | {"moe_intermediate_size": 64}), tmp_path / "plain")
    quantized, twin = quantized_pair(plain, tmp_path, name)
    with cluster(quantized, prefill=0, decode_dp=2, **REBALANCING) as client:
        assert_answers(client, AutoModelForCausalLM.from_pretrained(twin), new_tokens=30)
        assert moves(client)


@pytest.mark.long
def test_admin_commands_under_load_leave_replicas_of_two_ranks_in_step(deepseek, tmp_path):
    (old, folder), new, is_over = deepseek, blurred(deepseek[0]), Event()

    def keep_asking(client):
        versions = set()
        while not is_over.is_set():
            reply = client.generate(prompt := fresh_prompt(20), 10)
            versions.add(version := reply["meta_info"]["weight_version"])
            assert reply["output_ids"] == greedy(new if version == "new" else old, prompt, 10)
        return versions

    flags = {"prefill": 0, "decode_dp": 2, "decode_tp": 2, "weights_root": tmp_path} | REBALANCING
    with cluster(folder, **flags) as client, ThreadPoolExecutor(2) as threads:
        askers = [threads.submit(keep_asking, client) for _ in range(2)]
        try:
            eventually(lambda: moves(client))
            client.post("/collective_rpc", {"method": "save_sharded_model", "kwargs": {"path": "saved"}})
            client.post("/pause_generation", {"mode": "retract"})
            client.post("/continue_generation", {})
            broadcast(client, new, ranks=4, weight_version="new")
            assert_answers(client, new)
            client.post("/update_weights_from_disk", {"model_path": "saved", "weight_version": "saved"})
            assert_answers(client, old)
        finally:
            is_over.set()
        assert "new" in set().union(*(each.result() for each in askers))
        for path in ("/release_memory_occupation", "/resume_memory_occupation"):
            client.post(path, {})
        assert_answers(client, old)
        client.assert_clean()


@pytest.mark.long
def test_a_dead_rank_is_named_by_its_replica_as_in_its_log(deepseek):
    with cluster(deepseek[1], prefill=0, decode_dp=2, decode_tp=2, tp_backend="gloo") as client:
        assert "decode-0 rank 0 of replica 1: ready" in client.up.output()
        os.kill(client.pids["decode-0.dp1"][1], signal.SIGKILL)
        eventually(lambda: "rank 1 of replica 1 was killed" in client.up.output())


@pytest.mark.long
@pytest.mark.parametrize(("family", "layout"), list(zip(FAMILIES, LAYOUTS, strict=True)))
def test_each_layout_works_with_its_nodes_on_two_hosts_each_and_a_node_ends_with_either(family, layout, tmp_path):
    folder, sizes = save(model := FAMILIES[family](), tmp_path), ClusterSettings(**LAYOUTS[layout])
    with hosts(5) as (front, *others), ExitStack() as stack:

        def start(host, command, **flags):
            with host.enter():
                return stack.enter_context(Component(command, host=host.ipv4, cluster_secret="sesame", **flags))

        joining = {"model": folder, "bootstrap": url("http", front.ipv4, 8998)}
        common = {"transfer": "mooncake", "device": "cpu", "kv_tokens": 4096, "threads": 1, "local_prefill_below": 0}
        for role, pair in ("prefill", others[:2]), ("decode", others[2:]):
            node = joining | common | FAULTS | (axes := sizes.layout(role)) | (REBALANCING if axes["dp"] > 1 else {})
            if max(axes.values()) == 1:
                start(pair[0], role, **node)
                continue
            node |= {"nnodes": 2, "dist_init_addr": url("tcp", pair[0].ipv4, 29500)}
            halves = [start(host, role, node_rank=n, **node) for n, host in enumerate(pair)]  # the last has replicas
        start(front, "bootstrap")
        start(front, "router", port=8000, wait_for_nodes=sizes.prefill_dp + sizes.decode_dp, admin_key="key", **joining)
        with front.enter():
            client = Client(8000, front.ipv4, admin_key="key")
            eventually(lambda: client.status("/ready") == 200, seconds=300)
            assert_answers(client, model, [30], 30)
            assert_answers(client, model, range(20, 140, 10))
            assert all(node["tokens_generated"] for node in client.decodes().values())
            assert client.total("kv_bytes_received") and client.total("failed_handoffs")
        assert "experts: the busiest" in halves[0].output()
        halves[1].process.kill()
        assert halves[0].process.wait(60) == 1
        assert re.search("replica . has gone", halves[0].output())


@pytest.mark.long
def test_hosts_with_the_same_node_rank_do_not_wait_for_the_missing_one(deepseek):
    node = {"model": deepseek[1], "device": "cpu", "dp": 3, "nnodes": 3, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    with ExitStack() as stack:
        started = [stack.enter_context(Component("decode", node_rank=rank, **node)) for rank in (0, 1, 1)]
        assert [each.process.wait(90) for each in started] == [1, 1, 1]
        assert "two hosts have the same --node-rank" in started[0].output()


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("up", {"decode_dp": 2}, "which llama is not; for more copies of this model, start more nodes"),
        ("decode", {"spare_experts": 2}, "--spare-experts needs --dp above 1"),
    ],
)
def test_what_cannot_work_is_refused(tiny, command, flags, cause):
    assert_fails_with_one_line(run_command(command, model=tiny, port=free_port(), **flags), cause)
