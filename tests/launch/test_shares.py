from kvrelay.launch.shares import share_out
from kvrelay.settings import GIB, NodeSettings


def test_nodes_take_gpus_in_turn_and_share_a_card_equally():
    shares = share_out(NodeSettings(), 3, {"cuda:0": 100 * GIB, "cuda:1": 50 * GIB})
    assert [(node.device, node.gpu_memory) for node in shares] == [("cuda:0", 47), ("cuda:1", 47), ("cuda:0", 47)]


def test_cores_are_shared_out_unless_the_operator_has_spoken(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert [share_out(NodeSettings(), nodes, {})[0].threads for nodes in (1, 3, 20)] == [8, 2, 1]
    assert share_out(NodeSettings(threads=5), 2, {})[0].threads == 5
