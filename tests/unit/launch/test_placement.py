import pytest

from kvrelay.launch.placement import choose_nodes, merge_rank_settings, place_ranks, start_ranks
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, ClusterSettings, NodeSettings, RankSettings


@pytest.mark.parametrize(
    ("devices", "cluster", "node", "prefill", "decode", "target"),
    [
        (["cuda:0"], {}, {}, 0, 1, 20),
        (["cuda:3"], {"memory_share": 0.5}, {"target_itl": 35, "kv_tokens": 99}, 0, 1, 35),
        (["cuda:0"], {"prefill": 0}, {}, 0, 1, None),
        (["cuda:0"], {"prefill": 1}, {}, 1, 1, None),
        (["cuda:0"], {"decode": 1}, {}, 1, 1, None),
        (["cuda:0"], {"prefill_tp": 2}, {}, 1, 1, None),
        (["cuda:0"], {}, {"local_prefill_below": 0}, 1, 1, None),
        (["cuda:0"], {}, {"transfer": "nixl"}, 1, 1, None),
        (["cuda:0"], {}, {"no_kv_fetch": True}, 1, 1, None),
        (["cuda:0"], {}, {"faults": "write_delay=1"}, 1, 1, None),
        (["cuda:0", "cuda:1"], {}, {}, 1, 1, None),
        (["cpu"], {}, {}, 1, 1, None),
        (["cpu"], {"prefill": 0, "decode": 2}, {"target_itl": 200}, 0, 2, 200),
    ],
)
def test_one_gpu_gets_a_shared_node_unless_a_flag_says_otherwise(devices, cluster, node, prefill, decode, target):
    counts, settings = choose_nodes(ClusterSettings(**cluster), NodeSettings(**node), dict.fromkeys(devices, GIB))
    assert (counts, settings.target_itl) == ({"prefill": prefill, "decode": decode}, target)


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_a_node_with_an_itl_target_has_no_pipeline(role):
    with pytest.raises(StartupError, match=r"--target-itl .* not with PP 2"):
        start_ranks(role, NodeSettings(target_itl=20), RankSettings(pp=2), {})


def test_ranks_take_gpus_round_robin_and_share_one_equally():
    shares = place_ranks(NodeSettings(), 3, {"cuda:0": 100 * GIB, "cuda:1": 50 * GIB})
    assert [(node.device, node.memory) for node in shares] == [("cuda:0", 47), ("cuda:1", 47), ("cuda:0", 47)]


def test_a_share_of_the_memory_is_for_all_ranks_together():
    assert [node.memory for node in place_ranks(NodeSettings(), 2, {"cuda:0": 100 * GIB}, 0.5)] == [25, 25]


def test_cores_are_divided_unless_threads_is_set(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert [place_ranks(NodeSettings(), nodes, {"cpu": GIB})[0].threads for nodes in (1, 3, 20)] == [8, 2, 1]
    assert place_ranks(NodeSettings(threads=5), 2, {"cpu": GIB})[0].threads == 5


def test_host_memory_is_shared_out_too():
    assert [node.memory for node in place_ranks(NodeSettings(), 2, {"cpu": 100 * GIB})] == [47, 47]


def test_a_node_is_given_its_ranks_gpus_and_the_least_of_their_shares():
    shares = place_ranks(NodeSettings(), 3, {"cuda:0": 100 * GIB, "cuda:1": 100 * GIB})
    assert (merge_rank_settings(shares[1:]).device, merge_rank_settings(shares[1:]).memory) == ("cuda:1,cuda:0", 47)


@pytest.mark.parametrize("flags", [{}, {"host_cache_ratio": 2}], ids=["default", "sized"])
def test_host_caches_share_the_free_memory(monkeypatch, flags):
    monkeypatch.setattr("kvrelay.host.free_memory", lambda: 100 * 2**30)
    assert {each.host_memory for each in place_ranks(NodeSettings(**flags), 4, {"cuda:0": 1})} == {23.5}


@pytest.mark.parametrize("flag", ["prefill", "decode", "prefill_tp", "decode_dp"])
def test_nodes_with_automatic_roles_take_no_flag_that_fixes_a_role(flag):
    with pytest.raises(StartupError, match=f"--{flag.replace('_', '-')} does not apply with --nodes"):
        ClusterSettings(nodes=4, **{flag: 2})


@pytest.mark.parametrize("axis", ["pp", "dp"])
def test_a_layout_only_for_prefill_nodes_is_refused_without_any(axis):
    with pytest.raises(StartupError, match=f"--prefill-{axis} does not apply with --prefill 0; give --decode-{axis}"):
        ClusterSettings(prefill=0, **{f"prefill_{axis}": 2})
    assert ClusterSettings(prefill=0, **{f"prefill_{axis}": 2, f"decode_{axis}": 2}).layout("decode")[axis] == 2


def test_nodes_with_automatic_roles_take_the_ranks_that_serve_gives_both_roles():
    cluster = ClusterSettings(nodes=4, prefill=0, prefill_tp=2, decode_tp=2)
    assert choose_nodes(cluster, NodeSettings(), {"cpu": GIB})[0] == {"prefill": 0, "decode": 4}
