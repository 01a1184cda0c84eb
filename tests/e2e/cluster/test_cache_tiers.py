"""Answers equal those of `transformers` after their pages have been through each tier."""

import pytest

from tests.support.cluster import Component, cluster, eventually, free_port
from tests.support.families import GRANITE_HYBRID, random_hybrid
from tests.support.models import fresh_prompt, greedy, save

SMALL = {"kv_tokens": 160, "reserved_decode_tokens": 0}  # it holds one prompt


def ask(client, reference, prompt):
    """Returns the cached tokens."""
    reply = client.generate(prompt, 8)
    assert reply["output_ids"] == greedy(reference, prompt, 8)
    return reply["meta_info"]["cached_tokens"]


@pytest.mark.parametrize(
    "flags",
    [
        {"host_cache_tokens": 1024, "prefill_tp": 2, "tp_backend": "gloo"},
        {"host_cache_ratio": 6, "cache_write_policy": "write_back", "prefill": 0},
    ],
    ids=["write-through-on-two-ranks", "write-back-colocated"],
)
def test_a_prefix_comes_back_from_host_memory_until_it_is_flushed(tiny, reference, flags):
    prompts = [fresh_prompt(150) for _ in range(3)]
    with cluster(tiny, **SMALL, **flags) as client:
        assert [ask(client, reference, prompt) for prompt in prompts * 2] == [0] * 3 + [144] * 3
        assert {node["host_hit_tokens"] for node in client.nodes().values()} == {3 * 144}
        assert client.total("prompt_tokens_computed") == 3 * 150 + 3 * 6
        assert all(144 <= (host := n["host_cache_tokens"])["used"] <= host["total"] for n in client.nodes().values())
        with client.open("/flush_cache", b"") as reply:
            assert reply.status == 200
        assert [ask(client, reference, prompt) for prompt in prompts] == [0] * 3
        client.assert_clean()


@pytest.mark.long
def test_a_recurrent_models_conversations_return_to_their_nodes_and_come_from_host_memory(tmp_path):
    model, prompts = random_hybrid(**GRANITE_HYBRID), [fresh_prompt(120) for _ in range(6)]
    flags = {"prefill": 2, "prefill_tp": 2, "tp_backend": "gloo", "tail_pages": 6, "host_cache_ratio": 12}
    with cluster(save(model, tmp_path), draft_lookup=True, local_prefill_below=0, **SMALL, **flags) as client:
        client.generate_at_once(prompts, 8)
        assert all(client.nodes()[f"prefill-{number}"]["prompt_tokens_computed"] for number in range(2))
        eventually(lambda: client.total("indexed_pages") >= 6 * 8)  # KV pages, and a checkpoint
        assert [ask(client, model, prompt + fresh_prompt(20)) for prompt in prompts] == [112] * 6
        assert client.total("host_hit_tokens") >= 4 * 112
        client.assert_clean()


def test_a_retracted_sequence_resumes_from_host_memory(tiny, reference):
    prompts = [fresh_prompt(40) for _ in range(2)]
    with cluster(tiny, host_cache_tokens=1024, faults="step_delay=0.02", **SMALL) as client:
        replies = client.generate(prompts, 110)
        assert [reply["output_ids"] for reply in replies] == [greedy(reference, prompt, 110) for prompt in prompts]
        decode = client.nodes()["decode-0"]
        assert decode["retractions"] and decode["host_hit_tokens"] >= 48
        assert client.total("prompt_tokens_computed") == 80


def test_the_disk_outlasts_a_restart_and_damage_costs_only_a_recompute(tiny, reference, tmp_path):
    whole, damaged = fresh_prompt(150), fresh_prompt(150)

    def files():
        return set(tmp_path.rglob("*.kvpage"))

    with cluster(tiny, disk_cache=tmp_path, prefill=0) as client:
        ask(client, reference, whole)
        first = eventually(lambda: len(found := files()) == 9 and found)
        ask(client, reference, damaged)
        eventually(lambda: len(files()) == 18)
    for path in files() - first:
        path.write_bytes(path.read_bytes()[:-9] + b"different")
    with cluster(tiny, disk_cache=tmp_path) as client:
        assert [ask(client, reference, prompt) for prompt in (whole, damaged)] == [144, 0]
        assert client.nodes()["prefill-0"]["storage_hit_tokens"] == 144
        client.assert_clean()
        client.assert_no_fallback()


def test_a_host_cache_beyond_a_ranks_share_is_refused(tiny):
    with Component(
        "up", model=tiny, port=free_port(), prefill=0, dtype="float32", host_cache_tokens=2**22, host_memory=1
    ) as up:
        assert up.process.wait(200) == 1
        assert "take 2.0 GiB, but this rank has 1.0" in up.output()
