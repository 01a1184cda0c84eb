import socket

import pytest

from kvrelay.net.ports import advertised_address, bind, split_address
from kvrelay.protocol.errors import StartupError


@pytest.fixture(autouse=True)
def names(monkeypatch):
    known, real = {"six": ["::1"], "both": ["fd00::7", "10.0.0.7"], "debian": ["127.0.1.1"]}, socket.getaddrinfo

    def look_up(host, port, **options):
        options["flags"] = socket.AI_NUMERICHOST
        return [entry for address in known.get(host, [host]) for entry in real(address, port, **options)]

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
