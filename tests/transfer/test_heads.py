import itertools
from collections import Counter

import pytest

from kvrelay.checkpoint.shard import Shard
from kvrelay.transfer.heads import Route, route_heads


def heads(total, ranks):
    return [Shard(rank, ranks).kv_heads(total) for rank in range(ranks)]


@pytest.mark.parametrize(("total", "sizes"), [(2, (1, 2, 4, 8)), (8, (1, 2, 4, 8, 16)), (6, (1, 2, 3, 6, 12))])
def test_every_copy_of_every_head_is_sent_exactly_once(total, sizes):
    for senders, receivers in itertools.product([heads(total, size) for size in sizes], repeat=2):
        got = Counter()
        for sender, receiver, source, destination in route_heads(senders, receivers):
            assert senders[sender][source] == receivers[receiver][destination]
            got.update((receiver, head) for head in senders[sender][source])
        assert got == Counter((rank, head) for rank, wanted in enumerate(receivers) for head in wanted)


def test_at_equal_sizes_each_rank_sends_to_its_twin():
    assert route_heads(heads(2, 4), heads(2, 4)) == [Route(n, n, slice(0, 1), slice(0, 1)) for n in range(4)]
    assert route_heads(heads(8, 2), heads(8, 2)) == [Route(n, n, slice(0, 4), slice(0, 4)) for n in range(2)]
