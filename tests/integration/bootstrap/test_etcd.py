"""Replicas of the bootstrap server on a real etcd. An outage takes two or three leases, so most kinds are `long`."""

import time
from itertools import cycle

import msgspec
import pytest

from kvrelay.bootstrap.store import LEASE_SECONDS
from tests.support.bootstrap import Member, Replica, node
from tests.support.cluster import eventually, free_port, frozen
from tests.support.etcd import Etcd


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


@pytest.fixture
def replicas(etcd):
    with Replica(etcd=etcd.url) as first, Replica(etcd=etcd.url) as second:
        yield first.wait(), second.wait()


@pytest.fixture
def members(replicas):
    """A router and a live node. They also see `dead`, which never renews."""
    urls = ",".join(replica.url for replica in replicas)
    with Member(urls) as router, Member(urls, "live") as live:
        eventually(lambda: replicas[0].renew(node("dead")) == 204)
        router.sees("live", "dead")
        live.sees("live", "dead")
        yield router, live


def assert_only_the_dead_node_goes(members):
    for member in members:
        eventually(lambda member=member: "dead" in member.dropped)
        assert (member.names, member.dropped) == ({"live"}, {"dead"})


def test_a_lease_lasts_while_it_is_renewed_through_any_replica(etcd, replicas):
    live, dead = node("live"), node("dead")
    first, second = replicas
    eventually(lambda: first.renew(live) == first.renew(dead) == 204)
    eventually(lambda: second.names() == {"live", "dead"})
    key = f"/kvrelay/nodes/{live.incarnation}".encode()
    stored = etcd.call("kv/range", key=key)["kvs"]

    in_turn = cycle(replicas)
    eventually(lambda: next(in_turn).renew(live) and "dead" not in first.names() | second.names())
    assert etcd.call("kv/range", key=key)["kvs"] == stored

    for replica in replicas:
        assert replica.call(f"/nodes/{live.incarnation}", method="DELETE")[0] == 204
    eventually(lambda: not first.names() | second.names())
    assert not etcd.keys()


@pytest.mark.long
def test_clients_leave_a_frozen_replica(replicas, members):
    first, second = replicas
    with frozen(first.process.pid):
        assert_only_the_dead_node_goes(members)
        assert {(each.client.url, each.client.server_pid) for each in members} == {(second.url, second.process.pid)}


def test_clients_leave_a_replica_that_is_dead_or_cannot_reach_etcd(etcd):
    nowhere = f"127.0.0.1:{free_port()}"
    with Replica(etcd=nowhere) as cut_off, Replica(etcd=f"{nowhere},{etcd.url}") as sound:
        eventually(lambda: cut_off.answers("/health", 200))
        urls = f"{nowhere},{cut_off.url},{sound.wait().url}"
        with Member(urls) as router, Member(urls, "live"):
            router.sees("live")
            assert router.client.url == sound.url


@pytest.mark.parametrize("wiped", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_restart_of_etcd_drops_no_live_node(etcd, replicas, members, wiped):
    etcd.stop()
    for replica in replicas:
        eventually(lambda replica=replica: replica.answers("/ready", 503))
        assert replica.answers("/health", 200)
        assert (replica.complete(), "live" in replica.names(), replica.renew(node("new"))) == (False, True, 503)
    if wiped:
        etcd.wipe()
    etcd.start()
    assert_only_the_dead_node_goes(members)


@pytest.mark.long
def test_leases_that_ran_out_in_a_frozen_etcd_drop_no_live_node(etcd, members):
    with frozen(etcd.process.pid):
        time.sleep(LEASE_SECONDS + 1)  # the length of the outage: a frozen etcd cannot be asked about its leases
    assert_only_the_dead_node_goes(members)


@pytest.mark.long
def test_leases_that_ran_out_while_every_replica_was_away_drop_no_live_node(etcd, replicas, members):
    first, second = replicas
    eventually(first.complete)
    second.process.kill()
    with frozen(first.process.pid):
        eventually(lambda: not etcd.keys())
    assert not first.complete()
    eventually(first.complete)
    assert_only_the_dead_node_goes(members)


@pytest.mark.parametrize(
    ("host", "name"), [("::1", "[::1]"), pytest.param("127.0.0.1", "localhost", marks=pytest.mark.long)]
)
def test_parts_start_in_any_order_on_any_kind_of_address(tmp_path, host, name):
    etcd, port = Etcd(tmp_path, host), free_port(host)
    with Member(f"{name}:{port}", "early") as early, Replica(port, host, etcd=f"{name}:{etcd.port}") as replica:
        eventually(lambda: replica.answers("/ready", 503))
        with etcd:
            early.sees("early")
            early.leave()
            assert not etcd.keys()
            replica.process.terminate()
            assert replica.process.wait() == 0
            assert "Traceback" not in replica.output()


def test_malformed_values_and_other_prefixes_are_left_out(etcd):
    stranger = node("stranger")
    value = msgspec.json.encode(stranger)
    etcd.call("kv/put", key=f"/kvrelay/nodes/{stranger.incarnation}".encode(), value=value)
    etcd.call("kv/put", key=b"/ours/nodes/listed", value=b"\xff{")
    with Replica(etcd=etcd.url, etcd_prefix="/ours/") as replica:
        replica.wait()
        etcd.call("kv/put", key=b"/ours/nodes/empty\xff")
        etcd.call("kv/put", key=b"/ours/nodes/misplaced", value=value)
        etcd.call("kv/put", key=b"/ours/nodes/long", value=b"[" * 700_000)
        with Member(replica.url, "live") as live:
            live.sees("live")
        assert all(f"/ours/nodes/{key}" in replica.output() for key in ("listed", "empty", "misplaced", "long"))
