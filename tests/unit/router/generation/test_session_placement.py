from msgspec.structs import replace

from kvrelay.protocol.directory import Replica
from kvrelay.router.generation.session_replicas import preferred_order
from kvrelay.router.routing.roster import NodeView
from tests.support.fakes import record


def test_the_copies_of_a_session_go_to_different_data_parallel_nodes():
    nodes = [
        NodeView(replace(record(f"{node}{n}", "decode"), replica=Replica(node, n))) for node in "ab" for n in range(4)
    ]
    for name in map(str, range(20)):
        first, second, *_ = preferred_order(name, nodes)
        assert first.record.whole_node != second.record.whole_node
        assert preferred_order(name, nodes[1:], holders=nodes[:1])[0].record.whole_node == "b"
