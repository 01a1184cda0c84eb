"""A server's certificate, and its renewal."""

import asyncio
import shutil
import socket
import ssl

import pytest
import uvloop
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


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_unfinished_handshakes_count_towards_the_limit_on_connections(authorities, monkeypatch, run):
    monkeypatch.setattr("kvrelay.net.http.MAX_CONNECTIONS", 4)
    monkeypatch.setattr("kvrelay.net.http.HANDSHAKE_SECONDS", 600)
    ours, theirs = server_context(TlsSettings(*map(str, authorities[0].server))), client_context(str(authorities[0].ca))

    async def connect():
        listener = socket.create_server(("127.0.0.1", 0))
        async with asyncio.timeout(60), serving(web.Application(), listener, tls=ours):
            silent = [await asyncio.open_connection(*listener.getsockname()) for _ in range(10)]
            reader, writer = await asyncio.open_connection(*listener.getsockname(), ssl=theirs)
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert await reader.readline() == b"HTTP/1.1 404 Not Found\r\n"
            assert [await each.read() for each, _ in silent[:7]] == [b""] * 7
            assert not any(each.at_eof() for each, _ in silent[7:])
            for _, each in (*silent, (reader, writer)):
                each.close()

    run(connect())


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
