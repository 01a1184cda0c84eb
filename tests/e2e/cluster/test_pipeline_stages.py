"""Nodes with pipeline stages, as real processes on gloo. `test_data_parallel.py` has more of PP 2 to DP 2."""

import os
import signal
from contextlib import ExitStack, nullcontext
from functools import partial

import psutil
import pytest

from kvrelay.protocol.addresses import url
from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS
from tests.support.adapters import random_adapter
from tests.support.answers import assert_same
from tests.support.cluster import Client, Component, cluster, eventually, generate_body
from tests.support.families import DEEPSEEK_V3, MOE_FAMILIES, random_deepseek, random_gpt_oss
from tests.support.hosts import hosts, private_network
from tests.support.models import fresh_prompt, greedy, random_model, save
from tests.support.versions import push

MOE_MODELS = {
    "qwen3-moe": partial(random_model, **MOE_FAMILIES["qwen3"]),
    "deepseek": partial(random_deepseek, **DEEPSEEK_V3),
    "gpt-oss": random_gpt_oss,
}
FAULTS = "fail_write=0.05,fail_slot=0.1,corrupt=0.1,fail_check=0.1,write_delay=0.002"
STAGES = {"tp_backend": "gloo", "step_tokens": 40, "kv_checksum": True}


def assert_answers(client, model, lengths=(1, 17, 100, 230)):
    prompts = [fresh_prompt(length) for length in lengths]
    assert client.generate_at_once(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]


@pytest.mark.long
@pytest.mark.parametrize(
    ("transfer", "protocol", "layout"),
    [
        ("local", None, {"prefill_pp": 2, "prefill_tp": 2}),
        ("mooncake", "tcp", {"prefill_pp": 2, "decode_tp": 2}),
        ("nixl", "tcp", {"prefill_pp": 2, "decode_pp": 3}),
        ("nixl", "ipc", {"decode_pp": 2}),
    ],
    ids=str,
)
def test_kv_goes_both_ways_on_every_backend_also_where_a_stage_cuts_a_band(tmp_path, transfer, protocol, layout):
    model, prompt = random_model(num_hidden_layers=14, initializer_range=0.15), fresh_prompt(96)
    flags = {"transfer": transfer} | ({"transfer_protocol": protocol} if protocol else {}) | layout
    with private_network() if protocol else nullcontext(), cluster(save(model, tmp_path), **STAGES, **flags) as client:
        assert_answers(client, model)
        for _ in range(2):
            answer = client.generate(prompt, 33)["output_ids"]
            assert answer == greedy(model, prompt, 33)
            prompt = prompt + answer + fresh_prompt(15)
        assert (client.total("fetched_tokens"), client.total("failed_fetches")) == (32, 0)
        client.assert_clean()
        client.assert_no_fallback()


def test_a_dead_stage_ends_its_node_whose_prompts_are_computed_elsewhere(tiny, reference):
    with cluster(tiny, prefill_pp=2, target_itl=200, **STAGES) as client:  # the target is for the decode node alone
        assert_answers(client, reference)
        client.assert_no_fallback()
        last, first = client.pids["prefill-0"]
        os.kill(first, signal.SIGKILL)
        assert_answers(client, reference)
        eventually(lambda: not psutil.pid_exists(last))
        eventually(lambda: "rank 1 was killed by signal 9" in client.up.output())


@pytest.mark.long
@pytest.mark.parametrize("name", MOE_MODELS)
def test_stages_and_replicas_each_on_a_host_of_their_own(name, tmp_path):
    folder = save(model := MOE_MODELS[name](), tmp_path)
    with hosts(5) as (front, *others), ExitStack() as stack:

        def start(host, command, **flags):
            with host.enter():
                return stack.enter_context(Component(command, host=host.ipv4, cluster_secret="sesame", **flags))

        joining = {"model": folder, "bootstrap": url("http", front.ipv4, 8998)}
        node = joining | STAGES | {"transfer": "nixl", "device": "cpu", "kv_tokens": 2048, "threads": 1, "nnodes": 2}
        node |= {"local_prefill_below": 0, "faults": f"{FAULTS},move_after=7", "fault_seed": 1}
        start(front, "bootstrap")
        start(front, "router", port=8000, wait_for_nodes=3, admin_key="key", **joining)
        last, first, *_ = [
            start(host, role, node_rank=rank, dist_init_addr=f"{pair[0].ipv4}:29500", **{axis: 2}, **node)
            for role, axis, pair in (("prefill", "pp", others[:2]), ("decode", "dp", others[2:]))
            for rank, host in enumerate(pair)
        ]
        stack.enter_context(front.enter())
        client = Client(8000, front.ipv4, admin_key="key")
        eventually(lambda: client.status("/ready") == 200, seconds=400)
        for length in (1, 17, 100, 230) * 2:
            assert client.generate(prompt := fresh_prompt(length), 12)["output_ids"] == greedy(model, prompt, 12)
        assert client.total("kv_bytes_received")

        first.process.kill()
        assert (last.process.wait(60), "rank 1 has gone" in last.output()) == (1, True)


@pytest.mark.long
def test_stages_are_updated_saved_released_and_recorded(tmp_path):
    old, new = (MOE_MODELS["qwen3-moe"](seed=seed, tie_word_embeddings=True, num_hidden_layers=3) for seed in (0, 1))
    folder = save(old, tmp_path / "old")
    with cluster(folder, prefill_pp=3, weights_root=tmp_path, **STAGES) as client:
        client.open(EXPERT_RECORD_PATHS["start"], b"").close()
        assert_answers(client, old, [100])
        nodes = {node["id"]: node["layers"] for node in client.call(EXPERT_RECORD_PATHS["dump"])[1]["nodes"]}
        assert [sum(layer["tokens"]) for layer in nodes["prefill-0"]] == [3 * 100, 3 * 100, 3 * 3]

        tensors = {name: tensor.clone() for name, tensor in new.state_dict().items()}  # with the experts' aliases
        assert push(client, {"lm_head.weight": tensors["lm_head.weight"]}, weight_version="untied")[0] == 400
        assert push(client, tensors, weight_version="new")[0] == 200
        assert_answers(client, new)
        client.post("/collective_rpc", {"method": "save_sharded_model", "kwargs": {"path": "saved"}})
        client.post("/update_weights_from_disk", {"model_path": str(folder), "weight_version": "old"})
        client.post("/release_memory_occupation", {})
        client.post("/resume_memory_occupation", {})
        assert_answers(client, old)
        client.assert_no_fallback()
    with cluster(tmp_path / "saved", prefill=0, decode_pp=2, **STAGES) as client:
        assert_answers(client, new)


@pytest.mark.long
def test_a_restarted_node_gets_its_weights_from_stages_and_they_find_their_pages_on_disk(tmp_path):
    old, new = (random_gpt_oss(seed=seed, num_hidden_layers=3) for seed in (0, 1))
    flags = {"prefill_pp": 3, "disk_cache": tmp_path / "cache"}
    with cluster(save(old, tmp_path / "old"), **STAGES, **flags) as client:
        assert push(client, {name: x.clone() for name, x in new.state_dict().items()}, weight_version="new")[0] == 200
        expected = greedy(new, prompt := fresh_prompt(100), 5)
        assert client.generate(prompt, 5)["output_ids"] == expected
        for node in ("decode-0", "prefill-0"):  # each gets the weights from the other
            os.kill(client.pids[node][0], signal.SIGTERM)
            client.await_successor(node)
        eventually(lambda: client.generate(fresh_prompt(20), 1) and client.nodes()["prefill-0"]["kv_bytes_sent"])
        assert client.generate(prompt, 5)["output_ids"] == expected
        assert client.nodes()["prefill-0"]["storage_hit_tokens"] == 96


@pytest.mark.long
def test_adapters_grammars_forks_and_drafts_give_the_answers_of_a_whole_node(tiny, reference, tmp_path):
    random_adapter(reference, tmp_path)
    options = {
        "n": 3,
        "temperature": 1.0,
        "seed": 1,
        "repetition_penalty": 1.5,
        "regex": "[a-z ]+",
        "ignore_eos": False,
    }
    outputs = {"return_logprob": True, "logprob_start_len": 0, "return_hidden_states": True}
    bodies = [generate_body(fresh_prompt(90), 12, **options) | outputs | {"lora_path": name} for name in ("one", None)]
    bodies += [generate_body(fresh_prompt(length), 20, regex="[a-z ]{60,}", ignore_eos=False) for length in (5, 60)]
    replies = []
    for layout in ({"prefill_pp": 2, "decode_pp": 2}, {"prefill": 0}):
        with cluster(tiny, lora=f"one={tmp_path}", draft_model=tiny, draft_fixed=True, **STAGES, **layout) as client:
            replies.append(client.post_at_once("/generate", bodies))
            assert all(each["meta_info"]["spec_accept_token_num"] for each in replies[-1][2:])
            client.assert_clean()
    for staged, whole in zip(*replies, strict=True):
        assert_same(staged, whole)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "layout"), [("qwen3-moe", {"decode_pp": 2}), ("gpt-oss", {"decode_dp": 2})], ids=str)
def test_stages_share_one_gpu(name, layout, tmp_path):
    """On gloo, as NCCL needs a GPU for each rank. The sends are outside the CUDA graphs, which run as with NCCL."""
    model = MOE_MODELS[name]()
    flags = STAGES | layout | {"step_tokens": 64, "max_sequences": 4, "memory": 4, "host_cache_tokens": 0}
    with cluster(save(model, tmp_path), prefill_pp=2, device="cuda:0", faults=FAULTS, fault_seed=1, **flags) as client:
        for _ in range(2):
            assert_answers(client, model)
        assert client.total("kv_bytes_received")
        client.assert_clean()
