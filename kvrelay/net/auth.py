"""Credentials: the CURVE key pair and the signing key that `--cluster-secret` gives, and API keys for HTTP headers."""

import hashlib
import hmac
import ssl
from dataclasses import dataclass, field
from itertools import filterfalse

import zmq
from zmq.utils import z85

from kvrelay.net.tls import client_context
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import TrustSettings


@dataclass(frozen=True, slots=True)
class ClusterAuth:
    """The credentials that are derived from the cluster secret. None follows from another.

    Without a secret, all are empty.
    """

    token: str = field(default="", repr=False)  # what the last release sends to the bootstrap server, in the clear
    key: bytes = field(default=b"", repr=False)  # CURVE's
    signing_key: bytes = field(default=b"", repr=False)  # for requests to the bootstrap server
    allows_token: bool = False
    tls: ssl.SSLContext | None = None  # for the bootstrap server, from `--tls-ca`

    @classmethod
    def from_settings(cls, settings: TrustSettings, *addresses: str) -> "ClusterAuth":
        """The credentials of a process that listens on these numeric addresses. Only loopback needs no secret."""
        tls = client_context(settings.tls_ca)
        if secret := (settings.cluster_secret or "").strip():  # one that was read from a file ends in a newline
            seed = hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=b"kvrelay", n=2**14, r=8, p=1)
            token, key, signing_key = (hmac.digest(seed, use, "sha256") for use in (b"token", b"key", b"signatures"))
            return cls(token.hex(), z85.encode(key), signing_key, settings.allow_bearer_token, tls)
        if not settings.insecure and (address := next(filterfalse(is_loopback, addresses), None)):
            raise StartupError(f"other hosts can reach {address}: give every part one --cluster-secret, or --insecure")
        return cls(tls=tls)

    def secure(self, socket: "zmq.Socket[bytes]", listens: bool) -> None:
        """Turns CURVE on, before the socket binds or connects.

        All processes have the same key pair, and its public half is a secret too. Without a ZAP handler, a listener
        accepts a client with any key of its own. What keeps strangers out is that a handshake must be encrypted to the
        listener's public key, which never travels in the clear. So never log it.
        """
        if self.key:
            socket.curve_secretkey = self.key
            if listens:
                socket.curve_server = True
            else:
                socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(self.key)


NO_AUTH = ClusterAuth()


def bearer_token(given: str | None, flag: str) -> str | None:
    """The key without surrounding whitespace, such as the line break of a file. A router strips its own likewise."""
    if not given:
        return None
    if not ((key := given.strip()) and key.isprintable()):
        raise StartupError(f"{flag} takes one line of text")
    return key
