"""TLS contexts: a server's, which follows its certificate's renewals, and a client's."""

import logging
import os
import ssl
from contextlib import suppress

from kvrelay.protocol.errors import StartupError
from kvrelay.settings import TlsSettings

log = logging.getLogger(__name__)


def server_context(settings: TlsSettings) -> ssl.SSLContext | None:
    """The context for `--tls-cert`, or None for plain HTTP."""
    return _RenewedCertificate(settings.tls_cert, settings.tls_key).context if settings.tls_cert else None


def client_context(ca: str | None, flag: str = "--tls-ca") -> ssl.SSLContext | None:
    """A context that trusts only the authorities in the file `ca`. None stands for a client's default context."""
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca)) if ca else None
    except OSError as error:
        cause = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartupError(f"cannot load {flag} {ca}: {cause}") from error


def own_child_context() -> ssl.SSLContext:
    """A context for a router that this process has started, on a port that it holds.

    It verifies nothing, as the certificate is for the name that others use.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def load_certificate(context: ssl.SSLContext, cert: str, key: str | None, flag: str) -> None:
    """Without `key`, the file `cert` has the key too."""
    paths = [os.path.expanduser(path) for path in (cert, key or cert)]
    try:
        context.load_cert_chain(paths[0], paths[1], password="")  # or OpenSSL would prompt
    except OSError as error:
        cause = "they are no matching, unencrypted PEM pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartupError(f"cannot load {flag} {cert} with the key in {key or cert}: {cause}") from error


class _RenewedCertificate:
    """Loads a certificate again at the first handshake after its files have changed. A bad pair changes nothing."""

    def __init__(self, cert: str, key: str | None) -> None:
        self._cert, self._key = cert, key
        self._stamps = self._read_stamps()
        self.context = self._newest = self._load()
        self.context.sni_callback = self._choose  # which OpenSSL also calls for a client that sends no name

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        if (stamps := self._read_stamps()) != self._stamps:
            self._stamps = stamps
            try:
                self._newest = self._load()
                log.info("loaded the new --tls-cert")
            except StartupError as error:
                log.warning("keeps the old certificate: %s", error)
        connection.context = self._newest

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        load_certificate(context, self._cert, self._key, "--tls-cert")
        return context

    def _read_stamps(self) -> list[tuple[int, ...]]:
        with suppress(OSError):
            statuses = [os.stat(os.path.expanduser(path)) for path in (self._cert, self._key) if path]
            return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]
        return []
