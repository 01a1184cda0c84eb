import asyncio
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import AsyncMock

from kvrelay.protocol.desired_state import DesiredState
from kvrelay.router.admin.transaction import Participant
from kvrelay.router.admin.weight_update import WeightUpdate
from kvrelay.router.routing.roster import NodeView
from tests.support.fakes import record


def test_tensors_reach_every_node_in_order_but_only_a_few_nodes_at_once():
    participants = [Participant(NodeView(record(str(n), "decode"))) for n in range(100)]
    received, at_once = defaultdict(bytes), []

    async def command(rank_command, some=participants):
        at_once.append(len(some))
        for participant in some:
            received[participant] += rank_command.data

    async def pieces():
        yield b"first, "
        yield b"second"

    transaction = SimpleNamespace(
        participants=participants, present=participants, weights=None, desired_state=DesiredState(), run_command=command
    )
    update = WeightUpdate(transaction, None, aborts=False)
    update.overwrite = AsyncMock()
    asyncio.run(update.from_bytes(pieces()))
    assert received == dict.fromkeys(participants, b"first, second") and max(at_once) <= 16
