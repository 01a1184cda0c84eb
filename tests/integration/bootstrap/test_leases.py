"""What a node knows of its own lease, and what a router can learn of the leases of all."""

import asyncio
import time
from contextlib import nullcontext

import msgspec
import pytest

from kvrelay.bootstrap import store as history
from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.protocol.directory import LeaseHolders
from tests.support.bootstrap import Member, Replica, node
from tests.support.cluster import eventually, frozen
from tests.support.etcd import Etcd


def read_members(url):
    async def read():
        client, has_heard = BootstrapClient(url), asyncio.Event()
        assert await client.read_members() is None
        watching = asyncio.create_task(client.watch(lambda _: has_heard.set()))
        await has_heard.wait()
        try:
            return await client.read_members()
        finally:
            watching.cancel()

    return asyncio.run(read())


@pytest.mark.parametrize("store", ["memory", pytest.param("etcd", marks=pytest.mark.long)])
def test_a_lease_ends_for_its_node_no_later_than_for_the_server(store, tmp_path):
    with (
        Etcd(tmp_path) if store == "etcd" else nullcontext() as etcd,
        Replica(**{"etcd": etcd.url} if etcd else {}) as server,
        Member(server.wait().url, "live") as live,
    ):
        client, name = live.client, live.record.incarnation
        eventually(lambda: client.lease.covers(time.monotonic()))
        first = client.lease
        with frozen(server.process.pid):
            eventually(lambda: not client.lease.covers(time.monotonic()))
        eventually(lambda: client.lease.covers(time.monotonic()))
        assert (client.lease.incarnation, client.lease.since > first.until) == (name, True)

        eventually(lambda: (members := read_members(server.url)) and members.complete)
        assert [member.incarnation for member in read_members(server.url).nodes] == [name]
        whole = msgspec.convert(server.call("/nodes")[1], LeaseHolders)  # as from a server that ignores the query
        assert (whole.nodes, whole.history_seconds) == (read_members(server.url).nodes, 0)

        live.leave()
        assert not client.lease.covers(time.monotonic())
        eventually(lambda: not server.names())
        members = read_members(server.url)
        assert (members.nodes, members.departed[-1][0].incarnation) == ([], name)

        with Member(server.url) as router:
            eventually(lambda: router.client.server_pid)
            server.process.terminate()
            eventually(lambda: router.client.server_pid is None)
            assert router.client.server_has_stopped == (store == "memory")  # other replicas may go on


def test_the_history_is_bounded_and_says_how_far_back_it_goes(monkeypatch):
    monkeypatch.setattr(history, "MAX_DEPARTURES", 2)
    kept, records = history.MembershipHistory(0), [node(name) for name in "abcd"]
    for now, record in enumerate(records, 1):
        kept.note({record.incarnation: record}, now)
    members = kept.members(True, 10)
    departed = [(member.incarnation, seconds) for member, seconds in members.departed]
    assert (departed, members.history_seconds) == ([(records[1].incarnation, 7), (records[2].incarnation, 6)], 8)
