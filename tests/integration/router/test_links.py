import asyncio
import errno
from contextlib import closing
from unittest.mock import Mock

import zmq
from msgspec.structs import replace

from kvrelay.net import sockets
from kvrelay.net.auth import NO_AUTH
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected
from kvrelay.protocol.messages import Probe
from kvrelay.router.links import NodeLinks
from kvrelay.router.routing.roster import NodeRegistry
from tests.support.cluster import eventually
from tests.support.fakes import record


def test_a_node_that_joins_while_descriptors_are_short_is_reached_with_the_next_probe(monkeypatch):
    async def run(node):
        registry, told = NodeRegistry(links := NodeLinks(NO_AUTH)), asyncio.Queue()
        links.listeners.append(told.put_nowait)
        with monkeypatch.context() as patch:
            patch.setattr(sockets, "new_socket", Mock(side_effect=zmq.ZMQError(errno.EMFILE)))
            registry.follow({"d": replace(record("d", "decode"), address=f"tcp://127.0.0.1:{node.port}")})
        assert await told.get() == Disconnected("d")
        registry.probe()
        await asyncio.sleep(0)  # messages leave in the next iteration of the event loop
        assert [event.message for event in eventually(lambda: list(node.receive()))] == [Probe()]
        links.hang_up("d")

    with closing(sockets.Listener(Envelopes("d"), NO_AUTH, "127.0.0.1")) as node:
        asyncio.run(run(node))
