"""Real bootstrap processes, and real clients that stand in for nodes and routers."""

import asyncio
import threading

import msgspec

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.net.auth import NO_AUTH
from kvrelay.net.sockets import new_incarnation
from kvrelay.protocol.directory import ModelCard
from tests.support.cluster import Client, Component, eventually, free_port
from tests.support.fakes import record


def node(name, model=""):
    card = ModelCard(model, "/folder") if model else None
    return msgspec.structs.replace(record(name, "decode"), incarnation=new_incarnation(), card=card)


class Replica(Component, Client):
    def __init__(self, port=None, host="127.0.0.1", **flags):
        Client.__init__(self, port or free_port(host), host)
        Component.__init__(self, "bootstrap", host=host, port=self.port, **flags)

    def answers(self, path, status):
        assert self.process.poll() is None, self.output()
        try:
            with self.open(path) as response:
                return response.status == status
        except OSError:
            return False

    def wait(self):
        eventually(lambda: self.answers("/ready", 200))
        return self

    def renew(self, record):
        with self.open("/nodes", msgspec.json.encode(record)) as response:
            return response.status

    def names(self):
        return {node["id"] for node in self.call("/nodes")[1]["nodes"]}

    def complete(self):
        return self.call("/nodes")[1]["complete"]


class Member:
    """A bootstrap client on a thread of its own. It watches the directory, and holds a lease if it has a name."""

    def __init__(self, urls, name=None, model="", auth=NO_AUTH):
        self.client, self.record = BootstrapClient(urls, auth, model), name and node(name, model)
        self.nodes, self.names, self.dropped = [], set(), set()
        self._left = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self._thread.start()

    def sees(self, *names):
        eventually(lambda: self.names == set(names))

    def leave(self):
        self._left.set()
        self._thread.join()

    async def _run(self):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.client.watch(self._note))]
            if self.record:
                tasks.append(group.create_task(self.client.hold_lease(self.record)))
            await asyncio.to_thread(self._left.wait)
            for task in tasks:
                task.cancel()

    def _note(self, nodes):
        names = {record.id for record in nodes.values()}
        self.dropped |= self.names - names
        self.nodes, self.names = [*nodes.values()], names

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.leave()
