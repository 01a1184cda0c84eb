"""A server's certificate, and its renewal."""

import shutil
import socket
import ssl

import pytest
from aiohttp import web

from kvrelay.net.http import serving
from kvrelay.net.tls import client_context, server_context
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import TlsSettings
from tests.support.background import in_background
from tests.support.etcd import Certificates


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    return [Certificates(tmp_path_factory.mktemp("certificates")) for _ in range(2)]


def test_a_renewed_certificate_is_served_once_it_has_its_key(authorities, tmp_path):
    def trusted_by():
        """The index of the authority whose certificate is served."""
        for index, authority in enumerate(authorities):
            try:
                with client_context(str(authority.ca)).wrap_socket(socket.socket(), server_hostname=address[0]) as line:
                    line.connect(address)
                return index
            except ssl.SSLCertVerificationError:
                continue
        return None

    old, new = (each.server for each in authorities)
    cert, key = (shutil.copy(path, tmp_path) for path in old)
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    with in_background(serving(web.Application(), listener, tls=server_context(TlsSettings(cert, key)))):
        assert trusted_by() == 0
        shutil.copy(new[0], cert)
        assert trusted_by() == 0
        shutil.copy(new[1], key)
        assert trusted_by() == 1


def test_files_that_cannot_work_are_refused_by_their_flag(authorities):
    (cert, _), (_, other_key) = (map(str, each.server) for each in authorities)
    for load, cause in [
        (lambda: server_context(TlsSettings(cert, other_key)), "--tls-cert .* no matching, unencrypted PEM pair"),
        (lambda: server_context(TlsSettings("absent.pem")), "--tls-cert absent.pem .* No such file"),
        (lambda: TlsSettings(tls_key=other_key), "--tls-key needs --tls-cert"),
        (lambda: client_context(__file__), "--tls-ca .* it has no PEM certificate"),
    ]:
        with pytest.raises(StartupError, match=cause):
            load()
