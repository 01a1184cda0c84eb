import asyncio
import errno
from contextlib import closing
from unittest.mock import Mock

import zmq
from msgspec.structs import replace

from kvrelay.net import sockets
from kvrelay.net.trust import NO_TRUST
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected
from kvrelay.protocol.messages import Probe
from kvrelay.router.links import Links
from kvrelay.router.routing.roster import Roster
from tests.support.cluster import eventually
from tests.support.fakes import record


def test_a_node_that_joins_while_descriptors_are_short_is_reached_with_the_next_probe(monkeypatch):
    async def run(node):
        roster, told = Roster(links := Links(NO_TRUST)), asyncio.Queue()
        links.listeners.append(told.put_nowait)
        with monkeypatch.context() as patch:
            patch.setattr(sockets, "new_socket", Mock(side_effect=zmq.ZMQError(errno.EMFILE)))
            roster.follow({"d": replace(record("d", "decode"), address=f"tcp://127.0.0.1:{node.port}")})
        assert await told.get() == Disconnected("d")
        roster.probe()
        assert [event.message for event in eventually(lambda: list(node.receive()))] == [Probe()]
        links.hang_up("d")

    with closing(sockets.Listener(Envelopes("d"), NO_TRUST, "127.0.0.1")) as node:
        asyncio.run(run(node))
