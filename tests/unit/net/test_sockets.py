"""Messages over real ZeroMQ sockets, with and without a cluster secret."""

import resource
import select
import socket
from contextlib import ExitStack

import pytest
import zmq

from kvrelay.net.auth import NO_AUTH, ClusterAuth
from kvrelay.net.sockets import MAX_MESSAGE_BYTES
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Abort, Probe, Refused
from kvrelay.settings import TrustSettings
from tests.support.cluster import eventually
from tests.support.sockets import dial, listen, trust


@pytest.mark.parametrize("secret", [None, "sesame"])
def test_an_answer_goes_back_on_the_same_connection_and_a_break_is_told(secret):
    with listen(trust(secret)) as listener, dial(listener.port, trust(secret)) as link:
        assert not listener.send("stranger", Probe())
        link.send(Probe())
        assert eventually(lambda: list(listener.receive())) == [Received("router", Probe())]
        assert listener.send("router", Abort(1))
        assert eventually(lambda: list(link.receive())) == [Received("node", Abort(1))]
        listener.close()
        assert eventually(lambda: list(link.receive())) == [Disconnected("node")]


def test_a_link_comes_back_after_a_message_that_was_too_large():
    with listen() as listener, dial(listener.port) as link:
        link.send(Probe())
        eventually(lambda: list(listener.receive()))
        listener.socket.send_multipart([b"router", bytes(MAX_MESSAGE_BYTES + 1)])
        assert eventually(lambda: list(link.receive())) == [Disconnected("node")]
        eventually(lambda: link.send(Abort(1)) and Received("router", Abort(1)) in listener.receive())
        assert listener.send("router", Abort(2))
        eventually(lambda: Received("node", Abort(2)) in link.receive())


def test_malformed_messages_and_those_for_an_earlier_incarnation_are_dropped():
    with listen() as listener, dial(listener.port, peer="earlier") as link:
        link.send(Abort(1))
        for frames in ([b""], [b"\xc1", b"more"], [Envelopes("router").wrap("node", Abort(2))]):
            link.socket.send_multipart(frames)
        assert eventually(lambda: list(listener.receive())) == [Received("router", Abort(2))]


@pytest.mark.parametrize("secret", [None, "guess"])
def test_nothing_gets_through_without_the_secret(secret):
    with listen(trust("sesame")) as listener, dial(listener.port, trust(secret), name="stranger") as stranger:
        stranger.send(Abort(1))
        assert eventually(lambda: list(stranger.receive())) == [Disconnected("node")]
        with dial(listener.port, trust("sesame\n")) as member:  # as read from a file
            member.send(Abort(2))
            assert eventually(lambda: list(listener.receive())) == [Received("router", Abort(2))]


@pytest.mark.parametrize("secret", [None, "sesame"])
def test_with_a_secret_the_wire_shows_neither_messages_nor_keys(secret):
    ours = trust(secret)
    with (
        listen(ours) as listener,
        socket.create_server(("127.0.0.1", 0)) as tap,
        dial(tap.getsockname()[1], ours) as link,
    ):
        link.send(Refused(1, "a private matter", 400))
        with tap.accept()[0] as near, socket.create_connection(("127.0.0.1", listener.port)) as far:
            overheard = b""
            while not list(listener.receive()):
                for source in select.select([near, far], [], [], 0.05)[0]:
                    overheard += (data := source.recv(4096))
                    (far if source is near else near).sendall(data)
    assert (b"a private matter" in overheard) == (secret is None)
    assert not secret or zmq.utils.z85.decode(zmq.curve_public(ours.key)) not in overheard


def test_an_address_that_other_hosts_reach_needs_a_secret_unless_told_otherwise():
    for address in ("0.0.0.0", "::", "10.0.0.1"):
        with pytest.raises(StartupError, match="--cluster-secret"):
            ClusterAuth.from_settings(TrustSettings(" "), address)
        assert ClusterAuth.from_settings(TrustSettings(insecure=True), address) == NO_AUTH
        assert ClusterAuth.from_settings(TrustSettings("sesame"), address).key


def test_a_router_can_dial_more_nodes_than_zeromq_allows_by_default():
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4096:
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with listen() as listener, ExitStack() as links:
        for number in range(400):
            links.enter_context(dial(listener.port, name=f"r{number}")).send(Probe())
        heard = []
        eventually(lambda: heard.extend(listener.receive()) or len(heard) == 400)
