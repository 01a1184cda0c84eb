import asyncio
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import AsyncMock

from kvrelay.protocol.wishes import Wishes
from kvrelay.router.commands.turns import Member
from kvrelay.router.commands.updates import Update
from kvrelay.router.routing.roster import NodeView
from tests.support.fakes import record


def test_tensors_reach_every_node_in_order_but_only_a_few_nodes_at_once():
    members = [Member(NodeView(record(str(n), "decode"))) for n in range(100)]
    received, at_once = defaultdict(bytes), []

    async def command(deed, some=members):
        at_once.append(len(some))
        for member in some:
            received[member] += deed.data

    async def pieces():
        yield b"first, "
        yield b"second"

    turn = SimpleNamespace(members=members, present=members, weights=None, wishes=Wishes(), command=command)
    update = Update(turn, None, aborts=False)
    update.take = AsyncMock()
    asyncio.run(update.from_bytes(pieces()))
    assert received == dict.fromkeys(members, b"first, second") and max(at_once) <= 16
