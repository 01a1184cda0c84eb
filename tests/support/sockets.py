"""A node's listener and a router's dialer on loopback."""

from contextlib import closing

from kvrelay.net.auth import NO_AUTH, ClusterAuth
from kvrelay.net.sockets import Dialer, Listener
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.settings import TrustSettings


def trust(secret):
    return ClusterAuth.from_settings(TrustSettings(secret), "127.0.0.1")


def listen(trust=NO_AUTH):
    return closing(Listener(Envelopes("node"), trust, "127.0.0.1"))


def dial(port, trust=NO_AUTH, peer="node", name="router"):
    return closing(Dialer(Envelopes(name), trust, peer, f"tcp://127.0.0.1:{port}"))
