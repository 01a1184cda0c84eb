import asyncio
from contextlib import suppress

import pytest

from kvrelay.bootstrap.etcd import EtcdGateway, EtcdStore
from kvrelay.bootstrap.settings import EtcdSettings
from kvrelay.protocol.errors import StartupError
from tests.support.bootstrap import Member, Replica
from tests.support.etcd import Certificates, Etcd


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """An etcd that wants a client certificate and a login, and the flags that reach it."""
    folder = tmp_path_factory.mktemp("secured")
    certificates = Certificates(folder)
    with Etcd(folder, certificates=certificates, auth_token_ttl=1, bcrypt_cost=4) as etcd:
        etcd.require_login("relay", "sesame", "/kvrelay")
        cert, key = map(str, certificates.client)
        files = {"etcd_ca": str(certificates.ca), "etcd_cert": cert, "etcd_key": key}
        yield etcd, {"etcd": etcd.url, "etcd_user": "relay", "etcd_password": "sesame", **files}


def test_tls_and_credentials_last_through_a_restart_of_etcd(secured):
    etcd, flags = secured
    with Replica(**flags) as replica, Member(replica.url, "before") as before:
        before.sees("before")
        etcd.stop()
        etcd.start()
        with Member(replica.url, "after"):
            before.sees("before", "after")
        assert "sesame" not in replica.output()


def test_a_token_that_etcd_no_longer_knows_is_renewed(secured):
    async def read_twice():
        gateway = EtcdGateway(EtcdSettings(**secured[1]))
        async with gateway.connected():
            await gateway.call("kv/range", {"key": b"/kvrelay/a"})
            gateway._token = "expired.1"  # etcd forgets a token that has expired
            return await gateway.call("kv/range", {"key": b"/kvrelay/a"})

    assert "header" in asyncio.run(read_twice())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"etcd": None}, "--etcd-ca needs --etcd$"),
        ({"etcd": "http://127.0.0.1:1"}, "need https://"),
        ({"etcd": "https://[::1"}, "--etcd takes URLs"),
        ({"etcd_password": None}, "--etcd-user needs --etcd-password"),
        ({"etcd_cert": None}, "--etcd-key needs --etcd-cert"),
        ({"etcd_ca": "missing.pem"}, "--etcd-ca missing.pem: No such file"),
        ({"etcd_ca": __file__}, "cannot load --etcd-ca"),
        ({"etcd_key": "missing.key"}, "missing.key: No such file"),
        ({"etcd_key": __file__}, "PEM pair"),
        ({"etcd_ca": None}, "not trusted"),
        ({"etcd_cert": None, "etcd_key": None}, "TLS failed"),
        ({"etcd_password": "wrong"}, "invalid user ID or password"),
        ({"etcd_user": None, "etcd_password": None}, "user name is empty"),
        ({"etcd_prefix": "/theirs"}, "permission denied"),
    ],
)
def test_a_wrong_setting_names_its_cause(secured, changes, cause):
    with pytest.raises(StartupError, match=cause):
        asyncio.run(asyncio.wait_for(EtcdStore(EtcdSettings(**secured[1] | changes)).run(), 30))


@pytest.mark.parametrize(("flag", "cause"), [("etcd_password", "password"), ("etcd_cert", "cannot load")])
def test_a_wrong_variable_ends_the_command_with_one_line(secured, monkeypatch, flag, cause):
    for name, value in (secured[1] | {flag: "wrong"}).items():
        monkeypatch.setenv(f"KVRELAY_{name.upper()}", value)
    with Replica() as replica:
        assert replica.process.wait(60) == 1
        (line,) = replica.output().splitlines()
        assert line.startswith("kvrelay: error: ") and cause in line


def test_an_etcd_without_its_gateway_is_told_how_to_turn_it_on(tmp_path):
    class WithoutGateway(Etcd):
        def _answers(self):
            with suppress(OSError), self._opener.open(f"{self.url}/version", timeout=10):
                return True

    with WithoutGateway(tmp_path, enable_grpc_gateway="false") as etcd:
        store = EtcdStore(EtcdSettings(etcd=etcd.url))
        with pytest.raises(StartupError, match="enable-grpc-gateway: true"):
            asyncio.run(asyncio.wait_for(store.run(), 30))
