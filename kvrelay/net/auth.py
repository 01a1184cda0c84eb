"""Credentials: the CURVE key pair and bootstrap token that `--cluster-secret` gives, and API keys for HTTP headers."""

import hashlib
import hmac
from dataclasses import dataclass, field
from itertools import filterfalse

import zmq
from zmq.utils import z85

from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import TrustSettings


@dataclass(frozen=True, slots=True)
class ClusterAuth:
    """The credentials that are derived from the cluster secret. Without a secret, both are empty."""

    token: str = field(default="", repr=False)  # travels in the clear, so the key must not follow from it
    key: bytes = field(default=b"", repr=False)

    @classmethod
    def from_settings(cls, settings: TrustSettings, *addresses: str) -> "ClusterAuth":
        """The credentials of a process that listens on these numeric addresses. Only loopback needs no secret."""
        if secret := (settings.cluster_secret or "").strip():  # one that was read from a file ends in a newline
            seed = hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=b"kvrelay", n=2**14, r=8, p=1)
            return cls(hmac.digest(seed, b"token", "sha256").hex(), z85.encode(hmac.digest(seed, b"key", "sha256")))
        if not settings.insecure and (address := next(filterfalse(is_loopback, addresses), None)):
            raise StartupError(f"other hosts can reach {address}: give every part one --cluster-secret, or --insecure")
        return cls()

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
