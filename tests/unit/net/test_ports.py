import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from kvrelay.launch.cluster import LocalCluster
from kvrelay.net.ports import advertised_address, bind, bind_shared, reserve_port, split_address
from kvrelay.node.control.weight_updates import BroadcastGroups
from kvrelay.protocol.commands import FindPort
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings
from tests.support.hosts import private_network


@pytest.fixture(autouse=True)
def names(monkeypatch):
    known, real = {"six": ["::1"], "both": ["fd00::7", "10.0.0.7"], "debian": ["127.0.1.1"]}, socket.getaddrinfo

    def look_up(host, port, *more, **options):
        options["flags"] = socket.AI_NUMERICHOST
        return [entry for address in known.get(host, [host]) for entry in real(address, port, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


def test_a_name_with_only_an_ipv6_address_can_be_bound():
    with bind("six", 0) as listener:
        assert listener.getsockname()[0] == "::1"


def test_a_node_advertises_a_number_in_the_family_that_it_is_bound_to():
    cases = [("0.0.0.0", "both"), ("::", "both"), ("six", None)]
    assert [advertised_address(*case) for case in cases] == ["10.0.0.7", "fd00::7", "::1"]


def test_a_host_name_that_means_loopback_is_not_advertised_to_other_hosts(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "debian")
    with pytest.raises(StartupError, match="--advertise-host"):
        advertised_address("0.0.0.0", None)


def test_host_and_port_as_people_type_them():
    assert [split_address(typed) for typed in (" a.b:1", "[::1]:2", "tcp://c:3")] == [("a.b", 1), ("::1", 2), ("c", 3)]
    for typed in ("a.b", "::1:2", "a:70000"):
        with pytest.raises(StartupError, match="HOST:PORT"):
            split_address(typed)


@pytest.mark.parametrize("host", ["127.0.0.1", "six"])
def test_a_held_port_refuses_callers_but_not_its_listener_which_may_come_back(host):
    with reserve_port(host) as port:
        for _ in range(2):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((host, port))
            with bind(host, port):
                socket.create_connection((host, port)).close()


def test_a_port_that_has_a_listener_cannot_be_held():
    with bind("127.0.0.1", 0) as taken, pytest.raises(StartupError, match="in use"), ExitStack() as stack:
        stack.enter_context(reserve_port(*taken.getsockname()))


@pytest.mark.parametrize(("other_host", "other_workers"), [("127.0.0.1", 2), ("127.0.0.1", 1), ("127.0.0.2", 2)])
def test_of_two_routers_that_bind_one_address_at_once_one_fails(monkeypatch, other_host, other_workers):
    """Each waits for the other between its check and its listeners, unless the other cannot get that far."""
    both_have_checked = threading.Barrier(2)

    def bind_together(*arguments, **options):
        with suppress(threading.BrokenBarrierError):
            both_have_checked.wait(0.2)
        return bind(*arguments, **options)

    monkeypatch.setattr("kvrelay.net.ports.bind", bind_together)
    with reserve_port("127.0.0.1") as port, ThreadPoolExecutor(2) as threads:
        routers = [
            threads.submit(bind_shared, *each) for each in [("127.0.0.1", port, 2), (other_host, port, other_workers)]
        ]
    failures = [str(router.exception()) for router in routers if router.exception()]
    for listener in [each for router in routers if not router.exception() for each in router.result()]:
        listener.close()
    assert ["in use" in failure for failure in failures] == [True] * (other_host == "127.0.0.1")


def test_a_held_port_is_lent_to_no_one_until_it_is_let_go():
    with network_of_few_ports() as ports:
        with reserve_port("127.0.0.1") as port:
            assert ports_on_offer() == ports - {port}
        assert ports_on_offer() == ports


def test_a_cluster_keeps_the_ports_of_its_servers_from_the_nodes_that_start_beside_them():
    with network_of_few_ports() as ports:
        cluster = LocalCluster(ClusterSettings(), NodeSettings(), RouterSettings(), "127.0.0.1", 0)
        kept = ports - ports_on_offer()
        assert len(kept) == 2
        assert urlsplit(cluster.url).port in kept


def test_a_node_keeps_the_latest_port_that_it_has_found_for_a_group():
    with network_of_few_ports() as ports:
        broadcasts = BroadcastGroups(None, None, "127.0.0.1")
        for _ in range(2):
            port = int(broadcasts.execute(FindPort()))
            assert ports_on_offer() == ports - {port}


@contextmanager
def network_of_few_ports():
    with private_network():
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40007")
        yield set(range(40000, 40008))


def ports_on_offer():
    """All that the kernel gives to those who ask for any."""
    ports = set()
    with ExitStack() as stack, suppress(StartupError):
        while True:
            ports.add(stack.enter_context(bind("127.0.0.1", 0)).getsockname()[1])
    return ports
